//! A PostgreSQL URL, and the TLS that it asks for. It may hold a password, so no error quotes it.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use tenantry_core::Fingerprint;
use tenantry_core::cert::certificates_from_pem;
use tenantry_node::client::{ServerCheck, tls_for_outside};
use tenantry_node::{files, wire};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use zeroize::Zeroizing;

use crate::error::{Error, Result};

/// The file by which a directory says that its store is in PostgreSQL.
pub(crate) const FILE: &str = "store.json";
const MAX_URL: usize = 4096;
const CONNECT: Duration = Duration::from_secs(5);
/// A database host that has vanished is noticed within about this time.
const SILENCE: Duration = Duration::from_secs(10);

/// The content of `store.json`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Address {
    version: u64,
    /// The key of the service that the database holds.
    pub(crate) service: Option<Fingerprint>,
    /// The URL, without the parameters below.
    url: Zeroizing<String>,
    sslmode: Option<String>,
    sslrootcert: Option<PathBuf>,
    sslcert: Option<PathBuf>,
    sslkey: Option<PathBuf>,
}

fn invalid(problem: &'static str) -> Error {
    Error::DatabaseUrl { problem }
}

impl Address {
    /// Reads a URL as libpq does. Paths in it become absolute.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.len() > MAX_URL || !text.starts_with("postgres://") && !text.starts_with("postgresql://") {
            return Err(invalid("does not start with postgres://, or has more than 4,096 bytes"));
        }
        let (base, query) = text.split_once('?').unwrap_or((text, ""));
        let [sslrootcert, sslcert, sslkey] = Default::default();
        let mut address =
            Self { version: 1, service: None, url: String::new().into(), sslmode: None, sslrootcert, sslcert, sslkey };
        let (mut others, mut uses_system_roots) = (Vec::new(), false);
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            let (name, value) = parameter.split_once('=').ok_or(invalid("has a parameter with no value"))?;
            let value = percent_decode_str(value).decode_utf8().map_err(|_| invalid("is not UTF-8"))?;
            let path = || std::path::absolute(&*value).map(Some).map_err(|_| invalid("names an empty path"));
            match name {
                "sslmode" => address.sslmode = Some(value.to_string()),
                "sslrootcert" if value == "system" => uses_system_roots = true,
                "sslrootcert" => address.sslrootcert = path()?,
                "sslcert" => address.sslcert = path()?,
                "sslkey" => address.sslkey = path()?,
                _ => others.push(parameter),
            }
        }
        if uses_system_roots && address.sslmode.get_or_insert("verify-full".into()) != "verify-full" {
            return Err(invalid("has sslrootcert=system, which needs sslmode=verify-full"));
        }
        address.url = if others.is_empty() { base.to_owned() } else { format!("{base}?{}", others.join("&")) }.into();
        address.config().map(|_| address)
    }

    /// The address in a service's directory, if its store is in PostgreSQL.
    pub(crate) fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(FILE);
        if !path.exists() {
            return Ok(None);
        }
        let address: Self =
            wire::from_json(&path.to_string_lossy(), Zeroizing::new(files::read(&path, files::MAX_TEXT)?))?;
        if address.version != 1 {
            return Err(Error::StoreVersion { found: address.version, supported: 1 }.context(path.display()));
        }
        Ok(Some(address))
    }

    pub(crate) fn write(&self, dir: &Path, service: Fingerprint) -> Result<()> {
        let stored = Self { service: Some(service), ..self.clone() };
        Ok(files::write(&dir.join(FILE), Zeroizing::new(wire::to_json(&stored)?).as_bytes(), files::SECRET)?)
    }

    /// How to connect, and how much of the server's certificate to check.
    ///
    /// Without `sslmode`, a database on another machine must have TLS and a certificate that is valid for its name.
    pub(super) fn config(&self) -> Result<(Config, ServerCheck)> {
        let advice = "cannot be read: use postgres://USER:PASSWORD@HOST:PORT/DATABASE with special characters \
                      percent-encoded, and only libpq's common parameters";
        let mut config: Config = self.url.parse().map_err(|_| invalid(advice))?;
        if config.get_hosts().is_empty() {
            return Err(invalid("names no host; for a Unix socket, add ?host=DIRECTORY"));
        }
        if self.sslcert.is_some() != self.sslkey.is_some() {
            return Err(invalid("needs both sslcert and sslkey, or neither"));
        }
        let has_root = self.sslrootcert.is_some();
        let is_socket = config.get_hosts().iter().all(|host| matches!(host, Host::Unix(_)));
        let (mode, check) = match self.sslmode.as_deref() {
            Some("disable") => (SslMode::Disable, ServerCheck::Nothing),
            Some("allow" | "prefer") => (SslMode::Prefer, ServerCheck::Nothing),
            None if is_local(&config) && !has_root => (SslMode::Prefer, ServerCheck::Nothing),
            Some("require") if !has_root => (SslMode::Require, ServerCheck::Nothing),
            Some("require" | "verify-ca") => (SslMode::Require, ServerCheck::Issuer),
            Some("verify-full") | None => (SslMode::Require, ServerCheck::IssuerAndName),
            Some(_) => {
                return Err(invalid("has an unknown sslmode; use verify-full, verify-ca, require, prefer or disable"));
            }
        };
        config.ssl_mode(if is_socket { SslMode::Disable } else { mode });
        if let Some(password) = std::env::var("PGPASSWORD").ok().filter(|_| config.get_password().is_none()) {
            config.password(password);
        }
        config.connect_timeout(config.get_connect_timeout().copied().unwrap_or(CONNECT));
        config.tcp_user_timeout(SILENCE).keepalives_idle(SILENCE / 2).keepalives_interval(SILENCE / 5);
        // Among several hosts, this finds the primary.
        config.application_name("tenantry").target_session_attrs(TargetSessionAttrs::ReadWrite);
        Ok((config, check))
    }

    pub(super) fn tls(&self, check: ServerCheck) -> Result<ClientConfig> {
        let read = |path: &PathBuf| files::read(path, files::MAX_TEXT);
        let roots = self.sslrootcert.as_ref().filter(|_| check != ServerCheck::Nothing).map(read).transpose()?;
        let builder = tls_for_outside(roots.as_deref(), check).map_err(|error| error.context("sslrootcert"))?;
        let (Some(certificate), Some(key)) = (&self.sslcert, &self.sslkey) else {
            return Ok(builder.with_no_client_auth());
        };
        let chain = certificates_from_pem(&read(certificate)?).map_err(|error| error.context("sslcert"))?;
        let unusable = || invalid("names an sslkey that is encrypted, or does not belong to its sslcert");
        let key = PrivateKeyDer::from_pem_slice(&Zeroizing::new(read(key)?)).map_err(|_| unusable())?;
        builder
            .with_client_auth_cert(chain.into_iter().map(CertificateDer::from).collect(), key)
            .map_err(|_| unusable())
    }

    /// Whether connections cross a network to a server whose name is not checked.
    pub(crate) fn is_exposed(&self) -> bool {
        self.config().is_ok_and(|(config, check)| check == ServerCheck::Nothing && !is_local(&config))
    }
}

fn is_local(config: &Config) -> bool {
    let is_local = |host: &Host| match host {
        Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback()),
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

/// The hosts and ports, with no password.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // An @ that was not percent-encoded leaves part of a password where the host is expected.
        let config = self.url.parse::<Config>().ok().filter(|_| self.url.matches('@').count() <= 1);
        let Some(config) = config else { return f.write_str("the host in its URL") };
        for (index, host) in config.get_hosts().iter().enumerate() {
            let port = config.get_ports().get(index).or(config.get_ports().first()).unwrap_or(&5432);
            let host = match host {
                Host::Tcp(name) => name.into(),
                Host::Unix(directory) => directory.to_string_lossy(),
            };
            write!(f, "{}{}:{port}", if index > 0 { "," } else { "" }, host.escape_debug())?;
        }
        Ok(())
    }
}
