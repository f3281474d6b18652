//! A service's keys, settings and mesh in memory, and the one way to change them.

use std::cell::RefCell;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::ca::RegionCa;
use tenantry_core::mesh::{Edge, Mesh, Viewpoint};
use tenantry_core::record::Record;
use tenantry_core::root::Endorsement;
use tenantry_core::{Fingerprint, KeySigner, Region, Tenant, TenantSet};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::client::Endpoint;
use tenantry_node::now_millis;

use crate::Settings;
use crate::error::{Error, Result};
use crate::issuer::StoredCa;
use crate::keys::StoredKey;
use crate::recovery::Recovery;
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
}

impl State {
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

/// The CA that signs, with what follows a leaf in `cert.pem`.
pub(crate) struct IssuingCa {
    pub(crate) ca: RegionCa<Arc<dyn KeySigner>>,
    pub(crate) chain: String,
}

/// One revision of a service.
pub(crate) struct View {
    pub(crate) revision: u64,
    pub(crate) state: State,
    pub(crate) key: Arc<dyn KeySigner>,
    pub(crate) mesh: Mesh,
    pub(crate) policies: PolicyHead,
    record: Option<Arc<Record>>,
    issuing_ca: Option<Arc<IssuingCa>>,
}

impl View {
    /// The store's current revision. What has not changed since `known` is not read again.
    pub(crate) fn load(store: &dyn Store, known: Option<&Arc<Self>>) -> Result<Arc<Self>> {
        let revision = store.revision()?;
        match known {
            Some(known) if known.revision == revision => Ok(known.clone()),
            _ => store.atomically(|| Self::read(store, known.map(Arc::as_ref))).map(Arc::new),
        }
    }

    fn read(store: &dyn Store, known: Option<&Self>) -> Result<Self> {
        let state = store.state()?;
        let mut mesh = known.map(|known| known.mesh.clone()).unwrap_or_default();
        store.mesh_entries(mesh.cursor())?.into_iter().for_each(|entry| mesh.load(entry));

        let (key, issuing_ca) = match known.filter(|known| known.state == state) {
            Some(known) => (known.key.clone(), known.issuing_ca.clone()),
            None => {
                let key = state.key.signer()?;
                let issuing_ca = state.issuing_ca(&key)?;
                (key, issuing_ca.map(Arc::new))
            }
        };
        let own = mesh.regions().get(&state.name).filter(|_| state.role == Role::Region);
        let record = own.and_then(|own| own.record.as_ref()).map(|held| {
            let same = known.and_then(|known| known.record.clone()).filter(|record| record.sequence == held.sequence);
            same.map_or_else(|| Record::verify(&held.signed, &state.name, key.public().fingerprint()).map(Arc::new), Ok)
        });
        let record = record.transpose().map_err(Error::damaged)?;
        Ok(Self { revision: store.revision()?, state, key, mesh, policies: store.policy_head()?, record, issuing_ca })
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        self.key.public().fingerprint()
    }

    pub(crate) fn endpoint(&self) -> Endpoint {
        let settings = &self.state.settings;
        Endpoint { url: settings.url.clone(), key: self.fingerprint(), behind_proxy: settings.behind_proxy }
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

/// One change, within a transaction.
pub(crate) struct Change<'a> {
    pub(crate) store: &'a dyn Store,
    pub(crate) view: Arc<View>,
    pub(crate) millis: u64,
    pub(crate) now: u64,
    /// These go to the audit log once the transaction is committed.
    events: &'a RefCell<Vec<Event>>,
}

impl<'a> Change<'a> {
    /// Runs `work` on the current revision. If it fails, nothing of it stays.
    pub(crate) fn run<T>(
        store: &'a dyn Store,
        known: Option<&Arc<View>>,
        events: &'a RefCell<Vec<Event>>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (millis, earlier) = (now_millis(), events.borrow().len());
        let mut change = Self { store, view: View::load(store, known)?, millis, now: millis / 1000, events };
        store.atomically(|| work(&mut change)).inspect_err(|_| events.borrow_mut().truncate(earlier))
    }

    pub(crate) fn audit(&self, event: Event) {
        self.events.borrow_mut().push(event);
    }

    /// Audits a change to the service itself.
    pub(crate) fn note(&self, action: &str, detail: impl std::fmt::Display) {
        self.audit(Event::new(Kind::Changed).action(action).reason(detail));
    }

    /// Stores what `edit` does to the state and the mesh, as a new revision.
    pub(crate) fn edit<T>(&mut self, edit: impl FnOnce(&mut State, &mut Mesh) -> Result<T>) -> Result<T> {
        let (mut state, mut mesh) = (self.view.state.clone(), self.view.mesh.clone());
        let outcome = edit(&mut state, &mut mesh)?;
        let since = self.view.mesh.cursor();
        if state != self.view.state || mesh.cursor() != since {
            self.store.save_revision(self.view.revision + 1, &state, &mesh.entries(since).collect::<Vec<_>>())?;
            self.view = View::load(self.store, Some(&self.view))?;
            self.follow_author()?;
        }
        Ok(outcome)
    }

    /// Recomputes the scopes after a change of links, grants, pins or the root.
    pub(crate) fn recompute(&mut self) -> Result<()> {
        let (key, millis) = (self.view.fingerprint(), self.millis);
        let problems = self.edit(|state, mesh| Ok(mesh.recompute(&state.viewpoint(key), millis)))?;
        self.report(problems);
        Ok(())
    }

    pub(crate) fn report(&self, problems: Vec<tenantry_core::Error>) {
        problems.into_iter().for_each(|problem| self.audit(Event::new(Kind::Refused).action("merge").reason(problem)));
    }
}
