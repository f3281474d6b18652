//! What an operator does to tenants: apply a policy, suspend, resume and remove.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::admin::Mandate;
use tenantry_core::bundle::{PolicyRecord, Purge};
use tenantry_core::policy::{PolicyFile, Rules, Subject};
use tenantry_core::record::next_sequence;
use tenantry_core::{Bundle, Region, Tenant, TenantSet};

use super::{Batch, all_records};
use crate::error::{Error, Result};
use crate::store::{Policies, Store};
use crate::view::{Change, View};
use crate::{Authority, NodeInfo, Role, Target};

/// What applying one file changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Applied {
    /// Whom the file is for.
    pub subject: Subject,
    /// The record that governed it until now: its own, the followed region's, a `*` policy or a tombstone.
    pub previous: Option<PolicyRecord>,
    /// Whether the region's own policy for it is new or different.
    pub changed: bool,
    /// The [difference](Rules::difference_from) from the rules that governed it.
    pub difference: Vec<String>,
    /// The region by which it stays suspended.
    pub suspended_by: Option<Region>,
    /// The guests of its shares that are removed. A later tenant of such a name would inherit the share.
    pub removed_guests: Vec<Tenant>,
}

/// A broker's policies before and after some files are applied.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preview {
    /// As they are.
    pub before: Arc<Bundle>,
    /// As they would be.
    pub after: Arc<Bundle>,
}

/// What removing a tenant ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Removed {
    /// Its nodes.
    pub nodes: Vec<NodeInfo>,
    /// The tenants whose shares named it as a guest. It has been removed from those shares.
    pub hosts: Vec<Subject>,
}

/// A tenant that a region knows of, or the `*` policy.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TenantInfo {
    /// Its name.
    pub tenant: Subject,
    /// `active`, `suspended` or `removed`.
    pub state: String,
    /// Whether this region or the followed one has suspended it.
    pub suspended: bool,
    /// Whether a tombstone governs it.
    pub removed: bool,
    /// The name in the policy that governs it: its own or `*`.
    pub policy: Option<Subject>,
    /// The region that signed that policy or tombstone.
    pub region: Option<Region>,
    /// Its sequence number.
    pub sequence: Option<u64>,
    /// How many groups the policy defines.
    pub groups: usize,
    /// How many shares it gives.
    pub shares: usize,
}

impl Authority {
    /// Signs the files as the region's policies, all or none. With `dry_run`, nothing changes.
    pub fn apply_policies(&self, files: &[PolicyFile], dry_run: bool) -> tenantry_core::Result<Vec<Applied>> {
        if dry_run {
            return self.read(|store, view| compare(store, view, self.mandate(), files));
        }
        self.change(|change| change.apply_policies(files))
    }

    /// Every policy as brokers have it now, and as they would after `files`.
    pub fn preview_policies(&self, files: &[PolicyFile]) -> tenantry_core::Result<Preview> {
        self.read(|store, view| {
            let mut records = all_records(store, Policies::All)?;
            let before = view.bundle_with(records.clone())?.into();
            records.extend(files.iter().map(|file| PolicyRecord {
                sequence: u64::MAX,
                policy: Some(file.rules.clone()),
                ..PolicyRecord::new(view.state.name.clone(), file.subject.clone())
            }));
            Ok(Preview { before, after: view.bundle_with(records)?.into() })
        })
    }

    /// The record that governs a tenant, or every tenant that has none of its own.
    pub fn policy_of(&self, subject: &Subject) -> tenantry_core::Result<Option<PolicyRecord>> {
        self.read(|store, view| Ok(governing(&view.bundle_about(store, subject)?, subject).cloned()))
    }

    /// The policy of `record` as a file. That is the one that was applied here, comments included, while it still says
    /// the same, and otherwise one in a standard layout.
    pub fn policy_text(&self, record: &PolicyRecord) -> tenantry_core::Result<Option<String>> {
        let applied = self.stores.with(|store| store.policy_text(&record.tenant))?;
        let says =
            |text: &String, rules: &Rules| PolicyFile::parse(text.as_bytes()).is_ok_and(|file| file.rules == *rules);
        Ok(record
            .rules()
            .map(|rules| applied.filter(|it| says(it, rules)).unwrap_or_else(|| rules.to_file(&record.tenant))))
    }

