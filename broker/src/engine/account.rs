//! What each tenant uses, and its limits.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use tenantry_core::Result;
use tenantry_core::policy::{BrokerError, Limits, Quota, Role, TenantPolicy};

use super::commons::{Commons, Ledger, Total};
use super::{AccountId, ClientId, Engine};
use crate::address::Address;

/// The bytes of a tenant's waiting queue messages that stay in memory. The others wait on disk.
pub(super) const MAX_CACHED: usize = 64 << 20;
/// With this many bytes in memory or being read, nothing more is read from disk, even for a consumer that waits.
pub(super) const MAX_RESIDENT: usize = 256 << 20;
/// With this many bytes of large messages half written to a tenant's sockets, its other large messages wait.
pub(super) const MAX_UNSENT: usize = 256 << 20;
/// The bytes of queue messages that a tenant's consumers may hold unacknowledged.
pub(super) const MAX_IN_FLIGHT: usize = 256 << 20;
/// With this many bytes waiting for a tenant's sockets, its publishers are paused.
const MAX_BACKLOG: usize = 256 << 20;
/// With this many bytes waiting for the store to sync them, a tenant's publishers are paused.
const MAX_WRITING: usize = 2 << 20;
/// The most bindings in one tenant. A binding joins a subscription to a queue that it reads, so a wildcard has many.
pub(super) const MAX_BINDINGS: usize = 1 << 20;

/// The figures of one tenant, or of one bridge.
#[derive(Clone, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) connections: u64,
    pub(crate) subscriptions: u64,
    pub(crate) destinations: u64,
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    pub(crate) received: u64,
    pub(crate) delivered: u64,
    pub(crate) dead_letters: u64,
    pub(crate) errors: u64,
    /// Messages that its durable subscriptions to other tenants' topics missed, because it was at its limit.
    pub(crate) missed: u64,
}

/// The figures of [`Usage`] as one shard keeps them. Those that have a limit are totals over all shards.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) connections: u64,
    pub(super) subscriptions: Total,
    pub(super) destinations: Total,
    pub(super) messages: u64,
    pub(super) bytes: Total,
    pub(super) received: u64,
    pub(super) delivered: u64,
    pub(super) dead_letters: u64,
    pub(super) errors: u64,
    pub(super) missed: u64,
}

/// What one tenant, or one bridge, is charged for in one shard.
#[derive(Default)]
pub(super) struct Account {
    pub(super) name: Box<str>,
    /// A bridge carries many tenants, so the fixed limits of a single tenant do not apply to it.
    pub(super) is_bridge: bool,
    pub(super) limits: Limits,
    pub(super) usage: Counts,
    pub(super) dead_letter_queues: u64,
    /// Wildcard subscriptions to queues.
    pub(super) wildcards: usize,
    pub(super) bindings: usize,
    /// Bytes of selectors.
    pub(super) selectors: usize,
    /// Bytes of waiting queue messages in memory.
    pub(super) cached: usize,
    /// Bytes of memory that are set aside for reads from the store that have not finished.
    pub(super) loading: usize,
    /// Bytes of expired messages that wait to become dead letters on a full disk.
    pub(super) expired_on_full_disk: usize,
    /// Bytes that consumers hold unacknowledged.
    pub(super) in_flight: usize,
    /// Bytes of messages that need no acknowledgement, and wait in its connections' outboxes.
    pub(super) backlog: usize,
    /// Bytes of large messages that are half written to sockets.
    pub(super) unsent: usize,
    /// Bytes of messages that wait for the store to sync them to disk.
    pub(super) writing: usize,
    /// The paused publishers. Those that sent nothing in their last turn are in the first list, and resume first.
    pub(super) paused: [Vec<ClientId>; 2],
    /// Bytes of retained and scheduled messages, and of sessions' notes.
    pub(super) shelved: usize,
    pub(super) ledger: Arc<Ledger>,
}

impl Account {
    /// A lowered limit only refuses more. It drops nothing that the account already has.
    fn take_limits(&mut self, policy: &TenantPolicy) {
        self.limits = if self.is_bridge { Limits::default() } else { policy.limits(&self.name) };
        self.ledger.throttle.set_rate(self.limits.rate);
        self.ledger.throttle.set_byte_limit(self.limits.bytes);
    }

    pub(super) fn resident(&self) -> usize {
        self.cached + self.loading
    }

    pub(super) fn has_socket_backlog(&self) -> bool {
        self.backlog > MAX_BACKLOG && !self.is_bridge
    }

    /// Whether so much is on its way to the disk or to sockets that no connection may add to it.
    pub(super) fn needs_back_pressure(&self) -> bool {
        self.has_socket_backlog() || self.writing > MAX_WRITING
    }

