//! Tenant policies on their way from an operator to brokers and agents.

use tenantry_authority::BrokerState;
use tenantry_core::policy::{Action, Destination, PolicyFile, Settings as BrokerSettings, TenantPolicy};
use tenantry_core::statement;
use tenantry_node::wire::{Enforcement, LostPolicies, Poll, Position};

use super::*;

const SHARING: &str = r#"
tenant = "acme"
limits.rate = 77
[groups.sensors]
write = ["/topic/readings.{agent}"]
[[share]]
with = ["globex", "hooli"]
read = ["/topic/chat"]
write = ["/topic/chat", "/queue/requests"]
[[share]]
with = ["umbrella"]
write = ["/queue/private"]
"#;

impl Service {
    pub(crate) fn apply(&self, files: &[impl AsRef<[u8]>]) {
        let files: Vec<_> = files.iter().map(|file| PolicyFile::parse(file.as_ref()).unwrap()).collect();
        self.apply_policies(&files, false).unwrap();
    }

    fn states(&self) -> Vec<BrokerState> {
        self.status().unwrap().brokers.iter().map(|broker| broker.state).collect()
    }
}

fn limited(tenant: &str, rate: u64) -> String {
    format!("tenant = '{tenant}'\nlimits.rate = {rate}")
}

/// A policy of about 700 KB when signed, so that a few of them fill more than one update.
fn large(tenant: &str, rate: u64) -> String {
    let pattern = format!("'/queue/{}',", "q".repeat(1000));
    format!("{}\n[groups.g]\nread = [{}]", limited(tenant, rate), pattern.repeat(500))
}

fn policy(node: &Node) -> TenantPolicy {
    TenantPolicy::new(BrokerSettings::new([]).unwrap().into(), node.snapshot().bundle.clone())
}

fn rate(node: &Node, tenant: &str) -> Option<u64> {
    policy(node).limits(tenant).rate
}

fn admits(broker: &Node, client: &Node) -> Result<(), ErrorKind> {
    policy(broker).admit(&[leaf(client).der()], now()).map(drop).map_err(|error| error.kind())
}

fn journal(node: &Node) -> String {
    fs::read_to_string(node.dir().join("policies.jsonl")).unwrap()
}

#[test]
fn a_change_reaches_a_running_broker_and_outlasts_a_restart_with_the_region_down() {
    let mut east = Service::region("east");
    let (broker, agent) = (east.live("_broker", "mq"), east.enrol("acme", "a1"));
    assert!(!broker.dir().join("policies.jsonl").exists());
    east.apply(&[limited("acme", 5), limited("*", 1)]);
    wait_until(|| rate(&broker, "acme") == Some(5));
    assert_eq!(rate(&broker, "globex"), Some(1));

    assert!(east.set_suspended(&parse("acme"), true).unwrap());
    east.apply(&[limited("acme", 6)]);
    wait_until(|| rate(&open(broker.dir()), "acme") == Some(6));
    east.stop();
    assert_eq!(admits(&open(broker.dir()), &agent), Err(ErrorKind::Denied));

    east.set_suspended(&parse("acme"), false).unwrap();
    assert!(east.unset_policy(&parse("acme")).unwrap());
    east.start();
    wait_until(|| rate(&broker, "acme") == Some(1));
    assert_eq!(admits(&broker, &agent), Ok(()));
}

#[test]
fn many_policies_come_in_pages_and_one_change_appends_only_itself() {
    let east = Service::region("east");
    let (running, tenants) = (east.enrol("_broker", "running"), ["t0", "t1", "t2", "t3", "t4"]);
    east.apply(&tenants.map(|tenant| large(tenant, 1)));
    running.refresh().unwrap();
    let joining = east.enrol("_broker", "joining");
    for broker in [&running, &joining] {
        assert_eq!(tenants.map(|tenant| rate(broker, tenant)), [Some(1); 5]);
        assert!(!broker.snapshot().bundle.policies().is_incomplete());
    }

    let (before, watcher) = (journal(&joining), Node::open(joining.dir()).unwrap());
    east.apply(&[limited("t0", 2)]);
    joining.refresh().unwrap();
    let appended = journal(&joining).strip_prefix(&before).unwrap().len();
    let appended = appended - joining.snapshot().bundle.policies().checkpoint().unwrap().len();
    assert!((1..1000).contains(&appended), "{appended} bytes were appended");
    wait_until(|| rate(&watcher, "t0") == Some(2));
}

