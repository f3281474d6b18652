//! The requests that are applied at once: about subscriptions, and about destinations. A front end makes them only
//! when no request is pending.

use std::sync::atomic::Ordering::Relaxed;

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::answers::MARKER;
use super::requests::Request;
use super::{Connection, Receipt};
use crate::address::{Address, Kind};
use crate::engine::durable::nameless;
use crate::engine::shard::Work;
use crate::engine::{AckMode, DurableName, Note, ShardId, Steer, Subscribe, Subscriber, SubscriptionId};

/// A subscription as its connection knows it.
pub(super) struct Placed {
    /// The shards that it was made in. A wide one is also in every later shard.
    shards: Box<[ShardId]>,
    is_wide: bool,
    pub(super) ack: AckMode,
    pub(super) is_browser: bool,
    /// Whether it is a bridge's durable subscription that spans tenants.
    pub(super) is_filtered: bool,
    /// How many of its shards have yet to say that a browse or a pull is over.
    open_ends: usize,
}

impl Placed {
    pub(super) fn watching(shard: ShardId) -> Self {
        Self {
            shards: [shard].into(),
            is_wide: false,
            ack: AckMode::Auto,
            is_browser: true,
            is_filtered: false,
            open_ends: 1,
        }
    }
}

impl Connection<'_> {
    pub(super) fn place(&mut self, placed: Option<Placed>, id: SubscriptionId) {
        _ = match placed {
            Some(placed) => self.subscriptions.insert(id, placed),
            None => self.subscriptions.remove(&id),
        };
        self.waker.subscriptions.store(self.subscriptions.len() as u64, Relaxed);
    }

    fn shards_of(&self, id: SubscriptionId) -> Vec<ShardId> {
        match self.subscriptions.get(&id) {
            Some(placed) if placed.is_wide => (0..self.shards().all().len()).collect(),
            Some(placed) => placed.shards.to_vec(),
            None => Vec::new(),
        }
    }

    /// The shards that hold a part of one of the client's own durable subscriptions.
    fn parts_of(&self, durable: &str) -> Result<Vec<ShardId>> {
        let name = DurableName::new(&self.account, self.client_id.as_deref().ok_or_else(nameless)?, durable);
        let ledger = self.shards().commons.ledger(&self.account);
        Ok([ledger.shards_of(&name), ledger.shards_of(&name.padded())].concat())
    }

    /// On success it takes `receipt` and answers it, so that the answer comes before the first message.
    pub(crate) fn subscribe(&mut self, mut request: Subscribe, receipt: &mut Receipt) -> Result<SubscriptionId> {
        self.last_subscription += 1;
        let (id, shards, is_wide) = (self.last_subscription, self.shards(), request.is_wide());
        if let Some(watched) = self.watched_by(&request) {
            return self.watch(id, watched, receipt).map(|()| id);
        }
        let is_filtered = self.check_wide_durable(&request)?;
        // The parts that it has come first, so that nothing is made for a client that may not take it over.
        let mut parts = request.durable.as_deref().map_or(Ok(Vec::new()), |name| self.parts_of(name))?;
        let _frozen = (is_wide || parts.len() > 1).then(|| shards.freeze());
        let mut wanted: Vec<_> = request.addresses.iter().map(|address| shards.shard_of(address).id).collect();
        if is_wide {
            self.away.get_or_insert_default().has_been_wide = true;
            wanted = (0..shards.all().len()).collect();
        }
        wanted.sort_unstable();
        wanted.dedup();
        parts.sort_unstable();
        parts.dedup();
        wanted.retain(|shard| parts.binary_search(shard).is_err());
        parts.append(&mut wanted);

        let may_sweep = request.addresses.iter().any(|it| it.kind == Kind::Queue && it.is_wildcard());
        let (last, has_receipt) = (parts.last().copied(), receipt.is_some());
        let (mut made, mut outcome) = (0, Ok(()));
        for shard in &parts {
            outcome = self.at(*shard, if may_sweep { Work::Sweeping } else { Work::Routine }, |this, engine| {
                engine.subscribe(this.id, id, &request)?;
                if Some(*shard) == last || !has_receipt {
                    this.conclude(engine, Ok(()), receipt.take());
                } else {
                    // The first marker holds the receipt back until this part is stored. The second holds this part's
                    // messages back until the receipt has been given.
                    this.answers.expect(*shard);
                    (0..2).for_each(|_| engine.reply(this.id, Some(MARKER.into()), Ok(())));
                }
                if request.browse {
                    engine.start_browsing(this.id, id);
                } else if request.wants_retained {
                    engine.begin_replay(Subscriber { client: this.id, id });
                }
                Ok(())
            });
            if outcome.is_err() {
                break;
            }
            (made, request.is_further_part) = (made + 1, true);
        }
        parts.truncate(made);
        parts.iter().filter(|shard| has_receipt && Some(**shard) != last).for_each(|shard| self.answers.expect(*shard));
        let (ack, is_browser, open_ends) = (request.ack, request.browse, parts.len());
        let is_wide = is_wide && !is_browser;
        self.place(Some(Placed { shards: parts.into(), is_wide, ack, is_browser, is_filtered, open_ends }), id);
        outcome.inspect_err(|_| self.unsubscribe(id)).map(|()| id)
    }

    /// Ends a subscription. What an open transaction has acknowledged is kept for that transaction's commit.
    pub(crate) fn unsubscribe(&mut self, subscription: SubscriptionId) {
        self.unsubscribe_after(subscription, u64::MAX);
    }

    /// Ends a subscription whose application has seen no delivery after number `last_seen`.
    pub(crate) fn unsubscribe_after(&mut self, id: SubscriptionId, last_seen: u64) {
        let is_kept = self.unsettled.forget(id, self.transactions.any_acknowledges());
        let _frozen = self.subscriptions.get(&id).is_some_and(|it| it.is_wide).then(|| self.shards().freeze());
        for shard in self.shards_of(id) {
            self.at(shard, Work::Sweeping, |this, engine| match is_kept {
                true => engine.unsubscribe_in_transaction(this.id, id, last_seen),
                false => engine.unsubscribe_after(this.id, id, last_seen),
            });
        }
        if is_kept {
            self.ended_subscriptions.push(id);
        } else {
            self.place(None, id);
        }
    }

    /// Lets go of what ended subscriptions still hold, once no transaction may acknowledge it.
    pub(super) fn release_ended_subscriptions(&mut self) {
        if self.transactions.any_acknowledges() {
            return;
        }
        for id in std::mem::take(&mut self.ended_subscriptions) {
            self.pending.extend(self.shards_of(id).into_iter().map(|shard| (Request::Unsubscribe(shard, id), None)));
            self.unsettled.forget(id, false);
            self.place(None, id);
        }
    }

    /// Ends a subscription everywhere that the broker has ended in one shard, and says whether that is news.
    pub(super) fn follow_ending(&mut self, id: SubscriptionId, why: &Error) -> bool {
        let is_news = self.subscriptions.contains_key(&id);
        self.transactions.doom_readers_of(id, why);
        self.unsettled.forget(id, false);
        self.unsubscribe(id);
        self.waker.notify.notify_one();
        is_news
    }

    /// Notes that a browse or a pull is over in one shard, and says whether it now is in all.
    pub(super) fn is_last_end(&mut self, id: SubscriptionId) -> bool {
        let Some(placed) = self.subscriptions.get_mut(&id) else { return false };
        placed.open_ends = placed.open_ends.saturating_sub(1);
        placed.open_ends == 0
    }

    /// Unlike the other requests here, this one waits for the connection's next turn.
    pub(crate) fn steer(&mut self, id: SubscriptionId, steer: Steer) {
        let shards = self.shards_of(id);
        if let Some(placed) =
            self.subscriptions.get_mut(&id).filter(|it| !it.is_browser && matches!(steer, Steer::Pull))
        {
            placed.open_ends = shards.len();
        }
        self.pending.extend(shards.into_iter().map(|shard| (Request::Steer(shard, id, steer), None)));
    }

    /// Removes one of this client's own durable subscriptions, with its messages.
    pub(crate) fn remove_durable(&mut self, name: &str) -> Result<()> {
        let _frozen = (self.parts_of(name)?.len() > 1).then(|| self.shards().freeze());
        let parts = self.parts_of(name)?;
        if parts.is_empty() {
            return Err(
                ErrorKind::InvalidArgument.because(format!("no durable subscription is named {}", Quoted(name)))
            );
        }
        parts.into_iter().try_for_each(|shard| {
            self.answers.note_unanswered(shard);
            self.at(shard, Work::Sweeping, |this, engine| engine.remove_durable(this.id, name))
        })
    }

    /// Changes a note of the session. Removing one that is named after a durable subscription gives that up.
    pub(crate) fn note_now(&mut self, note: &Note) -> Result<()> {
        self.answers.note_unanswered(self.home.id);
        self.at(self.home.id, Work::Routine, |this, engine| {
            engine.check_note(this.id, note).map(|()| engine.apply_note(this.id, note))
        })
    }

    /// Deletes a queue or a temporary destination with its messages, if the client may. A topic holds none.
    pub(crate) fn delete(&mut self, address: Address) -> Result<()> {
        let deletable =
            self.ask(address, |guard, address, creator| guard.check_delete(&self.caller, address, creator))?;
        let shard = self.shards().shard_of(&deletable).id;
        self.answers.note_unanswered(shard);
        self.at(shard, Work::Sweeping, |this, engine| match deletable.kind {
            Kind::Queue => engine.delete_queue(this.id, &deletable),
            Kind::Topic => Ok(()),
            Kind::TempQueue | Kind::TempTopic => {
                engine.delete_temporary(&deletable);
                Ok(())
            }
        })
    }

    /// Makes a temporary destination, which lasts no longer than this connection. The broker chooses its name.
    pub(crate) fn create_temporary(&mut self, kind: Kind) -> Result<Address> {
        let address = Address::new(kind, &self.ids.advance().to_string()).scoped(self.caller.scope());
        self.at(self.home.id, Work::Routine, |this, engine| engine.create_temporary(this.id, &address))
            .map(|()| address)
    }

    /// Makes a destination that the client has named, if it may. Only a temporary one exists before it is used.
    pub(crate) fn create(&mut self, address: &Address) -> Result<()> {
        self.broker.guard.check_create(&self.caller, address)?;
        if !address.kind.is_temporary() {
            return Ok(());
        }
        if address.unscoped(self.caller.scope()).is_none() {
            return Err(ErrorKind::InvalidArgument.because("the name of a temporary destination must not hold '|'"));
        }
        self.at(self.home.id, Work::Routine, |this, engine| engine.create_temporary(this.id, address))
    }

    /// Starts or stops the events that tell of the temporary destinations in the client's own scope.
    pub(crate) fn watch_temporaries(&mut self, watches: bool) {
        self.at(self.home.id, Work::Routine, |this, engine| engine.watch_temporaries(this.id, watches));
    }
}
