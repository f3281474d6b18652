//! What each tenant uses, and its limits.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use tenantry_core::{ErrorKind, Result};

use super::{AccountId, ClientId, Engine};
use crate::address::Address;

/// Bytes of a tenant's waiting queue messages that stay in memory. The rest wait on disk.
pub(super) const MAX_CACHED: usize = 64 << 20;
/// The same bytes with the reads under way, past which nothing more is read, even for a consumer that waits.
pub(super) const MAX_RESIDENT: usize = 256 << 20;
/// Bytes of large messages that a tenant's connections are half-way through writing, past which others wait.
pub(super) const MAX_UNSENT: usize = 256 << 20;
/// Bytes of queue messages that a tenant's consumers may hold unacknowledged.
pub(super) const MAX_IN_FLIGHT: usize = 256 << 20;
/// Bytes waiting for a tenant's sockets, past which its publishers are paused.
const MAX_BACKLOG: usize = 256 << 20;
/// Bytes waiting for the next commit, past which a tenant's publishers are paused.
const MAX_WRITING: usize = 2 << 20;
/// Bytes in a tenant's open transactions.
const MAX_STAGED: usize = 256 << 20;
/// Large frames that a tenant may be half-way through at once.
const MAX_LARGE_FRAMES: usize = 16;
/// Pairs of a tenant's subscription and a queue that it reads, which wildcards multiply.
pub(super) const MAX_SEATS: usize = 1 << 20;
/// How far a sender may run ahead of its rate.
const BURST: Duration = Duration::from_millis(100);

/// The figures of one tenant, or of one bridge.
#[derive(Clone, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) connections: u64,
    pub(crate) subscriptions: u64,
    pub(crate) destinations: u64,
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    pub(crate) received: u64,
    pub(crate) delivered: u64,
    pub(crate) dead_letters: u64,
    pub(crate) errors: u64,
}

pub(super) struct Account {
    pub(super) name: Box<str>,
    /// Bridges carry many tenants, so only the limits of each destination's owner apply to them.
    pub(super) is_bridge: bool,
    pub(super) usage: Usage,
    pub(super) wildcards: usize,
    pub(super) seats: usize,
    /// Bytes of selectors.
    pub(super) selectors: usize,
    pub(super) cached: usize,
    /// The most bytes that the reads under way can bring.
    pub(super) loading: usize,
    /// Bytes of expired messages that wait for room on the disk.
    pub(super) unburied: usize,
    pub(super) in_flight: usize,
    pub(super) backlog: usize,
    pub(super) unsent: usize,
    pub(super) writing: usize,
    /// Publishers to wake when any pressure eases: first those that got no turn last time, then those that did.
    pub(super) paused: [Vec<ClientId>; 2],
    pub(super) share: Arc<Share>,
}

impl Account {
    pub(super) fn resident(&self) -> usize {
        self.cached + self.loading
    }

    pub(super) fn is_swamped(&self) -> bool {
        self.backlog > MAX_BACKLOG && !self.is_bridge
    }

    /// Whether so much is on its way to the disk or to sockets that no connection may add to it.
    pub(super) fn is_pressed(&self) -> bool {
        self.is_swamped() || self.writing > MAX_WRITING
    }

    pub(super) fn check_seats(&self, more: usize) -> Result<()> {
        if self.seats + more <= MAX_SEATS || more == 0 || self.is_bridge {
            return Ok(());
        }
        Err(ErrorKind::Denied.because(format!(
            "the tenant would pass {MAX_SEATS} pairs of a subscription and a queue, the limit; use narrower wildcards"
        )))
    }

    /// Refuses to let `wanted` pass `limit`.
    pub(super) fn check(&self, setting: &str, wanted: u64, limit: Option<u64>) -> Result<()> {
        let Some(limit) = limit.filter(|limit| wanted > *limit && !self.is_bridge) else { return Ok(()) };
        let remedy = "free some, or ask the operator to raise it";
        Err(ErrorKind::Denied.because(format!("the tenant is at its limit, {setting} = {limit}; {remedy}")))
    }
}

