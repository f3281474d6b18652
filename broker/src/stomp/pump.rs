//! The loop of one connection. Each turn reads once, takes the engine's lock once, and writes once.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::now_millis;

use super::frame::{Frame, Parser, Version, Writer};
use super::oversized::Skipper;
use crate::engine::{Connection, Event, Status, Throttle};
use crate::transport::{READ, Transport};

/// The most frames in one turn.
const MAX_FRAMES: usize = 512;
/// The most frames in one turn of a tenant with a rate limit. No socket is polled during a turn, so short turns keep
/// other connections waiting less.
const MAX_RATE_LIMITED_FRAMES: usize = 32;
/// How long a closed connection gets to take its last frames.
const CLOSING_TIME: Duration = Duration::from_secs(2);

/// One end of a STOMP connection, after CONNECTED.
pub(crate) trait Protocol<'a> {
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

/// How often this end must write, and how often the other has promised to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HeartBeat {
    pub(crate) send: Option<Duration>,
    pub(crate) expect: Option<Duration>,
}

struct Pump<'l> {
    transport: &'l mut Transport,
    parser: Parser,
    /// The oversized frame that is being read past, and its error.
    skipping: Option<Box<(Skipper, Error)>>,
    heart_beat: HeartBeat,
    status: Status,
    /// Whether requests that were parsed earlier are still to be applied.
    has_pending: bool,
    events: Vec<Event>,
    /// How much of the transport's input has been parsed.
    parsed: usize,
    /// Whether the input after that may hold a whole frame.
    has_frames: bool,
    /// Until when the tenant's limits keep this connection from being read.
    held_until: Option<Instant>,
    /// Whether the next send has already reserved its slot within the tenant's rate.
    has_slot: bool,
    large_frame: Option<LargeFrame>,
    /// The permit of a large frame that has been parsed, which is kept until the frame has been applied.
    unapplied: Option<LargeFrame>,
    frame_began: Option<Instant>,
    last_read: Instant,
    last_write: Instant,
    closed_at: Option<Instant>,
}

/// A tenant's permit to buffer one large frame.
struct LargeFrame(Arc<Throttle>);

impl Drop for LargeFrame {
    fn drop(&mut self) {
        self.0.end_large_frame();
    }
}

/// Runs until the connection has ended, or has been closed and has taken its last frames.
pub(crate) async fn pump<'a>(
    transport: &mut Transport,
    parser: Parser,
    heart_beat: HeartBeat,
    peer: &mut impl Protocol<'a>,
) {
    let (wake, now) = (peer.connection().wake(), Instant::now());
    let mut pump = Pump {
        transport,
        parser,
        skipping: None,
        heart_beat,
        status: Status::default(),
        has_pending: false,
        events: Vec::new(),
        parsed: 0,
        has_frames: true,
        held_until: None,
        has_slot: false,
        large_frame: None,
        unapplied: None,
        frame_began: None,
        last_read: now,
        last_write: now,
        closed_at: None,
    };
    while let Ok(Some(is_busy)) = pump.turn(peer) {
        if is_busy {
            tokio::task::yield_now().await;
            continue;
        }
        pump.shrink(peer.connection());
        let (deadline, reading) = (pump.deadline(peer.connection()), pump.may_read() && !pump.transport.ended);
        tokio::task::coop::consume_budget().await;
        tokio::select! {
            biased;
            () = wake.notified() => {}
            () = pump.transport.ready(reading) => {}
            () = async { tokio::time::sleep_until(deadline.unwrap_or(now).into()).await }, if deadline.is_some() => {}
        }
    }
}

