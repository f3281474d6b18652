//! One tenant's policy in its checked form, the file that it prints as, and the difference between two.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Limits, Pattern, Quota};
use crate::text::serde_as_text;
use crate::{Error, Group, Result, Tenant, TenantSet};

/// The units in which sizes are printed, largest first.
pub(super) const UNITS: [(&str, u64); 9] = [
    ("TiB", 1 << 40),
    ("TB", 1_000_000_000_000),
    ("GiB", 1 << 30),
    ("GB", 1_000_000_000),
    ("MiB", 1 << 20),
    ("MB", 1_000_000),
    ("KiB", 1 << 10),
    ("kB", 1_000),
    ("B", 1),
];

/// Whom a policy is for. It prints and parses as a tenant's name or `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subject {
    /// Every tenant that has no policy of its own.
    Others,
    /// One tenant.
    Tenant(Tenant),
}

impl Subject {
    /// The tenant's name, or `*`.
    pub fn as_str(&self) -> &str {
        self.tenant().map_or("*", Tenant::as_str)
    }

    /// The tenant, unless this is `*`.
    pub fn tenant(&self) -> Option<&Tenant> {
        match self {
            Self::Others => None,
            Self::Tenant(tenant) => Some(tenant),
        }
    }
}

impl FromStr for Subject {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "*" { Ok(Self::Others) } else { Tenant::ordinary(text).map(Self::Tenant) }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

serde_as_text!(Subject);

/// What a group may do, or what a share offers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    /// What may be consumed and browsed.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub read: Box<[Pattern]>,
    /// What may be sent to.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub write: Box<[Pattern]>,
}

impl Rights {
    fn lists(&self) -> impl Iterator<Item = (&'static str, &[Pattern])> {
        [("read", &*self.read), ("write", &*self.write)].into_iter().filter(|(_, patterns)| !patterns.is_empty())
    }
}

/// Destinations that their owner opens to other tenants.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The guests.
    pub with: TenantSet,
    /// What they may do.
    #[serde(flatten)]
    pub rights: Rights,
}

/// Everything that a policy file says about its tenant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    pub(super) inboxes: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) plain_names: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) tickets: bool,
    /// `None` is `"unlimited"`. A quota that is left out follows the broker's setting.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) limits: BTreeMap<Quota, Option<u64>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) groups: BTreeMap<Group, Rights>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) shares: Vec<Share>,
}

impl Rules {
    /// Whether a tenant's own administrator may replace `held` by these rules. Only groups and shares may differ.
    pub fn may_replace_as_tenant(&self, held: &Self) -> bool {
        *self == Self { groups: self.groups.clone(), shares: self.shares.clone(), ..held.clone() }
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            inboxes: true,
            plain_names: false,
            tickets: false,
            limits: BTreeMap::new(),
            groups: BTreeMap::new(),
            shares: Vec::new(),
        }
    }
}

impl Rules {
    /// Whether `<region>_<agent>` names an inbox.
    pub fn inboxes(&self) -> bool {
        self.inboxes
    }

    /// Whether the tenant's clients may leave `T.<tenant>.` out of its names.
    pub fn plain_names(&self) -> bool {
        self.plain_names
    }

    /// The limits that the policy sets, where `None` is no limit.
    pub fn limits(&self) -> &BTreeMap<Quota, Option<u64>> {
        &self.limits
    }

    /// The groups.
    pub fn groups(&self) -> &BTreeMap<Group, Rights> {
        &self.groups
    }

    /// The shares, in the file's order.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    /// A broker's limits, with those that the policy sets in their place.
    pub(super) fn over(&self, broker: Limits) -> Limits {
        let limit = |quota| self.limits.get(&quota).copied().unwrap_or(broker.of(quota));
        let [connections, subscriptions, destinations, bytes, rate] = Quota::ALL.map(limit);
        Limits { connections, subscriptions, destinations, bytes, rate }
    }

    /// Every tenant that some share is for.
    pub fn guests(&self) -> TenantSet {
        let mut guests = BTreeSet::new();
        for share in &self.shares {
            let TenantSet::Only(named) = &share.with else { return TenantSet::All };
            guests.extend(named.iter().cloned());
        }
        TenantSet::Only(guests)
    }

    /// These rules with no share that names `guest`. A share with `*` stays.
    #[must_use]
    pub fn without_guest(&self, guest: &Tenant) -> Self {
        let mut rules = self.clone();
        rules.shares.retain_mut(|share| match &mut share.with {
            TenantSet::All => true,
            TenantSet::Only(guests) => !guests.remove(guest) || !guests.is_empty(),
        });
        rules
    }

