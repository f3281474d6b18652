//! A connected client: its packets become requests, and the engine's events become packets.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZeroU16;

use bytestring::ByteString;
use rmqtt_codec::error::DecodeError;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{Connect, ConnectAck, Disconnect, DisconnectReasonCode, Packet, PublishAckReason};
use tenantry_core::{Error, ErrorKind, Result};

use super::codec::{self, Codec, ack, second_ack};
use super::notes::Fact;
use super::outbound::Outbound;
use super::subscriptions::Subscriptions;
use super::{convert, reasons, topics};
use crate::engine::{Connection, Delivered, Event, Note, Receipt, Remembered, Reply, SubscriptionId};
use crate::guard::{Outgoing, Writable};
use crate::message::java::malformed;
use crate::pump::{Intake, Protocol, Taken};
use crate::stomp::FrameLimits;

/// The most topic aliases that a client may set.
pub(super) const MAX_ALIASES: u16 = 64;
/// The most publications that a client of version 5 may leave unfinished. It is enforced at QoS 2, where each takes room
/// in the session until the client releases it.
pub(super) const RECEIVE_MAXIMUM: NonZeroU16 = NonZeroU16::new(4096).unwrap();

pub(crate) struct Session<'a> {
    pub(super) connection: Connection<'a>,
    pub(super) codec: Codec,
    pub(super) subscriptions: Subscriptions,
    pub(super) outbound: Outbound,
    /// Whether the session's state is stored, because it outlives this connection or has outlived an earlier one.
    pub(super) is_stored: bool,
    /// Whether CONNECT asked for the session to outlive the connection.
    has_expiry: bool,
    /// The ids of the client's QoS 2 publications that await their PUBREL.
    received: BTreeSet<NonZeroU16>,
    aliases: BTreeMap<NonZeroU16, ByteString>,
    checked: Remembered,
    /// What to write for each of the engine's next answers.
    expected: VecDeque<Expected>,
    is_accepted: bool,
    /// Whether the client has been told that the connection ends, or is to be told nothing more.
    is_over: bool,
    /// The code for the DISCONNECT, where the error that closes the connection is not precise enough.
    ending: Option<DisconnectReasonCode>,
}

/// What is written once a request has been applied and stored.
pub(super) enum Expected {
    /// The PUBACK or PUBREC of a publication, with the code that it gets if it fails, where the error does not tell.
    Publication(NonZeroU16, QoS, Option<PublishAckReason>),
    /// A CONNACK or a SUBACK, after which these subscriptions' messages may follow.
    Opening(Box<Packet>, Vec<SubscriptionId>),
    /// A QoS 2 delivery whose id has been stored.
    Delivery(NonZeroU16, Box<Delivered>),
    Packet(Box<Packet>),
}

/// The memory that an answer takes while it waits.
fn kept_size(packet: &Packet) -> usize {
    size_of::<Packet>()
        + match packet {
            Packet::SubscribeAck(ack) => ack.status.len() + ack.reason_string.as_ref().map_or(0, |it| it.len()),
            Packet::UnsubscribeAck(ack) => ack.status.len(),
            _ => 0,
        }
}

pub(super) fn protocol_error(why: &str) -> Error {
    ErrorKind::InvalidArgument.because(why)
}

/// Fails for a publication that is too large, and otherwise says whether its payload is what it claims to be.
#[inline]
pub(super) fn check_payload(publish: &Publish, limits: FrameLimits) -> Result<bool> {
    limits.check_body(publish.payload.len())?;
    let Some(properties) = &publish.properties else { return Ok(true) };
    let bytes = properties.user_properties.iter().map(|(name, value)| name.len() + value.len()).sum();
    limits.check_properties(properties.user_properties.len(), bytes)?;
    let mut texts =
        properties.user_properties.iter().flat_map(|(name, value)| [name, value]).chain(&properties.content_type);
    if texts.any(|text| text.contains('\0')) {
        return Err(malformed("a property holds a NUL"));
    }
    Ok(!properties.is_utf8_payload || str::from_utf8(&publish.payload).is_ok())
}