impl Pump<'_> {
    fn version(&self) -> Version {
        self.parser.version.unwrap_or(Version::V1_0)
    }

    fn may_read(&self) -> bool {
        !self.status.closed && !self.status.paused && !self.has_pending && self.held_until.is_none()
    }

    /// Says whether there is more to do at once, or gives `None` at the end.
    fn turn<'a>(&mut self, peer: &mut impl Protocol<'a>) -> io::Result<Option<bool>> {
        let now = Instant::now();
        self.held_until =
            self.held_until.filter(|until| *until > now).or(peer.connection().throttle().backoff_until(now));
        let mut was_busy = false;
        if self.may_read() {
            was_busy = self.read(peer.connection(), now);
            if let Err(why) = self.parse(peer, now) {
                peer.connection().close(Some(why));
            } else if self.transport.ended && !self.has_frames {
                peer.connection().close(None);
            }
        }
        if !self.may_read() {
            // The other end is not to blame for time in which it was not read.
            (self.last_read, self.frame_began) = (now, None);
        } else if self.parsed < self.transport.input.len() {
            self.frame_began.get_or_insert(now);
        }
        if !self.transport.is_blocked() && self.heart_beat.send.is_some_and(|every| now >= self.last_write + every) {
            self.transport.send(|out| out.push(b'\n'))?;
        }
        if !self.status.closed && peer.has_news() {
            let version = self.version();
            self.transport.send(|out| peer.write_news(&mut Writer { out, version }))?;
        }
        self.flush(now)?;
        self.enforce_deadlines(peer.connection(), now);

        let was_paused = self.status.paused;
        self.status = peer.connection().turn((!self.transport.is_blocked()).then_some(&mut self.events));
        if was_paused {
            self.last_read = now;
        }
        if !self.events.is_empty() {
            let version = self.version();
            self.transport
                .send(|out| self.events.drain(..).for_each(|it| peer.event(it, &mut Writer { out, version })))?;
            self.last_write = now;
            self.flush(now)?;
        }
        self.has_pending = peer.connection().has_pending();
        if !self.has_pending {
            self.unapplied = None;
        }
        if self.status.closed {
            let closed_at = *self.closed_at.get_or_insert(now);
            if self.status.finished || self.transport.is_blocked() && now >= closed_at + CLOSING_TIME {
                return Ok(None);
            }
        }
        // A half-sent frame needs a turn to start its clock again after a pause.
        let is_untimed = self.frame_began.is_none() && self.parsed < self.transport.input.len();
        let has_input = self.may_read() && (self.has_frames || self.transport.ended || was_busy || is_untimed)
            || !self.status.closed && peer.has_news();
        Ok(Some(
            has_input || self.has_pending && !self.status.paused || self.status.more && !self.transport.is_blocked(),
        ))
    }

    fn flush(&mut self, now: Instant) -> io::Result<()> {
        if self.transport.flush()? {
            self.last_write = now;
        }
        Ok(())
    }

    /// Reads unless frames are waiting, and says whether that brought a lot.
    fn read(&mut self, connection: &Connection<'_>, now: Instant) -> bool {
        if self.has_frames || self.transport.ended {
            return false;
        }
        self.transport.input.drain(..std::mem::take(&mut self.parsed));
        if self.transport.input.len() > READ && self.large_frame.is_none() {
            if !connection.throttle().begin_large_frame() {
                self.held_until = Some(now + Duration::from_millis(10));
                return false;
            }
            self.large_frame = Some(LargeFrame(connection.throttle().clone()));
        }
        let length = self.transport.read();
        if length > 0 {
            (self.has_frames, self.last_read) = (true, now);
        }
        length >= READ / 8
    }

    fn parse<'a, P: Protocol<'a>>(&mut self, peer: &mut P, now: Instant) -> Result<()> {
        if !self.has_frames {
            return Ok(());
        }
        if self.skipping.is_some() {
            return self.skip(peer.connection());
        }
        let clock = now_millis();
        peer.connection().notice_policy();
        for count in 0..if peer.connection().is_rate_limited() { MAX_RATE_LIMITED_FRAMES } else { MAX_FRAMES } {
            let (frame, length) = match self.parser.parse(&self.transport.input[self.parsed..]) {
                Err(why) if P::SKIPS_OVERSIZED && why.kind() == ErrorKind::TooLarge => {
                    self.parser.reset();
                    self.skipping = Some((Skipper::default(), why).into());
                    return Ok(());
                }
                parsed => parsed?,
            };
            let Some(frame) = frame else {
                (self.parsed, self.has_frames) = (self.parsed + length, false);
                break;
            };
            // These frames are applied at once and not queued, so they must come first in a turn. They would otherwise
            // overtake the frames before them.
            if count > 0 && matches!(frame.command, "SUBSCRIBE" | "SUB" | "UNSUBSCRIBE" | "UNSUB") {
                return Ok(());
            }
            if frame.command == "SEND" {
                self.held_until = if self.has_slot { None } else { peer.connection().reserve_send(now) };
                self.has_slot = self.held_until.is_some();
                if self.has_slot {
                    return Ok(());
                }
            }
            peer.frame(&frame, clock)?;
            (self.parsed, self.frame_began) = (self.parsed + length, None);
            if self.large_frame.is_some() {
                self.unapplied = self.large_frame.take();
            }
        }
        Ok(())
    }

    /// Reads on through an oversized frame, and answers it at its end.
    fn skip(&mut self, connection: &mut Connection<'_>) -> Result<()> {
        let Some(mut skipping) = self.skipping.take() else { return Ok(()) };
        (self.frame_began, self.large_frame) = (None, None);
        let Some(length) = skipping.0.skip(&self.transport.input[self.parsed..], self.version()) else {
            (self.parsed, self.has_frames, self.skipping) = (self.transport.input.len(), false, Some(skipping));
            return Ok(());
        };
        self.parsed += length;
        let (Skipper { ack, .. }, why) = *skipping;
        let ack = ack.ok_or_else(|| why.clone())?;
        connection.answer(Err(why), Some(ack.into()));
        Ok(())
    }

    /// When the other end will have been silent, half-way through a frame, or too slow, for too long.
    fn limits(&self, connection: &Connection<'_>) -> [Option<Instant>; 3] {
        let (config, reading) = (connection.config(), self.may_read());
        [
            self.heart_beat.expect.filter(|_| reading).map(|every| self.last_read + every * 2),
            self.frame_began.filter(|_| reading).map(|began| began + config.frame_timeout),
            (self.status.congested && self.transport.is_blocked())
                .then(|| self.last_write + config.slow_consumer_timeout),
        ]
    }

    fn enforce_deadlines(&self, connection: &mut Connection<'_>, now: Instant) {
        let timed_out = |why: &str| Some::<Error>(ErrorKind::Unavailable.because(why));
        match self.limits(connection).map(|limit| limit.is_some_and(|limit| now >= limit)) {
            [true, _, _] => connection.close(timed_out("no heart-beat came in twice the agreed time")),
            [_, true, _] => connection.close(timed_out("a frame was not finished within frame_timeout")),
            [_, _, true] => connection.close_as_slow(),
            _ => {}
        }
    }

    fn deadline(&self, connection: &Connection<'_>) -> Option<Instant> {
        let beat = self.heart_beat.send.filter(|_| !self.transport.is_blocked()).map(|every| self.last_write + every);
        let closing = self.closed_at.filter(|_| self.transport.is_blocked()).map(|closed_at| closed_at + CLOSING_TIME);
        self.limits(connection).into_iter().chain([beat, closing, self.held_until]).flatten().min()
    }

    /// Gives back buffers, so that an idle connection costs little.
    fn shrink(&mut self, connection: &mut Connection<'_>) {
        if self.parsed == self.transport.input.len() {
            (self.transport.input, self.parsed) = (Vec::new(), 0);
        } else if self.large_frame.is_none() && self.transport.input.capacity() > 4 * READ {
            self.transport.input.drain(..std::mem::take(&mut self.parsed));
            self.transport.input.shrink_to_fit();
        }
        self.events.shrink_to(4);
        connection.shrink();
    }
}
