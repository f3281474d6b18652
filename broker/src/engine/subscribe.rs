//! Starting and ending subscriptions.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Result};

use super::browse::Browse;
use super::client::Item;
use super::dispatch::Flight;
use super::queue::{Consumer, DurableName, Feed, Purpose};
use super::{AccountId, ClientId, Engine, QueueId, Seat, Subscriber, SubscriptionId, Target};
use crate::address::{Address, Kind};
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
}

#[derive(Debug, Default)]
pub(crate) struct Subscribe {
    pub(crate) addresses: Vec<Address>,
    pub(crate) selector: Option<Arc<Selector>>,
    pub(crate) ack: AckMode,
    /// The most messages unacknowledged at once.
    pub(crate) prefetch: usize,
    /// The name that makes a topic subscription durable.
    pub(crate) durable: Option<String>,
    pub(crate) browse: bool,
    pub(crate) exclusive: bool,
    pub(crate) no_local: bool,
}

pub(super) struct Subscription {
    addresses: Vec<Address>,
    pub(super) selector: Option<Arc<Selector>>,
    pub(super) ack: AckMode,
    pub(super) prefetch: usize,
    exclusive: bool,
    pub(super) no_local: bool,
    durable: bool,
    /// The queue that topics feed for it.
    own_queue: Option<QueueId>,
    pub(super) queues: FxHashMap<QueueId, Seat>,
    /// Queues that had a message when it had no room. Some may be gone.
    pub(super) starved: Vec<QueueId>,
    /// Counts the times that `starved` was emptied, from 1.
    pub(super) round: u64,
    /// Messages handed to it, in order. The first `sent` have left its outbox.
    pub(super) flights: VecDeque<Flight>,
    pub(super) sent: usize,
    /// An open transaction has settled this many of the first flights, at least.
    pub(super) pending: usize,
    /// How many flights count against `prefetch`.
    pub(super) held: usize,
    pub(super) held_bytes: usize,
    pub(super) browse: Option<Browse>,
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

    /// Nothing is delivered before the caller has had its chance to [reply](Self::reply).
    pub(crate) fn subscribe(&mut self, client: ClientId, request: Subscribe) -> Result<SubscriptionId> {
        let account = self.open_client(client)?.account;
        let wildcards = request.addresses.iter().filter(is_queue_wildcard).count();
        if self.accounts[account].wildcards + wildcards > MAX_WILDCARDS && !self.accounts[account].is_bridge {
            let message =
                format!("the tenant has {MAX_WILDCARDS} wildcard subscriptions to queues, the limit; end one");
            return Err(ErrorKind::Denied.because(message));
        }
        let selector = selector_bytes(&request.selector);
        if selector > 0 && self.accounts[account].selectors + selector > MAX_SELECTORS {
            let message =
                format!("the tenant's selectors would pass {MAX_SELECTORS} bytes, the limit; use shorter ones");
            return Err(ErrorKind::Denied.because(message));
        }
        let durable = match &request.durable {
            Some(name) => Some(self.resume_durable(client, name, &request)?),
            None => self.check_subscriptions(account).map(|()| None)?,
        };
        let queues = self.queues_for(client, &request)?;
        self.accounts[account].check_seats(queues.len())?;

        let held = &mut self.accounts[account];
        held.wildcards += wildcards;
        held.selectors += selector;
        held.usage.subscriptions += u64::from(durable.is_none());
        let owner = self.open_client(client)?;
        owner.last_subscription += 1;
        let subscriber = Subscriber { client, id: owner.last_subscription };
        let mut subscription = Subscription {
            addresses: request.addresses.clone(),
            selector: request.selector.clone(),
            ack: request.ack,
            prefetch: request.prefetch.max(1),
            exclusive: request.exclusive,
            no_local: request.no_local,
            durable: durable.is_some(),
            own_queue: durable,
            queues: FxHashMap::default(),
            starved: Vec::new(),
            round: 1,
            flights: VecDeque::new(),
            sent: 0,
            pending: 0,
            held: 0,
            held_bytes: 0,
            browse: None,
        };
        if request.browse {
            let browse = subscription.browse.insert(self.begin_browse(queues.iter().map(|(queue, _)| *queue)));
            self.accounts[account].seats += browse.seats;
            self.open_client(client)?.subscriptions.insert(subscriber.id, subscription);
            return Ok(subscriber.id);
        }
        let topics: Vec<_> = request.addresses.iter().filter(|address| !address.kind.is_queue()).cloned().collect();
        if durable.is_none() && request.ack == AckMode::Auto {
            topics.iter().for_each(|topic| self.topics.insert(topic, Target::Direct(subscriber)));
        } else if durable.is_none() && !topics.is_empty() {
            let queue = self.add_queue(Purpose::Private(subscriber), account);
            let except = request.no_local.then_some(client);
            self.set_feed(queue, Feed { topics, selector: request.selector, except });
            subscription.own_queue = Some(queue);
        }
        let own_queue = subscription.own_queue.map(|queue| (queue, true));
        self.open_client(client)?.subscriptions.insert(subscriber.id, subscription);
        request.addresses.iter().filter(is_queue_wildcard).for_each(|it| self.wildcards.insert(it, subscriber));
        queues.into_iter().chain(own_queue).for_each(|(queue, by_name)| self.attach(subscriber, queue, by_name));
        self.route = None;
        Ok(subscriber.id)
    }