impl<'a> Protocol<'a> for Session<'a> {
    fn connection(&mut self) -> &mut Connection<'a> {
        &mut self.connection
    }

    #[inline]
    fn take(&mut self, input: &[u8], intake: &mut Intake) -> Result<Taken> {
        let Some((kind, length)) = codec::peek(input, self.connection.config().frames.body)? else {
            return Ok(Taken::Nothing(0));
        };
        let may_go = match kind {
            codec::PUBLISH => intake.may_send(&self.connection),
            codec::SUBSCRIBE | codec::UNSUBSCRIBE => intake.is_first,
            _ => true,
        };
        if !may_go {
            return Ok(Taken::Later);
        }
        let packet = self.codec.read(&input[..length]).map_err(|why| match why {
            DecodeError::MaxSizeExceeded { max, .. } => {
                ErrorKind::TooLarge.because(format!("the properties have more than {max} bytes"))
            }
            DecodeError::InvalidTopicFilter => protocol_error("the packet has no filter, or an empty one"),
            why => malformed(why),
        })?;
        self.packet(packet, intake).map(|()| Taken::Frame(length))
    }

    #[inline]
    fn event(&mut self, event: Event, out: &mut Vec<u8>) {
        match event {
            _ if self.is_over => {}
            Event::Message(delivered) => self.deliver(delivered, out),
            Event::Reply(reply) => self.write_reply(*reply, out),
            // MQTT cannot tell a client that one subscription has ended.
            Event::Ended(subscription, _) => self.forget_subscription(subscription),
            Event::EndOfBrowse(_) | Event::Temporary(..) | Event::Answer(_) => {}
        }
    }

    fn has_news(&self) -> bool {
        !self.is_over && self.outbound.can_go_on()
    }

    fn write_news(&mut self, out: &mut Vec<u8>) {
        self.send_waiting(out);
    }
}

impl<'a> Session<'a> {
    /// Takes up what the `notes` say, and has `ack` written once the session is stored.
    pub(super) fn start(
        mut connection: Connection<'a>,
        codec: Codec,
        connect: &Connect,
        notes: Vec<Note>,
        ack: ConnectAck,
    ) -> Self {
        connection.closes_at_refusal = !codec.is_v5();
        let has_expiry = connect.session_expiry_interval_secs > 0;
        let (subscriptions, received, aliases, checked, expected) = Default::default();
        let mut session = Self {
            connection,
            codec,
            subscriptions,
            outbound: Outbound::new(connect.receive_max),
            is_stored: has_expiry || ack.session_present,
            has_expiry,
            received,
            aliases,
            checked,
            expected,
            is_accepted: false,
            is_over: false,
            ending: None,
        };
        let (mut opened, mut sent, mut outcome) = (Vec::new(), Vec::new(), Ok(()));
        for fact in notes.iter().filter_map(Fact::from_note) {
            match fact {
                Fact::Subscribed(name, filter) => match session.resume_subscription(name, filter) {
                    Ok(id) => opened.extend(id),
                    Err(why) => outcome = Err(why),
                },
                // An id that another agent left open would have this one's message taken for a repeat.
                Fact::Received(id, sender) => {
                    session.received.extend((sender == session.connection.caller().label).then_some(id))
                }
                Fact::Sent(id, unconfirmed) => sent.push((id, unconfirmed)),
            }
        }
        let receipt = session.expect(Expected::Opening(Packet::ConnectAck(ack.into()).into(), opened));
        session.connection.answer(outcome, receipt);
        session.resume_deliveries(sent);
        session
    }

    /// The receipt for a request whose answer is awaited. The engine answers in order, so it need say nothing. It is as
    /// long as the packet that is kept here, because the engine bounds a client's unread answers by their receipts.
    #[inline]
    pub(super) fn expect(&mut self, expected: Expected) -> Receipt {
        let size = match &expected {
            Expected::Publication(..) | Expected::Delivery(..) => 0,
            Expected::Opening(packet, opened) => kept_size(packet) + size_of_val(&opened[..]),
            Expected::Packet(packet) => kept_size(packet),
        };
        self.expected.push_back(expected);
        Some(" ".repeat(size).into())
    }

    /// Writes a packet once the requests so far have been stored.
    pub(super) fn answer(&mut self, packet: Packet) {
        let receipt = self.expect(Expected::Packet(packet.into()));
        self.connection.answer(Ok(()), receipt);
    }

