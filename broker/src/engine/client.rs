//! Connections: joining and leaving, their outboxes, and back-pressure.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenantry_core::policy::Principal;
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};
use tokio::sync::Notify;

use super::account::{Account, MAX_UNSENT, Share};
use super::queue::Purpose;
use super::subscribe::Subscription;
use super::{AccountId, ClientId, Engine, Subscriber, SubscriptionId};
use crate::address::Address;
use crate::message::Message;

/// Bytes of topic messages waiting for one connection, past which its tenant's publishers to it are paused.
pub(super) const CONGESTED: usize = 1 << 20;
/// The same bytes, past which the connection is closed.
pub(super) const OVERFLOWING: usize = 256 << 20;
/// Bytes of replies waiting for a connection, past which it is not read.
const MAX_REPLIES: usize = 8 << 20;
/// Bytes that one call drains, so that no connection holds the lock or a thread for long.
const DRAIN: usize = 256 << 10;
/// The routing work after which a turn ends, in selector steps: about 8,000 deliveries.
pub(super) const TURN_STEPS: usize = 128 << 10;

pub(super) struct Client {
    pub(super) account: AccountId,
    /// `None` for one admitted only because policy is not enforced.
    pub(super) principal: Option<Arc<Principal>>,
    pub(super) name: Option<Box<str>>,
    pub(super) subscriptions: FxHashMap<SubscriptionId, Subscription>,
    pub(super) last_subscription: SubscriptionId,
    pub(super) temporaries: Vec<Address>,
    pub(super) outbox: Outbox,
    /// The latest batch that holds a change of this client's.
    pub(super) batch: u64,
    /// Whether it has sent since pressure was last found to be off.
    pub(super) publishing: bool,
    /// A congested subscriber that it has sent to.
    pub(super) behind: Option<ClientId>,
    /// The size of a large message that it has drained and may still be writing.
    unsent: usize,
    paused: bool,
    /// Whether it had a send to make in this turn, and made none.
    waiting: bool,
    pub(super) closed: bool,
    why_closed: Option<Error>,
}

pub(super) struct Outbox {
    pub(super) items: VecDeque<Item>,
    /// Bytes of the untracked deliveries.
    pub(super) backlog: usize,
    replies: usize,
    wake: Arc<Notify>,
    woken: bool,
}

pub(super) enum Item {
    /// A message that needs no acknowledgement, and its size.
    Untracked(SubscriptionId, Arc<Message>, usize),
    /// The subscription's next message in flight.
    Tracked(SubscriptionId),
    /// A reply, which holds back all that follows it until its batch is on disk.
    Reply(u64, Box<Reply>),
    /// The point at which a browser is shown its next page.
    NextPage(SubscriptionId),
    EndOfBrowse(SubscriptionId),
}

/// The outcome of a request: asked for with `receipt`, or a failure.
#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) receipt: Option<Box<str>>,
    pub(crate) error: Option<Error>,
}

impl Reply {
    fn size(&self) -> usize {
        self.receipt.as_ref().map_or(0, |receipt| receipt.len()) + if self.error.is_some() { 1024 } else { 64 }
    }
}

/// What a front end must tell its client.
#[derive(Debug)]
pub(crate) enum Event {
    Message { subscription: SubscriptionId, message: Arc<Message>, redelivered: bool },
    Reply(Box<Reply>),
    EndOfBrowse(SubscriptionId),
}

/// How a connection stands after its turn.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Status {
    /// It must not be read until it is woken.
    pub(crate) paused: bool,
    /// It has more to drain now.
    pub(crate) more: bool,
    /// Its unread topic messages hold up others.
    pub(crate) congested: bool,
    /// It takes no more requests.
    pub(crate) closed: bool,
    /// It is closed, and drained.
    pub(crate) finished: bool,
}

impl Outbox {
    pub(super) fn push(&mut self, item: Item, wakes: &mut Vec<Arc<Notify>>) {
        self.items.push_back(item);
        self.wake(wakes);
    }

    pub(super) fn push_untracked(
        &mut self,
        (subscription, message): (SubscriptionId, Arc<Message>),
        account: &mut Account,
        wakes: &mut Vec<Arc<Notify>>,
    ) {
        let size = message.size();
        self.backlog += size;
        account.backlog += size;
        self.push(Item::Untracked(subscription, message, size), wakes);
    }

