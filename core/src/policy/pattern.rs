//! The patterns in a policy's `read` and `write` lists, and the names that each covers.

use std::fmt;
use std::str::FromStr;

use super::copies::DEAD_LETTER_SUFFIX;
use super::destination::first_segment;
use super::rights::Client;
use super::{Destination, Kind, MAX_DESTINATION};
use crate::error::check_size;
use crate::text::{Quoted, serde_as_text};
use crate::{Error, ErrorKind, Identity, Result, names};

const AGENT: &str = "{agent}";
const REGION: &str = "{region}";
/// The name of a ticket's holder. For an agent it is `*`, since an agent can sign a ticket for any name.
const HOLDER: &str = "{holder}";
/// First segments to which brokers give a meaning, and which a placeholder therefore never stands for.
const RESERVED_FIRST: [&str; 3] = ["Consumer", "VirtualTopic", "temporary"];

/// A checked pattern, such as `/topic/readings.{agent}.>` or `/queue/T.acme.requests`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    is_topic: bool,
    /// The tenant of a qualified pattern, which may be `*`.
    tenant: Option<Box<str>>,
    /// What follows the tenant.
    below: Box<str>,
}

/// A single name or wildcard that belongs to one tenant, as a client of some tenant sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target<'a> {
    pub(super) kind: Kind,
    pub(super) owner: &'a str,
    /// What follows `T.<owner>.`, or all of a legacy name.
    pub(super) below: &'a str,
    /// Whether it is, or lies below, the inbox of another agent.
    pub(super) in_peer_inbox: bool,
}

impl Pattern {
    /// The tenant that a qualified pattern names, which may be `*`.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    pub(super) fn kind(&self) -> Kind {
        if self.is_topic { Kind::Topic } else { Kind::Queue }
    }

    /// What follows the tenant, with the client's names in place of the placeholders.
    pub(super) fn filled_for(&self, client: Client<'_>) -> String {
        let (region, agent) = client.identity.map_or(("*", "*"), |it| (it.region.as_str(), it.agent.as_str()));
        let foreign = client.identity.filter(|it| it.is_foreign()).map(Identity::inbox_segment);
        let holder = client.ticket.map_or("*", |it| it.name.as_str());
        self.below.replace(AGENT, foreign.as_deref().unwrap_or(agent)).replace(REGION, region).replace(HOLDER, holder)
    }

    /// Whether it holds `{agent}`, `{region}` or `{holder}`.
    pub(super) fn has_placeholder(&self) -> bool {
        self.below.contains('{')
    }

    pub(super) fn names_dead_letters(&self) -> bool {
        !self.is_topic && self.below.ends_with(DEAD_LETTER_SUFFIX)
    }

    /// Whether its third segment is `VirtualTopic` itself, as in `Consumer.*.VirtualTopic.x`, and not a wildcard.
    pub(super) fn names_virtual_topic_queues(&self) -> bool {
        !self.is_topic && self.below.split('.').nth(2) == Some("VirtualTopic")
    }

    /// The virtual topics that feed the consumer queues which this pattern spells out.
    pub(super) fn feeding_topics(&self) -> Option<Self> {
        let below = first_segment(self.below.strip_prefix("Consumer.")?).1?;
        self.names_virtual_topic_queues().then(|| Self { is_topic: true, below: below.into(), ..self.clone() })
    }

    /// Whether every name that `target` can match is matched by this pattern, from the policy of `author`.
    ///
    /// If the client's agent and region are unknown, a placeholder matches any text.
    pub(super) fn covers(&self, author: &str, target: Target<'_>, client: Client<'_>) -> bool {
        let tenant = self.tenant().unwrap_or(author);
        if self.is_topic != (target.kind == Kind::Topic) || (tenant != "*" && tenant != target.owner) {
            return false;
        }
        let mut segments = target.below.split('.');
        for (index, wanted) in self.below.split('.').enumerate() {
            let holds = match (wanted, segments.next()) {
                // As in a subscription, `a.>` takes in `a` itself.
                (">", _) => return true,
                (_, None | Some(">")) => false,
                ("*", _) => true,
                (HOLDER, _) if client.ticket.is_none() => true,
                (_, Some("*")) => false,
                (_, Some(segment)) if wanted.contains('{') => {
                    let reserved =
                        segment == &DEAD_LETTER_SUFFIX[1..] || (index == 0 && RESERVED_FIRST.contains(&segment));
                    let names_inbox =
                        index == 0 && target.in_peer_inbox && (wanted.contains(AGENT) || wanted == HOLDER);
                    let is_filled = match client.ticket {
                        Some(holder) if wanted == HOLDER => segment == holder.name.as_str(),
                        _ => client.identity.is_none_or(|client| fills(wanted, segment, client)),
                    };
                    !reserved && !names_inbox && is_filled
                }
                (_, Some(segment)) => wanted == segment,
            };
            if !holds {
                return false;
            }
        }
        segments.next().is_none()
    }

    /// Whether some name could match both patterns, which belong to one tenant.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let is_open = |segment: &str| segment == "*" || segment.contains('{');
        let (mut ours, mut theirs) = (self.below.split('.'), other.below.split('.'));
        loop {
            match (ours.next(), theirs.next()) {
                (Some(">"), _) | (_, Some(">")) | (None, None) => return self.is_topic == other.is_topic,
                (Some(a), Some(b)) if a == b || is_open(a) || is_open(b) => {}
                _ => return false,
            }
        }
    }
}

