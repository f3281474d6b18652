//! An established TLS connection, read and written in large steps that never wait.
//!
//! The buffers for that belong to the thread, so an idle connection holds none.

use std::cell::RefCell;
use std::io::{self, BufRead, ErrorKind, IoSlice, Write};
use std::time::Duration;

use rustls::Connection;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;

use crate::websocket::WebSocket;

/// The most bytes taken from the socket at once.
pub(crate) const READ: usize = 128 << 10;
/// How long a closing connection waits for the other end.
pub(crate) const LINGER: Duration = Duration::from_secs(2);

thread_local! {
    static CIPHERTEXT: RefCell<Vec<u8>> = RefCell::new(vec![0; READ]);
    static PLAINTEXT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Transport {
    socket: TcpStream,
    tls: Connection,
    /// The WebSocket inside the TLS connection, whose messages are then the input and the output.
    web: Option<Box<WebSocket>>,
    /// Decrypted bytes that have not been used yet.
    pub(crate) input: Vec<u8>,
    /// Whether no more will come.
    pub(crate) ended: bool,
}

impl Transport {
    pub(crate) fn new(socket: TcpStream, tls: impl Into<Connection>) -> Self {
        let mut transport = Self { socket, tls: tls.into(), web: None, input: Vec::new(), ended: false };
        // Callers bound what they send by waiting until `is_blocked` is false.
        transport.tls.set_buffer_limit(None);
        transport.take_plaintext();
        transport
    }

    /// From now on, what is read and written is carried by a WebSocket. So is what is in `input`.
    pub(crate) fn upgrade(&mut self) {
        let (web, framed) = (self.web.insert(Box::default()), std::mem::take(&mut self.input));
        self.ended |= !web.receive(&framed, &mut self.input);
    }

    /// Has a WebSocket carry output as text wherever it is UTF-8.
    pub(crate) fn prefer_text(&mut self) {
        self.web.iter_mut().for_each(|web| web.prefers_text = true);
    }

    /// Has a WebSocket end at a text message. If one has come already, the input is dropped.
    pub(crate) fn refuse_text(&mut self) {
        if self.web.as_mut().is_some_and(|web| !web.refuse_text()) {
            (self.input, self.ended) = (Vec::new(), true);
        }
    }

    /// The chain whose key the peer has proved, or none.
    pub(crate) fn peer_chain(&self) -> &[CertificateDer<'static>] {
        self.tls.peer_certificates().unwrap_or_default()
    }

    /// Adds what the socket has to `input`, and gives the number of bytes read. Any failure ends the input.
    pub(crate) fn read(&mut self) -> usize {
        CIPHERTEXT.with_borrow_mut(|buffer| {
            let mut outcome = Err(ErrorKind::WouldBlock.into());
            _ = self.socket.try_io(Interest::READABLE, || {
                outcome = self.socket.try_read(buffer);
                // A short read has emptied the socket; saying so saves the call that would find that out.
                if matches!(outcome, Ok(1..READ)) { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
            });
            match outcome {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => 0,
                Ok(0) | Err(_) => {
                    self.ended = true;
                    0
                }
                Ok(length) => {
                    self.decrypt(&buffer[..length]);
                    length
                }
            }
        })
    }

    fn decrypt(&mut self, mut bytes: &[u8]) {
        self.input.reserve(bytes.len());
        while !bytes.is_empty() && !self.ended {
            let taken = self.tls.read_tls(&mut bytes);
            self.ended = !matches!(taken, Ok(1..)) || self.tls.process_new_packets().is_err();
            self.take_plaintext();
        }
    }

    fn take_plaintext(&mut self) {
        let mut reader = self.tls.reader();
        while let Ok(chunk) = reader.fill_buf() {
            if chunk.is_empty() {
                self.ended = true;
                break;
            }
            match &mut self.web {
                Some(web) => self.ended |= !web.receive(chunk, &mut self.input),
                None => self.input.extend_from_slice(chunk),
            }
            let length = chunk.len();
            reader.consume(length);
        }
    }

    /// Encrypts what `fill` writes, to go out at the next [`flush`](Self::flush).
    pub(crate) fn send(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        self.send_each([fill], |fill, out| fill(out))
    }

    /// Like [`send`](Self::send), for several items. In a WebSocket, what is written for each is one message.
    pub(crate) fn send_each<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(T, &mut Vec<u8>),
    ) -> io::Result<()> {
        PLAINTEXT.with_borrow_mut(|buffer| {
            buffer.clear();
            buffer.shrink_to(1 << 20);
            for item in items {
                let start = buffer.len();
                write(item, buffer);
                self.web.iter().for_each(|web| web.frame(buffer, start));
            }
            self.tls.writer().write_all(buffer)
        })
    }

    /// Writes what the socket takes, and says whether it took any.
    pub(crate) fn flush(&mut self) -> io::Result<bool> {
        let mut progress = false;
        // Only the latest ping is answered, and not while other output waits, so that pongs cannot pile up.
        if let Some(pong) = self.web.as_mut().filter(|_| !self.tls.wants_write()).and_then(|web| web.take_pong()) {
            self.tls.writer().write_all(&pong)?;
        }
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut Socket(&self.socket)) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(_) => progress = true,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(progress)
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.tls.wants_write()
    }

    /// Waits until the socket can take what is blocked, or, if `reading`, has something to read.
    pub(crate) async fn ready(&self, reading: bool) {
        self.ready_for(reading, self.is_blocked()).await;
    }

    /// Waits until the socket can be read or written, as far as either is wanted.
    pub(crate) async fn ready_for(&self, reading: bool, writing: bool) {
        let interest = match (reading, writing) {
            (true, true) => Interest::READABLE | Interest::WRITABLE,
            (true, false) => Interest::READABLE,
            (false, true) => Interest::WRITABLE,
            (false, false) => return std::future::pending().await,
        };
        // The next read or write reports any error.
        _ = self.socket.ready(interest).await;
    }

    /// Tells the peer, at the next [`flush`](Self::flush), that no more will come. The peer can still send.
    pub(crate) fn finish_sending(&mut self) {
        self.tls.send_close_notify();
    }

    /// The error that ended the TLS session, such as the peer's alert.
    pub(crate) fn failure(&mut self) -> Option<rustls::Error> {
        self.tls.process_new_packets().err()
    }

    /// Waits a while for the peer to end the connection, and drops what it sends.
    pub(crate) async fn wait_for_end(&mut self) {
        let wait = async {
            while !self.ended && self.flush().is_ok() {
                tokio::task::coop::consume_budget().await;
                self.ready(true).await;
                self.read();
                self.input.clear();
            }
        };
        _ = tokio::time::timeout(LINGER, wait).await;
    }

    /// Sends what is left and closes. It reads on for a while, or a reset would destroy the last frame in transit.
    pub(crate) async fn close(mut self) {
        self.input = Vec::new();
        _ = self.web.take().map(|web| self.tls.writer().write_all(&web.closing_frame()));
        self.tls.send_close_notify();
        let linger = async {
            while self.flush().map(|_| self.is_blocked())? {
                self.ready(false).await;
            }
            self.socket.shutdown().await?;
            let mut unread = vec![0; 16 << 10];
            while self.socket.read(&mut unread).await? > 0 {}
            io::Result::Ok(())
        };
        _ = tokio::time::timeout(LINGER, linger).await;
    }
}

struct Socket<'a>(&'a TcpStream);

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_write(bytes)
    }

    fn write_vectored(&mut self, chunks: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.try_write_vectored(chunks)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
