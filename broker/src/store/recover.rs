//! Reading and checking a whole store. Nothing here writes, so a store that is refused stays as it was.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::disk::{Disk, found};
use super::error::{Damage, Fault};
use super::frame::{BodyId, HEADER, INLINE, Key, Place, Record, SegmentId, Span, scan};
use super::index::{Index, Summary};
use super::manifest::{MANIFEST, MARK, Manifest, Mark, SEGMENT_HEADER, Segment};
use super::read::describe;
use super::record;
use super::sorted::Sorted;
use crate::engine::{QueueId, Resends};
use crate::message::{Envelope, Message, MessageId};

/// What a store's files hold.
#[derive(Default)]
pub(super) struct Recovered {
    /// With the committed length of the last segment.
    pub(super) manifest: Manifest,
    pub(super) index: Index,
    /// How far the last segment is known to have been synced.
    pub(super) synced: u64,
    /// Whether the last segment ends in a batch that was not completed.
    pub(super) is_torn: bool,
    pub(super) damage: Vec<Damage>,
    /// The queues whose messages are whole, and whose definition may have been lost to damage.
    pub(super) orphans: Vec<QueueId>,
    /// The JMS messages that are in the log, removed or not, by their sender's tenant.
    pub(super) accepted: HashMap<Box<str>, Resends>,
}

/// Up to `limit` bytes of a segment, and whether its file exists.
///
/// With `past_errors`, blocks that the disk cannot read are given as zeros, which then count as damage.
pub(super) fn read_segment(
    disk: &dyn Disk,
    id: SegmentId,
    limit: u64,
    past_errors: bool,
) -> io::Result<(Vec<u8>, bool)> {
    const BLOCK: usize = 4096;
    let name = Segment::name(id);
    let Some(file) = found(disk.open(&name))? else { return Ok((Vec::new(), false)) };
    let length = limit.min(file.len()?) as usize;
    let block = |at: usize| {
        let length = BLOCK.min(length - at);
        file.read(at as u64, length).unwrap_or_else(|_| vec![0; length])
    };
    match file.read(0, length) {
        Ok(bytes) => Ok((bytes, true)),
        Err(_) if past_errors => Ok(((0..length).step_by(BLOCK).flat_map(block).collect(), true)),
        Err(error) => Err(io::Error::new(error.kind(), format!("{name}: {error}"))),
    }
}

/// Reads a store that has, or has had, a manifest. A broker may be appending to it meanwhile.
pub(super) fn recover(disk: &dyn Disk, past_errors: bool) -> Result<Recovered, Fault> {
    let mut replay = Replay::default();
    // The mark is read first, because a running broker only ever moves it to what the manifest already lists. A read
    // that meets the broker's write may be garbled, and so is repeated.
    let mut marks = (0..3).map(|_| Ok::<_, io::Error>(disk.read(MARK)?.and_then(|bytes| Mark::decode(&bytes))));
    let mark = marks.find_map(Result::transpose).transpose()?;
    let manifest = disk.read(MANIFEST)?.map(|bytes| Manifest::decode(&bytes)).transpose()?.flatten();
    let mut on_disk: Vec<_> = disk.list()?.iter().filter_map(|name| Segment::id_in(name)).collect();
    on_disk.sort_unstable();
    let manifest = match manifest {
        Some(manifest) if !is_outdated(disk, &manifest, mark, &on_disk)? => manifest,
        other => {
            let problem = if other.is_some() { "it is older than the other files" } else { "it is missing or damaged" };
            let cost = "the segments that are there are taken as they are";
            replay.out.damage.push(Damage::new(MANIFEST, None, format!("{problem}; {cost}")));
            rebuild_manifest(disk, other.map(|manifest| manifest.key), &on_disk)?
        }
    };
    if mark.is_none() {
        let problem = "it is missing or damaged, so a loss at the very end of the log would go unnoticed";
        replay.out.damage.push(Damage::new(MARK, None, problem));
    }
    replay.out.manifest = manifest.clone();
    for (at, segment) in manifest.segments.iter().enumerate() {
        let mut segment = *segment;
        if at + 1 == manifest.segments.len() {
            let marked = mark.filter(|mark| mark.segment == segment.id).map_or(0, |mark| mark.length);
            replay.out.synced = segment.length.max(marked);
            let (bytes, _) = read_segment(disk, segment.id, u64::MAX, past_errors)?;
            segment.length = committed_length(&manifest.key, segment.id, &bytes, replay.out.synced);
            replay.out.is_torn = bytes.iter().skip(segment.length as usize).any(|byte| *byte != 0);
            replay.out.manifest.segments[at] = segment;
        }
        // The last segment is read a second time, since only its committed bytes are sure not to be changing.
        let (bytes, exists) = read_segment(disk, segment.id, segment.length, past_errors)?;
        replay.segment(&manifest.key, segment, &bytes, exists);
    }
    Ok(replay.finish())
}

