//! The connection under the HTTP client: TLS with our own verifier, on a socket that can be abandoned.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use tenantry_core::{ErrorKind, Result};
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport};

use super::{CONNECT, Interrupt, Proxy, REPLY, Url};
use crate::fork::Private;

const TICK: Duration = Duration::from_millis(100);

pub(super) struct Dialler {
    tls: Arc<ClientConfig>,
    name: ServerName<'static>,
    url: Url,
    proxy: Option<Proxy>,
    interrupt: Interrupt,
}

impl Dialler {
    pub(super) fn new(tls: ClientConfig, url: &Url, proxy: Option<Proxy>, interrupt: Interrupt) -> Result<Self> {
        let name = ServerName::try_from(url.host().to_owned());
        let name = name.map_err(|_| ErrorKind::InvalidArgument.because("the URL's host is no DNS name or address"))?;
        Ok(Self { tls: Arc::new(tls), name, url: url.clone(), proxy, interrupt })
    }
}

impl Connector for Dialler {
    type Out = Connection;

    fn connect(&self, details: &ConnectionDetails<'_>, _: Option<()>) -> Result<Option<Connection>, ureq::Error> {
        let addresses = match &self.proxy {
            Some(proxy) => &details.resolver.resolve(proxy.address.uri(), details.config, details.timeout)?,
            None => &details.addrs,
        };
        let mut tcp = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in addresses.iter() {
            tcp = tcp.or_else(|_| TcpStream::connect_timeout(address, CONNECT / addresses.len().min(3) as u32));
        }
        let tcp = Private::new(tcp?);
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(TICK))?;
        tcp.set_write_timeout(Some(TICK))?;
        let mut socket = Socket { tcp, deadline: Instant::now() + REPLY, interrupt: self.interrupt.clone() };
        if let Some(proxy) = &self.proxy {
            proxy.open_tunnel(&mut socket, &self.url)?;
        }
        let mut tls = ClientConnection::new(self.tls.clone(), self.name.clone()).map_err(io::Error::other)?;
        tls.complete_io(&mut socket)?;
        let buffers = LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(Connection { stream: StreamOwned::new(tls, socket), buffers }))
    }
}

pub(super) struct Connection {
    stream: StreamOwned<ClientConnection, Socket>,
    buffers: LazyBuffers,
}

impl Connection {
    fn set_deadline(&mut self, timeout: NextTimeout) {
        self.stream.sock.deadline = Instant::now() + timeout.not_zero().map_or(REPLY, |after| *after);
    }
}

impl Transport for Connection {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.set_deadline(timeout);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.set_deadline(timeout);
        let amount = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    /// An idle connection with something to read was closed by the other end.
    fn is_open(&mut self) -> bool {
        let tcp = &self.stream.sock.tcp;
        let quiet = tcp.set_nonblocking(true).and_then(|()| tcp.peek(&mut [0]));
        quiet.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) && tcp.set_nonblocking(false).is_ok()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

struct Socket {
    tcp: Private<TcpStream>,
    deadline: Instant,
    interrupt: Interrupt,
}

impl Socket {
    /// Repeats an operation that times out every tick, until the deadline passes or the request is abandoned.
    fn retry(&self, mut attempt: impl FnMut(&TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            if Instant::now() >= self.deadline {
                return Err(io::ErrorKind::TimedOut.into());
            }
            match attempt(&self.tcp) {
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                outcome => return outcome,
            }
            if (self.interrupt)() {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut tcp| tcp.read(buffer))
    }
}

impl Write for Socket {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.retry(|mut tcp| tcp.write(buffer))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Dialler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Dialler")
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Connection")
    }
}
