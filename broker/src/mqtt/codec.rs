//! Packets on the wire. rmqtt-codec reads and writes them. Here they are framed within the broker's limits, and those of
//! version 3 are given the form of version 5, so that the rest of the front end knows one set of packets.

use std::cell::RefCell;
use std::num::NonZeroU16;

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
/// The most bytes in a packet other than PUBLISH, and in a PUBLISH beside its payload. Reading a list of short filters
/// or properties takes many times their size in memory.
pub(super) const MAX_HEADERS: usize = 256 << 10;

thread_local! {
    static OUTPUT: RefCell<BytesMut> = RefCell::default();
}

pub(super) enum Codec {
    V3(v3::Codec),
    V5(v5::Codec),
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

/// The bytes that the properties of a version 5 PUBLISH claim to take.
fn property_bytes(packet: &[u8]) -> Option<usize> {
    let header = 1 + variable_length(&packet[1..]).ok()??.1;
    let topic = usize::from(u16::from_be_bytes(*packet[header..].first_chunk()?));
    let id = if packet[0] & 0b110 == 0 { 0 } else { 2 };
    Some(variable_length(packet.get(header + 2 + topic + id..)?).ok()??.0)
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
            ProtocolVersion::MQTT5 => Self::V5(v5::Codec::default()),
        })
    }

    pub(super) fn is_v5(&self) -> bool {
        matches!(self, Self::V5(_))
    }

    /// Reads one whole packet.
    #[inline]
    pub(super) fn read(&mut self, packet: &[u8]) -> Result<Packet, DecodeError> {
        if self.is_v5()
            && packet[0] >> 4 == PUBLISH
            && let Some(size) = property_bytes(packet).filter(|it| *it > MAX_HEADERS)
        {
            return Err(DecodeError::MaxSizeExceeded { size: size as u32, max: MAX_HEADERS as u32 });
        }
        // The codec wants room for the next packet's header, and would otherwise allocate that.
        let mut bytes = BytesMut::with_capacity(packet.len() + 8);
        bytes.extend_from_slice(packet);
        let packet = match self {
            Self::V3(codec) => codec.decode(&mut bytes)?.and_then(|(packet, _)| from_v3(packet)),
            Self::V5(codec) => codec.decode(&mut bytes)?.map(|(packet, _)| packet),
        };
        packet.ok_or(DecodeError::UnsupportedPacketType)
    }

    /// Appends a packet, and says whether it could. It cannot if that is larger than the client takes.
    #[inline]
    pub(super) fn write(&mut self, packet: Packet, out: &mut Vec<u8>) -> bool {
        OUTPUT.with_borrow_mut(|buffer| {
            let is_written = match self {
                Self::V3(codec) => to_v3(packet).is_none_or(|packet| codec.encode(packet, buffer).is_ok()),
                Self::V5(codec) => codec.encode(packet, buffer).is_ok(),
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
        for (mut codec, size) in [0, 100, 200, 20_000]
            .into_iter()
            .flat_map(|size| [(Codec::V3(v3::Codec::default()), size), (Codec::V5(v5::Codec::default()), size)])
        {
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
    fn random_packets_are_read_or_refused() {
        let (mut rng, mut read) = (fastrand::Rng::with_seed(1), 0);
        for round in 0..20_000 {
            let body: Vec<_> =
                (0..rng.usize(..12)).map(|_| rng.choice([0, 0, 0, 1, 2, 38, b'a', 0xff]).unwrap()).collect();
            let packet = [&[rng.u8(..), body.len() as u8][..], &body].concat();
            let mut codec =
                if round % 2 == 0 { Codec::V3(v3::Codec::default()) } else { Codec::V5(v5::Codec::default()) };
            read += usize::from(codec.read(&packet).is_ok());
        }
        assert!((100..10_000).contains(&read), "{read}");
    }
}
