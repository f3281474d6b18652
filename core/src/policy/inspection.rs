//! Looking inside a broker: its queues, its dead letters and its connections.

use super::{Action, Decision, Destination, Kind, Principal, Reason, Role, TenantPolicy};

/// What a client asks of a broker about its contents.
#[derive(Clone, Copy, Debug)]
pub enum Inspection<'a> {
    /// See one destination in a list, with its figures. A broker leaves out those that are denied.
    List(Destination<'a>),
    /// Read a queue's messages and leave them there.
    Peek(Destination<'a>),
    /// Drop a queue's messages.
    Purge(Destination<'a>),
    /// Move one dead letter back. A broker decides [`Purge`](Self::Purge) on the queue first, and this for each message.
    Replay {
        /// The dead-letter queue.
        from: Destination<'a>,
        /// Where the broker itself recorded that the message was sent.
        to: Destination<'a>,
    },
    /// Ask for the list of connections.
    Connections,
    /// See one connection in that list. A broker leaves out those that are denied.
    Connection(&'a Principal),
}

impl TenantPolicy {
    /// Decides a request to list, browse, purge or replay. A bridge is denied all of them.
    pub fn decide_inspection(&self, who: &Principal, inspection: Inspection<'_>) -> Decision {
        let single = |action, destination: Destination<'_>| match destination.members().eq([destination]) {
            true if !destination.is_wildcard() => self.decide(who, action, destination),
            _ => Decision(Reason::NotOneName),
        };
        match inspection {
            _ if who.role() == Role::Bridge => Decision(Reason::BridgeInspects),
            Inspection::List(destination) | Inspection::Peek(destination) => single(Action::Read, destination),
            Inspection::Purge(destination) => single(Action::Delete, destination),
            Inspection::Replay { from, to } => {
                let owner = self.owner(from.name);
                let stays = owner.is_some() && owner == self.owner(to.name) && to.kind != Kind::Temporary;
                match single(Action::Delete, from) {
                    denied if !denied.is_allowed() => denied,
                    _ if !from.is_dead_letter_queue() => Decision(Reason::NotDeadLetters),
                    _ if !stays => Decision(Reason::ReplayElsewhere),
                    _ => single(Action::Write, to),
                }
            }
            Inspection::Connections | Inspection::Connection(_) => Decision(match (who.client(), inspection) {
                (None, _) if who.role() == Role::Local => Reason::Local,
                (None, _) => Reason::Superuser,
                (Some(me), _) if who.holds_ticket() || !self.reads_whole_subtree(me) => Reason::HiddenConnections,
                (Some(me), Inspection::Connection(other))
                    if other.identity().is_none_or(|other| other.tenant.as_str() != me.tenant) =>
                {
                    Reason::HiddenConnections
                }
                (Some(_), _) => Reason::OwnSubtree,
            }),
        }
    }
}
