//! The operations on tenant policies.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::bundle::{Author, PolicyRecord};
use tenantry_core::policy::Subject;
use tenantry_core::{Fingerprint, Tenant, Uid};
use tenantry_node::wire::Enforcement;

use crate::error::Result;

/// Where a service's policies stand. The field names are part of the store format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PolicyHead {
    /// Rises with every change.
    pub(crate) cursor: u64,
    /// The other region whose policies a region holds.
    pub(crate) follows: Option<Author>,
    /// The cursor at which `follows` last changed.
    pub(crate) follows_since: u64,
    /// A region's signed checkpoint of its own policies.
    #[serde(default)]
    pub(crate) checkpoint: Option<Arc<str>>,
}

/// The newest record that one region key has signed about one subject.
pub(crate) struct StoredPolicy {
    pub(crate) author: Fingerprint,
    pub(crate) tenant: Subject,
    pub(crate) sequence: u64,
    /// The cursor at which it was stored here.
    pub(crate) changed: u64,
    /// The neighbour that sent it, which need not be told.
    pub(crate) source: Option<Fingerprint>,
    pub(crate) signed: Arc<str>,
}

impl StoredPolicy {
    /// What it says. Its signature was checked before it was stored.
    pub(crate) fn record(&self) -> Result<PolicyRecord> {
        PolicyRecord::from_stored(&self.signed).map_err(crate::error::Error::damaged)
    }
}

/// Which policies to read.
#[derive(Clone, Copy)]
pub(crate) enum Policies<'a> {
    All,
    /// Those of either key.
    SignedBy(Fingerprint, Fingerprint),
    /// A tenant's own, the `*` ones, and those that share or once shared something with it.
    Concerning(&'a Tenant),
}

/// Signed tenant policies, and what brokers have said about them.
pub(crate) trait PolicyStore {
    fn policy_head(&self) -> Result<PolicyHead>;

    fn set_policy_head(&self, head: &PolicyHead) -> Result<()>;

    fn policy(&self, author: Fingerprint, tenant: &Subject) -> Result<Option<StoredPolicy>>;

    /// Gives `take` the policies that changed after the cursor `since`, oldest first, until it returns `false`.
    fn policies_since(&self, which: Policies<'_>, since: u64, take: &mut dyn FnMut(StoredPolicy) -> bool)
    -> Result<()>;

    /// The sum of the sequences of one key's policies.
    fn policy_total(&self, author: Fingerprint) -> Result<u64>;

    /// Replaces a policy, and adds `guests` to the tenants that it concerns. `*` stands for all.
    fn save_policy(&self, policy: &StoredPolicy, guests: &[&str]) -> Result<()>;

    /// The file that the region's own policy for a subject was last applied from.
    fn policy_text(&self, subject: &Subject) -> Result<Option<String>>;

    fn set_policy_text(&self, subject: &Subject, text: Option<&str>) -> Result<()>;

    /// Up to `limit` tenants that share, or once shared, something with `tenant`, in either direction. `*` among them
    /// means that it shares with every tenant. None is ever dropped, so that an agent that was told of their regions
    /// goes on hearing of those regions' revocations.
    fn partners(&self, tenant: &Tenant, limit: u32) -> Result<Vec<Subject>>;

    fn delete_policies_not_by(&self, author: Fingerprint) -> Result<()>;

    /// Notes what a broker enforces and the cursor of its policies. `None` is a broker of an earlier release.
    fn note_enforcement(&self, broker: &Uid, report: Option<(Enforcement, u64)>) -> Result<()>;
}
