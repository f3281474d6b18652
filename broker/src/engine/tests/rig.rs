//! The engine of the tenant `acme`, with stand-ins for the store and for each client's connection.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tenantry_core::Result;
use tenantry_core::policy::{Role, Settings, TenantPolicy};

use crate::address::{Address, Kind};
use crate::engine::client::{Member, Takeover};
use crate::engine::unsettled::{Span, Unsettled};
use crate::engine::*;
use crate::guard::Outgoing;
use crate::message::{Message, MessageId};

pub(super) struct Rig {
    pub(super) engine: Engine,
    pub(super) disk: BTreeMap<(QueueId, u64), Arc<Message>>,
    pub(super) writing: Option<Batch>,
    pub(super) queue: Address,
    /// Large, so that a dozen messages fill a queue's window.
    body: Arc<[u8]>,
    unsettled: HashMap<ClientId, Unsettled>,
    last_subscription: SubscriptionId,
}

impl Rig {
    pub(super) fn new() -> Self {
        Self::with_bodies(350_000)
    }

    pub(super) fn with_bodies(size: usize) -> Self {
        let pairs =
            [("broker_security_enabled", "false"), ("security_regional_ca", "false"), ("broker_regions", "east")];
        let policy = TenantPolicy::without_bundle(Settings::new(pairs).unwrap().into()).unwrap();
        let (disk, writing, unsettled, last_subscription) = Default::default();
        let (engine, queue) = (Engine::new(Arc::default(), 1, "acme", policy), Address::queue("T.acme.q"));
        Self { engine, disk, writing, queue, body: vec![0; size].into(), unsettled, last_subscription }
    }

    pub(super) fn with_topic(body_size: usize) -> Self {
        Self { queue: Address::new(Kind::Topic, "T.acme.t"), ..Self::with_bodies(body_size) }
    }

    pub(super) fn connect(&mut self) -> ClientId {
        self.connect_as("acme", None)
    }

    pub(super) fn connect_as(&mut self, account: &str, client_id: Option<&str>) -> ClientId {
        let (account, client_id) = (account.into(), client_id.map(Into::into));
        let member = Member { account, caller: None, client_id, waker: Arc::default() };
        self.engine.connect(member, Takeover::default()).unwrap()
    }

    /// Connects a client, and subscribes it to the current queue.
    pub(super) fn subscribe(&mut self, request: Subscribe) -> ClientId {
        let (client, addresses) = (self.connect(), vec![self.queue.clone().into()]);
        let id = self.subscribe_on(client, Subscribe { addresses, ..request }).unwrap();
        self.engine.start_browsing(client, id);
        client
    }

    pub(super) fn subscribe_on(&mut self, client: ClientId, request: Subscribe) -> Result<SubscriptionId> {
        assert!(request.addresses.iter().all(|address| self.engine.holds(address)));
        self.last_subscription += 1;
        self.engine.subscribe(client, self.last_subscription, &request).map(|()| self.last_subscription)
    }

    pub(super) fn message(&self, sequence: u64, priority: u8, persistent: bool) -> Outgoing {
        Message { priority, persistent, body: self.body.clone(), ..Message::sample(&self.queue, sequence, &[]) }.into()
    }

    /// Sends one message, or commits a transaction.
    pub(super) fn publish(&mut self, client: ClientId, messages: &[Outgoing], settles: &[Settle]) -> Result<()> {
        assert!(messages.iter().all(|message| self.engine.holds(&message.envelope.destination)));
        if let ([message], []) = (messages, settles) {
            return self.engine.publish(client, message);
        }
        let spans = settles.iter().map(|settle| self.find(client, settle)).collect::<Result<Vec<_>>>()?;
        let payer = self.engine.open_client(client)?.account;
        let plan = self.engine.plan(client, Role::Tenant, messages.iter().map(|message| &**message))?;
        self.engine.carry_out(Owner::Client(client), payer, plan);
        let unsettled = self.unsettled.entry(client).or_default();
        self.engine.owned_by(Owner::Client(client), |engine| {
            spans.into_iter().for_each(|span| unsettled.take(span, |it, _| engine.settle(client, &it, None)));
        });
        Ok(())
    }

    /// Sends a message, and asks for a receipt with its number.
    pub(super) fn send_message(&mut self, client: ClientId, message: Outgoing) {
        let outcome = self.publish(client, std::slice::from_ref(&message), &[]);
        self.engine.reply(client, Some(message.sequence.to_string().into()), outcome);
    }

    pub(super) fn send(&mut self, client: ClientId, sequence: u64) {
        self.send_message(client, self.message(sequence, 4, true));
    }

    /// Makes `T.acme.q.<name>` the current queue, and stores messages in it.
    pub(super) fn fill(&mut self, name: impl std::fmt::Display, sequences: std::ops::Range<u64>) {
        self.queue = Address::queue(&format!("T.acme.q.{name}"));
        let (client, messages) = (self.connect(), sequences.map(|it| self.message(it, 4, true)).collect::<Vec<_>>());
        self.publish(client, &messages, &[]).unwrap();
        self.run_out(client);
        self.engine.disconnect(client);
    }

