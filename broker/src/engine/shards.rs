//! The set of shards, and which of them holds what.
//!
//! Each tenant has a shard. It holds the destinations under `T.<tenant>.`, the tenant's temporary destinations, its
//! client ids and its sessions. The *common* shard holds all other names.
//!
//! A subscription that names several shards' destinations is made in each of them. A *wide* one, whose wildcard stands
//! where the tenant does, is made in all, and each new shard copies it from the common one.

mod commits;
mod restore;
mod upkeep;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard, RwLock};
use tenantry_core::policy::Limits;
use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::Renewals;
use tokio::task::block_in_place;

use super::commons::Commons;
use super::shard::{Shard, Work};
use super::{DurableName, Engine, ShardId, StoreState, Usage};
use crate::address::Address;
use crate::guard::Guard;

pub(super) const COMMON: ShardId = 0;

/// The name of the shard that holds a destination, or `None` for a wide pattern.
pub(super) fn shard_name(address: &Address) -> Option<&str> {
    let name = &*address.name;
    if address.kind.is_temporary() {
        return Some(address.tenant_of_temporary());
    }
    let below = name.strip_prefix("T.");
    let rest = below.unwrap_or(name);
    let end = rest.bytes().position(|byte| matches!(byte, b'.' | b'*' | b'>')).unwrap_or(rest.len());
    matches!(rest.as_bytes().get(end), None | Some(b'.')).then_some(if below.is_some() { &rest[..end] } else { "" })
}

#[derive(Default)]
struct Directory {
    all: Vec<Arc<Shard>>,
    ids: HashMap<Box<str>, ShardId>,
}

pub(crate) struct Shards {
    pub(super) guard: Arc<Guard>,
    pub(super) commons: Arc<Commons>,
    /// A shard is made at its first use, and is never removed.
    directory: RwLock<Directory>,
    /// It is held while a shard is made, and while a wide subscription begins or ends.
    growth: ReentrantMutex<()>,
    commits: commits::Commits,
    is_restored: AtomicBool,
    pub(super) has_failed: AtomicBool,
}

impl Shards {
    /// `capacity` is how many connections the limit on open files leaves room for.
    pub(crate) fn new(guard: Arc<Guard>, capacity: usize, renewals: Option<Renewals>) -> Self {
        let (directory, growth, commits, is_restored, has_failed) = Default::default();
        let commons = Arc::new(Commons::new(capacity, renewals));
        let shards = Self { guard, commons, directory, growth, commits, is_restored, has_failed };
        shards.named("");
        shards
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    pub(super) fn is_restored(&self) -> bool {
        self.is_restored.load(Relaxed)
    }

    pub(crate) fn has_several_tenants(&self) -> bool {
        self.commons.connected_accounts.load(Relaxed) > 1
    }

    pub(crate) fn has_clients(&self) -> bool {
        self.commons.connections.load(Relaxed) > 0
    }

    pub(super) fn get(&self, id: ShardId) -> Arc<Shard> {
        self.directory.read().all[id].clone()
    }

    pub(super) fn all(&self) -> Vec<Arc<Shard>> {
        self.directory.read().all.clone()
    }

    pub(super) fn find(&self, name: &str) -> Option<Arc<Shard>> {
        let directory = self.directory.read();
        directory.ids.get(name).map(|id| directory.all[*id].clone())
    }

    /// The shard of one destination.
    pub(super) fn shard_of(&self, address: &Address) -> Arc<Shard> {
        self.named(shard_name(address).unwrap_or_default())
    }

    /// The shard in which an account's clients connect. All bridges have one between them.
    pub(super) fn home_of(&self, account: &str) -> Arc<Shard> {
        self.named(account.split('|').next().unwrap_or_default())
    }

    /// No shard is made while the result is held.
    pub(super) fn freeze(&self) -> ReentrantMutexGuard<'_, ()> {
        self.growth.try_lock().unwrap_or_else(|| block_in_place(|| self.growth.lock()))
    }

    pub(super) fn named(&self, name: &str) -> Arc<Shard> {
        if let Some(shard) = self.find(name) {
            return shard;
        }
        let _frozen = self.freeze();
        if let Some(shard) = self.find(name) {
            return shard;
        }
        let id = self.directory.read().all.len();
        let shard = Arc::new(Shard::new(Engine::new(self.commons.clone(), id, name, self.guard.trust.policy())));
        // The store and the connections may hear of the shard at once, by its id. Nobody can send to it until it can be
        // found by its name, and by then it has the wide subscriptions.
        self.directory.write().all.push(shard.clone());
        if self.is_restored() {
            self.copy_wide_subscriptions(&shard);
        }
        self.directory.write().ids.insert(name.into(), id);
        shard
    }

    fn copy_wide_subscriptions(&self, shard: &Shard) {
        let wide = self.with(&self.get(COMMON), Work::Routine, |common| common.wide_subscriptions());
        self.with(shard, Work::Routine, |engine| engine.take_up(wide));
    }

    /// Removes a session's durable subscription from every shard that holds a part of it.
    pub(super) fn remove_unwanted(&self, durable: &DurableName) {
        let ledger = self.commons.ledger(&durable.account);
        let _frozen = ledger.shards_of(durable).contains(&COMMON).then(|| self.freeze());
        for id in ledger.shards_of(durable) {
            self.with(&self.get(id), Work::Sweeping, |engine| engine.remove_unwanted(durable));
        }
    }

    /// Runs `operation` on each shard in turn.
    pub(super) fn each(&self, mut operation: impl FnMut(&mut Engine)) {
        self.all().iter().for_each(|shard| self.with(shard, Work::Sweeping, &mut operation));
    }

    pub(crate) fn close_all(&self, why: &Error) {
        self.each(|engine| engine.close_all(why));
    }

    /// The figures and the limits of each tenant and bridge.
    pub(crate) fn usage(&self) -> BTreeMap<Box<str>, (Usage, Limits)> {
        let mut usage = BTreeMap::new();
        self.each(|engine| engine.add_usage(&mut usage));
        usage
    }

    pub(crate) fn store_state(&self) -> StoreState {
        self.commons.store()
    }

    pub(crate) fn set_store_state(&self, state: StoreState) {
        self.commons.set_store(state);
    }

    /// Fails if the store needs the operator.
    pub(crate) fn check_store(&self) -> Result<()> {
        let why = match self.store_state() {
            StoreState { is_damaged: true, .. } => {
                "the broker's store is damaged; see its log, and run `tenantry store repair`"
            }
            StoreState { is_full: true, .. } => "the broker's disk is full; make room on it",
            _ => return Ok(()),
        };
        Err(ErrorKind::Io.because(why))
    }
}
