//! The store as one SQLite file, which holds all of a service, keys included. Every commit is synced to disk.

mod group_keys;
mod nodes;
mod policies;
mod service;
mod tokens;

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use rusqlite::types::{FromSql, Type};
use rusqlite::{Connection, ErrorCode, OpenFlags, Params, Row};
use serde::de::DeserializeOwned;
use tenantry_node::files;

use super::{Store, Transaction, Transactions};
use crate::error::{Error, Result};

pub(crate) const FILE: &str = "authority.db";
/// SQLite's `application_id` for this kind of file, which is "Tnty" in ASCII.
const APPLICATION: u32 = 0x546e_7479;
/// The format of a store that has never held a policy or a token with groups, and that every release opens.
const FIRST_VERSION: u32 = 1;
const VERSION: u32 = 2;
const LOCK_TIMEOUT: Duration = Duration::from_secs(8);

const SCHEMA: &str = "
    CREATE TABLE meta (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
    CREATE TABLE mesh (id TEXT PRIMARY KEY, changed INTEGER NOT NULL, entry TEXT NOT NULL);
    CREATE INDEX mesh_by_change ON mesh (changed);
    CREATE TABLE sequences (sequence INTEGER PRIMARY KEY);
    CREATE TABLE tokens (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, digest TEXT NOT NULL UNIQUE, tenant TEXT, admits TEXT NOT NULL,
        uses INTEGER, expires INTEGER, created INTEGER NOT NULL
    );
    CREATE TABLE nodes (
        uid TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, agent TEXT NOT NULL, key TEXT NOT NULL UNIQUE,
        previous_key TEXT, token TEXT NOT NULL, hosts TEXT NOT NULL, replica INTEGER NOT NULL, leaf BLOB NOT NULL,
        enrolled INTEGER NOT NULL, not_before INTEGER NOT NULL, not_after INTEGER NOT NULL, revoked INTEGER,
        fetched INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX nodes_by_name ON nodes (tenant, agent);
    CREATE INDEX nodes_by_previous_key ON nodes (previous_key) WHERE previous_key IS NOT NULL;
    CREATE TABLE barred_names (
        tenant TEXT NOT NULL, agent TEXT NOT NULL, last_token INTEGER NOT NULL, PRIMARY KEY (tenant, agent)
    ) WITHOUT ROWID;
";

/// What a store of the first release lacks, each part with the name of a table that shows whether it is there.
const ADDITIONS: [(&str, &str); 2] = [("policies", policies::SCHEMA), ("group_keys", group_keys::SCHEMA)];

/// Opens the store in `dir`.
pub(crate) fn open(dir: &Path) -> Result<Box<dyn Store>> {
    let path = dir.join(FILE);
    Ok(Box::new(Sqlite::open(&path).map_err(|error| error.context(path.display()))?))
}

/// Makes a store in `dir`, and lets `fill` write its first content. It appears whole or not at all.
pub(crate) fn create(dir: &Path, fill: impl FnOnce(&dyn Store) -> Result<()>) -> Result<()> {
    install(dir, |path, _| {
        let store = Sqlite::connect(path)?;
        store.batch(&format!(
            "PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {FIRST_VERSION}; {SCHEMA}"
        ))?;
        ADDITIONS.iter().try_for_each(|(_, schema)| store.batch(schema))?;
        store.batch("PRAGMA journal_mode = WAL")?;
        fill(&store)
    })
}

/// Makes a store in `dir` out of a backup, and lets `amend` change it first. It appears whole or not at all.
pub(crate) fn restore(dir: &Path, from: &Path, amend: impl FnOnce(&dyn Store) -> Result<()>) -> Result<()> {
    let mut backup = File::open(from).map_err(files::cannot("read", from))?;
    install(dir, |path, mut file| {
        io::copy(&mut backup, &mut file).and_then(|_| file.sync_all()).map_err(files::cannot("copy", from))?;
        let store = Sqlite::open(path).and_then(|store| store.check_integrity().map(|()| store));
        amend(&store.map_err(|error| error.context(format!("{} is no whole backup", from.display())))?)
    })
}

/// Lets `fill` write a draft, and then renames that into place.
fn install(dir: &Path, fill: impl FnOnce(&Path, &File) -> Result<()>) -> Result<()> {
    files::create_directory(dir)?;
    let _lock = files::Lock::acquire(&dir.join(".init.lock"), LOCK_TIMEOUT)?;
    let (path, draft) = (dir.join(FILE), dir.join("authority.draft"));
    if path.exists() || dir.join("authority.db-wal").exists() {
        return Err(Error::ServiceExists { dir: dir.into() });
    }
    // An interrupted attempt may have left these behind.
    for leftover in ["authority.draft", "authority.draft-wal", "authority.draft-shm"] {
        let _ = fs::remove_file(dir.join(leftover));
    }
    // SQLite gives its -wal and -shm files the mode of this file, and when root runs it, the owner too.
    let file = OpenOptions::new().write(true).create_new(true).mode(files::SECRET).open(&draft);
    let file = file.map_err(files::cannot("create", &draft))?;
    let filled = files::adopt(&file, &path, files::SECRET).map_err(Error::from).and_then(|()| fill(&draft, &file));
    // Closing any descriptor of a file releases the process's SQLite locks on it, so this one is closed before
    // anyone can open the store.
    drop(file);
    filled.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    Ok(files::rename(&draft, &path)?)
}

struct Sqlite {
    connection: Connection,
    path: PathBuf,
    /// The inode that `path` had when it was opened.
    inode: u64,
}

impl Store for Sqlite {
    fn check_integrity(&self) -> Result<()> {
        match self.value::<String>("PRAGMA integrity_check(1)", [])? {
            Some(verdict) if verdict == "ok" => Ok(()),
            verdict => Err(Error::damaged(verdict.unwrap_or_default().replace('\n', " "))),
        }
    }

    fn check_attached(&self) -> Result<()> {
        match fs::metadata(&self.path) {
            Ok(file) if file.ino() == self.inode => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(files::cannot("read", &self.path)(error).into())
            }
            _ => Err(Error::StoreReplaced { path: self.path.clone() }),
        }
    }

    fn bar_first_release(&self) -> Result<()> {
        if self.value("PRAGMA user_version", [])? == Some(VERSION) {
            return Ok(());
        }
        self.batch(&format!("PRAGMA user_version = {VERSION}"))
    }

    fn copy_to(&self, to: &Path) -> Result<()> {
        self.run("VACUUM INTO ?", [to.to_str().ok_or(Error::BackupPathNotText)?]).map(drop)
    }
}

impl Transactions for Sqlite {
    fn begin(&self, transaction: Transaction) -> Result<()> {
        match transaction {
            Transaction::Exclusive => self.run("BEGIN IMMEDIATE", []).map(drop),
            Transaction::Nested => self.run("SAVEPOINT nested", []).map(drop),
        }
    }

    fn commit(&self, transaction: Transaction) -> Result<()> {
        match transaction {
            Transaction::Exclusive => self.run("COMMIT", []).map(drop),
            Transaction::Nested => self.run("RELEASE nested", []).map(drop),
        }
    }

    fn roll_back(&self, transaction: Transaction) -> Result<()> {
        match transaction {
            Transaction::Exclusive => self.run("ROLLBACK", []).map(drop),
            Transaction::Nested => self.run("ROLLBACK TO nested", []).and_then(|_| self.commit(transaction)),
        }
    }

    fn in_transaction(&self) -> bool {
        !self.connection.is_autocommit()
    }
}

impl Sqlite {
    fn open(path: &Path) -> Result<Self> {
        let store = Self::connect(path)?;
        if store.value::<u32>("PRAGMA application_id", [])? != Some(APPLICATION) {
            return Err(Error::damaged("it is empty, or not Tenantry's"));
        }
        match store.value("PRAGMA user_version", [])?.unwrap_or(0) {
            FIRST_VERSION..=VERSION => store.batch("PRAGMA journal_mode = WAL")?,
            found => return Err(Error::StoreVersion { found, supported: VERSION }),
        }
        for (table, schema) in ADDITIONS {
            let is_migrated = || store.exists("SELECT 1 FROM sqlite_schema WHERE name = ?", [table]);
            if !is_migrated()? {
                // Another process may have migrated it while this one waited for the lock.
                <dyn Store>::write(&store, || if is_migrated()? { Ok(()) } else { store.batch(schema) })?;
            }
        }
        Ok(store)
    }

    fn connect(path: &Path) -> Result<Self> {
        // SQLite would read a relative path that starts with `file:` as a URI.
        let path = std::path::absolute(path).map_err(files::cannot("find", path))?;
        let inode = fs::metadata(&path).map_err(files::cannot("read", &path))?.ino();
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let store = Self { connection: Connection::open_with_flags(&path, flags).map_err(failed)?, path, inode };
        store.connection.busy_timeout(LOCK_TIMEOUT).map_err(failed)?;
        store.connection.set_prepared_statement_cache_capacity(64);
        store.batch("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 4194304")?;
        // The undo log of a savepoint would otherwise spill to a temporary file.
        store.batch("PRAGMA temp_store = MEMORY")?;
        Ok(store)
    }

    fn batch(&self, sql: &str) -> Result<()> {
        self.connection.execute_batch(sql).map_err(failed)
    }

    /// Runs a statement, and returns how many rows it changed.
    fn run(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.connection.prepare_cached(sql).and_then(|mut statement| statement.execute(params)).map_err(failed)
    }

    fn rows<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.connection.prepare_cached(sql).and_then(|mut it| it.query_map(params, read)?.collect()).map_err(failed)
    }

    /// The first column of the only row, unless there is none or it is null.
    fn value<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        Ok(self.rows(sql, params, |row| row.get::<_, Option<T>>(0))?.pop().flatten())
    }

    fn exists(&self, sql: &str, params: impl Params) -> Result<bool> {
        self.connection.prepare_cached(sql).and_then(|mut statement| statement.exists(params)).map_err(failed)
    }
}

/// Parses a text column.
fn parsed<T: FromStr<Err = tenantry_core::Error>>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    row.get::<_, String>(column)?.parse().map_err(unreadable)
}

/// Decodes a JSON column.
fn decoded<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    tenantry_node::wire::from_json(column, row.get_ref(column)?.as_bytes()?).map_err(unreadable)
}

fn unreadable(error: tenantry_core::Error) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into())
}

fn failed(error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => Error::StoreBusy,
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => Error::damaged(error),
        Some(_) => Error::StoreFailed { cause: error.to_string() },
    }
}

#[cfg(test)]
mod tests {
    /// Before 3.51.3, a checkpoint that raced with another connection's write could corrupt a database in WAL mode
    /// (the "WAL-reset bug"). The service and the administration commands write from separate processes.
    #[test]
    fn sqlite_has_the_fix_for_the_wal_reset_bug() {
        assert!(rusqlite::version_number() >= 3_051_003, "SQLite is {}", rusqlite::version());
    }
}
