//! The one way into the engine, whatever the protocol. It checks a client's requests, and applies them in batches.
//!
//! Every request is answered in order, as an [`Event::Reply`], if it fails or if it was given a [`Receipt`].

mod answers;
mod checks;
mod commit;
mod links;
mod requests;
mod subscriptions;
mod turn;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use tenantry_core::policy::{Creator, Quota};
use tenantry_core::{Error, Result};

use self::answers::Answers;
pub(crate) use self::checks::Remembered;
use self::requests::Request;
use self::subscriptions::Placed;
use self::turn::Away;
use super::client::{Member, Takeover};
use super::shard::{Shard, Work};
use super::transaction::Transactions;
use super::unsettled::Unsettled;
use super::{Answer, ClientId, Engine, Note, SessionRequest, ShardId, Shards, SubscriptionId, Throttle, Waker};
use crate::config::Config;
use crate::guard::Caller;
use crate::message::MessageId;
use crate::server::Shared;

/// A front end's own name for a request. It comes back with the reply, and must not hold a NUL.
pub(crate) type Receipt = Option<Box<str>>;

/// What a client says of itself when it connects.
#[derive(Default)]
pub(crate) struct Opening<'a> {
    /// The account that its use counts against, if that is not its own.
    pub(crate) account: Option<&'a str>,
    /// It must be unique within the account.
    pub(crate) client_id: Option<&'a str>,
    /// The id that an OpenWire client chose. An earlier connection of the same identity that has it is closed.
    pub(crate) connection_id: Option<&'a str>,
    /// Whether it may send a message again after a failover.
    pub(crate) resends: bool,
    /// Whether it acknowledges a JMS client's message by the id that that client gave it.
    pub(crate) uses_sender_ids: bool,
}

pub(crate) struct Connection<'a> {
    broker: &'a Shared,
    caller: Caller,
    id: ClientId,
    account: Box<str>,
    client_id: Option<Box<str>>,
    resends: bool,
    home: Arc<Shard>,
    /// The other shards that it has used, once there is any.
    away: Option<Box<Away>>,
    throttle: Arc<Throttle>,
    waker: Arc<Waker>,
    ids: MessageId,
    pending: VecDeque<(Request, Receipt)>,
    answers: Answers,
    subscriptions: FxHashMap<SubscriptionId, Placed>,
    last_subscription: SubscriptionId,
    unsettled: Unsettled,
    last_delivery: u64,
    transactions: Transactions,
    /// Subscriptions that have ended, and still hold messages that an open transaction has acknowledged.
    ended_subscriptions: Vec<SubscriptionId>,
    /// The revision of the caller's rights at the latest turn.
    revision: u64,
    /// The answer to a look inside the broker, until it has been taken. It is empty while it is being made.
    answer: Option<Answer>,
    /// Whether any shard has closed it.
    is_closed: bool,
    why_closed: Option<Error>,
    /// Whether a refused send that has a receipt closes it, because its protocol has no other way to say so.
    pub(crate) closes_at_refusal: bool,
    /// Whether a topic's message that this bridge brings is refused by itself at a limit, with the connection left open.
    pub(crate) refuses_topics_alone: bool,
}

/// Joining and leaving.
impl<'a> Connection<'a> {
    /// Adds an admitted client.
    pub(crate) fn open(broker: &'a Shared, caller: Caller, opening: Opening<'_>) -> Result<Self> {
        Self::open_with(broker, caller, opening, None).map(|(connection, _)| connection)
    }

    /// Adds an MQTT client, in place of any that has its client id. It gives the notes of the session, if one is resumed.
    pub(crate) fn open_session(
        broker: &'a Shared,
        caller: Caller,
        client_id: &str,
        request: SessionRequest,
    ) -> Result<(Self, Option<Vec<Note>>)> {
        Self::open_with(broker, caller, Opening { client_id: Some(client_id), ..Opening::default() }, Some(request))
    }

