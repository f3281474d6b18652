//! The forward proxy that the environment names, and the tunnel through it.
//!
//! TLS runs inside the tunnel from end to end, so the proxy sees no secret and cannot pose as the service.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tenantry_core::{ErrorKind, Result};
use ureq::ProxyProtocol;
use zeroize::Zeroizing;

use super::Url;

/// The first variable of each list that is not empty counts. The order is curl's.
const PROXY_VARIABLES: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"];
const EXCEPTION_VARIABLES: [&str; 2] = ["no_proxy", "NO_PROXY"];
const MAX_REPLY: usize = 16 << 10;
const MAX_HEADERS: usize = 100;

/// An HTTP proxy. Its `Display` leaves the credentials out, and it has no `Debug`.
#[derive(Clone)]
pub(super) struct Proxy {
    pub(super) address: ureq::Proxy,
    variable: &'static str,
}

impl Proxy {
    /// The proxy through which to reach `url`, if there is one.
    pub(super) fn from_environment(url: &Url) -> Result<Option<Self>> {
        Self::choose(url, |name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    fn choose(url: &Url, environment: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let first = |names: &[&'static str]| {
            names.iter().find_map(|name| Some((*name, environment(name).filter(|value| !value.trim().is_empty())?)))
        };
        let Some((variable, value)) = first(&PROXY_VARIABLES) else { return Ok(None) };
        let exceptions = first(&EXCEPTION_VARIABLES).unwrap_or_default().1;
        if exceptions.split([',', ' ', '\t', '\r', '\n']).any(|exception| covers(exception, url)) {
            return Ok(None);
        }
        // The value is never quoted, because it may hold a password in a place where none is expected.
        let unusable = |problem: &str| {
            ErrorKind::InvalidArgument.because(format!(
                "{variable} {problem}: use http://[USER:PASSWORD@]HOST:PORT, with special characters \
                 percent-encoded, or list {} in NO_PROXY to connect directly",
                url.host()
            ))
        };
        let address = parse(value.trim()).ok_or_else(|| unusable("is not the URL of a proxy"))?;
        // A proxy on another machine would connect to its own loopback address, and not to this machine's.
        if is_loopback(url.host()) && !is_loopback(address.host()) {
            return Ok(None);
        }
        if address.protocol() != ProxyProtocol::Http {
            return Err(unusable(&format!("names a proxy of the kind {}, which is not supported", address.protocol())));
        }
        Ok(Some(Self { address, variable }))
    }

    /// Asks the proxy at the other end of `stream` to connect it to the service at `url`.
    pub(super) fn open_tunnel(&self, stream: &mut (impl Read + Write), url: &Url) -> io::Result<()> {
        let (host, port) = (url.host(), url.port());
        let target = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let mut request = Zeroizing::new(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"));
        if let Some(user) = self.address.username() {
            let credentials = Zeroizing::new(format!("{user}:{}", self.address.password().unwrap_or_default()));
            request.push_str("Proxy-Authorization: Basic ");
            STANDARD.encode_string(credentials.as_bytes(), &mut request);
            request.push_str("\r\n");
        }
        request.push_str("\r\n");
        stream.write_all(request.as_bytes())?;

        let status = read_status(stream)?;
        let meaning = match status {
            200..=299 => return Ok(()),
            401 | 407 if self.address.username().is_some() => "it refused the user name and password",
            401 | 407 => "it wants a user name and password, as in http://USER:PASSWORD@HOST:PORT",
            403 => "it does not allow CONNECT to that host or port",
            _ => "it did not connect to the service",
        };
        Err(io::Error::other(format!("the proxy answered {status}, so {meaning}")))
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the proxy {}:{} from {}", self.address.host(), self.address.port(), self.variable)
    }
}

/// Reads the head of the proxy's reply. No byte of the tunnel is lost, since a TLS server waits for its client.
fn read_status(stream: &mut impl Read) -> io::Result<u16> {
    let (mut reply, mut length) = (vec![0; MAX_REPLY], 0);
    loop {
        let read = stream.read(&mut reply[length..])?;
        length += read;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        match (response.parse(&reply[..length]), response.code) {
            (Ok(httparse::Status::Complete(_)), Some(status)) => return Ok(status),
            (Ok(httparse::Status::Partial), _) if read > 0 && length < MAX_REPLY => {}
            _ => return Err(io::Error::other("it did not answer as an HTTP proxy does")),
        }
    }
}

fn parse(value: &str) -> Option<ureq::Proxy> {
    let value = if value.contains("://") { value.to_owned() } else { format!("http://{value}") };
    // With a bare '/', '?' or '#' in a password, the user name would be taken for the host.
    let authority = value.split_once("://")?.1.trim_end_matches('/');
    if authority.contains(['/', '?', '#']) {
        return None;
    }
    let proxy = ureq::Proxy::new(&value).ok()?;
    let port_is_valid = authority.ends_with(proxy.host()) || proxy.uri().port_u16().is_some_and(|port| port != 0);
    (port_is_valid && !proxy.host().is_empty()).then_some(proxy)
}

/// Whether one entry of NO_PROXY covers `url`: `*`, a domain with its subdomains, an address or a network.
fn covers(entry: &str, url: &Url) -> bool {
    let entry = entry.strip_suffix(&format!(":{}", url.port())).filter(|_| address(entry).is_none()).unwrap_or(entry);
    let Some(host) = address(url.host()) else {
        let domain = entry.trim_start_matches("*.").trim_matches('.').to_ascii_lowercase();
        let host = url.host().trim_end_matches('.').to_ascii_lowercase();
        return entry == "*" || host == domain || host.ends_with(&format!(".{domain}"));
    };
    let (network, prefix) = entry.split_once('/').map_or((entry, None), |(network, prefix)| (network, Some(prefix)));
    let (differing, width) = match (host, address(network)) {
        (IpAddr::V4(host), Some(IpAddr::V4(network))) => (u128::from(host.to_bits() ^ network.to_bits()) << 96, 32),
        (IpAddr::V6(host), Some(IpAddr::V6(network))) => (host.to_bits() ^ network.to_bits(), 128),
        _ => return entry == "*",
    };
    prefix.map_or(Ok(width), str::parse).is_ok_and(|prefix| prefix <= width && differing.leading_zeros() >= prefix)
}

fn address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || address(host).is_some_and(|ip| ip.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, environment: &[(&str, &str)]) -> Result<Option<String>> {
        let lookup = |name: &str| environment.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).into());
        let proxy = Proxy::choose(&url.parse().unwrap(), lookup)?;
        Ok(proxy.map(|proxy| format!("{}:{}", proxy.address.host(), proxy.address.port())))
    }

