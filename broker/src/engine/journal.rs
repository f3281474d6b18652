//! Group commit. Changes collect in the open batch while the store writes the one before.
//!
//! A batch's messages reach consumers only after its commit. On a full disk the store accepts or refuses the changes of
//! each [`Owner`] separately, so that a write which does not fit fails no other client. The messages that refused
//! changes would have removed go back to their queues.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tenantry_core::policy::Role;
use tenantry_core::{Error, ErrorKind, Result};

use super::queue::{Definition, Entry, level_of};
use super::shelf::Slot;
use super::{AccountId, ClientId, Engine, QueueId, ShardId, Subscriber};
use crate::message::Message;

const FEW: usize = 64;
/// For this many milliseconds after a refusal, and while the disk stays full, a client's sends are refused too, so
/// that those which it had already pipelined do not overtake the refused one.
const REFUSAL_LASTS: u64 = 1000;

/// The party that caused a change, which is not the tenant that owns the destination. The changes that one owner has in
/// a batch are stored together or not at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Owner {
    /// The change is a removal that no other change depends on, such as a plain acknowledgement. It is never refused.
    #[default]
    Nobody,
    /// The broker's own work, such as making dead letters of expired messages.
    Broker,
    Client(ClientId),
}

#[derive(Debug)]
pub(crate) enum Op {
    Define(QueueId, Definition),
    /// Removes a queue's definition and messages.
    Drop(QueueId),
    Put {
        queue: QueueId,
        key: u64,
        message: Arc<Message>,
        payer: AccountId,
        /// The queue and key of the message that this one replaces as its dead letter.
        source: Option<(QueueId, u64)>,
    },
    Delete {
        queue: QueueId,
        key: u64,
        entry: Entry,
    },
    Shelve {
        shelf: QueueId,
        slot: Slot,
        key: u64,
        message: Arc<Message>,
        payer: AccountId,
    },
    /// Unlike a queue's message, a shelf's may be removed by the very batch that stores it.
    Unshelve {
        shelf: QueueId,
        key: u64,
        /// What goes back on the shelf if the store refuses this.
        undo: Option<(Slot, Arc<Message>)>,
    },
}

/// A request to read a queue's messages from disk: the first `budget` bytes among `keys`, and at least one message. The
/// store reads them after it has written the batch.
#[derive(Debug)]
pub(crate) struct Load {
    pub(crate) queue: QueueId,
    pub(crate) keys: Range<u64>,
    pub(crate) budget: usize,
    pub(super) browser: Option<Subscriber>,
    /// The account in which `bytes` are set aside for the page.
    pub(super) payer: AccountId,
    pub(super) bytes: usize,
}

impl Load {
    pub(crate) fn is_for_browser(&self) -> bool {
        self.browser.is_some()
    }
}

/// A message as the store has read it.
#[derive(Debug)]
pub(crate) enum Stored {
    Whole(Arc<Message>),
    /// It failed its check, so only the size that it counted as is known.
    Damaged {
        size: usize,
    },
}

pub(crate) type Page = Vec<(u64, Stored)>;

#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub(crate) ops: Vec<(Owner, Op)>,
    pub(crate) loads: Vec<Load>,
    /// Whether the messages removed so far, by this batch or earlier, must be erased from the files.
    pub(crate) erases: bool,
    /// The shards whose open batches must be committed with this one.
    pub(super) partners: BTreeSet<ShardId>,
    clients: Vec<ClientId>,
}

/// What the store last said of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StoreState {
    pub(crate) is_full: bool,
    pub(crate) is_damaged: bool,
    pub(crate) is_erasing: bool,
}

#[derive(Default)]
pub(super) struct Journal {
    pub(super) open: Batch,
    /// The owner of the changes that are being made.
    owner: Owner,
    /// The number of the latest batch that the store has taken.
    pub(super) taken: u64,
    /// The number of the latest batch whose outcome is known.
    pub(super) finished: u64,
    /// The latest batch that a reply waits for.
    awaited: u64,
    /// The latest batch that erases.
    erasing: u64,
    /// The clients whose answer to a repeated message relies on a batch that is not finished.
    pub(super) repeating: Vec<ClientId>,
    /// Expired messages that become dead letters a few at a time, because the disk is full.
    pub(super) expired_on_full_disk: VecDeque<(AccountId, QueueId, u64, Entry)>,
}

fn disk_full() -> Error {
    ErrorKind::Io
        .because("the broker's disk is full, so this was not stored; try again when the operator has made room")
}

impl Journal {
    /// Notes that a reply waits for this batch, so that the store does not put it off.
    pub(super) fn hurry(&mut self, batch: u64) {
        self.awaited = self.awaited.max(batch);
    }

