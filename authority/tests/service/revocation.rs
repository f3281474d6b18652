use std::fs;

use tenantry_authority::Target;
use tenantry_core::{ErrorKind, Tenant};
use tenantry_node::{enroll, enroll_again};

use crate::{Service, kind, leaf, message, parse, verdict, wait_until};

#[test]
fn a_revocation_reaches_a_waiting_node_and_spares_the_others() {
    let east = Service::region("east");
    let (broker, a1, a2) = (east.live("_broker", "mq"), east.enrol("acme", "a1"), east.enrol("acme", "a2"));
    assert_eq!(east.would_revoke(&Target::Agent(parse("acme"), parse("a2"))).unwrap().len(), 1);
    east.revoke_node(&a1);
    wait_until(|| verdict(&broker, &leaf(&a1)) == Err(ErrorKind::Revoked));
    assert_eq!(verdict(&broker, &leaf(&a2)), Ok(()));
    a2.renew().unwrap();
}

#[test]
fn a_revoked_node_learns_it_and_gets_nothing_more() {
    let east = Service::region("east");
    let (a1, a2) = (east.enrol("acme", "a1"), east.enrol("acme", "a2"));
    east.revoke_node(&a1);
    for refusal in [a1.refresh(), a1.renew(), a1.rekey(), a1.lookup(&parse("a2")).map(drop)] {
        assert_eq!(kind(refusal), ErrorKind::Revoked);
    }
    assert_eq!(verdict(&a1, &leaf(&a1)), Err(ErrorKind::Revoked));
    assert!(a2.lookup(&parse("a1")).is_err());
}

#[test]
fn the_key_is_barred_for_good_and_the_name_until_a_newer_token_names_it() {
    let east = Service::region("east");
    let named = || east.token("acme", |spec| (spec.agent, spec.replicas, spec.uses) = (Some(parse("a1")), true, None));
    let (stolen, standing) = (named(), east.standing_token("acme"));
    let node = east.try_enrol(&stolen, "a1").unwrap();
    east.revoke_node(&node);
    for token in [&stolen, &standing, &east.token("acme", |_| {})] {
        assert_eq!(kind(east.try_enrol(token, "a1")), ErrorKind::Revoked);
    }

    let same_key = east.path();
    fs::create_dir(&same_key).unwrap();
    fs::copy(node.dir().join("key.pem"), same_key.join("key.pem")).unwrap();
    for (token, agent) in [(&stolen, "a1"), (&named(), "a1"), (&standing, "a9")] {
        assert_eq!(kind(enroll(&same_key, token, Some(&parse(agent)))), ErrorKind::Revoked);
    }

    enroll_again(node.dir(), &named(), None).unwrap();
    node.refresh().unwrap();
    assert_eq!(kind(east.try_enrol(&stolen, "a1")), ErrorKind::Revoked);
}

#[test]
fn a_uid_revokes_one_replica_and_a_name_all() {
    let east = Service::region("east");
    let token = east.token("acme", |spec| (spec.replicas, spec.uses) = (true, None));
    let [first, second, third] = [(); 3].map(|()| east.try_enrol(&token, "web").unwrap());
    assert_eq!(east.revoke(&Target::Uid(leaf(&first).uid().clone())).unwrap().len(), 1);
    assert!(first.renew().is_err() && second.renew().is_ok());
    assert_eq!(east.revoke(&Target::Agent(parse("acme"), parse("web"))).unwrap().len(), 2);
    assert!(second.renew().is_err() && third.renew().is_err());
}

#[test]
fn revoking_a_tenant_is_one_entry_and_voids_its_tokens() {
    let east = Service::region("east");
    let (broker, token, other) = (east.enrol("_broker", "mq"), east.standing_token("acme"), east.enrol("globex", "g1"));
    let nodes = ["a1", "a2", "a3"].map(|agent| east.try_enrol(&token, agent).unwrap());
    assert_eq!(east.revoke(&Target::Tenant(parse("acme"))).unwrap().len(), 3);
    let reborn = east.enrol("acme", "a1");

    broker.refresh().unwrap();
    let revoked = broker.snapshot().bundle.get("east").unwrap().record.as_ref().unwrap().revoked.clone();
    assert_eq!((revoked.tenants.len(), revoked.nodes.len()), (1, 0));
    for node in &nodes {
        assert_eq!((verdict(&broker, &leaf(node)), kind(node.renew())), (Err(ErrorKind::Revoked), ErrorKind::Revoked));
    }
    assert_eq!(kind(east.try_enrol(&token, "a4")), ErrorKind::Denied);
    assert_eq!((verdict(&broker, &leaf(&other)), verdict(&broker, &leaf(&reborn))), (Ok(()), Ok(())));

    east.revoke(&Target::Tenant(parse("acme"))).unwrap();
    broker.refresh().unwrap();
    assert_eq!(verdict(&broker, &leaf(&reborn)), Err(ErrorKind::Revoked));
}

#[test]
fn a_misspelt_target_is_an_error_and_a_repeat_is_not() {
    let east = Service::region("east");
    let target = Target::Agent(parse("acme"), parse("a1"));
    east.enrol("acme", "a1");
    for misspelt in
        [Target::Agent(parse("acme"), parse("al")), Target::Tenant(parse("acne")), Target::Tenant(Tenant::broker())]
    {
        assert!(message(east.revoke(&misspelt)).contains("tenantry list"));
    }
    assert_eq!([east.revoke(&target).unwrap().len(), east.revoke(&target).unwrap().len()], [1, 0]);
}

#[test]
fn a_revocation_lasts_as_long_as_a_signature_could_verify_or_the_node_renew() {
    let east = Service::east(|settings| (settings.max_message_age, settings.grace) = (1000, 2000));
    let (broker, node) = (east.enrol("_broker", "mq"), east.enrol("acme", "a1"));
    east.configure(|settings| settings.leaf_ttl = 60).unwrap();
    node.renew().unwrap();
    east.revoke_node(&node);
    let listed_until = || {
        broker.refresh().unwrap();
        broker.snapshot().bundle.get("east").unwrap().record.as_ref().unwrap().revoked.nodes[leaf(&node).uid()]
    };
    let longest_leaf = leaf(&broker).validity().not_after;
    assert!(listed_until() >= longest_leaf + 2000);
    east.configure(|settings| settings.max_message_age = 5000).unwrap();
    assert!(listed_until() >= longest_leaf + 5000);
}

#[test]
fn status_names_the_brokers_that_have_yet_to_fetch_a_revocation() {
    let east = Service::region("east");
    let (prompt, _late, node) =
        (east.enrol("_broker", "prompt"), east.enrol("_broker", "late"), east.enrol("acme", "a1"));
    let behind = || -> Vec<_> {
        east.status().unwrap().nodes.unwrap().brokers_behind.iter().map(|it| it.agent.to_string()).collect()
    };
    assert!(behind().is_empty());
    east.revoke_node(&node);
    east.enrol("_broker", "new");
    assert_eq!(behind(), ["late", "prompt"]);
    prompt.refresh().unwrap();
    wait_until(|| behind() == ["late"]);
}
