use std::fs;

use tenantry_core::ca::{LeafSpec, RegionCa};
use tenantry_core::{Credential, ErrorKind, SigningKey, statement};
use tenantry_node::client::Client;
use tenantry_node::token::Token;
use tenantry_node::wire::{Poll, Position, Renew};
use tenantry_node::{Node, now};

use crate::{Service, kind, leaf, message, open, parse, verdict, wait_until};

fn client(region: &Service) -> Client {
    Client::new(&parse::<Token>(&region.token("acme", |_| {})).endpoint).unwrap()
}

fn renewal(credential: &Credential, iat: u64) -> String {
    statement::sign(&Renew { iat, csr: None, jwt: None, position: Position::default() }, credential).unwrap()
}

#[test]
fn renewal_keeps_the_uid_and_the_key_unless_asked() {
    let east = Service::region("east");
    let node = east.enrol("acme", "a1");
    let first = leaf(&node);
    node.refresh().unwrap();
    assert_eq!(leaf(&node), first);
    node.renew().unwrap();
    assert!(leaf(&node) != first && leaf(&node).key() == first.key());
    node.rekey().unwrap();
    assert!(leaf(&node).key() != first.key() && leaf(&node).uid() == first.uid());
    assert_eq!(open(node.dir()).snapshot().retired_keys[0].public(), first.key());
}

#[test]
fn a_lost_reply_to_a_renewal_or_a_rekey_strands_no_one() {
    let mut east = Service::region("east");
    let node = east.enrol("acme", "a1");
    open(&east.twin(node.dir())).renew().unwrap();
    node.renew().unwrap();

    east.stop();
    assert_eq!(kind(node.rekey()), ErrorKind::Unavailable);
    east.start();
    let lost = open(&east.twin(node.dir()));
    lost.rekey().unwrap();
    node.refresh().unwrap();
    assert_eq!(leaf(&node).key(), leaf(&lost).key());
    node.renew().unwrap();
}

#[test]
fn a_replaced_key_can_neither_renew_nor_rekey_nor_enrol() {
    let east = Service::region("east");
    let node = east.enrol("acme", "a1");
    let (stolen, fresh) = (open(&east.twin(node.dir())), east.path());
    node.rekey().unwrap();
    assert!(message(stolen.renew()).contains("replaced"));
    assert!(message(stolen.rekey()).contains("replaced"));
    fs::create_dir(&fresh).unwrap();
    fs::copy(stolen.dir().join("key.pem"), fresh.join("key.pem")).unwrap();
    assert!(tenantry_node::enroll(&fresh, &east.token("acme", |_| {}), Some(&parse("a1"))).is_err());
    node.renew().unwrap();
}

#[test]
fn a_renewal_is_judged_by_the_stored_key_and_gives_the_stored_identity() {
    let east = Service::region("east");
    let (victim, client) = (east.enrol("acme", "a1").snapshot().credential.clone(), client(&east));
    let claim = |key: &std::sync::Arc<SigningKey>| {
        let (identity, uid) = (parse("cresco-system|east|root"), victim.leaf().uid());
        let spec = LeafSpec { identity: &identity, uid, key: key.public(), hosts: &[], lifetime: 600 };
        let leaf = RegionCa::generate(&parse("east"), now(), 600).unwrap().issue(spec, now()).unwrap();
        client.post("/v1/renew", &renewal(&Credential::new(leaf, key.clone()).unwrap(), now()), 0)
    };
    assert_eq!(kind(claim(&SigningKey::generate().unwrap().into())), ErrorKind::Untrusted);
    let issued: tenantry_node::wire::Issued = serde_json::from_str(&claim(victim.key()).unwrap()).unwrap();
    assert_eq!(issued.leaf.identity(), victim.leaf().identity());
}

#[test]
fn a_request_must_be_fresh_and_made_for_its_route() {
    let east = Service::region("east");
    let (credential, client) = (east.enrol("acme", "a1").snapshot().credential.clone(), client(&east));
    for skewed in [now() - 45, now() + 45] {
        client.post("/v1/renew", &renewal(&credential, skewed), 0).unwrap();
    }
    for skewed in [now() - 600, now() + 600] {
        assert!(message(client.post("/v1/renew", &renewal(&credential, skewed), 0)).contains("clock"));
    }
    let poll = statement::sign(&Poll::new(now() - 600, 0, Position::default()), &credential).unwrap();
    assert_eq!(kind(client.post("/v1/renew", &poll, 0)), ErrorKind::WrongPurpose);
    assert!(!client.post("/v1/bundle", &poll, 0).unwrap().is_empty(), "a wrong clock must not hold a revocation up");
}

#[test]
fn a_node_renews_itself_through_three_lifetimes() {
    let east = Service::east(|settings| settings.leaf_ttl = 2);
    let node = east.live("acme", "a1");
    let first = leaf(&node).validity().not_after;
    wait_until(|| leaf(&node).validity().not_after >= first + 6);
    assert!(east.audit_log().matches("\"renewed\"").count() <= 8, "it renews in a loop");
}

#[test]
fn an_offline_node_says_so_and_renews_within_its_grace_period() {
    let mut east = Service::east(|settings| settings.leaf_ttl = 2);
    let dir = east.enrol("acme", "a1").dir().to_owned();
    east.stop();
    let node = Node::open(dir).unwrap();
    assert!(message(node.health()).contains("cannot reach"));
    wait_until(|| node.health().is_err_and(|error| error.kind() == ErrorKind::Expired));

    east.configure(|settings| settings.leaf_ttl = 600).unwrap();
    east.start();
    wait_until(|| node.health().is_ok());
    assert_eq!(verdict(&node, &leaf(&node)), Ok(()));
}

#[test]
fn the_store_does_not_grow_with_renewals() {
    let mut east = Service::on_sqlite();
    let credential = east.enrol("acme", "a1").snapshot().credential.clone();
    let mut size_after = |renewals: u32| {
        let client = client(&east);
        (0..renewals).for_each(|_| drop(client.post("/v1/renew", &renewal(&credential, now()), 0).unwrap()));
        east.stop();
        let size = fs::metadata(east.dir().join("authority.db")).unwrap().len();
        east.start();
        size
    };
    assert_eq!(size_after(5), size_after(200));
}
