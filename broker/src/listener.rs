//! Accepts connections, within the limit on open files.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenantry_core::{ErrorKind, Result};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::sleep;

use crate::front;
use crate::server::Shared;

/// The open files that clients can never take. The store, the audit log, the identity and metrics need them.
const RESERVED_FILES: u64 = 128;
/// The most sockets that have yet to send CONNECT. Past this, the oldest is closed once it is `FAIR_CHANCE` old.
const MAX_OPENING: usize = 1024;
const FAIR_CHANCE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(10);

/// How the limit on open files is divided.
#[derive(Clone, Copy)]
pub(crate) struct SocketBudget {
    limit: u64,
    /// For sockets that have yet to send CONNECT.
    opening: usize,
    /// For clients that have been admitted.
    pub(crate) clients: usize,
}

impl SocketBudget {
    /// Raises the process's limit as far as it may be raised, and keeps `dialled` files back for the uplink.
    pub(crate) fn take(dialled: usize) -> Result<Self> {
        let limit = rlimit::increase_nofile_limit(u64::MAX);
        let limit =
            limit.map_err(|error| ErrorKind::Io.because(format!("cannot read the limit on open files: {error}")))?;
        let sockets = (limit - RESERVED_FILES.min(limit / 2)).min(Semaphore::MAX_PERMITS as u64) as usize;
        let sockets = sockets.saturating_sub(dialled).max(2);
        let opening = MAX_OPENING.min(sockets.div_ceil(4));
        Ok(Self { limit, opening, clients: sockets - opening })
    }

    /// Warns if a single tenant could want more connections than there is room for.
    pub(crate) fn warn_if_short(&self, tenant_max_connections: Option<u64>) {
        let Self { limit, clients, .. } = self;
        if tenant_max_connections.is_none_or(|wanted| wanted > *clients as u64) {
            tracing::warn!(
                "the limit on open files is {limit}, which leaves room for {clients} connections, fewer than \
                 tenant_max_connections; raise it with LimitNOFILE or ulimit -n"
            );
        }
    }
}

pub(crate) fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        let listener = socket.listen(4096)?;
        listener.local_addr().map(|address| (listener, address))
    };
    listen().map_err(|error: io::Error| {
        ErrorKind::Io.because(format!("cannot listen on {address}: {error}; stop what uses it, or choose another"))
    })
}

pub(crate) async fn accept(shared: Arc<Shared>, listener: TcpListener, budget: SocketBudget) {
    // A socket keeps its permit until it is closed, so those that linger after a refusal count too.
    let permits = Arc::new(Semaphore::new(budget.opening + budget.clients));
    let mut opening = VecDeque::<(Instant, oneshot::Sender<()>)>::new();
    let mut is_failing = false;
    while let Ok(permit) = permits.clone().acquire_owned().await {
        while opening.len() >= budget.opening {
            opening.retain(|(_, evict)| !evict.is_closed());
            if opening.len() < budget.opening {
                break;
            } else if opening.front().is_some_and(|(since, _)| since.elapsed() > FAIR_CHANCE) {
                opening.pop_front();
            } else {
                sleep(RETRY).await;
            }
        }
        match listener.accept().await {
            Ok((socket, remote)) => {
                let ((evict, evicted), shared) = (oneshot::channel(), shared.clone());
                opening.push_back((Instant::now(), evict));
                tokio::spawn(async move {
                    front::serve(&shared, socket, remote, evicted).await;
                    drop(permit);
                });
                is_failing = false;
            }
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!("cannot accept connections: {error}");
                }
                sleep(RETRY * 10).await;
            }
        }
    }
}
