//! Clients: joining and leaving, taking turns, and back-pressure on publishers.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use tenantry_core::policy::{BrokerError, Principal, Quota, Role};
use tenantry_core::{Error, ErrorKind, Result};

use super::account::Account;
use super::outbox::{Item, Outbox, Waker};
use super::subscribe::Subscription;
use super::{AccountId, ClientId, Engine, NOBODY, QueueId, Subscribe, Subscriber, SubscriptionId};
use crate::address::Address;
use crate::guard::Caller;

/// A tenant may have at most this many connections for each one that the broker can still take. One tenant thus stops
/// at four fifths of the broker's capacity, and there is always room for a tenant that has few.
const CONNECTIONS_PER_FREE_ONE: usize = 4;
/// A turn is one hold of the engine's lock by one connection. It ends after this much routing work, which is about
/// 8,000 deliveries. Work is counted in steps, the unit in which selectors count the cost of an evaluation.
pub(super) const TURN_STEPS: usize = 128 << 10;
/// How many ended connections' ids stay with their identities.
const MAX_RESERVED_IDS: usize = 16_384;

/// Who a connection is, as each shard that it uses is told.
#[derive(Clone)]
pub(super) struct Member {
    pub(super) account: Box<str>,
    pub(super) caller: Option<Caller>,
    pub(super) client_id: Option<Box<str>>,
    pub(super) waker: Arc<Waker>,
}

/// A connection as one shard knows it. It has a client in its home shard, and one in each other shard that it uses.
pub(super) struct Client {
    /// Whether this is its home shard, which alone counts it and checks its certificate again.
    pub(super) is_home: bool,
    /// Whether it counts against the limit on connections. One that has been taken over no longer does.
    is_counted: bool,
    pub(super) account: AccountId,
    /// It is `None` for a client that was admitted only because policy is not enforced.
    pub(super) principal: Option<Arc<Principal>>,
    /// What the list of connections shows of it.
    pub(super) caller: Option<Caller>,
    /// The client id, under which its durable subscriptions are kept.
    pub(super) name: Option<Box<str>>,
    pub(super) subscriptions: FxHashMap<SubscriptionId, Subscription>,
    /// The number of the latest message that its connection was sent and must acknowledge.
    pub(super) last_delivery: u64,
    pub(super) temporaries: BTreeSet<Address>,
    /// The id that an OpenWire client chose for its connection.
    connection_id: Option<Box<str>>,
    pub(super) session: Option<QueueId>,
    /// Whether it may send a message again after a failover.
    pub(super) resends: bool,
    pub(super) outbox: Outbox,
    /// The latest batch that holds a change of this client's.
    pub(super) batch: u64,
    /// The latest batch that holds a change by this client which the store may refuse. It is 0 once a queued reply
    /// depends on that batch, because that reply will report the refusal.
    pub(super) unanswered: u64,
    /// When the store last refused a change of its.
    pub(super) refused_at: Option<u64>,
    /// Whether it has sent a message since back-pressure was last checked. It stays set while back-pressure applies,
    /// and the connection is then not read.
    pub(super) publishing: bool,
    /// A congested subscriber that it has sent to.
    pub(super) behind: Option<ClientId>,
    /// The size of a large message that it has taken from its outbox and may still be writing to its socket.
    pub(super) unsent: usize,
    /// Whether it is on its account's list of paused publishers.
    pub(super) paused: bool,
    /// Whether it had a send to make in this turn, and made none.
    pub(super) waiting: bool,
    pub(super) closed: bool,
    /// Why the broker ended a subscription that held acknowledgements of an open transaction, if it just did.
    pub(super) lost_acknowledgements: Option<Box<Error>>,
    why_closed: Option<Error>,
}

impl Client {
    /// A client with no identity is held to a tenant's limits.
    pub(super) fn role(&self) -> Role {
        self.principal.as_deref().map_or(Role::Tenant, Principal::role)
    }
}

fn label(caller: &Option<Caller>) -> Option<Arc<str>> {
    caller.as_ref().map(|it| it.label.clone())
}

/// Every connected client.
#[derive(Default)]
pub(super) struct Clients {
    all: FxHashMap<ClientId, Client>,
    /// The client ids and the connection ids in use, by account.
    names: HashMap<(AccountId, Box<str>), ClientId>,
    connection_ids: HashMap<(AccountId, Box<str>), ClientId>,
    /// The identity of each ended connection that had temporary destinations, by its id, and those ids in order of age.
    /// Another identity could otherwise take the id, make those destinations again, and get the replies to them.
    reserved_ids: HashMap<(AccountId, Box<str>), Option<Arc<str>>>,
    reserved_by_age: VecDeque<(AccountId, Box<str>)>,
    /// The clients that are told of their tenant's temporary destinations.
    pub(super) watching_temporaries: BTreeSet<ClientId>,
    /// In the common shard, the wide subscriptions.
    pub(super) wide: BTreeMap<Subscriber, Subscribe>,
    /// The clients that were admitted since the last review, perhaps under a bundle that has since been replaced.
    pub(super) unreviewed: Vec<ClientId>,
}

