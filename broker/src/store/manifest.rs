//! What says which bytes belong to the store: the manifest, the mark, and the header of each segment.

use super::error::Fault;
use super::frame::{Key, SegmentId};
use super::record::take;

/// The format that this release writes. Formats 1 and 2 are those of [`super::legacy`].
pub(super) const FORMAT: u64 = 3;
pub(super) const MANIFEST: &str = "manifest";
pub(super) const MARK: &str = "synced";
const MAGIC: &[u8; 8] = b"tenantry";
pub(super) const SEGMENT_HEADER: usize = 52;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub(super) id: SegmentId,
    /// Its order in the log. A segment that replaces others takes the position of the first of them.
    pub(super) position: u64,
    /// The bytes that are committed. The last segment may have gained more since the manifest was written.
    pub(super) length: u64,
}

impl Segment {
    pub(super) fn name(id: SegmentId) -> String {
        format!("{id:010}.log")
    }

    pub(super) fn id_in(name: &str) -> Option<SegmentId> {
        name.strip_suffix(".log")?.parse().ok().filter(|id| Self::name(*id) == name)
    }

    pub(super) fn header(&self, key: &Key) -> Vec<u8> {
        with_checksum(preamble(key), [self.id, self.position])
    }

    /// The store's key, and the segment as long as `bytes`, if these start with a whole header.
    pub(super) fn from_header(bytes: &[u8]) -> Option<(Key, Self)> {
        let (FORMAT, key, mut rest) = split_preamble(checked(bytes.get(..SEGMENT_HEADER)?)?)? else { return None };
        Some((key, Self { id: number(&mut rest)?, position: number(&mut rest)?, length: bytes.len() as u64 }))
    }
}

/// The list of segments. Replacing its file is the one step that adds or removes any.
#[derive(Clone, Debug, Default)]
pub(super) struct Manifest {
    pub(super) key: Key,
    /// Set while the store is being made or migrated. Nothing has been acknowledged from it yet.
    pub(super) is_unfinished: bool,
    pub(super) next_segment: SegmentId,
    /// Removed messages must be erased from the segments with a lower id.
    pub(super) erase_below: SegmentId,
    /// In the order of the log. Appends go to the last.
    pub(super) segments: Vec<Segment>,
}

impl Manifest {
    pub(super) fn encode(&self) -> Vec<u8> {
        let segments = self.segments.iter().flat_map(|segment| [segment.id, segment.position, segment.length]);
        let fields = [self.is_unfinished.into(), self.next_segment, self.erase_below];
        with_checksum(preamble(&self.key), fields.into_iter().chain(segments))
    }

    /// Gives `None` for a damaged one.
    pub(super) fn decode(bytes: &[u8]) -> Result<Option<Self>, Fault> {
        let Some((format, key, mut rest)) = checked(bytes).and_then(split_preamble) else { return Ok(None) };
        if format != FORMAT {
            return Err(Fault::Format(format));
        }
        let mut three = || Some([number(&mut rest)?, number(&mut rest)?, number(&mut rest)?]);
        let Some([is_unfinished, next_segment, erase_below]) = three() else { return Ok(None) };
        let segments = std::iter::from_fn(three).map(|[id, position, length]| Segment { id, position, length });
        let (segments, is_unfinished) = (segments.collect::<Vec<_>>(), is_unfinished != 0);
        let is_whole = is_unfinished || !segments.is_empty();
        Ok(is_whole.then_some(Self { key, is_unfinished, next_segment, erase_below, segments }))
    }
}

/// How far the log is known to be synced. It tells damage to the last batch from a write that a crash cut short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mark {
    pub(super) segment: SegmentId,
    pub(super) length: u64,
}

impl Mark {
    pub(super) fn encode(self) -> Vec<u8> {
        with_checksum(Vec::new(), [self.segment, self.length])
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut rest = checked(bytes)?;
        Some(Self { segment: number(&mut rest)?, length: number(&mut rest)? })
    }
}

fn preamble(key: &Key) -> Vec<u8> {
    [&MAGIC[..], &FORMAT.to_le_bytes(), key].concat()
}

fn split_preamble(bytes: &[u8]) -> Option<(u64, Key, &[u8])> {
    let mut rest = bytes.strip_prefix(MAGIC)?;
    Some((number(&mut rest)?, take(&mut rest)?, rest))
}

fn number(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_le_bytes)
}

fn with_checksum(mut bytes: Vec<u8>, numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    numbers.into_iter().for_each(|number| bytes.extend_from_slice(&number.to_le_bytes()));
    bytes.extend_from_slice(&crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// The bytes before the checksum, if it holds.
fn checked(bytes: &[u8]) -> Option<&[u8]> {
    let (rest, checksum) = bytes.split_last_chunk()?;
    (crc32fast::hash(rest) == u32::from_le_bytes(*checksum)).then_some(rest)
}
