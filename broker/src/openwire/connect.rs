//! From WireFormatInfo to a session: agreeing on the wire format, and then ConnectionInfo.

use std::net::SocketAddr;
use std::time::Duration;

use tenantry_core::{Error, ErrorKind, Result};

use super::commands::{self, Command, ConnectionInfo, code};
use super::decode::{Decoder, Object, WireFormat, peek};
use super::dispatch::{Purpose, write_outcome};
use super::encode::Encoder;
use super::session::Session;
use crate::engine::{Connection, Opening};
use crate::front::check_name;
use crate::message::Value;
use crate::message::java::{self, Input, malformed};
use crate::pump::{HeartBeat, first_frame};
use crate::server::Shared;
use crate::transport::Transport;

const MAGIC: &[u8; 8] = b"ActiveMQ";
const VERSION: i32 = 12;
const OLDEST_VERSION: i32 = 10;
/// The most bytes in each frame that comes before the client is admitted.
const MAX_FIRST_FRAME: usize = 32 << 10;
const CACHE: usize = 1024;
const SHORTEST_SILENCE: Duration = Duration::from_millis(300);
const LONGEST_SILENCE: Duration = Duration::from_secs(86_400);

/// What a client's WireFormatInfo says.
#[derive(Default)]
struct Offer {
    version: i32,
    format: WireFormat,
    /// After how many milliseconds of silence either end gives the other up, or 0 for never.
    inactivity: i64,
    initial_delay: i64,
    uses_jakarta: bool,
}

fn read_offer(frame: &[u8]) -> Result<Offer> {
    let mut input = Input(&frame[5..]);
    if input.array()? != *MAGIC {
        return Err(malformed("it is no WireFormatInfo"));
    }
    let (mut offer, mut has_cache, mut cache) = (Offer { version: input.int()?, ..Offer::default() }, false, 0);
    if input.byte()? != 0 {
        Input(input.long_run()?).map(|name, value| {
            let number = value.as_integer().unwrap_or(0).max(0);
            match &*name {
                "TightEncodingEnabled" => offer.format.is_tight = value.is_true(),
                "CacheEnabled" => has_cache = value.is_true(),
                "CacheSize" => cache = number as usize,
                "MaxInactivityDuration" => offer.inactivity = number,
                "MaxInactivityDurationInitalDelay" => offer.initial_delay = number,
                "ProviderVersion" => {
                    let major = value.to_text().split('.').next().and_then(|major| major.parse::<u32>().ok());
                    offer.uses_jakarta = major.is_some_and(|major| major >= 6);
                }
                _ => {}
            }
            Ok(())
        })?;
    }
    // A size of 0 would mean a cache of 16,383 objects.
    offer.format.cache = if has_cache { cache.min(CACHE) } else { 0 };
    Ok(offer)
}

/// The client takes the lesser of each of its own options and these.
fn write_terms(offer: &Offer, max_frame: usize, out: &mut Vec<u8>) {
    let options = [
        ("TightEncodingEnabled", Value::Bool(offer.format.is_tight)),
        ("CacheEnabled", Value::Bool(offer.format.cache > 0)),
        ("CacheSize", Value::Int(offer.format.cache as i32)),
        ("SizePrefixDisabled", Value::Bool(false)),
        ("StackTraceEnabled", Value::Bool(false)),
        ("TcpNoDelayEnabled", Value::Bool(true)),
        ("MaxInactivityDuration", Value::Long(offer.inactivity)),
        ("MaxInactivityDurationInitalDelay", Value::Long(offer.initial_delay)),
        // It binds both directions, and a message gains fields on its way to a consumer.
        ("MaxFrameSize", Value::Long(max_frame as i64)),
        ("ProviderName", Value::Header("Tenantry")),
        ("ProviderVersion", Value::Header(env!("CARGO_PKG_VERSION"))),
    ];
    let mut map = Vec::new();
    java::write_map(options.into_iter(), &mut map);
    let start = [&[code::WIRE_FORMAT_INFO][..], MAGIC, &VERSION.to_be_bytes(), &[1], &(map.len() as u32).to_be_bytes()]
        .concat();
    out.extend(((start.len() + map.len()) as u32).to_be_bytes().into_iter().chain(start).chain(map));
}

async fn next_frame(transport: &mut Transport) -> Result<(u8, Vec<u8>)> {
    let parse = |input: &[u8]| {
        let frame =
            peek(input, MAX_FIRST_FRAME).map_err(|_| malformed("a frame before ConnectionInfo is too large"))?;
        Ok(frame.map_or((None, 0), |(kind, length)| (Some((kind, input[..length].to_vec())), length)))
    };
    first_frame(transport, parse).await
}