#[test]
fn the_file_of_policies_stays_near_their_size() {
    let east = Service::region("east");
    let broker = east.enrol("_broker", "mq");
    for round in 1..=6 {
        east.apply(&[large("acme", round)]);
        broker.refresh().unwrap();
        assert!(journal(&broker).lines().count() <= 4);
    }
    assert_eq!(rate(&open(broker.dir()), "acme"), Some(6));
}

#[test]
fn a_lost_or_damaged_file_of_policies_admits_no_tenant_and_a_torn_line_is_dropped() {
    let east = Service::region("east");
    east.apply(&[limited("acme", 1)]);
    let (broker, agent) = (east.enrol("_broker", "mq"), east.enrol("acme", "a1"));
    let (path, whole) = (broker.dir().join("policies.jsonl"), journal(&broker));

    fs::write(&path, format!("{whole}{{\"version\":1,\"ke")).unwrap();
    let restarted = open(broker.dir());
    assert_eq!(rate(&restarted, "acme"), Some(1));
    east.apply(&[limited("acme", 2)]);
    restarted.refresh().unwrap();
    assert_eq!(rate(&open(broker.dir()), "acme"), Some(2));

    for (damaged, expected) in [(&whole[..whole.len() / 2], "delete it"), (&whole.replacen(":1,", ":2,", 1), "upgrade")]
    {
        fs::write(&path, damaged).unwrap();
        let refusal = message(Node::open(broker.dir()));
        assert!(refusal.contains("policies.jsonl") && refusal.contains(expected), "{refusal}");
    }
    fs::remove_file(&path).unwrap();
    let restarted = open(broker.dir());
    assert_eq!(admits(&restarted, &agent), Err(ErrorKind::Unavailable));
    restarted.refresh().unwrap();
    assert_eq!((admits(&restarted, &agent), rate(&open(broker.dir()), "acme")), (Ok(()), Some(2)));
}

#[test]
fn an_agent_is_told_its_own_policy_and_only_the_shares_that_it_is_given() {
    let east = Service::region("east");
    let [guest, other_guest, stranger] = ["globex", "hooli", "initech"].map(|tenant| east.enrol(tenant, "g1"));
    east.apply(&[SHARING.to_owned(), limited("globex", 3)]);
    let owner = east.enrol("acme", "a1");
    [&guest, &stranger].iter().for_each(|node| node.refresh().unwrap());
    assert_eq!([rate(&guest, "globex"), rate(&guest, "acme"), rate(&owner, "acme")], [Some(3), None, Some(77)]);
    assert!(["sensors", "umbrella", "private"].iter().all(|secret| !journal(&guest).contains(secret)));
    assert!(journal(&guest).contains("requests") && !journal(&stranger).contains("acme"));

    let verifies =
        |judge: &Node, signer: &Node, to| judge.verify(b"m", &signer.sign(b"m", to).unwrap(), to, None).is_ok();
    let outcomes = || {
        [&owner, &guest].iter().for_each(|node| node.refresh().unwrap());
        let answer = verifies(&guest, &owner, "T.globex.east_g1");
        [verifies(&owner, &guest, "T.acme.requests"), answer, verifies(&guest, &other_guest, "T.acme.chat")]
    };
    assert_eq!(outcomes(), [true; 3]);
    assert!(!verifies(&owner, &stranger, "T.acme.requests") && !verifies(&stranger, &owner, "T.initech.east_g1"));

    stranger.refresh().unwrap();
    let before = journal(&stranger);
    east.apply(&["tenant = 'acme'"]);
    assert_eq!(outcomes(), [false; 3]);
    stranger.refresh().unwrap();
    // It hears only that the region's policies have moved on, which a restored region needs to know.
    let line: serde_json::Value = serde_json::from_str(journal(&stranger).strip_prefix(&before).unwrap()).unwrap();
    let fields: Vec<_> = line["changes"].as_object().unwrap().keys().collect();
    assert_eq!(fields, ["checkpoint", "cursor", "head", "only", "since"], "it was sent a change that is not its own");

    for (tenants, expected) in [("initech", Some(3)), ("", None)] {
        east.configure(|settings| settings.full_bundle_tenants = parse(tenants)).unwrap();
        stranger.refresh().unwrap();
        assert_eq!([rate(&stranger, "globex"), rate(&open(stranger.dir()), "globex")], [expected; 2]);
    }
}

