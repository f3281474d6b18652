//! The loop of one connection, in any protocol. Each turn reads once, visits the engine once, and writes once.

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use tenantry_core::policy::BrokerError;
use tenantry_core::{ErrorKind, Result};
use tenantry_node::now_millis;

use crate::engine::{Connection, Event, Status, Throttle};
use crate::transport::{READ, Transport};

/// The most frames in one turn.
const MAX_FRAMES: usize = 512;
/// The most frames in one turn of a tenant with a rate limit. No socket is polled during a turn, so short turns keep
/// other connections waiting less.
const MAX_RATE_LIMITED_FRAMES: usize = 32;
/// How long a closed connection gets to take its last frames.
const CLOSING_TIME: Duration = Duration::from_secs(2);
/// The longest that a connection sleeps before it looks at its busy shard again.
const MAX_NAP: Duration = Duration::from_millis(20);

/// One end of a connection that has been admitted.
pub(crate) trait Protocol<'a> {
    fn connection(&mut self) -> &mut Connection<'a>;

    /// Takes the frame at the start of `input`. An error closes the connection.
    fn take(&mut self, input: &[u8], intake: &mut Intake) -> Result<Taken>;

    fn event(&mut self, event: Event, out: &mut Vec<u8>);

    fn heart_beat(&mut self, _out: &mut Vec<u8>) {}

    /// Whether it has frames to write that no event of the engine's calls for.
    fn has_news(&self) -> bool {
        false
    }

    fn write_news(&mut self, _out: &mut Vec<u8>) {}

    /// When it next wants [`on_time`](Self::on_time) to be called.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn on_time(&mut self, _now: Instant) {}
}

/// What became of the start of the input. Each number is of the bytes to drop.
pub(crate) enum Taken {
    Frame(usize),
    /// It holds no whole frame.
    Nothing(usize),
    /// It is part of a frame that is being read past.
    Skipped(usize),
    /// The frame has to wait for another turn.
    Later,
}

/// What a front end asks before it takes a frame.
pub(crate) struct Intake {
    /// Milliseconds since the Unix epoch.
    pub(crate) clock: u64,
    pub(crate) now: Instant,
    /// Whether no request is pending. Only then may a frame be taken whose request is applied at once, because it would
    /// overtake those before it.
    pub(crate) is_first: bool,
    /// Set it to take no more frames in this turn, after one that was much work.
    pub(crate) is_spent: bool,
    /// Whether the next send has already reserved its slot within the tenant's rate.
    has_slot: bool,
    held_until: Option<Instant>,
}

impl Intake {
    /// Whether a frame that sends a message is within the tenant's rate.
    #[inline]
    pub(crate) fn may_send(&mut self, connection: &Connection<'_>) -> bool {
        self.held_until = if self.has_slot { None } else { connection.reserve_send(self.now) };
        self.has_slot = self.held_until.is_some();
        !self.has_slot
    }
}

/// Waits until `parse` finds a whole frame in the input, and leaves what follows that in the transport.
pub(crate) async fn first_frame<T>(
    transport: &mut Transport,
    mut parse: impl FnMut(&[u8]) -> Result<(Option<T>, usize)>,
) -> Result<T> {
    loop {
        let (frame, length) = parse(&transport.input)?;
        transport.input.drain(..length);
        if let Some(frame) = frame {
            return Ok(frame);
        }
        if transport.ended || transport.flush().is_err() {
            return Err(ErrorKind::Unavailable.because("the connection ended before its first frame"));
        }
        tokio::task::coop::consume_budget().await;
        transport.ready(true).await;
        transport.read();
    }
}

/// How often this end must write, and how often the other has promised to. That may be late by its own length.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HeartBeat {
    pub(crate) send: Option<Duration>,
    pub(crate) expect: Option<Duration>,
}

