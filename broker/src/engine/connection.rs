//! The one way into the engine, whatever the protocol. It checks a client's requests, and applies them in batches.
//!
//! Every request is answered in order, as an [`Event::Reply`], if it fails or if it was given a [`Receipt`].

mod links;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use tenantry_core::policy::{Creator, InspectionRequest, Principal, Quota};
use tenantry_core::{Error, ErrorKind, Result};
use tokio::sync::Notify;

use super::inspect::{Job, Progress};
use super::lock::Locked;
use super::transaction::{Failure, Transaction, Transactions};
use super::{Answer, ClientId, Disposition, Event, Settle, Status, Subscribe, SubscriptionId, Throttle};
use crate::address::{Address, Kind};
use crate::config::Config;
use crate::guard::{Caller, Guard, Import, Naming, Outgoing, Readable, ReplyTo, Writable};
use crate::message::{Content, Message, MessageId};
use crate::server::Shared;

/// A front end's own name for a request. It comes back with the reply.
pub(crate) type Receipt = Option<Box<str>>;

/// The receipt that marks the place of an [`Answer`] among the replies. No front end's receipt holds a NUL.
const ANSWER: &str = "\0";

/// A request that waits for the connection's next turn, so that many are applied in one hold of the engine's lock.
enum Request {
    Send(Outgoing),
    /// The members of a composite destination, which are stored together or not at all.
    SendAll(Vec<Outgoing>),
    Commit(Box<Transaction>),
    /// An acknowledgement, with its transaction's record of failure if it is part of one.
    Settle(Settle, Option<Failure>),
    HandBack(Settle, Box<str>),
    Unsubscribe(SubscriptionId),
    Inspect(Box<Job>),
    /// Nothing is left to do but to answer.
    Done(Result<()>),
    Close(Option<Error>),
}

pub(crate) struct Connection<'a> {
    broker: &'a Shared,
    caller: Caller,
    id: ClientId,
    throttle: Arc<Throttle>,
    wake: Arc<Notify>,
    ids: MessageId,
    pending: VecDeque<(Request, Receipt)>,
    transactions: Transactions,
    /// Subscriptions that have ended, and still hold messages that an open transaction has acknowledged.
    ended_subscriptions: Vec<SubscriptionId>,
    /// The revision of the caller's rights at the latest turn.
    revision: u64,
    /// The answer to a look inside the broker, until it has been taken. It is empty while it is being made.
    answer: Option<Answer>,
    /// Whether a topic's message that this bridge brings is refused by itself at a limit, with the connection left open.
    pub(crate) refuses_topics_alone: bool,
    /// This bridge's durable subscriptions that span tenants.
    wide_durables: Vec<SubscriptionId>,
}

/// Joining and leaving, and taking turns.
impl<'a> Connection<'a> {
    /// Adds an admitted client, whose use counts against `account`. Its `client_id` must be unique within that.
    pub(crate) fn open(broker: &'a Shared, caller: Caller, account: &str, client_id: Option<&str>) -> Result<Self> {
        let client_id = client_id.map(|id| caller.client_id(id)).transpose();
        let client_id = client_id.map_err(|why| broker.guard.refuse(&caller, why))?;
        let wake = Arc::new(Notify::new());
        let mut engine = broker.engine.lock();
        // A removed tenant's name may have been given to a new tenant. Taking up the policy first starts the purge of
        // the old tenant's messages before the new one can connect.
        engine.adopt(broker.guard.trust.policy());
        let joined = engine.connect(account, caller.principal.clone(), client_id.as_deref(), wake.clone());
        if let Some(client) = joined.as_ref().ok().and_then(|(id, _)| engine.clients.get_mut(id)) {
            client.caller = Some(caller.clone());
        }
        drop(engine);
        let (id, throttle) = joined.map_err(|why| broker.guard.refuse(&caller, why))?;
        broker.guard.connected(&caller);
        let transactions = Transactions::new(throttle.clone(), Quota::Bytes.binds(caller.role()));
        Ok(Self {
            broker,
            caller,
            id,
            transactions,
            throttle,
            wake,
            ids: MessageId { producer: id, sequence: 0 },
            pending: VecDeque::new(),
            ended_subscriptions: Vec::new(),
            revision: 0,
            answer: None,
            refuses_topics_alone: false,
            wide_durables: Vec::new(),
        })
    }

