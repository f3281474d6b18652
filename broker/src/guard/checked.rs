//! The checks on destinations, and the values that prove them. Nothing outside this file can make one.

use std::ops::Deref;
use std::sync::Arc;

use tenantry_core::policy::{
    Action, Creator, Decision, Destination, Inspection, InspectionRequest, LINK_NAME_PREFIX, NO_REPLY_ACROSS_BRIDGE,
    Operation, Principal, QUARANTINE, Quarantined, Reason, TenantPolicy, properties,
};
use tenantry_core::{Error, ErrorKind, Result};
use tenantry_node::audit;
use tenantry_node::now_millis;

use super::{Caller, Guard};
use crate::address::{Address, Kind};
use crate::message::{Content, Envelope, Message, MessageId, Properties, RETAINED, SCHEDULED};

/// A destination or a pattern that the client may subscribe to.
#[derive(Clone, Debug)]
pub(crate) struct Readable(Address);

/// A destination that the client may delete.
pub(crate) struct Deletable(Address);

/// A destination that the client may name for replies.
pub(crate) struct ReplyTo(Address);

/// A destination that the client may send to, with the stamps that its messages get there.
#[derive(Clone)]
pub(crate) struct Writable {
    envelope: Arc<Envelope>,
    /// Says which properties a message keeps.
    keeps: fn(&str) -> bool,
    /// The revision of the policy that allowed it.
    revision: u64,
    /// Whether it was allowed only as the answer to a guest, which is decided for each message.
    is_reply: bool,
}

/// A message that has been checked and stamped, and the revision of the policy that allowed it.
#[derive(Clone)]
pub(crate) struct Outgoing(Arc<Message>, u64);

/// What a bridge says of a message.
pub(crate) struct Import<'a> {
    /// The destination, or else the text that stood for it and why that cannot be used.
    pub(crate) destination: Result<Address, (String, Error)>,
    pub(crate) reply_to: Option<ReplyTo>,
    pub(crate) tenant: Option<&'a str>,
    pub(crate) sender: Option<&'a str>,
}

macro_rules! proves {
    ($($proof:ident: $value:ty),*) => {$(
        impl Deref for $proof {
            type Target = $value;

            fn deref(&self) -> &$value {
                &self.0
            }
        }
    )*};
}

proves!(Readable: Address, Deletable: Address, ReplyTo: Address, Outgoing: Arc<Message>);

fn kept_from_clients(property: &str) -> bool {
    !properties::is_reserved(property) && property != RETAINED
}

fn kept_from_bridges(property: &str) -> bool {
    // A schedule is carried out where the message enters the mesh.
    (kept_from_clients(property) || properties::crosses_bridges(property)) && !property.starts_with(SCHEDULED)
}

impl Writable {
    #[inline(always)]
    pub(crate) fn message(self, sequence: u64, reply_to: Option<&ReplyTo>, mut content: Content) -> Outgoing {
        content.properties.retain(self.keeps);
        Outgoing(Message::new(self.envelope, sequence, reply_to.map(|it| it.0.clone()), content).into(), self.revision)
    }

    pub(crate) fn holds_under(&self, revision: u64) -> bool {
        self.revision == revision && !self.is_reply
    }
}

impl ReplyTo {
    /// Puts the temporary destination `home` of this broker in place of its link name, if that name was allowed.
    pub(crate) fn at_home(self, home: Option<Address>) -> Self {
        home.filter(|_| self.0.kind.is_temporary()).map_or(self, Self)
    }
}

impl Outgoing {
    pub(crate) fn revision(&self) -> u64 {
        self.1
    }
}

fn decide(policy: &TenantPolicy, who: &Principal, action: Action, address: &Address, creator: Creator<'_>) -> Decision {
    match address.kind.is_temporary() {
        true if address.name.starts_with(LINK_NAME_PREFIX) => {
            policy.decide_named_temporary(who, action, &address.name, creator)
        }
        true => policy.decide_temporary(who, action, creator),
        false => policy.decide(who, action, address.for_policy()),
    }
}

impl From<Outgoing> for Arc<Message> {
    fn from(checked: Outgoing) -> Self {
        checked.0
    }
}

