//! Sends records to neighbours and merges theirs. Any message may be lost, repeated or reordered.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{GlobalRecord, Held, Introducer, Member, Mesh, Viewpoint};
use crate::record::Record;
use crate::{Error, Fingerprint, Result, statement};

/// Signed records on their way to a neighbour.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// Records of globals.
    pub globals: Vec<Arc<str>>,
    /// Records of regions.
    pub regions: Vec<Arc<str>>,
}

impl Batch {
    /// Whether it holds no record.
    pub fn is_empty(&self) -> bool {
        self.globals.is_empty() && self.regions.is_empty()
    }
}

/// What [`Mesh::merge`] leaves to its caller.
#[derive(Debug, Default)]
pub struct Merged {
    /// Records that were skipped and keys that were refused, to be reported.
    pub problems: Vec<Error>,
    /// The region's own records that came back, which it may have lost in a restore.
    pub own: Vec<Record>,
}

impl Mesh {
    /// The records that the neighbour `to` lacks: those that changed after `since`, and those of the keys it `misses`.
    pub fn gossip(&self, to: Fingerprint, since: u64, misses: &BTreeSet<Fingerprint>) -> Batch {
        let pick = |key: &Fingerprint, held: &Held| {
            let news = since == 0 || (held.changed > since && held.source != Some(to));
            (news || misses.contains(key)).then(|| held.signed.clone())
        };
        Batch {
            globals: self.globals.iter().filter_map(|(key, global)| pick(key, &global.held)).collect(),
            regions: self.regions.values().filter_map(|member| pick(&member.key, member.record.as_ref()?)).collect(),
        }
    }

    /// The known keys whose records are missing. A record that arrives before the grant or peering that names its key
    /// is discarded, and the neighbour does not send it again unless it is asked for by key.
    pub fn misses(&self, from: &Viewpoint) -> BTreeSet<Fingerprint> {
        let mut keys = self.reach(from).named;
        keys.retain(|key| !self.globals.contains_key(key));
        keys.extend(self.regions.values().filter(|it| it.scope.is_some() && it.record.is_none()).map(|it| it.key));
        keys
    }

    /// Takes each record that is newer than the one held and whose key was introduced. A bad one is skipped alone.
    pub fn merge(&mut self, from: &Viewpoint, batch: &Batch, source: Fingerprint, now_millis: u64) -> Merged {
        let mut merged = Merged::default();
        let before = self.cursor;
        self.merge_globals(from, &batch.globals, source, now_millis, &mut merged);
        if self.cursor != before {
            merged.problems.extend(self.recompute(from, now_millis));
        }
        for signed in &batch.regions {
            match self.merge_region(from, signed, source, now_millis) {
                Ok(own) => merged.own.extend(own),
                Err(error) => merged.problems.push(error.context("skipped a region's record")),
            }
        }
        merged
    }

    fn merge_globals(&mut self, from: &Viewpoint, batch: &[Arc<str>], source: Fingerprint, now: u64, out: &mut Merged) {
        let mut waiting = BTreeMap::<Fingerprint, (GlobalRecord, &Arc<str>)>::new();
        for signed in batch {
            match statement::read_key_signed::<GlobalRecord>(signed) {
                Ok((key, record)) => {
                    let held = self.globals.get(&key).map_or(0, |global| global.record.sequence);
                    let seen = waiting.get(&key).map_or(held, |(record, _)| record.sequence);
                    if key != from.key && record.sequence > seen {
                        waiting.insert(key, (record, signed));
                    }
                }
                Err(error) => out.problems.push(error.context("skipped a global's record")),
            }
        }
        // Each record that is taken may introduce the next.
        while !waiting.is_empty() {
            let named = self.reach(from).named;
            let (taken, unknown): (BTreeMap<_, _>, _) =
                waiting.into_iter().partition(|(key, _)| named.contains(key) || self.globals.contains_key(key));
            if taken.is_empty() {
                break;
            }
            for (key, (record, signed)) in taken {
                let held = self.hold(signed.clone(), record.sequence, Some(source), now);
                self.globals.insert(key, Arc::new(Introducer { record, held }));
            }
            waiting = unknown;
        }
    }

    fn merge_region(
        &mut self,
        from: &Viewpoint,
        signed: &Arc<str>,
        source: Fingerprint,
        now_millis: u64,
    ) -> Result<Option<Record>> {
        let (key, record) = Record::read(signed)?;
        let pinned = self.regions.get(&record.region).filter(|member| member.key == key && !member.dropped);
        let Some(member) = pinned.cloned() else { return Ok(None) };
        if key == from.key {
            return Ok(Some(record));
        }
        if member.record.as_ref().is_none_or(|held| held.sequence < record.sequence) {
            let held = self.hold(signed.clone(), record.sequence, Some(source), now_millis);
            self.put(&record.region, Member { record: Some(held), ..Member::clone(&member) }, now_millis);
        }
        Ok(None)
    }
}
