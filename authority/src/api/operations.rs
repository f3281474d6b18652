//! The operations, each with the part of it that a tenant's administrator may use.

use serde::{Deserialize, Serialize};
use tenantry_core::admin::Mandate;
use tenantry_core::bundle::PolicyRecord;
use tenantry_core::policy::{PolicyFile, Subject};
use tenantry_core::{Agent, Region, Result, Tenant, Uid};
use tenantry_node::wire;
use zeroize::Zeroizing;

use super::Operation;
use crate::error::Error;
use crate::{Applied, Authority, BrokerStatus, NodeInfo, Removed, Status, Target, TenantInfo, TokenInfo, TokenSpec};

/// Defines each operation's request, route, reply and work, and the function that finds one by its route.
macro_rules! operations {
    ($($(#[$doc:meta])* $route:literal $name:ident { $($(#[$about:meta])* $field:ident: $type:ty,)* }
        -> $reply:ty |$region:ident| $run:block)*) => {
        $(
            $(#[$doc])*
            #[derive(Serialize, Deserialize)]
            #[serde(deny_unknown_fields)]
            pub struct $name { $($(#[$about])* pub $field: $type,)* }

            impl Operation for $name {
                const ROUTE: &'static str = $route;
                type Reply = $reply;

                fn run(self, $region: &Authority) -> Result<$reply> {
                    let Self { $($field),* } = self;
                    $run
                }
            }
        )*

        /// Every route below `/v1/admin/`.
        pub const ROUTES: &[&str] = &[TokenSpec::ROUTE, $($route),*];

        /// Runs the operation at `route` on a JSON body, and returns the JSON of its reply.
        pub(crate) fn dispatch(region: &Authority, route: &str, body: &str) -> Option<Result<String>> {
            match route {
                TokenSpec::ROUTE => Some(run::<TokenSpec>(region, body)),
                $($route => Some(run::<$name>(region, body)),)*
                _ => None,
            }
        }
    };
}

fn run<O: Operation>(region: &Authority, body: &str) -> Result<String> {
    let body = if body.trim().is_empty() { "{}" } else { body };
    wire::to_json(&wire::from_json::<O>("the request", body)?.run(region)?)
}

/// A token, secret included.
#[derive(Serialize, Deserialize)]
pub struct NewToken {
    /// What `tenantry enroll` takes.
    pub token: Zeroizing<String>,
}

/// A service's state, and whether it can do its job.
#[derive(Serialize, Deserialize)]
pub struct Report {
    /// Its state.
    #[serde(flatten)]
    pub status: Status,
    /// Whether its health check passes.
    pub healthy: bool,
    /// Why it does not.
    pub problem: Option<String>,
}

/// What governs one tenant.
#[derive(Serialize, Deserialize)]
pub struct Governance {
    /// The policy or the tombstone.
    pub record: Option<PolicyRecord>,
    /// The policy as a file.
    pub text: Option<String>,
    /// The region that has suspended the tenant.
    pub suspended_by: Option<Region>,
}

/// The region's brokers, judged against a policy cursor.
#[derive(Serialize, Deserialize)]
pub struct Brokers {
    /// That cursor.
    pub cursor: u64,
    /// The brokers that have a current leaf.
    pub brokers: Vec<BrokerStatus>,
}

/// Whether an operation changed anything.
#[derive(Serialize, Deserialize)]
pub struct Changed {
    /// It is `false` if things were that way already.
    pub changed: bool,
}

/// A token that was voided.
#[derive(Serialize, Deserialize)]
pub struct VoidedToken {
    /// Its id.
    pub id: String,
}

impl Operation for TokenSpec {
    const ROUTE: &'static str = "tokens/create";
    type Reply = NewToken;

    fn run(self, region: &Authority) -> Result<NewToken> {
        if self.admin {
            region.mandate().check_region("make administrators")?;
        }
        region.mandate().check_tenant(self.tenant.as_str())?;
        region.create_token(&self).map(|token| NewToken { token })
    }
}

operations! {
    /// The service's state. A tenant's administrator sees nothing of other tenants, or of the mesh.
    "status" GetStatus {} -> Report |region| {
        let (status, problem) = (region.status()?, region.health().err().map(|error| error.to_string()));
        Ok(Report { status, healthy: problem.is_none(), problem })
    }

    /// The token of an issuer of JWTs.
    "tokens/issuer" GetIssuerToken {
        /// The issuer's name.
        issuer: Agent,
    } -> NewToken |region| { region.issuer_token(&issuer).map(|token| NewToken { token }) }

    /// The tokens that can still be used.
    "tokens/list" ListTokens {} -> Vec<TokenInfo> |region| { region.tokens() }

    /// Voids a token.
    "tokens/revoke" RevokeToken {
        /// The token, or its id.
        token: Zeroizing<String>,
    } -> VoidedToken |region| { region.revoke_token(&token).map(|id| VoidedToken { id }) }

    /// The nodes, revoked ones too.
    "nodes/list" ListNodes {} -> Vec<NodeInfo> |region| { region.nodes() }

    /// Revokes nodes, and returns those that were not revoked before.
    "nodes/revoke" Revoke {
        /// Their tenant, with `agent` or `all`.
        tenant: Option<Tenant>,
        /// Their name.
        agent: Option<Agent>,
        /// All of the tenant's nodes and tokens.
        #[serde(default)]
        all: bool,
        /// One enrolment.
        uid: Option<Uid>,
        /// Changes nothing.
        #[serde(default)]
        dry_run: bool,
    } -> Vec<NodeInfo> |region| {
        let target = match (tenant, agent, all, uid) {
            (Some(tenant), Some(agent), false, None) => Target::Agent(tenant, agent),
            (Some(tenant), None, true, None) => Target::Tenant(tenant),
            (None, None, false, Some(uid)) => Target::Uid(uid),
            _ => return Err(Error::TargetUnclear.into()),
        };
        if dry_run { region.would_revoke(&target) } else { region.revoke(&target) }
    }

    /// The tenants, with their state.
    "tenants/list" ListTenants {} -> Vec<TenantInfo> |region| {
        let tenants = region.list_tenants()?.into_iter();
        Ok(tenants.filter(|it| region.mandate().covers(it.tenant.as_str())).collect())
    }

    /// What governs one tenant.
    "tenants/show" ShowTenant {
        /// The tenant, or `*`.
        tenant: Subject,
    } -> Governance |region| {
        region.mandate().check_tenant(tenant.as_str())?;
        let record = region.policy_of(&tenant)?;
        let text = record.as_ref().map(|record| region.policy_text(record)).transpose()?.flatten();
        let suspended_by = tenant.tenant().map(|tenant| region.suspended_by(tenant)).transpose()?.flatten();
        Ok(Governance { record, text, suspended_by })
    }

    /// Signs policies, all or none.
    "tenants/apply" ApplyPolicies {
        /// The text of each file.
        files: Vec<String>,
        /// Changes nothing.
        #[serde(default)]
        dry_run: bool,
    } -> Vec<Applied> |region| {
        let files = files.iter().map(|file| PolicyFile::parse(file.as_bytes())).collect::<Result<Vec<_>>>()?;
        let mut applied = region.apply_policies(&files, dry_run)?;
        if *region.mandate() != Mandate::Region {
            // Which other tenants have been removed is none of a tenant's business.
            applied.iter_mut().for_each(|applied| applied.removed_guests.clear());
        }
        Ok(applied)
    }

    /// Suspends or resumes a tenant.
    "tenants/suspend" SuspendTenant {
        /// The tenant.
        tenant: Tenant,
        /// `false` resumes it.
        suspended: bool,
    } -> Changed |region| {
        region.mandate().check_region("suspend or resume a tenant")?;
        region.set_suspended(&tenant, suspended).map(|changed| Changed { changed })
    }

    /// Drops the region's own policy for a tenant.
    "tenants/unset" UnsetPolicy {
        /// The tenant, or `*`.
        tenant: Subject,
    } -> Changed |region| {
        region.mandate().check_region("drop a policy")?;
        region.unset_policy(&tenant).map(|changed| Changed { changed })
    }

    /// Removes a tenant.
    "tenants/remove" RemoveTenant {
        /// The tenant.
        tenant: Tenant,
        /// Also makes the brokers delete its messages.
        #[serde(default)]
        purge: bool,
    } -> Removed |region| {
        region.mandate().check_region("remove a tenant")?;
        region.remove_tenant(&tenant, purge)
    }

    /// Whether each broker enforces the policies.
    "brokers/list" ListBrokers {
        /// The policy cursor that they must have reached, if not the newest.
        cursor: Option<u64>,
    } -> Brokers |region| {
        let cursor = cursor.map_or_else(|| region.policy_cursor(), Ok)?;
        region.brokers(cursor).map(|brokers| Brokers { cursor, brokers })
    }
}
