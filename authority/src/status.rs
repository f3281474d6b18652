//! A report on a service, from its store alone.

use serde::{Deserialize, Serialize};
use tenantry_core::admin::Mandate;
use tenantry_core::{Fingerprint, Identity, PublicKey, Region, TenantSet};
use tenantry_node::client::Url;
use tenantry_node::now;

use crate::error::Result;
use crate::issuer::Stage;
use crate::policy::brokers;
use crate::store::{NodeCounts, Nodes, Store};
use crate::view::{Link, View};
use crate::{Authority, BrokerStatus, NodeInfo, Role, Settings};

/// The state of a region or a global. Times are Unix seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Which of the two it is.
    pub kind: Role,
    /// Its name.
    pub name: Region,
    /// The fingerprint that others pin.
    pub key: Fingerprint,
    /// The key itself, for a root to certify.
    pub public_key: PublicKey,
    /// Whether a process holds the directory. [`Authority::health`] tells whether that process answers.
    pub serving: bool,
    /// Whether it was restored, and issues nothing until it has its newest record.
    pub recovering: bool,
    /// `sqlite` or `postgresql`.
    pub store: String,
    /// What protects its private keys: `file`, `passphrase` or `pkcs11`.
    pub keys: String,
    /// Its settings.
    pub settings: Settings,
    /// A region's CAs, oldest first.
    pub cas: Vec<CaStatus>,
    /// A region's nodes.
    pub nodes: Option<Census>,
    /// The cursor of its newest tenant policies. It is 0 until there is one.
    pub policy_cursor: u64,
    /// A region's brokers that have a current leaf, and whether they enforce those policies.
    pub brokers: Vec<BrokerStatus>,
    /// The globals and regions that it is joined to.
    pub peers: Vec<PeerStatus>,
    /// Every region that it knows.
    pub regions: Vec<RegionStatus>,
}

/// One CA.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CaStatus {
    /// The fingerprint of its key.
    pub key: Fingerprint,
    /// `retired`, `signing` or `next`.
    pub state: String,
    /// Whether a company has certified it.
    pub adopted: bool,
    /// From when it signs, unless it is retired.
    pub signs_from: Option<u64>,
    /// Its last second.
    pub not_after: u64,
}

/// A summary of a region's nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Census {
    /// How many have a current leaf.
    pub valid: u64,
    /// How many have let theirs expire.
    pub expired: u64,
    /// How many are revoked.
    pub revoked: u64,
    /// The five that would expire first if the region stopped now.
    pub first_to_expire: Vec<NodeInfo>,
    /// The brokers with a current leaf that have yet to fetch the latest revocation.
    pub brokers_behind: Vec<Identity>,
}

/// A grant, a peering, or a global that was joined.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerStatus {
    /// What the other end is.
    pub kind: Role,
    /// Its name.
    pub name: Region,
    /// The fingerprint of its key.
    pub key: Fingerprint,
    /// The tenants that this end allows.
    pub tenants: TenantSet,
    /// Where this service dials it. The other end dials if there is none.
    pub url: Option<Url>,
    /// Whether this service has left it, and has yet to tell it so.
    pub leaving: bool,
    /// How dialling it last went.
    pub contact: Option<Contact>,
}

/// How dialling a global has gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Contact {
    /// Since when it has gone this way.
    pub since: u64,
    /// Why it fails, if it does.
    pub error: Option<String>,
}

/// One known region.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RegionStatus {
    /// Its name.
    pub name: Region,
    /// The key that it is pinned to, unless that was dropped.
    pub key: Option<Fingerprint>,
    /// The tenants that it may speak for, if it is trusted.
    pub scope: Option<TenantSet>,
    /// The seconds since its newest record was signed. A region signs one only when something changes.
    pub record_age: Option<u64>,
    /// A second key for its name, which is refused.
    pub conflict: Option<Fingerprint>,
}

impl RegionStatus {
    /// A region with no conflict, whose newest record has this `sequence`.
    pub fn new(name: Region, key: Fingerprint, scope: Option<TenantSet>, sequence: Option<u64>) -> Self {
        let record_age = sequence.map(|millis| now().saturating_sub(millis / 1000));
        Self { name, key: Some(key), scope, record_age, conflict: None }
    }
}

