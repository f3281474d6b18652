//! A node's state, and the three steps that change it: reload the files, poll the bundle, renew the leaf.

use std::fmt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arc_swap::{ArcSwap, ArcSwapOption, Guard};
use tenantry_core::ca::{self, BACKDATE};
use tenantry_core::text::timestamp;
use tenantry_core::{Bundle, Cause, Error, ErrorKind, Fingerprint, Leaf, Result, statement};

use crate::client::{Client, Endpoint};
use crate::directory::{Directory, NEXT_KEY, Stamp, own_record};
use crate::handback::hand_back;
use crate::home::Home;
use crate::policies::Journal;
use crate::wire::{self, Enforcement, Issued, Poll, Position, Renew};
use crate::{Snapshot, enrol, fork, groups, keeper, log, now, now_millis};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Renewal {
    IfDue,
    Now,
    Rekey,
}

pub(crate) struct Shared {
    pub(crate) directory: Directory,
    pub(crate) read_only: bool,
    threaded: bool,
    stopped: AtomicBool,
    /// What the broker in this process has said that it enforces.
    pub(crate) enforces: ArcSwapOption<Enforcement>,
    /// The policy cursor that it has acted on. Until it names one, whatever has been fetched counts.
    pub(crate) enforced: AtomicU64,
    pub(crate) groups: groups::State,
    home: ArcSwap<Home>,
    snapshot: ArcSwap<Snapshot>,
    process: ArcSwap<Process>,
}

/// The state of one process. A forked child makes its own, because a thread of the parent may have held the lock.
#[derive(Default)]
struct Process {
    epoch: u64,
    /// This lock is held for every change of the snapshot, and never across a request.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    identity_stamps: [Stamp; 4],
    bundle_stamp: Stamp,
    /// Whether the bundle in memory is ahead of the file.
    unsaved: bool,
    journal: Journal,
    damage: Option<Error>,
    polled: Option<Result<()>>,
    renewal: Option<Error>,
}

impl Process {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    pub(crate) fn open(path: &Path, threaded: bool) -> Result<Arc<Self>> {
        let directory = Directory::new(path)?;
        let (identity_stamps, bundle_stamp) = (directory.identity_stamps(), directory.bundle_stamp());
        let (credential, home) = (directory.credential()?, directory.home()?);
        let (bundle, retired_keys, mut journal) =
            (directory.bundle(&home)?, directory.retired_keys()?, Journal::default());
        let bundle = journal.read_into(directory.path(), &bundle)?.unwrap_or(bundle).into();
        let state = Mutex::new(State { identity_stamps, bundle_stamp, journal, ..State::default() });
        let shared = Arc::new(Self {
            read_only: directory.is_read_only(),
            directory,
            threaded,
            stopped: false.into(),
            enforces: ArcSwapOption::empty(),
            enforced: u64::MAX.into(),
            groups: groups::State::default(),
            home: ArcSwap::from_pointee(home),
            snapshot: ArcSwap::from_pointee(Snapshot { credential, bundle, retired_keys, generation: 1 }),
            process: ArcSwap::from_pointee(Process { epoch: fork::epoch(), state }),
        });
        if threaded {
            keeper::spawn(shared.clone())?;
        }
        Ok(shared)
    }

    /// This process's locks. The first call in a forked child catches up with the files and starts a thread.
    fn process(self: &Arc<Self>) -> Guard<Arc<Process>> {
        let (current, epoch) = (self.process.load(), fork::epoch());
        if current.epoch == epoch {
            return current;
        }
        let replaced = self.process.compare_and_swap(&current, Arc::new(Process { epoch, ..Process::default() }));
        if Arc::ptr_eq(&replaced, &current) {
            // Another thread of the parent may have been half-way through changing it, so it is never dropped.
            std::mem::forget(Guard::into_inner(replaced));
            self.reload();
            if self.threaded
                && let Err(error) = keeper::spawn(self.clone())
            {
                self.note_poll(Err(error));
            }
        }
        self.process.load()
    }

