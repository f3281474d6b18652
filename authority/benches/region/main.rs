//! The region service beside cfssl and step-ca, each in its own process on loopback, under the same client. Then the
//! region alone: with 100,000 agents, over 100,000 renewals, and with 10,000 nodes that wait for a revocation.
//!
//! The servers run on the first core. The clients run on the second, where `make bench-region` puts this program.
//! `TENANTRY_OUT` is the directory of the `tenantry` command, and the peers are on the `PATH`.

mod peers;
mod process;

use std::fs;
use std::io::{Read, Write, read_to_string};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ClientConfig;
use serde_json::json;
use tenantry_authority::{Authority, Settings, Target, TokenSpec};
use tenantry_core::record::Record;
use tenantry_core::{Bundle, Credential, SigningKey, Uid, ca, statement};
use tenantry_node::client::Client;
use tenantry_node::now;
use tenantry_node::token::Token;
use tenantry_node::wire::{Issued, MAX_WAIT, Poll, Position, Renew};

use crate::process::{Connections, Process, free_address, in_parallel, on_first_core, trusting, wait_until};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUNDS: usize = 7;
const REQUESTS: usize = 2000;
const AGENTS: usize = 100_000;
const WAITERS: usize = 10_000;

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
        let mut command = on_first_core(Path::new(&std::env::var("TENANTRY_OUT")?).join("tenantry"));
        command.args(["region", "serve", "--metrics", &metrics.to_string(), "--dir"]).arg(dir);
        let process = Process::start(&mut command, address)?;
        Ok(Self { authority, process, metrics, token })
    }

    fn enrolment(&self, key: &SigningKey) -> Result<String> {
        Ok(json!({"secret": *self.token.secret(), "agent": Uid::random()?, "csr": ca::request(key)?}).to_string())
    }

    fn contender<'a>(&'a self, name: &str, node: &Credential) -> Result<Contender<'a>> {
        let (tls, request) =
            (trusting(&self.bundle(node)?.1.cas[0])?, Box::new(|key: &SigningKey| self.enrolment(key)));
        Ok(Contender { name: name.into(), process: &self.process, tls, route: "/v1/enroll", request })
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

/// A server that issues certificates, and how to ask it for one.
struct Contender<'a> {
    name: String,
    process: &'a Process,
    tls: Arc<ClientConfig>,
    route: &'static str,
    request: Box<Request<'a>>,
}

type Request<'a> = dyn Fn(&SigningKey) -> Result<String> + 'a;

/// Prints each contender's rate, and its ratio to the faster of the first two within each round.
fn compare(contenders: &[Contender<'_>], connections: Connections) -> Result<()> {
    let mut rounds = vec![Vec::new(); contenders.len()];
    for _ in 0..ROUNDS {
        for (Contender { process, tls, route, request, .. }, rounds) in contenders.iter().zip(&mut rounds) {
            let bodies = (0..REQUESTS).map(|_| request(&SigningKey::generate()?)).collect::<Result<Vec<_>>>()?;
            rounds.push(process.rate(tls, route, &bodies, connections)?);
        }
    }
    let fastest: Vec<_> = rounds[0].iter().zip(&rounds[1]).map(|(one, other)| one[0].max(other[0])).collect();
    println!(
        "{:36}{:>26}{:>22}{:>16}",
        format!("{connections:?}"),
        "certificates/s (range)",
        "ratio (range)",
        "server CPU ms"
    );
    for (Contender { name, .. }, rounds) in contenders.iter().zip(&rounds) {
        let ratios: Vec<_> = rounds.iter().zip(&fastest).map(|(round, peer)| [round[0] / peer, 0.0]).collect();
        let ([least, rate, most], [low, ratio, high]) = (spread(rounds, 0), spread(&ratios, 0));
        let (rate, ratio) =
            (format!("{rate:.0} ({least:.0} to {most:.0})"), format!("{ratio:.2} ({low:.2} to {high:.2})"));
        println!("{name:36}{rate:>26}{ratio:>22}{:>16.3}", spread(rounds, 1)[1]);
    }
    Ok(())
}

/// The least, the median and the most.
fn spread(rounds: &[[f64; 2]], column: usize) -> [f64; 3] {
    let mut values: Vec<_> = rounds.iter().map(|round| round[column]).collect();
    values.sort_by(f64::total_cmp);
    [values[0], values[ROUNDS / 2], values[ROUNDS - 1]]
}

fn main() -> Result<()> {
    rlimit::increase_nofile_limit(2 * WAITERS as u64)?;
    // Beside the build, since the system's temporary directory may be memory, where a sync costs nothing.
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let (cfssl, step) = (peers::cfssl(dir.path())?, peers::step_ca(dir.path())?);
    let (small, large) = (Region::start(&dir.path().join("s"))?, Region::start(&dir.path().join("l"))?);
    let (few, many) = (small.fill(1000)?, large.fill(AGENTS)?);
    let contenders = [
        cfssl.contender()?,
        step.contender()?,
        small.contender("region, from 1,000 agents", &few[0])?,
        large.contender("region, from 100,000 agents", &many[0])?,
    ];
    compare(&contenders, Connections::KeptAlive)?;
    compare(&contenders, Connections::NewForEach)?;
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
