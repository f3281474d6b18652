//! Where each queue's messages are, and how much of each segment is still needed. It is held in memory only, and
//! start-up builds it by applying the log's records in order, exactly as a running store does.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::frame::{BodyId, DEFINITION, INLINE, Place, Record, SegmentId};
use super::sorted::Sorted;
use crate::engine::QueueId;
use crate::message::Message;

/// A message in a queue. With its key it takes 32 bytes, which is all the memory that a waiting message costs.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) place: Place,
    pub(super) body: BodyId,
    /// The frame's length, and two flags in the top bits.
    length: u32,
    /// The bytes that count against its tenant's limits.
    pub(super) size: u32,
}

impl Entry {
    const DURABLE: u32 = 1 << 31;
    const EXPIRES: u32 = 1 << 30;

    pub(super) fn length(&self) -> usize {
        (self.length & !(Self::DURABLE | Self::EXPIRES)) as usize
    }

    pub(super) fn expires(&self) -> bool {
        self.length & Self::EXPIRES != 0
    }

    /// Whether it outlives the process.
    pub(super) fn is_durable(&self) -> bool {
        self.length & Self::DURABLE != 0
    }
}

/// What the index keeps of an entry's message.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    pub(super) size: u32,
    pub(super) expires: bool,
}

impl From<&Message> for Summary {
    fn from(message: &Message) -> Self {
        Self { size: message.size() as u32, expires: message.expires != 0 }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Body {
    pub(super) place: Place,
    pub(super) length: u32,
    entries: u32,
}

#[derive(Default)]
pub(super) struct Queue {
    /// The definition as JSON, for a queue that outlives the process.
    pub(super) definition: Option<Box<[u8]>>,
    /// A definition that is still to be written.
    pub(super) noted: Option<Box<[u8]>>,
    /// The segment that holds the definition, and the bytes that it takes there.
    pub(super) defined_in: Option<(SegmentId, usize)>,
    pub(super) entries: Sorted<Entry>,
}

/// The bytes of one segment, by what they hold.
#[derive(Default)]
pub(super) struct Usage {
    /// Definitions, bodies and entries, whether removed or not.
    stored: u64,
    /// Those of them that are not removed.
    live: u64,
    /// The bytes of its tombstones (`Remove` and `Drop` records) that must be kept, because the records that they
    /// cancel are still in an earlier segment.
    removals: u64,
    /// The bytes of removals that later segments keep for the sake of this one.
    removed_by: FxHashMap<SegmentId, u64>,
    /// A damaged segment is left as it is until a repair, so that the damage is never forgotten.
    pub(super) is_damaged: bool,
}

impl Usage {
    pub(super) fn needed(&self) -> u64 {
        self.live + self.removals
    }

    pub(super) fn holds_removed(&self) -> bool {
        self.stored > self.live
    }
}

#[derive(Default)]
pub(super) struct Index {
    pub(super) queues: BTreeMap<QueueId, Queue>,
    pub(super) bodies: Sorted<Body>,
    /// Bodies that may have no entry left.
    unused: Vec<BodyId>,
    pub(super) segments: FxHashMap<SegmentId, Usage>,
    /// The sum of [`Usage::needed`].
    pub(super) needed: u64,
    /// The entries that will become dead letters unless they are consumed in time.
    pub(super) expiring: u64,
    /// The highest ids in any record, removed or not. A new queue or body must not be taken for an old one.
    pub(super) last_queue: QueueId,
    pub(super) last_body: BodyId,
}

impl Index {
    pub(super) fn entry(&self, queue: QueueId, key: u64) -> Option<&Entry> {
        self.queues.get(&queue)?.entries.get(key)
    }

    pub(super) fn usage(&mut self, segment: SegmentId) -> &mut Usage {
        self.segments.entry(segment).or_default()
    }

    /// Takes in a committed record of `length` bytes. Only an entry needs a `summary`.
    pub(super) fn apply(&mut self, record: Record, place: Place, length: usize, summary: Summary) {
        let segment = place.segment();
        match record {
            Record::Define { queue: id, json } => {
                self.last_queue = self.last_queue.max(id);
                if !self.needs(record, place) {
                    self.undefine(id);
                }
                let queue = self.queues.entry(id).or_default();
                (queue.definition, queue.noted) = (Some(json.into()), None);
                queue.defined_in.get_or_insert((segment, 0)).1 += length;
                self.add(segment, length);
            }
            Record::Drop { queue, target } => {
                self.last_queue = self.last_queue.max(queue);
                self.drop_queue(queue);
                self.add_removal(segment, length, target);
            }
            Record::Body { id, .. } => {
                self.last_body = self.last_body.max(id);
                self.bodies.insert(id, Body { place, length: length as u32, entries: 0 });
                self.unused.push(id);
                self.skip(segment, length);
            }
            Record::Entry { queue, key, body, is_durable, .. } => {
                (self.last_queue, self.last_body) = (self.last_queue.max(queue), self.last_body.max(body));
                self.add(segment, length);
                if let Some(shared) = self.bodies.get_mut(body) {
                    shared.entries += 1;
                    if shared.entries == 1 {
                        let Body { place, length, .. } = *shared;
                        self.usage(place.segment()).live += u64::from(length);
                        self.needed += u64::from(length);
                    }
                }
                let length = length as u32 | if is_durable { Entry::DURABLE } else { 0 };
                let length = length | if summary.expires { Entry::EXPIRES } else { 0 };
                self.expiring += u64::from(is_durable && summary.expires);
                let entry = Entry { place, body, length, size: summary.size };
                if let Some(earlier) = self.queues.entry(queue).or_default().entries.insert(key, entry) {
                    self.release(&earlier);
                }
            }
            Record::Remove { queue, key: DEFINITION, target } => {
                self.undefine(queue);
                self.add_removal(segment, length, target);
            }
            Record::Remove { queue, key, target } => {
                if self.entry(queue, key).is_some_and(|entry| entry.place.segment() == target) {
                    self.remove(queue, key);
                }
                self.add_removal(segment, length, target);
            }
            Record::Commit { .. } => {}
        }
    }

    /// Counts a record that takes room, and that nothing needs yet.
    pub(super) fn skip(&mut self, segment: SegmentId, length: usize) {
        self.usage(segment).stored += length as u64;
    }

    /// Whether a record must be carried over when its segment is rewritten.
    pub(super) fn needs(&self, record: Record, place: Place) -> bool {
        match record {
            Record::Define { queue, json } => self.queues.get(&queue).is_some_and(|queue| {
                queue.defined_in.is_some_and(|(it, _)| it == place.segment())
                    && queue.definition.as_deref() == Some(json)
            }),
            Record::Body { id, .. } => self.bodies.get(id).is_some_and(|body| body.place == place),
            Record::Entry { queue, key, .. } => self.entry(queue, key).is_some_and(|entry| entry.place == place),
            Record::Drop { target, .. } | Record::Remove { target, .. } => self.segments.contains_key(&target),
            Record::Commit { .. } => false,
        }
    }

    /// Takes in the new place of a record that was carried over.
    pub(super) fn relocate(&mut self, record: Record, place: Place, length: usize) {
        let segment = place.segment();
        match record {
            Record::Define { queue, .. } => {
                let defined_in = &mut self.queues.entry(queue).or_default().defined_in;
                let earlier = defined_in.filter(|(it, _)| *it == segment).map_or(0, |(_, length)| length);
                *defined_in = Some((segment, earlier + length));
            }
            Record::Body { id, .. } => self.bodies.get_mut(id).into_iter().for_each(|body| body.place = place),
            Record::Entry { queue, key, .. } => {
                let entry = self.queues.get_mut(&queue).and_then(|queue| queue.entries.get_mut(key));
                entry.into_iter().for_each(|entry| entry.place = place);
            }
            Record::Drop { target, .. } | Record::Remove { target, .. } => {
                return self.add_removal(segment, length, target);
            }
            Record::Commit { .. } => return,
        }
        self.add(segment, length);
    }

    /// Forgets a segment that has left the manifest. The removals that were kept for its sake are no longer needed.
    pub(super) fn retire(&mut self, segment: SegmentId) {
        let Some(usage) = self.segments.remove(&segment) else { return };
        self.needed -= usage.needed();
        for (holder, bytes) in usage.removed_by {
            if let Some(holder) = self.segments.get_mut(&holder) {
                holder.removals -= bytes;
                self.needed -= bytes;
            }
        }
    }

    pub(super) fn remove(&mut self, id: QueueId, key: u64) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let Some(entry) = queue.entries.remove(key) else { return };
        if queue.definition.is_none() && queue.noted.is_none() && queue.entries.is_empty() {
            self.queues.remove(&id);
        }
        self.release(&entry);
    }

    pub(super) fn drop_queue(&mut self, id: QueueId) {
        self.undefine(id);
        let Some(queue) = self.queues.remove(&id) else { return };
        // Every tenant's receipts wait for this, so each run of entries in one segment is subtracted at once.
        let mut entries = queue.entries.from(0).map(|(_, entry)| entry).peekable();
        while let Some(segment) = entries.peek().map(|entry| entry.place.segment()) {
            let mut length = 0;
            while let Some(entry) = entries.next_if(|entry| entry.place.segment() == segment) {
                length += entry.length();
                self.release_body(entry);
            }
            self.subtract(segment, length);
        }
    }

    /// Forgets the bodies that no entry refers to. Call it only at the end of a batch, because a later entry of the
    /// same batch may still refer to one.
    pub(super) fn sweep(&mut self) {
        for id in std::mem::take(&mut self.unused) {
            if self.bodies.get(id).is_some_and(|body| body.entries == 0) {
                self.bodies.remove(id);
            }
        }
    }

    fn undefine(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.definition = None;
        queue.defined_in.take().into_iter().for_each(|(segment, length)| self.subtract(segment, length));
    }

    fn release(&mut self, entry: &Entry) {
        self.subtract(entry.place.segment(), entry.length());
        self.release_body(entry);
    }

    /// Stops counting an entry among those that expire, and among those that share its body.
    #[inline]
    fn release_body(&mut self, entry: &Entry) {
        self.expiring -= u64::from(entry.is_durable() && entry.expires());
        let Some(body) = (entry.body != INLINE).then(|| self.bodies.get_mut(entry.body)).flatten() else { return };
        body.entries -= 1;
        if let Body { entries: 0, place, length } = *body {
            self.unused.push(entry.body);
            self.subtract(place.segment(), length as usize);
        }
    }

    fn add(&mut self, segment: SegmentId, length: usize) {
        let usage = self.usage(segment);
        usage.stored += length as u64;
        usage.live += length as u64;
        self.needed += length as u64;
    }

    fn subtract(&mut self, segment: SegmentId, length: usize) {
        self.usage(segment).live -= length as u64;
        self.needed -= length as u64;
    }

    fn add_removal(&mut self, segment: SegmentId, length: usize, target: SegmentId) {
        let Some(earlier) = self.segments.get_mut(&target).filter(|_| target != segment) else { return };
        *earlier.removed_by.entry(segment).or_default() += length as u64;
        self.usage(segment).removals += length as u64;
        self.needed += length as u64;
    }
}
