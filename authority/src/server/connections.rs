//! Shares a listener's connections between client addresses.
//!
//! An address may use every connection that nobody else wants, because it may be a NAT gateway or a proxy with
//! thousands of nodes behind it. Once all are in use, each new connection closes the oldest one of the address that
//! holds the most. A client therefore always gets in, even from the same address as a flood.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::lock;
use crate::network::Network;

const MAX_CONNECTIONS: u64 = 60_000;
/// File descriptors that clients cannot take: those of the store, the logs, the links to globals and the metrics.
const RESERVED_FILES: u64 = 128;
/// How many of the reserved descriptors the metrics listener may use.
pub(super) const METRICS_CONNECTIONS: usize = 16;
/// A service warns if it can hold fewer connections than this.
const FEW_CONNECTIONS: u64 = 10_000;

/// Raises the process's limit on open files as far as it may, and returns how many connections then fit.
pub(super) fn capacity() -> usize {
    let wanted = MAX_CONNECTIONS + RESERVED_FILES;
    let files = rlimit::increase_nofile_limit(wanted).or_else(|_| rlimit::Resource::NOFILE.get_soft());
    let files = files.unwrap_or(wanted).min(wanted);
    let capacity = files - RESERVED_FILES.min(files * 3 / 4);
    if capacity < FEW_CONNECTIONS {
        tracing::warn!(
            "the limit of {files} open files allows only {capacity} connections, and each running node holds one; \
             raise the hard limit to {wanted} (LimitNOFILE, or ulimit -Hn)"
        );
    }
    capacity as usize
}

pub(super) struct Connections {
    /// One permit for each socket that may be open. A closed connection returns its permit when its task has ended.
    sockets: Arc<Semaphore>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    last_id: u64,
    /// Each address's connections, oldest first. Dropping a sender closes its connection.
    open: HashMap<Network, BTreeMap<u64, oneshot::Sender<()>>>,
    by_count: BTreeSet<(usize, Network)>,
}

impl Table {
    fn edit(&mut self, network: Network, edit: impl FnOnce(&mut BTreeMap<u64, oneshot::Sender<()>>)) {
        let open = self.open.entry(network).or_default();
        self.by_count.remove(&(open.len(), network));
        edit(open);
        if open.is_empty() {
            self.open.remove(&network);
        } else {
            self.by_count.insert((open.len(), network));
        }
    }
}

/// An admitted connection, which counts until this is dropped.
pub(super) struct Admission {
    connections: Arc<Connections>,
    network: Network,
    id: u64,
    evicted: oneshot::Receiver<()>,
    _socket: OwnedSemaphorePermit,
}

impl Connections {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { sockets: Arc::new(Semaphore::new(capacity)), table: Mutex::default() })
    }

    pub(super) fn count(&self) -> usize {
        lock(&self.table).by_count.iter().map(|(count, _)| count).sum()
    }

    pub(super) fn is_full(&self) -> bool {
        self.sockets.available_permits() == 0
    }

    /// Whether `network` already holds as many connections as `limit` allows.
    pub(super) fn is_at_limit(&self, network: Network, limit: NonZeroU32) -> bool {
        lock(&self.table).open.get(&network).is_some_and(|open| open.len() >= limit.get() as usize)
    }

    /// Closes the oldest connection of the address that holds the most, and returns that address.
    pub(super) fn evict(&self) -> Option<Network> {
        let mut table = lock(&self.table);
        let most = table.by_count.last()?.0;
        // Among addresses that hold equally many, a few are compared, so that a newcomer is not the first to go.
        let largest = table.by_count.iter().rev().take(16).take_while(|(count, _)| *count == most);
        let network = largest.map(|(_, network)| *network).min_by_key(|network| table.open[network].keys().next())?;
        table.edit(network, |open| drop(open.pop_first()));
        Some(network)
    }

    /// Counts a new connection. If the listener is full, this waits until an evicted connection has closed.
    pub(super) async fn admit(self: &Arc<Self>, network: Network) -> Option<Admission> {
        let socket = self.sockets.clone().acquire_owned().await.ok()?;
        let ((sender, evicted), mut table) = (oneshot::channel(), lock(&self.table));
        table.last_id += 1;
        let id = table.last_id;
        table.edit(network, |open| drop(open.insert(id, sender)));
        Some(Admission { connections: self.clone(), network, id, evicted, _socket: socket })
    }
}

impl Admission {
    /// Returns when the connection must close to make room for another.
    pub(super) async fn evicted(&mut self) {
        let _ = (&mut self.evicted).await;
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        lock(&self.connections.table).edit(self.network, |open| drop(open.remove(&self.id)));
    }
}

#[cfg(test)]
mod tests {
    use oneshot::error::TryRecvError::Closed;

    use super::*;

    #[tokio::test]
    async fn the_oldest_connection_of_the_largest_ipv6_network_is_evicted() {
        let (connections, mut admitted) = (Connections::new(5), Vec::new());
        for address in ["10.0.0.1", "2001:db8::1", "2001:db8::2", "::ffff:10.0.0.2", "2001:db8:0:1::1"] {
            admitted.push(connections.admit(Network::of(address.parse().unwrap())).await.unwrap());
        }
        assert!(connections.is_full());
        assert_eq!(connections.evict().unwrap().to_string(), "2001:db8::/64");
        assert_eq!(connections.evict().unwrap().to_string(), "10.0.0.1");
        let evicted: Vec<_> = admitted.iter_mut().map(|it| it.evicted.try_recv() == Err(Closed)).collect();
        assert_eq!(evicted, [true, true, false, false, false]);
        drop(admitted);
        assert_eq!((connections.count(), connections.is_full()), (0, false));
    }
}
