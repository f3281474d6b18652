//! The region service beside `cfssl serve`, each in its own process on loopback, under the same client. Then the
//! region alone: with 100,000 agents, over 100,000 renewals, and with 10,000 nodes that wait for a revocation.
//!
//! The servers run on the first core. The clients run on the second, where `make bench-region` puts this program.

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write, read_to_string};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustls::client::Resumption;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::json;
use tenantry_authority::{Authority, Listen, Settings, Signals, Target, TokenSpec};
use tenantry_core::ca::{self, LeafSpec, RegionCa};
use tenantry_core::cert::CaCertificate;
use tenantry_core::record::Record;
use tenantry_core::{Bundle, Credential, SigningKey, Uid, statement};
use tenantry_node::client::Client;
use tenantry_node::token::Token;
use tenantry_node::wire::{Issued, MAX_WAIT, Poll, Position, Renew};
use tenantry_node::{now, tls};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CLIENTS: usize = 32;
const ROUNDS: usize = 9;
const REQUESTS: usize = 2000;
const AGENTS: usize = 100_000;
const WAITERS: usize = 10_000;

type Stream = StreamOwned<ClientConnection, TcpStream>;

/// A server in a child process, which ends with this.
struct Process {
    child: Child,
    address: SocketAddr,
}

fn on_first_core(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", "0"]).arg(program);
    command
}

/// A stock client, which resumes no session.
fn trusting(ca: &CaCertificate) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(ca.der().into())?;
    let builder = ClientConfig::builder_with_provider(tls::provider().into()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config.into())
}

impl Process {
    fn start(command: &mut Command, address: SocketAddr) -> Result<Self> {
        let process = Self { child: command.stdout(Stdio::null()).spawn()?, address };
        wait_until(|| TcpStream::connect(address).is_ok()).map(|()| process)
    }

    /// Posts on a new connection, from which the reply can then be read to its end.
    fn post(&self, tls: &Arc<ClientConfig>, route: &str, body: &str) -> Result<Stream> {
        let tcp = TcpStream::connect(self.address)?;
        tcp.set_nodelay(true)?;
        let mut stream = StreamOwned::new(ClientConnection::new(tls.clone(), self.address.ip().into())?, tcp);
        let head = format!("POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close");
        stream.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
        Ok(stream)
    }

