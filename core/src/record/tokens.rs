//! The standing tokens that a region has voided, and the names that it has barred to them, so that a restore brings
//! neither back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most entries in the list.
pub const MAX_VOIDED_TOKENS: usize = 4096;

/// The standing tokens that were voided last, and the names that were barred last. Times are in milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VoidedTokens {
    /// Each token's or name's id, with the time at which it was voided.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    ids: BTreeMap<String, u64>,
    /// The list lacks tokens that were voided at or before this time.
    #[serde(default)]
    complete_after: u64,
}

impl VoidedTokens {
    /// A list that knows nothing of what was voided until `time`.
    pub fn starting_after(time: u64) -> Self {
        Self { ids: BTreeMap::new(), complete_after: time }
    }

    /// When the token with this id was voided.
    pub fn get(&self, id: &str) -> Option<u64> {
        self.ids.get(id).copied()
    }

    /// The ids that were listed later than `earlier` knows of.
    pub fn beyond<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a str> {
        self.ids.iter().filter(|(id, time)| earlier.get(id) < Some(**time)).map(|(id, _)| id.as_str())
    }

    /// Whether this list, which was signed at the time `signed`, names every token that `earlier` does not know to be void.
    pub fn continues(&self, earlier: &Self, signed: u64) -> bool {
        let known = earlier.ids.values().chain([&earlier.complete_after]).filter(|time| **time <= signed).max();
        self.complete_after <= known.copied().unwrap_or(0)
    }

    /// Lists tokens as voided at `time`. The oldest entries make room.
    pub fn add(&mut self, ids: impl IntoIterator<Item = String>, time: u64) {
        self.merge(&Self { ids: ids.into_iter().map(|id| (id, time)).collect(), complete_after: 0 });
    }

    /// Adds the entries of `other`.
    pub fn merge(&mut self, other: &Self) {
        for (id, &time) in &other.ids {
            self.ids.entry(id.clone()).and_modify(|kept| *kept = time.max(*kept)).or_insert(time);
        }
        let mut times: Vec<_> = self.ids.values().copied().collect();
        times.sort_unstable_by(|a, b| b.cmp(a));
        let dropped = times.get(MAX_VOIDED_TOKENS).copied().unwrap_or(0);
        self.complete_after = self.complete_after.max(other.complete_after).max(dropped);
        self.ids.retain(|_, time| *time > dropped);
    }
}