#[test]
fn groups_are_fixed_by_the_token_and_survive_renewal() {
    let east = Service::region("east");
    east.apply(&[SHARING]);
    let sensor = east.try_enrol(&east.token("acme", |spec| spec.groups = parse("sensors,b")), "s1").unwrap();
    for renew in [Node::refresh, Node::renew, Node::rekey] {
        renew(&sensor).unwrap();
        assert_eq!(leaf(&sensor).groups().to_string(), "b,sensors");
    }
    let peer = sensor.verify_der(&[leaf(&sensor).der()]).unwrap();
    sensor.authorize(&peer, Action::Write, "/topic/T.acme.readings.s1").unwrap();
    assert_eq!(kind(sensor.authorize(&peer, Action::Write, "/topic/T.acme.readings.s2")), ErrorKind::Denied);
    assert!(message(east.create_token(&spec("_broker", |spec| spec.groups = parse("g")))).contains("no groups"));
}

#[test]
fn removing_ends_nodes_tokens_and_shares_and_spares_a_later_tenant() {
    let east = Service::region("east");
    east.apply(&[SHARING.to_owned(), limited("globex", 3)]);
    let (broker, old, token) = (east.enrol("_broker", "mq"), east.enrol("globex", "g1"), east.standing_token("globex"));
    assert!(message(east.remove_tenant(&parse("Globex"), true)).contains("did you mean 'globex'?"));
    east.set_suspended(&parse("globex"), true).unwrap();
    let removed = east.remove_tenant(&parse("globex"), true).unwrap();
    assert_eq!((removed.nodes.len(), removed.hosts), (1, vec![parse("acme")]));
    assert!(east.try_enrol(&token, "g2").is_err());
    assert_eq!(kind(east.create_token(&spec("globex", |_| {}))), ErrorKind::Revoked);
    broker.refresh().unwrap();
    let purge = policy(&broker).purges().next().unwrap().1;
    assert!(purge.covers(u64::MAX));

    east.apply(&[limited("globex", 4)]);
    let (later, other) = (east.enrol("globex", "g1"), east.enrol("hooli", "h1"));
    broker.refresh().unwrap();
    assert_eq!((admits(&broker, &old), admits(&broker, &later)), (Err(ErrorKind::Revoked), Ok(())));
    let policy = policy(&broker);
    let reads = |node| {
        let who = policy.admit(&[leaf(node).der()], now()).unwrap();
        policy.decide(&who, Action::Read, Destination::topic("T.acme.chat")).is_allowed()
    };
    assert_eq!([reads(&later), reads(&other)], [false, true]);
    let (_, again) = policy.purges().next().unwrap();
    assert!(
        again.number == purge.number && again.covers(purge.number - 1) && !again.covers(tenantry_node::now_millis())
    );
}