    /// The processor time that it has used, in milliseconds.
    fn cpu(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id()))?;
        let ticks = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        Ok(ticks.map(str::parse::<f64>).sum::<std::result::Result<f64, _>>()? * 10.0)
    }

    /// Posts each body on a new TLS connection. Returns the replies a second, and the server's milliseconds for each.
    fn rate(&self, tls: &Arc<ClientConfig>, route: &str, bodies: &[String]) -> Result<[f64; 2]> {
        let (cpu, start, count) = (self.cpu()?, Instant::now(), bodies.len() as f64);
        let replies = in_parallel(bodies, |_| Ok(()), |(), body| Ok(read_to_string(self.post(tls, route, body)?)?))?;
        assert_eq!(replies.iter().find(|reply| !reply.starts_with("HTTP/1.1 200 ")), None);
        Ok([count / start.elapsed().as_secs_f64(), (self.cpu()? - cpu) / count])
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn wait_until(mut condition: impl FnMut() -> bool) -> Result<()> {
    let mut tries = (0..1000).inspect(|_| thread::sleep(Duration::from_millis(20)));
    Ok(tries.any(|_| condition()).then_some(()).ok_or("timed out")?)
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// Runs `work` on every item, on threads that each `begin` with a state of their own.
fn in_parallel<I: Sync, S, T: Send>(
    items: &[I],
    begin: impl Fn(&[I]) -> Result<S> + Sync,
    work: impl Fn(&S, &I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let run =
        |share| begin(share).and_then(|state| share.iter().map(|item| work(&state, item)).collect::<Result<Vec<_>>>());
    thread::scope(|scope| {
        let threads: Vec<_> =
            items.chunks(items.len().div_ceil(CLIENTS)).map(|it| scope.spawn(move || run(it))).collect();
        let shares = threads.into_iter().map(|thread| thread.join().map_err(|_| "a client panicked")?);
        Ok(shares.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    })
}

/// cfssl with a P-256 CA and TLS key, and no database.
fn cfssl(dir: &Path) -> Result<(Process, Arc<ClientConfig>)> {
    let (address, ca, key) =
        (free_address()?, RegionCa::generate(&"peer".parse()?, now(), 86_400)?, SigningKey::generate()?);
    let (identity, hosts) = ("_broker|peer|cfssl".parse()?, ["127.0.0.1".into()]);
    let spec = LeafSpec { identity: &identity, uid: &Uid::random()?, key: key.public(), hosts: &hosts, lifetime: 3600 };
    let mut command = on_first_core("cfssl");
    command.args(["serve", "-loglevel", "4", "-address", "127.0.0.1", "-port", &address.port().to_string()]);
    for (flag, pem) in [
        ("-ca", ca.certificate().to_pem()),
        ("-ca-key", ca.key().to_pem().to_string()),
        ("-tls-cert", ca.issue(spec, now())?.to_pem()),
        ("-tls-key", key.to_pem().to_string()),
    ] {
        let path = dir.join(format!("cfssl{flag}.pem"));
        fs::write(&path, pem)?;
        command.arg(flag).arg(path);
    }
    Ok((Process::start(&mut command, address)?, trusting(ca.certificate())?))
}

struct Region {
    authority: Authority,
    process: Process,
    metrics: SocketAddr,
    token: Token,
}

impl Region {
    fn start(dir: &Path) -> Result<Self> {
        let (address, metrics) = (free_address()?, free_address()?);
        let authority =
            Authority::init_region(dir, &"east".parse()?, Settings::new(format!("https://{address}").parse()?))?;
        let mut spec = TokenSpec::tenant("acme".parse()?);
        (spec.uses, spec.ttl) = (None, None);
        let token: Token = authority.create_token(&spec)?.parse()?;
        let mut command = on_first_core(std::env::current_exe()?);
        let process = Process::start(command.arg("serve").arg(dir).arg(metrics.to_string()), address)?;
        Ok(Self { authority, process, metrics, token })
    }

    fn enrolment(&self, key: &SigningKey) -> Result<String> {
        Ok(json!({"secret": *self.token.secret(), "agent": Uid::random()?, "csr": ca::request(key)?}).to_string())
    }

    fn client(&self) -> Result<Client> {
        Ok(Client::new(&self.token.endpoint)?)
    }

    fn fill(&self, agents: usize) -> Result<Vec<Credential>> {
        in_parallel(
            &vec![(); agents],
            |_| self.client(),
            |client, ()| {
                let key = SigningKey::generate()?;
                let issued: Issued = serde_json::from_str(&client.post("/v1/enroll", &self.enrolment(&key)?, 0)?)?;
                Ok(Credential::new(issued.leaf, key.into())?)
            },
        )
    }

    fn first_update(&self, node: &Credential) -> Result<String> {
        let poll = statement::sign(&Poll::new(now(), 0, Position::default()), node)?;
        Ok(self.client()?.post("/v1/bundle", &poll, 0)?)
    }

    /// A node's first bundle, and the region's record in it.
    fn bundle(&self, node: &Credential) -> Result<(Bundle, Arc<Record>)> {
        let bundle = Bundle::new("east".parse()?, self.token.endpoint.key).apply(&self.first_update(node)?, now())?.0;
        let record = bundle.get("east").and_then(|own| own.record.clone()).ok_or("no record")?;
        Ok((bundle, record))
    }

    fn disk(&self) -> Result<f64> {
        let sizes = fs::read_dir(self.authority.dir())?.map(|file| Ok(file?.metadata()?.len()));
        Ok(sizes.sum::<Result<u64>>()? as f64 / 1e6)
    }

    fn is_holding(&self, polls: usize) -> bool {
        let mut page = String::new();
        let read = TcpStream::connect(self.metrics).and_then(|mut tcp| {
            tcp.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
            tcp.read_to_string(&mut page)
        });
        read.is_ok() && page.contains(&format!("tenantry_long_polls {polls}\n"))
    }

    /// The time from the start of a revocation until each of `nodes` has read the update that holds it.
    fn fan_out(&self, nodes: &[Credential], victim: &Credential) -> Result<Duration> {
        let (bundle, record) = self.bundle(victim)?;
        let tls = trusting(&record.cas[0])?;
        let position =
            Position { since: bundle.cursor(), sequence: record.sequence, patches: true, ..Position::default() };
        let streams = in_parallel(
            nodes,
            |_| Ok(()),
            |(), node| {
                let poll = statement::sign(&Poll::new(now(), MAX_WAIT, position), node)?;
                self.process.post(&tls, "/v1/bundle", &poll)
            },
        )?;
        wait_until(|| self.is_holding(nodes.len()))?;

        let start = Instant::now();
        self.authority.revoke(&Target::Uid(victim.leaf().uid().clone()))?;
        let replies = streams.into_iter().map(read_to_string).collect::<std::io::Result<Vec<_>>>()?;
        let elapsed = start.elapsed();
        for reply in replies {
            let (update, _) = bundle.apply(reply.rsplit('\n').next().unwrap_or_default(), now())?;
            assert!(update.verify_leaf(victim.leaf().clone(), now()).is_err());
        }
        Ok(elapsed)
    }
}

fn requests(body: impl Fn(&SigningKey) -> Result<String>) -> Result<Vec<String>> {
    (0..REQUESTS).map(|_| body(&SigningKey::generate()?)).collect()
}

/// The least, the median and the most.
fn spread(rounds: &[[f64; 2]], column: usize) -> [f64; 3] {
    let mut values: Vec<_> = rounds.iter().map(|round| round[column]).collect();
    values.sort_by(f64::total_cmp);
    [values[0], values[ROUNDS / 2], values[ROUNDS - 1]]
}

fn main() -> Result<()> {
    if let [_, serve, dir, metrics] = &std::env::args().collect::<Vec<_>>()[..]
        && serve == "serve"
    {
        let mut listen = Listen::default();
        listen.metrics = Some(metrics.parse()?);
        let _server = Authority::open(dir)?.serve(listen)?;
        Signals::catch()?.wait();
        return Ok(());
    }
    rlimit::increase_nofile_limit(2 * WAITERS as u64)?;
    // Beside the build, since the system's temporary directory may be memory, where a sync costs nothing.
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let ((peer, peer_tls), small, large) =
        (cfssl(dir.path())?, Region::start(&dir.path().join("s"))?, Region::start(&dir.path().join("l"))?);
    let (few, many) = (small.fill(1000)?, large.fill(AGENTS)?);

    let mut rounds = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        let signings =
            requests(|key| Ok(json!({"certificate_request": ca::request(key)?, "subject": {"CN": "a1"}}).to_string()))?;
        rounds[0].push(peer.rate(&peer_tls, "/api/v1/cfssl/sign", &signings)?);
        for ((region, nodes), rounds) in [(&small, &few), (&large, &many)].into_iter().zip(&mut rounds[1..]) {
            let tls = trusting(&region.bundle(&nodes[0])?.1.cas[0])?;
            rounds.push(region.process.rate(&tls, "/v1/enroll", &requests(|key| region.enrolment(key))?)?);
        }
    }
    println!("{:28}{:>26}{:>8}{:>16}{:>8}", "", "certificates/s (range)", "ratio", "server CPU ms", "ratio");
    let [peer_rate, peer_cpu] = [0, 1].map(|column| spread(&rounds[0], column)[1]);
    for (name, rounds) in
        ["cfssl, storing nothing", "region, from 1,000 agents", "region, from 100,000 agents"].iter().zip(&rounds)
    {
        let ([least, rate, most], [_, cpu, _]) = (spread(rounds, 0), spread(rounds, 1));
        let shown = format!("{rate:.0} ({least:.0} to {most:.0})");
        println!("{name:28}{shown:>26}{:>8.2}{cpu:>16.2}{:>8.2}", rate / peer_rate, peer_cpu / cpu);
    }
    let bundles = [small.first_update(&few[0])?.len(), large.first_update(&many[0])?.len()];
    println!("bundle: {} bytes with 1,000 agents, {} with 100,000", bundles[0], bundles[1]);

    print!("the smaller region's directory, every 25,000 renewals: {:.1}", small.disk()?);
    for _ in 0..4 {
        in_parallel(
            &few,
            |_| small.client(),
            |client, node| {
                let renew =
                    statement::sign(&Renew { iat: now(), csr: None, jwt: None, position: Position::default() }, node)?;
                Ok((0..25).try_for_each(|_| client.post("/v1/renew", &renew, 0).map(drop))?)
            },
        )?;
        print!(", {:.1}", small.disk()?);
    }
    println!(" MB");
    let elapsed = large.fan_out(&many[..WAITERS], &many[WAITERS])?;
    println!("{WAITERS} waiting nodes all had a revocation after {elapsed:.2?}");
    Ok(())
}