/// Whether the store has gone on since this manifest, as when only some of its files were restored.
fn is_outdated(disk: &dyn Disk, manifest: &Manifest, mark: Option<Mark>, on_disk: &[SegmentId]) -> Result<bool, Fault> {
    if mark.is_some_and(|mark| mark.segment >= manifest.next_segment) {
        return Ok(true);
    }
    // A crash can leave new segments unlisted, but a batch is appended only to one that is listed.
    for id in on_disk.iter().filter(|id| **id >= manifest.next_segment) {
        let (bytes, _) = read_segment(disk, *id, u64::MAX, false)?;
        let spans = scan(&manifest.key, *id, &bytes, SEGMENT_HEADER);
        if spans.iter().any(|span| matches!(span.record, Some(Record::Commit { .. }))) {
            // A running broker may have listed it since.
            let latest = disk.read(MANIFEST)?.map(|bytes| Manifest::decode(&bytes)).transpose()?.flatten();
            return Ok(latest.is_none_or(|latest| latest.next_segment <= *id));
        }
    }
    Ok(false)
}

/// Lists the segments that are there, in the order that their headers give.
fn rebuild_manifest(disk: &dyn Disk, mut key: Option<Key>, on_disk: &[SegmentId]) -> Result<Manifest, Fault> {
    let mut segments = Vec::new();
    for &id in on_disk {
        let (bytes, _) = read_segment(disk, id, u64::MAX, true)?;
        let header = Segment::from_header(&bytes);
        key = key.or(header.map(|(key, _)| key));
        let spans = key.map(|key| scan(&key, id, &bytes, SEGMENT_HEADER)).unwrap_or_default();
        let last = spans.iter().rfind(|span| bytes[span.range.clone()].iter().any(|byte| *byte != 0));
        let length = last.map_or(SEGMENT_HEADER, |span| span.range.end) as u64;
        segments.push(Segment { id, position: header.map_or(id, |(_, it)| it.position), length });
    }
    segments.sort_by_key(|segment| segment.position);
    let ruined = || Fault::Ruined(Damage::new(MANIFEST, None, "it is missing or damaged, and so are the segments"));
    let (key, last) = key.zip(on_disk.last()).ok_or_else(ruined)?;
    // The lost manifest may have ordered an erasure, so this one does too.
    Ok(Manifest { key, is_unfinished: false, next_segment: last + 1, erase_below: last + 1, segments })
}

/// The committed length of the last segment, given that its first `synced` bytes are known to be committed.
///
/// A batch is begun only when the one before it is synced. So only the last batch can be torn, and any record after a
/// flaw in an earlier one proves that the flaw is damage.
fn committed_length(key: &Key, id: SegmentId, bytes: &[u8], synced: u64) -> u64 {
    let (mut committed, mut flaw_end, mut last_commit) = (synced, 0, 0);
    for Span { range, record, .. } in scan(key, id, bytes, synced as usize) {
        match record {
            None => flaw_end = range.end as u64,
            Some(Record::Commit { start }) => {
                last_commit = range.end as u64;
                committed = committed.max(if flaw_end <= start { last_commit } else { start });
            }
            Some(_) => committed = committed.max(last_commit),
        }
    }
    committed
}