    pub(super) fn wake(&mut self, wakes: &mut Vec<Arc<Notify>>) {
        if !std::mem::replace(&mut self.woken, true) {
            wakes.push(self.wake.clone());
        }
    }

    /// Turns the replies that wait for a batch after `finished` into errors, and says whether there was one.
    pub(super) fn fail_replies(&mut self, finished: u64, error: &Error) -> bool {
        let mut any = false;
        for item in &mut self.items {
            if let Item::Reply(batch, reply) = item
                && *batch > finished
                && reply.error.is_none()
            {
                self.replies -= reply.size();
                (reply.error, any) = (Some(error.clone()), true);
                self.replies += reply.size();
            }
        }
        any
    }
}

impl Engine {
    /// Adds a client, whose use counts against `account`. `name` must be unique within the account.
    pub(crate) fn connect(
        &mut self,
        account: &str,
        principal: Option<Arc<Principal>>,
        name: Option<&str>,
        wake: Arc<Notify>,
    ) -> Result<(ClientId, Arc<Share>)> {
        let account = self.account(account);
        let held = &mut self.accounts[account];
        held.check("tenant_max_connections", held.usage.connections + 1, self.limits.connections)?;
        if let Some(name) = name.filter(|name| !self.client_names.insert((account, (*name).into()))) {
            let message = format!("the client id {} is already connected; use another", Quoted(name));
            return Err(ErrorKind::Denied.because(message));
        }
        held.usage.connections += 1;
        self.active_accounts += usize::from(held.usage.connections == 1);
        let client = Client {
            account,
            principal,
            name: name.map(Into::into),
            subscriptions: FxHashMap::default(),
            last_subscription: 0,
            temporaries: Vec::new(),
            outbox: Outbox { items: VecDeque::new(), backlog: 0, replies: 0, wake, woken: false },
            batch: 0,
            publishing: false,
            behind: None,
            unsent: 0,
            paused: false,
            waiting: false,
            closed: false,
            why_closed: None,
        };
        let mut id = fastrand::u64(..);
        while self.clients.contains_key(&id) {
            id = fastrand::u64(..);
        }
        self.clients.insert(id, client);
        self.newcomers.push(id);
        Ok((id, held.share.clone()))
    }

    /// The client, if it may still make requests.
    pub(super) fn open_client(&mut self, id: ClientId) -> Result<&mut Client> {
        let client = self.clients.get_mut(&id).filter(|client| !client.closed);
        client.ok_or_else(|| ErrorKind::Unavailable.because("the connection is closing; connect again"))
    }

    /// Ends a client's subscriptions and temporary destinations at once. It can still drain its replies, then `why`.
    pub(crate) fn close(&mut self, id: ClientId, why: Option<Error>) {
        self.reply(id, None, why.clone().map_or(Ok(()), Err));
        let Ok(client) = self.open_client(id) else { return };
        (client.closed, client.why_closed) = (true, why);
        client.outbox.items.retain(|item| matches!(item, Item::Reply(..)));
        let (account, name, backlog) = (client.account, client.name.take(), std::mem::take(&mut client.outbox.backlog));
        let temporaries = std::mem::take(&mut client.temporaries);
        for subscription in client.subscriptions.keys().copied().collect::<Vec<_>>() {
            self.unsubscribe(id, subscription);
        }
        for address in temporaries {
            match self.temporaries.remove(&address) {
                Some((_, Some(queue))) => self.remove_queue(queue),
                _ => self.accounts[account].usage.destinations -= 1,
            }
            self.route = None;
        }
        if let Some(name) = name {
            self.client_names.remove(&(account, name));
        }
        self.accounts[account].backlog -= backlog;
        self.wake(id);
        self.ease(account);
    }

    /// Why the broker closed a client, if it did.
    pub(crate) fn why_closed(&self, id: ClientId) -> Option<Error> {
        self.clients.get(&id)?.why_closed.clone()
    }

    /// Forgets a client whose connection has ended.
    pub(crate) fn disconnect(&mut self, id: ClientId) {
        self.close(id, None);
        if let Some(client) = self.clients.remove(&id) {
            let Account { usage, unsent, .. } = &mut self.accounts[client.account];
            *unsent -= client.unsent;
            usage.connections -= 1;
            self.active_accounts -= usize::from(usage.connections == 0);
        }
    }

