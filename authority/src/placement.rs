//! Where a service keeps its store and its keys: choosing that at the start, and moving either while it runs.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tenantry_core::mesh::GlobalRecord;
use tenantry_core::record::Revocations;
use tenantry_core::{Region, statement};
use tenantry_node::wire::Greeting;
use tenantry_node::{files, now};

use crate::error::{Error, Result};
use crate::issuer::Stage;
use crate::keys::{Custody, Keyring, Keys, StoredKey, Vault};
use crate::store::postgres::{self, Address, Postgres};
use crate::store::{Store, StoredGroupKey, sqlite};
use crate::view::{Change, Effects, State, View};
use crate::{Authority, Role, Settings};

const DRAFT: &str = "authority.draft";

/// Where a new service keeps things. By default, its store is a SQLite file that holds its keys in the clear.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Placement {
    /// The URL of an empty PostgreSQL database.
    pub store: Option<String>,
    /// Without this, a service on PostgreSQL encrypts its keys under one that is in its directory.
    pub keys: Option<Keys>,
}

/// An empty database, with its address.
pub(crate) type Target = (Postgres, Address);

pub(crate) fn connect(url: &str) -> Result<Target> {
    let address = Address::parse(url)?;
    Ok((Postgres::open_empty(&address)?, address))
}

/// Makes `dir`, and keeps others from making a service in it. One that holds a service is refused.
pub(crate) fn claim(dir: &Path) -> Result<files::Lock> {
    files::create_directory(dir)?;
    let lock = files::Lock::acquire(&dir.join(".init.lock"), Duration::from_secs(8))?;
    if Authority::exists(dir) || dir.join("authority.db-wal").exists() {
        return Err(Error::ServiceExists { dir: dir.into() });
    }
    Ok(lock)
}

/// Lets `fill` write the SQLite store of a directory that has been claimed.
pub(crate) fn install(dir: &Path, fill: impl FnOnce(&Path, &std::fs::File) -> Result<()>) -> Result<()> {
    let (path, draft) = (dir.join(sqlite::FILE), dir.join(DRAFT));
    sqlite::install(&path, &draft, |file| {
        files::adopt(file, &path, files::SECRET)?;
        fill(&draft, file)
    })
}

impl Authority {
    /// Makes a region, with a new region key and CA, or a global. A directory that holds a service is refused.
    pub fn init(
        dir: impl AsRef<Path>,
        role: Role,
        name: &Region,
        settings: Settings,
        placement: &Placement,
    ) -> tenantry_core::Result<Self> {
        settings.check()?;
        let (dir, target) = (dir.as_ref(), placement.store.as_deref().map(connect).transpose()?);
        let (_lock, keyring, effects) = (claim(dir)?, Keyring::new(dir, None), Effects::default());
        let vault = match (&placement.keys, &target) {
            (None, None) => keyring.vault(&Custody::Clear),
            (keys, _) => keyring.create(keys.as_ref())?,
        };
        let fill = |store: &dyn Store| {
            store.write(|| {
                let key = effects.made(&vault, vault.generate(&format!("{} {name}", role.name()))?);
                store.advance_prune_time(now())?;
                store.save_revision(1, &State::new(role, name, key, vault.custody.clone(), settings), &[])?;
                Change::run(store, &View::open(store, &keyring)?, &effects, Change::begin)
            })
        };
        let made = match &target {
            None => install(dir, |draft, _| {
                fill(&*sqlite::empty(Some(draft))?).and_then(|()| sqlite::open(draft).map(drop))
            }),
            Some((database, address)) => sqlite::empty(None).and_then(|draft| {
                fill(&*draft)?;
                database.take_over(&*draft, address, dir, View::open(&*draft, &keyring)?.fingerprint())
            }),
        };
        if made.is_err() && !Self::exists(dir) {
            effects.destroy_keys_but(&[]);
            let _ = vault.discard();
        }
        made?;
        Self::open(dir)
    }

    /// Moves the store from SQLite to the empty PostgreSQL database at `url`. A running service follows.
    ///
    /// For a service that is on PostgreSQL already, `url` is a new way to reach the same database.
    pub fn move_store(&self, url: &str) -> tenantry_core::Result<()> {
        if self.dir().join(postgres::FILE).exists() {
            self.repoint(Address::parse(url)?)?;
        } else {
            let target = connect(url)?;
            self.upgrade()?;
            let source = self.stores.connect()?;
            source.check_integrity()?;
            self.copy_store(&*source, &target)?;
            self.note("move store", format!("to PostgreSQL at {}", target.1));
            // The service has moved by now, and deleting the file is left to do even if it cannot be overwritten first.
            source.erase_deleted().unwrap_or_else(|error| tracing::warn!("the old store is not overwritten: {error}"));
        }
        Ok(sqlite::remove(&self.dir().join(sqlite::FILE))?)
    }

