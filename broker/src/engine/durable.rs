//! Durable subscriptions, whose queues collect a topic's messages while their clients are away.

use std::collections::HashSet;
use std::sync::Arc;

use tenantry_core::policy::{Holder, Principal};
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result, Tenant};

use super::queue::{DurableName, Purpose, TopicFilter};
use super::{ClientId, Engine, QueueId, Subscribe};
use crate::address::{Address, Kind};

impl DurableName {
    /// Earlier releases did not trim header values, so a stored client id and name may each start with the space that
    /// the client wrote after the header's colon.
    pub(super) fn padded(&self) -> Self {
        Self { client: format!(" {}", self.client), name: format!(" {}", self.name), ..self.clone() }
    }
}

pub(super) fn nameless() -> Error {
    ErrorKind::InvalidArgument.because("a durable subscription needs a client-id; give one when you connect")
}

impl Engine {
    /// Adds a durable subscription. Policy says whom its messages count against. If that differs between its topics,
    /// they count against the subscriber.
    pub(super) fn add_durable(&mut self, name: DurableName, mut filter: TopicFilter) -> QueueId {
        // A subscription has no holder if release 0.1.0 stored it, or if it is the uplink's own.
        let by_account =
            || Tenant::ordinary(&name.account).map_or(Holder::from(&Principal::local()), Holder::of_tenant);
        let holder = filter.holder.get_or_insert_with(|| by_account().into());
        let payer =
            |topic: &Address| self.policy.durable_account(holder, &topic.name).unwrap_or(&name.account).to_owned();
        let mut payers: Vec<_> = filter.topics.iter().map(payer).collect();
        let is_foreign =
            |(topic, payer): (&Address, &String)| self.policy.owner(&topic.name).is_some_and(|it| it != payer);
        let is_guests = filter.topics.iter().zip(&payers).any(is_foreign);
        payers.dedup();
        let account = self.accounts.named(if let [payer] = &payers[..] { payer } else { &name.account });
        let id = self.add_queue(Purpose::Durable(name), account);
        self.queues.get_mut(&id).into_iter().for_each(|queue| queue.is_guests = is_guests);
        self.set_filter(id, filter);
        id
    }

    fn durable_name(&mut self, client: ClientId, name: &str) -> Result<DurableName> {
        let owner = self.open_client(client)?;
        let (account, client) = (owner.account, owner.name.as_deref().ok_or_else(nameless)?.to_owned());
        Ok(DurableName::new(&self.accounts[account].name, &client, name))
    }

    /// The queue of a durable subscription that nobody is reading, or that is shared.
    ///
    /// Client ids are shared by a whole tenant, so the client must have the right to read its topics.
    fn idle_durable(&self, client: ClientId, name: &DurableName) -> Result<Option<QueueId>> {
        let id = self.queues.durables.get(name).or_else(|| self.queues.durables.get(&name.padded())).copied();
        let queue = id.and_then(|id| self.queues.get(&id));
        self.check_still_readable(client, queue.iter().flat_map(|queue| &queue.filter.topics))?;
        if queue.is_some_and(|queue| !queue.consumers.is_empty() && !name.is_shared()) {
            let message = format!("the durable subscription {} is in use; unsubscribe it first", Quoted(&name.name));
            return Err(ErrorKind::Denied.because(message));
        }
        Ok(id)
    }

