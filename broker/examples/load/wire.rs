//! A blocking client over mutual TLS that speaks just enough STOMP and NATS. Other modules add other protocols.

use std::error::Error;
use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{CipherSuite, ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::websocket::Web;
use crate::{mqtt, openwire};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const BODY: usize = 256;
/// The last byte of each body, which no header holds. Counting these costs the same in each protocol.
const MARK: u8 = 1;

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Stomp,
    /// STOMP in a WebSocket.
    WebSocket,
    OpenWire,
    Mqtt,
    Nats,
}

pub(crate) struct Target {
    port: u16,
    protocol: Protocol,
    /// It is `None` for the plain side of a proxy.
    tls: Option<Arc<ClientConfig>>,
}

impl Target {
    pub(crate) fn new(protocol: &str, port: u16, identity: &Path) -> Result<Self> {
        let certificates = |name| CertificateDer::pem_file_iter(identity.join(name))?.collect();
        let (chain, cas): (std::result::Result<Vec<_>, _>, _) = (certificates("cert.pem"), certificates("ca.pem"));
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(cas?);
        // Every broker is held to the same cipher.
        let mut provider: CryptoProvider = tenantry_node::tls::provider();
        provider.cipher_suites.retain(|suite| suite.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256);
        let builder = ClientConfig::builder_with_provider(provider.into());
        let builder = builder.with_protocol_versions(&[&rustls::version::TLS13])?.with_root_certificates(roots);
        let tls = builder.with_client_auth_cert(chain?, PrivateKeyDer::from_pem_file(identity.join("key.pem"))?)?;
        let tls = (protocol != "proxied").then(|| tls.into());
        let protocol = match protocol {
            "stomp" | "proxied" => Protocol::Stomp,
            "websocket" => Protocol::WebSocket,
            "openwire" => Protocol::OpenWire,
            "mqtt" => Protocol::Mqtt,
            "nats" => Protocol::Nats,
            _ => return Err("unknown protocol; see the top of this program's source".into()),
        };
        Ok(Self { port, protocol, tls })
    }

