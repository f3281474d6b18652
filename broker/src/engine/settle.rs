//! What becomes of a message that has left its queue: it is acknowledged, put back, or made a dead letter.

use tenantry_core::policy::Role;
use tenantry_core::{ErrorKind, Result};

use super::dead_letter::Cause;
use super::dispatch::Delivery;
use super::journal::{Op, Owner};
use super::queue::Entry;
use super::subscribe::AckMode;
use super::{ClientId, Engine, QueueId, Subscriber, SubscriptionId};
use crate::message::MessageId;

/// What settling one delivery counts as, in selector steps.
const SETTLE_STEPS: usize = 4;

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

impl Engine {
    /// Settles a message. For a rejection, `reason` says why the far end of a link refused it.
    pub(super) fn settle(&mut self, client: ClientId, settle: &Settle, reason: Option<&str>) -> Result<()> {
        let Settle { subscription: named, message, disposition } = *settle;
        self.steps += SETTLE_STEPS;
        let owner = self.open_client(client)?;
        if named.and_then(|id| owner.subscriptions.get(&id)).is_some_and(|it| it.browse.is_some()) {
            return Ok(());
        }
        let candidates = (message, named.unwrap_or(0), 0)..=(message, named.unwrap_or(u64::MAX), u64::MAX);
        let found = owner.unacknowledged.range(candidates).next().copied();
        let found = found.and_then(|(_, id, number)| Some((id, owner.subscriptions.get_mut(&id)?, number)));
        let (id, subscription, last) = found.ok_or_else(|| {
            let message = format!("unexpected acknowledgement: message {message} does not await one here");
            ErrorKind::InvalidArgument.because(message)
        })?;
        let mut next = match (subscription.ack, disposition) {
            (AckMode::Cumulative, Disposition::Ack) => 0,
            (AckMode::Cumulative, Disposition::Pending) => {
                let first = subscription.pending_below;
                subscription.pending_below = first.max(last + 1);
                first.min(last)
            }
            _ => last,
        };
        let subscriber = Subscriber { client, id };
        while next <= last
            && let Some((&number, _)) = self.subscription(subscriber).and_then(|it| it.sent.range(next..=last).next())
        {
            self.settle_one(subscriber, number, disposition, reason);
            next = number + 1;
        }
        Ok(())
    }

    fn settle_one(&mut self, subscriber: Subscriber, number: u64, disposition: Disposition, reason: Option<&str>) {
        self.steps += 1;
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        if disposition == Disposition::Pending {
            let counted = subscription.sent.get_mut(&number).is_some_and(|it| std::mem::take(&mut it.counts));
            subscription.held -= usize::from(counted);
            return subscription.note_room(subscriber, &mut self.agenda.unblocked);
        }
        let Some(delivery) = subscription.sent.remove(&number) else { return };
        client.unacknowledged.remove(&(delivery.entry.message.id(), subscriber.id, number));
        let cause = match client.role() {
            Role::Bridge => Cause::HandedBack(reason.unwrap_or("the other broker refused the message; see its log")),
            _ => Cause::Rejected,
        };
        if disposition == Disposition::Reject {
            self.owned_by(Owner::Client(subscriber.client), |it| it.end_delivery(subscriber, delivery, Some(cause)));
        } else {
            self.end_delivery(subscriber, delivery, None);
        }
    }

    /// Ends a delivery that has been taken from its subscription. With a `cause`, it becomes a dead letter.
    pub(super) fn end_delivery(&mut self, subscriber: Subscriber, delivery: Delivery, cause: Option<Cause<'_>>) {
        let Delivery { queue, key, entry, counts } = delivery;
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        let size = entry.message.size();
        subscription.held -= usize::from(counts);
        subscription.held_bytes -= size;
        subscription.note_room(subscriber, &mut self.agenda.unblocked);
        self.accounts[client.account].in_flight -= size;
        let is_copied = cause.is_some_and(|cause| self.dead_letter(queue, key, &entry, cause));
        if self.discard(queue, key, entry) || is_copied {
            self.await_commit(subscriber.client);
        }
    }

    /// Deletes a message that has been taken from its queue, and says whether that has to wait for the store to sync.
    pub(super) fn discard(&mut self, queue: QueueId, key: u64, entry: Entry) -> bool {
        // If the queue has been deleted, no removal is recorded, because the store drops all of its messages with it.
        let stored = entry.stored && self.queues.get(&queue).is_some();
        if stored {
            self.journal.record(Op::Delete { queue, key, entry });
        } else {
            self.release(queue, entry.message.size());
        }
        stored
    }

    /// Stops counting a message of this size.
    pub(super) fn release(&mut self, queue: QueueId, size: usize) {
        let Some(queue) = self.queues.get_mut(&queue) else { return };
        let (usage, size) = (&mut self.accounts[queue.account].usage, size as u64);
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
