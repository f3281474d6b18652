//! The limits that are too large to reach quickly over a connection. Messages share one body, so they cost no memory.

use tenantry_core::policy::Role;

use super::super::account::{MAX_BINDINGS, MAX_CACHED, MAX_RESIDENT};
use super::*;

const MIB: usize = 1 << 20;
const LARGE: usize = 10 * MIB;

impl Rig {
    /// Like `run_out`, as time passes. The tenant's memory is checked at each step.
    fn run_within(&mut self, client: ClientId, most: usize) -> Vec<Event> {
        let (mut events, mut quiet) = (Vec::new(), 0);
        while quiet < 5 {
            self.engine.tick();
            self.step(true);
            let held = self.engine.accounts[0].cached + self.engine.accounts[0].backlog;
            assert!(held <= most, "{} MiB", held / MIB);
            let new = self.events(client);
            quiet = if new.is_empty() { quiet + 1 } else { 0 };
            events.extend(new);
        }
        events
    }
}

#[test]
fn delivery_waits_at_the_unacknowledged_bytes_of_a_subscription_and_of_a_tenant() {
    let (mut rig, mut clients) = (Rig::with_bodies(MIB), Vec::new());
    for (name, expected) in [64, 64, 64, 64, 0].into_iter().enumerate() {
        rig.fill(name, 0..200);
        clients.push(rig.subscribe(acknowledging()));
        assert_eq!(sequences(&rig.run_out(clients[name])).len(), expected);
    }
    rig.queue = Address::queue("T.acme.shared");
    let other = rig.connect_as("globex", None);
    rig.subscribe_on(other, Subscribe { addresses: vec![rig.queue.clone().into()], ..acknowledging() }).unwrap();
    rig.publish(other, &[rig.message(1, 4, true)], &[]).unwrap();
    assert_eq!(sequences(&rig.run_out(other)), [1]);

    rig.settle(clients[0], disposition(0, Disposition::Ack)).unwrap();
    assert_eq!(sequences(&rig.run_out(clients[0])), [64]);
    rig.engine.disconnect(clients[0]);
    rig.engine.tick();
    assert_eq!(sequences(&rig.run_out(clients[4])).len(), 64);
}

#[test]
fn one_send_makes_at_most_a_gibibyte_of_copies() {
    for is_durable in [true, false] {
        let mut rig = Rig::with_topic(LARGE);
        let client = rig.connect_as("acme", Some("c"));
        let mut send_to = |names: std::ops::Range<u32>| {
            for name in names {
                let (addresses, durable) = (vec![rig.queue.clone().into()], is_durable.then(|| name.to_string()));
                rig.subscribe_on(client, Subscribe { addresses, durable, ..acknowledging() }).unwrap();
            }
            rig.publish(client, &[rig.message(1, 4, true)], &[])
        };
        send_to(0..102).unwrap();
        assert!(send_to(102..500).unwrap_err().to_string().contains("send less at once"));
        assert_eq!(rig.engine.accounts[0].usage.messages, 102);
    }
}

#[test]
fn one_commit_makes_about_a_million_deliveries() {
    let mut rig = Rig::with_topic(1);
    let clients = [(); 100].map(|()| rig.subscribe(Subscribe::default()));
    let messages = vec![rig.message(1, 4, false); 60_000];
    assert!(rig.publish(clients[0], &messages, &[]).unwrap_err().to_string().contains("too much work"));
    rig.publish(clients[0], &messages[..10_000], &[]).unwrap();
    assert_eq!(sequences(&rig.events(clients[99])).len(), 10_000);
}

#[test]
fn wildcards_that_match_nothing_count_as_work() {
    let mut rig = Rig::with_bodies(1);
    let client = rig.connect();
    // Each pattern matches the first ten segments of every name in another way.
    let segments = |bits: u32| (0..10).map(|at| if bits >> at & 1 == 0 { "a." } else { "*." }).collect::<String>();
    let addresses =
        (1..1024).map(|it| Address::new(Kind::Topic, &format!("T.acme.{}x", segments(it))).into()).collect();
    rig.subscribe_on(client, Subscribe { addresses, ..Subscribe::default() }).unwrap();
    let topic = |number| Address::new(Kind::Topic, &format!("T.acme.{}t{number}", segments(0)));
    let messages: Vec<_> = (0..1000).map(|it| Outgoing::from(Message::sample(&topic(it), it, &[]))).collect();
    rig.publish(client, &messages[..5], &[]).unwrap();
    assert!(rig.publish(client, &messages, &[]).unwrap_err().to_string().contains("too much work"));
}

