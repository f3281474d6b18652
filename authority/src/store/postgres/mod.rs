//! The store in PostgreSQL, which several servers share.
//!
//! Changes to the service take turns under one advisory lock. Issuing does not take that lock: it holds only the row of
//! its token, the row of its node and a lock on the node's name, and a revocation waits for those.

mod address;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::TryStreamExt;
use tenantry_core::{Fingerprint, Uid};
use tokio::runtime::{Builder, Runtime};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

pub(crate) use self::address::{Address, FILE};
use super::sql::{Database, Row, Value, values};
use super::{Connection, Store, Transaction, copy, sqlite};
use crate::error::{Error, Result};

const VERSION: u64 = 1;
/// The longest wait for any one answer of the database.
const PATIENCE: Duration = Duration::from_secs(20);
/// The name of the lock under which changes take turns. It is no agent's name, which has a slash.
const CHANGES: &str = "changes";

/// A commit is acknowledged only once it is on disk, and a server that freezes loses its locks.
const SESSION: &str = "
    SET search_path = tenantry; SET lock_timeout = '8s'; SET idle_in_transaction_session_timeout = '15s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

/// The thread that drives every connection. Callers wait for it, whether or not they run in a runtime of their own.
static DRIVER: LazyLock<Result<Runtime>> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("tenantry-postgres").enable_all().build().map_err(Error::cannot_start)
});

/// One connection.
pub(crate) struct Postgres {
    client: Client,
    /// The hosts, for errors.
    place: String,
    statements: RefCell<HashMap<String, Statement>>,
    /// How many transactions and savepoints are open.
    depth: Cell<usize>,
    /// Whether a statement has failed since the last rollback. PostgreSQL would turn a commit into a rollback then.
    aborted: Cell<bool>,
    /// Whether an answer failed to come, so that the state of the connection is unknown.
    stalled: Cell<bool>,
    /// The file that named the database, with the inode that it had then.
    named_by: Option<(PathBuf, Option<u64>)>,
}

fn inode(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|file| file.ino())
}

fn lock_key(name: &str) -> Value<'static> {
    let [a, b, c, d, e, f, g, h, ..] = Fingerprint::of(name.as_bytes()).0;
    Value::Integer(Some(i64::from_be_bytes([a, b, c, d, e, f, g, h])))
}

