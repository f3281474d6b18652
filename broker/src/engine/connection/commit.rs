//! Changes that are stored together or not at all, in one shard or in several.

use std::sync::Arc;

use tenantry_core::{ErrorKind, Result};

use super::Connection;
use super::answers::MARKER;
use super::requests::Request;
use super::turn::Stop;
use crate::engine::journal::Owner;
use crate::engine::settle::Settled;
use crate::engine::transaction::Transaction;
use crate::engine::unsettled::Held;
use crate::engine::{Engine, Note, ShardId};
use crate::guard::Outgoing;

#[derive(Default)]
pub(super) struct Commit {
    pub(super) messages: Vec<Outgoing>,
    pub(super) settles: Vec<(Settled, Held)>,
    pub(super) note: Option<Note>,
    /// The shards that it changes, in order.
    pub(super) shards: Vec<ShardId>,
    /// The transaction that it ends, which counts against its tenant until now.
    pub(super) transaction: Option<Transaction>,
}

impl Connection<'_> {
    /// Finds a commit's shards, and makes a request of it.
    pub(super) fn commit_request(&self, mut commit: Commit) -> Request {
        let mut destinations: Vec<_> = commit.messages.iter().map(|it| &it.envelope).collect();
        destinations.dedup_by(|a, b| Arc::ptr_eq(a, b));
        commit.shards.extend(destinations.iter().map(|it| self.shards().shard_of(&it.destination).id));
        commit.shards.extend(commit.settles.iter().map(|(settled, _)| settled.shard));
        commit.shards.extend((commit.note.is_some() || commit.shards.is_empty()).then_some(self.home.id));
        commit.shards.sort_unstable();
        commit.shards.dedup();
        Request::Commit(commit.into())
    }

    /// Applies the commit at the front, whose shards are several, unless it has to wait.
    pub(super) fn commit_across_shards(&mut self) -> Option<Stop> {
        let Some((Request::Commit(commit), _)) = self.pending.front() else { return None };
        let (id, shards) = (self.id, commit.shards.clone());
        self.shards().with_all(&shards, |engines| {
            engines.iter_mut().for_each(|engine| self.enter(engine));
            // If a full disk refused an earlier change in one shard, that shard would refuse its part of this commit
            // too, and the others would not. So the earlier changes must be stored first.
            for engine in engines.iter_mut() {
                if engine.wait_for_store(id) {
                    return Some(Stop::Waiting);
                }
                if !engine.may_publish(id) {
                    return Some(Stop::Later);
                }
            }
            let Some((Request::Commit(commit), receipt)) = self.pending.pop_front() else { return None };
            let outcome = self.apply_commit(engines, *commit);
            for engine in engines.iter_mut().filter(|_| outcome.is_ok() && receipt.is_some()) {
                self.answers.expect(engine.shard);
                engine.reply(id, Some(MARKER.into()), Ok(()));
            }
            self.pending.push_front((Request::Done(outcome), receipt));
            None
        })
    }

    /// Checks a message again if it was checked under another policy, as in a long transaction.
    pub(super) fn check_again(&self, engine: &Engine, message: &Outgoing) -> Result<()> {
        if message.revision() == self.caller.revision(engine.revision.unwrap_or_default()) {
            return Ok(());
        }
        self.broker.guard.check_again(&self.caller, message)
    }

    pub(super) fn apply_commit(&mut self, engines: &mut [&mut Engine], commit: Commit) -> Result<()> {
        let outcome = self.try_commit(engines, &commit);
        let refused = commit.settles.into_iter().filter(|_| outcome.is_err());
        for (Settled { subscription, number, .. }, held) in refused {
            if self.subscriptions.contains_key(&subscription) {
                self.unsettled.put_back(subscription, number, held);
            }
        }
        outcome
    }

    fn try_commit(&self, engines: &mut [&mut Engine], commit: &Commit) -> Result<()> {
        let (id, Commit { messages, settles, note, .. }) = (self.id, commit);
        let (mut payers, shards) = (Vec::new(), self.shards());
        for engine in engines.iter_mut() {
            let shard = engine.shard;
            let client = engine.open_client(id)?;
            payers.push(client.account);
            if settles.iter().any(|(it, _)| it.shard == shard && !client.subscriptions.contains_key(&it.subscription)) {
                let ended = || ErrorKind::Denied.because("a subscription whose messages it acknowledges has ended");
                let why = client.lost_acknowledgements.as_deref().cloned().unwrap_or_else(ended);
                return Err(why.context("the transaction is rolled back"));
            }
            note.iter().filter(|_| shard == self.home.id).try_for_each(|note| engine.check_note(id, note))?;
        }
        messages.iter().try_for_each(|message| self.check_again(engines[0], message))?;
        // The members of a composite destination have the same id, and are remembered as one.
        let resendable = messages.first().filter(|_| self.resends && commit.transaction.is_none());
        if resendable.is_some_and(|message| engines[0].is_repeat(id, payers[0], message)) {
            return Ok(());
        }
        let (mut plans, is_alone) = (Vec::new(), engines.len() == 1);
        for at in 0..engines.len() {
            let own: Vec<_> =
                messages.iter().filter(|it| is_alone || engines[at].holds(&it.envelope.destination)).collect();
            match engines[at].plan(id, self.caller.role(), own.into_iter().map(|message| &**message)) {
                Ok(plan) => plans.push(plan),
                Err(why) => {
                    engines.iter_mut().zip(plans).for_each(|(engine, plan)| engine.abandon(plan));
                    resendable.inspect(|message| shards.commons.ledger(&self.account).resends.lock().remove(message));
                    return Err(why);
                }
            }
        }
        for ((engine, plan), payer) in engines.iter_mut().zip(plans).zip(payers) {
            engine.carry_out(Owner::Client(id), payer, plan);
            engine.owned_by(Owner::Client(id), |engine| {
                let shard = engine.shard;
                settles.iter().filter(|(it, _)| it.shard == shard).for_each(|(it, _)| engine.settle(id, it, None));
                note.iter().filter(|_| shard == self.home.id).for_each(|note| engine.apply_note(id, note));
            });
        }
        Ok(())
    }
}
