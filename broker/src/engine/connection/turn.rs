//! A connection's turn: it applies its pending requests and takes its events, at home first and then in other shards.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;
use tenantry_core::policy::Principal;
use tenantry_core::{Error, Result};

use super::answers::MARKER;
use super::requests::{ANSWER, Request};
use super::{Connection, Receipt};
use crate::engine::client::Member;
use crate::engine::inspect::Progress;
use crate::engine::shard::Work;
use crate::engine::shards::shard_name;
use crate::engine::{Engine, Event, ShardId, Status, Subscriber};

/// The most holds of a lock in one turn, beside the first at home.
const MAX_VISITS: usize = 64;

/// A connection's dealings with the shards that are not its home.
#[derive(Default)]
pub(super) struct Away {
    /// The shards that it has a client in, each with how often it had been given other groups at its latest visit.
    visited: FxHashMap<ShardId, u64>,
    /// The shards to visit in the next turn, and those to visit once the socket has room for their events.
    woken: Worklist,
    undrained: Worklist,
    /// The shards in which it is paused, congested, or has not finished closing.
    paused: BTreeSet<ShardId>,
    congested: BTreeSet<ShardId>,
    unfinished: BTreeSet<ShardId>,
    /// Whether it has had a wide subscription, which any shard may have copied without telling it.
    pub(super) has_been_wide: bool,
}

/// Shards in order of arrival, each at most once.
#[derive(Default)]
struct Worklist(VecDeque<ShardId>, BTreeSet<ShardId>);

impl Worklist {
    fn push(&mut self, shard: ShardId) {
        if self.1.insert(shard) {
            self.0.push_back(shard);
        }
    }

    fn pop(&mut self) -> Option<ShardId> {
        self.0.pop_front().inspect(|shard| _ = self.1.remove(shard))
    }

    fn remove(&mut self, shard: ShardId) {
        if self.1.remove(&shard) {
            // It was nearly always added just now.
            self.0.iter().rposition(|it| *it == shard).map(|at| self.0.remove(at));
        }
    }
}

fn set(shards: &mut BTreeSet<ShardId>, shard: ShardId, is_in: bool) {
    _ = if is_in { shards.insert(shard) } else { shards.remove(&shard) };
}

