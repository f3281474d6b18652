//! The files of an identity directory.
//!
//! A new key is stored under a pending name before the region hears of it, and moves to `key.pem` after its
//! certificate is in place. So at every moment, and after a crash at any of them, `cert.pem` has its key here.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tenantry_core::bundle::MAX_BUNDLE;
use tenantry_core::cert::certificates_from_pem;
use tenantry_core::record::Record;
use tenantry_core::{Bundle, Credential, ErrorKind, Leaf, Result, SigningKey};
use zeroize::Zeroizing;

use crate::files::{self, Access, Lock, MAX_TEXT, PUBLIC, SECRET};
use crate::home::Home;
use crate::wire::{self, Issued};
use crate::{log, now};

pub(crate) const KEY: &str = "key.pem";
pub(crate) const CERT: &str = "cert.pem";
/// The key of an enrolment that has not finished.
pub(crate) const ENROL_KEY: &str = "enrol-key.pem";
/// The key of a rekey that has not finished.
pub(crate) const NEXT_KEY: &str = "next-key.pem";
const CA: &str = "ca.pem";
const HOME: &str = "node.json";
pub(crate) const BUNDLE: &str = "bundle.json";
const RETIRED: &str = "retired-keys.json";
const LOCK: &str = ".lock";

/// Longer than another process's request to a stalled region.
const LOCK_PATIENCE: Duration = Duration::from_secs(40);

#[derive(Serialize, Deserialize)]
struct RetiredKeys {
    version: u32,
    keys: Vec<RetiredKey>,
}

#[derive(Serialize, Deserialize)]
struct RetiredKey {
    until: u64,
    key: Zeroizing<String>,
}

/// A file's inode, length and change time. They change whenever it is replaced or written, also behind a symbolic link.
pub(crate) type Stamp = Option<(u64, u64, i64, i64)>;

#[derive(Debug)]
pub(crate) struct Directory(PathBuf);

