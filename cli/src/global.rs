//! `tenantry global`.

use std::collections::BTreeSet;

use tenantry_authority::{Authority, Role};
use tenantry_core::{ErrorKind, Region, Result, TenantSet};

use crate::args::{self, Limit, print};
use crate::placement;
use crate::service::{self, Dir, trimmed, warn_of_case};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a global: its key and its store
    #[command(after_help = "Example:\n  tenantry global init --dir g1 --name g1 --url https://127.0.0.1:8443")]
    Init(service::Init),
    /// Relay records between regions and peers, until stopped
    #[command(after_help = "Example:\n  tenantry global serve --dir g1 --listen 0.0.0.0:8443")]
    Serve(service::Serve),
    /// Print an invitation for a region or another global
    #[command(after_help = "Examples:\n  tenantry global invite --dir g1 --region east --tenants acme,globex\n  \
                            tenantry global invite --dir g1 --global g2 --tenants '*'")]
    Invite {
        #[command(flatten)]
        dir: Dir,
        #[command(flatten)]
        whom: Whom,
        /// The tenants to grant, or * for all
        #[arg(long)]
        tenants: TenantSet,
        /// How long it holds, or 'unlimited'
        #[arg(long, value_name = "TIME", default_value = "10m", value_parser = args::lifetime)]
        ttl: Limit<u64>,
    },
    /// Peer with the global that made an invitation
    #[command(after_help = "Example:\n  tenantry global join --dir g2 --token-file g2.invitation --tenants acme")]
    Join(service::Join),
    /// End a grant or a peering, or take tenants out of it
    #[command(after_help = "Examples:\n  tenantry global withdraw --dir g1 --region east\n  \
                            tenantry global withdraw --dir g1 --global g2 --tenants globex")]
    Withdraw {
        #[command(flatten)]
        dir: Dir,
        #[command(flatten)]
        whom: Whom,
        /// Take out only these
        #[arg(long)]
        tenants: Option<TenantSet>,
    },
    /// Drop the key pinned for a region, with its grant and its open invitations, so that its new key is accepted
    #[command(after_help = "Example:\n  tenantry global drop --dir g1 --region east")]
    Drop(service::DropPin),
    /// Move the store to PostgreSQL, or the key into a token or under a passphrase, while the global runs
    #[command(after_help = "Example:\n  tenantry global move --dir g1 --store postgres://tenantry@db.example.com/g1")]
    Move(placement::Move),
    /// Change settings
    #[command(after_help = "Example:\n  tenantry global set --dir g1 --listen 0.0.0.0:8443")]
    Set(service::Set),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Whom {
    /// A region
    #[arg(long, value_name = "NAME", value_parser = trimmed::<Region>)]
    region: Option<Region>,
    /// Another global
    #[arg(long, value_name = "NAME", value_parser = trimmed::<Region>)]
    global: Option<Region>,
}

impl Whom {
    fn get(self) -> (Role, Region) {
        match (self.region, self.global) {
            (Some(region), _) => (Role::Region, region),
            (None, global) => (Role::Global, global.expect("clap requires one of the two")),
        }
    }
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Init(init) => init.run(Role::Global, |_| {}),
        Command::Move(to) => to.run(Role::Global),
        Command::Serve(serve) => serve.run(Role::Global),
        Command::Invite { dir, whom, tenants, ttl } => {
            let (role, name) = whom.get();
            let global = dir.open(Role::Global)?;
            warn_of_cases(&global, role, &name, Some(&tenants))?;
            print(global.invite(role, &name, tenants, ttl.0)?.as_str())
        }
        Command::Join(join) => join.run(Role::Global),
        Command::Withdraw { dir, whom, tenants } => {
            let (role, name) = whom.get();
            if tenants == Some(TenantSet::NONE) {
                let message = "--tenants is empty; name the tenants to take out, or leave it out to withdraw all";
                return Err(ErrorKind::InvalidArgument.because(message));
            }
            let global = dir.open(Role::Global)?;
            warn_of_cases(&global, role, &name, tenants.as_ref())?;
            match global.withdraw(role, &name, tenants.as_ref())? {
                None => print(format!("withdrew {} {name}", role.name())),
                Some(left) => print(format!("{} {name} keeps {}", role.name(), args::tenants_in_words(&left))),
            }
        }
        Command::Drop(drop) => drop.run(Role::Global),
        Command::Set(set) => set.dir.open(Role::Global)?.configure(|settings| set.apply(settings)),
    }
}

/// Warns of each name that differs only in case from one in the global's grants and peerings.
fn warn_of_cases(global: &Authority, role: Role, name: &Region, tenants: Option<&TenantSet>) -> Result<()> {
    fn names(tenants: &TenantSet) -> Vec<&str> {
        match tenants {
            TenantSet::All => Vec::new(),
            TenantSet::Only(tenants) => tenants.iter().map(|tenant| tenant.as_str()).collect(),
        }
    }
    let peers = global.status()?.peers;
    warn_of_case(role.name(), name.as_str(), peers.iter().filter(|it| it.kind == role).map(|it| it.name.as_str()));
    let known: BTreeSet<_> = peers.iter().flat_map(|peer| names(&peer.tenants)).collect();
    for tenant in tenants.map(names).unwrap_or_default().into_iter().filter(|tenant| !known.contains(tenant)) {
        warn_of_case("tenant", tenant, known.iter().copied());
    }
    Ok(())
}
