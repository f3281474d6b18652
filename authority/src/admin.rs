//! What an operator does to a service's directory.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenantry_core::mesh::GlobalRecord;
use tenantry_core::record::Revocations;
use tenantry_core::{ErrorKind, Region, Result, SigningKey};
use tenantry_node::audit::{Audit, Event, Kind};
use tenantry_node::{files, now};
use zeroize::Zeroizing;

use crate::store::{self, Store};
use crate::view::{self, Change, State, View};
use crate::{NodeInfo, Role, Settings, Target, TokenInfo, TokenSpec, nodes, tokens};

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
            let (regions, peers) = Default::default();
            let record = GlobalRecord { global: name.clone(), sequence, regions, peers };
            change.edit(|_, mesh| mesh.publish_global(record, &key, sequence))
        })
    }

    fn init(
        dir: &Path,
        role: Role,
        name: &Region,
        settings: Settings,
        begin: impl FnOnce(&mut Change<'_>) -> Result<()>,
    ) -> Result<Self> {
        settings.check()?;
        let state = State {
            role,
            name: name.clone(),
            key: SigningKey::generate()?.to_pem(),
            settings,
            cas: Vec::new(),
            links: Vec::new(),
            endorsement: None,
            floor: 0,
            last_revocation: 0,
            recovery: None,
            distrusted_at: 0,
        };
        Store::install(dir, |path| {
            let store = Store::format(path)?;
            store.write(|| {
                store.set("settled", now())?;
                view::save(&store, &state, 1)?;
                Change::run(&store, None, &RefCell::default(), begin)
            })
        })?;
        Self::open(dir)
    }

    /// Whether `dir` holds a region or a global.
    pub fn exists(dir: impl AsRef<Path>) -> bool {
        dir.as_ref().join(store::FILE).exists()
    }

    /// Opens a directory that holds a region or a global.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let path = dir.join(store::FILE);
        if !path.try_exists().map_err(files::cannot("read", &path))? {
            return Err(ErrorKind::Io.because(format!(
                "{} holds no region or global; check --dir, or run `tenantry region init`",
                dir.display()
            )));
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
        tokens::list(&self.store()?, now())
    }

    /// Voids a token, given whole or by its id, and returns the id. Nodes that it enrolled stay.
    pub fn revoke_token(&self, token: &str) -> Result<String> {
        self.change(|change| change.revoke_token(token))
    }

    /// A region's nodes, revoked ones too, by tenant and name.
    pub fn nodes(&self) -> Result<Vec<NodeInfo>> {
        self.read(|store, view| {
            view.require(Role::Region)?;
            nodes::select(store, view, "ORDER BY tenant, agent, rowid", [])
        })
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

    /// Changes the settings. A running service follows, but for `listen`.
    pub fn configure(&self, edit: impl FnOnce(&mut Settings)) -> Result<()> {
        self.change(|change| {
            let before = change.view.state.settings.max_message_age;
            let settings = change.edit(|state, _| {
                edit(&mut state.settings);
                state.settings.check().map(|()| state.settings.clone())
            })?;
            change.note("set", tenantry_node::wire::to_json(&settings)?);
            if change.view.state.role == Role::Region && settings.max_message_age != before {
                // What is revoked must stay listed for as long as its signatures would now verify.
                let (mut revoked, longer) =
                    (change.view.record()?.revoked.clone(), settings.max_message_age.saturating_sub(before));
                revoked.nodes.values_mut().chain(revoked.cas.values_mut()).for_each(|until| *until += longer);
                revoked.tenants.values_mut().for_each(|tenant| tenant.until += longer);
                change.publish(&revoked)?;
            }
            change.recompute()
        })
    }

    pub(crate) fn store(&self) -> Result<Store> {
        Store::open(&self.dir.join(store::FILE))
    }

    pub(crate) fn audit(&self) -> Result<Audit> {
        Audit::open(self.dir.join("audit.jsonl"))
    }

    pub(crate) fn read<T>(&self, work: impl FnOnce(&Store, &Arc<View>) -> Result<T>) -> Result<T> {
        let store = self.store()?;
        store.step(|| work(&store, &View::load(&store, None)?))
    }

    pub(crate) fn change<T>(&self, work: impl FnOnce(&mut Change<'_>) -> Result<T>) -> Result<T> {
        let (store, events) = (self.store()?, RefCell::default());
        // Read before the lock is taken, so that a large mesh does not hold the service up.
        let view = View::load(&store, None)?;
        let outcome = store.write(|| Change::run(&store, Some(&view), &events, work))?;
        // A log that cannot be written must not hold a revocation up, or hide that it was made.
        match self.audit() {
            Ok(audit) => events.take().into_iter().for_each(|event| record(&audit, event)),
            Err(error) => tracing::warn!("the change is made, but not audited: {error}"),
        }
        Ok(outcome)
    }
}

/// Audits an event, and logs it too if it is a refusal that got a line of its own.
pub(crate) fn record(audit: &Audit, event: Event) {
    let words = |text: &Option<String>| text.clone().unwrap_or_default();
    let line = (event.event == Kind::Refused).then(|| {
        let from = event.remote.as_ref().map(|remote| format!(" from {remote}"));
        format!("refused {}{}: {}", words(&event.action), words(&from), words(&event.reason))
    });
    if let (true, Some(line)) = (audit.record(event), line) {
        tracing::warn!("{line}");
    }
}
