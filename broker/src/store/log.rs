//! The segment files, and the three ways in which they change. Each change is whole or absent after a crash.
//!
//! - A batch that fits is **appended** to the last segment, and its commit record makes it count.
//! - Any other batch goes to **new segments**, and the new manifest that lists them makes it count.
//! - Neighbouring segments are **replaced** by one that holds what is still needed of them, again by a new manifest.
//!
//! If a change fails for lack of room, the files are as they were. After any other error they are in doubt, and the
//! store must be opened again.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::disk::{Disk, File, fits, found, is_full};
use super::frame::{COMMIT, Frames, Record, SegmentId};
use super::manifest::{MANIFEST, MARK, Manifest, Mark, SEGMENT_HEADER, Segment};

pub(super) const DRAFT: &str = "draft";
const PAGE: u64 = 4096;
/// Earlier segments that are kept open for reading.
const READERS: usize = 4;

pub(super) struct Log {
    pub(super) disk: Arc<dyn Disk>,
    /// As on disk, except that the length of the last segment is kept current.
    pub(super) manifest: Manifest,
    /// The sum of the segments' lengths.
    pub(super) bytes: u64,
    /// The size at which a new segment is begun. Only a segment with one large record is longer.
    pub(super) segment_size: u64,
    /// The last segment, if it may be appended to, and the length of its file with the zeros at its end.
    tail: Option<(Box<dyn File>, u64)>,
    mark: Box<dyn File>,
    is_mark_synced: bool,
    readers: Vec<(SegmentId, Box<dyn File>)>,
}

/// Hides an error's kind, so that even a full disk stops the broker. It is for steps whose failure leaves the files in
/// an unknown state.
fn in_doubt(error: io::Error) -> io::Error {
    io::Error::other(error)
}

/// Replaces a file durably. A crash leaves the old one or the new one.
pub(super) fn replace_file(disk: &dyn Disk, name: &str, bytes: &[u8]) -> io::Result<()> {
    // The names of the files that a new manifest lists must be durable before it is.
    let outcome = disk.write(DRAFT, bytes).and_then(|()| disk.sync()).and_then(|()| disk.rename(DRAFT, name));
    outcome.inspect_err(|_| _ = disk.remove(DRAFT))?;
    disk.sync().map_err(in_doubt)
}

impl Log {
    /// The first batch goes to a new segment, unless [`Self::resume`] is called.
    pub(super) fn new(disk: Arc<dyn Disk>, manifest: Manifest, segment_size: u64) -> io::Result<Self> {
        let (mark, bytes) = (disk.open(MARK)?, manifest.segments.iter().map(|segment| segment.length).sum());
        let readers = Vec::new();
        let mut log = Self { disk, manifest, bytes, segment_size, tail: None, mark, is_mark_synced: true, readers };
        log.fit_file_limit();
        Ok(log)
    }

    /// Makes what start-up has read durable, and removes what a crash left unfinished.
    ///
    /// The last segment was known to be synced up to `synced`. `is_torn` says that its committed bytes are followed
    /// by something other than zeros.
    pub(super) fn resume(&mut self, synced: u64, is_torn: bool) -> io::Result<()> {
        let Some(last) = self.manifest.segments.last().copied() else { return Ok(()) };
        let file = self.disk.open(&Segment::name(last.id))?;
        // After a failed sync, the kernel may keep bytes that it will never write unless they are written again.
        file.write(synced, &file.read(synced, (last.length - synced) as usize)?)?;
        if is_torn {
            file.truncate(last.length)?;
        }
        file.sync()?;
        self.disk.sync()?;
        self.write_mark()?;
        let length = file.len()?;
        self.tail = Some((file, length));
        self.remove_unlisted()
    }

