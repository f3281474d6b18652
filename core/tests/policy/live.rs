//! Whose policy counts, and what a change does to connections, durable subscriptions and stored messages.

use tenantry_core::ErrorKind;
use tenantry_core::bundle::{Policies, Purge};
use tenantry_core::policy::Holder;

use super::shares::ACME;
use super::*;

fn limited(region: &str, tenant: &str, rate: u64) -> PolicyRecord {
    record(region, &format!("tenant = '{tenant}'\n[limits]\nrate = {rate}"))
}

#[test]
fn one_author_counts_and_nothing_is_merged() {
    let mesh = Mesh::new();
    let mut policy = mesh.policy(&[("tenant_max_rate", "9"), ("tenant_max_bytes", "7")]);
    // `west` may speak for acme and globex, and not for initech.
    for (change, rates) in [
        (limited("west", "*", 1), [1, 1, 9]),
        (limited("east", "*", 2), [2, 2, 2]),
        (limited("west", "acme", 3), [3, 2, 2]),
        (limited("west", "initech", 4), [3, 2, 2]),
        (PolicyRecord { suspended: true, ..blank("east", "acme") }, [3, 2, 2]),
        (limited("east", "acme", 5), [5, 2, 2]),
        (record("east", "tenant = 'acme'"), [9, 2, 2]),
    ] {
        let before = policy.revision();
        policy = mesh.change(&policy, &[change]);
        assert_ne!(policy.revision(), before);
        assert_eq!(["acme", "globex", "initech"].map(|tenant| policy.limits(tenant).rate.unwrap()), rates);
        assert_eq!(policy.limits("acme").bytes, Some(7));
    }
    let unlimited = mesh.change(&policy, &[record("east", "tenant = 'acme'\nlimits.bytes = 'unlimited'")]);
    assert_eq!(unlimited.limits("acme").bytes, None);
}

#[test]
fn a_suspension_by_either_region_closes_connections_and_keeps_subscriptions() {
    let mesh = Mesh::new();
    let open = mesh.governed(&[ACME]);
    let (agent, guest) = (mesh.admit(&open, "acme|west|a1"), mesh.admit(&open, "globex|east|g1"));
    for change in [record("east", ACME), blank("west", "acme")] {
        let policy = mesh.change(&open, &[PolicyRecord { suspended: true, ..change.clone() }]);
        let refusal = policy.recheck(&agent, NOW).unwrap_err();
        assert!(refusal.to_string().contains(&format!("suspended by region '{}'", change.region)), "{refusal}");
        assert_eq!(policy.admit(&[mesh.leaf("acme|east|a2").der()], NOW).unwrap_err(), refusal);
        policy.recheck(&guest, NOW).unwrap();
        assert!(policy.decide_durable(&Holder::from(&agent), Destination::topic("T.acme.x")).is_allowed());
        mesh.change(&policy, &[change]).recheck(&agent, NOW).unwrap();
    }
    let out_of_scope = mesh.change(&open, &[PolicyRecord { suspended: true, ..blank("west", "initech") }]);
    mesh.admit(&out_of_scope, "initech|east|i1");

    let asserting = mesh.policy(&[("broker_require_client_auth", "false"), ("broker_security_secret", "s")]);
    let asserted = asserting.admit_asserted("acme|east|a1", "s").unwrap();
    let suspended = mesh.change(&asserting, &[PolicyRecord { suspended: true, ..blank("east", "acme") }]);
    assert!(suspended.recheck(&asserted, NOW).is_err() && suspended.admit_asserted("acme|east|a1", "s").is_err());
}

#[test]
fn a_tombstone_refuses_the_tenant_from_any_region_and_only_the_own_region_purges() {
    let mesh = Mesh::new();
    let open = mesh.governed(&[ACME]);
    let [agent, guest, bridge] =
        ["acme|west|a1", "globex|east|g1", "_broker|west|mq"].map(|who| mesh.admit(&open, who));
    let purge = Purge { number: 5, before: None };
    let tombstone = |region, tenant| PolicyRecord { removed: true, purge: Some(purge), ..blank(region, tenant) };
    let policy = mesh.change(&open, &[tombstone("east", "acme")]);
    assert_eq!(policy.recheck(&agent, NOW).unwrap_err().kind(), ErrorKind::Revoked);
    for who in [&agent, &guest, &bridge] {
        check(&open, who, &[("/topic/T.acme.news", true, who != &guest)]);
        check(&policy, who, &[("/topic/T.acme.news", false, false)]);
    }
    assert!(policy.decide_durable(&Holder::from(&agent), Destination::topic("T.acme.x")).is_allowed());

    let followed = mesh.change(&policy, &[tombstone("west", "globex")]);
    assert!(followed.recheck(&guest, NOW).is_err());
    assert_eq!(followed.purges().map(|(tenant, it)| (tenant.as_str(), it)).collect::<Vec<_>>(), [("acme", purge)]);

    let later = Purge { before: Some(1000), ..purge };
    let again = mesh.change(&policy, &[PolicyRecord { purge: Some(later), ..record("east", ACME) }]);
    again.recheck(&agent, NOW).unwrap();
    assert_eq!(again.purges().next().unwrap().1, later);
    assert_eq!([purge.covers(u64::MAX), later.covers(999), later.covers(1000)], [true, true, false]);
}

