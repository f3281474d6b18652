//! What the shards' engines have in common: each tenant's totals, and a few counters and flags of the whole broker.

use std::collections::HashMap;
use std::ops::{AddAssign, SubAssign};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tenantry_core::Tenant;
use tenantry_node::Renewals;

use super::exports::Exports;
use super::{DurableName, QueueId, Resends, ShardId, StoreState, Throttle};

#[derive(Default)]
pub(super) struct Commons {
    /// It is locked only when a shard first meets a tenant.
    ledgers: Mutex<HashMap<Box<str>, Arc<Ledger>>>,
    pub(super) last_queue: AtomicU64,
    pub(super) connections: AtomicUsize,
    /// How many connections the limit on open files leaves room for.
    pub(super) capacity: Option<usize>,
    /// How many tenants and bridges have a connection.
    pub(super) connected_accounts: AtomicUsize,
    pub(super) renewals: Option<Renewals>,
    /// For each tenant, the number of its latest finished purge, and the id under which the store keeps that number.
    pub(super) purged: Mutex<HashMap<Tenant, (u64, QueueId)>>,
    pub(super) exports: OnceLock<Exports>,
    /// Whether the store is full, damaged and erasing.
    store: [AtomicBool; 3],
}

impl Commons {
    pub(super) fn new(capacity: usize, renewals: Option<Renewals>) -> Self {
        Self { capacity: Some(capacity), renewals, ..Self::default() }
    }

    pub(super) fn ledger(&self, account: &str) -> Arc<Ledger> {
        self.ledgers.lock().entry(account.into()).or_default().clone()
    }

    pub(super) fn next_queue_id(&self) -> QueueId {
        self.last_queue.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn store(&self) -> StoreState {
        let [is_full, is_damaged, is_erasing] = self.store.each_ref().map(|flag| flag.load(Relaxed));
        StoreState { is_full, is_damaged, is_erasing }
    }

    pub(super) fn set_store(&self, StoreState { is_full, is_damaged, is_erasing }: StoreState) {
        self.store.iter().zip([is_full, is_damaged, is_erasing]).for_each(|(flag, value)| flag.store(value, Relaxed));
    }
}

/// What one tenant, or one bridge, has in all shards together.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) throttle: Arc<Throttle>,
    pub(super) subscriptions: Arc<AtomicU64>,
    pub(super) destinations: Arc<AtomicU64>,
    pub(super) bytes: Arc<AtomicU64>,
    /// The shards that hold a part of each of its durable subscriptions.
    pub(super) durables: Mutex<HashMap<DurableName, Vec<ShardId>>>,
    pub(super) resends: Mutex<Resends>,
}

impl Ledger {
    pub(super) fn shards_of(&self, durable: &DurableName) -> Vec<ShardId> {
        self.durables.lock().get(durable).cloned().unwrap_or_default()
    }
}

/// One shard's handle on a total that counts against a tenant's limit.
///
/// A check and the addition that follows it are not one step, so a tenant that is busy in two shards at the same moment
/// may pass its limit by one operation.
#[derive(Default)]
pub(super) struct Total(pub(super) Arc<AtomicU64>);

impl Total {
    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl AddAssign<u64> for Total {
    fn add_assign(&mut self, more: u64) {
        self.0.fetch_add(more, Relaxed);
    }
}

impl SubAssign<u64> for Total {
    fn sub_assign(&mut self, less: u64) {
        self.0.fetch_sub(less, Relaxed);
    }
}
