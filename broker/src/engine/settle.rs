//! What becomes of a message that has left its queue: it is acknowledged, put back, or made a dead letter.

use std::collections::HashMap;

use tenantry_core::policy::Role;
use tenantry_core::{ErrorKind, Result};

use super::client::TURN_STEPS;
use super::dead_letter::Cause;
use super::dispatch::Delivery;
use super::journal::Op;
use super::queue::Entry;
use super::subscribe::{AckMode, Subscription};
use super::{ClientId, Engine, QueueId, Subscriber, SubscriptionId};
use crate::message::{Message, MessageId};

/// What a consumer says of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Disposition {
    Ack,
    /// The message becomes a dead letter.
    Reject,
    /// An open transaction will settle it.
    Pending,
}

/// An acknowledgement or a rejection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settle {
    /// `None` is whichever of the client's subscriptions holds the message.
    pub(crate) subscription: Option<SubscriptionId>,
    pub(crate) message: MessageId,
    pub(crate) disposition: Disposition,
}

impl Subscription {
    /// The first and last index that a disposition covers. The work of finding them is added to `steps`.
    fn indexes(&self, settle: &Settle, steps: &mut usize) -> Option<(usize, usize)> {
        let from = if settle.disposition == Disposition::Pending { self.pending } else { 0 };
        let mut indexes = (from..self.sent).chain(0..from).inspect(|_| *steps += 1);
        let last = indexes.find(|index| self.deliveries[*index].entry.message.id() == settle.message)?;
        let is_cumulative = self.ack == AckMode::Cumulative && settle.disposition != Disposition::Reject;
        Some((if is_cumulative { from.min(last) } else { last }, last))
    }
}

impl Engine {
    pub(super) fn check_settle(&self, settle: &Settle) -> Result<()> {
        if settle.disposition == Disposition::Reject { self.journal.check_space() } else { Ok(()) }
    }

    /// Settles a message. For a rejection, `reason` says why the far end of a link refused it.
    pub(super) fn settle(&mut self, client: ClientId, settle: &Settle, reason: Option<&str>) -> Result<()> {
        self.check_settle(settle)?;
        let (subscriptions, mut steps) = (&self.open_client(client)?.subscriptions, 0);
        let index = |(id, held): (&SubscriptionId, &Subscription)| {
            steps += 1;
            Some((*id, held.indexes(settle, &mut steps)?))
        };
        let found = match settle.subscription {
            Some(id) if subscriptions.get(&id).is_some_and(|it| it.browse.is_some()) => return Ok(()),
            Some(id) => subscriptions.get_key_value(&id).and_then(index),
            None => subscriptions.iter().find_map(index),
        };
        self.steps += steps;
        let (id, (first, last)) = found.ok_or_else(|| {
            let message = format!("unexpected acknowledgement: message {} does not await one here", settle.message);
            ErrorKind::InvalidArgument.because(message)
        })?;
        for index in first..=last {
            // A settled delivery leaves the list, so the next one is then at the same index.
            let index = if settle.disposition == Disposition::Pending { index } else { first };
            self.apply_disposition(Subscriber { client, id }, index, settle.disposition, reason);
        }
        Ok(())
    }

    /// Applies a transaction's dispositions. A message may be gone already, as when a cumulative one has covered it.
    pub(super) fn settle_all(&mut self, client: ClientId, mut settles: &[Settle]) {
        let limit = self.steps + TURN_STEPS;
        while let Some(settle) = settles.split_off_first() {
            _ = self.settle(client, settle, None);
            if self.steps > limit {
                return self.settle_in_one_pass(client, settles);
            }
        }
    }

    /// Applies dispositions that are so far out of order that a search for each would hold up every tenant.
    pub(super) fn settle_in_one_pass(&mut self, client: ClientId, settles: &[Settle]) {
        let Ok(owner) = self.open_client(client) else { return };
        // Of two dispositions on one message, the earlier counts.
        let numbered = settles.iter().enumerate().rev();
        let mut orders: HashMap<_, _> = numbered.map(|(order, it)| ((it.subscription, it.message), order)).collect();
        let mut dispositions = Vec::new();
        for (id, subscription) in &mut owner.subscriptions {
            let (mut deliveries, mut covering) = (Vec::new(), None);
            for delivery in subscription.deliveries.drain(..subscription.sent).rev() {
                let message = delivery.entry.message.id();
                let own = orders.remove(&(Some(*id), message)).or_else(|| orders.remove(&(None, message)));
                let order = own.into_iter().chain(covering).min();
                let disposition = order.map(|order| settles[order].disposition);
                if subscription.ack == AckMode::Cumulative && disposition == Some(Disposition::Ack) {
                    covering = order;
                }
                deliveries.push((disposition, delivery));
            }
            // The settled ones go back last, and so stand at the front.
            deliveries.sort_by_key(|(disposition, _)| disposition.is_some());
            for (disposition, delivery) in deliveries {
                subscription.deliveries.push_front(delivery);
                dispositions.extend(disposition.map(|disposition| (*id, disposition)));
            }
            subscription.pending = 0;
        }
        dispositions
            .into_iter()
            .rev()
            .for_each(|(id, disposition)| self.apply_disposition(Subscriber { client, id }, 0, disposition, None));
    }

    /// Applies a disposition to one message that has been sent.
    pub(super) fn apply_disposition(
        &mut self,
        subscriber: Subscriber,
        index: usize,
        disposition: Disposition,
        reason: Option<&str>,
    ) {
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        let Some(delivery) = subscription.deliveries.get_mut(index) else { return };
        subscription.held -= usize::from(std::mem::replace(&mut delivery.counts, false));
        // The queue that was served first is served last next time.
        let first = subscription.blocked.len().min(1);
        subscription.blocked.rotate_left(first);
        subscription.round += 1;
        for id in subscription.blocked.drain(..) {
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.mark(id, &mut self.agenda.dirty);
            }
        }
        if disposition == Disposition::Pending {
            while subscription.deliveries.get(subscription.pending).is_some_and(|delivery| !delivery.counts) {
                subscription.pending += 1;
            }
            return;
        }
        let Some(Delivery { queue, key, entry, .. }) = subscription.deliveries.remove(index) else { return };
        let size = entry.message.size();
        subscription.sent -= 1;
        subscription.pending -= usize::from(index < subscription.pending);
        subscription.held_bytes -= size;
        self.accounts[client.account].in_flight -= size;
        let cause = match client.role() {
            Role::Bridge => Cause::HandedBack(reason.unwrap_or("the other broker refused the message; see its log")),
            _ => Cause::Rejected,
        };
        let is_copied = disposition == Disposition::Reject && self.dead_letter(queue, &entry.message, cause);
        if self.discard(queue, key, entry) || is_copied {
            self.await_commit(subscriber.client);
        }
    }

    /// Ends a message that is out of its queue, and says whether that has to wait for a commit.
    pub(super) fn discard(&mut self, queue: QueueId, key: u64, entry: Entry) -> bool {
        // The store forgets the messages of a queue that has been deleted by itself.
        let stored = entry.stored && self.queues.get(&queue).is_some();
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
            queue.mark(id, &mut self.agenda.dirty);
        }
    }
}
