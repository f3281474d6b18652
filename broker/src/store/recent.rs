//! The latest small batches, in a file of fixed slots. Syncing one slot takes a fraction of a commit's time, which
//! is what a producer pays that waits for each receipt. The next commit takes them all along.
//!
//! A slot holds a SHA-256 of the rest, the number of the commit that it follows, a length, and that many bytes of
//! changes. A change is a key, a length and a message's record, which is empty for a removal. No slot starts within a
//! message, so no body can pass for one.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use tenantry_core::Fingerprint;
use tenantry_node::files;

use super::record::{self, take};
use super::slot;
use crate::engine::Op;

pub(super) const FILE: &str = "recent";
const PAGE: usize = 4096;
pub(super) const SIZE: usize = SLOTS * SLOT;
const SLOT: usize = 16 << 10;
const SLOTS: usize = 64;
const DIGEST: usize = 32;
const HEAD: usize = DIGEST + 12;
/// So few that committing them fits in the reserve of a full disk.
const MAX_CHANGES: usize = 256;

/// Changes that are in the file and not yet in the database.
#[derive(Default)]
pub(super) struct Recent {
    bytes: Vec<u8>,
    slots: usize,
    changes: usize,
}

/// Writes every block now, so that a later sync has no space to find.
///
/// One large write would be cached as one large page, which makes each later sync slower.
pub(super) fn create(dir: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(true).mode(files::SECRET).open(dir.join(FILE))?;
    (0..SIZE as u64).step_by(PAGE).try_for_each(|offset| file.write_all_at(&[0; PAGE], offset))?;
    file.sync_all()?;
    File::open(dir)?.sync_all().map(|()| file)
}

impl Recent {
    /// What followed commit number `after`. A crash can tear only the last slot, which had no receipt.
    pub(super) fn read(dir: &Path, after: u64) -> io::Result<Self> {
        let file = fs::read(dir.join(FILE))?;
        let slots: Vec<_> =
            file.chunks(SLOT).map(|slot| decode(slot).filter(|(follows, _)| *follows >= after)).collect();
        let is_ahead = slots.iter().flatten().any(|(follows, _)| *follows > after);
        if file.len() != SIZE || is_ahead || !slots.is_sorted_by_key(Option::is_none) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is cut, changed, or newer than the database"));
        }
        let bytes = slots.iter().flatten().flat_map(|(_, changes)| *changes).copied().collect();
        Ok(Self { bytes, ..Self::default() })
    }

    /// Returns once `ops` are synced, or says that they need a commit.
    pub(super) fn append(&mut self, file: &File, after: u64, ops: &[Op]) -> io::Result<bool> {
        if self.slots == SLOTS || self.changes + ops.len() > MAX_CHANGES {
            return Ok(false);
        }
        let Some(slot) = encode(after, ops) else { return Ok(false) };
        file.write_all_at(&slot, (self.slots * SLOT) as u64)?;
        file.sync_data()?;
        self.bytes.extend(&slot[HEAD..]);
        (self.slots, self.changes) = (self.slots + 1, self.changes + ops.len());
        Ok(true)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Each key in order, with its record unless it is removed.
    pub(super) fn changes(&self) -> impl Iterator<Item = (u128, Option<&[u8]>)> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let (key, length) = (u128::from_le_bytes(take(&mut rest)?), u32::from_le_bytes(take(&mut rest)?));
            Some((key, Some(rest.split_off(..length as usize)?).filter(|record| !record.is_empty())))
        })
    }
}

/// The slot for `ops`, if they fit one.
fn encode(after: u64, ops: &[Op]) -> Option<Vec<u8>> {
    let (mut bytes, mut record) = (vec![0; HEAD], Vec::new());
    for op in ops {
        record.clear();
        let key = match op {
            Op::Put { queue, key, message, .. } if message.size() < SLOT => {
                record::encode(message, &mut record);
                slot(*queue, *key)
            }
            Op::Delete { queue, key, .. } => slot(*queue, *key),
            Op::Put { .. } | Op::Define(..) | Op::Drop(_) => return None,
        };
        bytes.extend(key.to_le_bytes());
        bytes.extend((record.len() as u32).to_le_bytes());
        bytes.extend(&record);
        if bytes.len() > SLOT {
            return None;
        }
    }
    let length = (bytes.len() - HEAD) as u32;
    bytes[DIGEST..HEAD].copy_from_slice(&[&after.to_le_bytes()[..], &length.to_le_bytes()].concat());
    let digest = Fingerprint::of(&bytes[DIGEST..]);
    bytes[..DIGEST].copy_from_slice(&digest.0);
    Some(bytes)
}

/// The commit that a slot follows and its changes, if it is whole.
fn decode(slot: &[u8]) -> Option<(u64, &[u8])> {
    let mut rest = slot;
    let (digest, follows) = (Fingerprint(take(&mut rest)?), u64::from_le_bytes(take(&mut rest)?));
    let length = u32::from_le_bytes(take(&mut rest)?) as usize;
    let changes = rest.get(..length)?;
    (digest == Fingerprint::of(&slot[DIGEST..HEAD + length])).then_some((follows, changes))
}
