//! `tenantry token`, `list` and `revoke`: who may join a region, and who has.

use clap::ArgGroup;
use tenantry_authority::api::{self, Administration};
use tenantry_authority::{NodeInfo, TokenSpec};
use tenantry_core::text::timestamp;
use tenantry_core::{Agent, Group, Groups, Result, Tenant, Uid};
use tenantry_node::now;

use crate::args::{self, Limit, TokenSource, note, print, print_json, print_table};
use crate::service::{Administered, trimmed, warn_of_case};
use crate::{ca, tenant};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make, list and revoke join tokens
    #[command(subcommand)]
    Token(Token),
    /// List a region's nodes
    #[command(after_help = "Example:\n  tenantry list --dir east --tenant acme")]
    List {
        #[command(flatten)]
        service: Administered,
        /// Only this tenant's; _broker for brokers
        #[arg(long, value_parser = trimmed::<Tenant>)]
        tenant: Option<Tenant>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Revoke a node or a tenant, which closes its connections
    #[command(after_help = "Examples:\n  tenantry revoke --dir east --tenant acme --agent a1\n  \
                            tenantry revoke --dir east --tenant acme --all --dry-run")]
    Revoke(Revoke),
}

#[derive(clap::Subcommand)]
pub(crate) enum Token {
    /// Print a new join token
    #[command(after_help = "Examples:\n  tenantry token create --dir east --tenant acme\n  \
                            tenantry token create --dir east --broker --host mq.example.com --agent mq\n  \
                            tenantry token create --dir east --tenant acme --agent web --replicas \
                            --uses unlimited --ttl unlimited")]
    Create(Create),
    /// List the tokens and invitations that can still be used
    #[command(after_help = "Example:\n  tenantry token list --dir east")]
    List {
        #[command(flatten)]
        service: Administered,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Void a token. The nodes that it enrolled stay
    #[command(after_help = "Example:\n  tenantry token revoke --dir east 3f1c9a7e52d0")]
    #[command(mut_arg("token_file", |arg| arg.required_unless_present("id")))]
    Revoke {
        #[command(flatten)]
        service: Administered,
        /// The token's id, from `tenantry token list`
        id: Option<String>,
        #[command(flatten)]
        token: TokenSource,
    },
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("role").required(true).multiple(true).args(["tenant", "broker", "admin", "issuer"])))]
pub(crate) struct Create {
    #[command(flatten)]
    service: Administered,
    /// Admit agents of this tenant
    #[arg(long, value_parser = tenant)]
    tenant: Option<Tenant>,
    /// Admit a broker
    #[arg(long, requires = "host", conflicts_with = "tenant")]
    broker: bool,
    /// Admit an administrator of the region, or with --tenant, of that tenant
    #[arg(long, conflicts_with_all = ["broker", "host", "group", "replicas"])]
    admin: bool,
    /// Print the token of this issuer of JWTs, which holds no secret and does not expire
    #[arg(long, value_name = "NAME", value_parser = trimmed::<Agent>)]
    #[arg(conflicts_with_all = ["tenant", "broker", "admin", "host", "agent", "group", "uses", "ttl", "replicas"])]
    issuer: Option<Agent>,
    /// A DNS name or IP address at which the broker serves
    #[arg(long, num_args = 1.., value_delimiter = ',', conflicts_with = "tenant")]
    host: Vec<String>,
    /// Admit only this name
    #[arg(long, value_parser = trimmed::<Agent>)]
    agent: Option<Agent>,
    /// Put the agents in this group of the tenant's policy. Repeat it for several
    #[arg(long, value_delimiter = ',', value_parser = trimmed::<Group>, conflicts_with = "broker")]
    group: Vec<Group>,
    /// How many nodes it admits, or 'unlimited'
    #[arg(long, value_name = "N", default_value = "1", value_parser = args::uses)]
    uses: Limit<u32>,
    /// How long it holds, or 'unlimited'
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = args::lifetime)]
    ttl: Limit<u64>,
    /// Let several nodes share one name and inbox, each with its own key
    #[arg(long)]
    replicas: bool,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("whose").required(true).args(["tenant", "broker", "admin", "uid"])))]
#[command(group(ArgGroup::new("which").required(true).args(["agent", "all", "uid"])))]
pub(crate) struct Revoke {
    #[command(flatten)]
    service: Administered,
    /// Among this tenant's agents
    #[arg(long, value_parser = tenant)]
    tenant: Option<Tenant>,
    /// Among the region's brokers
    #[arg(long)]
    broker: bool,
    /// Among the administrators of the region. Those of a tenant are among its nodes
    #[arg(long)]
    admin: bool,
    /// The node with this name, and its replicas
    #[arg(long, value_parser = trimmed::<Agent>)]
    agent: Option<Agent>,
    /// All of them, and their tokens
    #[arg(long)]
    all: bool,
    /// The one enrolment with this UID
    #[arg(long, value_parser = uid)]
    uid: Option<Uid>,
    /// Only show who would be revoked
    #[arg(long)]
    dry_run: bool,
}

