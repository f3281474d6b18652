//! Routing: queues, topics and subscriptions, with no I/O and no wire format.
//!
//! Each tenant has an [`Engine`] of its own, behind a lock of its own; see [`Shards`]. A front end has one way in, the
//! [`Connection`]. It applies a batch of the client's requests under that lock, and takes the events that are waiting
//! for that client. Changes for the disk collect in each engine's journal, which the store takes a batch at a time.

mod account;
mod browse;
mod client;
mod commons;
mod connection;
mod dead_letter;
mod dispatch;
mod durable;
mod exports;
mod inspect;
mod journal;
mod outbox;
mod publish;
mod pull;
mod purge;
mod queue;
mod queues;
mod renewal;
mod resends;
mod retained;
mod review;
mod schedule;
mod session;
mod settle;
mod shard;
mod shards;
mod shelf;
mod subscribe;
mod temporaries;
#[cfg(test)]
mod tests;
mod throttle;
mod transaction;
mod unsettled;
mod upkeep;
mod wide;

use std::collections::HashSet;
use std::sync::Arc;

use tenantry_core::Error;
use tenantry_core::policy::{Mode, TenantPolicy};

pub(crate) use account::Usage;
pub(crate) use connection::{Connection, Opening, Receipt, Remembered};
pub(crate) use inspect::Answer;
pub(crate) use journal::{Batch, Load, Op, Owner, Page, StoreState, Stored};
pub(crate) use outbox::{Delivered, Event, Reply, Status, Waker};
pub(crate) use pull::Steer;
pub(crate) use queue::{Backlog, Definition, DurableName};
pub(crate) use resends::Resends;
pub(crate) use session::{Note, OWN_DURABLE, SHARED_DURABLE, SessionRequest};
pub(crate) use settle::Disposition;
pub(crate) use shard::Written;
pub(crate) use shards::Shards;
pub(crate) use subscribe::{AckMode, Subscribe};
pub(crate) use throttle::Throttle;
pub(crate) use unsettled::{Extent, Settle};

use crate::address::Address;
use crate::message::MessageId;

/// A connection's number. It is random, because other clients see it in message ids.
pub(crate) type ClientId = u64;
/// Stands for the sender of what the broker sends by itself.
const NOBODY: ClientId = 0;
/// A subscription's number within its connection.
pub(crate) type SubscriptionId = u64;
pub(crate) type QueueId = u64;
pub(crate) type ShardId = usize;
/// An account's number within one engine.
type AccountId = usize;
/// Identifies one subscription as a consumer of one queue. Later consumers get higher numbers.
type ConsumerId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Subscriber {
    client: ClientId,
    id: SubscriptionId,
}

/// Where a topic's messages go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    /// Straight to the connection, because the subscriber acknowledges nothing.
    Direct(Subscriber),
    /// Through the subscription's own queue.
    Queue(QueueId),
}

struct Engine {
    shard: ShardId,
    /// Its shard's name.
    name: Box<str>,
    commons: Arc<commons::Commons>,
    policy: TenantPolicy,
    /// The revision of the policy that everything open has been decided under, once one has been adopted.
    revision: Option<u64>,
    /// Milliseconds since the Unix epoch.
    now: u64,
    accounts: account::Accounts,
    clients: client::Clients,
    queues: queues::Queues,
    router: publish::Router,
    purges: purge::Purges,
    shelves: shelf::Shelves,
    sessions: session::Sessions,
    /// Whether the uplink carries this shard's tenant, once that has used an outbound `T.*.` pattern.
    is_exported: Option<bool>,
    deferred: Deferred,
    journal: journal::Journal,
    /// The routing work that the current client's turn has done, in the steps that selectors count.
    steps: usize,
    /// The source of ids for the copies that the broker makes.
    ids: MessageId,
}

/// Work that one operation leaves for later.
#[derive(Default)]
struct Deferred {
    /// Queues to dispatch before the lock is released.
    dirty: Vec<QueueId>,
    /// Subscriptions that have room again, whose blocked queues are dispatched before the lock is released.
    unblocked: Vec<Subscriber>,
    /// Clients to close before the lock is released.
    to_close: Vec<(ClientId, Error)>,
    /// Expired messages to dead-letter before the lock is released.
    expired: Vec<(QueueId, u64, queue::Entry)>,
    /// Clients to wake once the lock is released.
    wakes: Vec<Arc<Waker>>,
    /// Queues to dispatch at the next tick.
    stalled: HashSet<QueueId>,
    /// Browsers that ask for their page again at the next tick, because their tenant had no memory for it.
    postponed: Vec<Subscriber>,
    /// Subscriptions whose pull ends at the next tick, because their queues were being read from disk.
    ending_pulls: Vec<Subscriber>,
    /// Whether any publisher is paused.
    has_paused: bool,
    /// No scheduled message is due before this.
    next_due: u64,
    /// Sessions' durable subscriptions to remove, from whichever shards hold them, once the lock is released.
    unwanted: Vec<DurableName>,
}

impl Engine {
    fn new(commons: Arc<commons::Commons>, shard: ShardId, name: &str, policy: TenantPolicy) -> Self {
        Self {
            shard,
            name: name.into(),
            accounts: account::Accounts::new(commons.clone(), policy.clone()),
            commons,
            policy,
            revision: None,
            now: 0,
            clients: client::Clients::default(),
            queues: queues::Queues::default(),
            router: publish::Router::default(),
            purges: purge::Purges::default(),
            shelves: shelf::Shelves::default(),
            sessions: session::Sessions::default(),
            is_exported: None,
            deferred: Deferred::default(),
            journal: journal::Journal::default(),
            steps: 0,
            ids: MessageId { producer: fastrand::u64(..), sequence: 0 },
        }
    }

    fn set_clock(&mut self, now: u64) {
        self.now = now;
    }

    /// Whether a destination, or any that a pattern matches, belongs in this shard.
    fn holds(&self, address: &Address) -> bool {
        shards::shard_name(address).is_none_or(|name| *name == *self.name)
    }

    /// A measure of how long it takes to visit everything.
    fn size(&self) -> usize {
        self.clients.len() + self.queues.len() + self.accounts.size()
    }

    fn enforces(&self) -> bool {
        self.policy.settings().mode() == Mode::Enforce
    }

    /// Does the work that must be done before the lock is released.
    fn flush(&mut self) {
        while !(self.deferred.dirty.is_empty()
            && self.deferred.unblocked.is_empty()
            && self.deferred.to_close.is_empty())
        {
            for (client, why) in std::mem::take(&mut self.deferred.to_close) {
                self.close(client, Some(why));
            }
            for subscriber in std::mem::take(&mut self.deferred.unblocked) {
                self.unblock(subscriber);
            }
            for queue in std::mem::take(&mut self.deferred.dirty) {
                self.dispatch(queue);
            }
            self.dead_letter_expired();
        }
    }

    /// The clients that have something new, to be woken once the lock is released.
    fn take_wakes(&mut self) -> Vec<Arc<Waker>> {
        std::mem::take(&mut self.deferred.wakes)
    }
}
