//! Temporary destinations, those who are told of them, and the stand-ins for those of other brokers. The core's
//! `LinkName` explains the names that cross links.

use std::collections::HashMap;
use std::sync::Arc;

use tenantry_core::policy::{Principal, Role, STAND_IN_SECONDS};
use tenantry_core::{ErrorKind, Result};

use super::outbox::{Item, MAX_NOTICES};
use super::queue::Purpose;
use super::subscribe::Subscription;
use super::{AccountId, ClientId, Engine, QueueId, Subscriber, SubscriptionId};
use crate::address::Address;
use crate::guard::Caller;

/// Holds the replies to a temporary destination of another broker until a link takes them. That of a topic has a queue
/// too, since a reply may be sent before the link has subscribed.
pub(super) struct StandIn {
    pub(super) queue: QueueId,
    /// The broker that leads to the destination's creator. No other may read the stand-in.
    peer: Option<Arc<str>>,
    reader: Option<Subscriber>,
    /// When it is removed unless it has a reader by then, in milliseconds since the Unix epoch.
    deadline: u64,
}

/// The subscriptions that are told when a temporary destination is gone, by its name on this broker.
pub(super) type Watchers = HashMap<Address, Vec<Subscriber>>;

impl Engine {
    /// Makes a temporary destination, unless the client has made it already.
    pub(super) fn create_temporary(&mut self, id: ClientId, address: &Address) -> Result<()> {
        let (account, role) = self.open_client(id).map(|client| (client.account, client.role()))?;
        match self.queues.temporaries.get(address) {
            Some((creator, _)) if *creator == id => return Ok(()),
            Some(_) => return Err(ErrorKind::Denied.because("another connection has made this temporary destination")),
            None => self.accounts[account].check_new_destination(role)?,
        }
        let queue = address.kind.is_queue().then(|| self.add_queue(Purpose::Named(address.clone()), account));
        self.accounts[account].usage.destinations += u64::from(queue.is_none());
        self.queues.temporaries.insert(address.clone(), (id, queue));
        self.open_client(id)?.temporaries.insert(address.clone());
        self.announce(address, true);
        Ok(())
    }

    /// Deletes a temporary destination with its messages, if it exists.
    pub(super) fn delete_temporary(&mut self, address: &Address) {
        let creator = self.queues.temporaries.get(address).and_then(|(creator, _)| self.clients.get_mut(creator));
        if let Some((account, true)) = creator.map(|client| (client.account, client.temporaries.remove(address))) {
            self.remove_temporary(account, address);
        }
    }

    pub(super) fn remove_temporary(&mut self, account: AccountId, address: &Address) {
        match self.queues.temporaries.remove(address) {
            Some((_, Some(queue))) => self.remove_queue(queue),
            _ => self.accounts[account].usage.destinations -= 1,
        }
        self.router.forget_route();
        self.tell_watchers(address);
        self.announce(address, false);
    }

    /// Who made a temporary destination that still exists.
    pub(super) fn creator(&self, address: &Address) -> Option<(ClientId, Option<Arc<Principal>>)> {
        let (id, _) = self.queues.temporaries.get(address)?;
        Some((*id, self.clients.get(id)?.principal.clone()))
    }

    /// Starts or stops telling a client of the temporary destinations in its own scope, those that exist included.
    pub(super) fn watch_temporaries(&mut self, id: ClientId, watches: bool) {
        if !watches {
            self.clients.watching_temporaries.remove(&id);
        } else if self.open_client(id).is_ok() && self.clients.watching_temporaries.insert(id) {
            for address in self.queues.temporaries.keys().cloned().collect::<Vec<_>>() {
                self.announce_to(id, &address, true);
            }
        }
    }

    fn announce(&mut self, address: &Address, exists: bool) {
        for id in self.clients.watching_temporaries.iter().copied().collect::<Vec<_>>() {
            self.announce_to(id, address, exists);
        }
    }