    pub(crate) fn snapshot(self: &Arc<Self>) -> Arc<Snapshot> {
        self.process();
        self.snapshot.load_full()
    }

    /// Where the region is dialled, in order. There is at least one.
    pub(crate) fn endpoints(&self) -> Vec<Endpoint> {
        let snapshot = self.snapshot.load();
        self.home.load().endpoints(&snapshot.bundle, snapshot.credential.leaf().uid())
    }

    pub(crate) fn client(&self) -> Result<Client> {
        Client::any_of(self.endpoints())
    }

    /// Notes in `node.json` that the region has answered at this endpoint.
    pub(crate) fn move_to(self: &Arc<Self>, answered: &Endpoint) -> Result<()> {
        let _lock = self.directory.lock()?;
        let home = self.directory.home()?;
        if home.endpoint.key == answered.key {
            self.directory.write_home(&home.moved_to(answered, &self.snapshot().bundle))?;
            self.reload();
        }
        Ok(())
    }

    /// What the broker in this process enforces, and the highest policy cursor that it has acted on.
    pub(crate) fn enforcement(&self) -> Option<(Enforcement, u64)> {
        self.enforces.load().as_deref().map(|enforces| (*enforces, self.enforced.load(SeqCst)))
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, SeqCst);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(SeqCst)
    }

    /// Changes the snapshot and the state together. A snapshot that differs gets the next generation.
    fn change<T>(self: &Arc<Self>, edit: impl FnOnce(&mut Snapshot, &mut State) -> T) -> T {
        let process = self.process();
        let mut state = process.lock();
        let old = self.snapshot.load_full();
        let mut new = Snapshot::clone(&old);
        let outcome = edit(&mut new, &mut state);
        if new.credential.leaf() != old.credential.leaf()
            || new.retired_keys.len() != old.retired_keys.len()
            || !(Arc::ptr_eq(&new.bundle, &old.bundle) || new.bundle == old.bundle)
        {
            new.generation += 1;
            self.snapshot.store(Arc::new(new));
        }
        outcome
    }

    /// Takes up what other processes wrote. While the files are damaged or half swapped, the last good ones serve.
    pub(crate) fn reload(self: &Arc<Self>) {
        let news = self.change(|snapshot, state| {
            let damage = self.read_changes(snapshot, state).err();
            let news = damage.clone().filter(|damage| state.damage.as_ref() != Some(damage));
            state.damage = damage;
            news
        });
        news.inspect(|damage| log::warn(&format!("keeping the last good identity: {damage}")));
    }

    fn read_changes(&self, snapshot: &mut Snapshot, state: &mut State) -> Result<()> {
        let (identity_stamps, bundle_stamp) = (self.directory.identity_stamps(), self.directory.bundle_stamp());
        let mut identity = Ok(());
        if identity_stamps != state.identity_stamps {
            identity = self.read_identity(snapshot).map(|()| state.identity_stamps = identity_stamps);
        }
        if bundle_stamp != state.bundle_stamp {
            let stored = self.directory.bundle(&self.home.load())?;
            let is_same_region = stored.key() == snapshot.bundle.key();
            state.unsaved = is_same_region && snapshot.bundle.is_later_than(&stored);
            if !is_same_region {
                // The policies are read before the bundle is taken, so that it never serves without them.
                let mut journal = Journal::default();
                snapshot.bundle = journal.read_into(self.directory.path(), &stored)?.unwrap_or(stored).into();
                state.journal = journal;
            } else if !state.unsaved {
                snapshot.bundle = stored.latest(Bundle::clone(&snapshot.bundle)).into();
            }
            state.bundle_stamp = bundle_stamp;
        }
        if let Some(bundle) = state.journal.read_into(self.directory.path(), &snapshot.bundle)? {
            snapshot.bundle = bundle.into();
        }
        identity
    }

    fn read_identity(&self, snapshot: &mut Snapshot) -> Result<()> {
        let (credential, home) = (self.directory.credential()?, self.directory.home()?);
        snapshot.retired_keys = self.directory.retired_keys()?;
        snapshot.credential = credential;
        self.home.store(home.into());
        Ok(())
    }

    /// Whether the bundle or the policies in memory are ahead of their files.
    fn is_unsaved(self: &Arc<Self>) -> bool {
        self.change(|snapshot, state| state.unsaved || state.journal.is_behind(&snapshot.bundle))
    }

    /// Writes the policies and the bundle, where their files are behind. The caller holds the directory's lock.
    ///
    /// The policies go first, because a bundle that says that the node has some admits no tenant without them.
    fn save(self: &Arc<Self>) -> Result<()> {
        self.reload();
        let (journal, bundle) = self.change(|snapshot, state| (state.journal.clone(), snapshot.bundle.clone()));
        let policies = journal.is_behind(&bundle).then(|| journal.write(self.directory.path(), &bundle)).transpose();
        let policies = policies.map(|written| written.map(|journal| self.change(|_, state| state.journal = journal)));
        // A revocation is stored even if the policies could not be.
        self.save_bundle().and(policies.map(drop))
    }

    fn save_bundle(self: &Arc<Self>) -> Result<()> {
        let Some(bundle) = self.change(|snapshot, state| state.unsaved.then(|| snapshot.bundle.clone())) else {
            return Ok(());
        };
        self.directory.write_bundle(&bundle)?;
        self.change(|snapshot, state| {
            state.bundle_stamp = self.directory.bundle_stamp();
            state.unsaved = !Arc::ptr_eq(&snapshot.bundle, &bundle);
        });
        Ok(())
    }

    /// Takes what is new in `bundle`. Another thread or process may have brought a later one, or another region's.
    fn advance(self: &Arc<Self>, bundle: Bundle) {
        self.change(|snapshot, state| {
            let old = &snapshot.bundle;
            if bundle.key() == old.key() {
                let has_first_policies = bundle.policies().were_received() && !old.policies().were_received();
                state.unsaved |= bundle.is_later_than(old) || has_first_policies;
                snapshot.bundle = old.latest(bundle).into();
            }
        });
    }

    /// Runs `exchange` with what the node says of itself, and again if the region or the reply calls for that.
    ///
    /// A region that was restored from backup first asks for what it has lost. A record that came as changes and does
    /// not fit is asked for whole.
    fn ask<T>(client: &Client, snapshot: &Snapshot, exchange: impl Fn(Position) -> Result<T>) -> Result<T> {
        let mut position = Position { patches: true, ..position(&snapshot.bundle) };
        loop {
            match exchange(position) {
                Err(error) if position.patches && matches!(error.cause(), Some(Cause::Update(_))) => {
                    position.patches = false
                }
                Err(error) if !position.handed_back && error.kind() == ErrorKind::Replayed => {
                    hand_back(client, snapshot)?;
                    position.handed_back = true;
                }
                outcome => return outcome,
            }
        }
    }

    /// Fetches the bundle's changes, and says whether there were any.
    pub(crate) fn poll(self: &Arc<Self>, client: &Client, wait: u64) -> Result<bool> {
        let snapshot = self.snapshot();
        let fetched = snapshot.bundle.policies().cursor();
        let enforces = self.enforcement().map(|(enforces, cursor)| (enforces, cursor.min(fetched)));
        let updated = Self::ask(client, &snapshot, |position| {
            let poll = Poll { enforces, ..poll_from(&snapshot.bundle, wait, position) };
            let reply = client.post("/v1/bundle", &statement::sign(&poll, &snapshot.credential)?, wait)?;
            (!reply.is_empty()).then(|| enrol::apply(&snapshot.bundle, &reply)).transpose()
        })?;
        // The bundle changes in memory first, so that a revocation neither waits for a lock nor fails with the disk.
        let has_changed = updated.map(|bundle| self.advance(bundle)).is_some();
        if self.read_only || self.is_stopped() {
            return Ok(has_changed);
        }
        if self.is_unsaved() {
            let _lock = self.directory.lock()?;
            self.save()?;
        }
        if self.home.load().should_move_to(client.endpoint(), &self.snapshot().bundle) {
            self.move_to(client.endpoint())?;
        }
        Ok(has_changed)
    }

    /// Whether the leaf is past its half-life by the wall clock, or a rekey was left unfinished.
    pub(crate) fn is_due(self: &Arc<Self>) -> bool {
        now_millis() >= renewal_time(self.snapshot().credential.leaf()) || self.directory.has(NEXT_KEY)
    }

    /// Whether a renewal is due, or needed because the leaf's CA is no longer trusted or its key is out of place.
    pub(crate) fn needs_renewal(self: &Arc<Self>) -> bool {
        let snapshot = self.snapshot();
        let leaf = snapshot.credential.leaf();
        self.is_due()
            || self.directory.certified_pending_key(leaf).is_some()
            || check_own_leaf(&snapshot).is_err_and(|error| error.kind() == ErrorKind::Untrusted)
    }

    pub(crate) fn renew(self: &Arc<Self>, client: &Client, renewal: Renewal) -> Result<()> {
        let _lock = self.directory.lock()?;
        self.reload();
        let snapshot = self.snapshot();
        let current = &snapshot.credential;
        self.directory.promote_key(current.leaf())?;
        if renewal == Renewal::IfDue && !self.needs_renewal() {
            return Ok(());
        }

        let rekey = renewal == Renewal::Rekey || self.directory.has(NEXT_KEY);
        let key = if rekey { self.directory.pending_key(NEXT_KEY)? } else { current.key().clone() };
        let csr = rekey.then(|| ca::request(&key)).transpose()?;
        let jwt = self.home.load().jwt()?;
        let (issued, bundle) = Self::ask(client, &snapshot, |position| {
            let request =
                statement::sign(&Renew { iat: now(), csr: csr.clone(), jwt: jwt.clone(), position }, current)?;
            let reply = if jwt.is_some() {
                client.post_secret("/v1/renew", &request)
            } else {
                client.post("/v1/renew", &request, 0)
            };
            let issued: Issued = wire::from_json("the region's reply", reply?)?;
            enrol::accept(&issued, &snapshot.bundle, &key).map(|bundle| (issued, bundle))
        })?;
        self.advance(bundle);
        self.save()?;
        self.directory.install(&issued, Some(current), &self.snapshot().bundle)?;
        self.change(|_, state| state.identity_stamps = Default::default());
        self.reload();
        let (identity, end) = (issued.leaf.identity(), timestamp(issued.leaf.validity().not_after));
        log::info(&format!("{} {identity} until {end}", if rekey { "rekeyed" } else { "renewed" }));
        Ok(())
    }

    /// Reloads the files, renews the leaf as `renewal` asks, and polls the bundle, all on the calling thread.
    pub(crate) fn round(self: &Arc<Self>, renewal: Renewal) -> Result<()> {
        self.reload();
        if self.read_only {
            if renewal != Renewal::IfDue {
                let path = self.directory.path().display();
                return Err(ErrorKind::Io.because(format!("{path} is read-only; renew it where it is written")));
            }
            return self.health();
        }
        let client = self.client()?;
        let renew = |renewal| self.renew(&client, renewal).inspect(|()| self.note_renewal(Ok(())));
        if renewal != Renewal::IfDue || self.needs_renewal() {
            renew(renewal)?;
        }
        let polled = self.catch_up(&client);
        self.process().lock().polled = Some(polled.clone());
        polled?;
        self.prefetch_group_keys(&client);
        if self.needs_renewal() && check_own_leaf(&self.snapshot()).is_err() {
            renew(Renewal::IfDue)?;
        }
        self.process().lock().damage.clone().map_or_else(|| check_own_leaf(&self.snapshot()), Err)
    }

    /// Polls until the policies are complete, and then once more, which tells the region that the changes have arrived.
    fn catch_up(self: &Arc<Self>, client: &Client) -> Result<()> {
        let has_more = |bundle: &Bundle| bundle.policies().cursor() < bundle.policies().head();
        while self.poll(client, 0)? {
            if !has_more(&self.snapshot().bundle) {
                return self.poll(client, 0).map(drop);
            }
        }
        Ok(())
    }

    pub(crate) fn note_poll(self: &Arc<Self>, outcome: Result<()>) {
        let before = self.process().lock().polled.replace(outcome.clone()).and_then(Result::err);
        let snapshot = self.snapshot();
        let leaf = snapshot.credential.leaf();
        match outcome {
            Ok(()) if before.is_some() => log::info(&format!("{} follows its region again", leaf.identity())),
            Err(error) if before.is_none_or(|before| before.kind() != error.kind()) => log::warn(&format!(
                "{} works from its last bundle until its leaf ends at {}: {error}",
                leaf.identity(),
                timestamp(leaf.validity().not_after),
            )),
            _ => {}
        }
    }

    pub(crate) fn note_renewal(self: &Arc<Self>, outcome: Result<()>) {
        let before = std::mem::replace(&mut self.process().lock().renewal, outcome.clone().err());
        if let Err(error) = outcome
            && before.is_none_or(|before| before.kind() != error.kind())
        {
            log::warn(&format!("cannot renew {}: {error}", self.snapshot().credential.leaf().identity()));
        }
    }

    pub(crate) fn health(self: &Arc<Self>) -> Result<()> {
        let (damage, polled, renewal) =
            self.change(|_, state| (state.damage.clone(), state.polled.clone(), state.renewal.clone()));
        let polled = match polled {
            _ if self.read_only => Ok(()),
            Some(outcome) if self.threaded => outcome,
            _ => self.client().and_then(|client| self.poll(&client, 0)).map(drop),
        };
        match (check_own_leaf(&self.snapshot()), polled) {
            (Err(leaf), Err(region)) if leaf.kind() != region.kind() => {
                Err(leaf.kind().because(format!("{leaf}; {region}")))
            }
            (leaf, region) => {
                let renewal = renewal.filter(|_| self.needs_renewal()).map(|error| error.context("cannot renew"));
                leaf.and(region).and(damage.or(renewal).map_or(Ok(()), Err))
            }
        }
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Node({})", self.directory.path().display())
    }
}