    fn find(&mut self, client: ClientId, settle: &Settle) -> Result<Span> {
        let subscriptions = &self.engine.open_client(client)?.subscriptions;
        self.unsettled.entry(client).or_default().find(settle, |id| subscriptions[&id].ack)
    }

    pub(super) fn settle(&mut self, client: ClientId, settle: Settle) -> Result<()> {
        let (span, unsettled) = (self.find(client, &settle)?, self.unsettled.entry(client).or_default());
        match settle.disposition {
            Disposition::Pending => unsettled.mark_pending(span, |it| self.engine.settle(client, &it, None)),
            _ => unsettled.take(span, |it, _| self.engine.settle(client, &it, None)),
        }
        Ok(())
    }

    /// Ends the batch that is being written, and takes the next. Unless it `fits`, all that may be refused is.
    pub(super) fn step(&mut self, fits: bool) {
        self.step_refusing(|_| !fits);
    }

    /// Like `step`, but only the owners that `is_refused` picks are refused.
    pub(super) fn step_refusing(&mut self, is_refused: impl Fn(Owner) -> bool) {
        if let Some(batch) = self.writing.take() {
            let (mut stored, refused): (Vec<_>, _) =
                batch.ops.iter().partition(|(owner, _)| *owner == Owner::Nobody || !is_refused(*owner));
            // On a full disk the store writes one owner's changes after another's, in an order of its own.
            if self.engine.commons.store().is_full {
                stored.sort_by_key(|(owner, _)| *owner);
            }
            stored.into_iter().for_each(|(_, op)| self.store(op));
            let page = |load: &Load| {
                let found = self.disk.range((load.queue, load.keys.start)..(load.queue, load.keys.end));
                let found = found.take(load.budget / self.body.len() + 1);
                found.map(|((_, key), it)| (*key, Stored::Whole(it.clone()))).collect()
            };
            let refused: Vec<_> = refused.iter().map(|(owner, _)| *owner).collect();
            self.engine.batch_written(&batch, &refused, batch.loads.iter().map(page).collect());
        }
        self.engine.flush();
        self.writing = self.engine.take_batch();
    }

    fn store(&mut self, op: &Op) {
        match op {
            Op::Put { queue: id, key, message, .. } | Op::Shelve { shelf: id, key, message, .. } => {
                assert!(self.disk.insert((*id, *key), message.clone()).is_none());
            }
            Op::Delete { queue, key, .. } => assert!(self.disk.remove(&(*queue, *key)).is_some()),
            Op::Unshelve { shelf, key, .. } => _ = self.disk.remove(&(*shelf, *key)),
            Op::Drop(dropped) => self.disk.retain(|(queue, _), _| queue != dropped),
            Op::Define(..) => {}
        }
    }

    pub(super) fn events(&mut self, client: ClientId) -> Vec<Event> {
        let mut events = Vec::new();
        while self.engine.drain(client, Some(&mut events)).more {}
        for event in &mut events {
            if let Event::Message(delivered @ Delivered { number: 1.., .. }) = event {
                self.unsettled.entry(client).or_default().add(self.engine.shard, delivered);
            }
        }
        events
    }

    /// All that a client gets before everything has settled.
    pub(super) fn run_out(&mut self, client: ClientId) -> Vec<Event> {
        let mut events = Vec::new();
        loop {
            let before = events.len();
            self.step(true);
            events.extend(self.events(client));
            if self.writing.is_none() && !self.engine.has_batch() && events.len() == before {
                return events;
            }
        }
    }

    pub(super) fn usage(&self, account: &str) -> Usage {
        let mut all = BTreeMap::new();
        self.engine.add_usage(&mut all);
        all.remove(account).unwrap().0
    }
}

pub(super) fn acknowledging() -> Subscribe {
    Subscribe { ack: AckMode::Individual, prefetch: 32_767, ..Subscribe::default() }
}

pub(super) fn disposition(sequence: u64, disposition: Disposition) -> Settle {
    let message = MessageId { producer: 7, sequence };
    Settle { subscription: None, message, extent: Extent::AsSubscribed, disposition }
}

pub(super) fn sequences(events: &[Event]) -> Vec<u64> {
    let sequence = |event: &Event| if let Event::Message(it) = event { Some(it.message.sequence) } else { None };
    events.iter().filter_map(sequence).collect()
}

/// The receipt of each reply, as a number, and whether it tells of success.
pub(super) fn outcomes(events: &[Event]) -> impl Iterator<Item = (u64, bool)> {
    events.iter().filter_map(|event| match event {
        Event::Reply(reply) => Some((reply.receipt.as_ref()?.parse().ok()?, reply.error.is_none())),
        _ => None,
    })
}
