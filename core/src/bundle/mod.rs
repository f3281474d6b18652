//! A node's view of whom to trust: for each region, its CAs, its revocations and the tenants it may speak for.

mod policies;
mod verify;

use std::collections::HashMap;
use std::sync::Arc;

pub use policies::{Author, Checkpoint, Policies, PolicyRecord, PolicyUpdate, Purge};
use serde::{Deserialize, Serialize};
pub use verify::{Peer, ServerRegion};

use crate::error::{area_errors, check_size, check_version};
use crate::foreign::ForeignCas;
use crate::record::{Record, RecordChanges, Revocations};
use crate::statement::{self, Claims};
use crate::text::Quoted;
use crate::{Error, ErrorKind, Fingerprint, Region, Result, TenantSet};

/// The most bytes in a bundle, as sent or as stored.
pub const MAX_BUNDLE: usize = 64 << 20;

area_errors! {
    /// Why an update cannot be used.
    Update: UpdateError {
        NeedsWholeRecord { region: Region, error: Error } =>
            Unavailable("the whole record of region '{region}' is needed: {error}"),
    }
}

/// The changes to a bundle since a cursor, signed by the node's own region key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Update {
    /// The cursor that the changes start from. With 0 they are complete, and a region left out loses its scope.
    pub since: u64,
    /// The cursor that they lead to.
    pub cursor: u64,
    /// The regions that changed.
    pub regions: Vec<RegionUpdate>,
    /// The tenant policies that changed, for a node that asked for them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policies: Option<PolicyUpdate>,
}

/// One region in an [`Update`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegionUpdate {
    /// The region's name.
    pub region: Region,
    /// The fingerprint of its region key.
    pub key: Fingerprint,
    /// The tenants it may speak for. With `None` it is no longer trusted, though its name stays known.
    pub scope: Option<TenantSet>,
    /// Its signed [`Record`], if one is at hand.
    pub record: Option<String>,
    /// In place of `record`, for a node that asked for it: what leads there from the record that the node holds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<RecordChanges>,
}

impl RegionUpdate {
    /// An entry with the whole record, if with any.
    pub fn new(region: Region, key: Fingerprint, scope: Option<TenantSet>, record: Option<String>) -> Self {
        Self { region, key, scope, record, changes: None }
    }
}

/// A region's newest record, and its signed form if the node has that.
type Newest = (Record, Option<String>);

impl Claims for Update {
    const TYP: &'static str = "tenantry-bundle";
    const LIMIT: usize = MAX_BUNDLE;
}

/// What a node knows of one region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionTrust {
    /// The fingerprint of the region key.
    pub key: Fingerprint,
    /// The tenants that the region may speak for, or `None` if it is not trusted.
    pub scope: Option<TenantSet>,
    /// Its newest record, with the revocations of earlier ones.
    pub record: Option<Arc<Record>>,
}

/// Everything that a node trusts. It changes only by [applying](Self::apply) signed updates.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    version: u32,
    region: Region,
    key: Fingerprint,
    cursor: u64,
    own_record: Option<String>,
    regions: HashMap<Region, Arc<RegionTrust>>,
    /// Whether the node has had policies. They are stored in a file of their own, whose loss must not go unnoticed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_policies: bool,
    #[serde(skip)]
    policies: Policies,
}

impl Bundle {
    /// A bundle that trusts nothing yet, and accepts updates from `region`'s key with fingerprint `key`.
    pub fn new(region: Region, key: Fingerprint) -> Self {
        let (regions, policies) = Default::default();
        Self { version: 1, region, key, cursor: 0, own_record: None, regions, has_policies: false, policies }
    }

