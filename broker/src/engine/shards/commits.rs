//! Between the shards and the store's thread, which writes the batches of all of them in one commit.
//!
//! That thread never waits long for a shard and does no tenant's routing, so a busy tenant delays no other's receipt.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::Shards;
use crate::engine::shard::{Shard, Work, Written};
use crate::engine::{Batch, ShardId};

#[derive(Default)]
pub(super) struct Commits {
    /// The shards that have a batch to take.
    listed: Mutex<Vec<ShardId>>,
    /// Whether anything waits for one of those.
    is_urgent: AtomicBool,
    writer: OnceLock<Thread>,
}

impl Shards {
    pub(crate) fn set_writer(&self, thread: &Thread) {
        self.commits.writer.get_or_init(|| thread.clone()).unpark();
    }

    pub(in crate::engine) fn offer_batch(&self, shard: &Shard, is_urgent: bool) {
        if !shard.is_listed.swap(true, SeqCst) {
            self.commits.listed.lock().push(shard.id);
        }
        if is_urgent && !self.commits.is_urgent.swap(true, SeqCst) {
            self.commits.writer.get().into_iter().for_each(Thread::unpark);
        }
    }

    /// Takes the batches that are ready, unless nothing waits for any and it is not `time`. The caller must report the
    /// outcome of each. A shard that is busy keeps its batch, and offers it again when it is released.
    pub(crate) fn take_batches(&self, is_time: bool) -> Vec<(ShardId, Batch)> {
        if !self.commits.is_urgent.swap(false, SeqCst) && !is_time {
            return Vec::new();
        }
        let listed = std::mem::take(&mut *self.commits.listed.lock());
        let shards: Vec<_> = listed.into_iter().map(|id| self.get(id)).collect();
        let (mut batches, mut joint) = (Vec::new(), Vec::new());
        for shard in &shards {
            shard.is_listed.store(false, SeqCst);
            match shard.try_lock() {
                Some(engine) if !engine.has_batch() || self.has_failed() => {}
                Some(engine) if !engine.journal.open.partners.is_empty() => joint.push((shard, engine)),
                Some(mut engine) => batches.extend(engine.take_batch().map(|batch| (shard.id, batch))),
                None => self.offer_batch(shard, false),
            }
        }
        // A batch with a part of a joint commit waits until those with the other parts can be taken with it.
        while let Some(at) = joint.iter().position(|(_, engine)| {
            engine.journal.open.partners.iter().any(|id| joint.iter().all(|(other, _)| other.id != *id))
        }) {
            self.offer_batch(joint.swap_remove(at).0, false);
        }
        batches.extend(joint.iter_mut().filter_map(|(shard, engine)| Some((shard.id, engine.take_batch()?))));
        batches
    }

    /// Gives a shard the outcome of its batch. With a `runtime`, and other tenants to serve, a task takes that up.
    pub(crate) fn report_written(self: &Arc<Self>, id: ShardId, written: Written, runtime: Option<&Handle>) {
        let (shards, shard) = (self.clone(), self.get(id));
        shard.post(written);
        let take_up = move || shards.with(&shard, Work::Routine, |_| {});
        match runtime.filter(|_| self.has_several_tenants()) {
            Some(runtime) => drop(runtime.spawn(async move { take_up() })),
            None => take_up(),
        }
    }

    /// Takes up every outcome that a task was to take up, once no more tasks run.
    pub(crate) fn take_up_outcomes(&self) {
        if !self.has_failed() {
            self.each(|_| {});
        }
    }
}
