//! Handing a queue's messages to its consumers, and settling them.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use tenantry_core::{ErrorKind, Result};

use super::account::MAX_IN_FLIGHT;
use super::client::{Event, Item};
use super::journal::Op;
use super::queue::{Entry, Purpose, Queue};
use super::subscribe::{AckMode, Subscription};
use super::{ClientId, Engine, QueueId, Subscriber, SubscriptionId};
use crate::address::Address;
use crate::message::{GROUP, Message, MessageId};

/// Bytes that one subscription may hold unacknowledged, whatever its prefetch.
const MAX_HELD: usize = 64 << 20;
/// The most work in one dispatch, in selector steps. The rest waits for the next tick.
const MAX_STEPS: usize = 4 << 20;
const GROUP_BUCKETS: u64 = 1024;
/// Where dead letters go from a destination that belongs to no tenant.
const COMMON_DEAD_LETTERS: &str = "ActiveMQ.DLQ";

/// A message that a subscription holds.
pub(super) struct Flight {
    pub(super) queue: QueueId,
    pub(super) key: u64,
    pub(super) entry: Entry,
    /// False once a transaction has acknowledged it, which makes room for another.
    counts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Ack,
    /// The message becomes a dead letter.
    Nack,
    /// An open transaction will settle it.
    Pending,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settle {
    /// `None` is whichever of the client's subscriptions holds the message.
    pub(crate) subscription: Option<SubscriptionId>,
    pub(crate) message: MessageId,
    pub(crate) verdict: Verdict,
}

impl Queue {
    /// The first ready message that a consumer takes, or that has expired.
    fn next_for(&mut self, turn: usize, wants: &Subscription, now: u64, steps: &mut usize) -> Option<u64> {
        let (horizon, consumer) = (self.horizon(), &mut self.consumers[turn]);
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

impl Subscription {
    fn position(&self, message: MessageId) -> Option<usize> {
        self.flights.iter().take(self.sent).position(|flight| flight.entry.message.id() == message)
    }
}

impl Engine {
    pub(super) fn dispatch(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.dirty = false;
        let exclusive = queue.consumers.iter().position(|consumer| consumer.exclusive);
        let (mut passes, mut steps) = (0, 0);
        while passes < queue.consumers.len() && !queue.ready.is_empty() {
            if steps > MAX_STEPS {
                self.stalled.insert(id);
                break;
            }
            let turn = exclusive.unwrap_or(queue.turn % queue.consumers.len());
            (queue.turn, passes, steps) = (turn + 1, passes + 1, steps + 8);
            let subscriber = queue.consumers[turn].subscriber;
            let Some(client) = self.clients.get_mut(&subscriber.client) else { continue };
            let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { continue };
            if subscription.held >= subscription.prefetch || subscription.held_bytes >= MAX_HELD {
                if !subscription.starved.contains(&id) {
                    subscription.starved.push(id);
                }
                continue;
            }
            if self.accounts[client.account].in_flight >= MAX_IN_FLIGHT && !self.accounts[client.account].is_bridge {
                self.stalled.insert(id);
                continue;
            }
            let next = queue.next_for(turn, subscription, self.now, &mut steps);
            let Some((key, entry)) =
                next.and_then(|key| Some((key, queue.remove(key, &mut self.accounts[queue.account])?)))
            else {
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
            self.journal.open.loads.extend(queue.refill(id, &self.accounts[queue.account]));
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

    pub(super) fn check_settle(&self, settle: &Settle) -> Result<()> {
        if settle.verdict == Verdict::Nack { self.journal.check_space() } else { Ok(()) }
    }

    pub(crate) fn settle(&mut self, client: ClientId, settle: &Settle) -> Result<()> {
        self.check_settle(settle)?;
        let subscriptions = &self.open_client(client)?.subscriptions;
        let place =
            |(id, held): (&SubscriptionId, &Subscription)| Some((*id, held.ack, held.position(settle.message)?));
        let found = match settle.subscription {
            Some(id) if subscriptions.get(&id).is_some_and(|it| it.browse.is_some()) => return Ok(()),
            Some(id) => subscriptions.get_key_value(&id).and_then(place),
            None => subscriptions.iter().find_map(place),
        };
        let (id, ack, last) = found.ok_or_else(|| {
            let message = format!("unexpected acknowledgement: message {} does not await one here", settle.message);
            ErrorKind::InvalidArgument.because(message)
        })?;
        let first = if ack == AckMode::Cumulative && settle.verdict != Verdict::Nack { 0 } else { last };
        for place in first..=last {
            // Each that is settled makes way for the next.
            let place = if settle.verdict == Verdict::Pending { place } else { first };
            self.land(Subscriber { client, id }, place, settle.verdict);
        }
        Ok(())
    }

    /// Applies a verdict to one message that has been sent.
    fn land(&mut self, subscriber: Subscriber, place: usize, verdict: Verdict) {
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        let Some(flight) = subscription.flights.get_mut(place) else { return };
        subscription.held -= usize::from(std::mem::replace(&mut flight.counts, false));
        // The queue that was served first is served last next time.
        let first = subscription.starved.len().min(1);
        subscription.starved.rotate_left(first);
        for id in subscription.starved.drain(..) {
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.mark(id, &mut self.dirty);
            }
        }
        if verdict == Verdict::Pending {
            return;
        }
        let Some(Flight { queue, key, entry, .. }) = subscription.flights.remove(place) else { return };
        let size = entry.message.size();
        subscription.sent -= 1;
        subscription.held_bytes -= size;
        self.accounts[client.account].in_flight -= size;
        let buried = verdict == Verdict::Nack && self.bury(queue, &entry.message, "the consumer sent NACK");
        if self.discard(queue, key, entry) || buried {
            self.await_commit(subscriber.client);
        }
    }

    /// Ends a message that is out of its queue, and says whether that has to wait for a commit.
    fn discard(&mut self, queue: QueueId, key: u64, entry: Entry) -> bool {
        let stored = entry.stored;
        if stored {
            self.journal.open.ops.push(Op::Delete { queue, key, entry });
        } else {
            self.release(queue, &entry.message);
        }
        stored
    }

    /// Stops counting a message.
    pub(super) fn release(&mut self, queue: QueueId, message: &Message) {
        let Some(queue) = self.queues.get_mut(&queue) else { return };
        let (usage, size) = (&mut self.accounts[queue.account].usage, message.size() as u64);
        queue.backlog.messages -= 1;
        queue.backlog.bytes -= size;
        usage.messages -= 1;
        usage.bytes -= size;
    }

    pub(super) fn put_back(&mut self, id: QueueId, key: u64, entry: Entry) {
        if let Some(queue) = self.queues.get_mut(&id) {
            queue.insert(key, entry, &mut self.accounts[queue.account]);
            queue.mark(id, &mut self.dirty);
        }
    }

    /// Copies a lasting message to its dead-letter queue, whatever the tenant's limits, and says whether it did.
    fn bury(&mut self, from: QueueId, message: &Message, cause: &str) -> bool {
        let Some(queue) = self.queues.get(&from).filter(|queue| queue.is_lasting() && message.persistent) else {
            return false;
        };
        let (account, name) = (queue.account, self.policy.dead_letter_queue(&message.envelope.destination.name));
        let address = Address::queue(name.as_deref().unwrap_or(COMMON_DEAD_LETTERS));
        let notes = [("dlqDeliveryFailureCause", cause), ("originalExpiration", &message.expires.to_string())];
        let notes = &notes[..if message.expires == 0 { 1 } else { 2 }];
        let letter = Message { expires: 0, ..message.redirected(address.clone(), self.ids.advance(), notes) };
        self.accounts[account].usage.dead_letters += 1;
        self.named_queue(&address, false).is_ok_and(|queue| self.enqueue(queue, Arc::new(letter), account))
    }

    /// While the disk is full, those that would become dead letters are left waiting.
    pub(super) fn bury_expired(&mut self) {
        for (queue, key, entry) in std::mem::take(&mut self.expired) {
            if entry.message.persistent && self.journal.check_space().is_err() {
                self.journal.unburied.push((queue, key, entry));
            } else {
                self.bury(queue, &entry.message, "the message expired");
                self.discard(queue, key, entry);
            }
        }
    }
}
