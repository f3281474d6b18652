//! Text encodings, and the safe display of text that came from outside.

use std::fmt::{self, Write};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::{ErrorKind, Result};

const MAX_SHOWN: usize = 256;

/// Shows outside text in single quotes, on one line, cut after 256 characters.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut chars = self.0.chars();
        f.write_char('\'')?;
        chars.by_ref().take(MAX_SHOWN).try_for_each(|c| write!(f, "{}", c.escape_debug()))?;
        f.write_str(if chars.next().is_some() { "...'" } else { "'" })
    }
}

/// The start of some outside text, kept in an error. It is shown as [`Quoted`] shows the whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excerpt(String);

impl Excerpt {
    pub(crate) fn of(text: &str) -> Self {
        Self(text.chars().take(MAX_SHOWN + 1).collect())
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Quoted(&self.0).fmt(f)
    }
}

/// Unix seconds as an RFC 3339 time in UTC.
pub fn timestamp(seconds: u64) -> String {
    date(seconds).ok().and_then(|at| at.format(&Rfc3339).ok()).unwrap_or_else(|| format!("Unix time {seconds}"))
}

pub(crate) fn date(seconds: u64) -> Result<OffsetDateTime> {
    let at = i64::try_from(seconds).ok().and_then(|seconds| OffsetDateTime::from_unix_timestamp(seconds).ok());
    at.ok_or_else(|| ErrorKind::InvalidArgument.because("a time lies past the year 9999; use a shorter lifetime"))
}

/// Unpadded base64url.
pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// Decodes unpadded base64url. `what` names the input in the error.
pub fn decode(what: &str, text: &str) -> Result<Vec<u8>> {
    let malformed =
        |_| ErrorKind::Malformed.because(format!("{what} is not base64url; it may be cut short or altered"));
    URL_SAFE_NO_PAD.decode(text).map_err(malformed)
}

/// One PEM block, with Unix line ends.
pub fn to_pem(label: &str, der: &[u8]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), config)
}

/// The PEM blocks in a file, whatever text surrounds them.
pub(crate) fn pem_blocks(file: &[u8]) -> Result<Vec<pem::Pem>> {
    crate::error::check_size("the PEM file", file.len(), 1 << 20)?;
    // The parser takes a blank line within a block for the end of its headers.
    let lines = file.split_inclusive(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
    let file = zeroize::Zeroizing::new(lines.collect::<Vec<_>>().concat());
    pem::parse_many(&file).map_err(|_| ErrorKind::Malformed.because("a PEM block is damaged; copy the file again"))
}

/// "; did you mean ...?" when one of `known` is close to `given`, or else the list of them.
pub fn suggestion(given: &str, known: &[&str]) -> String {
    let given: String = given.chars().take(64).collect::<String>().to_lowercase();
    let closest = known.iter().map(|name| (strsim::damerau_levenshtein(&given, &name.to_lowercase()), name)).min();
    match closest {
        Some((distance, name)) if distance <= 2.max(name.len() / 3) => format!("; did you mean '{name}'?"),
        _ => format!("; use one of: {}", known.join(", ")),
    }
}

/// Implements serde for a type through its `Display` and `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;
