use std::borrow::Cow;
use std::collections::HashMap;

use tenantry_core::policy::{Form, Kind};

use super::*;

const PLAIN: &str = "tenant = '*'\nnames = 'plain'";
const LEGACY: (&str, &str) = ("legacy_destinations", "acme=orders,billing.>;globex=jobs");
const ACTIONS: [Action; 4] = [Action::Read, Action::Write, Action::Create, Action::Delete];

/// A broker with these settings and policy files, and an agent of `acme` there.
fn broker(settings: &[(&str, &str)], files: &[&str]) -> (Mesh, TenantPolicy, Principal) {
    let mesh = Mesh::new();
    let records: Vec<_> = files.iter().map(|file| record("east", file)).collect();
    let policy = mesh.change(&mesh.policy(settings), &records);
    let acme = mesh.admit(&policy, "acme|east|a1");
    (mesh, policy, acme)
}

#[test]
fn a_plain_name_is_stored_in_the_subtree_and_presented_as_it_was_given() {
    let (_, policy, acme) = broker(&[LEGACY], &[PLAIN]);
    for (given, stored) in [
        ("/queue/jobs", "T.acme.jobs"),
        ("/queue/jobs.DLQ", "T.acme.jobs.DLQ"),
        ("/queue/east_a1", "T.acme.east_a1"),
        ("/queue/T", "T.acme.T"),
        ("/queue/ActiveMQ.Mine", "T.acme.ActiveMQ.Mine"),
        ("/topic/>", "T.acme.>"),
        ("/topic/*.eu", "T.acme.*.eu"),
        ("/topic/VirtualTopic.x", "T.acme.VirtualTopic.x"),
        ("/queue/Consumer.A.VirtualTopic.x", "T.acme.Consumer.A.VirtualTopic.x"),
        ("/queue/a, topic://b ,orders?x=y,z", "T.acme.a, topic://T.acme.b ,orders?x=y,z"),
        ("/queue/jobs.", "T.acme.jobs.~"),
        ("/topic/.a..b", "T.acme.~.a.~.b"),
        ("/topic/a.~.~b", "T.acme.a.~~.~b"),
        ("/topic/ActiveMQ.Advisory.Consumer.Queue.jobs", "ActiveMQ.Advisory.Consumer.Queue.T.acme.jobs"),
        ("/topic/ActiveMQ.Advisory.*.*.a.>", "ActiveMQ.Advisory.*.*.T.acme.a.>"),
    ] {
        let given = Destination::parse(given);
        assert_eq!(policy.resolve(&acme, given), stored);
        let stored = Destination { name: stored, ..given };
        assert_eq!(policy.present(&acme, stored), given.name);
        assert!(policy.decide(&acme, Action::Read, stored).is_allowed(), "{stored:?}");
    }
    let purge = policy.resolve(&acme, Destination::topic("ActiveMQ.Tenantry.purge.jobs"));
    assert_eq!(purge, "ActiveMQ.Tenantry.purge.T.acme.jobs");
}

#[test]
fn some_names_stay_as_they_are() {
    let (_, policy, acme) = broker(&[LEGACY, ("tenant_namespacing", "false")], &[PLAIN]);
    for name in [
        "/queue/T.globex.x",
        "/queue/T.acme.T.x",
        "/queue/T.acme.orders",
        "/queue/T.acme.ActiveMQ.DLQ",
        "/queue/orders",
        "/queue/orders.DLQ",
        "/topic/billing.>",
        "/topic/global.event",
        "/temp-queue/x",
        "/queue/ActiveMQ.DLQ",
        "/topic/activemq.scheduler.management",
        "/topic/ActiveMQ.Advisory.TempQueue,ActiveMQ.Advisory.TempTopic",
        "/topic/ActiveMQ.Advisory.Consumer.Queue.orders",
        "/topic/ActiveMQ.Advisory.Consumer.Queue.>",
        "/topic/ActiveMQ.Tenantry.queues",
        "/queue/,",
    ] {
        let name = Destination::parse(name);
        assert!(matches!(policy.resolve(&acme, name), Cow::Borrowed(same) if same == name.name), "{name:?}");
        assert_eq!(policy.present(&acme, name), name.name);
    }
    let (_, policy, acme) = broker(&[], &[PLAIN]);
    assert_eq!(policy.resolve(&acme, Destination::topic("global.event")), "T.acme.global.event");
    assert_eq!(reason(&policy, &acme, Action::Read, "ActiveMQ.DLQ"), Reason::BrokersOwn);
}

