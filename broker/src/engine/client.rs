//! Clients: joining and leaving, taking turns, and back-pressure on publishers.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenantry_core::policy::{Principal, Quota, Role};
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};
use tokio::sync::Notify;

use super::account::Account;
use super::outbox::{Item, Outbox};
use super::queue::Purpose;
use super::subscribe::Subscription;
use super::{AccountId, ClientId, Engine, SubscriptionId, Throttle};
use crate::address::Address;
use crate::guard::Caller;
use crate::message::MessageId;

/// A tenant may have at most this many connections for each one that the broker can still take. One tenant thus stops
/// at four fifths of the broker's capacity, and there is always room for a tenant that has few.
const CONNECTIONS_PER_FREE_ONE: usize = 4;
/// A turn is one hold of the engine's lock by one connection. It ends after this much routing work, which is about
/// 8,000 deliveries. Work is counted in steps, the unit in which selectors count the cost of an evaluation.
pub(super) const TURN_STEPS: usize = 128 << 10;

pub(super) struct Client {
    pub(super) account: AccountId,
    /// It is `None` for a client that was admitted only because policy is not enforced.
    pub(super) principal: Option<Arc<Principal>>,
    /// What the list of connections shows of it.
    pub(super) caller: Option<Caller>,
    /// The client id, under which its durable subscriptions are kept.
    pub(super) name: Option<Box<str>>,
    pub(super) subscriptions: FxHashMap<SubscriptionId, Subscription>,
    pub(super) last_subscription: SubscriptionId,
    /// Each message that it must still acknowledge, with its subscription and its number there.
    pub(super) unacknowledged: BTreeSet<(MessageId, SubscriptionId, u64)>,
    pub(super) temporaries: Vec<Address>,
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

/// Every connected client.
#[derive(Default)]
pub(super) struct Clients {
    all: FxHashMap<ClientId, Client>,
    /// The client ids in use, by account.
    names: HashSet<(AccountId, Box<str>)>,
    /// The clients that were admitted since the last review, perhaps under a bundle that has since been replaced.
    pub(super) unreviewed: Vec<ClientId>,
    /// How many connections the limit on open files leaves room for.
    capacity: Option<usize>,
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

    /// Keeps a tenant that leaks connections from using up the open files that other tenants need.
    fn check_capacity(&self, account: &Account, role: Role) -> Result<()> {
        let Some(capacity) = self.capacity.filter(|_| Quota::Connections.binds(role)) else { return Ok(()) };
        let (held, free) = (account.usage.connections as usize, capacity.saturating_sub(self.all.len()));
        if held < free.saturating_mul(CONNECTIONS_PER_FREE_ONE) {
            return Ok(());
        }
        Err(ErrorKind::Denied.because(format!(
            "the tenant has {held} connections, and the broker keeps its remaining open files for other tenants; \
             close some, or ask the operator to raise the broker's limit on open files"
        )))
    }

    fn insert(&mut self, client: Client) -> ClientId {
        let mut id = fastrand::u64(..);
        while self.all.contains_key(&id) {
            id = fastrand::u64(..);
        }
        self.all.insert(id, client);
        self.unreviewed.push(id);
        id
    }
}

impl Engine {
    /// Sets how many connections the limit on open files leaves room for.
    pub(crate) fn set_connection_capacity(&mut self, capacity: usize) {
        self.clients.capacity = Some(capacity);
    }

    /// Adds a client, whose use counts against `account`. `name` must be unique within the account.
    pub(super) fn connect(
        &mut self,
        account: &str,
        principal: Option<Arc<Principal>>,
        name: Option<&str>,
        wake: Arc<Notify>,
    ) -> Result<(ClientId, Arc<Throttle>)> {
        let account = self.accounts.named(account);
        let held = &mut self.accounts[account];
        let role = principal.as_deref().map_or(Role::Tenant, Principal::role);
        held.check(Quota::Connections, role, held.usage.connections + 1)?;
        self.clients.check_capacity(held, role)?;
        if let Some(name) = name.filter(|name| !self.clients.names.insert((account, (*name).into()))) {
            let message = format!("the client id {} is already connected; use another", Quoted(name));
            return Err(ErrorKind::Denied.because(message));
        }
        held.usage.connections += 1;
        let throttle = held.throttle.clone();
        self.accounts.connected += usize::from(held.usage.connections == 1);
        let client = Client {
            account,
            principal,
            caller: None,
            name: name.map(Into::into),
            subscriptions: FxHashMap::default(),
            last_subscription: 0,
            unacknowledged: BTreeSet::new(),
            temporaries: Vec::new(),
            outbox: Outbox::new(wake),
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
        };
        Ok((self.clients.insert(client), throttle))
    }