    /// The region that has suspended a tenant, if this or the followed one has.
    pub fn suspended_by(&self, tenant: &Tenant) -> tenantry_core::Result<Option<Region>> {
        self.read(|store, view| {
            Ok(view.bundle_about(store, &Subject::Tenant(tenant.clone()))?.suspended_by(tenant.as_str()).cloned())
        })
    }

    /// The `*` policy, and the tenants that have a node, a token, a foreign CA or a record here, by name.
    pub fn list_tenants(&self) -> tenantry_core::Result<Vec<TenantInfo>> {
        self.read(|store, view| {
            view.require(Role::Region)?;
            let records = all_records(store, Policies::All)?;
            let enrolled = view.state.tenants(store)?.into_iter().filter(Tenant::is_ordinary).map(Subject::Tenant);
            let subjects: BTreeSet<_> = records.iter().map(|record| record.tenant.clone()).chain(enrolled).collect();
            let bundle = view.bundle_with(records)?;
            let listed = subjects.into_iter().map(|subject| describe(&bundle, subject));
            Ok(listed.filter(|it| it.tenant != Subject::Others || it.policy.is_some()).collect())
        })
    }

    /// Suspends or resumes a tenant in this region's own record, and says whether that changed anything.
    pub fn set_suspended(&self, tenant: &Tenant, suspended: bool) -> tenantry_core::Result<bool> {
        self.change(|change| {
            change.check_known(tenant)?;
            let changed = change.amend(&Subject::Tenant(tenant.clone()), |record| record.suspended = suspended)?;
            if changed {
                change.note(if suspended { "suspend tenant" } else { "resume tenant" }, tenant);
            }
            Ok(changed)
        })
    }

    /// Drops the region's own policy for a subject, so that the followed region's or a `*` policy governs it. Returns
    /// whether there was one. A suspension and a tombstone stay.
    pub fn unset_policy(&self, subject: &Subject) -> tenantry_core::Result<bool> {
        self.change(|change| {
            let changed = change.amend(subject, |record| record.policy = None)?;
            if changed {
                change.note("unset policy", subject);
            }
            Ok(changed)
        })
    }

    /// Revokes a tenant's nodes and tokens, ends its shares in both directions, and leaves a tombstone. With `purge`,
    /// the region's brokers also delete all that they store for it.
    pub fn remove_tenant(&self, tenant: &Tenant, purge: bool) -> tenantry_core::Result<Removed> {
        self.change(|change| change.remove_tenant(tenant, purge))
    }
}

impl View {
    pub(crate) fn bundle_about(&self, store: &dyn Store, subject: &Subject) -> Result<Bundle> {
        self.require(Role::Region)?;
        self.bundle_with(self.records_about(store, [subject].into_iter())?)
    }
}

fn governing<'a>(bundle: &'a Bundle, subject: &Subject) -> Option<&'a PolicyRecord> {
    subject.tenant().map_or_else(|| bundle.policies().for_others(), |tenant| bundle.policy_of(tenant.as_str()))
}

fn describe(bundle: &Bundle, tenant: Subject) -> TenantInfo {
    let record = governing(bundle, &tenant);
    let rules = record.and_then(PolicyRecord::rules);
    let removed = record.is_some_and(|record| record.removed);
    let suspended = tenant.tenant().is_some_and(|tenant| bundle.suspended_by(tenant.as_str()).is_some());
    TenantInfo {
        tenant,
        state: [(removed, "removed"), (suspended, "suspended")]
            .iter()
            .find(|it| it.0)
            .map_or("active", |it| it.1)
            .into(),
        suspended,
        removed,
        policy: record.filter(|_| !removed).map(|record| record.tenant.clone()),
        region: record.map(|record| record.region.clone()),
        sequence: record.map(|record| record.sequence),
        groups: rules.map_or(0, |rules| rules.groups().len()),
        shares: rules.map_or(0, |rules| rules.shares().len()),
    }
}

