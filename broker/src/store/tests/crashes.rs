//! The real store under a random load on the simulated disk, checked against a model after every crash.
//!
//! `STORE_SEED=N` replays one seed, and `STORE_CRASHES=N` sets how many crash points the run has.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use super::disk::{Failure, SimulatedDisk, Sync};
use super::states::{all_kinds, any_definition, any_message, kind_of_definition, kinds_of_message};
use super::{Contents, SEGMENT, contents, message, open};
use crate::engine::{Definition, Owner, QueueId};
use crate::message::Message;
use crate::store::Store;
use crate::store::write::Change;

const CRASHES_PER_SEED: u64 = 50;

enum Step {
    Define(QueueId, Box<Definition>),
    Drop(QueueId),
    Put(QueueId, u64, Arc<Message>, Option<(QueueId, u64)>),
    Remove(QueueId, u64),
    Withdraw(QueueId, u64),
}

/// Changes that must be stored together or not at all.
struct Transaction(Owner, Vec<Step>);

impl Transaction {
    fn changes(&self) -> impl Iterator<Item = (Owner, Change<'_>)> {
        self.1.iter().map(|step| match step {
            Step::Define(queue, definition) => (self.0, Change::Define(*queue, definition)),
            Step::Drop(queue) => (self.0, Change::Drop(*queue)),
            Step::Put(queue, key, message, source) => {
                (self.0, Change::Put { queue: *queue, key: *key, message, source: *source })
            }
            Step::Remove(queue, key) => (self.0, Change::Remove(*queue, *key)),
            Step::Withdraw(queue, key) => (self.0, Change::Withdraw(*queue, *key)),
        })
    }

    fn apply(&self, model: &mut Contents) {
        for step in &self.1 {
            match step {
                Step::Define(queue, _) => _ = model.entry(*queue).or_default(),
                Step::Drop(queue) => _ = model.remove(queue),
                Step::Put(queue, key, message, _) => {
                    _ = model.get_mut(queue).map(|it| it.insert(*key, message.clone()))
                }
                Step::Remove(queue, key) | Step::Withdraw(queue, key) => {
                    _ = model.get_mut(queue).map(|it| it.remove(key))
                }
            }
        }
    }

    /// The messages that it takes from JMS producers. A dead letter is not one, though it keeps its original's id.
    fn jms_messages(&self) -> impl Iterator<Item = (u64, Arc<Message>)> {
        self.1.iter().filter_map(|step| match step {
            Step::Put(_, _, message, None) if message.sender_id.is_some() => Some((message.sequence, message.clone())),
            _ => None,
        })
    }

    /// Whether any of it shows in what a crash has left.
    fn shows_in(&self, found: &Contents, before: &Contents) -> bool {
        self.1.iter().any(|step| match step {
            Step::Define(queue, _) => found.contains_key(queue),
            Step::Drop(queue) => !found.contains_key(queue),
            Step::Put(queue, key, ..) => found.get(queue).is_some_and(|it| it.contains_key(key)),
            Step::Remove(queue, key) | Step::Withdraw(queue, key) => {
                before[queue].get(key).is_some_and(|it| it.persistent)
                    && !found.get(queue).is_some_and(|it| it.contains_key(key))
            }
        })
    }
}

struct Simulation {
    disk: SimulatedDisk,
    rng: fastrand::Rng,
    /// What has been acknowledged.
    model: Contents,
    /// Each queue's acknowledged definition, as JSON, and those that were tried since. The store keeps a refused one,
    /// and writes it with the next message.
    definitions: BTreeMap<QueueId, Vec<Vec<u8>>>,
    /// The batch whose outcome is not known.
    in_doubt: Vec<Transaction>,
    /// The JMS messages since the last start-up that were refused, or that a crash took before their receipt.
    unstored: BTreeMap<u64, Arc<Message>>,
    next_queue: QueueId,
    sequence: u64,
    is_filling: bool,
}

impl Simulation {
    fn new(seed: u64, skipped: Option<Sync>) -> Self {
        let (disk, mut rng) = (SimulatedDisk::new(seed), fastrand::Rng::with_seed(seed));
        drop(Store::open_on(disk.shared(), SEGMENT).unwrap());
        let mut state = disk.state();
        state.skipped = skipped;
        state.capacity = seed.is_multiple_of(2).then(|| rng.usize(3..8) * SEGMENT as usize);
        state.file_limit = seed.is_multiple_of(5).then_some(SEGMENT * 2);
        drop(state);
        let (model, definitions, in_doubt, unstored) = Default::default();
        Self { disk, rng, model, definitions, in_doubt, unstored, next_queue: 1, sequence: 0, is_filling: true }
    }

