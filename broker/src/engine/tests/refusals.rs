//! What the store refuses fails its own client alone, and a purge reaches the store.

use tenantry_core::Tenant;
use tenantry_core::bundle::Purge;

use super::*;

#[test]
fn a_refused_send_takes_its_clients_later_sends_along_and_nothing_else() {
    let mut rig = Rig::with_bodies(1);
    rig.fill("q", 0..1);
    let (refused, other) = (rig.subscribe(Subscribe { prefetch: 1, ..acknowledging() }), rig.connect());
    assert_eq!(sequences(&rig.events(refused)), [0]);
    rig.send(refused, 1);
    rig.settle(refused, disposition(0, Disposition::Ack)).unwrap();
    rig.engine.reply(refused, Some("0".into()), Ok(()));
    rig.send(other, 2);
    let batch = rig.engine.take_batch().unwrap();
    rig.send(refused, 3);
    rig.send(other, 4);
    rig.engine.commons.set_store(StoreState { is_full: true, ..StoreState::default() });
    rig.engine.batch_written(&batch, &[Owner::Client(refused)], Vec::new());
    rig.send(refused, 5);
    rig.engine.set_clock(1000);
    rig.send(refused, 6);
    let mut answers = |client| outcomes(&rig.run_out(client)).collect::<Vec<_>>();
    assert_eq!(answers(refused), [(1, false), (0, true), (3, false), (5, false), (6, true)]);
    assert_eq!(answers(other), [(2, true), (4, true)]);
    assert_eq!(rig.engine.accounts[0].usage.messages, 3);
}

#[test]
fn a_durable_subscription_that_does_not_fit_closes_its_client_and_is_stored_at_the_next_try() {
    let mut rig = Rig::new();
    for fits in [false, true] {
        let client = rig.connect_as("acme", Some("c"));
        let addresses = vec![Address::new(Kind::Topic, "T.acme.t").into()];
        rig.subscribe_on(client, Subscribe { addresses, durable: Some("d".into()), ..acknowledging() }).unwrap();
        rig.step(true);
        assert!(matches!(rig.writing.as_ref().unwrap().ops[..], [(_, Op::Define(..))]));
        rig.step(fits);
        assert_eq!(rig.engine.why_closed(client).is_none(), fits);
    }
}

#[test]
fn a_purge_removes_one_tenants_queues_and_lasts_until_the_store_has_erased_them() {
    let mut rig = Rig::with_bodies(1);
    rig.fill("q", 0..3);
    let (acme, globex) = ("acme".parse::<Tenant>().unwrap(), "globex".parse::<Tenant>().unwrap());
    let (client, guest) = (rig.connect(), rig.connect_as("globex", Some("c")));
    rig.queue = Address::new(Kind::Topic, "T.acme.t");
    let (addresses, durable) = (vec![rig.queue.clone().into()], Some("d".into()));
    rig.subscribe_on(guest, Subscribe { addresses, durable, ..acknowledging() }).unwrap();
    rig.engine.disconnect(guest);
    rig.send(client, 9);
    rig.run_out(client);
    let stored = |rig: &Rig| Vec::from_iter(rig.disk.values().map(|message| message.sequence));
    assert_eq!(stored(&rig), [0, 1, 2, 9]);

    for (tenant, left) in [(globex, vec![0, 1, 2]), (acme, vec![])] {
        rig.engine.purge(vec![(tenant.clone(), Purge { number: 1, before: None })]);
        assert!(!rig.engine.has_purged(&tenant, 1));
        rig.run_out(client);
        assert!(rig.engine.has_purged(&tenant, 1));
        rig.engine.record_purge(tenant.clone(), 1);
        rig.step(true);
        assert!(rig.engine.is_purging() && rig.writing.as_ref().unwrap().erases);
        rig.engine.commons.set_store(StoreState { is_erasing: true, ..StoreState::default() });
        rig.step(true);
        assert!(rig.engine.is_purging() && stored(&rig) == left);
        rig.engine.commons.set_store(StoreState::default());
        assert!(!rig.engine.is_purging() && rig.usage(tenant.as_str()).bytes == 0);
    }
}

#[test]
fn a_purge_that_comes_after_the_name_was_given_again_takes_only_the_earlier_tenants_messages() {
    let mut rig = Rig::new();
    let client = rig.connect();
    // The backlog is many times what a queue keeps in memory, and the later tenant's messages lie behind it.
    for sequence in 0..100 {
        let received = if sequence < 80 { 1000 } else { 3000 };
        let message =
            Message { received, ..Message::clone(&rig.message(sequence, [4, 1][sequence as usize % 2], true)) };
        rig.publish(client, &[message.into()], &[]).unwrap();
        rig.run_out(client);
    }
    rig.engine.set_clock(4000);
    let purge = vec![("acme".parse().unwrap(), Purge { number: 1, before: Some(2000) })];
    rig.engine.purge(purge.clone());
    let browser = rig.subscribe(Subscribe { browse: true, ..Subscribe::default() });
    let expected: Vec<_> = (80..100).step_by(2).chain((81..100).step_by(2)).collect();
    assert_eq!(sequences(&rig.run_out(browser)), expected);
    let reader = rig.subscribe(Subscribe::default());
    assert_eq!(sequences(&rig.run_out(reader)), expected);
    rig.engine.sweep();
    rig.run_out(client);
    assert!(!rig.engine.is_purging() && rig.disk.is_empty() && rig.engine.accounts[0].usage.dead_letters == 0);

    rig.publish(client, &[rig.message(100, 4, true)], &[]).unwrap();
    rig.engine.purge(purge);
    assert_eq!(sequences(&rig.run_out(reader)), [100]);
}
