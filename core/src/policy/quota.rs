//! What each tenant may use of a broker, whom those limits bind, and how a refusal is worded.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{BrokerError, Role};
use crate::Error;

/// The most bytes that the quarantine queue holds, unless `tenant_max_bytes` is lower.
const MAX_QUARANTINE_BYTES: u64 = 64 << 20;

/// One of the things that a tenant's limits count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quota {
    /// Open connections.
    Connections,
    /// Consumers, offline durable subscriptions included.
    Subscriptions,
    /// Queues and topics.
    Destinations,
    /// Bytes of messages that the broker holds. They count against the destination's owner, whoever sent them.
    Bytes,
    /// Messages a second.
    Rate,
}

impl Quota {
    /// Every quota.
    pub const ALL: [Self; 5] = [Self::Connections, Self::Subscriptions, Self::Destinations, Self::Bytes, Self::Rate];

    /// The broker setting that limits it.
    pub fn setting(self) -> &'static str {
        match self {
            Self::Connections => "tenant_max_connections",
            Self::Subscriptions => "tenant_max_subscriptions",
            Self::Destinations => "tenant_max_destinations",
            Self::Bytes => "tenant_max_bytes",
            Self::Rate => "tenant_max_rate",
        }
    }

    /// Its key in the `[limits]` of a policy file.
    pub fn key(self) -> &'static str {
        &self.setting()["tenant_max_".len()..]
    }

    /// Whether a client in this role is refused at the limit.
    ///
    /// Superusers and local clients never are, so that an operator can always step in. A bridge is refused only what
    /// its messages would add to a tenant's destinations: its own connections and subscriptions are not that
    /// tenant's, and the rate was charged where each message entered the mesh.
    pub fn binds(self, role: Role) -> bool {
        match role {
            Role::Tenant => true,
            Role::Bridge => matches!(self, Self::Bytes | Self::Destinations),
            Role::Superuser | Role::Local => false,
        }
    }
}

/// What a tenant may use of one broker. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// `tenant_max_connections`.
    pub connections: Option<u64>,
    /// `tenant_max_subscriptions`: consumers, offline durable subscriptions included.
    pub subscriptions: Option<u64>,
    /// `tenant_max_destinations`.
    pub destinations: Option<u64>,
    /// `tenant_max_bytes`: bytes of messages that the broker holds.
    pub bytes: Option<u64>,
    /// `tenant_max_rate`: messages a second.
    pub rate: Option<u64>,
}

impl Limits {
    /// The limit on one quota.
    pub fn of(&self, quota: Quota) -> Option<u64> {
        match quota {
            Quota::Connections => self.connections,
            Quota::Subscriptions => self.subscriptions,
            Quota::Destinations => self.destinations,
            Quota::Bytes => self.bytes,
            Quota::Rate => self.rate,
        }
    }

    /// Checks an operation by a client in `role`, after which the tenant would use `wanted`.
    pub fn check(&self, quota: Quota, role: Role, wanted: u64) -> Result<(), OverQuota> {
        match self.of(quota) {
            Some(limit) if wanted > limit && quota.binds(role) => Err(OverQuota { quota, limit }),
            _ => Ok(()),
        }
    }

    /// The most bytes that the quarantine queue holds. Past that, a bridge's message is refused and stays with its
    /// sender.
    pub fn quarantine_bytes(&self) -> u64 {
        self.bytes.map_or(MAX_QUARANTINE_BYTES, |bytes| bytes.min(MAX_QUARANTINE_BYTES))
    }
}

/// An operation would take a tenant past a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverQuota {
    /// What is limited.
    pub quota: Quota,
    /// The limit.
    pub limit: u64,
}

impl fmt::Display for OverQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let remedy = if self.quota == Quota::Rate { "send more slowly" } else { "free some" };
        let (setting, limit) = (self.quota.setting(), self.limit);
        write!(f, "the tenant is at its limit, {setting}={limit}; {remedy}, or ask the operator to raise it")
    }
}

impl From<OverQuota> for Error {
    fn from(over: OverQuota) -> Self {
        BrokerError::AtLimit { explanation: over.to_string() }.into()
    }
}
