//! Sending: find every place that a message goes to, check the limits of all of them, and only then deliver.

use std::sync::Arc;

use tenantry_core::policy::{Action, Mode, Principal, Role};
use tenantry_core::{Error, ErrorKind, Result};

use super::client::{CONGESTED, OVERFLOWING};
use super::journal::Op;
use super::queue::{self, Entry, Purpose, Queue};
use super::{AccountId, ClientId, Engine, QueueId, Settle, Subscriber, Target};
use crate::address::{Address, Kind};
use crate::message::{Envelope, Message};
use crate::selector::Selector;

/// The most work for one send or commit, in selector steps.
const MAX_STEPS: usize = 16 << 20;
/// The most bytes that one send or commit may add to queues, since other tenants wait for the same sync.
const MAX_COPIED: usize = 1 << 30;
/// What one delivery counts as.
const DELIVERY_STEPS: usize = 16;
/// Bytes that may wait for a topic subscriber that acknowledges, past which it is closed.
const MAX_PRIVATE: u64 = 1 << 30;

/// Where the messages with one envelope go.
pub(super) struct Route {
    envelope: Arc<Envelope>,
    hops: Vec<(Target, Option<Arc<Selector>>)>,
    /// The queues of a virtual topic, which each get a copy under their own name.
    copies: Vec<(QueueId, Address)>,
}

pub(super) type Plan = Vec<(Target, Arc<Message>)>;

fn too_much_work() -> Error {
    ErrorKind::TooLarge
        .because("routing this takes too much work; use smaller transactions, fewer headers or simpler selectors")
}

impl Engine {
    /// Sends the messages and settles the deliveries: all, in one commit, or none.
    pub(crate) fn publish(&mut self, id: ClientId, messages: &[Arc<Message>], settles: &[Settle]) -> Result<()> {
        let client = self.open_client(id)?;
        client.publishing |= !messages.is_empty();
        let account = client.account;
        let (mut plan, mut steps) = (std::mem::take(&mut self.plan), 0);
        let outcome = messages.iter().try_for_each(|message| self.plan_for(message, &mut plan, &mut steps));
        let outcome = outcome.and_then(|()| self.check_plan(&plan));
        let outcome = outcome.and_then(|()| settles.iter().try_for_each(|settle| self.check_settle(settle)));
        if outcome.is_ok() {
            self.accounts[account].usage.received += messages.len() as u64;
            plan.drain(..).for_each(|(target, message)| match target {
                Target::Direct(subscriber) => self.deliver(id, account, subscriber, message),
                Target::Queue(queue) => self.enqueue_for(id, account, queue, message),
            });
            self.settle_all(id, settles);
        }
        self.steps += steps;
        plan.clear();
        plan.shrink_to(4096);
        self.plan = plan;
        outcome
    }

    fn plan_for(&mut self, message: &Arc<Message>, plan: &mut Plan, steps: &mut usize) -> Result<()> {
        if !self.route.as_ref().is_some_and(|route| Arc::ptr_eq(&route.envelope, &message.envelope)) {
            self.route = Some(self.find_route(&message.envelope, steps)?);
            if *steps > MAX_STEPS {
                return Err(too_much_work());
            }
        }
        let Some(route) = &self.route else { return Ok(()) };
        for (target, selector) in &route.hops {
            *steps += DELIVERY_STEPS;
            if *steps > MAX_STEPS {
                return Err(too_much_work());
            }
            if selector.as_ref().is_none_or(|selector| selector.matches(message, steps)) {
                plan.push((*target, message.clone()));
            }
        }
        for (queue, address) in &route.copies {
            *steps += DELIVERY_STEPS + message.properties.packed().len();
            if *steps > MAX_STEPS {
                let message = "this virtual topic's copies take too much work; use smaller transactions or headers";
                return Err(ErrorKind::TooLarge.because(message));
            }
            plan.push((Target::Queue(*queue), message.redirected(address.clone(), self.ids.advance(), &[]).into()));
        }
        Ok(())
    }

    fn find_route(&mut self, envelope: &Arc<Envelope>, steps: &mut usize) -> Result<Route> {
        let address = &envelope.destination;
        let queue = match address.kind {
            Kind::Queue => Some(self.named_queue(address, true)?),
            Kind::Topic => None,
            Kind::TempQueue | Kind::TempTopic => self.temporary(address)?,
        };
        let mut route = Route { envelope: envelope.clone(), hops: Vec::new(), copies: Vec::new() };
        if let Some(queue) = queue {
            route.hops.push((Target::Queue(queue), None));
            return Ok(route);
        }
        for (pattern, target) in self.topics.matching(address, steps) {
            let (reader, selector, except) = match *target {
                Target::Direct(Subscriber { client, id }) => {
                    let Some(found) = self.clients.get(&client).and_then(|it| it.subscriptions.get(&id)) else {
                        continue;
                    };
                    (Some(client), &found.selector, found.no_local.then_some(client))
                }
                Target::Queue(id) => {
                    let Some(Queue { purpose, feed, .. }) = self.queues.get(&id) else { continue };

                    let reader = if let Purpose::Private(it) = purpose { Some(it.client) } else { None };
                    (reader, &feed.selector, feed.except)
                }
            };
            let allowed = match reader {
                _ if !pattern.is_wildcard() => true,
                Some(reader) => self.reaches(reader, pattern, address),
                // A durable subscription's pattern was allowed as a whole, for its owner's names alone.
                None => self.policy.owner(&pattern.name).is_none_or(|it| self.policy.owner(&address.name) == Some(it)),
            };
            if allowed && except != Some(envelope.producer) {
                route.hops.push((*target, selector.clone()));
            }
        }
        route.hops.sort_unstable_by_key(|(target, _)| *target);
        route.hops.dedup_by_key(|(target, _)| *target);
        route.copies = address.virtual_consumers().map_or_else(Vec::new, |it| self.queues_matching(&it, steps));
        Ok(route)
    }

