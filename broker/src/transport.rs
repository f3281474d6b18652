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
    /// Decrypted bytes that have not been used yet.
    pub(crate) input: Vec<u8>,
    /// Whether no more will come.
    pub(crate) ended: bool,
}

impl Transport {
    pub(crate) fn new(socket: TcpStream, tls: impl Into<Connection>) -> Self {
        let mut transport = Self { socket, tls: tls.into(), input: Vec::new(), ended: false };
        // Callers bound what they send by waiting until `is_blocked` is false.
        transport.tls.set_buffer_limit(None);
        transport.take_plaintext();
        transport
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
            self.input.extend_from_slice(chunk);
            let length = chunk.len();
            reader.consume(length);
        }
    }

    /// Encrypts what `fill` writes, to go out at the next [`flush`](Self::flush).
    pub(crate) fn send(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        PLAINTEXT.with_borrow_mut(|buffer| {
            buffer.clear();
            buffer.shrink_to(1 << 20);
            fill(buffer);
            self.tls.writer().write_all(buffer)
        })
    }

    /// Writes what the socket takes, and says whether it took any.
    pub(crate) fn flush(&mut self) -> io::Result<bool> {
        let mut progress = false;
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

    /// Sends what is left and closes. It reads on for a while, or a reset would destroy the last frame in transit.
    pub(crate) async fn close(mut self) {
        self.input = Vec::new();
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
