//! Single destinations and wildcard patterns, and an index of the patterns.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use tenantry_core::policy::{self, Destination, LinkName};

/// The type of a destination. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Kind {
    Queue = 0,
    Topic = 1,
    TempQueue = 2,
    TempTopic = 3,
}

impl Kind {
    pub(crate) const ALL: [Self; 4] = [Self::Queue, Self::Topic, Self::TempQueue, Self::TempTopic];

    pub(crate) fn is_queue(self) -> bool {
        matches!(self, Self::Queue | Self::TempQueue)
    }

    pub(crate) fn is_temporary(self) -> bool {
        matches!(self, Self::TempQueue | Self::TempTopic)
    }
}

/// The name of each [`Kind`] in a URI.
pub(crate) const SCHEMES: [&str; 4] = ["queue", "topic", "temp-queue", "temp-topic"];

/// One destination or pattern, never a composite.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Address {
    pub(crate) kind: Kind,
    pub(crate) name: Arc<str>,
}

impl Address {
    pub(crate) fn new(kind: Kind, name: &str) -> Self {
        Self { kind, name: name.into() }
    }

    pub(crate) fn queue(name: &str) -> Self {
        Self::new(Kind::Queue, name)
    }

    /// The same destination, as policy is asked about it.
    pub(crate) fn for_policy(&self) -> Destination<'_> {
        let kind = match self.kind {
            Kind::Queue => policy::Kind::Queue,
            Kind::Topic => policy::Kind::Topic,
            Kind::TempQueue | Kind::TempTopic => policy::Kind::Temporary,
        };
        Destination { kind, name: &self.name }
    }

    pub(crate) fn is_wildcard(&self) -> bool {
        self.for_policy().is_wildcard()
    }

    /// Whether this pattern matches `other`: `*` is one segment, and `>` is any number, none included.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        self.kind == other.kind && matches(&self.name, &other.name)
    }

    /// Whether some name matches both patterns.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (mut ours, mut theirs) = (self.name.split('.'), other.name.split('.'));
        loop {
            match (ours.next(), theirs.next()) {
                (Some(">"), _) | (_, Some(">")) | (None, None) => return self.kind == other.kind,
                (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {}
                _ => return false,
            }
        }
    }

    /// Its link name, if it is a temporary destination under the name by which links know it.
    pub(crate) fn link_name(&self) -> Option<LinkName<'_>> {
        self.kind.is_temporary().then(|| LinkName::parse(&self.name))?
    }

    /// Reads `queue://NAME` and the like.
    pub(crate) fn from_uri(text: &str) -> Option<Self> {
        let (scheme, name) = text.split_once("://")?;
        Some(Self::new(Kind::ALL[SCHEMES.iter().position(|it| *it == scheme)?], name))
    }

    /// The stored name of a temporary destination that a client names. It ends in `|` and the scope of its creator,
    /// so that tenants which choose the same name never meet. A name that holds `|` is stored as it is.
    pub(crate) fn scoped(self, scope: &str) -> Self {
        match self.kind.is_temporary() && !self.name.contains('|') {
            true => Self::new(self.kind, &[&self.name, "|", scope].concat()),
            false => self,
        }
    }

    /// The name that [`scoped`](Self::scoped) makes this one of.
    pub(crate) fn unscoped(&self, scope: &str) -> Option<&str> {
        self.name.split_once('|').filter(|(_, own)| self.kind.is_temporary() && *own == scope).map(|(name, _)| name)
    }

    /// The tenant in the stored name, or in the link name, of a temporary destination. It comes second in both.
    pub(crate) fn tenant_of_temporary(&self) -> &str {
        self.name.split('|').nth(1).unwrap_or_default()
    }

    /// This `T.*.` pattern for one tenant.
    pub(crate) fn within(&self, tenant: &str) -> Option<Self> {
        Some(Self::new(self.kind, &format!("T.{tenant}.{}", self.for_policy().below_every_tenant()?)))
    }

    /// The segments before the first wildcard, with no final dot.
    pub(crate) fn stem(&self) -> &str {
        match self.name.find(['*', '>']) {
            Some(at) => self.name[..at].rsplit_once('.').map_or("", |(stem, _)| stem),
            None => &self.name,
        }
    }

    /// Whether this is a queue that a virtual topic feeds.
    pub(crate) fn is_virtual_topic_queue(&self) -> bool {
        self.for_policy().feeding_virtual_topic().is_some()
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    let mut segments = name.split('.');
    for wanted in pattern.split('.') {
        if wanted == ">" {
            return true;
        }
        if !segments.next().is_some_and(|segment| wanted == "*" || wanted == segment) {
            return false;
        }
    }
    segments.next().is_none()
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", SCHEMES[self.kind as usize], self.name)
    }
}

