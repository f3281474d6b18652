//! One shard's engine, with a map in place of the store, so that paging and failed commits can come at any moment.

mod cost;
mod limits;
mod refusals;
mod resends;
mod rig;
mod shelves;

use std::collections::BTreeSet;

use self::rig::{Rig, acknowledging, disposition, outcomes, sequences};
use super::*;
use crate::address::Kind;
use crate::guard::Outgoing;
use crate::message::Message;
use crate::selector::Selector;

#[test]
fn what_is_confirmed_comes_out_once_and_in_order_whatever_fails_in_between() {
    for seed in 0..60 {
        let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let producer = rig.connect();
        let acknowledging = || Subscribe { ack: AckMode::Individual, prefetch: 5, ..Subscribe::default() };
        let mut consumer = rig.subscribe(acknowledging());
        let (mut priorities, mut held, mut confirmed) = (Vec::new(), Vec::new(), BTreeSet::new());
        let (mut answers, mut acknowledged) = (Vec::new(), BTreeSet::new());
        for _ in 0..600 {
            match rng.u8(..100) {
                0..50 => {
                    let message = rig.message(priorities.len() as u64, [1, 4, 4, 9][rng.usize(..4)], rng.bool());
                    priorities.push(message.priority);
                    let outcome = rig.publish(producer, std::slice::from_ref(&message), &[]);
                    rig.engine.reply(producer, Some(message.sequence.to_string().into()), outcome);
                }
                50..75 if !held.is_empty() => {
                    let sequence: u64 = held.swap_remove(rng.usize(..held.len()));
                    rig.settle(consumer, disposition(sequence, Disposition::Ack)).unwrap();
                    rig.engine.reply(consumer, Some(sequence.to_string().into()), Ok(()));
                }
                75..77 => {
                    rig.engine.close(consumer, None);
                    answers.extend(rig.run_out(consumer));
                    rig.engine.disconnect(consumer);
                    for (_, queue) in rig.engine.queues.iter_mut().filter(|_| rng.bool()) {
                        queue.evict(&mut rig.engine.accounts[queue.account]);
                    }
                    (consumer, held) = (rig.subscribe(acknowledging()), Vec::new());
                }
                77 => rig.engine.sweep(),
                78..84 => rig.engine.set_clock(rig.engine.now + 1000),
                step => rig.step(step != 99),
            }
            let events = rig.events(consumer);
            held.extend(sequences(&events));
            answers.extend(events);
        }
        rig.engine.close(consumer, None);
        answers.extend(rig.run_out(consumer));
        acknowledged.extend(outcomes(&answers).filter(|(_, ok)| *ok).map(|(sequence, _)| sequence));
        confirmed.extend(outcomes(&rig.run_out(producer)).filter(|(_, ok)| *ok).map(|(sequence, _)| sequence));

        let browser = rig.subscribe(Subscribe { browse: true, ..Subscribe::default() });
        let browsed = sequences(&rig.run_out(browser));
        let last = rig.subscribe(Subscribe { prefetch: 3, ..Subscribe::default() });
        let left = sequences(&rig.run_out(last));
        assert_eq!(browsed, left, "seed {seed}");
        assert!(
            left.len() > 20 && left.is_sorted_by(|a, b| (priorities[*b as usize], a) < (priorities[*a as usize], b))
        );
        assert!(left.iter().all(|sequence| !acknowledged.contains(sequence)), "seed {seed}");
        // A refusal can hide an acknowledgement that needed no disk, and so counted.
        let tried: BTreeSet<_> = outcomes(&answers).map(|(sequence, _)| sequence).collect();
        assert!(confirmed.iter().all(|sequence| left.contains(sequence) || tried.contains(sequence)), "seed {seed}");

        [producer, consumer, browser, last].into_iter().for_each(|client| rig.engine.disconnect(client));
        rig.engine.sweep();
        let account = &rig.engine.accounts[0];
        let Usage { connections, subscriptions, destinations, messages, bytes, .. } = rig.usage("acme");
        assert_eq!([connections, subscriptions, destinations, messages, bytes], [0; 5], "seed {seed}");
        assert_eq!([account.loading, account.unsent, account.bindings], [0; 3], "seed {seed}");
        assert_eq!([account.cached, account.in_flight, account.backlog, account.writing, rig.disk.len()], [0; 5]);
    }
}

