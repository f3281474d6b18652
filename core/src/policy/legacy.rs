//! `legacy_destinations`: names from before tenancy, each given to one tenant.

use std::collections::HashMap;
use std::str::FromStr;

use super::copies::DEAD_LETTER_SUFFIX;
use super::destination::first_segment;
use super::{Destination, MAX_DESTINATION, settings};
use crate::error::check_size;
use crate::names::list;
use crate::text::Quoted;
use crate::{Error, ErrorKind, Result, Tenant};

#[derive(Clone, Debug, Default)]
pub(super) struct Legacy {
    /// Full names, and the dead-letter queue of each.
    names: HashMap<String, Tenant>,
    /// `billing` for `billing.>`, which covers that name and all below it.
    subtrees: HashMap<String, Tenant>,
}

/// `a`, `a.b` and `a.b.c` for `a.b.c`.
pub(super) fn ancestry(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[..dot]).chain([name])
}

impl Legacy {
    /// The tenant that owns `name`, or everything that the wildcard `name` matches.
    pub(super) fn owner(&self, name: &str) -> Option<&Tenant> {
        // A message from `x.DLQ` that a peer broker refuses goes to `x.DLQ.DLQ`, which its tenant must be able to read.
        let handed_back = || self.names.get(name.trim_end_matches(DEAD_LETTER_SUFFIX));
        let in_subtree = || ancestry(name).find_map(|ancestor| self.subtrees.get(ancestor));
        self.names.get(name).or_else(in_subtree).or_else(handed_back)
    }
}

impl FromStr for Legacy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut legacy = Self::default();
        let mut claims = Vec::new();
        for (tenant, patterns) in settings::assignments(text)? {
            let tenant = Tenant::ordinary(tenant)?;
            for pattern in list(patterns, ',') {
                let name = pattern.strip_suffix(".>").unwrap_or(pattern);
                check_size("the name", name.len(), MAX_DESTINATION)?;
                let plain = Destination::queue(name);
                if !plain.is_well_formed() || plain.is_wildcard() || matches!(first_segment(name).0, "T" | "ActiveMQ") {
                    return Err(ErrorKind::InvalidArgument.because(format!(
                        "{} is not a full name or NAME.>, outside T. and ActiveMQ.",
                        Quoted(pattern)
                    )));
                }
                if name == pattern {
                    for name in [name.to_owned(), format!("{name}{DEAD_LETTER_SUFFIX}")] {
                        legacy.names.insert(name.clone(), tenant.clone());
                        claims.push((name, tenant.clone()));
                    }
                } else {
                    legacy.subtrees.insert(name.to_owned(), tenant.clone());
                    claims.push((name.to_owned(), tenant.clone()));
                }
            }
        }
        for (name, tenant) in &claims {
            let owners = ancestry(name).filter_map(|ancestor| legacy.subtrees.get(ancestor));
            if let Some(other) = owners.chain(legacy.names.get(name)).find(|owner| *owner != tenant) {
                let message = format!("{} is given to both '{tenant}' and '{other}'; give it to one", Quoted(name));
                return Err(ErrorKind::InvalidArgument.because(message));
            }
        }
        Ok(legacy)
    }
}