    pub(super) fn remove_unlisted(&self) -> io::Result<()> {
        let mut listed: Vec<_> = self.manifest.segments.iter().map(|segment| segment.id).collect();
        listed.sort_unstable();
        for name in self.disk.list()? {
            if name == DRAFT || Segment::id_in(&name).is_some_and(|id| listed.binary_search(&id).is_err()) {
                self.disk.remove(&name)?;
            }
        }
        Ok(())
    }

    /// Keeps segments well within the limit on file size, which may be lowered while the broker runs.
    fn fit_file_limit(&mut self) {
        self.segment_size = self.segment_size.min((self.disk.max_file_size() / 2).max(PAGE));
    }

    /// Returns once `frames` are synced, and gives each its place.
    pub(super) fn commit(&mut self, frames: &mut Frames) -> io::Result<()> {
        let end = self.manifest.segments.last().map_or(0, |last| last.length) + (frames.bytes.len() + COMMIT) as u64;
        let has_room = self.tail.is_some() && end <= self.segment_size;
        let outcome = if has_room { self.append(frames) } else { self.add_segments(frames, false) };
        outcome.inspect_err(|_| self.fit_file_limit())
    }

    fn append(&mut self, frames: &mut Frames) -> io::Result<()> {
        let (Some((file, file_length)), Some(last)) = (&mut self.tail, self.manifest.segments.last_mut()) else {
            return Err(io::Error::other("the log has no open segment"));
        };
        frames.push(Record::Commit { start: last.length });
        let bytes = frames.place(0..frames.list.len(), &self.manifest.key, last.id, last.length);
        let end = last.length + bytes.len() as u64;
        let outcome = file.write(last.length, bytes).and_then(|()| {
            // A sync is several times quicker when the file need not grow, which matters most to small batches.
            if end > *file_length && bytes.len() as u64 <= self.segment_size / 32 {
                fits(write_zeros(&**file, end..self.segment_size.min(end + self.segment_size / 8)))?;
                *file_length = file.len()?;
            }
            file.sync()
        });
        if let Err(error) = outcome {
            if is_full(&error) {
                // A batch that is refused must not come back after a crash.
                file.truncate(last.length).and_then(|()| file.sync()).map_err(in_doubt)?;
                *file_length = last.length;
            }
            return Err(error);
        }
        self.bytes += end - last.length;
        (last.length, *file_length) = (end, end.max(*file_length));
        self.write_mark()
    }

    /// Ends the last segment, and writes `frames` to as many new ones as they need, and at least one.
    ///
    /// With `erase`, the manifest also records that removed messages must be erased from all earlier segments.
    pub(super) fn add_segments(&mut self, frames: &mut Frames, erase: bool) -> io::Result<()> {
        let (mut manifest, mut tail) = (self.manifest.clone(), None);
        let (ended, first_new) = (manifest.segments.last().copied(), manifest.next_segment);
        if erase {
            manifest.erase_below = first_new;
        }
        let outcome = self.split(frames).into_iter().try_for_each(|part| {
            let (segment, file) = self.write_segment(None, frames, part)?;
            manifest.segments.push(segment);
            tail = Some((file, segment.length));
            Ok(())
        });
        self.finish(outcome, manifest, first_new)?;
        if let (Some((file, length)), Some(ended)) = (std::mem::replace(&mut self.tail, tail), ended)
            && length > ended.length
        {
            fits(file.truncate(ended.length))?;
        }
        self.write_mark()
    }

    /// Divides frames among segments.
    fn split(&self, frames: &Frames) -> Vec<Range<usize>> {
        let (mut parts, mut first) = (Vec::new(), 0);
        for (at, frame) in frames.list.iter().enumerate() {
            let length = SEGMENT_HEADER + frame.range.end - frames.list[first].range.start;
            if length as u64 > self.segment_size && at > first && !frame.is_repeat {
                parts.push(first..at);
                first = at;
            }
        }
        parts.push(first..frames.list.len());
        parts
    }

