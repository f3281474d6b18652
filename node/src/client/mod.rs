//! A blocking HTTPS client for one region or global service.

mod proxy;
mod transport;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tenantry_core::bundle::MAX_BUNDLE;
use tenantry_core::text::{self, Quoted};
use tenantry_core::{Error, ErrorKind, Fingerprint, Result, ca, keys, statement};
use ureq::http::Uri;
use ureq::unversioned::resolver::DefaultResolver;

use self::proxy::Proxy;
use crate::tls;
use crate::wire::{self, Failure, Greeting, Hello};

const CONNECT: Duration = Duration::from_secs(5);
const REPLY: Duration = Duration::from_secs(10);
const BODY: Duration = Duration::from_secs(120);
const MAX_URL: usize = 512;

/// A service's address: `https://host[:port][/path]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Url {
    text: String,
    host: String,
    port: u16,
}

impl Url {
    /// The DNS name or IP address, with no brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let invalid = |advice: &str| {
            // Whatever stands before an @ may be a password.
            let shown = text.rsplit_once('@').map_or(text.to_owned(), |(_, host)| format!("...@{host}"));
            ErrorKind::InvalidArgument.because(format!("{} is not a service URL: {advice}", Quoted(&shown)))
        };
        if text.len() > MAX_URL {
            return Err(invalid(&format!("use https://HOST:PORT, in at most {MAX_URL} bytes")));
        }
        if !text.is_ascii() {
            return Err(invalid("use https://HOST:PORT in ASCII, with an international name in its xn-- form"));
        }
        if text.contains(['@', '?', '#', '*', '"', '\'', ' ']) {
            return Err(invalid("use https://HOST:PORT, with no quotes, spaces, user name, query or wildcard"));
        }
        let uri = text.parse::<Uri>().ok().filter(|uri| uri.scheme_str() == Some("https"));
        let Some(authority) = uri.as_ref().and_then(Uri::authority) else {
            return Err(invalid("use https://HOST:PORT, starting with https://"));
        };
        let port = if authority.as_str() == authority.host() { Some(443) } else { authority.port_u16() };
        let Some(port @ 1..) = port else {
            return Err(invalid("use https://HOST:PORT, with a port from 1 to 65535"));
        };
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        ca::check_hosts(std::slice::from_ref(&host))
            .map_err(|_| invalid("use https://HOST:PORT, with a DNS name or an IP address as the host"))?;
        Ok(Self { text: text.trim_end_matches('/').to_owned(), host, port })
    }
}

impl TryFrom<String> for Url {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Url> for String {
    fn from(url: Url) -> Self {
        url.text
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Where a service is, and how to know it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// Its address.
    pub url: Url,
    /// The fingerprint of its key.
    pub key: Fingerprint,
    /// Whether the URL is a TLS-terminating proxy, whose certificate is checked against the system roots.
    pub behind_proxy: bool,
}

/// Asked ten times a second while a client waits. `true` abandons the request.
pub type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// A client that keeps one connection open. Use it on one thread, and do not keep it across a fork.
pub struct Client {
    endpoint: Endpoint,
    agent: ureq::Agent,
    proxy: Option<Proxy>,
}

impl Client {
    /// A client for `endpoint`. It connects at the first request, through the proxy that the environment names.
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        Self::interruptible(endpoint, Arc::new(|| false))
    }

    /// A client that uses no proxy, whatever the environment says. It suits a service's check of its own listener.
    pub fn direct(endpoint: &Endpoint, interrupt: Interrupt) -> Result<Self> {
        Self::build(endpoint, None, interrupt)
    }

    /// A client whose requests `interrupt` can abandon.
    pub fn interruptible(endpoint: &Endpoint, interrupt: Interrupt) -> Result<Self> {
        Self::build(endpoint, Proxy::from_environment(&endpoint.url)?, interrupt)
    }

