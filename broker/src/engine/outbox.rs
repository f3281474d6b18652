//! What waits to be written to each client, and how a connection takes it in bounded steps.

use std::collections::VecDeque;
use std::sync::Arc;

use tenantry_core::{Error, Result};
use tokio::sync::Notify;

use super::account::{Account, MAX_UNSENT};
use super::{Answer, ClientId, Engine, Receipt, Subscriber, SubscriptionId};
use crate::message::Message;

/// With this many bytes of topic messages waiting for a connection, its own tenant's publishers to it are paused.
pub(super) const CONGESTED: usize = 1 << 20;
/// With this many bytes of topic messages waiting for a connection, it is closed.
pub(super) const OVERFLOWING: usize = 256 << 20;
/// With this many bytes of replies waiting for a connection, it is not read.
const MAX_REPLIES: usize = 8 << 20;
/// Bytes that one call drains, so that no connection holds the lock or a thread for long.
const DRAIN: usize = 256 << 10;

pub(super) struct Outbox {
    pub(super) items: VecDeque<Item>,
    /// Bytes of the messages that need no acknowledgement.
    pub(super) backlog: usize,
    replies: usize,
    wake: Arc<Notify>,
    /// Whether the connection is awake, or has already been told to wake.
    pub(super) woken: bool,
}

pub(super) enum Item {
    /// A message that needs no acknowledgement, and its size.
    Untracked(SubscriptionId, Arc<Message>, usize),
    /// The subscription's next message in flight.
    Tracked(SubscriptionId),
    /// A reply. It and all later items wait until batch number `after` is on disk. It becomes an error if the store
    /// refuses this client's changes in batch number `depends_on`.
    Reply {
        after: u64,
        depends_on: u64,
        reply: Box<Reply>,
    },
    /// The point at which a browser is shown its next page.
    NextPage(SubscriptionId),
    EndOfBrowse(SubscriptionId),
    Ended(SubscriptionId, Box<Error>),
}

/// The outcome of a request that asked for a receipt, or that failed.
#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) receipt: Receipt,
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
    Message {
        subscription: SubscriptionId,
        message: Arc<Message>,
        redelivered: bool,
    },
    Reply(Box<Reply>),
    EndOfBrowse(SubscriptionId),
    /// The broker has ended a subscription, for this reason.
    Ended(SubscriptionId, Box<Error>),
    /// The answer to a look inside the broker.
    Answer(Answer),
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
    pub(super) fn new(wake: Arc<Notify>) -> Self {
        Self { items: VecDeque::new(), backlog: 0, replies: 0, wake, woken: false }
    }

    /// Whether the first item can be taken, given the latest batch whose outcome is known.
    fn is_ready(&self, finished: u64) -> bool {
        self.items.front().is_some_and(|item| !matches!(item, Item::Reply { after, .. } if *after > finished))
    }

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

    /// Turns the replies that depend on a batch after `finished` into errors, and counts them.
    pub(super) fn fail_replies(&mut self, finished: u64, error: &Error) -> u64 {
        let mut count = 0;
        for item in &mut self.items {
            if let Item::Reply { depends_on, reply, .. } = item
                && *depends_on > finished
            {
                self.replies -= reply.size();
                reply.error = Some(error.clone());
                self.replies += reply.size();
                count += 1;
            }
        }
        count
    }
}

impl Engine {
    /// Queues the outcome of a request, to be drained once the client's changes so far are on disk.
    pub(super) fn reply(&mut self, id: ClientId, receipt: Receipt, outcome: Result<()>) {
        if receipt.is_none() && outcome.is_ok() {
            return;
        }
        let Some(client) = self.clients.get_mut(&id).filter(|client| !client.closed) else { return };
        self.accounts[client.account].usage.errors += u64::from(outcome.is_err());
        self.journal.hurry(client.batch);
        let depends_on = if outcome.is_ok() { std::mem::take(&mut client.unanswered) } else { 0 };
        let reply = Reply { receipt, error: outcome.err() };
        client.outbox.replies += reply.size();
        client
            .outbox
            .push(Item::Reply { after: client.batch, depends_on, reply: reply.into() }, &mut self.agenda.wakes);
    }

    /// Ends a client's turn, and moves its next events to `events` if it has room for them.
    pub(super) fn drain(&mut self, id: ClientId, events: Option<&mut Vec<Event>>) -> Status {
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
    /// Each connection encrypts its own copy of a message. To bound that memory, a large message waits while its tenant
    /// has [`MAX_UNSENT`] bytes of other large messages partly written.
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
            self.resume_publishers(payer);
            return DRAIN;
        }
        let next = match client.outbox.items.front() {
            Some(Item::Untracked(.., size)) => Some(*size),
            Some(Item::Tracked(subscription)) => {
                client.subscriptions.get(subscription).and_then(|it| Some(it.unsent.front()?.entry.message.size()))
            }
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

    /// Moves items to `events` until it meets one that needs the engine's other state, such as a message that must be
    /// acknowledged, and returns that item.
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
                Item::Reply { reply, .. } => {
                    outbox.replies -= reply.size();
                    *budget = budget.saturating_sub(reply.size());
                    events.push(Event::Reply(reply));
                }
                Item::EndOfBrowse(subscription) => events.push(Event::EndOfBrowse(subscription)),
                Item::Ended(subscription, why) => events.push(Event::Ended(subscription, why)),
                item => other = Some(item),
            }
        }
        let after = outbox.backlog;
        self.accounts[account].backlog -= before - after;
        self.accounts[account].usage.delivered += delivered;
        if before > CONGESTED / 2 && after <= CONGESTED / 2 {
            self.resume_publishers(account);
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
        client.publishing &= behind || account.needs_back_pressure();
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
            congested: outbox.backlog > if account.has_socket_backlog() { 0 } else { CONGESTED / 2 },
            closed: client.closed,
            finished: client.closed && outbox.items.is_empty(),
        }
    }
}
