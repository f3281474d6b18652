//! The journal of the logins that a BlazingMQ broker has accepted, which lets it refuse a second use after a restart.
//!
//! A login is appended to the file of the minute in which it was made, and a file is deleted once all its logins have
//! expired. `horizon.json` says from what time on the journal is complete.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tenantry_core::blazingmq::GateSettings;
use tenantry_core::login::{History, LOGIN_LIFETIME, UsedLogin};
use tenantry_core::{ErrorKind, Result};

use crate::files::{self, Lock, MAX_TEXT, SECRET, cannot};
use crate::{Node, log, wire};

const DIRECTORY: &str = "used-logins";
const HORIZON: &str = "horizon.json";
const MINUTE: u64 = 60;
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// Its version is that of the whole journal.
#[derive(Serialize, Deserialize)]
struct Horizon {
    version: u32,
    horizon: u64,
}

/// An open journal. Several threads may record in it at once.
#[derive(Debug)]
pub struct LoginJournal(PathBuf);

impl LoginJournal {
    /// Where a broker keeps its journal. It has no place for one if `stateDir` is not set and its identity is read-only.
    pub fn directory(settings: &GateSettings, node: &Node) -> Option<PathBuf> {
        let beside_identity = || (!node.shared.directory.refuses_writes()).then(|| node.dir().to_owned());
        settings.state_dir.as_ref().map(PathBuf::from).or_else(beside_identity)
    }

    /// Opens or creates the journal in `parent`, and returns what it holds.
    pub fn open(parent: &Path, now: u64) -> Result<(Self, History)> {
        files::create_directory(parent)?;
        let journal = Self(std::path::absolute(parent).map_err(cannot("find", parent))?.join(DIRECTORY));
        files::create_subdirectory(&journal.0)?;
        let _lock = journal.lock()?;
        let (mut horizon, mut logins) = (journal.horizon()?, Vec::new());
        for (_, path) in journal.minutes()? {
            if !read_logins(&path, &mut logins).map_err(cannot("read", &path))? {
                log::warn(&format!("{} is damaged, so logins from before now are refused", path.display()));
                horizon = None;
            }
        }
        let horizon = horizon.map_or(now, |horizon| horizon.min(now));
        journal.set_horizon(horizon)?;
        Ok((journal, History { horizon, logins }))
    }

    /// Stores a login durably. If that fails, the login must be refused.
    pub fn record(&self, login: &UsedLogin, now: u64) -> Result<()> {
        let path = self.0.join(format!("{}.jsonl", login.issued_at() / MINUTE));
        if !path.exists() {
            self.delete_expired(now)?;
        }
        // The line end comes first, so that a line which a full disk cut short cannot spoil this one.
        let line = format!("\n{}", wire::to_json(login)?);
        let append = || {
            let mut file = files::open_to_append(&path, SECRET, None)?;
            if file.metadata()?.len() == 0 {
                File::open(&self.0)?.sync_all()?;
            }
            file.write_all(line.as_bytes())?;
            file.sync_data()
        };
        append().map_err(cannot("write", &path))
    }

    /// The horizon moves before a file goes, so that a clock which steps back cannot revive a login.
    fn delete_expired(&self, now: u64) -> Result<()> {
        let _lock = self.lock()?;
        for (minute, path) in self.minutes()? {
            let end = minute.saturating_add(1).saturating_mul(MINUTE);
            if end.saturating_add(LOGIN_LIFETIME) < now {
                self.set_horizon(self.horizon()?.unwrap_or(now).max(end))?;
                fs::remove_file(&path).map_err(cannot("delete", &path))?;
            }
        }
        Ok(())
    }

    /// Each file of logins, with its minute since the Unix epoch.
    fn minutes(&self) -> Result<Vec<(u64, PathBuf)>> {
        let entries = fs::read_dir(&self.0).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let minute = |entry: &fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok();
        Ok(entries.map_err(cannot("read", &self.0))?.iter().filter_map(|it| Some((minute(it)?, it.path()))).collect())
    }

    /// The stored horizon, unless it is missing or damaged.
    fn horizon(&self) -> Result<Option<u64>> {
        let path = self.0.join(HORIZON);
        match files::read(&path, MAX_TEXT).and_then(|json| wire::from_stored_json::<Horizon>(&json)) {
            Err(error) if error.kind() == ErrorKind::UnsupportedVersion => Err(error.context(path.display())),
            stored => Ok(stored.ok().map(|stored| stored.horizon)),
        }
    }

    fn set_horizon(&self, horizon: u64) -> Result<()> {
        files::write(&self.0.join(HORIZON), wire::to_json(&Horizon { version: 1, horizon })?.as_bytes(), SECRET)
    }

    fn lock(&self) -> Result<Lock> {
        Lock::acquire(&self.0.join(".lock"), LOCK_PATIENCE)
    }
}

/// Adds the logins of one file to `logins`, and says whether every line could be read.
fn read_logins(path: &Path, logins: &mut Vec<UsedLogin>) -> io::Result<bool> {
    let mut whole = true;
    for line in BufReader::new(File::open(path)?).split(b'\n') {
        let line = line?;
        match serde_json::from_slice(&line) {
            Ok(login) => logins.push(login),
            Err(_) => whole &= line.is_empty(),
        }
    }
    Ok(whole)
}

#[cfg(test)]
mod tests {
    use tenantry_core::Fingerprint;

    use super::*;

    fn login(iat: u64) -> UsedLogin {
        let id = Fingerprint::of(&iat.to_be_bytes());
        serde_json::from_value(serde_json::json!({"tenant": "acme", "iat": iat, "id": id})).unwrap()
    }

    #[test]
    fn the_journal_stays_small_and_holds_every_login_since_its_horizon() {
        let dir = tempfile::tempdir().unwrap();
        let (journal, _) = LoginJournal::open(dir.path(), 6000).unwrap();
        let times = (6000..=6600).step_by(30);
        times.clone().for_each(|now| journal.record(&login(now), now).unwrap());
        assert_eq!(journal.minutes().unwrap().len(), 3);

        let History { horizon, mut logins } = LoginJournal::open(dir.path(), 6601).unwrap().1;
        logins.sort_by_key(UsedLogin::issued_at);
        assert_eq!(horizon, 6480);
        assert_eq!(logins, times.filter(|iat| *iat >= horizon).map(login).collect::<Vec<_>>());
        assert_eq!(LoginJournal::open(dir.path(), 100).unwrap().1.horizon, 100, "a clock that was set right");
    }
}
