//! `tenantry issuer`: platforms whose JWTs enrol workloads.

use std::path::PathBuf;

use clap::ArgGroup;
use serde_json::json;
use tenantry_authority::{Issuer, IssuerKeys, Role};
use tenantry_core::cert::certificates_from_pem;
use tenantry_core::jwt::{AgentTemplate, JwtRule, KeySet, SubjectPattern};
use tenantry_core::{Agent, Group, Groups, Result, Tenant, text};
use tenantry_node::files;

use crate::args::{self, print, print_json, print_table, read_file};
use crate::service::{Dir, trimmed, warn_of_case};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Let the holders of a platform's JWTs enrol. Run it again with the same rule to give new keys
    #[command(
        after_help = "Example:\n  tenantry issuer add --dir east --name k8s --iss https://kubernetes.default.svc \
                            --discover \\\n    --audience tenantry --subject 'system:serviceaccount:shop:*' --tenant acme"
    )]
    Add(Box<Add>),
    /// List the issuers
    #[command(after_help = "Example:\n  tenantry issuer list --dir east")]
    List {
        #[command(flatten)]
        dir: Dir,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove an issuer. Its workloads lapse when their leaves end
    #[command(after_help = "Example:\n  tenantry issuer remove --dir east k8s")]
    #[command(group(ArgGroup::new("which").required(true).args(["issuer", "name"])))]
    Remove {
        #[command(flatten)]
        dir: Dir,
        /// The issuer's name
        #[arg(value_parser = args::agent)]
        issuer: Option<Agent>,
        /// The same, as a flag
        #[arg(long, value_parser = args::agent)]
        name: Option<Agent>,
    },
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("source").required(true).args(["jwks", "discover"])))]
pub(crate) struct Add {
    #[command(flatten)]
    dir: Dir,
    /// A name for this rule
    #[arg(long, value_parser = args::agent)]
    name: Agent,
    /// The exact `iss` of the JWTs
    #[arg(long)]
    iss: String,
    /// The issuer's public keys, as a JWK set
    #[arg(long, value_name = "FILE")]
    jwks: Option<PathBuf>,
    /// Fetch the keys by the OpenID discovery document under --iss, and follow their rotation
    #[arg(long)]
    discover: bool,
    /// Trust these PEM certificates for discovery, in place of the system's
    #[arg(long, value_name = "FILE", conflicts_with = "jwks")]
    discovery_ca: Option<PathBuf>,
    /// Send the bearer token in this file for discovery. Every server reads it at each fetch
    #[arg(long, value_name = "FILE", conflicts_with = "jwks")]
    discovery_token_file: Option<PathBuf>,
    /// What `aud` must include. Use a value that only this region accepts
    #[arg(long)]
    audience: String,
    /// What `sub` must be, with * for any text
    #[arg(long, value_name = "PATTERN", value_parser = trimmed::<SubjectPattern>)]
    subject: SubjectPattern,
    /// The tenant of its workloads
    #[arg(long, value_parser = args::tenant)]
    tenant: Tenant,
    /// Put them in this group of the tenant's policy. Repeat it for several
    #[arg(long, value_delimiter = ',', value_parser = trimmed::<Group>)]
    group: Vec<Group>,
    /// Their name, with {namespace}, {serviceaccount}, {pod}, {1} for the first * of --subject, or a claim in braces
    /// [default: what the workload asks for, or else the last part of its subject]
    #[arg(long, value_name = "TEMPLATE", value_parser = trimmed::<AgentTemplate>)]
    agent: Option<AgentTemplate>,
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Add(add) => add.run(),
        Command::List { dir, json } => list(dir.open(Role::Region)?.issuers()?, json),
        Command::Remove { dir, issuer, name } => {
            let name = issuer.or(name).expect("clap requires one of the two");
            dir.open(Role::Region)?.remove_issuer(&name)?;
            print(format!(
                "removed issuer {name}; its workloads lapse when their leaves end, unless you revoke them now"
            ))
        }
    }
}

impl Add {
    fn run(self) -> Result<()> {
        let certificates = |file: &[u8]| {
            Ok(certificates_from_pem(file)?.iter().map(|der| text::to_pem("CERTIFICATE", der)).collect::<String>())
        };
        let absolute = |file: PathBuf| std::path::absolute(&file).map_err(files::cannot("find", &file));
        let keys = match self.jwks {
            Some(file) => IssuerKeys::Given(read_file(&file, KeySet::parse)?),
            None => IssuerKeys::Discovered {
                roots: self.discovery_ca.map(|file| read_file(&file, certificates)).transpose()?,
                token_file: self.discovery_token_file.map(absolute).transpose()?,
            },
        };
        let (iss, audience) = (self.iss.trim().into(), self.audience.trim().into());
        let rule = JwtRule { iss, audience, subject: self.subject, agent: self.agent };
        let issuer = Issuer { name: self.name, tenant: self.tenant, groups: Groups::new(self.group)?, rule, keys };
        let region = self.dir.open(Role::Region)?;
        warn_of_case("tenant", issuer.tenant.as_str(), region.tenants()?.iter().map(Tenant::as_str));
        region.add_issuer(&issuer)?;
        print(format!("added issuer {0}; `tenantry token create --issuer {0}` prints its token", issuer.name))
    }
}

fn list(issuers: Vec<Issuer>, json: bool) -> Result<()> {
    let keys = |issuer: &Issuer| if matches!(issuer.keys, IssuerKeys::Given(_)) { "given" } else { "discovered" };
    if json {
        let describe = |issuer @ Issuer { name, tenant, groups, rule, .. }: &Issuer| {
            let JwtRule { iss, audience, subject, agent } = rule;
            json!({"name": name, "tenant": tenant, "groups": groups, "iss": iss, "audience": audience,
                   "subject": subject, "agent": agent, "keys": keys(issuer)})
        };
        return print_json(&issuers.iter().map(describe).collect::<Vec<_>>());
    }
    let rows = issuers.iter().map(|issuer @ Issuer { name, tenant, groups, rule, .. }| {
        let [iss, audience, subject] =
            [&rule.iss, &rule.audience, &rule.subject.to_string()].map(|it| it.escape_debug().to_string());
        [name.to_string(), tenant.to_string(), groups.to_string(), iss, audience, subject, keys(issuer).into()]
    });
    print_table(["NAME", "TENANT", "GROUPS", "ISS", "AUDIENCE", "SUBJECT", "KEYS"], rows)
}
