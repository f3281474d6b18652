//! Backups, and how a restored region gets back what it published since.

use std::cell::RefCell;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::Path;

use tenantry_core::ca::BACKDATE;
use tenantry_core::record::{MAX_CAS, Record, Revocations};
use tenantry_core::{ErrorKind, Result, Uid};
use tenantry_node::files;

use crate::issuer::{Recovery, Stage, StoredCa};
use crate::store::{self, Store};
use crate::view::Change;
use crate::{Authority, Role, nodes};

/// Whether the region's current record holds all that the one with `sequence` did.
pub(crate) fn is_merged(store: &Store, sequence: u64) -> Result<bool> {
    let Ok(sequence) = i64::try_from(sequence) else { return Ok(false) };
    // What is older than every sequence that is still remembered has ended.
    let sql =
        "SELECT ?1 < (SELECT min(sequence) FROM sequences) OR EXISTS (SELECT 1 FROM sequences WHERE sequence = ?1)";
    Ok(store.value(sql, [sequence])?.unwrap_or(false))
}

impl Authority {
    /// Writes a consistent copy of a region, private keys included, to a new file.
    pub fn backup(&self, to: &Path) -> Result<()> {
        self.read(|_, view| view.require(Role::Region))?;
        let to = std::path::absolute(to).map_err(files::cannot("find", to))?;
        if to.symlink_metadata().is_ok() {
            let message = format!("{} exists, and is left as it is; name a new file", to.display());
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        let not_text = || ErrorKind::InvalidArgument.because("the backup's path is not UTF-8; choose another");
        let draft = format!("{}.{}.draft", to.to_str().ok_or_else(not_text)?, Uid::random()?);
        let draft_path = Path::new(&draft);
        store::create_secret(draft_path)?;
        let copy = || {
            self.store()?.run("VACUUM INTO ?", [&draft])?;
            File::open(draft_path).and_then(|file| file.sync_all()).map_err(files::cannot("write", &to))?;
            files::rename(draft_path, &to)
        };
        copy().inspect_err(|_| drop(fs::remove_file(draft_path)))
    }

    /// Makes a region in a new directory out of a backup.
    ///
    /// Every token in the backup is void, since it may have been spent or revoked since. The region issues nothing
    /// until it has its newest record back, from a global, from its nodes, or through [`resume`](Self::resume).
    pub fn restore(dir: impl AsRef<Path>, from: &Path) -> Result<Self> {
        let mut backup = File::open(from).map_err(files::cannot("read", from))?;
        Store::install(dir.as_ref(), |path| {
            let copied = OpenOptions::new().write(true).open(path).and_then(|mut file| {
                io::copy(&mut backup, &mut file)?;
                file.sync_all()
            });
            copied.map_err(files::cannot("copy", from))?;
            let store = Store::open(path).and_then(|store| store.check().map(|()| store));
            let store = store.map_err(|error| error.context(format!("{} is no whole backup", from.display())))?;
            store.write(|| {
                // Grants may have been withdrawn since, so no other region is trusted until a global answers.
                store.run("DELETE FROM mesh WHERE id LIKE 'global/%'", [])?;
                Change::run(&store, None, &RefCell::default(), Change::begin_recovery)
            })
        })?;
        let region = Self::open(dir)?;
        region.change(|change| {
            change.note("restore", from.display());
            Ok(())
        })?;
        Ok(region)
    }

    /// Ends a restored region's wait, after merging the signed `records` that its nodes hold.
    pub fn resume(&self, records: &[String]) -> Result<()> {
        self.change(|change| {
            change.view.require(Role::Region)?;
            for signed in records {
                change.take_back(&Record::verify(signed, &change.view.state.name, change.view.fingerprint())?)?;
            }
            change.end_recovery("an operator")
        })
    }
}

impl Change<'_> {
    fn begin_recovery(&mut self) -> Result<()> {
        self.view.require(Role::Region)?;
        self.store.run("DELETE FROM tokens", [])?;
        self.edit(|state, _| {
            state.recovery = Some(Recovery::default());
            Ok(())
        })?;
        self.recompute()
    }