    fn any_queue(&mut self) -> Option<QueueId> {
        self.rng.choice(self.model.keys()).copied()
    }

    fn send(&mut self, steps: &mut Vec<Step>) {
        self.sequence += 1;
        let size = if self.rng.u8(..40) == 0 { self.rng.usize(..3 * SEGMENT as usize) } else { self.rng.usize(..64) };
        let plain = Message { persistent: self.rng.u8(..10) > 0, ..message(self.sequence, size) };
        let sent = if self.rng.bool() { any_message(plain, &mut self.rng) } else { plain };
        let (mut sent, key) = (Arc::new(sent), self.rng.u64(..2) << 56 | self.sequence);
        let mut queues: Vec<_> = (0..self.rng.usize(1..4)).filter_map(|_| self.any_queue()).collect();
        queues.sort_unstable();
        queues.dedup();
        for queue in queues {
            steps.push(Step::Put(queue, key, sent.clone(), None));
            if self.rng.bool() {
                sent = Arc::new(Message { timestamp: queue, ..Message::clone(&sent) });
            }
        }
    }

    /// A stored message that no other change of this batch removes. It is mostly the oldest of its queue.
    fn take(&mut self, taken: &mut Vec<(QueueId, u64)>) -> Option<(QueueId, u64)> {
        let queue = self.any_queue()?;
        let skip = if self.rng.bool() { 0 } else { self.rng.usize(..=self.model[&queue].len()) };
        let key = *self.model[&queue].keys().filter(|key| !taken.contains(&(queue, **key))).nth(skip)?;
        taken.push((queue, key));
        Some((queue, key))
    }

    /// Changes as a shelf makes them. They withdraw a stored message, some that they have just put, and at times one
    /// that was never stored.
    fn reshelve(&mut self, steps: &mut Vec<Step>, taken: &mut Vec<(QueueId, u64)>) {
        steps.extend(self.take(taken).map(|(queue, key)| Step::Withdraw(queue, key)));
        for _ in 0..self.rng.usize(..4) {
            self.send(steps);
            if let Some(Step::Put(queue, key, ..)) = self.rng.choice(steps.iter()) {
                steps.push(Step::Withdraw(*queue, *key));
            }
        }
        steps.extend(self.any_queue().filter(|_| self.rng.u8(..4) == 0).map(|queue| Step::Withdraw(queue, 0)));
    }

    /// Records the definitions in the batch that the store has `acknowledged`, or else is about to be given.
    fn note_definitions(&mut self, acknowledged: bool) {
        for step in self.in_doubt.iter().flat_map(|it| &it.1) {
            if let Step::Define(queue, definition) = step {
                let possible = self.definitions.entry(*queue).or_default();
                possible.retain(|_| !acknowledged);
                possible.push(serde_json::to_vec(definition).unwrap());
            }
        }
    }

    fn verify_definitions(&mut self, store: &Store) -> Result<(), String> {
        for (id, queue) in &store.index.queues {
            let (found, possible) =
                (queue.definition.as_deref().unwrap_or_default(), self.definitions.entry(*id).or_default());
            possible.retain(|json| json == found);
            if possible.is_empty() {
                return Err(format!("queue {id} has the outdated definition {}", String::from_utf8_lossy(found)));
            }
        }
        Ok(())
    }

    /// A JMS client sends a message again if it saw no receipt. The broker must take that for a repeat if it holds the
    /// message, and must not if it never stored it, or it would confirm a message that it has lost.
    fn verify_resends(&mut self, store: &mut Store) -> Result<(), String> {
        let accepted = store.accepted.entry("acme".into()).or_default();
        let mut held = self.model.values().flat_map(BTreeMap::values).filter(|it| it.sender_id.is_some());
        if let Some(message) = held.find(|message| accepted.insert(message)) {
            return Err(format!("message {} would be stored twice if it were sent again", message.sequence));
        }
        match std::mem::take(&mut self.unstored).values().find(|message| !accepted.insert(message)) {
            Some(message) => Err(format!("message {} is not stored, and would pass for a repeat", message.sequence)),
            None => Ok(()),
        }
    }

