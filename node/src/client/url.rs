//! The address of a service.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tenantry_core::text::Quoted;
use tenantry_core::{Error, ErrorKind, Result, ca};
use ureq::http::Uri;

const MAX_URL: usize = 512;
/// The most URLs of one service.
pub const MAX_URLS: usize = 8;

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
