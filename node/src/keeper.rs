//! The thread that keeps a node fresh.
//!
//! It never sleeps until a computed time: it looks at the wall clock and the files several times a second, also
//! during a long poll, so a suspend or a clock step cannot make it miss a renewal.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tenantry_core::{ErrorKind, Result, keys};

use crate::client::Client;
use crate::shared::{Renewal, Shared, lifetime};
use crate::wire::{Enforcement, MAX_WAIT};

const TICK: Duration = Duration::from_millis(100);

/// When to try again. The delay doubles with each failure, with jitter.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    failures: u32,
    not_before: Option<Instant>,
}

impl Backoff {
    /// Whether the delay has passed.
    pub fn is_over(&self) -> bool {
        self.not_before.is_none_or(|at| Instant::now() >= at)
    }

    /// Starts the next delay after a failure: up to 2 s, or 30 s after a refusal that only an operator can lift.
    pub fn note<T>(&mut self, outcome: &Result<T>) {
        let Err(error) = outcome else {
            *self = Self::default();
            return;
        };
        let lasting = matches!(error.kind(), ErrorKind::Revoked | ErrorKind::Expired | ErrorKind::Untrusted);
        let longest = Duration::from_secs(if lasting { 30 } else { 2 });
        let delay = (TICK * (1 << self.failures.min(9))).min(longest);
        let jitter = keys::random().map_or(1.0, |[byte]| 0.5 + f64::from(byte) / 510.0);
        *self = Self {
            failures: self.failures.saturating_add(1),
            not_before: Some(Instant::now() + delay.mul_f64(jitter)),
        };
    }
}

pub(crate) fn spawn(node: Arc<Shared>) -> Result<()> {
    let run = move || {
        while catch_unwind(AssertUnwindSafe(|| Keeper::new(&node).run())).is_err() {
            node.note_poll(Err(ErrorKind::Internal.because("the node's thread panicked, and starts again")));
            thread::sleep(Duration::from_secs(1));
        }
    };
    let spawned = thread::Builder::new().name("tenantry-node".into()).spawn(run);
    spawned.map(drop).map_err(|error| ErrorKind::Internal.because(format!("cannot start the node's thread: {error}")))
}

/// The state of a long poll that is under way. The poll is given up when a renewal falls due, or when the broker
/// has something new to say about what it enforces.
#[derive(Clone, Copy)]
struct Waiting {
    renewals: Backoff,
    enforces: Option<(Enforcement, u64)>,
    given_up: bool,
}

struct Keeper<'a> {
    node: &'a Arc<Shared>,
    client: Option<Client>,
    waiting: Arc<Mutex<Option<Waiting>>>,
    polls: Backoff,
    renewals: Backoff,
    /// Whether the last poll succeeded. If not, the next one does not wait, so that health recovers at once.
    reachable: bool,
}

impl<'a> Keeper<'a> {
    fn new(node: &'a Arc<Shared>) -> Self {
        let (polls, renewals) = Default::default();
        Self { node, client: None, waiting: Arc::default(), polls, renewals, reachable: false }
    }

    fn run(&mut self) {
        let mut uid = None;
        while !self.node.is_stopped() {
            self.node.reload();
            let current = Some(self.node.snapshot().credential.leaf().uid().clone());
            if uid != current {
                // The directory was enrolled again, and what was refused to the old identity says nothing about this one.
                *self = Self::new(self.node);
                uid = current;
            }
            if !self.node.read_only && self.renewals.is_over() && self.node.needs_renewal() {
                self.renew();
            }
            if !self.node.read_only && self.polls.is_over() {
                self.poll();
            } else {
                thread::sleep(TICK);
            }
        }
    }

    fn renew(&mut self) {
        let node = self.node;
        let outcome = self.client().and_then(|client| node.renew(client, Renewal::IfDue));
        self.renewals.note(&outcome);
        if outcome.is_ok() && node.is_due() {
            // This clock is ahead of the region's, and another leaf would be no better.
            let pause = Duration::from_secs(lifetime(node.snapshot().credential.leaf()).clamp(2, 240)) / 4;
            self.renewals.not_before = Some(Instant::now() + pause);
        }
        if !node.is_stopped() {
            node.note_renewal(outcome);
        }
    }

    fn poll(&mut self) {
        let (node, wait) = (self.node, if self.reachable { MAX_WAIT } else { 0 });
        self.set_waiting((wait > 0).then_some(Waiting {
            renewals: self.renewals,
            enforces: node.enforcement(),
            given_up: false,
        }));
        let outcome =
            self.client().and_then(|client| node.poll(client, wait).map(|_| node.prefetch_group_keys(client)));
        if self.set_waiting(None).is_some_and(|waiting| waiting.given_up) || node.is_stopped() {
            // A poll that was given up proved nothing, so the next one must be answered.
            self.reachable = false;
            return;
        }
        self.polls.note(&outcome);
        self.reachable = outcome.is_ok();
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Untrusted) {
            // The system roots may have changed.
            self.client = None;
        }
        node.note_poll(outcome);
    }

    fn set_waiting(&self, waiting: Option<Waiting>) -> Option<Waiting> {
        std::mem::replace(&mut self.waiting.lock().unwrap_or_else(PoisonError::into_inner), waiting)
    }

    fn client(&mut self) -> Result<&Client> {
        let endpoints = self.node.endpoints();
        if let Some(client) = self.client.take().filter(|client| client.endpoints() == endpoints) {
            return Ok(self.client.insert(client));
        }
        let (node, waiting, dialled) = (self.node.clone(), self.waiting.clone(), endpoints.clone());
        let interrupt = move || {
            node.reload();
            let mut waiting = waiting.lock().unwrap_or_else(PoisonError::into_inner);
            let give_up = waiting.as_mut().is_some_and(|waiting| {
                waiting.given_up = waiting.renewals.is_over() && node.is_due()
                    || node.endpoints() != dialled
                    || node.enforcement() != waiting.enforces;
                waiting.given_up
            });
            give_up || node.is_stopped()
        };
        Ok(self.client.insert(Client::interruptible(endpoints, Arc::new(interrupt))?))
    }
}
