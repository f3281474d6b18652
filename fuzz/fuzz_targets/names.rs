//! A name that parses prints as one that parses the same, and no destination takes a tenant out of its subtree.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::sync::LazyLock;

use tenantry_core::policy::{Action, Destination, Principal, Settings};
use tenantry_core::{Agent, Identity, Region, Tenant, TenantSet, Uid};
use tenantry_fuzz::{NODE, NOW};

static ACME: LazyLock<Principal> = LazyLock::new(|| NODE.verifier.policy().admit(&[NODE.leaf.der()], NOW).unwrap());

fn round_trip<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) {
    if let Ok(name) = text.parse::<T>() {
        assert_eq!(name.to_string().parse::<T>().unwrap(), name);
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Tenant>(text);
    round_trip::<Region>(text);
    round_trip::<Agent>(text);
    round_trip::<Uid>(text);
    round_trip::<Identity>(text);
    round_trip::<TenantSet>(text);
    for name in ["bridge_tenants", "legacy_destinations"] {
        let _ = Settings::new([(name, text)]);
    }
    let destination = Destination::parse(text);
    for action in [Action::Read, Action::Write, Action::Create, Action::Delete] {
        let decision = NODE.verifier.policy().decide(&ACME, action, destination);
        assert!(!decision.line(&ACME, action, text).contains(['\n', '\r']));
        let permitted = |member: Destination<'_>| {
            member.name.starts_with("T.acme.")
                || member.name.starts_with("ActiveMQ.Advisory.") && action != Action::Write
        };
        assert!(!decision.is_allowed() || destination.members().all(permitted));
    }
});
