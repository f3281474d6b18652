//! Writing a region to one file, and making a region out of such a file.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use tenantry_core::Uid;
use tenantry_node::files;

use crate::error::{Error, Result};
use crate::keys::Custody;
use crate::placement::{self, Target};
use crate::store::sqlite;
use crate::view::{Change, Effects, View};
use crate::{Authority, Role};

/// How to restore a backup.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Restore {
    /// The URL of an empty PostgreSQL database, in place of a SQLite file.
    pub store: Option<String>,
    /// The file of the passphrase, in place of the one that the backup names.
    pub passphrase_file: Option<PathBuf>,
}

impl Authority {
    /// Writes a consistent copy of a region to a new SQLite file, whichever database it uses.
    ///
    /// Keys that a passphrase or a token protects stay protected. Any others are in the file in the clear.
    pub fn backup(&self, to: &Path) -> tenantry_core::Result<()> {
        self.view()?.require(Role::Region)?;
        let to = std::path::absolute(to).map_err(files::cannot("find", to))?;
        if to.symlink_metadata().is_ok() {
            return Err(Error::BackupExists { path: to }.into());
        }
        let draft = to.with_file_name(format!(".{}.draft", Uid::random()?));
        Ok(sqlite::install(&to, &draft, |_| {
            self.stores.with(|store| store.check_integrity().and_then(|()| store.copy_to(&draft)))?;
            if !self.stores.is_shared() {
                return Ok(());
            }
            // The backup must not depend on `store.key`, which is lost with the directory.
            let copy = sqlite::open(&draft)?;
            let view = View::open(&*copy, &self.keyring)?;
            if view.state.custody != Custody::KeyFile {
                return Ok(());
            }
            let clear = self.keyring.vault(&Custody::Clear);
            copy.write(|| Change::run(&*copy, &view, &Effects::default(), |change| change.move_keys(&clear)))
        })?)
    }

    /// Makes a region in a new directory out of a backup, with a SQLite store.
    pub fn restore(dir: impl AsRef<Path>, from: &Path) -> tenantry_core::Result<Self> {
        Self::restore_with(dir, from, Restore::default())
    }

    /// Makes a region in a new directory out of a backup.
    ///
    /// The region issues nothing until it has its newest record and policies back, from a global, from its nodes, or
    /// through [`resume`](Self::resume). Its standing tokens then work again, unless they were voided since the backup.
    pub fn restore_with(dir: impl AsRef<Path>, from: &Path, how: Restore) -> tenantry_core::Result<Self> {
        let mut backup = File::open(from).map_err(files::cannot("read", from))?;
        let target = how.store.as_deref().map(placement::connect).transpose()?;
        let _lock = placement::claim(dir.as_ref())?;
        let region = Self::at(dir.as_ref(), how.passphrase_file.clone())?;
        placement::install(region.dir(), |draft, mut file| {
            io::copy(&mut backup, &mut file).map_err(files::cannot("copy", from))?;
            region.recover(draft, from, target.as_ref(), how.passphrase_file.as_deref())
        })?;
        if target.is_some() {
            sqlite::remove(&region.dir().join(sqlite::FILE))?;
        }
        region.note("restore", from.display());
        Ok(region)
    }

    fn recover(
        &self,
        draft: &Path,
        from: &Path,
        target: Option<&Target>,
        passphrase_file: Option<&Path>,
    ) -> Result<()> {
        let given =
            passphrase_file.map(|file| std::path::absolute(file).map_err(files::cannot("find", file))).transpose()?;
        let store = sqlite::open(draft).and_then(|store| store.check_integrity().map(|()| store));
        let store = store.map_err(|error| error.context(format!("{} is no whole backup", from.display())))?;
        store.upgrade()?;
        store.write(|| {
            // Grants may have been withdrawn since, so no other region is trusted until a global answers.
            store.delete_records_of_globals()?;
            let view = View::open(&*store, &self.keyring)?;
            Change::run(&*store, &view, &Effects::default(), |change| {
                change.begin_recovery()?;
                change.edit(|state, _| {
                    if let (Custody::Passphrase { file, .. }, Some(given)) = (&mut state.custody, given) {
                        *file = given;
                    }
                    Ok(())
                })
            })
        })?;
        target.map_or(Ok(()), |target| self.copy_store(&*store, target).and_then(|()| store.erase_deleted()))
    }
}
