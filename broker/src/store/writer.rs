//! The thread that commits the engine's batches, and reclaims space between them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tenantry_core::{ErrorKind, Result};
use tokio::runtime::Handle;

use super::disk::is_full;
use super::error::Fault;
use super::reclaim::Urgency;
use super::write::Change;
use super::{DataDirectory, Store};
use crate::engine::{Batch, Load, Op, Page, ShardId, Shards, StoreState, Stored, Written};

/// How often the store looks for room on a full disk, and for segments to reclaim.
const UPKEEP: Duration = Duration::from_secs(1);
/// How long removals that nobody waits for are left for another commit to take along.
const LINGER: Duration = Duration::from_millis(50);

pub(crate) struct Writer {
    thread: JoinHandle<Result<()>>,
    stopping: Arc<AtomicBool>,
}

impl Writer {
    pub(crate) fn start(data: DataDirectory, shards: Arc<Shards>, runtime: Handle) -> Result<Self> {
        let stopping = Arc::new(AtomicBool::new(false));
        let (state, latest_upkeep) = (StoreState::default(), Instant::now());
        let mut worker =
            Worker { data, shards: shards.clone(), runtime, stopping: stopping.clone(), state, latest_upkeep };
        worker.report(true);
        let run = move || worker.run().map_err(|error| Fault::Io(error).explain(&worker.data.path));
        let thread = thread::Builder::new().name("store".into()).spawn(run);
        let thread =
            thread.map_err(|error| ErrorKind::Io.because(format!("cannot start the store's thread: {error}")))?;
        shards.set_writer(thread.thread());
        Ok(Self { thread, stopping })
    }

    /// It stops by itself only when the store has failed.
    pub(crate) fn has_stopped(&self) -> bool {
        self.thread.is_finished()
    }

    /// Commits what is left, and closes the store.
    pub(crate) fn stop(self) -> Result<()> {
        self.stopping.store(true, SeqCst);
        self.thread.thread().unpark();
        self.thread.join().unwrap_or_else(|_| Err(ErrorKind::Internal.because("the store's thread has failed")))
    }
}

struct Worker {
    data: DataDirectory,
    shards: Arc<Shards>,
    runtime: Handle,
    stopping: Arc<AtomicBool>,
    /// What the engine was last told.
    state: StoreState,
    latest_upkeep: Instant,
}

impl Worker {
    fn run(&mut self) -> io::Result<()> {
        let mut latest_batch = Instant::now();
        // Looking for a segment to reclaim takes time, so it waits until this much garbage has gathered.
        let mut look_at = 0;
        loop {
            let is_last = self.stopping.load(SeqCst);
            let is_quiet = latest_batch.elapsed() >= LINGER;
            if is_last {
                self.shards.take_up_outcomes();
            }
            let batches = self.shards.take_batches(is_last || is_quiet);
            let is_idle = batches.is_empty();
            if !is_idle {
                self.apply(batches, is_last)?;
                latest_batch = Instant::now();
            }
            let (store, is_due) = (&mut self.data.store, self.latest_upkeep.elapsed() >= UPKEEP);
            if is_last || is_due || is_idle && is_quiet {
                store.log.sync_mark()?;
            }
            if is_last {
                return Ok(());
            }
            if is_due || store.garbage() >= look_at {
                look_at = if store.keep_up()? { 0 } else { store.garbage() + 4 * store.log.segment_size };
            }
            store.written = 0;
            if is_due {
                store.look_for_room()?;
                self.latest_upkeep = Instant::now();
            }
            self.report(is_due);
            if is_idle && look_at > 0 {
                thread::park_timeout(LINGER);
            }
        }
    }

    fn apply(&mut self, batches: Vec<(ShardId, Batch)>, is_last: bool) -> io::Result<()> {
        let ops = batches.iter().flat_map(|(_, batch)| &batch.ops);
        let changes: Vec<_> = ops.map(|(owner, op)| (*owner, Change::from(op))).collect();
        let refused: Arc<[_]> = self.patiently(|store| store.write(&changes))?.into();
        let erases = batches.iter().any(|(_, batch)| batch.erases);
        if erases {
            self.patiently(Store::erase)?;
        }
        self.report(erases);
        // The shards that wait for no read are told first.
        let (reading, others): (Vec<_>, Vec<_>) = batches.into_iter().partition(|(_, batch)| !batch.loads.is_empty());
        for (shard, batch) in others.into_iter().chain(reading) {
            let pages = batch.loads.iter().map(|load| self.data.store.answer(load)).collect::<io::Result<_>>()?;
            self.report(false);
            let written = Written { batch, refused: refused.clone(), pages };
            self.shards.report_written(shard, written, Some(&self.runtime).filter(|_| !is_last));
        }
        Ok(())
    }

    /// Repeats a step that must not be refused until it fits. That takes more than one try only if the reserve is gone.
    fn patiently<T>(&mut self, step: impl Fn(&mut Store) -> io::Result<T>) -> io::Result<T> {
        loop {
            match step(&mut self.data.store) {
                Err(error) if is_full(&error) && !self.stopping.load(SeqCst) => {
                    self.report(false);
                    thread::sleep(UPKEEP / 10);
                }
                outcome => return outcome,
            }
        }
    }

    /// Tells the engine of a change in the store's state. Only a `thorough` look finds out about erasing.
    fn report(&mut self, thorough: bool) {
        let DataDirectory { store, path, .. } = &self.data;
        let is_erasing = if thorough { store.is_erasing() } else { self.state.is_erasing };
        let state = StoreState { is_full: store.is_full(), is_damaged: store.is_damaged, is_erasing };
        let earlier = std::mem::replace(&mut self.state, state);
        match (earlier.is_full, state.is_full) {
            (false, true) => {
                // The next check for free space is put off, so that the disk counts as full for long enough to refuse
                // the sends that were pipelined behind the refused one.
                self.latest_upkeep = Instant::now();
                tracing::error!("the disk of {} is full: sends that do not fit are refused", path.display())
            }
            (true, false) => tracing::info!("the disk of {} has room again", path.display()),
            _ => {}
        }
        if state != earlier {
            self.shards.set_store_state(state);
        }
    }
}

impl Store {
    /// Reclaims at least one step, and twice as much as was just written so as never to fall behind. Says whether
    /// there may be more to do.
    pub(super) fn keep_up(&mut self) -> io::Result<bool> {
        let goal = self.log.bytes.saturating_sub(2 * self.written);
        while self.reclaim(if self.is_full() { Urgency::Short } else { Urgency::Routine })? {
            if self.log.bytes <= goal {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn answer(&mut self, load: &Load) -> io::Result<Page> {
        let page = self.load(load.queue, load.keys.clone(), load.budget)?;
        for (key, _) in page.iter().filter(|(_, it)| matches!(it, Stored::Damaged { .. }) && !load.is_for_browser()) {
            self.forget(load.queue, *key);
        }
        Ok(page)
    }
}

impl<'a> From<&'a Op> for Change<'a> {
    fn from(op: &'a Op) -> Self {
        match op {
            Op::Define(queue, definition) => Self::Define(*queue, definition),
            Op::Drop(queue) => Self::Drop(*queue),
            Op::Put { queue, key, message, source, .. } => {
                Self::Put { queue: *queue, key: *key, message, source: *source }
            }
            Op::Delete { queue, key, .. } => Self::Remove(*queue, *key),
            Op::Shelve { shelf, key, message, .. } => Self::Put { queue: *shelf, key: *key, message, source: None },
            Op::Unshelve { shelf, key, .. } => Self::Withdraw(*shelf, *key),
        }
    }
}
