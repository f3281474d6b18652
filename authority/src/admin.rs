//! What an operator does to a service's directory.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenantry_core::mesh::GlobalRecord;
use tenantry_core::record::Revocations;
use tenantry_core::{Region, Result, Tenant};
use tenantry_node::{files, now};
use zeroize::Zeroizing;

use crate::audit::ServiceLog;
use crate::error::{self, Error};
use crate::keys::StoredKey;
use crate::store::{Nodes, Store, sqlite};
use crate::view::{Change, State, View};
use crate::{NodeInfo, Role, Settings, Target, TokenInfo, TokenSpec, tokens};

/// The directory of a region or a global.
#[derive(Clone, Debug)]
pub struct Authority {
    dir: PathBuf,
}

impl Authority {
    /// Makes a region, with a new region key and CA. A directory that holds a service is refused.
    pub fn init_region(dir: impl AsRef<Path>, name: &Region, settings: Settings) -> Result<Self> {
        Self::init(dir.as_ref(), Role::Region, name, settings, |change| {
            change.add_ca(0)?;
            change.publish(&Revocations::default())
        })
    }

    /// Makes a global, with a new key.
    pub fn init_global(dir: impl AsRef<Path>, name: &Region, settings: Settings) -> Result<Self> {
        Self::init(dir.as_ref(), Role::Global, name, settings, |change| {
            let (key, sequence) = (change.view.key.clone(), change.millis);
            let record = GlobalRecord::new(name.clone(), sequence);
            change.edit(|_, mesh| Ok(mesh.publish_global(record, &key, sequence)?))
        })
    }

    fn init(
        dir: &Path,
        role: Role,
        name: &Region,
        settings: Settings,
        begin: impl FnOnce(&mut Change<'_>) -> error::Result<()>,
    ) -> Result<Self> {
        settings.check()?;
        let state = State {
            role,
            name: name.clone(),
            key: StoredKey::generate()?,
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
        };
        sqlite::create(dir, |store| {
            store.write(|| {
                store.advance_prune_time(now())?;
                store.save_revision(1, &state, &[])?;
                Change::run(store, None, &RefCell::default(), begin)
            })
        })?;
        Self::open(dir)
    }

    /// Whether `dir` holds a region or a global.
    pub fn exists(dir: impl AsRef<Path>) -> bool {
        dir.as_ref().join(sqlite::FILE).exists()
    }

    /// Opens a directory that holds a region or a global.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let path = dir.join(sqlite::FILE);
        if !path.try_exists().map_err(files::cannot("read", &path))? {
            return Err(Error::NoService { dir: dir.into() }.into());
        }
        Ok(Self { dir: std::path::absolute(dir).map_err(files::cannot("find", dir))? })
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
        self.change(|change| change.create_token(spec))
    }

    /// The tokens and invitations that can still be used.
    pub fn tokens(&self) -> Result<Vec<TokenInfo>> {
        Ok(tokens::list(&*self.store()?, now())?)
    }

    /// Voids a token, given whole or by its id, and returns the id. Nodes that it enrolled stay.
    pub fn revoke_token(&self, token: &str) -> Result<String> {
        self.change(|change| change.revoke_token(token))
    }

    /// A region's nodes, revoked ones too, by tenant and name.
    pub fn nodes(&self) -> Result<Vec<NodeInfo>> {
        self.read(|store, view| {
            view.require(Role::Region)?;
            store.nodes(&view.state.name, Nodes::All)
        })
    }

    /// The tenants that have a node or a token here, in order.
    pub fn tenants(&self) -> Result<Vec<Tenant>> {
        Ok(self.store()?.tenants()?)
    }

    /// Revokes `target`, and returns the nodes that were not revoked before.
    pub fn revoke(&self, target: &Target) -> Result<Vec<NodeInfo>> {
        self.change(|change| change.revoke(target))
    }

    /// What [`revoke`](Self::revoke) would return. Nothing changes.
    pub fn would_revoke(&self, target: &Target) -> Result<Vec<NodeInfo>> {
        self.change(|change| change.targets(target))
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
            let before = change.view.state.settings.clone();
            let settings = change.edit(|state, _| {
                edit(&mut state.settings);
                if state.settings.policy_from.as_ref() == Some(&state.name) {
                    return Err(Error::FollowsItself);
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
            change.recompute()
        })
    }

    pub(crate) fn store(&self) -> error::Result<Box<dyn Store>> {
        sqlite::open(&self.dir)
    }

    pub(crate) fn read<T>(&self, work: impl FnOnce(&dyn Store, &Arc<View>) -> error::Result<T>) -> Result<T> {
        let store = self.store()?;
        Ok(store.atomically(|| work(&*store, &View::load(&*store, None)?))?)
    }

    pub(crate) fn change<T>(&self, work: impl FnOnce(&mut Change<'_>) -> error::Result<T>) -> Result<T> {
        let (store, events) = (self.store()?, RefCell::default());
        // The view is read before the write lock is taken, so that loading a large mesh does not block the service.
        let view = View::load(&*store, None)?;
        let outcome = store.write(|| Change::run(&*store, Some(&view), &events, work))?;
        // The change is committed by now, so a log that cannot be written is only a warning.
        match ServiceLog::open(&self.dir) {
            Ok(log) => events.take().into_iter().for_each(|event| log.record(event)),
            Err(error) => tracing::warn!("the change is made, but not audited: {error}"),
        }
        Ok(outcome)
    }
}
