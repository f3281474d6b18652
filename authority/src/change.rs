//! The one way to change a service: inside a transaction, as a new revision.

use std::cell::RefCell;
use std::sync::Arc;

use tenantry_core::admin::Mandate;
use tenantry_core::mesh::{Entry, Mesh};
use tenantry_core::record::{Patch, Record};
use tenantry_core::statement::Claims;
use tenantry_node::audit::{Event, Kind};
use tenantry_node::now_millis;

use crate::Role;
use crate::api::Actor;
use crate::error::{Error, Result};
use crate::keys::{StoredKey, Vault};
use crate::store::Store;
use crate::view::{State, View};

/// The seconds for which a request is remembered. That outlasts the time in which its signature is accepted.
const REQUEST_WINDOW: u64 = 660;
/// The most changes that the administrators of one tenant can make within that time.
const TENANT_CHANGES: u64 = 1000;

/// What is left to do once a transaction has ended.
#[derive(Default)]
pub(crate) struct Effects {
    /// These go to the audit log if it is committed.
    events: RefCell<Vec<Event>>,
    /// The keys in a token that it made or stopped using. A rollback cannot undo what a token has done.
    keys: RefCell<Vec<(Arc<Vault>, StoredKey)>>,
}

impl Effects {
    pub(crate) fn take_events(&self) -> Vec<Event> {
        self.events.take()
    }

    /// Notes a key that is to be destroyed unless the store names it in the end.
    pub(crate) fn made(&self, vault: &Arc<Vault>, key: StoredKey) -> StoredKey {
        if matches!(key, StoredKey::InToken { .. }) {
            self.keys.borrow_mut().push((vault.clone(), key.clone()));
        }
        key
    }

    pub(crate) fn destroy_unused_keys(&self, store: &dyn Store) {
        // Taking the write lock waits for a commit whose outcome this process has not heard.
        if !self.keys.borrow().is_empty()
            && let Ok(state) = store.write(|| store.check_attached().and_then(|()| store.state()))
        {
            self.destroy_keys_but(&state.keys());
        }
    }

    pub(crate) fn destroy_keys_but(&self, used: &[&StoredKey]) {
        for (vault, key) in self.keys.take().into_iter().filter(|(_, key)| !used.contains(&key)) {
            vault.destroy(&key).unwrap_or_else(|error| tracing::warn!("an unused key stays in the token: {error}"));
        }
    }
}

/// One change, within a transaction.
pub(crate) struct Change<'a> {
    pub(crate) store: &'a dyn Store,
    pub(crate) view: Arc<View>,
    pub(crate) millis: u64,
    pub(crate) now: u64,
    pub(crate) effects: &'a Effects,
    /// How far the powers of whoever asked for it reach.
    pub(crate) mandate: Mandate,
}

impl<'a> Change<'a> {
    /// Runs `work` on the current revision. If it fails, nothing of it stays.
    pub(crate) fn run<T>(
        store: &'a dyn Store,
        known: &Arc<View>,
        effects: &'a Effects,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (millis, earlier, view) = (now_millis(), effects.events.borrow().len(), View::load(store, known)?);
        let mut change = Self { store, view, millis, now: millis / 1000, effects, mandate: Mandate::Region };
        store.atomically(|| work(&mut change)).inspect_err(|_| effects.events.borrow_mut().truncate(earlier))
    }

    /// Runs `work` for an administrator, once. What a tenant's may do is bounded, because the region serves others too.
    pub(crate) fn on_behalf_of<T>(
        &mut self,
        actor: Option<&Actor>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Some(actor @ Actor { node, mandate, request }) = actor else { return work(self) };
        actor.check_again(self.store, &self.view)?;
        let count = self.store.note_request(*request, &node.identity.tenant, self.now, self.now - REQUEST_WINDOW)?;
        let count = count.ok_or(Error::RequestRepeated)?;
        self.mandate = mandate.clone();
        if *mandate == Mandate::Region {
            return work(self);
        }
        if count > TENANT_CHANGES {
            return Err(Error::TooManyChanges { limit: TENANT_CHANGES, seconds: REQUEST_WINDOW });
        }
        self.leaving_room(work)
    }

    /// Refuses `work` if it takes the record past half of its limit, so that no tenant can use up the room that the
    /// region's own administrators need for revoking.
    pub(crate) fn leaving_room<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let size = |view: &View| {
            view.mesh
                .regions()
                .get(&view.state.name)
                .and_then(|own| own.record.as_ref())
                .map_or(0, |it| it.signed.len())
        };
        let before = size(&self.view);
        let outcome = work(self)?;
        if size(&self.view) > before.max(Record::LIMIT / 2) { Err(Error::RecordHalfFull) } else { Ok(outcome) }
    }

    pub(crate) fn generate_key(&self, purpose: &str) -> Result<StoredKey> {
        let vault = &self.view.vault;
        Ok(self.effects.made(vault, vault.generate(&format!("{purpose} {}", self.view.state.name))?))
    }

    pub(crate) fn audit(&self, event: Event) {
        self.effects.events.borrow_mut().push(event);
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
            let changed: Vec<_> = mesh.entries(since).collect();
            changed.iter().try_for_each(|entry| self.keep_patch(entry))?;
            for dropped in self.view.state.keys().into_iter().filter(|key| !state.keys().contains(key)) {
                self.effects.made(&self.view.vault, dropped.clone());
            }
            self.store.save_revision(self.view.revision + 1, &state, &changed)?;
            self.view = View::load(self.store, &self.view)?;
            self.follow_author()?;
        }
        Ok(outcome)
    }

    /// Stores what `entry` changes in a region's record, so that nodes can be sent that alone.
    fn keep_patch(&self, entry: &Entry) -> Result<()> {
        let (Role::Region, Entry::Region(region, member)) = (self.view.state.role, entry) else { return Ok(()) };
        let earlier = self.view.mesh.regions().get(region).filter(|earlier| earlier.key == member.key);
        match (earlier.and_then(|earlier| earlier.record.as_ref()), &member.record) {
            (Some(earlier), Some(later)) if earlier.sequence != later.sequence => {
                let patch = Patch::between(&earlier.signed, &later.signed)?;
                // Decoded, the record is three quarters of this, and patches beyond its size would save nothing.
                self.store.add_patch(region, entry.changed(), &patch, later.signed.len() * 3 / 4)
            }
            _ => Ok(()),
        }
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
