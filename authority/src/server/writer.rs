//! The one thread that writes a running service's store.
//!
//! It commits all waiting changes with one sync and only then answers them. Between commits it takes up what other
//! processes wrote, rolls CAs over and prunes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tenantry_node::{files, now};
use tokio::sync::oneshot;

use super::{Service, lock};
use crate::error::{Error, Result};
use crate::keys::{Custody, KEY_FILE};
use crate::store::Store;
use crate::view::{Change, Effects, View};

/// How soon a change by another process is noticed.
const TICK: Duration = Duration::from_millis(20);
const MAINTAIN: Duration = Duration::from_millis(200);
const PRUNE: Duration = Duration::from_secs(60);
const FLUSH: Duration = Duration::from_secs(5);
const BATCH: usize = 256;

/// One change. It runs inside the batch's transaction, and returns a function that answers its caller once the commit
/// has succeeded or failed.
pub(super) type Job = Box<dyn FnOnce(Result<Batch<'_>>) -> Answer + Send>;
type Answer = Box<dyn FnOnce(Result<()>)>;

pub(super) struct Batch<'a> {
    store: &'a dyn Store,
    view: &'a Arc<View>,
    effects: &'a Effects,
}

impl Service {
    /// Makes a change, and returns when it is on disk and in the current view.
    pub(super) async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Change<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (job, outcome) = job(work);
        self.jobs.send(job).map_err(|_| Error::Stopping)?;
        outcome.await.map_err(|_| Error::Stopping)?
    }

    /// Like [`write`](Self::write), for a plain thread.
    pub(super) fn write_blocking(
        &self,
        work: impl FnOnce(&mut Change<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (job, outcome) = job(work);
        self.jobs.send(job).map_err(|_| Error::Stopping)?;
        outcome.blocking_recv().map_err(|_| Error::Stopping)?
    }

    /// Makes a change whose loss would do no harm.
    pub(super) fn write_later(&self, work: impl FnOnce(&mut Change<'_>) -> Result<()> + Send + 'static) {
        let _ = self.jobs.send(job(work).0);
    }
}

fn job<T: Send + 'static>(
    work: impl FnOnce(&mut Change<'_>) -> Result<T> + Send + 'static,
) -> (Job, oneshot::Receiver<Result<T>>) {
    let (sender, receiver) = oneshot::channel();
    let guarded = move |change: &mut Change<'_>| {
        let panicked = |_| Err(Error::Panicked);
        catch_unwind(AssertUnwindSafe(|| work(change))).unwrap_or_else(panicked)
    };
    let job: Job = Box::new(move |batch| {
        let outcome = batch.and_then(|batch| Change::run(batch.store, batch.view, batch.effects, guarded));
        Box::new(move |committed| drop(sender.send(outcome.and_then(|value| committed.map(|()| value)))))
    });
    (job, receiver)
}

pub(super) struct Writer {
    service: Arc<Service>,
    store: Box<dyn Store>,
    /// The value of [`Self::prune_time`] when the service started.
    first_prune_time: u64,
    started: Instant,
    pruned: Option<Instant>,
}

impl Writer {
    pub(super) fn new(service: Arc<Service>, store: Box<dyn Store>) -> Result<Self> {
        Ok(Self { service, first_prune_time: store.prune_time()?, store, started: Instant::now(), pruned: None })
    }

    pub(super) fn run(mut self, queue: &mpsc::Receiver<Job>) {
        let (mut maintained, mut flushed) = (Instant::now(), Instant::now());
        while !self.service.is_stopped() {
            match queue.recv_timeout(TICK) {
                Ok(first) => self.commit(std::iter::once(first).chain(queue.try_iter().take(BATCH)).collect()),
                Err(_) => self.follow(),
            }
            if maintained.elapsed() >= MAINTAIN {
                lock(&self.service.writer_health).last_turn = Instant::now();
                self.maintain();
                maintained = Instant::now();
            }
            if flushed.elapsed() >= FLUSH {
                self.service.audit.flush();
                self.check_keys();
                flushed = Instant::now();
            }
        }
    }

