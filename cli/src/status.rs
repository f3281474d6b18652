//! `tenantry status`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde_json::json;
use tenantry_authority::api::{Administration, GetStatus, ListBrokers, Report};
use tenantry_authority::{Authority, Census, PeerStatus, RegionStatus, Role};
use tenantry_core::text::timestamp;
use tenantry_core::{ErrorKind, Fingerprint, Groups, Identity, Result, Uid};
use tenantry_node::client::Url;
use tenantry_node::now;

use crate::args::{print, print_json, print_table, tenants_in_words};
use crate::{identity, root, tenant};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tenantry status --dir east\n  tenantry status --dir ids/a1 --json")]
pub(crate) struct Args {
    /// The directory of an identity, a region, a global or a root
    #[arg(long, required_unless_present = "administrator")]
    dir: Option<PathBuf>,
    /// In place of --dir: show the region over the network, as the administrator whose identity directory this is
    #[arg(long = "as", value_name = "ID", conflicts_with = "dir")]
    administrator: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Exit with 1 if the identity is not healthy, the service does not answer or cannot issue, or the root has expired
    #[arg(long)]
    check: bool,
    /// For a region, exit with 1 if a broker lags behind the tenant policies, or is too old to enforce them
    #[arg(long)]
    check_brokers: bool,
}

#[derive(Serialize)]
struct NodeStatus {
    kind: &'static str,
    identity: Identity,
    uid: Uid,
    groups: Groups,
    key: Fingerprint,
    url: Url,
    urls: Vec<Url>,
    not_after: u64,
    expires_in: i64,
    healthy: bool,
    problem: Option<String>,
    regions: Vec<RegionStatus>,
}

pub(crate) fn run(Args { dir, administrator, json, check, check_brokers }: Args) -> Result<()> {
    let dir = dir.unwrap_or_default();
    let administration = match administrator {
        Some(identity) => Some(Administration::remote(&identity)?),
        None if check_brokers => Some(Administration::Local(Authority::open_as(&dir, Role::Region)?)),
        None => Authority::exists(&dir).then(|| Authority::open(&dir)).transpose()?.map(Administration::Local),
    };
    let health = match &administration {
        Some(administration) => service(&administration.call(GetStatus {})?, json)?,
        None if tenantry_node::is_enrolled(&dir) => node(&dir, json)?,
        None => root(&dir, json)?,
    };
    if check {
        health?;
    }
    let region = administration.filter(|_| check_brokers);
    region.map_or(Ok(()), |region| tenant::check_brokers(&region.call(ListBrokers { cursor: None })?.brokers))
}

/// Prints a root's status, and returns its health.
fn root(dir: &Path, json: bool) -> Result<Result<()>> {
    let none = || format!("{} holds no identity, region, global or root; check --dir", dir.display());
    let certificate = root::certificate(dir).ok_or_else(|| ErrorKind::Io.because(none()))??;
    let (key, not_after) = (certificate.key(), certificate.validity().not_after);
    if json {
        print_json(&json!({"kind": "root", "key": key, "not_after": not_after}))?;
    } else {
        field("root", key)?;
        field("expires", when(not_after))?;
    }
    let expired = ErrorKind::Expired.because("the root's certificate has expired; move the regions to a new root");
    Ok(if now() <= not_after { Ok(()) } else { Err(expired) })
}

/// Prints a node's status, and returns its health.
fn node(dir: &Path, json: bool) -> Result<Result<()>> {
    let node = identity::open(dir)?;
    let health = node.health();
    let snapshot = node.snapshot();
    let regions = snapshot.bundle.regions().map(|(name, trust)| {
        RegionStatus::new(name.clone(), trust.key, trust.scope.clone(), trust.record.as_ref().map(|it| it.sequence))
    });
    let mut regions: Vec<_> = regions.collect();
    regions.sort_by(|a, b| a.name.cmp(&b.name));
    let leaf = snapshot.credential.leaf();
    let status = NodeStatus {
        kind: "node",
        identity: leaf.identity().clone(),
        uid: leaf.uid().clone(),
        groups: leaf.groups().clone(),
        key: leaf.key().fingerprint(),
        url: node.url(),
        urls: node.client()?.endpoints().iter().map(|endpoint| endpoint.url.clone()).collect(),
        not_after: leaf.validity().not_after,
        expires_in: leaf.validity().not_after.cast_signed() - now().cast_signed(),
        healthy: health.is_ok(),
        problem: health.as_ref().err().map(ToString::to_string),
        regions,
    };
    if json {
        return print_json(&status).map(|()| health);
    }
    field("identity", &status.identity)?;
    field("uid", &status.uid)?;
    if !status.groups.is_empty() {
        field("groups", &status.groups)?;
    }
    status.urls.iter().try_for_each(|url| field("region", url))?;
    field("expires", when(status.not_after))?;
    field("health", status.problem.as_deref().unwrap_or("ok"))?;
    print_regions(&status.regions).map(|()| health)
}

