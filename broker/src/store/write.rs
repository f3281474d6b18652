//! Writing a batch of changes, and deciding which of them to refuse when the disk is full.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::disk::fits;
use super::frame::{BodyId, DEFINITION, Frames, INLINE, Record};
use super::index::Summary;
use super::space::Claim;
use super::{Store, record};
use crate::engine::{Definition, Owner, QueueId};
use crate::message::Message;

#[derive(Clone, Copy, Debug)]
pub(super) enum Change<'a> {
    /// Defines a queue, or replaces its definition.
    Define(QueueId, &'a Definition),
    /// Removes a queue's definition and messages. Its id is not used again.
    Drop(QueueId),
    /// `source` is a stored entry with the same body, which the same owner removes, as for a dead letter.
    Put {
        queue: QueueId,
        key: u64,
        message: &'a Arc<Message>,
        source: Option<(QueueId, u64)>,
    },
    Remove(QueueId, u64),
    /// Removes a message that an earlier change of the same batch may have put.
    Withdraw(QueueId, u64),
}

impl Change<'_> {
    fn size(&self) -> usize {
        if let Self::Put { message, .. } = self { message.size() } else { 0 }
    }
}

/// How much of the reserve these changes may use. A dead letter may bring the definition of its queue along.
fn claim(changes: &[Change]) -> Claim {
    let has_dead_letter = changes.iter().any(|change| matches!(change, Change::Put { source: Some(_), .. }));
    let of = |change: &Change| match change {
        Change::Drop(_) | Change::Remove(..) | Change::Withdraw(..) => Claim::Removal,
        Change::Define(..) | Change::Put { source: Some(_), .. } if has_dead_letter => Claim::Move,
        Change::Define(..) | Change::Put { .. } => Claim::Growth,
    };
    changes.iter().map(of).max().unwrap_or(Claim::Removal)
}

/// A batch's records, and a summary of each entry's message in their order.
#[derive(Default)]
struct Encoded {
    frames: Frames,
    summaries: Vec<Summary>,
}

impl Store {
    /// Returns once the changes are synced, and gives the owners whose changes did not fit on the disk.
    ///
    /// One owner's changes are stored together or not at all, and those of [`Owner::Nobody`] are never refused. If
    /// there is no room even for these, the error says so, and the same batch can be written again later.
    pub(super) fn write(&mut self, changes: &[(Owner, Change)]) -> io::Result<Vec<Owner>> {
        let dropped = changes.iter().filter_map(|(_, it)| if let Change::Drop(id) = it { Some(*id) } else { None });
        let dropped: FxHashSet<_> = dropped.collect();
        let changes = changes.iter().filter(|(_, change)| match change {
            Change::Define(queue, _)
            | Change::Put { queue, .. }
            | Change::Remove(queue, _)
            | Change::Withdraw(queue, _) => !dropped.contains(queue),
            Change::Drop(_) => true,
        });
        let all: Vec<_> = changes.clone().map(|(_, change)| *change).collect();
        self.note_definitions(all.iter())?;
        let may_try = claim(&all) == Claim::Removal || self.fill_reserve()?;
        if may_try && fits(self.commit(&all))? {
            return Ok(Vec::new());
        }
        let mut by_owner = BTreeMap::<Owner, Vec<Change>>::new();
        changes.for_each(|(owner, change)| by_owner.entry(*owner).or_default().push(*change));
        self.write_apart(by_owner)
    }

