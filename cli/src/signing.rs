//! The commands that sign, verify, seal and log in.

use tenantry_core::Result;

#[derive(clap::Subcommand)]
pub(crate) enum Command {}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {}
}
