//! The set of queues: finding them by name, and making and removing them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenantry_core::policy::Role;
use tenantry_core::{ErrorKind, Result};

use super::account::Account;
use super::journal::{Op, Owner};
use super::queue::{Backlog, Consumer, Definition, DurableName, Purpose, Queue, TopicFilter};
use super::shelf::ShelfKind;
use super::subscribe::{Subscription, selector_bytes};
use super::temporaries::{StandIn, Watchers};
use super::{AccountId, ClientId, ConsumerId, Engine, QueueId, Target};
use crate::address::{Address, Kind};
use crate::guard::Deletable;
use crate::message::Message;
use crate::selector::Selector;

#[derive(Default)]
pub(super) struct Queues {
    all: FxHashMap<QueueId, Queue>,
    last_consumer: ConsumerId,
    /// The queues that clients address by name, apart from temporary ones.
    pub(super) named: BTreeMap<Arc<str>, QueueId>,
    /// The queues that each virtual topic feeds, by the topic's name.
    virtual_topics: HashMap<String, BTreeSet<Arc<str>>>,
    pub(super) durables: HashMap<DurableName, QueueId>,
    /// The creator of each temporary destination, and its queue unless it is a topic.
    pub(super) temporaries: HashMap<Address, (ClientId, Option<QueueId>)>,
    /// The stand-ins for other brokers' temporary destinations, by link name.
    pub(super) stand_ins: HashMap<Address, StandIn>,
    pub(super) watchers: Watchers,
}

impl Queues {
    pub(super) fn get(&self, id: &QueueId) -> Option<&Queue> {
        self.all.get(id)
    }

