//! `tenantry ca`: the CAs of other PKIs whose certificates connect as a tenant's agents.

use std::path::PathBuf;

use clap::ArgGroup;
use tenantry_authority::api::Administration;
use tenantry_authority::{ForeignCaInfo, Role};
use tenantry_core::foreign::{Binding, CaName, CommonName, Crl, ForeignCertificate, Revocation, Serial};
use tenantry_core::text::{Quoted, timestamp};
use tenantry_core::{Result, Tenant};
use tenantry_node::now;

use crate::args::{self, note, print, print_json, print_table, read_file};
use crate::service::{Dir, trimmed, warn_of_case};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Let the certificates that a CA signed connect as agents of one tenant. Run it again to give a newer CRL
    #[command(after_help = "Example:\n  \
        tenantry ca add --dir east --name corp --cert issuing-ca.pem --tenant acme --crl corp.crl")]
    Add(Add),
    /// List the CAs
    #[command(after_help = "Example:\n  tenantry ca list --dir east")]
    List {
        #[command(flatten)]
        dir: Dir,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Revoke certificates of a CA for good, which closes their connections
    #[command(after_help = "Examples:\n  tenantry ca revoke --dir east --name corp --serial 4F:2A:91\n  \
        tenantry ca revoke --dir east --name corp --agent orders.example.com")]
    Revoke(Revoke),
    /// Stop trusting a CA, which closes the connections of its certificates
    #[command(after_help = "Example:\n  tenantry ca remove --dir east corp")]
    #[command(group(ArgGroup::new("which").required(true).args(["ca", "name"])))]
    Remove {
        #[command(flatten)]
        dir: Dir,
        /// The CA's name
        #[arg(value_name = "NAME", value_parser = trimmed::<CaName>)]
        ca: Option<CaName>,
        /// The CA's name, as a flag
        #[arg(long, value_parser = trimmed::<CaName>)]
        name: Option<CaName>,
    },
}

#[derive(clap::Args)]
pub(crate) struct Add {
    #[command(flatten)]
    dir: Dir,
    /// A name for the CA, which becomes part of its agents' identities
    #[arg(long, value_parser = trimmed::<CaName>)]
    name: CaName,
    /// The certificate of the CA that signs the clients' certificates directly, as PEM or DER
    #[arg(long, value_name = "FILE")]
    cert: PathBuf,
    /// The tenant whose agents they become
    #[arg(long, value_parser = args::tenant)]
    tenant: Tenant,
    /// The CA's revocation list, as PEM or DER
    #[arg(long, value_name = "FILE")]
    crl: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("which").required(true).args(["serial", "agent", "cert"])))]
pub(crate) struct Revoke {
    #[command(flatten)]
    dir: Dir,
    /// The CA's name
    #[arg(long, value_parser = trimmed::<CaName>)]
    name: CaName,
    /// The certificate with this serial number
    #[arg(long, value_name = "HEX")]
    serial: Option<Serial>,
    /// Every certificate with this common name, future ones included
    #[arg(long, value_name = "CN")]
    agent: Option<String>,
    /// The certificate in this file
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
}

pub(crate) fn run(command: Command) -> Result<()> {
    match command {
        Command::Add(arguments) => add(arguments),
        Command::List { dir, json } => list(&dir.open(Role::Region)?.foreign_cas()?, json),
        Command::Revoke(arguments) => revoke(arguments),
        Command::Remove { dir, ca, name } => ca.or(name).into_iter().try_for_each(|name| {
            dir.open(Role::Region)?.remove_foreign_ca(&name)?;
            print(format!("removed the CA '{name}'"))
        }),
    }
}

fn add(Add { dir, name, cert, tenant, crl }: Add) -> Result<()> {
    let certificate = read_file(&cert, ForeignCertificate::from_file)?;
    let crl = crl.map(|path| read_file(&path, |file| Crl::from_file(file, &certificate))).transpose()?;
    let overdue = crl.as_ref().and_then(Crl::next_update).filter(|at| *at < now());
    let region = dir.open(Role::Region)?;
    warn_of_case("tenant", tenant.as_str(), region.tenants()?.iter().map(Tenant::as_str));
    let ca = region.add_foreign_ca(&Binding { name, tenant, certificate, crl })?;
    if let Some(at) = overdue {
        note(format!("warning: a newer CRL was due at {}; fetch it, and run this again", timestamp(at)));
    }
    print(format!(
        "the certificates that {} signed connect as {} until {}; revoked: {}",
        Quoted(&ca.subject),
        ca.identities,
        timestamp(ca.not_after),
        ca.revoked_serials.len() + ca.revoked_agents.len(),
    ))
}

fn list(cas: &[ForeignCaInfo], json: bool) -> Result<()> {
    if json {
        return print_json(&cas);
    }
    let row = |ca: &ForeignCaInfo| {
        [
            ca.name.to_string(),
            ca.tenant.to_string(),
            ca.identities.clone(),
            timestamp(ca.not_after),
            (ca.revoked_serials.len() + ca.revoked_agents.len()).to_string(),
            Quoted(&ca.subject).to_string(),
        ]
    };
    print_table(["NAME", "TENANT", "IDENTITIES", "EXPIRES", "REVOKED", "SUBJECT"], cas.iter().map(row))
}

fn revoke(Revoke { dir, name, serial, agent, cert }: Revoke) -> Result<()> {
    let region = dir.open(Role::Region)?;
    let revocation = match (serial, cert) {
        (Some(serial), _) => Revocation::Serial(serial),
        (None, Some(path)) => read_file(&path, |file| region.foreign_revocation_of(&name, file))?,
        (None, None) => Revocation::Agents(CommonName::readings(&agent.unwrap_or_default())?),
    };
    region.revoke_foreign(&name, &revocation)?;
    print(format!("revoked {revocation} of the CA '{name}'"))
}

/// The CAs that end with `tenant`. The API does not list them, so over HTTPS only the audit log names them.
pub(crate) fn bound_to(region: &Administration, tenant: &Tenant) -> Result<Vec<CaName>> {
    let Administration::Local(region) = region else { return Ok(Vec::new()) };
    Ok(region.foreign_cas()?.into_iter().filter(|ca| ca.tenant == *tenant).map(|ca| ca.name).collect())
}
