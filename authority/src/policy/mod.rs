//! Tenant policies at a service: signing a region's own, and keeping those that others signed.
//!
//! They stay in the store and are read by cursor, so that no change and no command has to load them all.

mod brokers;
mod relay;
mod tenants;
mod updates;

pub(crate) use brokers::brokers;
pub use brokers::{BrokerState, BrokerStatus};
pub(crate) use relay::{PolicyOffer, PolicyPage, Sender};
use tenantry_core::bundle::{Author, Checkpoint, PolicyRecord, PolicyUpdate};
use tenantry_core::policy::Subject;
use tenantry_core::record::next_sequence;
use tenantry_core::{Bundle, Fingerprint, TenantSet, statement};
pub use tenants::{Applied, Preview, Removed, TenantInfo};
pub(crate) use updates::{partners, update_for_node};

use crate::Role;
use crate::error::Result;
use crate::store::{Policies, PolicyHead, Store, StoredPolicy};
use crate::view::{Change, View};

/// The most bytes of policies in one request or reply. It equals the size limit of one policy, so any policy fits.
const PAGE: usize = <PolicyRecord as statement::Claims>::LIMIT;

/// The policies after the cursor `since` that are `wanted` and fit one page, and whether any are left over.
fn page(
    store: &dyn Store,
    which: Policies<'_>,
    since: u64,
    wanted: impl Fn(&StoredPolicy) -> bool,
) -> Result<(Vec<StoredPolicy>, bool)> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    store.policies_since(which, since, &mut |policy| {
        if wanted(&policy) {
            bytes += policy.signed.len();
            page.extend((bytes <= PAGE).then_some(policy));
        }
        bytes <= PAGE
    })?;
    Ok((page, bytes > PAGE))
}

impl View {
    /// The region that `--policy-from` names, once its key is known.
    fn author_to_follow(&self) -> Option<Author> {
        let region = self.state.settings.policy_from.clone().filter(|_| self.state.role == Role::Region)?;
        Some(Author { key: self.mesh.regions().get(&region)?.key, region })
    }

    /// The tenants for which the followed region's policies count.
    pub(crate) fn followed_scope(&self) -> Option<&TenantSet> {
        self.mesh.regions().get(&self.policies.follows.as_ref()?.region)?.scope.as_ref()
    }

    /// What a broker of this region knows of regions and their scopes, with `records` as its only policies.
    fn bundle_with(&self, records: Vec<PolicyRecord>) -> Result<Bundle> {
        let scopes = self.mesh.regions().iter().map(|(name, member)| (name.clone(), member.key, member.scope.clone()));
        let bundle = Bundle::new(self.state.name.clone(), self.fingerprint()).with_scopes(scopes);
        let stored = PolicyUpdate { follows: self.policies.follows.clone(), extracts: records, ..Default::default() };
        let policies = bundle.load_policies(Default::default(), stored)?;
        Ok(bundle.with_policies(policies))
    }

    /// What this region and the followed one say about these subjects and about `*`.
    fn records_about<'a>(
        &self,
        store: &dyn Store,
        subjects: impl Iterator<Item = &'a Subject>,
    ) -> Result<Vec<PolicyRecord>> {
        let authors = [Some(self.fingerprint()), self.policies.follows.as_ref().map(|author| author.key)];
        let mut records = Vec::new();
        for subject in subjects.chain([&Subject::Others]) {
            for author in authors.into_iter().flatten() {
                records.extend(store.policy(author, subject)?.map(|stored| stored.record()).transpose()?);
            }
        }
        Ok(records)
    }
}

fn all_records(store: &dyn Store, which: Policies<'_>) -> Result<Vec<PolicyRecord>> {
    let mut records = Vec::new();
    store.policies_since(which, 0, &mut |stored| {
        records.push(stored.record());
        true
    })?;
    records.into_iter().collect()
}

