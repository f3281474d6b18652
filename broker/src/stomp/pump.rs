//! The loop of one connection. Each turn reads once, takes the engine's lock once, and writes once.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::now_millis;

use super::frame::{Frame, Parser, Writer};
use crate::engine::{Event, Share, Status};
use crate::link::{Link, READ};
use crate::port::Port;

/// The most frames in one turn.
const MAX_FRAMES: usize = 512;
/// The same for a tenant with a rate limit. No socket is polled during a turn, so short ones keep others waiting less.
const MAX_PACED_FRAMES: usize = 32;
/// How long a closed connection gets to take its last frames.
const FAREWELL: Duration = Duration::from_secs(2);

/// One end of a STOMP connection, after CONNECTED.
pub(crate) trait Protocol<'a> {
    fn port(&mut self) -> &mut Port<'a>;

    /// An error closes the connection.
    fn frame(&mut self, frame: &Frame<'_>, now: u64) -> Result<()>;

    fn event(&mut self, event: Event, out: &mut Writer<'_>);
}

/// How often this end must write, and how often the other has promised to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HeartBeat {
    pub(crate) send: Option<Duration>,
    pub(crate) expect: Option<Duration>,
}

struct Pump<'l> {
    link: &'l mut Link,
    parser: Parser,
    heart_beat: HeartBeat,
    status: Status,
    /// Whether requests that were parsed earlier are still to be applied.
    has_pending: bool,
    events: Vec<Event>,
    /// How much of the link's input has been parsed.
    parsed: usize,
    /// Whether the rest may hold a whole frame.
    has_frames: bool,
    /// Until when the tenant's limits keep this connection from being read.
    held_until: Option<Instant>,
    /// Whether the next send has its place within the rate already.
    is_booked: bool,
    large_frame: Option<LargeFrame>,
    /// The place of a large frame that has been parsed, which it keeps until it has been applied.
    unapplied: Option<LargeFrame>,
    frame_began: Option<Instant>,
    last_read: Instant,
    last_write: Instant,
    closed_at: Option<Instant>,
}

/// A tenant's place for a frame that is too large to buffer without one.
struct LargeFrame(Arc<Share>);

impl Drop for LargeFrame {
    fn drop(&mut self) {
        self.0.end_large_frame();
    }
}

/// Runs until the connection has ended, or has been closed and has taken its last frames.
pub(crate) async fn pump<'a>(link: &mut Link, parser: Parser, heart_beat: HeartBeat, peer: &mut impl Protocol<'a>) {
    let (wake, now) = (peer.port().wake.clone(), Instant::now());
    let mut pump = Pump {
        link,
        parser,
        heart_beat,
        status: Status::default(),
        has_pending: false,
        events: Vec::new(),
        parsed: 0,
        has_frames: true,
        held_until: None,
        is_booked: false,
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
        pump.rest(peer.port());
        let (deadline, reading) = (pump.deadline(peer.port()), pump.may_read() && !pump.link.ended);
        tokio::task::coop::consume_budget().await;
        tokio::select! {
            biased;
            () = wake.notified() => {}
            () = pump.link.ready(reading) => {}
            () = async { tokio::time::sleep_until(deadline.unwrap_or(now).into()).await }, if deadline.is_some() => {}
        }
    }
}

