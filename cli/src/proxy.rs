//! `tenantry proxy`.

use std::path::PathBuf;

use tenantry_authority::Signals;
use tenantry_broker::client::BrokerAddress;
use tenantry_broker::proxy::{Listen, Options, Proxy};
use tenantry_core::{Region, Result};

/// Let an application that knows nothing of TLS or Tenantry reach a broker, as one identity
#[derive(clap::Args)]
#[command(after_help = "Whoever can reach the socket acts as the identity. The proxy keeps the identity renewed.\n\n\
    Examples:\n  tenantry proxy --dir ids/a1 --listen 127.0.0.1:61613 --broker mq.example.com:61614\n  \
    tenantry proxy --dir ids/a1 --listen unix:/run/app/mq.sock --broker mq1:8883 --broker mq2:8883")]
pub(crate) struct Args {
    /// The identity directory to connect as
    #[arg(long)]
    dir: PathBuf,
    /// Where the application connects, with no TLS: IP:PORT, or unix:PATH
    #[arg(long, value_name = "ADDRESS")]
    listen: Listen,
    /// A broker's TLS listener for the application's protocol. Repeat it to name others, for when one fails
    #[arg(long, value_name = "HOST:PORT", required = true)]
    broker: Vec<BrokerAddress>,
    /// The brokers' region, if it is not the identity's own
    #[arg(long, value_name = "REGION")]
    broker_region: Option<Region>,
    /// Listen on an address that other machines can reach
    #[arg(long)]
    allow_remote: bool,
}

pub(crate) fn run(Args { dir, listen, broker: brokers, broker_region, allow_remote }: Args) -> Result<()> {
    let signals = Signals::catch()?;
    let proxy = Proxy::start(Options { dir, listen, allow_remote, brokers, broker_region })?;
    let (address, identity) = (proxy.address(), proxy.node().identity());
    if address.check_local().is_err() {
        tracing::warn!("whoever reaches {address} acts as {identity}, and that leg has no TLS");
    }
    tracing::info!("the proxy is listening on {address}, as {identity}");
    proxy.serve_until(|| signals.wait());
    Ok(())
}
