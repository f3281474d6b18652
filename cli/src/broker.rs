//! `tenantry broker`.

use std::net::SocketAddr;
use std::path::PathBuf;

use tenantry_authority::Signals;
use tenantry_broker::{Broker, Config, Options};
use tenantry_core::{Agent, Result};

/// Run the standalone broker
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tenantry broker --dir ids/mq --listen 127.0.0.1:61614 --data data")]
pub(crate) struct Args {
    /// The broker's identity directory, enrolled with a --broker token
    #[arg(long)]
    dir: PathBuf,
    /// Where clients connect, with OpenWire, STOMP, MQTT or WebSocket over TLS
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:61614")]
    listen: SocketAddr,
    /// Where messages and the audit log are kept
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve /metrics and /healthz here, over plain HTTP
    #[arg(long, value_name = "IP:PORT")]
    metrics: Option<SocketAddr>,
    /// Enrol with the token in this file, if the directory is new
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The name to enrol under, unless the token fixes it
    #[arg(long, requires = "token_file")]
    agent: Option<Agent>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let config = args.config.as_deref().map_or_else(|| Config::parse(""), Config::read)?;
    let mut options = Options::new(args.dir, args.data, args.listen, config);
    (options.enrolment.token_file, options.enrolment.agent) = (args.token_file, args.agent);
    options.metrics = args.metrics;
    let signals = Signals::catch()?;
    let broker = Broker::start(options)?;
    broker.metrics_address().inspect(|address| tracing::info!("metrics are at http://{address}/metrics"));
    tracing::info!("the broker is listening on {}", broker.address());
    broker.serve_until(|| signals.wait())
}
