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

use std::collections::HashMap;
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
use crate::engine::{Backlog, Definition, Resends, Shards, Stored};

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
    /// The JMS messages that start-up found, by their sender's tenant, until the engine takes them.
    accepted: HashMap<Box<str>, Resends>,
}

/// An open store, and the lock on its directory.
pub(crate) struct DataDirectory {
    path: PathBuf,
    store: Store,
    _lock: Option<File>,
}

impl DataDirectory {
    /// Opens, migrates or makes a store, and checks all of it.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        files::create_directory(path)?;
        let open = || {
            let (directory, mut held) = lock(path)?;
            let store = Store::open_on(directory.clone(), SEGMENT_SIZE)?;
            if held.is_none() && disk::fits(disk::Disk::create(&*directory, LOCK).map(drop))? {
                held = lock_file(path)?;
            }
            Ok(Self { path: path.into(), store, _lock: held })
        };
        open().map_err(|fault: Fault| fault.explain(path))
    }

    /// Gives the store's queues and shelves to `shards`.
    pub(crate) fn restore(&mut self, shards: &Shards) -> Result<()> {
        let (store, failed) = (&mut self.store, |error: io::Error| Fault::Io(error).explain(&self.path));
        for id in store.index.queues.keys().copied().collect::<Vec<_>>() {
            let queue = &store.index.queues[&id];
            let definition = serde_json::from_slice::<Definition>(queue.definition.as_deref().unwrap_or_default());
            let (definition, mut backlog) = (definition.map_err(|error| failed(error.into()))?, Backlog::default());
            let mut page = Vec::new();
            if definition.is_shelf() {
                page = store.load(id, 0..u64::MAX, usize::MAX).map_err(failed)?;
            } else {
                queue.entries.from(0).for_each(|(key, entry)| backlog.found(key, entry.size as usize, entry.expires()));
            }
            let whole = |(key, stored)| if let Stored::Whole(message) = stored { Some((key, message)) } else { None };
            shards.restore(id, definition, backlog, page.into_iter().filter_map(whole).collect())?;
        }
        shards.restored(store.index.last_queue, std::mem::take(&mut store.accepted));
        Ok(())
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