#[test]
fn wildcards_multiply_subscriptions_by_queues_only_up_to_a_limit() {
    let mut rig = Rig::with_bodies(1);
    let (reader, producer) = (rig.connect(), rig.connect());
    let subscribe = |rig: &mut Rig, client, name: &str, browse| {
        rig.subscribe_on(client, Subscribe { addresses: vec![Address::queue(name).into()], browse, ..acknowledging() })
    };
    let make_queue = |rig: &mut Rig, number: usize| {
        rig.engine.named_queue(&Address::queue(&format!("T.acme.q.{number}")), Role::Tenant).unwrap();
        rig.engine.flush();
    };
    (0..MAX_BINDINGS / 512).for_each(|number| make_queue(&mut rig, number));
    let filler = rig.connect();
    (0..510).for_each(|_| _ = subscribe(&mut rig, filler, "T.acme.q.*", true).unwrap());
    let browser = subscribe(&mut rig, producer, "T.acme.q.*", true).unwrap();
    subscribe(&mut rig, reader, "T.acme.q.*", false).unwrap();
    for (name, browse) in [("T.acme.q.*", false), ("T.acme.q.*", true), ("T.acme.q.0", false)] {
        assert!(subscribe(&mut rig, producer, name, browse).unwrap_err().to_string().contains("narrower wildcards"));
    }
    let other = rig.connect_as("globex", None);
    let guests = subscribe(&mut rig, other, "T.acme.q.0", false).unwrap();
    rig.engine.unsubscribe(other, guests);

    rig.engine.unsubscribe(producer, browser);
    (2048..4096).for_each(|number| make_queue(&mut rig, number));
    assert!(rig.engine.why_closed(reader).is_none());
    make_queue(&mut rig, 4096);
    assert!(rig.engine.why_closed(reader).unwrap().to_string().contains("narrower wildcards"));
    assert!(rig.engine.why_closed(producer).is_none());

    rig.engine.disconnect(filler);
    subscribe(&mut rig, producer, "T.acme.q.*", false).unwrap();
    assert_eq!(rig.engine.accounts[0].bindings, 4097);
    rig.engine.sweep();
    assert_eq!(rig.engine.accounts[0].bindings, 0);
}

#[test]
fn a_topic_subscriber_that_acknowledges_is_closed_at_a_gibibyte() {
    let mut rig = Rig::with_topic(LARGE);
    let (stuck, publisher) = (rig.subscribe(acknowledging()), rig.connect());
    for sequence in 0..300 {
        rig.publish(publisher, &[rig.message(sequence, 4, false)], &[]).unwrap();
        rig.run_out(publisher);
        assert_eq!(rig.engine.why_closed(stuck).is_some(), sequence > 102);
        assert!(rig.engine.accounts[0].cached <= MAX_CACHED);
    }
    assert!(rig.engine.why_closed(stuck).unwrap().to_string().contains("slow consumer") && rig.disk.is_empty());
}

#[test]
fn a_tenant_with_too_much_waiting_for_sockets_is_paused() {
    let mut rig = Rig::with_topic(LARGE);
    let readers = [(); 5].map(|()| rig.subscribe(Subscribe::default()));
    let (publisher, other) = (rig.connect(), rig.connect_as("globex", None));
    for sequence in 0..6 {
        assert!(rig.engine.may_publish(publisher));
        rig.publish(publisher, &[rig.message(sequence, 4, false)], &[]).unwrap();
    }
    assert!(!rig.engine.may_publish(publisher) && rig.engine.may_publish(other));
    rig.events(readers[0]);
    assert!(rig.engine.may_publish(publisher));
}

#[test]
fn large_messages_take_turns_at_a_tenants_sockets() {
    let mut rig = Rig::with_topic(LARGE);
    let readers = [(); 100].map(|()| rig.subscribe(Subscribe::default()));
    assert!(readers.iter().all(|reader| rig.events(*reader).is_empty()));
    rig.publish(readers[0], &[rig.message(1, 4, false)], &[]).unwrap();
    let mut events = Vec::new();
    let statuses = readers.map(|reader| rig.engine.drain(reader, Some(&mut events)));
    assert_eq!((events.len(), statuses[99].more), (26, false));

    rig.queue = Address::queue("T.acme.small");
    let small = rig.subscribe(Subscribe::default());
    rig.publish(small, &[Message::sample(&rig.queue, 2, &[]).into()], &[]).unwrap();
    assert_eq!(sequences(&rig.events(small)), [2]);

    rig.engine.take_wakes();
    rig.events(readers[0]);
    assert!(rig.engine.take_wakes().len() >= 74);
    assert!(readers[26..].iter().all(|reader| sequences(&rig.events(*reader)) == [1]));
}

