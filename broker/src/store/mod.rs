//! The data directory: a redb file, and the latest small batches beside it, written by one thread.

mod recent;
mod record;
mod writer;

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use recent::Recent;
use redb::{Builder, Database, ReadableDatabase, ReadableTable, TableDefinition};
use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::files;

pub(crate) use writer::Writer;

use crate::engine::{Backlog, Definition, Engine, Load, Op, Page, QueueId};

/// The format of a database that holds everything, as it does after a clean stop.
const WHOLE: u64 = 1;
/// The same, but changes since its last commit may be in the file of recent ones.
const FOLLOWED: u64 = 2;
const FILE: &str = "broker.redb";
/// Space that is given up when the disk fills, so that consumers can still remove messages.
const RESERVE: &str = "reserve";
const CACHE: usize = 32 << 20;

/// `format`, and `commits`, which tells whether a commit that reported an error landed after all.
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// Each queue's [`Definition`], as JSON.
const QUEUES: TableDefinition<QueueId, &[u8]> = TableDefinition::new("queues");
/// Each message's record, by queue and key.
const MESSAGES: TableDefinition<u128, &[u8]> = TableDefinition::new("messages");

type Outcome<T> = Result<T, redb::Error>;

fn slot(queue: QueueId, key: u64) -> u128 {
    u128::from(queue) << 64 | u128::from(key)
}

fn damaged(what: &str) -> redb::Error {
    redb::Error::Corrupted(format!("{what} cannot be read"))
}

fn is_full(error: &redb::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error, redb::Error::Io(error) if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge))
}

pub(crate) struct Store {
    dir: PathBuf,
    /// `None` after an error, until it is opened again.
    database: Option<Database>,
    commits: u64,
    format: u64,
    recent: Recent,
    /// Where more recent changes go, once the format says so. There is none while the disk is full.
    recent_file: Option<File>,
    _lock: File,
}

