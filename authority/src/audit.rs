//! A service's audit logs, and the limits that keep one client from filling them.
//!
//! `audit.jsonl` takes every event. `audit-changes.jsonl` takes a copy of the revocations and other changes. Those come
//! from operators, CA rollovers and joined services, so the traffic of nodes and strangers cannot rotate them away.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tenantry_node::audit::{Audit, Event, Kind};

use crate::error::Result;
use crate::network::Network;

/// The limits below count lines within this time.
const WINDOW: Duration = Duration::from_secs(600);
/// The most lines that one node gets within a window, for each of `enrolled`, `renewed` and `rekeyed`.
const ISSUES_PER_NODE: u32 = 10;
const REFUSALS_PER_ADDRESS: u32 = 100;
/// The most addresses that get a limit of their own within a window. Further addresses share one limit.
const ADDRESSES: usize = 50;

pub(crate) struct ServiceLog {
    everything: Audit,
    changes: Audit,
    window: Mutex<Window>,
}

struct Window {
    started: Instant,
    /// By the kind of event and the UID.
    issues: HashMap<(Kind, String), Tally>,
    refusals: HashMap<Option<Network>, Tally>,
}

#[derive(Default)]
struct Tally {
    lines: u32,
    /// The latest event over the limit, and how many there were.
    excess: Option<(Box<Event>, u64)>,
}

impl Tally {
    fn add_excess(&mut self, event: Event) {
        let earlier = self.excess.as_ref().map_or(0, |(_, count)| *count);
        self.excess = Some((event.into(), earlier + 1));
    }
}

impl ServiceLog {
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        Ok(Self {
            everything: Audit::open(dir.join("audit.jsonl"))?,
            changes: Audit::open(dir.join("audit-changes.jsonl"))?,
            window: Window { started: Instant::now(), issues: HashMap::new(), refusals: HashMap::new() }.into(),
        })
    }

    pub(crate) fn record(&self, event: Event) {
        match event.event {
            Kind::Enrolled | Kind::Renewed | Kind::Rekeyed => self.record_issue(event),
            Kind::Refused => self.record_refusal(event),
            _ => {
                self.changes.record(event.clone());
                self.everything.record(event);
            }
        }
    }

    /// Writes the counts that are due. Call it every few seconds.
    pub(crate) fn flush(&self) {
        if self.window().started.elapsed() >= WINDOW {
            self.end_window();
        }
        self.everything.flush();
    }

    /// Writes one line with a count for each node and address that went over its limit, and resets the limits.
    pub(crate) fn end_window(&self) {
        let mut window = self.window();
        window.started = Instant::now();
        for (event, count) in std::mem::take(&mut window.issues).into_values().filter_map(|tally| tally.excess) {
            self.everything.record_count(*event, count);
        }
        for (event, count) in std::mem::take(&mut window.refusals).into_values().filter_map(|tally| tally.excess) {
            self.everything.record_count(*event, count);
        }
    }

    fn record_issue(&self, event: Event) {
        let mut window = self.window();
        let tally = window.issues.entry((event.event, event.uid.clone().unwrap_or_default())).or_default();
        if tally.lines >= ISSUES_PER_NODE {
            return tally.add_excess(event);
        }
        tally.lines += 1;
        self.everything.record(event);
    }

    /// A refusal that gets a line of its own goes to the process's log too.
    fn record_refusal(&self, event: Event) {
        let mut window = self.window();
        let network = event.remote.as_ref().and_then(|remote| remote.split('/').next()?.parse().ok()).map(Network::of);
        let tracked = window.refusals.len() < ADDRESSES || window.refusals.contains_key(&network);
        let network = network.filter(|_| tracked);
        let tally = window.refusals.entry(network).or_default();
        if tally.lines >= REFUSALS_PER_ADDRESS {
            let suppressed = Event::new(Kind::Suppressed).reason("too many different refusals");
            return tally.add_excess(network.iter().fold(suppressed, Event::remote));
        }
        if self.everything.record(event.clone()) {
            tally.lines += 1;
            drop(window);
            let from = event.remote.map(|remote| format!(" from {remote}"));
            let [action, from, reason] = [event.action, from, event.reason].map(Option::unwrap_or_default);
            tracing::warn!("refused {action}{from}: {reason}");
        }
    }

    fn window(&self) -> MutexGuard<'_, Window> {
        self.window.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for ServiceLog {
    fn drop(&mut self) {
        self.end_window();
    }
}
