//! Connections that outlive their leaf.

use tenantry_core::policy::Principal;
use tenantry_node::{Node, Renewals};

use crate::handles::Held;
use crate::policy::{Admitted, Policy, admitted};

natives! {
    "renewalsStart" fn start(node: Held<Node>) -> Held<Renewals> {
        Renewals::start(&node).map(Held::new)
    }

    "renewsFrom" fn renews_from(who: Held<Principal>) -> i64 {
        Ok(who.renews_from().map_or(i64::MAX, u64::cast_signed))
    }

    "renewed" fn renewed(policy: Held<Policy>, renewals: Held<Renewals>, who: Held<Principal>) -> Option<Admitted> {
        Ok(renewals.renewed(&policy.current(), &who).map(admitted))
    }
}
