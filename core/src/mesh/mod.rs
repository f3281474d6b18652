//! Grants, peerings and gossip: how a service comes to trust other regions.
//!
//! A [`Mesh`] holds the newest signed record of every region and global that a service has been introduced to. Scope
//! is never sent or accumulated: it is recomputed from those records, so a withdrawal spreads as surely as a grant.

mod gossip;
mod scope;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use gossip::{Batch, Merged};
use serde::{Deserialize, Serialize};

use crate::bundle::{RegionUpdate, Update};
use crate::record::{Addresses, Record, next_sequence};
use crate::statement::{self, Claims};
use crate::{Fingerprint, KeySigner, Region, Result, Tenant, TenantSet};

/// The most bytes of other regions' records in an update, which then fits [`MAX_BUNDLE`](crate::bundle::MAX_BUNDLE).
const FOREIGN_RECORDS: usize = 32 << 20;

/// A grant or a peering, as one of its two ends states it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edge {
    /// The fingerprint of the other end's key.
    pub key: Fingerprint,
    /// The tenants that the edge carries, both ways.
    pub tenants: TenantSet,
    /// A fabric root's statement about the region at the other end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<String>,
}

/// A global's own statement of its direct grants and peerings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GlobalRecord {
    /// The global's name. Only its key identifies it.
    pub global: Region,
    /// Rises with every change.
    pub sequence: u64,
    /// The regions that joined it.
    pub regions: BTreeMap<Region, Edge>,
    /// Its peers. A peering counts only while both ends list it.
    pub peers: BTreeMap<Region, Edge>,
    /// Where it is reached. The first release gives none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addresses: Option<Addresses>,
}

impl GlobalRecord {
    /// A record with no grant and no peering.
    pub fn new(global: Region, sequence: u64) -> Self {
        Self { global, sequence, regions: BTreeMap::new(), peers: BTreeMap::new(), addresses: None }
    }
}

impl Claims for GlobalRecord {
    const TYP: &'static str = "tenantry-global";
    const LIMIT: usize = Record::LIMIT;
}

/// The service from whose position scopes are computed.
#[derive(Clone, Debug)]
pub struct Viewpoint {
    /// The service's name.
    pub name: Region,
    /// The fingerprint of its key.
    pub key: Fingerprint,
    /// For a region, the globals that it joined. `None` for a global.
    pub joined: Option<Vec<Edge>>,
    /// The fabric root that must have certified every other region.
    pub root: Option<Fingerprint>,
}

/// A record as it was signed, after its signature was checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Held {
    /// The statement.
    pub signed: Arc<str>,
    /// Its sequence number.
    pub sequence: u64,
    /// The neighbour that sent it, to which it is not sent back.
    source: Option<Fingerprint>,
    changed: u64,
}

/// What a service knows of one region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// The key to which its name is pinned.
    pub key: Fingerprint,
    /// The tenants that it may speak for, or `None` if no path leads to it.
    pub scope: Option<TenantSet>,
    /// Its newest record.
    pub record: Option<Held>,
    /// Another key that some global grants this name, and that is refused.
    pub conflict: Option<Fingerprint>,
    /// Whether an operator dropped `key`, so that the next key takes its place.
    pub dropped: bool,
    /// Every tenant that was ever in its scope. Their agents get its updates, so they learn when the scope narrows.
    ever: TenantSet,
    /// The digest of a root and certificate that were checked together, and the tenants that those allow.
    certified: Option<(Fingerprint, TenantSet)>,
    changed: u64,
}

impl Member {
    fn new(key: Fingerprint) -> Self {
        let ever = TenantSet::NONE;
        Self { key, scope: None, record: None, conflict: None, dropped: false, ever, certified: None, changed: 0 }
    }

    /// The bytes of its record, if it is another region and trusted.
    fn foreign_size(&self) -> usize {
        let foreign = self.record.as_ref().filter(|held| held.source.is_some() && self.scope.is_some());
        foreign.map_or(0, |held| held.signed.len())
    }

    fn update(&self, region: &Region, scope: Option<TenantSet>) -> RegionUpdate {
        let record = self.record.as_ref().filter(|_| scope.is_some()).map(|held| held.signed.to_string());
        RegionUpdate::new(region.clone(), self.key, scope, record)
    }
}

/// What a service knows of one global.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Introducer {
    /// Its newest record.
    pub record: GlobalRecord,
    /// The same, as it was signed.
    pub held: Held,
}

/// One piece of a [`Mesh`], for storing it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// A region, by name.
    Region(Region, Arc<Member>),
    /// A global, by key.
    Global(Fingerprint, Arc<Introducer>),
}

impl Entry {
    /// The key under which this entry is stored. A later version of the entry has the same one.
    pub fn id(&self) -> String {
        match self {
            Self::Region(name, _) => format!("region/{name}"),
            Self::Global(key, _) => format!("global/{key}"),
        }
    }

    /// The cursor of its last change.
    pub fn changed(&self) -> u64 {
        match self {
            Self::Region(_, member) => member.changed,
            Self::Global(_, introducer) => introducer.held.changed,
        }
    }
}

/// A service's knowledge of the mesh. A clone shares the records. Times here are in milliseconds.
#[derive(Clone, Debug, Default)]
pub struct Mesh {
    cursor: u64,
    regions: BTreeMap<Region, Arc<Member>>,
    globals: BTreeMap<Fingerprint, Arc<Introducer>>,
}

impl Mesh {
    /// Rises with every change.
    pub fn cursor(&self) -> u64 {
        self.cursor
    }

