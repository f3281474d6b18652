//! Where a broker is, how it is trusted, and what to tell a user when it cannot be reached.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tenantry_core::bundle::ServerRegion;
use tenantry_core::{Error, ErrorKind, Region, Result};
use tenantry_node::Node;

/// How long a broker has to accept a connection, and then to finish the handshake.
pub(crate) const CONNECT: Duration = Duration::from_secs(10);

/// `HOST:PORT`, where an IPv6 address stands in brackets.
#[derive(Clone, Debug)]
pub struct BrokerAddress {
    pub(crate) host: ServerName<'static>,
    pub(super) port: u16,
}

impl FromStr for BrokerAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.trim().rsplit_once(':').and_then(|(host, port)| {
            let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
            Some(Self { host: host.to_owned().try_into().ok()?, port: port.parse().ok().filter(|port| *port != 0)? })
        });
        let advice = "give HOST:PORT with no scheme, such as mq.example.com:61614";
        parts.ok_or_else(|| ErrorKind::InvalidArgument.because(advice))
    }
}

impl fmt::Display for BrokerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.to_str() {
            host if host.contains(':') => write!(f, "[{host}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

/// A broker's address, with the TLS configuration by which one node dials it.
#[derive(Debug)]
pub struct Route {
    pub(crate) broker: BrokerAddress,
    pub(crate) tls: Arc<ClientConfig>,
}

impl Route {
    /// The route to a broker of `region`, or else of the node's own.
    pub fn new(node: &Node, broker: BrokerAddress, region: Option<&Region>) -> Result<Self> {
        Ok(Self { broker, tls: node.client_config(region.map_or(ServerRegion::Own, ServerRegion::Named))? })
    }

    pub(crate) fn unreachable(&self, error: &io::Error) -> Error {
        let message =
            format!("cannot connect to {}: {error}; check the address, and that the broker runs", self.broker);
        ErrorKind::Unavailable.because(message)
    }

    pub(crate) fn silent(&self) -> Error {
        let (broker, seconds) = (&self.broker, CONNECT.as_secs());
        ErrorKind::Unavailable.because(format!("{broker} did not answer in {seconds} s; is it a broker's TLS port?"))
    }

    pub(super) fn not_stomp(&self, why: &str) -> Error {
        ErrorKind::Malformed.because(format!("{} is not a broker's port for STOMP over TLS: {why}", self.broker))
    }

    /// Explains a failure that came before the broker's first byte. A refusal by either end is of a kind that a newer
    /// certificate or bundle may cure.
    pub(crate) fn handshake_failed(&self, error: &io::Error) -> Error {
        let broker = &self.broker;
        if let Some(why) = tenantry_node::tls::refusal(error) {
            return ErrorKind::Untrusted.because(format!("{broker} is not a broker that this identity trusts: {why}"));
        }
        ErrorKind::Untrusted.because(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(alert)) => {
                format!("{broker} refused this identity's certificate ({alert:?}); the broker's log says why")
            }
            Some(_) => {
                let message = format!("{broker} does not speak TLS ({error}); give the broker's TLS port");
                return ErrorKind::Malformed.because(message);
            }
            None => format!(
                "{broker} closed the connection at once; either it refuses this identity, and its log says why, or \
                 this is the wrong port"
            ),
        })
    }

    pub(super) fn broken(&self, error: &io::Error) -> Error {
        let broker = &self.broker;
        ErrorKind::Unavailable.because(match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => format!("{broker} has stopped answering"),
            io::ErrorKind::UnexpectedEof => format!("{broker} closed the connection; its log says why"),
            _ => format!("the connection to {broker} broke: {error}; the broker's log may say why"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for text in ["mq.example.com:61614", "127.0.0.1:1", "[::1]:65535"] {
            assert_eq!(format!(" {text} ").parse::<BrokerAddress>().unwrap().to_string(), text);
        }
        for text in ["", "mq", "mq:", ":1", "mq:0", "mq:65536", "ssl://mq:1", "a b:1"] {
            assert!(text.parse::<BrokerAddress>().is_err(), "{text}");
        }
    }
}
