//! Virtual topics, forwards and dead letters.

use tenantry_core::policy::CopyKind::{Forward, VirtualTopic};

use super::*;

const LEGACY: (&str, &str) =
    ("legacy_destinations", "acme=VirtualTopic.x,Consumer.A.>,orders;globex=Consumer.B.>,jobs");

#[test]
fn a_virtual_topic_and_its_queues_name_each_other() {
    for (topic, pattern) in [
        ("T.acme.VirtualTopic.x", "T.acme.Consumer.*.VirtualTopic.x"),
        ("T.acme.VirtualTopic.x.y", "T.acme.Consumer.*.VirtualTopic.x.y"),
        ("VirtualTopic.x", "Consumer.*.VirtualTopic.x"),
    ] {
        assert_eq!(Destination::topic(topic).virtual_topic_queues().as_deref(), Some(pattern));
        assert_eq!(Destination::queue(topic).virtual_topic_queues(), None);
        let queue = pattern.replace('*', "A");
        assert_eq!(Destination::queue(&queue).feeding_virtual_topic().as_deref(), Some(topic));
        assert_eq!(Destination::topic(&queue).feeding_virtual_topic(), None);
    }
    for other in ["T.acme.VirtualTopic", "T.acme.x.VirtualTopic.y", "T.VirtualTopic.x", "VirtualTopic.>", "T.", "T"] {
        assert_eq!(Destination::topic(other).virtual_topic_queues(), None, "{other}");
    }
    for other in ["T.acme.Consumer.VirtualTopic.x", "Consumer.A.B.VirtualTopic.x", "Consumer.A.VirtualTopic"] {
        assert_eq!(Destination::queue(other).feeding_virtual_topic(), None, "{other}");
    }
}

#[test]
fn a_copy_is_decided_by_who_reads_the_place_where_it_lands() {
    let shared = ("broker_shared_destinations", "VirtualTopic.all,global.event");
    let policy = Mesh::new().policy(&[LEGACY, shared, ("tenant_namespacing", "false")]);
    for (from, to, by_virtual_topic, by_forward) in [
        ("VirtualTopic.x", "Consumer.A.VirtualTopic.x", true, true),
        ("VirtualTopic.x", "Consumer.B.VirtualTopic.x", false, false),
        ("VirtualTopic.x", "Consumer.operator.VirtualTopic.x", true, true),
        ("VirtualTopic.unowned", "Consumer.B.VirtualTopic.unowned", false, true),
        ("VirtualTopic.all", "Consumer.B.VirtualTopic.all", true, true),
        ("T.acme.a", "orders", true, true),
        ("T.acme.a", "T.globex.a", false, false),
        ("T.acme.a", "jobs", false, false),
        ("T.acme.a", "global.event", false, true),
        ("T.acme.a", "east_a1", false, true),
    ] {
        let allowed = |kind| policy.decide_copy(from, to, kind).is_allowed();
        assert_eq!((allowed(VirtualTopic), allowed(Forward)), (by_virtual_topic, by_forward), "{from} to {to}");
    }
}

#[test]
fn dead_letters_stay_with_their_tenant() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[LEGACY]);
    assert_eq!(policy.temporary_dead_letter_queue("acme").as_deref(), Some("T.acme.temporary.DLQ"));
    for not_a_tenant in ["", "*", "globex.x", "_broker"] {
        assert_eq!(policy.temporary_dead_letter_queue(not_a_tenant), None);
    }
    assert_eq!(policy.dead_letter_queue("orders.DLQ").as_deref(), Some("orders.DLQ"));
    assert_eq!(policy.hand_back_queue("orders.DLQ").as_deref(), Some("orders.DLQ.DLQ"));
    assert_eq!(policy.hand_back_queue("unowned"), None);
    check(&policy, &mesh.admit(&policy, "acme|east|a1"), &[("orders.DLQ.DLQ", true, true)]);
    check(&policy, &mesh.admit(&policy, "globex|east|g1"), &[("orders.DLQ.DLQ", false, false)]);

    let clash = mesh.policy(&[("legacy_destinations", "acme=orders;globex=orders.DLQ.DLQ")]);
    assert_eq!(clash.hand_back_queue("orders.DLQ"), None);
}

#[test]
fn a_queue_that_is_taken_for_an_inbox_is_told_which_region_it_clashes_with() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[("broker_regions", "order")]);
    let who = mesh.admit(&policy, "acme|east|a1");
    let line = |name| policy.decide(&who, Action::Read, Destination::queue(name)).line(&who, Action::Read, name);
    assert!(line("T.acme.order_events").ends_with("('order' is a region, so this names its agent 'events')"));
    assert!(line("T.acme.order_events").contains("inboxes = false"));
    assert!(line("T.acme.orders_events").starts_with("ALLOW"));
}
