//! `tenantry proxy`: carries the bytes of any protocol from a plain local socket to a broker, over mutual TLS.
//!
//! It reads none of them. Each local connection gets one connection to a broker, and ends with it.

mod dial;
mod listen;
mod relay;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use listen::Listen;
use tenantry_core::{ErrorKind, Region, Result};
use tenantry_node::Node;
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;

use self::dial::Dialler;
use self::listen::{Listener, Local};
use crate::client::BrokerAddress;

/// How long to wait after a failure to accept, which mostly means that the process has no file descriptor left.
const RETRY: Duration = Duration::from_millis(100);

/// How to start a [`Proxy`].
#[derive(Debug)]
pub struct Options {
    /// The identity directory to connect as. The proxy keeps it renewed.
    pub dir: PathBuf,
    /// Where applications connect.
    pub listen: Listen,
    /// Whether `listen` may be an address that other machines can reach.
    pub allow_remote: bool,
    /// The brokers, in the order in which they are first tried.
    pub brokers: Vec<BrokerAddress>,
    /// The brokers' region, if it is not the identity's own.
    pub broker_region: Option<Region>,
}

/// A proxy that is listening.
pub struct Proxy {
    listener: Listener,
    dialler: Arc<Dialler>,
    runtime: Runtime,
}

impl Proxy {
    /// Opens the identity and listens. It needs neither the region nor a broker to be up.
    pub fn start(Options { dir, listen, allow_remote, brokers, broker_region }: Options) -> Result<Self> {
        if !allow_remote {
            listen.check_local()?;
        }
        let dialler = Arc::new(Dialler::new(Node::open(dir)?, brokers, broker_region.as_ref())?);
        // Each connection takes two files. If the limit cannot be raised, a failure to accept will name it.
        _ = rlimit::increase_nofile_limit(u64::MAX);
        let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(4).build();
        let runtime = runtime.map_err(|error| ErrorKind::Io.because(format!("cannot start threads: {error}")))?;
        let listener = runtime.block_on(async { Listener::bind(listen) })?;
        Ok(Self { listener, dialler, runtime })
    }

    /// Where applications connect.
    pub fn address(&self) -> &Listen {
        self.listener.address()
    }

    /// Who they are to the broker.
    pub fn node(&self) -> &Node {
        self.dialler.node()
    }

    /// Serves until `wait`, which runs on a thread of its own, returns. It then drops every connection.
    pub fn serve_until(self, wait: impl FnOnce() + Send + 'static) {
        let Self { listener, dialler, runtime } = self;
        let stopped = runtime.spawn_blocking(wait);
        runtime.block_on(async {
            tokio::select! {
                () = accept(&listener, &dialler) => {}
                _ = stopped => {}
            }
        });
        drop(listener);
        // A lookup of a name, or a request to the region, may be waiting for an answer that does not come.
        runtime.shutdown_background();
    }
}

async fn accept(listener: &Listener, dialler: &Arc<Dialler>) {
    let mut is_failing = false;
    loop {
        match listener.accept().await {
            Ok(application) => {
                is_failing = false;
                tokio::spawn(serve(application, dialler.clone()));
            }
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!("cannot accept connections: {error}; check the limit on open files");
                }
                sleep(RETRY).await;
            }
        }
    }
}

async fn serve(application: Local, dialler: Arc<Dialler>) {
    if let Some((at, mut broker)) = dialler.connect().await {
        let ending = relay::carry(&application, &mut broker, || dialler.note_answer(at)).await;
        dialler.note_end(at, ending);
        tokio::join!(application.close(), broker.close());
    } else {
        application.close().await;
    }
}
