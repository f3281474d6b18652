//! What `tenantry region` and `tenantry global` have in common.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use tenantry_authority::api::Administration;
use tenantry_authority::{Authority, Listen, Role, Settings, Signals};
use tenantry_core::{Error, Fingerprint, Region, Result, TenantSet};
use tenantry_node::client::Url;

use crate::args::{self, Limit, TokenSource, print, tenants_in_words};
use crate::placement;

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

    /// Opens the directory without reading its store.
    pub(crate) fn open_unread(&self) -> Result<Authority> {
        Authority::open(&self.dir)
    }
}

/// The service that a command administers.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Administered {
    /// The service's directory
    #[arg(long)]
    dir: Option<PathBuf>,
    /// In place of --dir: over the network, as the administrator whose identity directory this is
    #[arg(long = "as", value_name = "ID")]
    identity: Option<PathBuf>,
}

impl Administered {
    pub(crate) fn open(&self) -> Result<Administration> {
        match (&self.identity, &self.dir) {
            (Some(identity), _) => Administration::remote(identity),
            (None, dir) => {
                Authority::open(dir.as_ref().expect("clap requires one of the two")).map(Administration::Local)
            }
        }
    }
}

/// Gives a service these URLs, of which there is at least one. A repeated one counts once.
fn set_urls(settings: &mut Settings, urls: &[Url]) {
    let mut distinct =
        urls.iter().enumerate().filter(|(index, url)| !urls[..*index].contains(url)).map(|it| it.1.clone());
    if let Some(first) = distinct.next() {
        (settings.url, settings.more_urls) = (first, distinct.collect());
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Init {
    #[command(flatten)]
    dir: Dir,
    /// Its name, unique in the mesh
    #[arg(long, value_parser = trimmed::<Region>)]
    name: Region,
    /// Where others reach it: https://HOST:PORT. Repeat it for several servers
    #[arg(long, required = true, num_args = 1..)]
    url: Vec<Url>,
    /// The URL is a TLS-terminating proxy, whose certificate callers check against their system roots
    #[arg(long)]
    behind_proxy: bool,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    placement: placement::Flags,
}

impl Init {
    pub(crate) fn run(self, role: Role, edit: impl FnOnce(&mut Settings)) -> Result<()> {
        let mut settings = Settings::new(self.url[0].clone());
        set_urls(&mut settings, &self.url);
        settings.behind_proxy = self.behind_proxy;
        self.options.apply(&mut settings);
        edit(&mut settings);
        Authority::init(&self.dir.dir, role, &self.name, settings, &self.placement.placement())?;
        print(format!("made {0} {1}; start it with `tenantry {0} serve`", role.name(), self.name))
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
    /// The file of the keys' passphrase, in place of the one that the service has recorded
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

impl Serve {
    pub(crate) fn run(self, role: Role) -> Result<()> {
        let signals = Signals::catch()?;
        let mut listen = Listen::default();
        (listen.address, listen.metrics) = (self.listen, self.metrics);
        let server = self
            .passphrase_file
            .into_iter()
            .fold(self.dir.open(role)?, Authority::with_passphrase_file)
            .serve(listen)?;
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
    /// Where others reach it. Repeat it for several servers. Those who have joined learn the list from its record
    #[arg(long, num_args = 1..)]
    url: Vec<Url>,
    /// Whether the URLs are TLS-terminating proxies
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
        set_urls(settings, &self.url);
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
