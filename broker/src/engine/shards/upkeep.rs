//! Giving each shard its turn at what happens as time passes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use tenantry_core::Tenant;
use tenantry_core::policy::TenantPolicy;
use tenantry_node::now_millis;

use super::{COMMON, Shards};
use crate::engine::shard::{Shard, Work};

impl Shards {
    /// Lets each shard take up `policy` and do what is due, and says whether all of them enforce that policy now. Call
    /// it several times a second, outside the runtime's own threads, and with `sweeps` once a second.
    pub(crate) fn keep_up(self: &Arc<Self>, policy: &TenantPolicy, sweeps: bool) -> bool {
        let (shards, now) = (self.all(), now_millis());
        let is_behind = |shard: &Shard| shard.revision.load(Relaxed) != policy.revision();
        let is_new = is_behind(&shards[COMMON]);
        for shard in shards.iter().filter(|it| sweeps || is_behind(it) || it.next_tick.load(Relaxed) <= now) {
            if shard.is_in_upkeep.swap(true, SeqCst) {
                continue;
            }
            if shard.busy_for().is_some() || shard.may_take_long(Work::Sweeping, now) {
                let (shards, shard) = (self.clone(), shard.clone());
                tokio::task::spawn_blocking(move || shards.keep_up_one(&shard, sweeps));
            } else {
                self.keep_up_one(shard, sweeps);
            }
        }
        if (sweeps || is_new) && self.guard.enforces() {
            self.record_purges(policy);
        }
        !shards.iter().any(|shard| is_behind(shard))
    }

    fn keep_up_one(&self, shard: &Shard, sweeps: bool) {
        let elsewhere = self.with(shard, Work::Routine, |engine| {
            engine.review_clients(sweeps);
            engine.tick();
            if sweeps {
                engine.sweep();
            }
            engine.send_due()
        });
        for due in elsewhere {
            let other = self.shard_of(&due.message.envelope.destination).id;
            self.with_all(&[shard.id.min(other), shard.id.max(other)], |engines| match engines {
                [from, to] | [to, from] if from.shard == shard.id => from.release_due(&due, Some(to)),
                _ => {}
            });
        }
        shard.is_in_upkeep.store(false, SeqCst);
    }

    /// Has the store keep the number of each purge that every shard has finished.
    fn record_purges(&self, policy: &TenantPolicy) {
        let mut finished = self.unrecorded_purges(policy);
        if finished.is_empty() {
            return;
        }
        for shard in self.all() {
            let Some(engine) = shard.try_lock() else { return };
            finished.retain(|(tenant, number)| engine.has_purged(tenant, *number));
        }
        self.with(&self.get(COMMON), Work::Routine, |common| {
            finished.into_iter().for_each(|(tenant, number)| common.record_purge(tenant, number));
        });
    }

    fn unrecorded_purges(&self, policy: &TenantPolicy) -> Vec<(Tenant, u64)> {
        let recorded = self.commons.purged.lock();
        let is_new = |tenant, number| recorded.get(tenant).is_none_or(|(done, _)| *done < number);
        policy
            .purges()
            .filter(|(tenant, it)| is_new(*tenant, it.number))
            .map(|(tenant, it)| (tenant.clone(), it.number))
            .collect()
    }

    /// Whether the store's files may still hold a body of a tenant that was purged.
    pub(crate) fn is_purging(&self) -> bool {
        let mut is_purging = false;
        self.each(|engine| is_purging |= engine.is_purging());
        is_purging || self.guard.enforces() && !self.unrecorded_purges(&self.guard.trust.policy()).is_empty()
    }
}