#[test]
fn only_the_agents_of_a_plain_tenant_have_plain_names() {
    let (mesh, policy, acme) = broker(&[], &[PLAIN, "tenant = 'globex'"]);
    assert!(policy.has_plain_names(&acme));
    let others = ["globex|east|g1", "cresco-system|east|root", "_broker|west|mq"].map(|it| mesh.admit(&policy, it));
    for who in others.iter().chain([&Principal::local()]) {
        let name = Destination::queue("jobs");
        assert_eq!((&*policy.resolve(who, name), policy.form(who, name)), ("jobs", Form::Stored), "{who}");
        assert_eq!(policy.fence_reply_to(who, name), "jobs");
    }
    // A subscription that was made with a plain name is still shown it.
    let later = mesh.change(&policy, &[PolicyRecord { sequence: 1, ..record("east", "tenant = '*'") }]);
    assert_eq!(later.resolve(&acme, Destination::queue("jobs")), "jobs");
    assert_eq!(later.present(&acme, Destination::queue("T.acme.jobs")), "jobs");
}

#[test]
fn the_key_is_printed_and_compared() {
    let [plain, qualified] =
        [PLAIN, "tenant = '*'\nnames = 'qualified'"].map(|it| PolicyFile::parse(it.as_bytes()).unwrap());
    assert_eq!(PolicyFile::parse(plain.to_string().as_bytes()).unwrap(), plain);
    assert_eq!(qualified.rules.difference_from(&plain.rules), ["- names = \"plain\""]);
}

#[test]
fn a_subscription_sees_the_form_that_it_gave() {
    let (_, policy, acme) = broker(&[LEGACY], &[PLAIN]);
    for (given, form) in [
        ("/queue/jobs", Form::Plain),
        ("/queue/orders", Form::Plain),
        ("/temp-queue/x", Form::Plain),
        ("/topic/ActiveMQ.Advisory.Queue", Form::Plain),
        ("/queue/T.acme.a,T.globex.b", Form::Stored),
        ("/topic/ActiveMQ.Advisory.Consumer.Queue.T.acme.a", Form::Stored),
        ("/queue/a,T.acme.b.>", Form::Mixed),
    ] {
        assert_eq!(policy.form(&acme, Destination::parse(given)), form, "{given}");
    }
    let mixed = Destination::queue("a,T.acme.b.>,topic://T.acme.*");
    for (stored, expected) in
        [("T.acme.a", false), ("T.acme.b", true), ("T.acme.b.c.d", true), ("/topic/T.acme.a", true)]
    {
        assert_eq!(mixed.takes_as_stored(Destination::parse(stored)), expected, "{stored}");
    }
}

#[test]
fn a_foreign_reply_to_never_passes_for_a_plain_name() {
    let (_, policy, acme) = broker(&[LEGACY], &[PLAIN]);
    for own in ["orders", "T.acme.jobs", "T.globex.east_g1", "/temp-queue/x"].map(Destination::parse) {
        assert_eq!(policy.fence_reply_to(&acme, own), own.name);
    }
    let fenced = policy.fence_reply_to(&acme, Destination::queue("jobs"));
    let shown = policy.present(&acme, Destination::queue(&fenced));
    let answered = policy.resolve(&acme, Destination::queue(&shown));
    assert_eq!(reason(&policy, &acme, Action::Write, &answered), Reason::OutsideSubtree);
}

#[test]
fn selectors_compare_stored_names() {
    let (_, policy, acme) = broker(&[LEGACY], &[PLAIN]);
    // `@` marks where the prefix belongs.
    for marked in [
        "JMSDestination = 'queue://@a'",
        "'topic://@a' <> JMSReplyTo OR note = 'queue://a'",
        "JMSDestination not in ('queue://@it''s', 'queue://orders', 'topic://@b') AND x IN ('queue://a')",
        "JMSDestination /* it's */ LIKE 'topic://@a.%' ESCAPE '!' -- 'queue://a'\n",
        "JMSDestination LIKE 'queue://%' OR JMSDestination LIKE '%.eu' OR JMSDestination = 'queue://T.acme.a'",
        "myJMSDestination = 'queue://a' OR x = 'JMSDestination' OR y = 'queue://a'",
        "JMSDestination = 'queue://é",
        "JMSDestination = '",
    ] {
        let given = marked.replace('@', "");
        assert_eq!(policy.resolve_selector(&acme, Destination::topic(">"), &given), marked.replace('@', "T.acme."));
        assert_eq!(policy.resolve_selector(&acme, Destination::topic("billing.>"), &given), given);
    }
}