    /// The client, if it may still make requests.
    pub(super) fn open_client(&mut self, id: ClientId) -> Result<&mut Client> {
        let client = self.clients.get_mut(&id).filter(|client| !client.closed);
        client.ok_or_else(|| ErrorKind::Unavailable.because("the connection is closing; connect again"))
    }

    /// Ends a client's subscriptions and temporary destinations at once. The client is still sent the replies that wait
    /// in its outbox, and then the error `why`.
    pub(super) fn close(&mut self, id: ClientId, why: Option<Error>) {
        self.reply(id, None, why.clone().map_or(Ok(()), Err));
        let Ok(client) = self.open_client(id) else { return };
        (client.closed, client.why_closed) = (true, why);
        client.outbox.items.retain(|item| matches!(item, Item::Reply { .. }));
        let (account, name, backlog) = (client.account, client.name.take(), std::mem::take(&mut client.outbox.backlog));
        let temporaries = std::mem::take(&mut client.temporaries);
        for subscription in client.subscriptions.keys().copied().collect::<Vec<_>>() {
            self.unsubscribe(id, subscription);
        }
        for address in temporaries {
            match self.queues.temporaries.remove(&address) {
                Some((_, Some(queue))) => self.remove_queue(queue),
                _ => self.accounts[account].usage.destinations -= 1,
            }
            self.router.forget_route();
            self.tell_watchers(&address);
        }
        if let Some(name) = name {
            self.clients.names.remove(&(account, name));
        }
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
        if let Some(client) = self.clients.all.remove(&id) {
            let Account { usage, unsent, .. } = &mut self.accounts[client.account];
            *unsent -= client.unsent;
            usage.connections -= 1;
            self.accounts.connected -= usize::from(usage.connections == 0);
        }
    }

    /// Whether more than one tenant is connected.
    pub(super) fn has_several_tenants(&self) -> bool {
        self.accounts.connected > 1
    }

    pub(crate) fn has_clients(&self) -> bool {
        !self.clients.all.is_empty()
    }

    pub(super) fn create_temporary(&mut self, id: ClientId, address: &Address) -> Result<()> {
        let (account, role) = self.open_client(id).map(|client| (client.account, client.role()))?;
        self.accounts[account].check_new_destination(role)?;
        let queue = address.kind.is_queue().then(|| self.add_queue(Purpose::Named(address.clone()), account));
        self.accounts[account].usage.destinations += u64::from(queue.is_none());
        self.queues.temporaries.insert(address.clone(), (id, queue));
        self.open_client(id)?.temporaries.push(address.clone());
        Ok(())
    }

    /// Who made a temporary destination that still exists.
    pub(super) fn creator(&self, address: &Address) -> Option<(ClientId, Option<Arc<Principal>>)> {
        let (id, _) = self.queues.temporaries.get(address)?;
        Some((*id, self.clients.get(id)?.principal.clone()))
    }

    pub(super) fn wake(&mut self, id: ClientId) {
        if let Some(client) = self.clients.get_mut(&id) {
            client.outbox.wake(&mut self.agenda.wakes);
        }
    }

    /// Wakes an account's paused publishers, which pause again if the back-pressure still holds.
    pub(super) fn resume_publishers(&mut self, account: AccountId) {
        for id in std::mem::take(&mut self.accounts[account].paused).into_iter().flatten() {
            if let Some(client) = self.clients.get_mut(&id) {
                client.paused = false;
                client.outbox.wake(&mut self.agenda.wakes);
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
