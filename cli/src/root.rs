//! `tenantry root`.

use std::path::PathBuf;
use std::time::Duration;

use tenantry_core::cert::{CaCertificate, certificates_from_pem};
use tenantry_core::root::Root;
use tenantry_core::{ErrorKind, PublicKey, Region, Result, SigningKey, TenantSet};
use tenantry_node::files::{self, Lock, PUBLIC, SECRET};
use tenantry_node::now;

use crate::args::{self, print, read_file};
use crate::service::trimmed;

const KEY: &str = "root-key.pem";
const CERTIFICATE: &str = "root.pem";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a root, and print the fingerprint that services pin with --root
    #[command(after_help = "Example:\n  tenantry root init --dir root")]
    Init {
        /// The root's directory, to be kept offline
        #[arg(long)]
        dir: PathBuf,
        /// How long its X.509 certificate holds
        #[arg(long, value_name = "TIME", default_value = "7300d", value_parser = args::seconds)]
        ttl: u64,
    },
    /// Print an endorsement of a region, for `tenantry region set --endorsement`
    #[command(
        after_help = "Example:\n  tenantry root certify --dir root --region east --key \"$KEY\" --tenants acme > east.endorsement"
    )]
    Certify {
        /// The root's directory
        #[arg(long)]
        dir: PathBuf,
        /// The region's name
        #[arg(long, value_name = "NAME", value_parser = trimmed::<Region>)]
        region: Region,
        /// The region's public key, from `tenantry status`
        #[arg(long, value_parser = trimmed::<PublicKey>)]
        key: PublicKey,
        /// The most that any global can grant it, or * for all
        #[arg(long)]
        tenants: TenantSet,
    },
}

/// The certificate of the root in `dir`, if that is a root's directory.
pub(crate) fn certificate(dir: &std::path::Path) -> Option<Result<CaCertificate>> {
    let path = dir.join(CERTIFICATE);
    path.exists().then(|| read_file(&path, |file| CaCertificate::from_der(&certificates_from_pem(file)?[0])))
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Init { dir, ttl } => {
            let root = Root::generate(now(), ttl)?;
            files::create_directory(&dir)?;
            let _lock = Lock::acquire(&dir.join(".init.lock"), Duration::from_secs(5))?;
            if dir.join(KEY).exists() {
                let message = format!("{} already holds a root, which is left as it is", dir.display());
                return Err(ErrorKind::InvalidArgument.because(message));
            }
            files::write(&dir.join(CERTIFICATE), root.certificate.to_pem().as_bytes(), PUBLIC)?;
            files::write(&dir.join(KEY), root.key.to_pem().as_bytes(), SECRET)?;
            print(root.certificate.key())
        }
        Command::Certify { dir, region, key, tenants } => {
            let none = || ErrorKind::Io.because(format!("{} holds no root; run `tenantry root init`", dir.display()));
            let certificate = certificate(&dir).ok_or_else(none)??;
            let root = Root { key: read_file(&dir.join(KEY), SigningKey::from_pem)?, certificate };
            print(root.certify(&region, &key, tenants, now())?.to_pem()?.trim_end())
        }
    }
}
