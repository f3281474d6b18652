//! A message that a JMS client sends again after a failover is stored once, and is confirmed only if it is stored.

use super::*;
use crate::message::{Properties, SenderId};

impl Rig {
    fn connect_with_failover(&mut self) -> ClientId {
        let client = self.connect();
        self.engine.open_client(client).unwrap().resends = true;
        client
    }

    fn send_with_id(&mut self, client: ClientId, sequence: u64, headers: &[(&str, &str)]) {
        let sender_id = Some(SenderId { producer: "ID:host-1:1:1".into(), sequence });
        let properties = Properties::default().with(headers);
        let fresh = self.message(sequence, 4, true).renumbered(MessageId { producer: client, sequence });
        self.send_message(client, Message { sender_id, properties, ..fresh }.into());
    }
}

#[test]
fn a_repeat_is_confirmed_once_the_first_copy_is_stored_and_is_not_delivered() {
    for steps_between in 0..3 {
        let mut rig = Rig::with_bodies(1);
        let (first, second) = (rig.connect_with_failover(), rig.connect_with_failover());
        rig.send_with_id(first, 1, &[]);
        rig.engine.disconnect(first);
        (0..steps_between).for_each(|_| rig.step(true));
        rig.send_with_id(second, 1, &[]);
        while rig.disk.is_empty() {
            assert!(rig.events(second).is_empty());
            rig.step(true);
        }
        rig.send_with_id(second, 2, &[]);
        assert_eq!(Vec::from_iter(outcomes(&rig.run_out(second))), [(1, true), (2, true)]);
        let reader = rig.subscribe(Subscribe::default());
        assert_eq!(sequences(&rig.run_out(reader)), [1, 2]);
    }
}

#[test]
fn a_message_that_the_store_refused_is_stored_when_it_is_sent_again() {
    for headers in [&[][..], &[("AMQ_SCHEDULED_DELAY", "5")]] {
        let mut rig = Rig::with_bodies(1);
        let client = rig.connect_with_failover();
        for (fits, stored) in [(false, 0), (false, 0), (true, 1), (true, 1)] {
            rig.send_with_id(client, 1, headers);
            rig.step(true);
            rig.step(fits);
            assert_eq!((Vec::from_iter(outcomes(&rig.run_out(client))), rig.disk.len()), (vec![(1, fits)], stored));
        }
    }
}

#[test]
fn a_message_that_was_turned_down_at_once_is_stored_when_it_is_sent_again() {
    let mut rig = Rig::with_bodies(1);
    let client = rig.connect_with_failover();
    rig.engine.open_client(client).unwrap().refused_at = Some(0);
    for is_full in [true, true, false] {
        rig.engine.commons.set_store(StoreState { is_full, ..StoreState::default() });
        rig.send_with_id(client, 1, &[]);
    }
    assert_eq!(Vec::from_iter(outcomes(&rig.run_out(client))), [(1, false), (1, false), (1, true)]);
    assert_eq!(rig.disk.len(), 1);
}

#[test]
fn a_repeat_is_not_confirmed_if_the_store_then_refuses_the_first_copy() {
    for is_first_taken in [false, true] {
        let mut rig = Rig::with_bodies(1);
        let [first, second, third] = [(); 3].map(|()| rig.connect_with_failover());
        rig.send_with_id(first, 1, &[]);
        rig.engine.disconnect(first);
        if is_first_taken {
            rig.step(true);
        }
        rig.send_with_id(second, 1, &[]);
        (0..2).for_each(|_| rig.step(false));
        assert_eq!(Vec::from_iter(outcomes(&rig.run_out(second))), [(1, false)]);
        assert!(rig.engine.why_closed(second).is_some() && rig.disk.is_empty());
        rig.send_with_id(third, 1, &[]);
        assert_eq!((Vec::from_iter(outcomes(&rig.run_out(third))), rig.disk.len()), (vec![(1, true)], 1));
    }
}

#[test]
fn a_stored_message_is_still_remembered_when_the_store_refuses_the_brokers_copy_of_it() {
    let mut rig = Rig::with_bodies(1);
    let client = rig.connect_with_failover();
    let headers = [("AMQ_SCHEDULED_DELAY", "5")];
    rig.send_with_id(client, 1, &headers);
    rig.run_out(client);
    rig.engine.set_clock(2000);
    rig.engine.send_due();
    (0..2).for_each(|_| rig.step(false));
    let client = rig.connect_with_failover();
    rig.send_with_id(client, 1, &headers);
    assert_eq!((Vec::from_iter(outcomes(&rig.run_out(client))), rig.disk.len()), (vec![(1, true)], 1));
}
