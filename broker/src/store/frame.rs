//! The records of a segment, and the checked frame around each. `docs/formats.md` gives the layout.
//!
//! A frame's header carries a tag that depends on the store's random key and on the frame's place. After damage, a
//! reader can therefore search for the next frame, and a message body that imitates one is never taken for it.

use std::hash::Hasher;
use std::ops::Range;

use siphasher::sip::SipHasher13;

use super::record::take;
use crate::engine::QueueId;

/// The tag, the kind, the payload's length and the payload's checksum.
pub(super) const HEADER: usize = 17;
pub(super) const COMMIT: usize = HEADER + 8;
const TAG: usize = 8;
const KINDS: Range<u8> = 1..8;

pub(super) type Key = [u8; 16];
/// The number in a segment's name. No number is used twice.
pub(super) type SegmentId = u64;
/// The number of a body that is stored apart from its entries.
pub(super) type BodyId = u64;
/// The body id of an entry whose body is stored in the entry itself, and not in a separate record.
pub(super) const INLINE: BodyId = 0;

/// A `Remove` record with this key cancels a queue's earlier definition, when that is replaced. No message has this
/// key.
pub(super) const DEFINITION: u64 = u64::MAX;

/// Where a frame starts, in eight bytes because the index holds one for each message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place(u64);

impl Place {
    /// Every frame starts within the first 16 MiB of its segment.
    const OFFSET_BITS: u32 = 24;

    pub(super) fn new(segment: SegmentId, offset: u64) -> Self {
        Self(segment << Self::OFFSET_BITS | offset)
    }

    pub(super) fn segment(self) -> SegmentId {
        self.0 >> Self::OFFSET_BITS
    }

    pub(super) fn offset(self) -> u64 {
        self.0 % (1 << Self::OFFSET_BITS)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Record<'a> {
    /// A queue that outlives the process, with its definition as JSON.
    Define { queue: QueueId, json: &'a [u8] },
    /// Deletes the queue whose definition is in segment `target`, with its messages.
    Drop { queue: QueueId, target: SegmentId },
    /// A whole message that entries refer to.
    Body { id: BodyId, message: &'a [u8] },
    /// A message in a queue. If it refers to a body, `message` holds its own headers, or nothing if it has the body's.
    Entry { queue: QueueId, key: u64, body: BodyId, is_durable: bool, message: &'a [u8] },
    /// Deletes the entry that is in segment `target`.
    Remove { queue: QueueId, key: u64, target: SegmentId },
    /// The end of an appended batch, which began at offset `start`.
    Commit { start: u64 },
}

impl<'a> Record<'a> {
    /// Reads a frame without checking it.
    pub(super) fn parse(frame: &'a [u8]) -> Option<Self> {
        let (kind, mut rest) = (*frame.get(TAG)?, frame.get(HEADER..)?);
        let mut number = || take(&mut rest).map(u64::from_le_bytes);
        Some(match kind {
            1 => Self::Define { queue: number()?, json: rest },
            2 => Self::Drop { queue: number()?, target: number()? },
            3 => Self::Body { id: number()?, message: rest },
            4 | 5 => {
                Self::Entry { queue: number()?, key: number()?, body: number()?, is_durable: kind == 4, message: rest }
            }
            6 => Self::Remove { queue: number()?, key: number()?, target: number()? },
            7 => Self::Commit { start: number()? },
            _ => return None,
        })
    }

    /// Reads the frame that `bytes` start with, and gives its length, if its tag and checksum hold.
    pub(super) fn check(key: &Key, place: Place, bytes: &'a [u8]) -> Option<(Self, usize)> {
        let frame = bytes.get(..tagged_length(key, place, bytes)?)?;
        let is_whole = frame[HEADER - 4..HEADER] == crc32fast::hash(&frame[HEADER..]).to_le_bytes();
        Some((Self::parse(frame).filter(|_| is_whole)?, frame.len()))
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let (kind, numbers, bytes): (u8, &[u64], &[u8]) = match *self {
            Self::Define { queue, json } => (1, &[queue], json),
            Self::Drop { queue, target } => (2, &[queue, target], &[]),
            Self::Body { id, message } => (3, &[id], message),
            Self::Entry { queue, key, body, is_durable, message } => {
                (if is_durable { 4 } else { 5 }, &[queue, key, body], message)
            }
            Self::Remove { queue, key, target } => (6, &[queue, key, target], &[]),
            Self::Commit { start } => (7, &[start], &[]),
        };
        let mut header = [0; HEADER];
        header[TAG] = kind;
        out.extend_from_slice(&header);
        numbers.iter().for_each(|number| out.extend_from_slice(&number.to_le_bytes()));
        out.extend_from_slice(bytes);
    }
}

fn tag(key: &Key, place: Place, header: &[u8]) -> [u8; TAG] {
    let mut hasher = SipHasher13::new_with_key(key);
    hasher.write(&place.0.to_le_bytes());
    hasher.write(&header[TAG..HEADER]);
    hasher.finish().to_le_bytes()
}

/// The length of the frame that `bytes` start with, if its header is whole.
fn tagged_length(key: &Key, place: Place, bytes: &[u8]) -> Option<usize> {
    let header = bytes.get(..HEADER).filter(|header| KINDS.contains(&header[TAG]))?;
    let length = u32::from_le_bytes(take(&mut &header[TAG + 1..])?);
    (header[..TAG] == tag(key, place, header)).then_some(HEADER + length as usize)
}

/// A stretch of a segment: one record, or bytes that hold none.
pub(super) struct Span<'a> {
    pub(super) range: Range<usize>,
    pub(super) record: Option<Record<'a>>,
    /// Whether the span starts with a whole header, and so is exactly one frame.
    pub(super) is_framed: bool,
}

/// Splits a segment's bytes from `start` on into records and damage.
pub(super) fn scan<'a>(key: &Key, segment: SegmentId, bytes: &'a [u8], mut start: usize) -> Vec<Span<'a>> {
    let length_at = |at: usize| tagged_length(key, Place::new(segment, at as u64), &bytes[at..]);
    let mut spans = Vec::new();
    while start < bytes.len() {
        let checked = Record::check(key, Place::new(segment, start as u64), &bytes[start..]);
        let length = checked.map(|(_, length)| length).or_else(|| length_at(start));
        let end = match length {
            Some(length) => bytes.len().min(start + length),
            None => {
                let kinds = bytes.iter().skip(TAG).enumerate().take(1 << Place::OFFSET_BITS).skip(start + 1);
                let mut candidates = kinds.filter(|(_, kind)| **kind != 0).map(|(at, _)| at);
                candidates.find(|at| length_at(*at).is_some()).unwrap_or(bytes.len())
            }
        };
        spans.push(Span { range: start..end, record: checked.map(|(record, _)| record), is_framed: length.is_some() });
        start = end;
    }
    spans
}

/// Records on their way to a segment. They get their tags once their places are known.
#[derive(Default)]
pub(super) struct Frames {
    pub(super) bytes: Vec<u8>,
    pub(super) list: Vec<Frame>,
}

pub(super) struct Frame {
    pub(super) range: Range<usize>,
    pub(super) place: Place,
    /// Whether it repeats the frame before it, and so must go to the same segment.
    pub(super) is_repeat: bool,
}

impl Frames {
    pub(super) fn push(&mut self, record: Record) {
        self.push_with(record, |_| {});
    }

