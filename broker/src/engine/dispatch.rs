//! Handing a queue's messages to its consumers.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::account::{MAX_CACHED, MAX_IN_FLIGHT, MAX_RESIDENT};
use super::outbox::{Delivered, Event, Item};
use super::pull::Pull;
use super::queue::{Entry, Purpose, Queue};
use super::subscribe::{AckMode, Subscription};
use super::{ConsumerId, Engine, QueueId, Subscriber};
use crate::message::{GROUP, GROUP_SEQUENCE};

/// Bytes that one subscription may hold unacknowledged, whatever its prefetch.
const MAX_HELD: usize = 64 << 20;
/// The most work in one dispatch, in selector steps. The rest waits for the next tick.
const MAX_STEPS: usize = 4 << 20;
const GROUP_BUCKETS: u64 = 1024;

/// A message that a subscription holds.
pub(super) struct Delivery {
    pub(super) queue: QueueId,
    pub(super) key: u64,
    pub(super) entry: Entry,
    /// Whether it counts against the prefetch. It stops once its consumer says that it has taken it up.
    pub(super) counts: bool,
    pub(super) opens_group: bool,
}

impl Subscription {
    fn has_room(&self) -> bool {
        (self.held < self.prefetch || self.pull != Pull::None) && self.held_bytes < MAX_HELD
    }

    /// Call this when the subscription's prefetch has room again. If any queues are blocked on it, they are dispatched
    /// before the lock is released.
    pub(super) fn note_room(&mut self, subscriber: Subscriber, unblocked: &mut Vec<Subscriber>) {
        if !self.blocked.is_empty() && !std::mem::replace(&mut self.is_unblocking, true) {
            unblocked.push(subscriber);
        }
    }
}

impl Queue {
    /// The consumer whose turn it is.
    fn take_turn(&mut self) -> Option<(ConsumerId, Subscriber)> {
        let id = *match self.exclusive.first() {
            Some(exclusive) => self.available.get(exclusive)?,
            None => self.available.range(self.turn..).next().or_else(|| self.available.first())?,
        };
        self.turn = id + 1;
        Some((id, self.consumers.get(&id)?.subscriber))
    }

    /// The first ready message that a consumer takes, or that has expired, and whether it opens a group.
    fn next_for(
        &mut self,
        consumer_id: ConsumerId,
        wants: &Subscription,
        now: u64,
        steps: &mut usize,
    ) -> Option<(u64, bool)> {
        let (first_on_disk, consumer) = (self.first_on_disk(), self.consumers.get_mut(&consumer_id)?);
        // A subscription's own queue was filtered on the way in.
        let is_named = matches!(self.purpose, Purpose::Named(_));
        let selector = wants.selector.as_ref().filter(|_| is_named);
        for (key, Entry { message, redeliveries, .. }) in
            self.ready.range(consumer.cursor..).take_while(|(key, _)| **key < first_on_disk)
        {
            if message.has_expired(now) {
                return Some((*key, false));
            }
            let is_own = is_named && wants.no_local && message.envelope.producer == consumer.subscriber.client;
            if !is_own && selector.is_none_or(|selector| selector.matches(message, *redeliveries, steps)) {
                let Some(group) = message.properties.header(GROUP) else { return Some((*key, false)) };
                let group = FxBuildHasher.hash_one(group) % GROUP_BUCKETS;
                let holder = self.groups.get(&group).copied();
                if holder.is_none_or(|holder| holder == consumer.subscriber) {
                    if message.properties.header(GROUP_SEQUENCE).is_some_and(|it| it.trim_start().starts_with('-')) {
                        // The group's later messages are open to every consumer again.
                        self.groups.remove(&group);
                        self.rewind = Some(self.rewind.map_or(*key, |earlier| earlier.min(*key)));
                    } else {
                        self.groups.insert(group, consumer.subscriber);
                    }
                    consumer.holds_groups = true;
                    return Some((*key, holder.is_none()));
                }
            }
            consumer.cursor = key + 1;
            self.furthest_cursor = self.furthest_cursor.max(consumer.cursor);
            *steps += 8;
            if *steps > MAX_STEPS {
                break;
            }
        }
        None
    }
}

