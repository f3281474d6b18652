//! Destination names, read the way ActiveMQ reads them.

use super::Role;
use super::copies::DEAD_LETTER_SUFFIX;

/// The most bytes in a destination's name, all members of a composite together.
pub const MAX_DESTINATION: usize = 1024;

/// The type of a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Each message goes to one consumer.
    Queue,
    /// Each message goes to every subscriber.
    Topic,
    /// A queue or topic that lives as long as the connection that made it.
    Temporary,
}

/// A destination as a client names it: perhaps a wildcard or a composite, and perhaps malformed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination<'a> {
    /// The type.
    pub kind: Kind,
    /// The name, with no type prefix.
    pub name: &'a str,
}

const URI_PREFIXES: [(&str, Kind); 4] = [
    ("queue://", Kind::Queue),
    ("topic://", Kind::Topic),
    ("temp-queue://", Kind::Temporary),
    ("temp-topic://", Kind::Temporary),
];
const STOMP_PREFIXES: [(&str, Kind); 4] = [
    ("/queue/", Kind::Queue),
    ("/topic/", Kind::Topic),
    ("/temp-queue/", Kind::Temporary),
    ("/temp-topic/", Kind::Temporary),
];

impl<'a> Destination<'a> {
    /// The queue `name`.
    pub fn queue(name: &'a str) -> Self {
        Self { kind: Kind::Queue, name }
    }

    /// The topic `name`.
    pub fn topic(name: &'a str) -> Self {
        Self { kind: Kind::Topic, name }
    }

    /// Reads `/queue/NAME`, `topic://NAME` and the like. A bare name is a queue.
    pub fn parse(text: &'a str) -> Self {
        Self::prefixed(text, &STOMP_PREFIXES)
            .or_else(|| Self::prefixed(text, &URI_PREFIXES))
            .unwrap_or(Self::queue(text))
    }

    fn prefixed(text: &'a str, prefixes: &[(&str, Kind)]) -> Option<Self> {
        prefixes.iter().find_map(|&(prefix, kind)| Some(Self { kind, name: text.strip_prefix(prefix)? }))
    }

    /// The members of a composite, or else the destination itself. There may be none. Other comments call a member a
    /// single destination or a single name; it may still be a wildcard.
    ///
    /// The name is trimmed and loses its `?options`. Any comma makes a composite, whose members are trimmed and may
    /// change type with a prefix such as `topic://`.
    pub fn members(self) -> impl Iterator<Item = Self> {
        let name = trim(self.name);
        let name = name.split_once('?').map_or(name, |(name, _options)| name);
        let composite = name.contains(',');
        let members = name.split(',').map(move |member| if composite { trim(member) } else { member });
        members.filter(|member| !member.is_empty()).map(move |name| {
            match Self::prefixed(name, &URI_PREFIXES).filter(|_| composite) {
                Some(member) => Self { name: trim(member.name), ..member },
                None => Self { name, ..self },
            }
        })
    }

    /// Whether the name holds a wildcard character.
    pub fn is_wildcard(self) -> bool {
        self.name.bytes().any(|b| b == b'*' || b == b'>')
    }

    /// What follows the tenant in a single pattern that starts `T.*.`, and so means the same in every tenant.
    pub fn below_every_tenant(self) -> Option<&'a str> {
        if self.name == "T.>" { Some(">") } else { self.name.strip_prefix("T.*.") }
    }

    /// Whether this single destination is one of the topics on which ActiveMQ reports its own events.
    pub fn is_advisory(self) -> bool {
        super::advisory::is_advisory(self)
    }

    /// Whether a subscription to this pattern leaves out the queue `matched`, although the pattern matches it. A
    /// tenant's or a bridge's subscription reads dead-letter queues only if its pattern ends in `.DLQ`. It would
    /// otherwise be given the message that it has just rejected.
    pub fn skips(self, matched: Destination<'_>, reader: Role) -> bool {
        matched.is_dead_letter_queue()
            && matches!(reader, Role::Tenant | Role::Bridge)
            && !self.members().any(|member| member.name.ends_with(DEAD_LETTER_SUFFIX))
    }

    /// Whether a single name means the same to every matcher: no empty segment, no control character, no space at
    /// either end, wildcards only as whole segments, and `>` only last.
    pub fn is_well_formed(self) -> bool {
        let plain = |segment: &str| !segment.is_empty() && !segment.bytes().any(|b| b == b'*' || b == b'>');
        let name = self.name.strip_suffix(".>").unwrap_or(self.name);
        let segments_hold = self.name == ">" || name.split('.').all(|it| it == "*" || plain(it));
        segments_hold && trim(self.name).len() == self.name.len() && !self.name.chars().any(char::is_control)
    }
}

/// Trims as Java's `String.trim` does.
pub(super) fn trim(text: &str) -> &str {
    text.trim_matches(|c| c <= ' ')
}

/// The first segment of `name`, and what follows its dot.
pub(super) fn first_segment(name: &str) -> (&str, Option<&str>) {
    name.split_once('.').map_or((name, None), |(first, rest)| (first, Some(rest)))
}