    pub(super) fn get_mut(&mut self, id: &QueueId) -> Option<&mut Queue> {
        self.all.get_mut(id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&QueueId, &Queue)> {
        self.all.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&QueueId, &mut Queue)> {
        self.all.iter_mut()
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn next_consumer_id(&mut self) -> ConsumerId {
        self.last_consumer += 1;
        self.last_consumer
    }

    /// The queues that a virtual topic feeds.
    pub(super) fn fed_by(&self, topic: &str) -> impl Iterator<Item = (QueueId, Address)> {
        let names = self.virtual_topics.get(topic).into_iter().flatten();
        names.filter_map(|name| Some((*self.named.get(name)?, Address { kind: Kind::Queue, name: name.clone() })))
    }

    /// The named queues that a pattern matches.
    pub(super) fn matching(&self, pattern: &Address) -> Vec<(QueueId, Address)> {
        let from_stem = self.named.range::<str, _>((Included(pattern.stem()), Unbounded));
        let near = from_stem.take_while(|(name, _)| name.starts_with(pattern.stem()));
        let near = near.map(|(name, id)| (*id, Address { kind: Kind::Queue, name: name.clone() }));
        near.filter(|(_, it)| pattern.matches(it)).collect()
    }

    /// The queue of a temporary destination, which a temporary topic lacks.
    pub(super) fn temporary(&self, address: &Address) -> Result<Option<QueueId>> {
        let gone = || ErrorKind::Unavailable.because("the temporary destination is gone, with its connection");
        let stand_in = || self.stand_ins.get(address).map(|it| Some(it.queue));
        self.temporaries.get(address).map(|(_, queue)| *queue).or_else(stand_in).ok_or_else(gone)
    }
}

impl Engine {
    /// The queue of this name. If it is new, it is made for a client in `role`, within its owner's limit.
    pub(super) fn named_queue(&mut self, address: &Address, role: Role) -> Result<QueueId> {
        if let Some(id) = self.queues.named.get(&address.name) {
            return Ok(*id);
        }
        let account = self.owner_account(address, "");
        self.accounts[account].check_new_destination(role)?;
        let id = self.add_queue(Purpose::Named(address.clone()), account);
        self.note_for_export(address);
        let mut steps = 0;
        let matching = self.router.wildcards.matching(address, &mut steps);
        let reaching = matching.filter(|(pattern, it)| self.reaches(it.client, pattern, address));
        for subscriber in reaching.map(|(_, subscriber)| *subscriber).collect::<Vec<_>>() {
            let payer = self.clients.get(&subscriber.client).map(|client| &self.accounts[client.account]);
            match payer.map_or(Ok(()), |payer| payer.check_bindings(1)) {
                Ok(()) => self.attach(subscriber, id, false),
                Err(why) => self.deferred.to_close.push((subscriber.client, why)),
            }
        }
        self.steps += steps;
        Ok(id)
    }

    pub(super) fn add_queue(&mut self, purpose: Purpose, account: AccountId) -> QueueId {
        let id = self.commons.next_queue_id();
        self.router.forget_route();
        let owner = &mut self.accounts[account];
        match &purpose {
            Purpose::Named(address) => {
                owner.usage.destinations += 1;
                owner.dead_letter_queues += u64::from(address.for_policy().is_dead_letter_queue());
                if let Some(topic) = address.for_policy().feeding_virtual_topic() {
                    self.queues.virtual_topics.entry(topic).or_default().insert(address.name.clone());
                }
                if address.kind == Kind::Queue {
                    self.queues.named.insert(address.name.clone(), id);
                }
            }
            Purpose::Durable(name) => {
                self.queues.durables.insert(name.clone(), id);
                let subscriber = self.accounts.named(&name.account);
                let Account { usage, ledger, .. } = &mut self.accounts[subscriber];
                let mut durables = ledger.durables.lock();
                let parts = durables.entry(name.clone()).or_default();
                usage.subscriptions += u64::from(parts.is_empty());
                parts.push(self.shard);
            }
            Purpose::Private(_) => {}
        }
        self.queues.all.insert(id, Queue::new(purpose, account, self.now));
        id
    }

    pub(super) fn set_filter(&mut self, id: QueueId, filter: TopicFilter) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.filter.topics.iter().for_each(|topic| self.router.topics.remove(topic, &Target::Queue(id)));
        filter.topics.iter().for_each(|topic| self.router.topics.insert(topic, Target::Queue(id)));
        let selectors = &mut self.accounts[queue.account].selectors;
        *selectors = *selectors - selector_bytes(&queue.filter.selector) + selector_bytes(&filter.selector);
        queue.filter = filter;
        self.router.forget_route();
    }

    /// Tells the store of a queue unless it knows already, and says whether it was told now.
    pub(super) fn define(&mut self, id: QueueId) -> bool {
        let Some(queue) = self.queues.get_mut(&id).filter(|queue| !queue.is_defined) else { return false };
        (queue.on_disk, queue.is_defined) = (true, true);
        queue.definition(&self.name).into_iter().for_each(|definition| self.journal.record(Op::Define(id, definition)));
        true
    }

    /// Holds back a subscriber's replies until the queue that collects its messages is sure to outlive a restart.
    pub(super) fn define_for(&mut self, client: ClientId, id: QueueId) {
        self.owned_by(Owner::Client(client), |engine| engine.define(id).then(|| engine.await_commit(client)));
    }

    /// Removes a queue with its messages.
    pub(super) fn remove_queue(&mut self, id: QueueId) {
        self.set_filter(id, TopicFilter::default());
        let Some(queue) = self.queues.all.remove(&id) else { return };
        let account = &mut self.accounts[queue.account];
        account.cached -= queue.backlog.levels.iter().map(|level| level.resident).sum::<usize>();
        account.usage.messages -= queue.backlog.messages;
        account.usage.bytes -= queue.backlog.bytes;
        match &queue.purpose {
            Purpose::Named(address) => {
                account.usage.destinations -= 1;
                account.dead_letter_queues -= u64::from(address.for_policy().is_dead_letter_queue());
                if let Some(topic) = address.for_policy().feeding_virtual_topic()
                    && let Some(names) = self.queues.virtual_topics.get_mut(&topic)
                    && names.remove(&address.name)
                    && names.is_empty()
                {
                    self.queues.virtual_topics.remove(&topic);
                }
                if address.kind == Kind::Queue {
                    self.queues.named.remove(&address.name);
                }
            }
            Purpose::Durable(name) => {
                self.queues.durables.remove(name);
                let subscriber = self.accounts.named(&name.account);
                let Account { usage, ledger, .. } = &mut self.accounts[subscriber];
                let mut durables = ledger.durables.lock();
                durables.get_mut(name).into_iter().for_each(|parts| parts.retain(|shard| *shard != self.shard));
                if durables.get(name).is_some_and(Vec::is_empty) {
                    durables.remove(name);
                    usage.subscriptions -= 1;
                }
            }
            Purpose::Private(_) => {}
        }
        for Consumer { subscriber, .. } in queue.consumers.values() {
            let Some(client) = self.clients.get_mut(&subscriber.client) else { continue };
            let Some(Subscription { queues, blocked, .. }) = client.subscriptions.get_mut(&subscriber.id) else {
                continue;
            };
            self.accounts[client.account].bindings -= 1;
            queues.remove(&id);
            if blocked.len() > 2 * queues.len() {
                blocked.retain(|id| queues.contains_key(id));
            }
            if queues.capacity() > 8 * (queues.len() + 1) {
                queues.shrink_to_fit();
                blocked.shrink_to_fit();
            }
        }
        if queue.on_disk {
            self.journal.record(Op::Drop(id));
        }
    }

    /// Takes up a queue or a shelf that the store held, whose `id` is the next that will be given out.
    ///
    /// If a queue of the same name has already been restored, it is removed. That one had been deleted, and came back
    /// only because the record of its deletion was damaged.
    pub(super) fn restore(
        &mut self,
        id: QueueId,
        definition: Definition,
        backlog: Backlog,
        messages: Vec<(u64, Arc<Message>)>,
    ) -> Result<()> {
        let created = match definition {
            Definition::Queue { name, created } => {
                let address = Address::queue(&name);
                let account = self.owner_account(&address, "");
                self.queues.named.get(&address.name).copied().into_iter().for_each(|it| self.remove_queue(it));
                self.add_queue(Purpose::Named(address), account);
                created
            }
            Definition::Durable { name, topics, selector, holder, created, .. } => {
                let topics = topics.iter().map(|topic| Address::new(Kind::Topic, topic)).collect();
                let selector = Selector::from_stored(selector.as_deref().unwrap_or_default())?.map(Arc::new);
                self.queues.durables.get(&name).copied().into_iter().for_each(|it| self.remove_queue(it));
                self.add_durable(name, TopicFilter { topics, selector, except: None, holder: holder.map(Arc::new) });
                created
            }
            Definition::Retained { ref account, .. } | Definition::Scheduled { ref account, .. } => {
                let kind = if matches!(definition, Definition::Retained { .. }) {
                    ShelfKind::Retained
                } else {
                    ShelfKind::Scheduled
                };
                let account = self.accounts.named(account);
                self.shelves.by_account.get(&(kind, account)).copied().into_iter().for_each(|it| self.remove_shelf(it));
                self.add_shelf(kind, account);
                self.shelves.all.get_mut(&id).into_iter().for_each(|shelf| shelf.is_stored = true);
                self.restore_shelf(id, messages);
                return Ok(());
            }
            Definition::Session { .. } => {
                self.restore_session(definition, messages);
                return Ok(());
            }
            Definition::Purged { .. } => return Ok(()),
        };
        if let Some(queue) = self.queues.get_mut(&id) {
            let usage = &mut self.accounts[queue.account].usage;
            usage.messages += backlog.messages;
            usage.bytes += backlog.bytes;
            queue.created = created;
            (queue.backlog, queue.on_disk, queue.is_defined) = (backlog, true, true);
        }
        Ok(())
    }

    /// Deletes a queue with its messages, if it exists.
    pub(super) fn delete_queue(&mut self, client: ClientId, address: &Deletable) -> Result<()> {
        self.open_client(client)?;
        let Some(id) = self.queues.named.get(&address.name).copied() else { return Ok(()) };
        if self.queues.get(&id).is_some_and(|queue| queue.consumers.values().any(|consumer| consumer.by_name)) {
            return Err(ErrorKind::Denied.because("the queue has consumers; unsubscribe them first"));
        }
        let was_stored = self.queues.get(&id).is_some_and(|queue| queue.on_disk);
        self.remove_queue(id);
        if was_stored {
            self.await_commit(client);
        }
        Ok(())
    }
}
