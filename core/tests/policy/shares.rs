//! Shares between tenants, and signatures under groups and shares.

use tenantry_core::message::{Freshness, Sender, Verifier};
use tenantry_core::policy::AdvisorySubject;
use tenantry_core::{Credential, ErrorKind, Fingerprint};

use super::*;

pub(crate) const ACME: &str = r#"
tenant = "acme"
[groups.service]
read = ["/queue/requests", "/queue/Consumer.s.VirtualTopic.asks"]
[groups.sensors]
write = ["/topic/readings.{agent}"]
[[share]]
with = ["globex"]
read = ["/topic/prices.>"]
write = ["/queue/requests", "/topic/VirtualTopic.asks"]
[[share]]
with = ["initech"]
read = ["/queue/>"]
write = ["/queue/>"]
[[share]]
with = "*"
read = ["/topic/T.acme.news"]
"#;

const GLOBEX: &str = r#"
tenant = "globex"
[groups.local]
read = ["/topic/>"]
[groups.traders]
read = ["/topic/T.acme.prices.gold", "/topic/T.acme.secret"]
[[share]]
with = ["hooli"]
read = ["/topic/>"]
"#;

#[test]
fn a_guest_has_what_is_shared_with_it_and_passes_nothing_on() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME, GLOBEX]);
    let guest = mesh.admit(&policy, "globex|east|g1");
    check(
        &policy,
        &guest,
        &[
            ("/topic/T.acme.prices.gold", true, false),
            ("/topic/T.acme.prices.*.>", true, false),
            ("/topic/T.acme.news", true, false),
            ("/queue/T.acme.requests", false, true),
            ("/queue/T.acme.requests,T.globex.x", false, true),
            ("/queue/T.acme.prices.gold", false, false),
            ("/topic/T.acme.>", false, false),
            ("/topic/T.*.prices.gold", false, false),
            ("/topic/ActiveMQ.Advisory.Consumer.Topic.T.acme.prices.gold", false, false),
        ],
    );
    assert_eq!(reason(&policy, &guest, Action::Delete, "/topic/T.acme.prices.gold"), Reason::GuestDelete);
    assert_eq!(reason(&policy, &guest, Action::Read, "/topic/T.acme.secret"), Reason::OutsideSubtree);
    assert!(!policy.may_see(&guest, AdvisorySubject::Destination(Destination::topic("T.acme.prices.gold"))));
    let rows = [("/topic/T.globex.x", true, false), ("/topic/T.acme.prices.gold", false, false)];
    check(&policy, &mesh.admit(&policy, "hooli|east|h1"), &rows);
    check(&policy, &mesh.admit(&policy, "acme|east|a1"), &[("/topic/T.globex.x", false, false)]);
}

#[test]
fn a_guest_in_a_group_needs_the_share_and_a_qualified_right() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME, GLOBEX]);
    let (gold, silver) = ("/topic/T.acme.prices.gold", "/topic/T.acme.prices.silver");
    check(&policy, &mesh.admit(&policy, "globex|east|g1 local"), &[(gold, false, false)]);
    let trader = mesh.admit(&policy, "globex|east|g1 traders");
    check(&policy, &trader, &[(gold, true, false), (silver, false, false), ("/topic/T.acme.secret", false, false)]);

    let explain = |name| policy.explain(&trader, Action::Read, Destination::parse(name))[1..].to_vec();
    let share = ("share", "'acme' shares read = \"/topic/prices.>\" with globex".to_owned());
    assert_eq!(explain(gold), [share.clone(), ("group", format!("group 'traders' has read = \"{gold}\""))]);
    assert_eq!(explain(silver), [share, ("group", "no right of group 'traders' covers 'T.acme.prices.silver'".into())]);
}

#[test]
fn the_widest_share_leaves_out_inboxes_dead_letters_and_copies_of_topics() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME]);
    check(
        &policy,
        &mesh.admit(&policy, "initech|east|a1"),
        &[
            ("T.acme.orders", true, true),
            ("T.acme.orders.DLQ", false, false),
            ("T.acme.orders.*.DLQ", false, false),
            ("T.acme.temporary.DLQ", false, false),
            ("T.acme.east_a1", false, false),
            ("T.acme.west_b1.replies", false, false),
            ("T.acme.>", false, false),
            ("T.acme.Consumer.i.VirtualTopic.x", false, true),
        ],
    );
}

#[test]
fn allowing_allocates_nothing() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME, GLOBEX]);
    let [trader, sensor] = ["globex|east|g1 traders", "acme|east|s1 sensors"].map(|who| mesh.admit(&policy, who));
    let counted = allocation_counter::measure(|| {
        assert!(policy.decide(&trader, Action::Read, Destination::topic("T.acme.prices.gold")).is_allowed());
        assert!(policy.decide(&sensor, Action::Write, Destination::topic("T.acme.readings.s1")).is_allowed());
        assert!(policy.recheck(&sensor, NOW).is_ok() && policy.limits("acme").rate.is_none());
    });
    assert_eq!(counted.count_total, 0);
}

#[test]
fn a_signature_or_a_seal_counts_only_where_its_signer_may_write() {
    let mesh = Mesh::new();
    let verifier = Verifier::new(mesh.governed(&[ACME, GLOBEX]));
    for (who, destination, holds) in [
        ("acme|east|s1 sensors", "/topic/T.acme.readings.s1", true),
        ("acme|east|s1 sensors", "/topic/T.acme.readings.s2", false),
        ("globex|east|g1", "/queue/T.acme.requests", true),
        ("globex|east|g1 traders", "/queue/T.acme.requests", false),
        ("globex|east|g1", "/topic/T.acme.prices.gold", false),
        ("hooli|east|h1", "/queue/T.acme.requests", false),
        ("acme|east|a1 service", "/queue/T.globex.east_g1", true),
        ("acme|east|a1", "/queue/T.globex.orders", false),
        ("acme|east|a1", "/queue/T.hooli.east_h1", false),
        ("cresco-system|east|root", "/queue/T.acme.x", true),
        ("cresco-system|east|root some", "/queue/T.acme.x", false),
    ] {
        let key = Arc::new(SigningKey::generate().unwrap());
        let leaf = mesh.leaf_for(who, &key);
        let recipient = verifier.recipient(leaf.clone(), NOW).unwrap();
        let sender = Sender::new(Credential::new(leaf, key.clone()).unwrap()).unwrap();
        let (digest, when) = (Fingerprint::of(b"body"), Freshness::at(NOW));
        let signed = verifier.verify(digest, &sender.sign(digest, destination, NOW).unwrap(), destination, when);
        let sealed = sender.seal(b"body", destination, &[recipient], NOW).unwrap();
        let opened = verifier.unseal(&sealed, destination, [&*key], when);
        let outcomes = [signed.err(), opened.err()].map(|error| error.map(|error| error.kind()));
        assert_eq!(outcomes, [(!holds).then_some(ErrorKind::Denied); 2], "{who} for {destination}");
    }
}