impl Guard {
    fn check(&self, caller: &Caller, action: Action, address: &Address, creator: Creator<'_>) -> Result<()> {
        let (policy, stored) = (self.trust.policy(), self.as_enforced(caller, action, address));
        self.judge(caller, action, &stored, |who| decide(&policy, who, action, &stored, creator))?;
        if action == Action::Read { Ok(()) } else { check_single(address) }
    }

    pub(crate) fn check_read(&self, caller: &Caller, address: Address, creator: Creator<'_>) -> Result<Readable> {
        self.check(caller, Action::Read, &address, creator)?;
        if address.for_policy().is_advisory() {
            let message = "this broker publishes no advisories; watch its metrics and its audit log instead";
            return Err(ErrorKind::InvalidArgument.because(message));
        }
        Ok(Readable(address))
    }

    /// Checks a pattern that the broker itself collects, because its settings list it.
    pub(crate) fn check_configured(&self, pattern: Address) -> Result<Readable> {
        let broker = Principal::local();
        let decision = self.trust.policy().decide(&broker, Action::Read, pattern.for_policy());
        if !decision.is_allowed() {
            return Err(ErrorKind::Denied.because(decision.line(&broker, Action::Read, &pattern.name)));
        }
        Ok(Readable(pattern))
    }

    pub(crate) fn check_delete(&self, caller: &Caller, address: Address, creator: Creator<'_>) -> Result<Deletable> {
        self.check(caller, Action::Delete, &address, creator).map(|()| Deletable(address))
    }

    /// Checks a destination that a client makes under a name of its own choice.
    pub(crate) fn check_create(&self, caller: &Caller, address: &Address) -> Result<()> {
        if !address.kind.is_temporary() {
            return self.check(caller, Action::Create, address, Creator::Unknown);
        }
        let policy = self.trust.policy();
        let decide =
            |who: &_| policy.decide_named_temporary(who, Action::Create, &address.name, Creator::ThisConnection);
        self.judge(caller, Action::Create, address, decide).and_then(|_| check_single(address))
    }

    pub(crate) fn check_operation(&self, caller: &Caller, operation: Operation, subject: &Address) -> Result<()> {
        self.judge(caller, Action::Write, subject, |who| self.trust.policy().decide_operation(who, operation)).map(drop)
    }

    /// Checks the properties that ask for a later delivery. A message may be delayed, and never repeats.
    pub(crate) fn check_schedule(&self, caller: &Caller, to: &Writable, properties: &Properties) -> Result<()> {
        for (name, value) in properties.iter() {
            let Some(part) = name.strip_prefix(SCHEDULED).filter(|_| !value.to_text().trim().is_empty()) else {
                continue;
            };
            if part == "CRON" || part == "REPEAT" && value.as_integer() != Some(0) {
                self.check_operation(caller, Operation::ScheduleRepeats, &to.envelope.destination)?;
                let message = format!("this broker repeats no scheduled message; leave out {name}, or use ActiveMQ");
                return Err(ErrorKind::InvalidArgument.because(message));
            }
            if matches!(part, "DELAY" | "PERIOD") && value.as_integer().is_none() {
                return Err(
                    ErrorKind::InvalidArgument.because(format!("{name} must be a whole number of milliseconds"))
                );
            }
        }
        Ok(())
    }