/// Prints a service's status, and returns its health.
fn service(report: &Report, json: bool) -> Result<Result<()>> {
    let Report { status, problem, .. } = report;
    let health = problem.as_ref().map_or(Ok(()), |problem| Err(ErrorKind::Unavailable.because(problem)));
    if json {
        return print_json(report).map(|()| health);
    }
    field(status.kind.name(), &status.name)?;
    status.settings.urls().try_for_each(|url| field("url", url))?;
    field("state", problem.as_deref().unwrap_or("serving"))?;
    field("store", &status.store)?;
    field("keys", &status.keys)?;
    field("key", status.key)?;
    field("public key", status.public_key)?;
    status.settings.root.map_or(Ok(()), |root| field("root", root))?;
    if let Some(census) = &status.nodes {
        field("leaves hold", span(status.settings.leaf_ttl))?;
        status.settings.policy_from.as_ref().map_or(Ok(()), |author| field("policy from", author))?;
        print_census(census)?;
    }
    let brokers = status.brokers.iter().map(|it| [it.identity.agent.to_string(), it.state.describe().into()]);
    section(["BROKER", "TENANT POLICY"], brokers)?;
    let cas = status.cas.iter().map(|ca| {
        let state = if ca.adopted { format!("{}, under a company root", ca.state) } else { ca.state.clone() };
        [short(ca.key), state, ca.signs_from.map_or("-".into(), timestamp), when(ca.not_after)]
    });
    section(["CA", "STATE", "SIGNS FROM", "EXPIRES"], cas)?;
    let peers = status.peers.iter().map(|peer| {
        [format!("{} {}", peer.kind.name(), peer.name), tenants_in_words(&peer.tenants), contact(peer, status.serving)]
    });
    section(["PEER", "TENANTS", "CONTACT"], peers)?;
    print_regions(&status.regions).map(|()| health)
}

fn print_census(census: &Census) -> Result<()> {
    field("nodes", format!("{} valid, {} expired, {} revoked", census.valid, census.expired, census.revoked))?;
    let behind: Vec<_> = census.brokers_behind.iter().map(|broker| broker.agent.as_str()).collect();
    match behind.as_slice() {
        [] => field("brokers", "none has yet to fetch a revocation")?,
        _ => field("brokers", format!("yet to fetch the latest revocation: {}", behind.join(", ")))?,
    }
    let first = census.first_to_expire.iter().map(|node| [node.identity.to_string(), when(node.not_after)]);
    section(["FIRST TO EXPIRE", "IF THE REGION STOPPED NOW"], first)
}

fn contact(peer: &PeerStatus, serving: bool) -> String {
    let Some(url) = &peer.url else { return "it dials this service".into() };
    let state = match peer.contact.as_ref().filter(|_| serving) {
        None => format!("{url} is not dialled yet"),
        Some(contact) => match &contact.error {
            None => format!("in touch with {url} since {}", timestamp(contact.since)),
            Some(error) => format!("failing since {}: {error}", timestamp(contact.since)),
        },
    };
    if peer.leaving { format!("left, and yet to be told; {state}") } else { state }
}

fn print_regions(regions: &[RegionStatus]) -> Result<()> {
    let rows = regions.iter().map(|region| {
        let scope = region.scope.as_ref().map_or("not trusted".into(), tenants_in_words);
        let conflict = region.conflict.map(|key| format!(" (a second key is refused: {})", short(key)));
        let key = region.key.map_or("dropped".into(), short);
        let age = region.record_age.map_or("no record".into(), span);
        [region.name.to_string(), key, age, scope + &conflict.unwrap_or_default()]
    });
    section(["REGION", "KEY", "RECORD AGE", "SCOPE"], rows)
}

fn field(name: &str, value: impl std::fmt::Display) -> Result<()> {
    print(format!("{name:13}{value}"))
}

fn section<const N: usize>(heading: [&str; N], rows: impl ExactSizeIterator<Item = [String; N]>) -> Result<()> {
    if rows.len() == 0 { Ok(()) } else { print("").and_then(|()| print_table(heading, rows)) }
}

fn short(key: Fingerprint) -> String {
    format!("{:.16}", key.to_string())
}

fn when(at: u64) -> String {
    match at.checked_sub(now()) {
        Some(left) => format!("{} (in {})", timestamp(at), span(left)),
        None => format!("{} ({} ago)", timestamp(at), span(now().saturating_sub(at))),
    }
}

/// A length of time, to its two largest units.
pub(crate) fn span(seconds: u64) -> String {
    let text = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