    pub(crate) fn id(&self) -> ClientId {
        self.id
    }

    pub(crate) fn caller(&self) -> &Caller {
        &self.caller
    }

    pub(crate) fn config(&self) -> &'a Config {
        &self.broker.config
    }

    pub(crate) fn throttle(&self) -> &Arc<Throttle> {
        &self.throttle
    }

    /// It is notified when the engine has something new for this connection.
    pub(crate) fn wake(&self) -> Arc<Notify> {
        self.wake.clone()
    }

    pub(crate) fn is_rate_limited(&self) -> bool {
        self.throttle.has_rate() && Quota::Rate.binds(self.caller.role())
    }

    /// Counts one send against the tenant's rate, and gives the time until which it has to wait, if it does.
    pub(crate) fn reserve_send(&self, now: Instant) -> Option<Instant> {
        self.is_rate_limited().then(|| self.throttle.reserve_slot(now))?
    }

    /// Whether requests are left for another turn.
    pub(crate) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Locks the engine, and gives it the current policy. An operation on the result overtakes the pending requests.
    /// The caller must call [`turn`](Self::turn) afterwards, because the connection is not woken until it has.
    fn engine(&self) -> Locked<'a> {
        let mut engine = self.broker.engine.lock_for(&self.throttle);
        engine.adopt(self.broker.guard.trust.policy());
        engine.begin_turn(self.id);
        engine
    }

    /// Applies as many requests as is fair to other clients, and takes the next events if there is room for them.
    pub(crate) fn turn(&mut self, mut events: Option<&mut Vec<Event>>) -> Status {
        let (mut engine, id, mut is_waiting) = (self.engine(), self.id, false);
        if let Some(caller) = engine.regrouped(id, &self.caller) {
            self.caller = caller;
        }
        self.revision = self.caller.revision(engine.revision.unwrap_or_default());
        if let Some(why) = engine.clients.get_mut(&id).and_then(|client| client.lost_acknowledgements.take()) {
            let committing =
                self.pending.iter().filter_map(|it| if let Request::Commit(it) = &it.0 { Some(&**it) } else { None });
            self.transactions.iter().chain(committing).for_each(|it| it.doom_if_acknowledging(&why));
        }
        while let Some((request, receipt)) = self.pending.pop_front() {
            let sent_to = if let Request::Send(it) = &request { Some(it.envelope.destination.kind) } else { None };
            let may_go = match request {
                Request::Send(_) | Request::SendAll(_) | Request::Commit(_) => engine.may_publish(id),
                Request::Settle(..) | Request::HandBack(..) | Request::Unsubscribe(_) => engine.has_time(),
                Request::Inspect(_) | Request::Done(_) | Request::Close(_) => true,
            };
            if !may_go {
                self.pending.push_front((request, receipt));
                break;
            }
            let outcome = match request {
                Request::Send(reply) if self.is_late_reply(&engine, &reply) => Ok(()),
                Request::Send(message) => self.publish(&mut engine, &[message], &[]),
                Request::SendAll(messages) => self.publish(&mut engine, &messages, &[]),
                Request::Commit(it) => it.check().and_then(|()| self.publish(&mut engine, &it.messages, &it.settles)),
                Request::Settle(settle, failure) => engine.settle(id, &settle, None).inspect_err(|why| {
                    failure.inspect(|failure| _ = failure.set(why.clone()));
                }),
                Request::HandBack(settle, cause) => engine.settle(id, &settle, Some(&cause)),
                Request::Unsubscribe(subscription) => {
                    engine.unsubscribe(id, subscription);
                    Ok(())
                }
                Request::Inspect(mut job) => {
                    match job.run(&mut engine, &self.broker.guard, &self.caller, &mut self.ids) {
                        Ok(Progress::Done(answer)) => {
                            self.answer = Some(answer);
                            self.pending.push_front((Request::Done(Ok(())), Some(ANSWER.into())));
                            Ok(())
                        }
                        Ok(progress) => {
                            is_waiting = matches!(progress, Progress::Waiting);
                            self.pending.push_front((Request::Inspect(job), receipt));
                            break;
                        }
                        Err(why) => Err(why),
                    }
                }
                Request::Done(outcome) => outcome,
                Request::Close(why) => {
                    engine.close(id, why);
                    continue;
                }
            };
            match outcome {
                Err(why) if sent_to.is_some_and(|kind| self.will_send_again(kind, &why)) => engine.close(id, Some(why)),
                outcome => engine.reply(id, receipt, outcome),
            }
        }
        let status = engine.drain(id, events.as_deref_mut());
        drop(engine);
        if let Some(events) = events {
            events.iter_mut().for_each(|event| self.finish(event));
            if self.is_checked_as_bridge() {
                events.retain_mut(|event| self.prepare_for_link(event));
            }
        }
        Status { paused: status.paused || is_waiting, ..status }
    }

    /// Publishes messages. Those that were checked under another policy, as in a long transaction, are checked again.
    fn publish(&self, engine: &mut Locked<'_>, messages: &[Outgoing], settles: &[Settle]) -> Result<()> {
        let mut stale = messages.iter().filter(|message| message.revision() != self.revision);
        stale.try_for_each(|message| self.broker.guard.check_again(&self.caller, message))?;
        engine.publish(self.id, messages, settles)
    }

    /// Does what an event needs before the front end gets it.
    fn finish(&mut self, event: &mut Event) {
        match event {
            // The permission to reply is renewed on delivery, because it expires while a request waits in a queue, and
            // does not survive a restart.
            Event::Message { message, .. } if message.is_guests_request() => {
                self.grant_reply(&Principal::local(), message)
            }
            Event::Reply(reply) if reply.receipt.as_deref() == Some(ANSWER) => {
                let answer = self.answer.take().unwrap_or_default();
                reply.receipt = None;
                if reply.error.is_none() {
                    *event = Event::Answer(answer);
                }
            }
            _ => {}
        }
    }

    /// Closes the connection once the requests so far have been applied.
    pub(crate) fn close(&mut self, why: Option<Error>) {
        self.pending.push_back((Request::Close(why), None));
    }

    /// Closes the connection at once, because its unread topic messages hold up others.
    pub(crate) fn close_as_slow(&self) {
        self.engine().close_slow(self.id);
    }

    /// Why the broker closed the connection, if it did.
    pub(crate) fn why_closed(&self) -> Option<Error> {
        self.engine().why_closed(self.id)
    }

    /// Gives back the memory that a burst of requests took.
    pub(crate) fn shrink(&mut self) {
        self.pending.shrink_to(4);
    }
}

