//! The STOMP client of the `tenantry` command. It serves for this broker and for ActiveMQ with the plugin.

mod route;
mod wire;

use std::time::Duration;

pub(crate) use route::CONNECT;
pub use route::{BrokerAddress, Route};
use serde::de::DeserializeOwned;
use tenantry_core::policy::{Destination, InspectionRequest, Kind};
use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::Node;
use wire::{Incoming, Wire};

/// The most bytes in a body, which is also the default limit of ActiveMQ's STOMP listeners.
pub const MAX_BODY: usize = 100 << 20;

/// A request that no release knows. A broker that answers requests refuses it as `unsupported_version`, whereas an
/// older one takes it for an ordinary topic.
const PROBE: &str = "/topic/ActiveMQ.Tenantry.probe";
/// How long an answer may take before the broker is probed.
const PROBE_AFTER: Duration = Duration::from_secs(1);

/// A message as a broker delivered it.
#[derive(Debug)]
pub struct Received {
    /// Every header, in the order in which it came.
    pub headers: Vec<(String, String)>,
    /// The body.
    pub body: Vec<u8>,
}

impl Received {
    /// The first header of this name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }
}

/// One connection to a broker, for one job.
pub struct Client<'a> {
    route: &'a Route,
    wire: Wire<'a>,
}

impl<'a> Client<'a> {
    /// Connects as `node`. If either end refuses the other's certificate, it refreshes the node and tries once more.
    pub fn connect(node: &Node, route: &'a Route) -> Result<Self> {
        let wire = match node.check_current().and_then(|()| Wire::open(route)) {
            Err(refusal) if matches!(refusal.kind(), ErrorKind::Untrusted | ErrorKind::Expired) => {
                let before = node.snapshot().generation;
                match node.refresh() {
                    Ok(()) if node.snapshot().generation != before => Wire::open(route)?,
                    Ok(()) => return Err(refusal),
                    // A TLS alert carries no reason, so the region's is the only one that the user gets.
                    Err(why) => return Err(why.context(format!("{refusal}. Refreshing the identity failed too"))),
                }
            }
            opened => opened?,
        };
        Ok(Self { route, wire })
    }

    /// Sends one persistent message of bytes, and waits until the broker has taken it.
    pub fn send(&mut self, destination: Destination<'_>, body: &[u8]) -> Result<()> {
        let (destination, length) = (spell(destination), body.len().to_string());
        let headers =
            [("destination", &*destination), ("persistent", "true"), ("content-length", &length), ("receipt", "send")];
        self.wire.send("SEND", &headers, body)?;
        self.await_receipt("send")
    }

    /// Subscribes. Each message must be [acknowledged](Self::acknowledge), and a refusal comes from [`next`](Self::next).
    pub fn subscribe(&mut self, destination: Destination<'_>) -> Result<()> {
        // A queue's other consumers get whatever this one is not ready to write.
        let prefetch = if destination.kind == Kind::Queue { "1" } else { "1000" };
        let destination = spell(destination);
        let headers = [("id", "0"), ("ack", "client-individual"), ("activemq.prefetchSize", prefetch)];
        self.wire.send("SUBSCRIBE", &[&headers[..], &[("destination", &destination)]].concat(), b"")
    }

    /// The next message, or `None` if `patience` passes first.
    pub fn next(&mut self, patience: Option<Duration>) -> Result<Option<Received>> {
        match self.wire.read(patience)? {
            Some(Incoming::Message(message)) => Ok(Some(message)),
            Some(Incoming::Refusal(_, why)) => Err(why),
            Some(Incoming::Connected | Incoming::Receipt(_)) => {
                Err(self.route.not_stomp("it sent a frame out of turn"))
            }
            None => Ok(None),
        }
    }

    /// Acknowledges a message. Only [`disconnect`](Self::disconnect) confirms that the broker has taken note.
    pub fn acknowledge(&mut self, message: &Received) -> Result<()> {
        let id = message.header("ack").ok_or_else(|| self.route.not_stomp("a message has no 'ack' header"))?;
        self.wire.send("ACK", &[("id", id)], b"")
    }

