//! What `tenantry region` and `tenantry global` have in common.

use std::net::SocketAddr;
use std::path::PathBuf;

use tenantry_authority::{Authority, Listen, Role, Settings, Signals};
use tenantry_core::{Fingerprint, Region, Result};
use tenantry_node::client::Url;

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
    #[arg(long)]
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
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Accept only regions that this fabric root certified
    #[arg(long, value_name = "FINGERPRINT")]
    root: Option<Fingerprint>,
}

impl Options {
    pub(crate) fn apply(&self, settings: &mut Settings) {
        settings.listen = self.listen.or(settings.listen);
        settings.root = self.root.or(settings.root);
    }
}

#[derive(clap::Args)]
pub(crate) struct Serve {
    #[command(flatten)]
    dir: Dir,
    /// Where to listen [default: as given to `init`, or else loopback at the URL's port]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Serve /metrics and /healthz here, over plain HTTP
    #[arg(long, value_name = "IP:PORT")]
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