    /// Finds or makes this shard's part of a durable subscription. As in JMS, one whose topic or selector has changed
    /// starts afresh, and then has no part here unless this shard holds one of its topics.
    pub(super) fn resume_durable(
        &mut self,
        client: ClientId,
        name: &str,
        request: &Subscribe,
    ) -> Result<Option<QueueId>> {
        if request.browse || request.addresses.iter().any(|address| address.kind != Kind::Topic) {
            return Err(ErrorKind::InvalidArgument.because("only a subscription to a topic can be durable"));
        }
        let name = self.durable_name(client, name)?;
        let except = request.no_local.then_some(client);
        let holder = self.open_client(client)?.principal.as_deref().map(|who| Arc::new(Holder::from(who)));
        let filter =
            TopicFilter { topics: request.plain_addresses(), selector: request.selector.clone(), except, holder };
        let existing = self.idle_durable(client, &name)?;
        let text = |filter: &TopicFilter| filter.selector.as_ref().map(|selector| selector.stored_text());
        let is_same = |old: &TopicFilter| old.topics == filter.topics && text(old) == text(&filter);
        if let Some(id) = existing.filter(|id| self.queues.get(id).is_some_and(|queue| is_same(&queue.filter))) {
            self.queues
                .get_mut(&id)
                .into_iter()
                .for_each(|queue| queue.is_defined &= queue.filter.holder == filter.holder);
            self.set_filter(id, filter);
            self.define_for(client, id);
            return Ok(Some(id));
        }
        self.check_space(client)?;
        match existing {
            Some(id) => self.remove_queue(id),
            None if request.is_further_part => {}
            None => self.check_new_subscription(client)?,
        }
        if !filter.topics.iter().any(|topic| self.holds(topic)) {
            return Ok(None);
        }
        let id = self.add_durable(name, filter);
        self.define_for(client, id);
        Ok(Some(id))
    }

    /// Removes this shard's part of one of the client's own durable subscriptions.
    pub(super) fn remove_durable(&mut self, client: ClientId, name: &str) -> Result<()> {
        let name = self.durable_name(client, name)?;
        self.idle_durable(client, &name)?.into_iter().for_each(|id| self.remove_queue(id));
        self.await_commit(client);
        Ok(())
    }

    /// Removes this shard's part of a durable subscription that its sessions have given up.
    pub(super) fn remove_unwanted(&mut self, name: &DurableName) {
        let Some(id) = self.queues.durables.get(name).copied() else { return };
        // A session may have joined a shared one meanwhile. The reader of any other is a connection that is closing.
        if !name.is_shared() || self.queues.get(&id).is_some_and(|queue| queue.consumers.is_empty()) {
            self.remove_queue(id);
        }
    }

    /// The topics of this shard's part of a durable subscription.
    pub(super) fn durable_topics(&self, name: &DurableName) -> Vec<Address> {
        let queue = self.queues.durables.get(name).and_then(|id| self.queues.get(id));
        queue.map(|queue| queue.filter.topics.clone()).unwrap_or_default()
    }

    /// Makes and stores this shard's part of a durable subscription, unless it exists.
    pub(super) fn ensure_durable(&mut self, name: DurableName, filter: TopicFilter) {
        if !self.queues.durables.contains_key(&name) {
            let id = self.add_durable(name, filter);
            self.define(id);
        }
    }

    /// Makes `wanted` the durable subscriptions of `account`, with or without a client.
    ///
    /// Any other stops collecting, and is returned with its count if it still holds messages.
    pub(super) fn keep_durables(&mut self, account: &str, wanted: &[(DurableName, Address)]) -> Vec<(String, u64)> {
        let names: HashSet<_> = wanted.iter().map(|(name, _)| name).collect();
        let is_stale = |name: &DurableName| name.account == account && !names.contains(name);
        let stale = self.queues.durables.iter().filter(|(name, _)| is_stale(name));
        let mut left = Vec::new();
        for (name, id) in stale.map(|(name, id)| (name.name.clone(), *id)).collect::<Vec<_>>() {
            match self.queues.get(&id).map_or(0, |queue| queue.backlog.messages) {
                0 => self.remove_queue(id),
                messages => {
                    self.set_filter(id, TopicFilter::default());
                    left.push((name, messages));
                }
            }
        }
        for (name, topic) in wanted {
            self.ensure_durable(name.clone(), TopicFilter { topics: vec![topic.clone()], ..TopicFilter::default() });
        }
        left
    }
}