/// Waits for an answer of the database at `place`. The outer error says that none came in time.
fn wait<T>(place: &str, answer: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<Result<T>> {
    let _context = DRIVER.as_ref().map_err(Clone::clone)?.enter();
    // A task of the caller's runtime that has used up its turn would otherwise never be woken here.
    let answer = futures_executor::block_on(tokio::task::unconstrained(tokio::time::timeout(PATIENCE, answer)));
    let silent = |_| Error::DatabaseUnreachable { place: place.into(), cause: "it does not answer".into() };
    Ok(answer.map_err(silent)?.map_err(|error| failed(place, &error)))
}

fn failed(place: &str, error: &tokio_postgres::Error) -> Error {
    let place = place.to_owned();
    let Some(refusal) = error.as_db_error() else {
        let cause = std::error::Error::source(error).map_or_else(
            || error.to_string(),
            |cause| {
                let refusal = cause.downcast_ref().and_then(tenantry_node::tls::refusal);
                refusal.map_or_else(|| format!("{error}: {cause}"), |refusal| format!("{refusal}; check sslrootcert"))
            },
        );
        return Error::DatabaseUnreachable { place, cause };
    };
    // The detail of an error may quote a row, so only the message is kept.
    let cause = refusal.message().escape_debug().to_string().replace("\\\"", "\"");
    match *refusal.code() {
        SqlState::UNIQUE_VIOLATION | SqlState::T_R_DEADLOCK_DETECTED | SqlState::T_R_SERIALIZATION_FAILURE => {
            Error::Conflict
        }
        SqlState::LOCK_NOT_AVAILABLE => Error::StoreBusy,
        SqlState::DATA_CORRUPTED | SqlState::INDEX_CORRUPTED => Error::damaged(cause),
        SqlState::UNDEFINED_TABLE => Error::DatabaseEmpty { place },
        SqlState::DUPLICATE_SCHEMA => Error::DatabaseInUse { place },
        SqlState::ADMIN_SHUTDOWN | SqlState::CRASH_SHUTDOWN | SqlState::CANNOT_CONNECT_NOW => {
            Error::DatabaseUnreachable { place, cause }
        }
        _ => Error::DatabaseRefused { place, cause },
    }
}

impl Postgres {
    fn connect(address: &Address) -> Result<Self> {
        let ((config, check), place) = (address.config()?, address.to_string());
        let (client, connection) = wait(&place, config.connect(MakeRustlsConnect::new(address.tls(check)?)))??;
        DRIVER.as_ref().map_err(Clone::clone)?.spawn(connection);
        let (statements, depth, aborted, stalled) = Default::default();
        let database = Self { client, place, statements, depth, aborted, stalled, named_by: None };
        database.batch(SESSION).map(|()| database)
    }

    /// Connects to a database that holds a service.
    pub(crate) fn open(address: &Address) -> Result<Self> {
        let database = Self::connect(address)?;
        match database.number("SELECT version AS value FROM format", &[])?.unwrap_or(0) {
            VERSION => Ok(database),
            found => Err(Error::StoreVersion { found, supported: VERSION }.context(&database.place)),
        }
    }

    /// Connects to the database that `dir` names, if it names one. The connection serves until it names another.
    pub(crate) fn open_named(dir: &Path) -> Result<Option<Self>> {
        let named_by = Some((dir.join(FILE), inode(&dir.join(FILE))));
        Address::read(dir)?.map(|address| Ok(Self { named_by, ..Self::open(&address)? })).transpose()
    }

    /// Whether both lead to one database, and not to two copies. Only then does a lock of the one hold off the other.
    pub(crate) fn is_same_database(&self, other: &Self) -> Result<bool> {
        let name = Uid::random()?.to_string();
        let is_held = || other.exists("SELECT 1 WHERE NOT pg_try_advisory_xact_lock(?1)", &[lock_key(&name)]);
        <dyn Store>::atomically(self, || self.lock(&name).and_then(|()| is_held()))
    }

    fn is_open(&self) -> bool {
        !self.stalled.get() && !self.client.is_closed()
    }

    /// Connects to a database that holds no service.
    pub(crate) fn open_empty(address: &Address) -> Result<Self> {
        let database = Self::connect(address)?;
        if database.exists("SELECT 1 FROM pg_namespace WHERE nspname = 'tenantry'", &[])? {
            return Err(Error::DatabaseInUse { place: database.place });
        }
        Ok(database)
    }

    /// Copies `source` into the empty database, and makes `dir` point there. A failure leaves both as they were.
    pub(crate) fn take_over(
        &self,
        source: &dyn Store,
        address: &Address,
        dir: &Path,
        service: Fingerprint,
    ) -> Result<()> {
        <dyn Store>::write(self, || {
            self.batch(include_str!("schema.sql"))?;
            self.run("INSERT INTO format VALUES (?1)", values![VERSION])?;
            copy(source, self)
        })?;
        match address.write(dir, service) {
            Err(error) if !dir.join(FILE).exists() => self.batch("DROP SCHEMA tenantry CASCADE").and(Err(error)),
            // Once the file is there, other processes may already be using the database.
            _ => Ok(()),
        }
    }

    fn wait<T>(&self, answer: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        let answer = wait(&self.place, answer).inspect_err(|_| self.stalled.set(true))?;
        answer.inspect_err(|_| self.aborted.set(self.depth.get() > 0))
    }

    fn batch(&self, sql: &str) -> Result<()> {
        self.wait(self.client.batch_execute(sql))
    }

    fn prepare<'a>(&self, sql: &str, params: &'a [Value<'_>]) -> Result<(Statement, Vec<Box<dyn ToSql + 'a>>)> {
        let typed = params.iter().map(|value| -> (Type, Box<dyn ToSql>) {
            match value {
                Value::Integer(number) => (Type::INT8, Box::new(*number)),
                Value::Text(text) => (Type::TEXT, Box::new(text.as_deref())),
                Value::Blob(bytes) => (Type::BYTEA, Box::new(&bytes[..])),
            }
        });
        let (types, params): (Vec<_>, _) = typed.unzip();
        if let Some(statement) = self.statements.borrow().get(sql) {
            return Ok((statement.clone(), params));
        }
        let statement = self.wait(self.client.prepare_typed(&sql.replace('?', "$"), &types))?;
        self.statements.borrow_mut().insert(sql.into(), statement.clone());
        Ok((statement, params))
    }

    /// Leaves the innermost transaction, with `outer` if that is the last and with `inner` if it is a savepoint.
    fn leave(&self, outer: &str, inner: &str) -> Result<()> {
        self.depth.set(self.depth.get().saturating_sub(1));
        self.batch(if self.depth.get() == 0 { outer } else { inner })
    }
}

impl Connection for Postgres {
    fn begin(&self, transaction: Transaction) -> Result<()> {
        self.batch(match transaction {
            Transaction::Nested if self.depth.get() > 0 => "SAVEPOINT nested",
            Transaction::Nested => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            Transaction::Exclusive | Transaction::Issuing => "BEGIN ISOLATION LEVEL READ COMMITTED",
        })?;
        self.depth.set(self.depth.get() + 1);
        if transaction == Transaction::Exclusive {
            self.lock(CHANGES).inspect_err(|_| drop(self.roll_back(transaction)))?;
        }
        Ok(())
    }

    fn commit(&self, _: Transaction) -> Result<()> {
        if self.aborted.get() {
            return Err(Error::DatabaseRefused { place: self.place.clone(), cause: "it ended the transaction".into() });
        }
        self.leave("COMMIT", "RELEASE nested")
    }

    fn roll_back(&self, _: Transaction) -> Result<()> {
        self.aborted.set(false);
        self.leave("ROLLBACK", "ROLLBACK TO nested; RELEASE nested")
    }

    fn in_transaction(&self) -> bool {
        self.depth.get() > 0 && self.is_open()
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn is_usable(&self) -> bool {
        self.is_open() && self.named_by.as_ref().is_none_or(|(path, then)| inode(path) == *then)
    }

    fn check_integrity(&self) -> Result<()> {
        if self.exists("SELECT 1 WHERE current_setting('data_checksums') = 'off'", &[])? {
            tracing::warn!("the database has no data checksums, so damage can go unnoticed; see pg_checksums");
        }
        Ok(())
    }

    fn check_attached(&self) -> Result<()> {
        Ok(())
    }

    fn bar_first_release(&self) -> Result<()> {
        Ok(())
    }

    fn is_current(&self) -> Result<bool> {
        Ok(true)
    }

    fn upgrade(&self) -> Result<()> {
        Ok(())
    }

    /// This rewrites the two tables that hold encrypted keys. The database's log is beyond its reach.
    fn erase_deleted(&self) -> Result<()> {
        self.batch("VACUUM FULL meta, group_keys")
    }

    fn copy_to(&self, to: &Path) -> Result<()> {
        let file = sqlite::empty(Some(to))?;
        <dyn Store>::atomically(self, || file.write(|| copy(self, &*file)))
    }
}

impl Database for Postgres {
    const ROW_LOCKS: [&'static str; 2] = ["FOR KEY SHARE", "FOR UPDATE"];

    fn run(&self, sql: &str, params: &[Value<'_>]) -> Result<usize> {
        let (statement, params) = self.prepare(sql, params)?;
        Ok(self.wait(self.client.execute_raw(&statement, params.iter().map(|it| &**it)))? as usize)
    }

    fn scan(&self, sql: &str, params: &[Value<'_>], take: &mut dyn FnMut(&dyn Row) -> Result<bool>) -> Result<()> {
        let (statement, params) = self.prepare(sql, params)?;
        let mut rows = pin!(self.wait(self.client.query_raw(&statement, params.iter().map(|it| &**it)))?);
        while let Some(row) = self.wait(rows.try_next())? {
            if !take(&row)? {
                break;
            }
        }
        Ok(())
    }

    fn lock(&self, name: &str) -> Result<()> {
        self.run("SELECT pg_advisory_xact_lock(?1)", &[lock_key(name)]).map(drop)
    }
}

impl Row for tokio_postgres::Row {
    fn get(&self, column: &str) -> Result<Value<'_>> {
        let kind = self.columns().iter().find(|it| it.name() == column).map(|it| it.type_());
        let value = match kind {
            Some(&Type::INT8) => self.try_get(column).map(Value::Integer),
            Some(&Type::BYTEA) => self.try_get::<_, &[u8]>(column).map(Value::from),
            _ => self.try_get::<_, Option<&str>>(column).map(|text| Value::Text(text.map(Into::into))),
        };
        value.map_err(Error::damaged)
    }
}
