//! Packets on the wire. rmqtt-codec reads and writes them. Here they are framed within the broker's limits, and those of
//! version 3 are given the form of version 5, so that the rest of the front end knows one set of packets.

use std::cell::RefCell;
use std::num::NonZeroU16;
use std::ops::Range;

use bytes::BytesMut;
use rmqtt_codec::error::DecodeError;
use rmqtt_codec::types::QoS;
use rmqtt_codec::v3;
use rmqtt_codec::v5::{self, ConnectAckReason, Packet};
use rmqtt_codec::version::{ProtocolVersion, VersionCodec};
use tenantry_core::{ErrorKind, Result};
use tokio_util::codec::{Decoder, Encoder};

use crate::message::java::malformed;

pub(super) const PUBLISH: u8 = 3;
pub(super) const SUBSCRIBE: u8 = 8;
pub(super) const UNSUBSCRIBE: u8 = 10;
const CONNECT: u8 = 1;
const PINGREQ: u8 = 12;
const DISCONNECT: u8 = 14;
/// The flag in a CONNECT.
const CLEAN_START: u8 = 0b10;
/// The most bytes in a packet other than PUBLISH, and in a PUBLISH beside its payload. Reading a list of short filters
/// or properties takes many times their size in memory.
pub(super) const MAX_HEADERS: usize = 256 << 10;

thread_local! {
    static OUTPUT: RefCell<BytesMut> = RefCell::default();
}

pub(super) enum Codec {
    V3(v3::Codec),
    /// With the size of the largest packet that the client takes.
    V5(v5::Codec, usize),
}

/// A number of one to four bytes, and how many those were, if all of them are there.
fn variable_length(bytes: &[u8]) -> Result<Option<(usize, usize)>> {
    match bytes.iter().take(4).position(|byte| *byte < 0x80) {
        Some(last) => {
            Ok(Some((bytes[..=last].iter().rfold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f)), last + 1)))
        }
        None if bytes.len() < 4 => Ok(None),
        None => Err(malformed("a length has more than four bytes")),
    }
}

fn too_large(what: &str, size: usize, limit: usize) -> tenantry_core::Error {
    ErrorKind::TooLarge.because(format!("{what} {size} bytes; the limit is {limit}"))
}

/// The type and the length of the packet at the start of `input`, if all of it is there.
#[inline]
pub(super) fn peek(input: &[u8], max_payload: usize) -> Result<Option<(u8, usize)>> {
    let Some((first, rest)) = input.split_first() else { return Ok(None) };
    let Some((remaining, width)) = variable_length(rest)? else { return Ok(None) };
    let (kind, length) = (first >> 4, 1 + width + remaining);
    let limit = MAX_HEADERS + if kind == PUBLISH { max_payload } else { 0 };
    if length > limit {
        return Err(too_large("the packet has", length, limit));
    }
    Ok((input.len() >= length).then_some((kind, length)))
}

/// Where a packet's fixed header ends.
fn after_header(packet: &[u8]) -> Option<usize> {
    Some(1 + variable_length(&packet[1..]).ok()??.1)
}

/// Where the string that starts at `at` ends.
fn after_string(packet: &[u8], at: usize) -> Option<usize> {
    Some(at + 2 + usize::from(u16::from_be_bytes(*packet.get(at..)?.first_chunk()?)))
}

/// Where the properties of a version 5 PUBLISH claim to be.
fn property_span(packet: &[u8]) -> Option<Range<usize>> {
    let at = after_string(packet, after_header(packet)?)? + if packet[0] & 0b110 == 0 { 0 } else { 2 };
    let (size, width) = variable_length(packet.get(at..)?).ok()??;
    Some(at + width..at + width + size)
}

/// Where the value of the message expiry interval is among the properties of a PUBLISH.
fn find_expiry(properties: &[u8]) -> Option<Range<usize>> {
    let mut at = 0;
    loop {
        at = match properties.get(at)? {
            0x01 => at + 2,
            0x02 => return Some(at + 1..at + 5),
            0x03 | 0x08 | 0x09 => after_string(properties, at + 1)?,
            0x23 => at + 3,
            0x26 => after_string(properties, after_string(properties, at + 1)?)?,
            _ => return None,
        };
    }
}

/// Rewrites two packets that version 5 allows and rmqtt-codec refuses. A message expiry interval of 0 becomes one of a
/// second. A CONNECT with no client id gets Clean Start, which changes nothing, since the id that it is given is new.
fn make_readable(packet: &[u8]) -> Option<Vec<u8>> {
    let mut packet = packet.to_vec();
    match packet[0] >> 4 {
        PUBLISH => {
            let span = property_span(&packet)?;
            let properties = packet.get_mut(span)?;
            let expiry = find_expiry(properties)?;
            properties.get_mut(expiry).filter(|it| **it == [0; 4])?[3] = 1;
        }
        CONNECT => {
            let flags = after_string(&packet, after_header(&packet)?)? + 1;
            *packet.get_mut(flags)? |= CLEAN_START;
        }
        _ => return None,
    }
    Some(packet)
}

