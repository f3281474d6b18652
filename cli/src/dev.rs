//! `tenantry dev`.

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use tenantry_authority::{Authority, Listen, Role, Server, Settings, Signals, TokenSpec};
use tenantry_broker::{Broker, Config, Options};
use tenantry_core::{ErrorKind, Result};
use tenantry_node::{Node, enroll, files, is_enrolled};

use crate::args::print;
use crate::service::listen_address;

const TENANTS: [&str; 2] = ["acme", "globex"];

/// Run a region, a broker and two tenants on this machine, to try things out
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tenantry dev --dir sandbox")]
pub(crate) struct Args {
    /// Keep identities and messages here, for the next run [default: a temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Where clients connect, with OpenWire, STOMP, MQTT or WebSocket over TLS
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:61614", value_parser = listen_address)]
    listen: SocketAddr,
    /// A TOML file of settings for the broker
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let signals = Signals::catch()?;
    let config = args.config.as_deref().map_or_else(|| Config::parse(""), Config::read)?;
    let scratch = args.dir.is_none().then(|| tempfile::Builder::new().prefix("tenantry-dev-").tempdir()).transpose();
    let scratch = scratch.map_err(files::cannot("write in", &std::env::temp_dir()))?;
    let dir = args.dir.or(scratch.as_ref().map(|scratch| scratch.path().into())).unwrap_or_default();
    let dir = std::path::absolute(&dir).map_err(files::cannot("find", &dir))?;

    let (region, _server) = start_region(&dir.join("region"))?;
    let join = |name: &str, agent: &str, spec: TokenSpec| {
        if !is_enrolled(&dir.join(name)) {
            enroll(&dir.join(name), &region.create_token(&spec)?, Some(&agent.parse()?))?;
        }
        let node = Node::open(dir.join(name))?;
        node.refresh().map(|()| node)
    };
    join("broker", "mq", TokenSpec::broker(["localhost", "127.0.0.1", "::1"]))?;
    // Open nodes keep the tenants' certificates fresh.
    let _tenants =
        TENANTS.iter().map(|it| join(it, "a1", TokenSpec::tenant(it.parse()?))).collect::<Result<Vec<_>>>()?;
    let broker = Broker::start(Options::new(dir.join("broker"), dir.join("data"), args.listen, config))?;
    print(instructions(&dir, broker.address()))?;
    broker.serve_until(|| signals.wait())
}

fn start_region(dir: &Path) -> Result<(Authority, Server)> {
    if Authority::exists(dir) {
        let region = Authority::open_as(dir, Role::Region)?;
        return region.serve(Listen::default()).map(|server| (region, server));
    }
    let bound = TcpListener::bind("127.0.0.1:0").and_then(|socket| Ok((socket.local_addr()?, socket)));
    let (address, socket) =
        bound.map_err(|error| ErrorKind::Io.because(format!("cannot listen on loopback: {error}")))?;
    let region = Authority::init_region(dir, &"dev".parse()?, Settings::new(format!("https://{address}").parse()?))?;
    region.serve(socket.into()).map(|server| (region, server))
}

fn instructions(dir: &Path, address: SocketAddr) -> String {
    let quoted = |name: &str| format!("'{}'", dir.join(name).display().to_string().replace('\'', r"'\''"));
    let (acme, globex, region) = (quoted("acme"), quoted("globex"), quoted("region"));
    format!(
        r"The broker speaks OpenWire, STOMP, MQTT and WebSocket over TLS at {address}. Ctrl-C stops it.

Each tenant has key.pem, cert.pem and ca.pem, for any client:
  acme    {acme}    may use /queue/T.acme.* and /topic/T.acme.*
  globex  {globex}    may use /queue/T.globex.* and /topic/T.globex.*

As acme, send a message, receive it, and be denied globex's queue:
  cd {acme}
  printf '%s\n%s\n%s\n\n%s\0' CONNECT accept-version:1.2 host:localhost '' \
      SEND destination:/queue/T.acme.hello persistent:true 'Hello' \
      SUBSCRIBE destination:/queue/T.acme.hello id:1 '' \
      SUBSCRIBE destination:/queue/T.globex.hello id:2 '' |
    timeout 2 openssl s_client -quiet -connect {address} -key key.pem -cert cert.pem -CAfile ca.pem

Add an agent:
  tenantry token create --dir {region} --tenant acme | tenantry enroll --dir a2 --agent a2 --token-file /dev/stdin"
    )
}