/// Whether `segment` is `template` with the client's names in place of the placeholders.
fn fills(mut template: &str, mut segment: &str, client: &Identity) -> bool {
    while let Some(start) = template.find('{') {
        let (literal, rest) = template.split_at(start);
        let placeholder = if rest.starts_with(AGENT) { AGENT } else { REGION };
        let left = segment.strip_prefix(literal).and_then(|it| match placeholder {
            REGION => it.strip_prefix(client.region.as_str()),
            // An enrolled agent or another CA's certificate may have the same common name, but never the same inbox.
            _ if client.is_foreign() => client.after_inbox_segment(it),
            _ => it.strip_prefix(client.agent.as_str()),
        });
        let Some(left) = left else { return false };
        (template, segment) = (&rest[placeholder.len()..], left);
    }
    template == segment
}

/// What is wrong with the placeholders of one segment, if anything.
fn placeholder_problem(segment: &str) -> Option<&'static str> {
    if segment.contains(HOLDER) {
        return (segment != HOLDER).then_some("make {holder} a whole segment, with '.' around it");
    }
    if segment.replace(AGENT, "x").replace(REGION, "x").contains(['{', '}']) {
        return Some("the only placeholders are {agent}, {region} and {holder}");
    }
    // Region `east` with agent `1-a`, and region `east-1` with agent `a`, would both fill `{region}-{agent}` alike.
    let between = segment.split_once('}').and_then(|(_, rest)| rest.split_once('{')).map(|(between, _)| between);
    let repeats = [AGENT, REGION].iter().any(|placeholder| segment.matches(placeholder).count() > 1);
    (repeats || between.is_some_and(|it| it.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')))
        .then_some("two agents could fill one segment alike; use each placeholder once, with '.' or '_' between them")
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse =
            |why: &str| ErrorKind::InvalidArgument.because(format!("{} is not a pattern: {why}", Quoted(text)));
        let Destination { kind, name } = Destination::parse(text);
        check_size("the pattern", name.len(), MAX_DESTINATION)?;
        if kind == Kind::Temporary {
            return Err(refuse("every agent has its own temporary destinations; leave it out"));
        }
        if name.len() == text.len() {
            return Err(refuse("start it with /queue/ or /topic/"));
        }
        if name.contains([',', '?']) {
            return Err(refuse("it holds ',' or '?'; give each name as a string of its own, with no options"));
        }
        if !(Destination { kind, name }).is_well_formed() {
            return Err(refuse("use non-empty segments, '*' only as a whole segment, and '>' only as the last one"));
        }
        // These would be valid names that nobody uses, so the right would silently cover nothing.
        if name.split(['.', '/']).any(|level| level == "#" || level == "+") {
            return Err(refuse("for MQTT's '/', '+' and '#', write '.', '*' and '>'"));
        }
        if name.contains("${") {
            return Err(refuse("write {agent} and {region} with no '$'"));
        }
        if let Some(problem) = name.split('.').find_map(placeholder_problem) {
            return Err(refuse(problem));
        }
        if name.starts_with("ActiveMQ.Advisory.") {
            return Err(refuse("advisories follow the rights to the destination that they are about; leave it out"));
        }
        let (tenant, below) = match name.strip_prefix("T.").map(first_segment) {
            None => (None, name),
            Some((">", None)) => (Some("*"), ">"),
            Some((tenant, Some(below))) if tenant == "*" || names::is_tenant(tenant) => (Some(tenant), below),
            Some(_) => return Err(refuse("after 'T.' give a tenant or '*', and then a name, as in T.acme.prices.>")),
        };
        Ok(Self { is_topic: kind == Kind::Topic, tenant: tenant.map(Box::from), below: below.into() })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_topic { "/topic/" } else { "/queue/" })?;
        if let Some(tenant) = &self.tenant {
            write!(f, "T.{tenant}.")?;
        }
        f.write_str(&self.below)
    }
}

serde_as_text!(Pattern);