    fn announce_to(&mut self, id: ClientId, address: &Address, exists: bool) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        if client.caller.as_ref().map(Caller::scope).is_none_or(|scope| address.unscoped(scope).is_none()) {
            return;
        }
        client.outbox.notices += 1;
        client.outbox.push(Item::Temporary(address.clone(), exists), &mut self.deferred.wakes);
        if client.outbox.notices == MAX_NOTICES {
            let why = "slow consumer: too many advisories about temporary destinations wait for this connection";
            self.deferred.to_close.push((id, ErrorKind::Unavailable.because(why)));
        }
    }

    /// The temporary destination of this broker that a link name stands for, if there is one.
    pub(super) fn home_of(&self, address: &Address) -> Option<Address> {
        let name = address.link_name()?;
        let local = Address::new(address.kind, name.local());
        name.is_made_by(&*self.creator(&local)?.1?).then_some(local)
    }

    fn peer_of(&self, link: ClientId) -> Option<Arc<str>> {
        Some(self.clients.get(&link)?.caller.as_ref()?.label.clone())
    }

    /// Makes the stand-in for a link name that the broker `peer` has brought, unless it exists. It counts against its tenant.
    pub(super) fn add_stand_in(&mut self, peer: Option<Arc<str>>, address: &Address) -> Result<()> {
        let Some(name) = address.link_name().filter(|_| !self.queues.stand_ins.contains_key(address)) else {
            return Ok(());
        };
        let account = self.accounts.named(name.tenant());
        self.accounts[account].check_new_destination(Role::Bridge)?;
        let queue = self.add_queue(Purpose::Named(address.clone()), account);
        let deadline = self.now + STAND_IN_SECONDS * 1000;
        self.queues.stand_ins.insert(address.clone(), StandIn { queue, peer, reader: None, deadline });
        Ok(())
    }

    /// The queue of a stand-in that `link` may start to read. It is made if need be.
    pub(super) fn stand_in_for(&mut self, link: ClientId, address: &Address) -> Result<QueueId> {
        let taken = || ErrorKind::Denied.because("the temporary destination lies behind another link, or here");
        if self.home_of(address).is_some() || self.open_client(link)?.role() != Role::Bridge {
            return Err(taken());
        }
        self.add_stand_in(self.peer_of(link), address)?;
        let stand_in = self.queues.stand_ins.get(address);
        stand_in.filter(|it| it.reader.is_none() && it.peer == self.peer_of(link)).map(|it| it.queue).ok_or_else(taken)
    }

    pub(super) fn start_reading_stand_in(&mut self, reader: Subscriber, address: &Address) {
        if let Some(stand_in) = self.queues.stand_ins.get_mut(address) {
            stand_in.reader = Some(reader);
        }
    }

    /// Starts a subscription that gets no message, and whose browse ends when the destination is gone.
    pub(super) fn watch(&mut self, client: ClientId, id: SubscriptionId, address: &Address) -> Result<()> {
        let address = self.home_of(address).unwrap_or_else(|| address.clone());
        self.open_client(client)?.subscriptions.insert(id, Subscription::of_nothing(address.clone()));
        self.queues.watchers.entry(address).or_default().push(Subscriber { client, id });
        Ok(())
    }

    /// Tells the watchers of a temporary destination, if it is gone.
    pub(super) fn tell_watchers(&mut self, address: &Address) {
        let address = self.home_of(address).unwrap_or_else(|| address.clone());
        if self.queues.temporary(&address).is_ok() {
            return;
        }
        for Subscriber { client, id } in self.queues.watchers.remove(&address).into_iter().flatten() {
            if let Some(client) = self.clients.get_mut(&client) {
                client.outbox.push(Item::EndOfBrowse(id), &mut self.deferred.wakes);
            }
        }
    }

    /// Follows the end of a subscription to a temporary destination. A link that unsubscribes from a stand-in says
    /// that the destination is gone. One whose connection ends may come back.
    pub(super) fn leave_temporary(&mut self, subscriber: Subscriber, address: &Address) {
        if let Some(watchers) = self.queues.watchers.get_mut(address) {
            watchers.retain(|it| *it != subscriber);
            if watchers.is_empty() {
                self.queues.watchers.remove(address);
            }
        }
        let stand_in = self.queues.stand_ins.get_mut(address);
        let Some(stand_in) = stand_in.filter(|it| it.reader == Some(subscriber)) else { return };
        (stand_in.reader, stand_in.deadline) = (None, self.now + STAND_IN_SECONDS * 1000);
        if self.clients.get(&subscriber.client).is_some_and(|client| !client.closed) {
            self.remove_stand_in(address);
        }
    }

    fn remove_stand_in(&mut self, address: &Address) {
        if let Some(stand_in) = self.queues.stand_ins.remove(address) {
            self.remove_queue(stand_in.queue);
            self.tell_watchers(address);
        }
    }

    /// Removes the stand-ins that no link has come for.
    pub(super) fn expire_stand_ins(&mut self) {
        let expired = self.queues.stand_ins.iter().filter(|(_, it)| it.reader.is_none() && it.deadline <= self.now);
        for (address, queue) in expired.map(|(address, it)| (address.clone(), it.queue)).collect::<Vec<_>>() {
            if let Some(lost @ 1..) = self.queues.get(&queue).map(|queue| queue.backlog.messages) {
                tracing::warn!("{lost} replies to {:?} are dropped, because no link has come for them", address.name);
            }
            self.remove_stand_in(&address);
        }
    }
}
