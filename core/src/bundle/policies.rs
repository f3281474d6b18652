//! The tenant policies that a node holds: those of its own region, and those of the region that its own follows.

use std::fmt;
use std::sync::Arc;

use rpds::{HashTrieMapSync, RedBlackTreeMapSync};
use serde::{Deserialize, Serialize};

use super::Bundle;
use crate::policy::{MAX_POLICY_FILE, Rules, Subject};
use crate::statement::{self, Claims};
use crate::{Error, ErrorKind, Fingerprint, Region, Result, Tenant, text};

/// An order to delete all that a broker stores for a removed tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purge {
    /// Rises with each purge of the name. A broker stores the last number that it has carried out, and acts only on a
    /// higher one.
    pub number: u64,
    /// When, in milliseconds, the name was given to a later tenant. Until that happens there is no such time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<u64>,
}

impl Purge {
    /// Whether it takes what a broker stored at this time, in milliseconds.
    pub fn covers(self, stored_at: u64) -> bool {
        self.before.is_none_or(|before| stored_at < before)
    }
}

/// All that one region says about one tenant. It prints as a phrase that names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyRecord {
    /// The region that signs it.
    pub region: Region,
    /// Whom it is about.
    pub tenant: Subject,
    /// Rises with every change.
    pub sequence: u64,
    /// The policy, unless the tenant was only suspended, or is removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<Rules>,
    /// Whether the tenant is suspended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspended: bool,
    /// Whether this is the tombstone of a removed tenant.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub removed: bool,
    /// The latest purge of the name, which later records repeat for brokers that were offline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub purge: Option<Purge>,
}

impl Claims for PolicyRecord {
    const TYP: &'static str = "tenantry-policy";
    const LIMIT: usize = 3 * MAX_POLICY_FILE;
}

impl PolicyRecord {
    /// A record that says nothing yet.
    pub fn new(region: Region, tenant: Subject) -> Self {
        Self { region, tenant, sequence: 0, policy: None, suspended: false, removed: false, purge: None }
    }

    /// The policy, unless there is none or the tenant is removed.
    pub fn rules(&self) -> Option<&Rules> {
        self.policy.as_ref().filter(|_| !self.removed)
    }

    /// Reads a record with no check of its signature, from a store that is trusted as the key beside it is.
    pub fn from_stored(signed: &str) -> Result<Self> {
        let payload = text::decode("a stored policy", signed.split('.').nth(1).unwrap_or_default())?;
        serde_json::from_slice(&payload).map_err(|_| ErrorKind::Malformed.because("a stored policy is damaged"))
    }

    /// Whether it settles which policy the tenant has. A suspension alone does not.
    fn governs(&self) -> bool {
        self.policy.is_some() || self.removed
    }
}

impl fmt::Display for PolicyRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.removed { "removal" } else { "policy" };
        write!(f, "the {what} of tenant '{}' by region '{}', sequence {}", self.tenant, self.region, self.sequence)
    }
}

/// How far a region's own policies have come. A restored region learns from it whether it has them all back, also
/// from a node that holds only some.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The sum of the sequences of the region's policy records. None is ever deleted, so each change raises it.
    pub total: u64,
}

impl Claims for Checkpoint {
    const TYP: &'static str = "tenantry-checkpoint";
    const LIMIT: usize = 1 << 10;
}

/// A region whose policies count, with the key that must have signed them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Author {
    /// Its name.
    pub region: Region,
    /// The fingerprint of its region key.
    pub key: Fingerprint,
}

/// Changes to the policies since a cursor, as part of an [`Update`](super::Update). They have a cursor of their own,
/// so that a node of an earlier release, which passes them over, gets them all once it is upgraded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PolicyUpdate {
    /// The cursor that the changes start from.
    pub since: u64,
    /// The cursor that they lead to.
    pub cursor: u64,
    /// The region's newest cursor. It is above `cursor` if more changes are left than one update holds.
    pub head: u64,
    /// The region that `--policy-from` names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<Author>,
    /// The one tenant whose policy is sent, unless all are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<Tenant>,
    /// Each [`PolicyRecord`] that changed, as its author signed it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signed: Vec<Arc<str>>,
    /// With `only`, the shares that other tenants give to that tenant.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extracts: Vec<PolicyRecord>,
    /// The region's signed [`Checkpoint`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Arc<str>>,
}

