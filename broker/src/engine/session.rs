//! MQTT sessions: what a client id keeps from one connection to the next, and its will.
//!
//! A session's state is a set of notes on a shelf. The front end gives them their meaning, except that a note which is
//! named after a durable subscription keeps that subscription alive.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenantry_core::Result;
use tenantry_core::policy::{BrokerError, Quota, Role};

use super::journal::Owner;
use super::shelf::{ShelfKind, Slot};
use super::{AccountId, ClientId, Definition, DurableName, Engine, NOBODY, QueueId};
use crate::address::Address;
use crate::guard::{Guard, Will};
use crate::message::{Content, Envelope, Message};

/// How the names of a session's own durable subscriptions start, and of those that sessions share. No client can give
/// a name that holds a NUL. They are stored, so they cannot change.
pub(crate) const OWN_DURABLE: &str = "\0own:";
pub(crate) const SHARED_DURABLE: &str = "\0shared:";
/// The expiry of a session that never ends by itself.
pub(crate) const FOR_EVER: u32 = u32::MAX;

/// One fact of a session. With no value, it removes the note of that name.
#[derive(Debug)]
pub(crate) struct Note {
    pub(crate) name: Arc<str>,
    pub(crate) value: Option<Arc<[u8]>>,
    /// Whether it is refused at the tenant's limit. One that delivery needs is not, or a full tenant could never drain.
    pub(crate) is_limited: bool,
}

pub(crate) struct SessionRequest {
    pub(crate) is_clean: bool,
    /// For how many seconds the session outlives its connection.
    pub(crate) expiry: u32,
    pub(crate) will: Option<Will>,
}

struct Session {
    client_id: Box<str>,
    account: AccountId,
    connection: Option<ClientId>,
    expiry: u32,
    created: u64,
    /// When its connection ended, in milliseconds since the Unix epoch.
    left: u64,
    will: Option<Box<Will>>,
}

impl Session {
    fn ends(&self) -> u64 {
        if self.expiry == FOR_EVER { u64::MAX } else { self.left + u64::from(self.expiry) * 1000 }
    }

    /// When the session next needs attention, if it has no connection.
    fn deadline(&self) -> u64 {
        self.will.as_ref().map_or(u64::MAX, |will| self.left + u64::from(will.delay) * 1000).min(self.ends())
    }
}

/// Each session is known by the id of its shelf.
#[derive(Default)]
pub(super) struct Sessions {
    all: FxHashMap<QueueId, Session>,
    by_client_id: HashMap<(AccountId, Box<str>), QueueId>,
    deadlines: BTreeSet<(u64, QueueId)>,
    /// How many sessions are members of each shared subscription.
    members: HashMap<DurableName, usize>,
    /// The shared subscriptions of each connection that is closing. It may still read them in another shard, which keeps
    /// them there even if no member is left.
    leaving: FxHashMap<ClientId, Vec<DurableName>>,
    /// The wills to send before the lock is released.
    pub(super) due_wills: Vec<Will>,
}

impl Sessions {
    pub(super) fn next_deadline(&self) -> u64 {
        self.deadlines.first().map_or(u64::MAX, |(deadline, _)| *deadline)
    }
}

impl DurableName {
    /// A shared subscription belongs to no one client id.
    pub(super) fn new(account: &str, client: &str, name: &str) -> Self {
        let client = if name.starts_with(SHARED_DURABLE) { "" } else { client };
        Self { account: account.into(), client: client.into(), name: name.into() }
    }

    pub(super) fn is_shared(&self) -> bool {
        self.name.starts_with(SHARED_DURABLE)
    }

    pub(super) fn belongs_to_session(&self) -> bool {
        self.is_shared() || self.name.starts_with(OWN_DURABLE)
    }
}

impl Engine {
    /// The durable subscriptions that would end with the session of this client id, if there is one.
    pub(super) fn session_durables(&mut self, account: &str, client_id: &str) -> Vec<DurableName> {
        let account = self.accounts.named(account);
        let id = self.sessions.by_client_id.get(&(account, client_id.into())).copied();
        let mut durables = id.map(|id| self.durables_of(id)).unwrap_or_default();
        durables.retain(|durable| self.sessions.members.get(durable).is_none_or(|members| *members == 1));
        durables
    }

