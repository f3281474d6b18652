//! The store as one SQLite file. Every commit is synced to disk.

mod checksums;
mod schema;

use std::cell::Cell;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::functions::FunctionFlags;
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{ErrorCode, OpenFlags, ToSql, params_from_iter};
use tenantry_node::files;

use super::sql::{Database, Row, TABLES, Value, values};
use super::{Connection, Store, Transaction, postgres};
use crate::error::{Error, Result};

pub(crate) const FILE: &str = "authority.db";
/// SQLite's `application_id` for this kind of file, which is "Tnty" in ASCII.
const APPLICATION: u64 = 0x546e_7479;
/// The format that the first release opens.
const FIRST_VERSION: u64 = 1;
/// The same tables, once they hold a policy or a group, which that release would ignore.
const WITH_POLICIES: u64 = 2;
/// Rows have checksums.
const VERSION: u64 = 3;
const LOCK_TIMEOUT: Duration = Duration::from_secs(8);

/// Opens the store in this file.
pub(crate) fn open(path: &Path) -> Result<Box<dyn Store>> {
    Ok(Box::new(Sqlite::open(path).map_err(|error| error.context(path.display()))?))
}

/// An empty store in the empty file at `path`, or in memory.
pub(crate) fn empty(path: Option<&Path>) -> Result<Box<dyn Store>> {
    let store = Sqlite::connect(path)?;
    store.batch(&format!("PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {FIRST_VERSION}"))?;
    store.batch(&format!("BEGIN; {} {} COMMIT", schema::FIRST, schema::ADDITIONS.map(|(_, sql)| sql).concat()))?;
    store.upgrade()?;
    Ok(Box::new(store))
}

/// Lets `fill` write a draft, and then renames that to `path`. The store appears whole or not at all.
pub(crate) fn install(path: &Path, draft: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    // An interrupted attempt may have left a draft behind.
    remove(draft)?;
    // SQLite gives its -wal and -shm files the mode of this file, and when root runs it, the owner too.
    let file = OpenOptions::new().write(true).create_new(true).mode(files::SECRET).open(draft);
    let file = file.map_err(files::cannot("create", draft))?;
    let filled = fill(&file).and_then(|()| Ok(file.sync_all().map_err(files::cannot("write", path))?));
    // Closing any descriptor of a file releases the process's SQLite locks on it, so this one is closed before
    // anyone can open the store.
    drop(file);
    filled.and_then(|()| Ok(files::rename(draft, path)?)).inspect_err(|_| drop(remove(draft)))
}

/// Deletes a store's file, and those that SQLite keeps beside it.
pub(crate) fn remove(path: &Path) -> Result<()> {
    for suffix in ["", "-wal", "-shm"] {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        match fs::remove_file(&name) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(files::cannot("delete", path)(error).into());
            }
            _ => {}
        }
    }
    Ok(())
}

struct Sqlite {
    connection: rusqlite::Connection,
    /// The file, with the inode that it had when it was opened.
    file: Option<(PathBuf, u64)>,
    /// The file whose existence says that the service has moved to PostgreSQL.
    forwarding: Option<PathBuf>,
    keeps_checksums: Cell<bool>,
}

impl Connection for Sqlite {
    fn begin(&self, transaction: Transaction) -> Result<()> {
        if transaction == Transaction::Nested {
            return self.run("SAVEPOINT nested", &[]).map(drop);
        }
        self.run("BEGIN IMMEDIATE", &[])?;
        // Another process may have upgraded the store at any time. Triggers that a transaction made would end with it.
        if !self.keeps_checksums.get() && self.is_current()? {
            self.batch(&format!("COMMIT; {}", checksums::triggers()))?;
            self.keeps_checksums.set(true);
            return self.begin(transaction);
        }
        Ok(())
    }

    fn commit(&self, transaction: Transaction) -> Result<()> {
        self.run(if transaction == Transaction::Nested { "RELEASE nested" } else { "COMMIT" }, &[]).map(drop)
    }

