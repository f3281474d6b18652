//! Groups inside a tenant.

use tenantry_core::policy::{AdvisorySubject, Creator, Inspection};

use super::*;

const ACME: &str = r#"
tenant = "acme"
[groups.sensors]
write = ["/topic/readings.{agent}.>"]
read = ["/queue/commands.{agent}", "/topic/alerts.{region}_{agent}"]
[groups.workers]
read = ["/queue/jobs.*", "/queue/tasks.>", "/queue/mail.DLQ", "/queue/Consumer.mail.VirtualTopic.signups"]
write = ["/queue/tasks.>"]
[groups.queues]
read = ["/queue/>", "/topic/VirtualTopic.public"]
[groups.everything]
read = ["/queue/>", "/topic/>"]
"#;

#[test]
fn a_leaf_carries_its_groups() {
    let mesh = Mesh::new();
    let leaf = Leaf::from_der(mesh.leaf("acme|east|a1 b,a,b").der()).unwrap();
    assert_eq!(leaf.groups().to_string(), "a,b");
    assert!(mesh.leaf("acme|east|a1").groups().is_empty());
    let other_pki = mesh.policy(&[("security_regional_ca", "false")]);
    assert_eq!(other_pki.admit(&[leaf.der()], NOW).unwrap().groups(), leaf.groups());
}

#[test]
fn an_agent_has_the_union_of_its_groups_rights_and_its_inbox() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME]);
    let sensor = mesh.admit(&policy, "acme|east|s1 sensors,unknown");
    check(
        &policy,
        &sensor,
        &[
            ("/topic/T.acme.readings.s1.heat", false, true),
            ("/topic/T.acme.readings.s1", false, true),
            ("/topic/T.acme.readings.s10.heat", false, false),
            ("/queue/T.acme.readings.s1.heat", false, false),
            ("/queue/T.acme.commands.s1", true, false),
            ("/queue/T.acme.commands.*", false, false),
            ("/queue/T.acme.commands.s1.>", false, false),
            ("/topic/T.acme.alerts.east_s1", true, false),
            ("/topic/T.acme.alerts.west_s1", false, false),
            ("/queue/T.acme.commands.s1,T.acme.commands.s2", false, false),
            ("/queue/T.globex.commands.s1", false, false),
            ("/queue/T.acme.east_s1", true, true),
            ("/queue/T.acme.east_s2", false, false),
            ("/queue/T.acme.jobs.a", false, false),
        ],
    );
    assert!(policy.decide_temporary(&sensor, Action::Read, Creator::ThisConnection).is_allowed());
    let both = mesh.admit(&policy, "acme|east|s1 sensors,workers");
    check(&policy, &both, &[("/queue/T.acme.commands.s1", true, false), ("/queue/T.acme.jobs.*", true, false)]);
    check(&policy, &both, &[("/queue/T.acme.jobs.>", false, false), ("/queue/T.acme.tasks.*.x.>", true, false)]);
    check(&policy, &mesh.admit(&policy, "acme|east|a1"), &[("/queue/T.acme.anything", true, true)]);
}

#[test]
fn a_group_that_no_policy_defines_has_only_its_inbox() {
    let mesh = Mesh::new();
    for policy in [mesh.policy(&[]), mesh.governed(&[ACME])] {
        for tenant in ["acme", "cresco-system"] {
            let who = mesh.admit(&policy, &format!("{tenant}|east|a1 unknown"));
            assert_eq!(reason(&policy, &who, Action::Read, &format!("T.{tenant}.orders")), Reason::UndefinedGroups);
            check(&policy, &who, &[(&format!("T.{tenant}.east_a1"), true, true), ("T.globex.x", false, false)]);
        }
    }
}

#[test]
fn the_default_group_binds_agents_with_no_group_and_no_superuser() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&["tenant = '*'\n[groups.default]\nread = ['/topic/>']", ACME]);
    let rows = [("/topic/T.globex.>", true, false), ("/topic/T.globex.x", true, false), ("T.globex.x", false, false)];
    check(&policy, &mesh.admit(&policy, "globex|east|g1"), &rows);
    check(&policy, &mesh.admit(&policy, "globex|east|g1 other"), &[("/topic/T.globex.x", false, false)]);
    check(&policy, &mesh.admit(&policy, "acme|east|a1"), &[("T.acme.x", true, true)]);
    check(&policy, &mesh.admit(&policy, "cresco-system|east|root"), &[("T.globex.x", true, true)]);
    let reader = mesh.admit(&policy, "globex|east|g1");
    assert_eq!(reason(&policy, &reader, Action::Delete, "/topic/T.globex.x"), Reason::OutsideGroups);
}

#[test]
fn a_wildcard_right_reaches_no_copy_of_what_it_does_not_cover() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME]);
    check(
        &policy,
        &mesh.admit(&policy, "acme|east|w1 workers"),
        &[
            ("T.acme.jobs.DLQ", false, false),
            ("T.acme.tasks.a.DLQ", true, true),
            ("T.acme.mail.DLQ", true, false),
            ("T.acme.Consumer.mail.VirtualTopic.signups", true, false),
        ],
    );
    check(
        &policy,
        &mesh.admit(&policy, "acme|east|q1 queues"),
        &[
            ("T.acme.Consumer.q.VirtualTopic.public", true, false),
            ("T.acme.Consumer.q.VirtualTopic.secret", false, false),
            ("T.acme.Consumer.q.VirtualTopic.secret.DLQ", false, false),
            ("T.acme.east_a2", false, false),
            ("T.acme.>", false, false),
        ],
    );
}

