//! What an operator does to a service's directory.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenantry_core::admin::Mandate;
use tenantry_core::{Region, Result, Tenant};
use tenantry_node::audit::{Event, Kind};
use tenantry_node::{files, now};
use zeroize::Zeroizing;

use crate::api::Actor;
use crate::audit::ServiceLog;
use crate::error::{self, Error};
use crate::keys::Keyring;
use crate::store::{Nodes, Pool, Store, postgres, sqlite};
use crate::view::{Change, Effects, View};
use crate::{NodeInfo, Placement, Role, Settings, Target, TokenInfo, TokenSpec, tokens};

/// The directory of a region or a global.
#[derive(Clone)]
pub struct Authority {
    dir: PathBuf,
    pub(crate) stores: Arc<Pool>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) acting: Option<Arc<Acting>>,
}

/// A request of an administrator, inside the service that has received it.
pub(crate) struct Acting {
    actor: Actor,
    view: Arc<View>,
    pub(crate) health: error::Result<()>,
}

impl Authority {
    /// Makes a region that keeps its store and its keys in a SQLite file.
    pub fn init_region(dir: impl AsRef<Path>, name: &Region, settings: Settings) -> Result<Self> {
        Self::init(dir, Role::Region, name, settings, &Placement::default())
    }

    /// Makes a global that does the same.
    pub fn init_global(dir: impl AsRef<Path>, name: &Region, settings: Settings) -> Result<Self> {
        Self::init(dir, Role::Global, name, settings, &Placement::default())
    }

    /// Whether `dir` holds a region or a global.
    pub fn exists(dir: impl AsRef<Path>) -> bool {
        [sqlite::FILE, postgres::FILE].iter().any(|file| dir.as_ref().join(file).exists())
    }

