//! `tenantry region`.

use std::path::PathBuf;

use tenantry_authority::{Authority, Restore, Resumed, Role, Settings};
use tenantry_core::root::Endorsement;
use tenantry_core::text::timestamp;
use tenantry_core::{ErrorKind, Region, Result, TenantSet};

use crate::args::{self, print, read_file};
use crate::placement;
use crate::service::{self, Dir, trimmed};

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
    /// Move the store to PostgreSQL, or the keys into a token or under a passphrase, while the region runs
    #[command(
        after_help = "Examples:\n  tenantry region move --dir east --store postgres://tenantry@db.example.com/east\n  \
                            tenantry region move --dir east --passphrase-file /run/secrets/east"
    )]
    Move(placement::Move),
    /// Print a request for the next CA's certificate, for the company's own PKI to sign
    #[command(after_help = "Example:\n  tenantry region csr --dir east > east.csr")]
    Csr {
        #[command(flatten)]
        dir: Dir,
    },
    /// Sign from now on with the CA that the company's PKI has certified
    #[command(after_help = "Example:\n  tenantry region adopt --dir east east-chain.pem")]
    Adopt {
        #[command(flatten)]
        dir: Dir,
        /// The PEM certificate that answers `region csr`, with any intermediates above it
        #[arg(value_name = "CHAIN")]
        file: PathBuf,
    },
    /// Copy the region to a new file. That holds its private keys in the clear, unless a passphrase or a token protects them
    #[command(after_help = "Example:\n  tenantry region backup --dir east east.backup")]
    Backup {
        #[command(flatten)]
        dir: Dir,
        /// The file to write
        file: PathBuf,
    },
    /// Make a region out of a backup, in a new directory
    #[command(after_help = "Example:\n  tenantry region restore --dir east east.backup")]
    Restore {
        #[command(flatten)]
        dir: Dir,
        /// The backup
        file: PathBuf,
        /// Restore into this empty PostgreSQL database
        #[arg(long, value_name = "URL")]
        store: Option<String>,
        /// The file of the keys' passphrase, in place of the one that the backup names
        #[arg(long, value_name = "FILE")]
        passphrase_file: Option<PathBuf>,
    },
    /// Let a restored region issue without waiting for a global or its nodes to bring its newest record
    #[command(after_help = "Example:\n  tenantry region resume --dir east --from ids/mq")]
    Resume {
        #[command(flatten)]
        dir: Dir,
        /// A directory with the bundle.json and policies.jsonl of a current node, best of a broker. It needs no key
        #[arg(long, value_name = "DIR", required_unless_present = "without_record")]
        from: Vec<PathBuf>,
        /// Resume with none, and void every token. Nodes revoked since the backup can renew until a record arrives
        #[arg(long, conflicts_with = "from")]
        without_record: bool,
    },
    /// Join the global that made an invitation
    #[command(after_help = "Example:\n  tenantry region join --dir east --token-file east.invitation")]
    Join(service::Join),
    /// Leave a global, and stop trusting the regions that only it introduced
    #[command(after_help = "Example:\n  tenantry region leave --dir east --global g1")]
    Leave {
        #[command(flatten)]
        dir: Dir,
        /// The global, if the region has joined several
        #[arg(long, value_name = "NAME", value_parser = trimmed::<Region>)]
        global: Option<Region>,
    },
    /// Drop the key pinned for another region, so that its new key is accepted
    #[command(after_help = "Example:\n  tenantry region drop --dir west --region east")]
    Drop(service::DropPin),
    /// Change settings
    #[command(after_help = "Example:\n  tenantry region set --dir east --leaf-ttl 1h")]
    Set {
        #[command(flatten)]
        service: service::Set,
        #[command(flatten)]
        issuing: Issuing,
        /// What `tenantry root certify` printed for this region
        #[arg(long, value_name = "FILE")]
        endorsement: Option<PathBuf>,
        /// Obey this region's tenant policies, within its scope, where this one has none of its own
        #[arg(long, value_name = "REGION", value_parser = trimmed::<Region>)]
        policy_from: Option<Region>,
        /// Stop obeying another region's tenant policies
        #[arg(long, conflicts_with = "policy_from")]
        no_policy_from: bool,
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
    /// The tenants whose agents are told of every region and every tenant policy [default: cresco-system]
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
        Command::Init { service, issuing } => service.run(Role::Region, |settings| issuing.apply(settings)),
        Command::Move(to) => to.run(Role::Region),
        Command::Csr { dir } => print(dir.open(Role::Region)?.request_ca()?.trim_end()),
        Command::Adopt { dir, file } => {
            let region = dir.open(Role::Region)?;
            let end = timestamp(read_file(&file, |chain| region.adopt_ca(chain))?);
            print(format!(
                "the adopted CA signs until {end}; each node's cert.pem leads to the root from its next renewal"
            ))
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
        Command::Restore { dir, file, store, passphrase_file } => {
            let mut how = Restore::default();
            (how.store, how.passphrase_file) = (store, passphrase_file);
            Authority::restore_with(&dir.dir, &file, how)?;
            print("restored; once it serves, a global or its nodes bring its newest record, and it issues again")
        }
        Command::Resume { dir, from, .. } => {
            let bundles = from.iter().map(|node| tenantry_node::read_bundle(node)).collect::<Result<Vec<_>>>()?;
            print(match dir.open(Role::Region)?.resume(&bundles)? {
                Resumed::WasNotWaiting => "the region was not waiting",
                Resumed::Recovered => "the region issues again, and its standing tokens work",
                Resumed::WithoutTokens => {
                    "the region issues again, but lacks its newest record or policies, so its tokens and issuers are void"
                }
            })
        }
        Command::Join(join) => join.run(Role::Region),
        Command::Leave { dir, global } => leave(&dir.open(Role::Region)?, global),
        Command::Drop(drop) => drop.run(Role::Region),
        Command::Set { service, issuing, endorsement, policy_from, no_policy_from } => {
            let region = service.dir.open(Role::Region)?;
            if let Some(file) = endorsement {
                print(format!("endorsed by root {}", region.endorse(read_file(&file, Endorsement::from_pem)?)?))?;
            }
            region.configure(|settings| {
                service.apply(settings);
                issuing.apply(settings);
                settings.policy_from = policy_from.clone().or(settings.policy_from.take()).filter(|_| !no_policy_from);
            })?;
            policy_from.map_or(Ok(()), |author| warn_unless_trusted(&region, &author))
        }
    }
}

fn warn_unless_trusted(region: &Authority, author: &Region) -> Result<()> {
    let known = region.status()?.regions;
    service::warn_of_case("region", author.as_str(), known.iter().map(|it| it.name.as_str()));
    if !known.iter().any(|it| it.name == *author && it.scope.is_some()) {
        args::note(format!(
            "warning: region '{author}' is not trusted here, so its policies count once a global grants it tenants"
        ));
    }
    Ok(())
}

fn leave(region: &Authority, global: Option<Region>) -> Result<()> {
    let global = match (global, region.status()?.peers.as_slice()) {
        (Some(global), _) => global,
        (None, [only]) => only.name.clone(),
        (None, peers) => {
            let message = format!("the region has joined {} globals; name the one to leave with --global", peers.len());
            return Err(ErrorKind::InvalidArgument.because(message));
        }
    };
    if let Err(error) = region.leave(&global)? {
        args::note(format!("warning: the global is not told yet, and the running region keeps trying: {error}"));
    }
    print(format!("left global {global}"))
}
