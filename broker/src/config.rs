//! The settings file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tenantry_core::policy::Settings;
use tenantry_core::text::{Quoted, suggestion};
use tenantry_core::{Error, ErrorKind, Region, Result};
use tenantry_node::files;
use toml::{Table, Value};

use crate::stomp::FrameLimits;

/// Unlike a plugin, which joins a broker that has limits of its own, this broker starts with some.
const DEFAULT_LIMITS: [(&str, &str); 4] = [
    ("tenant_max_connections", "16384"),
    ("tenant_max_subscriptions", "16384"),
    ("tenant_max_destinations", "16384"),
    ("tenant_max_bytes", "8589934592"),
];
const OWN_NAMES: [&str; 10] = [
    "tickets",
    "websocket_origins",
    "max_body_bytes",
    "max_headers",
    "max_header_bytes",
    "handshake_timeout",
    "frame_timeout",
    "slow_consumer_timeout",
    "audit_log",
    "uplink",
];
const UPLINK_NAMES: [&str; 5] = ["address", "region", "outbound", "inbound", "heart_beat"];

/// A broker's checked settings.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) settings: Arc<Settings>,
    /// Whether the listener takes tickets.
    pub(crate) tickets: bool,
    /// The origins of the web pages that may open a WebSocket.
    pub(crate) websocket_origins: Vec<String>,
    pub(crate) frames: FrameLimits,
    pub(crate) handshake_timeout: Duration,
    pub(crate) frame_timeout: Duration,
    pub(crate) slow_consumer_timeout: Duration,
    pub(crate) audit_log: Option<PathBuf>,
    pub(crate) uplink: Option<UplinkConfig>,
}

#[derive(Clone, Debug)]
pub(crate) struct UplinkConfig {
    pub(crate) host: String,
    pub(crate) port: u16,
    /// The region that must have certified the peer; `None` is any trusted one.
    pub(crate) region: Option<Region>,
    pub(crate) outbound: Vec<String>,
    pub(crate) inbound: Vec<String>,
    pub(crate) heart_beat: Duration,
}

impl Config {
    /// Reads a TOML file. A relative path in it starts at the file's own folder.
    pub fn read(path: &Path) -> Result<Self> {
        let text = String::from_utf8(files::read(path, files::MAX_TEXT)?);
        let text = text.map_err(|_| invalid("it is not UTF-8; save it in that encoding"));
        let mut config = text.and_then(|text| Self::parse(&text)).map_err(|error| error.context(path.display()))?;
        config.audit_log = config.audit_log.map(|log| path.parent().unwrap_or(path).join(log));
        Ok(config)
    }

    /// The policy settings and tenant limits.
    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    /// Checks TOML text. An empty one gives the defaults.
    pub fn parse(text: &str) -> Result<Self> {
        // The error's own text would quote the line, which may hold the shared secret.
        let mut table = text.parse::<Table>().map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            invalid(format!("line {} is not TOML: {}", before.matches('\n').count() + 1, error.message()))
        })?;
        check_names(&table, &[Settings::NAMES, &OWN_NAMES].concat())?;
        let defaults = FrameLimits::default();
        let frames = FrameLimits {
            body: take(&mut table, "max_body_bytes", |value| count(value, 1, 64 << 20))?.unwrap_or(defaults.body),
            headers: take(&mut table, "max_headers", |value| count(value, 16, 1000))?.unwrap_or(defaults.headers),
            header: take(&mut table, "max_header_bytes", |value| count(value, 256, 64 << 10))?
                .unwrap_or(defaults.header),
        };
        let mut timeout =
            |name, default| Ok::<_, Error>(take(&mut table, name, time)?.unwrap_or(Duration::from_secs(default)));
        let (handshake_timeout, frame_timeout) = (timeout("handshake_timeout", 10)?, timeout("frame_timeout", 60)?);
        let slow_consumer_timeout = timeout("slow_consumer_timeout", 10)?;
        let audit_log = take(&mut table, "audit_log", string)?.map(PathBuf::from);
        let tickets = take(&mut table, "tickets", switch)?.unwrap_or(false);
        let websocket_origins = take(&mut table, "websocket_origins", origins)?.unwrap_or_default();
        let uplink = take(&mut table, "uplink", uplink)?;

        let shared = table.into_iter().map(|(name, value)| Ok((setting(&name, value).map_err(within(&name))?, name)));
        let shared = shared.collect::<Result<Vec<_>>>()?;
        let pairs = DEFAULT_LIMITS.into_iter().chain(shared.iter().map(|(value, name)| (&**name, &**value)));
        let settings = Arc::new(Settings::new(pairs)?);
        if tickets && !settings.regional_ca() {
            return Err(invalid(
                "a ticket is checked against the bundle, so tickets needs security_regional_ca = true",
            ));
        }
        Ok(Self {
            settings,
            tickets,
            websocket_origins,
            frames,
            handshake_timeout,
            frame_timeout,
            slow_consumer_timeout,
            audit_log,
            uplink,
        })
    }
}

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.because(message)
}

