//! Deliveries to the client, and the packet ids of those at QoS 1 and 2.
//!
//! A message that is sent again must have the id that it had before. At QoS 1 the id follows from the message, so
//! nothing is stored. At QoS 2 a stored session keeps each id on disk before it uses it, since a second id for the same
//! message would deliver it twice.

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroU16;
use std::sync::Arc;

use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::Packet;
use rustc_hash::FxHashMap;
use tenantry_node::now_millis;

use super::codec::second_ack;
use super::notes::{Fact, Unconfirmed};
use super::session::{Expected, Session};
use super::subscriptions::Subscription;
use super::{convert, topics};
use crate::address::Address;
use crate::engine::{Connection, Delivered, Disposition, Settle, SubscriptionId};
use crate::message::MessageId;

/// The most deliveries that await an answer, unless the client asks for fewer.
const MAX_WINDOW: usize = 1024;
/// With this many ids in use, no further one is given out.
const MAX_IDS: usize = 60_000;

/// What a packet id is in use for.
#[derive(Clone, Copy)]
enum Flight {
    /// A PUBLISH, which awaits its PUBACK or its PUBREC.
    Published(SubscriptionId, MessageId, QoS),
    /// A PUBREL, which awaits its PUBCOMP.
    Released,
    /// An earlier connection's QoS 2 message, which the engine is about to deliver again.
    Reserved,
}

pub(super) struct Outbound {
    pub(super) window: usize,
    flights: FxHashMap<NonZeroU16, Flight>,
    /// The reserved ids, by the serial of their subscription and their message.
    reserved: HashMap<(u64, MessageId), NonZeroU16>,
    /// The deliveries that wait for room in the window.
    waiting: VecDeque<(Delivered, QoS)>,
}

impl Outbound {
    pub(super) fn new(receive_maximum: Option<NonZeroU16>) -> Self {
        let window = receive_maximum.map_or(MAX_WINDOW, |most| MAX_WINDOW.min(most.get().into()));
        Self { window, flights: FxHashMap::default(), reserved: HashMap::new(), waiting: VecDeque::new() }
    }

    fn has_room(&self) -> bool {
        self.flights.len() - self.reserved.len() < self.window && self.flights.len() < MAX_IDS
    }

    /// Drops the deliveries of a subscription that has ended, which the engine no longer counts against any limit.
    pub(super) fn forget(&mut self, subscription: SubscriptionId) {
        self.waiting.retain(|(delivered, _)| delivered.subscription != subscription);
    }

    pub(super) fn can_go_on(&self) -> bool {
        !self.waiting.is_empty() && self.has_room()
    }

    /// The id that follows from a message, or else a free one.
    #[inline]
    fn free_id(&self, serial: u64, message: MessageId) -> NonZeroU16 {
        let mut id = serial.wrapping_add(message.producer).wrapping_add(message.sequence) as u16;
        loop {
            match NonZeroU16::new(id).filter(|id| !self.flights.contains_key(id)) {
                Some(id) => return id,
                // A long odd step visits every id, and soon leaves a run of ids that are in use.
                None => id = id.wrapping_add(40_503),
            }
        }
    }
}

fn acknowledgement(subscription: SubscriptionId, message: MessageId) -> Settle {
    Settle::one(subscription, message, Disposition::Ack)
}

impl Subscription {
    fn shown(&self, stored: Address, delivered: &Delivered, connection: &Connection<'_>) -> String {
        let is_plain = self.view.is_plain_for(&delivered.message.envelope.destination);
        topics::topic(&if is_plain { connection.naming().present(stored) } else { stored })
    }

    #[inline]
    fn topic_of(&mut self, delivered: &Delivered, connection: &Connection<'_>) -> &bytestring::ByteString {
        let envelope = &delivered.message.envelope;
        let latest = self.latest.take().filter(|(latest, _)| Arc::ptr_eq(latest, envelope));
        let latest = latest.unwrap_or_else(|| {
            (envelope.clone(), self.shown(envelope.destination.clone(), delivered, connection).into())
        });
        &self.latest.insert(latest).1
    }
}

