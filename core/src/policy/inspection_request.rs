//! How a client asks a broker about its contents, and the rows of the answer.
//!
//! A STOMP client subscribes to the topic `ActiveMQ.Tenantry.<request>`. No such topic exists, so the question uses
//! none of the tenant's limits. The broker answers with messages that each hold a JSON array of rows, and ends with an
//! empty array.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Destination, Kind};
use crate::text::Quoted;
use crate::{ErrorKind, Result};

pub(super) const PREFIX: &str = "ActiveMQ.Tenantry.";

/// A request to list a broker's queues or connections, or to purge or replay a queue.
/// [`decide_inspection`](super::TenantPolicy::decide_inspection) decides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InspectionRequest<'a> {
    /// The queues that the client may read, as [`QueueRow`]s in the order of their names.
    Queues,
    /// The connections that the client may see, as [`ConnectionRow`]s.
    Connections,
    /// Drop the waiting messages of this queue. The answer is one [`Moved`].
    Purge(&'a str),
    /// Send the dead letters in this queue back to where they were sent. The answer is one [`Moved`].
    Replay(&'a str),
}

impl<'a> InspectionRequest<'a> {
    /// The request that a subscription to `topic` makes, or `None` for an ordinary subscription.
    pub fn parse(topic: Destination<'a>) -> Result<Option<Self>> {
        let Some(request) = topic.name.strip_prefix(PREFIX).filter(|_| topic.kind == Kind::Topic) else {
            return Ok(None);
        };
        Ok(Some(match request.split_once('.').unwrap_or((request, "")) {
            ("queues", "") => Self::Queues,
            ("connections", "") => Self::Connections,
            ("purge", queue) if !queue.is_empty() => Self::Purge(queue),
            ("replay", queue) if !queue.is_empty() => Self::Replay(queue),
            _ => {
                let message = format!("this broker does not know the request {}; upgrade it", Quoted(request));
                return Err(ErrorKind::UnsupportedVersion.because(message));
            }
        }))
    }
}

/// It prints as the name of its topic.
impl fmt::Display for InspectionRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queues => write!(f, "{PREFIX}queues"),
            Self::Connections => write!(f, "{PREFIX}connections"),
            Self::Purge(queue) => write!(f, "{PREFIX}purge.{queue}"),
            Self::Replay(queue) => write!(f, "{PREFIX}replay.{queue}"),
        }
    }
}

/// One queue. Temporary queues and those of durable subscriptions are not listed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueRow {
    /// The stored name.
    pub name: String,
    /// The messages that wait or are unacknowledged.
    pub messages: u64,
    /// Their bytes, as the broker counts them against the tenant.
    pub bytes: u64,
    /// The subscriptions that read it.
    pub consumers: u64,
}

/// One connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectionRow {
    /// `tenant|region|agent`.
    pub identity: String,
    /// The client's IP address and port.
    pub address: String,
    /// The client id as the client gave it, if it gave one.
    pub client_id: Option<String>,
    /// Its open subscriptions.
    pub subscriptions: u64,
}

/// What a purge or a replay did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moved {
    /// The messages that were dropped, or sent back.
    pub messages: u64,
    /// The dead letters that stay where they are, because they may not or cannot go back.
    pub left: u64,
    /// Why the first of those stays.
    pub reason: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::InspectionRequest::*;
    use super::*;

    #[test]
    fn a_request_is_read_back_from_its_topic() {
        for request in [Queues, Connections, Purge("T.acme.a.b"), Replay("orders.DLQ")] {
            let name = request.to_string();
            assert_eq!(InspectionRequest::parse(Destination::topic(&name)), Ok(Some(request)));
            assert_eq!(InspectionRequest::parse(Destination::queue(&name)), Ok(None));
        }
        assert!(InspectionRequest::parse(Destination::topic("ActiveMQ.Tenantry.purge")).is_err());
    }
}