    /// An error closes the connection.
    #[inline]
    fn packet(&mut self, packet: Packet, intake: &mut Intake) -> Result<()> {
        match packet {
            Packet::Publish(publish) => return self.publish(*publish, intake.clock),
            Packet::PublishAck(ack) => self.on_puback(ack.packet_id),
            Packet::PublishReceived(ack) => self.on_pubrec(ack.packet_id, (ack.reason_code as u8) < 0x80),
            Packet::PublishComplete(ack) => self.on_pubcomp(ack.packet_id),
            Packet::PublishRelease(release) => {
                let (id, is_known) = (release.packet_id, self.received.remove(&release.packet_id));
                if is_known && self.is_stored {
                    self.connection.note(self.receipt_of(id).removal(), None, None, None);
                }
                self.answer(Packet::PublishComplete(second_ack(id, is_known)));
            }
            Packet::Subscribe(subscribe) => return self.subscribe(subscribe),
            Packet::Unsubscribe(unsubscribe) => return self.unsubscribe(unsubscribe),
            Packet::PingRequest => self.answer(Packet::PingResponse),
            Packet::Disconnect(Disconnect { reason_code, session_expiry_interval_secs: expiry, .. }) => {
                if !self.has_expiry && expiry.is_some_and(|expiry| expiry > 0) {
                    return Err(protocol_error("DISCONNECT cannot give an expiry to a session that had none"));
                }
                let keeps_will = reason_code != DisconnectReasonCode::NormalDisconnection;
                self.connection.part(expiry.filter(|_| self.has_expiry), keeps_will);
            }
            _ => return Err(protocol_error("a connected client may not send this packet")),
        }
        Ok(())
    }

    fn receipt_of(&self, id: NonZeroU16) -> Fact {
        Fact::Received(id, self.connection.caller().label.clone())
    }

    fn fail_with(&mut self, code: DisconnectReasonCode, why: &str) -> Error {
        self.ending = Some(code);
        protocol_error(why)
    }

    /// Fills in or remembers the topic of a publication that has an alias.
    fn apply_alias(&mut self, publish: &mut Publish, alias: NonZeroU16) -> Result<()> {
        if alias.get() > MAX_ALIASES {
            return Err(self.fail_with(DisconnectReasonCode::TopicAliasInvalid, "the topic alias is above the maximum"));
        }
        if publish.topic.is_empty() {
            publish.topic =
                self.aliases.get(&alias).cloned().ok_or_else(|| protocol_error("the topic alias has not been set"))?;
        } else {
            // A copy is kept, because the topic is a slice of the whole packet.
            self.aliases.insert(alias, (*publish.topic).into());
        }
        Ok(())
    }

    #[inline]
    fn publish(&mut self, mut publish: Publish, now: u64) -> Result<()> {
        if let Some(alias) = publish.properties.as_ref().and_then(|properties| properties.topic_alias) {
            self.apply_alias(&mut publish, alias)?;
        }
        if topics::is_ill_formed(&publish.topic) {
            return Err(self.fail_with(
                DisconnectReasonCode::TopicNameInvalid,
                "a topic name must not be empty or hold a wildcard",
            ));
        }
        if publish.properties.as_ref().is_some_and(|it| !it.subscription_ids.is_empty())
            || publish.dup && publish.packet_id.is_none()
        {
            return Err(protocol_error("the PUBLISH has a subscription identifier, or is a duplicate at QoS 0"));
        }
        if self.codec.is_v5()
            && self.received.len() >= RECEIVE_MAXIMUM.get().into()
            && publish.qos == QoS::ExactlyOnce
            && publish.packet_id.is_some_and(|id| !self.received.contains(&id))
        {
            let why = "too many QoS 2 publications await their PUBREL; keep to the Receive Maximum";
            return Err(self.fail_with(DisconnectReasonCode::ReceiveMaximumExceeded, why));
        }
        let message = match check_payload(&publish, self.connection.config().frames)? {
            true => self.message(&publish, now),
            false => Err((
                malformed("the payload is marked as UTF-8, and is not"),
                Some(PublishAckReason::PayloadFormatInvalid),
            )),
        };
        let code = message.as_ref().err().and_then(|(_, code)| *code);
        let receipt = publish.packet_id.and_then(|id| self.expect(Expected::Publication(id, publish.qos, code)));
        match (message, publish.packet_id.filter(|_| publish.qos == QoS::ExactlyOnce)) {
            (_, Some(id)) if !self.received.insert(id) => self.connection.answer(Ok(()), receipt),
            (Ok(message), Some(id)) if self.is_stored => {
                self.connection.note(self.receipt_of(id).to_note(), Some(message), None, receipt)
            }
            (Ok(message), _) => self.connection.send(message, receipt),
            (Err((why, _)), _) => self.connection.answer(Err(why), receipt),
        }
        Ok(())
    }

