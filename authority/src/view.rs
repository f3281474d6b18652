//! A service's keys, settings and mesh in memory, as of one revision.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::foreign::ForeignCas;
use tenantry_core::mesh::{Edge, Mesh, Viewpoint};
use tenantry_core::record::Record;
use tenantry_core::root::Endorsement;
use tenantry_core::{Fingerprint, KeySigner, Region, Tenant, TenantSet};
use tenantry_node::client::Endpoint;

use crate::Settings;
pub(crate) use crate::change::{Change, Effects};
use crate::error::{Error, Result};
use crate::issuer::{IssuingCa, StoredCa};
use crate::keys::{Custody, Keyring, StoredKey, Vault};
use crate::recovery::{LostPeriod, Recovery};
use crate::store::{PolicyHead, Store};

/// Which of the two services a directory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It issues leaves.
    Region,
    /// It introduces regions to each other.
    Global,
}

impl Role {
    /// The word for it, which is also its command.
    pub fn name(self) -> &'static str {
        match self {
            Self::Region => "region",
            Self::Global => "global",
        }
    }
}

/// A global that this service joined, and dials.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) name: Region,
    pub(crate) endpoint: Endpoint,
    pub(crate) tenants: TenantSet,
    /// When it was joined, in milliseconds. This distinguishes it from an earlier link to the same global.
    pub(crate) joined: u64,
    /// Whether the service has left. The link then gives no trust, and is kept only until the global has been told.
    pub(crate) leaving: bool,
}

/// All of a service but its nodes, its tokens and the mesh. The field names are part of the store format.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) role: Role,
    pub(crate) name: Region,
    pub(crate) key: StoredKey,
    pub(crate) settings: Settings,
    /// Oldest first. The first that still has its key is the one that signs.
    pub(crate) cas: Vec<StoredCa>,
    pub(crate) links: Vec<Link>,
    pub(crate) endorsement: Option<Endorsement>,
    /// The mesh's cursor when the region last recovered from a restore, or 0. A node whose cursor is lower may have
    /// seen changes that the region lost, so it gets the whole bundle.
    #[serde(rename = "floor")]
    pub(crate) restore_cursor: u64,
    /// The sequence of the first record that held the latest revocation.
    pub(crate) last_revocation: u64,
    pub(crate) recovery: Option<Recovery>,
    /// When, in milliseconds, every earlier CA was last distrusted.
    #[serde(default)]
    pub(crate) distrusted_at: u64,
    /// Revocations stay listed at least until this time. It is set when the grace period is shortened, because a region
    /// that is restored from an older backup would still let nodes renew under the longer one.
    #[serde(default)]
    pub(crate) earlier_grace_until: u64,
    /// Nodes whose leaf ended before this time stay lapsed, whatever the grace period.
    #[serde(default)]
    pub(crate) lapsed_for_good_before: u64,
    #[serde(default)]
    pub(crate) custody: Custody,
    /// The key of a request for a CA certificate that a company has yet to answer.
    #[serde(default)]
    pub(crate) requested_key: Option<StoredKey>,
    #[serde(default)]
    pub(crate) foreign_cas: ForeignCas,
    /// When, in milliseconds, an operator last changed the URLs, or 0.
    #[serde(default)]
    pub(crate) addresses_changed: u64,
    #[serde(default)]
    pub(crate) lost: Option<LostPeriod>,
    /// Goes into the ids of barred names, so that nobody who reads the record can test a guess at one.
    #[serde(default)]
    pub(crate) salt: String,
}

impl State {
    pub(crate) fn new(role: Role, name: &Region, key: StoredKey, custody: Custody, settings: Settings) -> Self {
        Self {
            role,
            name: name.clone(),
            key,
            settings,
            cas: Vec::new(),
            links: Vec::new(),
            endorsement: None,
            restore_cursor: 0,
            last_revocation: 0,
            recovery: None,
            distrusted_at: 0,
            earlier_grace_until: 0,
            lapsed_for_good_before: 0,
            custody,
            requested_key: None,
            foreign_cas: ForeignCas::default(),
            addresses_changed: 0,
            lost: None,
            salt: String::new(),
        }
    }

    /// Every private key that signs.
    pub(crate) fn keys(&self) -> Vec<&StoredKey> {
        self.keyed_cas().map(|(_, key, _)| key).chain([&self.key]).chain(&self.requested_key).collect()
    }

    /// A node whose leaf ended before the returned time is past its grace period.
    pub(crate) fn lapsed_before(&self, now: u64) -> u64 {
        now.saturating_sub(self.settings.grace).max(self.lapsed_for_good_before)
    }

    pub(crate) fn was_restored(&self) -> bool {
        self.restore_cursor > 0 || self.recovery.is_some()
    }

    pub(crate) fn viewpoint(&self, key: Fingerprint) -> Viewpoint {
        let edge = |link: &Link| Edge { key: link.endpoint.key, tenants: link.tenants.clone(), certificate: None };
        let joined = self.links.iter().filter(|link| !link.leaving).map(edge).collect();
        let joined = (self.role == Role::Region).then_some(joined);
        Viewpoint { name: self.name.clone(), key, joined, root: self.settings.root }
    }
}

