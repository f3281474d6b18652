//! What an administrator may do over the network.

use std::fmt;

use crate::error::area_errors;
use crate::policy::{Rules, Subject};
use crate::{Result, Tenant};

area_errors! {
    /// Why an administrator is refused.
    Admin: AdminError {
        OtherTenant { own: Tenant } => Denied("an administrator of tenant '{own}' may act on that tenant only"),
        RegionOnly { own: Tenant, action: &'static str } =>
            Denied("an administrator of tenant '{own}' may not {action}; ask one of the region"),
        NoPolicyHeld { own: Tenant } => Denied(
            "this region holds no policy of its own for tenant '{own}', so its administrator has none to change; ask an \
             administrator of the region to apply the first"
        ),
        BeyondGroupsAndShares { own: Tenant } => Denied(
            "an administrator of tenant '{own}' may change only its groups and shares, not its limits, names, inboxes or \
             tickets; start from what `tenantry tenant show` prints"
        ),
    }
}

/// How far an administrator's powers reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mandate {
    /// Every tenant, and the region's brokers and administrators.
    Region,
    /// One tenant's tokens, nodes, groups and shares.
    Tenant(Tenant),
}

impl Mandate {
    /// That of an administrator who is enrolled under `tenant`. The marker `_authority` stands for the region.
    pub fn of(tenant: &Tenant) -> Self {
        if *tenant == Tenant::authority() { Self::Region } else { Self::Tenant(tenant.clone()) }
    }

    /// Whether it reaches the tenant, marker or `*` with this name.
    pub fn covers(&self, tenant: &str) -> bool {
        match self {
            Self::Region => true,
            Self::Tenant(own) => own.is_ordinary() && own.as_str() == tenant,
        }
    }

    /// Refuses a tenant that it does not reach.
    pub fn check_tenant(&self, tenant: &str) -> Result<()> {
        match self {
            Self::Tenant(own) if !self.covers(tenant) => Err(AdminError::OtherTenant { own: own.clone() }.into()),
            _ => Ok(()),
        }
    }

    /// Refuses `action` to all but an administrator of the region.
    pub fn check_region(&self, action: &'static str) -> Result<()> {
        match self {
            Self::Region => Ok(()),
            Self::Tenant(own) => Err(AdminError::RegionOnly { own: own.clone(), action }.into()),
        }
    }

    /// Refuses a policy for `subject` that goes too far from `held`, the region's own for it.
    pub fn check_policy(&self, subject: &Subject, held: Option<&Rules>, new: &Rules) -> Result<()> {
        self.check_tenant(subject.as_str())?;
        match (self, held) {
            (Self::Region, _) => Ok(()),
            (Self::Tenant(_), Some(held)) if new.may_replace_as_tenant(held) => Ok(()),
            (Self::Tenant(own), Some(_)) => Err(AdminError::BeyondGroupsAndShares { own: own.clone() }.into()),
            (Self::Tenant(own), None) => Err(AdminError::NoPolicyHeld { own: own.clone() }.into()),
        }
    }
}

impl fmt::Display for Mandate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Region => f.write_str("the region"),
            Self::Tenant(tenant) => write!(f, "tenant '{tenant}'"),
        }
    }
}
