use tenantry_core::Peer;
use tenantry_core::policy::RenewalWatch;

use super::*;

const END: u64 = NOW + LIFETIME;
const HALF: u64 = NOW + LIFETIME / 2;

/// One enrolment, to which leaves can be issued at any time.
struct Holder {
    identity: Identity,
    uid: Uid,
    key: SigningKey,
}

impl Holder {
    fn new(identity: &str) -> Self {
        Self { identity: identity.parse().unwrap(), uid: Uid::random().unwrap(), key: SigningKey::generate().unwrap() }
    }

    fn leaf(&self, mesh: &Mesh, groups: &str, at: u64) -> Leaf {
        let Self { identity, uid, key } = self;
        let spec = LeafSpec { identity, uid, key: key.public(), hosts: &[], lifetime: LIFETIME };
        let ca = &mesh.cas[usize::from(identity.region.as_str() == "west")];
        ca.issue_in_groups(spec, &groups.parse().unwrap(), at).unwrap()
    }

    fn peer(&self, mesh: &Mesh, policy: &TenantPolicy, groups: &str, at: u64) -> Peer {
        policy.bundle().verify_leaf(self.leaf(mesh, groups, at), at).unwrap()
    }

    fn connect(&self, mesh: &Mesh, policy: &TenantPolicy, at: u64) -> Principal {
        policy.admit_peer(self.peer(mesh, policy, "", at)).unwrap()
    }
}

#[test]
fn only_a_later_leaf_of_the_same_enrolment_and_key_is_taken_over() {
    let mesh = Mesh::new();
    let (policy, holder) = (mesh.policy(&[]), Holder::new("acme|east|a1"));
    let who = holder.connect(&mesh, &policy, NOW);
    let take = |from: &Holder, at| policy.take_over(&who, &from.peer(&mesh, &policy, "sensors", at), END - 1);

    let renewed = take(&holder, HALF).unwrap();
    assert_eq!((renewed.not_after(), renewed.groups().to_string()), (Some(HALF + LIFETIME), "sensors".into()));
    assert!(policy.recheck(&renewed, END + 1).is_ok() && policy.recheck(&who, END + 1).is_err());

    assert_eq!(take(&holder, NOW), None);
    let rekeyed = Holder { uid: holder.uid.clone(), ..Holder::new("acme|east|a1") };
    assert_eq!(take(&rekeyed, HALF), None);
    let enrolled_again = Holder { uid: Uid::random().unwrap(), ..holder };
    assert_eq!(take(&enrolled_again, HALF), None);
    let renamed = Holder { uid: rekeyed.uid, identity: "acme|east|a2".parse().unwrap(), ..enrolled_again };
    assert_eq!(take(&renamed, HALF), None);
}

#[test]
fn a_revocation_another_region_or_another_role_prevents_it() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let is_taken = |identity: &str, groups: &str, is_revoked: bool, now: u64| {
        let holder = Holder::new(identity);
        let (who, newer) = (holder.connect(&mesh, &policy, NOW), holder.peer(&mesh, &policy, groups, HALF));
        let revoked = if is_revoked { vec![newer.leaf()] } else { Vec::new() };
        super::policy(&[], mesh.bundle("acme", &revoked)).take_over(&who, &newer, now).is_some()
    };
    for identity in ["acme|east|a1", "_broker|east|mq", "cresco-system|east|root"] {
        assert!(is_taken(identity, "", false, END) && !is_taken(identity, "", true, END), "{identity}");
    }
    assert!(!is_taken("acme|west|a1", "", false, END));
    assert!(!is_taken("cresco-system|east|root", "sensors", false, END));
    assert!(!is_taken("acme|east|a1", "", false, HALF + LIFETIME));
}

/// Runs a broker second by second, with clients that connected at these times and renew at 60% if `renews`. It gives
/// the size of each question, and the number of clients that were closed.
fn simulate(starts: &[u64], renews: bool, until: u64) -> (Vec<usize>, usize) {
    let mesh = Mesh::new();
    let (policy, mut watch, mut questions) = (mesh.policy(&[]), RenewalWatch::default(), Vec::new());
    let holders: Vec<_> = starts.iter().map(|start| (Holder::new("acme|east|a1"), *start)).collect();
    let mut connected: Vec<_> = holders.iter().map(|(it, start)| it.connect(&mesh, &policy, *start)).collect();
    for now in (HALF..until).step_by(10) {
        for who in &mut connected {
            if let Some(renewed) = watch.renewed(&policy, who, now * 1000) {
                *who = renewed;
            }
        }
        connected.retain(|who| who.not_after() > Some(now));
        let question = watch.question(now * 1000);
        let latest = |(holder, start): &(Holder, u64)| {
            holder.peer(&mesh, &policy, "", now - (now - start) % (LIFETIME * 6 / 10))
        };
        let asked = holders.iter().filter(|(it, _)| renews && question.iter().any(|leaf| leaf.uid == it.uid));
        watch.answer(&asked.map(latest).collect::<Vec<_>>());
        questions.extend(Some(question.len()).filter(|size| *size > 0));
    }
    (questions, starts.len() - connected.len())
}

#[test]
fn clients_that_renew_together_cost_one_question() {
    assert_eq!(simulate(&[NOW; 50], true, END + 10), (vec![50], 0));
}

#[test]
fn clients_that_renew_at_all_times_cost_at_most_eight_questions_in_a_lifetime() {
    let starts: Vec<_> = (0..60).map(|index| NOW + index * LIFETIME / 100).collect();
    let (questions, closed) = simulate(&starts, true, HALF + 2 * LIFETIME);
    assert!(closed == 0 && (2..=16).contains(&questions.len()), "{closed} closed after {questions:?}");
}

#[test]
fn a_client_that_does_not_renew_is_asked_about_until_its_end_and_ever_more_often() {
    let (questions, closed) = simulate(&[NOW], false, END + LIFETIME);
    assert!(closed == 1 && (5..=10).contains(&questions.len()), "{closed} closed after {questions:?}");
}

#[test]
fn the_region_hears_nothing_of_other_regions_agents_or_of_clients_that_have_left() {
    let mesh = Mesh::new();
    let policy = mesh.policy(&[]);
    let asked = |identity: &str, stays: bool| {
        let (who, mut watch) = (Holder::new(identity).connect(&mesh, &policy, NOW), RenewalWatch::default());
        for now in [HALF].into_iter().chain(stays.then_some(END - 1)) {
            assert_eq!(watch.renewed(&policy, &who, now * 1000), None);
        }
        watch.question((END - 1) * 1000).len()
    };
    assert_eq!([asked("acme|east|a1", true), asked("acme|west|a1", true), asked("acme|east|a1", false)], [1, 0, 0]);
}