    #[test]
    fn the_first_variable_that_is_set_counts() {
        let mut environment = [("https_proxy", "a:1"), ("HTTPS_PROXY", "b"), ("all_proxy", " HTTP://c:3/\r\n")];
        for (index, wanted) in ["a:1", "b:80", "c:3"].into_iter().enumerate() {
            assert_eq!(chosen("https://east.example", &environment), Ok(Some(wanted.into())));
            environment[index].1 = "";
        }
        assert_eq!(chosen("https://east.example", &environment), Ok(None));
        assert_eq!(chosen("https://east.example", &[("HTTP_PROXY", "a:1")]), Ok(None));
    }

    #[test]
    fn no_proxy_lists_domains_addresses_and_networks() {
        for (url, exempting, not_exempting) in [
            (
                "https://ca.East.example:7443",
                &["*", "east.EXAMPLE", ".example", "*.example", "x, ca.east.example.", "example:7443"][..],
                &["st.example", "east", "example:443", ",", ".", "10.0.0.0/8"][..],
            ),
            (
                "https://10.1.2.3",
                &["*", "10.1.2.3", "10.1.2.3:443", "10.0.0.0/8", "0.0.0.0/0"],
                &["2.3", "10.1.2.30", "10.1.3.0/24", "10.1.2.3/33", "::/0"],
            ),
            ("https://[fd00::1]", &["fd00::1", "[fd00::1]:443", "fd00::/8"], &["fd00::1:443", "fe00::/8"]),
        ] {
            let direct = |list: &&str| chosen(url, &[("HTTPS_PROXY", "p:1"), ("NO_PROXY", list)]) == Ok(None);
            exempting.iter().for_each(|list| assert!(direct(list), "{url} {list}"));
            not_exempting.iter().for_each(|list| assert!(!direct(list), "{url} {list}"));
        }
    }

    #[test]
    fn a_loopback_service_is_reached_only_through_a_proxy_on_this_machine() {
        for url in ["https://127.0.0.2", "https://LocalHost", "https://[::1]"] {
            assert_eq!(chosen(url, &[("HTTPS_PROXY", "proxy.example:3128")]), Ok(None));
            assert_eq!(chosen(url, &[("HTTPS_PROXY", "[::1]:3128")]), Ok(Some("[::1]:3128".into())));
        }
    }

    #[test]
    fn an_unusable_setting_is_named_but_never_quoted() {
        for value in [
            "socks5://u:secret@p:1",
            "https://u:secret@p:1",
            "ftp://secret",
            "http://secret:1/x@p:1",
            "http://secret:1#x@p:1",
            "http://u:secret",
            "http://u:secret@p:99999",
            "http://u:secret@:1",
            "\"http://u:secret@p:1\"",
        ] {
            let error = chosen("https://east.example", &[("ALL_PROXY", value)]).expect_err(value).to_string();
            assert!(error.starts_with("ALL_PROXY ") && !error.contains("secret"), "{error}");
            assert_eq!(chosen("https://east.example", &[("ALL_PROXY", value), ("no_proxy", "example")]), Ok(None));
        }
    }
}