#[test]
fn a_broker_counts_as_current_only_once_its_own_code_says_that_it_enforces() {
    let east = Service::region("east");
    let broker = east.live("_broker", "mq");
    east.apply(&[limited("acme", 1)]);
    wait_until(|| rate(&broker, "acme") == Some(1));
    assert_eq!(east.states(), [BrokerState::TooOld]);
    for (enforces, state) in
        [(Enforcement::Nothing, BrokerState::NotEnforcing), (Enforcement::Everything, BrokerState::Current)]
    {
        broker.report_enforcement(enforces);
        wait_until(|| east.states() == [state]);
    }

    broker.report_enforced(broker.snapshot().bundle.policies().cursor());
    east.apply(&[limited("acme", 3)]);
    wait_until(|| rate(&broker, "acme") == Some(3));
    broker.refresh().unwrap();
    east.enrol("acme", "waits-for-the-report");
    assert_eq!(east.states(), [BrokerState::Lagging], "it has fetched the change, and not acted on it");
    broker.report_enforced(broker.snapshot().bundle.policies().cursor());
    wait_until(|| east.states() == [BrokerState::Current]);

    // A command that uses the stopped broker's directory fetches the change, and does not speak for the broker.
    let command = open(broker.dir());
    drop(broker);
    east.apply(&[limited("acme", 2)]);
    command.refresh().unwrap();
    east.enrol("acme", "waits-for-any-report");
    assert_eq!(east.states(), [BrokerState::Lagging]);
    command.report_enforcement(Enforcement::Logins);
    command.refresh().unwrap();
    wait_until(|| east.states() == [BrokerState::LoginsOnly]);
}

#[test]
fn regions_follow_one_author_through_globals_within_its_scope() {
    let (g1, g2, hub, east) =
        (Service::global("g1"), Service::global("g2"), Service::region("hub"), Service::region("east"));
    let carried = ["t0", "t1", "t2", "t3", "t4"];
    hub.apply(&carried.map(|tenant| large(tenant, 1)));
    hub.apply(&[limited("acme", 1), limited("globex", 2), limited("private", 3), limited("*", 4)]);
    east.configure(|settings| settings.policy_from = Some(parse("hub"))).unwrap();
    let (broker, agent) = (east.live("_broker", "mq"), east.enrol("acme", "a1"));
    g1.admit(&hub, "acme,initech,t0,t1,t2,t3,t4");
    g1.admit(&g2, "acme,globex,initech,t0,t1,t2,t3,t4");
    g2.admit(&east, "*");
    wait_until(|| rate(&broker, "initech") == Some(4) && rate(&broker, "acme") == Some(1));
    assert_eq!(carried.map(|tenant| rate(&broker, tenant)), [Some(1); 5]);
    assert_eq!([rate(&broker, "globex"), rate(&broker, "private")], [None, None]);
    wait_until(|| east.audit_log().contains("tenant 'globex' by region 'hub'"));
    assert!(east.audit_log().contains("out of scope") && !east.audit_log().contains("private"));

    g1.admit(&hub, "acme,globex,initech");
    wait_until(|| rate(&broker, "globex") == Some(2) && rate(&broker, "t0").is_none());
    east.apply(&[limited("acme", 9)]);
    hub.set_suspended(&parse("acme"), true).unwrap();
    wait_until(|| admits(&broker, &agent) == Err(ErrorKind::Denied) && rate(&broker, "acme") == Some(9));

    hub.remove_tenant(&parse("globex"), true).unwrap();
    wait_until(|| broker.snapshot().bundle.is_removed("globex"));
    assert_eq!(policy(&broker).purges().count(), 0);
    assert_eq!(kind(east.create_token(&spec("globex", |_| {}))), ErrorKind::Revoked);

    east.configure(|settings| settings.policy_from = None).unwrap();
    wait_until(|| admits(&open(broker.dir()), &agent) == Ok(()));
    assert_eq!([rate(&broker, "acme"), rate(&broker, "initech")], [Some(9), None]);
    assert!(
        message(east.configure(|settings| settings.policy_from = Some(parse("east")))).contains("its own policies")
    );
}