#[derive(Debug)]
struct Held {
    record: PolicyRecord,
    /// `None` for an extract.
    signed: Option<Arc<str>>,
    /// The cursor of the update that brought it.
    changed: u64,
}

/// What the own region and the followed one say about one subject.
#[derive(Clone, Debug, Default)]
struct Layers {
    own: Option<Arc<Held>>,
    followed: Option<Arc<Held>>,
}

/// The policies in a [`Bundle`]. A clone shares them, and a change copies only the path to the tenant that changed.
#[derive(Clone, Debug, Default)]
pub struct Policies {
    cursor: u64,
    head: u64,
    follows: Option<Author>,
    only: Option<Tenant>,
    /// Whether any update has been taken.
    received: bool,
    /// Whether some policies that were already in force are still to come.
    incomplete: bool,
    tenants: HashTrieMapSync<Tenant, Layers>,
    others: Layers,
    purges: RedBlackTreeMapSync<Tenant, Purge>,
    checkpoint: Option<Arc<str>>,
}

/// A region sends one content for each cursor, so the records themselves need no comparing.
impl PartialEq for Policies {
    fn eq(&self, other: &Self) -> bool {
        (self.cursor, &self.follows, &self.only, self.received, self.incomplete)
            == (other.cursor, &other.follows, &other.only, other.received, other.incomplete)
    }
}

impl Eq for Policies {}

impl Policies {
    /// Where the next update starts. It is 0 until the region has sent a policy.
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// The region's newest cursor, as of the last update.
    pub fn head(&self) -> u64 {
        self.head
    }

    /// Whether the region has ever sent an update of policies.
    pub fn were_received(&self) -> bool {
        self.received
    }

    /// Whether these are later than `other`, which came from the same region.
    pub fn supersede(&self, other: &Self) -> bool {
        match (self.received, other.received) {
            (true, true) if self.only == other.only => self.cursor > other.cursor,
            (true, true) => self.head >= other.head,
            (received, _) => received,
        }
    }

    /// Whether the [changes since](Self::changes_since) the cursor of `earlier` are all that lead from there to here.
    pub fn continue_from(&self, earlier: &Self) -> bool {
        (1..=self.cursor).contains(&earlier.cursor) && (&self.only, &self.follows) == (&earlier.only, &earlier.follows)
    }

    /// The `*` policy: the own region's, or else the followed region's, which counts only within that one's scope.
    pub fn for_others(&self) -> Option<&PolicyRecord> {
        let records = [&self.others.own, &self.others.followed].into_iter().flatten().map(|held| &held.record);
        records.into_iter().find(|record| record.policy.is_some())
    }

    /// The one tenant whose policy is held, unless all are.
    pub fn only(&self) -> Option<&Tenant> {
        self.only.as_ref()
    }

    /// Whether the policy of `tenant` is kept from this node, which is an agent of another.
    pub fn hides(&self, tenant: &str) -> bool {
        self.only.as_ref().is_some_and(|only| only.as_str() != tenant)
    }

    /// Whether some policies that were already in force are still to come. No tenant is admitted until they have.
    pub fn is_incomplete(&self) -> bool {
        self.incomplete
    }

    /// The own region's records as they were signed, which a region restored from backup needs back.
    pub fn own_records(&self) -> impl Iterator<Item = &Arc<str>> {
        self.tenants.values().chain([&self.others]).filter_map(|layers| layers.own.as_ref()?.signed.as_ref())
    }

    /// The newest signed [`Checkpoint`] that the region has sent.
    pub fn checkpoint(&self) -> Option<&Arc<str>> {
        self.checkpoint.as_ref()
    }