/// The policy checks, whose results the operations below require.
impl Connection<'_> {
    /// Asks the guard, with the creator of `address` if that is a temporary destination.
    fn ask<T>(&self, address: Address, check: impl FnOnce(&Guard, Address, Creator<'_>) -> T) -> T {
        let creator = address.kind.is_temporary().then(|| self.broker.engine.lock().creator(&address)).flatten();
        let creator = match &creator {
            Some((id, _)) if *id == self.id => Creator::ThisConnection,
            Some((_, Some(other))) => Creator::Other(other),
            _ => Creator::Unknown,
        };
        check(&self.broker.guard, address, creator)
    }

    /// A front end resolves each name that its client gives, before it has the name checked.
    pub(crate) fn naming(&self) -> Naming<'_> {
        self.broker.guard.naming(&self.caller)
    }

    pub(crate) fn check_read(&self, address: Address) -> Result<Readable> {
        self.ask(address, |guard, address, creator| guard.check_read(&self.caller, address, creator))
    }

    pub(crate) fn check_write(&self, address: Address) -> Result<Writable> {
        self.ask(address, |guard, address, creator| guard.check_write(&self.caller, self.id, address, creator))
    }

    /// Catches up with the policy before requests are read, since a connection takes no turns while it is idle.
    pub(crate) fn notice_policy(&mut self) {
        self.revision = self.caller.revision(self.broker.guard.trust.policy().revision());
    }

    /// Whether a destination that was checked earlier may be sent to with no new check.
    pub(crate) fn is_current(&self, checked: &Writable) -> bool {
        checked.holds_under(self.revision)
    }

    fn grant_reply(&self, from: &Principal, request: &Message) {
        let Some(reply_to) = request.reply_to.clone() else { return };
        self.ask(reply_to, |guard, _, creator| guard.grant_reply(from, request, creator));
    }

    /// Lets the owner of a shared destination answer this message, if it is a guest's request.
    fn with_grant(&self, message: Outgoing) -> Outgoing {
        if let Some(who) = self.caller.principal.as_deref().filter(|_| message.is_guests_request()) {
            self.grant_reply(who, &message);
        }
        message
    }

    pub(crate) fn check_reply_to(&self, address: Address) -> Result<ReplyTo> {
        let home = self.home_of(&address);
        let checked = self.ask(address, |guard, address, creator| guard.check_reply_to(&self.caller, address, creator));
        checked.map(|checked| checked.at_home(home))
    }

    /// Whether this client's messages are checked as a bridge's, with [`check_import`](Self::check_import).
    pub(crate) fn is_checked_as_bridge(&self) -> bool {
        self.caller.is_bridge() && self.broker.guard.enforces()
    }

    /// Checks a message that a bridge brings. One that may not go to its destination goes to quarantine.
    pub(crate) fn check_import(&mut self, import: Import<'_>, content: Content) -> Outgoing {
        let id = self.ids.advance();
        let home = import.destination.as_ref().ok().and_then(|to| self.home_of(to));
        let message = self.broker.guard.check_import(&self.caller, id, import, home, content);
        self.add_stand_in_for(&message);
        self.with_grant(message)
    }

    /// Gives a message its id and its stamps.
    pub(crate) fn message(&mut self, to: Writable, reply_to: Option<&ReplyTo>, content: Content) -> Outgoing {
        let sequence = self.ids.advance().sequence;
        self.with_grant(to.message(sequence, reply_to, content))
    }
}