    /// Keeps each new definition in the index. If a full disk then refuses it, it is written with the first message
    /// that needs it.
    pub(super) fn note_definitions<'a>(&mut self, changes: impl Iterator<Item = &'a Change<'a>>) -> io::Result<()> {
        for change in changes {
            if let Change::Define(queue, definition) = change {
                let (queue, json) = (self.index.queues.entry(*queue).or_default(), serde_json::to_vec(definition)?);
                queue.noted = Some(json.into()).filter(|json| queue.definition.as_ref() != Some(json));
            }
        }
        Ok(())
    }

    /// Writes removals first and in small steps, since they make room, and then the smallest owners first.
    fn write_apart(&mut self, mut by_owner: BTreeMap<Owner, Vec<Change>>) -> io::Result<Vec<Owner>> {
        let step = (self.log.segment_size / 2048) as usize;
        for removals in by_owner.remove(&Owner::Nobody).unwrap_or_default().chunks(step) {
            if !self.commit_making_room(removals)? {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        let (mut owners, mut refused) = (Vec::from_iter(by_owner), Vec::new());
        owners.sort_by_cached_key(|(_, changes)| changes.iter().map(Change::size).sum::<usize>());
        for (owner, changes) in owners {
            if !self.commit_making_room(&changes)? {
                refused.push(owner);
            }
        }
        Ok(refused)
    }

    fn commit_making_room(&mut self, changes: &[Change]) -> io::Result<bool> {
        let claim = claim(changes);
        let bytes = self.encode(changes).frames.bytes.len() as u64;
        loop {
            if self.may_try(claim, bytes)? && fits(self.commit(changes))? {
                return Ok(true);
            }
            if !self.make_room(claim, bytes)? {
                return Ok(false);
            }
        }
    }

    /// Stores all of the changes, or none.
    pub(super) fn commit(&mut self, changes: &[Change]) -> io::Result<()> {
        let Encoded { mut frames, summaries } = self.encode(changes);
        if !frames.list.is_empty() {
            self.log.commit(&mut frames)?;
        }
        self.written += frames.bytes.len() as u64;
        let mut summaries = summaries.into_iter();
        for (record, place, length) in frames.records() {
            let summary = if matches!(record, Record::Entry { .. }) { summaries.next() } else { None };
            self.index.apply(record, place, length, summary.unwrap_or_default());
        }
        // What does not outlive the process is removed without a record.
        for change in changes {
            match *change {
                Change::Drop(queue) => self.index.drop_queue(queue),
                Change::Remove(queue, key) | Change::Withdraw(queue, key) => self.index.remove(queue, key),
                Change::Define(..) | Change::Put { .. } => {}
            }
        }
        self.index.sweep();
        Ok(())
    }

    fn encode(&self, changes: &[Change]) -> Encoded {
        let (mut out, mut defined) = (Encoded::default(), FxHashSet::default());
        let mut define = |id: QueueId, frames: &mut Frames| {
            let Some(queue) = self.index.queues.get(&id) else { return false };
            if let Some(json) = queue.noted.as_ref().filter(|_| defined.insert(id)) {
                // The earlier definition is cancelled explicitly. It would otherwise bring a deleted queue back, once
                // the queue's `Drop` record has been reclaimed.
                if let Some((target, _)) = queue.defined_in {
                    frames.push_twice(Record::Remove { queue: id, key: DEFINITION, target });
                }
                frames.push_twice(Record::Define { queue: id, json });
            }
            queue.definition.is_some() || queue.noted.is_some()
        };
        let withdrawn =
            changes.iter().filter_map(|it| if let Change::Withdraw(id, key) = *it { Some((id, key)) } else { None });
        let withdrawn: FxHashSet<_> = withdrawn.collect();
        let mut bodies = Bodies { last_id: self.index.last_body, latest: None };
        for (at, change) in changes.iter().enumerate() {
            match *change {
                Change::Define(queue, _) => _ = define(queue, &mut out.frames),
                Change::Drop(queue) => {
                    if let Some((target, _)) = self.index.queues.get(&queue).and_then(|it| it.defined_in) {
                        out.frames.push_twice(Record::Drop { queue, target });
                    }
                }
                Change::Put { queue, key, .. } if withdrawn.contains(&(queue, key)) => {}
                Change::Remove(queue, key) | Change::Withdraw(queue, key) => {
                    if let Some(entry) = self.index.entry(queue, key).filter(|entry| entry.is_durable()) {
                        out.frames.push(Record::Remove { queue, key, target: entry.place.segment() });
                    }
                }
                Change::Put { queue, key, message, source } => {
                    let is_durable = define(queue, &mut out.frames) && message.persistent;
                    let (body, has_same_headers) = match self.whole_body_of(source) {
                        Some(body) => (body, false),
                        None => {
                            // A large body is kept apart so that making it a dead letter needs next to no room.
                            let is_large = message.body.len() as u64 >= self.log.segment_size / 256;
                            let is_apart = is_large || is_sent_again(message, &changes[at + 1..]);
                            bodies.find_or_add(message, is_apart, &mut out.frames)
                        }
                    };
                    out.summaries.push(Summary::from(&**message));
                    out.frames.push_with(Record::Entry { queue, key, body, is_durable, message: &[] }, |bytes| {
                        match body {
                            INLINE => record::encode(message, bytes),
                            _ if has_same_headers => {}
                            _ => record::encode_headers(message, bytes),
                        }
                    });
                }
            }
        }
        out
    }

    /// The body that a stored entry refers to, unless it has none or that may be damaged.
    fn whole_body_of(&self, source: Option<(QueueId, u64)>) -> Option<BodyId> {
        let id = source.and_then(|(queue, key)| self.index.entry(queue, key))?.body;
        let usage = self.index.segments.get(&self.index.bodies.get(id)?.place.segment())?;
        (!usage.is_damaged).then_some(id)
    }
}

/// Whether the next message has the same body. The copies that one send makes always follow each other.
fn is_sent_again(message: &Message, later: &[Change]) -> bool {
    let next = later.iter().find_map(|it| if let Change::Put { message, .. } = it { Some(message) } else { None });
    next.is_some_and(|next| Arc::ptr_eq(&next.body, &message.body))
}

/// The bodies that one batch stores apart from their entries.
struct Bodies<'a> {
    last_id: BodyId,
    /// The message that was stored under `last_id`.
    latest: Option<&'a Arc<Message>>,
}

impl<'a> Bodies<'a> {
    /// The body for a message's entry, and whether that body's record holds the message's own headers.
    fn find_or_add(&mut self, message: &'a Arc<Message>, is_apart: bool, frames: &mut Frames) -> (BodyId, bool) {
        if let Some(latest) = self.latest.filter(|latest| Arc::ptr_eq(&latest.body, &message.body)) {
            return (self.last_id, Arc::ptr_eq(latest, message));
        }
        if !is_apart {
            return (INLINE, false);
        }
        (self.last_id, self.latest) = (self.last_id + 1, Some(message));
        frames.push_with(Record::Body { id: self.last_id, message: &[] }, |bytes| record::encode(message, bytes));
        (self.last_id, true)
    }
}
