//! The work for each message does not grow with the number of messages, queues or subscriptions.

use super::*;

#[test]
fn acknowledgements_in_any_order_take_a_fixed_number_of_steps() {
    let count = 5000;
    for ack in [AckMode::Individual, AckMode::Cumulative] {
        let (mut rig, mut order) = (Rig::with_bodies(1), Vec::from_iter(0..count));
        rig.fill("acknowledged", 0..count);
        let client = rig.subscribe(Subscribe { ack, ..acknowledging() });
        assert_eq!(sequences(&rig.run_out(client)).len() as u64, count);
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        rig.engine.begin_turn(client);
        order.iter().for_each(|it| rig.settle(client, disposition(*it, Disposition::Pending)).unwrap());
        assert!(rig.settle(client, disposition(count, Disposition::Ack)).is_err());
        let acknowledgements: Vec<_> = order.iter().map(|it| disposition(*it, Disposition::Ack)).collect();
        rig.publish(client, &[], &acknowledgements).unwrap();
        assert!(rig.engine.steps < 12 * count as usize);
        rig.run_out(client);
        assert!(
            rig.disk.is_empty()
                && rig.engine.clients.get(&client).unwrap().subscriptions.values().all(|it| it.sent.is_empty())
        );
        assert!(acknowledgements.iter().all(|it| rig.settle(client, *it).is_err()));
    }
}

#[test]
fn a_cumulative_acknowledgement_covers_earlier_messages_and_a_rejection_only_its_own() {
    let mut rig = Rig::with_bodies(1);
    rig.fill("settled", 0..8);
    let client = rig.subscribe(Subscribe { ack: AckMode::Cumulative, ..acknowledging() });
    rig.run_out(client);
    let settles = [(5, Disposition::Reject), (2, Disposition::Ack), (1, Disposition::Reject)];
    rig.publish(client, &[], &settles.map(|(sequence, it)| disposition(sequence, it))).unwrap();
    rig.engine.disconnect(client);
    let next = rig.subscribe(Subscribe { prefetch: 10, ..Subscribe::default() });
    assert_eq!((sequences(&rig.run_out(next)), rig.engine.accounts[0].usage.dead_letters), (vec![3, 4, 6, 7], 1));
}

#[test]
fn an_acknowledgement_wakes_one_of_a_wildcards_queues_and_each_gets_its_turn() {
    let mut rig = Rig::with_bodies(1);
    (0..100).for_each(|number| rig.fill(number, number * 2..number * 2 + 2));
    rig.queue = Address::queue("T.acme.q.*");
    let (client, mut queues) = (rig.subscribe(Subscribe { prefetch: 1, ..acknowledging() }), BTreeSet::new());
    for _ in 0..100 {
        let [sequence] = sequences(&rig.events(client))[..] else { panic!("the prefetch is one") };
        queues.insert(sequence / 2);
        rig.settle(client, disposition(sequence, Disposition::Ack)).unwrap();
        assert!(rig.engine.deferred.dirty.is_empty());
    }
    assert!(queues.len() >= 99);
}

#[test]
fn consumers_that_are_full_are_not_asked_again_until_they_have_room() {
    let mut rig = Rig::with_bodies(1);
    rig.fill("shared", 0..200);
    let clients: Vec<_> = (0..50).map(|_| rig.subscribe(Subscribe { prefetch: 1, ..acknowledging() })).collect();
    let first = sequences(&rig.events(clients[7]));
    assert!(rig.engine.queues.iter_mut().all(|(_, queue)| queue.available.is_empty()));
    rig.settle(clients[7], disposition(first[0], Disposition::Ack)).unwrap();
    assert_eq!(sequences(&rig.events(clients[7])), [50]);
}

#[test]
fn routing_takes_the_same_steps_among_any_number_of_wildcards_that_do_not_match() {
    let steps = |count: u64| {
        let mut rig = Rig::with_bodies(1);
        let client = rig.connect();
        let addresses = (0..count).map(|it| Address::new(Kind::Topic, &format!("T.acme.*.d{it}.>")).into()).collect();
        rig.subscribe_on(client, Subscribe { addresses, ..Subscribe::default() }).unwrap();
        rig.engine.begin_turn(client);
        let message = Message::sample(&Address::new(Kind::Topic, "T.acme.x.d5.y"), 1, &[]);
        rig.publish(client, &[message.into()], &[]).unwrap();
        assert_eq!(sequences(&rig.events(client)), [1]);
        rig.engine.steps
    };
    assert_eq!(steps(10), steps(1000));
}

#[test]
fn an_expired_backlog_is_worked_off_after_one_sweep() {
    let mut rig = Rig::new();
    let client = rig.connect();
    let expiring = |sequence| Outgoing::from(Message { expires: 5, ..Message::clone(&rig.message(sequence, 4, true)) });
    let messages: Vec<_> = (0..100).map(expiring).collect();
    rig.publish(client, &messages, &[]).unwrap();
    rig.run_out(client);
    rig.engine.set_clock(5);
    rig.engine.sweep();
    rig.run_out(client);
    assert_eq!(rig.engine.accounts[0].usage.dead_letters, 100);
}