/// Policies that are being stored as one revision.
struct Batch<'a> {
    store: &'a dyn Store,
    view: &'a View,
    head: PolicyHead,
    millis: u64,
    /// Whether a policy of the region's own has changed.
    own_changed: bool,
    /// How much the records that it has signed have added to the total of its policies.
    added: u64,
}

impl Batch<'_> {
    fn advance(&mut self) -> u64 {
        self.head.cursor = next_sequence(self.head.cursor, self.millis);
        self.head.cursor
    }

    /// Stores a policy record, after the caller has checked its signature by `author`. `source` is the service that
    /// sent it, if any.
    fn hold(
        &mut self,
        author: Fingerprint,
        record: &PolicyRecord,
        signed: &str,
        source: Option<Fingerprint>,
    ) -> Result<()> {
        let guests = record.rules().filter(|_| self.view.state.role == Role::Region).map(|rules| rules.guests());
        let guests = match &guests {
            None => Vec::new(),
            Some(TenantSet::All) => vec!["*"],
            Some(TenantSet::Only(guests)) => guests.iter().map(|guest| guest.as_str()).collect(),
        };
        self.own_changed |= author == self.view.fingerprint() && self.view.state.role == Role::Region;
        let (tenant, sequence, changed) = (record.tenant.clone(), record.sequence, self.advance());
        self.store
            .save_policy(&StoredPolicy { author, tenant, sequence, changed, source, signed: signed.into() }, &guests)
    }

    /// The region's own record about `subject`, which says nothing if it has signed none.
    fn own(&self, subject: &Subject) -> Result<PolicyRecord> {
        let stored = self.store.policy(self.view.fingerprint(), subject)?;
        stored.map_or_else(|| Ok(PolicyRecord::new(self.view.state.name.clone(), subject.clone())), |it| it.record())
    }

    /// Signs and stores the region's next record about a subject.
    fn publish(&mut self, mut record: PolicyRecord) -> Result<()> {
        let earlier = record.sequence;
        record.sequence = next_sequence(earlier, self.millis);
        self.added += record.sequence - earlier;
        let signed = statement::sign_with_key(&record, &self.view.key)?;
        self.hold(self.view.fingerprint(), &record, &signed, None)
    }
}

impl Change<'_> {
    /// Stores what `work` does to the policies, as a new revision.
    fn edit_policies<T>(&mut self, work: impl FnOnce(&mut Batch<'_>) -> Result<T>) -> Result<T> {
        let view = self.view.clone();
        let (store, head, millis) = (self.store, view.policies.clone(), self.millis);
        let mut batch = Batch { store, view: &view, head, millis, own_changed: false, added: 0 };
        let outcome = work(&mut batch)?;
        if batch.own_changed {
            let checkpoint = Checkpoint { total: store.policy_total(view.fingerprint())? };
            batch.head.checkpoint = Some(statement::sign_with_key(&checkpoint, &view.key)?.into());
        }
        if batch.head != view.policies {
            let mut state = view.state.clone();
            state.recovery.iter_mut().for_each(|recovery| recovery.added += batch.added);
            store.set_policy_head(&batch.head)?;
            store.save_revision(view.revision + 1, &state, &[])?;
            self.view = View::load(store, &view)?;
        }
        Ok(outcome)
    }

    /// Moves a restored region's cursor past those that it gave out after its backup, so that nodes take its updates.
    pub(crate) fn pass_lost_cursors(&mut self) -> Result<()> {
        self.edit_policies(|batch| Ok((batch.head.cursor > 0).then(|| batch.advance()))).map(drop)
    }

    /// Drops the policies of a region that is no longer followed, or whose key has been replaced.
    pub(crate) fn follow_author(&mut self) -> Result<()> {
        let author = self.view.author_to_follow();
        if author == self.view.policies.follows {
            return Ok(());
        }
        self.edit_policies(|batch| {
            (batch.head.follows, batch.head.follows_since) = (author, batch.advance());
            batch.store.delete_policies_not_by(batch.view.fingerprint())
        })
    }
}