#[test]
fn many_backlogs_are_not_read_at_once() {
    let mut rig = Rig::with_bodies(LARGE);
    (0..100).for_each(|name| rig.fill(name, name * 2..name * 2 + 2));
    rig.queue = Address::queue("T.acme.q.*");
    let client = rig.subscribe(Subscribe { prefetch: 1, ..Subscribe::default() });
    let mut delivered = sequences(&rig.run_within(client, MAX_RESIDENT + 2 * LARGE));
    delivered.sort_by_key(|sequence| sequence / 2);
    assert_eq!(delivered, Vec::from_iter(0..200));
}

#[test]
fn consumers_that_are_full_leave_memory_for_the_tenants_other_queues() {
    let mut rig = Rig::with_bodies(LARGE);
    for name in 0..24 {
        rig.fill(name, 0..3);
        let client = rig.subscribe(Subscribe { prefetch: 1, ..acknowledging() });
        assert_eq!(sequences(&rig.run_within(client, MAX_CACHED + 2 * LARGE)), [0]);
    }
}

#[test]
fn what_consumers_give_back_returns_to_the_disk() {
    let mut rig = Rig::with_bodies(LARGE);
    for name in 0..20 {
        rig.fill(name, 0..9);
        let client = rig.subscribe(acknowledging());
        assert_eq!(sequences(&rig.run_within(client, MAX_RESIDENT + 2 * LARGE)).len(), 7);
        rig.engine.disconnect(client);
        rig.engine.sweep();
    }
    for name in 0..20 {
        rig.queue = Address::queue(&format!("T.acme.q.{name}"));
        let client = rig.subscribe(Subscribe::default());
        let events = rig.run_within(client, MAX_RESIDENT + 2 * LARGE);
        let again = events.iter().filter(|event| matches!(event, Event::Message(Delivered { redeliveries: 1.., .. })));
        assert_eq!((sequences(&events), again.count()), (Vec::from_iter(0..9), 7));
    }
}

#[test]
fn many_browsers_do_not_read_at_once() {
    let mut rig = Rig::with_bodies(LARGE);
    rig.fill("browsed", 0..3);
    let client = rig.connect();
    for _ in 0..100 {
        let request = Subscribe { addresses: vec![rig.queue.clone().into()], browse: true, ..Subscribe::default() };
        let id = rig.subscribe_on(client, request).unwrap();
        rig.engine.start_browsing(client, id);
        rig.events(client);
    }
    let events = rig.run_within(client, MAX_CACHED + 2 * LARGE);
    let ends = events.iter().filter(|event| matches!(event, Event::EndOfBrowse(_)));
    assert_eq!((sequences(&events).len(), ends.count()), (200, 100));
}

#[test]
fn an_expired_backlog_stays_on_a_full_disk() {
    let mut rig = Rig::with_bodies(LARGE);
    let client = rig.connect();
    let expiring = |sequence| Outgoing::from(Message { expires: 5, ..Message::clone(&rig.message(sequence, 4, true)) });
    let messages: Vec<_> = (0..100).map(expiring).collect();
    rig.publish(client, &messages, &[]).unwrap();
    rig.run_out(client);
    rig.engine.set_clock(5);
    rig.engine.commons.set_store(StoreState { is_full: true, ..StoreState::default() });
    for _ in 0..100 {
        rig.engine.sweep();
        rig.step(false);
    }
    assert!((1..12).contains(&rig.engine.journal.expired_on_full_disk.len()));
    assert_eq!(rig.engine.accounts[0].usage.dead_letters, 0);
    for _ in 0..100 {
        rig.run_out(client);
        rig.engine.sweep();
    }
    assert_eq!(rig.engine.accounts[0].usage.dead_letters, 100);
}

#[test]
fn subscriptions_that_end_unread_leave_nothing_behind() {
    let mut rig = Rig::with_bodies(1);
    rig.fill("unread", 0..100);
    let client = rig.connect();
    for browse in [false, true].repeat(20) {
        let request = Subscribe { addresses: vec![rig.queue.clone().into()], browse, ..acknowledging() };
        let id = rig.subscribe_on(client, request).unwrap();
        if browse {
            rig.engine.start_browsing(client, id);
        }
        rig.engine.drain(client, None);
        assert!(!rig.engine.clients.get(&client).unwrap().outbox.items.is_empty());
        rig.engine.unsubscribe(client, id);
    }
    assert_eq!(rig.engine.clients.get(&client).unwrap().outbox.items.len(), 0);
}
