use std::fs;

use tenantry_authority::{Authority, Settings};
use tenantry_core::{ErrorKind, Tenant};
use tenantry_node::token::{Admits, Token};
use tenantry_node::{enroll, enroll_again, now};

use crate::{Service, kind, leaf, message, open, parse, spec, wait_until};

#[test]
fn the_token_fixes_the_tenant_and_may_fix_the_name() {
    let east = Service::region("east");
    assert_eq!(leaf(&east.enrol("acme", "a1")).identity().to_string(), "acme|east|a1");

    let named = east.token("globex", |spec| spec.agent = Some(parse("a1")));
    assert_eq!(kind(east.try_enrol(&named, "a2")), ErrorKind::Denied);
    assert_eq!(enroll(&east.path(), &named, None).unwrap().to_string(), "globex|east|a1");
    assert!(message(enroll(&east.path(), &east.token("acme", |_| {}), None)).contains("--agent"));
}

#[test]
fn wrong_spent_expired_and_revoked_tokens_are_refused() {
    let east = Service::region("east");
    let twice = east.token("acme", |spec| spec.uses = Some(2));
    let wrong = Token::generate(Admits::Node, parse::<Token>(&twice).endpoint).unwrap().reveal();
    assert!(message(east.try_enrol(&wrong, "a0")).contains("unknown"));
    assert!(east.try_enrol(&twice, "a1").is_ok() && east.try_enrol(&twice, "a2").is_ok());
    assert!(message(east.try_enrol(&twice, "a3")).contains("spent"));

    let standing = east.standing_token("acme");
    assert!(east.try_enrol(&standing, "a3").is_ok());
    assert_eq!(east.tokens().unwrap().len(), 1);
    east.revoke_token(&east.tokens().unwrap()[0].id).unwrap();
    assert_eq!(kind(east.try_enrol(&standing, "a4")), ErrorKind::Denied);

    let (brief, made) = (east.token("acme", |spec| spec.ttl = Some(1)), now());
    wait_until(|| now() > made + 1);
    assert_eq!(kind(east.try_enrol(&brief, "a4")), ErrorKind::Expired);
}

#[test]
fn a_single_use_token_admits_one_of_many_that_race() {
    let east = Service::region("east");
    let (east, token) = (&east, &east.token("acme", |_| {}));
    let admitted = std::thread::scope(|scope| {
        let racers: Vec<_> =
            (0..8).map(|n| scope.spawn(move || east.try_enrol(token, &format!("a{n}")).is_ok())).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).filter(|admitted| *admitted).count()
    });
    assert_eq!((admitted, east.nodes().unwrap().len()), (1, 1));
}

#[test]
fn the_secret_goes_only_to_the_pinned_key_and_is_not_stored() {
    let (east, west) = (Service::region("east"), Service::region("west"));
    let token = east.token("acme", |_| {});
    let mut misled: Token = parse(&token);
    misled.endpoint.url = west.status().unwrap().settings.url;
    assert!(message(east.try_enrol(&misled.reveal(), "a1")).contains("not the pinned"));
    assert!(!west.audit_log().contains("refused"));

    east.try_enrol(&token, "a1").unwrap();
    for file in fs::read_dir(east.dir()).unwrap() {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains(misled.secret().as_str()));
    }
}

#[test]
fn a_damaged_token_is_named_before_anything_is_sent() {
    let east = Service::region("east");
    let token = east.token("acme", |_| {});
    for cut in 12..token.len() {
        assert!(message(token[..cut].parse::<Token>()).contains("checksum"));
    }
    assert_eq!(kind(token.replacen("tenantry1", "tenantry2", 1).parse::<Token>()), ErrorKind::UnsupportedVersion);
    assert!(message(format!("{token} {}", east.token("acme", |_| {})).parse::<Token>()).contains("more than one"));
    let invitation = Service::global("g1").invitation(&east, "acme");
    assert!(message(east.try_enrol(&invitation, "a1")).contains("region join"));
}

#[test]
fn failures_are_rate_limited_without_locking_a_good_token_out() {
    let east = Service::region("east");
    let token = east.token("acme", |_| {});
    let wrong = Token::generate(Admits::Node, parse::<Token>(&token).endpoint).unwrap().reveal();
    let (dir, mut attempts) = (east.path(), 0);
    wait_until(|| {
        attempts += 1;
        message(enroll(&dir, &wrong, Some(&parse("a1")))).contains("too many failed attempts")
    });
    assert!(attempts > 20);
    assert!(east.try_enrol(&token, "a1").is_ok());
}

#[test]
fn a_name_in_use_goes_to_no_other_key_until_its_holder_has_lapsed() {
    let east = Service::region("east");
    let (holder, token) = (east.enrol("acme", "a1"), east.token("acme", |_| {}));
    assert!(message(east.try_enrol(&token, "a1")).contains("in use"));
    assert!(message(east.try_enrol(&east.token("acme", |spec| spec.replicas = true), "a1")).contains("in use"));
    assert_ne!(leaf(&east.enrol("globex", "a1")).uid(), leaf(&holder).uid());

    east.configure(|settings| (settings.leaf_ttl, settings.grace) = (2, 0)).unwrap();
    let brief = east.enrol("acme", "a2");
    wait_until(|| now() > leaf(&brief).validity().not_after);
    assert_ne!(leaf(&east.try_enrol(&token, "a2").unwrap()).uid(), leaf(&brief).uid());
    assert!(message(brief.renew()).contains("grace"));
}