    pub(crate) fn dial(&self, buffer: usize) -> Result<Client> {
        let socket = TcpStream::connect(("127.0.0.1", self.port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(Duration::from_secs(30)))?;
        let mut socket = BufReader::with_capacity(buffer, socket);
        if self.protocol == Protocol::Nats {
            socket.read_line(&mut String::new())?;
        }
        let mut stream: Box<dyn Stream> = match self.tls.clone() {
            Some(tls) => {
                Box::new(StreamOwned::new(ClientConnection::new(tls, "127.0.0.1".try_into()?)?, Socket(socket)))
            }
            None => Box::new(Socket(socket)),
        };
        if self.protocol == Protocol::WebSocket {
            stream = Box::new(Web::open(stream, self.port)?);
        }
        Ok(Client { stream, protocol: self.protocol, openwire: openwire::State::default() })
    }

    pub(crate) fn connect(&self, buffer: usize) -> Result<Client> {
        let mut client = self.dial(buffer)?;
        match self.protocol {
            Protocol::Mqtt => client.connect_mqtt(true)?,
            Protocol::OpenWire => client.connect_openwire()?,
            Protocol::Nats => client.request("CONNECT {\"verbose\":false}\r\nPING\r\n", "PONG")?,
            Protocol::Stomp | Protocol::WebSocket => {
                client.request("CONNECT\naccept-version:1.2\nhost:localhost\n\n\0", "CONNECTED")?;
            }
        }
        Ok(client)
    }

    /// Connects the one consumer of a new persistent queue. It holds up to 1,000 messages, and acknowledges each.
    pub(crate) fn consumer(&self, queue: &str, buffer: usize) -> Result<Client> {
        let mut client = self.connect(buffer)?;
        if !client.is_nats() {
            return client.subscribe(queue, "client-individual").map(|()| client);
        }
        // A work queue is the kind of stream that removes a message once it is acknowledged.
        let (subject, inbox) = (subject(queue), client.listen()?);
        let name = subject.replace('.', "_");
        let stream =
            format!(r#"{{"name":"{name}","subjects":["{subject}.*"],"retention":"workqueue","storage":"file"}}"#);
        let config = format!(r#""deliver_subject":"{inbox}","ack_policy":"explicit","max_ack_pending":1000"#);
        let consumer = format!(r#"{{"stream_name":"{name}","config":{{"durable_name":"c",{config}}}}}"#);
        for (api, json) in [(format!("STREAM.CREATE.{name}"), stream), (format!("CONSUMER.CREATE.{name}.c"), consumer)]
        {
            client.request(&format!("PUB $JS.API.{api} {inbox} {}\r\n{json}\r\n", json.len()), "MSG")?;
        }
        Ok(client)
    }

    /// Connects a producer. It comes with a persistent message that asks for a receipt, and with its last such one.
    pub(crate) fn producer(&self, queue: &str, buffer: usize) -> Result<(Client, [Vec<u8>; 2])> {
        let mut client = self.connect(buffer)?;
        let messages = if client.is_nats() {
            let inbox = client.listen()?;
            ["next", "last"].map(|kind| client.message(&format!("{queue}.{kind} {inbox}"), ""))
        } else {
            ["", "last:true\n"].map(|last| client.message(queue, &format!("persistent:true\nreceipt:r\n{last}")))
        };
        Ok((client, messages))
    }
}

fn subject(destination: &str) -> &str {
    destination.trim_start_matches("/topic/").trim_start_matches("/queue/")
}

pub(crate) struct Client {
    stream: Box<dyn Stream>,
    protocol: Protocol,
    pub(crate) openwire: openwire::State,
}

impl Client {
    fn is_nats(&self) -> bool {
        self.protocol == Protocol::Nats
    }

    /// One message. `headers` are whole STOMP lines.
    pub(crate) fn message(&self, destination: &str, headers: &str) -> Vec<u8> {
        let body = format!("{}{}", "x".repeat(BODY - 1), char::from(MARK));
        match self.protocol {
            Protocol::Mqtt => mqtt::publish(destination, None, body.as_bytes()),
            Protocol::OpenWire => self.openwire.message(destination, body.as_bytes()),
            Protocol::Nats => format!("PUB {} {BODY}\r\n{body}\r\n", subject(destination)).into(),
            Protocol::Stomp | Protocol::WebSocket => {
                format!("SEND\ndestination:{destination}\n{headers}content-length:{BODY}\n\n{body}\0").into()
            }
        }
    }

    pub(crate) fn read_exact(&mut self, buffer: &mut [u8]) -> Result<()> {
        Ok(self.stream.read_exact(buffer)?)
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes)?;
        Ok(self.stream.flush()?)
    }

    /// The next STOMP frame, or NATS line with its payload.
    pub(crate) fn frame(&mut self) -> Result<String> {
        let mut frame = Vec::new();
        self.stream.read_until(if self.is_nats() { b'\n' } else { 0 }, &mut frame)?;
        if self.is_nats() && frame.starts_with(b"MSG") {
            self.stream.read_until(b'\n', &mut frame)?;
        } else if self.is_nats() && frame.starts_with(b"PING") {
            return self.write(b"PONG\r\n").and_then(|()| self.frame());
        }
        let frame = String::from_utf8(frame)?;
        let is_jetstream_error = self.is_nats() && frame.contains(r#""error":"#);
        if frame.is_empty()
            || is_jetstream_error
            || ["ERROR", "-ERR"].iter().any(|start| frame.trim_start().starts_with(start))
        {
            return Err(format!("the broker refused or closed: {frame}").into());
        }
        Ok(frame)
    }

    /// Whether more than the end of a line, or a NATS server's ping, has arrived and not been read.
    pub(crate) fn has_more(&mut self) -> bool {
        let chunk = self.stream.buffered();
        chunk.len() > 1 && !chunk.starts_with(b"PING")
    }

    fn request(&mut self, text: &str, answer: &str) -> Result<()> {
        self.write(text.as_bytes())?;
        while !self.frame()?.trim_start().starts_with(answer) {}
        Ok(())
    }

    pub(crate) fn subscribe(&mut self, destination: &str, ack: &str) -> Result<()> {
        match self.protocol {
            Protocol::Mqtt => self.subscribe_mqtt(destination, 0),
            Protocol::OpenWire => self.subscribe_openwire(destination),
            Protocol::Nats => self.request(&format!("SUB {} 1\r\nPING\r\n", subject(destination)), "PONG"),
            Protocol::Stomp | Protocol::WebSocket => self
                .request(&format!("SUBSCRIBE\nid:1\ndestination:{destination}\nack:{ack}\nreceipt:r\n\n\0"), "RECEIPT"),
        }
    }

    /// Subscribes to a new NATS subject for replies, and gives its name.
    fn listen(&mut self) -> Result<String> {
        let inbox = format!("_INBOX.{:x}", fastrand::u64(..));
        self.subscribe(&inbox, "").map(|()| inbox)
    }

    /// Whether a delivered message is its producer's last.
    pub(crate) fn is_last(&self, frame: &str) -> bool {
        frame.contains(if self.is_nats() { ".last " } else { "\nlast:true\n" })
    }

    /// Adds the acknowledgement of a delivered message to `out`, and asks for an answer if it `is_confirmed`.
    pub(crate) fn acknowledge(&self, frame: &str, is_confirmed: bool, out: &mut String) {
        if self.is_nats() {
            let reply_to = frame.split(' ').nth(3).unwrap_or_default();
            let (subscribe, inbox) = if is_confirmed { ("SUB confirmed 2\r\n", " confirmed") } else { ("", "") };
            out.extend([subscribe, "PUB ", reply_to, inbox, " 0\r\n\r\n"]);
        } else {
            let id = frame.lines().find_map(|line| line.strip_prefix("ack:")).unwrap_or_default();
            out.extend(["ACK\nid:", id, if is_confirmed { "\nreceipt:r" } else { "" }, "\n\n\0"]);
        }
    }

    /// Waits for input, and gives the number of messages that end in it.
    pub(crate) fn count(&mut self) -> Result<u64> {
        if self.protocol == Protocol::OpenWire {
            return self.count_openwire();
        }
        let chunk = self.stream.fill_buf()?;
        let (length, messages) = (chunk.len(), memchr::memchr_iter(MARK, chunk).count());
        self.stream.consume(length);
        if length == 0 { Err("the broker closed the connection".into()) } else { Ok(messages as u64) }
    }
}

pub(crate) trait Stream: BufRead + Write + Send {
    /// Input that can be read with no wait.
    fn buffered(&mut self) -> &[u8];
}

impl Stream for StreamOwned<ClientConnection, Socket> {
    fn buffered(&mut self) -> &[u8] {
        self.conn.reader().into_first_chunk().unwrap_or_default()
    }
}

impl Stream for Socket {
    fn buffered(&mut self) -> &[u8] {
        self.0.buffer()
    }
}

struct Socket(BufReader<TcpStream>);

impl BufRead for Socket {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, length: usize) {
        self.0.consume(length);
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, chunks: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(chunks)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
