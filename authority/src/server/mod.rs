//! A running service: HTTPS in front, one thread that writes the store behind.

mod admin;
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
mod updates;
mod workloads;
mod writer;

use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use signals::Signals;
use tenantry_core::ErrorKind;
use tenantry_node::audit::Event;
use tenantry_node::files::Lock;
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};

use self::connections::Connections;
use self::health::WriterHealth;
use crate::audit::ServiceLog;
use crate::error::{Error, Result};
use crate::store::postgres::Address;
use crate::store::{Pool, Store, sqlite};
use crate::view::View;
use crate::{Authority, lock};

const SERVE_LOCK: &str = ".serve.lock";
/// The name of the threads that answer requests.
const WORKERS: &str = "tenantry-https";
/// How many requests of administrators are carried out at once.
const ADMINISTRATORS: usize = 4;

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
    authority: Authority,
    discovery: workloads::Discovery,
    administrators: Semaphore,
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
    updates: updates::Updates,
}

impl Current {
    fn new(view: Arc<View>) -> Arc<Self> {
        Arc::new(Self { view, updates: updates::Updates::default() })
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

    /// Like [`catch_up`](Self::catch_up), as the first thing in a [`read`](Self::read).
    fn refresh_view(&self, store: &dyn Store) -> Result<Arc<View>> {
        let known = self.view();
        let view = View::load(store, &known)?;
        if !Arc::ptr_eq(&view, &known) {
            // Another thread may have taken up a later revision meanwhile.
            self.current.send_if_modified(|current| {
                let is_news = Arc::ptr_eq(&current.view, &known) || view.revision > current.view.revision;
                is_news.then(|| *current = Current::new(view.clone())).is_some()
            });
        }
        Ok(view)
    }

    /// Runs `work` on one state of the store, with the revision that belongs to it.
    fn read_current<T>(&self, work: impl FnOnce(&dyn Store, &Arc<View>) -> Result<T>) -> Result<T> {
        self.read(|store| store.atomically(|| work(store, &self.refresh_view(store)?)))
    }

    /// Counts an event in the metrics, and audits it.
    fn record_event(&self, event: Event) {
        self.counters.count(&event);
        self.audit.record(event);
    }

    /// Reads what is committed, which waits for no writer.
    fn read<T>(&self, work: impl FnOnce(&dyn Store) -> Result<T>) -> Result<T> {
        let stores = &self.authority.stores;
        waiting_if(stores.is_shared(), || stores.with(work))
    }

    fn is_stopped(&self) -> bool {
        self.stopped.load(SeqCst)
    }
}

impl Authority {
    /// Starts the service, and returns once it listens. Only one at a time can serve a directory, but with
    /// PostgreSQL, any number can serve copies of it.
    pub fn serve(&self, listen: Listen) -> tenantry_core::Result<Server> {
        let lock = self.lock_serving(Duration::from_millis(500))?;
        let mut authority = self.clone();
        authority.stores = Pool::new(self.dir(), true).into();
        let store = authority.stores.connect()?;
        store.check_integrity().map_err(|error| error.context(self.dir().display()))?;
        let view = View::open(&*store, &self.keyring)?;
        view.check_keys()?;
        // A full disk must not keep a region from starting, since it can still serve its bundle.
        store.upgrade().unwrap_or_else(|error| tracing::warn!("the store keeps its earlier format: {error}"));
        self.warn_of_database()?;
        let settings = view.state.settings.clone();

        let (jobs, queue) = mpsc::channel();
        let service = Arc::new(Service {
            current: watch::Sender::new(Current::new(view)),
            jobs,
            authority,
            discovery: workloads::Discovery::default(),
            administrators: Semaphore::new(ADMINISTRATORS),
            audit: ServiceLog::open(self.dir())?,
            connections: Connections::new(connections::capacity()),
            counters: metrics::Counters::new()?,
            failures: http::Failures::default(),
            writer_health: WriterHealth { last_turn: Instant::now(), failure: None, keys: Ok(()) }.into(),
            started: tokio::time::Instant::now(),
            stopped: false.into(),
        });
        let mut writer = writer::Writer::new(service.clone(), store)?;
        writer.maintain();

        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name(WORKERS)
            .enable_all()
            .build()
            .map_err(Error::cannot_start)?;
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

    fn warn_of_database(&self) -> Result<()> {
        let Some(address) = Address::read(self.dir())? else { return Ok(()) };
        if address.is_exposed() {
            tracing::warn!("nothing proves that the database at {address} is the real one; use sslmode=verify-full");
        }
        if self.dir().join(sqlite::FILE).exists() {
            tracing::warn!("{} is left from a move, and may hold keys; run the `move` again", sqlite::FILE);
        }
        Ok(())
    }

    /// Whether a process holds the lock that serving takes.
    pub(crate) fn is_served(&self) -> bool {
        self.dir().join(SERVE_LOCK).exists()
            && matches!(self.lock_serving(Duration::ZERO), Err(Error::AlreadyServing { .. }))
    }

    pub(crate) fn lock_serving(&self, timeout: Duration) -> Result<Lock> {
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

/// Runs `work`. If it `waits` for a network, other tasks of the runtime go on meanwhile, on another thread.
fn waiting_if<T>(waits: bool, work: impl FnOnce() -> T) -> T {
    let is_own = || thread::current().name() == Some(WORKERS);
    if waits && is_own() { tokio::task::block_in_place(work) } else { work() }
}
