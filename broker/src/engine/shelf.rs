//! Shelves: stored messages that are found by a name or by a time, and are not consumed in order.
//!
//! Retained messages, scheduled messages and the state of an MQTT session are each kept on one. The store treats a
//! shelf as a queue, and the engine also keeps all of it in memory. A change takes effect at once, and is undone if the
//! store refuses it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenantry_core::Result;
use tenantry_core::policy::{BrokerError, Quota, Role};

use super::journal::{Batch, Op, Owner};
use super::{AccountId, Definition, Engine, QueueId};
use crate::message::{Message, MessageId};

/// The most bytes on one tenant's shelves in one shard.
const MAX_SHELVED: usize = 256 << 20;

/// A place on a shelf. It holds one message at a time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Slot {
    Named(Arc<str>),
    /// The time at which a scheduled message is due, in milliseconds since the Unix epoch.
    Due(u64, MessageId),
}

#[derive(Clone, Debug)]
pub(crate) struct Shelved {
    /// Its key in the store, unless it is in memory only.
    pub(crate) key: Option<u64>,
    pub(crate) message: Arc<Message>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum ShelfKind {
    Retained,
    Scheduled,
    Session,
}

pub(super) struct Shelf {
    pub(super) kind: ShelfKind,
    pub(super) account: AccountId,
    pub(super) slots: BTreeMap<Slot, Shelved>,
    /// Whether the store has been told of it.
    pub(super) is_stored: bool,
    next_key: u64,
    /// The messages with lower keys are on disk.
    pub(super) written_below: u64,
    /// The latest batch that removes one of its messages.
    pub(super) removed_in: u64,
    /// No message on it expires before this.
    pub(super) next_expiry: u64,
}

#[derive(Default)]
pub(super) struct Shelves {
    pub(super) all: FxHashMap<QueueId, Shelf>,
    /// Each account's shelf of retained messages, and that of its scheduled ones.
    pub(super) by_account: HashMap<(ShelfKind, AccountId), QueueId>,
}

impl ShelfKind {
    pub(super) fn slot(self, message: &Message) -> Slot {
        match self {
            Self::Scheduled => Slot::Due(message.received.saturating_add(message.delay()), message.id()),
            Self::Retained | Self::Session => Slot::Named(message.envelope.destination.name.clone()),
        }
    }
}

impl Engine {
    pub(super) fn add_shelf(&mut self, kind: ShelfKind, account: AccountId) -> QueueId {
        let id = self.commons.next_queue_id();
        let (slots, is_stored, next_key, written_below, removed_in) = Default::default();
        let shelf =
            Shelf { kind, account, slots, is_stored, next_key, written_below, removed_in, next_expiry: u64::MAX };
        self.shelves.all.insert(id, shelf);
        if kind != ShelfKind::Session {
            self.shelves.by_account.insert((kind, account), id);
        }
        id
    }

    /// An account's shelf of retained or of scheduled messages. It is made if need be.
    pub(super) fn shelf_for(&mut self, kind: ShelfKind, account: AccountId) -> QueueId {
        if let Some(id) = self.shelves.by_account.get(&(kind, account)) {
            return *id;
        }
        let id = self.add_shelf(kind, account);
        let (account, shard) = (self.accounts[account].name.to_string(), self.name.to_string());
        let definition = match kind {
            ShelfKind::Retained => Definition::Retained { account, shard },
            _ => Definition::Scheduled { account, shard },
        };
        self.define_shelf(id, definition);
        id
    }

    pub(super) fn define_shelf(&mut self, id: QueueId, definition: Definition) {
        self.shelves.all.get_mut(&id).into_iter().for_each(|shelf| shelf.is_stored = true);
        self.journal.record(Op::Define(id, definition));
    }

    /// Puts back a shelf's stored messages, which come in the order of their keys.
    pub(super) fn restore_shelf(&mut self, id: QueueId, messages: Vec<(u64, Arc<Message>)>) {
        for (key, message) in messages {
            let Some(shelf) = self.shelves.all.get_mut(&id) else { return };
            (shelf.next_key, shelf.written_below) = (key + 1, key + 1);
            let slot = shelf.kind.slot(&message);
            self.unshelve(id, &slot);
            self.fill_slot(id, slot, Shelved { key: Some(key), message });
        }
    }

