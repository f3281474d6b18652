//! The health check: as a running service answers it, and as another process asks for it.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenantry_core::ErrorKind;
use tenantry_node::client::{Client, Endpoint};
use tenantry_node::files;

use super::{Service, lock};
use crate::Authority;
use crate::error::{Error, Result};

/// The writer thread reports several times a second. After this long without a report it counts as stuck.
const STALLED: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// What the writer thread last reported.
pub(super) struct WriterHealth {
    pub(super) last_turn: Instant,
    /// Why the last write failed, until one succeeds.
    pub(super) failure: Option<Error>,
    /// Whether the keys signed when they were last tried.
    pub(super) keys: Result<()>,
}

impl Service {
    /// Fails if the service cannot do its job. A global that cannot be reached is no such case.
    pub(super) fn health(&self) -> Result<()> {
        if self.view().state.recovery.is_some() {
            return Err(Error::Recovering);
        }
        let writer = lock(&self.writer_health);
        match (&writer.failure, writer.last_turn.elapsed()) {
            (Some(failure), _) => Err(failure.clone()),
            (None, idle) if idle >= STALLED => Err(Error::WriterStalled { seconds: idle.as_secs() }),
            (None, _) => writer.keys.clone(),
        }
    }
}

impl Authority {
    /// Asks the running service, over its own listener, whether it can do its job. Fails if it says no, if nothing
    /// serves the directory, or if no answer comes within five seconds. If the store is in PostgreSQL and nothing serves
    /// this copy of the directory, it asks at the service's URLs.
    pub fn health(&self) -> tenantry_core::Result<()> {
        if let Some(acting) = &self.acting {
            return Ok(acting.health.clone()?);
        }
        let view = self.view()?;
        let public = view.endpoint().at(&view.state.settings.addresses(0));
        if !self.is_served() {
            let elsewhere =
                self.stores.is_shared().then(|| Client::any_of(public)?.post("/v1/health", "", 0).map(drop));
            return elsewhere.unwrap_or_else(|| Err(Error::NotServing(view.state.role).into()));
        }
        let recorded = fs::read_to_string(self.address_file()).ok().and_then(|text| text.trim().parse().ok());
        let address = dialable(recorded.unwrap_or_else(|| view.state.settings.address()));
        let url = format!("https://{address}").parse()?;
        let deadline = Instant::now() + PROBE_TIMEOUT;
        // Every release answers this route, so a failure here means that the process does not answer at all.
        let greet = |endpoint: Endpoint| {
            let client = Client::direct(vec![endpoint], Arc::new(move || Instant::now() >= deadline))?;
            client.post("/v1/hello", r#"{"nonce": "health"}"#, 0).map(|_| client)
        };
        // The public URL serves a caller in another container, which cannot reach the listener's own address.
        let client = greet(Endpoint { url, key: view.fingerprint(), behind_proxy: false })
            .or_else(|error| if Instant::now() < deadline { greet(view.endpoint()) } else { Err(error) })
            .map_err(|_| Error::NotAnswering { address })?;
        match client.post("/v1/health", "", 0) {
            // Release 0.1 lacks this route, and may still be running after the command was upgraded.
            Err(error) if error.kind() == ErrorKind::InvalidArgument && view.state.recovery.is_none() => Ok(()),
            Err(error) if error.kind() == ErrorKind::InvalidArgument => Err(Error::Recovering.into()),
            outcome => outcome.map(drop),
        }
    }

    /// Notes where the service listens, which `--listen` may have changed from its settings.
    pub(super) fn record_address(&self, address: SocketAddr) {
        // A full disk must not keep a region from starting, since it can still serve its bundle.
        if let Err(error) = files::write(&self.address_file(), format!("{address}\n").as_bytes(), files::PUBLIC) {
            tracing::warn!("`tenantry status --check` may not find the service: {error}");
        }
    }

    fn address_file(&self) -> PathBuf {
        self.dir().join(".serve.address")
    }
}

/// The address at which this machine reaches a listener.
fn dialable(listener: SocketAddr) -> SocketAddr {
    match listener.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, listener.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, listener.port()).into(),
        _ => listener,
    }
}