#[test]
fn an_offline_durable_subscription_is_judged_by_who_made_it() {
    let mesh = Mesh::new();
    let wide = mesh.governed(&[ACME]);
    let narrow =
        mesh.change(&wide, &[record("east", "tenant = 'acme'\n[groups.default]\nread = ['/topic/for.{agent}']")]);
    let stored = |who| Holder::from(&mesh.admit(&wide, who)).to_string().parse::<Holder>().unwrap();
    let old = |tenant: &str| Holder::of_tenant(tenant.parse().unwrap()).to_string().parse::<Holder>().unwrap();
    assert_eq!(stored("acme|east|a1 b,a").to_string(), "1 agent acme|east|a1 a,b");
    for (holder, topic, before, after, account) in [
        (stored("acme|east|a1"), "T.acme.prices.>", true, false, "acme"),
        (stored("acme|east|a1"), "T.acme.for.a1", true, true, "acme"),
        (stored("acme|east|a1"), "T.acme.for.a2", true, false, "acme"),
        (stored("acme|east|a1 sensors"), "T.acme.for.a1", false, false, "acme"),
        (stored("globex|east|g1"), "T.acme.prices.gold", true, false, "globex"),
        (stored("cresco-system|east|root"), "T.acme.prices.gold", true, true, "acme"),
        (stored("_broker|west|mq"), "T.acme.prices.gold", true, true, "acme"),
        (old("acme"), "T.acme.prices.>", true, false, "acme"),
        (old("acme"), "T.acme.for.a2", true, true, "acme"),
        (old("cresco-system"), "T.acme.x", true, true, "acme"),
    ] {
        let goes_on =
            [&wide, &narrow].map(|policy| policy.decide_durable(&holder, Destination::topic(topic)).is_allowed());
        assert_eq!(
            (goes_on, wide.durable_account(&holder, topic)),
            ([before, after], Some(account)),
            "{holder} on {topic}"
        );
    }
    assert_eq!("2 agent x".parse::<Holder>().unwrap_err().kind(), ErrorKind::UnsupportedVersion);
}

#[test]
fn a_forged_replayed_or_older_policy_changes_nothing() {
    let mesh = Mesh::new();
    let start = mesh.policy(&[]);
    let numbered = |sequence| PolicyRecord { sequence, ..limited("east", "acme", sequence) };
    let first = mesh.signed_update(mesh.policy_update(start.bundle(), &[numbered(1)]));
    let bundle = mesh.change(&mesh.change(&start, &[numbered(1)]), &[numbered(2)]).bundle().clone();
    assert_eq!(bundle.apply(&first, NOW).unwrap_err().kind(), ErrorKind::Replayed);

    let signed = |record: &PolicyRecord, key| statement::sign_with_key(record, key).unwrap();
    let stranger = SigningKey::generate().unwrap();
    for (bad, kind) in [
        (signed(&numbered(1), &mesh.keys[0]), ErrorKind::Replayed),
        (signed(&numbered(3), &mesh.keys[1]), ErrorKind::Untrusted),
        (signed(&limited("west", "globex", 3), &stranger), ErrorKind::Untrusted),
        (signed(&limited("south", "globex", 3), &mesh.keys[1]), ErrorKind::Untrusted),
        (signed(&numbered(3), &mesh.keys[0]).replacen(".ey", ".eY", 1), ErrorKind::BadSignature),
    ] {
        let mut update = mesh.policy_update(&bundle, &[limited("east", "initech", 8)]);
        update.signed.insert(0, bad.into());
        let (after, skipped) = bundle.apply(&mesh.signed_update(update), NOW).unwrap();
        assert_eq!(skipped.iter().map(|error| error.kind()).collect::<Vec<_>>(), [kind]);
        let after = policy(&[], after);
        assert_eq!(["acme", "globex", "initech"].map(|tenant| after.limits(tenant).rate), [Some(2), None, Some(8)]);
    }
}

#[test]
fn no_tenant_is_admitted_while_policies_that_were_in_force_are_missing() {
    let mesh = Mesh::new();
    let admits = |bundle: &Bundle, who| policy(&[], bundle.clone()).admit(&[mesh.leaf(who).der()], NOW).is_ok();
    let whole = mesh.governed(&[ACME]).bundle().clone();
    let without_file = Bundle::from_json(&whole.to_json().unwrap()).unwrap();
    assert_eq!(["acme|east|a1", "cresco-system|east|root"].map(|who| admits(&without_file, who)), [false, true]);

    let guest = Holder::from(&mesh.admit(&policy(&[], Bundle::clone(&whole)), "globex|east|g1"));
    let keeps = |bundle: &Bundle, topic| {
        policy(&[], bundle.clone()).decide_durable(&guest, Destination::topic(topic)).is_allowed()
    };
    assert!(keeps(&whole, "T.acme.news") && keeps(&without_file, "T.acme.news") && !keeps(&whole, "T.acme.secret"));

    let stored = without_file.load_policies(Policies::default(), whole.policies().changes_since(0)).unwrap();
    let loaded = without_file.clone().with_policies(stored);
    assert!(admits(&loaded, "acme|east|a1") && loaded.policy_of("acme") == whole.policy_of("acme"));

    let page = |bundle: &Bundle, head| {
        bundle.apply(&mesh.signed_update(PolicyUpdate { head, ..mesh.policy_update(bundle, &[]) }), NOW).unwrap().0
    };
    let first_of_two = page(&without_file, 2);
    assert!(!admits(&first_of_two, "acme|east|a1") && admits(&page(&first_of_two, 2), "acme|east|a1"));
    assert!(admits(&page(&whole, 9), "acme|east|a1"), "a broker that only lags goes on with what it has");
}
