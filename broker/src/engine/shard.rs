//! A shard: one engine behind a lock of its own. Whoever releases the lock wakes those who were given work.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tenantry_node::now_millis;
use tokio::task::block_in_place;

use super::{Batch, DurableName, Engine, Owner, Page, ShardId, Shards};

/// For how long a thread waits for a shard before it gives its other tasks to another thread.
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(1);
/// A hold of this many milliseconds marks a shard as slow, for [`SLOW_FOR`] milliseconds.
const LONG_HOLD: u64 = 10;
const SLOW_FOR: u64 = 1000;
/// With this many queues, clients and subscriptions, work that visits them all may take milliseconds.
const LARGE: usize = 2048;

pub(crate) struct Shard {
    pub(super) id: ShardId,
    pub(super) name: Box<str>,
    engine: Mutex<Engine>,
    /// The outcome of its latest batch, which the next holder of the lock takes up.
    written: Mutex<Option<Written>>,
    /// Whether the store knows that it has a batch to take.
    pub(super) is_listed: AtomicBool,
    pub(super) is_in_upkeep: AtomicBool,
    // The rest lets others know of the engine without waiting for it. Times are milliseconds since the Unix epoch.
    /// When the lock was taken, or 0 if it is free.
    held_since: AtomicU64,
    last_long_hold: AtomicU64,
    size: AtomicUsize,
    /// The revision of the policy that it enforces.
    pub(super) revision: AtomicU64,
    pub(super) next_tick: AtomicU64,
}

/// A batch that is on disk, except for the changes of the `refused` owners, and the result of each of its reads.
pub(crate) struct Written {
    pub(crate) batch: Batch,
    pub(crate) refused: Arc<[Owner]>,
    pub(crate) pages: Vec<Page>,
}

/// How much a hold of the lock may have to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Work {
    /// It is bounded, or nearly always short.
    Routine,
    /// It may visit all that the shard holds.
    Sweeping,
}

impl Shard {
    pub(super) fn new(engine: Engine) -> Self {
        let (written, is_listed, is_in_upkeep, held_since, last_long_hold, size, revision, next_tick) =
            Default::default();
        let (id, name, engine) = (engine.shard, engine.name.clone(), Mutex::new(engine));
        Self {
            id,
            name,
            engine,
            written,
            is_listed,
            is_in_upkeep,
            held_since,
            last_long_hold,
            size,
            revision,
            next_tick,
        }
    }

    /// For how long the lock has been held, if that is longer than is worth waiting for.
    pub(super) fn busy_for(&self) -> Option<Duration> {
        let since = Some(self.held_since.load(Relaxed)).filter(|since| *since != 0)?;
        Some(Duration::from_millis(now_millis().saturating_sub(since))).filter(|age| *age > SHORT_WAIT)
    }

    pub(super) fn may_take_long(&self, work: Work, now: u64) -> bool {
        now.abs_diff(self.last_long_hold.load(Relaxed)) < SLOW_FOR
            || work == Work::Sweeping && self.size.load(Relaxed) > LARGE
    }

    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, Engine>> {
        self.engine.try_lock().or_else(|| self.busy_for().is_none().then(|| self.engine.try_lock_for(SHORT_WAIT))?)
    }

    pub(super) fn post(&self, written: Written) {
        *self.written.lock() = Some(written);
    }
}

/// A locked shard. If it is dropped in a panic, the engine's state is unknown, and the broker stops.
struct Hold<'a> {
    shard: &'a Shard,
    engine: MutexGuard<'a, Engine>,
    has_failed: &'a AtomicBool,
    /// It is kept until the lock is released, because freeing its messages takes time.
    written: Option<Written>,
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.shard.held_since.store(0, Relaxed);
        if std::thread::panicking() {
            self.has_failed.store(true, SeqCst);
        }
    }
}

