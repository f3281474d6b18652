//! Moves bytes both ways between an application and a broker.
//!
//! One side is read only when the other has taken what was read before, so a slow reader holds up its writer and a
//! connection holds at most one read in each direction. The directions end separately, as on a direct connection.

use std::io::ErrorKind::{Interrupted, WouldBlock};

use tokio::time::timeout;

use super::listen::Local;
use crate::transport::{LINGER, READ, Transport};

/// How a connection ended.
pub(super) enum Ending {
    /// The application finished first.
    Application,
    /// The broker finished first, after it had sent something.
    Broker,
    /// The broker finished without a byte. In TLS 1.3, this is how a client learns that its certificate is refused.
    Unanswered(Option<rustls::Error>),
}

struct Relay<'a> {
    application: &'a Local,
    broker: &'a mut Transport,
    /// Whether the application has nothing more to send, or the broker takes no more.
    is_sent: bool,
    /// Whether the broker has nothing more to deliver, or the application takes no more.
    is_delivered: bool,
    /// Whether a write has failed. The other direction then gets a limited time for what is under way.
    is_broken: bool,
    is_answered: bool,
    /// How much of the broker's input the application has taken.
    written: usize,
    ending: Option<Ending>,
}

/// Carries bytes until both directions have ended. It calls `answered` when the broker's first byte arrives.
pub(super) async fn carry(application: &Local, broker: &mut Transport, answered: impl FnOnce()) -> Ending {
    let mut relay = Relay {
        application,
        broker,
        is_sent: false,
        is_delivered: false,
        is_broken: false,
        is_answered: false,
        written: 0,
        ending: None,
    };
    let mut answered = Some(answered);
    loop {
        let moved = relay.deliver() + relay.send();
        if let Some(answered) = answered.take_if(|_| relay.is_answered) {
            answered();
        }
        if relay.is_sent && relay.is_delivered {
            break;
        } else if moved > 0 {
            // Other connections get their turn, and meanwhile more arrives for the next step of this one.
            tokio::task::yield_now().await;
        } else if !relay.is_broken {
            relay.ready().await;
        } else if timeout(LINGER, relay.ready()).await.is_err() {
            break;
        }
    }
    relay.ending.unwrap_or(Ending::Broker)
}

impl Relay<'_> {
    /// Takes one step from the application to the broker, and gives the number of bytes read.
    fn send(&mut self) -> usize {
        if self.is_sent {
            return 0;
        }
        let mut read = Err(WouldBlock.into());
        let sent = self.broker.flush().and_then(|_| {
            if !self.broker.is_blocked() {
                self.broker.send(|buffer| {
                    buffer.reserve_exact(READ);
                    read = self.application.try_read(buffer);
                })?;
            }
            self.broker.flush()
        });
        match (sent, read) {
            (Err(_), _) => (self.is_sent, self.is_broken) = (true, true),
            (Ok(_), Ok(length @ 1..)) => return length,
            (Ok(_), Err(error)) if matches!(error.kind(), WouldBlock | Interrupted) => {}
            (Ok(_), read) => {
                (self.is_sent, self.is_broken) = (true, self.is_broken || read.is_err());
                self.ending.get_or_insert(Ending::Application);
                self.broker.finish_sending();
            }
        }
        0
    }

    /// Takes one step from the broker to the application, and gives the number of bytes written.
    fn deliver(&mut self) -> usize {
        // The end of the application's bytes may still be waiting for room in the socket.
        if self.is_sent && !self.is_broken {
            self.is_broken = self.broker.flush().is_err();
        }
        if self.is_delivered {
            return 0;
        }
        if self.broker.input.is_empty() && !self.broker.ended {
            self.broker.read();
        }
        let before = self.written;
        if !self.broker.input.is_empty() {
            self.is_answered = true;
            match self.application.try_write(&self.broker.input[self.written..]) {
                Ok(length) => self.written += length,
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {}
                Err(_) => {
                    (self.is_delivered, self.is_broken) = (true, true);
                    self.ending.get_or_insert(Ending::Application);
                    return 0;
                }
            }
        }
        let moved = self.written - before;
        if self.written == self.broker.input.len() {
            // An idle connection holds no buffer.
            (self.broker.input, self.written) = (Vec::new(), 0);
            if self.broker.ended {
                self.is_delivered = true;
                self.application.finish_sending();
                self.note_brokers_end();
            }
        }
        moved
    }

    fn note_brokers_end(&mut self) {
        let failure = self.broker.failure();
        // Nothing more can be sent over a session that has failed.
        self.is_sent |= failure.is_some();
        if !self.is_answered && (failure.is_some() || self.ending.is_none()) {
            self.ending = Some(Ending::Unanswered(failure));
        }
        self.ending.get_or_insert(Ending::Broker);
    }

    /// Waits until a step can be taken in a direction that has not ended.
    async fn ready(&self) {
        let has_input = !self.broker.input.is_empty();
        let wants_output = !self.is_sent && !self.broker.is_blocked();
        let is_writing = self.broker.is_blocked() && !(self.is_sent && self.is_broken);
        tokio::select! {
            () = self.application.ready(wants_output, has_input && !self.is_delivered) => {}
            () = self.broker.ready_for(!has_input && !self.is_delivered, is_writing) => {}
        }
    }
}