#[test]
fn a_restore_takes_no_policy_back_and_a_global_or_a_broker_returns_the_lost_ones() {
    for with_global in [true, false] {
        let (global, mut east) = (Service::global("g1"), Service::region("east"));
        if with_global {
            global.admit(&east, "globex");
        }
        let (broker, backup) = (east.enrol("_broker", "mq"), east.path());
        east.apply(&[limited("acme", 1)]);
        east.backup(&backup).unwrap();
        let older: Vec<_> = east.enrol("acme", "a1").snapshot().bundle.policies().own_records().cloned().collect();
        let held = global.policy_cursor().unwrap();
        east.apply(&[limited("acme", 2)]);
        broker.refresh().unwrap();
        let sequence = east.policy_of(&parse("acme")).unwrap().unwrap().sequence;
        wait_until(|| !with_global || global.policy_cursor().unwrap() >= sequence.max(held + 1));

        east.stop();
        east.authority = east.restored(&backup);
        east.resume(&[]).unwrap();
        east.start();
        if !with_global {
            broker.refresh().unwrap();
        }
        wait_until(|| east.policy_of(&parse("acme")).unwrap().unwrap().sequence == sequence);

        let other = Service::region("east");
        other.apply(&[limited("acme", 3)]);
        let forged: Vec<_> = other.enrol("acme", "a1").snapshot().bundle.policies().own_records().cloned().collect();
        let hand_back = |signed| {
            let sender =
                statement::sign(&Poll::new(now(), 0, Position::default()), &broker.snapshot().credential).unwrap();
            let body = serde_json::to_string(&LostPolicies { checkpoint: None, signed }).unwrap();
            broker.client().unwrap().upload("/v1/policies", &sender, &body, 0)
        };
        hand_back(older).unwrap();
        assert_eq!(kind(hand_back(forged)), ErrorKind::Untrusted);
        assert_eq!(rate(&east.enrol("_broker", "new"), "acme"), Some(2));
    }
}

#[test]
fn the_two_sides_of_a_share_verify_each_other_from_regions_that_speak_for_only_one() {
    let (global, east, west) = (Service::global("g1"), Service::region("east"), Service::region("west"));
    global.admit(&east, "acme,globex");
    global.admit(&west, "globex");
    wait_until(|| east.scope("west").is_some());
    let (owner, stranger, guest) = (east.enrol("acme", "a1"), east.enrol("initech", "i1"), west.enrol("globex", "g1"));
    assert_eq!(verdict(&owner, &leaf(&guest)), Err(ErrorKind::Untrusted));

    east.apply(&[SHARING]);
    [&owner, &stranger].iter().for_each(|node| node.refresh().unwrap());
    owner.verify(b"m", &guest.sign(b"m", "T.acme.requests").unwrap(), "T.acme.requests", None).unwrap();
    assert_eq!(verdict(&open(owner.dir()), &leaf(&guest)), Ok(()));
    assert!(stranger.snapshot().bundle.get("west").is_none());

    // The owner goes on hearing of that region's revocations, also through a renewal and after the share has ended.
    east.apply(&["tenant = 'acme'"]);
    west.revoke_node(&guest);
    wait_until(|| owner.renew().is_ok() && verdict(&owner, &leaf(&guest)) == Err(ErrorKind::Revoked));
}

#[test]
fn another_tenants_change_does_not_end_an_agents_long_poll() {
    let east = Service::region("east");
    east.apply(&[limited("acme", 1)]);
    let agent = east.enrol("acme", "a1");
    east.apply(&[limited("globex", 1)]);
    let (snapshot, client) = (agent.snapshot(), agent.client().unwrap());
    let position = Position { since: snapshot.bundle.cursor(), ..Position::default() };
    let poll = Poll { policies: Some(snapshot.bundle.policies().into()), ..Poll::new(now(), 1, position) };
    let started = Instant::now();
    let update = client.post("/v1/bundle", &statement::sign(&poll, &snapshot.credential).unwrap(), 1).unwrap();
    assert!(started.elapsed() >= Duration::from_secs(1));
    assert_eq!(snapshot.bundle.apply(&update, now()).unwrap().0.policies().cursor(), east.policy_cursor().unwrap());
}