/// The guests that the shares of `rules` list by name.
fn named_guests(rules: &Rules) -> BTreeSet<&Tenant> {
    let named = rules.shares().iter().filter_map(|share| match &share.with {
        TenantSet::Only(guests) => Some(guests),
        TenantSet::All => None,
    });
    named.flatten().collect()
}

fn compare(store: &dyn Store, view: &View, mandate: &Mandate, files: &[PolicyFile]) -> Result<Vec<Applied>> {
    view.require(Role::Region)?;
    for PolicyFile { subject, rules, .. } in files.iter().filter(|_| *mandate != Mandate::Region) {
        let held = store.policy(view.fingerprint(), subject)?.map(|stored| stored.record()).transpose()?;
        mandate.check_policy(subject, held.as_ref().and_then(PolicyRecord::rules), rules)?;
    }
    let mut applied = BTreeSet::new();
    if let Some(file) = files.iter().find(|file| !applied.insert(file.subject.clone())) {
        return Err(Error::PolicyGivenTwice(file.subject.clone()));
    }
    let guests = files.iter().flat_map(|file| named_guests(&file.rules)).cloned().map(Subject::Tenant);
    let subjects: BTreeSet<_> = guests.chain(applied.iter().cloned()).collect();
    let bundle = view.bundle_with(view.records_about(store, subjects.iter())?)?;
    let compare = |PolicyFile { subject, rules, .. }: &PolicyFile| {
        let previous = governing(&bundle, subject).cloned();
        let own = previous.as_ref().filter(|it| it.region == view.state.name && it.tenant == *subject);
        let suspended_by = subject.tenant().and_then(|tenant| bundle.suspended_by(tenant.as_str()));
        let stays_removed = |guest: &&Tenant| {
            bundle.is_removed(guest.as_str()) && !applied.contains(&Subject::Tenant((*guest).clone()))
        };
        Applied {
            subject: subject.clone(),
            changed: own.and_then(PolicyRecord::rules) != Some(rules),
            difference: rules
                .difference_from(previous.as_ref().and_then(PolicyRecord::rules).unwrap_or(&Rules::default())),
            suspended_by: suspended_by
                .filter(|by| **by != view.state.name || own.is_none_or(|it| !it.removed))
                .cloned(),
            removed_guests: named_guests(rules).into_iter().filter(stays_removed).cloned().collect(),
            previous,
        }
    };
    Ok(files.iter().map(compare).collect())
}

impl Batch<'_> {
    /// Ends the shares that name `guest` in the region's own policies, and returns whose they were.
    fn end_shares_with(&mut self, guest: &Tenant) -> Result<Vec<Subject>> {
        let mut hosts = Vec::new();
        for record in all_records(self.store, Policies::Concerning(guest))? {
            let policy = record.policy.as_ref().map(|rules| rules.without_guest(guest));
            if record.region == self.view.state.name && policy != record.policy {
                hosts.push(record.tenant.clone());
                self.publish(PolicyRecord { policy, ..record })?;
            }
        }
        Ok(hosts)
    }
}