    /// Starts a browser, once its subscription has been answered.
    pub(crate) fn start_browsing(&mut self, client: ClientId, id: SubscriptionId) {
        if let Some(client) = self.clients.get_mut(&client) {
            client.outbox.push(Item::NextPage(id), &mut self.wakes);
        }
    }

    fn check_subscriptions(&self, account: AccountId) -> Result<()> {
        let account = &self.accounts[account];
        account.check("tenant_max_subscriptions", account.usage.subscriptions + 1, self.limits.subscriptions)
    }

    /// The queues that a request reads now, each with whether it was named. Named ones come first.
    fn queues_for(&mut self, client: ClientId, request: &Subscribe) -> Result<Vec<(QueueId, bool)>> {
        let mut queues = Vec::new();
        for address in &request.addresses {
            match address.kind {
                Kind::Queue if address.is_wildcard() || request.browse => {
                    let matching = self.queues_matching(address, &mut 0).into_iter();
                    queues.extend(
                        matching.filter(|(_, it)| self.reaches(client, address, it)).map(|(id, _)| (id, false)),
                    );
                }
                Kind::Queue => {
                    if address.is_virtual_consumer() && !self.named.contains_key(&address.name) {
                        self.journal.check_space()?;
                    }
                    let queue = self.named_queue(address, true)?;
                    // It collects messages from now on, with or without a consumer, so it must outlive a restart.
                    if address.is_virtual_consumer() && self.define(queue) {
                        self.await_commit(client);
                    }
                    queues.push((queue, true));
                }
                Kind::TempQueue | Kind::TempTopic => queues.extend(self.temporary(address)?.map(|id| (id, true))),
                Kind::Topic => {}
            }
        }
        queues.sort_by_key(|(_, by_name)| !by_name);
        Ok(queues)
    }

    pub(super) fn attach(&mut self, subscriber: Subscriber, id: QueueId, by_name: bool) {
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        let Some(queue) = self.queues.get_mut(&id).filter(|_| !subscription.queues.contains_key(&id)) else { return };
        let seat = self.next_seat;
        self.next_seat += 1;
        self.accounts[client.account].seats += 1;
        subscription.queues.insert(id, seat);
        queue.consumers.insert(seat, Consumer { subscriber, cursor: 0, by_name, holds_groups: false, starved_in: 0 });
        queue.exclusive.extend(subscription.exclusive.then_some(seat));
        queue.mark(id, &mut self.dirty);
    }

    /// Ends a subscription. What it has not acknowledged goes back to its place in the queue.
    pub(crate) fn unsubscribe(&mut self, client: ClientId, id: SubscriptionId) {
        let subscriber = Subscriber { client, id };
        let Some(owner) = self.clients.get_mut(&client) else { return };
        let Some(subscription) = owner.subscriptions.remove(&id) else { return };
        // A client that does not read would otherwise gather these without end.
        if !owner.closed && (subscription.flights.len() > subscription.sent || subscription.browse.is_some()) {
            owner.outbox.items.retain(
                |item| !matches!(item, Item::Tracked(it) | Item::NextPage(it) | Item::EndOfBrowse(it) if *it == id),
            );
        }
        let account = &mut self.accounts[owner.account];
        account.usage.subscriptions -= u64::from(!subscription.durable);
        account.wildcards -= subscription.addresses.iter().filter(is_queue_wildcard).count();
        account.selectors -= selector_bytes(&subscription.selector);
        account.in_flight -= subscription.held_bytes;
        account.seats -= subscription.queues.len() + subscription.browse.map_or(0, |browse| browse.seats);
        self.route = None;
        for address in &subscription.addresses {
            if address.kind.is_queue() {
                self.wildcards.remove(address, &subscriber);
            } else {
                self.topics.remove(address, &Target::Direct(subscriber));
            }
        }
        for (id, seat) in subscription.queues {
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            queue.exclusive.remove(&seat);
            if queue.consumers.remove(&seat).is_some_and(|consumer| consumer.holds_groups) {
                queue.groups.retain(|_, holder| *holder != subscriber);
                queue.rewind = Some(0);
            }
            queue.mark(id, &mut self.dirty);
        }
        for (place, Flight { queue, key, mut entry, .. }) in subscription.flights.into_iter().enumerate() {
            entry.redelivered |= place < subscription.sent;
            self.put_back(queue, key, entry);
        }
        if let Some(queue) = subscription.own_queue.filter(|_| !subscription.durable) {
            self.remove_queue(queue);
        }
    }