#[derive(Default)]
struct Replay {
    out: Recovered,
    /// The summary of each body's message and the size of that body, from which its entries' summaries follow, and
    /// the message's checksum.
    bodies: Sorted<(Summary, u32, u32)>,
    /// The bodies that an entry named before they were read, or without their ever being read.
    missed: FxHashSet<BodyId>,
    /// The ids that two different bodies have had, as after a disk has lost synced writes and brought them back. An
    /// entry with such an id is lost, since it might otherwise get another message's body.
    reused: FxHashSet<BodyId>,
    /// The damaged entries by queue, key and segment, each with its place in `out.damage` and its message's id.
    lost: FxHashMap<(QueueId, u64, SegmentId), (usize, Option<MessageId>)>,
    /// The message ids that damaged bodies appear to have.
    lost_bodies: FxHashMap<BodyId, MessageId>,
    /// Whether some damage was wide enough to take both copies of a definition.
    may_lack_definitions: bool,
}

impl Replay {
    fn segment(&mut self, key: &Key, segment: Segment, bytes: &[u8], exists: bool) {
        self.out.index.usage(segment.id);
        if !exists {
            self.may_lack_definitions = true;
            return self.report(segment.id, None, "the file is missing, and the messages and removals in it are lost");
        }
        if !bytes.starts_with(&segment.header(key)) {
            self.report(segment.id, Some(0), "the header is damaged, or the file is from another store");
        }
        let (mut envelope, mut follows_damage) = (None, false);
        for span in scan(key, segment.id, bytes, SEGMENT_HEADER) {
            let (place, length) = (Place::new(segment.id, span.range.start as u64), span.range.len());
            let summary = span.record.and_then(|record| self.summarise(record, &mut envelope));
            match span.record.zip(summary) {
                Some((record, summary)) => self.apply(record, place, length, summary),
                None => self.damaged(place, &bytes[span.range], span.is_framed, follows_damage),
            }
            follows_damage = summary.is_none();
        }
        if (bytes.len() as u64) < segment.length {
            self.may_lack_definitions = true;
            let missing = segment.length - bytes.len() as u64;
            let problem =
                format!("the last {missing} bytes are missing, and the messages and removals in them are lost");
            self.report(segment.id, Some(bytes.len() as u64), problem);
        }
    }

    fn decode(&mut self, bytes: &[u8], envelope: &mut Option<Arc<Envelope>>) -> Option<Message> {
        let message = record::decode(bytes, envelope)?;
        if message.persistent && message.sender_id.is_some() {
            let tenant = message.envelope.sender.as_deref().and_then(|it| it.split('|').next()).unwrap_or_default();
            self.out.accepted.entry(tenant.into()).or_default().insert(&message);
        }
        Some(message)
    }

    /// Gives `None` if the record holds a message that cannot be read.
    fn summarise(&mut self, record: Record, envelope: &mut Option<Arc<Envelope>>) -> Option<Summary> {
        match record {
            Record::Body { id, message } => {
                let (checksum, message) = (crc32fast::hash(message), self.decode(message, envelope)?);
                match self.bodies.get(id) {
                    Some((.., first)) if *first == checksum => {}
                    None if !self.missed.contains(&id) => {
                        self.bodies.insert(id, (Summary::from(&message), message.body.len() as u32, checksum));
                    }
                    _ => _ = self.reused.insert(id),
                }
                Some(Summary::default())
            }
            Record::Entry { body, message, .. } => {
                let known = self.bodies.get(body).copied();
                self.missed.extend((known.is_none() && body != INLINE).then_some(body));
                let (shared, body_size, _) = known.unwrap_or_default();
                if message.is_empty() {
                    return Some(shared);
                }
                let own = Summary::from(&self.decode(message, envelope)?);
                Some(Summary { size: own.size + body_size, ..own })
            }
            _ => Some(Summary::default()),
        }
    }

    fn apply(&mut self, record: Record, place: Place, length: usize, summary: Summary) {
        if let Record::Body { id, .. } = record
            && (self.reused.contains(&id) || self.out.index.bodies.get(id).is_some())
        {
            return self.out.index.skip(place.segment(), length);
        }
        self.out.index.apply(record, place, length, summary);
        match record {
            Record::Entry { queue, key, is_durable: false, .. } => self.out.index.remove(queue, key),
            Record::Remove { queue, key, target } => {
                _ = self.lost.remove(&(queue, key, target)).map(|(at, _)| {
                    self.out.damage[at].problem = "a message that had been removed is damaged; nothing is lost".into();
                })
            }
            _ => {}
        }
    }

