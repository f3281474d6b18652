//! Giving disk space back, in steps of about one segment so that no batch waits long.
//!
//! A segment that holds nothing needed is deleted unread. Any other is rewritten without its removed records, in the
//! same position, so the log always replays in the order in which it was written.

use std::io;

use rustc_hash::FxHashSet;

use super::Store;
use super::disk::fits;
use super::error::Damage;
use super::frame::{Frames, Place, Record, scan};
use super::index::Usage;
use super::manifest::{SEGMENT_HEADER, Segment};

/// The most segments that one step deletes.
const MAX_DELETED: usize = 4;
/// The most segments that one step merges.
const MAX_MERGED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    /// Segments are rewritten only once the garbage passes six segments plus a fifth of what is needed.
    Routine,
    /// The disk is full, so a segment is rewritten if an eighth of it is garbage.
    Short,
    /// Removals have run out of room, so a segment is rewritten for almost any gain.
    Desperate,
}

impl Store {
    /// The bytes of the log that are no longer needed.
    pub(super) fn garbage(&self) -> u64 {
        self.log.bytes.saturating_sub(self.index.needed)
    }

    /// The segments that may be rewritten, with their places in the manifest. The last is still being written.
    fn candidates(&self) -> impl Iterator<Item = (usize, &Segment, &Usage)> {
        let (segments, limit) = (&self.log.manifest.segments, self.log.disk.max_file_size());
        let ended = segments[..segments.len().saturating_sub(1)].iter().enumerate();
        let ended = ended.filter_map(|(at, segment)| Some((at, segment, self.index.segments.get(&segment.id)?)));
        ended.filter(move |(.., usage)| !usage.is_damaged && usage.needed() + SEGMENT_HEADER as u64 <= limit)
    }

    fn must_erase(&self, segment: &Segment) -> bool {
        segment.id < self.log.manifest.erase_below
            && self.index.segments.get(&segment.id).is_some_and(Usage::holds_removed)
    }

    /// Whether a message that was removed before the latest call of [`Self::erase`] may still be in a file.
    pub(super) fn is_erasing(&self) -> bool {
        self.log.manifest.segments.iter().any(|segment| self.must_erase(segment))
    }

    /// Schedules every message that has been removed so far to be erased from the files. Later calls of
    /// [`Self::reclaim`] do that, even after a restart.
    pub(super) fn erase(&mut self) -> io::Result<()> {
        self.with_reserve(0, |store| store.log.add_segments(&mut Frames::default(), true))
    }

    /// Takes one step, and says whether there was one to take.
    pub(super) fn reclaim(&mut self, urgency: Urgency) -> io::Result<bool> {
        let chosen = self.choose(urgency);
        if chosen.is_empty() {
            return Ok(urgency != Urgency::Routine && self.end_wasteful_segment()?);
        }
        let Some(_no_backup) = self.log.disk.exclude_readers()? else { return Ok(false) };
        let has_freed = fits(self.rewrite(&chosen, false))?;
        self.after_freeing().map(|()| has_freed)
    }

    fn choose(&self, urgency: Urgency) -> Vec<Segment> {
        let unneeded = self.candidates().filter(|(.., usage)| usage.needed() == 0);
        let unneeded: Vec<_> = unneeded.map(|(_, segment, _)| *segment).take(MAX_DELETED).collect();
        if !unneeded.is_empty() {
            return unneeded;
        }
        let is_wasteful = self.garbage() > 6 * self.log.segment_size + self.index.needed / 5;
        // A segment's gain is the part of it that is garbage, in 1,024ths.
        let least_gain = match urgency {
            Urgency::Routine if is_wasteful => 1024 / 7,
            Urgency::Routine => u64::MAX,
            Urgency::Short => 1024 / 8,
            Urgency::Desperate => 1,
        };
        let gain = |segment: &Segment, usage: &Usage| {
            segment.length.saturating_sub(usage.needed() + SEGMENT_HEADER as u64) * 1024 / segment.length
        };
        let worthwhile =
            self.candidates().filter(|(_, it, usage)| gain(it, usage) >= least_gain || self.must_erase(it));
        let Some((at, ..)) = worthwhile.max_by_key(|(_, segment, usage)| gain(segment, usage)) else {
            return Vec::new();
        };
        self.with_small_neighbours(at)
    }

