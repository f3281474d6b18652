//! A broker's security settings, under the same names on every broker.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::Limits;
use super::legacy::Legacy;
use super::shared::SharedNames;
use crate::error::check_size;
use crate::names::list;
use crate::text::{Quoted, suggestion};
use crate::{Agent, ErrorKind, Fingerprint, Region, Result, Tenant, TenantSet};

/// The most bytes in one setting's value.
const MAX_VALUE: usize = 1 << 20;

/// Whether policy is enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Denials are refused.
    Enforce,
    /// Everyone is admitted and nothing is changed; what would be denied is logged.
    Audit,
    /// Nothing is done.
    Off,
}

/// Settings that have been checked, alone and together.
#[derive(Clone)]
pub struct Settings {
    mode: Mode,
    log_allow: bool,
    limits: Limits,
    pub(super) require_client_auth: bool,
    /// Only the digest is kept.
    pub(super) secret: Option<Fingerprint>,
    pub(super) regional_ca: bool,
    pub(super) tenant_namespacing: bool,
    pub(super) shared_destinations: SharedNames,
    pub(super) superuser_tenants: HashSet<Tenant>,
    /// `None` is the broker's own region.
    pub(super) superuser_regions: Option<HashSet<Region>>,
    /// Regions that no bundle names.
    pub(super) regions: Vec<Region>,
    /// By `region/broker` or `region`.
    pub(super) bridge_tenants: HashMap<String, TenantSet>,
    pub(super) legacy: Legacy,
    pub(super) tenant_id: Tenant,
}

impl Settings {
    /// The name of every setting.
    pub const NAMES: &[&str] = &[
        "broker_security_enabled",
        "broker_require_client_auth",
        "broker_security_secret",
        "security_regional_ca",
        "tenant_namespacing",
        "broker_shared_destinations",
        "broker_superuser_tenants",
        "broker_superuser_regions",
        "broker_regions",
        "bridge_tenants",
        "legacy_destinations",
        "tenant_id",
        "broker_security_log_allow",
        "tenant_max_connections",
        "tenant_max_subscriptions",
        "tenant_max_destinations",
        "tenant_max_bytes",
        "tenant_max_rate",
    ];