struct Pump<'l> {
    transport: &'l mut Transport,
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
pub(crate) async fn pump<'a>(transport: &mut Transport, heart_beat: HeartBeat, peer: &mut impl Protocol<'a>) {
    let (waker, now) = (peer.connection().waker(), Instant::now());
    let mut pump = Pump {
        transport,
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
    loop {
        while let Some(age) = peer.connection().busy_for() {
            tokio::time::sleep(MAX_NAP.min(age / 2)).await;
        }
        let Ok(Some(is_busy)) = pump.turn(peer) else { return };
        if is_busy {
            offer_to_idle_thread().await;
            tokio::task::yield_now().await;
            continue;
        }
        pump.shrink(peer.connection());
        let (deadline, reading) = (pump.deadline(peer), pump.may_read() && !pump.transport.ended);
        tokio::task::coop::consume_budget().await;
        tokio::select! {
            biased;
            () = waker.notify.notified() => {}
            () = pump.transport.ready(reading) => {}
            () = async { tokio::time::sleep_until(deadline.unwrap_or(now).into()).await }, if deadline.is_some() => {}
        }
    }
}

/// Lets an idle thread take this task over. A task that this one has woken runs next on the same thread, and only there,
/// so a publisher and its subscriber would otherwise take turns on one core.
async fn offer_to_idle_thread() {
    let mut is_offered = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut is_offered, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

impl Pump<'_> {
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
            self.transport.send(|out| peer.heart_beat(out))?;
        }
        if self.has_news(peer) {
            self.transport.send(|out| peer.write_news(out))?;
        }
        if peer.deadline().is_some_and(|deadline| deadline <= now) {
            peer.on_time(now);
        }
        self.flush(now)?;
        self.enforce_deadlines(peer.connection(), now);

        let was_paused = self.status.paused;
        self.status = peer.connection().turn((!self.transport.is_blocked()).then_some(&mut self.events));
        if was_paused {
            self.last_read = now;
        }
        if !self.events.is_empty() {
            self.transport.send_each(self.events.drain(..), |event, out| peer.event(event, out))?;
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
            || self.has_news(peer);
        Ok(Some(
            has_input || self.has_pending && !self.status.paused || self.status.more && !self.transport.is_blocked(),
        ))
    }

    fn has_news<'a>(&self, peer: &impl Protocol<'a>) -> bool {
        !self.status.closed && !self.transport.is_blocked() && peer.has_news()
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

    fn parse<'a>(&mut self, peer: &mut impl Protocol<'a>, now: Instant) -> Result<()> {
        if !self.has_frames {
            return Ok(());
        }
        let mut intake = Intake {
            clock: now_millis(),
            now,
            is_first: true,
            is_spent: false,
            has_slot: self.has_slot,
            held_until: None,
        };
        peer.connection().notice_policy();
        for _ in 0..if peer.connection().is_rate_limited() { MAX_RATE_LIMITED_FRAMES } else { MAX_FRAMES } {
            let taken = peer.take(&self.transport.input[self.parsed..], &mut intake)?;
            (self.has_slot, self.held_until) = (intake.has_slot, intake.held_until);
            match taken {
                Taken::Frame(length) => (self.parsed, self.frame_began) = (self.parsed + length, None),
                Taken::Nothing(length) => (self.parsed, self.has_frames) = (self.parsed + length, false),
                Taken::Skipped(length) => {
                    (self.parsed, self.has_frames) = (self.parsed + length, false);
                    (self.frame_began, self.large_frame) = (None, None);
                }
                Taken::Later => break,
            }
            if self.has_frames && self.large_frame.is_some() {
                self.unapplied = self.large_frame.take();
            }
            if !self.has_frames || intake.is_spent {
                break;
            }
            intake.is_first = !peer.connection().has_pending();
        }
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
        match self.limits(connection).map(|limit| limit.is_some_and(|limit| now >= limit)) {
            [true, _, _] => connection.close(Some(BrokerError::NoHeartBeat.into())),
            [_, true, _] => {
                connection.close(Some(ErrorKind::Unavailable.because("a frame was not finished within frame_timeout")))
            }
            [_, _, true] => connection.close_as_slow(),
            _ => {}
        }
    }

    fn deadline<'a>(&self, peer: &mut impl Protocol<'a>) -> Option<Instant> {
        let beat = self.heart_beat.send.filter(|_| !self.transport.is_blocked()).map(|every| self.last_write + every);
        let closing = self.closed_at.filter(|_| self.transport.is_blocked()).map(|closed_at| closed_at + CLOSING_TIME);
        let own = peer.deadline();
        self.limits(peer.connection()).into_iter().chain([beat, closing, self.held_until, own]).flatten().min()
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
