//! From an accepted socket to a session: the TLS handshake, then CONNECT.

use std::net::SocketAddr;
use std::time::Duration;

use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio_rustls::TlsAcceptor;

use super::deliver::write_error;
use super::frame::{Frame, FrameLimits, Parser, Version, Writer};
use super::pump::{HeartBeat, pump};
use super::session::{Session, check_name};
use crate::engine::Connection;
use crate::server::Shared;
use crate::transport::Transport;

/// For the first frame, which comes before any tenant's limits apply.
const FIRST_FRAME: FrameLimits = FrameLimits { body: 16 << 10, headers: 32, header: 4 << 10 };
const FASTEST_BEAT: Duration = Duration::from_millis(100);
const SLOWEST_BEAT: Duration = Duration::from_secs(86_400);

/// Serves one client. Until it is admitted, dropping the other end of `evicted` ends it.
pub(crate) async fn serve(broker: &Shared, socket: TcpStream, remote: SocketAddr, evicted: oneshot::Receiver<()>) {
    let mut transport = None;
    // Boxed, so that the handshake's state does not stay with the connection.
    let opening = Box::pin(async {
        let greeting = async {
            let transport = transport.insert(handshake(broker, socket, remote).await?);
            let read = first_frame(transport, Greeting::read).await;
            let greeting = read.inspect_err(|why| broker.guard.refuse_stranger(remote, why)).map_err(Some)?;
            greeting.admit(broker, transport, remote).map_err(Some)
        };
        let why = tokio::select! {
            opened = greeting => return opened,
            () = tokio::time::sleep(broker.config.handshake_timeout) => "CONNECT did not come within handshake_timeout",
            _ = evicted => "too many connections are waiting to send CONNECT",
        };
        let why = ErrorKind::Unavailable.because(why);
        broker.guard.refuse_stranger(remote, &why);
        Err(Some(why))
    });
    let opened = opening.await;
    let Some(mut transport) = transport else { return };
    match opened {
        Ok((connection, version, heart_beat)) => {
            let frames = broker.config.frames;
            let mut parser = Parser::new(if connection.caller().is_bridge() { frames.for_bridge() } else { frames });
            parser.version = Some(version);
            pump(&mut transport, parser, heart_beat, &mut Session::new(connection, version)).await;
        }
        Err(why) => {
            _ = why
                .map(|why| transport.send(|out| write_error(&mut Writer { out, version: Version::V1_0 }, &why, None)));
        }
    }
    transport.close().await;
}

/// Its errors are all `None`, since a client cannot be told anything before TLS is up.
async fn handshake(broker: &Shared, socket: TcpStream, remote: SocketAddr) -> Result<Transport, Option<Error>> {
    _ = socket.set_nodelay(true);
    match TlsAcceptor::from(broker.guard.trust.server_config()).accept(socket).await {
        Ok(stream) => {
            let (socket, connection) = stream.into_inner();
            Ok(Transport::new(socket, connection))
        }
        // A probe of the port is not worth a line.
        Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Err(None),
        Err(error) => {
            let why = broker.guard.trust.explain(&error);
            broker.guard.refuse_stranger(remote, &why);
            Err(None)
        }
    }
}

/// Waits for a connection's first frame, and leaves what follows it in the transport.
pub(crate) async fn first_frame<T>(transport: &mut Transport, read: impl FnOnce(&Frame<'_>) -> Result<T>) -> Result<T> {
    let mut parser = Parser::new(FIRST_FRAME);
    loop {
        let (frame, length) = parser.parse(&transport.input).map_err(|why| why.context("in the first frame"))?;
        if let Some(frame) = frame {
            let outcome = read(&frame);
            transport.input.drain(..length);
            return outcome;
        }
        transport.input.drain(..length);
        if transport.ended || transport.flush().is_err() {
            return Err(ErrorKind::Unavailable.because("the connection ended before its first frame"));
        }
        tokio::task::coop::consume_budget().await;
        transport.ready(true).await;
        transport.read();
    }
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
        Ok(Self { version, heart_beat: heart_beat(frame)?, login, passcode, client_id, receipt })
    }

    fn admit<'a>(
        self,
        broker: &'a Shared,
        transport: &mut Transport,
        remote: SocketAddr,
    ) -> Result<(Connection<'a>, Version, HeartBeat)> {
        let login = (self.login.trim_ascii(), &*self.passcode);
        let caller = broker.guard.admit(transport.peer_chain(), login, broker.config.tickets, remote)?;
        let connection = Connection::open(broker, caller.clone(), caller.account(), self.client_id.as_deref())?;
        let millis = |every: Option<Duration>| every.map_or(0, |every| every.as_millis());
        let beats = format!("{},{}", millis(self.heart_beat.send), millis(self.heart_beat.expect));
        let session = self.client_id.unwrap_or_else(|| format!("{:016x}", connection.id()));
        // Some client libraries choose their dialect by the word "ActiveMQ" here.
        let server = concat!("Tenantry/", env!("CARGO_PKG_VERSION"), " (ActiveMQ compatible)");
        let mut headers =
            vec![("version", self.version.name()), ("heart-beat", &beats), ("session", &session), ("server", server)];
        headers.extend(self.receipt.iter().flat_map(|receipt| [("receipt-id", &**receipt), ("response-id", receipt)]));
        // CONNECTED has no escapes in any version.
        _ = transport.send(|out| Writer { out, version: Version::V1_0 }.frame("CONNECTED", &headers));
        // Heart-beats go out early, since the other end may allow no grace.
        let send = self.heart_beat.send.map(|every| every * 3 / 4);
        Ok((connection, self.version, HeartBeat { send, ..self.heart_beat }))
    }
}
