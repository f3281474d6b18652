//! `tenantry dev`.

use tenantry_core::{ErrorKind, Result};

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: Args) -> Result<()> {
    Err(ErrorKind::Internal.because("this build has no `dev` command"))
}
