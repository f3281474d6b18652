//! A blocking STOMP 1.2 connection over mutual TLS.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use rustls::ClientConnection;
use tenantry_core::{Error, ErrorKind, Result};

use super::route::{CONNECT, Route};
use super::{MAX_BODY, Received};
use crate::stomp::{FrameLimits, Parser, Version, Writer};

/// The broker is asked for a heart-beat every five seconds, so it is given up after a silence of this length.
const SILENCE: Duration = Duration::from_secs(30);
const LIMITS: FrameLimits = FrameLimits { body: MAX_BODY, headers: 2000, header: 1 << 20 };

/// A frame from the broker.
pub(super) enum Incoming {
    Connected,
    Message(Received),
    Receipt(String),
    /// An ERROR frame, with the receipt that it answers.
    Refusal(Option<String>, Error),
}

pub(super) struct Wire<'a> {
    route: &'a Route,
    socket: TcpStream,
    tls: ClientConnection,
    parser: Parser,
    input: Vec<u8>,
}

impl<'a> Wire<'a> {
    /// Connects, and waits until the broker has admitted the client.
    pub(super) fn open(route: &'a Route) -> Result<Self> {
        let tls = ClientConnection::new(route.tls.clone(), route.broker.host.clone());
        let mut tls = tls.map_err(|error| ErrorKind::Internal.because(format!("cannot start TLS: {error}")))?;
        tls.set_buffer_limit(None);
        let socket = dial(route).map_err(|error| route.unreachable(&error))?;
        let mut wire = Self { route, socket, tls, parser: Parser::new(LIMITS), input: Vec::new() };
        let host = route.broker.host.to_str();
        let headers = [("accept-version", "1.2"), ("host", &host), ("heart-beat", "0,5000")];
        // CONNECT has no escapes in any version.
        wire.write(|out| Writer { out, version: Version::V1_0 }.frame("CONNECT", &headers))?;
        match wire.read(Some(CONNECT)) {
            Ok(Some(Incoming::Connected)) => {}
            Ok(Some(Incoming::Refusal(_, why))) | Err(why) => return Err(why),
            Ok(Some(_)) => return Err(route.not_stomp("it did not answer CONNECT as STOMP does")),
            Ok(None) => return Err(route.silent()),
        }
        wire.parser.version = Some(Version::V1_2);
        Ok(wire)
    }

    pub(super) fn send(&mut self, command: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<()> {
        self.write(|out| {
            let mut writer = Writer { out, version: Version::V1_2 };
            writer.raw(command).raw("\n");
            headers.iter().for_each(|(name, value)| _ = writer.header(name, value));
            writer.body(body);
        })
    }

    fn write(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let mut frame = Vec::new();
        fill(&mut frame);
        let Err(error) = self.tls.writer().write_all(&frame).and_then(|()| self.flush()) else { return Ok(()) };
        // A broker that closes the connection in the middle of a frame has usually said why.
        while let Ok(Some(frame)) = self.read(Some(Duration::from_secs(1))) {
            if let Incoming::Refusal(_, why) = frame {
                return Err(why);
            }
        }
        Err(self.route.broken(&error))
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(&mut self.socket)?;
        }
        Ok(())
    }

    /// The next frame, or `None` once `patience` has passed. With none, it waits for as long as the broker lives.
    pub(super) fn read(&mut self, patience: Option<Duration>) -> Result<Option<Incoming>> {
        let deadline = patience.and_then(|patience| Instant::now().checked_add(patience));
        loop {
            if let Some(frame) = self.parse()? {
                return Ok(Some(frame));
            }
            let wait = deadline.map_or(SILENCE, |at| at.saturating_duration_since(Instant::now()).min(SILENCE));
            if wait.is_zero() {
                return Ok(None);
            }
            match self.fill(wait) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && wait < SILENCE => return Ok(None),
                Err(error) if self.parser.version.is_none() => return Err(self.route.handshake_failed(&error)),
                outcome => outcome.map_err(|error| self.route.broken(&error))?,
            }
        }
    }

    /// Adds the bytes of one read from the socket to `input`.
    fn fill(&mut self, wait: Duration) -> io::Result<()> {
        self.socket.set_read_timeout(Some(wait))?;
        if self.tls.read_tls(&mut self.socket)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let state = self.tls.process_new_packets().map_err(io::Error::other);
        // This sends the handshake's next step, or an alert. If the write fails, the next read says why.
        _ = self.flush();
        let length = state?.plaintext_bytes_to_read() as u64;
        self.tls.reader().take(length).read_to_end(&mut self.input).map(drop)
    }

    fn parse(&mut self) -> Result<Option<Incoming>> {
        let (route, is_open) = (self.route, self.parser.version.is_some());
        let (frame, used) = self.parser.parse(&self.input).map_err(|why| match why.kind() {
            _ if !is_open => route.not_stomp("its answer is not STOMP"),
            ErrorKind::TooLarge => ErrorKind::TooLarge.because(format!(
                "a message has over {MAX_BODY} bytes, or too many or too long headers; read it with another client"
            )),
            _ => why.context(format!("cannot read what {} sent", route.broker)),
        })?;
        let incoming = frame.map(|frame| {
            let receipt = frame.get("receipt-id").map(String::from);
            Ok(match frame.command {
                "CONNECTED" => Incoming::Connected,
                "RECEIPT" => Incoming::Receipt(receipt.unwrap_or_default()),
                "MESSAGE" => Incoming::Message(Received {
                    headers: frame.headers().map(|(name, value)| (name.into(), value.into())).collect(),
                    body: frame.body.into(),
                }),
                "ERROR" => {
                    let kind = frame.get("tenantry_error").and_then(|name| ErrorKind::from_name(&name));
                    let reason = frame.get("message").unwrap_or("it gave no reason".into());
                    let why = format!("{} refused: {}", route.broker, super::printable(&reason));
                    Incoming::Refusal(receipt, kind.unwrap_or(ErrorKind::Denied).because(why))
                }
                _ => return Err(route.not_stomp("its answer is not STOMP")),
            })
        });
        self.input.drain(..used);
        incoming.transpose()
    }
}

/// Tries each of the host's addresses in turn.
fn dial(route: &Route) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for address in (&*route.broker.host.to_str(), route.broker.port).to_socket_addrs()? {
        outcome = outcome.or_else(|_: io::Error| TcpStream::connect_timeout(&address, CONNECT));
    }
    let socket = outcome?;
    socket.set_nodelay(true)?;
    socket.set_write_timeout(Some(SILENCE))?;
    Ok(socket)
}
