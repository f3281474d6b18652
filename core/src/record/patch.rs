//! A record as changes to an earlier one, so that a revocation costs a node the same however many are listed.
//!
//! The changes are JSON merge patches (RFC 7386). A record is signed with its keys in order, so a node that patches its
//! own region's record gets back the very bytes that were signed, and can hand them to a region that was restored.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Record;
use crate::statement::Claims;
use crate::{ErrorKind, Result, text};

/// What leads from one record of a region to its next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch {
    /// The sequence of the earlier record.
    pub base: u64,
    /// The merge patch.
    pub patch: Value,
}

/// What leads from the record that a node holds to the newest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordChanges {
    /// Oldest first.
    pub patches: Vec<Patch>,
    /// The newest record's signature.
    pub signature: String,
}

/// A record with its keys in order.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Ordered(Value);

impl Claims for Ordered {
    const TYP: &'static str = Record::TYP;
    const LIMIT: usize = Record::LIMIT;
}

impl Ordered {
    pub(super) fn of(record: &Record) -> Result<Self> {
        let mut value = serde_json::to_value(record).map_err(cannot_patch)?;
        value.sort_all_objects();
        Ok(Self(value))
    }
}

fn cannot_patch(error: serde_json::Error) -> crate::Error {
    ErrorKind::Malformed.because(format!("the changes do not give a record: {}", text::Quoted(&error.to_string())))
}

fn payload(signed: &str) -> Result<Value> {
    serde_json::from_slice(&text::decode("a record", signed.split('.').nth(1).unwrap_or_default())?)
        .map_err(cannot_patch)
}

impl Patch {
    /// The changes between two signed records, whose signatures the caller has checked.
    pub fn between(earlier: &str, later: &str) -> Result<Self> {
        let earlier = payload(earlier)?;
        Ok(Self { base: earlier["sequence"].as_u64().unwrap_or(0), patch: difference(&earlier, payload(later)?) })
    }

    /// The sequence of the record that it leads to.
    pub fn sequence(&self) -> u64 {
        self.patch["sequence"].as_u64().unwrap_or(self.base)
    }
}

impl RecordChanges {
    /// `patches`, which lead to the record `signed`.
    pub fn new(patches: Vec<Patch>, signed: &str) -> Self {
        Self { patches, signature: signed.rsplit('.').next().unwrap_or_default().into() }
    }

    /// The newest record as it was signed, from an earlier one as it was signed. The caller must verify the result.
    pub(crate) fn apply_to_signed(&self, earlier: &str) -> Result<String> {
        let mut record = self.apply(payload(earlier)?)?;
        record.sort_all_objects();
        let header = earlier.split('.').next().unwrap_or_default();
        Ok([header, &text::encode(record.to_string()), &self.signature].join("."))
    }

    /// The newest record of another region. A node keeps no signed form of those, so it is the signature of its own
    /// region over the changes that vouches for the result, as it does for that region's key.
    pub(crate) fn apply_to(&self, earlier: &Record) -> Result<Record> {
        let record: Record = serde_json::from_value(self.apply(Ordered::of(earlier)?.0)?).map_err(cannot_patch)?;
        record.check_limits().map(|()| record)
    }

    fn apply(&self, mut record: Value) -> Result<Value> {
        for Patch { base, patch } in &self.patches {
            if record["sequence"].as_u64() != Some(*base) {
                return Err(ErrorKind::Replayed.because(format!("the changes are to record {base}, which is not held")));
            }
            merge(&mut record, patch);
        }
        Ok(record)
    }
}

fn difference(earlier: &Value, later: Value) -> Value {
    let (Value::Object(earlier), Value::Object(later)) = (earlier, &later) else { return later };
    let removed = earlier.keys().filter(|key| !later.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = later.iter().filter_map(|(key, value)| match earlier.get(key) {
        Some(old) if old == value => None,
        old => Some((key.clone(), difference(old.unwrap_or(&Value::Null), value.clone()))),
    });
    Value::Object(removed.chain(changed).collect())
}

fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return *target = patch.clone() };
    let mut members = if let Value::Object(members) = target.take() { members } else { Map::new() };
    for (key, change) in changes {
        match change {
            Value::Null => drop(members.remove(key)),
            _ => merge(members.entry(key).or_insert(Value::Null), change),
        }
    }
    *target = Value::Object(members);
}