impl Directory {
    /// Holds the absolute path, so that a later change of working directory does no harm.
    pub(crate) fn new(path: &Path) -> Result<Self> {
        std::path::absolute(path).map(Self).map_err(files::cannot("find", path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    /// Whether something else fills the directory: it cannot be written, or it is made of links, as a Secret is.
    pub(crate) fn is_read_only(&self) -> bool {
        crate::hosted::is_hosted(&self.0) || self.0.join(CERT).is_symlink() || self.refuses_writes()
    }

    /// Whether the directory's mode, its owner or its file system keeps this process from writing in it.
    pub(crate) fn refuses_writes(&self) -> bool {
        use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        let probe = || files::open_to_append(&self.0.join(LOCK), SECRET, None);
        fs::metadata(&self.0).is_ok_and(|it| it.permissions().readonly())
            || probe().is_err_and(|error| matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem))
    }

    /// Every write happens under this lock. Reads take none.
    pub(crate) fn lock(&self) -> Result<Lock> {
        Lock::acquire(&self.0.join(LOCK), LOCK_PATIENCE)
    }

    pub(crate) fn identity_stamps(&self) -> [Stamp; 4] {
        [KEY, CERT, HOME, RETIRED].map(|name| self.stamp(name))
    }

    pub(crate) fn bundle_stamp(&self) -> Stamp {
        self.stamp(BUNDLE)
    }

    fn stamp(&self, name: &str) -> Stamp {
        fs::metadata(self.0.join(name)).ok().map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
    }

    fn read<T>(&self, name: &str, limit: usize, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let path = self.0.join(name);
        parse(&Zeroizing::new(files::read(&path, limit)?)).map_err(|error| error.context(path.display()))
    }

    pub(crate) fn home(&self) -> Result<Home> {
        self.read(HOME, MAX_TEXT, wire::from_stored_json)
    }

    pub(crate) fn bundle(&self, home: &Home) -> Result<Bundle> {
        if !self.has(BUNDLE) {
            log::warn(&format!("{} is missing; nobody is trusted until a refresh", self.0.join(BUNDLE).display()));
            return Ok(home.empty_bundle());
        }
        Self::read_bundle(&self.0.join(BUNDLE)).map_err(|error| match error.kind() {
            ErrorKind::Malformed => error.kind().because(format!("{error}; delete it and run `tenantry refresh`")),
            _ => error,
        })
    }

    pub(crate) fn read_bundle(path: &Path) -> Result<Bundle> {
        Bundle::from_json(&files::read(path, MAX_BUNDLE)?).map_err(|error| error.context(path.display()))
    }

    pub(crate) fn key(&self, name: &str) -> Result<Arc<SigningKey>> {
        self.read(name, MAX_TEXT, SigningKey::from_pem).map(Arc::new)
    }

    /// The certificate, with its key from wherever a swap has left that.
    pub(crate) fn credential(&self) -> Result<Credential> {
        let (leaf, chain) = self.read(CERT, MAX_TEXT, |file| {
            let mut chain = certificates_from_pem(file)?;
            Ok((Leaf::from_der(&chain.remove(0))?, chain))
        })?;
        // The files are read in the order in which a key moves, so that a move between two reads cannot hide it.
        let fits = |key: &Arc<SigningKey>| key.public() == leaf.key();
        let placed = [ENROL_KEY, NEXT_KEY, KEY].into_iter().filter_map(|name| self.key(name).ok()).find(fits);
        let key = placed.or_else(|| self.retired_keys().ok()?.into_iter().find(fits));
        let key = key.map_or_else(|| self.key(KEY), Ok)?;
        Credential::new(leaf, key).map(|credential| credential.with_chain(chain)).map_err(|_| {
            ErrorKind::Malformed.because(format!(
                "{KEY} and {CERT} in {} are not a pair; put the right one back, or run `tenantry enroll --replace`",
                self.0.display()
            ))
        })
    }

    fn retired(&self) -> Result<Vec<RetiredKey>> {
        if !self.has(RETIRED) {
            return Ok(Vec::new());
        }
        Ok(self.read(RETIRED, MAX_BUNDLE, wire::from_stored_json::<RetiredKeys>)?.keys)
    }

    /// The keys that rekeys have replaced, newest first.
    pub(crate) fn retired_keys(&self) -> Result<Vec<Arc<SigningKey>>> {
        self.retired()?.iter().rev().map(|it| SigningKey::from_pem(it.key.as_bytes()).map(Arc::new)).collect()
    }

    /// The pending key under `name`, made now if no earlier attempt left one.
    pub(crate) fn pending_key(&self, name: &str) -> Result<Arc<SigningKey>> {
        [KEY, CERT, RETIRED].into_iter().try_for_each(|name| files::check_links(&self.0.join(name)))?;
        if !self.has(name) {
            self.write_secret(name, SigningKey::generate()?.to_pem().as_bytes())?;
        }
        self.key(name)
    }

    /// Writes a file of private keys. Whoever can read `key.pem` can read a new one, since a node needs them all.
    pub(crate) fn write_secret(&self, name: &str, bytes: &[u8]) -> Result<()> {
        files::write_as(&self.0.join(name), bytes, SECRET, Access::of(&self.0.join(KEY)))
    }

    pub(crate) fn discard(&self, name: &str) -> Result<()> {
        let path = self.0.join(name);
        fs::remove_file(&path).map_err(files::cannot("delete", &path))
    }

    /// Whether a pending key already has its certificate, so that only [`Self::promote_key`] is left to do.
    pub(crate) fn certified_pending_key(&self, leaf: &Leaf) -> Option<&'static str> {
        let fits = |name: &&str| self.has(name) && self.key(name).is_ok_and(|key| key.public() == leaf.key());
        [ENROL_KEY, NEXT_KEY].into_iter().find(fits)
    }

    /// Moves the key of `leaf` to `key.pem`, if it is still pending.
    pub(crate) fn promote_key(&self, leaf: &Leaf) -> Result<()> {
        let Some(name) = self.certified_pending_key(leaf) else { return Ok(()) };
        // The key is copied, because a rename would replace a symbolic link, and could not cross file systems.
        self.write_secret(KEY, self.key(name)?.to_pem().as_bytes())?;
        self.discard(name)
    }

    pub(crate) fn write_home(&self, home: &Home) -> Result<()> {
        files::write(&self.0.join(HOME), wire::to_json(home)?.as_bytes(), PUBLIC)
    }

    /// `ca.pem` goes first, so that a crash between the two leaves a cursor from which both are written again.
    pub(crate) fn write_bundle(&self, bundle: &Bundle) -> Result<()> {
        let cas: String = own_record(bundle).iter().flat_map(|record| &record.cas).map(|ca| ca.to_pem()).collect();
        let path = self.0.join(CA);
        if files::read(&path, MAX_TEXT).ok().as_deref() != Some(cas.as_bytes()) {
            files::write(&path, cas.as_bytes(), PUBLIC)?;
        }
        files::write(&self.0.join(BUNDLE), &bundle.to_json()?, PUBLIC)
    }

    /// Keeps the key under `name` for unsealing, if it can be read and `issued` replaces it. The certificate of that
    /// key is missing, so the end of the new one decides for how long.
    pub(crate) fn retire(&self, name: &str, issued: &Issued, bundle: &Bundle) -> Result<()> {
        let Some(key) = self.key(name).ok().filter(|key| key.public() != issued.leaf.key()) else { return Ok(()) };
        let (mut keys, age) = (self.retired()?, own_record(bundle).map_or(0, |record| record.max_message_age));
        keys.push(RetiredKey { until: issued.leaf.validity().not_after.saturating_add(age), key: key.to_pem() });
        self.write_retired(keys)
    }

    fn write_retired(&self, keys: Vec<RetiredKey>) -> Result<()> {
        let json = Zeroizing::new(wire::to_json(&RetiredKeys { version: 1, keys })?);
        self.write_secret(RETIRED, json.as_bytes())
    }

    /// Puts a new leaf in place, and retires the key of `previous` if the leaf has another.
    pub(crate) fn install(&self, issued: &Issued, previous: Option<&Credential>, bundle: &Bundle) -> Result<()> {
        let mut keys = self.retired()?;
        let (before, now) = (keys.len(), now());
        keys.retain(|key| key.until >= now);
        let replaced = previous.filter(|previous| previous.leaf().key() != issued.leaf.key());
        if let Some(previous) = replaced {
            let age = own_record(bundle).map_or(0, |record| record.max_message_age);
            // The region may have issued a later leaf for this key, whose reply was lost.
            let end = previous.leaf().validity().not_after.max(issued.leaf.validity().not_after);
            keys.push(RetiredKey { until: end.saturating_add(age), key: previous.key().to_pem() });
        }
        if replaced.is_some() || keys.len() != before {
            self.write_retired(keys)?;
        }
        files::write(&self.0.join(CERT), (issued.leaf.to_pem() + &issued.chain).as_bytes(), PUBLIC)?;
        self.promote_key(&issued.leaf)
    }
}

/// The record of a bundle's own region.
pub(crate) fn own_record(bundle: &Bundle) -> Option<&Record> {
    bundle.get(bundle.region().as_str())?.record.as_deref()
}
