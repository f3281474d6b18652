//! From CONNECT to a session.

use std::net::SocketAddr;
use std::time::Duration;

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};

use super::deliver::write_error;
use super::frame::{Frame, FrameLimits, Parser, Version, Writer};
use super::peer::Framed;
use super::session::Session;
use super::wrapping::WRAPS;
use crate::engine::{Connection, Opening};
use crate::front::check_name;
use crate::pump::{self, HeartBeat};
use crate::server::Shared;
use crate::transport::Transport;

/// For the first frame, which comes before any tenant's limits apply.
const FIRST_FRAME: FrameLimits = FrameLimits { body: 16 << 10, headers: 32, header: 4 << 10 };
const FASTEST_BEAT: Duration = Duration::from_millis(100);
const SLOWEST_BEAT: Duration = Duration::from_secs(86_400);

/// Reads CONNECT, and admits the client or tells it why not.
pub(crate) async fn open<'a>(
    broker: &'a Shared,
    transport: &mut Transport,
    remote: SocketAddr,
) -> Option<(Framed<Session<'a>>, HeartBeat)> {
    transport.prefer_text();
    let greeting =
        first_frame(transport, Greeting::read).await.inspect_err(|why| broker.guard.refuse_stranger(remote, why));
    greeting
        .and_then(|greeting| greeting.admit(broker, transport, remote))
        .inspect_err(|why| refuse(transport, why))
        .ok()
}

/// Tells a client that has not been admitted why.
pub(crate) fn refuse(transport: &mut Transport, why: &Error) {
    _ = transport.send(|out| write_error(&mut Writer { out, version: Version::V1_0 }, why, None));
}

/// Waits for a connection's first frame, and leaves what follows it in the transport.
pub(crate) async fn first_frame<T>(transport: &mut Transport, read: impl Fn(&Frame<'_>) -> Result<T>) -> Result<T> {
    let mut parser = Parser::new(FIRST_FRAME);
    let parse = |input: &[u8]| {
        let (frame, length) = parser.parse(input).map_err(|why| why.context("in the first frame"))?;
        Ok((frame.as_ref().map(&read), length))
    };
    pump::first_frame(transport, parse).await?
}

/// The other end's `heart-beat` header, taken at its word: we write as often as it wants.
pub(crate) fn heart_beat(frame: &Frame<'_>) -> Result<HeartBeat> {
    let Some(header) = frame.get("heart-beat") else { return Ok(HeartBeat::default()) };
    let every = |text: &str| {
        let millis: i64 = text.trim().parse().ok()?;
        Some((millis > 0).then(|| Duration::from_millis(millis.unsigned_abs()).clamp(FASTEST_BEAT, SLOWEST_BEAT)))
    };
    let both = header
        .split_once(',')
        .and_then(|(theirs, ours)| Some(HeartBeat { expect: every(theirs)?, send: every(ours)? }));
    let bad = || format!("heart-beat is {}; give two numbers of milliseconds, such as 10000,10000", Quoted(&header));
    both.ok_or_else(|| ErrorKind::InvalidArgument.because(bad()))
}

/// What CONNECT says.
struct Greeting {
    version: Version,
    heart_beat: HeartBeat,
    login: String,
    passcode: String,
    client_id: Option<String>,
    receipt: Option<String>,
    wraps: bool,
}

impl Greeting {
    fn read(frame: &Frame<'_>) -> Result<Self> {
        if !matches!(frame.command, "CONNECT" | "STOMP") {
            let message = format!("the first frame is {}; send CONNECT first", Quoted(frame.command));
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        let offered = frame.get("accept-version").unwrap_or("1.0".into());
        let version =
            Version::ALL.into_iter().rfind(|version| offered.split(',').any(|it| it.trim() == version.name()));
        let version =
            version.ok_or_else(|| ErrorKind::UnsupportedVersion.because("supported versions are 1.0, 1.1 and 1.2"))?;
        let text = |name| frame.get(name).map(String::from);
        let client_id = text("client-id").map(|id| id.trim_ascii().to_owned());
        client_id.iter().try_for_each(|id| check_name("the client id", id))?;
        let (login, passcode) = (text("login").unwrap_or_default(), text("passcode").unwrap_or_default());
        let receipt = text("request-id").or_else(|| text("receipt"));
        Ok(Self {
            version,
            heart_beat: heart_beat(frame)?,
            login,
            passcode,
            client_id,
            receipt,
            wraps: frame.get(WRAPS.0).as_deref() == Some(WRAPS.1),
        })
    }

    fn admit<'a>(
        self,
        broker: &'a Shared,
        transport: &mut Transport,
        remote: SocketAddr,
    ) -> Result<(Framed<Session<'a>>, HeartBeat)> {
        let login = (self.login.trim_ascii(), &*self.passcode);
        let caller = broker.guard.admit(transport.peer_chain(), login, broker.config.tickets, remote)?;
        let wraps = self.wraps && caller.is_bridge();
        let opening = Opening { client_id: self.client_id.as_deref(), uses_sender_ids: true, ..Opening::default() };
        let connection = Connection::open(broker, caller, opening)?;
        let millis = |every: Option<Duration>| every.map_or(0, |every| every.as_millis());
        let beats = format!("{},{}", millis(self.heart_beat.send), millis(self.heart_beat.expect));
        let session = self.client_id.unwrap_or_else(|| format!("{:016x}", connection.id()));
        // Some client libraries choose their dialect by the word "ActiveMQ" here.
        let server = concat!("Tenantry/", env!("CARGO_PKG_VERSION"), " (ActiveMQ compatible)");
        let mut headers =
            vec![("version", self.version.name()), ("heart-beat", &beats), ("session", &session), ("server", server)];
        headers.extend(self.receipt.iter().flat_map(|receipt| [("receipt-id", &**receipt), ("response-id", receipt)]));
        headers.extend(wraps.then_some(WRAPS));
        // CONNECTED has no escapes in any version.
        _ = transport.send(|out| Writer { out, version: Version::V1_0 }.frame("CONNECTED", &headers));
        // Heart-beats go out early, since the other end may allow no grace.
        let send = self.heart_beat.send.map(|every| every * 3 / 4);
        let session = Framed::new(Session::new(connection, self.version, wraps), self.version, wraps);
        Ok((session, HeartBeat { send, ..self.heart_beat }))
    }
}
