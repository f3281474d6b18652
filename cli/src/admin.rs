//! `tenantry token`, `list` and `revoke`: who may join a region, and who has.

use clap::ArgGroup;
use tenantry_authority::{Authority, NodeInfo, Role, Target, TokenSpec};
use tenantry_core::text::timestamp;
use tenantry_core::{Agent, Group, Groups, Result, Tenant, Uid};
use tenantry_node::now;

use crate::args::{self, Limit, TokenSource, note, print, print_json, print_table};
use crate::service::{Dir, trimmed, warn_of_case};
use crate::tenant;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make, list and revoke join tokens
    #[command(subcommand)]
    Token(Token),
    /// List a region's nodes
    #[command(after_help = "Example:\n  tenantry list --dir east --tenant acme")]
    List {
        #[command(flatten)]
        dir: Dir,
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
        dir: Dir,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Void a token. The nodes that it enrolled stay
    #[command(after_help = "Example:\n  tenantry token revoke --dir east 3f1c9a7e52d0")]
    #[command(mut_arg("token_file", |arg| arg.required_unless_present("id")))]
    Revoke {
        #[command(flatten)]
        dir: Dir,
        /// The token's id, from `tenantry token list`
        id: Option<String>,
        #[command(flatten)]
        token: TokenSource,
    },
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("role").required(true).args(["tenant", "broker"])))]
pub(crate) struct Create {
    #[command(flatten)]
    dir: Dir,
    /// Admit agents of this tenant
    #[arg(long, value_parser = tenant)]
    tenant: Option<Tenant>,
    /// Admit a broker
    #[arg(long, requires = "host")]
    broker: bool,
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
#[command(group(ArgGroup::new("whose").required(true).args(["tenant", "broker", "uid"])))]
#[command(group(ArgGroup::new("which").required(true).args(["agent", "all", "uid"])))]
pub(crate) struct Revoke {
    #[command(flatten)]
    dir: Dir,
    /// Among this tenant's agents
    #[arg(long, value_parser = tenant)]
    tenant: Option<Tenant>,
    /// Among the region's brokers
    #[arg(long)]
    broker: bool,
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
        Command::Token(Token::Create(create)) => {
            let hosts = create.host.iter().map(|host| host.trim()).filter(|host| !host.is_empty());
            let mut spec = create.tenant.map_or_else(|| TokenSpec::broker(hosts), TokenSpec::tenant);
            (spec.agent, spec.replicas, spec.uses, spec.ttl) =
                (create.agent, create.replicas, create.uses.0, create.ttl.0);
            spec.groups = Groups::new(create.group)?;
            let region = Authority::open(create.dir.dir)?;
            warn_of_case("tenant", spec.tenant.as_str(), region.tenants()?.iter().map(Tenant::as_str));
            let token = region.create_token(&spec)?;
            if !spec.groups.is_empty() {
                tenant::warn_about_groups(&region, &spec.tenant, &spec.groups)?;
            }
            print(token.as_str())
        }
        Command::Token(Token::List { dir, json }) => {
            let tokens = Authority::open(dir.dir)?.tokens()?;
            if json {
                return print_json(&tokens);
            }
            let rows = tokens.into_iter().map(|token| {
                let uses = token.uses.map_or("unlimited".into(), |uses| uses.to_string());
                [token.id, uses, token.expires.map_or("never".into(), timestamp), token.admits]
            });
            print_table(["ID", "USES", "EXPIRES", "ADMITS"], rows)
        }
        Command::Token(Token::Revoke { dir, id, token }) => {
            let token = id.map_or_else(|| token.read(), |id| Ok(id.into()))?;
            print(format!("revoked token {}", Authority::open(dir.dir)?.revoke_token(&token)?))
        }
        Command::List { dir, tenant, json } => {
            let mut nodes = Authority::open(dir.dir)?.nodes()?;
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
            node.groups.to_string(),
        ]
    });
    print_table(["IDENTITY", "UID", "STATE", "EXPIRES", "HOSTS", "GROUPS"], rows)
}

impl Revoke {
    fn run(self) -> Result<()> {
        let tenant = self.tenant.unwrap_or_else(Tenant::broker);
        let target = match (self.uid, self.agent) {
            (Some(uid), _) => Target::Uid(uid),
            (None, Some(agent)) => Target::Agent(tenant, agent),
            (None, None) => Target::Tenant(tenant),
        };
        let region = self.dir.open(Role::Region)?;
        let (verb, nodes) = if self.dry_run {
            ("would revoke", region.would_revoke(&target)?)
        } else {
            ("revoked", region.revoke(&target)?)
        };
        if nodes.is_empty() {
            note("no enrolled node that matches was left to revoke");
        }
        nodes.iter().try_for_each(|node| print(format!("{verb} {} {}", node.identity, node.uid)))
    }
}
