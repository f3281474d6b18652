use tenantry_core::policy::Expiring;
use tenantry_core::{ErrorKind, Fingerprint, Leaf, Result, Uid, statement};
use tenantry_node::client::Client;
use tenantry_node::token::Token;
use tenantry_node::wire::{self, AskRenewals, Found, MAX_EXPIRING};
use tenantry_node::{Node, now};

use crate::{Service, kind, leaf, parse};

fn post(region: &Service, asker: &Node, signed: &str, body: &str) -> Result<Vec<Leaf>> {
    let client = Client::new(&parse::<Token>(&region.token("acme", |_| {})).endpoint)?;
    let claims = AskRenewals { iat: now(), digest: Fingerprint::of(signed.as_bytes()) };
    let reply = client.upload("/v1/renewals", &statement::sign(&claims, &asker.snapshot().credential)?, body, 0)?;
    Ok(wire::from_json::<Found>("the reply", reply)?.leaves)
}

fn ask(region: &Service, asker: &Node, question: &[Expiring]) -> Result<Vec<Leaf>> {
    let body = wire::to_json(&question)?;
    post(region, asker, &body, &body)
}

/// A leaf that the node could have held before its current one.
fn earlier(node: &Node) -> Expiring {
    let current = Expiring::from(&leaf(node));
    Expiring { not_after: current.not_after - 1, ..current }
}

#[test]
fn a_broker_hears_only_of_a_later_leaf_whose_uid_and_key_it_names() {
    let east = Service::region("east");
    let broker = east.enrol("_broker", "mq");
    let [renewed, idle, rekeyed, revoked, unseen] = ["a", "b", "c", "d", "e"].map(|name| east.enrol("acme", name));
    let question = [
        earlier(&renewed),
        Expiring::from(&leaf(&idle)),
        earlier(&rekeyed),
        earlier(&revoked),
        Expiring { key: earlier(&renewed).key, ..earlier(&unseen) },
        Expiring { uid: Uid::random().unwrap(), ..earlier(&unseen) },
    ];
    rekeyed.rekey().unwrap();
    east.revoke_node(&revoked);
    assert_eq!(ask(&east, &broker, &question).unwrap(), [leaf(&renewed)]);
}

#[test]
fn only_an_active_broker_of_the_region_may_ask() {
    let (east, other) = (Service::region("east"), Service::region("east"));
    let (broker, agent) = (east.enrol("_broker", "mq"), east.enrol("acme", "a1"));
    let question = [earlier(&agent)];
    assert_eq!(ask(&east, &broker, &question).unwrap().len(), 1);
    assert_eq!(kind(ask(&east, &agent, &question)), ErrorKind::WrongPurpose);
    assert_eq!(kind(ask(&east, &other.enrol("_broker", "mq"), &question)), ErrorKind::Untrusted);
    assert_eq!(kind(post(&east, &broker, "[]", &wire::to_json(&question).unwrap())), ErrorKind::BadSignature);
    east.revoke_node(&broker);
    assert_eq!(kind(ask(&east, &broker, &question)), ErrorKind::Revoked);
}

#[test]
fn one_question_holds_up_to_its_limit() {
    let east = Service::region("east");
    let (broker, agent) = (east.enrol("_broker", "mq"), east.enrol("acme", "a1"));
    let mut question = vec![Expiring { uid: Uid::random().unwrap(), ..earlier(&agent) }; MAX_EXPIRING - 1];
    question.push(earlier(&agent));
    assert_eq!(ask(&east, &broker, &question).unwrap(), [leaf(&agent)]);
    question.push(earlier(&agent));
    assert_eq!(kind(ask(&east, &broker, &question)), ErrorKind::TooLarge);
}
