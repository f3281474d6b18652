//! The inbound half: a subscriber at the other broker that acknowledges each message once it is stored here.

use tenantry_core::text::Quoted;
use tenantry_core::{ErrorKind, Identity, Result};

use super::{Half, WINDOW, mark, not_through, refusal};
use crate::address::{Address, Kind};
use crate::engine::{Event, Reply};
use crate::link::Link;
use crate::port::{Port, Request};
use crate::stomp::{Draft, Frame, Protocol, Version, Writer, spell};

pub(super) struct Import<'a, 'h> {
    port: Port<'a>,
    patterns: &'h [Address],
    peer_mark: String,
}

impl<'a, 'h> Import<'a, 'h> {
    pub(super) fn start(port: Port<'a>, link: &mut Link, half: &'h Half, own: &Identity, peer: &Identity) -> Self {
        let (selector, window) = (not_through(own), WINDOW.to_string());
        // A failure to write shows at the connection's first turn.
        _ = link.send(|out| {
            for pattern in &half.patterns {
                let name = spell(pattern);
                let mut headers = vec![("id", &*name), ("destination", &name), ("selector", &selector)];
                headers.extend([("ack", "client-individual"), ("activemq.prefetchSize", &window)]);
                headers.extend((pattern.kind == Kind::Topic).then_some(("activemq.subscriptionName", &*pattern.name)));
                Writer { out, version: Version::V1_2 }.frame("SUBSCRIBE", &headers);
            }
        });
        Self { port, patterns: &half.patterns, peer_mark: mark(peer) }
    }
}

impl<'a> Protocol<'a> for Import<'a, '_> {
    fn port(&mut self) -> &mut Port<'a> {
        &mut self.port
    }

    fn frame(&mut self, frame: &Frame<'_>, now: u64) -> Result<()> {
        if frame.command != "MESSAGE" {
            return Err(refusal(frame));
        }
        let (ack, mut draft) = (frame.require("ack")?, Draft::read(frame));
        draft.path = Some([draft.path.as_deref().unwrap_or_default(), &self.peer_mark].concat().into());
        draft.keep_path();
        let message = draft.import(&mut self.port, now, |address| {
            let unasked =
                || ErrorKind::Denied.because(format!("uplink.inbound does not list {}", Quoted(&address.name)));
            self.patterns.iter().any(|pattern| pattern.matches(address)).then_some(()).ok_or_else(unasked)
        })?;
        self.port.submit(Request::Send(message.into()), Some(ack.into()));
        Ok(())
    }

    fn event(&mut self, event: Event, out: &mut Writer<'_>) {
        let Event::Reply(reply) = event else { return };
        match *reply {
            Reply { error: Some(why), .. } => self.port.close(Some(why)),
            Reply { receipt, .. } => out.frame("ACK", &[("id", &receipt.unwrap_or_default())]),
        }
    }
}
