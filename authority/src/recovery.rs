//! Backups, and how a restored region gets back the revocations and CAs that it published after the backup.

use std::cell::RefCell;
use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tenantry_core::Uid;
use tenantry_core::ca::BACKDATE;
use tenantry_core::record::{MAX_CAS, Record, Revocations};
use tenantry_node::files;

use crate::error::{Error, Result};
use crate::issuer::{Stage, StoredCa};
use crate::store::{Nodes, Tokens, sqlite};
use crate::view::Change;
use crate::{Authority, Role};

/// The state of a restored region that issues nothing until it has its newest record back.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Recovery {
    /// The first node that reported having no record newer than the backup. One such report is not enough to resume,
    /// because a node that was revoked after the backup could withhold the record that revokes it.
    #[serde(rename = "witness")]
    first_report: Option<Uid>,
    /// Whether a record newer than the backup has been merged.
    merged: bool,
}

impl Authority {
    /// Writes a consistent copy of a region, private keys included, to a new file.
    pub fn backup(&self, to: &Path) -> tenantry_core::Result<()> {
        self.read(|_, view| view.require(Role::Region))?;
        let to = std::path::absolute(to).map_err(files::cannot("find", to))?;
        if to.symlink_metadata().is_ok() {
            return Err(Error::BackupExists { path: to }.into());
        }
        let draft = to.with_file_name(format!(".{}.draft", Uid::random()?));
        let file = OpenOptions::new().write(true).create_new(true).mode(files::SECRET).open(&draft);
        drop(file.map_err(files::cannot("create", &draft))?);
        let copy = || {
            self.store()?.copy_to(&draft)?;
            File::open(&draft).and_then(|file| file.sync_all()).map_err(files::cannot("write", &to))?;
            files::rename(&draft, &to)
        };
        copy().inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Makes a region in a new directory out of a backup.
    ///
    /// Every token in the backup is void, since it may have been spent or revoked since. The region issues nothing
    /// until it has its newest record back, from a global, from its nodes, or through [`resume`](Self::resume).
    pub fn restore(dir: impl AsRef<Path>, from: &Path) -> tenantry_core::Result<Self> {
        sqlite::restore(dir.as_ref(), from, |store| {
            store.write(|| {
                // Grants may have been withdrawn since, so no other region is trusted until a global answers.
                store.delete_records_of_globals()?;
                Change::run(store, None, &RefCell::default(), Change::begin_recovery)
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
    pub fn resume(&self, records: &[String]) -> tenantry_core::Result<()> {
        self.change(|change| {
            change.view.require(Role::Region)?;
            for signed in records {
                change.merge_lost_record(&Record::verify(
                    signed,
                    &change.view.state.name,
                    change.view.fingerprint(),
                )?)?;
            }
            change.end_recovery("an operator")
        })
    }
}

impl Change<'_> {
    fn begin_recovery(&mut self) -> Result<()> {
        self.view.require(Role::Region)?;
        self.store.delete_tokens(Tokens::All)?;
        self.edit(|state, _| {
            state.recovery = Some(Recovery::default());
            Ok(())
        })?;
        self.recompute()
    }

    /// Notes that a node holds no record that the region lacks. The region resumes once two nodes have said so, or one
    /// has after a newer record was merged.
    pub(crate) fn note_node_is_current(&mut self, uid: Uid) -> Result<()> {
        let enough = self.edit(|state, _| {
            Ok(state
                .recovery
                .as_mut()
                .is_some_and(|it| it.merged || *it.first_report.get_or_insert(uid.clone()) != uid))
        })?;
        if enough { self.end_recovery("its nodes") } else { Ok(()) }
    }

    pub(crate) fn end_recovery(&mut self, source: &str) -> Result<()> {
        if self.edit(|state, _| Ok(state.recovery.take()))?.is_some() {
            self.note("resume", format!("on the word of {source}"));
            self.reseed_group_keys()?;
            self.publish(&Revocations::default())?;
            self.resend_bundle()?;
        }
        Ok(())
    }

    /// Merges a record that this region signed and no longer knows.
    pub(crate) fn merge_lost_record(&mut self, lost: &Record) -> Result<()> {
        if self.store.is_merged(lost.sequence)? {
            return Ok(());
        }
        self.store.mark_merged(lost.sequence)?;
        self.note("merge record", lost.sequence);
        self.edit(|state, _| {
            state.recovery.iter_mut().for_each(|recovery| recovery.merged = true);
            Ok(())
        })?;
        // Tokens that are older than the lost record may have been spent or revoked in the lost period.
        self.store.delete_tokens(Tokens::CreatedBefore(lost.sequence))?;
        let mut revoked = self.revoke_again(&lost.revoked)?;
        if lost.sequence < self.view.state.distrusted_at {
            // `rotate --now` has since distrusted every earlier CA, which includes those that only this record lists.
            let age = self.view.state.settings.max_message_age;
            revoked.cas.extend(lost.cas.iter().map(|ca| (ca.key(), ca.validity().not_after + age)));
        }
        self.merge_lost_cas(lost, &revoked)?;
        self.merge_lost_group_keys(&lost.revoked)?;
        self.publish_after(lost.sequence, &revoked)?;
        self.resend_bundle()
    }

    /// Revokes the nodes that `lost` lists. Returns `lost`, extended to cover the leaves issued since the restore.
    fn revoke_again(&self, lost: &Revocations) -> Result<Revocations> {
        let mut revoked = lost.clone();
        let mut barred = Vec::new();
        for uid in lost.nodes.keys() {
            barred.extend(self.nodes(Nodes::WithUid(uid))?.into_iter().filter(|node| node.revoked.is_none()));
        }
        for (tenant, revocation) in &lost.tenants {
            let found = self.nodes(Nodes::EnrolledBy(tenant, revocation.cutoff + BACKDATE))?;
            let known =
                self.view.record()?.revoked.tenants.get(tenant).is_some_and(|it| it.cutoff >= revocation.cutoff);
            for node in found.into_iter().filter(|_| !known) {
                // The tenant's entry covers it, unless it renewed after the restore.
                if node.not_before > revocation.cutoff {
                    barred.push(node)
                } else {
                    self.store.revoke_node(&node.uid, self.now)?
                }
            }
        }
        for node in barred {
            let until = self.revoke_node(&node)?;
            revoked.nodes.entry(node.uid).and_modify(|end| *end = until.max(*end)).or_insert(until);
        }
        Ok(revoked)
    }

    /// Keeps trusting the CAs that were made since the backup, whose keys are lost, and drops those distrusted since.
    fn merge_lost_cas(&mut self, lost: &Record, revoked: &Revocations) -> Result<()> {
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
            state.restore_cursor = mesh.cursor();
            Ok(())
        })
    }
}
