//! Purging: of one queue's messages, and of all that a removed tenant has stored.
//!
//! A broker that was cut off from its region may learn of a purge only after the name has been given to a later tenant.
//! It then drops only what it received before that time. Such messages are made to expire as they are read from disk.

use std::collections::HashMap;
use std::sync::Arc;

use tenantry_core::Tenant;
use tenantry_core::bundle::Purge;

use super::account::Account;
use super::journal::Op;
use super::queue::{Definition, Entry, Purpose, Queue};
use super::shelf::ShelfKind;
use super::{Engine, QueueId};
use crate::message::Message;

/// The purges of tenants that one shard has carried out, or has begun.
#[derive(Default)]
pub(super) struct Purges {
    /// For each tenant, the number of its latest finished purge, and the batch that has the last of its changes.
    done: HashMap<Tenant, (u64, u64)>,
    /// The number of each purge under way, and the queues that may still hold messages for it.
    begun: HashMap<Tenant, (u64, Vec<QueueId>)>,
}

impl Purges {
    fn is_new(&self, tenant: &Tenant, purge: Purge) -> bool {
        let known = self.done.get(tenant).map(|it| it.0).max(self.begun.get(tenant).map(|it| it.0));
        known < Some(purge.number)
    }
}

impl Queue {
    pub(super) fn is_purged(&self, message: &Message) -> bool {
        message.received < self.purged_before
    }

    /// Turns a purged message into one that has expired and makes no dead letter.
    pub(super) fn expire_if_purged(&self, entry: &mut Entry) {
        if self.is_purged(&entry.message) {
            let message = Arc::make_mut(&mut entry.message);
            (message.expires, message.persistent) = (1, false);
        }
    }

    fn purge_before(&mut self, time: u64, account: &mut Account) {
        (self.purged_before, self.backlog.spilled_expiring) = (time, true);
        for key in self.ready.keys().copied().collect::<Vec<_>>() {
            self.remove(key, account).into_iter().for_each(|entry| self.insert(key, entry, account));
        }
    }

    /// Whether no purged message is left. Each priority keeps its messages in order of arrival, so it holds no more
    /// purged ones once a newer message has been read from it.
    fn is_done_purging(&self, now: u64) -> bool {
        let is_past_them = self.backlog.levels.iter().all(|level| level.spilled == 0 || level.resident > 0);
        is_past_them && self.next_expiry > now && !self.loading && self.writing == 0
    }
}

impl Engine {
    /// Drops a queue's messages, and keeps the queue and its consumers. It gives the number that were waiting.
    ///
    /// The queue gets a new id, so that the store drops the old one whole, with no need to read it.
    pub(super) fn empty_queue(&mut self, id: QueueId) -> u64 {
        let Some(queue) = self.queues.get(&id) else { return 0 };
        let spilled: u64 = queue.backlog.levels.iter().map(|level| level.spilled).sum();
        let waiting = spilled + (queue.ready.len() + queue.writing) as u64;
        let consumers: Vec<_> = queue.consumers.values().map(|it| (it.subscriber, it.by_name)).collect();
        let (purpose, filter, account) = (queue.purpose.clone(), queue.filter.clone(), queue.account);
        let (is_guests, collects) = (queue.is_guests, queue.collects_from_topics());
        self.remove_queue(id);
        let new = self.add_queue(purpose, account);
        self.queues.get_mut(&new).into_iter().for_each(|queue| queue.is_guests = is_guests);
        self.set_filter(new, filter);
        if collects {
            self.define(new);
        }
        for (subscriber, by_name) in consumers {
            self.attach(subscriber, new, by_name);
        }
        waiting
    }

    /// Starts each of these purges that this broker has not yet carried out.
    pub(super) fn purge(&mut self, orders: Vec<(Tenant, Purge)>) {
        let recorded = self.commons.purged.lock();
        let is_recorded = |tenant, number| recorded.get(tenant).is_some_and(|(done, _)| *done >= number);
        let orders =
            orders.iter().filter(|(tenant, it)| !is_recorded(tenant, it.number) && self.purges.is_new(tenant, *it));
        let mut orders: HashMap<_, _> = orders.map(|(tenant, purge)| (tenant.clone(), (*purge, Vec::new()))).collect();
        drop(recorded);
        if orders.is_empty() {
            return;
        }
        for (id, queue) in self.queues.iter() {
            let mut owners = queue.filter.topics.iter().map(|topic| self.policy.owner(&topic.name));
            let topics_owner = owners.next().flatten().filter(|first| owners.all(|other| other == Some(first)));
            let payer = &*self.accounts[queue.account].name;
            for tenant in [Some(payer), topics_owner.filter(|owner| *owner != payer)].into_iter().flatten() {
                orders.get_mut(tenant).into_iter().for_each(|(_, queues)| queues.push(*id));
            }
        }
        for (tenant, (purge, mut queues)) in orders {
            if !queues.is_empty() {
                tracing::info!("purging tenant {tenant}, which has {} queues and subscriptions here", queues.len());
            }
            self.purge_shelves(&tenant, purge.before.unwrap_or(u64::MAX));
            queues.retain(|id| self.purge_for(&tenant, purge, *id));
            self.purges.begun.insert(tenant, (purge.number, queues));
        }
        self.continue_purges();
    }

