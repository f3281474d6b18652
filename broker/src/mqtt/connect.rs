//! From CONNECT to a session.

use std::net::SocketAddr;
use std::time::Duration;

use rmqtt_codec::error::DecodeError;
use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Connect, ConnectAck, ConnectAckReason, LastWill, Packet, PublishProperties};
use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::now_millis;

use super::codec::{Codec, MAX_HEADERS, peek};
use super::session::{MAX_ALIASES, RECEIVE_MAXIMUM, Session, check_payload};
use super::{convert, reasons, topics};
use crate::engine::{Connection, SessionRequest};
use crate::front::check_name;
use crate::guard::{Caller, Will};
use crate::message::java::malformed;
use crate::pump::{HeartBeat, first_frame};
use crate::server::Shared;
use crate::transport::Transport;

/// Why a client is not admitted, and the code that says so.
struct Refusal(ConnectAckReason, Error);

impl From<Error> for Refusal {
    fn from(why: Error) -> Self {
        Self(reasons::for_connect(&why), why)
    }
}

/// Reads CONNECT, and admits the client or tells it why not.
pub(crate) async fn open<'a>(
    broker: &'a Shared,
    transport: &mut Transport,
    remote: SocketAddr,
) -> Option<(Session<'a>, HeartBeat)> {
    transport.refuse_text();
    let parse =
        |input: &[u8]| Ok(peek(input, 0)?.map_or((None, 0), |(_, length)| (Some(input[..length].to_vec()), length)));
    let packet =
        first_frame(transport, parse).await.inspect_err(|why| broker.guard.refuse_stranger(remote, why)).ok()?;
    let known = Codec::for_connect(&packet);
    let is_known = known.is_some();
    // A client of an unknown version is answered as version 3 would.
    let mut codec = known.unwrap_or_else(|| Codec::V3(rmqtt_codec::v3::Codec::default()));
    let connect = read_connect(&mut codec, &packet, is_known)
        .inspect_err(|Refusal(_, why)| broker.guard.refuse_stranger(remote, why));
    if let (Codec::V5(_, limit), Ok(Connect { max_packet_size: Some(size), .. })) = (&mut codec, &connect) {
        *limit = size.get() as usize;
    }
    match connect.and_then(|connect| Ok((admit(broker, transport, remote, &connect)?, connect))) {
        Ok(((connection, notes, assigned), connect)) => {
            let ack = ConnectAck {
                session_present: notes.is_some(),
                assigned_client_id: assigned.map(Into::into),
                receive_max: RECEIVE_MAXIMUM,
                topic_alias_max: MAX_ALIASES,
                max_packet_size: Some((broker.config.frames.body + MAX_HEADERS) as u32),
                ..ConnectAck::default()
            };
            // The pump waits for twice as long as this, and MQTT for one and a half times the keep-alive.
            let expect = (connect.keep_alive > 0).then(|| Duration::from_millis(u64::from(connect.keep_alive) * 750));
            Some((
                Session::start(connection, codec, &connect, notes.unwrap_or_default(), ack),
                HeartBeat { send: None, expect },
            ))
        }
        Err(Refusal(reason_code, why)) => {
            let ack = ConnectAck { reason_code, reason_string: reasons::text(&why), ..ConnectAck::default() };
            _ = transport.send(|out| _ = codec.write(Packet::ConnectAck(ack.into()), out));
            None
        }
    }
}

fn read_connect(codec: &mut Codec, packet: &[u8], is_known: bool) -> Result<Connect, Refusal> {
    let refusal = |code, kind: ErrorKind, why: &str| Err(Refusal(code, kind.because(why)));
    match codec.read(packet) {
        _ if !is_known => {
            refusal(ConnectAckReason::UnsupportedProtocolVersion, ErrorKind::UnsupportedVersion, "use MQTT 3.1.1 or 5")
        }
        Ok(Packet::Connect(connect)) if connect.auth_method.is_some() => refusal(
            ConnectAckReason::BadAuthenticationMethod,
            ErrorKind::InvalidArgument,
            "use a certificate or a ticket",
        ),
        Ok(Packet::Connect(connect)) => match check_name("the client id", &connect.client_id) {
            Ok(()) => Ok(*connect),
            Err(why) => Err(Refusal(ConnectAckReason::ClientIdentifierNotValid, why)),
        },
        Err(DecodeError::InvalidClientId) => {
            let why = "a session that is resumed needs a client id";
            refusal(ConnectAckReason::ClientIdentifierNotValid, ErrorKind::InvalidArgument, why)
        }
        Ok(_) => Err(malformed("the first packet must be CONNECT").into()),
        Err(why) => Err(malformed(why).into()),
    }
}

type Admitted<'a> = (Connection<'a>, Option<Vec<crate::engine::Note>>, Option<String>);

/// It also gives the notes of a session that is resumed, and the client id if the broker chose that.
fn admit<'a>(
    broker: &'a Shared,
    transport: &Transport,
    remote: SocketAddr,
    connect: &Connect,
) -> Result<Admitted<'a>, Refusal> {
    let password = String::from_utf8_lossy(connect.password.as_deref().unwrap_or_default());
    let login = (connect.username.as_deref().unwrap_or_default(), &*password);
    let caller = broker.guard.admit_client(transport.peer_chain(), login, broker.config.tickets, remote);
    let caller = caller.map_err(|why| Refusal(reasons::for_admission(&why), why))?;
    let will = connect.last_will.as_ref().map(|will| check_will(broker, &caller, will)).transpose();
    let will = will.map_err(|Refusal(code, why)| Refusal(code, broker.guard.refuse(&caller, why)))?;
    let assigned = connect.client_id.is_empty().then(|| format!("{:032x}", fastrand::u128(..)));
    let request = SessionRequest { is_clean: connect.clean_start, expiry: connect.session_expiry_interval_secs, will };
    let (connection, notes) =
        Connection::open_session(broker, caller, assigned.as_deref().unwrap_or(&connect.client_id), request)?;
    Ok((connection, notes, assigned))
}

fn check_will(broker: &Shared, caller: &Caller, will: &LastWill) -> Result<Will, Refusal> {
    let LastWill { qos, retain, topic, message, correlation_data, content_type, user_properties, .. } = will.clone();
    let properties = PublishProperties {
        correlation_data,
        message_expiry_interval: will.message_expiry_interval,
        content_type,
        user_properties,
        is_utf8_payload: will.is_utf8_payload.unwrap_or(false),
        ..PublishProperties::default()
    };
    let publish =
        Publish { dup: false, retain, qos, topic, packet_id: None, payload: message, properties: Some(properties) };
    if !check_payload(&publish, broker.config.frames)? {
        return Err(Refusal(
            ConnectAckReason::PayloadFormatInvalid,
            malformed("the will is marked as UTF-8, and is not"),
        ));
    }
    let stored = |topic: &str| match topics::destination(topic) {
        Ok(given) => Ok(broker.guard.naming(caller).resolve(given)),
        Err(why) => Err(Refusal(ConnectAckReason::TopicNameInvalid, why)),
    };
    let names = (stored(&publish.topic)?, will.response_topic.as_deref().map(stored).transpose()?);
    let content = convert::content(&publish, now_millis());
    Ok(broker.guard.check_will(caller, names, content, will.will_delay_interval_sec.unwrap_or(0))?)
}
