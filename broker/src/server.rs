//! Starting, keeping and stopping a broker.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::audit::Audit;
use tenantry_node::now;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::config::Config;
use crate::engine::Engine;
use crate::guard::Guard;
use crate::hub::Hub;
use crate::store::{Store, Writer};
use crate::trust::Trust;
use crate::uplink::Uplink;
use crate::{metrics, stomp};

const TICK: Duration = Duration::from_millis(100);
/// Connections that have yet to send CONNECT. Past this, the oldest makes room once it has had its `FAIR_CHANCE`.
const MAX_OPENING: usize = 1024;
const FAIR_CHANCE: Duration = Duration::from_secs(2);
/// How long clients get to take their last frames at shutdown.
const GRACE: Duration = Duration::from_secs(5);

/// How to start a [`Broker`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Options {
    /// The broker's identity directory.
    pub dir: PathBuf,
    /// How to enrol `dir` if it is new.
    pub enrolment: tenantry_node::Options,
    /// Where messages are kept.
    pub data: PathBuf,
    /// Where STOMP clients connect.
    pub listen: SocketAddr,
    /// Where to serve `/metrics` and `/healthz` over plain HTTP.
    pub metrics: Option<SocketAddr>,
    /// The settings.
    pub config: Config,
}

impl Options {
    /// With no enrolment and no metrics.
    pub fn new(dir: PathBuf, data: PathBuf, listen: SocketAddr, config: Config) -> Self {
        Self { dir, enrolment: tenantry_node::Options::default(), data, listen, metrics: None, config }
    }
}

/// What every connection uses.
pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) guard: Guard,
    pub(crate) hub: Arc<Hub>,
    pub(crate) uplink: Option<Uplink>,
}

/// A broker that is serving, on its own threads.
pub struct Broker {
    shared: Arc<Shared>,
    address: SocketAddr,
    metrics: Option<SocketAddr>,
    writer: Writer,
    /// The listeners, the uplink and the upkeep. None of them ends unless it has failed.
    tasks: JoinSet<()>,
    runtime: Runtime,
}

impl Broker {
    /// Checks and loads the store, and starts to listen.
    pub fn start(options: Options) -> Result<Self> {
        let Options { dir, enrolment, data, listen, metrics, config } = options;
        config.settings.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        _ = rlimit::increase_nofile_limit(u64::MAX);
        let trust = Trust::open(&dir, enrolment, config.settings.clone())?;
        let uplink = config.uplink.clone().map(|uplink| Uplink::new(uplink, &trust)).transpose()?;
        let mut engine = Engine::new(trust.policy());
        let store = Store::open(&data, &mut engine)?;
        Uplink::collect(uplink.as_ref(), &mut engine);
        let audit = Audit::open(config.audit_log.clone().unwrap_or_else(|| data.join("audit.jsonl")))?;
        let guard = Guard::new(trust, audit, config.settings.clone());
        let shared = Arc::new(Shared { config, guard, hub: Hub::new(engine).into(), uplink });

        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().thread_name("broker").build();
        let runtime = runtime.map_err(|error| ErrorKind::Io.because(format!("cannot start threads: {error}")))?;
        let entered = runtime.enter();
        let ((listener, address), admin) = (bind(listen)?, metrics.map(bind).transpose()?);
        let writer = Writer::start(store, shared.hub.clone())?;
        let mut tasks = JoinSet::new();
        tasks.spawn(upkeep(shared.clone()));
        tasks.spawn(accept(shared.clone(), listener));
        let metrics =
            admin.map(|(listener, address)| (tasks.spawn(metrics::serve(shared.clone(), listener)), address).1);
        Uplink::spawn(&shared, &mut tasks);
        drop(entered);
        Ok(Self { shared, address, metrics, writer, tasks, runtime })
    }

    /// Where STOMP clients connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where it serves metrics, if it does.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics
    }

    /// Serves until `wait`, which runs on a thread of its own, returns; or until the broker fails.
    ///
    /// It then answers the requests that it has taken, tells each client, and closes the store.
    pub fn serve_until(self, wait: impl FnOnce() + Send + 'static) -> Result<()> {
        let Self { shared, writer, mut tasks, runtime, .. } = self;
        let waiting = std::thread::spawn(wait);
        let has_failed = runtime.block_on(async {
            let mut has_failed = false;
            while !waiting.is_finished() && !has_failed {
                sleep(TICK / 4).await;
                has_failed = writer.has_stopped() || tasks.try_join_next().is_some();
            }
            tasks.shutdown().await;
            let (why, since) = (ErrorKind::Unavailable.because("the broker is shutting down"), Instant::now());
            while !has_failed && since.elapsed() < GRACE && shared.hub.lock().has_clients() {
                shared.hub.lock().close_all(&why);
                sleep(TICK / 4).await;
            }
            has_failed
        });
        runtime.shutdown_timeout(GRACE);
        shared.guard.audit.flush();
        writer.stop()?;
        if has_failed { Err(ErrorKind::Internal.because("the broker has failed; see its log")) } else { Ok(()) }
    }
}

fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        let listener = socket.listen(4096)?;
        listener.local_addr().map(|address| (listener, address))
    };
    listen().map_err(|error: io::Error| -> Error {
        ErrorKind::Io.because(format!("cannot listen on {address}: {error}; stop what uses it, or choose another"))
    })
}

async fn accept(shared: Arc<Shared>, listener: TcpListener) {
    let mut opening = VecDeque::<(Instant, oneshot::Sender<()>)>::new();
    let mut is_failing = false;
    loop {
        while opening.len() >= MAX_OPENING {
            opening.retain(|(_, evict)| !evict.is_closed());
            if opening.len() < MAX_OPENING {
                break;
            } else if opening.front().is_some_and(|(since, _)| since.elapsed() > FAIR_CHANCE) {
                opening.pop_front();
            } else {
                sleep(TICK / 10).await;
            }
        }
        match listener.accept().await {
            Ok((socket, remote)) => {
                let ((evict, evicted), shared) = (oneshot::channel(), shared.clone());
                opening.push_back((Instant::now(), evict));
                tokio::spawn(async move { stomp::serve(&shared, socket, remote, evicted).await });
                is_failing = false;
            }
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!("cannot accept connections: {error}; raise the limit on open files if it is that");
                }
                sleep(TICK).await;
            }
        }
    }
}

async fn upkeep(shared: Arc<Shared>) {
    let (mut second, mut bundle) = (0, shared.guard.trust.policy().bundle().clone());
    let mut trouble = None;
    loop {
        sleep(TICK).await;
        let previous = std::mem::replace(&mut second, now());
        {
            let mut engine = shared.hub.lock();
            // Taken under the lock, so that it is no older than the one that admitted any client.
            let policy = shared.guard.trust.policy();
            let is_news = !Arc::ptr_eq(&std::mem::replace(&mut bundle, policy.bundle().clone()), &bundle);
            engine.review(policy, is_news || second != previous);
            engine.tick();
            if second != previous {
                engine.sweep();
            }
        }
        if second != previous {
            shared.guard.audit.flush();
            let latest = shared.guard.trust.reload().err();
            if let Some(why) = latest.as_ref().filter(|_| latest != trouble) {
                tracing::warn!("the last good certificate stays in use: {why}");
            }
            trouble = latest;
        }
    }
}
