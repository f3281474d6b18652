//! Starting and ending subscriptions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenantry_core::Result;
use tenantry_core::policy::{BrokerError, Role};

use super::browse::Browse;
use super::dispatch::Delivery;
use super::outbox::Item;
use super::pull::Pull;
use super::queue::{Consumer, Purpose, TopicFilter};
use super::retained::Replay;
use super::shards::{COMMON, shard_name};
use super::{ClientId, ConsumerId, Engine, QueueId, Subscriber, SubscriptionId, Target};
use crate::address::{Address, Kind};
use crate::guard::Readable;
use crate::selector::Selector;

/// Wildcards over queues in one tenant. Each is attached to every queue that it matches.
const MAX_WILDCARDS: usize = 1024;
/// Bytes of selectors in one tenant.
const MAX_SELECTORS: usize = 2 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum AckMode {
    /// A message is settled as it is written to the connection.
    #[default]
    Auto,
    /// An acknowledgement covers all earlier messages.
    Cumulative,
    Individual,
    /// Each acknowledgement says which messages it covers, as in OpenWire. A browser acknowledges too, and a prefetch of
    /// 0 means that the consumer pulls each message.
    Ranges,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Subscribe {
    pub(crate) addresses: Vec<Readable>,
    pub(crate) selector: Option<Arc<Selector>>,
    pub(crate) ack: AckMode,
    /// The most messages unacknowledged at once.
    pub(crate) prefetch: usize,
    /// The name that makes a topic subscription durable.
    pub(crate) durable: Option<String>,
    pub(crate) browse: bool,
    pub(crate) exclusive: bool,
    pub(crate) no_local: bool,
    /// Whether it starts with the retained messages of its topics.
    pub(crate) wants_retained: bool,
    /// Whether another shard has the first part of this subscription, and counts it. The connection sets this.
    pub(crate) is_further_part: bool,
}

impl Subscribe {
    /// Whether a wildcard stands where the tenant does.
    pub(super) fn is_wide(&self) -> bool {
        self.addresses.iter().any(|address| shard_name(address).is_none())
    }

    pub(super) fn plain_addresses(&self) -> Vec<Address> {
        self.addresses.iter().map(|address| Address::clone(address)).collect()
    }
}

#[derive(Default)]
pub(super) struct Subscription {
    pub(super) addresses: Vec<Address>,
    pub(super) selector: Option<Arc<Selector>>,
    pub(super) ack: AckMode,
    pub(super) prefetch: usize,
    exclusive: bool,
    pub(super) no_local: bool,
    /// Whether it counts against the tenant's subscriptions. A durable one counts through its queue instead.
    is_counted: bool,
    /// The queue that collects its topics' messages.
    pub(super) own_queue: Option<QueueId>,
    pub(super) is_durable: bool,
    pub(super) queues: FxHashMap<QueueId, ConsumerId>,
    /// The queues that had a message when its prefetch was full. They are dispatched again once it has room.
    pub(super) blocked: VecDeque<QueueId>,
    /// Whether its blocked queues are already scheduled for dispatch.
    pub(super) is_unblocking: bool,
    /// The messages handed to it that are still in its outbox, in order.
    pub(super) unsent: VecDeque<Delivery>,
    /// The messages that it has been sent and must acknowledge, by their numbers.
    pub(super) sent: BTreeMap<u64, Delivery>,
    /// The numbers of the messages that it has been sent, which count against its prefetch and are not kept.
    pub(super) released: BTreeSet<u64>,
    pub(super) pull: Pull,
    pub(super) replay: Option<Box<Replay>>,
    /// How many deliveries count against `prefetch`.
    pub(super) held: usize,
    pub(super) held_bytes: usize,
    pub(super) browse: Option<Box<Browse>>,
}

impl Subscription {
    /// A subscription that names a destination and takes no messages from it.
    pub(super) fn of_nothing(address: Address) -> Self {
        Self { addresses: vec![address], ..Self::default() }
    }
}

pub(super) fn selector_bytes(selector: &Option<Arc<Selector>>) -> usize {
    selector.as_ref().map_or(0, |selector| selector.text().len())
}

fn is_queue_wildcard(address: &&Address) -> bool {
    address.kind == Kind::Queue && address.is_wildcard()
}

impl Engine {
    pub(super) fn subscription(&mut self, subscriber: Subscriber) -> Option<&mut Subscription> {
        self.clients.get_mut(&subscriber.client)?.subscriptions.get_mut(&subscriber.id)
    }

    /// Starts this shard's part of a subscription. Nothing is delivered before the caller has had its chance to [reply](Self::reply).
    pub(super) fn subscribe(&mut self, client: ClientId, id: SubscriptionId, request: &Subscribe) -> Result<()> {
        let account = self.open_client(client)?.account;
        let mut addresses = request.plain_addresses();
        // The policy may have changed since the guard checked these.
        self.check_still_readable(client, &addresses)?;
        addresses.retain(|address| self.holds(address));
        let wildcards = addresses.iter().filter(is_queue_wildcard).count();
        if self.accounts[account].wildcards + wildcards > MAX_WILDCARDS && !self.accounts[account].is_bridge {
            let explanation =
                format!("the tenant has {MAX_WILDCARDS} wildcard subscriptions to queues, the limit; end one");
            return Err(BrokerError::AtLimit { explanation }.into());
        }
        let selector = selector_bytes(&request.selector);
        if selector > 0 && self.accounts[account].selectors + selector > MAX_SELECTORS {
            let explanation =
                format!("the tenant's selectors would pass {MAX_SELECTORS} bytes, the limit; use shorter ones");
            return Err(BrokerError::AtLimit { explanation }.into());
        }
        let durable = match &request.durable {
            Some(name) => match self.resume_durable(client, name, request)? {
                None => return Ok(()),
                queue => queue,
            },
            None if request.is_further_part => None,
            None => self.check_new_subscription(client).map(|()| None)?,
        };
        let queues = self.queues_for(client, &addresses, request.browse)?;
        self.accounts[account].check_bindings(queues.len())?;

        let held = &mut self.accounts[account];
        held.wildcards += wildcards;
        held.selectors += selector;
        let is_counted = durable.is_none() && !request.is_further_part;
        held.usage.subscriptions += u64::from(is_counted);
        let subscriber = Subscriber { client, id };
        let mut subscription = Subscription {
            addresses: addresses.clone(),
            selector: request.selector.clone(),
            ack: request.ack,
            prefetch: request.prefetch.max((request.ack != AckMode::Ranges).into()),
            exclusive: request.exclusive,
            no_local: request.no_local,
            is_counted,
            is_durable: durable.is_some(),
            own_queue: durable,
            ..Subscription::default()
        };
        if request.browse {
            let browse = subscription.browse.insert(self.begin_browse(queues.iter().map(|(queue, _)| *queue)).into());
            self.accounts[account].bindings += browse.bindings;
            self.open_client(client)?.subscriptions.insert(subscriber.id, subscription);
            return Ok(());
        }
        let topics: Vec<_> = addresses.iter().filter(|address| !address.kind.is_queue()).cloned().collect();
        if durable.is_none() && request.ack == AckMode::Auto {
            topics.iter().for_each(|topic| self.router.topics.insert(topic, Target::Direct(subscriber)));
        } else if durable.is_none() && !topics.is_empty() {
            let queue = self.add_queue(Purpose::Private(subscriber), account);
            let is_guests = topics.iter().any(|topic| self.is_guest(client, topic));
            self.queues.get_mut(&queue).into_iter().for_each(|queue| queue.is_guests = is_guests);
            let except = request.no_local.then_some(client);
            self.set_filter(queue, TopicFilter { topics, selector: request.selector.clone(), except, holder: None });
            subscription.own_queue = Some(queue);
        }
        let own_queue = subscription.own_queue.map(|queue| (queue, true));
        self.open_client(client)?.subscriptions.insert(subscriber.id, subscription);
        for address in &addresses {
            self.start_reading_stand_in(subscriber, address);
            if self.waits_for_queues(client, address) {
                self.router.wildcards.insert(address, subscriber);
            }
        }
        queues.into_iter().chain(own_queue).for_each(|(queue, by_name)| self.attach(subscriber, queue, by_name));
        self.router.forget_route();
        if self.shard == COMMON && request.is_wide() {
            self.clients.wide.insert(subscriber, request.clone());
        }
        Ok(())
    }

    /// Starts a browser, once its subscription has been answered.
    pub(super) fn start_browsing(&mut self, client: ClientId, id: SubscriptionId) {
        if let Some(client) = self.clients.get_mut(&client) {
            client.outbox.push(Item::NextPage(id), &mut self.deferred.wakes);
        }
    }

    pub(super) fn check_new_subscription(&mut self, client: ClientId) -> Result<()> {
        let (account, role) = self.open_client(client).map(|client| (client.account, client.role()))?;
        self.accounts[account].check_new_subscription(role)
    }

    /// Whether a subscription to `address` makes no queue, and is joined to each that matches as it appears.
    ///
    /// A guest's is treated like a wildcard, so that a right to read cannot use up the owner's limit on destinations.
    fn waits_for_queues(&self, client: ClientId, address: &Address) -> bool {
        let is_guests = || self.is_guest(client, address) && !address.is_virtual_topic_queue();
        address.kind == Kind::Queue && (address.is_wildcard() || is_guests())
    }

    /// The queues that a request reads now, each with whether it was named. Named ones come first.
    fn queues_for(&mut self, client: ClientId, addresses: &[Address], browses: bool) -> Result<Vec<(QueueId, bool)>> {
        // A bridge's demand stores nothing, so it may create a queue whatever the limit of that queue's owner.
        let role = Some(self.open_client(client)?.role()).filter(|role| *role != Role::Bridge).unwrap_or(Role::Local);
        let mut queues = Vec::new();
        for address in addresses {
            match address.kind {
                Kind::Queue if browses || self.waits_for_queues(client, address) => {
                    let matching = self.queues.matching(address).into_iter();
                    queues.extend(
                        matching.filter(|(_, it)| self.reaches(client, address, it)).map(|(id, _)| (id, false)),
                    );
                }
                Kind::Queue => {
                    if address.is_virtual_topic_queue() && !self.queues.named.contains_key(&address.name) {
                        self.check_space(client)?;
                    }
                    let queue = self.named_queue(address, role)?;
                    // A virtual topic feeds it from now on, with or without a consumer, so it must outlive a restart.
                    if address.is_virtual_topic_queue() {
                        self.define_for(client, queue);
                    }
                    queues.push((queue, true));
                }
                _ if address.link_name().is_some() => queues.push((self.stand_in_for(client, address)?, true)),
                Kind::TempQueue | Kind::TempTopic => {
                    queues.extend(self.queues.temporary(address)?.map(|id| (id, true)))
                }
                Kind::Topic => {}
            }
        }
        queues.sort_by_key(|(_, by_name)| !by_name);
        Ok(queues)
    }

    pub(super) fn attach(&mut self, subscriber: Subscriber, id: QueueId, by_name: bool) {
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        let consumer_id = self.queues.next_consumer_id();
        let Some(queue) = self.queues.get_mut(&id).filter(|_| !subscription.queues.contains_key(&id)) else { return };
        self.accounts[client.account].bindings += 1;
        subscription.queues.insert(id, consumer_id);
        queue.consumers.insert(consumer_id, Consumer { subscriber, cursor: 0, by_name, holds_groups: false });
        queue.available.insert(consumer_id);
        queue.exclusive.extend(subscription.exclusive.then_some(consumer_id));
        queue.mark(id, &mut self.deferred.dirty);
    }

    /// Ends a subscription. What it has not acknowledged goes back to its place in the queue.
    pub(super) fn unsubscribe(&mut self, client: ClientId, id: SubscriptionId) {
        self.unsubscribe_after(client, id, u64::MAX);
    }

    /// Ends a subscription whose application has seen no delivery after number `last_seen`. The later ones will not be
    /// marked as redelivered.
    pub(super) fn unsubscribe_after(&mut self, client: ClientId, id: SubscriptionId, last_seen: u64) {
        let subscriber = Subscriber { client, id };
        self.clients.wide.remove(&subscriber);
        let Some(owner) = self.clients.get_mut(&client) else { return };
        let Some(subscription) = owner.subscriptions.remove(&id) else { return };
        // The subscription's items are removed from the outbox. They would otherwise pile up for a client that keeps
        // subscribing and unsubscribing, and never reads its socket.
        if !owner.closed
            && (!subscription.unsent.is_empty() || subscription.browse.is_some() || subscription.replay.is_some())
        {
            owner.outbox.items.retain(
                |item| !matches!(item, Item::Tracked(it) | Item::NextPage(it) | Item::NextRetained(it) | Item::EndOfBrowse(it) if *it == id),
            );
        }
        let account = &mut self.accounts[owner.account];
        account.usage.subscriptions -= u64::from(subscription.is_counted);
        account.wildcards -= subscription.addresses.iter().filter(is_queue_wildcard).count();
        account.selectors -= selector_bytes(&subscription.selector);
        account.in_flight -= subscription.held_bytes;
        account.bindings -= subscription.queues.len() + subscription.browse.map_or(0, |browse| browse.bindings);
        self.router.forget_route();
        for address in &subscription.addresses {
            if address.kind.is_queue() {
                self.router.wildcards.remove(address, &subscriber);
            } else {
                self.router.topics.remove(address, &Target::Direct(subscriber));
            }
        }
        for (id, consumer_id) in subscription.queues {
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            queue.available.remove(&consumer_id);
            queue.remove_consumer(consumer_id, subscriber);
            queue.mark(id, &mut self.deferred.dirty);
        }
        let sent = subscription.sent.into_iter().map(|(number, it)| (it, u16::from(number <= last_seen)));
        for (Delivery { queue, key, mut entry, .. }, times) in
            sent.chain(subscription.unsent.into_iter().map(|it| (it, 0)))
        {
            entry.redeliveries = entry.redeliveries.saturating_add(times);
            self.put_back(queue, key, entry);
        }
        if let Some(queue) = subscription.own_queue.filter(|_| !subscription.is_durable) {
            self.remove_queue(queue);
        }
        for address in subscription.addresses.iter().filter(|address| address.kind.is_temporary()) {
            self.leave_temporary(subscriber, address);
        }
    }

    /// Ends a subscription, but holds on to what an open transaction has acknowledged.
    ///
    /// Those messages stay under the subscription's id, where the commit finds them. The caller must
    /// [`unsubscribe`](Self::unsubscribe) it again when the transaction has ended.
    pub(super) fn unsubscribe_in_transaction(&mut self, client: ClientId, id: SubscriptionId, last_seen: u64) {
        let Some(subscription) = self.subscription(Subscriber { client, id }) else { return };
        let (sent, others): (BTreeMap<_, _>, _) =
            std::mem::take(&mut subscription.sent).into_iter().partition(|(_, it)| !it.counts);
        let held_bytes = sent.values().map(|it| it.entry.message.size()).sum();
        subscription.sent = others;
        subscription.held_bytes -= held_bytes;
        let ack = subscription.ack;
        self.unsubscribe_after(client, id, last_seen);
        let Some(owner) = self.clients.get_mut(&client) else { return };
        let ended = Subscription { ack, sent, held_bytes, ..Subscription::default() };
        owner.subscriptions.insert(id, ended);
    }
}
