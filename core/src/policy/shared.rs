//! `broker_shared_destinations`: the flat names that every tenant may use.

use std::collections::HashSet;
use std::str::FromStr;

use super::Destination;
use super::destination::first_segment;
use super::legacy::ancestry;
use crate::names::list;
use crate::text::Quoted;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug)]
pub(super) struct SharedNames {
    /// Every entry, as it was written.
    names: HashSet<String>,
    /// `global.event` for `global.event.>`, which covers that name and all below it.
    subtrees: HashSet<String>,
}

impl SharedNames {
    /// Whether `name` is shared, or everything that the wildcard `name` matches.
    pub(super) fn contains(&self, name: &str) -> bool {
        self.names.contains(name) || !self.subtrees.is_empty() && ancestry(name).any(|it| self.subtrees.contains(it))
    }
}

impl FromStr for SharedNames {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut subtrees = HashSet::new();
        for root in list(text, ',').filter_map(|entry| entry.strip_suffix(".>")) {
            if first_segment(root).0.eq_ignore_ascii_case("ActiveMQ") {
                let root = Quoted(root);
                let message = format!("the names below {root} are the broker's own; list each that is to be shared");
                return Err(ErrorKind::InvalidArgument.because(message));
            }
            if !Destination::queue(root).is_wildcard() {
                subtrees.insert(root.to_owned());
            }
        }
        Ok(Self { names: list(text, ',').map(String::from).collect(), subtrees })
    }
}
