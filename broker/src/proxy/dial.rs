//! Finds a broker for each local connection, and tells the operator why when there is none.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tenantry_core::{Error, ErrorKind, Region, Result};
use tenantry_node::Node;
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::relay::Ending;
use crate::client::{BrokerAddress, CONNECT, Route};
use crate::transport::Transport;

/// How long a local connection waits for a broker. Each broker is tried at least once, however long that takes.
const PATIENCE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// While one kind of trouble lasts, it is logged this often.
const REPEAT: Duration = Duration::from_secs(30);

pub(super) struct Dialler {
    node: Node,
    routes: Vec<Route>,
    /// The route to try first: the one that answered last, or the one after a broker that refused this identity.
    preferred: AtomicUsize,
    /// When each kind of trouble was last logged, for a route or else for the identity.
    logged: Mutex<HashMap<(Option<usize>, &'static str), Instant>>,
}

impl Dialler {
    pub(super) fn new(node: Node, brokers: Vec<BrokerAddress>, region: Option<&Region>) -> Result<Self> {
        if brokers.is_empty() {
            return Err(ErrorKind::InvalidArgument.because("give at least one broker"));
        }
        let routes = brokers.into_iter().map(|broker| Route::new(&node, broker, region)).collect::<Result<_>>()?;
        Ok(Self { node, routes, preferred: 0.into(), logged: Mutex::default() })
    }

    pub(super) fn node(&self) -> &Node {
        &self.node
    }

    /// A connection to a broker, with the number of its route. If there is none, the log says why.
    pub(super) async fn connect(self: &Arc<Self>) -> Option<(usize, Transport)> {
        let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            if let Err(why) = self.node.check_own_leaf() {
                // The node's thread renews an expired leaf as soon as it can, but nothing cures a revocation.
                let is_revoked = why.kind() == ErrorKind::Revoked;
                if is_revoked || start.elapsed() >= LONGEST_PAUSE {
                    self.report(None, why);
                }
                if is_revoked {
                    return None;
                }
            } else if let Some(connected) = self.try_each().await {
                return Some(connected);
            }
            if start.elapsed() + pause >= PATIENCE {
                return None;
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn try_each(self: &Arc<Self>) -> Option<(usize, Transport)> {
        let first = self.preferred.load(Relaxed);
        for at in (first..self.routes.len()).chain(0..first) {
            let route = &self.routes[at];
            match timeout(CONNECT, open(route)).await.unwrap_or_else(|_| Err(route.silent())) {
                Ok(transport) => return Some((at, transport)),
                Err(why) => self.report(Some(at), why),
            }
        }
        None
    }

    /// Notes that a broker has sent its first byte, and so has accepted the certificate.
    pub(super) fn note_answer(&self, at: usize) {
        self.preferred.store(at, Relaxed);
        let mut logged = self.logged();
        let before = logged.len();
        logged.retain(|(route, _), _| route.is_some_and(|route| route != at));
        if logged.len() < before {
            tracing::info!("connected to {} as {}", self.routes[at].broker, self.node.identity());
        }
    }

    /// Explains the end of a connection, where the application cannot have been told why.
    pub(super) fn note_end(self: &Arc<Self>, at: usize, ending: Ending) {
        match (ending, self.node.check_own_leaf()) {
            (Ending::Application, _) | (Ending::Broker, Ok(())) => {}
            (_, Err(why)) => self.report(None, why),
            (Ending::Unanswered(failure), Ok(())) => {
                self.preferred.store((at + 1) % self.routes.len(), Relaxed);
                let error = failure.map_or(io::ErrorKind::UnexpectedEof.into(), io::Error::other);
                self.report(Some(at), self.routes[at].handshake_failed(&error));
            }
        }
    }

    /// Logs trouble with a route, or else with the identity. Where the region may be the cause, it adds the node's
    /// health, since a leaf or a bundle goes stale while the region is down.
    fn report(self: &Arc<Self>, at: Option<usize>, why: Error) {
        let (mut logged, trouble) = (self.logged(), (at, why.kind().name()));
        if logged.get(&trouble).is_some_and(|last| last.elapsed() < REPEAT) {
            return;
        }
        logged.insert(trouble, Instant::now());
        drop(logged);
        let identity = self.node.identity();
        tracing::warn!("cannot connect as {identity}: {why}");
        if matches!(why.kind(), ErrorKind::Expired | ErrorKind::Untrusted) {
            let dialler = self.clone();
            // The first check of health asks the region, which may take seconds.
            tokio::task::spawn_blocking(move || {
                dialler.node.health().unwrap_or_else(|cause| tracing::warn!("{identity} is not up to date: {cause}"));
            });
        }
    }

    fn logged(&self) -> MutexGuard<'_, HashMap<(Option<usize>, &'static str), Instant>> {
        self.logged.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn open(route: &Route) -> Result<Transport> {
    let socket = reach(&route.broker).await.map_err(|error| route.unreachable(&error))?;
    let handshake = TlsConnector::from(route.tls.clone()).connect(route.broker.host.clone(), socket);
    let (socket, tls) = handshake.await.map_err(|error| route.handshake_failed(&error))?.into_inner();
    Ok(Transport::new(socket, tls))
}

async fn reach(broker: &BrokerAddress) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in lookup_host(broker.to_string()).await? {
        let attempt = async {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_keepalive(true)?;
            socket.set_nodelay(true)?;
            socket.connect(address).await
        };
        match attempt.await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