    fn build(endpoint: &Endpoint, proxy: Option<Proxy>, interrupt: Interrupt) -> Result<Self> {
        // When ureq knows of a proxy, it leaves the service's name for that proxy to resolve.
        let config = ureq::Agent::config_builder()
            .proxy(proxy.as_ref().map(|proxy| proxy.address.clone()))
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("tenantry/", env!("CARGO_PKG_VERSION")))
            .input_buffer_size(32 << 10)
            .output_buffer_size(32 << 10)
            .timeout_connect(Some(CONNECT))
            .timeout_send_body(Some(BODY))
            .timeout_recv_body(Some(BODY))
            .build();
        let dialler = transport::Dialler::new(tls::for_service(endpoint)?, &endpoint.url, proxy.clone(), interrupt)?;
        let agent = ureq::Agent::with_parts(config, dialler, DefaultResolver::default());
        Ok(Self { endpoint: endpoint.clone(), agent, proxy })
    }

    /// The service.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Makes sure of the service's key before a secret is sent. Each handshake does that already, unless a
    /// TLS-terminating proxy stands before the service.
    pub fn authenticate(&self) -> Result<()> {
        if self.endpoint.behind_proxy {
            let hello = Hello { nonce: text::encode(keys::random::<16>()?) };
            let reply = self.post("/v1/hello", &wire::to_json(&hello)?, 0)?;
            if statement::verify_pinned::<Greeting>(&reply, self.endpoint.key)?.nonce != hello.nonce {
                return Err(ErrorKind::Untrusted.because("the proxy answered with an old greeting; turn its cache off"));
            }
        }
        Ok(())
    }

    /// Posts `body`, and returns the reply, which the service may hold back for `wait` seconds.
    pub fn post(&self, route: &str, body: &str, wait: u64) -> Result<String> {
        self.send(route, None, body, wait)
    }

    /// Posts a large body, with a `statement` that the service checks before it reads that.
    pub fn upload(&self, route: &str, statement: &str, body: &str, wait: u64) -> Result<String> {
        self.send(route, Some(statement), body, wait)
    }

    fn send(&self, route: &str, statement: Option<&str>, body: &str, wait: u64) -> Result<String> {
        let url = &self.endpoint.url;
        let mut request = self.agent.post(format!("{url}{route}"));
        if let Some(statement) = statement {
            request = request.header("authorization", format!("Tenantry {statement}"));
        }
        let request = request.config().timeout_recv_response(Some(REPLY + Duration::from_secs(wait))).build();
        let mut response = request.send(body).map_err(|error| self.unreachable(error))?;
        let reply = response.body_mut().with_config().limit(MAX_BUNDLE as u64).read_to_string();
        let reply = reply.map_err(|error| self.unreachable(error))?;
        if response.status().is_success() {
            return Ok(reply);
        }
        let Ok(Failure { error, message }) = wire::from_json("the reply", &reply) else {
            let message = format!("{url} answered {}; check that it leads to a running service", response.status());
            return Err(ErrorKind::Unavailable.because(message));
        };
        Err(ErrorKind::from_name(&error).unwrap_or(ErrorKind::Denied).because(one_line(&message)))
    }

    fn unreachable(&self, error: ureq::Error) -> Error {
        let (url, error) = (&self.endpoint.url, error.into_io());
        tls::refusal(&error).map(|refusal| refusal.context(url)).unwrap_or_else(|| {
            let message = match &self.proxy {
                None => format!("cannot reach {url}: {error}; check that the service runs and the address is open"),
                Some(proxy) => format!(
                    "cannot reach {url} through {proxy}: {error}; check the proxy and the service, or list {} in \
                     NO_PROXY to connect directly",
                    url.host()
                ),
            };
            ErrorKind::Unavailable.because(message)
        })
    }
}

/// A service's message, shortened and without control characters, so that it can go into a log.
pub(crate) fn one_line(message: &str) -> String {
    message.chars().take(1024).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
