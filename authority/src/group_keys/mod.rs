//! A region's keys for its tenants' groups: making, replacing, erasing and recovering them.
//!
//! The current key of a group is the one that the region's own publication names. Earlier ones are kept, so that a new
//! member can open a backlog. A replaced key is also listed in the region's record, together with the revocation of the
//! member that held it, so a sender that knows of the one never uses the other.

mod relay;
mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(crate) use relay::KeyPage;
pub(crate) use requests::Decided;
use tenantry_core::admin::Mandate;
use tenantry_core::group_key::{PublishedKey, Seed, TenantGroup};
use tenantry_core::record::{Revocations, next_sequence};
use tenantry_core::{Fingerprint, Groups, PublicKey, SigningKey, Tenant, statement};

use crate::NodeInfo;
use crate::error::{Error, Result};
use crate::store::{Publication, Publications, Store, StoredGroupKey};
use crate::view::{Change, View};

/// The most groups with a key that a tenant may have before its own administrators can add no more.
const TENANT_GROUPS: usize = 1000;

pub(crate) fn groups_of(tenant: &Tenant, groups: &Groups) -> BTreeSet<TenantGroup> {
    groups.iter().map(|group| TenantGroup { tenant: tenant.clone(), group: group.clone() }).collect()
}

pub(crate) fn groups_of_all(nodes: &[NodeInfo]) -> BTreeSet<TenantGroup> {
    nodes.iter().flat_map(|node| groups_of(&node.identity.tenant, &node.groups)).collect()
}

impl View {
    fn own_publication(&self, store: &dyn Store, group: &TenantGroup) -> Result<Option<PublishedKey>> {
        Ok(store.publications(Publications::One(self.fingerprint(), group))?.pop().map(|it| it.claims))
    }

    fn group_key(&self, store: &dyn Store, fingerprint: Fingerprint) -> Result<Option<GroupKey>> {
        let Some(StoredGroupKey { group, seed, number, .. }) = store.group_key(fingerprint)? else { return Ok(None) };
        let seed = <[u8; 32]>::try_from(&self.vault.decrypt(fingerprint, &seed)?[..]).map_err(Error::damaged)?;
        Ok(Some(GroupKey { group, seed: Seed(seed.into()), number }))
    }

    /// The region's current key for a group, with its fingerprint.
    fn current_group_key(&self, store: &dyn Store, group: &TenantGroup) -> Result<Option<(Fingerprint, GroupKey)>> {
        let Some(public) = self.own_publication(store, group)?.and_then(|it| it.key) else { return Ok(None) };
        let key = self.group_key(store, public.fingerprint())?;
        Ok(Some((
            public.fingerprint(),
            key.ok_or_else(|| Error::damaged(format!("the key of group '{group}' is missing")))?,
        )))
    }
}

/// One of a region's private keys for a group, present or past.
pub(crate) struct GroupKey {
    group: TenantGroup,
    seed: Seed,
    /// Which of the seed's keys it is.
    number: u64,
}

impl GroupKey {
    fn first(group: TenantGroup) -> Result<Self> {
        Ok(Self { group, seed: Seed::generate()?, number: 0 })
    }

    fn next(self) -> Self {
        Self { number: self.number + 1, ..self }
    }

    pub(crate) fn private(&self) -> tenantry_core::Result<SigningKey> {
        self.seed.key(self.number)
    }
}

