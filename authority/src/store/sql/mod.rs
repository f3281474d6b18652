//! The store's operations in SQL that SQLite and PostgreSQL both take. Parameters are written `?1`, `?2` and so on.
//!
//! A statement that reads a row for a decision selects `*`, so that SQLite's driver can check the row's checksum.

mod group_keys;
mod nodes;
mod policies;
mod service;
mod tables;
mod tokens;

use std::borrow::Cow;
use std::str::FromStr;

use serde::de::DeserializeOwned;
use tenantry_core::Fingerprint;

pub(crate) use self::tables::{Copying, TABLES, Table};
use super::Connection;
use crate::error::{Error, Result};

/// What a database must offer to hold a store.
pub(crate) trait Database: Connection {
    /// Runs a statement, and returns how many rows it changed.
    fn run(&self, sql: &str, params: &[Value<'_>]) -> Result<usize>;

    /// Gives each row of a query to `take`, until that returns `false`.
    fn scan(&self, sql: &str, params: &[Value<'_>], take: &mut dyn FnMut(&dyn Row) -> Result<bool>) -> Result<()>;

    /// Waits for every other transaction that has locked this name, and holds the lock until the commit.
    fn lock(&self, name: &str) -> Result<()>;

    /// What follows a `SELECT` to keep others from deleting its rows, and what to keep them from using the rows at all.
    /// Both are empty where writers take turns anyway.
    const ROW_LOCKS: [&'static str; 2];

    fn rows<T>(&self, sql: &str, params: &[Value<'_>], read: impl Fn(&dyn Row) -> Result<T>) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.scan(sql, params, &mut |row| {
            rows.push(read(row)?);
            Ok(true)
        })?;
        Ok(rows)
    }

    fn exists(&self, sql: &str, params: &[Value<'_>]) -> Result<bool> {
        Ok(!self.rows(sql, params, |_| Ok(()))?.is_empty())
    }

    /// The column `value` of the only row, unless there is none or it is null.
    fn number(&self, sql: &str, params: &[Value<'_>]) -> Result<Option<u64>> {
        Ok(self.rows(sql, params, |row| row.optional_number("value"))?.pop().flatten())
    }
}

/// A parameter or a cell. A null has a type too, which PostgreSQL needs.
#[derive(Clone)]
pub(crate) enum Value<'a> {
    Integer(Option<i64>),
    Text(Option<Cow<'a, str>>),
    Blob(Cow<'a, [u8]>),
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($crate::store::sql::Value::from($value)),*] };
}
pub(super) use values;

/// Numbers from callers, such as cursors, may be past what a database holds. They then compare as the largest.
impl From<Option<u64>> for Value<'_> {
    fn from(number: Option<u64>) -> Self {
        Self::Integer(number.map(|number| number.try_into().unwrap_or(i64::MAX)))
    }
}

impl From<u64> for Value<'_> {
    fn from(number: u64) -> Self {
        Some(number).into()
    }
}

impl From<bool> for Value<'_> {
    fn from(flag: bool) -> Self {
        u64::from(flag).into()
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(Some(text.into()))
    }
}

impl From<Option<String>> for Value<'_> {
    fn from(text: Option<String>) -> Self {
        Self::Text(text.map(Cow::Owned))
    }
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        Some(text).into()
    }
}

impl From<Fingerprint> for Value<'_> {
    fn from(fingerprint: Fingerprint) -> Self {
        fingerprint.to_string().into()
    }
}

impl<'a> From<&'a [u8]> for Value<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::Blob(bytes.into())
    }
}

pub(crate) trait Row {
    fn get(&self, column: &str) -> Result<Value<'_>>;
}

fn wrong_type(column: &str) -> Error {
    Error::damaged(format!("a value in the column '{column}' is of the wrong type"))
}

impl dyn Row + '_ {
    fn optional_number(&self, column: &str) -> Result<Option<u64>> {
        match self.get(column)? {
            Value::Integer(None) | Value::Text(None) => Ok(None),
            Value::Integer(Some(number)) => number.try_into().map(Some).map_err(|_| wrong_type(column)),
            // The table `meta` holds numbers beside text, and PostgreSQL has one type for each column.
            Value::Text(Some(text)) => text.parse().map(Some).map_err(|_| wrong_type(column)),
            Value::Blob(_) => Err(wrong_type(column)),
        }
    }

    pub(super) fn number(&self, column: &str) -> Result<u64> {
        self.optional_number(column)?.ok_or_else(|| wrong_type(column))
    }

    fn optional_text(&self, column: &str) -> Result<Option<Cow<'_, str>>> {
        match self.get(column)? {
            Value::Integer(number) => Ok(number.map(|number| number.to_string().into())),
            Value::Text(text) => Ok(text),
            Value::Blob(_) => Err(wrong_type(column)),
        }
    }

    pub(super) fn text(&self, column: &str) -> Result<Cow<'_, str>> {
        self.optional_text(column)?.ok_or_else(|| wrong_type(column))
    }

    fn blob(&self, column: &str) -> Result<Cow<'_, [u8]>> {
        if let Value::Blob(bytes) = self.get(column)? { Ok(bytes) } else { Err(wrong_type(column)) }
    }

    fn parsed<T: FromStr<Err = tenantry_core::Error>>(&self, column: &str) -> Result<T> {
        self.text(column)?.parse().map_err(Error::damaged)
    }

    fn optional_parsed<T: FromStr<Err = tenantry_core::Error>>(&self, column: &str) -> Result<Option<T>> {
        self.optional_text(column)?.map(|text| text.parse().map_err(Error::damaged)).transpose()
    }

    fn json<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        tenantry_node::wire::from_json(column, self.text(column)?.as_bytes()).map_err(Error::damaged)
    }
}
