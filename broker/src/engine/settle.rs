//! What becomes of a message that has left its queue: it is acknowledged, put back, or made a dead letter.

use tenantry_core::policy::Role;

use super::dead_letter::Cause;
use super::dispatch::Delivery;
use super::journal::{Op, Owner};
use super::queue::Entry;
use super::{ClientId, Engine, QueueId, ShardId, Subscriber, SubscriptionId};

/// What settling one delivery counts as, in selector steps.
const SETTLE_STEPS: usize = 4;

/// What a consumer says of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Disposition {
    Ack,
    /// The message becomes a dead letter.
    Reject,
    /// The consumer found that it had expired.
    Expired,
    /// The consumer has taken it up and will settle it later, as in an open transaction.
    Pending,
}

/// What a consumer says of one delivery.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settled {
    pub(super) shard: ShardId,
    pub(super) subscription: SubscriptionId,
    pub(super) number: u64,
    pub(super) disposition: Disposition,
}

impl Engine {
    /// Settles a delivery, if the client still holds it. For a rejection, `reason` says why.
    pub(super) fn settle(&mut self, client: ClientId, settled: &Settled, reason: Option<&str>) {
        let (subscriber, Settled { number, disposition, .. }) =
            (Subscriber { client, id: settled.subscription }, *settled);
        self.steps += SETTLE_STEPS;
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        let was_released = subscription.released.remove(&number);
        if was_released || disposition == Disposition::Pending {
            let counted =
                was_released || subscription.sent.get_mut(&number).is_some_and(|it| std::mem::take(&mut it.counts));
            subscription.held -= usize::from(counted);
            return subscription.note_room(subscriber, &mut self.deferred.unblocked);
        }
        let Some(delivery) = subscription.sent.remove(&number) else { return };
        let cause = match client.role() {
            Role::Bridge => Cause::HandedBack(reason.unwrap_or("the other broker refused the message; see its log")),
            _ if disposition == Disposition::Expired => Cause::Expired,
            _ => Cause::Rejected(reason.unwrap_or("the consumer rejected the message with a NACK")),
        };
        if disposition != Disposition::Ack {
            self.owned_by(Owner::Client(subscriber.client), |it| it.end_delivery(subscriber, delivery, Some(cause)));
        } else {
            self.end_delivery(subscriber, delivery, None);
        }
    }

    /// Ends a delivery that has been taken from its subscription. With a `cause`, it becomes a dead letter.
    pub(super) fn end_delivery(&mut self, subscriber: Subscriber, delivery: Delivery, cause: Option<Cause<'_>>) {
        let Delivery { queue, key, entry, counts, .. } = delivery;
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        let size = entry.message.size();
        subscription.held -= usize::from(counts);
        subscription.held_bytes -= size;
        subscription.note_room(subscriber, &mut self.deferred.unblocked);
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
            queue.mark(id, &mut self.deferred.dirty);
        }
    }
}