impl Change<'_> {
    /// Makes a key for each group that has none here.
    pub(crate) fn ensure_group_keys(&mut self, groups: &BTreeSet<TenantGroup>) -> Result<()> {
        for group in groups {
            if self.view.current_group_key(self.store, group)?.is_none() {
                let own = Publications::OfTenant(self.view.fingerprint(), &group.tenant);
                if self.mandate != Mandate::Region && self.store.publications(own)?.len() >= TENANT_GROUPS {
                    return Err(Error::TooManyGroups { limit: TENANT_GROUPS });
                }
                self.start_using(&GroupKey::first(group.clone())?)?;
                self.note("make group key", group);
            }
        }
        Ok(())
    }

    /// Gives each group its next key, and returns the entries for the old ones that the next record must list.
    pub(crate) fn replace_group_keys(&mut self, groups: BTreeSet<TenantGroup>) -> Result<BTreeMap<Fingerprint, u64>> {
        let mut replaced = Vec::new();
        for group in groups {
            if let Some((fingerprint, key)) = self.view.current_group_key(self.store, &group)? {
                self.start_using(&key.next())?;
                self.note("replace group key", group);
                replaced.push(fingerprint);
            }
        }
        self.entries_for(replaced)
    }

    /// Replaces the keys of groups that have lost a member in some other way than by its revocation.
    pub(crate) fn shut_out_of(&mut self, groups: BTreeSet<TenantGroup>) -> Result<()> {
        let group_keys = self.replace_group_keys(groups)?;
        self.list_in_record(group_keys)
    }

    /// Destroys every key of a tenant's groups, so that a later tenant of the same name opens nothing of this one's.
    pub(crate) fn erase_group_keys(&mut self, tenant: &Tenant) -> Result<()> {
        let erased = self.withdraw_group_keys(tenant)?;
        self.list_in_record(self.entries_for(erased)?)
    }

    /// Catches up with the revocations in a record that the region lost in a restore.
    pub(crate) fn merge_lost_group_keys(&mut self, lost: &Revocations) -> Result<()> {
        // The record does not say whether a revoked tenant was also removed, so its keys are erased as if it was.
        let known = self.view.record()?.revoked.tenants.clone();
        for (tenant, revocation) in &lost.tenants {
            if known.get(tenant).is_none_or(|known| known.cutoff < revocation.cutoff) {
                self.withdraw_group_keys(tenant)?;
            }
        }
        // Each key that was replaced since the backup was followed by the next one of its seed.
        let mut replaced: Vec<_> = lost.group_keys.keys().copied().collect();
        while let Some(fingerprint) = replaced.pop() {
            let Some(next) = self.view.group_key(self.store, fingerprint)?.map(GroupKey::next) else { continue };
            let fingerprint = next.private()?.public().fingerprint();
            if self.store.group_key(fingerprint)?.is_none() {
                self.save_group_key(&next)?;
                replaced.extend(lost.group_keys.contains_key(&fingerprint).then_some(fingerprint));
            }
        }
        // A region that is still waiting hands out no key, and reseeds when the wait ends.
        if self.view.state.recovery.is_none() { self.reseed_group_keys() } else { Ok(()) }
    }

    /// Gives every group a key from a new seed, because a restored region cannot tell who holds those of the old one.
    pub(crate) fn reseed_group_keys(&mut self) -> Result<()> {
        for Publication { claims, .. } in self.store.publications(Publications::SignedBy(self.view.fingerprint()))? {
            if claims.key.is_some() {
                self.start_using(&GroupKey::first(claims.group)?)?;
            }
        }
        Ok(())
    }

    /// Deletes a tenant's private keys, says so to other regions, and returns those that were current.
    fn withdraw_group_keys(&mut self, tenant: &Tenant) -> Result<Vec<Fingerprint>> {
        let mut current = Vec::new();
        for Publication { claims, .. } in
            self.store.publications(Publications::OfTenant(self.view.fingerprint(), tenant))?
        {
            if let Some(key) = claims.key {
                self.publish_group_key(&claims.group, None, 0)?;
                self.note("erase group keys", &claims.group);
                current.push(key.fingerprint());
            }
        }
        self.store.delete_group_keys(tenant)?;
        Ok(current)
    }

    fn entries_for(&self, keys: Vec<Fingerprint>) -> Result<BTreeMap<Fingerprint, u64>> {
        let until = if keys.is_empty() { 0 } else { self.listed_until(self.last_leaf()?) };
        Ok(keys.into_iter().map(|key| (key, until)).collect())
    }

    fn list_in_record(&mut self, group_keys: BTreeMap<Fingerprint, u64>) -> Result<()> {
        if group_keys.is_empty() { Ok(()) } else { self.publish(&Revocations { group_keys, ..Revocations::default() }) }
    }

    fn save_group_key(&self, key: &GroupKey) -> Result<PublicKey> {
        let public = *key.private()?.public();
        let (fingerprint, group, number) = (public.fingerprint(), key.group.clone(), key.number);
        let seed = self.view.vault.encrypt(fingerprint, &*key.seed.0)?;
        self.store.save_group_key(&StoredGroupKey { fingerprint, group, seed, number }).map(|()| public)
    }

    fn start_using(&mut self, key: &GroupKey) -> Result<()> {
        let public = self.save_group_key(key)?;
        self.publish_group_key(&key.group, Some(public), 0)
    }

    /// Signs the region's next statement about a group, with a sequence above `seen` too.
    fn publish_group_key(&mut self, group: &TenantGroup, key: Option<PublicKey>, seen: u64) -> Result<()> {
        let previous = self.view.own_publication(self.store, group)?.map_or(0, |it| it.sequence);
        let sequence = next_sequence(previous.max(seen), self.millis);
        let claims = PublishedKey { region: self.view.state.name.clone(), group: group.clone(), sequence, key };
        let signed = statement::sign_with_key(&claims, &self.view.key)?;
        self.hold_publication(self.view.fingerprint(), claims, signed.into())?;
        self.announce_publications()
    }

    fn hold_publication(&self, author: Fingerprint, claims: PublishedKey, signed: Arc<str>) -> Result<()> {
        let changed = next_sequence(self.store.publication_cursor()?, self.millis);
        self.store.save_publication(&Publication { author, changed, claims, signed })
    }

    /// Starts a new revision, which wakes the links to globals and the long polls of other services.
    fn announce_publications(&mut self) -> Result<()> {
        self.store.save_revision(self.view.revision + 1, &self.view.state, &[])?;
        self.view = View::load(self.store, &self.view)?;
        Ok(())
    }
}
