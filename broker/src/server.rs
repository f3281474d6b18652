//! Starting, keeping and stopping a broker.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenantry_core::policy::BrokerError;
use tenantry_core::{ErrorKind, Result};
use tenantry_node::audit::Audit;
use tenantry_node::now;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::config::Config;
use crate::engine::Shards;
use crate::guard::Guard;
use crate::listener::{SocketBudget, accept, bind};
use crate::metrics;
use crate::store::{DataDirectory, Writer};
use crate::trust::Trust;
use crate::uplink::Uplink;
use crate::watchdog;

const TICK: Duration = Duration::from_millis(100);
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
    /// Where clients connect, in any protocol.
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
    pub(crate) guard: Arc<Guard>,
    pub(crate) shards: Arc<Shards>,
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
        let trust = Trust::open(&dir, enrolment, config.settings.clone(), config.tickets)?;
        let uplink = config.uplink.clone().map(|uplink| Uplink::new(uplink, &trust)).transpose()?;
        let sockets = SocketBudget::take(uplink.as_ref().map_or(0, |uplink| uplink.states().len()))?;
        sockets.warn_if_short(config.settings.limits().connections);
        let renewals = trust.renewals()?;
        let mut store = DataDirectory::open(&data)?;
        let audit = Audit::open(config.audit_log.clone().unwrap_or_else(|| data.join("audit.jsonl")))?;
        let guard = Arc::new(Guard::new(trust, audit, config.settings.clone()));
        let shards = Arc::new(Shards::new(guard.clone(), sockets.clients, renewals));
        store.restore(&shards)?;
        Uplink::collect(uplink.as_ref(), &guard, &shards)?;
        let shared = Arc::new(Shared { config, guard, shards, uplink });

        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().thread_name("broker").build();
        let runtime = runtime.map_err(|error| ErrorKind::Io.because(format!("cannot start threads: {error}")))?;
        let entered = runtime.enter();
        let ((listener, address), admin) = (bind(listen)?, metrics.map(bind).transpose()?);
        let writer = Writer::start(store, shared.shards.clone(), runtime.handle().clone())?;
        watchdog::start(&shared.shards, runtime.handle())?;
        let mut tasks = JoinSet::new();
        tasks.spawn(upkeep(shared.clone()));
        tasks.spawn(accept(shared.clone(), listener, sockets));
        let metrics =
            admin.map(|(listener, address)| (tasks.spawn(metrics::serve(shared.clone(), listener)), address).1);
        tasks.spawn(Uplink::serve(shared.clone()));
        drop(entered);
        Ok(Self { shared, address, metrics, writer, tasks, runtime })
    }

    /// Where clients connect.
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
                has_failed = writer.has_stopped() || shared.shards.has_failed() || tasks.try_join_next().is_some();
            }
            tasks.shutdown().await;
            let (why, since) = (BrokerError::ShuttingDown.into(), Instant::now());
            while !has_failed && since.elapsed() < GRACE && shared.shards.has_clients() {
                shared.shards.close_all(&why);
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

/// It returns only if the broker has failed.
async fn upkeep(shared: Arc<Shared>) {
    let (mut second, mut trouble) = (0, None);
    loop {
        sleep(TICK).await;
        let (shared, sweeps) = (shared.clone(), std::mem::replace(&mut second, now()) != second);
        let Ok(reloaded) = tokio::task::spawn_blocking(move || keep_up(&shared, sweeps)).await else { return };
        let Some(latest) = reloaded.map(Result::err) else { continue };
        if let Some(why) = latest.as_ref().filter(|_| latest != trouble) {
            tracing::warn!("the last good certificate stays in use: {why}");
        }
        trouble = latest;
    }
}

/// Does what is due. When it `sweeps`, it also reads the broker's certificate again, and gives the outcome of that.
fn keep_up(Shared { guard, shards, .. }: &Shared, sweeps: bool) -> Option<Result<()>> {
    let policy = guard.trust.policy();
    if shards.keep_up(&policy, sweeps) {
        guard.trust.report_enforced(&policy);
    }
    sweeps.then(|| {
        guard.expire_grants();
        guard.audit.flush();
        guard.trust.reload()
    })
}