    /// Reads a bundle that [`to_json`](Self::to_json) wrote. The file is trusted, as the key beside it is.
    ///
    /// If the node had policies, the bundle admits no tenant until [`with_policies`](Self::with_policies) or an update
    /// brings them back.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        check_size("the bundle", json.len(), MAX_BUNDLE)?;
        let damaged = |error: serde_json::Error| {
            ErrorKind::Malformed.because(format!("the bundle is damaged: {}", Quoted(&error.to_string())))
        };
        check_version("the bundle", serde_json::from_slice::<Versioned>(json).map_err(damaged)?.version)?;
        let bundle: Self = serde_json::from_slice(json).map_err(damaged)?;
        Ok(if bundle.has_policies { bundle.with_policies(Policies::missing()) } else { bundle })
    }

    /// The bundle in its stored form, which leaves out the policies.
    pub fn to_json(&self) -> Result<Vec<u8>> {
        let failed = |error| ErrorKind::Internal.because(format!("cannot encode the bundle: {error}"));
        let json = serde_json::to_vec(self).map_err(failed)?;
        check_size("the bundle", json.len(), MAX_BUNDLE)?;
        Ok(json)
    }

    /// This bundle with these regions' keys and scopes, and none of their records. It can decide by policy as a broker
    /// would, and verifies no certificate.
    #[must_use]
    pub fn with_scopes(mut self, regions: impl Iterator<Item = (Region, Fingerprint, Option<TenantSet>)>) -> Self {
        self.regions =
            regions.map(|(name, key, scope)| (name, RegionTrust { key, scope, record: None }.into())).collect();
        self
    }

    /// The node's own region.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The fingerprint of the own region's key.
    pub fn key(&self) -> Fingerprint {
        self.key
    }

    /// Where the next update starts.
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// Whether it knows more of regions than `other`, which is of the same region key. At one cursor, a new share can
    /// still add the regions of the tenant on its other side.
    pub fn is_later_than(&self, other: &Self) -> bool {
        let trusted = |bundle: &Self| bundle.regions.values().filter(|trust| trust.scope.is_some()).count();
        self.cursor.cmp(&other.cursor).then_with(|| trusted(self).cmp(&trusted(other))).is_gt()
    }

    /// The own region's newest record as it was signed, which a region restored from backup needs back.
    pub fn own_record(&self) -> Option<&str> {
        self.own_record.as_deref()
    }

    /// What is known of `region`. A region that was once known stays known.
    pub fn get(&self, region: &str) -> Option<&RegionTrust> {
        self.regions.get(region).map(Arc::as_ref)
    }

    /// Every known region, in no order.
    pub fn regions(&self) -> impl Iterator<Item = (&Region, &RegionTrust)> {
        self.regions.iter().map(|(region, trust)| (region, trust.as_ref()))
    }

    /// The bundle after a signed [`Update`], and the errors of the records that were skipped.
    ///
    /// An update from before this bundle's cursor is refused as [`Replayed`](ErrorKind::Replayed). One whose changes do
    /// not fit a held record is refused with [`UpdateError::NeedsWholeRecord`], so that the cursor does not pass it.
    pub fn apply(&self, signed: &str, now: u64) -> Result<(Self, Vec<Error>)> {
        let update: Update = statement::verify_pinned(signed, self.key)?;
        if update.cursor < self.cursor || update.since > self.cursor {
            return Err(ErrorKind::Replayed.because(format!(
                "the update leads from cursor {} to {}, and this bundle is at {}; it was ignored",
                update.since, update.cursor, self.cursor,
            )));
        }
        let mut next = Self { cursor: update.cursor, ..self.clone() };
        if update.since == 0 {
            for (_, trust) in next.regions.iter_mut().filter(|(region, _)| **region != self.region) {
                Arc::make_mut(trust).scope = None;
            }
        }
        let mut skipped = update.policies.map_or(Ok(Vec::new()), |policies| next.apply_policies(policies))?;
        for RegionUpdate { region, key, scope, record, changes } in update.regions {
            let own = region == self.region;
            let (key, scope) = if own { (self.key, Some(TenantSet::All)) } else { (key, scope) };
            let newest = match changes {
                None => record.map(|signed| Ok((Record::verify(&signed, &region, key)?, Some(signed)))),
                Some(changes) => {
                    let needs_whole = |error| UpdateError::NeedsWholeRecord { region: region.clone(), error };
                    Some(Ok(self.patched(&region, key, &changes).map_err(needs_whole)?))
                }
            };
            skipped.extend(next.apply_region(region, key, scope, newest, now).err());
        }
        Ok((next, skipped))
    }

    fn patched(&self, region: &Region, key: Fingerprint, changes: &RecordChanges) -> Result<Newest> {
        let none_held = || ErrorKind::Replayed.because("no earlier record is held");
        if *region == self.region {
            let signed = changes.apply_to_signed(self.own_record.as_ref().ok_or_else(none_held)?)?;
            return Ok((Record::verify(&signed, region, key)?, Some(signed)));
        }
        let held = self.regions.get(region).filter(|known| known.key == key).and_then(|known| known.record.as_ref());
        Ok((Record { region: region.clone(), ..changes.apply_to(held.ok_or_else(none_held)?)? }, None))
    }

    /// Takes the region's scope even when its record is bad, so that a bad record cannot hold off a withdrawal.
    fn apply_region(
        &mut self,
        region: Region,
        key: Fingerprint,
        scope: Option<TenantSet>,
        newest: Option<Result<Newest>>,
        now: u64,
    ) -> Result<()> {
        let known = self.regions.get(&region);
        let mut record = known.and_then(|known| known.record.clone());
        if known.is_some_and(|known| known.key != key) {
            // A new key starts its own sequence and has its own CAs. Only the revocations carry over.
            record = record.map(|old| {
                let empty = Record::new(region.clone(), 0, Vec::new(), old.revoked.clone(), old.max_message_age);
                Arc::new(Record { foreign_cas: ForeignCas::default().remembering(&old.foreign_cas), ..empty })
            });
        }

        let outcome = newest.map_or(Ok(()), |newest| {
            let (mut new, signed) = newest?;
            let (seen, revoked) = record.as_ref().map_or((0, None), |old| (old.sequence, Some(&old.revoked)));
            if new.sequence < seen {
                let message = format!("its sequence {} is below {seen}, which was already seen", new.sequence);
                return Err(ErrorKind::Replayed.because(message));
            }
            if let Some(old) = &record {
                new.foreign_cas = new.foreign_cas.remembering(&old.foreign_cas);
            }
            record = Some(Arc::new(new.remembering(revoked.unwrap_or(&Revocations::default()), now)));
            if region == self.region {
                self.own_record = signed;
            }
            Ok(())
        });
        self.regions.insert(region.clone(), Arc::new(RegionTrust { key, scope, record }));
        outcome.map_err(|error| error.context(format!("skipped a record of region '{region}'")))
    }
}