    fn durables_of(&self, id: QueueId) -> Vec<DurableName> {
        self.notes(id).iter().filter_map(|note| self.durable_for(id, &note.name)).collect()
    }

    fn durable_for(&self, id: QueueId, note: &str) -> Option<DurableName> {
        let session = self.sessions.all.get(&id)?;
        let name = || DurableName::new(&self.accounts[session.account].name, &session.client_id, note);
        note.starts_with('\0').then(name)
    }

    /// A stored session's notes come in the order in which they were last written.
    fn notes(&self, id: QueueId) -> Vec<Note> {
        let mut notes: Vec<_> = self.shelves.all.get(&id).into_iter().flat_map(|shelf| shelf.slots.values()).collect();
        notes.sort_by_key(|it| it.key);
        let note = |it: &Message| Note {
            name: it.envelope.destination.name.clone(),
            value: Some(it.body.clone()),
            is_limited: false,
        };
        notes.into_iter().map(|it| note(&it.message)).collect()
    }

    /// Gives a new connection the session of its client id. It returns the notes of that, if it resumes one.
    ///
    /// A session that outlives its connection counts as one of its tenant's destinations.
    pub(super) fn open_session(&mut self, client: ClientId, request: SessionRequest) -> Result<Option<Vec<Note>>> {
        self.follow_deadlines();
        let owner = self.open_client(client)?;
        let (account, role, client_id) = (owner.account, owner.role(), owner.name.clone().unwrap_or_default());
        let held = &self.accounts[account];
        let will_size = request.will.as_ref().map_or(0, Will::size);
        if will_size > 0 {
            held.check(Quota::Bytes, role, held.usage.bytes.get() + will_size)?;
        }
        let earlier = self.sessions.by_client_id.get(&(account, client_id.clone())).copied();
        if request.expiry > 0 && earlier.is_none() {
            held.check_new_destination(role)?;
            self.check_space(client)?;
        }
        earlier.filter(|_| request.is_clean).into_iter().for_each(|id| self.end_session(id));
        let resumed = earlier.filter(|_| !request.is_clean);
        let id = resumed.unwrap_or_else(|| self.add_session(account, client_id, self.now));
        // A client that is back before its will's delay has passed is not reported as gone.
        self.take_will(id);
        let Some(session) = self.sessions.all.get_mut(&id) else { return Ok(None) };
        let is_unchanged = resumed.is_some() && session.expiry == FOR_EVER && request.expiry == FOR_EVER;
        (session.connection, session.expiry, session.will) = (Some(client), request.expiry, request.will.map(Box::new));
        self.accounts[account].usage.bytes += will_size;
        self.open_client(client)?.session = Some(id);
        if request.expiry > 0 || earlier.is_some() {
            self.owned_by(Owner::Client(client), |engine| {
                if !is_unchanged && (request.expiry > 0 || resumed.is_some()) {
                    engine.define_session(id);
                }
                // An earlier connection's notes may still be on their way to the disk.
                engine.await_commit(client);
            });
        }
        Ok(resumed.map(|id| self.notes(id)))
    }

    fn add_session(&mut self, account: AccountId, client_id: Box<str>, created: u64) -> QueueId {
        let id = self.add_shelf(ShelfKind::Session, account);
        self.sessions.by_client_id.insert((account, client_id.clone()), id);
        let session = Session { client_id, account, connection: None, expiry: 0, created, left: self.now, will: None };
        self.sessions.all.insert(id, session);
        id
    }

    fn is_stored(&self, id: QueueId) -> bool {
        self.shelves.all.get(&id).is_some_and(|shelf| shelf.is_stored)
    }

    fn define_session(&mut self, id: QueueId) {
        let Some(session) = self.sessions.all.get(&id) else { return };
        let is_new = !self.is_stored(id);
        let account = &mut self.accounts[session.account];
        account.usage.destinations += u64::from(is_new);
        let definition = Definition::Session {
            account: account.name.to_string(),
            client: session.client_id.to_string(),
            expiry: session.expiry,
            created: session.created,
            left: session.connection.is_none().then_some(session.left),
        };
        self.define_shelf(id, definition);
    }