    /// Drops the sessions, and the retained and scheduled messages, that a tenant made before this time.
    fn purge_shelves(&mut self, tenant: &Tenant, before: u64) {
        let policy = self.policy.clone();
        let is_for_it = |message: &Message| policy.owner(&message.envelope.destination.name) == Some(tenant.as_str());
        self.unschedule(|message| message.received < before && is_for_it(message));
        let Some(account) = self.accounts.find(tenant.as_str()) else { return };
        self.purge_sessions(account, before);
        for kind in [ShelfKind::Retained, ShelfKind::Scheduled] {
            match self.shelves.by_account.get(&(kind, account)).copied() {
                Some(shelf) if before == u64::MAX => self.remove_shelf(shelf),
                Some(shelf) => self.clear_shelf(shelf, |message| message.received < before),
                None => {}
            }
        }
    }

    /// Purges one queue, and says whether that goes on in the background.
    fn purge_for(&mut self, tenant: &Tenant, purge: Purge, id: QueueId) -> bool {
        let Some(queue) = self.queues.get_mut(&id) else { return false };
        let is_the_tenants = match &queue.purpose {
            Purpose::Named(address) if !address.kind.is_temporary() => true,
            Purpose::Durable(name) => name.account == tenant.as_str(),
            // These end with their connections.
            Purpose::Named(_) | Purpose::Private(_) => return false,
        };
        // If the tenant's name has been reused, only a durable subscription or a virtual topic's queue from before that
        // time is removed whole, because the new tenant may have sent to an ordinary queue. `created` is 0 in a store
        // of release 0.1.0, and the queue then counts as new.
        let is_old = |before| queue.collects_from_topics() && (1..before).contains(&queue.created);
        let is_unread = !queue.consumers.values().any(|consumer| consumer.by_name);
        match purge.before {
            before if is_the_tenants && is_unread && before.is_none_or(is_old) => self.remove_queue(id),
            None => _ = self.empty_queue(id),
            Some(before) => {
                queue.purge_before(before, &mut self.accounts[queue.account]);
                self.expire(id);
                return true;
            }
        }
        false
    }

    /// Ends the purges whose queues are done: the store erases their bodies from its files.
    pub(super) fn continue_purges(&mut self) {
        for (tenant, (number, mut queues)) in std::mem::take(&mut self.purges.begun) {
            let before = queues.len();
            queues.retain(|id| {
                let Some(queue) = self.queues.get_mut(id) else { return false };
                if queue.is_done_purging(self.now) {
                    queue.purged_before = 0;
                }
                queue.purged_before > 0
            });
            if queues.len() < before {
                self.journal.erase();
            }
            if !queues.is_empty() {
                self.purges.begun.insert(tenant, (number, queues));
                continue;
            }
            let last_batch = self.journal.taken + u64::from(!self.journal.open.ops.is_empty());
            self.purges.done.insert(tenant, (number, last_batch));
        }
    }

    /// Whether this shard has finished a purge, and its changes are on disk.
    pub(super) fn has_purged(&self, tenant: &Tenant, number: u64) -> bool {
        self.purges.done.get(tenant).is_some_and(|(done, batch)| *done >= number && *batch <= self.journal.finished)
    }

    /// Has the store erase the bodies of a purge that every shard has finished, and keep its number.
    pub(super) fn record_purge(&mut self, tenant: Tenant, number: u64) {
        let id = self.commons.next_queue_id();
        self.journal.erase();
        self.journal.record(Op::Define(id, Definition::Purged { tenant: tenant.clone(), number }));
        if let Some((_, earlier)) = self.commons.purged.lock().insert(tenant, (number, id)) {
            self.journal.record(Op::Drop(earlier));
        }
    }

    /// Whether a purge is under way here, or the store has yet to erase its bodies.
    pub(super) fn is_purging(&self) -> bool {
        !self.purges.begun.is_empty() || self.journal.is_erasing() || self.commons.store().is_erasing
    }
}