    fn batch(&mut self) -> Vec<Transaction> {
        self.is_filling ^= self.rng.u8(..60) == 0;
        let (mut batch, mut taken) = (Vec::new(), Vec::new());
        for client in 0..self.rng.u64(1..5) {
            let (mut owner, mut steps) = (Owner::Client(client), Vec::new());
            match self.rng.u8(..100) {
                0..20 if self.model.len() < 4 => {
                    self.next_queue += 1;
                    steps.push(Step::Define(self.next_queue, any_definition(&mut self.rng).into()));
                }
                20 => (owner, steps) = (Owner::Nobody, self.any_queue().map(Step::Drop).into_iter().collect()),
                21..30 => {
                    if let (Some((from, key)), Some(to)) = (self.take(&mut taken), self.any_queue()) {
                        self.sequence += 1;
                        let letter = Message { sequence: self.sequence, ..Message::clone(&self.model[&from][&key]) };
                        steps.push(Step::Put(to, self.sequence, letter.into(), Some((from, key))));
                        steps.push(Step::Remove(from, key));
                    }
                }
                30..40 => self.reshelve(&mut steps, &mut taken),
                chance if (chance < 85) == self.is_filling => {
                    (0..self.rng.usize(1..4)).for_each(|_| self.send(&mut steps));
                    let acknowledged = self.rng.bool().then(|| self.take(&mut taken)).flatten();
                    steps.extend(acknowledged.map(|(queue, key)| Step::Remove(queue, key)));
                }
                _ => {
                    for _ in 0..self.rng.usize(..10) {
                        let removal = self.take(&mut taken).map(|(queue, key)| Step::Remove(queue, key));
                        batch.push(Transaction(Owner::Nobody, removal.into_iter().collect()));
                    }
                }
            }
            batch.push(Transaction(owner, steps));
        }
        if let Some(queue) = self.any_queue().filter(|_| self.rng.u8(..10) == 0) {
            batch.push(Transaction(Owner::Broker, vec![Step::Define(queue, any_definition(&mut self.rng).into())]));
        }
        // A dropped queue would hide whether a transaction that touches it was stored.
        match batch.iter().position(|it| matches!(it.1[..], [Step::Drop(_)])) {
            Some(at) => vec![batch.swap_remove(at)],
            None => batch,
        }
    }

    /// Runs the store until the disk makes it stop.
    fn serve(&mut self, store: &mut Store) -> io::Result<Result<(), String>> {
        for round in 0..400 {
            self.in_doubt = self.batch();
            self.note_definitions(false);
            let refused = store.write(&self.in_doubt.iter().flat_map(Transaction::changes).collect::<Vec<_>>())?;
            let refused = self.in_doubt.extract_if(.., |it| refused.contains(&it.0));
            refused.for_each(|transaction| self.unstored.extend(transaction.jms_messages()));
            self.note_definitions(true);
            self.in_doubt.drain(..).for_each(|transaction| transaction.apply(&mut self.model));
            match self.rng.u8(..40) {
                0..20 => _ = store.keep_up()?,
                20..24 => store.look_for_room()?,
                24..26 => store.log.sync_mark()?,
                26 => store.erase()?,
                _ => {}
            }
            // The store carries on after a full disk, so the simulation ends that life itself, a little later.
            let is_last = self.disk.state().happened.is_some() && self.rng.u8(..8) == 0;
            if is_last || round % 50 == 49 {
                // A queue whose definition was refused is known to the store, and has no messages.
                let mut found = contents(store)?;
                found.retain(|queue, messages| self.model.contains_key(queue) || !messages.is_empty());
                if found != self.model {
                    return Ok(Err("the running store differs from what it acknowledged".into()));
                }
            }
            if is_last {
                break;
            }
        }
        Ok(Ok(()))
    }

    fn verify(&mut self, found: Contents) -> Result<(), String> {
        let (stored, lost): (Vec<_>, Vec<_>) = self.in_doubt.drain(..).partition(|it| it.shows_in(&found, &self.model));
        self.unstored.extend(lost.iter().flat_map(Transaction::jms_messages));
        stored.iter().for_each(|transaction| transaction.apply(&mut self.model));
        self.model.values_mut().for_each(|messages| messages.retain(|_, message| message.persistent));
        let keys = |contents: &Contents| -> BTreeMap<_, Vec<_>> {
            contents.iter().map(|(queue, messages)| (*queue, messages.keys().copied().collect())).collect()
        };
        if found == self.model { Ok(()) } else { Err(format!("found {:?}, not {:?}", keys(&found), keys(&self.model))) }
    }

