//! The SQLite file that holds all of a service, keys included. Every commit is synced to disk.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use rusqlite::types::{FromSql, Type};
use rusqlite::{Connection, ErrorCode, OpenFlags, Params, Row, ToSql};
use serde::de::DeserializeOwned;
use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::files;

pub(crate) const FILE: &str = "authority.db";
/// "Tnty".
const APPLICATION: u32 = 0x546e_7479;
const VERSION: u32 = 1;
const PATIENCE: Duration = Duration::from_secs(8);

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

pub(crate) struct Store(Connection);

impl Store {
    /// Makes a store in `dir` out of what `fill` leaves at the path it is given. It appears whole or not at all.
    pub(crate) fn install(dir: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        files::create_directory(dir)?;
        let _lock = files::Lock::acquire(&dir.join(".init.lock"), PATIENCE)?;
        let (path, draft) = (dir.join(FILE), dir.join("authority.draft"));
        if path.exists() || dir.join("authority.db-wal").exists() {
            let message =
                format!("{} already holds a service, which is left as it is; use a new directory", dir.display());
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        // What an interrupted attempt left.
        for leftover in ["authority.draft", "authority.draft-wal", "authority.draft-shm"] {
            let _ = fs::remove_file(dir.join(leftover));
        }
        create_secret(&draft)?;
        fill(&draft).inspect_err(|_| drop(fs::remove_file(&draft)))?;
        files::rename(&draft, &path)
    }

    /// Lays the tables out in an empty file.
    pub(crate) fn format(path: &Path) -> Result<Self> {
        let store = Self::connect(path)?;
        store.batch(&format!("PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {VERSION}; {SCHEMA}"))?;
        store.batch("PRAGMA journal_mode = WAL")?;
        Ok(store)
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open = || {
            let store = Self::connect(path)?;
            if store.value::<u32>("PRAGMA application_id", [])? != Some(APPLICATION) {
                return Err(damaged("it is empty, or not Tenantry's"));
            }
            match store.value("PRAGMA user_version", [])?.unwrap_or(0) {
                VERSION => store.batch("PRAGMA journal_mode = WAL").map(|()| store),
                other => Err(ErrorKind::UnsupportedVersion.because(format!(
                    "it has format version {other}, and this release reads {VERSION}; upgrade Tenantry"
                ))),
            }
        };
        open().map_err(|error| error.context(path.display()))
    }

    fn connect(path: &Path) -> Result<Self> {
        // An absolute path is never taken for a `file:` URI.
        let path = std::path::absolute(path).map_err(files::cannot("find", path))?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let store = Self(Connection::open_with_flags(path, flags).map_err(failed)?);
        store.0.busy_timeout(PATIENCE).map_err(failed)?;
        store.0.set_prepared_statement_cache_capacity(64);
        store.batch("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 4194304")?;
        // What undoes one step of a batch would otherwise spill to a temporary file.
        store.batch("PRAGMA temp_store = MEMORY")?;
        Ok(store)
    }

    /// Reads every page and index.
    pub(crate) fn check(&self) -> Result<()> {
        match self.value::<String>("PRAGMA integrity_check(1)", [])? {
            Some(verdict) if verdict == "ok" => Ok(()),
            verdict => Err(damaged(&verdict.unwrap_or_default().replace('\n', " "))),
        }
    }

    /// Runs `work` as one durable transaction, which other writers wait for.
    pub(crate) fn write<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enclose("BEGIN IMMEDIATE", "COMMIT", &["ROLLBACK"], work)
    }

    /// Runs `work` on one state of the store. Within a transaction, a failure undoes only `work`.
    pub(crate) fn step<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enclose("SAVEPOINT step", "RELEASE step", &["ROLLBACK TO step", "RELEASE step"], work)
    }

    /// Whether a transaction is open. SQLite ends one by itself on some errors, such as a full disk.
    pub(crate) fn in_transaction(&self) -> bool {
        !self.0.is_autocommit()
    }

    fn enclose<T>(&self, begin: &str, end: &str, undo: &[&str], work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.run(begin, [])?;
        let outcome = work().and_then(|value| self.run(end, []).map(|_| value));
        if outcome.is_err() && self.in_transaction() {
            undo.iter().try_for_each(|sql| self.run(sql, []).map(drop))?;
        }
        outcome
    }

    fn batch(&self, sql: &str) -> Result<()> {
        self.0.execute_batch(sql).map_err(failed)
    }

    /// Runs a statement, and returns how many rows it changed.
    pub(crate) fn run(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.0.prepare_cached(sql).and_then(|mut statement| statement.execute(params)).map_err(failed)
    }

    pub(crate) fn rows<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.0.prepare_cached(sql).and_then(|mut it| it.query_map(params, read)?.collect()).map_err(failed)
    }

    /// The first column of the only row, unless there is none or it is null.
    pub(crate) fn value<T: FromSql>(&self, sql: &str, params: impl Params) -> Result<Option<T>> {
        Ok(self.rows(sql, params, |row| row.get::<_, Option<T>>(0))?.pop().flatten())
    }

    pub(crate) fn get<T: FromSql>(&self, name: &str) -> Result<T> {
        let value = self.value("SELECT value FROM meta WHERE name = ?", [name])?;
        value.ok_or_else(|| damaged(&format!("its {name} is missing")))
    }

    pub(crate) fn set(&self, name: &str, value: impl ToSql) -> Result<()> {
        self.run("REPLACE INTO meta VALUES (?, ?)", (name, value)).map(drop)
    }
}

/// Creates an empty file that only its owner can read. SQLite gives its side files the same mode.
pub(crate) fn create_secret(path: &Path) -> Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(files::SECRET).open(path);
    file.map(drop).map_err(files::cannot("create", path))
}

/// Parses a text column.
pub(crate) fn parsed<T: FromStr<Err = Error>>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    row.get::<_, String>(column)?.parse().map_err(unreadable)
}

/// Decodes a JSON column.
pub(crate) fn decoded<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    tenantry_node::wire::from_json(column, row.get_ref(column)?.as_bytes()?).map_err(unreadable)
}

fn unreadable(error: Error) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into())
}

pub(crate) fn damaged(detail: &str) -> Error {
    ErrorKind::Io.because(format!("the store is damaged ({detail}); restore a backup into a new directory"))
}

fn failed(error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
            ErrorKind::Unavailable.because("another process holds the store; try again")
        }
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => damaged(&error.to_string()),
        Some(_) => ErrorKind::Io.because(format!("the store failed: {error}; check its free space and permissions")),
    }
}
