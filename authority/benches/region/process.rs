//! A server in a process of its own, and the client that loads it.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write, read_to_string};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustls::client::Resumption;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tenantry_core::cert::CaCertificate;
use tenantry_node::tls;

use crate::Result;

const CLIENTS: usize = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Connections {
    KeptAlive,
    NewForEach,
}

type Stream = StreamOwned<ClientConnection, TcpStream>;

/// A server in a child process, which ends with this.
pub(crate) struct Process {
    child: Child,
    address: SocketAddr,
}

pub(crate) fn on_first_core(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", "0"]).arg(program);
    command
}

/// A stock client, which resumes no session.
pub(crate) fn trusting(ca: &CaCertificate) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(ca.der().into())?;
    let builder = ClientConfig::builder_with_provider(tls::provider().into()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config.into())
}

impl Process {
    pub(crate) fn start(command: &mut Command, address: SocketAddr) -> Result<Self> {
        let process = Self { child: command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?, address };
        wait_until(|| TcpStream::connect(address).is_ok()).map(|()| process)
    }

    fn connect(&self, tls: &Arc<ClientConfig>) -> Result<Stream> {
        let tcp = TcpStream::connect(self.address)?;
        tcp.set_nodelay(true)?;
        Ok(StreamOwned::new(ClientConnection::new(tls.clone(), self.address.ip().into())?, tcp))
    }

    /// Posts on a new connection, from which the reply can then be read to its end.
    pub(crate) fn post(&self, tls: &Arc<ClientConfig>, route: &str, body: &str) -> Result<Stream> {
        let mut stream = self.connect(tls)?;
        send(&mut stream, route, "close", body).map(|()| stream)
    }

    /// The processor time that it has used, in milliseconds.
    fn cpu(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id()))?;
        let ticks = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        Ok(ticks.map(str::parse::<f64>).sum::<std::result::Result<f64, _>>()? * 10.0)
    }

    /// Posts each body. Returns the replies a second, and the server's milliseconds for each.
    pub(crate) fn rate(
        &self,
        tls: &Arc<ClientConfig>,
        route: &str,
        bodies: &[String],
        how: Connections,
    ) -> Result<[f64; 2]> {
        let (cpu, start, count) = (self.cpu()?, Instant::now(), bodies.len() as f64);
        let replies = match how {
            Connections::NewForEach => {
                in_parallel(bodies, |_| Ok(()), |(), body| Ok(read_to_string(self.post(tls, route, body)?)?))
            }
            Connections::KeptAlive => in_parallel(
                bodies,
                |_| self.connect(tls).map(BufReader::new),
                |stream, body| send(stream.get_mut(), route, "keep-alive", body).and_then(|()| receive(stream)),
            ),
        }?;
        let figures = [count / start.elapsed().as_secs_f64(), (self.cpu()? - cpu) / count];
        assert_eq!(replies.iter().find(|reply| !reply.starts_with("HTTP/1.1 20")), None);
        Ok(figures)
    }
}

fn send(stream: &mut Stream, route: &str, connection: &str, body: &str) -> Result<()> {
    let head = format!("POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: {connection}");
    Ok(stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())?)
}

/// One reply, whose body has a stated length or comes in chunks.
fn receive(stream: &mut BufReader<Stream>) -> Result<String> {
    let mut reply = String::new();
    while !reply.ends_with("\r\n\r\n") && stream.read_line(&mut reply)? > 0 {}
    let head = reply.to_ascii_lowercase();
    match head.lines().find_map(|line| line.strip_prefix("content-length: ")) {
        Some(length) => drop(stream.take(length.parse()?).read_to_string(&mut reply)?),
        None => while !reply.ends_with("\r\n0\r\n\r\n") && stream.read_line(&mut reply)? > 0 {},
    }
    Ok(reply)
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) -> Result<()> {
    let mut tries = (0..1000).inspect(|_| thread::sleep(Duration::from_millis(20)));
    Ok(tries.any(|_| condition()).then_some(()).ok_or("timed out")?)
}

pub(crate) fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// Runs `work` on every item, on threads that each `begin` with a state of their own.
pub(crate) fn in_parallel<I: Sync, S, T: Send>(
    items: &[I],
    begin: impl Fn(&[I]) -> Result<S> + Sync,
    work: impl Fn(&mut S, &I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let run = |share| {
        begin(share).and_then(|mut state| share.iter().map(|item| work(&mut state, item)).collect::<Result<Vec<_>>>())
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            items.chunks(items.len().div_ceil(CLIENTS)).map(|it| scope.spawn(move || run(it))).collect();
        let shares = threads.into_iter().map(|thread| thread.join().map_err(|_| "a client panicked")?);
        Ok(shares.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    })
}
