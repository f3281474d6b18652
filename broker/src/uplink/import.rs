//! The inbound direction: a subscriber at the other broker, which acknowledges each message once it is stored here.
//!
//! It rejects a message that can never be stored here, which then becomes a dead letter at the other broker.

use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Identity, Result};

use super::{WINDOW, not_through, path_entry, refusal};
use crate::address::{Address, Kind};
use crate::engine::{Connection, Event, Reply};
use crate::guard::Readable;
use crate::stomp::{Draft, Frame, Protocol, Version, Writer, spell};
use crate::transport::Transport;

pub(super) struct Import<'a> {
    connection: Connection<'a>,
    patterns: Vec<Readable>,
    peer_entry: String,
}

impl<'a> Import<'a> {
    pub(super) fn start(
        connection: Connection<'a>,
        patterns: Vec<Readable>,
        (own, peer): (&Identity, &Identity),
        transport: &mut Transport,
    ) -> Self {
        let (selector, window) = (not_through(own), WINDOW.to_string());
        // A failure to write shows at the connection's first turn.
        _ = transport.send(|out| {
            for pattern in &patterns {
                let name = spell(pattern);
                let mut headers = vec![("id", &*name), ("destination", &name), ("selector", &selector)];
                headers.extend([("ack", "client-individual"), ("activemq.prefetchSize", &window)]);
                headers.extend((pattern.kind == Kind::Topic).then_some(("activemq.subscriptionName", &*pattern.name)));
                Writer { out, version: Version::V1_2 }.frame("SUBSCRIBE", &headers);
            }
        });
        Self { connection, patterns, peer_entry: path_entry(peer) }
    }
}

impl<'a> Protocol<'a> for Import<'a> {
    const SKIPS_OVERSIZED: bool = true;

    fn connection(&mut self) -> &mut Connection<'a> {
        &mut self.connection
    }

    fn frame(&mut self, frame: &Frame<'_>, now: u64) -> Result<()> {
        if frame.command != "MESSAGE" {
            return Err(refusal(frame));
        }
        let (ack, mut draft) = (frame.require("ack")?, Draft::read(frame));
        draft.path = Some([draft.path.as_deref().unwrap_or_default(), &self.peer_entry].concat().into());
        draft.keep_path();
        let is_listed = |address: &Address| {
            let unasked =
                || ErrorKind::Denied.because(format!("uplink.inbound does not list {}", Quoted(&address.name)));
            self.patterns.iter().any(|pattern| pattern.matches(address)).then_some(()).ok_or_else(unasked)
        };
        let message = draft.import(&mut self.connection, now, is_listed)?;
        self.connection.send(message, Some(ack.into()));
        Ok(())
    }

    fn event(&mut self, event: Event, out: &mut Writer<'_>) {
        let Event::Reply(reply) = event else { return };
        match *reply {
            Reply { receipt: Some(ack), error: Some(why) } if why.kind() == ErrorKind::TooLarge => {
                tracing::warn!("uplink: message {} becomes a dead letter at the other broker: {why}", Quoted(&ack));
                out.frame("NACK", &[("id", &ack)]);
            }
            Reply { error: Some(why), .. } => self.connection.close(Some(why)),
            Reply { receipt, .. } => out.frame("ACK", &[("id", &receipt.unwrap_or_default())]),
        }
    }
}
