//! Replies to temporary destinations, in both directions. Each tenant that has any gets one more connection.
//!
//! The protocol is STOMP's own, on link names. To say that a destination lies on its side, this broker subscribes to
//! the stand-in at the other one, and it unsubscribes when the destination is gone. If the destination lies on the far
//! side, this broker sends there what its own stand-in gets, and browses the far one, a browse that brings no message
//! and ends when the destination is gone.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tenantry_core::policy::properties;
use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Result};
use tokio::sync::Notify;

use super::export::write_send;
use super::{Dialect, WINDOW, refusal};
use crate::address::Address;
use crate::engine::{
    AckMode, Connection, Delivered, Disposition, Event, Reply, Settle, Subscribe, SubscriptionId, Waker,
};
use crate::message::{Message, MessageId};
use crate::stomp::{Draft, Frame, Peer, Writer, members, spell};

/// The most temporary destinations of one tenant that the uplink carries at once.
const MAX_ROUTES: usize = 65_536;
/// A reply that has been sent this often with no answer becomes a dead letter, because it may be what ends the
/// connection.
const MAX_ATTEMPTS: u32 = 3;

/// On which side of the uplink a temporary destination lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Near,
    Far,
}

/// One tenant's temporary destinations that the uplink carries, by link name. They outlast a connection.
#[derive(Default)]
pub(super) struct Routes {
    table: Mutex<Table>,
    /// It is notified when the table gains a destination.
    added: Notify,
}

#[derive(Default)]
struct Table {
    sides: HashMap<Address, Side>,
    /// The destinations that the current connection has yet to subscribe to.
    new: Vec<Address>,
    /// Wakes the current connection.
    wake: Option<Arc<Waker>>,
    /// How often each reply has been sent that the other broker has not answered.
    attempts: HashMap<MessageId, u32>,
}

impl Routes {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a destination, unless it is known. A request that comes back does not change its side.
    pub(super) fn add(&self, address: &Address, side: Side) {
        let mut table = self.table();
        if table.sides.len() < MAX_ROUTES && !table.sides.contains_key(address) {
            table.sides.insert(address.clone(), side);
            table.new.push(address.clone());
            table.wake.iter().for_each(|waker| waker.notify.notify_one());
            self.added.notify_one();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.table().sides.is_empty()
    }

    pub(super) async fn wait_for_any(&self) {
        while self.is_empty() {
            self.added.notified().await;
        }
    }
}

/// Is told of the `reply-to` of each message that crosses the uplink.
pub(super) type Note<'a> = &'a (dyn Fn(&Message, Side) + Sync);

pub(super) struct Replies<'a, 'r> {
    connection: Connection<'a>,
    routes: &'r Routes,
    note: Note<'r>,
    own_entry: String,
    dialect: Dialect,
    /// This broker's subscription for each destination: to the stand-in of a far one, or to the end of a near one.
    local: HashMap<Address, (SubscriptionId, Side)>,
    near: HashMap<SubscriptionId, Address>,
    /// The destinations that are gone, and that the other broker has yet to be told of.
    gone: Vec<Address>,
    /// The replies that have been sent and not answered, by receipt.
    unanswered: HashMap<String, (SubscriptionId, MessageId)>,
}

impl<'a, 'r> Replies<'a, 'r> {
    pub(super) fn start(
        connection: Connection<'a>,
        routes: &'r Routes,
        note: Note<'r>,
        own_entry: String,
        dialect: Dialect,
    ) -> Self {
        let mut table = routes.table();
        (table.new, table.wake) = (table.sides.keys().cloned().collect(), Some(connection.waker()));
        let (local, near, gone, unanswered) = Default::default();
        Self { connection, routes, note, own_entry, dialect, local, near, gone, unanswered }
    }

    fn subscribe(&mut self, address: &Address, side: Side, out: &mut Writer<'_>) -> Result<()> {
        let request = Subscribe {
            addresses: vec![self.connection.check_read(address.clone())?],
            ack: AckMode::Individual,
            prefetch: WINDOW,
            browse: side == Side::Near,
            ..Subscribe::default()
        };
        let id = self.connection.subscribe(request, &mut None)?;
        self.local.insert(address.clone(), (id, side));
        self.near.extend((side == Side::Near).then(|| (id, address.clone())));
        let name = spell(address);
        let way: &[_] = match side {
            Side::Near => &[("ack", "client-individual")],
            Side::Far => &[("browser", "true"), ("receipt", &name)],
        };
        out.frame("SUBSCRIBE", &[&[("id", &*name), ("destination", &name)], way].concat());
        Ok(())
    }

    fn forget(&mut self, address: &Address) {
        let mut table = self.routes.table();
        table.sides.remove(address);
        if table.sides.is_empty() {
            table.attempts.clear();
        }
    }

    /// The far destination that a frame names in `header`, if it does.
    fn far_one(&self, frame: &Frame<'_>, header: &str) -> Option<Address> {
        let address = members(&frame.get(header)?).ok()?.pop()?;
        matches!(self.local.get(&address), Some((_, Side::Far))).then_some(address)
    }