    /// Copies `source` while no one can write to it, and then makes the directory point to the copy.
    pub(crate) fn copy_store(&self, source: &dyn Store, (database, address): &Target) -> Result<()> {
        let (view, mut new_vault) = (View::open(source, &self.keyring)?, None);
        let moved = source.write(|| {
            source.check_attached()?;
            Change::run(source, &view, &Effects::default(), |change| {
                if change.view.state.custody != Custody::Clear {
                    return Ok(());
                }
                change.move_keys(new_vault.insert(self.keyring.create(None)?))
            })?;
            database.take_over(source, address, self.dir(), view.fingerprint())
        });
        match new_vault {
            // The copy counts from the moment that the directory points to it, even if the old file then fails to commit.
            _ if self.dir().join(postgres::FILE).exists() && !matches!(moved, Err(Error::StoreMoved)) => Ok(()),
            Some(vault) => moved.inspect_err(|_| drop(vault.discard())),
            None => moved,
        }
    }

    fn repoint(&self, address: Address) -> Result<()> {
        let new = match Postgres::open(&address) {
            Err(Error::DatabaseEmpty { .. }) => return Err(Error::AlreadyInPostgres),
            opened => opened?,
        };
        let (old, there) = (Address::read(self.dir())?, View::open(&new, &self.keyring)?.fingerprint());
        // A copy would bring back what was revoked since it was made. It can be told apart only while the old URL works.
        let is_same = match old.as_ref().map(Postgres::open) {
            Some(Ok(old)) => old.is_same_database(&new)?,
            _ => {
                tracing::warn!("the old URL does not work, so nothing shows that the new one is not an older copy");
                old.is_some_and(|old| old.service == Some(there))
            }
        };
        if is_same { address.write(self.dir(), there) } else { Err(Error::AlreadyInPostgres) }
    }

    /// Puts the keys under a passphrase or into a token, and erases them from the store. A running service follows.
    ///
    /// For keys that are in a token already, the URI is a new way to reach the same token.
    pub fn move_keys(&self, keys: &Keys) -> tenantry_core::Result<()> {
        let old = self.view()?.vault.clone();
        if let Keys::Token(uri) = keys
            && let Some(custody) = old.custody.at_uri(uri)?
        {
            return Ok(self.change_uri(custody)?);
        }
        if old.custody.is_token() {
            return Err(Error::KeysNotExtractable.into());
        }
        old.unlock()?;
        let new = self.keyring.create(Some(keys))?;
        if let Err(error) =
            self.upgrade().map_err(Into::into).and_then(|()| self.change(|change| change.move_keys(&new)))
        {
            if self.view().is_ok_and(|view| view.state.custody != new.custody) {
                let _ = new.discard();
            }
            return Err(error);
        }
        let erased = self.stores.with(|store| store.erase_deleted()).and_then(|()| old.discard());
        Ok(erased.map_err(|error| error.context("the keys are moved, but their old form may still be on the disk"))?)
    }

    fn change_uri(&self, custody: Custody) -> Result<()> {
        self.keyring.vault(&custody).unlock().map_err(|error| match error {
            Error::KeyNotInToken { .. } => Error::KeysNotExtractable,
            other => other,
        })?;
        self.change_without_keys(|change| {
            change.note("move keys", "to a new URI of their token");
            change.edit(|state, _| Ok(std::mem::replace(&mut state.custody, custody)))?;
            change.view.check_keys()
        })
    }
}

impl View {
    /// Fails unless the service's key and its signing CA's make signatures that verify.
    pub(crate) fn check_keys(&self) -> Result<()> {
        self.vault.unlock()?;
        let ca = self.issuing_ca().ok().map(|issuer| issuer.ca.key());
        for key in ca.into_iter().chain([&self.key]) {
            let signed = statement::sign_with_key(&Greeting { nonce: String::new() }, key)?;
            statement::read_key_signed::<Greeting>(&signed)?;
        }
        Ok(())
    }
}

impl Change<'_> {
    /// Signs a new service's first record.
    fn begin(&mut self) -> Result<()> {
        if self.view.state.role == Role::Region {
            return self.add_ca(0).and_then(|()| self.publish(&Revocations::default()));
        }
        self.publish_grants(GlobalRecord::new(self.view.state.name.clone(), 0))
    }

    /// Puts every private key into `new`.
    pub(crate) fn move_keys(&mut self, new: &Arc<Vault>) -> Result<()> {
        let (old, mut state) = (self.view.vault.clone(), self.view.state.clone());
        let (service, ca) = (format!("{} {}", state.role.name(), state.name), format!("CA {}", state.name));
        let convert = |key: &mut StoredKey, label: &str| -> Result<()> {
            *key = self.effects.made(new, new.import(&old.export(key)?, label)?);
            Ok(())
        };
        convert(&mut state.key, &service)?;
        state.requested_key.iter_mut().try_for_each(|key| convert(key, &ca))?;
        for stored in &mut state.cas {
            if let Stage::Keyed { key, .. } = &mut stored.stage {
                convert(key, &ca)?;
            }
        }
        for key in self.store.group_keys()? {
            let seed = new.encrypt(key.fingerprint, &old.decrypt(key.fingerprint, &key.seed)?)?;
            self.store.save_group_key(&StoredGroupKey { seed, ..key })?;
        }
        self.edit(|stored, _| Ok(std::mem::replace(stored, State { custody: new.custody.clone(), ..state })))?;
        self.note("move keys", format!("to custody '{}'", new.custody.name()));
        self.view.check_keys()
    }
}