/// Requests that wait for the connection's next turn.
impl Connection<'_> {
    /// Answers a request that needs nothing of the engine, in its place among the others.
    pub(crate) fn answer(&mut self, outcome: Result<()>, receipt: Receipt) {
        if outcome.is_err() || receipt.is_some() {
            self.pending.push_back((Request::Done(outcome), receipt));
        }
    }

    /// Refuses a request. If it was part of a transaction, the commit of that will be refused too.
    pub(crate) fn refuse(&mut self, why: Error, transaction: Option<&str>, receipt: Receipt) {
        transaction.inspect(|name| self.transactions.doom(name, &why));
        self.answer(Err(why), receipt);
    }

    pub(crate) fn send(&mut self, message: Outgoing, receipt: Receipt) {
        self.pending.push_back((Request::Send(message), receipt));
    }

    /// Sends all the messages or none: now, or at the commit of `transaction`.
    pub(crate) fn send_all(&mut self, messages: Vec<Outgoing>, transaction: Option<&str>, receipt: Receipt) {
        let Some(name) = transaction else { return self.pending.push_back((Request::SendAll(messages), receipt)) };
        match self.transactions.send(name, messages) {
            Ok(()) => self.answer(Ok(()), receipt),
            Err(why) => self.refuse(why, transaction, receipt),
        }
    }

    /// Acknowledges or rejects a message: now, or at the commit of `transaction`.
    pub(crate) fn settle(&mut self, settle: Settle, transaction: Option<&str>, receipt: Receipt) {
        let request = match transaction.map(|name| self.transactions.settle(name, settle)) {
            None => Request::Settle(settle, None),
            Some(Ok(failure)) => Request::Settle(Settle { disposition: Disposition::Pending, ..settle }, Some(failure)),
            Some(Err(why)) => return self.refuse(why, transaction, receipt),
        };
        self.pending.push_back((request, receipt));
    }

    /// Makes a dead letter of a message that the broker at the other end of the uplink will never accept.
    pub(crate) fn hand_back(&mut self, subscription: SubscriptionId, message: MessageId, cause: &Error) {
        let settle = Settle { subscription: Some(subscription), message, disposition: Disposition::Reject };
        self.pending.push_back((Request::HandBack(settle, cause.to_string().into()), None));
    }

    pub(crate) fn begin(&mut self, transaction: &str, receipt: Receipt) {
        let outcome = self.transactions.begin(transaction);
        self.answer(outcome, receipt);
    }

    pub(crate) fn commit(&mut self, transaction: &str, receipt: Receipt) {
        let ended = self.transactions.end(transaction);
        self.after_transaction(
            ended.map_or_else(|why| Request::Done(Err(why)), |it| Request::Commit(it.into())),
            receipt,
        );
    }

    pub(crate) fn abort(&mut self, transaction: &str, receipt: Receipt) {
        let ended = self.transactions.end(transaction);
        self.after_transaction(Request::Done(ended.map(drop)), receipt);
    }

    fn after_transaction(&mut self, request: Request, receipt: Receipt) {
        self.pending.push_back((request, receipt));
        if !self.transactions.any_acknowledges() {
            self.pending.extend(self.ended_subscriptions.drain(..).map(|id| (Request::Unsubscribe(id), None)));
        }
    }
}

