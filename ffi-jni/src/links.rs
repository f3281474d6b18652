//! The names under which temporary destinations cross links.

use tenantry_core::policy::{LINK_NAME_PREFIX, LinkName, MAX_STAND_INS, Principal, STAND_IN_SECONDS};

use crate::handles::{Held, Maybe};
use crate::policy::Policy;

natives! {
    "linkNamePrefix" fn link_name_prefix() -> String {
        Ok(LINK_NAME_PREFIX.into())
    }

    "standInSeconds" fn stand_in_seconds() -> i64 {
        Ok(STAND_IN_SECONDS.cast_signed())
    }

    "maxStandIns" fn max_stand_ins() -> i64 {
        Ok(i64::try_from(MAX_STAND_INS).unwrap_or(i64::MAX))
    }

    "linkNameTenant" fn link_name_tenant(name: String) -> Option<String> {
        Ok(LinkName::parse(&name).map(|name| name.tenant().to_owned()))
    }

    "linkNameLocal" fn link_name_local(name: String) -> Option<String> {
        Ok(LinkName::parse(&name).map(|name| name.local().to_owned()))
    }

    "nameAcross" fn name_across(
        policy: Held<Policy>,
        bridge: Held<Principal>,
        name: String,
        made_by: Maybe<Principal>,
    ) -> Option<String> {
        Ok(policy.current().name_across(&bridge, &name, made_by.0.as_deref()))
    }
}
