//! Policies between services. A region sends its own to its globals, globals send all that they hold to their peers,
//! and a region fetches those of the one that it follows. A global sends only the tenants that an edge carries.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::bundle::PolicyRecord;
use tenantry_core::{Fingerprint, TenantSet, statement};
use tenantry_node::audit::{Event, Kind};

use super::{Batch, page};
use crate::Role;
use crate::error::{Error, Result};
use crate::store::{Policies, Store, StoredPolicy};
use crate::view::{Change, View};

/// The most refused policies of one exchange that get a line of their own in the log.
const MAX_LOGGED: usize = 10;

/// The part of a `/v1/sync` request that is about policies. A global of an earlier release ignores it.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PolicyOffer {
    /// The global's policy cursor, as far as the caller has fetched.
    pub(crate) since: u64,
    /// The keys whose policies a region wants. A global wants all.
    pub(crate) authors: Vec<Fingerprint>,
    /// Policies that the global lacks.
    pub(crate) signed: Vec<Arc<str>>,
}

/// Policies for a neighbour, and the cursor that they lead to.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PolicyPage {
    pub(crate) cursor: u64,
    pub(crate) signed: Vec<Arc<str>>,
}

impl PolicyPage {
    fn read(
        store: &dyn Store,
        which: Policies<'_>,
        since: u64,
        wanted: impl Fn(&StoredPolicy) -> bool,
    ) -> Result<Self> {
        store.atomically(|| {
            let head = store.policy_head()?.cursor;
            let (policies, more) = page(store, which, if since > head { 0 } else { since }, wanted)?;
            let cursor = policies.last().filter(|_| more).map_or(head, |last| last.changed);
            Ok(Self { cursor, signed: policies.into_iter().map(|policy| policy.signed).collect() })
        })
    }

    /// What a global sends to the peer with the key `to`, over an edge that carries `tenants`.
    pub(crate) fn for_peer(store: &dyn Store, since: u64, to: Fingerprint, tenants: &TenantSet) -> Result<Self> {
        Self::read(store, Policies::All, since, |policy| policy.source != Some(to) && is_carried(policy, tenants))
    }

    /// What a global sends to a region whose grant carries `tenants`. The region's own policies, which it asks for
    /// after a restore, all go back.
    pub(crate) fn for_region(
        store: &dyn Store,
        offer: &PolicyOffer,
        to: Fingerprint,
        tenants: &TenantSet,
    ) -> Result<Self> {
        let (Some(first), Some(last)) = (offer.authors.first(), offer.authors.last()) else {
            return Ok(Self { cursor: store.policy_head()?.cursor, signed: Vec::new() });
        };
        Self::read(store, Policies::SignedBy(*first, *last), offer.since, |it| {
            it.author == to || is_carried(it, tenants)
        })
    }

    /// What a region sends to a global.
    pub(crate) fn of_region(store: &dyn Store, since: u64, key: Fingerprint) -> Result<Self> {
        Self::read(store, Policies::SignedBy(key, key), since, |_| true)
    }
}

fn is_carried(policy: &StoredPolicy, tenants: &TenantSet) -> bool {
    policy.tenant.tenant().is_none_or(|tenant| tenants.contains(tenant.as_str()))
}

impl View {
    /// The keys whose policies a region fetches from its globals.
    pub(crate) fn wanted_authors(&self) -> Vec<Fingerprint> {
        let followed = self.policies.follows.as_ref().filter(|_| self.followed_scope().is_some());
        followed
            .map(|author| author.key)
            .into_iter()
            .chain(self.state.was_restored().then(|| self.fingerprint()))
            .collect()
    }

    /// Refuses a record that this service has no reason to hold. A global only relays, so it takes whatever a peer
    /// holds, and leaves the judgement of keys and scopes to the region that follows.
    fn check_policy(&self, key: Fingerprint, record: &PolicyRecord, from: Sender) -> Result<()> {
        let is_wanted = match (self.state.role, from) {
            (Role::Global, Sender::Global(_)) => true,
            (Role::Global, Sender::Region(sender)) => key == sender,
            _ if record.region == self.state.name => key == self.fingerprint(),
            (Role::Region, Sender::Global(_)) => {
                self.policies.follows.as_ref().is_some_and(|it| it.region == record.region && it.key == key)
            }
            _ => false,
        };
        if !is_wanted || i64::try_from(record.sequence).is_err() {
            return Err(Error::PolicyForged { record: record.to_string(), key });
        }
        let in_scope = |scope: &TenantSet| record.tenant.tenant().is_none_or(|it| scope.contains(it.as_str()));
        if self.state.role == Role::Region && key != self.fingerprint() && !self.followed_scope().is_some_and(in_scope)
        {
            return Err(Error::PolicyOutOfScope { record: record.to_string() });
        }
        Ok(())
    }
}

/// Who brought a policy.
#[derive(Clone, Copy)]
pub(crate) enum Sender {
    Region(Fingerprint),
    Global(Fingerprint),
    /// A node, or an operator with a node's files, after a restore.
    Node,
}

impl Batch<'_> {
    /// Stores a policy that is newer than the one held. The inner error says why it was refused.
    fn merge(&mut self, signed: &str, from: Sender) -> Result<Result<()>> {
        let (key, record) = match statement::read_key_signed::<PolicyRecord>(signed) {
            Ok(read) => read,
            Err(error) => return Ok(Err(error.into())),
        };
        if let Err(refusal) = self.view.check_policy(key, &record, from) {
            return Ok(Err(refusal));
        }
        let source = match from {
            Sender::Region(key) | Sender::Global(key) => Some(key),
            Sender::Node => None,
        };
        match self.store.policy(key, &record.tenant)?.map(|held| held.sequence) {
            Some(seen) if seen > record.sequence => Ok(Err(Error::PolicyOlder { record: record.to_string(), seen })),
            Some(seen) if seen == record.sequence => Ok(Ok(())),
            _ => self.hold(key, &record, signed, source).map(Ok),
        }
    }
}

impl Change<'_> {
    /// Takes each policy that is newer than the one held. A bad one is logged, and skipped alone.
    pub(crate) fn merge_policies(&mut self, signed: &[Arc<str>], from: Sender) -> Result<()> {
        let outcomes: Vec<_> = self.edit_policies(|batch| signed.iter().map(|it| batch.merge(it, from)).collect())?;
        let refusals: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
        let more = refusals.len().checked_sub(MAX_LOGGED).filter(|more| *more > 0);
        let lines = refusals.iter().take(MAX_LOGGED).map(|refusal| format!("ignored a policy: {refusal}"));
        for line in lines.chain(more.map(|more| format!("ignored {more} more policies"))) {
            tracing::warn!("{line}");
            self.audit(Event::new(Kind::Refused).action("merge").reason(line));
        }
        Ok(())
    }
}
