//! `policies.jsonl`: the tenant policies of an identity directory.
//!
//! Each line holds the changes since the line before, so one tenant's change appends one short line. The file is
//! written anew, as a single line, once it has doubled.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tenantry_core::bundle::{Policies, PolicyUpdate};
use tenantry_core::{Bundle, ErrorKind, Fingerprint, Result};

use crate::directory::Stamp;
use crate::files::{self, PUBLIC};
use crate::wire;

const FILE: &str = "policies.jsonl";
/// The most bytes in one line, which may hold every policy.
const MAX_LINE: u64 = 1 << 30;
/// A file is not written anew before it has grown by this many bytes.
const MIN_GROWTH: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Line {
    version: u32,
    /// The region key that the policies came under. An earlier release leaves the file in place when it enrols the
    /// directory with another region.
    key: Fingerprint,
    changes: PolicyUpdate,
}

/// What the file held when this process last read or wrote it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Journal {
    /// `None` if there is no file, or it is another region's.
    policies: Option<Policies>,
    stamp: Stamp,
    /// The bytes in its first line.
    first_line: u64,
    /// The bytes in all of its whole lines. Any after those are from an append that has not finished.
    whole_lines: u64,
}

fn stamp(file: &fs::Metadata) -> Stamp {
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

impl Journal {
    /// `bundle` with the file's policies, if those are later than its own. Only lines that are new are read.
    pub(crate) fn read_into(&mut self, dir: &Path, bundle: &Bundle) -> Result<Option<Bundle>> {
        let path = dir.join(FILE);
        if fs::metadata(&path).ok().and_then(|file| stamp(&file)) == self.stamp {
            return Ok(None);
        }
        // The file may have been replaced by one with the same inode, so a failure to continue starts again.
        *self = self.clone().read(&path, bundle).or_else(|_| Self::default().read(&path, bundle)).map_err(|error| {
            let advice =
                if error.kind() == ErrorKind::Malformed { "; delete it and run `tenantry refresh`" } else { "" };
            error.kind().because(format!("{}: {error}{advice}", path.display()))
        })?;
        let later = self.policies.as_ref().filter(|stored| stored.supersede(bundle.policies()));
        Ok(later.map(|stored| bundle.clone().with_policies(stored.clone())))
    }

    fn read(mut self, path: &Path, bundle: &Bundle) -> Result<Self> {
        let cannot = files::cannot("read", path);
        let mut file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            opened => opened.map_err(&cannot)?,
        };
        let found = file.metadata().map_err(&cannot)?;
        if self.stamp.is_none_or(|(inode, ..)| inode != found.ino()) || found.len() <= self.whole_lines {
            self = Self::default();
        }
        self.stamp = stamp(&found);
        file.seek(SeekFrom::Start(self.whole_lines)).map_err(&cannot)?;
        let mut file = BufReader::new(file);
        loop {
            let mut bytes = Vec::new();
            let length = (&mut file).take(MAX_LINE).read_until(b'\n', &mut bytes).map_err(&cannot)? as u64;
            // The first line is written with the file, so only a later one can be unfinished.
            if length == 0 || (!bytes.ends_with(b"\n") && self.policies.is_some()) {
                return Ok(self);
            }
            self.whole_lines += length;
            if bytes.trim_ascii().is_empty() {
                continue;
            }
            let Line { key, changes, .. } = wire::from_stored_json(&bytes)?;
            drop(bytes);
            if key != bundle.key() {
                return Ok(Self { stamp: self.stamp, ..Self::default() });
            }
            if self.policies.is_none() {
                self.first_line = length;
            }
            let damaged = |error| ErrorKind::Malformed.because(format!("a line is damaged or missing: {error}"));
            self.policies = Some(bundle.load_policies(self.policies.unwrap_or_default(), changes).map_err(damaged)?);
        }
    }

    /// Whether `bundle` has policies that the file lacks.
    pub(crate) fn is_behind(&self, bundle: &Bundle) -> bool {
        match &self.policies {
            Some(stored) => bundle.policies().supersede(stored),
            None => bundle.policies().were_received(),
        }
    }

    /// Brings the file up to the policies of `bundle`, durably. The caller holds the directory's lock.
    pub(crate) fn write(&self, dir: &Path, bundle: &Bundle) -> Result<Self> {
        let (path, policies) = (dir.join(FILE), bundle.policies());
        let cannot = files::cannot("write", &path);
        let is_whole = self.stamp.is_some_and(|(_, length, ..)| length == self.whole_lines)
            && fs::metadata(&path).is_ok_and(|file| stamp(&file) == self.stamp);
        let has_room = self.whole_lines < 2 * self.first_line + MIN_GROWTH;
        let continued = self.policies.as_ref().filter(|stored| is_whole && has_room && policies.continue_from(stored));

        let changes = policies.changes_since(continued.map_or(0, Policies::cursor));
        let line = wire::to_json(&Line { version: 1, key: bundle.key(), changes })? + "\n";
        let length = line.len() as u64;
        let (first_line, whole_lines) = if continued.is_some() {
            let mut file = files::open_to_append(&path, PUBLIC, None).map_err(&cannot)?;
            file.write_all(line.as_bytes()).and_then(|()| file.sync_data()).map_err(&cannot)?;
            (self.first_line, self.whole_lines + length)
        } else {
            files::write(&path, line.as_bytes(), PUBLIC)?;
            (length, length)
        };
        let stamp = stamp(&fs::metadata(&path).map_err(&cannot)?);
        Ok(Self { policies: Some(policies.clone()), stamp, first_line, whole_lines })
    }

    /// Makes the file hold the policies of a new enrolment, and none of an earlier one.
    pub(crate) fn replace(dir: &Path, bundle: &Bundle) -> Result<()> {
        let path = dir.join(FILE);
        if bundle.policies().were_received() {
            return Self::default().write(dir, bundle).map(drop);
        }
        if path.exists() { fs::remove_file(&path).map_err(files::cannot("delete", &path)) } else { Ok(()) }
    }
}