/// The packet without its reason string, if it has one.
fn without_reason(packet: &Packet) -> Option<Packet> {
    let mut packet = if matches!(packet, Packet::Publish(_)) { return None } else { packet.clone() };
    match &mut packet {
        Packet::ConnectAck(ack) => ack.reason_string.take(),
        Packet::PublishAck(ack) | Packet::PublishReceived(ack) => ack.reason_string.take(),
        Packet::SubscribeAck(ack) => ack.reason_string.take(),
        Packet::Disconnect(disconnect) => disconnect.reason_string.take(),
        _ => None,
    }
    .map(|_| packet)
}

pub(super) fn ack(packet_id: NonZeroU16, reason_code: v5::PublishAckReason) -> v5::PublishAck {
    v5::PublishAck { packet_id, reason_code, properties: Vec::new(), reason_string: None }
}

/// A PUBREL or a PUBCOMP.
pub(super) fn second_ack(packet_id: NonZeroU16, is_known: bool) -> v5::PublishAck2 {
    let reason_code = if is_known { v5::PublishAck2Reason::Success } else { v5::PublishAck2Reason::PacketIdNotFound };
    v5::PublishAck2 { packet_id, reason_code, properties: Vec::new(), reason_string: None }
}

impl Codec {
    /// The codec for the version that a whole CONNECT names, unless that is unknown.
    pub(super) fn for_connect(packet: &[u8]) -> Option<Self> {
        Some(match VersionCodec.decode(&mut packet.into()).ok()?? {
            ProtocolVersion::MQTT3 => Self::V3(v3::Codec::default()),
            ProtocolVersion::MQTT5 => Self::V5(v5::Codec::default(), usize::MAX),
        })
    }

    pub(super) fn is_v5(&self) -> bool {
        matches!(self, Self::V5(..))
    }

    /// Reads one whole packet.
    #[inline]
    pub(super) fn read(&mut self, packet: &[u8]) -> Result<Packet, DecodeError> {
        let (kind, is_v5) = (packet[0] >> 4, self.is_v5());
        if is_v5
            && kind == PUBLISH
            && let Some(span) = property_span(packet).filter(|it| it.len() > MAX_HEADERS)
        {
            return Err(DecodeError::MaxSizeExceeded { size: span.len() as u32, max: MAX_HEADERS as u32 });
        }
        if (kind == PINGREQ || kind == DISCONNECT && !is_v5) && packet.len() > 2 {
            return Err(DecodeError::InvalidLength);
        }
        self.decode(packet)
            .or_else(|why| is_v5.then(|| make_readable(packet)).flatten().map_or(Err(why), |it| self.decode(&it)))
    }

    #[inline]
    fn decode(&mut self, packet: &[u8]) -> Result<Packet, DecodeError> {
        // The codec wants room for the next packet's header, and would otherwise allocate that.
        let mut bytes = BytesMut::with_capacity(packet.len() + 8);
        bytes.extend_from_slice(packet);
        let packet = match self {
            Self::V3(codec) => codec.decode(&mut bytes)?.and_then(|(packet, _)| from_v3(packet)),
            Self::V5(codec, _) => {
                // A codec that has failed stays in the middle of that packet, so a copy is used.
                let mut copy = codec.clone();
                let decoded = copy.decode(&mut bytes)?;
                *codec = copy;
                decoded.map(|(packet, _)| packet)
            }
        };
        packet.ok_or(DecodeError::UnsupportedPacketType)
    }

    /// Appends a packet, and says whether it could. It cannot if that is larger than the client takes, even
    /// without its reason string.
    #[inline]
    pub(super) fn write(&mut self, packet: Packet, out: &mut Vec<u8>) -> bool {
        let brief = matches!(self, Self::V5(_, ..usize::MAX)).then(|| without_reason(&packet)).flatten();
        self.encode(packet, out) || brief.is_some_and(|packet| self.encode(packet, out))
    }

    #[inline]
    fn encode(&mut self, packet: Packet, out: &mut Vec<u8>) -> bool {
        OUTPUT.with_borrow_mut(|buffer| {
            let is_written = match self {
                Self::V3(codec) => to_v3(packet).is_none_or(|packet| codec.encode(packet, buffer).is_ok()),
                // The codec's own limit is inexact, and its arithmetic overflows at a small one.
                Self::V5(codec, limit) => codec.encode(packet, buffer).is_ok() && buffer.len() <= *limit,
            };
            out.extend_from_slice(if is_written { buffer } else { &[] });
            buffer.clear();
            if buffer.capacity() > MAX_HEADERS {
                *buffer = BytesMut::new();
            }
            is_written
        })
    }
}

