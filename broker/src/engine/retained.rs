//! Retained messages: the latest of each topic, for those who subscribe later. They count against the topic's owner.

use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use tenantry_core::policy::{Quota, Role};

use super::outbox::Item;
use super::shelf::{Shelf, ShelfKind, Slot};
use super::{AccountId, ClientId, Engine, QueueId, Subscriber};
use crate::address::{Address, Kind};
use crate::message::{Message, RETAINED, Value};

/// One step of a replay ends after it has found this many bytes, or has looked at this many topics.
const PAGE_BYTES: usize = 128 << 10;
const PAGE_TOPICS: usize = 2048;

/// How far the retained messages have been replayed to a subscription.
pub(super) struct Replay {
    /// The shelves and patterns that are left, the current pair last.
    left: Vec<(QueueId, Address)>,
    /// The latest topic that was looked at.
    after: Option<Slot>,
}

impl Engine {
    /// The size of the message that is retained for a topic.
    pub(super) fn retained_size(&self, account: AccountId, topic: &Address) -> usize {
        let shelf =
            self.shelves.by_account.get(&(ShelfKind::Retained, account)).and_then(|it| self.shelves.all.get(it));
        shelf.and_then(|shelf| shelf.slots.get(&Slot::Named(topic.name.clone()))).map_or(0, |it| it.message.size())
    }

    /// Retains a message, and says whether that has to wait for the store. One with no body removes the one before.
    pub(super) fn retain(&mut self, owner: AccountId, message: &Message, payer: AccountId) -> bool {
        if message.body.is_empty() {
            let shelf = self.shelves.by_account.get(&(ShelfKind::Retained, owner)).copied();
            let Some(shelf) = shelf else { return false };
            let slot = ShelfKind::Retained.slot(message);
            // The slot may be empty through a removal that the store will refuse. This one must then take its place, so
            // it is given something to remove.
            let is_in_doubt = |it: &Shelf| it.removed_in > self.journal.finished && !it.slots.contains_key(&slot);
            if self.shelves.all.get(&shelf).is_some_and(is_in_doubt) {
                self.shelve(shelf, Message { persistent: true, ..message.clone() }.into(), payer);
            }
            return self.unshelve(shelf, &slot).is_some();
        }
        // The store keeps only persistent messages, so the mark says whether the original was one.
        let mark = [(RETAINED, Value::Bool(message.persistent))];
        let properties = mark.into_iter().chain(message.properties.iter()).collect();
        let shelf = self.shelf_for(ShelfKind::Retained, owner);
        self.shelve(shelf, Message { persistent: true, properties, ..message.clone() }.into(), payer)
    }

    /// Starts to give a subscription the retained messages of its topics.
    pub(super) fn begin_replay(&mut self, subscriber: Subscriber) {
        let shelves = self.shelves.by_account.iter().filter(|((kind, _), _)| *kind == ShelfKind::Retained);
        let shelves: Vec<_> = shelves.map(|(_, id)| *id).collect();
        let Some(subscription) = self.subscription(subscriber).filter(|_| !shelves.is_empty()) else { return };
        let topics = subscription.addresses.iter().filter(|address| address.kind == Kind::Topic);
        let left = topics.flat_map(|topic| shelves.iter().map(|shelf| (*shelf, topic.clone()))).collect();
        if subscription.replay.replace(Replay { left, after: None }.into()).is_none() {
            self.replay_retained(subscriber);
        }
    }

    /// Replays the next page. The one after it follows when the client has taken this one from its outbox.
    pub(super) fn replay_retained(&mut self, subscriber: Subscriber) {
        let Some(mut replay) = self.subscription(subscriber).and_then(|it| it.replay.take()) else { return };
        for message in self.next_page(subscriber.client, &mut replay) {
            self.replay_one(subscriber, &message);
        }
        let Some(client) = self.clients.get_mut(&subscriber.client).filter(|_| !replay.left.is_empty()) else { return };
        if let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) {
            subscription.replay = Some(replay);
            client.outbox.push(Item::NextRetained(subscriber.id), &mut self.deferred.wakes);
        }
    }

    fn next_page(&self, client: ClientId, replay: &mut Replay) -> Vec<Arc<Message>> {
        let (mut page, mut bytes, mut looked_at) = (Vec::new(), 0, 0);
        while let Some((shelf, pattern)) = replay.left.last() {
            let start = replay.after.take().map_or(Included(Slot::Named(pattern.stem().into())), Excluded);
            let slots =
                self.shelves.all.get(shelf).into_iter().flat_map(|it| it.slots.range((start.clone(), Unbounded)));
            for (slot, shelved) in slots.take(if pattern.is_wildcard() { usize::MAX } else { 1 }) {
                let (message, topic) = (&shelved.message, &shelved.message.envelope.destination);
                if !topic.name.starts_with(pattern.stem()) {
                    break;
                }
                if pattern.matches(topic) && !message.has_expired(self.now) && self.reaches(client, pattern, topic) {
                    bytes += message.size();
                    page.push(message.clone());
                }
                looked_at += 1;
                if bytes >= PAGE_BYTES || looked_at >= PAGE_TOPICS {
                    replay.after = Some(slot.clone());
                    return page;
                }
            }
            replay.left.pop();
        }
        page
    }

    fn replay_one(&mut self, subscriber: Subscriber, retained: &Message) {
        let mark = [(RETAINED, Value::Bool(true))];
        let properties = mark.into_iter().chain(retained.properties.iter().skip(1)).collect();
        let (persistent, id) = (retained.is_marked(RETAINED), self.ids.advance());
        let message = Arc::new(Message { persistent, properties, ..retained.renumbered(id) });
        let Some(client) = self.clients.get(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get(&subscriber.id) else { return };
        if subscription.selector.as_ref().is_some_and(|selector| !selector.matches(&message, 0, &mut self.steps)) {
            return;
        }
        let (account, role) = (client.account, client.role());
        match subscription.own_queue.and_then(|id| Some((id, self.queues.get(&id)?.account))) {
            None => self.deliver(subscriber.client, account, subscriber, message),
            Some((queue, payer)) => {
                // The subscriber makes these copies, so it is the one that is closed when its tenant has no room.
                let (payer, role) = (&self.accounts[payer], if role == Role::Bridge { Role::Local } else { role });
                match payer.check(Quota::Bytes, role, payer.usage.bytes.get() + message.size() as u64) {
                    Ok(()) => self.enqueue_for(subscriber.client, account, queue, message),
                    Err(why) => self.close(subscriber.client, Some(why)),
                }
            }
        }
    }

    /// Removes the retained messages that have expired.
    pub(super) fn expire_retained(&mut self) {
        let now = self.now;
        for id in self.shelves.by_account.values().copied().collect::<Vec<_>>() {
            let is_due = |it: &&mut Shelf| it.kind == ShelfKind::Retained && it.next_expiry <= now;
            let Some(shelf) = self.shelves.all.get_mut(&id).filter(is_due) else { continue };
            let later = shelf.slots.values().map(|it| it.message.expires).filter(|expires| *expires > now);
            shelf.next_expiry = later.min().unwrap_or(u64::MAX);
            self.clear_shelf(id, |message| message.has_expired(now));
        }
    }
}