impl Pump<'_> {
    fn may_read(&self) -> bool {
        !self.status.closed && !self.status.paused && !self.has_pending && self.held_until.is_none()
    }

    /// Says whether there is more to do at once, or gives `None` at the end.
    fn turn<'a>(&mut self, peer: &mut impl Protocol<'a>) -> io::Result<Option<bool>> {
        let now = Instant::now();
        self.held_until = self.held_until.filter(|until| *until > now).or(peer.port().share.resting_until(now));
        let mut was_busy = false;
        if self.may_read() {
            was_busy = self.read(peer.port(), now);
            if let Err(why) = self.parse(peer, now) {
                peer.port().close(Some(why));
            } else if self.link.ended && !self.has_frames {
                peer.port().close(None);
            }
        }
        if !self.may_read() {
            // The other end is not to blame for time in which it was not read.
            (self.last_read, self.frame_began) = (now, None);
        } else if self.parsed < self.link.input.len() {
            self.frame_began.get_or_insert(now);
        }
        if !self.link.is_blocked() && self.heart_beat.send.is_some_and(|every| now >= self.last_write + every) {
            self.link.send(|out| out.push(b'\n'))?;
        }
        self.flush(now)?;
        self.enforce_deadlines(peer.port(), now);

        let was_paused = self.status.paused;
        self.status = peer.port().turn((!self.link.is_blocked()).then_some(&mut self.events));
        if was_paused {
            self.last_read = now;
        }
        if !self.events.is_empty() {
            let version = self.parser.version;
            self.link.send(|out| self.events.drain(..).for_each(|it| peer.event(it, &mut Writer { out, version })))?;
            self.last_write = now;
            self.flush(now)?;
        }
        self.has_pending = peer.port().has_pending();
        if !self.has_pending {
            self.unapplied = None;
        }
        if self.status.closed {
            let closed_at = *self.closed_at.get_or_insert(now);
            if self.status.finished || self.link.is_blocked() && now >= closed_at + FAREWELL {
                return Ok(None);
            }
        }
        // A half-sent frame needs a turn to start its clock again after a pause.
        let is_untimed = self.frame_began.is_none() && self.parsed < self.link.input.len();
        let has_input = self.may_read() && (self.has_frames || self.link.ended || was_busy || is_untimed);
        Ok(Some(has_input || self.has_pending && !self.status.paused || self.status.more && !self.link.is_blocked()))
    }

    fn flush(&mut self, now: Instant) -> io::Result<()> {
        if self.link.flush()? {
            self.last_write = now;
        }
        Ok(())
    }

    /// Reads unless frames are waiting, and says whether that brought a lot.
    fn read(&mut self, port: &Port<'_>, now: Instant) -> bool {
        if self.has_frames || self.link.ended {
            return false;
        }
        self.link.input.drain(..std::mem::take(&mut self.parsed));
        if self.link.input.len() > READ && self.large_frame.is_none() {
            if !port.share.begin_large_frame() {
                self.held_until = Some(now + Duration::from_millis(10));
                return false;
            }
            self.large_frame = Some(LargeFrame(port.share.clone()));
        }
        let length = self.link.read();
        if length > 0 {
            (self.has_frames, self.last_read) = (true, now);
        }
        length >= READ / 8
    }

    fn parse<'a>(&mut self, peer: &mut impl Protocol<'a>, now: Instant) -> Result<()> {
        if !self.has_frames {
            return Ok(());
        }
        let clock = now_millis();
        for count in 0..if peer.port().share.is_paced() { MAX_PACED_FRAMES } else { MAX_FRAMES } {
            let (frame, length) = self.parser.parse(&self.link.input[self.parsed..])?;
            let Some(frame) = frame else {
                (self.parsed, self.has_frames) = (self.parsed + length, false);
                break;
            };
            // These use the engine at once, so they wait for a turn with nothing before them.
            if count > 0 && matches!(frame.command, "SUBSCRIBE" | "UNSUBSCRIBE") {
                return Ok(());
            }
            if frame.command == "SEND" {
                self.held_until = if self.is_booked { None } else { peer.port().share.book(now) };
                self.is_booked = self.held_until.is_some();
                if self.is_booked {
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

    /// When the other end will have been silent, half-way through a frame, or too slow, for too long.
    fn limits(&self, port: &Port<'_>) -> [Option<Instant>; 3] {
        let (config, reading) = (&port.broker.config, self.may_read());
        [
            self.heart_beat.expect.filter(|_| reading).map(|every| self.last_read + every * 2),
            self.frame_began.filter(|_| reading).map(|began| began + config.frame_timeout),
            (self.status.congested && self.link.is_blocked()).then(|| self.last_write + config.slow_consumer_timeout),
        ]
    }

    fn enforce_deadlines(&self, port: &mut Port<'_>, now: Instant) {
        let timed_out = |why: &str| Some::<Error>(ErrorKind::Unavailable.because(why));
        match self.limits(port).map(|limit| limit.is_some_and(|limit| now >= limit)) {
            [true, _, _] => port.close(timed_out("no heart-beat came in twice the agreed time")),
            [_, true, _] => port.close(timed_out("a frame was not finished within frame_timeout")),
            [_, _, true] => port.engine().close_slow(port.id),
            _ => {}
        }
    }

    fn deadline(&self, port: &Port<'_>) -> Option<Instant> {
        let beat = self.heart_beat.send.filter(|_| !self.link.is_blocked()).map(|every| self.last_write + every);
        let farewell = self.closed_at.filter(|_| self.link.is_blocked()).map(|closed_at| closed_at + FAREWELL);
        self.limits(port).into_iter().chain([beat, farewell, self.held_until]).flatten().min()
    }

    /// Gives back buffers, so that an idle connection costs little.
    fn rest(&mut self, port: &mut Port<'_>) {
        if self.parsed == self.link.input.len() {
            (self.link.input, self.parsed) = (Vec::new(), 0);
        } else if self.large_frame.is_none() && self.link.input.capacity() > 4 * READ {
            self.link.input.drain(..std::mem::take(&mut self.parsed));
            self.link.input.shrink_to_fit();
        }
        self.events.shrink_to(4);
        port.rest();
    }
}