#[test]
fn rights_cover_legacy_names_and_no_flat_shared_ones() {
    let mesh = Mesh::new();
    let settings = [("legacy_destinations", "acme=jobs.>,other;globex=tasks.>"), ("tenant_namespacing", "false")];
    let policy = mesh.change(&mesh.policy(&settings), &[record("east", ACME)]);
    let rows = [("jobs.a", true, false), ("other", false, false), ("tasks.a", false, false), ("east_w1", true, true)];
    let worker = mesh.admit(&policy, "acme|east|w1 workers");
    check(&policy, &worker, &rows);
    check(&policy, &worker, &[("global.event", false, false), ("east_w2", false, false)]);
}

#[test]
fn without_inboxes_every_queue_is_ordinary() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&["tenant = 'acme'\ninboxes = false"]);
    check(&policy, &mesh.admit(&policy, "acme|east|a1"), &[("T.acme.east_a2", true, true), ("T.acme.>", true, false)]);
    check(&policy, &mesh.admit(&policy, "acme|east|a1 g"), &[("T.acme.east_a1", false, false)]);
    check(&policy, &mesh.admit(&policy, "globex|east|g1"), &[("T.globex.east_g2", false, true)]);
}

#[test]
fn an_agents_name_never_widens_a_right() {
    let mesh = Mesh::new();
    let rights = "['/queue/{agent}.>', '/topic/{agent}.>', '/queue/orders.{agent}', '/queue/in.x-{agent}.*']";
    let policy = mesh.governed(&[&format!("tenant = 'acme'\n[groups.g]\nread = {rights}\nwrite = {rights}")]);
    let special = ["T", "DLQ", "Consumer", "VirtualTopic", "temporary", "east_victim", "ActiveMQ"];
    let ordinary = ["a", "a1", "a-1", "a_1", "x-a", "globex", "victim"];
    let segments = [&special[..], &ordinary, &["*", ">", "orders", "in", "x-a1"]].concat();
    let (mut random, mut allowed) = (fastrand::Rng::with_seed(14), 0);
    for agent in special.into_iter().chain(ordinary) {
        let who = mesh.admit(&policy, &format!("acme|east|{agent} g"));
        for _ in 0..3000 {
            let name: Vec<_> = (0..random.usize(1..5)).map(|_| segments[random.usize(..segments.len())]).collect();
            let (kind, action) =
                (random.choice(["queue", "topic"]).unwrap(), [Action::Read, Action::Write][random.usize(..2)]);
            let tenant = random.choice(["acme", "acme", "globex"]).unwrap();
            let text = format!("/{kind}/T.{tenant}.{}", name.join("."));
            let decision = policy.decide(&who, action, Destination::parse(&text));
            if decision.reason() == Reason::GroupRight {
                let is_its_own =
                    name[0] == agent || name == ["orders", agent] || name[..2] == ["in", &format!("x-{agent}")];
                let is_the_brokers =
                    ["Consumer", "VirtualTopic", "temporary"].contains(&name[0]) || name == ["orders", "DLQ"];
                let is_inbox = kind == "queue" && name[0] == "east_victim";
                assert!(tenant == "acme" && is_its_own && !is_the_brokers && !is_inbox, "{agent} may {action} {text}");
                allowed += 1;
            } else {
                assert!(!decision.is_allowed() || name[0] == format!("east_{agent}"), "{agent} may {action} {text}");
            }
        }
    }
    assert!(allowed > 500, "only {allowed} were allowed");
}

#[test]
fn a_group_sees_only_the_advisories_and_contents_that_it_has_rights_to() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME]);
    let [worker, everything, plain, guest, root, bridge] = [
        "acme|east|w1 workers",
        "acme|east|e1 everything",
        "acme|east|a1",
        "globex|east|g1",
        "cresco-system|east|r",
        "_broker|east|mq",
    ]
    .map(|who| mesh.admit(&policy, who));
    let [tasks, dead, other] = ["T.acme.tasks.a", "T.acme.tasks.a.DLQ", "T.acme.other"].map(Destination::queue);
    for (subject, by_worker) in [
        (AdvisorySubject::Destination(tasks), true),
        (AdvisorySubject::Destination(other), false),
        (AdvisorySubject::Message(other), false),
        (AdvisorySubject::Client(&worker), true),
        (AdvisorySubject::Client(&plain), false),
        (AdvisorySubject::Temporary(&plain), true),
    ] {
        assert_eq!([&worker, &everything, &guest].map(|who| policy.may_see(who, subject)), [by_worker, true, false]);
    }

    let replay = |from, to| Inspection::Replay { from, to };
    for (inspection, expected) in [
        (Inspection::List(tasks), [true, true, true, true]),
        (Inspection::Peek(other), [false, true, true, true]),
        (Inspection::Purge(Destination::queue("T.acme.tasks.>")), [false; 4]),
        (Inspection::Purge(Destination::queue("T.acme.tasks.a,T.acme.tasks.b")), [false; 4]),
        (replay(dead, tasks), [true, false, true, true]),
        (replay(dead, other), [false, false, true, true]),
        (replay(tasks, tasks), [false; 4]),
        (replay(dead, Destination::queue("T.globex.x")), [false; 4]),
        (Inspection::Connections, [false, true, true, true]),
        (Inspection::Connection(&worker), [false, true, true, true]),
        (Inspection::Connection(&guest), [false, false, false, true]),
    ] {
        let allowed = |who| policy.decide_inspection(who, inspection).is_allowed();
        assert_eq!([&worker, &everything, &plain, &root].map(allowed), expected, "{inspection:?}");
        assert!(!allowed(&bridge));
    }
}
