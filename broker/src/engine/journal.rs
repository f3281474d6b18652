//! Group commit. Changes collect in the open batch while the store writes the one before.
//!
//! A batch is stored whole or not at all. Its messages reach consumers only after the commit, and if that fails, the
//! messages that it would have removed go back to their queues.

use std::ops::Range;
use std::sync::Arc;

use tenantry_core::{Error, ErrorKind, Result};

use super::queue::{Definition, Entry, lane_of};
use super::{AccountId, ClientId, Engine, QueueId, Subscriber};
use crate::message::Message;

const FEW: usize = 64;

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
    },
    Delete {
        queue: QueueId,
        key: u64,
        entry: Entry,
    },
}

/// A read of the first `budget` bytes among `keys`, and of at least one message. It follows the batch's writes.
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

pub(crate) type Page = Vec<(u64, Arc<Message>)>;

#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub(crate) ops: Vec<Op>,
    pub(crate) loads: Vec<Load>,
    clients: Vec<ClientId>,
}

#[derive(Default)]
pub(super) struct Journal {
    pub(super) open: Batch,
    /// The number of the latest batch that the store has taken.
    taken: u64,
    /// The number of the latest batch whose outcome is known.
    pub(super) finished: u64,
    full: bool,
    /// The latest batch that a reply waits for.
    awaited: u64,
    /// Expired messages that cannot become dead letters until the disk has room.
    pub(super) expired_on_full_disk: Vec<(QueueId, u64, Entry)>,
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

    pub(super) fn check_space(&self) -> Result<()> {
        if self.full { Err(disk_full()) } else { Ok(()) }
    }
}

impl Engine {
    /// Holds back the client's next replies until the open batch is committed.
    pub(super) fn await_commit(&mut self, id: ClientId) {
        let open = self.journal.taken + 1;
        if let Some(client) = self.clients.get_mut(&id).filter(|client| client.batch != open) {
            client.batch = open;
            self.journal.open.clients.push(id);
        }
    }

    pub(super) fn has_batch(&self) -> bool {
        let Batch { ops, loads, clients } = &self.journal.open;
        !(ops.is_empty() && loads.is_empty() && clients.is_empty())
    }

    /// Whether anything waits for the open batch. A few removals that nobody waits for can share a later commit.
    pub(crate) fn is_batch_urgent(&self) -> bool {
        let Batch { ops, loads, .. } = &self.journal.open;
        let has_more_than_removals = || ops.iter().rev().any(|op| !matches!(op, Op::Delete { .. }));
        self.journal.awaited > self.journal.taken || !loads.is_empty() || ops.len() > FEW || has_more_than_removals()
    }

    /// The caller must report the outcome before it takes another.
    pub(crate) fn take_batch(&mut self) -> Option<Batch> {
        self.has_batch().then(|| {
            self.journal.taken += 1;
            std::mem::take(&mut self.journal.open)
        })
    }

    /// Fails while sends that need the disk are refused.
    pub(crate) fn check_space(&self) -> Result<()> {
        self.journal.check_space()
    }

    pub(crate) fn space_found(&mut self) {
        self.journal.full = false;
        self.accounts.iter_mut().for_each(|account| account.expired_on_full_disk = 0);
        self.agenda.expired.append(&mut self.journal.expired_on_full_disk);
        self.dead_letter_expired();
    }

    /// The batch is on disk, and `pages` answer its loads.
    pub(crate) fn batch_committed(&mut self, batch: &Batch, pages: Vec<Page>) {
        for op in &batch.ops {
            match op {
                Op::Put { queue: id, key, message, payer } => {
                    self.written(*id, message, *payer);
                    let Some(queue) = self.queues.get_mut(id) else { continue };
                    let account = &mut self.accounts[queue.account];
                    if queue.has_room(lane_of(*key), account) {
                        queue.insert(*key, Entry { message: message.clone(), stored: true, redeliveries: 0 }, account);
                    } else {
                        queue.backlog.spill(*key, message);
                    }
                    queue.mark(*id, &mut self.agenda.dirty);
                }
                Op::Delete { queue, entry, .. } => self.release(*queue, &entry.message),
                Op::Define(..) | Op::Drop(_) => {}
            }
        }
        for (load, page) in batch.loads.iter().zip(pages) {
            self.accounts[load.payer].loading -= load.bytes;
            match load.browser {
                Some(browser) => self.show(browser, page),
                None => self.refilled(load.queue, page),
            }
        }
        self.journal.finished = self.journal.taken;
        batch.clients.iter().for_each(|client| self.wake(*client));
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
        queue.loading = false;
        queue.mark(id, &mut self.agenda.dirty);
        for (key, message) in page {
            let lane = &mut queue.backlog.lanes[lane_of(key)];
            lane.spilled -= 1;
            lane.spilled_from = key + 1;
            let entry = Entry { message, stored: true, redeliveries: (key < lane.redelivered_below).into() };
            queue.insert(key, entry, &mut self.accounts[queue.account]);
        }
    }

    /// The batch did not fit on the disk. The open one fails with it, so that no later send overtakes a refused one.
    pub(crate) fn batch_failed(&mut self, failed: Batch) {
        let (open, finished) = (std::mem::take(&mut self.journal.open), self.journal.finished);
        self.journal.full = true;
        self.journal.taken += 1;
        self.journal.finished = self.journal.taken;
        for op in failed.ops.into_iter().chain(open.ops) {
            match op {
                Op::Put { queue, message, payer, .. } => {
                    self.written(queue, &message, payer);
                    self.release(queue, &message);
                }
                Op::Delete { queue, key, entry } => {
                    self.put_back(queue, key, Entry { redeliveries: entry.redeliveries.saturating_add(1), ..entry })
                }
                Op::Define(..) | Op::Drop(_) => self.journal.open.ops.push(op),
            }
        }
        self.journal.open.loads.extend(failed.loads.into_iter().chain(open.loads));
        let mut clients = [failed.clients, open.clients].concat();
        clients.sort_unstable();
        clients.dedup();
        for id in clients {
            if self.clients.get_mut(&id).is_some_and(|client| !client.outbox.fail_replies(finished, &disk_full())) {
                self.reply(id, None, Err(disk_full()));
            }
            self.wake(id);
        }
    }
}