    /// Puts one segment that holds `frames`, or none if there are none, in the place of the `old` ones.
    pub(super) fn replace(&mut self, old: &[Segment], frames: &mut Frames) -> io::Result<()> {
        let (mut manifest, first_new) = (self.manifest.clone(), self.manifest.next_segment);
        manifest.segments.retain(|segment| old.iter().all(|old| old.id != segment.id));
        let outcome = old.first().filter(|_| !frames.list.is_empty()).map_or(Ok(()), |first| {
            let (segment, _) = self.write_segment(Some(first.position), frames, 0..frames.list.len())?;
            manifest.segments.insert(manifest.segments.partition_point(|it| it.position < segment.position), segment);
            Ok(())
        });
        self.finish(outcome, manifest, first_new)?;
        self.readers.clear();
        old.iter().try_for_each(|old| found(self.disk.remove(&Segment::name(old.id))).map(drop).map_err(in_doubt))
    }

    fn write_segment(
        &mut self,
        position: Option<u64>,
        frames: &mut Frames,
        part: Range<usize>,
    ) -> io::Result<(Segment, Box<dyn File>)> {
        let (id, key) = (self.manifest.next_segment, &self.manifest.key);
        self.manifest.next_segment += 1;
        let bytes = frames.place(part, key, id, SEGMENT_HEADER as u64);
        let segment = Segment { id, position: position.unwrap_or(id), length: (SEGMENT_HEADER + bytes.len()) as u64 };
        let file = self.disk.create(&Segment::name(id))?;
        file.write(0, &segment.header(key))?;
        file.write(SEGMENT_HEADER as u64, bytes)?;
        file.sync().map(|()| (segment, file))
    }

    /// Makes `manifest` the store's if the segments from `first_new` on were `written`, and otherwise removes them.
    fn finish(&mut self, written: io::Result<()>, mut manifest: Manifest, first_new: SegmentId) -> io::Result<()> {
        manifest.next_segment = self.manifest.next_segment;
        if let Err(error) = written.and_then(|()| replace_file(&*self.disk, MANIFEST, &manifest.encode())) {
            for id in (first_new..manifest.next_segment).filter(|_| is_full(&error)) {
                found(self.disk.remove(&Segment::name(id))).map_err(in_doubt)?;
            }
            return Err(error);
        }
        self.bytes = manifest.segments.iter().map(|segment| segment.length).sum();
        self.manifest = manifest;
        Ok(())
    }

    /// Records in the file `synced` how far the log is synced. That mark is written before any receipt goes out, and so
    /// survives the death of the process. Syncing it as well would double the cost of a batch, so that is left to
    /// [`Self::sync_mark`].
    fn write_mark(&mut self) -> io::Result<()> {
        let Some(last) = self.manifest.segments.last() else { return Ok(()) };
        self.is_mark_synced = false;
        fits(self.mark.write(0, &Mark { segment: last.id, length: last.length }.encode())).map(drop)
    }

    pub(super) fn sync_mark(&mut self) -> io::Result<()> {
        self.is_mark_synced = self.is_mark_synced || fits(self.mark.sync())?;
        Ok(())
    }

    /// Gives fewer bytes, or none, from a segment that is cut short or gone.
    pub(super) fn read(&mut self, id: SegmentId, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        if let Some((_, file)) = self.readers.iter().find(|(open, _)| *open == id) {
            return file.read(offset, length);
        }
        let Some(file) = found(self.disk.open(&Segment::name(id)))? else { return Ok(Vec::new()) };
        let bytes = file.read(offset, length);
        self.readers.truncate(READERS - 1);
        self.readers.insert(0, (id, file));
        bytes
    }
}

/// One large write would be cached as one large page, which would make each later sync slower.
fn write_zeros(file: &dyn File, Range { mut start, end }: Range<u64>) -> io::Result<()> {
    while start < end {
        let length = (PAGE - start % PAGE).min(end - start);
        file.write(start, &[0; PAGE as usize][..length as usize])?;
        start += length;
    }
    Ok(())
}
