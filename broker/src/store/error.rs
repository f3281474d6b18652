//! What can be wrong with a store, and how an operator is told.

use std::path::Path;
use std::{fmt, io};

use serde::Serialize;
use tenantry_core::{Error, ErrorKind};

use super::disk::is_full;
use super::manifest::FORMAT;

/// One damaged place in a store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// The file's name in the data directory.
    pub file: String,
    /// The byte at which the damage starts, unless it concerns the whole file.
    pub offset: Option<u64>,
    /// What is damaged, and what that costs.
    pub problem: String,
}

impl Damage {
    pub(super) fn new(file: &str, offset: Option<u64>, problem: impl Into<String>) -> Self {
        Self { file: file.into(), offset, problem: problem.into() }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offset {
            Some(offset) => write!(f, "{}, byte {offset}: {}", self.file, self.problem),
            None => write!(f, "{}: {}", self.file, self.problem),
        }
    }
}

#[derive(Debug)]
pub(super) enum Fault {
    Io(io::Error),
    Damaged(Vec<Damage>),
    /// Damage that a repair cannot get past.
    Ruined(Damage),
    /// The store is of a format that this release does not know.
    Format(u64),
    /// The directory holds a store of the last release beside one of this release.
    TwoStores,
    NoStore,
    InUse,
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Fault {
    pub(super) fn explain(self, dir: &Path) -> Error {
        let dir = dir.display();
        let cannot = |why: String| ErrorKind::Io.because(format!("cannot use the store in {dir} {why}"));
        match self {
            Self::Io(error) if is_full(&error) => cannot(format!("({error}); make room on its disk")),
            Self::Io(error) => cannot(format!("({error}); check the file and its disk")),
            Self::Damaged(damage) => {
                let first = damage.first().map(ToString::to_string).unwrap_or_default();
                let more = if damage.len() > 1 { format!("; and {} more", damage.len() - 1) } else { String::new() };
                cannot(format!(
                    "({first}{more}); it is damaged: restore the whole directory from a backup, or keep all that is \
                     whole with `tenantry store repair --data {dir}`"
                ))
            }
            Self::Ruined(damage) => cannot(format!(
                "({damage}); it is damaged: restore the whole directory from a backup, or move it away to start with \
                 no messages"
            )),
            Self::Format(format) => ErrorKind::UnsupportedVersion
                .because(format!("{dir} has format {format}, and this release reads up to {FORMAT}; upgrade")),
            Self::TwoStores => cannot(
                "(broker.redb is an older store, and the other files are a newer one); restore a backup into an empty \
                 directory, or move broker.redb away to keep the newer store"
                    .into(),
            ),
            Self::NoStore => {
                ErrorKind::InvalidArgument.because(format!("{dir} holds no store; give the broker's --data directory"))
            }
            Self::InUse => ErrorKind::Unavailable
                .because(format!("another broker is using {dir}; stop it, or give this one its own --data")),
        }
    }
}