    /// Checks that a client in `role` may add `bytes` to an account's shelves.
    pub(super) fn check_shelf_space(&self, account: AccountId, role: Role, bytes: usize) -> Result<()> {
        let account = &self.accounts[account];
        if account.shelved + bytes > MAX_SHELVED {
            let explanation = format!(
                "the tenant's retained and scheduled messages and its sessions would pass {MAX_SHELVED} bytes, the \
                 limit; remove some"
            );
            return Err(BrokerError::AtLimit { explanation }.into());
        }
        account.check(Quota::Bytes, role, account.usage.bytes.get() + bytes as u64)
    }

    /// Puts a message in place of the one in its slot, and says whether that has to wait for the store to sync.
    /// `payer` is paused while too much of that waits.
    pub(super) fn shelve(&mut self, id: QueueId, message: Arc<Message>, payer: AccountId) -> bool {
        let Some(slot) = self.shelves.all.get(&id).map(|shelf| shelf.kind.slot(&message)) else { return false };
        let was_stored = self.unshelve(id, &slot).is_some_and(|earlier| earlier.key.is_some());
        let Some(shelf) = self.shelves.all.get_mut(&id) else { return false };
        let key = (shelf.is_stored && message.persistent).then_some(shelf.next_key);
        shelf.next_key += 1;
        if let Some(key) = key {
            self.accounts[payer].writing += message.size();
            self.journal.record(Op::Shelve { shelf: id, slot: slot.clone(), key, message: message.clone(), payer });
        }
        self.fill_slot(id, slot, Shelved { key, message });
        was_stored || key.is_some()
    }

    pub(super) fn unshelve(&mut self, id: QueueId, slot: &Slot) -> Option<Shelved> {
        let shelved = self.empty_slot(id, slot)?;
        if let Some(key) = shelved.key {
            self.shelves.all.get_mut(&id)?.removed_in = self.journal.taken + 1;
            self.journal.record(Op::Unshelve { shelf: id, key, undo: Some((slot.clone(), shelved.message.clone())) });
        }
        Some(shelved)
    }

    pub(super) fn fill_slot(&mut self, id: QueueId, slot: Slot, shelved: Shelved) {
        let Some(shelf) = self.shelves.all.get_mut(&id) else { return };
        let (account, size) = (&mut self.accounts[shelf.account], shelved.message.size());
        account.shelved += size;
        account.usage.bytes += size as u64;
        account.usage.messages += u64::from(shelf.kind != ShelfKind::Session);
        if shelved.message.expires != 0 {
            shelf.next_expiry = shelf.next_expiry.min(shelved.message.expires);
        }
        if let Slot::Due(due, _) = slot {
            self.deferred.next_due = self.deferred.next_due.min(due);
        }
        shelf.slots.insert(slot, shelved);
    }

    pub(super) fn empty_slot(&mut self, id: QueueId, slot: &Slot) -> Option<Shelved> {
        let shelf = self.shelves.all.get_mut(&id)?;
        let shelved = shelf.slots.remove(slot)?;
        let (account, size) = (&mut self.accounts[shelf.account], shelved.message.size());
        account.shelved -= size;
        account.usage.bytes -= size as u64;
        account.usage.messages -= u64::from(shelf.kind != ShelfKind::Session);
        Some(shelved)
    }

    /// Removes the messages that `is_over` picks.
    pub(super) fn clear_shelf(&mut self, id: QueueId, is_over: impl Fn(&Message) -> bool) {
        let slots = self.shelves.all.get(&id).into_iter().flat_map(|shelf| &shelf.slots);
        let over: Vec<_> = slots.filter(|(_, it)| is_over(&it.message)).map(|(slot, _)| slot.clone()).collect();
        over.iter().for_each(|slot| _ = self.unshelve(id, slot));
    }

    pub(super) fn remove_shelf(&mut self, id: QueueId) {
        while let Some(slot) = self.shelves.all.get(&id).and_then(|shelf| shelf.slots.keys().next().cloned()) {
            self.empty_slot(id, &slot);
        }
        let Some(shelf) = self.shelves.all.remove(&id) else { return };
        self.shelves.by_account.remove(&(shelf.kind, shelf.account));
        if shelf.is_stored {
            self.journal.record(Op::Drop(id));
        }
    }

