//! The audit log: one JSON object a line, the same on services and brokers, bounded on disk.
//!
//! Events that a client can cause at will are limited in windows of ten seconds. Within one, the repeats of an event
//! become one more line with a `count`, and each tenant has a budget of distinct events, so that one tenant's flood
//! hides no other's. What is over budget is counted in a `suppressed` line.
//!
//! ```no_run
//! # use tenantry_node::audit::{Audit, Event, Kind};
//! let audit = Audit::open("audit.jsonl")?;
//! audit.record(Event::new(Kind::Denied).identity("acme|east|a1").action("READ").destination("queue://T.globex.x"));
//! # Ok::<(), tenantry_core::Error>(())
//! ```

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tenantry_core::text::timestamp;
use tenantry_core::{Fingerprint, Leaf, Result};

use crate::{files, log, now};

/// The default for the most bytes on disk, all files together.
const DEFAULT_LIMIT: u64 = 16 << 20;
/// How many files the log is spread over: `NAME`, and the older `NAME.1` to `NAME.3`.
const FILES: u64 = 4;
const WINDOW: Duration = Duration::from_secs(10);
const TENANT_BUDGET: u32 = 500;
const TOTAL_BUDGET: usize = 5000;
const MAX_FIELD: usize = 1100;

/// What happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// A first leaf was issued.
    Enrolled,
    /// A later leaf was issued.
    Renewed,
    /// A later leaf was issued, for a new key.
    Rekeyed,
    /// A node or a tenant was revoked.
    Revoked,
    /// An operator or a peer changed a service; `action` says how.
    Changed,
    /// A client was admitted.
    Connected,
    /// A connection ended; `reason` says why, if the broker closed it.
    Disconnected,
    /// A connection or a request was refused.
    Refused,
    /// An operation was allowed.
    Allowed,
    /// An operation was denied.
    Denied,
    /// Audit mode admitted a connection that would be refused.
    WouldRefuse,
    /// Audit mode allowed an operation that would be denied.
    WouldDeny,
    /// `count` events were over budget and left out.
    Suppressed,
    /// An event of a later release.
    #[serde(other)]
    Unknown,
}

macro_rules! event {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// One event. Each field is cut at 1,100 bytes.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub struct Event {
            /// What happened.
            pub event: Kind,
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<String>,)*
        }

        impl Event {
            /// An event with no details yet.
            pub fn new(event: Kind) -> Self {
                Self { event, $($field: None,)* }
            }

            $($(#[$doc])* #[must_use] pub fn $field(self, value: impl Display) -> Self {
                Self { $field: Some(cut(value.to_string())), ..self }
            })*
        }
    };
}

event! {
    /// Who: `tenant|region|agent`, or whatever else is known of the client.
    identity,
    /// The enrolment.
    uid,
    /// The SHA-256 of the certificate.
    fingerprint,
    /// When the certificate ends.
    not_after,
    /// The id of the join token.
    token,
    /// The client's address.
    remote,
    /// `READ` or `WRITE`, or what was asked of a service.
    action,
    /// The destination.
    destination,
    /// Why.
    reason,
}

impl Event {
    /// Sets the identity, UID, fingerprint and end from a leaf.
    #[must_use]
    pub fn leaf(self, leaf: &Leaf) -> Self {
        let event = self.identity(leaf.identity()).uid(leaf.uid());
        event.fingerprint(Fingerprint::of(leaf.der())).not_after(timestamp(leaf.validity().not_after))
    }
}

fn cut(mut text: String) -> String {
    let end = (0..=MAX_FIELD).rev().find(|end| text.is_char_boundary(*end));
    text.truncate(end.unwrap_or(0));
    text
}

/// One line of the log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    /// The format version, 1.
    pub v: u32,
    /// When it was written, in RFC 3339.
    pub time: String,
    /// What happened.
    #[serde(flatten)]
    pub event: Event,
    /// How often, if the line stands for several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
}

/// An open log. Several threads and processes may write to one path.
#[derive(Debug)]
pub struct Audit {
    path: PathBuf,
    file_limit: u64,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    window: Instant,
    /// This window's events, each with the number of its repeats that are not written yet.
    repeats: HashMap<Event, u64>,
    spent: HashMap<String, u32>,
    suppressed: u64,
    failing: bool,
}

