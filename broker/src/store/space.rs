//! The reserve: a file that holds room for removals and for reclaiming, so that a full disk can always be drained.
//!
//! New messages are stored only while the reserve is whole. When the disk is full, its first part is given up for
//! dead letters and removals, its second for removals alone, and the rest, a little over one segment, for reclaiming.

use std::io;

use super::Store;
use super::disk::{Disk, File, fits, found};
use super::reclaim::Urgency;

pub(super) const RESERVE: &str = "reserve";
/// About how many bytes the headers of a dead letter add. The reserve holds them for each message that can expire.
const DEAD_LETTER_GROWTH: u64 = 160;

/// How much of the reserve a write may use, from the most to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Claim {
    Removal,
    /// A dead letter takes a little more room than the message that it replaces.
    Move,
    Growth,
}

pub(super) struct Reserve {
    file: Option<Box<dyn File>>,
    length: u64,
    is_short: bool,
    /// The size of the smallest write that was refused since room was last freed or looked for.
    smallest_refused: u64,
}

impl Reserve {
    pub(super) fn open(disk: &dyn Disk) -> io::Result<Self> {
        let file = found(disk.open(RESERVE))?;
        let length = file.as_ref().map_or(Ok(0), |file| file.len())?;
        Ok(Self { file, length, is_short: false, smallest_refused: u64::MAX })
    }

    /// Takes as much room as there is, up to `length`, and says whether that was all of it.
    fn grow(&mut self, disk: &dyn Disk, length: u64) -> io::Result<bool> {
        if self.length >= length {
            return Ok(true);
        }
        if self.file.is_none() {
            fits(disk.create(RESERVE).map(|file| self.file = Some(file)))?;
        }
        let Some(file) = &self.file else { return Ok(false) };
        // The bytes are random because a file system that compresses would store zeros in no space.
        let mut bytes = vec![0; (length - self.length).min(64 << 10) as usize];
        fastrand::fill(&mut bytes);
        let mut offsets = (self.length..length).step_by(bytes.len());
        let write = |at: u64| file.write(at, &bytes[..bytes.len().min((length - at) as usize)]);
        let has_grown = fits(offsets.try_for_each(write))?;
        self.length = file.len()?;
        Ok(has_grown)
    }

    /// Says whether that freed anything.
    fn shrink(&mut self, length: u64) -> io::Result<bool> {
        let Some(file) = self.file.as_ref().filter(|_| length < self.length) else { return Ok(false) };
        // Some file systems let freed blocks be used again only after a sync.
        file.truncate(length).and_then(|()| file.sync()).map_err(io::Error::other)?;
        self.length = length;
        Ok(true)
    }
}

impl Store {
    fn reserve_size(&self) -> u64 {
        self.reserve_of(self.log.segment_size * 3 / 2, self.index.expiring * DEAD_LETTER_GROWTH)
    }

    fn kept_for_removals(&self) -> u64 {
        self.reserve_of(self.log.segment_size * 5 / 4, 0)
    }

    /// The reserve grows with the log, so that removals spread over all segments still make one worth rewriting.
    fn reserve_of(&self, fixed: u64, more: u64) -> u64 {
        let (growing, step) = (self.log.bytes / 256 + more, self.log.segment_size / 16);
        (fixed + growing / step * step).min(self.log.disk.max_file_size())
    }

    /// Says whether the reserve is whole.
    pub(super) fn fill_reserve(&mut self) -> io::Result<bool> {
        self.reserve.grow(&*self.log.disk, self.reserve_size())
    }

    /// Whether the reserve has been drawn on, or new messages have been refused, since the disk last had room.
    pub(super) fn is_full(&self) -> bool {
        self.reserve.is_short
    }

    /// Finds out whether the disk has room again: for the reserve, and for a segment more, so that the very next
    /// send does not fill it again.
    pub(super) fn look_for_room(&mut self) -> io::Result<()> {
        let size = self.reserve_size();
        let spare = if self.is_full() { self.log.segment_size } else { 0 };
        self.reserve.is_short =
            !self.reserve.grow(&*self.log.disk, (size + spare).min(self.log.disk.max_file_size()))?;
        self.reserve.shrink(size)?;
        self.reserve.smallest_refused = u64::MAX;
        Ok(())
    }

    /// Whether a write of `bytes` should be tried. It is not if the part of the reserve that `claim` may not use cannot
    /// be filled, or if it adds data and a write no larger has just been refused.
    pub(super) fn may_try(&mut self, claim: Claim, bytes: u64) -> io::Result<bool> {
        // Room that is free while the reserve is short belongs to the reserve.
        Ok(match claim {
            Claim::Removal => true,
            Claim::Move => self.reserve.grow(&*self.log.disk, self.kept_for_removals())?,
            Claim::Growth => bytes < self.reserve.smallest_refused && self.fill_reserve()?,
        })
    }

    /// Frees what it can for a write that did not fit, and says whether another try is worthwhile.
    pub(super) fn make_room(&mut self, claim: Claim, bytes: u64) -> io::Result<bool> {
        let (segment, before) = (self.log.segment_size, self.log.bytes);
        let mut has_freed = false;
        while self.log.bytes + bytes > before && self.reclaim(Urgency::Short)? {
            has_freed = true;
        }
        let (for_reclaiming, for_removals) = (segment + segment / 8, self.kept_for_removals());
        let has_freed = has_freed
            || match claim {
                Claim::Growth => false,
                Claim::Move => self.release(bytes, for_removals)? || self.reclaim(Urgency::Desperate)?,
                Claim::Removal => {
                    self.release(bytes, for_reclaiming)?
                        || self.reclaim(Urgency::Desperate)?
                        || self.release_last(bytes)?
                }
            };
        if !has_freed {
            self.reserve.is_short = true;
            self.reserve.smallest_refused = self.reserve.smallest_refused.min(bytes);
        }
        Ok(has_freed)
    }

    /// Gives removals the room that is meant for reclaiming, when there is nothing to reclaim. During a backup they
    /// wait instead, because there will be. Enough is kept to delete a segment that they empty.
    fn release_last(&mut self, bytes: u64) -> io::Result<bool> {
        let floor = self.log.segment_size / 16 + 24 * self.log.manifest.segments.len() as u64;
        Ok(self.log.disk.exclude_readers()?.is_some() && self.release(bytes, floor)?)
    }

    /// Gives up enough of the reserve for a write of so many bytes and a new manifest, but keeps at least `floor`.
    pub(super) fn release(&mut self, bytes: u64, floor: u64) -> io::Result<bool> {
        let overhead = self.log.segment_size / 64 + 24 * self.log.manifest.segments.len() as u64;
        self.reserve.is_short = true;
        self.reserve.shrink(self.reserve.length.saturating_sub(bytes + overhead).max(floor))
    }

    /// Takes back the room that reclaiming has freed, before anything else on the disk can.
    pub(super) fn after_freeing(&mut self) -> io::Result<()> {
        self.reserve.smallest_refused = u64::MAX;
        self.fill_reserve().map(drop)
    }
}
