//! Whether each of a region's brokers enforces its newest policies, by what the broker last said.

use serde::{Deserialize, Serialize};
use tenantry_core::{Identity, Tenant, Uid};
use tenantry_node::now;
use tenantry_node::wire::Enforcement;

use crate::error::Result;
use crate::store::{Nodes, Store};
use crate::view::View;
use crate::{Authority, Role};

/// One broker that has a current leaf.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BrokerStatus {
    /// Who it is.
    pub identity: Identity,
    /// Tells it from its replicas.
    pub uid: Uid,
    /// How it stands with tenant policy.
    pub state: BrokerState,
    /// The cursor of the policies that it enforces, if it has said so.
    pub policy_cursor: Option<u64>,
}

/// How a broker stands with tenant policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BrokerState {
    /// It enforces the newest policies.
    Current,
    /// It has the newest policies, and is a kind of broker that enforces only suspension and removal.
    LoginsOnly,
    /// It has yet to fetch the newest policies, or to act on them.
    Lagging,
    /// It has policies that the region lost in a restore.
    Ahead,
    /// Its settings switch enforcement off.
    NotEnforcing,
    /// It has never said that it enforces policy, as a broker of an earlier release does not.
    TooOld,
}

impl BrokerState {
    /// Whether the broker does all that it can with the newest policies.
    pub fn is_current(self) -> bool {
        matches!(self, Self::Current | Self::LoginsOnly)
    }

    /// The state in words that follow the broker's name, with any remedy.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Current => "enforces the newest policies",
            Self::LoginsOnly => "enforces the newest suspensions and removals, and no other part of a policy",
            Self::Lagging => {
                "lags: it has yet to enforce the newest policies; check that it runs and reaches the region"
            }
            Self::Ahead => "has policies that a restore lost; check that it runs, so that it hands them back",
            Self::NotEnforcing => "does not enforce policy; set its broker_security_enabled to true",
            Self::TooOld => "is too old to enforce policy, or has never run; upgrade it, start it or revoke it",
        }
    }
}

/// The brokers that have a current leaf, by name, judged against the policy cursor `wanted`.
pub(crate) fn brokers(store: &dyn Store, view: &View, wanted: u64) -> Result<Vec<BrokerStatus>> {
    let mut nodes = store.nodes(&view.state.name, Nodes::OfTenant(&Tenant::broker()))?;
    nodes.retain(|node| node.revoked.is_none() && node.not_after >= now());
    nodes.sort_by(|a, b| a.identity.cmp(&b.identity));
    let brokers = nodes.into_iter().map(|node| {
        let state = match node.enforcement {
            None => BrokerState::TooOld,
            Some((Enforcement::Nothing, _)) => BrokerState::NotEnforcing,
            Some((_, cursor)) if cursor < wanted => BrokerState::Lagging,
            Some((_, cursor)) if cursor > view.policies.cursor => BrokerState::Ahead,
            Some((Enforcement::Logins, _)) => BrokerState::LoginsOnly,
            Some((Enforcement::Everything, _)) => BrokerState::Current,
        };
        BrokerStatus { identity: node.identity, uid: node.uid, state, policy_cursor: node.enforcement.map(|it| it.1) }
    });
    Ok(brokers.collect())
}

impl Authority {
    /// The cursor of the region's newest policies. It is 0 until there is one.
    pub fn policy_cursor(&self) -> tenantry_core::Result<u64> {
        Ok(self.stores.with(|store| store.policy_head())?.cursor)
    }

    /// The region's brokers. One lags if it lacks a change up to the [policy cursor](Self::policy_cursor) `wanted`.
    pub fn brokers(&self, wanted: u64) -> tenantry_core::Result<Vec<BrokerStatus>> {
        self.read(|store, view| view.require(Role::Region).and_then(|()| brokers(store, view, wanted)))
    }
}
