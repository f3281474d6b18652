//! Names and identities. Their grammar is what makes prefix checks and `<region>_<agent>` unambiguous.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::error::area_errors;
use crate::text::{Excerpt, serde_as_text};
use crate::{Error, Result, keys};

const RESERVED: [&str; 4] = ["T", "ActiveMQ", "VirtualTopic", "Consumer"];
const BROKER: &str = "_broker";
const AUTHORITY: &str = "_authority";

area_errors! {
    /// Why some text is not a name.
    Name: NameError {
        Invalid { given: Excerpt, what: &'static str, rule: &'static str, meant: Option<String> } => InvalidArgument(
            "{given} is not {what}: use {rule}{}",
            meant.as_ref().map(|meant| format!("; did you mean '{meant}'?")).unwrap_or_default(),
        ),
        ServiceMarker { marker: Tenant } => InvalidArgument("'{marker}' marks a service, and is not a tenant"),
        NotAnIdentity { given: Excerpt } => InvalidArgument("{given} is not an identity: use tenant|region|agent"),
        WildcardInList => InvalidArgument("* stands for every tenant, so give it alone, or list the tenants without it"),
        QuotedWildcard => InvalidArgument("the quotes around * were taken as part of a tenant name, so remove them"),
        NotCommaSeparated { given: Excerpt } =>
            InvalidArgument("{given} is not a tenant name: separate the names in a list by commas, as in acme,globex"),
    }
}

/// The text without the spaces, quotes and invisible characters that typing or pasting leaves around a name.
fn unwrapped(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'`‘’“”[]<>/\u{feff}\u{200b}".contains(c))
}

/// The names that somebody who typed `text` may have meant. They are only ever suggested, never used.
fn corrections(text: &str) -> [String; 3] {
    let text = if text.len() > 256 { "" } else { unwrapped(text) };
    [text.to_owned(), text.to_ascii_lowercase(), text.replace([' ', '_', '.', '‐', '‑', '–', '—'], "-")]
}

fn is_name(text: &str, punctuation: &[u8]) -> bool {
    text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || punctuation.contains(&b))
}

/// Whether `text` can name a tenant that owns destinations.
pub(crate) fn is_tenant(text: &str) -> bool {
    is_name(text, b"-") && !RESERVED.contains(&text)
}

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $what:literal, $valid:expr, $rule:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(Arc<str>);

        impl $type {
            /// The name as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                if $valid(text) {
                    return Ok(Self(text.into()));
                }
                let meant = corrections(text).into_iter().find(|name| $valid(name.as_str()));
                Err(NameError::Invalid { given: Excerpt::of(text), what: $what, rule: $rule, meant }.into())
            }
        }

        impl Borrow<str> for $type {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        serde_as_text!($type);
    };
}

name!(
    /// A tenant's name, or one of the markers `_broker` and `_authority`: whatever a subject's `O` may hold.
    Tenant,
    "a tenant name",
    |text| is_tenant(text) || text == BROKER || text == AUTHORITY,
    "1 to 63 ASCII letters, digits and '-', starting with a letter or digit, \
     and none of T, ActiveMQ, VirtualTopic and Consumer"
);
name!(
    /// The name of a region or a global.
    Region,
    "a region name",
    |text| is_name(text, b"-"),
    "1 to 63 ASCII letters, digits and '-', starting with a letter or digit"
);
name!(
    /// A node's name, unique within its tenant and region.
    Agent,
    "an agent name",
    |text| is_name(text, b"-_"),
    "1 to 63 ASCII letters, digits, '-' and '_', starting with a letter or digit"
);
name!(
    /// The name under which a region lists a foreign CA.
    CaName,
    "a name for a CA",
    |text| is_name(text, b"-"),
    "1 to 63 ASCII letters, digits and '-', starting with a letter or digit"
);
name!(
    /// Identifies one enrolment. It survives renewal.
    Uid,
    "a UID",
    |text: &str| text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f' | b'-')),
    "a UUID in lower case"
);

impl Tenant {
    /// The marker of a broker.
    pub fn broker() -> Self {
        Self(BROKER.into())
    }

    /// The marker of a region or global service.
    pub fn authority() -> Self {
        Self(AUTHORITY.into())
    }

    /// Parses the name of a real tenant, refusing the two markers.
    pub fn ordinary(text: &str) -> Result<Self> {
        let tenant: Self = text.parse()?;
        if !tenant.is_ordinary() {
            return Err(NameError::ServiceMarker { marker: tenant }.into());
        }
        Ok(tenant)
    }

