//! Scheduled messages, which wait on a shelf until they are due.
//!
//! A copy that the broker makes for a destination in another shard, such as some dead letters, waits on that shelf too.
//! It is due at once, and is moved while both shards are locked.

use std::sync::Arc;

use tenantry_core::ErrorKind;
use tenantry_core::policy::Role;

use super::journal::Owner;
use super::shelf::{ShelfKind, Slot};
use super::{AccountId, Engine, NOBODY, QueueId};
use crate::message::{Message, SCHEDULED};

/// The most messages that one call finds due.
const BATCH: usize = 4096;
/// A message whose destination has no room for it is tried again after this many milliseconds.
const RETRY: u64 = 1000;

/// A scheduled message whose time has come.
pub(super) struct Due {
    shelf: QueueId,
    slot: Slot,
    pub(super) message: Arc<Message>,
}

/// The message as it is sent at `now`. As on ActiveMQ, its time to live starts then.
fn released(message: &Message, now: u64) -> Message {
    let mut message = Message { received: now, ..message.clone() };
    if message.delay() > 0 && message.timestamp > 0 && message.expires > message.timestamp {
        (message.expires, message.timestamp) = (now.saturating_add(message.expires - message.timestamp), now);
    }
    message.properties.retain(|name| !name.starts_with(SCHEDULED));
    message
}

impl Engine {
    /// Holds a message back at the cost of `account`, and says whether that has to wait for the store.
    pub(super) fn schedule(&mut self, account: AccountId, message: Arc<Message>, payer: AccountId) -> bool {
        let shelf = self.shelf_for(ShelfKind::Scheduled, account);
        self.shelve(shelf, message, payer)
    }

    /// Drops the scheduled messages that `is_unwanted` picks, whomever they count against.
    pub(super) fn unschedule(&mut self, is_unwanted: impl Fn(&Message) -> bool) {
        let shelves = self.shelves.by_account.iter().filter(|((kind, _), _)| *kind == ShelfKind::Scheduled);
        for shelf in shelves.map(|(_, id)| *id).collect::<Vec<_>>() {
            self.clear_shelf(shelf, &is_unwanted);
        }
    }

    /// Sends the messages that are due within this shard, and gives those that are due in others.
    pub(super) fn send_due(&mut self) -> Vec<Due> {
        // On a full disk the store would refuse the move, and a topic's subscribers would get the message each time.
        if self.deferred.next_due > self.now || self.commons.store().is_full {
            return Vec::new();
        }
        let (mut due, mut next) = (Vec::new(), u64::MAX);
        for ((kind, _), id) in &self.shelves.by_account {
            let shelf = self.shelves.all.get(id).filter(|_| *kind == ShelfKind::Scheduled);
            for (slot, shelved) in shelf.into_iter().flat_map(|shelf| &shelf.slots) {
                let Slot::Due(time, _) = *slot else { continue };
                if time > self.now || due.len() == BATCH {
                    next = next.min(time);
                    break;
                }
                // The store may yet refuse a message that it has not written, and its sender would then send it again.
                if shelved.key.zip(shelf).is_some_and(|(key, shelf)| key >= shelf.written_below) {
                    next = next.min(time);
                    continue;
                }
                due.push(Due { shelf: *id, slot: slot.clone(), message: shelved.message.clone() });
            }
        }
        self.deferred.next_due = next;
        let (own, others): (Vec<_>, _) = due.into_iter().partition(|it| self.holds(&it.message.envelope.destination));
        own.iter().for_each(|due| self.release_due(due, None));
        others
    }

    /// Takes a message from its shelf and sends it, in one commit. `other` is its destination's shard, if not this one.
    pub(super) fn release_due(&mut self, Due { shelf, slot, message }: &Due, other: Option<&mut Self>) {
        // Its own bytes are given up first, so that a tenant at its limit has room for it.
        let Some(shelved) = self.empty_slot(*shelf, slot) else { return };
        let role = if message.delay() == 0 && message.envelope.destination.kind.is_queue() {
            Role::Local
        } else {
            Role::Tenant
        };
        let (sent, target) = (Arc::new(released(message, self.now)), other.unwrap_or(self));
        let outcome = target.plan(NOBODY, role, [&sent]).map(|plan| {
            let payer = target.owner_account(&sent.envelope.destination, "");
            target.carry_out(Owner::Broker, payer, plan);
        });
        match outcome {
            Err(why) if !(why.kind() == ErrorKind::Unavailable && sent.envelope.destination.kind.is_temporary()) => {
                self.fill_slot(*shelf, Slot::Due(self.now + RETRY, message.id()), shelved);
            }
            _ => {
                self.fill_slot(*shelf, slot.clone(), shelved);
                self.owned_by(Owner::Broker, |engine| engine.unshelve(*shelf, slot));
            }
        }
    }
}