/// Agrees on the wire format, and admits the client or tells it why not.
pub(crate) async fn open<'a>(
    broker: &'a Shared,
    transport: &mut Transport,
    remote: SocketAddr,
) -> Option<(Session<'a>, HeartBeat)> {
    let refuse_stranger = |why: &Error| broker.guard.refuse_stranger(remote, why);
    let offer =
        next_frame(transport).await.and_then(|(_, frame)| read_offer(&frame)).inspect_err(refuse_stranger).ok()?;
    let mut encoder = Encoder::new(offer.format, if offer.uses_jakarta { "jakarta.jms." } else { "javax.jms." });
    let mut decoder = Decoder::default();
    decoder.format = offer.format;
    _ = transport.send(|out| {
        write_terms(&offer, broker.config.frames.frame(), out);
        if offer.version >= OLDEST_VERSION {
            write_broker_info(&mut encoder, out);
        }
    });
    let mut response = None;
    let admitted = loop {
        let frame = next_frame(transport).await;
        let command = match &frame {
            Ok((kind, frame)) if offer.version < OLDEST_VERSION && *kind == code::CONNECTION_INFO => {
                response = decoder.read(frame).and_then(|mut reader| reader.input.int()).ok();
                let why = format!("the client speaks OpenWire {}; use {OLDEST_VERSION} to {VERSION}", offer.version);
                Err(ErrorKind::UnsupportedVersion.because(why))
            }
            Ok((kind, frame)) => commands::read(&mut decoder, *kind, frame),
            Err(why) => Err(why.clone()),
        };
        let why = match command {
            Ok((Command::KeepAlive | Command::Ignored, _)) => continue,
            // A client that never starts its connection says no more than this.
            Ok((Command::Shutdown, _)) => return None,
            Ok((Command::Connection(info), id)) => {
                response = id;
                break admit(broker, transport, remote, &info, &mut encoder)
                    .map(|connection| (connection, info.is_reconnect));
            }
            Ok((Command::Broker, _)) => not_a_bridge(),
            Ok(_) => ErrorKind::InvalidArgument.because("the first command must be ConnectionInfo"),
            Err(why) => why,
        };
        refuse_stranger(&why);
        break Err(why);
    };
    let outcome = admitted.as_ref().map(drop).map_err(Clone::clone);
    _ = transport.send(|out| write_outcome(&mut encoder, out, response, Purpose::Other, outcome.err().as_ref()));
    let Ok((connection, is_reconnect)) = admitted else {
        // If the broker hung up first, the client might report that and not the reason.
        if response.is_some() {
            transport.wait_for_end().await;
        }
        return None;
    };
    let silence = (offer.inactivity > 0).then(|| Duration::from_millis(offer.inactivity.cast_unsigned()));
    let silence = silence.map(|silence| silence.clamp(SHORTEST_SILENCE, LONGEST_SILENCE));
    // A client sends no heart-beat until its initial delay is over.
    let delay = Duration::from_millis(offer.initial_delay.cast_unsigned()).min(LONGEST_SILENCE);
    let heart_beat = HeartBeat { send: silence.map(|it| it / 3), expect: silence.map(|it| it.max(delay)) };
    Some((Session::new(connection, decoder, encoder, is_reconnect), heart_beat))
}

pub(super) fn not_a_bridge() -> Error {
    let why = "this broker is no member of a network of brokers; give it an uplink to the other broker instead";
    ErrorKind::WrongPurpose.because(why)
}

fn admit<'a>(
    broker: &'a Shared,
    transport: &Transport,
    remote: SocketAddr,
    info: &ConnectionInfo<'_>,
    encoder: &mut Encoder,
) -> Result<Connection<'a>> {
    let login = (info.user.as_deref().unwrap_or_default(), info.password.as_deref().unwrap_or_default());
    let caller = broker.guard.admit_client(transport.peer_chain(), login, broker.config.tickets, remote)?;
    let refuse = |why| broker.guard.refuse(&caller, why);
    let Object::Connection(id) = &info.id else { return Err(refuse(malformed("ConnectionInfo names no connection"))) };
    info.client_id.iter().try_for_each(|id| check_name("the client id", id)).map_err(refuse)?;
    encoder.connection = (**id).into();
    let (client_id, connection_id) = (info.client_id.as_deref(), Some(&**id));
    Connection::open(
        broker,
        caller,
        Opening { client_id, connection_id, resends: info.is_fault_tolerant, ..Opening::default() },
    )
}

/// A client waits for this before it gives the broker's name. It says nothing that a stranger should not know.
fn write_broker_info(encoder: &mut Encoder, out: &mut Vec<u8>) {
    encoder.frame(out, code::BROKER_INFO, |w| {
        w.uncached().object(super::decode::code::BROKER_ID).string(Some("tenantry"));
        w.unset(2).string(Some("tenantry")).unset(5).long(0).unset(2);
    });
}
