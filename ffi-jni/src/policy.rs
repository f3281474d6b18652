//! Admission and decisions. Java passes an enumeration as its ordinal, and receives one as its name.

use std::sync::Arc;

use tenantry_core::policy::{
    Action, AdvisorySubject, CopyKind, Creator, Decision, Destination, Kind, Operation, Principal, Quota, Settings,
    TenantPolicy,
};
use tenantry_core::{ErrorKind, Result};
use tenantry_node::{Node, now};

use crate::convert::Bytes;
use crate::handles::{Held, Maybe};

/// Settings, under whichever bundle is current.
pub(crate) enum Policy {
    Following(Arc<Settings>, Held<Node>),
    Fixed(TenantPolicy),
}

impl Policy {
    pub(crate) fn current(&self) -> TenantPolicy {
        match self {
            Self::Following(settings, node) => TenantPolicy::new(settings.clone(), node.snapshot().bundle.clone()),
            Self::Fixed(policy) => policy.clone(),
        }
    }
}

fn nth<T: Copy>(choices: &[T], ordinal: i32) -> Result<T> {
    let choice = usize::try_from(ordinal).ok().and_then(|index| choices.get(index));
    choice.copied().ok_or_else(|| ErrorKind::Internal.because("the jar and its native library do not match"))
}

pub(crate) fn action(ordinal: i32) -> Result<Action> {
    nth(&[Action::Read, Action::Write, Action::Create, Action::Delete], ordinal)
}

fn destination(topic: bool, name: &str) -> Destination<'_> {
    Destination { kind: if topic { Kind::Topic } else { Kind::Queue }, name }
}

java_objects! {
    "Verdict" struct Verdict { allowed: bool, reason: String, line: String }
    "RelayedStamp" struct RelayedStamp { tenant: String, keeps_sender: bool }
    "Principal" struct Admitted {
        handle: Held<Principal>,
        role: String,
        identity: String,
        tenant: Option<String>,
        not_after: i64,
        holds_ticket: bool,
        has_own_client_ids: bool,
    }
}

pub(crate) fn answer(decision: Decision, who: &Principal, action: Action, what: &str) -> Verdict {
    let reason = decision.reason().to_string();
    Verdict { allowed: decision.is_allowed(), reason, line: decision.line(who, action, what) }
}

/// Who made a temporary destination: the asking connection, another one, or nobody known.
pub(crate) fn creator(own: bool, other: &Maybe<Principal>) -> Creator<'_> {
    if own { Creator::ThisConnection } else { other.0.as_deref().map_or(Creator::Unknown, Creator::Other) }
}

pub(crate) fn admitted(who: Principal) -> Admitted {
    Admitted {
        role: who.role().to_string(),
        identity: who.to_string(),
        tenant: who.identity().map(|identity| identity.tenant.to_string()),
        not_after: who.not_after().map_or(i64::MAX, u64::cast_signed),
        holds_ticket: who.holds_ticket(),
        has_own_client_ids: who.has_own_client_ids(),
        handle: Held::new(who),
    }
}