impl Clients {
    pub(super) fn get(&self, id: &ClientId) -> Option<&Client> {
        self.all.get(id)
    }

    pub(super) fn get_mut(&mut self, id: &ClientId) -> Option<&mut Client> {
        self.all.get_mut(id)
    }

    pub(super) fn ids(&self) -> Vec<ClientId> {
        self.all.keys().copied().collect()
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    fn reserve_id(&mut self, id: (AccountId, Box<str>), identity: Option<Arc<str>>) {
        if self.reserved_ids.insert(id.clone(), identity).is_none() {
            self.reserved_by_age.push_back(id);
        }
        if self.reserved_by_age.len() > MAX_RESERVED_IDS {
            self.reserved_by_age.pop_front().map(|oldest| self.reserved_ids.remove(&oldest));
        }
    }
}

/// The ids that a new connection may take from an earlier one, which is then closed.
#[derive(Clone, Copy, Default)]
pub(super) struct Takeover<'a> {
    /// An OpenWire connection id passes to the same identity.
    pub(super) connection_id: Option<&'a str>,
    /// A client id passes from one MQTT connection to another.
    pub(super) session: bool,
}

impl Engine {
    /// Keeps a tenant that leaks connections from using up the open files that other tenants need.
    fn check_capacity(&self, account: &Account, role: Role) -> Result<()> {
        let Some(capacity) = self.commons.capacity.filter(|_| Quota::Connections.binds(role)) else { return Ok(()) };
        let (held, free) =
            (account.usage.connections as usize, capacity.saturating_sub(self.commons.connections.load(Relaxed)));
        if held < free.saturating_mul(CONNECTIONS_PER_FREE_ONE) {
            return Ok(());
        }
        let explanation = format!(
            "the tenant has {held} connections, and the broker keeps its remaining open files for other tenants; \
             close some, or ask the operator to raise the broker's limit on open files"
        );
        Err(BrokerError::AtLimit { explanation }.into())
    }

    /// Adds a connection to its home shard. Its client id must be unique within its account.
    pub(super) fn connect(&mut self, member: Member, takeover: Takeover<'_>) -> Result<ClientId> {
        let account = self.accounts.named(&member.account);
        let role = member.caller.as_ref().map_or(Role::Tenant, Caller::role);
        if let Some(id) = takeover.connection_id.map(|id| (account, id.into())) {
            let earlier = self.clients.connection_ids.get(&id).copied();
            let holder = earlier.and_then(|earlier| self.clients.get(&earlier)).map(|it| label(&it.caller));
            if holder
                .or_else(|| self.clients.reserved_ids.get(&id).cloned())
                .is_some_and(|it| it != label(&member.caller))
            {
                return Err(ErrorKind::Denied.because("the connection id is in use by another identity; use another"));
            }
            earlier.into_iter().for_each(|earlier| self.take_over(earlier));
        }
        if let Some(id) = &member.client_id
            && let Some(earlier) = self.clients.names.get(&(account, id.clone())).copied()
        {
            if !takeover.session || self.clients.get(&earlier).is_none_or(|it| it.session.is_none()) {
                return Err(BrokerError::ClientIdInUse { id: id.to_string() }.into());
            }
            self.take_over(earlier);
        }
        let held = &self.accounts[account];
        held.check(Quota::Connections, role, held.usage.connections + 1)?;
        self.check_capacity(held, role)?;
        let mut id = NOBODY;
        while id == NOBODY || self.clients.all.contains_key(&id) {
            id = fastrand::u64(..);
        }
        let connections = &mut self.accounts[account].usage.connections;
        *connections += 1;
        self.commons.connected_accounts.fetch_add(usize::from(*connections == 1), Relaxed);
        self.commons.connections.fetch_add(1, Relaxed);
        self.clients.unreviewed.push(id);
        self.clients.connection_ids.extend(takeover.connection_id.map(|name| ((account, name.into()), id)));
        let client = self.add_client(id, member, true);
        client.connection_id = takeover.connection_id.map(Into::into);
        Ok(id)
    }

    /// Makes a connection known to a shard that is not its home, unless it is known.
    pub(super) fn join(&mut self, id: ClientId, member: impl FnOnce() -> Member) {
        if self.clients.all.contains_key(&id) {
            return;
        }
        let member = member();
        // Its home shard has given it this client id, so whoever still has that here is on its way out.
        let name = member.client_id.clone().map(|name| (self.accounts.named(&member.account), name));
        if let Some(earlier) = name.and_then(|name| self.clients.names.get(&name).copied()) {
            self.close(earlier, None);
        }
        self.add_client(id, member, false);
    }

