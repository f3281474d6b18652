//! A blocking HTTPS client for one region or global service, which may have several URLs.

mod outside;
mod proxy;
mod server;
mod transport;
mod url;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use outside::{ServerCheck, fetch, tls_for_outside};
use serde::{Deserialize, Serialize};
use tenantry_core::record::Addresses;
use tenantry_core::{Error, ErrorKind, Fingerprint, Result, keys, statement, text};
pub use url::{MAX_URLS, Url};

use self::proxy::Proxy;
use self::server::Server;
use crate::tls;
use crate::wire::{self, Greeting, Hello};

const CONNECT: Duration = Duration::from_secs(5);
const REPLY: Duration = Duration::from_secs(10);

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

impl Endpoint {
    /// The same service at each of the `addresses` that it has signed.
    pub fn at(&self, addresses: &Addresses) -> Vec<Self> {
        let urls = addresses.urls.iter().take(MAX_URLS).filter_map(|url| url.parse().ok());
        urls.map(|url| Self { url, key: self.key, behind_proxy: addresses.behind_proxy }).collect()
    }
}

/// Asked ten times a second while a client waits. `true` abandons the request.
pub type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// A client that keeps one connection open. Use it on one thread, and do not keep it across a fork.
///
/// It stays with the URL that last answered. When that one fails, or cannot serve, the request goes to the next.
pub struct Client {
    endpoints: Vec<Endpoint>,
    /// One for each endpoint, made when it is first tried.
    servers: Vec<OnceLock<Result<Server>>>,
    current: AtomicUsize,
    sends_secrets: bool,
    uses_proxy: bool,
    interrupt: Interrupt,
}

impl Client {
    /// A client for `endpoint`. It connects at the first request, through the proxy that the environment names.
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        Self::any_of(vec![endpoint.clone()])
    }

    /// A client for one service at several endpoints, which it tries in order.
    pub fn any_of(endpoints: Vec<Endpoint>) -> Result<Self> {
        Self::interruptible(endpoints, Arc::new(|| false))
    }

    /// A client that uses no proxy, whatever the environment says. It suits a service's check of its own listener.
    pub fn direct(endpoints: Vec<Endpoint>, interrupt: Interrupt) -> Result<Self> {
        Self::build(endpoints, false, interrupt)
    }

    /// A client whose requests `interrupt` can abandon.
    pub fn interruptible(endpoints: Vec<Endpoint>, interrupt: Interrupt) -> Result<Self> {
        Self::build(endpoints, true, interrupt)
    }

    fn build(endpoints: Vec<Endpoint>, uses_proxy: bool, interrupt: Interrupt) -> Result<Self> {
        if endpoints.is_empty() {
            return Err(ErrorKind::InvalidArgument.because("a service needs at least one URL"));
        }
        let servers = endpoints.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { endpoints, servers, current: 0.into(), sends_secrets: false, uses_proxy, interrupt })
    }

    /// The endpoint that answered last, or else the first.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoints[self.current.load(Relaxed)]
    }

    /// Every endpoint, in the order in which they were given.
    pub fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    /// The same client, which makes sure of the service's key before each request, because that may hold a secret. Each
    /// handshake does so already, unless a TLS-terminating proxy stands before the service.
    #[must_use]
    pub fn for_secrets(self) -> Self {
        Self { sends_secrets: true, ..self }
    }

    /// Posts `body`, and returns the reply, which the service may hold back for `wait` seconds.
    pub fn post(&self, route: &str, body: &str, wait: u64) -> Result<String> {
        self.send(route, None, body, wait, self.sends_secrets)
    }

    /// Posts a secret, as a client [for secrets](Self::for_secrets) would.
    pub(crate) fn post_secret(&self, route: &str, body: &str) -> Result<String> {
        self.send(route, None, body, 0, true)
    }

    /// Posts a large body, with a `statement` that the service checks before it reads that.
    pub fn upload(&self, route: &str, statement: &str, body: &str, wait: u64) -> Result<String> {
        self.send(route, Some(statement), body, wait, self.sends_secrets)
    }

    fn send(&self, route: &str, statement: Option<&str>, body: &str, wait: u64, is_secret: bool) -> Result<String> {
        let (first, count) = (self.current.load(Relaxed), self.endpoints.len());
        let (mut unable, mut unreachable) = (None, Vec::<Error>::new());
        for index in (first..first + count).map(|index| index % count) {
            match self.server(index, is_secret).and_then(|server| server.post(route, statement, body, wait)) {
                Ok(Err(error)) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Io) => {
                    unable = Some(error)
                }
                Ok(answer) => {
                    self.current.store(index, Relaxed);
                    return answer;
                }
                Err(error) => unreachable.push(error),
            }
            if count > 1 && (self.interrupt)() {
                break;
            }
        }
        // What a server has said explains more than the silence of another.
        Err(unable.unwrap_or_else(|| match &unreachable[..] {
            [only] => only.clone(),
            all => ErrorKind::Unavailable.because(all.iter().map(Error::to_string).collect::<Vec<_>>().join("; ")),
        }))
    }

    fn server(&self, index: usize, is_secret: bool) -> Result<&Server> {
        let endpoint = &self.endpoints[index];
        let server = self.servers[index].get_or_init(|| {
            let proxy = if self.uses_proxy { Proxy::from_environment(&endpoint.url)? } else { None };
            Server::new(&endpoint.url, tls::for_service(endpoint)?, proxy, self.interrupt.clone())
        });
        let server = server.as_ref().map_err(Clone::clone)?;
        if endpoint.behind_proxy && is_secret {
            let hello = Hello { nonce: text::encode(keys::random::<16>()?) };
            let reply = server.post("/v1/hello", None, &wire::to_json(&hello)?, 0)??;
            if statement::verify_pinned::<Greeting>(&reply, endpoint.key)?.nonce != hello.nonce {
                return Err(ErrorKind::Untrusted.because("the proxy answered with an old greeting; turn its cache off"));
            }
        }
        Ok(server)
    }
}

/// A service's message, shortened and without control characters, so that it can go into a log.
pub(crate) fn one_line(message: &str) -> String {
    message.chars().take(1024).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