    /// The defaults, changed by these names and values. An unknown name or a bad value is refused with a suggestion.
    pub fn new<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut settings = Self {
            mode: Mode::Enforce,
            log_allow: false,
            limits: Limits::default(),
            require_client_auth: true,
            secret: None,
            regional_ca: true,
            tenant_namespacing: true,
            shared_destinations: "agent.event,region.event,global.event".parse()?,
            superuser_tenants: ["cresco-system".parse()?].into(),
            superuser_regions: None,
            regions: Vec::new(),
            bridge_tenants: HashMap::new(),
            legacy: Legacy::default(),
            tenant_id: "default".parse()?,
        };
        for (name, value) in pairs {
            settings.set(name, value).map_err(|error| error.context(format!("setting {}", Quoted(name))))?;
        }
        if settings.mode == Mode::Enforce && !settings.require_client_auth && settings.secret.is_none() {
            return Err(ErrorKind::InvalidArgument
                .because("broker_require_client_auth is false, so set broker_security_secret, which has no default"));
        }
        Ok(settings)
    }

    /// Whether `name` is so close to a setting's name that it must be a slip. This finds misspelt settings among
    /// names that belong to other programs, such as a JVM's system properties.
    pub fn resembles(name: &str) -> bool {
        let name = name.chars().take(64).collect::<String>().to_lowercase();
        Self::NAMES.iter().any(|known| strsim::damerau_levenshtein(&name, known) <= known.len().div_ceil(9))
    }

    fn set(&mut self, name: &str, raw: &str) -> Result<()> {
        check_size("the value", raw.len(), MAX_VALUE)?;
        let value = raw.trim();
        match name {
            "broker_security_enabled" => {
                self.mode = choice(value, [("true", Mode::Enforce), ("audit", Mode::Audit), ("false", Mode::Off)])?;
            }
            "broker_require_client_auth" => self.require_client_auth = switch(value)?,
            "broker_security_secret" => self.secret = (!value.is_empty()).then(|| Fingerprint::of(raw.as_bytes())),
            "security_regional_ca" => self.regional_ca = switch(value)?,
            "tenant_namespacing" => self.tenant_namespacing = switch(value)?,
            "broker_shared_destinations" => self.shared_destinations = value.parse()?,
            "broker_superuser_tenants" => {
                self.superuser_tenants = list(value, ',').map(Tenant::ordinary).collect::<Result<_>>()?;
            }
            "broker_superuser_regions" => {
                self.superuser_regions = Some(list(value, ',').map(str::parse).collect::<Result<_>>()?);
            }
            "broker_regions" => self.regions = list(value, ',').map(str::parse).collect::<Result<_>>()?,
            "bridge_tenants" => self.bridge_tenants = bridge_tenants(value)?,
            "legacy_destinations" => self.legacy = value.parse()?,
            "tenant_id" => self.tenant_id = Tenant::ordinary(value)?,
            "broker_security_log_allow" => self.log_allow = switch(value)?,
            "tenant_max_connections" => self.limits.connections = limit(value)?,
            "tenant_max_subscriptions" => self.limits.subscriptions = limit(value)?,
            "tenant_max_destinations" => self.limits.destinations = limit(value)?,
            "tenant_max_bytes" => self.limits.bytes = limit(value)?,
            "tenant_max_rate" => self.limits.rate = limit(value)?,
            _ => return Err(ErrorKind::InvalidArgument.because(format!("unknown{}", suggestion(name, Self::NAMES)))),
        }
        Ok(())
    }

    /// Whether policy is enforced.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether allowed operations are logged too.
    pub fn log_allow(&self) -> bool {
        self.log_allow
    }

    /// Whether a client must present a certificate.
    pub fn require_client_auth(&self) -> bool {
        self.require_client_auth
    }

    /// Whether certificates are judged against the bundle, rather than by the broker's own trust store.
    pub fn regional_ca(&self) -> bool {
        self.regional_ca
    }

    /// What each tenant may use.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// What these settings leave unenforced, for the start-up log.
    pub fn warnings(&self) -> Vec<&'static str> {
        if self.mode == Mode::Off {
            return vec!["broker_security_enabled=false: nothing is enforced"];
        }
        [
            (self.mode == Mode::Audit, "broker_security_enabled=audit: everyone is admitted; denials are only logged"),
            (
                !self.require_client_auth,
                "broker_require_client_auth=false: whoever has the shared secret can claim any tenant, unrevocably",
            ),
            (!self.regional_ca, "security_regional_ca=false: issuers' scopes and revocations are not checked"),
            (!self.tenant_namespacing, "tenant_namespacing=false: tenants share flat inboxes and shared destinations"),
        ]
        .into_iter()
        .filter_map(|(applies, warning)| applies.then_some(warning))
        .collect()
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("mode", &self.mode).field("limits", &self.limits).finish_non_exhaustive()
    }
}

fn choice<T, const N: usize>(value: &str, choices: [(&str, T); N]) -> Result<T> {
    let names = choices.each_ref().map(|(name, _)| *name);
    let chosen = choices.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    let unknown = || format!("{} is not a value of it{}", Quoted(value), suggestion(value, &names));
    chosen.map(|(_, choice)| choice).ok_or_else(|| ErrorKind::InvalidArgument.because(unknown()))
}

fn switch(value: &str) -> Result<bool> {
    choice(value, [("true", true), ("false", false)])
}

fn limit(value: &str) -> Result<Option<u64>> {
    if value == "unlimited" {
        return Ok(None);
    }
    let number = value.parse().ok().filter(|number| (1..=i64::MAX as u64).contains(number));
    let bad = || format!("{} is not a limit; give a whole number from 1, or 'unlimited'", Quoted(value));
    number.map(Some).ok_or_else(|| ErrorKind::InvalidArgument.because(bad()))
}

/// The pairs of `a=x,y;b=z`.
pub(super) fn assignments(text: &str) -> Result<Vec<(&str, &str)>> {
    let pairs = list(text, ';').map(|item| {
        let bad = || ErrorKind::InvalidArgument.because(format!("{} has no '='; write a=x,y;b=z", Quoted(item)));
        item.split_once('=').map(|(key, value)| (key.trim(), value)).ok_or_else(bad)
    });
    pairs.collect()
}

fn bridge_tenants(text: &str) -> Result<HashMap<String, TenantSet>> {
    let mut peers = HashMap::new();
    for (peer, tenants) in assignments(text)? {
        let (region, broker) = peer.split_once('/').map_or((peer, None), |(region, broker)| (region, Some(broker)));
        region.parse::<Region>()?;
        broker.map(str::parse::<Agent>).transpose()?;
        if peers.insert(peer.to_owned(), tenants.parse()?).is_some() {
            return Err(ErrorKind::InvalidArgument.because(format!("'{peer}' is listed twice; list it once")));
        }
    }
    Ok(peers)
}