    /// The wall clock, but rising at most twice as fast as time passes. Only this time makes the service delete
    /// anything, so a clock that is stepped ahead and back loses no node and no revocation.
    fn prune_time(&self) -> u64 {
        now().min(self.first_prune_time + (self.started.elapsed() * 2).as_secs())
    }

    pub(super) fn maintain(&mut self) {
        if let Err(error) = self.reconnect().and_then(|()| self.store.check_attached()) {
            return self.note(Some(error));
        }
        let prune_time = self.prune_time();
        // After a failure, pruning also shows whether the store can be written again.
        let period = if lock(&self.service.writer_health).failure.is_some() { Duration::from_secs(1) } else { PRUNE };
        let prune = self.pruned.is_none_or(|pruned| pruned.elapsed() >= period);
        if !prune && self.service.view().due(now(), prune_time).is_none() {
            return;
        }
        let (job, mut outcome) = job(move |change| {
            change.roll(prune_time)?;
            change.announce_addresses()?;
            if prune { change.prune(prune_time) } else { Ok(()) }
        });
        self.commit(vec![job]);
        if prune {
            self.pruned = Some(Instant::now());
        }
        if let Ok(outcome) = outcome.try_recv() {
            self.note(outcome.err());
        }
    }

    /// Replaces a connection that has closed, or whose store has moved.
    fn reconnect(&mut self) -> Result<()> {
        if !self.store.is_usable() {
            self.store = self.service.authority.stores.connect()?;
        }
        Ok(())
    }

    fn check_keys(&self) {
        let (view, key_file) = (self.service.view(), self.service.authority.dir().join(KEY_FILE));
        let outcome = view.check_keys();
        // The keys were moved through another copy of the directory, which left this copy of the old data key behind.
        if outcome.is_ok()
            && matches!(view.state.custody, Custody::Passphrase { .. } | Custody::Token { .. })
            && key_file.exists()
        {
            files::erase(&key_file).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        let before = std::mem::replace(&mut lock(&self.service.writer_health).keys, outcome.clone());
        if let (Ok(()), Err(error)) = (before, outcome) {
            tracing::error!("{error}");
        }
    }

    fn commit(&mut self, jobs: Vec<Job>) {
        let (mut jobs, mut answers, effects) = (jobs.into_iter(), Vec::new(), Effects::default());
        let service = self.service.clone();
        let mut write = |store: &dyn Store| {
            store.write(|| {
                store.check_attached()?;
                let view = View::load(store, &service.view())?;
                jobs.try_for_each(|job| {
                    answers.push(job(Ok(Batch { store, view: &view, effects: &effects })));
                    let ended = || Error::StoreFailed { cause: "it ended the transaction".into() };
                    store.in_transaction().then_some(()).ok_or_else(ended)
                })
            })
        };
        let mut committed = self.reconnect().and_then(|()| write(&*self.store));
        // The store has moved while this waited for its lock, and no job has run yet.
        if matches!(committed, Err(Error::StoreMoved)) {
            committed = self.reconnect().and_then(|()| write(&*self.store));
        }
        effects.destroy_unused_keys(&*self.store);
        match &committed {
            Ok(()) => effects.take_events().into_iter().for_each(|event| self.service.record_event(event)),
            Err(error) => {
                answers.extend(jobs.map(|job| job(Err(error.clone()))));
                self.note(Some(error.clone()));
            }
        }
        self.follow();
        answers.into_iter().for_each(|answer| answer(committed.clone()));
    }

    fn follow(&self) {
        // A pause between attempts to reconnect is left to `maintain`.
        if self.store.is_usable()
            && let Err(error) = self.service.refresh_view(&*self.store)
        {
            self.note(Some(error));
        }
    }

    fn note(&self, failure: Option<Error>) {
        let before = std::mem::replace(&mut lock(&self.service.writer_health).failure, failure.clone());
        match (before, failure) {
            (None, Some(error)) => tracing::error!("{error}"),
            (Some(_), None) => tracing::info!("the store works again"),
            _ => {}
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.note(Some(Error::WriterFailed));
        }
    }
}