    /// The update that leads from the cursor `since` to these policies, for storing them.
    pub fn changes_since(&self, since: u64) -> PolicyUpdate {
        // A node that only lags must not look incomplete when it reads this back.
        let head = if self.incomplete { self.head } else { self.cursor };
        let (follows, only) = (self.follows.clone(), self.only.clone());
        let mut update = PolicyUpdate { since, cursor: self.cursor, head, follows, only, ..Default::default() };
        update.checkpoint.clone_from(&self.checkpoint);
        let held = self.tenants.values().chain([&self.others]).flat_map(|layers| [&layers.own, &layers.followed]);
        for held in held.flatten().filter(|held| held.changed > since) {
            match &held.signed {
                Some(signed) => update.signed.push(signed.clone()),
                None => update.extracts.push(held.record.clone()),
            }
        }
        update
    }

    /// What stands in for policies that a node had and whose file is gone.
    pub(super) fn missing() -> Self {
        Self { incomplete: true, ..Self::default() }
    }

    /// Takes an update, reading each signed record with `read`, and returns the errors of those that were skipped.
    fn apply(
        &mut self,
        own: &Region,
        update: PolicyUpdate,
        read: impl Fn(&str) -> Result<PolicyRecord>,
    ) -> Result<Vec<Error>> {
        let PolicyUpdate { since, cursor, head, follows, only, signed, extracts, checkpoint } = update;
        let starts_over = since == 0 && only != self.only;
        if head < self.head || !starts_over && (cursor < self.cursor || since > self.cursor || only != self.only) {
            return Err(ErrorKind::Replayed.because(format!(
                "the policies lead from cursor {since} to {cursor}, and this bundle's are at {}; they were ignored",
                self.cursor,
            )));
        }
        if starts_over {
            *self = Self { only, ..Self::default() };
        }
        self.incomplete = cursor < head && (self.incomplete || self.cursor == 0 || follows != self.follows);
        if follows != self.follows {
            self.others.followed = None;
            for (tenant, layers) in self.tenants.clone().iter().filter(|(_, layers)| layers.followed.is_some()) {
                self.tenants.insert_mut(tenant.clone(), Layers { own: layers.own.clone(), followed: None });
            }
        }
        (self.cursor, self.head, self.follows, self.received) = (cursor, head, follows, true);
        self.checkpoint = checkpoint.or(self.checkpoint.take());

        let signed = signed.into_iter().map(|it| Ok(Held { record: read(&it)?, signed: Some(it), changed: cursor }));
        let extracts = extracts.into_iter().map(|record| Ok(Held { record, signed: None, changed: cursor }));
        let skipped = signed.chain(extracts).filter_map(|held| held.and_then(|held| self.hold(own, held)).err());
        Ok(skipped.map(|error| error.context("skipped a tenant's policy")).collect())
    }

    fn hold(&mut self, own: &Region, held: Held) -> Result<()> {
        let (record, is_own) = (&held.record, held.record.region == *own);
        let (tenant, purge) = (record.tenant.tenant().cloned(), record.purge.filter(|_| is_own));
        let layers = tenant.as_ref().map_or(Some(&self.others), |tenant| self.tenants.get(tenant));
        let mut layers = layers.cloned().unwrap_or_default();
        let layer = if is_own { &mut layers.own } else { &mut layers.followed };
        if let Some(seen) = layer.as_ref().map(|old| old.record.sequence).filter(|seen| *seen > record.sequence) {
            return Err(ErrorKind::Replayed.because(format!("{record} is older than {seen}, which was already seen")));
        }
        *layer = Some(Arc::new(held));
        match tenant {
            None => self.others = layers,
            Some(tenant) => {
                purge.into_iter().for_each(|purge| self.purges.insert_mut(tenant.clone(), purge));
                self.tenants.insert_mut(tenant, layers);
            }
        }
        Ok(())
    }
}

impl Bundle {
    /// The tenant policies.
    pub fn policies(&self) -> &Policies {
        &self.policies
    }

    /// This bundle with policies that were stored apart from it.
    #[must_use]
    pub fn with_policies(self, policies: Policies) -> Self {
        Self { has_policies: policies.received || policies.incomplete, policies, ..self }
    }

