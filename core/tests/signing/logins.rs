use std::collections::BTreeMap;

use tenantry_core::ErrorKind::{Clock, Denied, Expired, Replayed};
use tenantry_core::blazingmq::{Gate, GateSettings, Request, Session};

use tenantry_core::Cause;
use tenantry_core::login::{History, LoginError};

use super::*;

fn settings(changes: &[(&str, &str)]) -> GateSettings {
    let mut pairs = BTreeMap::from([("identityDir", "unused"), ("audience", "mq"), ("allowed_tenants", "acme")]);
    pairs.extend(changes.iter().copied());
    GateSettings::new(&Vec::from_iter(pairs), false).unwrap()
}

fn gate(started: u64) -> Gate {
    Gate::new(settings(&[]), started)
}

fn log_in(gate: &Gate, verifier: &Verifier, sender: &Sender) -> Result<Session> {
    gate.authenticate(verifier, sender.login("mq", NOW).unwrap().as_bytes(), NOW)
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
fn after_a_restart_the_history_tells_a_used_login_from_an_unused_one() {
    let region = Region::new();
    let (sender, verifier, first) = (region.sender("acme"), region.verifier(&[]), gate(NOW));
    let made = |at| sender.login("mq", at).unwrap();
    let used = [NOW, NOW + 10, NOW + 70].map(made);
    let accept = |login: &String| first.authenticate(&verifier, login.as_bytes(), NOW + 10).unwrap().login().clone();
    let history = History { horizon: NOW, logins: used.iter().map(accept).collect() };
    let second = Gate::with_history(settings(&[]), Some(history), NOW + 10);
    let cause = |login: &String| second.authenticate(&verifier, login.as_bytes(), NOW + 10).err()?.cause().cloned();
    used.iter().for_each(|login| assert_eq!(cause(login), Some(Cause::Login(LoginError::AlreadyUsed))));
    assert_eq!(cause(&made(NOW - 1)), Some(Cause::Login(LoginError::BeforeHorizon)));
    assert!(second.authenticate(&verifier, made(NOW).as_bytes(), NOW + 10).is_ok());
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

#[test]
fn only_a_listed_tenant_or_a_superuser_logs_in() {
    let region = Region::new();
    let (verifier, gate) = (region.verifier(&[]), gate(NOW));
    let outcome = |tenant| refusal(log_in(&gate, &verifier, &region.sender(tenant)));
    assert_eq!(["acme", "cresco-system", "globex"].map(outcome), [None, None, Some(Denied)]);
}

#[test]
fn a_session_asks_within_its_role_and_no_login_asks_nothing() {
    let region = Region::new();
    let (verifier, closed) = (region.verifier(&[]), gate(NOW));
    let [tenant, superuser] =
        ["acme", "cresco-system"].map(|it| log_in(&closed, &verifier, &region.sender(it)).unwrap());
    let open = Gate::new(settings(&[("allow_anonymous", "true")]), NOW);
    for (request, wanted) in [
        (Request::Client, [true, true, false, true]),
        (Request::Peer, [false, true, false, true]),
        (Request::Admin, [false, true, false, false]),
        (Request::Read("bmq://T.acme/orders"), [true, true, false, true]),
        (Request::Write("bmq://T.globex/orders"), [false, true, false, true]),
        (Request::Read("bmq://acme/orders"), [false, true, false, true]),
    ] {
        let askers = [(&closed, Some(&tenant)), (&closed, Some(&superuser)), (&closed, None), (&open, None)];
        let allowed = askers.map(|(gate, session)| gate.authorize(verifier.policy(), session, request).is_ok());
        assert_eq!(allowed, wanted, "{request:?}");
    }
}

#[test]
fn each_weakening_setting_gives_one_warning() {
    assert!(settings(&[]).warnings().is_empty());
    for pair @ (name, _) in [("allow_anonymous", "true"), ("single_use", "false"), ("allowed_tenants", "a,b")] {
        assert!(matches!(settings(&[pair]).warnings()[..], [warning] if warning.starts_with(name)), "{name}");
    }
}

#[test]
fn a_login_is_for_one_audience_and_one_use() {
    let region = Region::new();
    let (sender, verifier, gate) = (region.sender("acme"), region.verifier(&[]), gate(NOW));
    let present = |login: &str, now| refusal(gate.authenticate(&verifier, login.as_bytes(), now));
    assert_eq!(present(&sender.login("other", NOW).unwrap(), NOW), Some(ErrorKind::WrongDestination));
    let login = sender.login("mq", NOW).unwrap();
    assert_eq!([NOW, NOW, NOW + 60].map(|now| present(&login, now)), [None, Some(Replayed), Some(Replayed)]);
    assert_eq!(present(&sender.login("mq", NOW).unwrap(), NOW + 60), None, "another of the same age is still good");
    let made = |length| refusal(sender.login(&"a".repeat(length), NOW));
    assert_eq!([0, 255, 256].map(made), [Some(ErrorKind::InvalidArgument), None, Some(ErrorKind::TooLarge)]);
}
