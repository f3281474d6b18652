//! Sending: find every place that a message goes to, check the limits of all of them, and only then deliver.

use std::collections::BTreeMap;
use std::sync::Arc;

use tenantry_core::policy::{Action, CopyKind, Holder, QUARANTINE, Quarantined, Quota, Role};
use tenantry_core::{Error, ErrorKind, Result};

use super::client::Client;
use super::journal::{Op, Owner};
use super::outbox::{CONGESTED, OVERFLOWING};
use super::queue::{self, Entry, Purpose, Queue};
use super::{AccountId, ClientId, Engine, NOBODY, QueueId, Subscriber, Target};
use crate::address::{Address, Kind, Patterns};
use crate::message::{Envelope, Message, RETAIN, RETAINED};
use crate::selector::Selector;

/// The most work for one send or commit, in selector steps.
const MAX_STEPS: usize = 16 << 20;
/// The most bytes that one send or commit may add to queues, since other tenants wait for the same sync.
const MAX_COPIED: usize = 1 << 30;
/// The most work for one message and one guest tenant's subscriptions.
const MAX_GUEST_STEPS: usize = 1 << 20;
/// What one delivery counts as.
const DELIVERY_STEPS: usize = 16;
/// The bytes that a retained message gains for its mark.
const RETAINED_MARK: usize = RETAINED.len() + 3;
/// Bytes that may wait for a topic subscriber that acknowledges, past which it is closed.
const MAX_PRIVATE: u64 = 1 << 30;

/// The index of subscriptions by pattern.
#[derive(Default)]
pub(super) struct Router {
    pub(super) topics: Patterns<Target>,
    /// The wildcard subscriptions to queues. Each new queue is offered to them.
    pub(super) wildcards: Patterns<Subscriber>,
    /// The latest route, which the next message nearly always shares.
    route: Option<Route>,
    /// A buffer that is kept between sends.
    deliveries: Vec<(Target, Arc<Message>)>,
}

impl Router {
    /// Call it on any change of queues, subscriptions or policy.
    pub(super) fn forget_route(&mut self) {
        self.route = None;
    }
}

/// Where the messages with one envelope go.
struct Route {
    envelope: Arc<Envelope>,
    hops: Vec<Hop>,
    /// The subscribers of other tenants, which read through a share, by their account.
    guests: BTreeMap<AccountId, Vec<Hop>>,
    /// The queues of a virtual topic, which each get a copy under their own name.
    copies: Vec<VirtualCopy>,
    /// All of its subscribers, if each takes every message straight to its connection.
    direct: Option<Vec<Subscriber>>,
}

type Hop = (Target, Option<Arc<Selector>>);

/// The routing work of one send or commit so far, in selector steps.
#[derive(Default)]
struct Work {
    own: usize,
    /// What each guest's subscriptions took. A guest must not be able to make the owner's send fail, so this is bounded
    /// apart, and a guest that passes its bound misses messages.
    guests: BTreeMap<AccountId, usize>,
}

struct VirtualCopy {
    queue: QueueId,
    address: Address,
    /// The stamp of the queue's owner, where that differs from the original's.
    stamp: Option<Arc<str>>,
}

/// What a send or a commit is about to do in one shard. It must be carried out or abandoned before anything else.
pub(super) struct Plan {
    sender: ClientId,
    messages: u64,
    deliveries: Vec<(Target, Arc<Message>)>,
    /// The messages to retain, and those to hold back, each with the account that it counts against.
    retained: Vec<(AccountId, Arc<Message>)>,
    scheduled: Vec<(AccountId, Arc<Message>)>,
    /// The queues that were made for it.
    made: Vec<QueueId>,
}

impl Plan {
    /// Whether it keeps any message, and so has limits to check.
    fn takes_room(&self) -> bool {
        self.deliveries.iter().any(|(target, _)| matches!(target, Target::Queue(_)))
            || !(self.retained.is_empty() && self.scheduled.is_empty())
    }
}

fn too_much_work() -> Error {
    ErrorKind::TooLarge
        .because("routing this takes too much work; use smaller transactions, fewer headers or simpler selectors")
}