    /// Says what damaged bytes appear to have held. That is for the operator to read, and nothing relies on it.
    fn damaged(&mut self, place: Place, bytes: &[u8], is_framed: bool, follows_damage: bool) {
        // If either the length or the checksum in a damaged header fits, the damage is confined to this frame.
        let is_one_frame = is_framed
            || bytes.split_at_checked(HEADER).is_some_and(|(header, payload)| {
                header[HEADER - 8..HEADER - 4] == (payload.len() as u32).to_le_bytes()
                    || header[HEADER - 4..] == crc32fast::hash(payload).to_le_bytes()
            });
        self.may_lack_definitions |= follows_damage || !is_one_frame;
        let id_of = |message| record::decode(message, &mut None).map(|message| message.id());
        let problem = match Record::parse(bytes).filter(|_| is_one_frame) {
            Some(Record::Entry { queue, key, is_durable: true, message, .. }) => {
                self.lost.insert((queue, key, place.segment()), (self.out.damage.len(), id_of(message)));
                String::new()
            }
            Some(Record::Entry { .. }) => "a message that was not persistent is damaged; nothing is lost".into(),
            Some(Record::Body { id, message }) => {
                self.lost_bodies.extend(id_of(message).map(|message| (id, message)));
                "a body is damaged; each message that it costs is listed".into()
            }
            Some(Record::Remove { .. }) => "an acknowledgement is lost, so its message may come again".into(),
            Some(Record::Define { .. }) => "one of the two copies of a queue's definition is damaged".into(),
            Some(Record::Drop { .. }) => "one of the two copies of a queue's deletion is damaged".into(),
            Some(Record::Commit { .. }) => "the end of a batch is damaged; nothing is lost".into(),
            None => format!("{} bytes are damaged, and the messages and removals in them are lost", bytes.len()),
        };
        self.report(place.segment(), Some(place.offset()), problem);
    }

    fn report(&mut self, segment: SegmentId, offset: Option<u64>, problem: impl Into<String>) {
        self.out.index.usage(segment).is_damaged = true;
        self.out.damage.push(Damage::new(&Segment::name(segment), offset, problem));
    }

    fn lost_message(&self, queue: QueueId, id: Option<MessageId>) -> String {
        let queue = describe(queue, self.out.index.queues.get(&queue));
        id.map_or_else(|| format!("a message of {queue} is lost"), |id| format!("message {id} of {queue} is lost"))
    }

    fn finish(mut self) -> Recovered {
        for ((queue, ..), (at, id)) in std::mem::take(&mut self.lost) {
            self.out.damage[at].problem = self.lost_message(queue, id);
        }
        // A deleted queue's entries may remain after its definition and its `Drop` record have both been reclaimed.
        // Entries with no definition are therefore discarded, unless damage may have destroyed a definition.
        let undefined = self.out.index.queues.iter().filter(|(_, queue)| queue.definition.is_none());
        self.out.orphans = undefined.map(|(id, _)| *id).collect();
        if !self.may_lack_definitions {
            self.out.orphans.drain(..).for_each(|queue| self.out.index.drop_queue(queue));
        }
        let index = &self.out.index;
        let entries = index.queues.iter().flat_map(|(id, it)| it.entries.from(0).map(|(key, it)| (*id, key, *it)));
        let is_gone = |body| index.bodies.get(body).is_none() || self.reused.contains(&body);
        let bodiless = entries.filter(|(.., entry)| entry.body != INLINE && is_gone(entry.body));
        for (queue, key, entry) in bodiless.collect::<Vec<_>>() {
            let problem = self.lost_message(queue, self.lost_bodies.get(&entry.body).copied());
            self.report(entry.place.segment(), Some(entry.place.offset()), problem);
            self.out.index.remove(queue, key);
        }
        self.out.index.sweep();
        self.out
    }
}
