//! The data directory: a log of checked records in segment files, written by one thread.
//!
//! `log` changes the files safely, and `index` knows what in them is still needed. `write`, `read` and `reclaim` are
//! the store's work, and `space` sees it through a full disk. `open` and `recover` start it, `legacy` reads the stores
//! of the last release, and `admin` checks, repairs and copies one. `docs/store.md` has the guarantees.

mod admin;
mod disk;
mod error;
mod frame;
mod index;
mod legacy;
mod log;
mod manifest;
mod open;
mod read;
mod reclaim;
mod record;
mod recover;
mod sorted;
mod space;
#[cfg(test)]
mod tests;
mod write;
mod writer;

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenantry_core::Result;
use tenantry_node::files;

pub use admin::{Report, backup, check, repair};
pub use error::Damage;
pub(crate) use writer::Writer;

use self::disk::{Directory, found};
use self::error::Fault;
use crate::engine::{Backlog, Engine};

/// A larger segment would need a larger reserve, and would keep batches waiting for longer while it is rewritten.
const SEGMENT_SIZE: u64 = 4 << 20;
const LOCK: &str = "lock";

struct Store {
    log: log::Log,
    index: index::Index,
    reserve: space::Reserve,
    /// The bytes written since reclaiming last had its turn.
    written: u64,
    /// Whether damage has been found since start-up.
    is_damaged: bool,
}

/// An open store, and the lock on its directory.
pub(crate) struct DataDirectory {
    path: PathBuf,
    store: Store,
    _lock: Option<File>,
}

impl DataDirectory {
    /// Opens, migrates or makes a store, checks all of it, and gives its queues to `engine`.
    pub(crate) fn open(path: &Path, engine: &mut Engine) -> Result<Self> {
        files::create_directory(path)?;
        let open = || {
            let (directory, mut held) = lock(path)?;
            let store = Store::open_on(directory.clone(), SEGMENT_SIZE)?;
            if held.is_none() && disk::fits(disk::Disk::create(&*directory, LOCK).map(drop))? {
                held = lock_file(path)?;
            }
            Ok(Self { path: path.into(), store, _lock: held })
        };
        let opened = open().map_err(|fault: Fault| fault.explain(path))?;
        let index = &opened.store.index;
        for (id, queue) in &index.queues {
            let definition = serde_json::from_slice(queue.definition.as_deref().unwrap_or_default());
            let definition = definition.map_err(|error| Fault::Io(io::Error::from(error)).explain(path))?;
            let mut backlog = Backlog::default();
            queue.entries.from(0).for_each(|(key, entry)| backlog.found(key, entry.size as usize, entry.expires()));
            engine.restore(*id, definition, backlog)?;
        }
        engine.restored(index.last_queue);
        Ok(opened)
    }
}

/// Opens a directory for writing, and keeps other writers out until both results are dropped.
fn lock(path: &Path) -> Result<(Arc<Directory>, Option<File>), Fault> {
    let directory = found(Directory::open(path, true))?.ok_or(Fault::NoStore)?;
    if !directory.try_lock() {
        return Err(Fault::InUse);
    }
    let file = lock_file(path)?;
    if legacy::is_in_use(path) { Err(Fault::InUse) } else { Ok((directory.into(), file)) }
}

/// Takes the lock that the last release uses, if its file is there.
fn lock_file(path: &Path) -> Result<Option<File>, Fault> {
    let Some(file) = found(File::options().write(true).open(path.join(LOCK)))? else { return Ok(None) };
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Err(Fault::InUse),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}