impl Engine {
    /// Finds where the messages of `sender` go, and checks that all of them fit within the limits that bind `role`.
    pub(super) fn plan<'m>(
        &mut self,
        sender: ClientId,
        role: Role,
        messages: impl IntoIterator<Item = &'m Arc<Message>>,
    ) -> Result<Plan> {
        let (deliveries, (retained, scheduled, made)) =
            (std::mem::take(&mut self.router.deliveries), Default::default());
        let (mut plan, mut work) =
            (Plan { sender, messages: 0, deliveries, retained, scheduled, made }, Work::default());
        let outcome = messages.into_iter().try_for_each(|message| self.plan_for(message, role, &mut plan, &mut work));
        if let Some(client) = self.clients.get_mut(&sender) {
            client.publishing |= plan.messages > 0;
        }
        self.steps += work.own + work.guests.values().sum::<usize>();
        match outcome.and_then(|()| if plan.takes_room() { self.check_plan(&plan, role) } else { Ok(()) }) {
            Ok(()) => Ok(plan),
            Err(why) => {
                self.abandon(plan);
                Err(why)
            }
        }
    }

    /// A refused send leaves no new queue behind, which a virtual topic might otherwise go on feeding.
    pub(super) fn abandon(&mut self, plan: Plan) {
        plan.made.into_iter().for_each(|queue| self.remove_queue(queue));
    }

    /// Delivers. The changes are stored together with the other changes of `owner`, and `payer` waits for them.
    pub(super) fn carry_out(&mut self, owner: Owner, payer: AccountId, plan: Plan) {
        let Plan { sender, messages, mut deliveries, retained, scheduled, .. } = plan;
        self.accounts[payer].usage.received += if sender == NOBODY { 0 } else { messages };
        self.owned_by(owner, |engine| {
            deliveries.drain(..).for_each(|(target, message)| match target {
                Target::Direct(subscriber) => engine.deliver(sender, payer, subscriber, message),
                Target::Queue(queue) => engine.enqueue_for(sender, payer, queue, message),
            });
            if retained.is_empty() && scheduled.is_empty() {
                return;
            }
            let mut is_stored = false;
            retained.iter().for_each(|(account, message)| is_stored |= engine.retain(*account, message, payer));
            scheduled.into_iter().for_each(|(account, message)| is_stored |= engine.schedule(account, message, payer));
            if is_stored {
                engine.await_commit(sender);
            }
        });
        deliveries.shrink_to(4096);
        self.router.deliveries = deliveries;
    }

    /// Sends one message of a client's. One that it has sent before, and sends again after a failover, is only answered.
    pub(super) fn publish(&mut self, id: ClientId, message: &Arc<Message>) -> Result<()> {
        let client = self.open_client(id)?;
        let (role, account, resends) = (client.role(), client.account, client.resends);
        if resends && self.is_repeat(id, account, message) {
            return Ok(());
        }
        let plan = self.plan(id, role, [message]);
        if resends && plan.is_err() {
            self.accounts[account].ledger.resends.lock().remove(message);
        }
        self.carry_out(Owner::Client(id), account, plan?);
        Ok(())
    }

    /// Like [`publish`](Self::publish). Most of a topic's messages follow the one before and are kept nowhere, so they
    /// need no plan and meet no limit.
    #[inline(always)]
    pub(super) fn publish_owned(&mut self, id: ClientId, message: Arc<Message>) -> Result<()> {
        let is_shelved = !message.properties.is_empty() && (message.delay() > 0 || message.is_marked(RETAIN));
        let client = self.clients.get_mut(&id).filter(|client| !client.closed && !client.resends && !is_shelved);
        let route = self.router.route.as_mut().filter(|route| Arc::ptr_eq(&route.envelope, &message.envelope));
        let Some((client, subscribers)) = client.and_then(|client| Some((client, route?.direct.take()?))) else {
            return self.publish(id, &message);
        };
        client.publishing = true;
        let account = client.account;
        self.accounts[account].usage.received += 1;
        self.steps += subscribers.len() * DELIVERY_STEPS;
        for (subscriber, message) in subscribers.iter().zip(std::iter::repeat_n(message, subscribers.len())) {
            self.deliver(id, account, *subscriber, message);
        }
        // The route is gone if a slow subscriber has just been closed.
        if let Some(route) = &mut self.router.route {
            route.direct = Some(subscribers);
        }
        Ok(())
    }

    /// Remembers a message, and says whether it was accepted before. The answer then waits until the first is stored.
    pub(super) fn is_repeat(&mut self, id: ClientId, account: AccountId, message: &Message) -> bool {
        if self.accounts[account].ledger.resends.lock().insert(message) {
            return false;
        }
        self.owned_by(Owner::Client(id), |engine| engine.await_commit(id));
        if !self.journal.repeating.contains(&id) {
            self.journal.repeating.push(id);
        }
        true
    }

    /// Notes what a message's properties ask for, and says whether it is to be delivered now.
    fn plan_shelving(&mut self, message: &Arc<Message>, plan: &mut Plan) -> Result<bool> {
        let to = &message.envelope.destination;
        if message.delay() > 0 {
            let account = match to.kind.is_temporary() {
                true => self.queues.temporary(to).map(|_| self.accounts.named(to.tenant_of_temporary()))?,
                // The owner cannot see a message that waits, so a guest's counts against the guest until it is due.
                false if self.is_guest(plan.sender, to) => self.open_client(plan.sender)?.account,
                false => self.owner_account(to, ""),
            };
            plan.scheduled.push((account, message.clone()));
            return Ok(false);
        }
        if to.kind == Kind::Topic && message.is_marked(RETAIN) {
            plan.retained.push((self.owner_account(to, ""), message.clone()));
        }
        Ok(true)
    }

    fn plan_for(&mut self, message: &Arc<Message>, role: Role, plan: &mut Plan, work: &mut Work) -> Result<()> {
        plan.messages += 1;
        if !message.properties.is_empty() && !self.plan_shelving(message, plan)? {
            work.own += DELIVERY_STEPS;
            return Ok(());
        }
        let Plan { deliveries: plan, made, .. } = plan;
        let steps = &mut work.own;
        if !self.router.route.as_ref().is_some_and(|route| Arc::ptr_eq(&route.envelope, &message.envelope)) {
            self.router.route = Some(self.find_route(&message.envelope, role, made, steps)?);
            if *steps > MAX_STEPS {
                return Err(too_much_work());
            }
        }
        let Some(route) = &self.router.route else { return Ok(()) };
        for (target, selector) in &route.hops {
            *steps += DELIVERY_STEPS;
            if *steps > MAX_STEPS {
                return Err(too_much_work());
            }
            if selector.as_ref().is_none_or(|selector| selector.matches(message, 0, steps)) {
                plan.push((*target, message.clone()));
            }
        }
        for (guest, hops) in &route.guests {
            let spent = work.guests.entry(*guest).or_default();
            let limit = MAX_STEPS.min(*spent + MAX_GUEST_STEPS);
            for (target, selector) in hops {
                *spent += DELIVERY_STEPS;
                if *spent > limit {
                    self.accounts[*guest].usage.missed += 1;
                    break;
                }
                if selector.as_ref().is_none_or(|selector| selector.matches(message, 0, spent)) {
                    plan.push((*target, message.clone()));
                }
            }
        }
        for VirtualCopy { queue, address, stamp } in &route.copies {
            *steps += DELIVERY_STEPS + message.properties.packed().len();
            if *steps > MAX_STEPS {
                let message = "this virtual topic's copies take too much work; use smaller transactions or headers";
                return Err(ErrorKind::TooLarge.because(message));
            }
            let mut copy = message.redirected(address.clone(), self.ids.advance(), &[]);
            if stamp.is_some() {
                Arc::make_mut(&mut copy.envelope).stamp.clone_from(stamp);
            }
            plan.push((Target::Queue(*queue), copy.into()));
        }
        Ok(())
    }

    fn find_route(
        &mut self,
        envelope: &Arc<Envelope>,
        role: Role,
        made: &mut Vec<QueueId>,
        steps: &mut usize,
    ) -> Result<Route> {
        let (address, queues) = (&envelope.destination, self.queues.len());
        let queue = match address.kind {
            Kind::Queue if &*address.name == QUARANTINE => Some(self.named_queue(address, Role::Local)?),
            Kind::Queue => Some(self.named_queue(address, role)?),
            Kind::Topic => {
                self.note_for_export(address);
                None
            }
            Kind::TempQueue | Kind::TempTopic => self.queues.temporary(address)?,
        };
        let mut route = Route {
            envelope: envelope.clone(),
            hops: Vec::new(),
            guests: BTreeMap::new(),
            copies: Vec::new(),
            direct: None,
        };
        if let Some(queue) = queue {
            made.extend((self.queues.len() > queues).then_some(queue));
            route.hops.push((Target::Queue(queue), None));
            return Ok(route);
        }
        for (pattern, target) in self.router.topics.matching(address, steps) {
            let (reader, holder, selector, except) = match *target {
                Target::Direct(Subscriber { client, id }) => {
                    let Some(found) = self.clients.get(&client).and_then(|it| it.subscriptions.get(&id)) else {
                        continue;
                    };
                    (Some(client), None, &found.selector, found.no_local.then_some(client))
                }
                Target::Queue(id) => {
                    let Some(Queue { purpose, filter, .. }) = self.queues.get(&id) else { continue };
                    let reader = if let Purpose::Private(it) = purpose { Some(it.client) } else { None };
                    (reader, filter.holder.as_deref(), &filter.selector, filter.except)
                }
            };
            let allowed = match reader {
                _ if !pattern.is_wildcard() => true,
                Some(reader) => self.reaches(reader, pattern, address),
                None => self.durable_reaches(holder, pattern, address),
            };
            if allowed && except != Some(envelope.producer) {
                route.hops.push((*target, selector.clone()));
            }
        }
        route.hops.sort_unstable_by_key(|(target, _)| *target);
        route.hops.dedup_by_key(|(target, _)| *target);
        for hop in std::mem::take(&mut route.hops) {
            match self.guest_behind(hop.0, address) {
                Some(guest) => route.guests.entry(guest).or_default().push(hop),
                None => route.hops.push(hop),
            }
        }
        route.copies = self.virtual_copies(envelope);
        if route.guests.is_empty() && route.copies.is_empty() && route.hops.len() * DELIVERY_STEPS <= MAX_STEPS {
            let direct =
                |hop: &Hop| if let (Target::Direct(subscriber), None) = hop { Some(*subscriber) } else { None };
            route.direct = route.hops.iter().map(direct).collect();
        }
        Ok(route)
    }

    /// Whether a client is an agent of another tenant than the one that owns `address`.
    pub(super) fn is_guest(&self, client: ClientId, address: &Address) -> bool {
        let Some(client) = self.clients.get(&client).filter(|it| it.role() == Role::Tenant) else { return false };
        let owner = self.policy.owner(&address.name).filter(|_| self.enforces() && !address.kind.is_temporary());
        owner.is_some_and(|owner| *owner != *self.accounts[client.account].name)
    }

    /// Whether `queue` holds the messages of `topic` for a guest. A composite may also name the guest's own topics.
    pub(super) fn is_guests_copy(&self, queue: &Queue, topic: &Address) -> bool {
        queue.is_guests && self.policy.owner(&topic.name) != Some(&self.accounts[queue.account].name)
    }

    /// The account of a topic's subscriber, if that subscriber is a guest.
    fn guest_behind(&self, target: Target, topic: &Address) -> Option<AccountId> {
        match target {
            Target::Direct(it) => {
                self.clients.get(&it.client).filter(|_| self.is_guest(it.client, topic)).map(|it| it.account)
            }
            Target::Queue(id) => {
                self.queues.get(&id).filter(|queue| self.is_guests_copy(queue, topic)).map(|queue| queue.account)
            }
        }
    }

    /// The queues that a virtual topic feeds. Policy decides each, since their names may belong to other tenants.
    fn virtual_copies(&self, envelope: &Envelope) -> Vec<VirtualCopy> {
        let topic = &envelope.destination;
        if topic.for_policy().virtual_topic_queues().is_none() {
            return Vec::new();
        }
        let is_allowed = |queue: &Address| {
            !self.enforces() || self.policy.decide_copy(&topic.name, &queue.name, CopyKind::VirtualTopic).is_allowed()
        };
        let copy = |(queue, address): (QueueId, Address)| {
            let owner = self.policy.owner(&address.name);
            let stamp = owner.filter(|owner| envelope.stamp.as_deref().is_some_and(|stamp| stamp != *owner));
            VirtualCopy { queue, stamp: stamp.map(Into::into), address }
        };
        self.queues.fed_by(&topic.name).filter(|(_, address)| is_allowed(address)).map(copy).collect()
    }

    /// Whether a client's pattern takes a destination that it matches: one that it may read, and does not skip.
    pub(super) fn reaches(&self, client: ClientId, pattern: &Address, address: &Address) -> bool {
        let client = self.clients.get(&client);
        let who = client.and_then(|client| client.principal.as_deref());
        let may_read = |who| self.policy.decide(who, Action::Read, address.for_policy()).is_allowed();
        !pattern.for_policy().skips(address.for_policy(), client.map_or(Role::Tenant, Client::role))
            && (!self.enforces() || who.is_some_and(may_read))
    }

    /// Whether a durable subscription's pattern takes a topic that it matches. A pattern within one tenant takes only
    /// that tenant's names, and of those only the ones that its holder may read.
    fn durable_reaches(&self, holder: Option<&Holder>, pattern: &Address, topic: &Address) -> bool {
        let may_read = |holder| self.policy.durable_collects(holder, topic.for_policy());
        self.policy.owner(&pattern.name).is_none_or(|owner| self.policy.owner(&topic.name) == Some(owner))
            && (!self.enforces() || holder.is_none_or(may_read))
    }

    /// Checks the disk, and the limit of each queue's owner, for a sender in `role`.
    fn check_plan(&self, plan: &Plan, role: Role) -> Result<()> {
        let (mut wanted, mut total, mut quarantined) = (Vec::<(AccountId, u64)>::new(), 0, 0);
        for (account, message) in
            plan.retained.iter().chain(&plan.scheduled).filter(|(_, it)| it.delay() > 0 || !it.body.is_empty())
        {
            let replaced =
                if message.delay() > 0 { 0 } else { self.retained_size(*account, &message.envelope.destination) };
            let at = wanted.iter().position(|(other, _)| other == account).unwrap_or_else(|| {
                wanted.push((*account, self.accounts[*account].usage.bytes.get()));
                wanted.len() - 1
            });
            // A retained message that is no larger than the one it replaces always fits.
            if let Some(more @ 1..) = (message.size() + RETAINED_MARK).checked_sub(replaced) {
                total += more;
                wanted[at].1 += more as u64;
                self.check_shelf_space(*account, role, total)?;
            }
            self.check_space(plan.sender)?;
        }
        for (target, message) in &plan.deliveries {
            let Target::Queue(id) = target else { continue };
            // A guest's queue never makes a send fail. Its own tenant's limit bounds it.
            let is_checked =
                |queue: &&Queue| !self.is_guests_copy(queue, &message.envelope.destination) && !queue.skips(message);
            let Some(queue) = self.queues.get(id).filter(is_checked) else { continue };
            total += message.size();
            if total > MAX_COPIED {
                let message = format!("the copies of this would pass {MAX_COPIED} bytes, the limit; send less at once");
                return Err(ErrorKind::TooLarge.because(message));
            }
            // A topic subscriber that is not durable is closed at its limit, and the send goes ahead.
            if matches!(queue.purpose, Purpose::Private(_)) {
                continue;
            }
            let account = &self.accounts[queue.account];
            if queue.needs_disk(message, account) {
                self.check_space(plan.sender)?;
            }
            if role == Role::Bridge && &*message.envelope.destination.name == QUARANTINE {
                let limit = self.policy.settings().limits().quarantine_bytes();
                quarantined += message.size() as u64;
                if queue.backlog.bytes + quarantined > limit {
                    return Err(Quarantined::no_room(limit));
                }
                continue;
            }
            let at = wanted.iter().position(|(other, _)| *other == queue.account).unwrap_or_else(|| {
                wanted.push((queue.account, account.usage.bytes.get()));
                wanted.len() - 1
            });
            wanted[at].1 += message.size() as u64;
            account.limits.check(Quota::Bytes, role, wanted[at].1).map_err(|over| {
                // A bridge must not wait for room that a message larger than the whole limit can never have.
                let never_fits = role == Role::Bridge && message.size() as u64 > over.limit;
                if never_fits { ErrorKind::TooLarge.because(over.to_string()) } else { over.into() }
            })?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn deliver(&mut self, sender: ClientId, account: AccountId, to: Subscriber, message: Arc<Message>) {
        let Some(client) = self.clients.get_mut(&to.client).filter(|client| !client.closed) else { return };
        client.outbox.push_untracked((to.id, message), &mut self.accounts[client.account], &mut self.deferred.wakes);
        if client.outbox.backlog > OVERFLOWING {
            self.close_slow(to.client);
        } else if client.outbox.backlog > CONGESTED
            && client.account == account
            && let Some(sender) = self.clients.get_mut(&sender)
        {
            sender.behind = Some(to.client);
        }
    }

    pub(super) fn close_slow(&mut self, client: ClientId) {
        let why = "slow consumer: too many topic messages wait for this connection; read faster, or subscribe durably";
        self.close(client, Some(ErrorKind::Unavailable.because(why)));
    }

    pub(super) fn enqueue_for(&mut self, sender: ClientId, payer: AccountId, id: QueueId, message: Arc<Message>) {
        let Some(queue) = self.queues.get(&id).filter(|queue| !queue.skips(&message)) else { return };
        if let Purpose::Private(subscriber) = queue.purpose {
            let account = &self.accounts[queue.account];
            let role = self.clients.get(&subscriber.client).map_or(Role::Tenant, Client::role);
            let over = account.check(Quota::Bytes, role, account.usage.bytes.get() + message.size() as u64).is_err();
            let no_space = self.commons.store().is_full && !queue.has_room(Queue::level_for(&message), account);
            if over || no_space || queue.backlog.bytes > MAX_PRIVATE {
                return self.close_slow(subscriber.client);
            }
        }
        let is_guests = self.is_guests_copy(queue, &message.envelope.destination);
        let account = &mut self.accounts[queue.account];
        if is_guests
            && account.check(Quota::Bytes, Role::Tenant, account.usage.bytes.get() + message.size() as u64).is_err()
        {
            account.usage.missed += 1;
            return;
        }
        if self.enqueue(id, message, payer, None) {
            self.await_commit(sender);
        }
    }

    /// Adds a message to a queue, and says whether it has to wait for a commit before anyone sees it.
    ///
    /// `source` is the queue and key of the message that it replaces, if it is a dead letter.
    pub(super) fn enqueue(
        &mut self,
        id: QueueId,
        message: Arc<Message>,
        payer: AccountId,
        source: Option<(QueueId, u64)>,
    ) -> bool {
        let Some(queue) = self.queues.get_mut(&id) else { return false };
        let (account, size) = (&mut self.accounts[queue.account], message.size());
        let key = queue::key(Queue::level_for(&message), queue.backlog.next_position);
        queue.backlog.next_position += 1;
        queue.backlog.messages += 1;
        queue.backlog.bytes += size as u64;
        account.usage.messages += 1;
        account.usage.bytes += size as u64;
        if !queue.needs_disk(&message, account) {
            queue.insert(key, Entry { message, stored: false, redeliveries: 0 }, account);
            queue.mark(id, &mut self.deferred.dirty);
            return false;
        }
        queue.writing += 1;
        self.accounts[payer].writing += size;
        self.define(id);
        self.journal.record(Op::Put { queue: id, key, message, payer, source });
        true
    }
}
