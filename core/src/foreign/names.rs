//! The identities of foreign certificates, which no enrolled agent can have.
//!
//! The certificate with `CN=a1` from the CA that region `east` lists as `corp` is `acme|east_@corp|a1`. Its inbox is
//! `east_@corp_a1`, which every release takes for an inbox in `east`. No region's or agent's name holds `@`, and no
//! CA's name holds `_`, so that text has one reading.

use std::fmt::{self, Write};
use std::str::FromStr;

use super::{CaName, ForeignError};
use crate::text::{Excerpt, serde_as_text};
use crate::{Agent, Error, Fingerprint, Identity, Region, Result, Tenant};

/// The most characters in an escaped common name.
pub const MAX_COMMON_NAME: usize = 512;
/// The most bytes in a serial number. RFC 5280 allows 20, and some CAs use a few more.
pub const MAX_SERIAL: usize = 32;
/// What stands between the region and the CA's name.
const MARK: &str = "_@";
/// How many hexadecimal digits of its key's fingerprint tell a CA from an earlier one of the same name.
const KEY_DIGITS: usize = 12;

/// A certificate's common name, with each byte other than ASCII letters, digits and `-_.@` written as `%XX`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CommonName(Box<str>);

fn is_literal(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte)
}

impl CommonName {
    /// Escapes a common name as a certificate has it. Different names stay different.
    pub fn escape(name: &str) -> Result<Self> {
        let mut escaped = String::new();
        for byte in name.bytes().take(MAX_COMMON_NAME + 1) {
            let _ = if is_literal(byte) { escaped.write_char(byte.into()) } else { write!(escaped, "%{byte:02X}") };
        }
        escaped.parse().map_err(|_| ForeignError::UnusableCommonName { given: Excerpt::of(name) }.into())
    }

    /// The names that an operator may mean by `text`, which may be copied from a certificate or from an identity.
    pub fn readings(text: &str) -> Result<Vec<Self>> {
        let mut readings: Vec<_> = text.parse().into_iter().chain(Self::escape(text)).collect();
        readings.dedup();
        if readings.is_empty() { Self::escape(text).map(|name| vec![name]) } else { Ok(readings) }
    }
}

impl FromStr for CommonName {
    type Err = Error;

    /// Reads the escaped form.
    fn from_str(text: &str) -> Result<Self> {
        let is_digit = |byte: &u8| matches!(byte, b'0'..=b'9' | b'A'..=b'F');
        let has_digits = |after: &str| after.as_bytes().get(..2).is_some_and(|digits| digits.iter().all(is_digit));
        if (1..=MAX_COMMON_NAME).contains(&text.len())
            && text.bytes().all(|byte| is_literal(byte) || byte == b'%')
            && text.split('%').skip(1).all(has_digits)
        {
            return Ok(Self(text.into()));
        }
        Err(ForeignError::UnusableCommonName { given: Excerpt::of(text) }.into())
    }
}

impl fmt::Display for CommonName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(CommonName);

/// A certificate's serial number. It prints as hexadecimal with no leading zeros.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(Box<str>);

impl Serial {
    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        hex::encode(bytes).parse()
    }
}

impl FromStr for Serial {
    type Err = Error;

    /// Reads hexadecimal as tools print it: in either case, with colons or spaces, or after `0x` or `serial=`.
    fn from_str(text: &str) -> Result<Self> {
        let digits = text.to_ascii_lowercase().replace(|c: char| c == ':' || c.is_whitespace(), "");
        let digits = ["serial=", "0x"].iter().fold(&*digits, |rest, prefix| rest.strip_prefix(prefix).unwrap_or(rest));
        let significant = digits.trim_start_matches('0');
        if digits.is_empty() || significant.len() > 2 * MAX_SERIAL || !digits.bytes().all(|it| it.is_ascii_hexdigit()) {
            return Err(ForeignError::NotASerial { given: Excerpt::of(text) }.into());
        }
        Ok(Self(if significant.is_empty() { "0" } else { significant }.into()))
    }
}

impl fmt::Display for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(Serial);

/// What a CA's identities have in place of a region. `key` is given if an earlier CA had the same name and tenant.
pub(super) fn origin(region: &Region, name: &CaName, key: Option<Fingerprint>) -> Region {
    let key = key.map(|key| format!("@{}", &key.to_string()[..KEY_DIGITS])).unwrap_or_default();
    Region::unchecked(&format!("{region}{MARK}{name}{key}"))
}

/// The form of one character of an agent's name within a destination, where a `.` would start another segment.
fn in_segment(byte: u8) -> u8 {
    if byte == b'.' { b'~' } else { byte }
}

impl Identity {
    pub(super) fn foreign(tenant: Tenant, origin: Region, name: &CommonName) -> Self {
        Self { tenant, region: origin, agent: Agent::unchecked(&name.0) }
    }

    /// Reads the three parts of a foreign certificate's identity, if they are that.
    pub(crate) fn parse_foreign(tenant: &str, origin: &str, name: &str) -> Option<Self> {
        let (region, ca) = origin.split_once(MARK)?;
        let (ca, key) = ca.split_once('@').map_or((ca, None), |(ca, key)| (ca, Some(key)));
        let is_key = |key: &str| key.len() == KEY_DIGITS && key.bytes().all(|it| it.is_ascii_hexdigit());
        let is_valid = region.parse::<Region>().is_ok() && ca.parse::<CaName>().is_ok() && key.is_none_or(is_key);
        let (tenant, name) = (Tenant::ordinary(tenant).ok()?, name.parse().ok()?);
        is_valid.then(|| Self::foreign(tenant, Region::unchecked(origin), &name))
    }

    /// Whether this is the identity of a foreign CA's certificate.
    pub fn is_foreign(&self) -> bool {
        self.region.as_str().contains('@')
    }

    /// The region that enrolled the agent, or that lists its CA.
    pub fn home_region(&self) -> &str {
        self.region.as_str().split_once('_').map_or(self.region.as_str(), |(region, _)| region)
    }

    /// `<region>_<agent>`, as one segment of a destination.
    pub(crate) fn inbox_segment(&self) -> String {
        let agent: String = self.agent.as_str().bytes().map(|byte| char::from(in_segment(byte))).collect();
        format!("{}_{agent}", self.region)
    }

    /// What follows this identity's [inbox segment](Self::inbox_segment) in `text`, if that starts with it.
    pub(crate) fn after_inbox_segment<'a>(&self, text: &'a str) -> Option<&'a str> {
        self.after_agent(text.strip_prefix(self.region.as_str())?.strip_prefix('_')?)
    }

    /// Whether a segment that was split at its first `_` is the inbox of this foreign identity.
    pub(crate) fn has_foreign_inbox(&self, region: &str, rest: &str) -> bool {
        let ca = self.region.as_str().strip_prefix(region).and_then(|it| it.strip_prefix('_'));
        ca.and_then(|ca| self.after_agent(rest.strip_prefix(ca)?.strip_prefix('_')?)) == Some("")
    }

    fn after_agent<'a>(&self, text: &'a str) -> Option<&'a str> {
        let (agent, rest) = text.split_at_checked(self.agent.as_str().len())?;
        self.agent.as_str().bytes().map(in_segment).eq(agent.bytes()).then_some(rest)
    }
}