    pub(super) fn record(&mut self, op: Op) {
        let owner = match (&op, self.owner) {
            (Op::Drop(_) | Op::Unshelve { undo: None, .. }, _) => Owner::Nobody,
            (Op::Define(..) | Op::Put { .. } | Op::Shelve { .. }, Owner::Nobody) => Owner::Broker,
            (_, owner) => owner,
        };
        self.open.ops.push((owner, op));
    }

    /// Has the store erase from its files every message that has been removed by the end of the open batch.
    pub(super) fn erase(&mut self) {
        (self.open.erases, self.erasing) = (true, self.taken + 1);
    }

    pub(super) fn is_erasing(&self) -> bool {
        self.erasing > self.finished
    }
}

impl Engine {
    /// Runs `work`, whose changes are then stored together or not at all.
    pub(super) fn owned_by<T>(&mut self, owner: Owner, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.journal.owner, owner);
        let result = work(self);
        self.journal.owner = outer;
        result
    }

    /// Holds back the client's next replies until the open batch is committed.
    pub(super) fn await_commit(&mut self, id: ClientId) {
        let (Some(client), open) = (self.clients.get_mut(&id), self.journal.taken + 1) else { return };
        if self.journal.owner == Owner::Client(id) {
            client.unanswered = open;
        }
        if std::mem::replace(&mut client.batch, open) != open {
            self.journal.open.clients.push(id);
        }
    }

    /// Says whether a client has changes that the store has not finished, and if so has it woken when it has.
    pub(super) fn wait_for_store(&mut self, id: ClientId) -> bool {
        let Some(client) = self.clients.get_mut(&id).filter(|it| it.batch > self.journal.finished) else {
            return false;
        };
        client.outbox.woken = false;
        self.journal.hurry(client.batch);
        true
    }

    /// Fails for a client that the store has just refused.
    pub(super) fn check_space(&self, id: ClientId) -> Result<()> {
        let is_recent = |at: u64| self.commons.store().is_full && self.now.abs_diff(at) < REFUSAL_LASTS;
        if self.clients.get(&id).and_then(|it| it.refused_at).is_some_and(is_recent) {
            Err(disk_full())
        } else {
            Ok(())
        }
    }

    /// Whether the store can take a batch. It cannot while the outcome of the one before has not been taken up.
    pub(super) fn has_batch(&self) -> bool {
        let Batch { ops, loads, erases, partners, clients } = &self.journal.open;
        self.journal.finished == self.journal.taken
            && (*erases || !(ops.is_empty() && loads.is_empty() && partners.is_empty() && clients.is_empty()))
    }

    /// Whether anything waits for the open batch. A few removals that nobody waits for can share a later commit.
    pub(super) fn is_batch_urgent(&self) -> bool {
        let Batch { ops, loads, partners, .. } = &self.journal.open;
        let has_more_than_removals = || ops.iter().rev().any(|(_, op)| !matches!(op, Op::Delete { .. }));
        self.journal.awaited > self.journal.taken
            || !loads.is_empty()
            || !partners.is_empty()
            || ops.len() > FEW
            || has_more_than_removals()
    }

    /// The caller must report the outcome before it takes another.
    pub(super) fn take_batch(&mut self) -> Option<Batch> {
        self.has_batch().then(|| {
            self.journal.taken += 1;
            std::mem::take(&mut self.journal.open)
        })
    }

    /// Records that the batch is on disk, except for the changes of the `refused` owners. `pages` holds the result of
    /// each of its reads, in order.
    pub(super) fn batch_written(&mut self, batch: &Batch, refused: &[Owner], pages: Vec<Page>) {
        // The store names the refused owners of all shards. This one's are those with a change in its batch.
        let refused: FxHashSet<_> = refused.iter().copied().collect();
        let refused: FxHashSet<_> =
            batch.ops.iter().map(|(owner, _)| *owner).filter(|it| refused.contains(it)).collect();
        for (_, op) in batch.ops.iter().filter(|(owner, _)| !refused.contains(owner)) {
            self.committed(op);
        }
        self.repeat_removals(batch, &refused);
        if !refused.is_empty() {
            self.refuse(batch, &refused);
        }
        for (load, page) in batch.loads.iter().zip(pages) {
            self.accounts[load.payer].loading -= load.bytes;
            match load.browser {
                Some(browser) => self.show(browser, page),
                None => self.refilled(load.queue, page),
            }
        }
        self.journal.finished = self.journal.taken;
        self.journal.repeating.retain(|id| self.clients.get(id).is_some_and(|it| it.batch > self.journal.finished));
        batch.clients.iter().for_each(|client| self.wake(*client));
        if !refused.contains(&Owner::Broker) {
            self.dead_letter_some_on_full_disk();
        }
    }

    fn committed(&mut self, op: &Op) {
        match op {
            Op::Put { queue: id, key, message, payer, source } => {
                self.accounts[*payer].usage.dead_letters += u64::from(source.is_some());
                self.written(*id, message, *payer);
                let Some(queue) = self.queues.get_mut(id) else { return };
                let account = &mut self.accounts[queue.account];
                if queue.has_room(level_of(*key), account) {
                    queue.insert(*key, Entry { message: message.clone(), stored: true, redeliveries: 0 }, account);
                } else {
                    queue.backlog.spill(*key, message.size(), message.expires != 0);
                }
                queue.mark(*id, &mut self.deferred.dirty);
            }
            Op::Delete { queue, entry, .. } => self.release(*queue, entry.message.size()),
            Op::Shelve { shelf, key, message, payer, .. } => {
                self.written(*shelf, message, *payer);
                self.shelved(*shelf, *key);
            }
            Op::Define(..) | Op::Drop(_) | Op::Unshelve { .. } => {}
        }
    }

    fn written(&mut self, queue: QueueId, message: &Message, payer: AccountId) {
        self.accounts[payer].writing -= message.size();
        self.resume_publishers(payer);
        if let Some(queue) = self.queues.get_mut(&queue) {
            queue.writing -= 1;
        }
    }

    fn refilled(&mut self, id: QueueId, page: Page) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let (account, mut lost, mut any_expired) = (&mut self.accounts[queue.account], Vec::new(), false);
        queue.loading = false;
        queue.mark(id, &mut self.deferred.dirty);
        for (key, stored) in page {
            let level = &mut queue.backlog.levels[level_of(key)];
            level.spilled -= 1;
            level.spilled_from = key + 1;
            match stored {
                Stored::Whole(message) => {
                    let redeliveries = (key < level.redelivered_below).into();
                    any_expired |= message.has_expired(self.now) || queue.is_purged(&message);
                    queue.insert(key, Entry { message, stored: true, redeliveries }, account);
                }
                Stored::Damaged { size } => lost.push(size),
            }
        }
        lost.into_iter().for_each(|size| self.release(id, size));
        // An expired backlog is worked off as fast as the disk goes, rather than by one page in each sweep.
        if any_expired {
            self.expire(id);
        }
    }

    /// Undoes the changes of the refused owners. A client's changes in the open batch go with them, so that no later
    /// send overtakes a refused one.
    fn refuse(&mut self, batch: &Batch, refused: &FxHashSet<Owner>) {
        self.undo_on_shelves(batch, refused);
        let is_refused = |(owner, _): &(Owner, Op)| refused.contains(owner);
        let later: Vec<_> = self.journal.open.ops.extract_if(.., |it| is_refused(it)).collect();
        let mut to_close = FxHashSet::default();
        for (owner, op) in batch.ops.iter().filter(|it| is_refused(it)).chain(&later) {
            match op {
                Op::Put { queue, message, payer, source, .. } => {
                    self.written(*queue, message, *payer);
                    self.release(*queue, message.size());
                    // The original of a dead letter, or of a scheduled message that is due, is still stored.
                    if *owner != Owner::Broker && source.is_none() {
                        self.accounts[*payer].ledger.resends.lock().remove(message);
                    }
                }
                Op::Shelve { shelf, message, payer, .. } => {
                    self.written(*shelf, message, *payer);
                    self.accounts[*payer].ledger.resends.lock().remove(message);
                }
                Op::Delete { queue, key, entry } if *owner == Owner::Broker => {
                    self.postpone_dead_letter(*queue, *key, entry.clone());
                }
                Op::Delete { queue, key, entry } => {
                    let redeliveries = entry.redeliveries.saturating_add(1);
                    self.put_back(*queue, *key, Entry { redeliveries, ..entry.clone() });
                }
                Op::Define(id, _) => {
                    let Some(queue) = self.queues.get_mut(id) else { continue };
                    queue.is_defined = false;
                    // Its subscriber must not go on as if the subscription would outlive a restart.
                    to_close.extend(queue.collects_from_topics().then_some(*owner));
                }
                Op::Drop(_) | Op::Unshelve { .. } => {}
            }
        }
        // The first copy of a repeated message may be among those that were refused.
        let repeating: Vec<_> = self.journal.repeating.drain(..).map(Owner::Client).collect();
        to_close.extend(&repeating);
        for owner in refused.iter().chain(&repeating) {
            let Owner::Client(id) = *owner else { continue };
            let Some(client) = self.clients.get_mut(&id) else { continue };
            client.refused_at = Some(self.now);
            self.accounts[client.account].usage.errors +=
                client.outbox.fail_replies(self.journal.finished, &disk_full());
            let is_untold = std::mem::take(&mut client.unanswered) > self.journal.finished;
            // A bridge will send the refused message again, so no later one may get in before it.
            if client.role() == Role::Bridge || to_close.contains(owner) {
                self.close(id, Some(disk_full()));
            } else if is_untold {
                self.report(id, disk_full());
            }
        }
    }
}
