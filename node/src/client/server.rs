//! Requests to one URL.

use std::time::Duration;

use rustls::ClientConfig;
use tenantry_core::bundle::MAX_BUNDLE;
use tenantry_core::{Error, ErrorKind, Result};
use ureq::unversioned::resolver::DefaultResolver;

use super::{CONNECT, Interrupt, Proxy, REPLY, Url, one_line, transport};
use crate::tls;
use crate::wire::{self, Failure};

const BODY: Duration = Duration::from_secs(120);

pub(super) struct Server {
    url: Url,
    pub(super) agent: ureq::Agent,
    proxy: Option<Proxy>,
}

impl Server {
    pub(super) fn new(url: &Url, tls: ClientConfig, proxy: Option<Proxy>, interrupt: Interrupt) -> Result<Self> {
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
        let dialler = transport::Dialler::new(tls, url, proxy.clone(), interrupt)?;
        let agent = ureq::Agent::with_parts(config, dialler, DefaultResolver::default());
        Ok(Self { url: url.clone(), agent, proxy })
    }

    /// The outer error says that no service answered, and the inner one is the service's refusal.
    pub(super) fn post(&self, route: &str, statement: Option<&str>, body: &str, wait: u64) -> Result<Result<String>> {
        let url = &self.url;
        let mut request = self.agent.post(format!("{url}{route}"));
        if let Some(statement) = statement {
            request = request.header("authorization", format!("Tenantry {statement}"));
        }
        let request = request.config().timeout_recv_response(Some(REPLY + Duration::from_secs(wait))).build();
        let mut response = request.send(body).map_err(|error| self.unreachable(error))?;
        let reply = response.body_mut().with_config().limit(MAX_BUNDLE as u64).read_to_string();
        let reply = reply.map_err(|error| self.unreachable(error))?;
        if response.status().is_success() {
            return Ok(Ok(reply));
        }
        let Ok(Failure { error, message }) = wire::from_json("the reply", &reply) else {
            let message = format!("{url} answered {}; check that it leads to a running service", response.status());
            return Err(ErrorKind::Unavailable.because(message));
        };
        Ok(Err(ErrorKind::from_name(&error).unwrap_or(ErrorKind::Denied).because(one_line(&message))))
    }

    pub(super) fn unreachable(&self, error: ureq::Error) -> Error {
        let (url, error) = (&self.url, error.into_io());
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
