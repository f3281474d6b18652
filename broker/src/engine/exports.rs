//! The uplink's outbound `T.*.` patterns. A shard notices when its tenant uses one, and collects that tenant's topics in
//! durable subscriptions of the tenant's own, from its first message on.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Engine;
use super::queue::{DurableName, TopicFilter};
use crate::address::{Address, Kind};
use crate::guard::Readable;

/// Names the durable subscription that collects a topic for a tenant.
pub(crate) type Naming = fn(&str, &Address) -> DurableName;

pub(super) struct Exports {
    patterns: Vec<Address>,
    naming: Naming,
    /// The tenants that the uplink has yet to be told of.
    found: Mutex<Vec<String>>,
    wake: Arc<Notify>,
}

impl Exports {
    pub(super) fn new(patterns: &[Readable], naming: Naming, wake: Arc<Notify>) -> Self {
        Self { patterns: patterns.iter().map(|it| Address::clone(it)).collect(), naming, found: Mutex::default(), wake }
    }

    /// The durable subscriptions of one tenant, each with its topic.
    fn durables(&self, tenant: &str) -> Vec<(DurableName, Address)> {
        let topics = self.patterns.iter().filter(|it| it.kind == Kind::Topic).filter_map(|it| it.within(tenant));
        topics.map(|topic| ((self.naming)(tenant, &topic), topic)).collect()
    }

    fn note_found(&self, tenant: &str) {
        self.found.lock().push(tenant.into());
        self.wake.notify_one();
    }

    pub(super) fn take_found(&self) -> Vec<String> {
        std::mem::take(&mut self.found.lock())
    }
}

impl Engine {
    /// Notes whether what the store held shows that this shard's tenant uses the patterns, and gives the durable
    /// subscriptions that it already has for them.
    pub(super) fn find_exporting_tenants(&mut self) -> Vec<(DurableName, Address)> {
        let Some(exports) = self.commons.exports.get() else { return Vec::new() };
        let mut stored = exports.durables(&self.name);
        stored.retain(|(name, _)| self.queues.durables.contains_key(name));
        let mut queues = exports.patterns.iter().flat_map(|pattern| self.queues.matching(pattern));
        if !stored.is_empty() || queues.any(|(_, queue)| self.policy.owner(&queue.name).is_some()) {
            self.is_exported = Some(true);
            exports.note_found(&self.name);
        }
        stored
    }

    /// Notes a new queue, or a topic that a message is about to be routed to.
    pub(super) fn note_for_export(&mut self, address: &Address) {
        let exports = self.commons.exports.get().filter(|it| it.patterns.iter().any(|it| it.matches(address)));
        let Some((exports, tenant)) = exports.zip(self.policy.owner(&address.name)) else { return };
        if self.is_exported.is_none() {
            self.is_exported = Some(true);
            exports.note_found(tenant);
        }
        if address.kind == Kind::Topic && self.is_exported == Some(true) {
            for (name, topic) in exports.durables(tenant) {
                self.ensure_durable(name, TopicFilter { topics: vec![topic], ..TopicFilter::default() });
            }
        }
    }

    /// Stops collecting the topics of a tenant that the uplink does not carry, or starts again. What has been
    /// collected is kept.
    pub(super) fn set_exported(&mut self, tenant: &str, is_carried: bool) {
        let Some(exports) = self.commons.exports.get() else { return };
        if self.is_exported.replace(is_carried).unwrap_or(true) == is_carried {
            return;
        }
        self.router.forget_route();
        for (name, topic) in exports.durables(tenant) {
            let Some(id) = self.queues.durables.get(&name).copied() else { continue };
            let Some(queue) = self.queues.get(&id) else { continue };
            let (holder, topics) = (queue.filter.holder.clone(), Vec::from_iter(is_carried.then_some(topic)));
            if is_carried || queue.backlog.messages > 0 {
                self.set_filter(id, TopicFilter { topics, holder, ..TopicFilter::default() });
            } else {
                self.remove_queue(id);
            }
        }
    }
}
