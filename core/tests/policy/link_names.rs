//! Temporary destinations across links.

use tenantry_core::policy::{Creator, Kind, LinkName, ReplyGrants, ReplyTo};

use super::shares::ACME;
use super::*;

const NAME: &str = "tenantry|acme|west|a1|ID:host.example-1:1:1";

fn temporary(name: &str) -> Destination<'_> {
    Destination { kind: Kind::Temporary, name }
}

/// A policy, a bridge that carries acme, and one that carries only globex.
fn bridges(mesh: &Mesh) -> (TenantPolicy, Principal, Principal) {
    let policy = mesh.policy(&[("bridge_tenants", "west/mq=acme;west/other=globex")]);
    let [carrier, other] = ["_broker|west|mq", "_broker|west|other"].map(|it| mesh.admit(&policy, it));
    (policy, carrier, other)
}

#[test]
fn a_link_name_is_written_by_its_tenant_and_read_by_a_bridge_that_carries_it() {
    let mesh = Mesh::new();
    let (policy, carrier, other) = bridges(&mesh);
    let agent = |identity| mesh.admit(&policy, identity);
    for (who, expected) in [
        (agent("acme|west|a1"), [false, true, false, false]),
        (agent("acme|east|a2"), [false, true, false, false]),
        (agent("globex|west|a1"), [false; 4]),
        (agent("cresco-system|east|root"), [false, true, false, false]),
        (carrier, [true, true, true, false]),
        (other, [false; 4]),
    ] {
        // Choosing a connection id that makes it seem one's own gains nothing.
        let may = |action| policy.decide_named_temporary(&who, action, NAME, Creator::ThisConnection).is_allowed();
        assert_eq!([Action::Read, Action::Write, Action::Create, Action::Delete].map(may), expected, "{who}");
    }
}

#[test]
fn only_a_bridge_that_carries_the_creators_tenant_learns_the_name() {
    let mesh = Mesh::new();
    let (policy, carrier, other) = bridges(&mesh);
    let (creator, local) = (mesh.admit(&policy, "acme|west|a1"), "ID:host.example-1:1:1");
    assert_eq!(policy.name_across(&carrier, local, Some(&creator)).as_deref(), Some(NAME));
    assert_eq!(policy.name_across(&carrier, NAME, None).as_deref(), Some(NAME));
    assert_eq!(policy.name_across(&other, local, Some(&creator)), None);
    assert_eq!(policy.name_across(&other, NAME, None), None);
    for nobody in [None, Some(&Principal::local()), Some(&carrier)] {
        assert_eq!(policy.name_across(&carrier, local, nobody), None);
    }
    let name = LinkName::parse(NAME).unwrap();
    assert_eq!((name.tenant(), name.local()), ("acme", local));
    assert!(name.is_made_by(&creator) && !name.is_made_by(&mesh.admit(&policy, "acme|west|a2")));
}

#[test]
fn a_name_that_could_mean_more_than_one_destination_does_not_cross() {
    let mesh = Mesh::new();
    let (policy, carrier, _) = bridges(&mesh);
    let creator = mesh.admit(&policy, "acme|west|a1");
    for local in ["", "a,queue://T.globex.x", "a?x=1", "*", "a.>", "a\nb", "a ", NAME, &"a".repeat(513)] {
        assert_eq!(LinkName::of(&creator, local), None, "{local}");
        let name = format!("tenantry|acme|west|a1|{local}");
        assert!(!policy.decide_import(&carrier, temporary(&name), Some("acme")).is_allowed(), "{local}");
    }
    assert!(LinkName::of(&creator, &"a".repeat(512)).is_some());
    assert_eq!(["tenantry|_broker|west|mq|x", "tenantry|acme|west|x"].map(LinkName::parse), [None, None]);
}

#[test]
fn a_reply_that_a_bridge_brings_has_its_destinations_stamp() {
    let mesh = Mesh::new();
    let (policy, carrier, other) = bridges(&mesh);
    let reason = |bridge, to, stamp| policy.decide_import(bridge, to, stamp).reason();
    assert_eq!(reason(&carrier, temporary(NAME), Some("acme")), Reason::Carried);
    assert_eq!(reason(&carrier, temporary(NAME), Some("globex")), Reason::StampMismatch);
    assert_eq!(reason(&carrier, temporary(NAME), None), Reason::StampMismatch);
    assert_eq!(reason(&other, temporary(NAME), Some("acme")), Reason::NotCarried);
    assert_eq!(reason(&carrier, Destination::queue(NAME), Some("acme")), Reason::NotCarried);
    assert_eq!(reason(&carrier, temporary("ID:host.example-1:1:1"), Some("acme")), Reason::TemporaryAcrossBridge);
}

#[test]
fn a_guest_is_answered_at_its_own_link_name_if_the_bridge_carries_both_tenants() {
    let mesh = Mesh::new();
    let narrowed = mesh.policy(&[("bridge_tenants", "west/both=acme,globex;west/one=acme")]);
    let policy = mesh.change(&narrowed, &[record("east", ACME)]);
    let owner = mesh.admit(&policy, "acme|east|a1");
    for (bridge, name, expected) in [
        ("_broker|west|both", "tenantry|globex|west|g1|t", true),
        ("_broker|west|both", "tenantry|globex|west|g2|t", false),
        ("_broker|west|one", "tenantry|globex|west|g1|t", false),
    ] {
        let (mut grants, reply_to) = (ReplyGrants::default(), ReplyTo::Temporary(name, Creator::Unknown));
        let (bridge, request) = (mesh.admit(&policy, bridge), Destination::queue("T.acme.requests"));
        for grant in policy.reply_grants(&bridge, Some("globex|west|g1"), request, reply_to) {
            grants.insert(grant, NOW);
        }
        let denied = policy.decide_named_temporary(&owner, Action::Write, name, Creator::Unknown);
        assert_eq!(policy.decide_reply(denied, &grants, &owner, temporary(name), NOW).is_allowed(), expected, "{name}");
    }
}