    /// The part of these rules that is sent to the agents of `guest`. It holds the shares that `guest` is given, and
    /// other tenants' rights to write to destinations that `guest` may read.
    #[must_use]
    pub fn extract_for(&self, guest: &Tenant) -> Self {
        let (given, others): (Vec<_>, Vec<_>) = self.shares.iter().partition(|it| it.with.contains(guest.as_str()));
        let is_read = |write: &&Pattern| given.iter().flat_map(|it| &it.rights.read).any(|read| read.overlaps(write));
        let writers = given.iter().chain(&others).filter_map(|share| {
            let write: Box<[_]> = share.rights.write.iter().filter(is_read).cloned().collect();
            (!write.is_empty()).then(|| Share { with: share.with.clone(), rights: Rights { write, read: [].into() } })
        });
        let with = TenantSet::Only([guest.clone()].into());
        let given = given.iter().map(|share| Share { with: with.clone(), rights: share.rights.clone() });
        Self { inboxes: self.inboxes, shares: given.chain(writers).collect(), ..Self::default() }
    }

    /// The file that says this about `subject`.
    pub fn to_file(&self, subject: &Subject) -> String {
        let mut file = format!("tenant = \"{subject}\"\n");
        if self.plain_names {
            file += "names = \"plain\"\n";
        }
        if !self.inboxes {
            file += "inboxes = false\n";
        }
        if self.tickets {
            file += "tickets = true\n";
        }
        if !self.limits.is_empty() {
            file += "\n[limits]\n";
            file.extend(
                self.limits.iter().map(|(quota, limit)| format!("{} = {}\n", quota.key(), value(*quota, *limit))),
            );
        }
        let lists = |rights: &Rights| -> String {
            rights.lists().map(|(key, patterns)| format!("{key} = {}\n", array(patterns))).collect()
        };
        file.extend(self.groups.iter().map(|(group, rights)| format!("\n[groups.{group}]\n{}", lists(rights))));
        for Share { with, rights } in &self.shares {
            let with = match with {
                TenantSet::All => "\"*\"".to_owned(),
                TenantSet::Only(guests) => array(guests),
            };
            file += &format!("\n[[share]]\nwith = {with}\n{}", lists(rights));
        }
        file
    }

    /// What changes from `old` to these rules: a line that starts with `- ` for each thing that ends, and then one
    /// that starts with `+ ` for each that begins. The order of lists makes no difference.
    pub fn difference_from(&self, old: &Self) -> Vec<String> {
        let (old, new) = (old.statements(), self.statements());
        let ended = old.difference(&new).map(|line| format!("- {line}"));
        ended.chain(new.difference(&old).map(|line| format!("+ {line}"))).collect()
    }

    /// One line for each limit, group and right.
    fn statements(&self) -> BTreeSet<String> {
        let mut lines = BTreeSet::new();
        if self.plain_names {
            lines.insert("names = \"plain\"".to_owned());
        }
        if !self.inboxes {
            lines.insert("inboxes = false".to_owned());
        }
        if self.tickets {
            lines.insert("tickets = true".to_owned());
        }
        lines.extend(
            self.limits.iter().map(|(quota, limit)| format!("limit {} = {}", quota.key(), value(*quota, *limit))),
        );
        lines.extend(self.groups.keys().map(|group| format!("group {group}")));
        let groups = self.groups.iter().map(|(group, rights)| (format!("group {group}"), rights));
        let shares = self.shares.iter().map(|share| (format!("share with {}", share.with), &share.rights));
        for (holder, rights) in groups.chain(shares) {
            for (key, patterns) in rights.lists() {
                lines.extend(patterns.iter().map(|pattern| format!("{holder}: {key} {pattern}")));
            }
        }
        lines
    }
}

/// A limit as the file writes it.
fn value(quota: Quota, limit: Option<u64>) -> String {
    let Some(limit) = limit else { return "\"unlimited\"".to_owned() };
    match UNITS.iter().find(|(_, unit)| quota == Quota::Bytes && *unit > 1 && limit % unit == 0) {
        Some((name, unit)) => format!("\"{} {name}\"", limit / unit),
        None => limit.to_string(),
    }
}

/// A TOML array of strings. Text with no control character is quoted alike in JSON and in TOML.
fn array(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let quoted: Vec<_> = items.into_iter().map(|item| serde_json::Value::from(item.to_string()).to_string()).collect();
    format!("[{}]", quoted.join(", "))
}
