//! Stores of formats 1 and 2: a redb database, and in format 2 a file of the changes since its last commit.
//!
//! They are only ever read. redb writes while it recovers from a crash, so it is given an overlay that keeps those
//! writes in memory, and an interrupted or refused migration leaves the old files as they were.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use redb::{
    BackendError, Builder, CompactionMode, Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition,
};
use tenantry_core::Fingerprint;

use super::disk::{Disk, File, found};
use super::error::{Damage, Fault};
use super::manifest::FORMAT;
use super::record::{self, take};
use crate::engine::{Definition, QueueId};
use crate::message::Message;

pub(super) const DATABASE: &str = "broker.redb";
pub(super) const RECENT: &str = "recent";
const SLOT: usize = 16 << 10;
const SLOTS: usize = 64;
const PAGE: u64 = 4096;

/// `format`, and `commits`, which is the number of the latest commit.
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// Each queue's [`Definition`], as JSON.
const QUEUES: TableDefinition<QueueId, &[u8]> = TableDefinition::new("queues");
/// Each message's record, by queue and key.
const MESSAGES: TableDefinition<u128, &[u8]> = TableDefinition::new("messages");

pub(super) enum Item {
    Queue(QueueId, Definition),
    Message(QueueId, u64, Message),
}

impl<E: Into<redb::Error>> From<Unreadable<E>> for Fault {
    fn from(Unreadable(error): Unreadable<E>) -> Self {
        use io::ErrorKind::{InvalidData, UnexpectedEof};
        match error.into() {
            redb::Error::Io(error) if !matches!(error.kind(), InvalidData | UnexpectedEof) => Self::Io(error),
            error => ruined(error),
        }
    }
}

struct Unreadable<E>(E);

fn ruined(problem: impl ToString) -> Fault {
    Fault::Ruined(Damage::new(DATABASE, None, problem.to_string()))
}

/// Whether a broker of the last release has the database open.
pub(super) fn is_in_use(dir: &Path) -> bool {
    let open = || Builder::new().open_read_only(dir.join(DATABASE));
    matches!(catch_unwind(open), Ok(Err(redb::DatabaseError::DatabaseAlreadyOpen)))
}

/// A database that holds only the number of the present format. The last release refuses that by name, whereas it
/// would take a directory with no database for a new store, and start with no messages.
pub(super) fn stub() -> io::Result<Vec<u8>> {
    let overlay = Overlay::default();
    let write = || -> Result<(), redb::Error> {
        let mut database = Builder::new().create_with_backend(overlay.clone())?;
        let transaction = database.begin_write()?;
        transaction.open_table(META)?.insert("format", FORMAT)?;
        transaction.commit()?;
        database.compact(CompactionMode::Balanced)?;
        Ok(database.close()?)
    };
    write().map_err(io::Error::other)?;
    let pages = overlay.pages();
    pages.read(0, pages.length as usize)
}

pub(super) struct Legacy {
    database: Database,
    pub(super) format: u64,
    commits: u64,
}

impl Legacy {
    /// Opens and checks the database, if there is one.
    pub(super) fn open(disk: &dyn Disk) -> Result<Option<Self>, Fault> {
        let Some(file) = found(disk.open(DATABASE))? else { return Ok(None) };
        let length = file.len()?;
        if length == 0 {
            return Err(ruined("it is empty"));
        }
        let overlay = Overlay(Arc::new(Mutex::new(Pages { file: Some(file), length, ..Pages::default() })));
        let open = || -> Result<Self, redb::Error> {
            let mut builder = Builder::new();
            builder.set_cache_size(8 << 20).set_check_integrity_on_open(true).set_repair_callback(|session| {
                // redb reports this progress only when it gives up the last commit.
                if session.progress() == 0.3 {
                    tracing::warn!("the last commit in {DATABASE} is incomplete or damaged, and is left out");
                }
            });
            let database = builder.create_with_backend(overlay)?;
            let meta = database.begin_read()?.open_table(META)?;
            let number = |name| meta.get(name).map(|value| value.map_or(0, |value| value.value()));
            Ok(Self { format: number("format")?, commits: number("commits")?, database })
        };
        let opened = catch_unwind(AssertUnwindSafe(open)).map_err(|_| ruined("it cannot be read"))?;
        Ok(Some(opened.map_err(Unreadable)?))
    }

