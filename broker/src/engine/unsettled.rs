//! The messages that one connection has been sent and has not settled, whichever shards they came from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tenantry_core::{ErrorKind, Result};

use super::settle::Settled;
use super::{AckMode, Delivered, Disposition, ShardId, SubscriptionId};
use crate::message::{MessageId, SenderId};

/// An acknowledgement or a rejection, as a client gives it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settle {
    /// `None` is whichever of the client's subscriptions holds the message.
    pub(crate) subscription: Option<SubscriptionId>,
    pub(crate) message: MessageId,
    pub(crate) extent: Extent,
    pub(crate) disposition: Disposition,
}

/// Which of the subscription's earlier messages are settled with the one that is named.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Extent {
    /// All of them if this acknowledges and the subscription is [cumulative](AckMode::Cumulative), and otherwise none.
    AsSubscribed,
    Earlier,
    /// Those from `first` on. The client counts `most` messages in all, and it is refused if there are more.
    From {
        first: MessageId,
        most: usize,
    },
}

impl Settle {
    pub(crate) fn one(subscription: SubscriptionId, message: MessageId, disposition: Disposition) -> Self {
        Self { subscription: Some(subscription), message, extent: Extent::AsSubscribed, disposition }
    }
}

/// The deliveries that a [`Settle`] covers, by their numbers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) subscription: SubscriptionId,
    first: u64,
    last: u64,
    pub(super) disposition: Disposition,
}

#[derive(Clone, Copy)]
pub(super) struct Held {
    id: MessageId,
    /// The id that a STOMP client is shown instead, if the message came from a JMS client.
    alias: Option<MessageId>,
    shard: ShardId,
    is_pending: bool,
}

#[derive(Default)]
pub(super) struct Unsettled {
    by_number: BTreeMap<(SubscriptionId, u64), Held>,
    by_id: BTreeSet<(MessageId, SubscriptionId, u64)>,
    /// Whether the client names a message by the id that its sender gave it.
    pub(super) uses_sender_ids: bool,
}

impl Unsettled {
    /// A message whose sender gave it the id of another connection's that is still held is shown under the engine's id.
    /// An acknowledgement of the one would otherwise settle the other.
    pub(super) fn add(&mut self, shard: ShardId, Delivered { subscription, message, number, .. }: &mut Delivered) {
        let alias = message.sender_id.as_ref().filter(|_| self.uses_sender_ids);
        let mut alias = alias.map(|id| SenderId::alias(&id.producer, id.sequence));
        let is_anothers = |alias: &mut MessageId| {
            let namesake = self.by_id.range((*alias, 0, 0)..=(*alias, u64::MAX, u64::MAX)).next();
            namesake
                .is_some_and(|(_, held, number)| self.by_number[&(*held, *number)].id.producer != message.id().producer)
        };
        if alias.take_if(is_anothers).is_some() {
            Arc::make_mut(message).sender_id = None;
        }
        self.put_back(*subscription, *number, Held { id: message.id(), alias, shard, is_pending: false });
    }

    pub(super) fn put_back(&mut self, subscription: SubscriptionId, number: u64, held: Held) {
        self.by_number.insert((subscription, number), held);
        self.by_id.extend(held.alias.into_iter().chain([held.id]).map(|id| (id, subscription, number)));
    }

    fn remove(&mut self, subscription: SubscriptionId, number: u64) -> Option<Held> {
        let held = self.by_number.remove(&(subscription, number))?;
        held.alias.into_iter().chain([held.id]).for_each(|id| _ = self.by_id.remove(&(id, subscription, number)));
        Some(held)
    }

    fn look_up(&self, id: MessageId, named: Option<SubscriptionId>) -> Result<(SubscriptionId, u64)> {
        let found = self.by_id.range((id, named.unwrap_or(0), 0)..=(id, named.unwrap_or(u64::MAX), u64::MAX)).next();
        found.map(|(_, subscription, number)| (*subscription, *number)).ok_or_else(|| {
            ErrorKind::InvalidArgument
                .because(format!("unexpected acknowledgement: message {id} does not await one here"))
        })
    }

    /// Finds the deliveries that `settle` covers. `mode_of` gives a subscription's mode.
    pub(super) fn find(&self, settle: &Settle, mode_of: impl Fn(SubscriptionId) -> AckMode) -> Result<Span> {
        let Settle { subscription, message, extent, disposition } = *settle;
        let (subscription, last) = self.look_up(message, subscription)?;
        let first = match extent {
            Extent::AsSubscribed if disposition == Disposition::Ack && mode_of(subscription) == AckMode::Cumulative => {
                0
            }
            Extent::AsSubscribed => last,
            Extent::Earlier => 0,
            Extent::From { first, .. } if first == message => last,
            Extent::From { first, most } => {
                let (_, first) = self.look_up(first, Some(subscription))?;
                if first > last
                    || self.by_number.range((subscription, first)..=(subscription, last)).nth(most).is_some()
                {
                    let why =
                        "unmatched acknowledgement: it does not cover the messages in the order that they were sent";
                    return Err(ErrorKind::InvalidArgument.because(why));
                }
                first
            }
        };
        Ok(Span { subscription, first, last, disposition })
    }

    /// Removes a span's deliveries, and gives each to `each`.
    pub(super) fn take(&mut self, span: Span, mut each: impl FnMut(Settled, Held)) {
        let Span { subscription, mut first, last, disposition } = span;
        while first <= last {
            let next = || self.by_number.range((subscription, first)..=(subscription, last)).next().map(|it| it.0.1);
            let Some(number) = (if first == last { Some(last) } else { next() }) else { break };
            if let Some(held) = self.remove(subscription, number) {
                each(Settled { shard: held.shard, subscription, number, disposition }, held);
            }
            first = number + 1;
        }
    }

    /// Marks a span's deliveries as pending, and gives each to `each`. It works back from the last and stops at one
    /// that is marked, so that a run of cumulative acknowledgements visits each message once.
    pub(super) fn mark_pending(&mut self, Span { subscription, first, last, .. }: Span, mut each: impl FnMut(Settled)) {
        let deliveries = self.by_number.range_mut((subscription, first)..=(subscription, last)).rev();
        for ((_, number), held) in deliveries.take_while(|(_, held)| !held.is_pending) {
            held.is_pending = true;
            each(Settled { shard: held.shard, subscription, number: *number, disposition: Disposition::Pending });
        }
    }

    /// Forgets a subscription's deliveries, and says whether any are left. With `keeps_pending`, those are.
    pub(super) fn forget(&mut self, subscription: SubscriptionId, keeps_pending: bool) -> bool {
        let all = self.by_number.range((subscription, 0)..=(subscription, u64::MAX));
        let (kept, others): (Vec<_>, Vec<_>) = all.partition(|(_, held)| keeps_pending && held.is_pending);
        let (has_kept, numbers) =
            (!kept.is_empty(), Vec::from_iter(others.into_iter().map(|((_, number), _)| *number)));
        numbers.into_iter().for_each(|number| _ = self.remove(subscription, number));
        has_kept
    }
}