    /// Notes that a node holds no record that the region lacks.
    pub(crate) fn witness(&mut self, uid: Uid) -> Result<()> {
        let enough = self.edit(|state, _| {
            Ok(state.recovery.as_mut().is_some_and(|it| it.merged || *it.witness.get_or_insert(uid.clone()) != uid))
        })?;
        if enough { self.end_recovery("its nodes") } else { Ok(()) }
    }

    pub(crate) fn end_recovery(&mut self, source: &str) -> Result<()> {
        if self.edit(|state, _| Ok(state.recovery.take()))?.is_some() {
            self.note("resume", format!("on the word of {source}"));
            self.publish(&Revocations::default())?;
            self.resend_bundle()?;
        }
        Ok(())
    }

    /// Merges a record that this region signed and no longer knows.
    pub(crate) fn take_back(&mut self, lost: &Record) -> Result<()> {
        if is_merged(self.store, lost.sequence)? {
            return Ok(());
        }
        self.remember(lost.sequence)?;
        self.note("merge record", lost.sequence);
        self.edit(|state, _| {
            state.recovery.iter_mut().for_each(|recovery| recovery.merged = true);
            Ok(())
        })?;
        self.store.run("DELETE FROM tokens WHERE created < ?", [lost.sequence])?;
        let mut revoked = self.bar_again(&lost.revoked)?;
        if lost.sequence < self.view.state.distrusted_at {
            // `rotate --now` meant these too, though the region had lost them.
            let age = self.view.state.settings.max_message_age;
            revoked.cas.extend(lost.cas.iter().map(|ca| (ca.key(), ca.validity().not_after + age)));
        }
        self.take_back_cas(lost, &revoked)?;
        self.publish_after(lost.sequence, &revoked)?;
        self.resend_bundle()
    }

    /// Bars the nodes that `lost` revokes. The result lists them for as long as any leaf issued meanwhile matters.
    fn bar_again(&self, lost: &Revocations) -> Result<Revocations> {
        let mut revoked = lost.clone();
        let mut barred = Vec::new();
        for uid in lost.nodes.keys() {
            barred.extend(nodes::select(self.store, &self.view, "WHERE uid = ? AND revoked IS NULL", [uid.as_str()])?);
        }
        for (tenant, revocation) in &lost.tenants {
            let clause = "WHERE tenant = ? AND enrolled <= ? AND revoked IS NULL";
            let found = nodes::select(self.store, &self.view, clause, (tenant.as_str(), revocation.cutoff + BACKDATE))?;
            let known =
                self.view.record()?.revoked.tenants.get(tenant).is_some_and(|it| it.cutoff >= revocation.cutoff);
            for node in found.into_iter().filter(|_| !known) {
                // The tenant's entry covers it, unless it renewed after the restore.
                if node.not_before > revocation.cutoff { barred.push(node) } else { self.bar_key(&node)? }
            }
        }
        for node in barred {
            let until = self.bar(&node)?;
            revoked.nodes.entry(node.uid).and_modify(|end| *end = until.max(*end)).or_insert(until);
        }
        Ok(revoked)
    }

    /// Keeps trusting the CAs that were made since the backup, whose keys are lost, and drops those distrusted since.
    fn take_back_cas(&mut self, lost: &Record, revoked: &Revocations) -> Result<()> {
        let last_leaf = self.last_leaf()?;
        let mut distrusted = self.view.record()?.revoked.cas.clone();
        distrusted.extend(&revoked.cas);
        self.edit(|state, _| {
            for certificate in &lost.cas {
                if state.cas.len() < MAX_CAS - 1 && state.cas.iter().all(|ca| ca.certificate != *certificate) {
                    state
                        .cas
                        .insert(0, StoredCa { certificate: certificate.clone(), stage: Stage::Retired { last_leaf } });
                }
            }
            state.cas.retain(|ca| !distrusted.contains_key(&ca.certificate.key()));
            Ok(())
        })?;
        if self.view.state.keyed_cas().next().is_none() { self.add_ca(0) } else { Ok(()) }
    }

    /// Makes every node fetch the whole bundle, since its cursor may stand for changes that the region has lost.
    fn resend_bundle(&mut self) -> Result<()> {
        self.edit(|state, mesh| {
            state.floor = mesh.cursor();
            Ok(())
        })
    }
}