#[test]
fn replicas_share_a_name_with_their_own_keys() {
    let east = Service::region("east");
    let token = east.token("acme", |spec| (spec.replicas, spec.uses) = (true, None));
    let [first, second] = [(); 2].map(|()| leaf(&east.try_enrol(&token, "web").unwrap()));
    assert!(first.identity() == second.identity() && first.uid() != second.uid() && first.key() != second.key());
    assert_eq!(east.enrol("acme", "a1").lookup(&parse("web")).unwrap().len(), 2);
    assert!(east.enrol("globex", "a1").lookup(&parse("web")).is_err());
    assert!(message(east.try_enrol(&east.token("acme", |_| {}), "web")).contains("in use"));
}

#[test]
fn a_lost_reply_strands_no_one() {
    let mut east = Service::region("east");
    let (dir, token, agent) = (east.path(), east.token("acme", |_| {}), parse("a1"));
    east.stop();
    assert_eq!(kind(enroll(&dir, &token, Some(&agent))), ErrorKind::Unavailable);
    east.start();
    let [lost, with_new_token, under_new_name] = [(); 3].map(|()| east.twin(&dir));
    enroll(&lost, &token, Some(&agent)).unwrap();

    enroll(&dir, &token, Some(&agent)).unwrap();
    assert_eq!(kind(enroll(&under_new_name, &token, Some(&parse("a2")))), ErrorKind::Denied);
    assert_eq!(kind(enroll(&under_new_name, &east.token("globex", |_| {}), Some(&agent))), ErrorKind::Denied);
    enroll(&with_new_token, &east.token("acme", |_| {}), Some(&agent)).unwrap();
    assert_eq!(leaf(&open(&dir)).uid(), leaf(&open(&with_new_token)).uid());
    assert_eq!(east.nodes().unwrap().len(), 1);
}

#[test]
fn enrolling_an_enrolled_directory_changes_nothing() {
    let east = Service::region("east");
    let (node, token) = (east.enrol("acme", "a1"), east.token("acme", |_| {}));
    enroll(node.dir(), &token, Some(&parse("a1"))).unwrap();
    assert!(message(enroll(node.dir(), &token, Some(&parse("a2")))).contains("already enrolled"));
    assert_eq!((leaf(&open(node.dir())), east.tokens().unwrap().len()), (leaf(&node), 1));

    assert_eq!(enroll_again(node.dir(), &token, Some(&parse("a2"))).unwrap().to_string(), "acme|east|a2");
    assert_ne!(leaf(&open(node.dir())).key(), leaf(&node).key());
}

#[test]
fn no_token_makes_a_service_or_an_agent_with_hosts() {
    let east = Service::region("east");
    for bad in [
        spec("acme", |spec| spec.tenant = Tenant::authority()),
        spec("acme", |spec| spec.hosts = vec!["mq".into()]),
        spec("_broker", |spec| spec.hosts.clear()),
        spec("_broker", |spec| spec.hosts = vec!["mq:1".into()]),
        spec("acme", |spec| spec.uses = Some(0)),
        spec("acme", |spec| spec.ttl = Some(u64::MAX)),
    ] {
        assert_eq!(kind(east.create_token(&bad)), ErrorKind::InvalidArgument, "{bad:?}");
    }
    assert_eq!(kind(Service::global("g1").create_token(&spec("acme", |_| {}))), ErrorKind::WrongPurpose);
}

#[test]
fn init_leaves_an_existing_service_as_it_is() {
    let east = Service::region("east");
    let key = east.status().unwrap().key;
    let again = Authority::init_region(east.dir(), &parse("east"), Settings::new(parse("https://127.0.0.1:1")));
    assert!(message(again).contains("already holds"));
    assert_eq!(east.status().unwrap().key, key);
}

#[test]
fn replacing_keeps_a_good_key_for_unsealing_and_drops_a_revoked_pending_one() {
    let east = Service::region("east");
    let (node, revoked) = (east.enrol("acme", "a1"), east.enrol("acme", "a2"));
    east.revoke_node(&revoked);
    fs::copy(revoked.dir().join("key.pem"), node.dir().join("enrol-key.pem")).unwrap();
    fs::write(node.dir().join("cert.pem"), "damaged").unwrap();
    enroll_again(node.dir(), &east.token("acme", |_| {}), Some(&parse("a3"))).unwrap();
    assert_eq!(open(node.dir()).snapshot().retired_keys[0].public(), leaf(&node).key());
}

#[test]
fn a_token_given_as_a_file_name_is_not_echoed() {
    let token = Service::region("east").token("acme", |_| {});
    let refusal = message(tenantry_node::read_token(token.as_ref()));
    assert!(refusal.contains("use --token") && !refusal.contains(&token[60..90]));
}
