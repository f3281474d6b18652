//! Routing: queues, topics and subscriptions, with no I/O and no wire format.
//!
//! A front end has one way in, the [`Connection`]. It applies a batch of the client's requests under the
//! [`EngineLock`], and takes the events that are waiting for that client. Changes for the disk collect in the journal,
//! which the store takes a batch at a time.

mod account;
mod browse;
mod client;
mod connection;
mod dead_letter;
mod dispatch;
mod durable;
mod exports;
mod inspect;
mod journal;
mod lock;
mod outbox;
mod publish;
mod purge;
mod queue;
mod queues;
mod renewal;
mod review;
mod settle;
mod subscribe;
mod temporaries;
#[cfg(test)]
mod tests;
mod throttle;
mod transaction;
mod upkeep;

use std::collections::HashSet;
use std::sync::Arc;

use tenantry_core::Error;
use tenantry_core::policy::{Mode, TenantPolicy};
use tenantry_node::Renewals;
use tokio::sync::Notify;

pub(crate) use account::Usage;
pub(crate) use connection::{Connection, Receipt};
pub(crate) use inspect::Answer;
pub(crate) use journal::{Batch, Load, Op, Owner, Page, StoreState, Stored};
pub(crate) use lock::EngineLock;
pub(crate) use outbox::{Event, Reply, Status};
pub(crate) use queue::{Backlog, Definition, DurableName};
pub(crate) use settle::{Disposition, Settle};
pub(crate) use subscribe::{AckMode, Subscribe};
pub(crate) use throttle::Throttle;

use crate::message::MessageId;

/// A connection's number. It is random, because other clients see it in message ids.
pub(crate) type ClientId = u64;
/// A subscription's number within its connection.
pub(crate) type SubscriptionId = u64;
pub(crate) type QueueId = u64;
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

pub(crate) struct Engine {
    policy: TenantPolicy,
    /// The revision of the policy that everything open has been decided under, once one has been adopted.
    revision: Option<u64>,
    renewals: Option<Renewals>,
    /// Milliseconds since the Unix epoch.
    now: u64,
    accounts: account::Accounts,
    clients: client::Clients,
    queues: queues::Queues,
    router: publish::Router,
    purges: purge::Purges,
    exports: Option<exports::Exports>,
    agenda: Agenda,
    journal: journal::Journal,
    /// The routing work that the current client's turn has done, in the steps that selectors count.
    steps: usize,
    /// The source of ids for the copies that the broker makes.
    ids: MessageId,
}

/// Work that one operation leaves for later.
#[derive(Default)]
struct Agenda {
    /// Queues to dispatch before the lock is released.
    dirty: Vec<QueueId>,
    /// Subscriptions that have room again, whose blocked queues are dispatched before the lock is released.
    unblocked: Vec<Subscriber>,
    /// Clients to close before the lock is released.
    to_close: Vec<(ClientId, Error)>,
    /// Expired messages to dead-letter before the lock is released.
    expired: Vec<(QueueId, u64, queue::Entry)>,
    /// Clients to wake once the lock is released.
    wakes: Vec<Arc<Notify>>,
    /// Queues to dispatch at the next tick.
    stalled: HashSet<QueueId>,
    /// Browsers that ask for their page again at the next tick, because their tenant had no memory for it.
    postponed: Vec<Subscriber>,
}

impl Engine {
    pub(crate) fn new(policy: TenantPolicy) -> Self {
        Self {
            accounts: account::Accounts::new(policy.clone()),
            policy,
            revision: None,
            renewals: None,
            now: 0,
            clients: client::Clients::default(),
            queues: queues::Queues::default(),
            router: publish::Router::default(),
            purges: purge::Purges::default(),
            exports: None,
            agenda: Agenda::default(),
            journal: journal::Journal::default(),
            steps: 0,
            ids: MessageId { producer: fastrand::u64(..), sequence: 0 },
        }
    }

    fn set_clock(&mut self, now: u64) {
        self.now = now;
    }

    fn enforces(&self) -> bool {
        self.policy.settings().mode() == Mode::Enforce
    }

    /// Does the work that must be done before the lock is released.
    fn flush(&mut self) {
        while !(self.agenda.dirty.is_empty() && self.agenda.unblocked.is_empty() && self.agenda.to_close.is_empty()) {
            for (client, why) in std::mem::take(&mut self.agenda.to_close) {
                self.close(client, Some(why));
            }
            for subscriber in std::mem::take(&mut self.agenda.unblocked) {
                self.unblock(subscriber);
            }
            for queue in std::mem::take(&mut self.agenda.dirty) {
                self.dispatch(queue);
            }
            self.dead_letter_expired();
        }
    }

    /// The clients that have something new, to be woken once the lock is released.
    fn take_wakes(&mut self) -> Vec<Arc<Notify>> {
        std::mem::take(&mut self.agenda.wakes)
    }
}