impl Engine {
    pub(super) fn account(&mut self, name: &str) -> AccountId {
        if let Some(id) = self.account_ids.get(name) {
            return *id;
        }
        // No tenant's name starts so.
        let is_bridge = name.starts_with('_');
        self.account_ids.insert(name.into(), self.accounts.len());
        self.accounts.push(Account {
            name: name.into(),
            is_bridge,
            usage: Usage::default(),
            wildcards: 0,
            seats: 0,
            selectors: 0,
            cached: 0,
            loading: 0,
            unburied: 0,
            in_flight: 0,
            backlog: 0,
            unsent: 0,
            writing: 0,
            paused: Default::default(),
            share: Arc::new(Share::new(self.limits.rate.filter(|_| !is_bridge))),
        });
        self.accounts.len() - 1
    }

    /// The account of a destination's owner, or else `otherwise`.
    pub(super) fn owner_account(&mut self, address: &Address, otherwise: &str) -> AccountId {
        let owner = self.policy.owner(&address.name).unwrap_or(otherwise).to_owned();
        self.account(&owner)
    }

    pub(crate) fn usage(&self) -> Vec<(Box<str>, Usage)> {
        self.accounts.iter().map(|account| (account.name.clone(), account.usage.clone())).collect()
    }
}

/// The limits that a tenant's connections observe before they take the lock.
pub(crate) struct Share {
    start: Instant,
    /// Nanoseconds between messages, or 0 for no limit.
    interval: u64,
    /// Nanoseconds after `start` by which the messages so far are within the rate.
    paid_until: AtomicU64,
    /// Nanoseconds after `start` until which the tenant leaves the engine to others.
    resting_until: AtomicU64,
    large_frames: AtomicUsize,
    staged: AtomicUsize,
}

impl Share {
    pub(crate) fn new(rate: Option<u64>) -> Self {
        let interval = rate.map_or(0, |rate| 1_000_000_000u64.div_ceil(rate));
        let (paid_until, resting_until, large_frames, staged) = Default::default();
        Self { start: Instant::now(), interval, paid_until, resting_until, large_frames, staged }
    }

    fn nanos(&self, at: Instant) -> u64 {
        at.saturating_duration_since(self.start).as_nanos() as u64
    }

    pub(crate) fn is_paced(&self) -> bool {
        self.interval > 0
    }

    /// Books one message within the rate, and says when its turn is, unless that is now.
    pub(crate) fn book(&self, now: Instant) -> Option<Instant> {
        if !self.is_paced() {
            return None;
        }
        let (now, burst) = (self.nanos(now), BURST.as_nanos() as u64);
        let paid = self.paid_until.fetch_update(Relaxed, Relaxed, |paid| Some(paid.max(now) + self.interval)).ok()?;
        (paid > now + burst).then(|| self.start + Duration::from_nanos(paid - burst))
    }

    /// Makes the tenant wait for as long as it has just kept everyone else waiting.
    pub(crate) fn rest(&self, now: Instant, length: Duration) {
        let (now, length) = (self.nanos(now), length.as_nanos() as u64);
        _ = self.resting_until.fetch_update(Relaxed, Relaxed, |until| Some(until.max(now) + length));
    }

    pub(crate) fn resting_until(&self, now: Instant) -> Option<Instant> {
        Some(self.start + Duration::from_nanos(self.resting_until.load(Relaxed))).filter(|until| *until > now)
    }

    /// Takes one of the places for a large frame, if one is free.
    pub(crate) fn begin_large_frame(&self) -> bool {
        self.large_frames.fetch_update(Relaxed, Relaxed, |held| (held < MAX_LARGE_FRAMES).then_some(held + 1)).is_ok()
    }

    pub(crate) fn end_large_frame(&self) {
        self.large_frames.fetch_sub(1, Relaxed);
    }
}

/// The bytes of one transaction, which count against its tenant until this is dropped.
pub(crate) struct Staged {
    share: Arc<Share>,
    bytes: usize,
}

impl Staged {
    pub(crate) fn new(share: Arc<Share>) -> Self {
        Self { share, bytes: 0 }
    }

    pub(crate) fn add(&mut self, bytes: usize) -> Result<()> {
        let add = |held| Some(held + bytes).filter(|total| *total <= MAX_STAGED);
        self.share.staged.fetch_update(Relaxed, Relaxed, add).map(|_| self.bytes += bytes).map_err(|_| {
            ErrorKind::TooLarge
                .because(format!("the tenant's open transactions would pass {MAX_STAGED} bytes; commit sooner"))
        })
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.share.staged.fetch_sub(self.bytes, Relaxed);
    }
}