impl Authority {
    /// The service's state, whether or not it is serving.
    pub fn status(&self) -> tenantry_core::Result<Status> {
        let serving = self.acting.is_some() || self.is_served();
        self.read(|store, view| {
            let regions = view.mesh.regions().iter().map(|(name, member)| {
                let sequence = member.record.as_ref().map(|held| held.sequence);
                let status = RegionStatus::new(name.clone(), member.key, member.scope.clone(), sequence);
                RegionStatus { key: status.key.filter(|_| !member.dropped), conflict: member.conflict, ..status }
            });
            let status = Status {
                kind: view.state.role,
                name: view.state.name.clone(),
                key: view.fingerprint(),
                public_key: *view.key.public(),
                serving,
                recovering: view.state.recovery.is_some(),
                store: if store.is_shared() { "postgresql" } else { "sqlite" }.into(),
                keys: view.state.custody.name().into(),
                settings: view.state.settings.clone(),
                cas: cas(view),
                nodes: (view.state.role == Role::Region).then(|| census(store, view)).transpose()?,
                policy_cursor: view.policies.cursor,
                brokers: brokers(store, view, view.policies.cursor)?,
                peers: peers(store, view)?,
                regions: regions.collect(),
            };
            match self.mandate() {
                Mandate::Region => Ok(status),
                Mandate::Tenant(tenant) => {
                    Ok(status.for_tenant(store.nodes(&view.state.name, Nodes::OfTenant(tenant))?))
                }
            }
        })
    }
}

impl Status {
    /// What the administrator of the tenant with these nodes may see.
    fn for_tenant(mut self, mut nodes: Vec<NodeInfo>) -> Self {
        let (total, now) = (nodes.len(), now());
        nodes.retain(|node| node.revoked.is_none());
        let (revoked, active) = ((total - nodes.len()) as u64, nodes.len() as u64);
        nodes.retain(|node| node.not_after >= now);
        nodes.sort_by_key(|node| node.not_after);
        let (valid, brokers_behind) = (nodes.len() as u64, self.nodes.map(|it| it.brokers_behind).unwrap_or_default());
        nodes.truncate(5);
        self.settings.full_bundle_tenants = TenantSet::NONE;
        let census = Census { valid, expired: active - valid, revoked, first_to_expire: nodes, brokers_behind };
        Self { nodes: Some(census), peers: Vec::new(), regions: Vec::new(), ..self }
    }
}

fn cas(view: &View) -> Vec<CaStatus> {
    let signing = view.state.keyed_cas().next().map(|(certificate, ..)| certificate);
    let cas = view.state.cas.iter().map(|ca| {
        let (state, signs_from) = match ca.stage {
            Stage::Retired { .. } => ("retired", None),
            Stage::Keyed { from, .. } => {
                (if signing == Some(&ca.certificate) { "signing" } else { "next" }, Some(from))
            }
        };
        CaStatus {
            key: ca.certificate.key(),
            state: state.into(),
            adopted: ca.company_chain.is_some(),
            signs_from,
            not_after: ca.certificate.validity().not_after,
        }
    });
    cas.collect()
}

pub(crate) fn census(store: &dyn Store, view: &View) -> Result<Census> {
    let (region, now) = (&view.state.name, now());
    let NodeCounts { valid, expired, revoked } = store.count_nodes(now)?;
    let first_to_expire = store.nodes(region, Nodes::FirstToExpire { now, limit: 5 })?;
    let behind = store.nodes(region, Nodes::BrokersBehind { now, sequence: view.state.last_revocation })?;
    let brokers_behind = behind.into_iter().map(|node| node.identity).collect();
    Ok(Census { valid, expired, revoked, first_to_expire, brokers_behind })
}

fn peers(store: &dyn Store, view: &View) -> Result<Vec<PeerStatus>> {
    let (own, mut peers) = (view.grants().ok(), Vec::new());
    for link in &view.state.links {
        let Link { name, endpoint, tenants, leaving, .. } = link.clone();
        let tenants = own.and_then(|own| own.peers.get(&name)).map_or(tenants, |edge| edge.tenants.clone());
        let (key, url, contact) = (endpoint.key, Some(endpoint.url), store.contact(endpoint.key)?);
        peers.push(PeerStatus { kind: Role::Global, name, key, tenants, url, leaving, contact });
    }
    for (kind, edges) in own.iter().flat_map(|own| [(Role::Global, &own.peers), (Role::Region, &own.regions)]) {
        let dialling_us =
            edges.iter().filter(|(_, edge)| view.state.links.iter().all(|it| it.endpoint.key != edge.key));
        peers.extend(dialling_us.map(|(name, edge)| {
            let (name, key, tenants) = (name.clone(), edge.key, edge.tenants.clone());
            PeerStatus { kind, name, key, tenants, url: None, leaving: false, contact: None }
        }));
    }
    Ok(peers)
}
