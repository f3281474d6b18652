//! Temporary destinations across links: the stand-ins for those of other brokers, and the links that watch for the end
//! of one. The core's `LinkName` explains the names.

use std::collections::HashMap;
use std::sync::Arc;

use tenantry_core::policy::{Role, STAND_IN_SECONDS};
use tenantry_core::{ErrorKind, Result};

use super::outbox::Item;
use super::queue::Purpose;
use super::subscribe::Subscription;
use super::{ClientId, Engine, QueueId, Subscriber, SubscriptionId};
use crate::address::Address;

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
    /// The temporary destination of this broker that a link name stands for, if there is one.
    pub(super) fn home_of(&self, address: &Address) -> Option<Address> {
        let name = address.link_name()?;
        let local = Address::new(address.kind, name.local());
        name.is_made_by(&*self.creator(&local)?.1?).then_some(local)
    }

    fn peer_of(&self, link: ClientId) -> Option<Arc<str>> {
        Some(self.clients.get(&link)?.caller.as_ref()?.label.clone())
    }

    /// Makes the stand-in for a link name that `link` has brought, unless it exists. It counts against its tenant.
    pub(super) fn add_stand_in(&mut self, link: ClientId, address: &Address) -> Result<()> {
        let Some(name) = address.link_name().filter(|_| !self.queues.stand_ins.contains_key(address)) else {
            return Ok(());
        };
        let account = self.accounts.named(name.tenant());
        self.accounts[account].check_new_destination(Role::Bridge)?;
        let queue = self.add_queue(Purpose::Named(address.clone()), account);
        let (peer, deadline) = (self.peer_of(link), self.now + STAND_IN_SECONDS * 1000);
        self.queues.stand_ins.insert(address.clone(), StandIn { queue, peer, reader: None, deadline });
        Ok(())
    }

    /// The queue of a stand-in that `link` may start to read. It is made if need be.
    pub(super) fn stand_in_for(&mut self, link: ClientId, address: &Address) -> Result<QueueId> {
        let taken = || ErrorKind::Denied.because("the temporary destination lies behind another link, or here");
        if self.home_of(address).is_some() || self.open_client(link)?.role() != Role::Bridge {
            return Err(taken());
        }
        self.add_stand_in(link, address)?;
        let stand_in = self.queues.stand_ins.get(address);
        stand_in.filter(|it| it.reader.is_none() && it.peer == self.peer_of(link)).map(|it| it.queue).ok_or_else(taken)
    }

    pub(super) fn start_reading_stand_in(&mut self, reader: Subscriber, address: &Address) {
        if let Some(stand_in) = self.queues.stand_ins.get_mut(address) {
            stand_in.reader = Some(reader);
        }
    }

    /// Starts a subscription that gets no message, and whose browse ends when the destination is gone.
    pub(super) fn watch(&mut self, client: ClientId, address: &Address) -> Result<SubscriptionId> {
        let address = self.home_of(address).unwrap_or_else(|| address.clone());
        let owner = self.open_client(client)?;
        owner.last_subscription += 1;
        let id = owner.last_subscription;
        owner.subscriptions.insert(id, Subscription::of_nothing(address.clone()));
        self.queues.watchers.entry(address).or_default().push(Subscriber { client, id });
        Ok(id)
    }

    /// Tells the watchers of a temporary destination, if it is gone.
    pub(super) fn tell_watchers(&mut self, address: &Address) {
        let address = self.home_of(address).unwrap_or_else(|| address.clone());
        if self.queues.temporary(&address).is_ok() {
            return;
        }
        for Subscriber { client, id } in self.queues.watchers.remove(&address).into_iter().flatten() {
            if let Some(client) = self.clients.get_mut(&client) {
                client.outbox.push(Item::EndOfBrowse(id), &mut self.agenda.wakes);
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
