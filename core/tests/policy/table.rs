use tenantry_core::policy::{AdvisorySubject, Creator, Operation};

use super::*;

#[test]
fn a_tenant_has_its_own_subtree() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let rows = [
        ("T.acme.orders", true, true),
        ("/topic/T.acme.orders", true, true),
        ("T.acme.order_events", true, true),
        ("T.acme.east_a1", true, true),
        ("T.acme.east_a1.replies", true, true),
        ("T.acme.east_a1.>", true, false),
        ("T.acme.east_a2", false, true),
        ("T.acme.east_a1_", false, true),
        ("T.acme.west_a1", false, true),
        ("T.acme.west_b1.replies", false, true),
        ("T.acme.west_b1.>", false, false),
        ("/topic/T.acme.east_a2", true, true),
        ("/topic/T.acme.>", true, false),
        ("T.acme.jobs.>", true, false),
        ("T.acme.jobs.*.done", true, false),
        ("T.acme.jobs.>.done", false, false),
        ("T.acme.>", false, false),
        ("T.acme.*", false, false),
        ("T.acme.*.x", false, false),
        ("T.acme.east*", false, false),
        ("T.acme", false, false),
        ("T.acme.", false, false),
        ("T.acme..x", false, false),
        ("T.acme.x\ny", false, false),
        ("T.globex.x", false, false),
        ("T.acme2.x", false, false),
        ("T.ACME.x", false, false),
        ("T.*.x", false, false),
        ("/topic/T.>", false, false),
        (">", false, false),
        ("orders", false, false),
        ("acme.orders", false, false),
        ("east_a1", false, false),
        ("agent.event", false, false),
        ("ActiveMQ.DLQ", false, false),
        ("ActiveMQ.Statistics.Broker", false, false),
        ("activemq.scheduler.management", false, false),
        ("T.acme.x,T.acme.y", true, true),
        ("T.acme.x,topic://T.acme.>", true, false),
        ("T.acme.x,topic:// T.acme.y", true, true),
        ("/topic/T.acme.x,queue://T.acme.>", false, false),
        ("T.acme.x,T.globex.x", false, false),
        ("T.globex.x,T.acme.x", false, false),
        ("T.acme.x,temp-queue://T.acme.y", false, false),
        (" T.acme.x?consumer.exclusive=true", true, true),
        (",", false, false),
        ("", false, false),
    ];
    check(&policy, &mesh.admit(&policy, "acme|east|a1"), &rows);
}

#[test]
fn creating_follows_write_and_deleting_follows_read() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let me = mesh.admit(&policy, "acme|east|a1");
    assert_eq!(reason(&policy, &me, Action::Create, "T.acme.east_a2"), Reason::WriteToInbox);
    assert_eq!(reason(&policy, &me, Action::Delete, "T.acme.east_a2"), Reason::PeerInbox);
    assert_eq!(reason(&policy, &me, Action::Delete, "T.acme.east_a1"), Reason::OwnInbox);
    assert_eq!(reason(&policy, &me, Action::Delete, "T.acme.jobs.>"), Reason::WildcardWrite);
}

#[test]
fn a_name_has_a_limit() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let me = mesh.admit(&policy, "acme|east|a1");
    let name = |length: usize| format!("T.acme.{}", "x".repeat(length - 7));
    assert_eq!(reason(&policy, &me, Action::Write, &name(1024)), Reason::OwnSubtree);
    assert_eq!(reason(&policy, &me, Action::Write, &name(1025)), Reason::TooLong);
}

#[test]
fn superusers_and_local_clients_have_everything() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let rows = ["T.acme.east_a1", "T.*.x", ">", "orders", "ActiveMQ.Quarantine"].map(|name| (name, true, true));
    check(&policy, &mesh.admit(&policy, "cresco-system|east|root"), &rows);
    check(&policy, &Principal::local(), &rows);
}

#[test]
fn flat_names_add_to_the_subtree() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[("tenant_namespacing", "false")]);
    let rows = [
        ("east_a1", true, true),
        ("east_a2", false, true),
        ("west_a1", false, false),
        ("acme", true, true),
        ("acme.>", true, false),
        ("globex.x", false, false),
        ("agent.event", true, true),
        ("agent.other", false, false),
        ("*.event", false, false),
        ("T.acme.x", true, true),
        ("T.globex.x", false, false),
    ];
    let me = mesh.admit(&policy, "acme|east|a1");
    check(&policy, &me, &rows);
    assert_eq!(policy.stamp(&me, "agent.event"), "acme");
    assert_eq!(policy.stamp(&Principal::local(), "agent.event"), "default");
    assert_eq!(policy.stamp(&Principal::local(), "T.globex.x"), "globex");
}

#[test]
fn legacy_names_count_as_their_tenants() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[("legacy_destinations", "acme=orders,billing.>; globex=jobs")]);
    let rows = [
        ("orders", true, true),
        ("orders.DLQ", true, true),
        ("orders.more", false, false),
        ("orders.>", false, false),
        ("billing", true, true),
        ("billing.eu.*", true, false),
        ("jobs", false, false),
        ("*", false, false),
    ];
    check(&policy, &mesh.admit(&policy, "acme|east|a1"), &rows);
}