pub(crate) fn check_own_leaf(snapshot: &Snapshot) -> Result<()> {
    snapshot.bundle.verify_leaf(snapshot.credential.leaf().clone(), now()).map(drop)
}

pub(crate) fn poll_from(bundle: &Bundle, wait: u64, position: Position) -> Poll {
    Poll { policies: Some(bundle.policies().into()), ..Poll::new(now(), wait, position) }
}

pub(crate) fn position(bundle: &Bundle) -> Position {
    let sequence = own_record(bundle).map_or(0, |record| record.sequence);
    Position {
        since: bundle.cursor(),
        sequence,
        policy_cursor: Some(bundle.policies().cursor()),
        ..Position::default()
    }
}

/// The seconds from a leaf's issue to its end.
pub(crate) fn lifetime(leaf: &Leaf) -> u64 {
    leaf.validity().not_after.saturating_sub(leaf.validity().not_before + BACKDATE)
}

/// Between 50 and 60 percent of the lifetime, in milliseconds. The jitter comes from the leaf, so sharers agree.
fn renewal_time(leaf: &Leaf) -> u64 {
    let permille = 500 + u64::from(Fingerprint::of(leaf.der()).0[0]) * 100 / 255;
    (leaf.validity().not_before + BACKDATE) * 1000 + lifetime(leaf) * permille
}