impl Store {
    /// Opens or makes a data directory, checks all of it, and gives its queues to `engine`.
    pub(crate) fn open(dir: &Path, engine: &mut Engine) -> Result<Self> {
        files::create_directory(dir)?;
        let lock = File::create(dir.join("lock")).map_err(files::cannot("write in", dir))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => ErrorKind::Unavailable.because(format!(
                "another broker is using {}; stop it, or give this one its own --data",
                dir.display()
            )),
            TryLockError::Error(error) => files::cannot("lock", dir)(error),
        })?;
        let (database, recent, recent_file) = Default::default();
        let mut store = Self { dir: dir.into(), database, commits: 0, format: WHOLE, recent, recent_file, _lock: lock };
        store.give_up_reserve();
        if !dir.join(FILE).exists() {
            store.create()?;
        }
        store.reread().map_err(|error| store.explain(&error))?;
        match store.format {
            WHOLE => {}
            FOLLOWED => store.replay()?,
            other => {
                let message = format!("has format {other}, and this release reads up to {FOLLOWED}; upgrade");
                return Err(ErrorKind::UnsupportedVersion.because(format!("{} {message}", dir.display())));
            }
        }
        for (id, (definition, backlog)) in store.recover().map_err(|error| store.explain(&error))? {
            engine.restore(id, definition, backlog)?;
        }
        Ok(store)
    }

    /// The file gets its name only once it is whole, so that an empty one is always damage.
    fn create(&self) -> Result<()> {
        let draft = self.dir.join("draft.redb");
        let write = || -> Outcome<()> {
            File::create(&draft)?.set_permissions(fs::Permissions::from_mode(files::SECRET))?;
            let database = Database::create(&draft)?;
            let transaction = database.begin_write()?;
            transaction.open_table(META)?.insert("format", WHOLE)?;
            transaction.open_table(QUEUES)?;
            transaction.open_table(MESSAGES)?;
            transaction.commit()?;
            Ok(database.close()?)
        };
        write().map_err(|error| self.explain(&error))?;
        files::rename(&draft, &self.dir.join(FILE))
    }

    fn explain(&self, error: &redb::Error) -> Error {
        use io::ErrorKind::{InvalidData, UnexpectedEof};
        let remedy = match error {
            _ if is_full(error) => "make room on its disk",
            redb::Error::Io(error) if !matches!(error.kind(), InvalidData | UnexpectedEof) => {
                "check the file and its disk"
            }
            _ => "it is damaged: restore it from a backup, or move it away to start with no messages",
        };
        ErrorKind::Io.because(format!("cannot use the store {} ({error}); {remedy}", self.dir.join(FILE).display()))
    }

    fn database(&mut self) -> Outcome<&mut Database> {
        let database = match self.database.take() {
            Some(database) => database,
            None => Builder::new().set_cache_size(CACHE).set_check_integrity_on_open(true).open(self.dir.join(FILE))?,
        };
        Ok(self.database.insert(database))
    }

    fn meta(&mut self, name: &str) -> Outcome<u64> {
        Ok(self.database()?.begin_read()?.open_table(META)?.get(name)?.map_or(0, |value| value.value()))
    }

    /// Takes up the state that the database has on disk, which after an error may be before a commit or after it.
    fn reread(&mut self) -> Outcome<()> {
        let (commits, format) = (self.meta("commits")?, self.meta("format")?);
        if commits != self.commits {
            self.recent = Recent::default();
        }
        (self.commits, self.format) = (commits, format);
        Ok(())
    }

    /// Commits the recent changes that a crash left.
    fn replay(&mut self) -> Result<()> {
        self.recent = Recent::read(&self.dir, self.commits).map_err(|error| {
            ErrorKind::Io.because(format!(
                "cannot use {} ({error}); it is damaged: restore the whole folder from a backup, or give up the last \
                 changes before the crash by putting {} zero bytes in its place",
                self.dir.join(recent::FILE).display(),
                recent::SIZE
            ))
        })?;
        self.commit(&[]).map_err(|error| self.explain(&error))
    }

    /// Sums up each lasting queue, and removes the messages that were on disk only for want of memory.
    fn recover(&mut self) -> Outcome<BTreeMap<QueueId, (Definition, Backlog)>> {
        let (mut queues, mut envelope, mut any_passing) = (BTreeMap::new(), None, false);
        {
            let transaction = self.database()?.begin_read()?;
            for row in transaction.open_table(QUEUES)?.iter()? {
                let (id, json) = row?;
                let definition = serde_json::from_slice(json.value()).map_err(|_| damaged("a queue"))?;
                queues.insert(id.value(), (definition, Backlog::default()));
            }
            for row in transaction.open_table(MESSAGES)?.iter()? {
                let (slot, bytes) = row?;
                let message = record::decode(bytes.value(), &mut envelope).ok_or_else(|| damaged("a message"))?;
                match queues.get_mut(&((slot.value() >> 64) as u64)).filter(|_| message.persistent) {
                    Some((_, backlog)) => backlog.found(slot.value() as u64, &message),
                    None => any_passing = true,
                }
            }
        }
        if any_passing {
            let transaction = self.database()?.begin_write()?;
            transaction.open_table(MESSAGES)?.retain(|slot, bytes| {
                queues.contains_key(&((slot >> 64) as u64))
                    && record::decode(bytes, &mut envelope).is_none_or(|message| message.persistent)
            })?;
            transaction.commit()?;
        }
        Ok(queues)
    }

    /// Returns once the changes are synced, in the quickest place. Loads see them only after a commit.
    fn write(&mut self, ops: &[Op]) -> Outcome<()> {
        match self.recent_file.as_ref().filter(|_| self.format == FOLLOWED) {
            Some(file) if self.recent.append(file, self.commits, ops)? => Ok(()),
            _ => self.commit(ops),
        }
    }

    /// Returns once the recent changes and these are synced in the database.
    fn commit(&mut self, ops: &[Op]) -> Outcome<()> {
        let (number, format) = (self.commits + 1, if self.recent_file.is_some() { FOLLOWED } else { WHOLE });
        let transaction = self.database()?.begin_write()?;
        {
            let (mut messages, mut bytes) = (transaction.open_table(MESSAGES)?, Vec::new());
            for (slot, record) in self.recent.changes() {
                match record {
                    Some(record) => messages.insert(slot, record)?,
                    None => messages.remove(slot)?,
                };
            }
            for op in ops {
                match op {
                    Op::Put { queue, key, message, .. } => {
                        record::encode(message, &mut bytes);
                        messages.insert(slot(*queue, *key), bytes.as_slice())?;
                    }
                    Op::Delete { queue, key, .. } => _ = messages.remove(slot(*queue, *key))?,
                    Op::Define(queue, definition) => {
                        let json = serde_json::to_vec(definition).map_err(io::Error::from)?;
                        transaction.open_table(QUEUES)?.insert(queue, json.as_slice())?;
                    }
                    Op::Drop(queue) => {
                        transaction.open_table(QUEUES)?.remove(queue)?;
                        messages.retain_in(slot(*queue, 0)..=slot(*queue, u64::MAX), |_, _| false)?;
                    }
                }
            }
            let mut meta = transaction.open_table(META)?;
            meta.insert("commits", number)?;
            meta.insert("format", format)?;
        }
        transaction.commit()?;
        (self.commits, self.format, self.recent) = (number, format, Recent::default());
        Ok(())
    }

    fn load(&mut self, load: &Load) -> Outcome<Page> {
        let messages = self.database()?.begin_read()?.open_table(MESSAGES)?;
        let (mut page, mut bytes, mut envelope) = (Page::new(), 0, None);
        for row in messages.range(slot(load.queue, load.keys.start)..slot(load.queue, load.keys.end))? {
            let (slot, record) = row?;
            let message = record::decode(record.value(), &mut envelope).ok_or_else(|| damaged("a message"))?;
            bytes += message.size();
            page.push((slot.value() as u64, message.into()));
            if bytes >= load.budget {
                break;
            }
        }
        Ok(page)
    }

    fn give_up_reserve(&self) {
        _ = fs::remove_file(self.dir.join(RESERVE));
    }
}