    /// The changes in `recent` by queue and key, each with its record unless it is a removal, and any damage there.
    pub(super) fn recent(&self, disk: &dyn Disk) -> io::Result<(Recent, Option<Damage>)> {
        if self.format == 1 {
            return Ok(Default::default());
        }
        let file = disk.read(RECENT)?.unwrap_or_default();
        let slots: Vec<_> = file.chunks(SLOT).map(|it| decode_slot(it).filter(|it| it.0 >= self.commits)).collect();
        let problem = if slots.iter().flatten().any(|(follows, _)| *follows > self.commits) {
            Some("it is newer than the database, so the changes between the two are lost")
        } else if file.len() != SLOT * SLOTS || !slots.is_sorted_by_key(Option::is_none) {
            Some("it is missing, cut or changed, so up to 256 of the last changes before the crash are lost")
        } else {
            None
        };
        // The eight bytes after a slot's digest give the commit that it follows.
        let next = file.chunks(SLOT).nth(slots.iter().flatten().count()).and_then(|slot| slot.get(32..40));
        if problem.is_none() && next == Some(&self.commits.to_le_bytes()) {
            tracing::warn!("the last batch in {RECENT} is incomplete or damaged, and is left out");
        }
        let mut changes = Recent::new();
        for (_, mut rest) in slots.into_iter().flatten() {
            while let Some((key, length)) = take(&mut rest).zip(take(&mut rest))
                && let Some(record) = rest.split_off(..u32::from_le_bytes(length) as usize)
            {
                changes.insert(u128::from_le_bytes(key), (!record.is_empty()).then(|| record.to_vec()));
            }
        }
        Ok((changes, problem.map(|problem| Damage::new(RECENT, None, problem))))
    }

    /// Gives `take` each queue, and then each message that outlives the process.
    pub(super) fn read(&self, recent: &Recent, mut take: impl FnMut(Item) -> io::Result<()>) -> Result<(), Fault> {
        let (transaction, mut queues) = (self.database.begin_read().map_err(Unreadable)?, Vec::new());
        for row in transaction.open_table(QUEUES).map_err(Unreadable)?.iter().map_err(Unreadable)? {
            let (id, json) = row.map_err(Unreadable)?;
            queues.push(id.value());
            take(Item::Queue(
                id.value(),
                serde_json::from_slice(json.value()).map_err(|_| ruined("a queue is garbled"))?,
            ))?;
        }
        let mut envelope = None;
        let mut message = |slot: u128, record: &[u8]| {
            let message = record::decode(record, &mut envelope).ok_or_else(|| ruined("a message is garbled"))?;
            let queue = (slot >> 64) as u64;
            if message.persistent && queues.binary_search(&queue).is_ok() {
                take(Item::Message(queue, slot as u64, message))?;
            }
            Ok::<_, Fault>(())
        };
        for row in transaction.open_table(MESSAGES).map_err(Unreadable)?.iter().map_err(Unreadable)? {
            let (slot, record) = row.map_err(Unreadable)?;
            if !recent.contains_key(&slot.value()) {
                message(slot.value(), record.value())?;
            }
        }
        recent.iter().try_for_each(|(slot, record)| record.as_ref().map_or(Ok(()), |record| message(*slot, record)))
    }
}

pub(super) type Recent = BTreeMap<u128, Option<Vec<u8>>>;

/// The commit that a slot of `recent` follows, and its changes, if it is whole.
fn decode_slot(slot: &[u8]) -> Option<(u64, &[u8])> {
    let mut rest = slot;
    let (digest, follows) = (Fingerprint(take(&mut rest)?), u64::from_le_bytes(take(&mut rest)?));
    let length = u32::from_le_bytes(take(&mut rest)?) as usize;
    let changes = rest.get(..length)?;
    (digest == Fingerprint::of(&slot[32..slot.len() - rest.len() + length])).then_some((follows, changes))
}

/// A file as redb sees it: the real one, under the pages that redb has written.
#[derive(Clone, Default)]
struct Overlay(Arc<Mutex<Pages>>);

#[derive(Default)]
struct Pages {
    file: Option<Box<dyn File>>,
    length: u64,
    written: BTreeMap<u64, Vec<u8>>,
}

impl Pages {
    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = self.file.as_ref().map_or(Ok(Vec::new()), |file| file.read(offset, length))?;
        bytes.resize(length, 0);
        let end = offset + length as u64;
        for (&start, page) in self.written.range(offset - offset % PAGE..end) {
            let (from, to) = (start.max(offset), end.min(start + PAGE));
            bytes[(from - offset) as usize..(to - offset) as usize]
                .copy_from_slice(&page[(from - start) as usize..(to - start) as usize]);
        }
        Ok(bytes)
    }
}

impl Overlay {
    fn pages(&self) -> MutexGuard<'_, Pages> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Overlay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(DATABASE)
    }
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.pages().length)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let pages = self.pages();
        if offset.saturating_add(out.len() as u64) > pages.length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        out.copy_from_slice(&pages.read(offset, out.len())?);
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.pages().length = length;
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let (mut pages, start) = (self.pages(), offset - offset % PAGE);
        let mut bytes = pages.read(start, ((offset + data.len() as u64).next_multiple_of(PAGE) - start) as usize)?;
        bytes[(offset - start) as usize..][..data.len()].copy_from_slice(data);
        let starts = (start..).step_by(PAGE as usize);
        pages.written.extend(starts.zip(bytes.chunks(PAGE as usize).map(<[u8]>::to_vec)));
        Ok(())
    }
}
