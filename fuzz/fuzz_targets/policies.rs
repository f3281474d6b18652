//! A policy file that parses prints and travels as one that means the same, and it opens nothing but its own tenant's
//! subtree, to nobody but the tenants that its shares name. The input is the file, a NUL and a destination.

#![no_main]

use std::sync::Arc;

use tenantry_core::Bundle;
use tenantry_core::bundle::{Policies, PolicyRecord, PolicyUpdate};
use tenantry_core::policy::{Action, Destination, PolicyFile, Rules, Settings, TenantPolicy};
use tenantry_fuzz::{NODE, NOW};

fn under(file: &PolicyFile) -> TenantPolicy {
    let bundle = Bundle::clone(NODE.verifier.policy().bundle());
    let blank = PolicyRecord::new(bundle.region().clone(), file.subject.clone());
    let extracts = vec![PolicyRecord { policy: Some(file.rules.clone()), ..blank }];
    let update = PolicyUpdate { cursor: 1, head: 1, extracts, ..PolicyUpdate::default() };
    let policies = bundle.load_policies(Policies::default(), update).unwrap();
    TenantPolicy::new(Arc::new(Settings::new([]).unwrap()), bundle.with_policies(policies).into())
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut parts = data.splitn(2, |byte| *byte == 0);
    let (text, name) = (parts.next().unwrap(), String::from_utf8_lossy(parts.next().unwrap_or_default()));
    let file = match PolicyFile::parse(text) {
        Ok(file) => file,
        Err(error) => return assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    };
    assert_eq!(PolicyFile::parse(file.to_string().as_bytes()).as_ref(), Ok(&file));
    assert_eq!(serde_json::from_slice::<Rules>(&serde_json::to_vec(&file.rules).unwrap()).unwrap(), file.rules);
    assert_eq!(file.rules.difference_from(&file.rules), [""; 0]);

    let (policy, destination) = (under(&file), Destination::parse(&name));
    let acme = policy.admit(&[NODE.leaf.der()], NOW).unwrap();
    let shared = file.rules.guests().contains("acme").then(|| format!("T.{}.", file.subject));
    for action in [Action::Read, Action::Write, Action::Create, Action::Delete] {
        let permitted = |member: Destination<'_>| {
            member.name.starts_with("T.acme.")
                || member.name.starts_with("ActiveMQ.Advisory.") && action != Action::Write
                || shared.as_ref().is_some_and(|prefix| member.name.starts_with(prefix)) && action != Action::Delete
        };
        assert!(!policy.decide(&acme, action, destination).is_allowed() || destination.members().all(permitted));
        policy.explain(&acme, action, destination);
    }
});
