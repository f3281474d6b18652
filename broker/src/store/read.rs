//! Reading a page of a queue. Every record is checked, and a damaged one is reported instead of returned.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::error::Damage;
use super::frame::{INLINE, Place, Record, SegmentId};
use super::index::{Entry, Queue};
use super::manifest::Segment;
use super::{Store, record};
use crate::engine::{Definition, Page, QueueId, Stored};
use crate::message::{Envelope, Message};

/// Frames that are no further apart than this are fetched by one read.
const MAX_GAP: u64 = 4096;

/// The bytes of the latest read, which may hold the next frames too.
struct Window {
    start: Place,
    bytes: Vec<u8>,
}

impl Window {
    fn get(&self, place: Place, length: usize) -> Option<&[u8]> {
        let from = place.offset().checked_sub(self.start.offset())? as usize;
        self.bytes.get(from..from + length).filter(|_| place.segment() == self.start.segment())
    }
}

impl Store {
    /// The first `budget` bytes of messages among `keys`, and at least one message if there is any.
    pub(super) fn load(&mut self, queue: QueueId, keys: Range<u64>, budget: usize) -> io::Result<Page> {
        let (entries, mut bytes) = (self.index.queues.get(&queue).into_iter(), 0);
        let entries = entries.flat_map(|queue| queue.entries.from(keys.start)).take_while(|(key, entry)| {
            let is_wanted = *key < keys.end && bytes < budget;
            bytes += entry.size as usize;
            is_wanted
        });
        let entries: Vec<_> = entries.map(|(key, entry)| (key, *entry)).collect();
        let (mut window, mut envelope) = (Window { start: Place::new(0, 0), bytes: Vec::new() }, None);
        let mut page = Page::with_capacity(entries.len());
        for (at, (key, entry)) in entries.iter().enumerate() {
            if window.get(entry.place, entry.length()).is_none() {
                let bytes = self.log.read(entry.place.segment(), entry.place.offset(), reach(&entries[at..]))?;
                window = Window { start: entry.place, bytes };
            }
            let frame = window.get(entry.place, entry.length()).unwrap_or_default();
            let stored = match self.message(entry, frame, &mut envelope)? {
                Ok(message) => Stored::Whole(message.into()),
                Err(place) => {
                    let problem = format!("a message of {} is lost", describe(queue, self.index.queues.get(&queue)));
                    let damage = Damage::new(&Segment::name(place.segment()), Some(place.offset()), problem);
                    self.note_damage(place.segment(), &damage);
                    self.index.usage(entry.place.segment()).is_damaged = true;
                    Stored::Damaged { size: entry.size as usize }
                }
            };
            page.push((*key, stored));
        }
        Ok(page)
    }

    /// An entry's message, or the place of the damage that has cost it.
    fn message(
        &mut self,
        entry: &Entry,
        frame: &[u8],
        envelope: &mut Option<Arc<Envelope>>,
    ) -> io::Result<Result<Message, Place>> {
        let key = self.log.manifest.key;
        let Some((Record::Entry { message: own, .. }, _)) = Record::check(&key, entry.place, frame) else {
            return Ok(Err(entry.place));
        };
        if entry.body == INLINE {
            return Ok(record::decode(own, envelope).ok_or(entry.place));
        }
        let Some(body) = self.index.bodies.get(entry.body).copied() else { return Ok(Err(entry.place)) };
        let frame = self.log.read(body.place.segment(), body.place.offset(), body.length as usize)?;
        let Some((Record::Body { message: shared, .. }, _)) = Record::check(&key, body.place, &frame) else {
            return Ok(Err(body.place));
        };
        let message = record::decode(shared, envelope).and_then(|shared| match own {
            [] => Some(shared),
            headers => Some(Message { body: shared.body, ..record::decode(headers, envelope)? }),
        });
        Ok(message.ok_or(entry.place))
    }

    /// Stops offering a damaged message. No removal is written, so restoring its segment brings it back.
    pub(super) fn forget(&mut self, queue: QueueId, key: u64) {
        self.index.remove(queue, key);
        self.index.sweep();
    }

    pub(super) fn note_damage(&mut self, segment: SegmentId, damage: &Damage) {
        tracing::error!("the store is damaged ({damage}); stop the broker and run `tenantry store repair`");
        self.index.usage(segment).is_damaged = true;
        self.is_damaged = true;
    }
}

/// How many bytes from the first entry on hold it and those that follow it closely.
fn reach(entries: &[(u64, Entry)]) -> usize {
    let Some((_, first)) = entries.first() else { return 0 };
    let mut end = first.place.offset();
    for (_, entry) in entries {
        let is_near = entry.place.offset().checked_sub(end).is_some_and(|gap| gap <= MAX_GAP);
        if entry.place.segment() != first.place.segment() || !is_near {
            break;
        }
        end = entry.place.offset() + entry.length() as u64;
    }
    (end - first.place.offset()) as usize
}

/// Names a queue for an operator. Users' names are escaped, so that they stay text in a log.
pub(super) fn describe(id: QueueId, queue: Option<&Queue>) -> String {
    match queue.and_then(|queue| serde_json::from_slice(queue.definition.as_ref()?).ok()) {
        Some(Definition::Queue { name, .. }) => format!("the queue {name:?}"),
        Some(Definition::Durable { name, .. }) => {
            format!("the durable subscription {:?} of client {:?} of {:?}", name.name, name.client, name.account)
        }
        Some(Definition::Purged { tenant, .. }) => format!("the record that tenant {tenant} was purged"),
        Some(Definition::Retained { account, .. }) => format!("the retained messages of {account:?}"),
        Some(Definition::Scheduled { account, .. }) => format!("the scheduled messages of {account:?}"),
        Some(Definition::Session { account, client, .. }) => format!("the session of client {client:?} of {account:?}"),
        None => format!("queue number {id}"),
    }
}
