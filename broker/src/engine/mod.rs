//! Routing: queues, topics and subscriptions, with no I/O and no wire format.
//!
//! A front end checks each operation with the [`Guard`](crate::guard::Guard), applies a batch of them here under the
//! [`Hub`](crate::hub::Hub)'s lock, and [drains](Engine::drain) its client's events. Changes for the disk collect in
//! the journal, which the store takes a batch at a time.

mod account;
mod browse;
mod client;
mod dispatch;
mod journal;
mod publish;
mod queue;
mod settle;
mod subscribe;
#[cfg(test)]
mod tests;
mod upkeep;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenantry_core::Error;
use tenantry_core::policy::{Limits, TenantPolicy};
use tokio::sync::Notify;

pub(crate) use account::{Share, Staged, Usage};
pub(crate) use client::{Event, Reply, Status};
pub(crate) use journal::{Batch, Load, Op, Page};
pub(crate) use queue::{Backlog, Definition, DurableName};
pub(crate) use settle::{Settle, Verdict};
pub(crate) use subscribe::{AckMode, Subscribe};

use crate::address::{Address, Patterns};
use crate::message::MessageId;

/// A connection's number. It is random, since other clients see it in message ids.
pub(crate) type ClientId = u64;
/// A subscription's number within its connection.
pub(crate) type SubscriptionId = u64;
pub(crate) type QueueId = u64;
type AccountId = usize;
/// A subscription's place among one queue's consumers. Those that come later have higher ones.
type Seat = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Subscriber {
    client: ClientId,
    id: SubscriptionId,
}

/// Where a topic's messages go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    /// Straight to the connection, since nothing is acknowledged.
    Direct(Subscriber),
    /// Through the subscription's own queue.
    Queue(QueueId),
}

pub(crate) struct Engine {
    policy: TenantPolicy,
    limits: Limits,
    /// Milliseconds since the Unix epoch.
    now: u64,
    accounts: Vec<account::Account>,
    account_ids: HashMap<Box<str>, AccountId>,
    /// How many accounts have a connection.
    active_accounts: usize,
    clients: FxHashMap<ClientId, client::Client>,
    client_names: HashSet<(AccountId, Box<str>)>,
    /// Clients admitted since the last review.
    newcomers: Vec<ClientId>,
    queues: FxHashMap<QueueId, queue::Queue>,
    next_queue: QueueId,
    next_seat: Seat,
    named: BTreeMap<Arc<str>, QueueId>,
    durables: HashMap<DurableName, QueueId>,
    /// The creator of each temporary destination, and its queue unless it is a topic.
    temporaries: HashMap<Address, (ClientId, Option<QueueId>)>,
    topics: Patterns<Target>,
    /// Wildcard subscriptions to queues, which each new queue is offered to.
    wildcards: Patterns<Subscriber>,
    /// The latest route. Any change of queues or subscriptions drops it.
    route: Option<publish::Route>,
    plan: publish::Plan,
    /// The routing work of the current turn.
    steps: usize,
    /// Queues to dispatch before the lock is released.
    dirty: Vec<QueueId>,
    /// Queues to dispatch at the next tick.
    stalled: HashSet<QueueId>,
    /// Browsers that wait for their tenant to have room for a page, to ask again at the next tick.
    postponed: Vec<Subscriber>,
    /// Clients to close before the lock is released, whose wildcard had no seat at a new queue.
    unseated: Vec<(ClientId, Error)>,
    /// Expired messages on their way to a dead-letter queue.
    expired: Vec<(QueueId, u64, queue::Entry)>,
    journal: journal::Journal,
    wakes: Vec<Arc<Notify>>,
    /// For the copies that the broker makes.
    ids: MessageId,
}

impl Engine {
    pub(crate) fn new(policy: TenantPolicy) -> Self {
        Self {
            limits: policy.settings().limits(),
            policy,
            now: 0,
            accounts: Vec::new(),
            account_ids: HashMap::new(),
            active_accounts: 0,
            clients: FxHashMap::default(),
            client_names: HashSet::new(),
            newcomers: Vec::new(),
            queues: FxHashMap::default(),
            next_queue: 1,
            next_seat: 0,
            named: BTreeMap::new(),
            durables: HashMap::new(),
            temporaries: HashMap::new(),
            topics: Patterns::default(),
            wildcards: Patterns::default(),
            route: None,
            plan: Vec::new(),
            steps: 0,
            dirty: Vec::new(),
            stalled: HashSet::new(),
            postponed: Vec::new(),
            unseated: Vec::new(),
            expired: Vec::new(),
            journal: journal::Journal::default(),
            wakes: Vec::new(),
            ids: MessageId { producer: fastrand::u64(..), sequence: 0 },
        }
    }

    pub(crate) fn set_clock(&mut self, now: u64) {
        self.now = now;
    }

    /// Hands out what has become ready since the last call.
    pub(crate) fn flush(&mut self) {
        while !(self.dirty.is_empty() && self.unseated.is_empty()) {
            for (client, why) in std::mem::take(&mut self.unseated) {
                self.close(client, Some(why));
            }
            for queue in std::mem::take(&mut self.dirty) {
                self.dispatch(queue);
            }
            self.bury_expired();
        }
    }

    /// The clients that have something new, to be woken once the lock is released.
    pub(crate) fn take_wakes(&mut self) -> Vec<Arc<Notify>> {
        std::mem::take(&mut self.wakes)
    }
}
