//! What `tenantry region` and `tenantry global` have in common.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use tenantry_authority::{Authority, Listen, Role, Settings, Signals};
use tenantry_core::{Error, Fingerprint, Region, Result, TenantSet};
use tenantry_node::client::Url;

use crate::args::{self, Limit, TokenSource, print, tenants_in_words};

/// Parses a name or a key without the white space that copying and pasting leaves around it.
pub(crate) fn trimmed<T: FromStr<Err = Error>>(text: &str) -> Result<T> {
    text.trim().parse()
}

/// Parses `IP:PORT`, or `localhost:PORT`.
pub(crate) fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().to_ascii_lowercase();
    let address = text.strip_prefix("localhost:").map_or(text.clone(), |port| format!("127.0.0.1:{port}"));
    address.parse().map_err(|_| "give an IP address and a port, such as 127.0.0.1:7443, or 0.0.0.0:7443 for all".into())
}

/// Warns if `typed` is none of the `known` names and differs from one only in case, which makes it another name.
pub(crate) fn warn_of_case<'a>(what: &str, typed: &str, known: impl IntoIterator<Item = &'a str>) {
    let similar: Vec<_> = known.into_iter().filter(|name| name.eq_ignore_ascii_case(typed)).collect();
    if let Some(name) = similar.first().filter(|_| !similar.contains(&typed)) {
        args::note(format!("warning: {what} '{typed}' is not the existing {what} '{name}'; names are case-sensitive"));
    }
}

#[derive(clap::Args)]
pub(crate) struct Dir {
    /// The service's directory
    #[arg(long)]
    pub(crate) dir: PathBuf,
}

impl Dir {
    pub(crate) fn open(&self, role: Role) -> Result<Authority> {
        Authority::open_as(&self.dir, role)
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Init {
    #[command(flatten)]
    pub(crate) dir: Dir,
    /// Its name, unique in the mesh
    #[arg(long, value_parser = trimmed::<Region>)]
    pub(crate) name: Region,
    /// Where others reach it: https://HOST:PORT
    #[arg(long)]
    url: Url,
    /// The URL is a TLS-terminating proxy, whose certificate callers check against their system roots
    #[arg(long)]
    behind_proxy: bool,
    #[command(flatten)]
    options: Options,
}

impl Init {
    pub(crate) fn settings(&self) -> Settings {
        let mut settings = Settings::new(self.url.clone());
        settings.behind_proxy = self.behind_proxy;
        self.options.apply(&mut settings);
        settings
    }
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where `serve` listens [default: loopback, at the URL's port]
    #[arg(long, value_name = "IP:PORT", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// Accept only regions that this fabric root certified
    #[arg(long, value_name = "FINGERPRINT", value_parser = trimmed::<Fingerprint>)]
    root: Option<Fingerprint>,
    /// Refuse further connections from an address that holds this many, or 'unlimited'. All nodes behind one NAT
    /// gateway or proxy count together [default: unlimited, and a full service takes from the largest holder]
    #[arg(long, value_name = "N", value_parser = args::uses)]
    max_connections_per_address: Option<Limit<u32>>,
}

impl Options {
    pub(crate) fn apply(&self, settings: &mut Settings) {
        settings.listen = self.listen.or(settings.listen);
        settings.root = self.root.or(settings.root);
        if let Some(Limit(limit)) = self.max_connections_per_address {
            settings.max_connections_per_address = limit.and_then(NonZeroU32::new);
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Serve {
    #[command(flatten)]
    dir: Dir,
    /// Where to listen [default: as given to `init`, or else loopback at the URL's port]
    #[arg(long, value_name = "IP:PORT", value_parser = listen_address)]
    listen: Option<SocketAddr>,
    /// Serve /metrics and /healthz here, over plain HTTP
    #[arg(long, value_name = "IP:PORT", value_parser = listen_address)]
    metrics: Option<SocketAddr>,
}

impl Serve {
    pub(crate) fn run(self, role: Role) -> Result<()> {
        let signals = Signals::catch()?;
        let mut listen = Listen::default();
        (listen.address, listen.metrics) = (self.listen, self.metrics);
        let server = self.dir.open(role)?.serve(listen)?;
        server.metrics_address().inspect(|address| tracing::info!("metrics are at http://{address}/metrics"));
        tracing::info!("the {} is listening on {}", role.name(), server.address());
        signals.wait();
        Ok(())
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Set {
    #[command(flatten)]
    pub(crate) dir: Dir,
    /// The URL for new tokens. Those who have joined keep dialling the old one
    #[arg(long)]
    url: Option<Url>,
    /// Whether that URL is a TLS-terminating proxy
    #[arg(long, value_name = "BOOL")]
    behind_proxy: Option<bool>,
    #[command(flatten)]
    options: Options,
    /// Stop requiring a fabric root's endorsement
    #[arg(long, conflicts_with = "root")]
    no_root: bool,
}

impl Set {
    pub(crate) fn apply(&self, settings: &mut Settings) {
        self.options.apply(settings);
        settings.url = self.url.as_ref().unwrap_or(&settings.url).clone();
        settings.behind_proxy = self.behind_proxy.unwrap_or(settings.behind_proxy);
        settings.root = settings.root.filter(|_| !self.no_root);
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Join {
    #[command(flatten)]
    dir: Dir,
    #[command(flatten)]
    token: TokenSource,
    /// Carry only these of the invitation's tenants
    #[arg(long, default_value = "*")]
    tenants: TenantSet,
}

impl Join {
    pub(crate) fn run(self, role: Role) -> Result<()> {
        let (global, carried) = self.dir.open(role)?.join(&self.token.read()?, &self.tenants)?;
        print(format!("joined global {global} for {}", tenants_in_words(&carried)))
    }
}

#[derive(clap::Args)]
pub(crate) struct DropPin {
    #[command(flatten)]
    dir: Dir,
    /// The region that has a new key
    #[arg(long, value_name = "NAME", value_parser = trimmed::<Region>)]
    region: Region,
}

impl DropPin {
    pub(crate) fn run(self, role: Role) -> Result<()> {
        let service = self.dir.open(role)?;
        warn_of_case("region", self.region.as_str(), service.status()?.regions.iter().map(|it| it.name.as_str()));
        let next = service.drop_pin(&self.region)?;
        let next = next.map_or("the next key that is granted".into(), |key| format!("key {key}"));
        let invitations = if role == Role::Global { ", and its open invitations are void" } else { "" };
        print(format!("dropped the key of region {}; it is pinned to {next}{invitations}", self.region))
    }
}