#[test]
fn consumers_take_turns_in_order_of_arrival_as_others_come_and_go() {
    let mut rig = Rig::new();
    let producer = rig.connect();
    let takers = |rig: &mut Rig, consumers: &[ClientId], count| {
        let take = |sequence| {
            rig.publish(producer, &[Message::sample(&rig.queue, sequence, &[]).into()], &[]).unwrap();
            consumers.iter().position(|consumer| sequences(&rig.events(*consumer)) == [sequence]).unwrap()
        };
        (0..count).map(take).collect::<Vec<_>>()
    };
    let mut consumers = Vec::from([(); 3].map(|()| rig.subscribe(Subscribe::default())));
    assert_eq!(takers(&mut rig, &consumers, 5), [0, 1, 2, 0, 1]);
    rig.engine.disconnect(consumers[0]);
    consumers.push(rig.subscribe(Subscribe::default()));
    assert_eq!(takers(&mut rig, &consumers, 4), [2, 3, 1, 2]);
    consumers.extend([(); 2].map(|()| rig.subscribe(Subscribe { exclusive: true, ..Subscribe::default() })));
    for expected in [[4, 4], [5, 5], [1, 2]] {
        assert_eq!(takers(&mut rig, &consumers, 2), expected);
        rig.engine.disconnect(consumers[expected[0]]);
    }
}

#[test]
fn a_receipt_and_the_message_both_wait_for_the_commit() {
    let mut rig = Rig::new();
    let client = rig.subscribe(Subscribe::default());
    rig.publish(client, &[rig.message(1, 4, true)], &[]).unwrap();
    rig.engine.reply(client, Some("1".into()), Ok(()));
    rig.step(true);
    assert!(rig.events(client).is_empty() && rig.disk.is_empty());
    rig.step(true);
    let events = rig.events(client);
    assert_eq!((outcomes(&events).collect(), sequences(&events), rig.disk.len()), (vec![(1, true)], vec![1], 1));
}

#[test]
fn a_transaction_whose_commit_fails_gives_back_what_it_acknowledged() {
    let mut rig = Rig::new();
    let client = rig.subscribe(Subscribe { ack: AckMode::Individual, prefetch: 9, ..Subscribe::default() });
    let first = rig.message(1, 4, true);
    rig.publish(client, std::slice::from_ref(&first), &[]).unwrap();
    assert_eq!(sequences(&rig.run_out(client)), [1]);
    rig.publish(client, &[rig.message(2, 4, true)], &[disposition(1, Disposition::Ack)]).unwrap();
    rig.engine.reply(client, Some("2".into()), Ok(()));
    rig.step(true);
    rig.step(false);
    let events = rig.run_out(client);
    assert_eq!((outcomes(&events).collect(), sequences(&events)), (vec![(2, false)], vec![1]));
}

#[test]
fn a_send_that_would_hold_up_everyone_is_refused() {
    let mut rig = Rig::new();
    rig.queue = Address::new(Kind::Topic, "T.acme.t");
    let selector = Selector::parse(&format!("s LIKE '%{}b'", "a".repeat(1000))).unwrap().map(Arc::new);
    let clients = [(); 40].map(|()| rig.subscribe(Subscribe { selector: selector.clone(), ..Subscribe::default() }));
    let mut send = |length| {
        let message = Message::sample(&rig.queue, 1, &[("s", &"a".repeat(length))]);
        rig.publish(clients[0], &[message.into()], &[])
    };
    send(10).unwrap();
    assert!(send(10_000).unwrap_err().to_string().contains("too much work"));
}

#[test]
fn a_subscriber_of_another_tenant_is_closed_rather_than_waited_for() {
    let mut rig = Rig::new();
    rig.queue = Address::new(Kind::Topic, "T.acme.t");
    let (stuck, publisher, message) = (rig.connect_as("globex", None), rig.connect(), rig.message(1, 4, false));
    rig.subscribe_on(stuck, Subscribe { addresses: vec![rig.queue.clone().into()], ..Subscribe::default() }).unwrap();
    for _ in 0..=outbox::OVERFLOWING / message.size() {
        assert!(!rig.engine.drain(stuck, None).closed);
        rig.publish(publisher, std::slice::from_ref(&message), &[]).unwrap();
        assert!(!rig.engine.drain(publisher, None).paused);
    }
    assert!(rig.engine.why_closed(stuck).unwrap().to_string().contains("slow consumer"));
}

#[test]
fn a_turn_ends_after_a_wide_send_and_a_tenant_under_back_pressure_waits_for_its_commit() {
    let mut rig = Rig::new();
    let (client, other) = (rig.connect(), rig.connect_as("globex", None));
    while rig.engine.may_publish(client) {
        rig.publish(client, &[rig.message(1, 4, true)], &[]).unwrap();
    }
    assert!(rig.engine.drain(client, None).paused && rig.engine.may_publish(other));
    rig.run_out(client);
    assert!(!rig.engine.drain(client, None).paused && rig.engine.may_publish(client));

    let topic = Address::new(Kind::Topic, "T.acme.t");
    for _ in 0..10_000 {
        rig.subscribe_on(client, Subscribe { addresses: vec![topic.clone().into()], ..Subscribe::default() }).unwrap();
    }
    rig.publish(client, &[Message::sample(&topic, 1, &[]).into()], &[]).unwrap();
    assert!(!rig.engine.may_publish(client));
    rig.engine.begin_turn(client);
    assert!(rig.engine.may_publish(client));
}
