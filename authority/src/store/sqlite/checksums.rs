//! A checksum in every row, which SQLite itself does not keep.
//!
//! Triggers of each connection write them, so the store's statements know nothing of them. They are temporary triggers,
//! so another program can still read the file, and what it changes there counts as damage.

use rusqlite::functions::FunctionFlags;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Row};

use crate::error::{Error, Result};
use crate::store::sql::{TABLES, Table};

/// The checksum's column is named after its table, so that any row that is read can say where it is from.
const SUFFIX: &str = "_checksum";
/// Every checksum has this bit set. All then take the same room, and a trigger can write one without moving the row.
const MARK: i64 = 1 << 32;

fn checksum<'a>(cells: impl Iterator<Item = ValueRef<'a>>) -> i64 {
    let mut crc = crc32fast::Hasher::new();
    for cell in cells {
        let (kind, number, bytes) = match cell {
            ValueRef::Null => (0, 0, &[][..]),
            ValueRef::Integer(number) => (1, number.cast_unsigned(), &[][..]),
            ValueRef::Real(number) => (2, number.to_bits(), &[][..]),
            ValueRef::Text(bytes) => (3, bytes.len() as u64, bytes),
            ValueRef::Blob(bytes) => (4, bytes.len() as u64, bytes),
        };
        [&[kind][..], &number.to_be_bytes(), bytes].into_iter().for_each(|part| crc.update(part));
    }
    MARK | i64::from(crc.finalize())
}

pub(super) fn define_function(connection: &Connection) -> rusqlite::Result<()> {
    connection.create_scalar_function("checksum", -1, FunctionFlags::SQLITE_DETERMINISTIC, |call| {
        Ok(checksum((0..call.len()).map(|index| call.get_raw(index))))
    })
}

fn checksum_of(table: &Table, row: &str) -> String {
    format!("checksum({})", table.columns().map(|column| format!("{row}{column}")).collect::<Vec<_>>().join(", "))
}

/// The statements that give every row of a store its checksum.
pub(super) fn migration() -> String {
    let add = |table @ Table { name, .. }: &Table| {
        let sum = checksum_of(table, "");
        format!(
            "ALTER TABLE {name} ADD COLUMN {name}{SUFFIX} INTEGER DEFAULT {MARK}; UPDATE {name} SET {name}{SUFFIX} = {sum};"
        )
    };
    TABLES.iter().map(add).collect()
}

/// The statements that make a connection keep the checksums. It refuses to update a damaged row, which would hide that.
pub(super) fn triggers() -> String {
    let create = |table @ Table { name, key, .. }: &Table| {
        let same_row = key.iter().map(|column| format!("{column} = NEW.{column}")).collect::<Vec<_>>().join(" AND ");
        let write = format!("UPDATE {name} SET {name}{SUFFIX} = {} WHERE {same_row};", checksum_of(table, "NEW."));
        let (columns, before) = (table.columns().collect::<Vec<_>>().join(", "), checksum_of(table, "OLD."));
        format!(
            "CREATE TEMP TRIGGER {name}_inserted AFTER INSERT ON main.{name} BEGIN {write} END;
             CREATE TEMP TRIGGER {name}_updated AFTER UPDATE OF {columns} ON main.{name} BEGIN
                 SELECT RAISE(ABORT, 'a row of the table {name} fails its checksum') WHERE OLD.{name}{SUFFIX} IS NOT {before};
                 {write}
             END;"
        )
    };
    TABLES.iter().map(create).collect()
}

/// Checks a row that was read with its checksum, which is the last column. Any other row passes.
pub(super) fn verify(row: &Row<'_>) -> Result<()> {
    let statement = row.as_ref();
    let last = statement.column_count() - 1;
    let Some(name) = statement.column_name(last).ok().and_then(|name| name.strip_suffix(SUFFIX)) else { return Ok(()) };
    if row.get_ref_unwrap(last) == ValueRef::Integer(checksum((0..last).map(|index| row.get_ref_unwrap(index)))) {
        return Ok(());
    }
    let column = TABLES.iter().find(|table| table.name == name).map_or("rowid", |table| table.key[0]);
    let value = match row.get_ref(column) {
        Ok(ValueRef::Integer(number)) => number.to_string(),
        Ok(ValueRef::Text(text)) => String::from_utf8_lossy(text).into_owned(),
        _ => "unreadable".into(),
    };
    let value = tenantry_core::text::Quoted(&value);
    Err(Error::damaged(format!("the row of the table {name} whose {column} is {value} fails its checksum")))
}