/// One revision of a service.
pub(crate) struct View {
    pub(crate) revision: u64,
    pub(crate) state: State,
    pub(crate) key: Arc<dyn KeySigner>,
    pub(crate) mesh: Mesh,
    pub(crate) policies: PolicyHead,
    pub(crate) vault: Arc<Vault>,
    /// The vault that `key` and the issuing CA were opened from.
    signing_vault: Arc<Vault>,
    keyring: Arc<Keyring>,
    record: Option<Arc<Record>>,
    issuing_ca: Option<Arc<IssuingCa>>,
}

impl View {
    /// The store's current revision.
    pub(crate) fn open(store: &dyn Store, keyring: &Arc<Keyring>) -> Result<Arc<Self>> {
        store.atomically(|| Self::read(store, keyring, None)).map(Arc::new)
    }

    /// The same, without reading again what has not changed since `known`.
    pub(crate) fn load(store: &dyn Store, known: &Arc<Self>) -> Result<Arc<Self>> {
        match store.revision()?.cmp(&known.revision) {
            Ordering::Equal => Ok(known.clone()),
            Ordering::Greater => store.atomically(|| Self::read(store, &known.keyring, Some(known))).map(Arc::new),
            // The database has gone back to an earlier state, as after a failover to a replica that lagged.
            Ordering::Less => Self::open(store, &known.keyring),
        }
    }

    fn read(store: &dyn Store, keyring: &Arc<Keyring>, known: Option<&Self>) -> Result<Self> {
        let state = store.state()?;
        let mut mesh = known.map(|known| known.mesh.clone()).unwrap_or_default();
        store.mesh_entries(mesh.cursor())?.into_iter().for_each(|entry| mesh.load(entry));

        let vault = keyring.vault(&state.custody);
        // A service that cannot reach its keys where they have moved goes on with the signers that it has, and its
        // health check says so.
        let keeps_signers = |known: &&Self| {
            let cannot_follow = || known.signing_vault.is_unlocked() && vault.unlock().is_err();
            known.state.signs_like(&state) && (Arc::ptr_eq(&known.signing_vault, &vault) || cannot_follow())
        };
        let (key, issuing_ca, signing_vault) = match known.filter(keeps_signers) {
            Some(known) => (known.key.clone(), known.issuing_ca.clone(), known.signing_vault.clone()),
            None => {
                let key = vault.signer(&state.key)?;
                let issuing_ca = state.issuing_ca(&vault, &key)?;
                (key, issuing_ca.map(Arc::new), vault.clone())
            }
        };
        let own = mesh.regions().get(&state.name).filter(|_| state.role == Role::Region);
        let record = own.and_then(|own| own.record.as_ref()).map(|held| {
            let same = known.and_then(|known| known.record.clone()).filter(|record| record.sequence == held.sequence);
            same.map_or_else(|| Record::verify(&held.signed, &state.name, key.public().fingerprint()).map(Arc::new), Ok)
        });
        let record = record.transpose().map_err(Error::damaged)?;
        let (revision, policies, keyring) = (store.revision()?, store.policy_head()?, keyring.clone());
        Ok(Self { revision, state, key, mesh, policies, vault, signing_vault, keyring, record, issuing_ca })
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        self.key.public().fingerprint()
    }

    pub(crate) fn endpoint(&self) -> Endpoint {
        let settings = &self.state.settings;
        Endpoint { url: settings.url.clone(), key: self.fingerprint(), behind_proxy: settings.behind_proxy }
    }

    /// Where this service dials the global of `link`: at the URLs that the global has signed, or else at the invitation's.
    pub(crate) fn endpoints_of(&self, link: &Link) -> Vec<Endpoint> {
        let addresses = self.mesh.globals().get(&link.endpoint.key).and_then(|it| it.record.addresses.as_ref());
        let mut endpoints = addresses.map(|addresses| link.endpoint.at(addresses)).unwrap_or_default();
        if !endpoints.contains(&link.endpoint) {
            endpoints.push(link.endpoint.clone());
        }
        endpoints
    }

    /// Refuses a service of the other role.
    pub(crate) fn require(&self, role: Role) -> Result<()> {
        if self.state.role != role {
            return Err(Error::WrongRole { name: self.state.name.clone(), actual: self.state.role, needed: role });
        }
        Ok(())
    }

    /// A region's own newest record.
    pub(crate) fn record(&self) -> Result<&Record> {
        self.require(Role::Region)?;
        self.record.as_deref().ok_or_else(|| Error::damaged("the region's own record is missing"))
    }

    pub(crate) fn issuing_ca(&self) -> Result<&IssuingCa> {
        self.require(Role::Region)?;
        self.issuing_ca.as_deref().ok_or_else(|| Error::damaged("no CA has a key"))
    }

    /// Whether a leaf of `tenant` that was decided and signed under `other` is just as valid under this revision.
    ///
    /// Only what that decision depends on is compared, so that a stream of other changes cannot keep a region from
    /// issuing. The store itself refuses a node, a name or a token that was revoked meanwhile.
    pub(crate) fn issues_like(&self, other: &Self, tenant: &Tenant) -> Result<bool> {
        if self.revision == other.revision {
            return Ok(true);
        }
        let cutoff = |view: &Self| view.record().map(|record| record.revoked.tenants.get(tenant).map(|it| it.cutoff));
        let ours = State { last_revocation: other.state.last_revocation, ..self.state.clone() };
        Ok(ours == other.state && cutoff(self)? == cutoff(other)?)
    }
}
