//! What happens as time passes: revocation, expiry, and the removal of unused queues.

use tenantry_core::Error;
use tenantry_core::policy::TenantPolicy;

use super::Engine;
use super::account::MAX_RESIDENT;
use super::queue::{Purpose, Queue};
use crate::address::Kind;

impl Queue {
    fn is_unused(&self) -> bool {
        self.backlog.messages == 0
            && !self.consumers.values().any(|consumer| consumer.by_name)
            && matches!(&self.purpose, Purpose::Named(it) if it.kind == Kind::Queue && !it.is_virtual_topic_queue())
    }
}

impl Engine {
    /// Takes up `policy`, and closes the clients that it no longer admits. It looks at `everyone`, or only at new clients.
    pub(crate) fn review(&mut self, policy: TenantPolicy, everyone: bool) {
        let unreviewed = std::mem::take(&mut self.clients.unreviewed);
        self.policy = policy;
        if everyone {
            self.router.forget_route();
        }
        if !self.enforces() {
            return;
        }
        for id in if everyone { self.clients.ids() } else { unreviewed } {
            let who = self.clients.get(&id).and_then(|client| client.principal.as_deref());
            if let Some(Err(why)) = who.map(|who| self.policy.recheck(who, self.now / 1000)) {
                self.close(id, Some(why));
            }
        }
    }

    pub(crate) fn close_all(&mut self, why: &Error) {
        for id in self.clients.ids() {
            self.close(id, Some(why.clone()));
        }
    }

    /// Retries what was put off. Call it several times a second.
    pub(crate) fn tick(&mut self) {
        for id in self.agenda.stalled.drain() {
            if let Some(queue) = self.queues.get_mut(&id) {
                queue.mark(id, &mut self.agenda.dirty);
            }
        }
        for browser in std::mem::take(&mut self.agenda.postponed) {
            if self.subscription(browser).is_some() {
                self.start_browsing(browser.client, browser.id);
            }
        }
        (0..self.accounts.len()).for_each(|account| self.resume_publishers(account));
    }

    /// Expires messages that no consumer has asked for, frees memory, and removes unused queues. Call it once a second.
    pub(crate) fn sweep(&mut self) {
        let mut unused = Vec::new();
        for (id, queue) in self.queues.iter_mut() {
            let account = &mut self.accounts[queue.account];
            if queue.next_expiry <= self.now {
                let expiring = queue.ready.iter().map(|(key, it)| (*key, it.message.expires)).filter(|it| it.1 != 0);
                let (due, later): (Vec<_>, Vec<_>) = expiring.partition(|(_, expires)| *expires <= self.now);
                queue.next_expiry = later.iter().map(|(_, expires)| *expires).min().unwrap_or(u64::MAX);
                self.agenda
                    .expired
                    .extend(due.iter().filter_map(|(key, _)| Some((*id, *key, queue.remove(*key, account)?))));
            }
            // This threshold lies above the one for reading below, so that a page that was read to find its expired
            // messages is not evicted at once.
            if account.cached > MAX_RESIDENT / 4 * 3 {
                queue.evict(account);
            }
            if queue.backlog.spilled_expiring || !queue.consumers.is_empty() {
                let is_wanted = queue.backlog.spilled_expiring && account.resident() < MAX_RESIDENT / 2;
                self.journal.open.loads.extend(queue.refill(*id, account, is_wanted));
            }
            if queue.is_unused() {
                unused.push(*id);
            }
        }
        unused.into_iter().for_each(|id| self.remove_queue(id));
        self.dead_letter_expired();
    }
}
