//! The requests that wait for the connection's next turn, so that many are applied in one hold of a lock.

use std::time::Instant;

use tenantry_core::policy::InspectionRequest;
use tenantry_core::{Error, ErrorKind, Result};

use super::commit::Commit;
use super::{Connection, Receipt};
use crate::engine::inspect::Job;
use crate::engine::settle::Settled;
use crate::engine::unsettled::Span;
use crate::engine::{AckMode, Answer, Disposition, Note, Settle, ShardId, Steer, SubscriptionId};
use crate::guard::Outgoing;
use crate::message::MessageId;

/// The receipt that marks the place of an [`Answer`] among the replies.
pub(super) const ANSWER: &str = "\0answer";
/// The most bytes that a dead letter keeps of a client's reason for rejecting it.
const MAX_REASON: usize = 1024;

pub(super) enum Request {
    Send(Outgoing),
    Commit(Box<Commit>),
    /// With the reason for a rejection.
    Settle(Settled, Option<Box<str>>),
    Steer(ShardId, SubscriptionId, Steer),
    Unsubscribe(ShardId, SubscriptionId),
    Inspect(ShardId, Box<Job>),
    /// Nothing is left to do but to answer.
    Done(Result<()>),
    /// An MQTT client leaves, perhaps with a new expiry for its session, and with or without its will.
    Part(Option<u32>, bool),
    Close(Option<Error>),
}

impl Request {
    /// Whether its work may grow with all that a shard holds.
    pub(super) fn may_sweep(&self) -> bool {
        match self {
            Self::Commit(commit) => commit.messages.len() + commit.settles.len() > 1024,
            Self::Unsubscribe(..) | Self::Inspect(..) | Self::Close(_) => true,
            Self::Send(_) | Self::Settle(..) | Self::Steer(..) | Self::Done(_) | Self::Part(..) => false,
        }
    }
}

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

    #[inline]
    pub(crate) fn send(&mut self, message: Outgoing, receipt: Receipt) {
        self.pending.push_back((Request::Send(message), receipt));
    }

    /// Sends all the messages or none: now, or at the commit of `transaction`.
    pub(crate) fn send_all(&mut self, messages: Vec<Outgoing>, transaction: Option<&str>, receipt: Receipt) {
        match transaction {
            None => self.push_commit(Commit { messages, ..Commit::default() }, receipt),
            Some(name) => match self.transactions.send(name, messages) {
                Ok(()) => self.answer(Ok(()), receipt),
                Err(why) => self.refuse(why, transaction, receipt),
            },
        }
    }

    fn push_commit(&mut self, commit: Commit, receipt: Receipt) {
        let request = self.commit_request(commit);
        self.pending.push_back((request, receipt));
    }

    fn find(&self, settle: &Settle) -> Result<Span> {
        self.unsettled.find(settle, |id| self.subscriptions.get(&id).map_or(AckMode::Individual, |it| it.ack))
    }

    /// Acknowledges or rejects messages: now, or at the commit of `transaction`.
    pub(crate) fn settle(&mut self, settle: Settle, transaction: Option<&str>, receipt: Receipt) {
        match self.try_settle(settle, transaction, None) {
            Ok(()) => self.answer(Ok(()), receipt),
            Err(why) => self.refuse(why, transaction, receipt),
        }
    }

    /// Like [`settle`](Self::settle), but it leaves the answer to the caller. For a rejection, `reason` says why.
    pub(crate) fn try_settle(&mut self, settle: Settle, transaction: Option<&str>, reason: Option<&str>) -> Result<()> {
        if settle.subscription.and_then(|id| self.subscriptions.get(&id)).is_some_and(|it| it.is_browser) {
            return Ok(());
        }
        let span = self.find(&settle)?;
        transaction.map_or(Ok(()), |name| self.transactions.settle(name, span))?;
        let reason = reason.map(|reason| &reason[..reason.floor_char_boundary(MAX_REASON)]);
        let mut push = |settled| self.pending.push_back((Request::Settle(settled, reason.map(Into::into)), None));
        if transaction.is_some() || span.disposition == Disposition::Pending {
            self.unsettled.mark_pending(span, push);
        } else {
            self.unsettled.take(span, |settled, _| push(settled));
        }
        Ok(())
    }

    /// Makes a dead letter of a message that the broker at the other end of the uplink will never accept.
    pub(crate) fn hand_back(&mut self, subscription: SubscriptionId, message: MessageId, cause: &Error) {
        let outcome =
            self.try_settle(Settle::one(subscription, message, Disposition::Reject), None, Some(&cause.to_string()));
        self.answer(outcome, None);
    }

    /// Changes a note of the session, in one commit with a send or an acknowledgement if there is one.
    pub(crate) fn note(&mut self, note: Note, message: Option<Outgoing>, settle: Option<Settle>, receipt: Receipt) {
        let mut commit = Commit { note: Some(note), messages: message.into_iter().collect(), ..Commit::default() };
        if let Some(span) = settle.and_then(|settle| self.find(&settle).ok()) {
            self.unsettled.take(span, |settled, held| commit.settles.push((settled, held)));
        }
        self.push_commit(commit, receipt);
    }

    /// Applies what an MQTT DISCONNECT says, and closes the connection.
    pub(crate) fn part(&mut self, expiry: Option<u32>, keeps_will: bool) {
        self.pending.push_back((Request::Part(expiry, keeps_will), None));
        self.close(None);
    }

    pub(crate) fn begin(&mut self, transaction: &str, receipt: Receipt) {
        let outcome = self.transactions.begin(transaction);
        self.answer(outcome, receipt);
    }

    pub(crate) fn commit(&mut self, transaction: &str, receipt: Receipt) {
        match self.transactions.end(transaction).and_then(|ended| ended.check().map(|()| ended)) {
            Ok(mut transaction) => {
                let mut commit = Commit { messages: std::mem::take(&mut transaction.messages), ..Commit::default() };
                for span in &transaction.settles {
                    self.unsettled.take(*span, |settled, held| commit.settles.push((settled, held)));
                }
                self.push_commit(Commit { transaction: Some(transaction), ..commit }, receipt);
            }
            Err(why) => self.answer(Err(why), receipt),
        }
        self.release_ended_subscriptions();
    }

    pub(crate) fn abort(&mut self, transaction: &str, receipt: Receipt) {
        let ended = self.transactions.end(transaction).map(drop);
        self.answer(ended, receipt);
        self.release_ended_subscriptions();
    }

    /// Looks inside the broker. On success it takes `receipt`, whose reply is followed by an `Event::Answer`.
    pub(crate) fn inspect(&mut self, request: InspectionRequest<'_>, receipt: &mut Receipt) -> Result<()> {
        if self.answer.is_some() {
            return Err(ErrorKind::Unavailable.because("an earlier request has not been answered yet; wait for it"));
        }
        let started = Instant::now();
        let (job, shard) = tokio::task::block_in_place(|| Job::new(request, &self.caller, self.shards()))?;
        // A list also holds the locks of the tenants that share with this one. This tenant is therefore not read for as
        // long as the list took, so that it cannot keep them busy by asking again and again.
        self.throttle.back_off(Instant::now(), started.elapsed());
        self.answer = Some(Answer::new());
        self.pending.push_back((Request::Inspect(shard.unwrap_or(self.home.id), job.into()), receipt.take()));
        Ok(())
    }
}
