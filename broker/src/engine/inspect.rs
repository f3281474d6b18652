//! Looking inside the broker: its queues and connections, and purging a queue or replaying its dead letters.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use tenantry_core::policy::{ConnectionRow, Inspection, InspectionRequest, Moved, QueueRow, Role};
use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Result};

use super::journal::Owner;
use super::queue::{key, level_of, position_of};
use super::shard::Work;
use super::{ClientId, Engine, QueueId, ShardId, Shards};
use crate::address::{Address, Kind};
use crate::guard::{Caller, Deletable, Guard, Outgoing};
use crate::message::{Message, MessageId};

/// The most rows in one message of an answer.
const PAGE: usize = 200;
/// The work of moving one dead letter, in selector steps. A turn moves a few hundred.
const REPLAY_STEPS: usize = 512;

/// The messages of an answer, each a JSON array of rows. The last array is empty.
pub(crate) type Answer = Vec<String>;

/// A request that has been allowed, and waits for its turn.
pub(super) enum Job {
    Answered(Answer),
    Purge(Deletable),
    Replay(Replay),
}

pub(super) struct Replay {
    name: Deletable,
    queue: QueueId,
    /// The next key to look at.
    cursor: u64,
    /// The replay stops at this position. Later dead letters arrived after the request, and may be replayed messages
    /// that were rejected again.
    end: u64,
    total: u64,
    moved: Moved,
}

/// How far a job has come in one turn.
pub(super) enum Progress {
    Done(Answer),
    /// It goes on in the connection's next turn.
    Yielded,
    /// The connection is woken when the store has read more.
    Waiting,
}

enum Next {
    Letter(u64, Arc<Message>),
    Waiting,
    End,
}

fn answer(rows: &[impl Serialize]) -> Result<Answer> {
    let pages = rows.chunks(PAGE).chain([&[][..]]).map(serde_json::to_string);
    pages.collect::<Result<_, _>>().map_err(|error| ErrorKind::Internal.because(format!("cannot write JSON: {error}")))
}

impl Job {
    /// Checks a request, and gives the shard that must run it, if any must. A list is copied under the locks, and
    /// filtered after they have been released.
    pub(super) fn new(
        request: InspectionRequest<'_>,
        caller: &Caller,
        shards: &Shards,
    ) -> Result<(Self, Option<ShardId>)> {
        let (guard, home) = (&shards.guard, shards.home_of(caller.account()));
        // A tenant keeps no other waiting, unless that shares destinations with it.
        let is_within_reach = |name: &str| caller.role() != Role::Tenant || guard.may_reach(caller, name);
        match request {
            InspectionRequest::Queues => {
                let (may_see, mut queues) = (guard.check_listing(caller, request)?, Vec::new());
                for shard in shards.all().iter().filter(|shard| is_within_reach(&shard.name)) {
                    queues.extend(shards.with(shard, Work::Sweeping, |engine| engine.queue_figures()));
                }
                queues.sort_unstable();
                let visible = queues.into_iter().filter(|(it, _)| may_see(Inspection::List(it.for_policy())));
                let row = |(it, [messages, bytes, consumers]): (Address, [u64; 3])| QueueRow {
                    name: it.name.to_string(),
                    messages,
                    bytes,
                    consumers,
                };
                Ok((Self::Answered(answer(&visible.map(row).collect::<Vec<_>>())?), None))
            }
            InspectionRequest::Connections => {
                let (may_see, mut clients) = (guard.check_listing(caller, request)?, Vec::new());
                for shard in if caller.role() == Role::Tenant { vec![home] } else { shards.all() } {
                    clients.extend(shards.with(&shard, Work::Sweeping, |engine| engine.client_figures()));
                }
                let is_visible = |other: &Caller| match other.principal.as_deref() {
                    Some(other) => may_see(Inspection::Connection(other)),
                    None => caller.role() == Role::Superuser,
                };
                let row = |(other, client_id, subscriptions): (Caller, Option<Box<str>>, _)| ConnectionRow {
                    identity: other.label.to_string(),
                    address: other.remote.to_string(),
                    client_id: client_id.map(Into::into),
                    subscriptions,
                };
                let mut rows: Vec<_> = clients.into_iter().filter(|it| is_visible(&it.0)).map(row).collect();
                rows.sort_unstable_by(|a, b| (&a.identity, &a.address).cmp(&(&b.identity, &b.address)));
                Ok((Self::Answered(answer(&rows)?), None))
            }
            InspectionRequest::Purge(name) => {
                let name = guard.check_purge(caller, request, name)?;
                let shard = shards.shard_of(&name).id;
                Ok((Self::Purge(name), Some(shard)))
            }
            InspectionRequest::Replay(name) => {
                let name = guard.check_purge(caller, request, name)?;
                if !name.for_policy().is_dead_letter_queue() {
                    let message =
                        format!("{} holds no dead letters; give a name that ends in .DLQ", Quoted(&name.name));
                    return Err(ErrorKind::InvalidArgument.because(message));
                }
                let shard = shards.shard_of(&name);
                let (queue, end, total) = shards.with(&shard, Work::Routine, |it| it.extent(&name)).unwrap_or_default();
                let replay = Replay { name, queue, cursor: 0, end, total, moved: Moved::default() };
                Ok((Self::Replay(replay), Some(shard.id)))
            }
        }
    }

