//! The arguments that every command which talks to a broker shares.

use std::path::PathBuf;

use tenantry_broker::client::{BrokerAddress, Client, Route};
use tenantry_core::policy::{Destination, Kind};
use tenantry_core::{Region, Result};
use tenantry_node::Node;

use crate::identity;

#[derive(clap::Args)]
pub(crate) struct Dial {
    /// The identity directory to connect as
    #[arg(long)]
    dir: PathBuf,
    /// The broker's listener for STOMP over TLS
    #[arg(long, value_name = "HOST:PORT")]
    broker: BrokerAddress,
    /// The broker's region, if it is not the identity's own
    #[arg(long, value_name = "REGION")]
    broker_region: Option<Region>,
}

/// An identity that has been opened, and its route to the broker.
pub(crate) struct Caller(Node, Route);

impl Dial {
    pub(crate) fn open(self) -> Result<Caller> {
        let node = identity::open(&self.dir)?;
        let route = Route::new(&node, self.broker, self.broker_region.as_ref())?;
        Ok(Caller(node, route))
    }
}

impl Caller {
    pub(crate) fn connect(&self) -> Result<Client<'_>> {
        Client::connect(&self.0, &self.1)
    }

    /// Whether `stored` is what a broker may store for the queue that this identity calls `given`.
    pub(crate) fn means(&self, given: &str, stored: &str) -> bool {
        stored == given || stored == self.0.identity().qualify_plain(given)
    }

    /// Does a job whose result stands however the connection then ends.
    pub(crate) fn call<T>(&self, job: impl FnOnce(&mut Client<'_>) -> Result<T>) -> Result<T> {
        let mut client = self.connect()?;
        let result = job(&mut client)?;
        // After a polite end, the broker logs no warning and has released the connection from the tenant's limit.
        _ = client.disconnect();
        Ok(result)
    }
}

/// Checks a queue or a topic on the command line. [`Destination::parse`] reads the result.
pub(crate) fn destination(text: &str) -> Result<String, &'static str> {
    match Destination::parse(text.trim()) {
        it if it.kind == Kind::Temporary => Err("a temporary destination lives only as long as its own connection"),
        it if it.members().next().is_none() || it.name.starts_with('/') => {
            Err("give /queue/NAME, /topic/NAME, or a queue's bare NAME, such as T.acme.orders")
        }
        _ => Ok(text.trim().into()),
    }
}

/// The name of one queue, with no prefix.
pub(crate) fn queue(text: &str) -> Result<String, &'static str> {
    match Destination::parse(&destination(text)?) {
        it if it.kind != Kind::Queue => Err("a topic keeps no messages to look at; give a queue"),
        it if it.is_wildcard() || !it.members().eq([it]) => Err("give one queue, with no wildcard, comma or option"),
        it => Ok(it.name.into()),
    }
}