/// Names made of pieces that mean something to a broker, each as a queue or a topic.
fn drawn_names(seed: u64) -> impl Iterator<Item = (Kind, String)> {
    const PIECES: &str = "T|T.|T.acme.|T.acme.|T.globex.|acme|.|.|.|*|>|~|,| |\0|?|x|x|y|é|east_a1|east_a2|queue://|\
        topic://|temp-queue://|ActiveMQ.|ActiveMQ.Advisory.|ActiveMQ.Tenantry.|purge.|Consumer.Queue.|DLQ|orders|\
        billing.|jobs|prices.|VirtualTopic.";
    let (pieces, mut random): (Vec<_>, _) = (PIECES.split('|').collect(), fastrand::Rng::with_seed(seed));
    (0..20_000).map(move |_| {
        let name = (0..random.usize(1..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        (if random.bool() { Kind::Queue } else { Kind::Topic }, name)
    })
}

#[test]
fn presenting_and_resolving_undo_each_other() {
    let (_, policy, acme) = broker(&[LEGACY], &[PLAIN]);
    let (mut changed, mut givers) = (0, HashMap::new());
    for (kind, given) in drawn_names(1) {
        let as_kind = |name| Destination { kind, name };
        let stored = policy.resolve(&acme, as_kind(&given));
        assert_eq!(policy.resolve(&acme, as_kind(&stored)), stored, "resolving {given:?} twice");
        let shown = policy.present(&acme, as_kind(&stored));
        assert_eq!(policy.resolve(&acme, as_kind(&shown)), stored, "{given:?} is shown as {shown:?}");
        let kinds = |name| as_kind(name).members().map(|member| member.kind).collect::<Vec<_>>();
        assert_eq!(kinds(&stored), kinds(&given), "the members of {given:?}");
        // A name that starts with a type prefix, or has a space at either end, would read otherwise without its tenant.
        let has_space_at_an_end = [". ", ".\0", " ?", "\0?"].iter().any(|it| given.contains(it));
        if !(given.contains("T.") || given.contains(',') && given.contains("://") || has_space_at_an_end) {
            assert_eq!(shown, given, "stored as {stored:?}");
            assert_eq!(*givers.entry((kind, stored.to_string())).or_insert_with(|| given.clone()), given);
        }
        changed += usize::from(stored != given);
    }
    assert!(changed > 10_000, "only {changed} names were changed");
}

#[test]
fn resolving_grants_nothing() {
    let rights = "[groups.few]\nread = ['/topic/x.>', '/topic/T.globex.prices.>']\nwrite = ['/queue/y']";
    let globex = "tenant = 'globex'\nnames = 'plain'\n[[share]]\nwith = ['acme']\nread = ['/topic/prices.>']";
    let (mesh, plain, whole) = broker(&[LEGACY], &[&format!("tenant = 'acme'\nnames = 'plain'\n{rights}"), globex]);
    let qualified =
        mesh.change(&plain, &[PolicyRecord { sequence: 1, ..record("east", &format!("tenant = 'acme'\n{rights}")) }]);
    for who in [whole, mesh.admit(&plain, "acme|east|a1 few")] {
        let mut allowed = 0;
        for (kind, given) in drawn_names(2) {
            let name = plain.resolve(&who, Destination { kind, name: &given });
            let stored = Destination { kind, name: &name };
            for action in ACTIONS.into_iter().filter(|action| plain.decide(&who, *action, stored).is_allowed()) {
                allowed += 1;
                assert!(qualified.decide(&who, action, stored).is_allowed(), "{action} {given:?}");
                // Only a name that was written with the other tenant's prefix is ever the other tenant's.
                for member in stored.members().filter(|member| !member.is_advisory()) {
                    let is_shared = given.contains(member.name) && member.name.starts_with("T.globex.prices");
                    assert!(plain.owner(member.name) == Some("acme") || is_shared, "{given:?} reaches {member:?}");
                }
            }
        }
        assert!(allowed > 50, "only {allowed} operations were allowed to {who}");
    }
}

#[test]
fn presenting_an_ordinary_name_allocates_nothing() {
    let (_, policy, acme) = broker(&[LEGACY], &[PLAIN]);
    let allocations = allocation_counter::measure(|| {
        assert_eq!(policy.present(&acme, Destination::queue("T.acme.jobs.eu")), "jobs.eu");
        assert_eq!(policy.resolve(&acme, Destination::queue("T.acme.jobs.eu")), "T.acme.jobs.eu");
    });
    assert_eq!(allocations.count_total, 0);
}
