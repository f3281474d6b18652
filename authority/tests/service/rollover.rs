use std::fs;

use tenantry_core::{ErrorKind, Fingerprint};
use tenantry_node::{Node, now};

use crate::{Service, leaf, verdict, wait_until};

fn cas(region: &Service) -> Vec<(Fingerprint, String)> {
    region.status().unwrap().cas.iter().map(|ca| (ca.key, ca.state.clone())).collect()
}

fn signing(region: &Service) -> Fingerprint {
    cas(region).into_iter().find(|(_, state)| *state == "signing").unwrap().0
}

fn issuer(node: &Node) -> Fingerprint {
    node.snapshot().bundle.verify_leaf(leaf(node), leaf(node).validity().not_after).unwrap().issuer()
}

#[test]
fn a_rotation_publishes_first_and_switches_later() {
    let east = Service::region("east");
    let (old, node) = (signing(&east), east.enrol("acme", "a1"));
    let from = east.rotate().unwrap();
    assert!(from >= now() + 86_000 && east.rotate().unwrap() == from);
    node.renew().unwrap();
    assert_eq!((issuer(&node), cas(&east).len()), (old, 2));
    assert_eq!(fs::read_to_string(node.dir().join("ca.pem")).unwrap().matches("BEGIN").count(), 2);
}

#[test]
fn a_node_that_missed_two_rollovers_catches_up_unaided() {
    let east = Service::region("east");
    let (sleeper, broker) = (east.enrol("acme", "a1"), east.live("_broker", "mq"));
    east.configure(|settings| settings.ca_overlap = 4).unwrap();
    for _ in 0..2 {
        let old = signing(&east);
        east.rotate().unwrap();
        wait_until(|| {
            assert_eq!(verdict(&broker, &leaf(&sleeper)), Ok(()));
            signing(&east) != old
        });
    }
    sleeper.renew().unwrap();
    assert_eq!((issuer(&sleeper), verdict(&broker, &leaf(&sleeper))), (signing(&east), Ok(())));
}

#[test]
fn rotating_now_distrusts_the_old_ca_and_honest_nodes_renew_unaided() {
    let east = Service::region("east");
    let (broker, sleeper, revoked) = (east.live("_broker", "mq"), east.enrol("acme", "a1"), east.enrol("acme", "a2"));
    east.revoke_node(&revoked);
    east.rotate().unwrap();
    east.rotate_now().unwrap();
    east.rotate_now().unwrap();
    let new = signing(&east);
    assert_eq!(cas(&east).len(), 1);
    wait_until(|| broker.snapshot().bundle.verify_leaf(leaf(&broker), now()).is_ok_and(|peer| peer.issuer() == new));
    assert_eq!(verdict(&broker, &leaf(&sleeper)), Err(ErrorKind::Untrusted));
    sleeper.refresh().unwrap();
    assert_eq!(verdict(&broker, &leaf(&sleeper)), Ok(()));
    assert!(revoked.refresh().is_err() && revoked.renew().is_err());
}

#[test]
fn a_ca_rolls_over_and_retires_by_itself_and_shortens_leaves_without_a_loop() {
    let east = Service::east(|settings| (settings.ca_ttl, settings.max_message_age) = (8, 1));
    let (first, node) = (east.status().unwrap().cas[0].clone(), east.live("acme", "a1"));
    assert!(east.audit_log().contains("shortened to end with its CA"));
    assert!(leaf(&node).validity().not_after < now() + 10);
    wait_until(|| cas(&east).iter().all(|(key, _)| *key != first.key));
    assert!(now() > first.not_after);
    wait_until(|| node.health().is_ok());
    assert!(east.audit_log().matches("\"renewed\"").count() < 10);
}

#[test]
fn a_region_that_was_down_past_its_cas_end_recovers_unaided() {
    let mut east = Service::east(|settings| settings.ca_ttl = 8);
    let node = east.enrol("acme", "a1");
    east.stop();
    east.configure(|settings| settings.ca_ttl = 86_400).unwrap();
    let end = east.status().unwrap().cas.last().unwrap().not_after;
    wait_until(|| now() > end);
    east.start();
    node.refresh().unwrap();
}