    /// Takes up a stored session. If the broker stopped while it was connected, its expiry counts from now.
    pub(super) fn restore_session(&mut self, definition: Definition, notes: Vec<(u64, Arc<Message>)>) {
        let Definition::Session { account, client, expiry, created, left } = definition else { return };
        let account = self.accounts.named(&account);
        if let Some(earlier) = self.sessions.by_client_id.get(&(account, client.as_str().into())).copied() {
            self.end_session(earlier);
        }
        let id = self.add_session(account, client.into(), created);
        self.shelves.all.get_mut(&id).into_iter().for_each(|shelf| shelf.is_stored = true);
        self.accounts[account].usage.destinations += 1;
        self.restore_shelf(id, notes);
        for note in self.notes(id) {
            self.add_member(id, &note.name);
        }
        let Some(session) = self.sessions.all.get_mut(&id) else { return };
        (session.expiry, session.left) = (expiry, left.unwrap_or(self.now));
        self.sessions.deadlines.insert((session.deadline(), id));
    }

    /// Whether a session still wants a durable subscription.
    pub(super) fn is_wanted(&mut self, durable: &DurableName) -> bool {
        let account = self.accounts.named(&durable.account);
        let session = self.sessions.by_client_id.get(&(account, durable.client.as_str().into()));
        let shelf = session.and_then(|id| self.shelves.all.get(id));
        self.sessions.members.contains_key(durable)
            || shelf.is_some_and(|shelf| shelf.slots.contains_key(&Slot::Named(durable.name.as_str().into())))
    }