impl Connection<'_> {
    /// For how long its home shard has been busy, if that is too long to wait for. It should then take no turn, so
    /// that the thread can serve other tenants.
    pub(crate) fn busy_for(&self) -> Option<Duration> {
        self.home.busy_for()
    }

    pub(super) fn visited(&self) -> impl Iterator<Item = ShardId> {
        self.away.iter().flat_map(|away| away.visited.keys().copied())
    }

    /// Applies as many requests as is fair to other clients, and takes the next events if there is room for them.
    pub(crate) fn turn(&mut self, mut events: Option<&mut Vec<Event>>) -> Status {
        let (home, is_stuck) = self.visit(self.home.id, events.as_deref_mut());
        let is_at_home = self.away.is_none() && (is_stuck || self.pending.is_empty());
        let status = if is_at_home { home } else { self.turn_away(home, is_stuck, events.as_deref_mut()) };
        if let Some(events) = events {
            events.retain_mut(|event| self.finish(event));
        }
        status
    }

    fn turn_away(&mut self, mut home: Status, mut is_stuck: bool, mut events: Option<&mut Vec<Event>>) -> Status {
        let (has_room, mut is_waiting) = (events.is_some(), false);
        for _ in 0..MAX_VISITS {
            let needed = self.pending.front().filter(|_| !is_stuck).map(|(request, _)| self.shards_for(request));
            let away = self.away.get_or_insert_default();
            self.waker
                .shards
                .lock()
                .drain(..)
                .chain(self.answers.owed.iter().copied())
                .for_each(|it| away.woken.push(it));
            let next = match needed {
                Some(Needs::Several) => {
                    let stop = self.commit_across_shards();
                    (is_stuck, is_waiting) = (stop.is_some(), stop == Some(Stop::Waiting));
                    continue;
                }
                Some(Needs::One(shard)) => Some(shard),
                Some(Needs::Any) => Some(self.home.id),
                None => away.woken.pop().or_else(|| events.as_ref().and_then(|_| away.undrained.pop())),
            };
            let Some(shard) = next else { break };
            let (status, is_stuck_there) = self.visit(shard, events.as_deref_mut());
            is_stuck |= is_stuck_there;
            events = events.filter(|_| !status.is_filled);
            if shard == self.home.id {
                home = status;
            }
        }
        let away = self.away.get_or_insert_default();
        Status {
            paused: is_waiting || home.paused || !away.paused.is_empty(),
            more: has_room && !away.undrained.0.is_empty() || !away.woken.0.is_empty() || home.more,
            congested: home.congested || !away.congested.is_empty(),
            closed: self.is_closed,
            finished: home.finished && away.unfinished.is_empty(),
            is_filled: false,
        }
    }

    /// Makes the connection known to a shard that it has just locked, and tells that shard what has changed.
    pub(super) fn enter(&mut self, engine: &mut Engine) {
        let (id, shard) = (self.id, engine.shard);
        if shard == self.home.id {
            if let Some(caller) = engine.regrouped(id, &self.caller) {
                self.caller = caller;
                self.wake_all();
            }
            self.revision = self.caller.revision(engine.revision.unwrap_or_default());
        } else {
            let away = self.away.get_or_insert_default();
            let (account, client_id) = (&self.account, self.client_id.as_ref().filter(|_| !self.is_closed));
            let (caller, waker) = (&self.caller, &self.waker);
            engine.join(id, || Member {
                account: account.clone(),
                caller: Some(caller.clone()),
                client_id: client_id.cloned(),
                waker: waker.clone(),
            });
            engine.clients.get_mut(&id).into_iter().for_each(|client| client.resends = self.resends);
            if away.visited.insert(shard, caller.regroupings).unwrap_or(0) != caller.regroupings {
                engine.regroup(id, caller);
            }
            away.unfinished.insert(shard);
        }
        if let Some(away) = &mut self.away {
            away.woken.push(shard);
        }
        engine.begin_turn(id);
        while self.answers.take_owed(shard) {
            engine.reply(id, Some(MARKER.into()), Ok(()));
        }
        if self.is_closed {
            engine.close(id, None);
        }
        self.notice_closing(engine);
    }

    fn wake_all(&mut self) {
        if let Some(away) = &mut self.away {
            away.visited
                .keys()
                .copied()
                .chain([self.home.id])
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|it| away.woken.push(it));
        }
    }

    /// If this shard has closed the connection, has all others close it too.
    fn notice_closing(&mut self, engine: &mut Engine) {
        if !self.is_closed && engine.open_client(self.id).is_err() {
            (self.is_closed, self.why_closed) = (true, engine.why_closed(self.id));
            self.wake_all();
        }
        if self.is_closed {
            self.pending.clear();
        }
    }

    /// Applies the requests at the front that are for one shard, and drains it. It also says whether the next request
    /// has to wait for a later turn.
    fn visit(&mut self, shard: ShardId, mut events: Option<&mut Vec<Event>>) -> (Status, bool) {
        let sweeps = |(request, _): &(Request, Receipt)| request.may_sweep();
        let is_sweeping =
            self.is_closed || self.pending.front().is_some_and(sweeps) || self.pending.back().is_some_and(sweeps);
        let (earlier, has_room) = (events.as_ref().map_or(0, |events| events.len()), events.is_some());
        let (status, is_stuck) =
            self.at(shard, if is_sweeping { Work::Sweeping } else { Work::Routine }, |this, engine| {
                let stop = this.apply_pending(engine);
                let due = this.answers.due_from(shard);
                if let Some(client) = engine.clients.get_mut(&this.id) {
                    (client.outbox.answers_due, client.last_delivery) = (due, this.last_delivery);
                }
                let status = engine.drain(this.id, events.as_deref_mut());
                if let Some(client) = engine.clients.get(&this.id) {
                    this.last_delivery = client.last_delivery;
                    if due > 0 {
                        this.answers.set_left(client.outbox.answers_due);
                    }
                }
                this.notice_closing(engine);
                (Status { paused: status.paused || stop == Some(Stop::Waiting), ..status }, stop.is_some())
            });
        for event in events.iter_mut().flat_map(|events| &mut events[earlier..]) {
            match event {
                Event::Message(delivered) if delivered.number > 0 => self.unsettled.add(shard, delivered),
                _ => {}
            }
        }
        if let Some(away) = &mut self.away {
            away.woken.remove(shard);
            if status.more || !has_room {
                away.undrained.push(shard);
            }
            self.answers.next().filter(|next| *next != shard).into_iter().for_each(|next| away.undrained.push(next));
            if shard != self.home.id {
                set(&mut away.paused, shard, status.paused);
                set(&mut away.congested, shard, status.congested);
                set(&mut away.unfinished, shard, !status.finished);
            }
        }
        (status, is_stuck)
    }

    fn shards_for(&self, request: &Request) -> Needs {
        match request {
            Request::Send(message) => {
                let to = &message.envelope.destination;
                Needs::One(if shard_name(to) == Some(&self.home.name) {
                    self.home.id
                } else {
                    self.shards().shard_of(to).id
                })
            }
            Request::Commit(commit) => {
                if let [shard] = commit.shards[..] {
                    Needs::One(shard)
                } else {
                    Needs::Several
                }
            }
            Request::Settle(settled, _) => Needs::One(settled.shard),
            Request::Steer(shard, ..) | Request::Unsubscribe(shard, _) | Request::Inspect(shard, _) => {
                Needs::One(*shard)
            }
            // The error must follow every earlier answer, because an uplink blames its oldest unanswered message.
            Request::Close(Some(_)) => Needs::One(self.answers.last().unwrap_or(self.home.id)),
            Request::Part(..) | Request::Close(None) => Needs::One(self.home.id),
            Request::Done(_) => Needs::Any,
        }
    }

    /// Whether a request is for this shard. Unlike [`shards_for`](Self::shards_for), it never makes a shard, which must
    /// not be done under a lock.
    fn is_for(&self, request: &Request, engine: &Engine) -> bool {
        match request {
            Request::Send(message) => shard_name(&message.envelope.destination).unwrap_or_default() == &*engine.name,
            _ => matches!(self.shards_for(request), needs if needs == Needs::Any || needs == Needs::One(engine.shard)),
        }
    }

    /// Applies requests until one is for another shard, or has to wait.
    fn apply_pending(&mut self, engine: &mut Engine) -> Option<Stop> {
        let id = self.id;
        while let Some((request, _)) = self.pending.front().filter(|(request, _)| self.is_for(request, engine)) {
            let may_go = match request {
                Request::Send(_) => engine.may_publish(id),
                Request::Commit(commit) if !commit.messages.is_empty() => engine.may_publish(id),
                Request::Commit(_) | Request::Settle(..) | Request::Steer(..) | Request::Unsubscribe(..) => {
                    engine.has_time()
                }
                Request::Inspect(..) | Request::Done(_) | Request::Part(..) | Request::Close(_) => true,
            };
            if !may_go {
                return Some(Stop::Later);
            }
            let (request, receipt) = self.pending.pop_front()?;
            let mut outcome = Ok(());
            match request {
                Request::Send(reply) if self.is_late_reply(engine, &reply) => {}
                Request::Send(message) => {
                    let kind = message.envelope.destination.kind;
                    outcome =
                        self.check_again(engine, &message).and_then(|()| engine.publish_owned(id, message.into()));
                    if let Err(why) = &outcome
                        && self.will_send_again(kind, why)
                    {
                        engine.close(id, Some(why.clone()));
                    }
                }
                Request::Commit(commit) => outcome = self.apply_commit(&mut [&mut *engine], *commit),
                Request::Settle(settled, reason) => engine.settle(id, &settled, reason.as_deref()),
                Request::Steer(_, subscription, steer) => {
                    engine.steer(Subscriber { client: id, id: subscription }, steer)
                }
                Request::Unsubscribe(_, subscription) => engine.unsubscribe(id, subscription),
                Request::Inspect(shard, mut job) => {
                    match job.run(engine, &self.broker.guard, &self.caller, &mut self.ids) {
                        Ok(Progress::Done(answer)) => {
                            self.answer = Some(answer);
                            self.pending.push_front((Request::Done(Ok(())), Some(ANSWER.into())));
                        }
                        Ok(progress) => {
                            self.pending.push_front((Request::Inspect(shard, job), receipt));
                            return Some(if matches!(progress, Progress::Waiting) {
                                Stop::Waiting
                            } else {
                                Stop::Later
                            });
                        }
                        Err(why) => outcome = Err(why),
                    }
                }
                Request::Done(done) => outcome = done,
                Request::Part(expiry, keeps_will) => engine.part(id, expiry, keeps_will),
                Request::Close(why) => engine.close(id, why),
            }
            self.conclude(engine, outcome, receipt);
        }
        None
    }

    /// Answers a request that has been applied in this shard, if it needs an answer.
    #[inline(always)]
    pub(super) fn conclude(&mut self, engine: &mut Engine, outcome: Result<()>, receipt: Receipt) {
        if let (Err(why), true) = (&outcome, self.closes_at_refusal && receipt.is_some()) {
            engine.close(self.id, Some(Error::clone(why)));
        }
        self.notice_closing(engine);
        match (&outcome, &receipt) {
            _ if self.is_closed => return,
            (Ok(()), None) => return self.answers.note_unanswered(engine.shard),
            (Ok(()), Some(_)) => self.answers.expect_receipt(engine.shard),
            (Err(_), _) => self.answers.expect(engine.shard),
        }
        engine.reply(self.id, receipt, outcome);
    }

    /// Does what an event needs before the front end gets it, and says whether the front end is to get it.
    fn finish(&mut self, event: &mut Event) -> bool {
        match event {
            Event::Message(delivered) => {
                // The permission to reply is renewed on delivery, because it expires while a request waits in a queue,
                // and does not survive a restart.
                if delivered.message.is_guests_request() {
                    self.grant_reply(&Principal::local(), &delivered.message);
                }
                !self.is_checked_as_bridge() || self.prepare_for_link(delivered)
            }
            Event::Reply(reply) => {
                let is_passed = self.answers.pass(reply);
                if reply.receipt.take_if(|receipt| **receipt == *ANSWER).is_some() {
                    let answer = self.answer.take().unwrap_or_default();
                    if reply.error.is_none() {
                        *event = Event::Answer(answer);
                    }
                }
                is_passed
            }
            Event::EndOfBrowse(subscription) => self.is_last_end(*subscription),
            Event::Ended(subscription, why) => self.follow_ending(*subscription, why),
            Event::Temporary(..) | Event::Answer(_) => true,
        }
    }
}

/// The shards that a request must be applied in.
#[derive(PartialEq, Eq)]
enum Needs {
    Any,
    One(ShardId),
    Several,
}

/// Why a request stays pending.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// The turn is used up, or the tenant is under back-pressure.
    Later,
    /// The connection is woken when the store has finished a batch.
    Waiting,
}