    fn open_with(
        broker: &'a Shared,
        caller: Caller,
        opening: Opening<'_>,
        session: Option<SessionRequest>,
    ) -> Result<(Self, Option<Vec<Note>>)> {
        let refuse = |why| broker.guard.refuse(&caller, why);
        let client_id = opening.client_id.map(|id| caller.client_id(id)).transpose().map_err(refuse)?;
        let (account, shards) = (opening.account.unwrap_or(caller.account()), &*broker.shards);
        let (home, waker) = (shards.home_of(account), Arc::new(Waker::default()));
        let client_id = client_id.as_deref().map(Box::from);
        if let Some(client_id) = client_id.as_deref().filter(|_| session.is_some()) {
            check_right_to_session(shards, &home, &caller, client_id).map_err(refuse)?;
        }
        let member = Member { account: account.into(), caller: Some(caller.clone()), client_id, waker };
        let takeover = Takeover { connection_id: opening.connection_id, session: session.is_some() };
        let joined = shards.with(&home, Work::Routine, |engine| {
            let id = engine.connect(member.clone(), takeover)?;
            engine.open_client(id)?.resends = opening.resends;
            let notes = session.map_or(Ok(None), |request| engine.open_session(id, request));
            let (notes, account) = (notes.inspect_err(|_| engine.disconnect(id))?, engine.accounts.named(account));
            Ok((id, notes, engine.accounts[account].ledger.throttle.clone()))
        });
        let (id, notes, throttle) = joined.map_err(refuse)?;
        broker.guard.connected(&caller);
        let mut unsettled = Unsettled::default();
        unsettled.uses_sender_ids = opening.uses_sender_ids;
        let connection = Self {
            broker,
            transactions: Transactions::new(throttle.clone(), Quota::Bytes.binds(caller.role())),
            caller,
            id,
            account: member.account,
            client_id: member.client_id,
            resends: opening.resends,
            home,
            away: None,
            throttle,
            waker: member.waker,
            ids: MessageId { producer: id, sequence: 0 },
            pending: VecDeque::new(),
            answers: Answers::default(),
            subscriptions: FxHashMap::default(),
            last_subscription: 0,
            unsettled,
            last_delivery: 0,
            ended_subscriptions: Vec::new(),
            revision: 0,
            answer: None,
            is_closed: false,
            why_closed: None,
            closes_at_refusal: false,
            refuses_topics_alone: false,
        };
        Ok((connection, notes))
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
    pub(crate) fn waker(&self) -> Arc<Waker> {
        self.waker.clone()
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

    fn shards(&self) -> &'a Shards {
        &self.broker.shards
    }

    /// Runs `operation` in one shard. It overtakes the pending requests. The caller must call [`turn`](Self::turn)
    /// afterwards, because the connection is not woken until it has.
    fn at<T>(&mut self, id: ShardId, work: Work, operation: impl FnOnce(&mut Self, &mut Engine) -> T) -> T {
        let shard = if id == self.home.id { self.home.clone() } else { self.shards().get(id) };
        self.shards().with(&shard, work, |engine| {
            self.enter(engine);
            operation(self, engine)
        })
    }

    /// Closes the connection once the requests so far have been applied.
    pub(crate) fn close(&mut self, why: Option<Error>) {
        self.pending.push_back((Request::Close(why), None));
    }

    /// Closes the connection at once, because its unread topic messages hold up others.
    pub(crate) fn close_as_slow(&mut self) {
        self.at(self.home.id, Work::Sweeping, |connection, engine| engine.close_slow(connection.id));
    }

    /// Why the broker closed the connection, if it did.
    pub(crate) fn why_closed(&self) -> Option<Error> {
        self.why_closed.clone()
    }

    /// Gives back the memory that a burst of requests took.
    pub(crate) fn shrink(&mut self) {
        self.pending.shrink_to(4);
        self.answers.shrink();
    }
}

/// A tenant's agents share their client ids, so whoever takes a session, or discards it, must have the right to read
/// what it has collected.
fn check_right_to_session(shards: &Shards, home: &Shard, caller: &Caller, client_id: &str) -> Result<()> {
    let durables = shards.with(home, Work::Routine, |engine| engine.session_durables(caller.account(), client_id));
    let Some(first) = durables.first() else { return Ok(()) };
    let ledger = shards.commons.ledger(&first.account);
    for durable in &durables {
        let Some(shard) = ledger.shards_of(durable).pop() else { continue };
        for topic in shards.with(&shards.get(shard), Work::Routine, |engine| engine.durable_topics(durable)) {
            let checked = shards.guard.check_read(caller, topic, Creator::Unknown);
            checked.map_err(|why| why.context("the client id has a session"))?;
        }
    }
    Ok(())
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        let shards = self.shards();
        if shards.has_failed() {
            return;
        }
        // The socket may have failed with acknowledgements or a reason to close still pending.
        self.turn(None);
        let has_been_wide = self.away.as_ref().is_some_and(|away| away.has_been_wide);
        let _frozen = has_been_wide.then(|| shards.freeze());
        let others = if has_been_wide { shards.all() } else { self.visited().map(|id| shards.get(id)).collect() };
        // Its client id is given up last, at home, so that its next connection finds its subscriptions free.
        for shard in others.iter().filter(|shard| shard.id != self.home.id).chain([&self.home]) {
            shards.with(shard, Work::Sweeping, |engine| engine.disconnect(self.id));
        }
        self.broker.guard.disconnected(&self.caller, self.why_closed.as_ref());
    }
}