/// Requests that are applied at once. A front end makes them only when no request is pending.
impl Connection<'_> {
    /// On success it takes `receipt` and answers it, so that the answer comes before the first message.
    pub(crate) fn subscribe(&mut self, request: Subscribe, receipt: &mut Receipt) -> Result<SubscriptionId> {
        if let Some(watched) = self.watched_by(&request) {
            return self.watch(watched, receipt);
        }
        let is_wide_durable = self.check_wide_durable(&request)?;
        let (mut engine, is_browser) = (self.engine(), request.browse);
        let subscription = engine.subscribe(self.id, request)?;
        self.wide_durables.extend(is_wide_durable.then_some(subscription));
        engine.reply(self.id, receipt.take(), Ok(()));
        if is_browser {
            engine.start_browsing(self.id, subscription);
        }
        Ok(subscription)
    }

    /// Ends a subscription. What an open transaction has acknowledged is kept for that transaction's commit.
    pub(crate) fn unsubscribe(&mut self, subscription: SubscriptionId) {
        self.wide_durables.retain(|it| *it != subscription);
        if !self.transactions.any_acknowledges() {
            self.engine().unsubscribe(self.id, subscription);
        } else if self.engine().unsubscribe_in_transaction(self.id, subscription) {
            self.ended_subscriptions.push(subscription);
        }
    }

    /// Removes one of this client's own durable subscriptions, with its messages.
    pub(crate) fn remove_durable(&mut self, name: &str) -> Result<()> {
        self.engine().remove_durable(self.id, name)
    }

    /// Deletes a queue with its messages, if the client may.
    pub(crate) fn delete_queue(&mut self, address: Address) -> Result<()> {
        let queue = self.broker.guard.check_delete(&self.caller, address)?;
        self.engine().delete_queue(self.id, &queue)
    }

    /// Looks inside the broker. On success it takes `receipt`, whose reply is followed by an [`Event::Answer`].
    pub(crate) fn inspect(&mut self, request: InspectionRequest<'_>, receipt: &mut Receipt) -> Result<()> {
        if self.answer.is_some() {
            return Err(ErrorKind::Unavailable.because("an earlier request has not been answered yet; wait for it"));
        }
        let started = Instant::now();
        let job = Job::new(request, &self.broker.guard, &self.caller, &self.broker.engine)?;
        // The cost of a list grows with all tenants' queues or connections. The tenant is therefore not read for as
        // long as the list took, so that it cannot keep the lock busy by asking again and again.
        self.throttle.back_off(Instant::now(), started.elapsed());
        self.answer = Some(Answer::new());
        self.pending.push_back((Request::Inspect(job.into()), receipt.take()));
        Ok(())
    }

    /// Makes a temporary destination, which lasts as long as this connection. The broker chooses its name.
    pub(crate) fn create_temporary(&mut self, kind: Kind) -> Result<Address> {
        let address = Address::new(kind, &self.ids.advance().to_string());
        self.engine().create_temporary(self.id, &address).map(|()| address)
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && self.broker.engine.has_failed() {
            return;
        }
        // The socket may have failed with acknowledgements or a reason to close still pending.
        self.turn(None);
        let mut engine = self.engine();
        let why = engine.why_closed(self.id);
        engine.disconnect(self.id);
        drop(engine);
        self.broker.guard.disconnected(&self.caller, why.as_ref());
    }
}