fn within(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format!("setting {}", Quoted(name)))
}

fn check_names(table: &Table, known: &[&str]) -> Result<()> {
    match table.keys().find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(within(name)(invalid(format!("unknown{}", suggestion(name, known))))),
        None => Ok(()),
    }
}

fn take<T>(table: &mut Table, name: &str, read: impl Fn(Value) -> Result<T>) -> Result<Option<T>> {
    table.remove(name).map(read).transpose().map_err(within(name))
}

fn string(value: Value) -> Result<String> {
    value.as_str().map(Into::into).ok_or_else(|| invalid("give a string in quotes"))
}

fn switch(value: Value) -> Result<bool> {
    value.as_bool().ok_or_else(|| invalid("give true or false, with no quotes"))
}

fn strings(value: Value) -> Result<Vec<String>> {
    let Value::Array(items) = value else { return Err(invalid(r#"give a list, such as ["a", "b"]"#)) };
    items.into_iter().map(string).collect()
}

fn origins(value: Value) -> Result<Vec<String>> {
    let read = |text: String| {
        let origin = text.trim_end_matches('/').to_ascii_lowercase();
        // A browser leaves a default port out.
        let ports = [("https://", ":443"), ("http://", ":80")];
        let short =
            ports.iter().find_map(|(scheme, port)| origin.strip_suffix(port).filter(|it| it.starts_with(scheme)));
        let is_origin =
            origin.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*']));
        let bad = || {
            invalid(format!(
                r#"{} is no origin; write "https://HOST" or "https://HOST:PORT", or "*" for any"#,
                Quoted(&text)
            ))
        };
        (is_origin || origin == "*").then(|| short.unwrap_or(&origin).to_owned()).ok_or_else(bad)
    };
    strings(value)?.into_iter().map(read).collect()
}

fn count(value: Value, least: usize, most: usize) -> Result<usize> {
    let number = value.as_integer().and_then(|number| usize::try_from(number).ok());
    let bad = || invalid(format!("give a whole number from {least} to {most}"));
    number.filter(|number| (least..=most).contains(number)).ok_or_else(bad)
}

fn time(value: Value) -> Result<Duration> {
    let time = value.as_str().and_then(|text| humantime::parse_duration(text).ok());
    let time = time.filter(|time| (Duration::from_millis(100)..=Duration::from_secs(86_400)).contains(time));
    time.ok_or_else(|| invalid(r#"give a time from "100ms" to "24h", in quotes"#))
}

/// A setting that all brokers share, in the text form that the core reads.
fn setting(name: &str, value: Value) -> Result<String> {
    match value {
        Value::Boolean(value) => Ok(value.to_string()),
        Value::Integer(value) => Ok(value.to_string()),
        Value::Array(_) => {
            let holds_assignments = matches!(name, "bridge_tenants" | "legacy_destinations");
            Ok(strings(value)?.join(if holds_assignments { ";" } else { "," }))
        }
        _ => string(value),
    }
}

fn uplink(value: Value) -> Result<UplinkConfig> {
    let Value::Table(mut table) = value else { return Err(invalid("start it with a line that says [uplink]")) };
    if let Some(name) = table.keys().find(|name| [Settings::NAMES, &OWN_NAMES].concat().contains(&name.as_str())) {
        return Err(invalid(format!("'{name}' is not one of its settings; move it above the line [uplink]")));
    }
    check_names(&table, &UPLINK_NAMES)?;
    let address = take(&mut table, "address", string)?.unwrap_or_default();
    let parts = address.rsplit_once(':').filter(|(host, _)| !host.is_empty() && !host.contains('/'));
    let (host, port) = parts
        .and_then(|(host, port)| Some((host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?)))
        .ok_or_else(|| invalid(r#"give the other broker's STOMP listener as address = "HOST:PORT""#))?;
    let config = UplinkConfig {
        host,
        port,
        region: take(&mut table, "region", |value| string(value)?.parse())?,
        outbound: take(&mut table, "outbound", strings)?.unwrap_or_default(),
        inbound: take(&mut table, "inbound", strings)?.unwrap_or_default(),
        heart_beat: take(&mut table, "heart_beat", time)?.unwrap_or(Duration::from_secs(10)),
    };
    if config.outbound.is_empty() && config.inbound.is_empty() {
        return Err(invalid(r#"it carries nothing; add outbound or inbound, such as ["/queue/T.acme.orders"]"#));
    }
    Ok(config)
}
