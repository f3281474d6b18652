//! The part of a PKCS#11 URI (RFC 7512) that names a module, a token and the file of its PIN.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::error::{Error, Result};

/// The attributes that select a token.
const SELECTORS: [&str; 5] = ["token", "serial", "manufacturer", "model", "slot-id"];
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
/// Where Debian and Fedora keep modules, for `module-name`.
const MODULE_DIRECTORIES: [&str; 5] = [
    "/usr/lib/softhsm",
    "/usr/lib/x86_64-linux-gnu/pkcs11",
    "/usr/lib/aarch64-linux-gnu/pkcs11",
    "/usr/lib64/pkcs11",
    "/usr/lib/pkcs11",
];

/// A URI that holds no secret.
#[derive(Clone)]
pub(super) struct Uri {
    pub(super) selectors: BTreeMap<&'static str, String>,
    pub(super) module: PathBuf,
    pub(super) pin_file: PathBuf,
}

/// The URI is never quoted, because it may hold a PIN.
fn invalid(problem: &'static str) -> Error {
    Error::TokenUri { problem }
}

impl FromStr for Uri {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let attributes = text.trim().strip_prefix("pkcs11:").filter(|_| text.len() <= 4096);
        let attributes = attributes.ok_or(invalid("does not start with pkcs11:, or has more than 4,096 bytes"))?;
        let (mut selectors, mut module, mut pin_file) = (BTreeMap::new(), None, None);
        for attribute in attributes.trim_start_matches("pkcs11:").split([';', '?', '&']).filter(|it| !it.is_empty()) {
            let (name, value) = attribute.split_once('=').ok_or(invalid("has an attribute with no value"))?;
            let value = percent_decode_str(value).decode_utf8().map_err(|_| invalid("is not UTF-8"))?;
            let absolute = |path: &str| std::path::absolute(path).map(Some).map_err(|_| invalid("names an empty path"));
            match (name, SELECTORS.into_iter().find(|selector| *selector == name)) {
                (_, Some(selector)) => drop(selectors.insert(selector, value.into_owned())),
                ("module-path", _) => module = absolute(&value)?,
                ("module-name", _) => module = Some(find_module(&value)?),
                ("pin-source", _) => {
                    pin_file =
                        absolute(value.strip_prefix("file://").or(value.strip_prefix("file:")).unwrap_or(&value))?;
                }
                ("pin-value", _) => return Err(invalid("holds the PIN, which would be stored; use pin-source=FILE")),
                _ => {
                    return Err(invalid(
                        "has an attribute other than token, serial, manufacturer, model, slot-id, module-path, \
                         module-name and pin-source; the service names its objects itself",
                    ));
                }
            }
        }
        Ok(Self {
            selectors,
            module: module.ok_or(invalid("names no module; add module-path=LIBRARY"))?,
            pin_file: pin_file.ok_or(invalid("names no PIN; add pin-source=FILE"))?,
        })
    }
}

fn find_module(name: &str) -> Result<PathBuf> {
    let files = [format!("{name}.so"), format!("lib{name}.so")];
    let mut paths = MODULE_DIRECTORIES.iter().flat_map(|dir| files.iter().map(move |file| Path::new(dir).join(file)));
    paths.find(|path| path.exists()).ok_or(invalid("has a module-name that is not installed; give module-path instead"))
}

impl Uri {
    /// The part that selects the token.
    pub(super) fn token(&self) -> String {
        let pairs =
            self.selectors.iter().map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, ESCAPED)));
        format!("pkcs11:{}", pairs.collect::<Vec<_>>().join(";"))
    }
}

impl fmt::Display for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [module, pin] =
            [&self.module, &self.pin_file].map(|it| utf8_percent_encode(&it.to_string_lossy(), ESCAPED).to_string());
        write!(f, "{}?module-path={module}&pin-source={pin}", self.token())
    }
}