    fn roll_back(&self, transaction: Transaction) -> Result<()> {
        match transaction {
            Transaction::Nested => self.run("ROLLBACK TO nested", &[]).and_then(|_| self.commit(transaction)),
            _ => self.run("ROLLBACK", &[]).map(drop),
        }
    }

    fn in_transaction(&self) -> bool {
        !self.connection.is_autocommit()
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn is_usable(&self) -> bool {
        !self.forwarding.as_ref().is_some_and(|file| file.exists())
    }

    fn check_integrity(&self) -> Result<()> {
        match self.rows("PRAGMA integrity_check(1)", &[], |row| row.text("integrity_check").map(String::from))?.pop() {
            Some(verdict) if verdict == "ok" => {}
            verdict => return Err(Error::damaged(verdict.unwrap_or_default().replace('\n', " "))),
        }
        let is_current = self.is_current()?;
        TABLES.iter().try_for_each(|table| {
            let statement = self.connection.prepare(&format!("SELECT * FROM {}", table.name)).map_err(failed)?;
            let checksum = is_current.then(|| format!("{}_checksum", table.name));
            if statement.column_names().ne(table.columns().map(String::from).chain(checksum)) {
                return Err(Error::damaged(format!(
                    "the table {} does not have the columns of its format",
                    table.name
                )));
            }
            self.scan(&format!("SELECT * FROM {}", table.name), &[], &mut |_| Ok(is_current))
        })
    }

    fn check_attached(&self) -> Result<()> {
        let Some((path, inode)) = &self.file else { return Ok(()) };
        match fs::metadata(path) {
            _ if !self.is_usable() => Err(Error::StoreMoved),
            Ok(file) if file.ino() == *inode => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(files::cannot("read", path)(error).into()),
            _ => Err(Error::StoreReplaced { path: path.clone() }),
        }
    }

    fn bar_first_release(&self) -> Result<()> {
        if self.version()? >= WITH_POLICIES {
            Ok(())
        } else {
            self.batch(&format!("PRAGMA user_version = {WITH_POLICIES}"))
        }
    }

    fn is_current(&self) -> Result<bool> {
        Ok(self.version()? == VERSION)
    }

    fn upgrade(&self) -> Result<()> {
        let migration = format!("{} PRAGMA user_version = {VERSION}", checksums::migration());
        self.migrate(|| self.is_current(), &migration)
    }

    fn erase_deleted(&self) -> Result<()> {
        self.batch("VACUUM")?;
        match self.rows("PRAGMA wal_checkpoint(TRUNCATE)", &[], |row| row.number("busy"))?[..] {
            [0] => Ok(()),
            _ => Err(Error::StoreBusy),
        }
    }

    fn copy_to(&self, to: &Path) -> Result<()> {
        self.run("VACUUM INTO ?1", values![to.to_str().ok_or(Error::BackupPathNotText)?]).map(drop)
    }
}

impl Database for Sqlite {
    const ROW_LOCKS: [&'static str; 2] = ["", ""];

    fn run(&self, sql: &str, params: &[Value<'_>]) -> Result<usize> {
        self.connection.prepare_cached(sql).and_then(|mut it| it.execute(params_from_iter(params))).map_err(failed)
    }

    fn scan(&self, sql: &str, params: &[Value<'_>], take: &mut dyn FnMut(&dyn Row) -> Result<bool>) -> Result<()> {
        let mut statement = self.connection.prepare_cached(sql).map_err(failed)?;
        let mut rows = statement.query(params_from_iter(params)).map_err(failed)?;
        while let Some(row) = rows.next().map_err(failed)? {
            checksums::verify(row)?;
            if !take(row)? {
                break;
            }
        }
        Ok(())
    }

    fn lock(&self, _: &str) -> Result<()> {
        Ok(())
    }
}

impl Sqlite {
    fn open(path: &Path) -> Result<Self> {
        let store = Self::connect(Some(path))?;
        if store.rows("PRAGMA application_id", &[], |row| row.number("application_id"))? != [APPLICATION] {
            return Err(Error::damaged("it is empty, or not Tenantry's"));
        }
        match store.version()? {
            FIRST_VERSION..=VERSION => store.batch("PRAGMA journal_mode = WAL")?,
            found => return Err(Error::StoreVersion { found, supported: VERSION }),
        }
        for (table, sql) in schema::ADDITIONS {
            store.migrate(|| store.exists("SELECT 1 FROM sqlite_schema WHERE name = ?1", values![table]), sql)?;
        }
        Ok(store)
    }

    fn connect(path: Option<&Path>) -> Result<Self> {
        // SQLite would read a relative path that starts with `file:` as a URI.
        let path = path.map(|path| std::path::absolute(path).map_err(files::cannot("find", path))).transpose()?;
        let file =
            path.map(|path| fs::metadata(&path).map_err(files::cannot("read", &path)).map(|it| (path, it.ino())));
        let file = file.transpose()?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let name = file.as_ref().map_or(Path::new(":memory:"), |(path, _)| path);
        let connection = rusqlite::Connection::open_with_flags(name, flags).map_err(failed)?;
        connection.busy_timeout(LOCK_TIMEOUT).map_err(failed)?;
        connection.set_prepared_statement_cache_capacity(64);
        checksums::define_function(&connection).map_err(failed)?;
        let greatest = |call: &mut rusqlite::functions::Context<'_>| Ok(call.get::<Option<i64>>(0)?.max(call.get(1)?));
        connection
            .create_scalar_function("greatest", 2, FunctionFlags::SQLITE_DETERMINISTIC, greatest)
            .map_err(failed)?;

        let forwarding = name.ends_with(FILE).then(|| name.with_file_name(postgres::FILE));
        let store = Self { connection, file, forwarding, keeps_checksums: false.into() };
        store.batch("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 4194304")?;
        // The undo log of a savepoint would otherwise spill to a temporary file.
        store.batch("PRAGMA temp_store = MEMORY")?;
        Ok(store)
    }

    fn migrate(&self, is_migrated: impl Fn() -> Result<bool>, sql: &str) -> Result<()> {
        if is_migrated()? {
            return Ok(());
        }
        // Another process may have migrated the store while this one waited for the lock.
        <dyn Store>::write(self, || if is_migrated()? { Ok(()) } else { self.batch(sql) })
    }

    fn version(&self) -> Result<u64> {
        Ok(self.rows("PRAGMA user_version", &[], |row| row.number("user_version"))?.pop().unwrap_or(0))
    }

    fn batch(&self, sql: &str) -> Result<()> {
        self.connection.execute_batch(sql).map_err(failed)
    }
}

impl ToSql for Value<'_> {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        let value = match self {
            Self::Integer(number) => number.map_or(ValueRef::Null, ValueRef::Integer),
            Self::Text(text) => text.as_deref().map_or(ValueRef::Null, ValueRef::from),
            Self::Blob(bytes) => ValueRef::Blob(bytes),
        };
        value.to_sql(assign)
    }
}

impl Row for rusqlite::Row<'_> {
    fn get(&self, column: &str) -> Result<Value<'_>> {
        match self.get_ref(column).map_err(failed)? {
            ValueRef::Null => Ok(Value::Integer(None)),
            ValueRef::Integer(number) => Ok(Value::Integer(Some(number))),
            ValueRef::Text(text) => str::from_utf8(text).map(Value::from).map_err(Error::damaged),
            ValueRef::Blob(bytes) => Ok(bytes.into()),
            ValueRef::Real(_) => Err(Error::damaged(format!("the column '{column}' holds a fraction"))),
        }
    }
}

fn failed(error: rusqlite::Error) -> Error {
    let is_checksum =
        error.sqlite_error().is_some_and(|it| it.extended_code.get() == rusqlite::ffi::SQLITE_CONSTRAINT_TRIGGER);
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => Error::StoreBusy,
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => Error::damaged(error),
        Some(_) if is_checksum => Error::damaged(error),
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