    /// Adds a record twice, for the kinds whose loss would cost a whole queue.
    pub(super) fn push_twice(&mut self, record: Record) {
        self.push(record);
        self.push(record);
        self.list.iter_mut().next_back().into_iter().for_each(|frame| frame.is_repeat = true);
    }

    /// Adds a record whose last bytes are those that `rest` appends.
    pub(super) fn push_with(&mut self, record: Record, rest: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        record.encode(&mut self.bytes);
        rest(&mut self.bytes);
        let (header, payload) = self.bytes[start..].split_at_mut(HEADER);
        header[TAG + 1..HEADER - 4].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        header[HEADER - 4..].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        self.list.push(Frame { range: start..self.bytes.len(), place: Place(0), is_repeat: false });
    }

    /// Puts some of the frames one after another, from `offset` in `segment` on, and gives their bytes.
    pub(super) fn place(&mut self, frames: Range<usize>, key: &Key, segment: SegmentId, offset: u64) -> &[u8] {
        let frames = &mut self.list[frames];
        let start = frames.first().map_or(0, |frame| frame.range.start);
        for frame in frames.iter_mut() {
            frame.place = Place::new(segment, offset + (frame.range.start - start) as u64);
            let bytes = &mut self.bytes[frame.range.clone()];
            let tag = tag(key, frame.place, bytes);
            bytes[..TAG].copy_from_slice(&tag);
        }
        &self.bytes[start..frames.last().map_or(0, |frame| frame.range.end)]
    }

    /// Each record with its place and length.
    pub(super) fn records(&self) -> impl Iterator<Item = (Record<'_>, Place, usize)> {
        let parse = |frame: &Frame| Record::parse(&self.bytes[frame.range.clone()]);
        self.list.iter().filter_map(move |frame| Some((parse(frame)?, frame.place, frame.range.len())))
    }
}
