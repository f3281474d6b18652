//! Settings, admission and decisions. Enumerations cross as the ordinals of their Java twins.

use std::sync::Arc;

use tenantry_core::policy::{
    Action, AdvisorySubject, Creator, Decision, Destination, Kind, Mode, Operation, Principal, Settings, TenantPolicy,
};
use tenantry_core::{ErrorKind, Result};
use tenantry_node::{Node, now};

use crate::convert::Bytes;
use crate::handles::{Held, Maybe};

/// Settings, under whichever bundle is current.
enum Policy {
    Following(Arc<Settings>, Held<Node>),
    Fixed(TenantPolicy),
}

impl Policy {
    fn current(&self) -> TenantPolicy {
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

/// Whether it is allowed, the reason, and the line for the log.
fn answer(decision: Decision, who: &Principal, action: Action, what: &str) -> Vec<String> {
    vec![decision.is_allowed().to_string(), decision.reason().to_string(), decision.line(who, action, what)]
}

natives! {
    "resemblesSetting" fn resembles_setting(name: String) -> bool {
        Ok(Settings::resembles(&name))
    }

    "settingsNew" fn settings_new(names: Vec<String>, values: Vec<String>) -> Held<Settings> {
        Settings::new(names.iter().map(String::as_str).zip(values.iter().map(String::as_str))).map(Held::new)
    }

    "settingsRead" fn settings_read(settings: Held<Settings>) -> Vec<String> {
        let mode = match settings.mode() {
            Mode::Enforce => "ENFORCE",
            Mode::Audit => "AUDIT",
            Mode::Off => "OFF",
        };
        let switches = [settings.log_allow(), settings.require_client_auth(), settings.regional_ca()];
        let limits = settings.limits();
        let limits = [limits.connections, limits.subscriptions, limits.destinations, limits.bytes, limits.rate];
        let mut values = vec![mode.to_owned()];
        values.extend(switches.map(|on| on.to_string()));
        values.extend(limits.map(|limit| limit.unwrap_or(0).to_string()));
        values.extend(settings.warnings().into_iter().map(String::from));
        Ok(values)
    }

    "policyNew" fn policy_new(settings: Held<Settings>, node: Maybe<Node>) -> Held<Policy> {
        let settings = Arc::new(Settings::clone(&settings));
        Ok(Held::new(match node.0 {
            Some(node) => Policy::Following(settings, node),
            None => Policy::Fixed(TenantPolicy::without_bundle(settings)?),
        }))
    }

    "admit" fn admit(policy: Held<Policy>, chain: Vec<Bytes>) -> Held<Principal> {
        policy.current().admit(&chain, now()).map(Held::new)
    }

    "admitAsserted" fn admit_asserted(policy: Held<Policy>, user: String, password: String) -> Held<Principal> {
        policy.current().admit_asserted(&user, &password).map(Held::new)
    }

    "admitLocal" fn admit_local() -> Held<Principal> {
        Ok(Held::new(Principal::local()))
    }

    "principalRead" fn principal_read(who: Held<Principal>) -> Vec<String> {
        let not_after = who.not_after().map_or(i64::MAX, u64::cast_signed);
        Ok(vec![who.role().to_string(), who.to_string(), not_after.to_string()])
    }

    "recheck" fn recheck(policy: Held<Policy>, who: Held<Principal>) -> () {
        policy.current().recheck(&who, now())
    }

    "scopeClientId" fn scope_client_id(who: Held<Principal>, id: String) -> String {
        who.scope_client_id(&id)
    }

    "decide" fn decide(policy: Held<Policy>, who: Held<Principal>, wanted: i32, uri: String) -> Vec<String> {
        let (action, destination) = (action(wanted)?, Destination::parse(&uri));
        Ok(answer(policy.current().decide(&who, action, destination), &who, action, destination.name))
    }

    "decideTemporary" fn decide_temporary(
        policy: Held<Policy>,
        who: Held<Principal>,
        wanted: i32,
        name: String,
        own: bool,
        creator: Maybe<Principal>,
    ) -> Vec<String> {
        let other = creator.0.as_deref().map_or(Creator::Unknown, Creator::Other);
        let (action, creator) = (action(wanted)?, if own { Creator::ThisConnection } else { other });
        Ok(answer(policy.current().decide_named_temporary(&who, action, &name, creator), &who, action, &name))
    }

    "decideOperation" fn decide_operation(
        policy: Held<Policy>,
        who: Held<Principal>,
        operation: i32,
        what: String,
    ) -> Vec<String> {
        let operations = [Operation::ActAsBroker, Operation::UseForeignId, Operation::Xa, Operation::ScheduleRepeats];
        Ok(answer(policy.current().decide_operation(&who, nth(&operations, operation)?), &who, Action::Write, &what))
    }

    "decideImport" fn decide_import(
        policy: Held<Policy>,
        who: Held<Principal>,
        uri: String,
        stamp: Option<String>,
    ) -> Vec<String> {
        let destination = Destination::parse(&uri);
        let decision = policy.current().decide_import(&who, destination, stamp.as_deref());
        Ok(answer(decision, &who, Action::Write, destination.name))
    }

    "narrowDemand" fn narrow_demand(policy: Held<Policy>, who: Held<Principal>, uri: String) -> Vec<String> {
        Ok(policy.current().narrow_demand(&who, Destination::parse(&uri)))
    }

    "maySeeClient" fn may_see_client(policy: Held<Policy>, who: Held<Principal>, client: Held<Principal>) -> bool {
        Ok(policy.current().may_see(&who, AdvisorySubject::Client(&client)))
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
}
