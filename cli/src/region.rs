//! `tenantry region`.

use std::path::PathBuf;

use tenantry_authority::{Authority, Role, Settings};
use tenantry_core::text::timestamp;
use tenantry_core::{Result, TenantSet};

use crate::args::{self, print};
use crate::service::{self, Dir};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a region: its key, its first CA and its store
    #[command(after_help = "Example:\n  tenantry region init --dir east --name east --url https://127.0.0.1:7443")]
    Init {
        #[command(flatten)]
        service: service::Init,
        #[command(flatten)]
        issuing: Issuing,
    },
    /// Enrol and renew nodes, and serve their bundle, until stopped
    #[command(
        after_help = "Example:\n  tenantry region serve --dir east --listen 0.0.0.0:7443 --metrics 127.0.0.1:9443"
    )]
    Serve(service::Serve),
    /// Roll the CA over ahead of its schedule
    #[command(after_help = "Example:\n  tenantry region rotate --dir east")]
    Rotate {
        #[command(flatten)]
        dir: Dir,
        /// Switch at once and distrust every earlier CA, for a leaked CA key. Nodes are refused until they renew
        #[arg(long)]
        now: bool,
    },
    /// Copy the region, private keys included, to a new file
    #[command(after_help = "Example:\n  tenantry region backup --dir east east.backup")]
    Backup {
        #[command(flatten)]
        dir: Dir,
        /// The file to write
        file: PathBuf,
    },
}

#[derive(clap::Args)]
pub(crate) struct Issuing {
    /// How long a leaf holds [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = args::seconds)]
    leaf_ttl: Option<u64>,
    /// How long after its leaf's end a node may still renew [default: 14d]
    #[arg(long, value_name = "TIME", value_parser = args::seconds)]
    grace: Option<u64>,
    /// How long a CA holds [default: 365d]
    #[arg(long, value_name = "TIME", value_parser = args::seconds)]
    ca_ttl: Option<u64>,
    /// How long before a CA's end its successor is published [default: 30d]
    #[arg(long, value_name = "TIME", value_parser = args::seconds)]
    ca_overlap: Option<u64>,
    /// How long a signed message verifies [default: 14d]
    #[arg(long, value_name = "TIME", value_parser = args::seconds)]
    max_message_age: Option<u64>,
    /// The tenants whose agents are told of every region [default: cresco-system]
    #[arg(long, value_name = "TENANTS")]
    full_bundle_tenants: Option<TenantSet>,
}

impl Issuing {
    fn apply(self, settings: &mut Settings) {
        settings.leaf_ttl = self.leaf_ttl.unwrap_or(settings.leaf_ttl);
        settings.grace = self.grace.unwrap_or(settings.grace);
        settings.ca_ttl = self.ca_ttl.unwrap_or(settings.ca_ttl);
        settings.ca_overlap = self.ca_overlap.unwrap_or(settings.ca_overlap);
        settings.max_message_age = self.max_message_age.unwrap_or(settings.max_message_age);
        if let Some(tenants) = self.full_bundle_tenants {
            settings.full_bundle_tenants = tenants;
        }
    }
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Init { service, issuing } => {
            let mut settings = service.settings();
            issuing.apply(&mut settings);
            Authority::init_region(&service.dir.dir, &service.name, settings)?;
            print(format!("made region {}; start it with `tenantry region serve`", service.name))
        }
        Command::Serve(serve) => serve.run(Role::Region),
        Command::Rotate { dir, now: false } => {
            print(format!("the next CA is published, and signs from {}", timestamp(dir.open(Role::Region)?.rotate()?)))
        }
        Command::Rotate { dir, now: true } => {
            dir.open(Role::Region)?.rotate_now()?;
            print("a new CA signs, and every earlier one is distrusted")
        }
        Command::Backup { dir, file } => dir.open(Role::Region)?.backup(&file),
    }
}