natives! {
    "policyNew" fn policy_new(settings: Held<Settings>, node: Maybe<Node>) -> Held<Policy> {
        let settings = Arc::new(Settings::clone(&settings));
        Ok(Held::new(match node.0 {
            Some(node) => Policy::Following(settings, node),
            None => Policy::Fixed(TenantPolicy::without_bundle(settings)?),
        }))
    }

    "admit" fn admit(policy: Held<Policy>, chain: Vec<Bytes>) -> Admitted {
        policy.current().admit(&chain, now()).map(admitted)
    }

    "admitAsserted" fn admit_asserted(policy: Held<Policy>, user: String, password: String) -> Admitted {
        policy.current().admit_asserted(&user, &password).map(admitted)
    }

    "isTicket" fn is_ticket(text: String) -> bool {
        Ok(tenantry_core::ticket::is_ticket(&text))
    }

    "admitTicket" fn admit_ticket(policy: Held<Policy>, ticket: String, listener_takes_tickets: bool) -> Admitted {
        policy.current().admit_ticket(&ticket, listener_takes_tickets, now()).map(admitted)
    }

    "admitLocal" fn admit_local() -> Admitted {
        Ok(admitted(Principal::local()))
    }

    "quotaBinds" fn quota_binds(who: Held<Principal>, quota: i32) -> bool {
        Ok(nth(&Quota::ALL, quota)?.binds(who.role()))
    }

    "recheck" fn recheck(policy: Held<Policy>, who: Held<Principal>) -> () {
        policy.current().recheck(&who, now())
    }

    "scopeClientId" fn scope_client_id(who: Held<Principal>, id: String) -> String {
        who.scope_client_id(&id)
    }

    "decide" fn decide(policy: Held<Policy>, who: Held<Principal>, wanted: i32, uri: String) -> Verdict {
        let (action, destination) = (action(wanted)?, Destination::parse(&uri));
        Ok(answer(policy.current().decide(&who, action, destination), &who, action, destination.name))
    }

    "decideTemporary" fn decide_temporary(
        policy: Held<Policy>,
        who: Held<Principal>,
        wanted: i32,
        name: String,
        own: bool,
        made_by: Maybe<Principal>,
    ) -> Verdict {
        let (action, creator) = (action(wanted)?, creator(own, &made_by));
        Ok(answer(policy.current().decide_named_temporary(&who, action, &name, creator), &who, action, &name))
    }

    "decideOperation" fn decide_operation(
        policy: Held<Policy>,
        who: Held<Principal>,
        operation: i32,
        what: String,
    ) -> Verdict {
        let operations = [Operation::ActAsBroker, Operation::UseForeignId, Operation::Xa, Operation::ScheduleRepeats];
        Ok(answer(policy.current().decide_operation(&who, nth(&operations, operation)?), &who, Action::Write, &what))
    }

    "decideImport" fn decide_import(
        policy: Held<Policy>,
        who: Held<Principal>,
        uri: String,
        stamp: Option<String>,
    ) -> Verdict {
        let destination = Destination::parse(&uri);
        let decision = policy.current().decide_import(&who, destination, stamp.as_deref());
        Ok(answer(decision, &who, Action::Write, destination.name))
    }

    "relayedStamp" fn relayed_stamp(
        policy: Held<Policy>,
        who: Held<Principal>,
        name: String,
        claimed_tenant: Option<String>,
    ) -> RelayedStamp {
        let policy = policy.current();
        // Java remembers the answer for all of the bridge's senders, so the question names none of them.
        let stamp = policy.relayed_stamp(&who, &name, claimed_tenant.as_deref(), Some(""));
        Ok(RelayedStamp { tenant: stamp.tenant.to_owned(), keeps_sender: stamp.sender.is_some() })
    }

    "decideCopy" fn decide_copy(policy: Held<Policy>, from: String, to: String, kind: i32, what: String) -> Verdict {
        let decision = policy.current().decide_copy(&from, &to, nth(&[CopyKind::VirtualTopic, CopyKind::Forward], kind)?);
        Ok(answer(decision, &Principal::local(), Action::Write, &what))
    }

    "virtualTopicQueues" fn virtual_topic_queues(topic: String) -> Option<String> {
        Ok(Destination::topic(&topic).virtual_topic_queues())
    }

    "narrowDemand" fn narrow_demand(policy: Held<Policy>, who: Held<Principal>, uri: String) -> Vec<String> {
        Ok(policy.current().narrow_demand(&who, Destination::parse(&uri)))
    }

    "maySeeClient" fn may_see_client(policy: Held<Policy>, who: Held<Principal>, client: Held<Principal>) -> bool {
        Ok(policy.current().may_see(&who, AdvisorySubject::Client(&client)))
    }

    "maySeeTemporary" fn may_see_temporary(policy: Held<Policy>, who: Held<Principal>, made_by: Held<Principal>) -> bool {
        Ok(policy.current().may_see(&who, AdvisorySubject::Temporary(&made_by)))
    }

    "maySeeDestination" fn may_see_destination(
        policy: Held<Policy>,
        who: Held<Principal>,
        topic: bool,
        name: String,
        message: bool,
    ) -> bool {
        let subject = if message { AdvisorySubject::Message } else { AdvisorySubject::Destination };
        Ok(policy.current().may_see(&who, subject(destination(topic, &name))))
    }

    "owner" fn owner(policy: Held<Policy>, name: String) -> Option<String> {
        Ok(policy.current().owner(&name).map(String::from))
    }

    "stamp" fn stamp(policy: Held<Policy>, who: Held<Principal>, name: String) -> String {
        Ok(policy.current().stamp(&who, &name).to_owned())
    }

    "skipsQueue" fn skips_queue(who: Held<Principal>, pattern: String, queue: String) -> bool {
        Ok(Destination::queue(&pattern).skips(Destination::queue(&queue), who.role()))
    }

    "deadLetterQueue" fn dead_letter_queue(policy: Held<Policy>, name: String) -> Option<String> {
        Ok(policy.current().dead_letter_queue(&name))
    }

    "temporaryDeadLetterQueue" fn temporary_dead_letter_queue(policy: Held<Policy>, tenant: String) -> Option<String> {
        Ok(policy.current().temporary_dead_letter_queue(&tenant))
    }

    "handBackQueue" fn hand_back_queue(policy: Held<Policy>, name: String) -> Option<String> {
        Ok(policy.current().hand_back_queue(&name))
    }
}
