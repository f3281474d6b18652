//! What happens as time passes: retries, expiry, and the removal of unused queues.

use tenantry_core::Error;

use super::account::{Account, MAX_RESIDENT};
use super::journal::Load;
use super::queue::{Entry, Purpose, Queue};
use super::{Deferred, Engine, QueueId};
use crate::address::Kind;

impl Queue {
    /// Moves the ready messages that have expired to `expired`.
    fn take_expired(&mut self, id: QueueId, now: u64, account: &mut Account, expired: &mut Vec<(QueueId, u64, Entry)>) {
        if self.next_expiry <= now {
            let expiring = self.ready.iter().map(|(key, it)| (*key, it.message.expires)).filter(|it| it.1 != 0);
            let (due, later): (Vec<_>, Vec<_>) = expiring.partition(|(_, expires)| *expires <= now);
            self.next_expiry = later.iter().map(|(_, expires)| *expires).min().unwrap_or(u64::MAX);
            expired.extend(due.iter().filter_map(|(key, _)| Some((id, *key, self.remove(*key, account)?))));
        }
    }

    /// The read that would bring more messages for its consumers, or more that may have expired.
    fn read_ahead(&mut self, id: QueueId, account: &mut Account) -> Option<Load> {
        let is_wanted = self.backlog.spilled_expiring && account.resident() < MAX_RESIDENT / 2;
        (self.backlog.spilled_expiring || !self.consumers.is_empty()).then(|| self.refill(id, account, is_wanted))?
    }

    fn is_unused(&self) -> bool {
        self.backlog.messages == 0
            && !self.consumers.values().any(|consumer| consumer.by_name)
            && matches!(&self.purpose, Purpose::Named(it) if it.kind == Kind::Queue && !it.is_virtual_topic_queue())
    }
}

impl Engine {
    pub(super) fn close_all(&mut self, why: &Error) {
        for id in self.clients.ids() {
            self.close(id, Some(why.clone()));
        }
    }

    /// When [`tick`](Self::tick) next has something to do, in milliseconds since the Unix epoch.
    pub(super) fn next_tick(&self) -> u64 {
        let Deferred { stalled, postponed, ending_pulls, has_paused, next_due, .. } = &self.deferred;
        let is_idle =
            stalled.is_empty() && postponed.is_empty() && ending_pulls.is_empty() && self.clients.unreviewed.is_empty();
        if is_idle && !has_paused { self.sessions.next_deadline().min(*next_due) } else { 0 }
    }

    /// Retries what was put off.
    pub(super) fn tick(&mut self) {
        for id in self.deferred.stalled.drain() {
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.mark(id, &mut self.deferred.dirty);
            }
        }
        for browser in std::mem::take(&mut self.deferred.postponed) {
            if self.subscription(browser).is_some() {
                self.start_browsing(browser.client, browser.id);
            }
        }
        for subscriber in std::mem::take(&mut self.deferred.ending_pulls) {
            self.end_pull(subscriber);
        }
        if std::mem::take(&mut self.deferred.has_paused) {
            (0..self.accounts.len()).for_each(|account| self.resume_publishers(account));
        }
        self.follow_deadlines();
    }

    /// Expires messages that no consumer has asked for, frees memory, and removes unused queues. Call it once a second.
    pub(super) fn sweep(&mut self) {
        let mut unused = Vec::new();
        for (id, queue) in self.queues.iter_mut() {
            let account = &mut self.accounts[queue.account];
            queue.take_expired(*id, self.now, account, &mut self.deferred.expired);
            // This threshold is higher than the one in `read_ahead`, so that a page that was read to find its expired
            // messages is not evicted at once.
            if account.cached > MAX_RESIDENT / 4 * 3 {
                queue.evict(account);
            }
            self.journal.open.loads.extend(queue.read_ahead(*id, account));
            if queue.is_unused() {
                unused.push(*id);
            }
        }
        unused.into_iter().for_each(|id| self.remove_queue(id));
        self.dead_letter_expired();
        self.dead_letter_some_on_full_disk();
        self.continue_purges();
        self.expire_stand_ins();
        self.expire_retained();
    }

    /// Expires the messages of one queue that are due, and reads on.
    pub(super) fn expire(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let account = &mut self.accounts[queue.account];
        queue.take_expired(id, self.now, account, &mut self.deferred.expired);
        self.journal.open.loads.extend(queue.read_ahead(id, account));
        self.dead_letter_expired();
    }
}