    /// Opens a directory that holds a region or a global.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let path = dir.join(sqlite::FILE);
        if !path.try_exists().map_err(files::cannot("read", &path))? && !Self::exists(dir) {
            return Err(Error::NoService { dir: dir.into() }.into());
        }
        Self::at(dir, None)
    }

    pub(crate) fn at(dir: &Path, passphrase_file: Option<PathBuf>) -> Result<Self> {
        let dir = std::path::absolute(dir).map_err(files::cannot("find", dir))?;
        Ok(Self {
            stores: Pool::new(&dir, false).into(),
            keyring: Keyring::new(&dir, passphrase_file),
            dir,
            acting: None,
        })
    }

    /// The same directory, with the passphrase of its keys in this file rather than the one that it has recorded.
    #[must_use]
    pub fn with_passphrase_file(self, file: PathBuf) -> Self {
        Self { keyring: Keyring::new(&self.dir, Some(file)), ..self }
    }

    pub(crate) fn acting_for(&self, actor: Actor, view: Arc<View>, health: error::Result<()>) -> Self {
        Self { acting: Some(Acting { actor, view, health }.into()), ..self.clone() }
    }

    /// How far the caller's powers reach. Whoever has the directory has them all.
    pub(crate) fn mandate(&self) -> &Mandate {
        self.acting.as_ref().map_or(&Mandate::Region, |acting| &acting.actor.mandate)
    }

    /// Like [`open`](Self::open), refusing a service of the other role.
    pub fn open_as(dir: impl AsRef<Path>, role: Role) -> Result<Self> {
        let authority = Self::open(dir)?;
        authority.read(|_, view| view.require(role)).map(|()| authority)
    }

    /// The directory, as an absolute path.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Makes a join token.
    pub fn create_token(&self, spec: &TokenSpec) -> Result<Zeroizing<String>> {
        if spec.admin {
            self.upgrade()?;
        }
        self.change(|change| change.create_token(spec))
    }

    /// The tokens and invitations that can still be used.
    pub fn tokens(&self) -> Result<Vec<TokenInfo>> {
        Ok(self.stores.with(|store| tokens::list(store, self.mandate(), now()))?)
    }

    /// Voids a token, given whole or by its id, and returns the id. Nodes that it enrolled stay.
    pub fn revoke_token(&self, token: &str) -> Result<String> {
        self.change(|change| change.revoke_token(token))
    }

    /// A region's nodes, revoked ones too, by tenant and name.
    pub fn nodes(&self) -> Result<Vec<NodeInfo>> {
        self.read(|store, view| {
            view.require(Role::Region)?;
            store.nodes(
                &view.state.name,
                if let Mandate::Tenant(own) = self.mandate() { Nodes::OfTenant(own) } else { Nodes::All },
            )
        })
    }

    /// The tenants that have a node, a token or a foreign CA here, in order.
    pub fn tenants(&self) -> Result<Vec<Tenant>> {
        self.read(|store, view| view.state.tenants(store))
    }

    /// Revokes `target`, and returns the nodes that were not revoked before.
    pub fn revoke(&self, target: &Target) -> Result<Vec<NodeInfo>> {
        self.change(|change| change.revoke(target))
    }

    /// What [`revoke`](Self::revoke) would return. Nothing changes.
    pub fn would_revoke(&self, target: &Target) -> Result<Vec<NodeInfo>> {
        Ok(self.change_without_keys(|change| change.targets(target))?)
    }

    /// Publishes the next CA, and returns the time from which it signs.
    pub fn rotate(&self) -> Result<u64> {
        self.change(|change| change.rotate())
    }

    /// Switches to a new CA at once and distrusts all earlier ones, for a leaked CA key.
    pub fn rotate_now(&self) -> Result<()> {
        self.change(|change| change.replace_cas())
    }

    /// Changes the settings. A running service follows all of them but `listen`.
    pub fn configure(&self, edit: impl FnOnce(&mut Settings)) -> Result<()> {
        self.change(|change| {
            let (before, millis) = (change.view.state.settings.clone(), change.millis);
            let settings = change.edit(|state, _| {
                edit(&mut state.settings);
                if state.settings.policy_from.as_ref() == Some(&state.name) {
                    return Err(Error::FollowsItself);
                }
                if state.settings.addresses(0) != before.addresses(0) {
                    state.addresses_changed = millis.max(state.addresses_changed + 1);
                }
                state.settings.check().map(|()| state.settings.clone())
            })?;
            change.note("set", tenantry_node::wire::to_json(&settings)?);
            if change.view.state.role == Role::Region {
                change.adjust_revocations(&before)?;
            }
            if settings.policy_from.is_some() {
                change.store.bar_first_release()?;
            }
            change.announce_addresses()?;
            change.recompute()
        })
    }

    /// Gives the store this release's format, which a feature needs that earlier releases would ignore.
    pub(crate) fn upgrade(&self) -> error::Result<()> {
        if self.stores.with(|store| store.is_current())? {
            return Ok(());
        }
        // A service of this release upgrades the store when it starts, so one that runs now is of an earlier release.
        let _lock = self.lock_serving(std::time::Duration::ZERO).map_err(|error| match error {
            Error::AlreadyServing { .. } => Error::EarlierReleaseServes,
            other => other,
        })?;
        self.stores.with(|store| store.check_integrity().and_then(|()| store.upgrade()))
    }

    fn view_of(&self, store: &dyn Store) -> error::Result<Arc<View>> {
        self.acting.as_ref().map_or_else(|| View::open(store, &self.keyring), |acting| View::load(store, &acting.view))
    }

    pub(crate) fn view(&self) -> error::Result<Arc<View>> {
        self.stores.with(|store| self.view_of(store))
    }

    pub(crate) fn read<T>(&self, work: impl FnOnce(&dyn Store, &Arc<View>) -> error::Result<T>) -> Result<T> {
        Ok(self.stores.with(|store| store.atomically(|| work(store, &self.view_of(store)?)))?)
    }

    pub(crate) fn change<T>(&self, work: impl FnOnce(&mut Change<'_>) -> error::Result<T>) -> Result<T> {
        Ok(self.commit(true, work)?)
    }

    pub(crate) fn change_without_keys<T>(
        &self,
        work: impl FnOnce(&mut Change<'_>) -> error::Result<T>,
    ) -> error::Result<T> {
        self.commit(false, work)
    }

    fn commit<T>(&self, unlock: bool, work: impl FnOnce(&mut Change<'_>) -> error::Result<T>) -> error::Result<T> {
        let (effects, actor) = (Effects::default(), self.acting.as_ref().map(|acting| &acting.actor));
        let outcome = self.stores.with(|store| {
            // Loading a large mesh and hashing a passphrase come before the write lock, so that they block no service.
            let view = self.view_of(store)?;
            unlock.then(|| view.vault.unlock()).transpose()?;
            let outcome = store.write(|| {
                store.check_attached()?;
                Change::run(store, &view, &effects, |change| change.on_behalf_of(actor, work))
            });
            effects.destroy_unused_keys(store);
            outcome
        })?;
        self.audit(effects.take_events().into_iter().map(|event| actor.iter().fold(event, Event::by)));
        Ok(outcome)
    }

    /// Audits a change that is no part of a transaction.
    pub(crate) fn note(&self, action: &str, detail: impl fmt::Display) {
        self.audit([Event::new(Kind::Changed).action(action).reason(detail)].into_iter());
    }

    /// The change is committed by now, so a log that cannot be written is only a warning.
    fn audit(&self, events: impl Iterator<Item = Event>) {
        match ServiceLog::open(&self.dir) {
            Ok(log) => events.for_each(|event| log.record(event)),
            Err(error) => tracing::warn!("the change is made, but not audited: {error}"),
        }
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Authority({})", self.dir.display())
    }
}
