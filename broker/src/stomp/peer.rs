//! Either end of a STOMP connection after CONNECTED, as the pump runs it.

use tenantry_core::{Error, ErrorKind, Result};

use super::frame::{Frame, Parser, Version, Writer};
use super::oversized::Skipper;
use crate::engine::{Connection, Event};
use crate::pump::{Intake, Protocol, Taken};

/// What one end does with whole frames.
pub(crate) trait Peer<'a> {
    /// Whether a frame that is too large is answered as a failed request, with its `ack` header as the receipt.
    /// Otherwise it closes the connection.
    const SKIPS_OVERSIZED: bool = false;

    fn connection(&mut self) -> &mut Connection<'a>;

    /// An error closes the connection.
    fn frame(&mut self, frame: &Frame<'_>, now: u64) -> Result<()>;

    fn event(&mut self, event: Event, out: &mut Writer<'_>);

    /// Whether it has frames to write that no event of the engine's calls for.
    fn has_news(&self) -> bool {
        false
    }

    fn write_news(&mut self, _out: &mut Writer<'_>) {}
}

/// A peer with its parser.
pub(crate) struct Framed<P> {
    pub(crate) peer: P,
    parser: Parser,
    version: Version,
    /// The oversized frame that is being read past, and its error.
    skipping: Option<Box<(Skipper, Error)>>,
}

impl<'a, P: Peer<'a>> Framed<P> {
    /// `wraps` says whether both ends are brokers that wrap messages.
    pub(crate) fn new(mut peer: P, version: Version, wraps: bool) -> Self {
        let (limits, is_bridge) = (peer.connection().config().frames, peer.connection().caller().is_bridge());
        let mut parser = Parser::new(if is_bridge { limits.for_bridge(wraps) } else { limits });
        parser.version = Some(version);
        Self { peer, parser, version, skipping: None }
    }

    /// Reads on through an oversized frame, and answers it at its end.
    fn skip(&mut self, mut skipping: Box<(Skipper, Error)>, input: &[u8]) -> Result<Taken> {
        let Some(length) = skipping.0.skip(input, self.version) else {
            self.skipping = Some(skipping);
            return Ok(Taken::Skipped(input.len()));
        };
        let (Skipper { ack, .. }, why) = *skipping;
        let ack = ack.ok_or_else(|| why.clone())?;
        self.peer.connection().answer(Err(why), Some(ack.into()));
        Ok(Taken::Frame(length))
    }
}

impl<'a, P: Peer<'a>> Protocol<'a> for Framed<P> {
    fn connection(&mut self) -> &mut Connection<'a> {
        self.peer.connection()
    }

    #[inline]
    fn take(&mut self, input: &[u8], intake: &mut Intake) -> Result<Taken> {
        if let Some(skipping) = self.skipping.take() {
            return self.skip(skipping, input);
        }
        let (frame, length) = match self.parser.parse(input) {
            Err(why) if P::SKIPS_OVERSIZED && why.kind() == ErrorKind::TooLarge => {
                self.parser.reset();
                return self.skip((Skipper::default(), why).into(), input);
            }
            parsed => parsed?,
        };
        let Some(frame) = frame else { return Ok(Taken::Nothing(length)) };
        let may_go = match frame.command {
            "SEND" => intake.may_send(self.peer.connection()),
            "SUBSCRIBE" | "SUB" | "UNSUBSCRIBE" | "UNSUB" => intake.is_first,
            _ => true,
        };
        if may_go { self.peer.frame(&frame, intake.clock).map(|()| Taken::Frame(length)) } else { Ok(Taken::Later) }
    }

    #[inline]
    fn event(&mut self, event: Event, out: &mut Vec<u8>) {
        self.peer.event(event, &mut Writer { out, version: self.version });
    }

    fn heart_beat(&mut self, out: &mut Vec<u8>) {
        out.push(b'\n');
    }

    fn has_news(&self) -> bool {
        self.peer.has_news()
    }

    fn write_news(&mut self, out: &mut Vec<u8>) {
        self.peer.write_news(&mut Writer { out, version: self.version });
    }
}