impl Session<'_> {
    #[inline]
    pub(super) fn deliver(&mut self, delivered: Delivered, out: &mut Vec<u8>) {
        let Some(subscription) = self.subscriptions.all.get_mut(&delivered.subscription) else { return };
        if let Some(held) = &mut subscription.held {
            return held.push(delivered);
        }
        if subscription.skips_system_topics && subscription.topic_of(&delivered, &self.connection).starts_with('$') {
            return self.settle(&delivered);
        }
        let mut qos = subscription.filter.qos;
        if qos != QoS::AtMostOnce {
            qos = qos.less_value(convert::qos_of(&delivered.message));
        }
        if qos == QoS::AtMostOnce {
            self.write_delivery(&delivered, None, qos, out);
            return self.settle(&delivered);
        }
        self.outbound.waiting.push_back((delivered, qos));
        self.send_waiting(out);
    }

    /// Acknowledges a delivery to the engine, if it needs that.
    #[inline]
    fn settle(&mut self, delivered: &Delivered) {
        if delivered.number > 0 {
            _ = self.connection.try_settle(acknowledgement(delivered.subscription, delivered.message.id()), None, None);
        }
    }

    #[inline]
    pub(super) fn send_waiting(&mut self, out: &mut Vec<u8>) {
        let start = out.len();
        while self.outbound.has_room()
            && out.len() - start < 256 << 10
            && let Some((delivered, qos)) = self.outbound.waiting.pop_front()
        {
            let (subscription, message) = (delivered.subscription, &delivered.message);
            let Some(serial) = self.subscriptions.all.get(&subscription).map(|it| it.filter.serial) else { continue };
            if let Some(id) = self.outbound.reserved.remove(&(serial, message.id())) {
                self.outbound.flights.insert(id, Flight::Published(subscription, message.id(), QoS::ExactlyOnce));
                self.write_delivery(&Delivered { redeliveries: 1, ..delivered }, Some(id), QoS::ExactlyOnce, out);
                continue;
            }
            if message.expires != 0 && message.has_expired(now_millis()) {
                self.settle(&delivered);
                continue;
            }
            let id = self.outbound.free_id(serial, message.id());
            self.outbound.flights.insert(id, Flight::Published(subscription, message.id(), qos));
            if qos == QoS::ExactlyOnce && self.is_stored {
                let fact =
                    Fact::Sent(id, Some(Unconfirmed { serial, message: message.id(), expires: message.expires }));
                let receipt = self.expect(Expected::Delivery(id, Delivered { redeliveries: 0, ..delivered }.into()));
                self.connection.note(fact.to_note(), None, None, receipt);
            } else {
                self.write_delivery(&delivered, Some(id), qos, out);
            }
        }
    }

    /// A message that is larger than the client takes counts as delivered, as the specification says.
    #[inline]
    pub(super) fn write_delivery(
        &mut self,
        delivered: &Delivered,
        packet_id: Option<NonZeroU16>,
        qos: QoS,
        out: &mut Vec<u8>,
    ) {
        let (message, connection) = (&delivered.message, &self.connection);
        let is_written = self.subscriptions.all.get_mut(&delivered.subscription).is_some_and(|subscription| {
            let (topic, payload) = (subscription.topic_of(delivered, connection).clone(), convert::payload(message));
            let properties = self.codec.is_v5().then(|| {
                let mut properties = convert::properties_of(message, &payload, now_millis());
                let reply_to = message.reply_to.clone().map(|stored| connection.naming().fence_reply_to(stored));
                properties.response_topic =
                    reply_to.map(|stored| subscription.shown(stored, delivered, connection).into());
                properties.subscription_ids.extend(subscription.filter.id);
                properties
            });
            let retain = convert::is_retained(message, subscription.filter.retain_as_published);
            let dup = packet_id.is_some() && delivered.redeliveries > 0;
            self.codec
                .write(Packet::Publish(Publish { dup, retain, qos, topic, packet_id, payload, properties }.into()), out)
        });
        packet_id.filter(|_| !is_written).into_iter().for_each(|id| self.end_flight(id));
    }

    /// Frees an id, and acknowledges its message to the engine if that has not been done.
    #[inline]
    fn end_flight(&mut self, id: NonZeroU16) {
        match self.outbound.flights.remove(&id) {
            Some(Flight::Published(subscription, message, qos)) if qos != QoS::ExactlyOnce || !self.is_stored => {
                // It fails if the subscription has ended meanwhile, and the message with it.
                _ = self.connection.try_settle(acknowledgement(subscription, message), None, None);
            }
            Some(Flight::Published(subscription, message, _)) => {
                self.connection.note(
                    Fact::Sent(id, None).removal(),
                    None,
                    Some(acknowledgement(subscription, message)),
                    None,
                );
            }
            Some(Flight::Released) if self.is_stored => {
                self.connection.note(Fact::Sent(id, None).removal(), None, None, None)
            }
            _ => {}
        }
    }

    #[inline]
    pub(super) fn on_puback(&mut self, id: NonZeroU16) {
        if matches!(self.outbound.flights.get(&id), Some(Flight::Published(_, _, QoS::AtLeastOnce))) {
            self.end_flight(id);
        }
    }

    pub(super) fn on_pubrec(&mut self, id: NonZeroU16, is_accepted: bool) {
        match self.outbound.flights.get(&id).copied() {
            Some(Flight::Published(_, _, QoS::ExactlyOnce)) if !is_accepted => self.end_flight(id),
            Some(Flight::Published(subscription, message, QoS::ExactlyOnce)) => {
                self.release(id, Some(acknowledgement(subscription, message)))
            }
            // The message is about to be sent again, and the client will answer that.
            Some(Flight::Reserved) => {}
            flight if is_accepted => {
                self.answer(Packet::PublishRelease(second_ack(id, matches!(flight, Some(Flight::Released)))))
            }
            _ => {}
        }
    }

    /// Sends PUBREL, once the message is sure not to be sent again.
    fn release(&mut self, id: NonZeroU16, settle: Option<Settle>) {
        self.outbound.flights.insert(id, Flight::Released);
        let receipt = self.expect(Expected::Packet(Packet::PublishRelease(second_ack(id, true)).into()));
        if self.is_stored {
            return self.connection.note(Fact::Sent(id, None).to_note(), None, settle, receipt);
        }
        settle.into_iter().for_each(|settle| _ = self.connection.try_settle(settle, None, None));
        self.connection.answer(Ok(()), receipt);
    }

    pub(super) fn on_pubcomp(&mut self, id: NonZeroU16) {
        if matches!(self.outbound.flights.get(&id), Some(Flight::Released)) {
            self.end_flight(id);
        }
    }

    /// Takes up the QoS 2 deliveries of an earlier connection. An id whose message will not come again is released.
    pub(super) fn resume_deliveries(&mut self, sent: Vec<(NonZeroU16, Option<Unconfirmed>)>) {
        let (serials, now): (std::collections::HashSet<_>, _) =
            (self.subscriptions.all.values().map(|it| it.filter.serial).collect(), now_millis());
        for (id, unconfirmed) in sent {
            match unconfirmed.filter(|it| serials.contains(&it.serial) && (it.expires == 0 || it.expires > now)) {
                Some(Unconfirmed { serial, message, .. }) => {
                    self.outbound.flights.insert(id, Flight::Reserved);
                    self.outbound.reserved.insert((serial, message), id);
                }
                None => self.release(id, None),
            }
        }
    }
}
