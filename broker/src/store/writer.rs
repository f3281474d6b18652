//! The thread that commits the engine's batches, and sees the store through a full disk.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use redb::CompactionMode;
use tenantry_core::{ErrorKind, Result};

use super::{FOLLOWED, Outcome, RESERVE, Store, WHOLE, is_full, recent};
use crate::engine::{Batch, EngineLock, Op};

const RESERVE_BYTES: usize = 4 << 20;
/// How often a full disk is looked at again.
const RETRY: Duration = Duration::from_secs(1);
/// How long removals that nobody waits for are left for another commit to take along.
const LINGER: Duration = Duration::from_millis(50);

type Save = fn(&mut Store, &[Op]) -> Outcome<()>;

pub(crate) struct Writer {
    thread: JoinHandle<Result<()>>,
    stopping: Arc<AtomicBool>,
}

impl Writer {
    pub(crate) fn start(store: Store, hub: Arc<EngineLock>) -> Result<Self> {
        let stopping = Arc::new(AtomicBool::new(false));
        let mut worker = Worker { store, hub: hub.clone(), full_since: None, freed: None };
        if !worker.make_reserve() {
            worker.report_full(Batch::default());
        }
        let stop = stopping.clone();
        let run = move || worker.run(&stop).map_err(|error| worker.store.explain(&error));
        let thread = thread::Builder::new().name("store".into()).spawn(run);
        let thread =
            thread.map_err(|error| ErrorKind::Io.because(format!("cannot start the store's thread: {error}")))?;
        hub.writer.get_or_init(|| thread.thread().clone()).unpark();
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
    store: Store,
    hub: Arc<EngineLock>,
    /// When the disk was last found full, if it still is.
    full_since: Option<Instant>,
    /// When a message was last removed, if any has been since the disk filled or the file was compacted.
    freed: Option<Instant>,
}

impl Worker {
    fn run(&mut self, stopping: &AtomicBool) -> Outcome<()> {
        let mut latest = Instant::now();
        loop {
            let is_last = stopping.load(SeqCst);
            let mut engine = self.hub.lock();
            let is_due = is_last || engine.is_batch_urgent() || latest.elapsed() >= LINGER;
            let batch = if is_due { engine.take_batch() } else { None };
            drop(engine);
            let is_idle = batch.is_none();
            if let Some(batch) = batch {
                self.apply(batch)?;
                latest = Instant::now();
            }
            if is_last {
                return self.make_whole();
            }
            if self.full_since.is_some_and(|since| since.elapsed() >= RETRY) {
                self.look_for_space()?;
            }
            if is_idle {
                thread::park_timeout(LINGER);
            }
        }
    }

    fn apply(&mut self, batch: Batch) -> Outcome<()> {
        // A failed commit gives up the reserve, which is there for removals.
        let tries = if batch.ops.iter().any(|op| matches!(op, Op::Put { .. })) { 1 } else { 2 };
        let save = if batch.loads.is_empty() { Store::write } else { Store::commit };
        let is_needed = !batch.ops.is_empty() || !batch.loads.is_empty() && !self.store.recent.is_empty();
        if is_needed && !self.save_within(tries, save, &batch.ops)? {
            self.make_whole()?;
            self.report_full(batch);
            // Its removals come round again at once, and may fail again.
            thread::sleep(RETRY / 10);
            return Ok(());
        }
        if batch.ops.iter().any(|op| matches!(op, Op::Delete { .. } | Op::Drop(_))) {
            self.freed = Some(Instant::now());
        }
        let pages = batch.loads.iter().map(|load| self.store.load(load)).collect::<Outcome<_>>()?;
        let mut engine = self.hub.lock();
        engine.batch_committed(&batch, pages);
        let has_spent_reserve = self.full_since.is_some() && engine.check_space().is_ok();
        drop(engine);
        if has_spent_reserve {
            self.report_full(Batch::default());
        }
        Ok(())
    }

    /// Moves the recent changes into the database, if there is room, and keeps no more apart from it.
    fn make_whole(&mut self) -> Outcome<()> {
        self.store.recent_file = None;
        if self.store.format == FOLLOWED {
            self.save_within(2, Store::commit, &[])?;
        }
        if self.store.format == WHOLE {
            _ = fs::remove_file(self.store.dir.join(recent::FILE));
        }
        Ok(())
    }

    fn save_within(&mut self, tries: usize, save: Save, ops: &[Op]) -> Outcome<bool> {
        Ok(self.save(save, ops)? || tries > 1 && self.save_within(tries - 1, save, ops)?)
    }

    /// Says whether the changes landed. Any error but a full disk leaves the file in doubt, and stops the broker.
    fn save(&mut self, save: Save, ops: &[Op]) -> Outcome<bool> {
        match save(&mut self.store, ops) {
            Ok(()) => Ok(true),
            Err(error) if is_full(&error) => {
                let before = self.store.commits;
                self.reopen()?;
                Ok(self.store.commits > before)
            }
            Err(error) => Err(error),
        }
    }

    /// redb refuses all work after an error, until it has been opened again.
    fn reopen(&mut self) -> Outcome<()> {
        (self.store.database, self.store.recent_file) = (None, None);
        self.store.give_up_reserve();
        self.full_since = Some(Instant::now());
        self.store.reread()
    }

    fn report_full(&mut self, failed: Batch) {
        self.full_since = Some(Instant::now());
        let mut engine = self.hub.lock();
        let is_news = engine.check_space().is_ok();
        engine.batch_failed(failed);
        drop(engine);
        if is_news {
            tracing::error!("the disk of {} is full: sends that need it are refused", self.store.dir.display());
        }
    }

    fn look_for_space(&mut self) -> Outcome<()> {
        self.make_whole()?;
        self.full_since = Some(Instant::now());
        if self.make_reserve() {
            self.full_since = None;
            self.hub.lock().space_found();
            tracing::info!("the disk of {} has room again", self.store.dir.display());
        } else if self.freed.take_if(|latest| latest.elapsed() >= RETRY / 2).is_some() {
            // Consumers have paused, so the file can give back the space that they freed.
            match self.store.database()?.compact(CompactionMode::Balanced).map_err(redb::Error::from) {
                Err(error) if is_full(&error) => self.reopen()?,
                other => _ = other?,
            }
        }
        Ok(())
    }

    /// Writes the reserve, if twice its size fits, so that the very next send does not fill the disk again,
    /// and then a new file of recent changes. Neither is made while the database still needs the last such file.
    fn make_reserve(&mut self) -> bool {
        // Random bytes, since a file system that compresses would store zeros in no space.
        let mut bytes = vec![0; RESERVE_BYTES * 2];
        fastrand::fill(&mut bytes);
        let written = File::create(self.store.dir.join(RESERVE)).and_then(|mut file| {
            file.write_all(&bytes)?;
            file.sync_data()?;
            file.set_len(RESERVE_BYTES as u64)
        });
        if written.is_err() || self.store.format == FOLLOWED {
            self.store.give_up_reserve();
            return false;
        }
        self.store.recent_file = recent::create(&self.store.dir).ok();
        true
    }
}
