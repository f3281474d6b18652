//! Requests to look inside a broker, and the JSON rows that answer them.

use tenantry_core::policy::{
    Action, ConnectionRow, Destination, Inspection, InspectionRequest, Moved, Principal, QueueRow,
};
use tenantry_core::{ErrorKind, Result};

use crate::handles::{Held, Maybe};
use crate::policy::{Policy, Verdict, answer};

java_objects! {
    "InspectionRequest" struct Request { kind: String, queue: Option<String> }
}

fn json(encoded: serde_json::Result<String>) -> Result<String> {
    encoded.map_err(|error| ErrorKind::Internal.because(format!("cannot encode a row: {error}")))
}

fn count(number: i64) -> u64 {
    number.try_into().unwrap_or(0)
}

natives! {
    "inspectionRequest" fn request(topic: String) -> Option<Request> {
        Ok(InspectionRequest::parse(Destination::topic(&topic))?.map(|request| {
            let (kind, queue) = match request {
                InspectionRequest::Queues => ("QUEUES", None),
                InspectionRequest::Connections => ("CONNECTIONS", None),
                InspectionRequest::Purge(queue) => ("PURGE", Some(queue)),
                InspectionRequest::Replay(queue) => ("REPLAY", Some(queue)),
            };
            Request { kind: kind.into(), queue: queue.map(String::from) }
        }))
    }

    "decideList" fn decide_list(policy: Held<Policy>, who: Held<Principal>, queue: String) -> Verdict {
        let decision = policy.current().decide_inspection(&who, Inspection::List(Destination::queue(&queue)));
        Ok(answer(decision, &who, Action::Read, &queue))
    }

    "decidePurge" fn decide_purge(policy: Held<Policy>, who: Held<Principal>, queue: String) -> Verdict {
        let decision = policy.current().decide_inspection(&who, Inspection::Purge(Destination::queue(&queue)));
        Ok(answer(decision, &who, Action::Delete, &queue))
    }

    "decideReplay" fn decide_replay(policy: Held<Policy>, who: Held<Principal>, queue: String, to: Option<String>) -> Verdict {
        let (policy, from) = (policy.current(), Destination::queue(&queue));
        let decision = match &to {
            Some(to) => policy.decide_inspection(&who, Inspection::Replay { from, to: Destination::parse(to) }),
            None if from.is_dead_letter_queue() => policy.decide_inspection(&who, Inspection::Purge(from)),
            // The core denies this whatever the target, and gives the reason.
            None => policy.decide_inspection(&who, Inspection::Replay { from, to: from }),
        };
        Ok(answer(decision, &who, Action::Write, &queue))
    }

    "decideConnections" fn decide_connections(policy: Held<Policy>, who: Held<Principal>, other: Maybe<Principal>) -> Verdict {
        let inspection = other.0.as_deref().map_or(Inspection::Connections, Inspection::Connection);
        let what = InspectionRequest::Connections.to_string();
        Ok(answer(policy.current().decide_inspection(&who, inspection), &who, Action::Read, &what))
    }

    "queueRow" fn queue_row(name: String, messages: i64, bytes: i64, consumers: i64) -> String {
        json(serde_json::to_string(&QueueRow { name, messages: count(messages), bytes: count(bytes), consumers: count(consumers) }))
    }

    "connectionRow" fn connection_row(identity: String, address: String, client_id: Option<String>, subscriptions: i64) -> String {
        json(serde_json::to_string(&ConnectionRow { identity, address, client_id, subscriptions: count(subscriptions) }))
    }

    "movedRow" fn moved_row(messages: i64, left: i64, reason: Option<String>) -> String {
        json(serde_json::to_string(&Moved { messages: count(messages), left: count(left), reason }))
    }
}