    pub(super) fn check_bindings(&self, more: usize) -> Result<()> {
        if self.bindings + more <= MAX_BINDINGS || more == 0 || self.is_bridge {
            return Ok(());
        }
        let explanation = format!(
            "the tenant would pass {MAX_BINDINGS} pairs of a subscription and a queue, the limit; use narrower wildcards"
        );
        Err(BrokerError::AtLimit { explanation }.into())
    }

    /// Checks that a client in `role` may bring this account's use of `quota` to `wanted`.
    pub(super) fn check(&self, quota: Quota, role: Role, wanted: u64) -> Result<()> {
        Ok(self.limits.check(quota, role, wanted)?)
    }

    pub(super) fn check_new_destination(&self, role: Role) -> Result<()> {
        self.check(Quota::Destinations, role, self.usage.destinations.get() + 1)
    }

    pub(super) fn check_new_subscription(&self, role: Role) -> Result<()> {
        self.check(Quota::Subscriptions, role, self.usage.subscriptions.get() + 1)
    }
}

/// Every account. One is made when its name is first used, and is never removed.
pub(super) struct Accounts {
    all: Vec<Account>,
    ids: HashMap<Box<str>, AccountId>,
    policy: TenantPolicy,
    commons: Arc<Commons>,
}

impl Accounts {
    pub(super) fn new(commons: Arc<Commons>, policy: TenantPolicy) -> Self {
        Self { all: Vec::new(), ids: HashMap::new(), policy, commons }
    }

    /// The account of a tenant or a bridge. The empty name stands for destinations and clients of no tenant.
    pub(super) fn named(&mut self, name: &str) -> AccountId {
        if let Some(id) = self.ids.get(name) {
            return *id;
        }
        // Bridges and the uplink have names that start with `_`, which no tenant's name does.
        let is_bridge = name.starts_with('_');
        let ledger = self.commons.ledger(name);
        let [subscriptions, destinations, bytes] =
            [&ledger.subscriptions, &ledger.destinations, &ledger.bytes].map(|total| Total(total.clone()));
        let usage = Counts { subscriptions, destinations, bytes, ..Counts::default() };
        let mut account = Account { name: name.into(), is_bridge, usage, ledger, ..Account::default() };
        account.take_limits(&self.policy);
        self.ids.insert(name.into(), self.all.len());
        self.all.push(account);
        self.all.len() - 1
    }

    pub(super) fn find(&self, name: &str) -> Option<AccountId> {
        self.ids.get(name).copied()
    }

    pub(super) fn set_policy(&mut self, policy: TenantPolicy) {
        self.all.iter_mut().for_each(|account| account.take_limits(&policy));
        self.policy = policy;
    }

    /// About how many subscriptions, bindings and messages in memory all accounts have.
    pub(super) fn size(&self) -> usize {
        let size = |it: &Account| {
            it.usage.subscriptions.get() as usize + it.bindings + (it.cached + it.in_flight + it.shelved) / 4096
        };
        // The common shard may have an account for each tenant, and that many are large in any case.
        self.all.iter().take(64).map(size).sum::<usize>() + self.all.len() * 32
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }
}

impl Index<AccountId> for Accounts {
    type Output = Account;

    fn index(&self, id: AccountId) -> &Account {
        &self.all[id]
    }
}

impl IndexMut<AccountId> for Accounts {
    fn index_mut(&mut self, id: AccountId) -> &mut Account {
        &mut self.all[id]
    }
}

impl Engine {
    /// The account of a destination's owner, or else the one named `otherwise`.
    pub(super) fn owner_account(&mut self, address: &Address, otherwise: &str) -> AccountId {
        self.accounts.named(self.policy.owner(&address.name).unwrap_or(otherwise))
    }

    /// Adds this shard's part to each account's figures.
    pub(super) fn add_usage(&self, all: &mut BTreeMap<Box<str>, (Usage, Limits)>) {
        for Account { name, usage: counts, limits, .. } in &self.accounts.all {
            let usage = &mut all.entry(name.clone()).or_insert((Usage::default(), *limits)).0;
            (usage.subscriptions, usage.destinations) = (counts.subscriptions.get(), counts.destinations.get());
            usage.bytes = counts.bytes.get();
            usage.connections += counts.connections;
            usage.messages += counts.messages;
            usage.received += counts.received;
            usage.delivered += counts.delivered;
            usage.dead_letters += counts.dead_letters;
            usage.errors += counts.errors;
            usage.missed += counts.missed;
        }
    }
}