/// Gives `None` for a packet that only a server sends.
fn from_v3(packet: v3::Packet) -> Option<Packet> {
    Some(match packet {
        v3::Packet::Publish(publish) => Packet::Publish(publish),
        v3::Packet::PublishAck { packet_id } => Packet::PublishAck(ack(packet_id, v5::PublishAckReason::Success)),
        v3::Packet::PublishReceived { packet_id } => {
            Packet::PublishReceived(ack(packet_id, v5::PublishAckReason::Success))
        }
        v3::Packet::PublishRelease { packet_id } => Packet::PublishRelease(second_ack(packet_id, true)),
        v3::Packet::PublishComplete { packet_id } => Packet::PublishComplete(second_ack(packet_id, true)),
        v3::Packet::Subscribe { packet_id, topic_filters } => {
            let retain_handling = v5::RetainHandling::AtSubscribe;
            let options =
                |qos| v5::SubscriptionOptions { qos, no_local: false, retain_as_published: false, retain_handling };
            let topic_filters = topic_filters.into_iter().map(|(filter, qos)| (filter, options(qos))).collect();
            Packet::Subscribe(v5::Subscribe { packet_id, id: None, user_properties: Vec::new(), topic_filters })
        }
        v3::Packet::Unsubscribe { packet_id, topic_filters } => {
            Packet::Unsubscribe(v5::Unsubscribe { packet_id, user_properties: Vec::new(), topic_filters })
        }
        v3::Packet::PingRequest => Packet::PingRequest,
        v3::Packet::Disconnect => Packet::Disconnect(v5::Disconnect::default()),
        v3::Packet::Connect(connect) => Packet::Connect(from_v3_connect(*connect).into()),
        v3::Packet::ConnectAck(_)
        | v3::Packet::SubscribeAck { .. }
        | v3::Packet::UnsubscribeAck { .. }
        | v3::Packet::PingResponse => return None,
    })
}

fn from_v3_connect(connect: v3::Connect) -> v5::Connect {
    let v3::Connect { clean_session, keep_alive, last_will, client_id, username, password, .. } = connect;
    let last_will = last_will.map(|v3::LastWill { qos, retain, topic, message }| v5::LastWill {
        qos,
        retain,
        topic,
        message,
        will_delay_interval_sec: None,
        correlation_data: None,
        message_expiry_interval: None,
        content_type: None,
        user_properties: Vec::new(),
        is_utf8_payload: None,
        response_topic: None,
    });
    let (clean_start, session_expiry_interval_secs) = (clean_session, if clean_session { 0 } else { u32::MAX });
    v5::Connect {
        clean_start,
        keep_alive,
        session_expiry_interval_secs,
        last_will,
        client_id,
        username,
        password,
        ..v5::Connect::default()
    }
}

