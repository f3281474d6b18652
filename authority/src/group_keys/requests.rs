//! What a region tells senders and members about the keys of groups.

use std::collections::BTreeSet;

use tenantry_core::bundle::PolicyRecord;
use tenantry_core::group_key::{GroupListing, TenantGroup};
use tenantry_core::policy::{Rules, Subject};
use tenantry_core::seal::MAX_RECIPIENTS;
use tenantry_core::{Fingerprint, Group, Identity, Leaf, MAX_GROUPS_IN_LEAF, Tenant};

use super::{GroupKey, groups_of};
use crate::NodeInfo;
use crate::error::{Error, Result};
use crate::nodes::signer_of;
use crate::store::{Publication, Publications, Store};
use crate::view::View;

/// The answer to a request, or the groups whose keys the region must make before it can answer.
pub(crate) enum Decided<T> {
    Answer(T),
    NeedsKeys(BTreeSet<TenantGroup>),
}

/// The private keys that a member is to get.
pub(crate) struct Handout {
    pub(crate) current: Vec<GroupKey>,
    pub(crate) earlier: Vec<GroupKey>,
}

impl View {
    /// What the trusted regions have published for a group, if the node that signed with `leaf` may seal to it.
    pub(crate) fn list_group(
        &self,
        store: &dyn Store,
        leaf: &Leaf,
        group: &TenantGroup,
        now: u64,
    ) -> Result<Decided<GroupListing>> {
        let asker = self.active_signer(store, leaf, now)?.identity;
        let tenant = group.tenant.as_str();
        let bundle = self.bundle_about(store, &Subject::Tenant(group.tenant.clone()))?;
        let record = bundle.policy_of(tenant);
        let rules = record.and_then(PolicyRecord::rules);
        self.check_may_seal(&asker, &group.tenant, rules)?;
        check_not_removed(&group.tenant, record)?;

        let found = store.publications(Publications::OfGroup(group))?;
        let counts = |it: &&Publication| it.claims.key.is_some() && self.signs_for(it, tenant);
        let published: Vec<_> =
            found.iter().filter(counts).map(|it| it.signed.clone()).take(MAX_RECIPIENTS + 1).collect();

        // A group that has no token yet gets its key now, if no other region could turn out to have its members. Agents
        // with no group have the rights of `default`, but are not its members.
        let is_defined =
            group.group.as_str() != Group::DEFAULT && rules.is_some_and(|it| it.groups().contains_key(&group.group));
        let mut others = self.mesh.regions().iter().filter(|(name, _)| **name != self.state.name);
        let is_alone = !others.any(|(_, member)| member.scope.as_ref().is_some_and(|scope| scope.contains(tenant)));
        if published.is_empty() && is_defined && is_alone {
            return Ok(Decided::NeedsKeys([group.clone()].into()));
        }
        Ok(Decided::Answer(GroupListing { iat: now, group: group.clone(), published }))
    }

    /// The current keys of the groups of the node that signed with `leaf`, and their earlier keys among `wanted`.
    pub(crate) fn hand_out(
        &self,
        store: &dyn Store,
        leaf: &Leaf,
        wanted: &[Fingerprint],
        now: u64,
    ) -> Result<Decided<Handout>> {
        // The groups come from the region's own row, because nobody has verified the leaf in the request.
        let NodeInfo { identity, groups, key, .. } = self.active_signer(store, leaf, now)?;
        if key != leaf.key().fingerprint() {
            return Err(Error::KeyReplaced(identity));
        }
        let bundle = self.bundle_about(store, &Subject::Tenant(identity.tenant.clone()))?;
        check_not_removed(&identity.tenant, bundle.policy_of(identity.tenant.as_str()))?;

        let groups = groups_of(&identity.tenant, &groups);
        let current =
            groups.iter().map(|group| self.current_group_key(store, group)).collect::<Result<Option<Vec<_>>>>()?;
        let Some(current) = current else { return Ok(Decided::NeedsKeys(groups)) };
        let mut earlier = Vec::new();
        for fingerprint in wanted.iter().filter(|wanted| current.iter().all(|(current, _)| current != *wanted)) {
            earlier.extend(self.group_key(store, *fingerprint)?.filter(|key| groups.contains(&key.group)));
        }
        // One message is sealed to one key of each group, so this bounds only the work that a request can cause.
        earlier.truncate(MAX_GROUPS_IN_LEAF);
        Ok(Decided::Answer(Handout { current: current.into_iter().map(|(_, key)| key).collect(), earlier }))
    }

    fn active_signer(&self, store: &dyn Store, leaf: &Leaf, now: u64) -> Result<NodeInfo> {
        // Until a restored region has its newest record back, it does not know who is revoked.
        if self.state.recovery.is_some() {
            return Err(Error::Recovering);
        }
        let node = signer_of(store, self, leaf)?;
        node.check_present(self, now).map(|()| node)
    }

    /// A tenant's groups are known to itself, to the guests of its shares, and to those who are told every policy.
    fn check_may_seal(&self, asker: &Identity, owner: &Tenant, rules: Option<&Rules>) -> Result<()> {
        let tenant = &asker.tenant;
        let is_told_everything =
            tenant.is_broker() || self.state.settings.full_bundle_tenants.contains(tenant.as_str());
        if tenant == owner || is_told_everything || rules.is_some_and(|rules| rules.guests().contains(tenant.as_str()))
        {
            return Ok(());
        }
        Err(Error::GroupNotShared { owner: owner.clone(), asker: asker.clone() })
    }

    /// Whether the key that signed a publication is that of the region which it names, and may speak for `tenant`.
    fn signs_for(&self, publication: &Publication, tenant: &str) -> bool {
        let member = self.mesh.regions().get(&publication.claims.region).filter(|it| it.key == publication.author);
        member.and_then(|member| member.scope.as_ref()).is_some_and(|scope| scope.contains(tenant))
    }
}

fn check_not_removed(tenant: &Tenant, record: Option<&PolicyRecord>) -> Result<()> {
    let tombstone = record.filter(|record| record.removed);
    tombstone.map_or(Ok(()), |it| Err(Error::TenantRemoved { tenant: tenant.clone(), by: it.region.clone() }))
}