    /// One life of the process, from start-up to a failure.
    fn live(&mut self, failure: Option<Failure>) -> Result<(), String> {
        let most = [12, 60, 300][self.rng.usize(..3)];
        self.disk.state().planned = failure.map(|failure| (self.rng.u64(..most), failure));
        let outcome = Store::open_on(self.disk.shared(), SEGMENT).and_then(|mut store| {
            let verdict = self.verify(contents(&mut store)?).and_then(|()| self.verify_definitions(&store));
            let verdict = verdict.and_then(|()| self.verify_resends(&mut store));
            self.next_queue = store.index.last_queue;
            Ok(if verdict.is_ok() && failure.is_some() { self.serve(&mut store)? } else { verdict })
        });
        match outcome {
            Ok(verdict) => verdict,
            Err(crate::store::error::Fault::Io(_)) if self.disk.state().happened.is_some() => Ok(()),
            Err(fault) => Err(format!("the store stopped with no failure of the disk: {fault:?}")),
        }
    }

    fn run(&mut self) -> Result<(), String> {
        let mut crashes = 0;
        while crashes < CRASHES_PER_SEED {
            let failure = [Failure::Crash, Failure::Crash, Failure::Io, Failure::Full][self.rng.usize(..4)];
            self.live(Some(failure))?;
            crashes += u64::from(self.disk.state().happened.is_some());
            self.disk.restart(self.rng.u8(..4) > 0);
        }
        self.live(None)
    }
}

#[test]
fn what_is_acknowledged_survives_every_crash() {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let all = 0..setting("STORE_CRASHES").unwrap_or(500).div_ceil(CRASHES_PER_SEED);
    for seed in setting("STORE_SEED").map_or(all, |seed| seed..seed + 1) {
        if let Err(why) = Simulation::new(seed, None).run() {
            panic!("with STORE_SEED={seed}, {why}");
        }
    }
}

#[test]
fn every_protocols_state_is_among_what_comes_back_from_a_crash() {
    let mut missing: BTreeSet<_> = all_kinds().collect();
    for seed in 0..100 {
        let mut simulation = Simulation::new(seed, None);
        simulation.run().unwrap();
        for (queue, messages) in &simulation.model {
            let definition = serde_json::from_slice(&simulation.definitions[queue][0]).unwrap();
            missing.remove(kind_of_definition(&definition));
            messages.values().flat_map(|message| kinds_of_message(message)).for_each(|kind| _ = missing.remove(&kind));
        }
        if missing.is_empty() {
            return;
        }
    }
    panic!("the simulation never recovers {missing:?}");
}

#[test]
fn the_simulation_fails_when_any_one_kind_of_sync_is_left_out() {
    for skipped in [Sync::Append, Sync::NewSegment, Sync::Draft, Sync::BeforeRename, Sync::AfterRename] {
        let failing = (0..200).find(|seed| Simulation::new(*seed, Some(skipped)).run().is_err());
        assert_eq!(failing.map(|seed| Simulation::new(seed, None).run()), Some(Ok(())), "{skipped:?}");
    }
}

#[test]
fn a_seed_replays() {
    let outcome = || (0..200).find_map(|seed| Some((seed, Simulation::new(seed, Some(Sync::Append)).run().err()?)));
    assert_eq!(outcome().unwrap(), outcome().unwrap());
}

#[test]
fn bytes_that_a_failed_sync_left_in_the_cache_are_not_trusted_until_they_are_written_again() {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    store.send(1..2, 0..1, 8);
    disk.state().planned = Some((1, Failure::Io));
    let message = &Arc::new(message(1, 8));
    assert!(store.commit(&[Change::Put { queue: 1, key: 1, message, source: None }]).is_err());
    for step in 0..4 {
        let disk = disk.duplicate();
        disk.restart(false);
        disk.state().planned = Some((step, Failure::Full));
        let mut store = open(&disk);
        store.log.sync_mark().unwrap();
        disk.restart(true);
        assert_eq!(open(&disk).keys(1), [0, 1]);
    }
}
