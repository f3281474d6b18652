//! What a mesh of 20 and of 2,000 regions, with five revocations in each, costs a broker. All of it travels from a
//! peer through a real global and a real region.

#[path = "../examples/crowd/peer.rs"]
mod peer;

use std::hint::black_box;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use tenantry_authority::{Authority, Role, Server, Settings, TokenSpec};
use tenantry_core::{Bundle, Leaf, TenantSet, statement};
use tenantry_node::client::Client;
use tenantry_node::token::Token;
use tenantry_node::wire::{Poll, Position};
use tenantry_node::{Node, Options, now};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUNDS: usize = 21;

struct Measured {
    bundle: Bundle,
    leaf: Leaf,
    stored: Vec<u8>,
    /// The bytes of the first update, of an agent's, and of the update for one revocation in a quiet and a busy region.
    bytes: [usize; 4],
    first_update: String,
}

fn service(dir: &std::path::Path, role: Role) -> Result<(Authority, Server)> {
    let socket = TcpListener::bind("127.0.0.1:0")?;
    let settings = Settings::new(format!("https://{}", socket.local_addr()?).parse()?);
    let init = if role == Role::Region { Authority::init_region } else { Authority::init_global };
    let authority = init(dir.join(role.name()), &role.name().parse()?, settings)?;
    let server = authority.serve(socket.into())?;
    Ok((authority, server))
}

fn measure(regions: usize) -> Result<Measured> {
    let dir = tempfile::tempdir()?;
    let ((global, _g), (region, _r)) = (service(dir.path(), Role::Global)?, service(dir.path(), Role::Region)?);
    let mut crowd = peer::Crowd::join(&global, regions, 5)?;
    region.join(&global.invite(Role::Region, &"region".parse()?, TenantSet::All, None)?, &TenantSet::All)?;
    while region.status()?.regions.iter().filter(|region| region.record_age.is_some()).count() <= regions {
        std::thread::sleep(Duration::from_millis(100));
    }

    let enrol = |spec: TokenSpec| -> Result<_> {
        let (token, path) = (region.create_token(&spec)?, dir.path().join(spec.tenant.as_str()));
        tenantry_node::enroll(&path, &token, Some(&"n1".parse()?))?;
        let node = Node::open_with(path, Options { no_refresh: true, ..Options::default() })?;
        Ok((node, Client::new(&token.parse::<Token>()?.endpoint)?))
    };
    let ((broker, client), (agent, _)) = (enrol(TokenSpec::broker(["mq"]))?, enrol(TokenSpec::tenant("t0".parse()?))?);
    let poll = |node: &Node, since| -> Result<String> {
        let poll = Poll::new(now(), 20, Position { since, patches: true, ..Position::default() });
        Ok(client.post("/v1/bundle", &statement::sign(&poll, &node.snapshot().credential)?, 20)?)
    };
    let (start, first_update, for_agent) = (broker.snapshot(), poll(&broker, 0)?, poll(&agent, 0)?);
    let mut bundle = Bundle::clone(&start.bundle);
    let mut revoke = |count| -> Result<usize> {
        let record = crowd.regions[0].revoke(count)?;
        crowd.push(&[], &[record])?;
        let update = poll(&broker, bundle.cursor())?;
        bundle = bundle.apply(&update, now())?.0;
        Ok(update.len())
    };
    let bytes = [first_update.len(), for_agent.len(), revoke(1)?, revoke(9_994).and_then(|_| revoke(1))?];
    Ok(Measured {
        bundle: Bundle::clone(&start.bundle),
        stored: start.bundle.to_json()?,
        leaf: start.credential.leaf().clone(),
        bytes,
        first_update,
    })
}

/// Times `work` on each mesh in turn, and prints the medians and their ratio.
fn compare(what: &str, meshes: &[Measured; 2], repeats: u32, work: impl Fn(&Measured) -> bool) {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (mesh, times) in meshes.iter().zip(&mut times) {
            let start = Instant::now();
            assert!((0..repeats).all(|_| work(black_box(mesh))));
            times.push(start.elapsed() / repeats);
        }
    }
    let [small, large] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    println!("{what:52}{small:>12.1?}{large:>12.1?}{:>9.2}", large.div_duration_f64(small));
}

fn main() -> Result<()> {
    let meshes = [measure(20)?, measure(2000)?];
    let sizes = |what: &str, [small, large]: [usize; 2]| {
        println!("{what:52}{small:>12}{large:>12}{:>9.2}", large as f64 / small as f64);
    };
    println!("{:52}{:>12}{:>12}{:>9}", "regions", 20, 2000, "ratio");
    sizes("bundle.json, bytes", meshes.each_ref().map(|mesh| mesh.stored.len()));
    let rows = [
        "a broker's first update, bytes",
        "an agent's first update, bytes",
        "one new revocation, bytes",
        "the same, in a region that lists 10,000, bytes",
    ];
    rows.iter().enumerate().for_each(|(row, what)| sizes(what, meshes.each_ref().map(|mesh| mesh.bytes[row])));
    compare("load bundle.json", &meshes, 1, |mesh| Bundle::from_json(&mesh.stored).is_ok());
    compare("verify and apply the first update", &meshes, 1, |mesh| {
        Bundle::new(mesh.bundle.region().clone(), mesh.bundle.key()).apply(&mesh.first_update, now()).is_ok()
    });
    compare("verify a leaf", &meshes, 200, |mesh| mesh.bundle.verify(&[mesh.leaf.der()], now()).is_ok());
    Ok(())
}