impl Audit {
    /// Opens or creates a log of at most 16 MiB.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::with_limit(path, DEFAULT_LIMIT)
    }

    /// Opens or creates a log of at most `limit` bytes, and at least 256 KiB. The oldest quarter makes room.
    pub fn with_limit(path: impl AsRef<Path>, limit: u64) -> Result<Self> {
        let path = std::path::absolute(&path).map_err(files::cannot("find", path.as_ref()))?;
        open(&path).map_err(files::cannot("write", &path))?;
        let (repeats, spent) = Default::default();
        let state = State { window: Instant::now(), repeats, spent, suppressed: 0, failing: false };
        Ok(Self { path, file_limit: (limit / FILES).max(64 << 10), state: Mutex::new(state) })
    }

    /// The files of the log at `path` that exist, oldest first.
    pub fn files(path: &Path) -> Vec<PathBuf> {
        (0..FILES).rev().map(|age| aged(path, age)).filter(|file| file.exists()).collect()
    }

    /// Records an event, and says whether it got a line of its own, so that a caller can limit its own log alike.
    ///
    /// It never fails: a log that cannot be written is reported once, as a warning.
    pub fn record(&self, event: Event) -> bool {
        let mut state = self.lock();
        if state.window.elapsed() >= WINDOW {
            self.write_counts(&mut state);
            state.repeats.clear();
            state.spent.clear();
            state.window = Instant::now();
        }
        let limited =
            !matches!(event.event, Kind::Enrolled | Kind::Renewed | Kind::Rekeyed | Kind::Revoked | Kind::Changed);
        let admitted = !limited || state.admit(&event);
        if admitted {
            self.write(&mut state, event, None);
        }
        admitted
    }

    /// Writes the counts of repeated and suppressed events so far. Call it every few seconds; a drop does it too.
    pub fn flush(&self) {
        self.write_counts(&mut self.lock());
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_counts(&self, state: &mut State) {
        let repeated = state.repeats.iter_mut().filter(|(_, count)| **count > 0);
        let mut counts: Vec<_> = repeated.map(|(event, count)| (event.clone(), std::mem::take(count))).collect();
        counts.push((Event::new(Kind::Suppressed), std::mem::take(&mut state.suppressed)));
        for (event, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            self.write(state, event, Some(count));
        }
    }

    fn write(&self, state: &mut State, event: Event, count: Option<u64>) {
        let outcome = self.append(&Line { v: 1, time: timestamp(now()), event, count });
        if let Err(error) = &outcome
            && !state.failing
        {
            log::warn(&format!("audit events are being lost: cannot write {}: {error}", self.path.display()));
        }
        state.failing = outcome.is_err();
    }

    /// Opens the file for each line, so that rotation by another process or by an outside tool needs no signal.
    fn append(&self, line: &Line) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(line)?;
        bytes.push(b'\n');
        loop {
            let file = open(&self.path)?;
            // Without the lock, a line that another process is still writing would look cut short.
            file.lock()?;
            let written = self.append_or_rotate(&file, &bytes);
            if file.unlock().and(written)? {
                return Ok(());
            }
        }
    }

    /// Says whether the line was written.
    fn append_or_rotate(&self, mut file: &fs::File, line: &[u8]) -> io::Result<bool> {
        let found = file.metadata()?;
        if found.len() > 0 && found.len() + line.len() as u64 >= self.file_limit {
            return self.rotate(found.ino()).map(|()| false);
        }
        let mut last = *b"\n";
        if found.len() > 0 && file.read_exact_at(&mut last, found.len() - 1).is_ok() && last != *b"\n" {
            // A full disk cut the last line short, and must not spoil this one too.
            file.write_all(b"\n")?;
        }
        file.write_all(line).map(|()| true)
    }

    /// Moves each file one step back, unless another process did while this one waited for the lock.
    fn rotate(&self, full: u64) -> io::Result<()> {
        if fs::metadata(&self.path).is_ok_and(|current| current.ino() == full) {
            for age in (1..FILES).rev().filter(|age| aged(&self.path, age - 1).exists()) {
                fs::rename(aged(&self.path, age - 1), aged(&self.path, age))?;
            }
        }
        Ok(())
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        self.flush();
    }
}

impl State {
    fn admit(&mut self, event: &Event) -> bool {
        // A client's port differs with every connection, so its address does not make an event distinct.
        let key = Event { remote: None, ..event.clone() };
        if let Some(repeats) = self.repeats.get_mut(&key) {
            *repeats += 1;
            return false;
        }
        // A refused client's name is only a claim, so all of them share one budget.
        let identity = event.identity.as_deref().filter(|_| event.event != Kind::Refused);
        let tenant = identity.and_then(|identity| identity.split_once('|')).map_or("", |(tenant, _)| tenant);
        if self.repeats.len() >= TOTAL_BUDGET || self.spent.get(tenant).is_some_and(|spent| *spent >= TENANT_BUDGET) {
            self.suppressed += 1;
            return false;
        }
        *self.spent.entry(tenant.to_owned()).or_default() += 1;
        self.repeats.insert(key, 0);
        true
    }
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o640).open(path)
}

fn aged(path: &Path, age: u64) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    if age > 0 {
        name.push(format!(".{age}"));
    }
    name.into()
}
