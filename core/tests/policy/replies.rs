//! Answers to a guest's requests.

use tenantry_core::policy::{Creator, Kind, MAX_REPLY_GRANTS, REPLY_SECONDS, ReplyGrants, ReplyTo};

use super::shares::ACME;
use super::*;

const REQUESTS: Destination<'_> = Destination { kind: Kind::Queue, name: "T.acme.requests" };
const INBOX: Destination<'_> = Destination { kind: Kind::Queue, name: "T.globex.east_g1" };

fn remember(
    policy: &TenantPolicy,
    grants: &mut ReplyGrants,
    from: &Principal,
    to: Destination<'_>,
    reply_to: ReplyTo<'_>,
) {
    policy.reply_grants(from, None, to, reply_to).into_iter().for_each(|grant| grants.insert(grant, NOW));
}

fn answers(policy: &TenantPolicy, grants: &ReplyGrants, who: &Principal, to: Destination<'_>, now: u64) -> bool {
    policy.decide_reply(policy.decide(who, Action::Write, to), grants, who, to, now).is_allowed()
}

#[test]
fn the_owner_answers_for_a_time_while_the_share_lasts() {
    let mesh = Mesh::new();
    let (policy, mut grants) = (mesh.governed(&[ACME]), ReplyGrants::default());
    let [guest, owner, service, sensor, other] =
        ["globex|east|g1", "acme|east|a1", "acme|east|a2 service", "acme|east|s1 sensors", "initech|east|i1"]
            .map(|who| mesh.admit(&policy, who));
    assert!(!answers(&policy, &grants, &owner, INBOX, NOW));
    remember(&policy, &mut grants, &guest, REQUESTS, ReplyTo::Named(INBOX));

    let end = NOW + REPLY_SECONDS;
    let allowed = [&owner, &service, &sensor, &other].map(|who| answers(&policy, &grants, who, INBOX, end));
    assert_eq!(allowed, [true, true, false, false]);
    assert!(!answers(&policy, &grants, &owner, INBOX, end + 1));
    for elsewhere in
        ["T.globex.east_g2", "T.globex.east_g1.below", "/topic/T.globex.east_g1", "T.globex.east_g1,T.globex.x"]
    {
        assert!(!answers(&policy, &grants, &owner, Destination::parse(elsewhere), NOW), "{elsewhere}");
    }
    for change in [record("east", "tenant = 'acme'"), PolicyRecord { removed: true, ..blank("east", "globex") }] {
        assert!(!answers(&mesh.change(&policy, &[change]), &grants, &owner, INBOX, NOW));
    }
    grants.expire(end);
    assert_eq!(grants.len(), 1);
    grants.expire(end + 1);
    assert!(grants.is_empty());

    remember(&policy, &mut grants, &guest, Destination::topic("T.acme.VirtualTopic.asks"), ReplyTo::Named(INBOX));
    assert_eq!([&service, &sensor].map(|who| answers(&policy, &grants, who, INBOX, NOW)), [true, false]);
}

#[test]
fn only_the_guests_own_inbox_or_temporary_destination_is_granted() {
    let mesh = Mesh::new();
    let policy = mesh.governed(&[ACME]);
    let [guest, peer, owner] = ["globex|east|g1", "globex|east|g2", "acme|east|a1"].map(|who| mesh.admit(&policy, who));
    let named = |name| ReplyTo::Named(Destination::parse(name));
    for (reply_to, granted) in [
        (named("T.globex.east_g1.replies"), 1),
        (ReplyTo::Temporary("t", Creator::ThisConnection), 1),
        (ReplyTo::Temporary("t", Creator::Other(&peer)), 0),
        (ReplyTo::Temporary("t", Creator::Unknown), 0),
        (named("T.globex.east_g2"), 0),
        (named("T.globex.orders"), 0),
        (named("T.globex.east_g1.>"), 0),
        (named("T.globex.east_g1.a,T.globex.orders"), 0),
        (named("T.initech.east_g1"), 0),
    ] {
        assert_eq!(policy.reply_grants(&guest, None, REQUESTS, reply_to).len(), granted, "{reply_to:?}");
    }
    assert!(policy.reply_grants(&guest, None, Destination::queue("T.acme.unshared"), ReplyTo::Named(INBOX)).is_empty());
    assert!(policy.reply_grants(&peer, Some("globex|east|g1"), REQUESTS, ReplyTo::Named(INBOX)).is_empty());

    let (mut grants, temporary) = (ReplyGrants::default(), Destination { kind: Kind::Temporary, name: "t" });
    remember(&policy, &mut grants, &guest, REQUESTS, ReplyTo::Temporary("t", Creator::ThisConnection));
    assert!(answers(&policy, &grants, &owner, temporary, NOW));
    grants.forget_temporary("t");
    assert!(!answers(&policy, &grants, &owner, temporary, NOW));
}

#[test]
fn across_a_link_both_tenants_must_be_carried() {
    let mesh = Mesh::new();
    for (carried, granted) in [("west=acme,globex", 1), ("west=acme", 0), ("west=globex", 0)] {
        let policy = mesh.change(&mesh.policy(&[("bridge_tenants", carried)]), &[record("east", ACME)]);
        let grants = |from, sender| policy.reply_grants(from, sender, REQUESTS, ReplyTo::Named(INBOX)).len();
        let (bridge, local) = (mesh.admit(&policy, "_broker|west|mq"), Principal::local());
        assert_eq!(grants(&bridge, Some("globex|east|g1")), granted, "{carried}");
        assert_eq!([grants(&bridge, Some("globex|east|g2")), grants(&bridge, None)], [0, 0]);
        assert_eq!(grants(&local, Some("globex|east|g1")), 1);
    }
}

#[test]
fn a_flood_of_requests_costs_only_its_own_tenant() {
    let mesh = Mesh::new();
    let (policy, mut grants) = (mesh.governed(&[ACME]), ReplyGrants::default());
    let [guest, flood, owner] =
        ["globex|east|g1", "initech|east|i1", "acme|east|a1"].map(|who| mesh.admit(&policy, who));
    remember(&policy, &mut grants, &guest, REQUESTS, ReplyTo::Named(INBOX));
    for number in 0..=MAX_REPLY_GRANTS {
        remember(
            &policy,
            &mut grants,
            &flood,
            REQUESTS,
            ReplyTo::Temporary(&number.to_string(), Creator::ThisConnection),
        );
    }
    assert_eq!(grants.len(), MAX_REPLY_GRANTS + 1);
    let temporary = |name| Destination { kind: Kind::Temporary, name };
    let allowed = [INBOX, temporary("0"), temporary("1")].map(|to| answers(&policy, &grants, &owner, to, NOW));
    assert_eq!(allowed, [true, false, true]);
}