    fn add_client(
        &mut self,
        id: ClientId,
        Member { account, caller, client_id, waker }: Member,
        is_home: bool,
    ) -> &mut Client {
        let account = self.accounts.named(&account);
        self.clients.names.extend(client_id.clone().map(|name| ((account, name), id)));
        self.clients.all.entry(id).or_insert(Client {
            is_home,
            is_counted: is_home,
            account,
            principal: caller.as_ref().and_then(|caller| caller.principal.clone()),
            caller,
            name: client_id,
            subscriptions: FxHashMap::default(),
            last_delivery: 0,
            temporaries: BTreeSet::new(),
            connection_id: None,
            session: None,
            resends: false,
            outbox: Outbox::new(waker, (!is_home).then_some(self.shard)),
            batch: 0,
            unanswered: 0,
            refused_at: None,
            publishing: false,
            behind: None,
            unsent: 0,
            paused: false,
            waiting: false,
            closed: false,
            lost_acknowledgements: None,
            why_closed: None,
        })
    }

    fn take_over(&mut self, id: ClientId) {
        self.close(id, Some(BrokerError::TakenOver.into()));
        self.stop_counting(id);
    }

    fn stop_counting(&mut self, id: ClientId) {
        let Some(client) = self.clients.get_mut(&id).filter(|client| client.is_counted) else { return };
        client.is_counted = false;
        let connections = &mut self.accounts[client.account].usage.connections;
        *connections -= 1;
        self.commons.connected_accounts.fetch_sub(usize::from(*connections == 0), Relaxed);
    }

    /// The client, if it may still make requests.
    pub(super) fn open_client(&mut self, id: ClientId) -> Result<&mut Client> {
        let client = self.clients.get_mut(&id).filter(|client| !client.closed);
        client.ok_or_else(|| ErrorKind::Unavailable.because("the connection is closing; connect again"))
    }

    /// Ends a client's subscriptions and temporary destinations at once. The client is still sent the replies that wait
    /// in its outbox, and then the error `why`.
    pub(super) fn close(&mut self, id: ClientId, why: Option<Error>) {
        why.iter().for_each(|why| self.report(id, why.clone()));
        let Ok(client) = self.open_client(id) else { return };
        (client.closed, client.why_closed) = (true, why);
        client.outbox.items.retain(|item| matches!(item, Item::Reply { .. }));
        let (account, name, backlog) = (client.account, client.name.take(), std::mem::take(&mut client.outbox.backlog));
        let (temporaries, session) = (std::mem::take(&mut client.temporaries), client.session.take());
        let (connection_id, identity) =
            (client.connection_id.take().map(|name| (account, name)), label(&client.caller));
        for subscription in client.subscriptions.keys().copied().collect::<Vec<_>>() {
            self.unsubscribe(id, subscription);
        }
        self.clients.watching_temporaries.remove(&id);
        temporaries.iter().for_each(|address| self.remove_temporary(account, address));
        name.map(|name| self.clients.names.remove(&(account, name)));
        if let Some(name) = connection_id {
            self.clients.connection_ids.remove(&name);
            if !temporaries.is_empty() {
                self.clients.reserve_id(name, identity);
            }
        }
        session.into_iter().for_each(|session| self.leave_session(session));
        self.accounts[account].backlog -= backlog;
        self.wake(id);
        self.resume_publishers(account);
    }

    /// Why the broker closed a client, if it did.
    pub(super) fn why_closed(&self, id: ClientId) -> Option<Error> {
        self.clients.get(&id)?.why_closed.clone()
    }

    /// Forgets a client whose connection has ended.
    pub(super) fn disconnect(&mut self, id: ClientId) {
        self.close(id, None);
        self.stop_counting(id);
        self.forget_member(id);
        if let Some(client) = self.clients.all.remove(&id) {
            self.accounts[client.account].unsent -= client.unsent;
            self.commons.connections.fetch_sub(client.is_home.into(), Relaxed);
        }
    }

    pub(super) fn wake(&mut self, id: ClientId) {
        if let Some(client) = self.clients.get_mut(&id) {
            client.outbox.wake(&mut self.deferred.wakes);
        }
    }

    /// Wakes an account's paused publishers, which pause again if the back-pressure still holds.
    pub(super) fn resume_publishers(&mut self, account: AccountId) {
        for id in std::mem::take(&mut self.accounts[account].paused).into_iter().flatten() {
            if let Some(client) = self.clients.get_mut(&id) {
                client.paused = false;
                client.outbox.wake(&mut self.deferred.wakes);
            }
        }
    }

    /// Whether a client may make another send in this turn. While its tenant needs back-pressure, it is paused.
    pub(super) fn may_publish(&mut self, id: ClientId) -> bool {
        let Some(client) = self.clients.get_mut(&id).filter(|client| !client.closed) else { return true };
        if self.accounts[client.account].needs_back_pressure() {
            (client.publishing, client.waiting) = (true, self.steps == 0);
            return false;
        }
        self.has_time()
    }

    /// Whether the current turn may do more work.
    pub(super) fn has_time(&self) -> bool {
        self.steps < TURN_STEPS
    }

    /// Marks the start of a client's turn, during which it need not be woken.
    pub(super) fn begin_turn(&mut self, id: ClientId) {
        self.steps = 0;
        if let Some(client) = self.clients.get_mut(&id) {
            client.outbox.woken = true;
        }
    }
}