#[test]
fn dead_letters_stay_with_their_owner() {
    let policy = Mesh::new().policy(&[]);
    assert_eq!(policy.dead_letter_queue("T.acme.x").as_deref(), Some("T.acme.x.DLQ"));
    assert_eq!(policy.dead_letter_queue("T.acme.x.DLQ").as_deref(), Some("T.acme.x.DLQ"));
    assert_eq!(policy.dead_letter_queue("orders"), None);
}

#[test]
fn a_wildcard_skips_the_dead_letters_that_it_does_not_ask_for() {
    let skips = |pattern, matched, role| Destination::parse(pattern).skips(Destination::parse(matched), role);
    let roles = [Role::Tenant, Role::Bridge, Role::Superuser, Role::Local];
    assert_eq!(roles.map(|role| skips("T.acme.x.>", "T.acme.x.y.DLQ", role)), [true, true, false, false]);
    for (pattern, matched) in [
        ("T.acme.x.>", "T.acme.x.y"),
        ("T.acme.x.*.DLQ", "T.acme.x.y.DLQ"),
        ("T.acme.x.y.DLQ, T.acme.z", "T.acme.x.y.DLQ"),
        ("/topic/T.acme.>", "/topic/T.acme.x.DLQ"),
    ] {
        assert!(!skips(pattern, matched, Role::Tenant), "{pattern}");
    }
}

#[test]
fn a_temporary_destination_is_read_by_its_creator_and_written_by_its_tenant() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let [me, peer, other] = ["acme|east|a1", "acme|west|a2", "globex|east|a1"].map(|it| mesh.admit(&policy, it));
    let may = |creator| [Action::Read, Action::Write].map(|it| policy.decide_temporary(&me, it, creator).is_allowed());
    assert_eq!(may(Creator::ThisConnection), [true, true]);
    assert_eq!(may(Creator::Other(&peer)), [false, true]);
    assert_eq!(may(Creator::Other(&other)), [false, false]);
    assert_eq!(may(Creator::Unknown), [false, false]);
    let named = |name| policy.decide_named_temporary(&me, Action::Write, name, Creator::ThisConnection).is_allowed();
    assert!(named("ID:host.example-1:1:1") && named("T.acme.app:1"));
    assert!(!named("activemq.Scheduler.Management:1") && !named("T.globex.x:1"));
}

#[test]
fn advisories_are_read_only_and_filtered() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let [me, peer, other] = ["acme|east|a1", "acme|west|a2", "globex|east|a1"].map(|it| mesh.admit(&policy, it));
    let rows = [
        ("/topic/ActiveMQ.Advisory.TempQueue,ActiveMQ.Advisory.TempTopic", true, false),
        ("/topic/ActiveMQ.Advisory.>", true, false),
        ("/topic/ActiveMQ.Advisory.Consumer.Queue.>", true, false),
        ("/topic/ActiveMQ.Advisory.Consumer.Queue.T.acme.x", true, false),
        ("/topic/ActiveMQ.Advisory.Consumer.Queue.T.globex.x", false, false),
        ("/topic/ActiveMQ.Advisory.Consumer.Queue.orders", false, false),
        ("/topic/ActiveMQ.Advisory.Invented.Queue.T.acme.x", false, false),
        ("/topic/ActiveMQ.Advisory.Consumer.Queue", false, false),
        ("/topic/ActiveMQ.Advisory.NetworkBridge", false, false),
        ("/topic/ActiveMQ.Advisory.Queue,T.globex.x", false, false),
        ("/queue/ActiveMQ.Advisory.Queue", false, false),
    ];
    check(&policy, &me, &rows);
    let sees = |subject| policy.may_see(&me, subject);
    assert!(sees(AdvisorySubject::Client(&peer)) && !sees(AdvisorySubject::Client(&other)));
    let about = |name| sees(AdvisorySubject::Destination(Destination::queue(name)));
    assert!(about("T.acme.east_a2") && !about("T.globex.x") && !about("T.acme.x,T.globex.x") && !about(","));
    let message_on = |name| sees(AdvisorySubject::Message(Destination::queue(name)));
    assert!(message_on("T.acme.x") && !message_on("T.acme.east_a2") && !message_on("T.globex.x"));
}

#[test]
fn operations_go_by_role() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let operations = [Operation::ActAsBroker, Operation::UseForeignId, Operation::Xa, Operation::ScheduleRepeats];
    let may = |who: Principal| operations.map(|it| policy.decide_operation(&who, it).is_allowed());
    assert_eq!(may(mesh.admit(&policy, "acme|east|a1")), [false; 4]);
    assert_eq!(may(mesh.admit(&policy, "cresco-system|east|root")), [false, false, true, true]);
    assert_eq!(may(mesh.admit(&policy, "_broker|west|mq")), [true, true, false, false]);
    assert_eq!(may(Principal::local()), [true; 4]);
}

#[test]
fn a_denial_is_one_line_whatever_the_name_holds() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let me = mesh.admit(&policy, "acme|east|a1");
    let line = policy.decide(&me, Action::Read, Destination::queue("x\n'y")).line(&me, Action::Read, "x\n'y");
    assert!(line.starts_with(r"DENY READ 'x\n\'y' for acme|east|a1 : a malformed name"), "{line}");
}
