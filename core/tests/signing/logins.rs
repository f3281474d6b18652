use tenantry_core::ErrorKind::{Clock, Expired, Replayed};
use tenantry_core::blazingmq::{Gate, GateSettings};

use super::*;

fn gate(started: u64) -> Gate {
    let settings = [("identityDir", "unused"), ("audience", "mq"), ("allowed_tenants", "acme")];
    Gate::new(GateSettings::new(&settings, false).unwrap(), started)
}

#[test]
fn a_login_holds_for_a_minute_either_way_and_not_from_before_the_start() {
    let region = Region::new();
    let (sender, verifier) = (region.sender("acme"), region.verifier(&[]));
    let outcome = |started, made, now| {
        refusal(gate(started).authenticate(&verifier, sender.login("mq", made).unwrap().as_bytes(), now))
    };
    assert_eq!((outcome(NOW, NOW, NOW + 60), outcome(NOW, NOW, NOW + 61)), (None, Some(Expired)));
    assert_eq!((outcome(NOW, NOW + 60, NOW), outcome(NOW, NOW + 61, NOW)), (None, Some(Clock)));
    assert_eq!(outcome(NOW + 1, NOW, NOW + 1), Some(Replayed));
}

#[test]
fn a_session_never_outlasts_the_leaf_and_is_never_so_short_that_the_sdk_spins() {
    let region = Region::new();
    let (sender, verifier, gate) = (region.sender("acme"), region.verifier(&[]), gate(NOW));
    let lifetime = |left: u64| {
        let now = NOW + DAY - left;
        let session = gate.authenticate(&verifier, sender.login("mq", now).unwrap().as_bytes(), now);
        session.map(|session| session.lifetime_ms()).map_err(|error| error.kind())
    };
    assert_eq!([1000, 61, 60, 7].map(lifetime), [Ok(60_000), Ok(60_000), Ok(59_000), Ok(6000)]);
    assert_eq!([6, 0].map(lifetime), [Err(Expired), Err(Expired)]);
}

#[test]
fn a_fresh_login_of_an_expired_leaf_is_refused() {
    let region = Region::new();
    let login = region.sender("acme").login("mq", NOW + DAY).unwrap();
    assert_eq!(refusal(gate(NOW).authenticate(&region.verifier(&[]), login.as_bytes(), NOW + DAY + 1)), Some(Expired));
}
