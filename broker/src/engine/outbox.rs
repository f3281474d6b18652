//! What waits to be written to each client, and how a connection takes it in bounded steps.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use tenantry_core::{Error, Result};
use tokio::sync::Notify;

use super::account::{Account, MAX_UNSENT};
use super::{Answer, ClientId, Engine, Receipt, ShardId, Subscriber, SubscriptionId};
use crate::address::Address;
use crate::message::Message;

/// With this many bytes of topic messages waiting for a connection, its own tenant's publishers to it are paused.
pub(super) const CONGESTED: usize = 1 << 20;
/// With this many bytes of topic messages waiting for a connection, it is closed.
pub(super) const OVERFLOWING: usize = 256 << 20;
/// With this many bytes of replies waiting for a connection, it is not read.
const MAX_REPLIES: usize = 8 << 20;
/// Bytes that one call drains, so that no connection holds the lock or a thread for long.
pub(super) const DRAIN: usize = 256 << 10;
/// With this many advisories waiting for a connection, it is closed.
pub(super) const MAX_NOTICES: usize = 1 << 17;

/// What a connection shares with the shards, chiefly so that they can wake it.
#[derive(Default)]
pub(crate) struct Waker {
    pub(crate) notify: Notify,
    /// The shards, other than its home, that have something new for it.
    pub(super) shards: Mutex<Vec<ShardId>>,
    /// How many subscriptions it has in all shards, for the list of connections.
    pub(super) subscriptions: AtomicU64,
}

pub(super) struct Outbox {
    pub(super) items: VecDeque<Item>,
    /// Bytes of the messages that need no acknowledgement.
    pub(super) backlog: usize,
    replies: usize,
    /// How many answers to requests may be taken before the connection needs one from another shard.
    pub(super) answers_due: usize,
    pub(super) notices: usize,
    pub(super) waker: Arc<Waker>,
    /// This shard, unless it is the connection's home.
    away: Option<ShardId>,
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
        /// Whether it answers a request. If not, the broker reports an error by itself.
        is_answer: bool,
        reply: Box<Reply>,
    },
    /// The point at which a browser is shown its next page.
    NextPage(SubscriptionId),
    NextRetained(SubscriptionId),
    EndOfBrowse(SubscriptionId),
    Ended(SubscriptionId, Box<Error>),
    Temporary(Address, bool),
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

/// A message for a subscription.
#[derive(Debug)]
pub(crate) struct Delivered {
    pub(crate) subscription: SubscriptionId,
    pub(crate) message: Arc<Message>,
    /// Its number among those that the connection must acknowledge, which starts at 1, or else 0.
    pub(crate) number: u64,
    /// How often it has come back from a consumer.
    pub(crate) redeliveries: u16,
    /// Whether it is the first of its group that this subscription gets.
    pub(crate) opens_group: bool,
}

/// What a front end must tell its client.
#[derive(Debug)]
pub(crate) enum Event {
    Message(Delivered),
    Reply(Box<Reply>),
    /// A browser has been shown everything, or a pull has found nothing.
    EndOfBrowse(SubscriptionId),
    /// A temporary destination in the client's scope exists, or is gone.
    Temporary(Address, bool),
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
    /// It has used up the bytes that one turn may drain.
    pub(super) is_filled: bool,
}

impl Outbox {
    pub(super) fn new(waker: Arc<Waker>, away: Option<ShardId>) -> Self {
        let (items, answers_due) = (VecDeque::new(), usize::MAX);
        Self { items, backlog: 0, replies: 0, answers_due, notices: 0, waker, away, woken: false }
    }

    /// Whether the first item can be taken, given the latest batch whose outcome is known.
    fn is_ready(&self, finished: u64) -> bool {
        self.items.front().is_some_and(|item| match item {
            Item::Reply { after, is_answer, .. } => *after <= finished && (self.answers_due > 0 || !is_answer),
            _ => true,
        })
    }

    pub(super) fn push(&mut self, item: Item, wakes: &mut Vec<Arc<Waker>>) {
        self.items.push_back(item);
        self.wake(wakes);
    }

    #[inline(always)]
    pub(super) fn push_untracked(
        &mut self,
        (subscription, message): (SubscriptionId, Arc<Message>),
        account: &mut Account,
        wakes: &mut Vec<Arc<Waker>>,
    ) {
        let size = message.size();
        self.backlog += size;
        account.backlog += size;
        self.push(Item::Untracked(subscription, message, size), wakes);
    }

    pub(super) fn wake(&mut self, wakes: &mut Vec<Arc<Waker>>) {
        if !std::mem::replace(&mut self.woken, true) {
            self.away.into_iter().for_each(|shard| self.waker.shards.lock().push(shard));
            wakes.push(self.waker.clone());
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
    /// Queues the answer to a request, to be drained once the client's changes so far are on disk.
    pub(super) fn reply(&mut self, id: ClientId, receipt: Receipt, outcome: Result<()>) {
        self.push_reply(id, Reply { receipt, error: outcome.err() }, true);
    }

    /// Tells an open client of an error that answers no request.
    pub(super) fn report(&mut self, id: ClientId, why: Error) {
        if self.open_client(id).is_ok() {
            self.push_reply(id, Reply { receipt: None, error: Some(why) }, false);
        }
    }

    fn push_reply(&mut self, id: ClientId, reply: Reply, is_answer: bool) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        self.accounts[client.account].usage.errors += u64::from(reply.error.is_some());
        self.journal.hurry(client.batch);
        let depends_on = if reply.error.is_none() { std::mem::take(&mut client.unanswered) } else { 0 };
        client.outbox.replies += reply.size();
        let item = Item::Reply { after: client.batch, depends_on, is_answer, reply: reply.into() };
        client.outbox.push(item, &mut self.deferred.wakes);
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
                    Item::NextRetained(subscription) => {
                        self.replay_retained(Subscriber { client: id, id: subscription });
                        budget = 0;
                    }
                    _ => {}
                }
            }
            // A large message uses up the budget, so it comes last.
            if let Some(Event::Message(Delivered { message, .. })) = events[earlier..].last()
                && message.size() > DRAIN
                && let Some(client) = self.clients.get_mut(&id)
            {
                client.unsent = message.size();
                self.accounts[client.account].unsent += client.unsent;
            }
            self.flush();
        }
        Status { is_filled: has_room && budget == 0, ..self.status(id, has_room) }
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
            self.deferred.has_paused = true;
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
                        let (number, redeliveries, opens_group) = (0, 0, false);
                        events.push(Event::Message(Delivered {
                            subscription,
                            message,
                            number,
                            redeliveries,
                            opens_group,
                        }));
                    }
                }
                Item::Reply { reply, is_answer, .. } => {
                    outbox.answers_due -= usize::from(is_answer);
                    outbox.replies -= reply.size();
                    *budget = budget.saturating_sub(reply.size());
                    events.push(Event::Reply(reply));
                }
                Item::EndOfBrowse(subscription) => events.push(Event::EndOfBrowse(subscription)),
                Item::Ended(subscription, why) => events.push(Event::Ended(subscription, why)),
                Item::Temporary(address, exists) => {
                    outbox.notices -= 1;
                    *budget = budget.saturating_sub(256 + address.name.len());
                    events.push(Event::Temporary(address, exists));
                }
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
            self.deferred.has_paused = true;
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
            is_filled: false,
        }
    }
}
