//! The uplink's outbound `T.*.` patterns. The engine finds the tenants that use them, and collects each tenant's
//! topics in a durable subscription of that tenant's own, from its first message on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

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
    /// Each tenant that has been found, and whether its topics are collected.
    tenants: BTreeMap<String, bool>,
    /// The tenants that the uplink has yet to be told of.
    found: Vec<String>,
    wake: Arc<Notify>,
}

impl Exports {
    /// The durable subscriptions of one tenant, each with its topic.
    fn durables(&self, tenant: &str) -> Vec<(DurableName, Address)> {
        let topics = self.patterns.iter().filter(|it| it.kind == Kind::Topic).filter_map(|it| it.within(tenant));
        topics.map(|topic| ((self.naming)(tenant, &topic), topic)).collect()
    }
}

impl Engine {
    /// Starts to look for the tenants that use `patterns`, and gives the durable subscriptions that the store already
    /// holds for them. `wake` is notified when there is something to [take](Self::take_exporting_tenants).
    pub(crate) fn export(
        &mut self,
        patterns: &[Readable],
        naming: Naming,
        wake: Arc<Notify>,
    ) -> Vec<(DurableName, Address)> {
        let patterns = patterns.iter().map(|it| Address::clone(it)).collect();
        let mut exports = Exports { patterns, naming, tenants: BTreeMap::new(), found: Vec::new(), wake };
        let queues = exports.patterns.iter().flat_map(|pattern| self.queues.matching(pattern));
        let mut tenants: BTreeSet<_> = queues.filter_map(|(_, it)| Some(self.policy.owner(&it.name)?.into())).collect();
        let mut stored = Vec::new();
        for name in self.queues.durables.keys() {
            let Some(tenant) = self.policy.owner(&name.name) else { continue };
            if let Some(durable) = exports.durables(tenant).into_iter().find(|(own, _)| own == name) {
                tenants.insert(tenant.to_owned());
                stored.push(durable);
            }
        }
        exports.tenants.extend(tenants.iter().map(|tenant| (tenant.clone(), true)));
        exports.found.extend(tenants);
        self.exports = Some(exports).filter(|it| !it.patterns.is_empty());
        stored
    }

    pub(crate) fn take_exporting_tenants(&mut self) -> Vec<String> {
        self.exports.as_mut().map(|it| std::mem::take(&mut it.found)).unwrap_or_default()
    }

    /// Notes a new queue, or a topic that a message is about to be routed to.
    pub(super) fn note_for_export(&mut self, address: &Address) {
        let Some(exports) = self.exports.as_mut().filter(|it| it.patterns.iter().any(|it| it.matches(address))) else {
            return;
        };
        let Some(tenant) = self.policy.owner(&address.name) else { return };
        if !exports.tenants.contains_key(tenant) {
            exports.tenants.insert(tenant.into(), true);
            exports.found.push(tenant.into());
            self.agenda.wakes.push(exports.wake.clone());
        }
        if address.kind != Kind::Topic || exports.tenants.get(tenant) != Some(&true) {
            return;
        }
        for (name, topic) in exports.durables(tenant) {
            if !self.queues.durables.contains_key(&name) {
                let id = self.add_durable(name, TopicFilter { topics: vec![topic], ..TopicFilter::default() });
                self.define(id);
            }
        }
    }

    /// Stops collecting the topics of a tenant that the uplink does not carry, or starts again. What has been
    /// collected is kept.
    pub(crate) fn set_exported(&mut self, tenant: &str, is_carried: bool) {
        let Some(exports) = self.exports.as_mut() else { return };
        if exports.tenants.insert(tenant.into(), is_carried).unwrap_or(true) == is_carried {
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
