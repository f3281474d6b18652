//! The audit log: one JSON object a line, the same on services and brokers, bounded on disk.
//!
//! Events that a client can cause at will are limited in windows of ten seconds. Within one, the repeats of an event
//! become one more line with a `count`, and each tenant has a budget of distinct events, so that one tenant's flood
//! hides no other's. What is over budget is counted in a `suppressed` line.
//!
//! The file stays open, so a process that has run out of descriptors still logs. Lines that cannot be written, as on
//! a full disk, wait in memory.
//!
//! ```no_run
//! # use tenantry_node::audit::{Audit, Event, Kind};
//! let audit = Audit::open("audit.jsonl")?;
//! audit.record(Event::new(Kind::Denied).identity("acme|east|a1").action("READ").destination("queue://T.globex.x"));
//! # Ok::<(), tenantry_core::Error>(())
//! ```

mod file;

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tenantry_core::text::timestamp;
use tenantry_core::{Fingerprint, Leaf, Result};

use self::file::{FILES, LogFile};
use crate::{files, log, now};

/// The default for the most bytes on disk, all files together.
const DEFAULT_LIMIT: u64 = 16 << 20;
const WINDOW: Duration = Duration::from_secs(10);
const TENANT_BUDGET: u32 = 500;
const TOTAL_BUDGET: usize = 5000;
const MAX_FIELD: usize = 1100;
/// The most bytes of lines that wait in memory. Further events are only counted, as suppressed.
const MAX_BACKLOG: usize = 4 << 20;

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
    /// Audit mode left a plain name as it was; `reason` gives the name under which enforcement stores it.
    WouldRename,
    /// `count` events were left out, because they were over budget or could not be written.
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
    /// The administrator who asked for it over the network: an identity and a UID.
    by,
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
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    window: Instant,
    /// This window's events, each with the number of its repeats that are not written yet.
    repeats: HashMap<Event, u64>,
    /// How many distinct events each tenant has had in this window.
    spent: HashMap<String, u32>,
    suppressed: u64,
    file: LogFile,
    /// The lines that could not be written yet, oldest first.
    backlog: VecDeque<Vec<u8>>,
    backlog_bytes: usize,
}

impl Audit {
    /// Opens or creates a log of at most 16 MiB.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::with_limit(path, DEFAULT_LIMIT)
    }

    /// Opens or creates a log of at most `limit` bytes, and at least 256 KiB. The oldest quarter makes room.
    pub fn with_limit(path: impl AsRef<Path>, limit: u64) -> Result<Self> {
        let path = std::path::absolute(&path).map_err(files::cannot("find", path.as_ref()))?;
        let file = LogFile::open(&path, (limit / FILES).max(64 << 10)).map_err(files::cannot("write", &path))?;
        let (repeats, spent, backlog) = Default::default();
        let state = State { window: Instant::now(), repeats, spent, suppressed: 0, file, backlog, backlog_bytes: 0 };
        Ok(Self { path, state: Mutex::new(state) })
    }

    /// The files of the log at `path` that exist, oldest first.
    pub fn files(path: &Path) -> Vec<PathBuf> {
        file::existing(path)
    }

    /// Records an event, and says whether it got a line of its own, so that a caller can limit its own log alike.
    ///
    /// It never fails. A log that cannot be written is reported once, as a warning, and is tried again later.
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

    /// Writes one line that stands for `count` events, which the caller has counted itself. No budget applies.
    pub fn record_count(&self, event: Event, count: u64) {
        self.write(&mut self.lock(), event, Some(count));
    }

    /// Writes the lines that wait, and the counts of repeated and suppressed events so far. Call it every few seconds;
    /// a drop does it too.
    pub fn flush(&self) {
        self.write_counts(&mut self.lock());
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_counts(&self, state: &mut State) {
        let _ = state.write_backlog();
        let repeated = state.repeats.iter_mut().filter(|(_, count)| **count > 0);
        let mut counts: Vec<_> = repeated.map(|(event, count)| (event.clone(), std::mem::take(count))).collect();
        counts.push((Event::new(Kind::Suppressed), std::mem::take(&mut state.suppressed)));
        for (event, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            self.write(state, event, Some(count));
        }
    }

    fn write(&self, state: &mut State, event: Event, count: Option<u64>) {
        let line = serde_json::to_vec(&Line { v: 1, time: timestamp(now()), event, count });
        let was_failing = !state.backlog.is_empty();
        match line {
            Ok(mut line) if state.backlog_bytes < MAX_BACKLOG => {
                line.push(b'\n');
                state.backlog_bytes += line.len();
                state.backlog.push_back(line);
            }
            _ => state.suppressed += count.unwrap_or(1),
        }
        if let Err(error) = state.write_backlog()
            && !was_failing
        {
            log::warn(&format!(
                "cannot write {}: {error}; up to {MAX_BACKLOG} bytes of audit events wait in memory, and more are lost",
                self.path.display()
            ));
        }
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        self.flush();
    }
}

impl State {
    fn write_backlog(&mut self) -> io::Result<()> {
        while let Some(line) = self.backlog.front() {
            self.file.append(line)?;
            self.backlog_bytes -= line.len();
            self.backlog.pop_front();
        }
        Ok(())
    }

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
