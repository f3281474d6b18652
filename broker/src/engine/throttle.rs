//! The limits that a tenant's connections observe before they take a shard's lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use tenantry_core::policy::BrokerError;
use tenantry_core::{ErrorKind, Result};

/// The most bytes in a tenant's open transactions.
const MAX_TRANSACTION_BYTES: usize = 256 << 20;
/// The most large frames that a tenant may be half-way through sending.
const MAX_LARGE_FRAMES: usize = 16;
/// How far a sender may run ahead of its rate.
const BURST: Duration = Duration::from_millis(100);

/// One tenant's rate limit, and its bounds on what is buffered outside the engine.
pub(crate) struct Throttle {
    start: Instant,
    /// The nanoseconds between messages at the tenant's rate, or 0 if it has no rate limit.
    interval: AtomicU64,
    /// When the messages so far would have been sent at exactly that rate, in nanoseconds after `start`.
    next_slot: AtomicU64,
    /// Until when the tenant leaves other shards' locks alone, in nanoseconds after `start`.
    backoff_until: AtomicU64,
    large_frames: AtomicUsize,
    transaction_bytes: AtomicUsize,
    /// The bytes of the messages in open transactions. `max_uncommitted` is the most that the tenant's limit allows.
    uncommitted: AtomicUsize,
    max_uncommitted: AtomicUsize,
}

impl Default for Throttle {
    fn default() -> Self {
        let (interval, next_slot, backoff_until, large_frames, transaction_bytes) = Default::default();
        let (start, uncommitted, max_uncommitted) = (Instant::now(), 0.into(), usize::MAX.into());
        Self {
            start,
            interval,
            next_slot,
            backoff_until,
            large_frames,
            transaction_bytes,
            uncommitted,
            max_uncommitted,
        }
    }
}

impl Throttle {
    pub(super) fn set_rate(&self, per_second: Option<u64>) {
        self.interval.store(per_second.map_or(0, |rate| 1_000_000_000u64.div_ceil(rate)), Relaxed);
    }

    fn nanos(&self, at: Instant) -> u64 {
        at.saturating_duration_since(self.start).as_nanos() as u64
    }

    /// Bounds the messages in open transactions by the tenant's limit on bytes. Under a tiny limit they may still
    /// reach a mebibyte, since messages for topics need not be stored at all.
    pub(super) fn set_byte_limit(&self, limit: Option<u64>) {
        self.max_uncommitted.store(limit.map_or(usize::MAX, |limit| limit.max(1 << 20) as usize), Relaxed);
    }

    pub(super) fn has_rate(&self) -> bool {
        self.interval.load(Relaxed) > 0
    }

    /// Reserves the next slot within the rate, and gives its time if the sender has to wait for it.
    pub(super) fn reserve_slot(&self, now: Instant) -> Option<Instant> {
        let (now, burst, interval) = (self.nanos(now), BURST.as_nanos() as u64, self.interval.load(Relaxed));
        let slot = self.next_slot.fetch_update(Relaxed, Relaxed, |slot| Some(slot.max(now) + interval)).ok()?;
        (slot > now + burst).then(|| self.start + Duration::from_nanos(slot - burst))
    }

    /// Makes the tenant wait for as long as it has just held locks that others need.
    pub(super) fn back_off(&self, now: Instant, length: Duration) {
        let (now, length) = (self.nanos(now), length.as_nanos() as u64);
        _ = self.backoff_until.fetch_update(Relaxed, Relaxed, |until| Some(until.max(now) + length));
    }

    /// When the tenant's connections may be read again, if that is still to come.
    pub(crate) fn backoff_until(&self, now: Instant) -> Option<Instant> {
        Some(self.start + Duration::from_nanos(self.backoff_until.load(Relaxed))).filter(|until| *until > now)
    }

    /// Takes one of the tenant's permits to buffer a large frame, and says whether one was free.
    pub(crate) fn begin_large_frame(&self) -> bool {
        self.large_frames.fetch_update(Relaxed, Relaxed, |held| (held < MAX_LARGE_FRAMES).then_some(held + 1)).is_ok()
    }

    pub(crate) fn end_large_frame(&self) {
        self.large_frames.fetch_sub(1, Relaxed);
    }
}

/// The bytes of one transaction, which count against its tenant until this is dropped.
pub(super) struct TransactionBytes {
    throttle: Arc<Throttle>,
    bytes: usize,
    /// The part of `bytes` that also counts against the tenant's limit on bytes.
    limited: usize,
}

impl TransactionBytes {
    pub(super) fn new(throttle: Arc<Throttle>) -> Self {
        Self { throttle, bytes: 0, limited: 0 }
    }

    /// Counts messages against the tenant's limit on bytes.
    pub(super) fn add_limited(&mut self, bytes: usize) -> Result<()> {
        let limit = self.throttle.max_uncommitted.load(Relaxed);
        let add = |held| Some(held + bytes).filter(|total| *total <= limit);
        self.throttle.uncommitted.fetch_update(Relaxed, Relaxed, add).map_err(|_| {
            let explanation = format!(
                "the tenant is at its limit: tenant_max_bytes allows its open transactions {limit} bytes; commit sooner"
            );
            BrokerError::AtLimit { explanation }
        })?;
        self.limited += bytes;
        Ok(())
    }

    pub(super) fn add(&mut self, bytes: usize) -> Result<()> {
        let add = |held| Some(held + bytes).filter(|total| *total <= MAX_TRANSACTION_BYTES);
        self.throttle.transaction_bytes.fetch_update(Relaxed, Relaxed, add).map_err(|_| {
            ErrorKind::TooLarge.because(format!(
                "the tenant's open transactions would pass {MAX_TRANSACTION_BYTES} bytes; commit sooner"
            ))
        })?;
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for TransactionBytes {
    fn drop(&mut self) {
        self.throttle.transaction_bytes.fetch_sub(self.bytes, Relaxed);
        self.throttle.uncommitted.fetch_sub(self.limited, Relaxed);
    }
}