    pub(super) fn temporary(&self, address: &Address) -> Result<Option<QueueId>> {
        let gone = || ErrorKind::Unavailable.because("the temporary destination is gone, with its connection");
        self.temporaries.get(address).map(|(_, queue)| *queue).ok_or_else(gone)
    }

    /// Whether a client's pattern takes a destination that it matches: one that it may read, and does not skip.
    pub(super) fn reaches(&self, client: ClientId, pattern: &Address, address: &Address) -> bool {
        let who = self.clients.get(&client).and_then(|client| client.principal.as_deref());
        let may_read = |who| self.policy.decide(who, Action::Read, address.for_policy()).is_allowed();
        !pattern.for_policy().skips(address.for_policy(), who.map_or(Role::Tenant, Principal::role))
            && (self.policy.settings().mode() != Mode::Enforce || who.is_some_and(may_read))
    }

    fn check_plan(&self, plan: &Plan) -> Result<()> {
        let (mut wanted, mut total) = (Vec::<(AccountId, u64)>::new(), 0);
        for (target, message) in plan {
            let Target::Queue(id) = target else { continue };
            let Some(queue) = self.queues.get(id) else { continue };
            total += message.size();
            if total > MAX_COPIED {
                let message = format!("the copies of this would pass {MAX_COPIED} bytes, the limit; send less at once");
                return Err(ErrorKind::TooLarge.because(message));
            }
            if matches!(queue.purpose, Purpose::Private(_)) {
                continue;
            }
            let account = &self.accounts[queue.account];
            if queue.needs_disk(message, account) {
                self.journal.check_space()?;
            }
            let at = wanted.iter().position(|(other, _)| *other == queue.account).unwrap_or_else(|| {
                wanted.push((queue.account, account.usage.bytes));
                wanted.len() - 1
            });
            wanted[at].1 += message.size() as u64;
            account.check("tenant_max_bytes", wanted[at].1, self.limits.bytes)?;
        }
        Ok(())
    }

    fn deliver(&mut self, sender: ClientId, account: AccountId, to: Subscriber, message: Arc<Message>) {
        let Some(client) = self.clients.get_mut(&to.client).filter(|client| !client.closed) else { return };
        client.outbox.push_untracked((to.id, message), &mut self.accounts[client.account], &mut self.wakes);
        if client.outbox.backlog > OVERFLOWING {
            self.close_slow(to.client);
        } else if client.outbox.backlog > CONGESTED
            && client.account == account
            && let Some(sender) = self.clients.get_mut(&sender)
        {
            sender.behind = Some(to.client);
        }
    }

    pub(crate) fn close_slow(&mut self, client: ClientId) {
        let why = "slow consumer: too many topic messages wait for this connection; read faster, or subscribe durably";
        self.close(client, Some(ErrorKind::Unavailable.because(why)));
    }

    fn enqueue_for(&mut self, sender: ClientId, payer: AccountId, id: QueueId, message: Arc<Message>) {
        let Some(queue) = self.queues.get(&id) else { return };
        if let Purpose::Private(subscriber) = queue.purpose {
            let account = &self.accounts[queue.account];
            let over = self.limits.bytes.is_some_and(|limit| account.usage.bytes + message.size() as u64 > limit);
            let no_space = queue.needs_disk(&message, account) && self.journal.check_space().is_err();
            if over || no_space || queue.backlog.bytes > MAX_PRIVATE {
                return self.close_slow(subscriber.client);
            }
        }
        if self.enqueue(id, message, payer) {
            self.await_commit(sender);
        }
    }

    /// Adds a message to a queue, and says whether it has to wait for a commit before anyone sees it.
    pub(super) fn enqueue(&mut self, id: QueueId, message: Arc<Message>, payer: AccountId) -> bool {
        let Some(queue) = self.queues.get_mut(&id) else { return false };
        let (account, size) = (&mut self.accounts[queue.account], message.size());
        let key = queue::key(Queue::lane_for(&message), queue.backlog.next_place);
        queue.backlog.next_place += 1;
        queue.backlog.messages += 1;
        queue.backlog.bytes += size as u64;
        account.usage.messages += 1;
        account.usage.bytes += size as u64;
        if !queue.needs_disk(&message, account) {
            queue.insert(key, Entry { message, stored: false, redelivered: false }, account);
            queue.mark(id, &mut self.dirty);
            return false;
        }
        queue.writing += 1;
        self.accounts[payer].writing += size;
        self.define(id);
        self.journal.open.ops.push(Op::Put { queue: id, key, message, payer });
        true
    }
}
