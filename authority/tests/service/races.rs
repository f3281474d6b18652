//! Requests that are decided at the same time, and that the store must tell apart.

use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use tenantry_authority::Target;
use tenantry_core::{ErrorKind, Result};

use crate::{Service, leaf, open, parse, verdict};

const RACERS: usize = 8;

fn race<T: Send>(work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (start, work) = (&Barrier::new(RACERS), &work);
    thread::scope(|scope| {
        let racer = |number| {
            scope.spawn(move || {
                start.wait();
                work(number)
            })
        };
        (0..RACERS).map(racer).collect::<Vec<_>>().into_iter().map(|racer| racer.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_one_wins<T>(outcomes: Vec<Result<T>>, refusal: &str) {
    let refusals: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect();
    assert_eq!(refusals.len(), RACERS - 1);
    assert!(refusals.iter().all(|it| it.contains(refusal)), "{refusals:?}");
}

#[test]
fn one_racer_gets_a_token_a_name_or_a_rekey() {
    let east = Service::region("east");
    let (single, standing) = (east.token("acme", |_| {}), east.token("acme", |spec| spec.uses = Some(2)));
    assert_one_wins(race(|number| east.try_enrol(&single, &format!("a{number}"))), "spent");
    assert_one_wins(race(|_| east.try_enrol(&standing, "web")), "in use by another key");
    // Those who lost the name did not spend the token's second use.
    let node = east.try_enrol(&standing, "db").unwrap();
    let twins: Vec<_> = (0..RACERS).map(|_| open(&east.twin(node.dir()))).collect();
    assert_one_wins(race(|number| twins[number].rekey()), "replaced");
}

#[test]
fn no_leaf_that_races_with_its_revocation_is_valid_afterwards() {
    let east = Service::region("east");
    let broker = east.enrol("_broker", "mq");
    let nodes: Vec<_> = (1..RACERS).map(|number| east.enrol("acme", &format!("a{number}"))).collect();
    race(|number| match nodes.get(number) {
        Some(node) => assert_eq!(
            std::iter::repeat_with(|| node.renew()).find_map(Result::err).unwrap().kind(),
            ErrorKind::Revoked
        ),
        None => drop(east.revoke(&Target::Tenant(parse("acme"))).unwrap()),
    });
    broker.refresh().unwrap();
    assert!(nodes.iter().all(|node| verdict(&broker, &leaf(node)) == Err(ErrorKind::Revoked)));
}

#[test]
fn revoking_others_in_a_loop_does_not_keep_a_node_from_renewing() {
    let (east, done) = (Service::region("east"), AtomicBool::new(false));
    let (node, _other) = (east.enrol("acme", "a1"), east.enrol("globex", "g1"));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                east.revoke(&Target::Tenant(parse("globex"))).unwrap();
            }
        });
        let renewed = (0..20).try_for_each(|_| node.renew());
        done.store(true, Relaxed);
        renewed.unwrap();
    });
}
