//! A blocking HTTPS client for one region or global service.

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
        let parse = || {
            let plain = text.len() <= MAX_URL && !text.contains(['@', '?', '#', '*']);
            let uri = text.parse::<Uri>().ok().filter(|uri| plain && uri.scheme_str() == Some("https"))?;
            let port = match uri.authority()?.as_str().strip_prefix(uri.host()?)? {
                "" => 443,
                _ => uri.port_u16().filter(|port| *port != 0)?,
            };
            let host = uri.host()?.trim_matches(['[', ']']).to_owned();
            ca::check_hosts(std::slice::from_ref(&host)).ok()?;
            Some(Self { text: text.trim_end_matches('/').to_owned(), host, port })
        };
        parse().ok_or_else(|| {
            ErrorKind::InvalidArgument.because(format!(
                "{} is not a service URL: use https://HOST:PORT, in at most {MAX_URL} bytes",
                Quoted(text)
            ))
        })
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
}

impl Client {
    /// A client for `endpoint`. It connects at the first request.
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        Self::interruptible(endpoint, Arc::new(|| false))
    }

    /// A client whose requests `interrupt` can abandon.
    pub fn interruptible(endpoint: &Endpoint, interrupt: Interrupt) -> Result<Self> {
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("tenantry/", env!("CARGO_PKG_VERSION")))
            .input_buffer_size(32 << 10)
            .output_buffer_size(32 << 10)
            .timeout_connect(Some(CONNECT))
            .timeout_send_body(Some(BODY))
            .timeout_recv_body(Some(BODY))
            .build();
        let dialler = transport::Dialler::new(tls::for_service(endpoint)?, endpoint.url.host(), interrupt)?;
        let agent = ureq::Agent::with_parts(config, dialler, DefaultResolver::default());
        Ok(Self { endpoint: endpoint.clone(), agent })
    }

    /// The service.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Makes sure of the service's key before a secret is sent. Without a proxy, each handshake does that.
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
            let message = format!("cannot reach {url}: {error}; check that the service runs and the address is open");
            ErrorKind::Unavailable.because(message)
        })
    }
}

/// A service's words, fit for a log.
pub(crate) fn one_line(message: &str) -> String {
    message.chars().take(1024).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