    /// Every region that was ever introduced.
    pub fn regions(&self) -> &BTreeMap<Region, Arc<Member>> {
        &self.regions
    }

    /// Every global whose record is held.
    pub fn globals(&self) -> &BTreeMap<Fingerprint, Arc<Introducer>> {
        &self.globals
    }

    /// The entries that changed after the cursor `since`.
    pub fn entries(&self, since: u64) -> impl Iterator<Item = Entry> {
        let regions = self.regions.iter().filter(move |(_, member)| member.changed > since);
        let globals = self.globals.iter().filter(move |(_, introducer)| introducer.held.changed > since);
        let regions = regions.map(|(name, member)| Entry::Region(name.clone(), member.clone()));
        regions.chain(globals.map(|(key, introducer)| Entry::Global(*key, introducer.clone())))
    }

    /// Loads an entry from the service's own store. Its signature was checked before it was stored.
    pub fn load(&mut self, entry: Entry) {
        self.cursor = self.cursor.max(entry.changed());
        match entry {
            Entry::Region(name, member) => drop(self.regions.insert(name, member)),
            Entry::Global(key, introducer) => drop(self.globals.insert(key, introducer)),
        }
    }

    /// Signs and holds a region's own record.
    pub fn publish_region(&mut self, record: &Record, key: &dyn KeySigner, now_millis: u64) -> Result<()> {
        let held = self.hold(record.sign(key)?.into(), record.sequence, None, now_millis);
        let own =
            Member { scope: Some(TenantSet::All), ever: TenantSet::All, ..Member::new(key.public().fingerprint()) };
        self.put(&record.region, Member { record: Some(held), ..own }, now_millis);
        Ok(())
    }

    /// Signs and holds a global's own record. [`recompute`](Self::recompute) makes it count.
    pub fn publish_global(&mut self, record: GlobalRecord, key: &dyn KeySigner, now_millis: u64) -> Result<()> {
        let held = self.hold(statement::sign_with_key(&record, key)?.into(), record.sequence, None, now_millis);
        self.globals.insert(key.public().fingerprint(), Arc::new(Introducer { record, held }));
        Ok(())
    }

    /// Unpins the key of `region`. The next [`recompute`](Self::recompute) pins a key again, and picks the dropped
    /// one only if no other is granted.
    pub fn drop_pin(&mut self, region: &Region, now_millis: u64) -> Option<Fingerprint> {
        let old = self.regions.get(region).filter(|member| !member.dropped)?;
        let (key, ever) = (old.key, old.ever.clone());
        self.put(region, Member { dropped: true, ever, ..Member::new(key) }, now_millis);
        Some(key)
    }

    /// What a node at the cursor `since` lacks. With a `tenant`, only the regions that can matter to its agents.
    pub fn update(&self, since: u64, tenant: Option<&Tenant>) -> Update {
        self.update_with_partners(since, tenant, &TenantSet::NONE, false)
    }

    /// Like [`update`](Self::update), and with the regions that speak for the tenant's `partners`, whose signatures its
    /// agents must be able to verify. If `partners_changed`, those regions are sent whatever the cursor.
    pub fn update_with_partners(
        &self,
        since: u64,
        tenant: Option<&Tenant>,
        partners: &TenantSet,
        partners_changed: bool,
    ) -> Update {
        let for_tenant = |tenants: &TenantSet| tenant.is_none_or(|tenant| tenants.contains(tenant.as_str()));
        let matters = |tenants: &TenantSet| for_tenant(tenants) || tenants.intersect(partners) != TenantSet::NONE;
        let may_lack = |member: &Member| {
            member.changed > since || (partners_changed && member.scope.as_ref().is_some_and(|it| !for_tenant(it)))
        };
        let changed = self.regions.iter().filter(|(_, member)| may_lack(member) && matters(&member.ever));
        let too_large = self.first_size_over_budget();
        let regions = changed.map(|(region, member)| {
            member.update(
                region,
                member.scope.clone().filter(|scope| matters(scope) && member.foreign_size() < too_large),
            )
        });
        Update { since, cursor: self.cursor, regions: regions.collect(), policies: None }
    }

    /// The size from which other regions' records are left out of an update, so that the update stays within its limit
    /// and this region's revocations always reach its nodes. Nodes stop trusting a region that is left out, because
    /// they would miss its revocations.
    fn first_size_over_budget(&self) -> usize {
        let mut sizes: Vec<_> = self.regions.values().map(|member| member.foreign_size()).collect();
        sizes.sort_unstable();
        let mut total = 0;
        let over = sizes.into_iter().find(|size| {
            total += size;
            total > FOREIGN_RECORDS
        });
        over.unwrap_or(usize::MAX)
    }

    /// A complete update that trusts `region` and no other.
    pub fn update_of(&self, region: &Region) -> Update {
        let regions = self.regions.get(region).map(|member| member.update(region, member.scope.clone()));
        Update { since: 0, cursor: self.cursor, regions: regions.into_iter().collect(), policies: None }
    }

    fn advance(&mut self, now_millis: u64) -> u64 {
        self.cursor = next_sequence(self.cursor, now_millis);
        self.cursor
    }

    fn hold(&mut self, signed: Arc<str>, sequence: u64, source: Option<Fingerprint>, now_millis: u64) -> Held {
        Held { signed, sequence, source, changed: self.advance(now_millis) }
    }

    fn put(&mut self, region: &Region, member: Member, now_millis: u64) {
        let changed = self.advance(now_millis);
        self.regions.insert(region.clone(), Arc::new(Member { changed, ..member }));
    }
}