    /// Whether more than one tenant is connected.
    pub(crate) fn is_crowded(&self) -> bool {
        self.active_accounts > 1
    }

    pub(crate) fn has_clients(&self) -> bool {
        !self.clients.is_empty()
    }

    /// Queues the outcome of a request, to be drained once the client's changes so far are on disk.
    pub(crate) fn reply(&mut self, id: ClientId, receipt: Option<Box<str>>, outcome: Result<()>) {
        if receipt.is_none() && outcome.is_ok() {
            return;
        }
        let Some(client) = self.clients.get_mut(&id).filter(|client| !client.closed) else { return };
        self.accounts[client.account].usage.errors += u64::from(outcome.is_err());
        self.journal.hurry(client.batch);
        let reply = Reply { receipt, error: outcome.err() };
        client.outbox.replies += reply.size();
        client.outbox.push(Item::Reply(client.batch, reply.into()), &mut self.wakes);
    }

    pub(crate) fn create_temporary(&mut self, id: ClientId, address: &Address) -> Result<()> {
        let account = self.open_client(id)?.account;
        self.check_destinations(account)?;
        let queue = address.kind.is_queue().then(|| self.add_queue(Purpose::Named(address.clone()), account));
        self.accounts[account].usage.destinations += u64::from(queue.is_none());
        self.temporaries.insert(address.clone(), (id, queue));
        self.open_client(id)?.temporaries.push(address.clone());
        Ok(())
    }

    /// Who made a temporary destination that still exists.
    pub(crate) fn creator(&self, address: &Address) -> Option<(ClientId, Option<Arc<Principal>>)> {
        let (id, _) = self.temporaries.get(address)?;
        Some((*id, self.clients.get(id)?.principal.clone()))
    }

    pub(super) fn wake(&mut self, id: ClientId) {
        if let Some(client) = self.clients.get_mut(&id) {
            client.outbox.wake(&mut self.wakes);
        }
    }

    /// Lets an account's paused publishers look again.
    pub(super) fn ease(&mut self, account: AccountId) {
        for id in std::mem::take(&mut self.accounts[account].paused).into_iter().flatten() {
            if let Some(client) = self.clients.get_mut(&id) {
                client.paused = false;
                client.outbox.wake(&mut self.wakes);
            }
        }
    }

    /// Whether a client may make another send in this turn. While its tenant is pressed, it is paused instead.
    pub(crate) fn may_publish(&mut self, id: ClientId) -> bool {
        let Some(client) = self.clients.get_mut(&id).filter(|client| !client.closed) else { return true };
        if self.accounts[client.account].is_pressed() {
            (client.publishing, client.waiting) = (true, self.steps == 0);
            return false;
        }
        self.has_time()
    }

    /// Whether the current turn may do more work.
    pub(crate) fn has_time(&self) -> bool {
        self.steps < TURN_STEPS
    }

    /// Marks the start of a client's turn, during which it need not be woken.
    pub(crate) fn begin_turn(&mut self, id: ClientId) {
        self.steps = 0;
        if let Some(client) = self.clients.get_mut(&id) {
            client.outbox.woken = true;
        }
    }

    /// Ends a client's turn, and moves its next events to `events` if it has room for them.
    pub(crate) fn drain(&mut self, id: ClientId, events: Option<&mut Vec<Event>>) -> Status {
        self.flush();
        let mut budget = if events.is_some() { self.begin_drain(id) } else { 0 };
        let has_room = budget > 0;
        if let Some(events) = events.filter(|_| has_room) {
            let earlier = events.len();
            while let Some(item) = self.drain_simple(id, events, &mut budget) {
                match item {
                    Item::Tracked(subscription) => {
                        let sent = self.send_next(Subscriber { client: id, id: subscription }, events);
                        budget = budget.saturating_sub(sent);
                    }
                    Item::NextPage(subscription) => {
                        self.browse(Subscriber { client: id, id: subscription });
                        budget = 0;
                    }
                    _ => {}
                }
            }
            // A large message uses up the budget, so it comes last.
            if let Some(Event::Message { message, .. }) = events[earlier..].last()
                && message.size() > DRAIN
                && let Some(client) = self.clients.get_mut(&id)
            {
                client.unsent = message.size();
                self.accounts[client.account].unsent += client.unsent;
            }
            self.flush();
        }
        self.status(id, has_room)
    }

