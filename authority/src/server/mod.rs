//! A running service: HTTPS in front, one thread that writes the store behind.

mod connections;
mod global;
mod group_keys;
mod health;
mod http;
mod links;
mod metrics;
mod region;
mod renewals;
mod signals;
mod tls;
mod writer;

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use signals::Signals;
use tenantry_core::ErrorKind;
use tenantry_node::audit::Event;
use tenantry_node::files::Lock;
use tokio::runtime::Runtime;
use tokio::sync::watch;

use self::connections::Connections;
use self::health::WriterHealth;
use crate::Authority;
use crate::audit::ServiceLog;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::view::View;

const SERVE_LOCK: &str = ".serve.lock";

/// Where a service listens.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Listen {
    /// In place of the address in its settings.
    pub address: Option<SocketAddr>,
    /// A socket that is already bound, in place of any address.
    pub socket: Option<TcpListener>,
    /// Where to serve `/metrics` and `/healthz` over plain HTTP.
    pub metrics: Option<SocketAddr>,
}

impl From<TcpListener> for Listen {
    fn from(socket: TcpListener) -> Self {
        Self { socket: Some(socket), ..Self::default() }
    }
}

/// A service that runs on its own threads. Dropping this stops it, and frees its port and its directory.
pub struct Server {
    address: SocketAddr,
    metrics: Option<SocketAddr>,
    service: Arc<Service>,
    runtime: Option<Runtime>,
    threads: Vec<JoinHandle<()>>,
    _lock: Lock,
}

struct Service {
    /// The newest committed revision.
    current: watch::Sender<Arc<Current>>,
    jobs: mpsc::Sender<writer::Job>,
    reader: Mutex<Box<dyn Store>>,
    audit: ServiceLog,
    connections: Arc<Connections>,
    counters: metrics::Counters,
    failures: http::Failures,
    writer_health: Mutex<WriterHealth>,
    started: tokio::time::Instant,
    stopped: AtomicBool,
}

/// A revision, with what is derived from it on demand.
struct Current {
    view: Arc<View>,
    updates: region::Updates,
}

impl Current {
    fn new(view: Arc<View>) -> Arc<Self> {
        Arc::new(Self { view, updates: region::Updates::default() })
    }
}

impl Service {
    fn current(&self) -> Arc<Current> {
        self.current.borrow().clone()
    }

    fn view(&self) -> Arc<View> {
        self.current.borrow().view.clone()
    }

    /// Takes up the store's revision if it is new, whoever wrote it.
    fn catch_up(&self) -> Result<()> {
        self.read(|store| self.refresh_view(store)).map(drop)
    }

    /// Like [`catch_up`](Self::catch_up), inside [`read`](Self::read), whose lock keeps revisions in order.
    fn refresh_view(&self, store: &dyn Store) -> Result<Arc<View>> {
        let known = self.view();
        let view = View::load(store, Some(&known))?;
        if !Arc::ptr_eq(&view, &known) {
            self.current.send_replace(Current::new(view.clone()));
        }
        Ok(view)
    }

    /// Counts an event in the metrics, and audits it.
    fn record_event(&self, event: Event) {
        self.counters.count(&event);
        self.audit.record(event);
    }

    /// Reads what is committed. In WAL mode that waits for no writer.
    fn read<T>(&self, work: impl FnOnce(&dyn Store) -> Result<T>) -> Result<T> {
        work(&**lock(&self.reader))
    }

    fn is_stopped(&self) -> bool {
        self.stopped.load(SeqCst)
    }
}

impl Authority {
    /// Starts the service, and returns once it listens. Only one at a time can serve a directory.
    pub fn serve(&self, listen: Listen) -> tenantry_core::Result<Server> {
        let lock = self.lock_serving(Duration::from_millis(500))?;
        let store = self.store()?;
        store.check_integrity().map_err(|error| error.context(self.dir().display()))?;
        let view = View::load(&*store, None)?;
        let settings = view.state.settings.clone();

        let (jobs, queue) = mpsc::channel();
        let service = Arc::new(Service {
            current: watch::Sender::new(Current::new(view)),
            jobs,
            reader: self.store()?.into(),
            audit: ServiceLog::open(self.dir())?,
            connections: Connections::new(connections::capacity()),
            counters: metrics::Counters::new()?,
            failures: http::Failures::default(),
            writer_health: WriterHealth { last_turn: Instant::now(), failure: None }.into(),
            started: tokio::time::Instant::now(),
            stopped: false.into(),
        });
        let mut writer = writer::Writer::new(service.clone(), store)?;
        writer.maintain();

        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().map_err(Error::cannot_start)?;
        let entered = runtime.enter();
        let listener = http::bind(listen.socket, listen.address.unwrap_or_else(|| settings.address()))?;
        let plain = listen.metrics.map(|address| http::bind(None, address)).transpose()?;
        let address = listener.local_addr().map_err(Error::cannot_start)?;
        let metrics = plain.as_ref().map(|plain| plain.local_addr()).transpose().map_err(Error::cannot_start)?;
        runtime.spawn(http::accept(service.clone(), listener, Some(tls::acceptor(&service)?)));
        plain.map(|plain| runtime.spawn(http::accept(service.clone(), plain, None)));
        drop(entered);
        self.record_address(address);

        let host = settings.url.host();
        let local = host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        if address.ip().is_loopback() && !local && !settings.behind_proxy {
            let port = address.port();
            tracing::warn!(
                "only this machine can reach {}; to serve others, add --listen 0.0.0.0:{port}",
                settings.url
            );
        }
        let mut server = Server { address, metrics, service, runtime: Some(runtime), threads: Vec::new(), _lock: lock };
        server.threads.push(spawn("tenantry-store", move || writer.run(&queue))?);
        let service = server.service.clone();
        server.threads.push(spawn("tenantry-links", move || links::supervise(&service))?);
        Ok(server)
    }

    /// Whether a process holds the lock that serving takes.
    pub(crate) fn is_served(&self) -> bool {
        self.dir().join(SERVE_LOCK).exists()
            && matches!(self.lock_serving(Duration::ZERO), Err(Error::AlreadyServing { .. }))
    }

    fn lock_serving(&self, timeout: Duration) -> Result<Lock> {
        Lock::acquire(&self.dir().join(SERVE_LOCK), timeout).map_err(|error| match error.kind() {
            ErrorKind::Unavailable => Error::AlreadyServing { dir: self.dir().into() },
            _ => error.into(),
        })
    }
}

impl Server {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where it serves metrics, if it does.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.service.stopped.store(true, SeqCst);
        // The runtime is dropped on a thread of its own, because the caller may be inside another runtime.
        let runtime = self.runtime.take();
        self.threads.extend(spawn("tenantry-stop", move || drop(runtime)));
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        self.service.audit.end_window();
        self.service.audit.flush();
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(work).map_err(Error::cannot_start)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
