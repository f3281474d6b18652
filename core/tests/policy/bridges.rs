use tenantry_core::policy::{AdvisorySubject, NO_REPLY_ACROSS_BRIDGE};

use super::*;

#[test]
fn a_bridge_carries_its_regions_scope_unless_a_setting_says_otherwise() {
    let mesh = Mesh::new();
    let carried = |setting, peer| {
        let policy = policy(&[("bridge_tenants", setting)], mesh.bundle("acme,globex", &[]));
        mesh.admit(&policy, peer).carries().unwrap().to_string()
    };
    assert_eq!(carried("", "_broker|west|mq"), "acme,globex");
    assert_eq!(carried("", "_broker|east|mq"), "*");
    assert_eq!(carried("west=*", "_broker|west|mq"), "*");
    assert_eq!(carried("west=*;west/mq=acme", "_broker|west|mq"), "acme");
    assert_eq!(carried("west/other=acme", "_broker|west|mq"), "acme,globex");
}

#[test]
fn a_bridge_reaches_only_what_it_carries() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[("bridge_tenants", "west=acme")]);
    let bridge = mesh.admit(&policy, "_broker|west|mq");
    let rows = [
        ("T.acme.east_a1", true, true),
        ("T.acme.>", true, false),
        ("T.*.x", true, false),
        (">", true, false),
        (">.>", false, false),
        ("T.globex.x", false, false),
        ("T.globex.>", false, false),
        ("ActiveMQ.Quarantine", false, false),
        ("/temp-queue/ID:1:1", false, false),
        ("/topic/ActiveMQ.Advisory.Consumer.>", true, false),
    ];
    check(&policy, &bridge, &rows);
    let about = |name| policy.may_see(&bridge, AdvisorySubject::Destination(Destination::queue(name)));
    assert!(about("T.acme.x") && about("T.globex.x,T.acme.x") && !about("T.globex.x"));
    assert!(!policy.may_see(&bridge, AdvisorySubject::Message(Destination::queue("T.acme.x"))));
}

#[test]
fn stamp_destination_and_tenants_must_agree() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[("bridge_tenants", "west=acme,initech"), ("tenant_namespacing", "false")]);
    let bridge = mesh.admit(&policy, "_broker|west|mq");
    let import = |name, stamp| policy.decide_import(&bridge, Destination::queue(name), stamp).reason();
    assert_eq!(import("T.acme.x", Some("acme")), Reason::Carried);
    assert_eq!(import("T.acme.x", None), Reason::Carried);
    assert_eq!(import("T.acme.x", Some("initech")), Reason::StampMismatch);
    assert_eq!(import("T.globex.x", Some("globex")), Reason::NotCarried);
    assert_eq!(import("agent.event", Some("acme")), Reason::Shared);
    assert_eq!(import("agent.event", Some("default")), Reason::Shared);
    assert_eq!(import("agent.event", Some("globex")), Reason::StampMismatch);
}

#[test]
fn wildcard_demand_is_spelt_out_for_the_tenants_carried() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[("bridge_tenants", "west=acme,initech")]);
    let demand = |peer, name| policy.narrow_demand(&mesh.admit(&policy, peer), Destination::queue(name));
    assert_eq!(demand("_broker|west|mq", "T.*.x.>"), ["T.acme.x.>", "T.initech.x.>"]);
    assert_eq!(demand("_broker|west|mq", "T.>"), ["T.acme.>", "T.initech.>"]);
    assert_eq!(demand("_broker|west|mq", "T.acme.x"), ["T.acme.x"]);
    assert_eq!(demand("_broker|west|mq", "T.globex.x"), [""; 0]);
    assert_eq!(demand("_broker|east|mq", "T.*.x"), ["T.*.x"]);
}

#[test]
fn demand_is_spelt_out_for_at_most_256_tenants() {
    let mesh = Mesh::new();
    for (count, names) in [(256, 256), (257, 1)] {
        let tenants: Vec<_> = (0..count).map(|number| format!("t{number}")).collect();
        let policy = mesh.policy(&[("bridge_tenants", &format!("west={}", tenants.join(",")))]);
        let bridge = mesh.admit(&policy, "_broker|west|mq");
        assert_eq!(policy.narrow_demand(&bridge, Destination::queue("T.*.x")).len(), names);
    }
}

#[test]
fn with_another_pki_only_the_own_regions_bridges_carry_anything_unasked() {
    let mesh = Mesh::new();
    let pairs = [("security_regional_ca", "false"), ("broker_regions", "east,west"), ("tenant_namespacing", "false")];
    let policy = TenantPolicy::without_bundle(Settings::new(pairs).unwrap().into()).unwrap();
    for (peer, carried) in [("_broker|east|mq", true), ("_broker|west|mq", false)] {
        let rows = ["T.acme.x", "agent.event", "east_a1"].map(|name| (name, carried, carried));
        check(&policy, &mesh.admit(&policy, peer), &rows);
    }
    assert_eq!(["acme.DLQ", "ActiveMQ.DLQ"].map(|name| policy.owner(name)), [Some("acme"), None]);
}

#[test]
fn a_reply_that_cannot_cross_a_bridge_is_refused_with_that_reason() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let reply = |name| reason(&policy, &mesh.admit(&policy, "acme|east|a1"), Action::Write, name);
    assert_eq!(reply(NO_REPLY_ACROSS_BRIDGE), Reason::TemporaryAcrossBridge);
    assert_eq!(reply("T.acme.west_a2"), Reason::WriteToInbox);
}

#[test]
fn a_bridge_reconnects_when_its_tenants_change() {
    let mesh = Mesh::new();
    let before = policy(&[], mesh.bundle("acme", &[]));
    let bridge = mesh.admit(&before, "_broker|west|mq");
    assert!(before.recheck(&bridge, NOW).is_ok());
    assert!(policy(&[], mesh.bundle("acme,globex", &[])).recheck(&bridge, NOW).is_err());
}