    fn receive(&mut self, frame: &Frame<'_>, now: u64) -> Result<()> {
        let is_reply = |address: &Address| {
            let unasked = || ErrorKind::Denied.because(format!("{} was not asked for", Quoted(&address.name)));
            address.link_name().map(drop).ok_or_else(unasked)
        };
        let (ack, mut draft) = (frame.require("ack")?, Draft::read(frame));
        draft.keep_path();
        draft.unwrap_within(self.connection.config().frames, self.dialect.wraps);
        match draft.import(&mut self.connection, now, is_reply) {
            Ok(reply) => {
                (self.note)(&reply, Side::Far);
                self.connection.send(reply, Some(ack.into()));
            }
            Err(why) => self.connection.answer(Err(why), Some(ack.into())),
        }
        Ok(())
    }

    fn send(&mut self, subscription: SubscriptionId, reply: &Message, out: &mut Writer<'_>) {
        let attempts = *self.routes.table().attempts.entry(reply.id()).and_modify(|it| *it += 1).or_insert(1);
        if attempts > MAX_ATTEMPTS {
            self.routes.table().attempts.remove(&reply.id());
            let why = ErrorKind::TooLarge.because("the connection ended each time that the reply was sent");
            return self.connection.hand_back(subscription, reply.id(), &why);
        }
        (self.note)(reply, Side::Near);
        let path = [reply.properties.header(properties::PATH).unwrap_or_default(), &self.own_entry].concat();
        let receipt = format!("{subscription}/{}", reply.id());
        match write_send(out, reply, &receipt, &path, self.dialect) {
            Ok(()) => _ = self.unanswered.insert(receipt, (subscription, reply.id())),
            Err(why) => self.connection.hand_back(subscription, reply.id(), &why),
        }
    }
}

impl<'a> Peer<'a> for Replies<'a, '_> {
    const SKIPS_OVERSIZED: bool = true;

    fn connection(&mut self) -> &mut Connection<'a> {
        &mut self.connection
    }

    fn has_news(&self) -> bool {
        !self.gone.is_empty() || !self.routes.table().new.is_empty()
    }

    fn write_news(&mut self, out: &mut Writer<'_>) {
        for address in std::mem::take(&mut self.gone) {
            let Some((id, _)) = self.local.remove(&address) else { continue };
            self.connection.unsubscribe(id);
            self.forget(&address);
            out.frame("UNSUBSCRIBE", &[("id", &spell(&address))]);
        }
        let new = std::mem::take(&mut self.routes.table().new);
        for address in new {
            let side = self.routes.table().sides.get(&address).copied();
            if let Some(Err(why)) = side.map(|side| self.subscribe(&address, side, out)) {
                tracing::warn!("uplink: replies to {} cannot cross: {why}", Quoted(&address.name));
                self.forget(&address);
            }
        }
    }

    /// No refusal ends the connection, since each is about one destination. A broker of release 0.1 refuses every
    /// subscription here, and has itself replaced the request's `reply-to`.
    fn frame(&mut self, frame: &Frame<'_>, now: u64) -> Result<()> {
        let answered = frame.get("receipt-id").and_then(|receipt| self.unanswered.remove(&*receipt));
        answered.inspect(|(_, message)| _ = self.routes.table().attempts.remove(message));
        match (frame.command, answered) {
            ("MESSAGE", _) if frame.get("browser").is_some() => self.gone.extend(self.far_one(frame, "subscription")),
            ("MESSAGE", _) => return self.receive(frame, now),
            ("RECEIPT", Some((id, message))) => {
                self.connection.settle(Settle::one(id, message, Disposition::Ack), None, None);
            }
            ("RECEIPT", None) => {}
            (_, Some((id, message))) => self.connection.hand_back(id, message, &refusal(frame)),
            (_, None) => {
                tracing::debug!("uplink: {}", refusal(frame));
                self.gone.extend(self.far_one(frame, "receipt-id"));
            }
        }
        Ok(())
    }

    fn event(&mut self, event: Event, out: &mut Writer<'_>) {
        match event {
            Event::Message(Delivered { subscription, message, .. }) => self.send(subscription, &message, out),
            Event::EndOfBrowse(id) => self.gone.extend(self.near.remove(&id)),
            Event::Reply(reply) => match *reply {
                Reply { receipt: Some(ack), error: None } => out.frame("ACK", &[("id", &ack)]),
                Reply { receipt: Some(ack), error: Some(why) } => {
                    tracing::warn!("uplink: reply {} is handed back to the other broker: {why}", Quoted(&ack));
                    out.frame("NACK", &[("id", &ack)]);
                }
                // The engine has closed the connection, or a reply was settled after its stand-in had gone.
                Reply { receipt: None, .. } => {}
            },
            Event::Ended(_, why) => self.connection.close(Some(*why)),
            Event::Temporary(..) | Event::Answer(_) => {}
        }
    }
}
