//! The input as a ticket, and as the signed claims of one.

#![no_main]

use std::sync::{Arc, LazyLock};

use tenantry_core::bundle::{PolicyRecord, PolicyUpdate, RegionUpdate, Update};
use tenantry_core::policy::{Action, Destination, PolicyFile, Role, Settings, TenantPolicy};
use tenantry_core::ticket::{MAX_LIFETIME, PREFIX};
use tenantry_core::{Bundle, statement};
use tenantry_fuzz::{NODE, NOW};

/// A broker that trusts the fixture's CA, and whose tenant `acme` takes tickets.
static BROKER: LazyLock<TenantPolicy> = LazyLock::new(|| {
    let (trusted, key) = (NODE.verifier.policy().bundle(), NODE.key.public().fingerprint());
    let (region, file) =
        (trusted.region(), "tenant = 'acme'\ntickets = true\n[groups.viewers]\nread = ['/topic/{holder}']");
    let record = trusted.get(region.as_str()).and_then(|trust| trust.record.as_ref()).unwrap().sign(&NODE.key).unwrap();
    let regions = vec![RegionUpdate::new(region.clone(), key, "*".parse().ok(), Some(record))];
    let PolicyFile { subject, rules, .. } = PolicyFile::parse(file.as_bytes()).unwrap();
    let policy = PolicyRecord { policy: Some(rules), ..PolicyRecord::new(region.clone(), subject) };
    let signed = vec![statement::sign_with_key(&policy, &NODE.key).unwrap().into()];
    let policies = Some(PolicyUpdate { cursor: 1, head: 1, signed, ..PolicyUpdate::default() });
    let update = statement::sign_with_key(&Update { since: 0, cursor: 1, regions, policies }, &NODE.key).unwrap();
    let bundle = Bundle::new(region.clone(), key).apply(&update, NOW).unwrap().0;
    let broker = TenantPolicy::new(Arc::new(Settings::new([]).unwrap()), Arc::new(bundle));
    let claims = format!(r#"{{"aud":"acme","sub":"alice","iat":{NOW},"exp":{}}}"#, NOW + 1);
    broker.admit_ticket(&signed_ticket(claims.as_bytes()), true, NOW).expect("the fuzzer can reach admission");
    broker
});

fn signed_ticket(claims: &[u8]) -> String {
    format!("{PREFIX}{}", NODE.sign("tenantry-ticket", claims))
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let ticket = if data.starts_with(b"{") { signed_ticket(data) } else { String::from_utf8_lossy(data).into() };
    match BROKER.admit_ticket(&ticket, true, NOW) {
        Ok(who) => {
            let signer = NODE.leaf.identity();
            assert_eq!((who.role(), who.identity()), (Role::Tenant, Some(signer)));
            assert!(who.to_string().starts_with(&format!("{signer}~")));
            assert!(BROKER.recheck(&who, NOW + MAX_LIFETIME + 60).is_err());
            assert!(!BROKER.decide(&who, Action::Read, Destination::queue(&signer.inbox())).is_allowed());
        }
        Err(why) => assert!(ticket.len() < 300 || !why.to_string().contains(&ticket)),
    }
});
