//! The groups of an agent, and how its leaf carries them.
//!
//! They are the `group` attribute of RFC 5755, inside the `subjectDirectoryAttributes` extension of RFC 5280. That
//! extension is never critical, so a verifier that does not know it ignores it.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use x509_parser::certificate::X509Certificate;
use yasna::models::ObjectIdentifier;

use crate::names::list;
use crate::text::{Quoted, serde_as_text};
use crate::{Agent, Error, ErrorKind, Result};

/// The most groups in one leaf.
pub const MAX_GROUPS_IN_LEAF: usize = 16;

const SUBJECT_DIRECTORY_ATTRIBUTES: &[u64] = &[2, 5, 29, 9];
const GROUP_ATTRIBUTE: &[u64] = &[1, 3, 6, 1, 5, 5, 7, 10, 4];

/// The name of a group within a tenant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Group(Arc<str>);

impl Group {
    /// The group whose rights an agent has if its leaf names no group.
    pub const DEFAULT: &str = "default";

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Group {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse::<Agent>().map(|_| Self(text.into())).map_err(|_| {
            ErrorKind::InvalidArgument.because(format!(
                "{} is not a group name: use 1 to 63 ASCII letters, digits, '-' and '_', starting with a letter or digit",
                Quoted(text)
            ))
        })
    }
}

impl Borrow<str> for Group {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(Group);

/// The groups of one agent, sorted, and at most [`MAX_GROUPS_IN_LEAF`]. It prints and parses as `billing,sensors`,
/// and is a list in JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Groups(Option<Arc<[Group]>>);

impl Groups {
    /// No group.
    pub const NONE: Self = Self(None);

    /// These groups. A repeated one counts once.
    pub fn new(groups: impl IntoIterator<Item = Group>) -> Result<Self> {
        let groups: BTreeSet<_> = groups.into_iter().collect();
        if groups.len() > MAX_GROUPS_IN_LEAF {
            let message = format!("{} groups were given; an agent has at most {MAX_GROUPS_IN_LEAF}", groups.len());
            return Err(ErrorKind::TooLarge.because(message));
        }
        Ok(Self((!groups.is_empty()).then(|| groups.into_iter().collect())))
    }

    /// Whether there is no group.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The groups, in order.
    pub fn iter(&self) -> std::slice::Iter<'_, Group> {
        self.0.as_deref().unwrap_or_default().iter()
    }

    /// The certificate extension that carries these groups, unless there are none.
    pub(crate) fn extension(&self) -> Option<rcgen::CustomExtension> {
        let names = yasna::construct_der(|der| {
            der.write_sequence(|syntax| {
                syntax.next().write_sequence(|names| self.iter().for_each(|it| names.next().write_utf8_string(&it.0)));
            });
        });
        let attributes = yasna::construct_der(|der| {
            der.write_sequence(|attributes| {
                attributes.next().write_sequence(|attribute| {
                    attribute.next().write_oid(&ObjectIdentifier::from_slice(GROUP_ATTRIBUTE));
                    attribute.next().write_set_of(|values| values.next().write_der(&names));
                });
            });
        });
        (!self.is_empty()).then(|| rcgen::CustomExtension::from_oid_content(SUBJECT_DIRECTORY_ATTRIBUTES, attributes))
    }

    /// The groups that a certificate names. Groups that cannot be read are an error, because an agent with no group
    /// may have more rights than one with some.
    pub(crate) fn of(certificate: &X509Certificate<'_>) -> Result<Self> {
        let mut names = Vec::new();
        for extension in certificate.extensions() {
            if extension.oid.iter().is_some_and(|arcs| arcs.eq(SUBJECT_DIRECTORY_ATTRIBUTES.iter().copied())) {
                names.extend(group_names(extension.value).map_err(|_| unreadable("they are not a list of names"))?);
            }
        }
        names.iter().map(|name| name.parse()).collect::<Result<Vec<_>>>().and_then(Self::new).map_err(unreadable)
    }
}

fn unreadable(why: impl fmt::Display) -> Error {
    ErrorKind::Malformed.because(format!("the certificate's groups cannot be read: {why}"))
}

/// The names in the group attributes of one extension. Attributes of other types are passed over.
fn group_names(extension: &[u8]) -> yasna::ASN1Result<Vec<String>> {
    let attributes = yasna::parse_der(extension, |der| {
        der.collect_sequence_of(|it| it.read_sequence(|it| Ok((it.next().read_oid()?, it.next().read_der()?))))
    })?;
    let mut names = Vec::new();
    for (_, values) in attributes.iter().filter(|(kind, _)| kind.components() == GROUP_ATTRIBUTE) {
        let lists = yasna::parse_der(values, |der| {
            der.collect_set_of(|it| it.read_sequence(|it| it.next().collect_sequence_of(|it| it.read_utf8string())))
        })?;
        names.extend(lists.into_iter().flatten());
    }
    Ok(names)
}

impl FromStr for Groups {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(list(text, ',').map(str::parse).collect::<Result<Vec<_>>>()?)
    }
}

impl fmt::Display for Groups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(Group::as_str).collect::<Vec<_>>().join(","))
    }
}

impl serde::Serialize for Groups {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> serde::Deserialize<'de> for Groups {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(Vec::<Group>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