    /// Without merging, each old message that stays unread would come to have a file of its own.
    fn with_small_neighbours(&self, at: usize) -> Vec<Segment> {
        let (segments, size) = (&self.log.manifest.segments, self.log.segment_size);
        let needed = |at: usize| {
            let usage = self.index.segments.get(&segments[at].id).filter(|usage| !usage.is_damaged);
            usage.map_or(size, Usage::needed)
        };
        let (mut run, mut total) = (at..at + 1, needed(at) + SEGMENT_HEADER as u64);
        while run.len() < MAX_MERGED {
            let neighbours = [run.start.checked_sub(1), Some(run.end).filter(|next| next + 1 < segments.len())];
            let is_small = |at: &usize| needed(*at) <= size / 8 && total + needed(*at) <= size;
            let Some(next) = neighbours.into_iter().flatten().find(is_small) else { break };
            (run, total) = (run.start.min(next)..run.end.max(next + 1), total + needed(next));
        }
        segments[run].to_vec()
    }

    /// Ends the last segment if much of it is garbage, so that the next step can reclaim that.
    fn end_wasteful_segment(&mut self) -> io::Result<bool> {
        let Some(last) = self.log.manifest.segments.last() else { return Ok(false) };
        let garbage = last.length - self.index.segments.get(&last.id).map_or(0, Usage::needed);
        if garbage < self.log.segment_size / 16 + last.length / 8 {
            return Ok(false);
        }
        fits(self.with_reserve(0, |store| store.log.add_segments(&mut Frames::default(), false)))
    }

    /// Replaces segments by one that holds their live records. The segments must be adjacent in the log, unless none of
    /// them has a live record.
    ///
    /// If one turns out to be damaged, it is marked and nothing is replaced, unless this is a repair.
    pub(super) fn rewrite(&mut self, old: &[Segment], is_repair: bool) -> io::Result<()> {
        let (mut frames, mut defined) = (Frames::default(), FxHashSet::default());
        for segment in old {
            if self.index.usage(segment.id).needed() == 0 {
                continue;
            }
            let (bytes, _) = super::recover::read_segment(&*self.log.disk, segment.id, segment.length, is_repair)?;
            let spans = scan(&self.log.manifest.key, segment.id, &bytes, SEGMENT_HEADER);
            let damaged_at = spans.iter().find(|span| span.record.is_none()).map(|span| span.range.start as u64);
            let cut_at = Some(bytes.len() as u64).filter(|length| *length < segment.length);
            if let Some(offset) = damaged_at.or(cut_at).filter(|_| !is_repair) {
                let damage = Damage::new(&Segment::name(segment.id), Some(offset), "a record is damaged");
                self.note_damage(segment.id, &damage);
                return Ok(());
            }
            for span in spans {
                let place = Place::new(segment.id, span.range.start as u64);
                match span.record.filter(|record| self.index.needs(*record, place)) {
                    None => {}
                    Some(Record::Drop { target, .. } | Record::Remove { target, .. })
                        if old.iter().any(|it| it.id == target) => {}
                    Some(record @ Record::Define { queue, .. }) if defined.insert(queue) => frames.push_twice(record),
                    Some(Record::Define { .. }) => {}
                    Some(record) => frames.push(record),
                }
            }
        }
        self.with_reserve(frames.bytes.len() as u64, |store| store.log.replace(old, &mut frames))?;
        old.iter().for_each(|segment| self.index.retire(segment.id));
        frames.records().for_each(|(record, place, length)| self.index.relocate(record, place, length));
        Ok(())
    }

    /// Runs a step that writes about so many bytes, and gives it as much of the reserve as it needs.
    pub(super) fn with_reserve(
        &mut self,
        bytes: u64,
        mut step: impl FnMut(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        while !fits(step(self))? {
            if !self.release(bytes, 0)? {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        // A segment that holds no record is known to the index only from here.
        if let Some(last) = self.log.manifest.segments.last() {
            self.index.usage(last.id);
        }
        Ok(())
    }
}
