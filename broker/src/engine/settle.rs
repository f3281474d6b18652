//! What becomes of a message that has left its queue: it is acknowledged, put back, or made a dead letter.

use std::collections::HashMap;
use std::sync::Arc;

use tenantry_core::{ErrorKind, Result};

use super::client::TURN_STEPS;
use super::dispatch::Flight;
use super::journal::Op;
use super::queue::Entry;
use super::subscribe::{AckMode, Subscription};
use super::{ClientId, Engine, QueueId, Subscriber, SubscriptionId};
use crate::address::Address;
use crate::message::{Message, MessageId};

/// Where dead letters go from a destination that belongs to no tenant.
const COMMON_DEAD_LETTERS: &str = "ActiveMQ.DLQ";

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

impl Subscription {
    /// The first and last place that a verdict covers. The work of finding them is added to `steps`.
    fn places(&self, settle: &Settle, steps: &mut usize) -> Option<(usize, usize)> {
        let from = if settle.verdict == Verdict::Pending { self.pending } else { 0 };
        let mut places = (from..self.sent).chain(0..from).inspect(|_| *steps += 1);
        let last = places.find(|place| self.flights[*place].entry.message.id() == settle.message)?;
        let is_cumulative = self.ack == AckMode::Cumulative && settle.verdict != Verdict::Nack;
        Some((if is_cumulative { from.min(last) } else { last }, last))
    }
}

impl Engine {
    pub(super) fn check_settle(&self, settle: &Settle) -> Result<()> {
        if settle.verdict == Verdict::Nack { self.journal.check_space() } else { Ok(()) }
    }

    pub(crate) fn settle(&mut self, client: ClientId, settle: &Settle) -> Result<()> {
        self.check_settle(settle)?;
        let (subscriptions, mut steps) = (&self.open_client(client)?.subscriptions, 0);
        let place = |(id, held): (&SubscriptionId, &Subscription)| {
            steps += 1;
            Some((*id, held.places(settle, &mut steps)?))
        };
        let found = match settle.subscription {
            Some(id) if subscriptions.get(&id).is_some_and(|it| it.browse.is_some()) => return Ok(()),
            Some(id) => subscriptions.get_key_value(&id).and_then(place),
            None => subscriptions.iter().find_map(place),
        };
        self.steps += steps;
        let (id, (first, last)) = found.ok_or_else(|| {
            let message = format!("unexpected acknowledgement: message {} does not await one here", settle.message);
            ErrorKind::InvalidArgument.because(message)
        })?;
        for place in first..=last {
            // Each that is settled makes way for the next.
            let place = if settle.verdict == Verdict::Pending { place } else { first };
            self.land(Subscriber { client, id }, place, settle.verdict);
        }
        Ok(())
    }

    /// Applies a transaction's verdicts. A message may be gone already, as when a cumulative one has covered it.
    pub(super) fn settle_all(&mut self, client: ClientId, mut settles: &[Settle]) {
        let limit = self.steps + TURN_STEPS;
        while let Some(settle) = settles.split_off_first() {
            _ = self.settle(client, settle);
            if self.steps > limit {
                return self.settle_in_one_pass(client, settles);
            }
        }
    }

    /// For verdicts so far out of order that a search for each would hold up every tenant.
    pub(super) fn settle_in_one_pass(&mut self, client: ClientId, settles: &[Settle]) {
        let Ok(owner) = self.open_client(client) else { return };
        // Of two verdicts on one message, the earlier counts.
        let numbered = settles.iter().enumerate().rev();
        let mut orders: HashMap<_, _> = numbered.map(|(order, it)| ((it.subscription, it.message), order)).collect();
        let mut verdicts = Vec::new();
        for (id, subscription) in &mut owner.subscriptions {
            let (mut flights, mut covering) = (Vec::new(), None);
            for flight in subscription.flights.drain(..subscription.sent).rev() {
                let message = flight.entry.message.id();
                let own = orders.remove(&(Some(*id), message)).or_else(|| orders.remove(&(None, message)));
                let order = own.into_iter().chain(covering).min();
                let verdict = order.map(|order| settles[order].verdict);
                if subscription.ack == AckMode::Cumulative && verdict == Some(Verdict::Ack) {
                    covering = order;
                }
                flights.push((verdict, flight));
            }
            // The settled ones go back last, and so stand at the front.
            flights.sort_by_key(|(verdict, _)| verdict.is_some());
            for (verdict, flight) in flights {
                subscription.flights.push_front(flight);
                verdicts.extend(verdict.map(|verdict| (*id, verdict)));
            }
            subscription.pending = 0;
        }
        verdicts.into_iter().rev().for_each(|(id, verdict)| self.land(Subscriber { client, id }, 0, verdict));
    }

    /// Applies a verdict to one message that has been sent.
    pub(super) fn land(&mut self, subscriber: Subscriber, place: usize, verdict: Verdict) {
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        let Some(flight) = subscription.flights.get_mut(place) else { return };
        subscription.held -= usize::from(std::mem::replace(&mut flight.counts, false));
        // The queue that was served first is served last next time.
        let first = subscription.starved.len().min(1);
        subscription.starved.rotate_left(first);
        subscription.round += 1;
        for id in subscription.starved.drain(..) {
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.mark(id, &mut self.dirty);
            }
        }
        if verdict == Verdict::Pending {
            while subscription.flights.get(subscription.pending).is_some_and(|flight| !flight.counts) {
                subscription.pending += 1;
            }
            return;
        }
        let Some(Flight { queue, key, entry, .. }) = subscription.flights.remove(place) else { return };
        let size = entry.message.size();
        subscription.sent -= 1;
        subscription.pending -= usize::from(place < subscription.pending);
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
                if let Some(queue) = self.queues.get(&queue) {
                    self.accounts[queue.account].unburied += entry.message.size();
                }
                self.journal.unburied.push((queue, key, entry));
            } else {
                self.bury(queue, &entry.message, "the message expired");
                self.discard(queue, key, entry);
            }
        }
    }
}