    /// Checks a request for a list, and gives the test of each row.
    pub(crate) fn check_listing<'a>(
        &self,
        caller: &'a Caller,
        request: InspectionRequest<'_>,
    ) -> Result<impl Fn(Inspection<'_>) -> bool + 'a> {
        let (who, policy) = (inspector(caller)?, self.trust.policy());
        if request == InspectionRequest::Connections || caller.is_bridge() {
            let topic = Address::new(Kind::Topic, &request.to_string());
            self.require(caller, &topic, Action::Read, policy.decide_inspection(who, Inspection::Connections))?;
        }
        Ok(move |row: Inspection<'_>| policy.decide_inspection(who, row).is_allowed())
    }

    /// Checks a request that empties the queue `name`, and records it in the audit log.
    pub(crate) fn check_purge(&self, caller: &Caller, request: InspectionRequest<'_>, name: &str) -> Result<Deletable> {
        let queue = self.naming(caller).resolve(Address::queue(name));
        let decision = self.trust.policy().decide_inspection(inspector(caller)?, Inspection::Purge(queue.for_policy()));
        self.require(caller, &queue, Action::Delete, decision)?;
        let what = if matches!(request, InspectionRequest::Purge(_)) { "queue purge" } else { "queue replay" };
        self.audit.record_count(
            caller.event(audit::Kind::Allowed).action(Action::Delete).destination(&queue).reason(what),
            1,
        );
        Ok(Deletable(queue))
    }

    /// Fails if a request to list, purge or replay is denied, even in audit mode or with security off. Those modes
    /// protect existing clients, and no client from before Tenantry makes such a request.
    fn require(&self, caller: &Caller, subject: &Address, action: Action, decision: Decision) -> Result<()> {
        if decision.is_allowed() {
            return Ok(());
        }
        self.judge(caller, action, subject, |_| decision)?;
        Err(ErrorKind::Denied.because(decision.line(inspector(caller)?, action, &subject.name)))
    }

    /// Checks that a dead letter may go back to where it was sent, and gives it as it was then, under a new id.
    pub(crate) fn check_replay(
        &self,
        caller: &Caller,
        from: &Deletable,
        letter: &Message,
        id: MessageId,
    ) -> Result<Outgoing> {
        let unknown = || {
            ErrorKind::InvalidArgument
                .because("the message was sent to this queue itself, so it has nowhere to go back to")
        };
        let to = Destination::parse(letter.properties.header(properties::ORIGINAL_DESTINATION).ok_or_else(unknown)?);
        let (who, policy) = (inspector(caller)?, self.trust.policy());
        let decision = policy.decide_inspection(who, Inspection::Replay { from: from.for_policy(), to });
        if !decision.is_allowed() {
            return Err(ErrorKind::Denied.because(decision.line(who, Action::Write, to.name)));
        }
        let destination =
            Address::new(if to == Destination::topic(to.name) { Kind::Topic } else { Kind::Queue }, to.name);
        let envelope = Envelope { destination, producer: id.producer, ..Envelope::clone(&letter.envelope) }.into();
        let (sequence, received) = (id.sequence, now_millis());
        let mut message = Message { envelope, sequence, received, sender_id: None, ..letter.clone() };
        message.properties.retain(kept_from_clients);
        Ok(Outgoing(message.into(), caller.revision(policy.revision())))
    }

    /// Checks the destination of a message again, because the policy has changed since it was checked.
    pub(crate) fn check_again(&self, caller: &Caller, message: &Outgoing) -> Result<()> {
        let (to, policy) =
            (&self.as_enforced(caller, Action::Write, &message.envelope.destination), self.trust.policy());
        if to.kind.is_temporary() || caller.is_bridge() && &*to.name == QUARANTINE {
            return Ok(());
        }
        let decide =
            |who: &Principal| self.or_reply(&policy, policy.decide(who, Action::Write, to.for_policy()), who, to);
        self.judge(caller, Action::Write, to, decide).map(drop)
    }

    /// Checks that the caller may send to `destination`. While policy is not enforced, the result neither stamps its
    /// messages nor removes their reserved properties.
    pub(crate) fn check_write(
        &self,
        caller: &Caller,
        producer: u64,
        destination: Address,
        creator: Creator<'_>,
    ) -> Result<Writable> {
        let (policy, stored) = (self.trust.policy(), self.as_enforced(caller, Action::Write, &destination));
        let reason = self.judge(caller, Action::Write, &stored, |who| {
            self.or_reply(&policy, decide(&policy, who, Action::Write, &stored, creator), who, &stored)
        })?;
        check_single(&destination)?;
        let (revision, is_reply) = (caller.revision(policy.revision()), reason == Some(Reason::Reply));
        let Some(who) = caller.principal.as_deref().filter(|_| self.enforces()) else {
            let envelope = Envelope { destination, producer, sender: None, stamp: None };
            return Ok(Writable { envelope: envelope.into(), keeps: |name| name != RETAINED, revision, is_reply });
        };
        // A temporary destination's name says nothing of its tenant, which is its creator's.
        let owner = if let Creator::Other(creator) = creator { creator } else { who };
        let name = if destination.kind.is_temporary() { "" } else { &destination.name };
        let stamp = Some(destination.link_name().map_or(policy.stamp(owner, name).into(), |it| it.tenant().into()));
        let envelope = Envelope { destination, producer, sender: Some(caller.label.clone()), stamp };
        Ok(Writable { envelope: envelope.into(), keeps: kept_from_clients, revision, is_reply })
    }

    /// A bridge's message is not refused for its `reply-to`. That is replaced instead, so that the reply is refused.
    pub(crate) fn check_reply_to(&self, caller: &Caller, address: Address, creator: Creator<'_>) -> Result<ReplyTo> {
        if caller.is_bridge() && &*address.name == NO_REPLY_ACROSS_BRIDGE {
            return Ok(ReplyTo(address));
        }
        match self.check(caller, Action::Write, &address, creator) {
            Ok(()) => Ok(ReplyTo(address)),
            Err(_) if caller.is_bridge() => Ok(ReplyTo(Address::queue(NO_REPLY_ACROSS_BRIDGE))),
            Err(why) => Err(why.context("reply-to")),
        }
    }

    /// Checks a message that a bridge brings. One that may not go to its destination goes to quarantine.
    ///
    /// `home` is the temporary destination of this broker that the message names by its link name, if it does.
    pub(crate) fn check_import(
        &self,
        bridge: &Caller,
        id: MessageId,
        import: Import<'_>,
        home: Option<Address>,
        content: Content,
    ) -> Outgoing {
        let Import { destination, reply_to, tenant, sender } = import;
        let policy = self.trust.policy();
        let allowed = destination.and_then(|to| {
            let judged =
                self.judge(bridge, Action::Write, &to, |who| policy.decide_import(who, to.for_policy(), tenant));
            judged.and_then(|_| check_single(&to)).map_err(|why| (to.to_string(), why)).map(|()| to)
        });
        let destination = match allowed {
            Ok(destination) => home.unwrap_or(destination),
            Err((destination, why)) => {
                let (destination, reason) = (&destination, &why.to_string());
                let notes = Quarantined { destination, claimed_tenant: tenant, bridge: &bridge.label, reason };
                return quarantine(id, notes, content);
            }
        };
        let (stamp, sender) = match bridge.principal.as_deref().filter(|_| self.enforces()) {
            Some(who) => {
                let stamp = policy.relayed_stamp(who, &destination.name, tenant, sender);
                (Some(stamp.tenant.into()), stamp.sender.map(Into::into))
            }
            None => (tenant.map(Into::into), sender.map(Into::into)),
        };
        let envelope = Envelope { destination, producer: id.producer, sender, stamp }.into();
        Writable { envelope, keeps: kept_from_bridges, revision: bridge.revision(policy.revision()), is_reply: false }
            .message(id.sequence, reply_to.as_ref(), content)
    }
}

fn inspector(caller: &Caller) -> Result<&Principal> {
    let anonymous = || ErrorKind::Denied.because("looking inside the broker needs an identity that it trusts");
    caller.principal.as_deref().ok_or_else(anonymous)
}

fn check_single(address: &Address) -> Result<()> {
    if address.is_wildcard() {
        return Err(ErrorKind::InvalidArgument.because("wildcards only read; send to a full name"));
    }
    Ok(())
}

fn quarantine(id: MessageId, notes: Quarantined<'_>, mut content: Content) -> Outgoing {
    let written = notes.properties();
    let mut written: Vec<_> = written.iter().map(|(name, value)| (*name, value.as_str())).collect();
    let destination = written.iter().find(|(name, _)| *name == properties::QUARANTINE_DESTINATION).copied();
    written.extend(destination.map(|(_, destination)| (properties::ORIGINAL_DESTINATION, destination)));
    // A `reply-to` that is no single destination travels as a property, and must go too.
    content.properties.retain(|name| kept_from_bridges(name) && !properties::is_stomp_header(name));
    let content = Content { persistent: true, expires: 0, properties: content.properties.with(&written), ..content };
    let (destination, sender) = (Address::queue(QUARANTINE), Some(notes.bridge.into()));
    let envelope = Envelope { destination, producer: id.producer, sender, stamp: None };
    Outgoing(Message::new(envelope.into(), id.sequence, None, content).into(), u64::MAX)
}

/// The engine's own tests run with no guard.
#[cfg(test)]
mod unchecked {
    use super::*;

    impl From<Address> for Readable {
        fn from(address: Address) -> Self {
            Self(address)
        }
    }

    impl From<Message> for Outgoing {
        fn from(message: Message) -> Self {
            Self(message.into(), u64::MAX)
        }
    }
}