/// Gives `None` for a packet that version 3 has no form for.
fn to_v3(packet: Packet) -> Option<v3::Packet> {
    Some(match packet {
        Packet::Publish(publish) => v3::Packet::Publish(publish),
        Packet::PublishAck(ack) => v3::Packet::PublishAck { packet_id: ack.packet_id },
        Packet::PublishReceived(ack) => v3::Packet::PublishReceived { packet_id: ack.packet_id },
        Packet::PublishRelease(ack) => v3::Packet::PublishRelease { packet_id: ack.packet_id },
        Packet::PublishComplete(ack) => v3::Packet::PublishComplete { packet_id: ack.packet_id },
        Packet::SubscribeAck(ack) => {
            let granted = |reason| {
                QoS::try_from(reason as u8).map_or(v3::SubscribeReturnCode::Failure, v3::SubscribeReturnCode::Success)
            };
            v3::Packet::SubscribeAck { packet_id: ack.packet_id, status: ack.status.into_iter().map(granted).collect() }
        }
        Packet::UnsubscribeAck(ack) => v3::Packet::UnsubscribeAck { packet_id: ack.packet_id },
        Packet::PingResponse => v3::Packet::PingResponse,
        Packet::ConnectAck(ack) => {
            let return_code = match ack.reason_code {
                ConnectAckReason::Success => v3::ConnectAckReason::ConnectionAccepted,
                ConnectAckReason::UnsupportedProtocolVersion => v3::ConnectAckReason::UnacceptableProtocolVersion,
                ConnectAckReason::ClientIdentifierNotValid => v3::ConnectAckReason::IdentifierRejected,
                ConnectAckReason::BadUserNameOrPassword => v3::ConnectAckReason::BadUserNameOrPassword,
                ConnectAckReason::NotAuthorized => v3::ConnectAckReason::NotAuthorized,
                ConnectAckReason::QuotaExceeded | ConnectAckReason::ServerUnavailable => {
                    v3::ConnectAckReason::ServiceUnavailable
                }
                _ => return None,
            };
            v3::Packet::ConnectAck(v3::ConnectAck { return_code, session_present: ack.session_present })
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_is_found_exactly_when_its_last_byte_is_there() {
        for (mut codec, size) in [0, 100, 200, 20_000].into_iter().flat_map(|size| {
            [(Codec::V3(v3::Codec::default()), size), (Codec::V5(v5::Codec::default(), usize::MAX), size)]
        }) {
            let (payload, mut wire) = (bytes::Bytes::from(vec![7; size]), Vec::new());
            let (topic, packet_id) = ("a/b".into(), NonZeroU16::new(9));
            let publish = rmqtt_codec::types::Publish {
                dup: false,
                retain: true,
                qos: QoS::AtLeastOnce,
                topic,
                packet_id,
                payload,
                properties: None,
            };
            assert!(codec.write(Packet::Publish(publish.clone().into()), &mut wire));
            assert!((0..wire.len()).all(|cut| peek(&wire[..cut], size).unwrap().is_none()));
            assert_eq!(peek(&wire, size).unwrap(), Some((PUBLISH, wire.len())));
            assert!(matches!(codec.read(&wire), Ok(Packet::Publish(read)) if read.payload == publish.payload));
        }
    }

    #[test]
    fn a_length_is_refused_before_its_bytes_arrive() {
        let kind = |input: &[u8]| peek(input, 1 << 20).map_err(|why| why.kind());
        assert_eq!(kind(&[0x30, 0xff, 0xff, 0x3f]), Ok(None));
        assert_eq!(kind(&[0x82, 0xff, 0xff, 0x3f]), Err(ErrorKind::TooLarge));
        assert_eq!(kind(&[0x30, 0xff, 0xff, 0xff, 0x7f]), Err(ErrorKind::TooLarge));
        assert_eq!(kind(&[0x30, 0xff, 0xff, 0xff, 0xff]), Err(ErrorKind::Malformed));
    }

    #[test]
    fn damaged_packets_are_read_or_refused() {
        let bodies: [(u8, &[u8]); 6] = [
            (0x10, b"\0\x04MQTT\x04\xce\0\x09\0\x01c\0\x01t\0\x01w\0\x01u\0\x01p"),
            (0x10, b"\0\x04MQTT\x05\x0c\0\x09\x05\x11\0\0\0\x01\0\0\x05\x18\0\0\0\x01\0\x01t\0\x01w"),
            (0x32, b"\0\x01t\0\x01\x12\x01\x01\x26\0\x01a\0\x01b\x08\0\x01r\x02\0\0\0\0body"),
            (0x82, b"\0\x01\x02\x0b\x01\0\x01a\x01\0\x01b\x2e"),
            (0x40, b"\0\x01\x80\x04\x1f\0\x01a"),
            (0xe0, b"\x04\x05\x11\0\0\0\x01"),
        ];
        let read = |first: u8, body: &[u8]| {
            let packet = [&[first, body.len() as u8][..], body].concat();
            let codecs = [Codec::V3(v3::Codec::default()), Codec::V5(v5::Codec::default(), usize::MAX)];
            codecs.into_iter().chain(Codec::for_connect(&packet)).filter_map(|mut it| it.read(&packet).ok()).count()
        };
        let mut rng = fastrand::Rng::with_seed(1);
        for (first, body) in bodies {
            assert!(read(first, body) > 0, "{body:?}");
            for _ in 0..10_000 {
                let mut body = body.to_vec();
                for _ in 0..rng.usize(..3) {
                    let at = rng.usize(..body.len());
                    body[at] = if rng.bool() { rng.u8(..) } else { rng.u8(..44) };
                }
                body.truncate(rng.usize(..2 * body.len()));
                read(first, &body);
            }
        }
    }

    #[test]
    fn random_packets_are_read_or_refused() {
        let (mut rng, mut read) = (fastrand::Rng::with_seed(1), 0);
        for round in 0..20_000 {
            let body: Vec<_> =
                (0..rng.usize(..12)).map(|_| rng.choice([0, 0, 0, 1, 2, 38, b'a', 0xff]).unwrap()).collect();
            let packet = [&[rng.u8(..), body.len() as u8][..], &body].concat();
            let mut codec = if round % 2 == 0 {
                Codec::V3(v3::Codec::default())
            } else {
                Codec::V5(v5::Codec::default(), usize::MAX)
            };
            read += usize::from(codec.read(&packet).is_ok());
        }
        assert!((100..10_000).contains(&read), "{read}");
    }
}
