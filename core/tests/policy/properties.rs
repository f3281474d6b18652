use std::collections::HashSet;

use super::*;

const PIECES: &[&str] = &[
    "T",
    "T.",
    "T.acme.",
    "T.acme.",
    "T.globex.",
    "T.globex.",
    "T.acme-2.",
    "T.*.",
    "acme",
    "globex",
    ".",
    ".",
    "*",
    ">",
    ".>",
    ".*",
    ",",
    ",",
    " ",
    "\t",
    "\0",
    "?",
    "?a=b",
    "x",
    "x",
    "east_a1",
    "queue://",
    "topic://",
    "temp-queue://",
    "/",
    ":",
    "ActiveMQ.Advisory.",
    "Consumer.Queue.",
    "\u{a0}",
    "orders",
    "billing.",
];

/// Whether any of ActiveMQ's matchers could attach `pattern` to `name`. It errs towards yes: a wildcard on either side
/// matches, and so does anything after a `>`.
fn may_meet(pattern: &str, name: &str) -> bool {
    let (mut left, mut right) = (pattern.split('.'), name.split('.'));
    loop {
        match (left.next(), right.next()) {
            (None, None) | (Some(">"), _) | (_, Some(">")) => return true,
            (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {}
            _ => return false,
        }
    }
}

#[test]
fn no_destination_is_allowed_to_two_tenants() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[("legacy_destinations", "acme=orders;globex=billing.>")]);
    let tenants = ["acme|east|a1", "globex|east|a1", "acme-2|east|a1"].map(|it| mesh.admit(&policy, it));
    let mut random = fastrand::Rng::with_seed(7);
    let mut reached = [(); 3].map(|()| HashSet::new());
    for _ in 0..100_000 {
        let name: String = (0..random.usize(1..7)).map(|_| PIECES[random.usize(..PIECES.len())]).collect();
        let destination = if random.bool() { Destination::queue(&name) } else { Destination::topic(&name) };
        for (who, reached) in tenants.iter().zip(&mut reached) {
            let actions = [Action::Read, Action::Write, Action::Create, Action::Delete];
            if actions.iter().any(|&action| policy.decide(who, action, destination).is_allowed()) {
                // Advisory topics are shared, take no writes, and are filtered message by message.
                let own = destination.members().filter(|it| !it.name.starts_with("ActiveMQ.Advisory."));
                reached.extend(own.map(|member| member.name.to_owned()));
            }
        }
    }
    for (index, mine) in reached.iter().enumerate() {
        assert!(mine.len() > 100, "only {} names were allowed", mine.len());
        for theirs in reached[index + 1..].iter().flatten() {
            assert_eq!(mine.iter().find(|name| may_meet(name, theirs)), None, "meets {theirs:?}");
        }
    }
}

#[test]
fn allowing_allocates_nothing() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[("legacy_destinations", "acme=billing.>")]);
    let [tenant, bridge] = ["acme|east|a1", "_broker|west|mq"].map(|it| mesh.admit(&policy, it));
    let names = ["T.acme.x", "T.acme.east_a1.y", "billing.eu", "T.acme.x, topic://T.acme.>"];
    let allocations = allocation_counter::measure(|| {
        for name in names {
            assert!(policy.decide(&tenant, Action::Read, Destination::queue(name)).is_allowed());
            assert!(policy.decide(&bridge, Action::Read, Destination::queue(name)).is_allowed());
        }
    });
    assert_eq!(allocations.count_total, 0);
}