impl Change<'_> {
    fn apply_policies(&mut self, files: &[PolicyFile]) -> Result<Vec<Applied>> {
        let applied = compare(self.store, &self.view, &self.mandate, files)?;
        files.iter().try_for_each(|file| self.store.set_policy_text(&file.subject, Some(&file.text)))?;
        let changed = || files.iter().zip(&applied).filter(|(_, applied)| applied.changed);
        self.edit_policies(|batch| {
            changed().try_for_each(|(file, _)| {
                let mut record = PolicyRecord { policy: Some(file.rules.clone()), ..batch.own(&file.subject)? };
                if record.removed {
                    // The name now belongs to a new tenant, which is not suspended. A broker that has yet to carry out
                    // the purge must then drop only the messages from before this time.
                    (record.removed, record.suspended) = (false, false);
                    record.purge.iter_mut().for_each(|purge| purge.before = purge.before.or(Some(batch.millis)));
                }
                batch.publish(record)
            })
        })?;
        // A restored region may have got the tombstone back and still hold the keys, which the new tenant must not get.
        for previous in applied.iter().filter_map(|it| it.previous.as_ref()) {
            if let Some(tenant) = previous.tenant.tenant().filter(|_| previous.removed)
                && previous.region == self.view.state.name
            {
                self.erase_group_keys(tenant)?;
            }
        }
        changed().for_each(|(file, it)| {
            self.note("apply policy", format!("{}: {}", file.subject, it.difference.join("; ")))
        });
        Ok(applied)
    }

    /// Signs the region's record about a subject again, if `edit` changes it.
    fn amend(&mut self, subject: &Subject, edit: impl FnOnce(&mut PolicyRecord)) -> Result<bool> {
        self.view.require(Role::Region)?;
        self.edit_policies(|batch| {
            let old = batch.own(subject)?;
            let mut new = old.clone();
            edit(&mut new);
            if new.policy.is_none() {
                batch.store.set_policy_text(subject, None)?;
            }
            if new == old { Ok(false) } else { batch.publish(new).map(|()| true) }
        })
    }

    fn remove_tenant(&mut self, tenant: &Tenant, purge: bool) -> Result<Removed> {
        self.check_known(tenant)?;
        let is_enrolled = self.view.state.tenants(self.store)?.contains(tenant) || self.view.state.was_restored();
        let nodes = if is_enrolled { self.revoke(&Target::Tenant(tenant.clone()))? } else { Vec::new() };
        self.erase_group_keys(tenant)?;
        let millis = self.millis;
        self.amend(&Subject::Tenant(tenant.clone()), |record| {
            (record.policy, record.removed) = (None, true);
            if purge {
                let number = next_sequence(record.purge.map_or(0, |purge| purge.number), millis);
                record.purge = Some(Purge { number, before: None });
            }
        })?;
        let hosts = self.edit_policies(|batch| batch.end_shares_with(tenant))?;
        self.note(if purge { "remove and purge tenant" } else { "remove tenant" }, tenant);
        Ok(Removed { nodes, hosts })
    }

    /// Refuses a name that is most likely a slip: nothing here mentions it, and no other region may speak for it.
    fn check_known(&self, tenant: &Tenant) -> Result<()> {
        self.view.require(Role::Region)?;
        let subject = Subject::Tenant(Tenant::ordinary(tenant.as_str())?);
        let enrolled = self.view.state.tenants(self.store)?;
        let others = self.view.mesh.regions().iter().filter(|(name, _)| **name != self.view.state.name);
        let is_known = enrolled.contains(tenant)
            || self.view.state.foreign_cas.has_ever_served(tenant)
            || self.view.records_about(self.store, [&subject].into_iter())?.iter().any(|it| it.tenant == subject)
            || others.filter_map(|(_, member)| member.scope.as_ref()).any(|scope| scope.contains(tenant.as_str()));
        let similar = enrolled.into_iter().find(|it| it.as_str().eq_ignore_ascii_case(tenant.as_str()));
        if is_known { Ok(()) } else { Err(Error::NoSuchTenant { tenant: tenant.clone(), similar }) }
    }

    /// Refuses a token for a removed tenant, whose agents would pass for those of a later one.
    pub(crate) fn check_not_removed(&self, tenant: &Tenant) -> Result<()> {
        let bundle = self.view.bundle_about(self.store, &Subject::Tenant(tenant.clone()))?;
        match bundle.policy_of(tenant.as_str()).filter(|record| record.removed) {
            Some(tombstone) => Err(Error::TenantRemoved { tenant: tenant.clone(), by: tombstone.region.clone() }),
            None => Ok(()),
        }
    }
}
