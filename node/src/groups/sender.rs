//! `group-listings.json`: the region's last answer about each group that this node has sealed to.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use tenantry_core::group_key::{GroupListing, TenantGroup};
use tenantry_core::message::MAX_SKEW;
use tenantry_core::seal::{RecipientKey, SealError};
use tenantry_core::{ErrorKind, Result, statement};

use crate::files::{self, PUBLIC};
use crate::shared::{Shared, lifetime};
use crate::signing::{LOOKUP_LIFETIME, MAX_LOOKUPS};
use crate::wire::{self, GroupLookup};
use crate::{Snapshot, now};

const FILE: &str = "group-listings.json";

pub(super) type State = ArcSwap<HashMap<TenantGroup, Arc<Known>>>;

pub(super) struct Known {
    listing: GroupListing,
    /// When the region was last asked, whether or not it answered.
    asked: Instant,
    /// The snapshot that `keys` were judged by. Any change of the bundle may be the revocation of one of them.
    generation: u64,
    keys: Vec<RecipientKey>,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    listings: BTreeMap<TenantGroup, String>,
}

/// For how many seconds an answer serves while the region is down. A node goes without news for no longer than its
/// leaf lasts.
fn max_age(snapshot: &Snapshot) -> u64 {
    lifetime(snapshot.credential.leaf()) + MAX_SKEW
}

impl Shared {
    /// The keys to seal to for a group: one for each region that has one.
    pub(crate) fn group_recipients(self: &Arc<Self>, group: &TenantGroup) -> Result<Vec<RecipientKey>> {
        let (known, generation) = (self.groups.sender.load().get(group).cloned(), self.snapshot().generation);
        if let Some(known) =
            known.as_ref().filter(|it| it.generation == generation && it.asked.elapsed() < LOOKUP_LIFETIME)
        {
            return Ok(known.keys.clone());
        }
        let listing = match self.fetch_listing(group) {
            Err(error) if error.kind() == ErrorKind::Unavailable => self.last_listing(group, known)?.ok_or(error),
            fetched => fetched,
        };
        let listing = listing.map_err(|error| error.context(format!("cannot look up group '{group}'")))?;
        let snapshot = self.snapshot();
        let keys = snapshot.bundle.group_recipients(&listing)?.keys;
        if keys.is_empty() {
            return Err(SealError::NoGroupKey { group: group.clone() }.into());
        }
        let known = Arc::new(Known { listing, asked: Instant::now(), generation: snapshot.generation, keys });
        self.groups.sender.rcu(|old| {
            let mut new = if old.len() < MAX_LOOKUPS { HashMap::clone(old) } else { HashMap::new() };
            new.insert(group.clone(), known.clone());
            new
        });
        Ok(known.keys.clone())
    }

    fn fetch_listing(self: &Arc<Self>, group: &TenantGroup) -> Result<GroupListing> {
        let (client, snapshot) = (self.client_for_groups()?, self.snapshot());
        let request = statement::sign(&GroupLookup { iat: now(), group: group.clone() }, &snapshot.credential)?;
        let signed = client.post("/v1/group", &request, 0)?;
        let listing = snapshot.bundle.read_listing(&signed, group, now(), 2 * MAX_SKEW)?;
        if !snapshot.bundle.group_recipients(&listing).is_ok_and(|found| !found.is_partial) {
            // The bundle may be too old to know a region, or that the tenant's name is in use again.
            self.poll(&client, 0)?;
        }

        // The file is written again only if it says something else, or is half-way to its end.
        let stored = self.stored_listing(group, max_age(&snapshot) / 2)?;
        if stored.map_or(!listing.published.is_empty(), |stored| stored.published != listing.published) {
            self.try_to_save(|| {
                let Stored { mut listings, .. } = self.load(FILE)?;
                if listings.len() >= MAX_LOOKUPS {
                    listings.pop_first();
                }
                listings.insert(group.clone(), signed);
                let json = wire::to_json(&Stored { version: 1, listings })?;
                files::write(&self.directory.path().join(FILE), json.as_bytes(), PUBLIC)
            });
        }
        Ok(listing)
    }

    /// The newer of the answers in memory and in the file, unless both are too old.
    fn last_listing(self: &Arc<Self>, group: &TenantGroup, known: Option<Arc<Known>>) -> Result<Option<GroupListing>> {
        let max_age = max_age(&self.snapshot());
        let known = known.map(|known| known.listing.clone()).filter(|it| now().saturating_sub(it.iat) <= max_age);
        Ok(known.into_iter().chain(self.stored_listing(group, max_age)?).max_by_key(|listing| listing.iat))
    }

    fn stored_listing(self: &Arc<Self>, group: &TenantGroup, max_age: u64) -> Result<Option<GroupListing>> {
        let (Stored { listings, .. }, snapshot) = (self.load(FILE)?, self.snapshot());
        Ok(listings.get(group).and_then(|signed| snapshot.bundle.read_listing(signed, group, now(), max_age).ok()))
    }
}
