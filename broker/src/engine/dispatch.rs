//! Handing a queue's messages to its consumers.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::account::{MAX_CACHED, MAX_IN_FLIGHT, MAX_RESIDENT};
use super::client::{Event, Item};
use super::queue::{Entry, Purpose, Queue};
use super::subscribe::{AckMode, Subscription};
use super::{Engine, QueueId, Seat, Subscriber, Verdict};
use crate::message::GROUP;

/// Bytes that one subscription may hold unacknowledged, whatever its prefetch.
const MAX_HELD: usize = 64 << 20;
/// The most work in one dispatch, in selector steps. The rest waits for the next tick.
const MAX_STEPS: usize = 4 << 20;
const GROUP_BUCKETS: u64 = 1024;

/// A message that a subscription holds.
pub(super) struct Flight {
    pub(super) queue: QueueId,
    pub(super) key: u64,
    pub(super) entry: Entry,
    /// False once a transaction has acknowledged it, which makes room for another.
    pub(super) counts: bool,
}

impl Queue {
    /// The consumer whose turn it is.
    fn take_turn(&mut self) -> Option<(Seat, Subscriber)> {
        let from = self.exclusive.first().unwrap_or(&self.turn);
        let (seat, consumer) = self.consumers.range(from..).next().or_else(|| self.consumers.first_key_value())?;
        self.turn = seat + 1;
        Some((*seat, consumer.subscriber))
    }

    /// The first ready message that a consumer takes, or that has expired.
    fn next_for(&mut self, seat: Seat, wants: &Subscription, now: u64, steps: &mut usize) -> Option<u64> {
        let (horizon, consumer) = (self.horizon(), self.consumers.get_mut(&seat)?);
        // A subscription's own queue was filtered on the way in.
        let selector = wants.selector.as_ref().filter(|_| matches!(self.purpose, Purpose::Named(_)));
        for (key, Entry { message, .. }) in self.ready.range(consumer.cursor..).take_while(|(key, _)| **key < horizon) {
            if message.has_expired(now) {
                return Some(*key);
            }
            if selector.is_none_or(|selector| selector.matches(message, steps)) {
                let group = message.properties.get(GROUP).map(|name| FxBuildHasher.hash_one(name) % GROUP_BUCKETS);
                let holder = group.map(|group| *self.groups.entry(group).or_insert(consumer.subscriber));
                if holder.is_none_or(|holder| holder == consumer.subscriber) {
                    consumer.holds_groups |= holder.is_some();
                    return Some(*key);
                }
            }
            consumer.cursor = key + 1;
            *steps += 8;
            if *steps > MAX_STEPS {
                break;
            }
        }
        None
    }
}

impl Engine {
    pub(super) fn dispatch(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.dirty = false;
        if let Some(key) = queue.rewind.take() {
            queue.consumers.values_mut().for_each(|consumer| consumer.cursor = consumer.cursor.min(key));
        }
        let (mut passes, mut steps, mut is_wanted) = (0, 0, false);
        while passes < queue.consumers.len() && !(queue.ready.is_empty() && queue.horizon() == u64::MAX) {
            if steps > MAX_STEPS {
                self.stalled.insert(id);
                break;
            }
            let Some((seat, subscriber)) = queue.take_turn() else { break };
            (passes, steps) = (passes + 1, steps + 8);
            let Some(client) = self.clients.get_mut(&subscriber.client) else { continue };
            let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { continue };
            if subscription.held >= subscription.prefetch || subscription.held_bytes >= MAX_HELD {
                if let Some(consumer) = queue.consumers.get_mut(&seat)
                    && std::mem::replace(&mut consumer.starved_in, subscription.round) != subscription.round
                {
                    subscription.starved.push(id);
                }
                continue;
            }
            if self.accounts[client.account].in_flight >= MAX_IN_FLIGHT && !self.accounts[client.account].is_bridge {
                self.stalled.insert(id);
                continue;
            }
            let next = queue.next_for(seat, subscription, self.now, &mut steps);
            let Some((key, entry)) =
                next.and_then(|key| Some((key, queue.remove(key, &mut self.accounts[queue.account])?)))
            else {
                is_wanted = true;
                passes -= usize::from(steps > MAX_STEPS);
                continue;
            };
            passes = 0;
            if entry.message.has_expired(self.now) {
                self.expired.push((id, key, entry));
                continue;
            }
            let size = entry.message.size();
            subscription.held += 1;
            subscription.held_bytes += size;
            self.accounts[client.account].in_flight += size;
            subscription.flights.push_back(Flight { queue: id, key, entry, counts: true });
            client.outbox.push(Item::Tracked(subscriber.id), &mut self.wakes);
        }
        if !queue.consumers.is_empty() {
            let account = &mut self.accounts[queue.account];
            if is_wanted && (account.resident() >= MAX_RESIDENT || account.unburied >= MAX_CACHED) {
                self.stalled.insert(id);
            }
            self.journal.open.loads.extend(queue.refill(id, account, is_wanted));
        }
    }

    /// Moves a subscription's next message from its outbox to `events`, and gives its size.
    pub(super) fn send_next(&mut self, subscriber: Subscriber, events: &mut Vec<Event>) -> usize {
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return 0 };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return 0 };
        let Some(Flight { entry, .. }) = subscription.flights.get(subscription.sent) else { return 0 };
        let (message, redelivered, size) = (entry.message.clone(), entry.redelivered, entry.message.size());
        subscription.sent += 1;
        self.accounts[client.account].usage.delivered += 1;
        if subscription.ack == AckMode::Auto {
            self.land(subscriber, 0, Verdict::Ack);
        }
        events.push(Event::Message { subscription: subscriber.id, message, redelivered });
        size
    }
}