    /// The later of each part of two bundles of one region key. Policies have a cursor of their own, so two threads or
    /// processes may each have the later of one part.
    #[must_use]
    pub fn latest(&self, other: Self) -> Self {
        let is_missing = |bundle: &Self| !bundle.policies.received && bundle.policies.incomplete;
        let takes_policies =
            other.policies.supersede(&self.policies) || (is_missing(&other) && !self.policies.received);
        let policies = if takes_policies { &other.policies } else { &self.policies }.clone();
        if other.is_later_than(self) { other } else { self.clone() }.with_policies(policies)
    }

    /// `policies` after a stored update, which is trusted as the key beside it is.
    pub fn load_policies(&self, mut policies: Policies, stored: PolicyUpdate) -> Result<Policies> {
        let skipped = policies.apply(&self.region, stored, PolicyRecord::from_stored)?;
        skipped.into_iter().find(|error| error.kind() != ErrorKind::Replayed).map_or(Ok(policies), Err)
    }

    /// Takes the policies of an update whose own signature has been checked.
    pub(super) fn apply_policies(&mut self, update: PolicyUpdate) -> Result<Vec<Error>> {
        let own = Author { region: self.region.clone(), key: self.key };
        let follows = update.follows.clone();
        let read = |signed: &str| {
            let (key, record) = statement::read_key_signed::<PolicyRecord>(signed)?;
            let author = if record.region == own.region { Some(&own) } else { follows.as_ref() };
            if author.is_none_or(|author| author.region != record.region || author.key != key) {
                return Err(ErrorKind::Untrusted.because(format!("{record} has key {key}, which signs no policy here")));
            }
            Ok(record)
        };
        self.has_policies = true;
        self.policies.apply(&self.region, update, read)
    }

    /// The records that count for a tenant, of one subject: the own region's, then the followed region's if that may
    /// speak for the tenant.
    fn counting<'a>(&'a self, layers: Option<&'a Layers>, tenant: &str) -> impl Iterator<Item = &'a PolicyRecord> {
        let is_in_scope = move |_: &&Arc<Held>| {
            let author = self.policies.follows.as_ref();
            let trust = author.and_then(|author| self.get(author.region.as_str()).filter(|it| it.key == author.key));
            trust.and_then(|trust| trust.scope.as_ref()).is_some_and(|scope| scope.contains(tenant))
        };
        let followed = layers.and_then(|it| it.followed.as_ref()).into_iter().filter(is_in_scope);
        layers.and_then(|it| it.own.as_ref()).into_iter().chain(followed).map(|held| &held.record)
    }

    fn records_of<'a>(&'a self, tenant: &str) -> impl Iterator<Item = &'a PolicyRecord> {
        let tenants = &self.policies.tenants;
        self.counting(if tenants.is_empty() { None } else { tenants.get(tenant) }, tenant)
    }

    /// The record whose policy or tombstone governs a tenant: the own region's, else the followed region's, else
    /// their `*` policies in that order.
    pub fn policy_of(&self, tenant: &str) -> Option<&PolicyRecord> {
        self.records_of(tenant).find(|record| record.governs()).or_else(|| {
            let others = Some(&self.policies.others).filter(|_| !self.policies.hides(tenant));
            self.counting(others, tenant).find(|record| record.policy.is_some())
        })
    }

    /// Whether a tombstone governs the tenant.
    pub fn is_removed(&self, tenant: &str) -> bool {
        self.policy_of(tenant).is_some_and(|record| record.removed)
    }

    /// The region that has suspended a tenant, if the own or the followed one has.
    pub fn suspended_by(&self, tenant: &str) -> Option<&Region> {
        self.records_of(tenant).find(|record| record.suspended).map(|record| &record.region)
    }

    /// The latest purge of each name that the own region has ever purged.
    pub fn purges(&self) -> impl Iterator<Item = (&Tenant, Purge)> {
        self.policies.purges.iter().map(|(tenant, purge)| (tenant, *purge))
    }
}
