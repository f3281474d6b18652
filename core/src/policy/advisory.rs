//! ActiveMQ's advisories, which carry other clients' names, ids and message headers.

use super::destination::first_segment;
use super::principal::Actor;
use super::rights::Client;
use super::{Action, Destination, Inspection, Kind, Principal, Reason, TenantPolicy};

pub(super) const PREFIX: &str = "ActiveMQ.Advisory.";
/// Advisory topics that name no destination.
const GENERAL: [&str; 5] = ["Connection", "Queue", "Topic", "TempQueue", "TempTopic"];
/// Events whose topics are `<event>.<Queue or Topic>.<destination>`.
const EVENTS: [&str; 12] = [
    "Consumer",
    "Producer",
    "Expired",
    "NoConsumer",
    "SlowConsumer",
    "FastProducer",
    "FULL",
    "MessageConsumed",
    "MessageDelivered",
    "MessageDispatched",
    "MessageDiscarded",
    "MessageDLQd",
];

/// What one advisory message is about.
#[derive(Clone, Copy, Debug)]
pub enum AdvisorySubject<'a> {
    /// A destination, or a consumer or producer on it.
    Destination(Destination<'a>),
    /// A message on this destination, whose headers the advisory repeats.
    Message(Destination<'a>),
    /// A client's connection.
    Client(&'a Principal),
    /// A temporary destination that this client made.
    Temporary(&'a Principal),
}

pub(super) fn is_advisory(member: Destination<'_>) -> bool {
    member.kind == Kind::Topic && member.name.starts_with(PREFIX)
}

impl TenantPolicy {
    /// Whether `who` may receive an advisory. One with any other subject is for superusers and local clients.
    pub fn may_see(&self, who: &Principal, subject: AdvisorySubject<'_>) -> bool {
        let allowed = |action, destination| self.decide(who, action, destination).is_allowed();
        match (&who.actor, subject) {
            (Actor::Local | Actor::Superuser(_), _) => true,
            _ if who.holds_ticket() => false,
            (Actor::Tenant(_), AdvisorySubject::Client(client)) => {
                who.is_same_client(client) || self.decide_inspection(who, Inspection::Connection(client)).is_allowed()
            }
            (Actor::Tenant(me), AdvisorySubject::Temporary(creator)) => {
                creator.identity().is_some_and(|creator| creator.tenant == me.tenant)
            }
            (Actor::Tenant(me), AdvisorySubject::Destination(destination) | AdvisorySubject::Message(destination)) => {
                let mut members = destination.members().peekable();
                let own = members.peek().is_some() && members.all(|it| self.owner(it.name) == Some(me.tenant.as_str()));
                let uses =
                    || self.reads_whole_subtree(Client::new(me, who.groups())) || allowed(Action::Create, destination);
                own && (matches!(subject, AdvisorySubject::Destination(_)) && uses()
                    || allowed(Action::Read, destination))
            }
            // A bridge learns of demand this way, so it hears of a composite if it carries any member.
            (Actor::Bridge(..), AdvisorySubject::Destination(destination)) => {
                destination.members().any(|member| allowed(Action::Read, member))
            }
            (Actor::Bridge(..), _) => false,
        }
    }

    /// Decides the subscription to an advisory topic. Each message on it must still pass [`Self::may_see`].
    pub(super) fn advisory_topic(&self, agent: Option<Client<'_>>, action: Action, topic: Destination<'_>) -> Reason {
        if action != Action::Read {
            return Reason::AdvisoryWrite;
        }
        let Some(me) = agent else {
            return Reason::Advisory;
        };
        if me.ticket.is_some() {
            return Reason::NotForTickets;
        }
        let (event, rest) = first_segment(&topic.name[PREFIX.len()..]);
        let allowed = match rest.map(first_segment) {
            None => GENERAL.contains(&event) || topic.is_wildcard(),
            Some((_, None)) => topic.is_wildcard(),
            // Subscribing creates the topic, so a full name must be one that the broker itself could use.
            Some((kind, Some(name))) => match self.owner(name) {
                Some(owner) => {
                    let real = EVENTS.contains(&event) && matches!(kind, "Queue" | "Topic");
                    owner == me.tenant && (real || topic.is_wildcard())
                }
                None => topic.is_wildcard(),
            },
        };
        if allowed { Reason::Advisory } else { Reason::OutsideSubtree }
    }
}