    /// The bytes that a client may drain, now that it has written all that it took before.
    ///
    /// Each connection encrypts its own copy of a message, so a tenant's large ones take turns.
    fn begin_drain(&mut self, id: ClientId) -> usize {
        let Some(client) = self.clients.get_mut(&id) else { return 0 };
        let (payer, written) = (client.account, std::mem::take(&mut client.unsent));
        let account = &mut self.accounts[payer];
        let was_over = account.unsent >= MAX_UNSENT && !account.is_bridge;
        account.unsent -= written;
        if !was_over {
            return DRAIN;
        }
        if account.unsent < MAX_UNSENT {
            self.ease(payer);
            return DRAIN;
        }
        let next = match client.outbox.items.front() {
            Some(Item::Untracked(.., size)) => Some(*size),
            Some(Item::Tracked(subscription)) => client
                .subscriptions
                .get(subscription)
                .and_then(|it| Some(it.flights.get(it.sent)?.entry.message.size())),
            _ => None,
        };
        if next.is_none_or(|size| size <= DRAIN) {
            return 1;
        }
        if !std::mem::replace(&mut client.paused, true) {
            account.paused[0].push(id);
        }
        0
    }

    /// Drains up to the first item that needs more than the outbox.
    fn drain_simple(&mut self, id: ClientId, events: &mut Vec<Event>, budget: &mut usize) -> Option<Item> {
        let client = self.clients.get_mut(&id)?;
        let (account, outbox) = (client.account, &mut client.outbox);
        let (before, mut delivered, mut other) = (outbox.backlog, 0, None);
        while *budget > 0 && other.is_none() && outbox.is_ready(self.journal.finished) {
            match outbox.items.pop_front()? {
                Item::Untracked(subscription, message, size) => {
                    outbox.backlog -= size;
                    *budget = budget.saturating_sub(size);
                    if !message.has_expired(self.now) {
                        delivered += 1;
                        events.push(Event::Message { subscription, message, redelivered: false });
                    }
                }
                Item::Reply(_, reply) => {
                    outbox.replies -= reply.size();
                    *budget = budget.saturating_sub(reply.size());
                    events.push(Event::Reply(reply));
                }
                Item::EndOfBrowse(subscription) => events.push(Event::EndOfBrowse(subscription)),
                item => other = Some(item),
            }
        }
        let after = outbox.backlog;
        self.accounts[account].backlog -= before - after;
        self.accounts[account].usage.delivered += delivered;
        if before > CONGESTED / 2 && after <= CONGESTED / 2 {
            self.ease(account);
        }
        other
    }

    fn status(&mut self, id: ClientId, has_room: bool) -> Status {
        let behind = self.clients.get(&id).and_then(|client| self.clients.get(&client.behind?));
        let behind = behind.is_some_and(|subscriber| subscriber.outbox.backlog > CONGESTED / 2);
        let Some(client) = self.clients.get_mut(&id) else {
            return Status { closed: true, finished: true, ..Status::default() };
        };
        let (account, outbox) = (&mut self.accounts[client.account], &mut client.outbox);
        let had_turn = !std::mem::take(&mut client.waiting);
        client.publishing &= behind || account.is_pressed();
        if !behind {
            client.behind = None;
        }
        if client.publishing && !std::mem::replace(&mut client.paused, true) {
            account.paused[usize::from(had_turn)].push(id);
        }
        if outbox.items.is_empty() && outbox.items.capacity() > 4096 {
            outbox.items = VecDeque::new();
        }
        outbox.woken = false;
        Status {
            paused: client.publishing || outbox.replies > MAX_REPLIES,
            more: has_room && (outbox.is_ready(self.journal.finished) || client.unsent > 0),
            congested: outbox.backlog > if account.is_swamped() { 0 } else { CONGESTED / 2 },
            closed: client.closed,
            finished: client.closed && outbox.items.is_empty(),
        }
    }
}

impl Outbox {
    fn is_ready(&self, finished: u64) -> bool {
        self.items.front().is_some_and(|item| !matches!(item, Item::Reply(batch, _) if *batch > finished))
    }
}