    fn holds_key(&self, id: QueueId, slot: &Slot, key: u64) -> bool {
        self.shelves.all.get(&id).and_then(|shelf| shelf.slots.get(slot)).is_some_and(|it| it.key == Some(key))
    }

    fn is_filled(&self, id: QueueId, slot: &Slot) -> bool {
        self.shelves.all.get(&id).is_some_and(|shelf| shelf.slots.contains_key(slot))
    }

    /// Follows the commit of a shelved message.
    pub(super) fn shelved(&mut self, id: QueueId, key: u64) {
        self.shelves.all.get_mut(&id).into_iter().for_each(|shelf| shelf.written_below = key + 1);
    }

    /// Removes once more each message that one owner stored in this batch and another removed. A store that is short of
    /// room writes one owner's changes after another's, so it may have written the removal first.
    pub(super) fn repeat_removals(&mut self, batch: &Batch, refused: &FxHashSet<Owner>) {
        let mut gone = FxHashMap::default();
        for (owner, op) in batch.ops.iter().filter(|(owner, _)| !refused.contains(owner)) {
            match op {
                Op::Shelve { shelf, slot, key, .. } if !self.holds_key(*shelf, slot, *key) => {
                    gone.insert((*shelf, *key), *owner);
                }
                Op::Unshelve { shelf, key, .. } if gone.get(&(*shelf, *key)).is_some_and(|it| it != owner) => {
                    self.journal.record(Op::Unshelve { shelf: *shelf, key: *key, undo: None });
                }
                _ => {}
            }
        }
    }

    /// Undoes the changes to shelves that the refused owners have in `batch` and in the open batch, the latest first.
    ///
    /// If another owner has changed the same slot since, the message that was there before is not put back. If that
    /// owner may still be refused, it takes over the changes that it overwrote, so that it can undo them in its turn.
    /// The store writes no message that the same owner removes again.
    pub(super) fn undo_on_shelves(&mut self, batch: &Batch, refused: &FxHashSet<Owner>) {
        let open = std::mem::take(&mut self.journal.open.ops);
        let pending = open.iter().enumerate().map(|(at, change)| (Some(at), change));
        // For each slot, the place in the open batch of the next change that stands, or `None` if that is final.
        let mut next_changes = BTreeMap::new();
        let (mut passed_on, mut was_filled) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for (at, (owner, op)) in batch.ops.iter().map(|change| (None, change)).chain(pending).rev() {
            let (Op::Shelve { shelf, slot, key, message, .. }
            | Op::Unshelve { shelf, key, undo: Some((slot, message)) }) = op
            else {
                continue;
            };
            let (shelf, key) = (*shelf, *key);
            if !refused.contains(owner) {
                next_changes.insert((shelf, slot), at.filter(|_| *owner != Owner::Nobody));
                continue;
            }
            let is_filled = self.is_filled(shelf, slot);
            was_filled.entry((shelf, slot)).or_insert(is_filled);
            match (op, next_changes.get(&(shelf, slot))) {
                (Op::Shelve { .. }, _) if self.holds_key(shelf, slot, key) => _ = self.empty_slot(shelf, slot),
                (&Op::Shelve { payer, .. }, Some(Some(next))) => {
                    self.accounts[payer].writing += message.size();
                    let (slot, message) = (slot.clone(), message.clone());
                    passed_on.entry(*next).or_default().push(Op::Shelve { shelf, slot, key, message, payer });
                }
                (Op::Shelve { .. }, _) => {}
                (_, Some(Some(next))) => {
                    let undo = Some((slot.clone(), message.clone()));
                    passed_on.entry(*next).or_default().push(Op::Unshelve { shelf, key, undo });
                }
                (_, None) if !is_filled => {
                    self.fill_slot(shelf, slot.clone(), Shelved { key: Some(key), message: message.clone() });
                }
                _ => self.journal.record(Op::Unshelve { shelf, key, undo: None }),
            }
        }
        for ((shelf, slot), was_filled) in was_filled {
            if let Slot::Named(name) = slot {
                self.follow_note(shelf, name, was_filled, self.is_filled(shelf, slot));
            }
        }
        for (at, (owner, op)) in open.into_iter().enumerate() {
            let ops = passed_on.remove(&at).into_iter().flatten().rev().chain([op]);
            self.journal.open.ops.extend(ops.map(|op| (owner, op)));
        }
    }
}
