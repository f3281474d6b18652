//! The exports that were made from an identity directory, which `tenantry refresh` rewrites.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tenantry_core::{ErrorKind, Result};
use tenantry_node::files::{self, Access, Lock, SECRET};
use tenantry_node::wire;
use zeroize::Zeroizing;

use crate::args::read_file;

pub(crate) const FILE: &str = "exports.json";
const LOCK: &str = ".exports.lock";
const VERSION: u32 = 1;
const MAX_EXPORTS: usize = 64;

#[derive(Serialize, Deserialize)]
pub(super) struct Export {
    /// An absolute path.
    pub(super) path: PathBuf,
    pub(super) password: Zeroizing<String>,
}

#[derive(Serialize, Deserialize)]
struct List<T> {
    version: u32,
    #[serde(default)]
    exports: T,
}

/// Whoever writes the list or an export holds this lock.
pub(super) fn lock(dir: &Path) -> Result<Lock> {
    Lock::acquire(&dir.join(LOCK), Duration::from_secs(20))
}

pub(super) fn read(dir: &Path) -> Result<Vec<Export>> {
    let path = dir.join(FILE);
    if !path.exists() {
        return Ok(Vec::new());
    }
    read_file(&path, |json| match wire::from_json::<List<serde::de::IgnoredAny>>("it", json)?.version {
        VERSION => Ok(wire::from_json::<List<_>>("it", json)?.exports),
        other => Err(ErrorKind::UnsupportedVersion
            .because(format!("it has format version {other}, and this release reads {VERSION}; upgrade Tenantry"))),
    })
    .map_err(|error| match error.kind() {
        ErrorKind::Malformed => error.kind().because(format!("{error}; delete it, and export again")),
        _ => error,
    })
}

/// Adds an export, and forgets those whose files have been deleted.
pub(super) fn add(dir: &Path, export: Export) -> Result<()> {
    let mut exports = read(dir)?;
    exports.retain(|other| other.path != export.path && other.path.try_exists().unwrap_or(true));
    if exports.len() >= MAX_EXPORTS {
        let message = format!("{} already has {MAX_EXPORTS} exports; delete one of their files", dir.display());
        return Err(ErrorKind::TooLarge.because(message));
    }
    exports.push(export);
    let json = Zeroizing::new(wire::to_json(&List { version: VERSION, exports })?);
    // The passwords protect nothing but the key, so whoever can read that may read them.
    files::write_as(&dir.join(FILE), json.as_bytes(), SECRET, Access::of(&dir.join("key.pem")))
}
