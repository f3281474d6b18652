//! The connections of one process to a service's store, wherever that is.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::postgres::Postgres;
use super::{Store, sqlite};
use crate::error::{Error, Result};
use crate::lock;

/// The most connections in use at once. A service has one more, for its changes.
const CAPACITY: usize = 12;
const PATIENCE: Duration = Duration::from_secs(8);

pub(crate) struct Pool {
    dir: PathBuf,
    /// Whether connections to SQLite are kept too. A command opens the file anew, and so sees one that was replaced.
    keeps_files: bool,
    is_shared: AtomicBool,
    connections: Mutex<Connections>,
    returned: Condvar,
}

#[derive(Default)]
struct Connections {
    idle: Vec<Box<dyn Store>>,
    lent: usize,
}

/// One of the pool's places, which is free again when this is dropped, also by a panic.
struct Loan<'a> {
    pool: &'a Pool,
    store: Option<Box<dyn Store>>,
}

impl Pool {
    pub(crate) fn new(dir: &Path, keeps_files: bool) -> Self {
        let (is_shared, connections, returned) = Default::default();
        Self { dir: dir.into(), keeps_files, is_shared, connections, returned }
    }

    /// Opens a connection that the pool does not count. The directory says each time where the store is.
    pub(crate) fn connect(&self) -> Result<Box<dyn Store>> {
        let Some(database) = Postgres::open_named(&self.dir)? else {
            return sqlite::open(&self.dir.join(sqlite::FILE));
        };
        self.is_shared.store(true, Relaxed);
        Ok(Box::new(database))
    }

    /// Whether the store was in PostgreSQL at the last connection.
    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }

    /// Runs `work` on a connection. One that has closed, as after a restart of the database, is replaced.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&dyn Store) -> Result<T>) -> Result<T> {
        let waited = self.returned.wait_timeout_while(lock(&self.connections), PATIENCE, |it| it.lent >= CAPACITY);
        let (mut connections, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        if waited.timed_out() {
            return Err(Error::StoreBusy);
        }
        connections.lent += 1;
        let mut loan = Loan { pool: self, store: connections.idle.pop() };
        drop(connections);
        let store = loan.store.take().filter(|store| store.is_usable()).map_or_else(|| self.connect(), Ok)?;
        work(&**loan.store.insert(store))
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let kept = self.store.take().filter(|it| (self.pool.keeps_files || it.is_shared()) && !it.in_transaction());
        let mut connections = lock(&self.pool.connections);
        connections.idle.extend(kept);
        connections.lent -= 1;
        // Waking takes a system call, which only a full pool needs.
        if connections.lent + 1 == CAPACITY {
            self.pool.returned.notify_all();
        }
    }
}