    /// Whether this is a real tenant, and neither marker.
    pub fn is_ordinary(&self) -> bool {
        !self.0.starts_with('_')
    }

    /// Whether this is the marker of a broker.
    pub fn is_broker(&self) -> bool {
        self.as_str() == BROKER
    }
}

impl Region {
    /// The middle part of a foreign certificate's identity, which is outside the grammar so that no region has it.
    pub(crate) fn unchecked(text: &str) -> Self {
        Self(text.into())
    }
}

impl Agent {
    /// The last part of a foreign certificate's identity.
    pub(crate) fn unchecked(text: &str) -> Self {
        Self(text.into())
    }
}

impl Uid {
    /// A random (version 4) UUID.
    pub fn random() -> Result<Self> {
        let mut bytes: [u8; 16] = keys::random()?;
        bytes[6] = bytes[6] & 0x0f | 0x40;
        bytes[8] = bytes[8] & 0x3f | 0x80;
        Ok(Self([0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-").into()))
    }
}

/// Who a node is. It prints and parses as `tenant|region|agent`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity {
    /// The subject's `O`.
    pub tenant: Tenant,
    /// The subject's `OU`. For a [foreign](crate::foreign) certificate, the region and the name of its CA.
    pub region: Region,
    /// The subject's `CN`.
    pub agent: Agent,
}

impl Identity {
    /// `name` within this identity's tenant: `T.<tenant>.<name>`. A name that is already there is kept.
    pub fn qualify(&self, name: &str) -> String {
        let prefix = format!("T.{}.", self.tenant);
        if name.starts_with(&prefix) { name.to_owned() } else { prefix + name }
    }

    /// The queue that this identity's tenant may write and only this identity may read.
    pub fn inbox(&self) -> String {
        format!("T.{}.{}", self.tenant, self.inbox_segment())
    }
}

impl FromStr for Identity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let [tenant, region, agent] = text.splitn(4, '|').collect::<Vec<_>>()[..] else {
            return Err(NameError::NotAnIdentity { given: Excerpt::of(text) }.into());
        };
        if let Some(foreign) = Self::parse_foreign(tenant, region, agent) {
            return Ok(foreign);
        }
        Ok(Self { tenant: tenant.parse()?, region: region.parse()?, agent: agent.parse()? })
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}|{}|{}", self.tenant, self.region, self.agent)
    }
}

serde_as_text!(Identity);

/// A set of tenants. It prints and parses as `*` or `acme,globex`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TenantSet {
    /// Every tenant, present and future.
    All,
    /// These tenants, which may be none.
    Only(BTreeSet<Tenant>),
}

impl TenantSet {
    /// The empty set.
    pub const NONE: Self = Self::Only(BTreeSet::new());

    /// Whether `tenant` is a member.
    pub fn contains(&self, tenant: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(tenants) => tenants.contains(tenant),
        }
    }

    /// The tenants in both sets.
    #[must_use]
    pub fn intersect(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::All, set) | (set, Self::All) => set.clone(),
            (Self::Only(a), Self::Only(b)) => Self::Only(a & b),
        }
    }

    /// The tenants in either set.
    #[must_use]
    pub fn unite(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::All, _) | (_, Self::All) => Self::All,
            (Self::Only(a), Self::Only(b)) => Self::Only(a | b),
        }
    }
}

impl FromStr for TenantSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim() == "*" {
            return Ok(Self::All);
        }
        let tenant = |item: &str| match unwrapped(item) {
            "*" if item == "*" => Err(NameError::WildcardInList.into()),
            "*" => Err(NameError::QuotedWildcard.into()),
            names if names.contains([' ', ';', '\n']) => {
                Err(NameError::NotCommaSeparated { given: Excerpt::of(item) }.into())
            }
            _ => Tenant::ordinary(item),
        };
        list(text, ',').map(tenant).collect::<Result<_>>().map(Self::Only)
    }
}

impl fmt::Display for TenantSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("*"),
            Self::Only(tenants) => f.write_str(&tenants.iter().map(Tenant::as_str).collect::<Vec<_>>().join(",")),
        }
    }
}

serde_as_text!(TenantSet);

/// The trimmed, non-empty items of a list that a person typed.
pub(crate) fn list(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).map(str::trim).filter(|item| !item.is_empty())
}