    fn durable_name(&mut self, client: ClientId, name: &str) -> Result<DurableName> {
        let owner = self.open_client(client)?;
        let nameless = || ErrorKind::InvalidArgument.because("a durable subscription needs a client-id on CONNECT");
        let (account, client) = (owner.account, owner.name.as_deref().ok_or_else(nameless)?.to_owned());
        Ok(DurableName { account: self.accounts[account].name.to_string(), client, name: name.into() })
    }

    /// The queue of a durable subscription that nobody is reading.
    fn idle_durable(&self, name: &DurableName) -> Result<Option<QueueId>> {
        let id = self.durables.get(name).copied();
        if id.and_then(|id| self.queues.get(&id)).is_some_and(|queue| !queue.consumers.is_empty()) {
            let message = format!("the durable subscription {} is in use; unsubscribe it first", Quoted(&name.name));
            return Err(ErrorKind::Denied.because(message));
        }
        Ok(id)
    }

    /// As in JMS, a subscription whose topic or selector has changed starts afresh.
    fn resume_durable(&mut self, client: ClientId, name: &str, request: &Subscribe) -> Result<QueueId> {
        if request.browse || request.addresses.iter().any(|address| address.kind != Kind::Topic) {
            return Err(ErrorKind::InvalidArgument.because("only a subscription to a topic can be durable"));
        }
        let name = self.durable_name(client, name)?;
        let except = request.no_local.then_some(client);
        let feed = Feed { topics: request.addresses.clone(), selector: request.selector.clone(), except };
        let existing = self.idle_durable(&name)?;
        let text = |feed: &Feed| feed.selector.as_ref().map(|selector| selector.text().to_owned());
        let is_same = |old: &Feed| old.topics == feed.topics && text(old) == text(&feed);
        if let Some(id) = existing.filter(|id| self.queues.get(id).is_some_and(|queue| is_same(&queue.feed))) {
            self.set_feed(id, feed);
            return Ok(id);
        }
        self.journal.check_space()?;
        match existing {
            Some(id) => self.remove_queue(id),
            None => self.open_client(client).map(|it| it.account).and_then(|it| self.check_subscriptions(it))?,
        }
        let id = self.add_durable(name, feed);
        self.define(id);
        self.await_commit(client);
        Ok(id)
    }

    pub(crate) fn remove_durable(&mut self, client: ClientId, name: &str) -> Result<()> {
        let unknown =
            || ErrorKind::InvalidArgument.because(format!("no durable subscription is named {}", Quoted(name)));
        let name = self.durable_name(client, name)?;
        self.remove_queue(self.idle_durable(&name)?.ok_or_else(unknown)?);
        self.await_commit(client);
        Ok(())
    }

    /// Deletes a queue with its messages, if it exists.
    pub(crate) fn delete_queue(&mut self, client: ClientId, address: &Address) -> Result<()> {
        self.open_client(client)?;
        let Some(id) = self.named.get(&address.name).copied() else { return Ok(()) };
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

    /// Makes `wanted` the durable subscriptions of `account`, with or without a client.
    ///
    /// Any other stops collecting, and is returned with its count if it still holds messages.
    pub(crate) fn keep_durables(&mut self, account: &str, wanted: &[(DurableName, Address)]) -> Vec<(String, u64)> {
        let is_stale = |name: &DurableName| name.account == account && wanted.iter().all(|(other, _)| other != name);
        let stale = self.durables.iter().filter(|(name, _)| is_stale(name));
        let mut left = Vec::new();
        for (name, id) in stale.map(|(name, id)| (name.name.clone(), *id)).collect::<Vec<_>>() {
            match self.queues.get(&id).map_or(0, |queue| queue.backlog.messages) {
                0 => self.remove_queue(id),
                messages => {
                    self.set_feed(id, Feed::default());
                    left.push((name, messages));
                }
            }
        }
        for (name, topic) in wanted {
            if !self.durables.contains_key(name) {
                let id = self.add_durable(name.clone(), Feed { topics: vec![topic.clone()], ..Feed::default() });
                self.define(id);
            }
        }
        left
    }
}
