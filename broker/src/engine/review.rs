//! Applies a change of trust or of tenant policy to what is already open: connections, limits and subscriptions.

use tenantry_core::policy::{Action, Holder, Role, TenantPolicy};
use tenantry_core::{Error, ErrorKind};

use super::outbox::Item;
use super::queue::{Purpose, TopicFilter};
use super::{ClientId, Engine, QueueId, Subscriber};
use crate::address::{Address, Kind};

impl Engine {
    /// Takes up `policy`. If its revision is new, everything that is open is decided again.
    pub(super) fn adopt(&mut self, policy: TenantPolicy) {
        let is_new = self.revision != Some(policy.revision());
        (self.revision, self.policy) = (Some(policy.revision()), policy);
        if !is_new {
            return;
        }
        self.router.forget_route();
        self.accounts.set_policy(self.policy.clone());
        if !self.enforces() {
            return;
        }
        self.review_clients(true);
        self.clients.ids().into_iter().for_each(|client| self.review_subscriptions(client));
        self.review_durables();
        self.purge(self.policy.purges().map(|(tenant, purge)| (tenant.clone(), purge)).collect());
    }

    /// Closes the clients that the policy no longer admits. It looks at `everyone`, or only at new clients.
    pub(super) fn review_clients(&mut self, everyone: bool) {
        let unreviewed = std::mem::take(&mut self.clients.unreviewed);
        if !self.enforces() {
            return;
        }
        for id in if everyone { self.clients.ids() } else { unreviewed } {
            if self.clients.get(&id).is_none_or(|client| !client.is_home) {
                continue;
            }
            self.follow_renewal(id);
            let who = self.clients.get(&id).and_then(|client| client.principal.as_deref());
            if let Some(Err(why)) = who.map(|who| self.policy.recheck(who, self.now / 1000)) {
                self.close(id, Some(why));
            }
        }
    }