fn tenant(text: &str) -> Result<Tenant> {
    args::tenant(text.trim())
}

/// A UUID means the same in either case.
fn uid(text: &str) -> Result<Uid> {
    trimmed(&text.to_ascii_lowercase())
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Token(Token::Create(create)) => create.run(),
        Command::Token(Token::List { service, json }) => {
            let tokens = service.open()?.call(api::ListTokens {})?;
            if json {
                return print_json(&tokens);
            }
            let rows = tokens.into_iter().map(|token| {
                let uses = token.uses.map_or("unlimited".into(), |uses| uses.to_string());
                [token.id, uses, token.expires.map_or("never".into(), timestamp), token.admits]
            });
            print_table(["ID", "USES", "EXPIRES", "ADMITS"], rows)
        }
        Command::Token(Token::Revoke { service, id, token }) => {
            let token = id.map_or_else(|| token.read(), |id| Ok(id.into()))?;
            print(format!("revoked token {}", service.open()?.call(api::RevokeToken { token })?.id))
        }
        Command::List { service, tenant, json } => {
            let mut nodes = service.open()?.call(api::ListNodes {})?;
            if let Some(tenant) = tenant {
                warn_of_case("tenant", tenant.as_str(), nodes.iter().map(|node| node.identity.tenant.as_str()));
                nodes.retain(|node| node.identity.tenant == tenant);
                if nodes.is_empty() {
                    note(format!("tenant '{tenant}' has no node here"));
                }
            }
            if json { print_json(&nodes) } else { print_nodes(nodes) }
        }
        Command::Revoke(revoke) => revoke.run(),
    }
}

fn print_nodes(nodes: Vec<NodeInfo>) -> Result<()> {
    let now = now();
    let rows = nodes.into_iter().map(|node| {
        let state = match node.revoked {
            Some(_) => "revoked",
            None if node.not_after < now => "expired",
            None => "valid",
        };
        [
            node.identity.to_string(),
            node.uid.to_string(),
            state.into(),
            timestamp(node.not_after),
            node.hosts.join(","),
            if node.administrator { "(administrator)".into() } else { node.groups.to_string() },
        ]
    });
    print_table(["IDENTITY", "UID", "STATE", "EXPIRES", "HOSTS", "GROUPS"], rows)
}

impl Create {
    fn run(self) -> Result<()> {
        let region = self.service.open()?;
        if let Some(issuer) = self.issuer {
            return print(region.call(api::GetIssuerToken { issuer })?.token.as_str());
        }
        let hosts = self.host.iter().map(|host| host.trim()).filter(|host| !host.is_empty());
        let mut spec = match self.tenant {
            tenant if self.admin => TokenSpec::administrator(tenant),
            tenant => tenant.map_or_else(|| TokenSpec::broker(hosts), TokenSpec::tenant),
        };
        (spec.agent, spec.replicas, spec.uses, spec.ttl) = (self.agent, self.replicas, self.uses.0, self.ttl.0);
        spec.groups = Groups::new(self.group)?;
        if let Administration::Local(region) = &region {
            warn_of_case("tenant", spec.tenant.as_str(), region.tenants()?.iter().map(Tenant::as_str));
        }
        let token = region.call(spec.clone())?.token;
        if !spec.groups.is_empty() {
            tenant::warn_about_groups(&region, &spec.tenant, &spec.groups)?;
        }
        print(token.as_str())
    }
}

impl Revoke {
    fn run(self) -> Result<()> {
        let Self { service, tenant, broker, admin, agent, all, uid, dry_run } = self;
        let tenant = tenant.or(broker.then(Tenant::broker)).or(admin.then(Tenant::authority));
        let region = service.open()?;
        let cas = tenant.as_ref().filter(|_| all).map_or(Ok(Vec::new()), |tenant| ca::bound_to(&region, tenant))?;
        let nodes = region.call(api::Revoke { tenant, agent, all, uid, dry_run })?;
        let verb = if dry_run { "would revoke" } else { "revoked" };
        cas.iter().try_for_each(|name| print(format!("{verb} the foreign CA {name}")))?;
        if nodes.is_empty() && cas.is_empty() {
            note("no enrolled node that matches was left to revoke");
        }
        nodes.iter().try_for_each(|node| print(format!("{verb} {} {}", node.identity, node.uid)))
    }
}