/// A map from patterns to values. The cost of a look-up grows with the patterns that match a prefix of the name, and
/// not with the total number of patterns.
pub(crate) struct Patterns<T> {
    exact: HashMap<Arc<str>, Filed<T>>,
    /// In sorted order, the patterns that share a prefix stand together, so the map can be walked as a trie.
    wild: BTreeMap<Arc<str>, Filed<T>>,
}

type Filed<T> = BTreeSet<(Address, T)>;

impl<T> Default for Patterns<T> {
    fn default() -> Self {
        Self { exact: HashMap::new(), wild: BTreeMap::new() }
    }
}

impl<T: Copy + Ord> Patterns<T> {
    pub(crate) fn insert(&mut self, pattern: &Address, value: T) {
        let name = pattern.name.clone();
        let filed = if pattern.is_wildcard() {
            self.wild.entry(name).or_default()
        } else {
            self.exact.entry(name).or_default()
        };
        filed.insert((pattern.clone(), value));
    }

    pub(crate) fn remove(&mut self, pattern: &Address, value: &T) {
        let empties = |filed: &mut Filed<T>| filed.remove(&(pattern.clone(), *value)) && filed.is_empty();
        if self.wild.get_mut(&pattern.name).is_some_and(empties) {
            self.wild.remove(&pattern.name);
        } else if self.exact.get_mut(&pattern.name).is_some_and(empties) {
            self.exact.remove(&pattern.name);
        }
    }

    /// Each pattern that matches `address`, with its value. The work of trying wildcards is added to `steps`.
    pub(crate) fn matching(
        &self,
        address: &Address,
        steps: &mut usize,
    ) -> impl Iterator<Item = &(Address, T)> + use<'_, T> {
        let (mut found, kind) = (Vec::from_iter(self.exact.get(&address.name)), address.kind);
        // This stack holds the trie nodes still to visit: a prefix of some pattern, and the rest of the name after the
        // segments that the prefix matches.
        let mut open = Vec::from_iter((!self.wild.is_empty()).then(|| (String::new(), Some(&*address.name))));
        while let Some((prefix, rest)) = open.pop() {
            *steps += 64 + prefix.len();
            found.extend(self.wild.get(&*[&prefix, ">"].concat()));
            let Some(rest) = rest else { continue };
            let (segment, rest) = rest.split_once('.').map_or((rest, None), |(segment, rest)| (segment, Some(rest)));
            for segment in [segment, "*"] {
                let mut longer = [&prefix, segment].concat();
                found.extend(rest.is_none().then(|| self.wild.get(&*longer)).flatten());
                longer.push('.');
                let mut from_there = self.wild.range::<str, _>((Included(&*longer), Unbounded));
                if from_there.next().is_some_and(|(name, _)| name.starts_with(&longer)) {
                    open.push((longer, rest));
                }
            }
        }
        found.into_iter().flatten().filter(move |(pattern, _)| pattern.kind == kind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random(rng: &mut fastrand::Rng, segments: &[&str], last: &[&str]) -> Address {
        let mut name: Vec<_> = (0..rng.usize(..3)).map(|_| segments[rng.usize(..segments.len())]).collect();
        name.push(last[rng.usize(..last.len())]);
        Address::new(Kind::ALL[rng.usize(..2)], &name.join("."))
    }

    #[test]
    fn wildcards_match_as_in_activemq() {
        for (pattern, name, expected) in [
            ("A.>", "A", true),
            ("A.>", "A.b.c", true),
            ("A.>", "AB", false),
            ("A.*", "A", false),
            ("A.*", "A.b", true),
            ("A.*", "A.b.c", false),
            ("A.*.c", "A.b.c", true),
            ("A*", "Ax", false),
            (">", "x.y", true),
        ] {
            assert_eq!(Address::queue(pattern).matches(&Address::queue(name)), expected, "{pattern} {name}");
        }
    }

    #[test]
    fn the_index_and_overlaps_agree_with_a_plain_scan() {
        let mut rng = fastrand::Rng::with_seed(1);
        let patterns: Vec<_> = (0..120).map(|_| random(&mut rng, &["a", "ab", "*"], &["a", "ab", "*", ">"])).collect();
        let names: Vec<_> = (0..400).map(|_| random(&mut rng, &["a", "ab"], &["a", "ab"])).collect();
        let mut index = Patterns::default();
        patterns.iter().enumerate().for_each(|(number, pattern)| index.insert(pattern, number));
        (0..40).for_each(|number| index.remove(&patterns[number], &number));
        for name in &names {
            let mut found: Vec<_> = index.matching(name, &mut 0).map(|(_, number)| *number).collect();
            found.sort_unstable();
            assert_eq!(found, (40..120).filter(|number| patterns[*number].matches(name)).collect::<Vec<_>>());
        }
        for (a, b) in patterns.iter().zip(&patterns[1..]) {
            assert_eq!(a.overlaps(b), names.iter().any(|name| a.matches(name) && b.matches(name)), "{a} {b}");
        }
    }
}