    /// Shows `visit` the messages that wait in a queue, until it returns false, and says whether it saw the last.
    pub fn browse(&mut self, queue: &str, mut visit: impl FnMut(Received) -> Result<bool>) -> Result<bool> {
        let destination = spell(Destination::queue(queue));
        self.wire.send("SUBSCRIBE", &[("destination", &destination), ("id", "0"), ("browser", "true")], b"")?;
        while let Some(message) = self.next(None)?.filter(|message| message.header("browser") != Some("end")) {
            if !visit(message)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Asks the broker about its contents, and gives the rows of its answer.
    pub fn inspect<Row: DeserializeOwned>(&mut self, request: InspectionRequest<'_>) -> Result<Vec<Row>> {
        self.ask("request", &format!("/topic/{request}"))?;
        let (mut rows, mut is_probed) = (Vec::new(), false);
        loop {
            match self.wire.read((!is_probed).then_some(PROBE_AFTER))? {
                Some(Incoming::Message(message)) => match self.page(&message)? {
                    page if page.is_empty() => return Ok(rows),
                    page => rows.extend(page),
                },
                Some(frame) if answers_probe(&frame) => self.check_probe(&frame)?,
                Some(Incoming::Refusal(Some(_), why)) if why.kind() == ErrorKind::Denied => {
                    return Err(if self.is_too_old() { self.too_old() } else { why });
                }
                Some(Incoming::Refusal(_, why)) => return Err(why),
                Some(Incoming::Receipt(_) | Incoming::Connected) => {}
                // An older broker lets a superuser subscribe, and then has nothing to say.
                None => {
                    self.ask("probe", PROBE)?;
                    is_probed = true;
                }
            }
        }
    }

    /// Whether the denial of a request came from a broker that took it for an ordinary subscription.
    fn is_too_old(&mut self) -> bool {
        let answer = self.ask("probe", PROBE).and_then(|()| self.wire.read(None));
        matches!(answer, Ok(Some(frame)) if answers_probe(&frame) && self.check_probe(&frame).is_err())
    }

    fn check_probe(&self, answer: &Incoming) -> Result<()> {
        match answer {
            Incoming::Refusal(_, why) if why.kind() == ErrorKind::UnsupportedVersion => Ok(()),
            _ => Err(self.too_old()),
        }
    }

    /// Ends the connection, once the broker has dealt with all that was sent.
    pub fn disconnect(mut self) -> Result<()> {
        self.wire.send("DISCONNECT", &[("receipt", "disconnect")], b"")?;
        self.await_receipt("disconnect")
    }

    fn ask(&mut self, id: &str, topic: &str) -> Result<()> {
        self.wire.send("SUBSCRIBE", &[("destination", topic), ("id", id), ("receipt", id)], b"")
    }

    fn page<Row: DeserializeOwned>(&self, message: &Received) -> Result<Vec<Row>> {
        serde_json::from_slice(&message.body).map_err(|error| {
            let why = printable(&error.to_string());
            ErrorKind::Malformed.because(format!("cannot read the answer of {}: {why}", self.route.broker))
        })
    }

    fn await_receipt(&mut self, wanted: &str) -> Result<()> {
        loop {
            match self.wire.read(None)? {
                Some(Incoming::Receipt(id)) if id == wanted => return Ok(()),
                Some(frame) if answers_probe(&frame) => {}
                Some(Incoming::Refusal(_, why)) => return Err(why),
                _ => {}
            }
        }
    }

    fn too_old(&self) -> Error {
        ErrorKind::UnsupportedVersion.because(format!(
            "{} is too old to answer this, or is an ActiveMQ without the plugin; upgrade Tenantry there",
            self.route.broker
        ))
    }
}

fn answers_probe(frame: &Incoming) -> bool {
    matches!(frame, Incoming::Receipt(id) | Incoming::Refusal(Some(id), _) if id == "probe")
}

fn spell(destination: Destination<'_>) -> String {
    format!("/{}/{}", if destination.kind == Kind::Topic { "topic" } else { "queue" }, destination.name)
}

/// Outside text on one line, with an escape for each character that a terminal would act on or would not show.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    // Quotes and backslashes need no escape here. Escaping whole pieces leaves combining marks with their letters.
    for piece in text.split_inclusive(['\'', '"', '\\']) {
        let inner = piece.trim_end_matches(['\'', '"', '\\']);
        shown.extend(inner.escape_debug());
        shown.push_str(&piece[inner.len()..]);
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_a_terminal_would_act_on_is_escaped() {
        let plain = "it's \"e\u{301}\" in C:\\ and 日本";
        assert_eq!(super::printable(plain), plain);
        assert_eq!(super::printable("a\n\x1b[2J\u{9b}\u{202e}"), r"a\n\u{1b}[2J\u{9b}\u{202e}");
    }
}