    /// Checks that a client's session has room for a note.
    pub(super) fn check_note(&mut self, client: ClientId, note: &Note) -> Result<()> {
        let owner = self.open_client(client)?;
        let (account, role, id) = (owner.account, owner.role(), owner.session);
        let is_new =
            |id| self.shelves.all.get(&id).is_some_and(|it| !it.slots.contains_key(&Slot::Named(note.name.clone())));
        match &note.value {
            Some(value) if note.is_limited && id.is_some_and(is_new) => {
                self.check_shelf_space(account, role, note.name.len() + value.len())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn apply_note(&mut self, client: ClientId, Note { name, value, .. }: &Note) {
        let Some((id, account)) = self.open_client(client).ok().and_then(|it| it.session.zip(Some(it.account))) else {
            return;
        };
        let slot = Slot::Named(name.clone());
        let existed = self.shelves.all.get(&id).is_some_and(|shelf| shelf.slots.contains_key(&slot));
        self.owned_by(Owner::Client(client), |engine| {
            match value {
                Some(value) => {
                    let envelope =
                        Envelope { destination: Address::queue(name), producer: 0, sender: None, stamp: None };
                    let content = Content { persistent: true, ..Content::bytes(engine.now, value) };
                    engine.shelve(id, Message::new(envelope.into(), 0, None, content).into(), account);
                }
                None => _ = engine.unshelve(id, &slot),
            }
            if engine.is_stored(id) {
                engine.await_commit(client);
            }
        });
        self.follow_note(id, name, existed, value.is_some());
    }

    /// Keeps or gives up the durable subscription that a note names, if the note has come or gone.
    pub(super) fn follow_note(&mut self, id: QueueId, name: &str, existed: bool, exists: bool) {
        match (existed, exists) {
            (false, true) => self.add_member(id, name),
            (true, false) => self.give_up_durable(id, name),
            _ => {}
        }
    }

    fn add_member(&mut self, id: QueueId, note: &str) {
        if let Some(durable) = self.durable_for(id, note).filter(DurableName::is_shared) {
            *self.sessions.members.entry(durable).or_default() += 1;
        }
    }

    fn give_up_durable(&mut self, id: QueueId, note: &str) {
        let Some(durable) = self.durable_for(id, note) else { return };
        match self.sessions.members.get_mut(&durable) {
            Some(members @ 2..) => *members -= 1,
            _ => {
                self.sessions.members.remove(&durable);
                self.deferred.unwanted.push(durable);
            }
        }
    }

    /// Applies what a DISCONNECT says, before the connection is closed.
    pub(super) fn part(&mut self, client: ClientId, expiry: Option<u32>, keeps_will: bool) {
        let Some(id) = self.open_client(client).ok().and_then(|client| client.session) else { return };
        if !keeps_will {
            self.take_will(id);
        }
        if let Some((session, expiry)) = self.sessions.all.get_mut(&id).zip(expiry) {
            session.expiry = expiry;
            self.define_session(id);
        }
    }

    /// Follows the end of a session's connection.
    pub(super) fn leave_session(&mut self, id: QueueId) {
        let shared: Vec<_> = self.durables_of(id).into_iter().filter(DurableName::is_shared).collect();
        let Some(session) = self.sessions.all.get_mut(&id) else { return };
        self.sessions.leaving.extend(session.connection.filter(|_| !shared.is_empty()).map(|client| (client, shared)));
        let caller = session.connection.and_then(|client| self.clients.get(&client)?.caller.clone());
        session.will.as_mut().zip(caller).into_iter().for_each(|(will, caller)| will.set_caller(caller));
        (session.connection, session.left) = (None, self.now);
        self.sessions.deadlines.insert((session.deadline(), id));
        if (1..FOR_EVER).contains(&session.expiry) {
            self.define_session(id);
        }
        self.follow_deadlines();
    }

    /// Gives up the shared subscriptions that were kept only by a connection which has now left every shard.
    pub(super) fn forget_member(&mut self, client: ClientId) {
        let shared = self.sessions.leaving.remove(&client).into_iter().flatten();
        self.deferred.unwanted.extend(shared.filter(|durable| !self.sessions.members.contains_key(durable)));
    }

    /// Takes a session's will, and with it the session's deadline.
    fn take_will(&mut self, id: QueueId) -> Option<Will> {
        let session = self.sessions.all.get_mut(&id)?;
        self.sessions.deadlines.remove(&(session.deadline(), id));
        let will = session.will.take()?;
        self.accounts[session.account].usage.bytes -= will.size();
        Some(*will)
    }

    /// Releases the wills that are due, and ends the sessions that have expired.
    pub(super) fn follow_deadlines(&mut self) {
        while let Some((_, id)) = self.sessions.deadlines.first().copied().filter(|(at, _)| *at <= self.now) {
            self.sessions.deadlines.pop_first();
            let will = self.take_will(id);
            self.sessions.due_wills.extend(will);
            match self.sessions.all.get(&id).map(Session::ends) {
                Some(ends) if ends > self.now => _ = self.sessions.deadlines.insert((ends, id)),
                _ => self.end_session(id),
            }
        }
    }

    fn end_session(&mut self, id: QueueId) {
        let will = self.take_will(id);
        self.sessions.due_wills.extend(will);
        self.notes(id).iter().for_each(|note| self.give_up_durable(id, &note.name));
        let Some(session) = self.sessions.all.remove(&id) else { return };
        let was_stored = self.is_stored(id);
        self.accounts[session.account].usage.destinations -= u64::from(was_stored);
        self.sessions.by_client_id.remove(&(session.account, session.client_id));
        self.remove_shelf(id);
    }

    /// Ends the sessions of a purged tenant that began before this time, and drops their wills.
    pub(super) fn purge_sessions(&mut self, account: AccountId, before: u64) {
        let old = self.sessions.all.iter().filter(|(_, it)| it.account == account && it.created < before);
        for (id, connection) in old.map(|(id, it)| (*id, it.connection)).collect::<Vec<_>>() {
            self.take_will(id);
            connection.into_iter().for_each(|client| self.close(client, Some(BrokerError::TakenOver.into())));
            self.end_session(id);
        }
    }

    /// Sends the wills that are due, if their owners may still send them.
    pub(super) fn send_wills(&mut self, guard: &Guard) {
        for will in std::mem::take(&mut self.sessions.due_wills) {
            let (role, payer, label) =
                (will.caller().role(), self.accounts.named(will.caller().account()), will.caller().label.clone());
            let sent = guard.check_will_again(will, self.ids.advance(), self.now).and_then(|message| {
                if self.holds(&message.envelope.destination) {
                    return self.plan(NOBODY, role, [&*message]).map(|plan| self.carry_out(Owner::Broker, payer, plan));
                }
                self.check_shelf_space(payer, Role::Tenant, message.size())?;
                self.schedule(payer, Arc::clone(&message), payer);
                Ok(())
            });
            if let Err(why) = sent {
                self.accounts[payer].usage.errors += 1;
                tracing::debug!("a will of {label} is not sent: {why}");
            }
        }
    }
}