    #[inline]
    fn message(&mut self, publish: &Publish, now: u64) -> Result<Outgoing, (Error, Option<PublishAckReason>)> {
        let stored = |topic: &str| match topics::destination(topic) {
            Ok(given) => Ok(self.connection.naming().resolve(given)),
            Err(why) => Err((why, Some(PublishAckReason::TopicNameInvalid))),
        };
        let to: Writable = match self.checked.get(&publish.topic, &self.connection) {
            Some(known) => known,
            None => {
                let checked = self.connection.check_write(stored(&publish.topic)?).map_err(|why| (why, None))?;
                self.checked.insert(&publish.topic, &checked);
                checked
            }
        };
        let reply_to =
            publish.properties.as_ref().and_then(|it| it.response_topic.as_deref()).map(stored).transpose()?;
        let reply_to =
            reply_to.map(|address| self.connection.check_reply_to(address)).transpose().map_err(|why| (why, None))?;
        self.connection.message(to, reply_to.as_ref(), convert::content(publish, now)).map_err(|why| (why, None))
    }

    #[inline]
    fn write_reply(&mut self, Reply { receipt, error }: Reply, out: &mut Vec<u8>) {
        match (receipt.and_then(|_| self.expected.pop_front()), error) {
            (Some(Expected::Publication(id, qos, code)), error) if error.is_none() || self.codec.is_v5() => {
                let mut ack = ack(
                    id,
                    error.as_ref().map_or(PublishAckReason::Success, |why| code.unwrap_or(reasons::for_publish(why))),
                );
                ack.reason_string = error.as_ref().and_then(reasons::text);
                if qos == QoS::ExactlyOnce && error.is_some() {
                    self.received.remove(&id);
                }
                self.codec.write(
                    if qos == QoS::ExactlyOnce { Packet::PublishReceived(ack) } else { Packet::PublishAck(ack) },
                    out,
                );
            }
            (Some(Expected::Opening(packet, subscriptions)), None) => {
                if !self.codec.write(*packet, out) {
                    let why =
                        ErrorKind::TooLarge.because("the answer is larger than the Maximum Packet Size; raise that");
                    self.connection.close(Some(why.clone()));
                    return self.write_ending(&why, out);
                }
                self.is_accepted = true;
                self.open_subscriptions(&subscriptions, out);
            }
            (Some(Expected::Delivery(id, delivered)), None) => {
                self.write_delivery(&delivered, Some(id), QoS::ExactlyOnce, out)
            }
            (Some(Expected::Packet(packet)), None) => _ = self.codec.write(*packet, out),
            (Some(_), Some(why)) => {
                self.connection.close(Some(why.clone()));
                self.write_ending(&why, out);
            }
            (None, Some(why)) if self.connection.why_closed().as_ref() == Some(&why) => self.write_ending(&why, out),
            // A refused publication at QoS 0 is dropped, since nothing confirms one.
            _ => {}
        }
    }

    fn write_ending(&mut self, why: &Error, out: &mut Vec<u8>) {
        let reason_string = reasons::text(why);
        let packet = match self.is_accepted {
            true => {
                let reason_code = self.ending.unwrap_or(reasons::for_disconnect(why));
                Packet::Disconnect(Disconnect { reason_code, reason_string, ..Disconnect::default() })
            }
            false => Packet::ConnectAck(
                ConnectAck { reason_code: reasons::for_connect(why), reason_string, ..ConnectAck::default() }.into(),
            ),
        };
        self.codec.write(packet, out);
        self.is_over = true;
    }
}