impl Engine {
    /// Dispatches a subscription's blocked queues, longest waiting first, until it is full again. An acknowledgement
    /// thus costs the same however many queues a wildcard matches.
    pub(super) fn unblock(&mut self, subscriber: Subscriber) {
        while let Some(subscription) = self.subscription(subscriber) {
            subscription.is_unblocking = false;
            let Some(id) = subscription.has_room().then(|| subscription.blocked.pop_front()).flatten() else { break };
            if let Some((consumer, queue)) = subscription.queues.get(&id).copied().zip(self.queues.get_mut(&id)) {
                queue.available.insert(consumer);
                self.dispatch(id);
            }
        }
    }

    pub(super) fn dispatch(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.dirty = false;
        if let Some(key) = queue.rewind.take().filter(|key| *key < queue.furthest_cursor) {
            queue.furthest_cursor = key;
            queue.consumers.values_mut().for_each(|consumer| consumer.cursor = consumer.cursor.min(key));
        }
        let (mut passes, mut steps, mut is_wanted) = (0, 0, false);
        while passes < queue.available.len() && !(queue.ready.is_empty() && queue.first_on_disk() == u64::MAX) {
            if steps > MAX_STEPS {
                self.deferred.stalled.insert(id);
                break;
            }
            let Some((consumer_id, subscriber)) = queue.take_turn() else { break };
            (passes, steps) = (passes + 1, steps + 8);
            let Some(client) = self.clients.get_mut(&subscriber.client) else { continue };
            let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { continue };
            if !subscription.has_room() {
                queue.available.remove(&consumer_id);
                subscription.blocked.push_back(id);
                passes -= 1;
                continue;
            }
            if self.accounts[client.account].in_flight >= MAX_IN_FLIGHT && !self.accounts[client.account].is_bridge {
                self.deferred.stalled.insert(id);
                continue;
            }
            let next = queue.next_for(consumer_id, subscription, self.now, &mut steps);
            let Some((key, entry)) =
                next.and_then(|(key, _)| Some((key, queue.remove(key, &mut self.accounts[queue.account])?)))
            else {
                is_wanted = true;
                if queue.ready.is_empty() || !queue.exclusive.is_empty() && steps <= MAX_STEPS {
                    break;
                }
                passes -= usize::from(steps > MAX_STEPS);
                continue;
            };
            passes = 0;
            if entry.message.has_expired(self.now) {
                self.deferred.expired.push((id, key, entry));
                continue;
            }
            let size = entry.message.size();
            subscription.pull = Pull::None;
            subscription.held += 1;
            subscription.held_bytes += size;
            self.accounts[client.account].in_flight += size;
            let opens_group = next.is_some_and(|(_, opens_group)| opens_group);
            subscription.unsent.push_back(Delivery { queue: id, key, entry, counts: true, opens_group });
            client.outbox.push(Item::Tracked(subscriber.id), &mut self.deferred.wakes);
        }
        if queue.rewind.is_some() {
            queue.mark(id, &mut self.deferred.dirty);
        }
        if !queue.consumers.is_empty() {
            let account = &mut self.accounts[queue.account];
            if is_wanted && (account.resident() >= MAX_RESIDENT || account.expired_on_full_disk >= MAX_CACHED) {
                self.deferred.stalled.insert(id);
            }
            self.journal.open.loads.extend(queue.refill(id, account, is_wanted));
        }
    }

    /// Moves a subscription's next message from its outbox to `events`, and gives its size.
    pub(super) fn send_next(&mut self, subscriber: Subscriber, events: &mut Vec<Event>) -> usize {
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return 0 };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return 0 };
        let Some(delivery) = subscription.unsent.pop_front() else { return 0 };
        let Delivery { entry: Entry { message, redeliveries, .. }, opens_group, .. } = &delivery;
        let (message, redeliveries, opens_group) = (message.clone(), *redeliveries, *opens_group);
        let (size, mut number) = (message.size(), 0);
        self.accounts[client.account].usage.delivered += 1;
        if subscription.ack == AckMode::Auto {
            self.end_delivery(subscriber, delivery, None);
        } else {
            client.last_delivery += 1;
            number = client.last_delivery;
            // A topic's message is never sent again to a subscriber that is not durable, and a JMS client leaves tens of
            // thousands of those unacknowledged.
            let is_final = subscription.own_queue == Some(delivery.queue) && !subscription.is_durable;
            if is_final && subscription.ack == AckMode::Ranges {
                subscription.released.insert(number);
                self.end_delivery(subscriber, Delivery { counts: false, ..delivery }, None);
            } else {
                subscription.sent.insert(number, delivery);
            }
        }
        events.push(Event::Message(Delivered {
            subscription: subscriber.id,
            message,
            number,
            redeliveries,
            opens_group,
        }));
        size
    }
}
