//! A service's keys, settings and mesh in memory, and the one way to change them.

use std::cell::RefCell;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tenantry_core::ca::RegionCa;
use tenantry_core::mesh::{Edge, Mesh, Viewpoint};
use tenantry_core::record::Record;
use tenantry_core::root::Endorsement;
use tenantry_core::{ErrorKind, Fingerprint, Region, Result, SigningKey, TenantSet};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::client::Endpoint;
use tenantry_node::{now_millis, wire};
use zeroize::Zeroizing;

use crate::Settings;
use crate::issuer::{Recovery, StoredCa};
use crate::store::{self, Store};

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
    /// When, in milliseconds, which tells it from an earlier link to the same global.
    pub(crate) joined: u64,
    /// It no longer counts here, and is kept until the global has been told.
    pub(crate) leaving: bool,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) role: Role,
    pub(crate) name: Region,
    pub(crate) key: Zeroizing<String>,
    pub(crate) settings: Settings,
    /// Oldest first. The first that still has its key is the one that signs.
    pub(crate) cas: Vec<StoredCa>,
    pub(crate) links: Vec<Link>,
    pub(crate) endorsement: Option<Endorsement>,
    /// A node whose cursor is below this may know what a restore lost, and gets the whole bundle.
    pub(crate) floor: u64,
    /// The sequence of the first record that held the latest revocation.
    pub(crate) last_revocation: u64,
    pub(crate) recovery: Option<Recovery>,
    /// When, in milliseconds, every earlier CA was last distrusted.
    #[serde(default)]
    pub(crate) distrusted_at: u64,
}

impl State {
    pub(crate) fn was_restored(&self) -> bool {
        self.floor > 0 || self.recovery.is_some()
    }

    pub(crate) fn viewpoint(&self, key: Fingerprint) -> Viewpoint {
        let edge = |link: &Link| Edge { key: link.endpoint.key, tenants: link.tenants.clone(), certificate: None };
        let joined = self.links.iter().filter(|link| !link.leaving).map(edge).collect();
        let joined = (self.role == Role::Region).then_some(joined);
        Viewpoint { name: self.name.clone(), key, joined, root: self.settings.root }
    }
}

/// The CA that signs, with what follows a leaf in `cert.pem`.
pub(crate) struct Signer {
    pub(crate) ca: RegionCa,
    pub(crate) chain: String,
}

/// One revision of a service.
pub(crate) struct View {
    pub(crate) revision: u64,
    pub(crate) state: State,
    pub(crate) key: Arc<SigningKey>,
    pub(crate) mesh: Mesh,
    record: Option<Arc<Record>>,
    signer: Option<Arc<Signer>>,
}

impl View {
    /// The store's current revision. What has not changed since `known` is not read again.
    pub(crate) fn load(store: &Store, known: Option<&Arc<Self>>) -> Result<Arc<Self>> {
        let revision = store.get::<u64>("revision")?;
        match known {
            Some(known) if known.revision == revision => Ok(known.clone()),
            _ => store.step(|| Self::read(store, known.map(Arc::as_ref))).map(Arc::new),
        }
    }

    fn read(store: &Store, known: Option<&Self>) -> Result<Self> {
        let damaged = |error: tenantry_core::Error| store::damaged(&error.to_string());
        let state: State =
            wire::from_json("its state", Zeroizing::new(store.get::<String>("state")?)).map_err(damaged)?;
        let mut mesh = known.map(|known| known.mesh.clone()).unwrap_or_default();
        let changed = "SELECT entry FROM mesh WHERE changed > ?";
        store.rows(changed, [mesh.cursor()], |row| store::decoded(row, "entry").map(|entry| mesh.load(entry)))?;

        let (key, signer) = match known.filter(|known| known.state == state) {
            Some(known) => (known.key.clone(), known.signer.clone()),
            None => {
                let key = SigningKey::from_pem(state.key.as_bytes()).map_err(damaged)?;
                let signer = crate::issuer::signer(&state, &key).map_err(damaged)?;
                (Arc::new(key), signer.map(Arc::new))
            }
        };
        let own = mesh.regions().get(&state.name).filter(|_| state.role == Role::Region);
        let record = own.and_then(|own| own.record.as_ref()).map(|held| {
            let same = known.and_then(|known| known.record.clone()).filter(|record| record.sequence == held.sequence);
            same.map_or_else(|| Record::verify(&held.signed, &state.name, key.public().fingerprint()).map(Arc::new), Ok)
        });
        let record = record.transpose().map_err(damaged)?;
        Ok(Self { revision: store.get("revision")?, state, key, mesh, record, signer })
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
        let State { name, role: ours, .. } = &self.state;
        if *ours != role {
            let message = format!("'{name}' is a {}, and this needs a {}", ours.name(), role.name());
            return Err(ErrorKind::WrongPurpose.because(message));
        }
        Ok(())
    }

    /// A region's own newest record.
    pub(crate) fn record(&self) -> Result<&Record> {
        self.require(Role::Region)?;
        self.record.as_deref().ok_or_else(|| store::damaged("the region's own record is missing"))
    }

    pub(crate) fn signer(&self) -> Result<&Arc<Signer>> {
        self.require(Role::Region)?;
        self.signer.as_ref().ok_or_else(|| store::damaged("no CA has a key"))
    }
}

/// One change, within a transaction.
pub(crate) struct Change<'a> {
    pub(crate) store: &'a Store,
    pub(crate) view: Arc<View>,
    pub(crate) millis: u64,
    pub(crate) now: u64,
    /// For the audit log, once the transaction is committed.
    events: &'a RefCell<Vec<Event>>,
}

impl<'a> Change<'a> {
    /// Runs `work` on the current revision. If it fails, nothing of it stays.
    pub(crate) fn run<T>(
        store: &'a Store,
        known: Option<&Arc<View>>,
        events: &'a RefCell<Vec<Event>>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (millis, earlier) = (now_millis(), events.borrow().len());
        let mut change = Self { store, view: View::load(store, known)?, millis, now: millis / 1000, events };
        store.step(|| work(&mut change)).inspect_err(|_| events.borrow_mut().truncate(earlier))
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
            for entry in mesh.entries(since) {
                let row = (entry.id(), entry.changed(), wire::to_json(&entry)?);
                self.store.run("REPLACE INTO mesh VALUES (?, ?, ?)", row)?;
            }
            save(self.store, &state, self.view.revision + 1)?;
            self.view = View::load(self.store, Some(&self.view))?;
        }
        Ok(outcome)
    }

    /// Brings scopes in line after a change of links, grants, pins or the root.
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

pub(crate) fn save(store: &Store, state: &State, revision: u64) -> Result<()> {
    store.set("state", Zeroizing::new(wire::to_json(state)?).as_str())?;
    store.set("revision", revision)
}