    /// Fails unless the client may read all of `addresses` now. Rights to temporary destinations never change.
    pub(super) fn check_still_readable<'a>(
        &self,
        client: ClientId,
        addresses: impl IntoIterator<Item = &'a Address>,
    ) -> Result<(), Error> {
        let who = self.clients.get(&client).and_then(|client| client.principal.as_deref());
        let Some(who) = who.filter(|_| self.enforces()) else { return Ok(()) };
        for address in addresses.into_iter().filter(|address| !address.kind.is_temporary()) {
            let decision = self.policy.decide(who, Action::Read, address.for_policy());
            if !decision.is_allowed() {
                return Err(ErrorKind::Denied.because(decision.line(who, Action::Read, &address.name)));
            }
        }
        Ok(())
    }

    pub(super) fn review_subscriptions(&mut self, client: ClientId) {
        let subscriptions = self.clients.get(&client).into_iter().flat_map(|it| it.subscriptions.keys().copied());
        for id in subscriptions.collect::<Vec<_>>() {
            self.review_subscription(Subscriber { client, id });
        }
        self.router.forget_route();
    }

    /// Ends a subscription that has lost its right, and otherwise matches its wildcards to queues again.
    fn review_subscription(&mut self, subscriber: Subscriber) {
        let Some(client) = self.clients.get(&subscriber.client).filter(|it| it.role() != Role::Superuser) else {
            return;
        };
        let Some(subscription) = client.subscriptions.get(&subscriber.id) else { return };
        if let Err(why) = self.check_still_readable(subscriber.client, &subscription.addresses) {
            return self.end_subscription(subscriber, why);
        }
        let is_pattern = |it: &&Address| it.kind == Kind::Queue && it.is_wildcard() && subscription.browse.is_none();
        let (mut reached, mut lost) = (Vec::new(), Vec::new());
        for pattern in subscription.addresses.iter().filter(is_pattern) {
            for (queue, address) in self.queues.matching(pattern) {
                if self.reaches(subscriber.client, pattern, &address) { &mut reached } else { &mut lost }.push(queue);
            }
        }
        reached.sort_unstable();
        lost.retain(|queue| subscription.queues.contains_key(queue) && reached.binary_search(queue).is_err());
        reached.retain(|queue| !subscription.queues.contains_key(queue));
        if let Err(why) = self.accounts[client.account].check_bindings(reached.len()) {
            return self.end_subscription(subscriber, why);
        }
        lost.into_iter().for_each(|queue| self.detach(subscriber, queue));
        reached.into_iter().for_each(|queue| self.attach(subscriber, queue, false));
    }

    /// Ends a subscription and tells its client why, ahead of any message that still waits for it.
    fn end_subscription(&mut self, Subscriber { client, id }: Subscriber, why: Error) {
        let subscription = self.subscription(Subscriber { client, id });
        let is_in_transaction = subscription.is_some_and(|it| it.sent.values().any(|delivery| !delivery.counts));
        self.unsubscribe(client, id);
        if let Some(client) = self.clients.get_mut(&client) {
            if is_in_transaction {
                client.lost_acknowledgements = Some(why.clone().into());
            }
            client.outbox.items.push_front(Item::Ended(id, why.into()));
            client.outbox.wake(&mut self.deferred.wakes);
        }
    }

    /// Takes one queue from a wildcard subscription. The messages that it has not yet been sent go back.
    fn detach(&mut self, subscriber: Subscriber, id: QueueId) {
        let Some(client) = self.clients.get_mut(&subscriber.client) else { return };
        let Some(subscription) = client.subscriptions.get_mut(&subscriber.id) else { return };
        let (Some(consumer), Some(queue)) = (subscription.queues.get(&id), self.queues.get_mut(&id)) else { return };
        if queue.consumers.get(consumer).is_none_or(|consumer| consumer.by_name) {
            return;
        }
        queue.remove_consumer(*consumer, subscriber);
        queue.mark(id, &mut self.deferred.dirty);
        subscription.queues.remove(&id);
        let (withdrawn, kept): (Vec<_>, Vec<_>) = subscription.unsent.drain(..).partition(|it| it.queue == id);
        let bytes: usize = withdrawn.iter().map(|it| it.entry.message.size()).sum();
        subscription.unsent = kept.into();
        subscription.held -= withdrawn.len();
        subscription.held_bytes -= bytes;
        subscription.note_room(subscriber, &mut self.deferred.unblocked);
        self.accounts[client.account].in_flight -= bytes;
        self.accounts[client.account].bindings -= 1;
        withdrawn.into_iter().for_each(|it| self.put_back(id, it.key, it.entry));
    }

    /// Removes the durable subscriptions whose holders have lost their right, with their messages.
    fn review_durables(&mut self) {
        for id in self.queues.durables.values().copied().collect::<Vec<_>>() {
            let Some(queue) = self.queues.get(&id) else { continue };
            let (Purpose::Durable(name), Some(holder)) = (&queue.purpose, &queue.filter.holder) else { continue };
            let mut decisions =
                queue.filter.topics.iter().map(|it| self.policy.decide_durable(holder, it.for_policy()));
            let Some(denial) = decisions.find(|decision| !decision.is_allowed()) else { continue };
            // The readers that a shared subscription has left have kept their right, so one of them takes it over.
            let reader = queue.consumers.values().next().filter(|_| name.is_shared());
            if let Some(heir) = reader.and_then(|it| self.clients.get(&it.subscriber.client)?.principal.as_deref()) {
                let filter = TopicFilter { holder: Some(Holder::from(heir).into()), ..queue.filter.clone() };
                self.queues.get_mut(&id).into_iter().for_each(|queue| queue.is_defined = false);
                self.set_filter(id, filter);
                self.define(id);
                continue;
            }
            let (reason, messages) = (denial.reason(), queue.backlog.messages);
            tracing::warn!(
                "the durable subscription {:?} of client {:?} in tenant {} ends, with {messages} messages: {reason}",
                name.name,
                name.client,
                name.account,
            );
            let why = ErrorKind::Denied.because(format!("the durable subscription has ended: {reason}"));
            let readers: Vec<_> = queue.consumers.values().map(|consumer| consumer.subscriber).collect();
            readers.into_iter().for_each(|reader| self.end_subscription(reader, why.clone()));
            self.remove_queue(id);
        }
    }
}