impl Shards {
    /// Locks a shard, and brings its engine up to date with the clock, the store and the policy.
    ///
    /// # Panics
    ///
    /// If an earlier holder of any shard did.
    fn hold<'a>(&'a self, shard: &'a Shard) -> Hold<'a> {
        let engine = shard.try_lock().unwrap_or_else(|| block_in_place(|| shard.engine.lock()));
        let mut hold = Hold { shard, engine, has_failed: &self.has_failed, written: None };
        assert!(!self.has_failed(), "the routing engine has failed");
        hold.engine.set_clock(now_millis());
        hold.engine.steps = 0;
        shard.held_since.store(hold.engine.now, Relaxed);
        hold.written = shard.written.lock().take();
        if let Some(Written { batch, refused, pages }) = &mut hold.written {
            hold.engine.batch_written(batch, refused, std::mem::take(pages));
        }
        if self.is_restored() {
            // The policy is taken under the lock, so that it is no older than the one that admitted any client.
            let policy = self.guard.trust.policy();
            let is_new = hold.engine.revision != Some(policy.revision());
            self.step_aside_if(is_new && shard.may_take_long(Work::Sweeping, hold.engine.now), || {
                hold.engine.adopt(policy)
            });
        }
        hold
    }

    /// Does what must be done before the lock is released, releases it, and gives the durable subscriptions that no
    /// session wants any more.
    fn release(&self, mut hold: Hold<'_>) -> Vec<DurableName> {
        let (shard, engine) = (hold.shard, &mut *hold.engine);
        engine.flush();
        while !engine.sessions.due_wills.is_empty() {
            engine.send_wills(&self.guard);
            engine.flush();
        }
        shard.size.store(engine.size(), Relaxed);
        shard.revision.store(engine.revision.unwrap_or_default(), Relaxed);
        shard.next_tick.store(engine.next_tick(), Relaxed);
        let (wakes, unwanted) = (engine.take_wakes(), std::mem::take(&mut engine.deferred.unwanted));
        let (has_batch, now) = (engine.has_batch(), now_millis());
        let is_urgent = has_batch && engine.is_batch_urgent();
        if now.saturating_sub(engine.now) >= LONG_HOLD {
            shard.last_long_hold.store(now, Relaxed);
        }
        let _written = hold.written.take();
        drop(hold);
        wakes.iter().for_each(|wake| wake.notify.notify_one());
        if has_batch {
            self.offer_batch(shard, is_urgent);
        }
        unwanted
    }

    /// Runs `work`. If it `is_long`, this thread's other tasks, which may be other tenants', first go to another thread.
    fn step_aside_if<T>(&self, is_long: bool, work: impl FnOnce() -> T) -> T {
        if is_long && self.has_several_tenants() { block_in_place(work) } else { work() }
    }

    /// Runs `operation` with a shard locked.
    pub(super) fn with<T>(&self, shard: &Shard, work: Work, operation: impl FnOnce(&mut Engine) -> T) -> T {
        let (result, unwanted) = self.step_aside_if(shard.may_take_long(work, now_millis()), || {
            let mut hold = self.hold(shard);
            (operation(&mut hold.engine), self.release(hold))
        });
        unwanted.iter().for_each(|durable| self.remove_unwanted(durable));
        result
    }

    /// Runs `operation` with several shards locked, whose changes the store then takes in one commit.
    pub(super) fn with_all<T>(&self, ids: &[ShardId], operation: impl FnOnce(&mut [&mut Engine]) -> T) -> T {
        // Everyone locks in the order of the ids, so that no two wait for each other.
        assert!(ids.is_sorted_by(|a, b| a < b));
        let shards: Vec<_> = ids.iter().map(|id| self.get(*id)).collect();
        let mut holds: Vec<_> = shards.iter().map(|shard| self.hold(shard)).collect();
        let result = operation(&mut holds.iter_mut().map(|hold| &mut *hold.engine).collect::<Vec<_>>());
        if holds.iter().filter(|hold| !hold.engine.journal.open.ops.is_empty()).count() > 1 {
            holds.iter_mut().for_each(|hold| hold.engine.journal.open.partners.extend(ids.iter().copied()));
        }
        let unwanted: Vec<_> = holds.into_iter().flat_map(|hold| self.release(hold)).collect();
        unwanted.iter().for_each(|durable| self.remove_unwanted(durable));
        result
    }
}