    /// Does as much of the job as one turn allows. `ids` are those of the connection's messages.
    pub(super) fn run(
        &mut self,
        engine: &mut Engine,
        guard: &Guard,
        caller: &Caller,
        ids: &mut MessageId,
    ) -> Result<Progress> {
        let client = ids.producer;
        engine.open_client(client)?;
        let replay = match self {
            Self::Answered(answer) => return Ok(Progress::Done(std::mem::take(answer))),
            Self::Purge(name) => {
                let messages = engine.queues.named.get(&name.name).copied().map_or(0, |id| engine.empty_queue(id));
                engine.unschedule(|message| message.envelope.destination == **name);
                engine.await_commit(client);
                return answer(&[Moved { messages, ..Moved::default() }]).map(Progress::Done);
            }
            Self::Replay(replay) => replay,
        };
        while engine.may_publish(client) {
            let (key, letter) = match engine.next_dead_letter(client, replay) {
                Next::Letter(key, letter) => (key, letter),
                Next::Waiting => return Ok(Progress::Waiting),
                Next::End => {
                    let Moved { messages, reason, .. } = std::mem::take(&mut replay.moved);
                    let left = replay.total.saturating_sub(messages);
                    let reason =
                        reason.or((left > 0).then(|| "a consumer has taken them, or they have expired".into()));
                    return answer(&[Moved { messages, left, reason }]).map(Progress::Done);
                }
            };
            let checked = guard.check_replay(caller, &replay.name, &letter, ids.advance());
            match checked.and_then(|message| engine.replay(client, replay.queue, key, message)) {
                Ok(()) => replay.moved.messages += 1,
                Err(why) => _ = replay.moved.reason.get_or_insert_with(|| why.to_string()),
            }
        }
        Ok(Progress::Yielded)
    }
}

impl Engine {
    /// Each named queue, with its messages, bytes and consumers.
    fn queue_figures(&self) -> Vec<(Address, [u64; 3])> {
        let figures = |(name, id): (&Arc<str>, &QueueId)| {
            let queue = self.queues.get(id)?;
            let address = Address { kind: Kind::Queue, name: name.clone() };
            Some((address, [queue.backlog.messages, queue.backlog.bytes, queue.consumers.len() as u64]))
        };
        self.queues.named.iter().filter_map(figures).collect()
    }

    /// Each open client, with its client id and the number of its subscriptions.
    fn client_figures(&self) -> Vec<(Caller, Option<Box<str>>, u64)> {
        let figures = |id| {
            let client = self.clients.get(&id).filter(|client| client.is_home && !client.closed)?;
            Some((client.caller.clone()?, client.name.clone(), client.outbox.waker.subscriptions.load(Relaxed)))
        };
        self.clients.ids().into_iter().filter_map(figures).collect()
    }

    /// A named queue's id, its next position and the number of its messages.
    fn extent(&self, name: &Address) -> Option<(QueueId, u64, u64)> {
        let id = *self.queues.named.get(&name.name)?;
        self.queues.get(&id).map(|queue| (id, queue.backlog.next_position, queue.backlog.messages))
    }

    fn next_dead_letter(&mut self, client: ClientId, replay: &mut Replay) -> Next {
        self.steps += REPLAY_STEPS;
        let Some(queue) = self.queues.get_mut(&replay.queue) else { return Next::End };
        let on_disk = queue.first_on_disk();
        while let Some((&next, entry)) = queue.ready.range(replay.cursor..).next().filter(|(key, _)| **key < on_disk) {
            if position_of(next) >= replay.end {
                replay.cursor = key(level_of(next) + 1, 0);
                continue;
            }
            replay.cursor = next + 1;
            if !entry.message.has_expired(self.now) {
                return Next::Letter(next, entry.message.clone());
            }
        }
        if !queue.loading && queue.writing == 0 {
            let is_needed = on_disk != u64::MAX && position_of(on_disk) < replay.end;
            let load = is_needed.then(|| queue.refill(replay.queue, &mut self.accounts[queue.account], true));
            let Some(load) = load.flatten() else { return Next::End };
            self.journal.open.loads.push(load);
        } else if !queue.loading && replay.moved.messages + queue.ready.len() as u64 >= replay.total {
            return Next::End;
        }
        self.await_commit(client);
        Next::Waiting
    }

    /// Sends `message` and removes the dead letter at `key`, in one commit.
    fn replay(&mut self, client: ClientId, id: QueueId, key: u64, message: Outgoing) -> Result<()> {
        // A move to a queue takes no more room than before, so it is allowed to a tenant that is at its limit.
        let role =
            if message.envelope.destination.kind.is_queue() { Role::Local } else { self.open_client(client)?.role() };
        let account = self.open_client(client)?.account;
        if self.holds(&message.envelope.destination) {
            let plan = self.plan(client, role, [&*message])?;
            self.carry_out(Owner::Client(client), account, plan);
        } else {
            let owner = self.owner_account(&message.envelope.destination, "");
            self.check_shelf_space(owner, Role::Local, message.size())?;
            self.owned_by(Owner::Client(client), |engine| engine.schedule(owner, Arc::clone(&message), account));
        }
        let entry = self.queues.get_mut(&id).and_then(|queue| queue.remove(key, &mut self.accounts[queue.account]));
        self.owned_by(Owner::Client(client), |engine| {
            if entry.is_some_and(|entry| engine.discard(id, key, entry)) {
                engine.await_commit(client);
            }
        });
        Ok(())
    }
}
