//! Disk use follows what is stored, and a full disk can always be drained.

use super::*;
use crate::message::Properties;
use crate::store::reclaim::Urgency;

const SLACK: usize = 10 * SEGMENT as usize;

fn disk_of(segments: usize) -> SimulatedDisk {
    let disk = SimulatedDisk::new(1);
    drop(open(&disk));
    disk.state().capacity = Some(segments * SEGMENT as usize);
    disk
}

/// Sends until even one message is refused, and gives how many were stored.
fn fill(store: &mut Store, queues: Range<QueueId>, size: usize) -> u64 {
    (0..).find(|sequence| !store.send(queues.clone(), *sequence..sequence + 1, size)).unwrap()
}

#[test]
fn space_comes_back_though_old_messages_stay_unread() {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    (0..500).for_each(|batch| _ = store.send(1..2, batch * 10..batch * 10 + 10, 200));
    assert!(disk.state().used() > 10 * SLACK);
    (0..50).for_each(|batch| store.acknowledge(1, (batch * 100..batch * 100 + 100).filter(|key| key % 20 != 0)));
    store.settle();
    let live = 250 * message(0, 200).size();
    assert!(disk.state().used() < live * 6 / 5 + SLACK && disk.files().len() < 100);
    assert!(open(&disk).keys(1).into_iter().eq((0..5000).step_by(20)));
}

#[test]
fn reclaiming_keeps_up_with_writes_and_waits_for_a_backup() {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    for batch in 0..120 {
        disk.state().has_reader = (100..110).contains(&batch);
        store.written = 0;
        store.send(1..2, batch * 100..batch * 100 + 100, 200);
        store.acknowledge(1, (batch * 100..batch * 100 + 100).filter(|key| key % 10 != 0));
        store.keep_up().unwrap();
        let is_within = disk.state().used() < store.index.needed as usize * 6 / 5 + SLACK;
        assert!(if batch == 109 { !is_within } else { is_within || batch >= 100 }, "{batch}");
    }
}

#[test]
fn the_bytes_written_for_each_message_do_not_grow_with_their_number_in_any_order_of_acknowledgement() {
    let cost = |count: u64| {
        let (disk, mut keys) = (SimulatedDisk::new(1), Vec::from_iter(0..count));
        let mut store = open(&disk);
        (0..count / 10).for_each(|batch| _ = store.send(1..2, batch * 10..batch * 10 + 10, 200));
        fastrand::Rng::with_seed(1).shuffle(&mut keys);
        for keys in keys.chunks(100) {
            store.acknowledge(1, keys.iter().copied());
            store.settle();
        }
        disk.state().bytes_written / count
    };
    let (few, many) = (cost(2000), cost(6000));
    assert!(many < few * 2 && many < 5 * message(0, 200).size() as u64, "{few} {many}");
}

#[test]
fn a_body_is_stored_once_for_all_its_queues_and_dead_letters_and_goes_with_the_last() {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    store.send(1..101, 77..78, 4);
    let letter = Arc::new(Message { sequence: 78, ..message(77, 4) });
    let put = Change::Put { queue: 1, key: 78, message: &letter, source: Some((2, 77)) };
    store.commit(&[put, Change::Remove(2, 77)]).unwrap();
    (1..101).for_each(|queue| store.acknowledge(queue, [77]));
    assert_eq!(disk.count("<77>"), 1);
    for expected in [1, 0] {
        store.erase().unwrap();
        store.settle();
        store = open(&disk);
        assert_eq!(disk.count("<77>"), expected);
        assert_eq!(contents(&mut store).unwrap()[&1].get(&78), (expected == 1).then_some(&letter));
        store.acknowledge(1, [78]);
    }
}

#[test]
fn a_replaced_definition_never_comes_back() {
    for is_dropped in [false, true] {
        let disk = SimulatedDisk::new(1);
        let mut store = open(&disk);
        // The first segment stays, because a message that is never removed fills it.
        store.send(1..3, 0..0, 0);
        store.send(1..2, 0..1, SEGMENT as usize * 7 / 8);
        for number in 10..300 {
            store.write(&[(Owner::Broker, Change::Define(2, &definition(number)))]).unwrap();
        }
        if is_dropped {
            store.write(&[(Owner::Nobody, Change::Drop(2))]).unwrap();
        }
        store.log.add_segments(&mut Default::default(), false).unwrap();
        while store.reclaim(Urgency::Short).unwrap() {}
        let reopened = open(&disk);
        let found =
            reopened.index.queues.get(&2).map(|it| serde_json::from_slice(it.definition.as_ref().unwrap()).unwrap());
        assert_eq!((found, reopened.index.needed), ((!is_dropped).then(|| definition(299)), store.index.needed));
        assert!(store.log.bytes < 2 * SEGMENT);
    }
}

#[test]
fn erasing_takes_removed_bodies_out_of_the_files_also_across_a_power_cut_and_on_a_full_disk() {
    let disk = disk_of(40);
    let mut store = open(&disk);
    let count =
        (0..).step_by(10).find(|at| !(store.send(1..2, *at..at + 9, 20) && store.send(2..3, at + 9..at + 10, 20)));
    store.acknowledge(2, [9]);
    store.write(&[(Owner::Nobody, Change::Drop(2))]).unwrap();
    let kept = store.keys(1);
    store.erase().unwrap();
    // A whole body is looked for, because a few bytes of one also turn up by chance in the checksums.
    let bodies = || (9..count.unwrap()).step_by(10).map(|it| disk.count(&format!("<{it}><{it}>"))).sum::<usize>();
    assert!(store.is_erasing() && bodies() > 0 && count > Some(1000));
    disk.restart(true);
    let mut store = open(&disk);
    store.settle();
    assert_eq!((store.is_erasing(), bodies(), disk.count("T.acme.q2")), (false, 0, 0));
    assert_eq!(store.keys(1), kept);
}

#[test]
fn a_full_disk_is_drained_one_acknowledgement_at_a_time_in_any_order() {
    for (queues, size) in [(1, 10), (1, 3000), (20, 10)] {
        let disk = disk_of(30);
        let count = fill(&mut open(&disk), 1..queues + 1, size);
        let mut entries: Vec<_> = (1..=queues).flat_map(|queue| (0..count).map(move |key| (queue, key))).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut entries);
        let mut store = open(&disk);
        entries.into_iter().for_each(|(queue, key)| store.acknowledge(queue, [key]));
        store.settle();
        assert!(!store.is_full() && fill(&mut store, 1..queues + 1, size) > count * 9 / 10);
    }
}

#[test]
fn removals_during_a_backup_of_a_full_disk_leave_the_room_that_reclaiming_needs() {
    let disk = disk_of(30);
    let mut store = open(&disk);
    let count = fill(&mut store, 1..2, 10);
    let mut keys = (0..count).step_by(2).chain((1..count).step_by(2)).peekable();
    disk.state().has_reader = true;
    while keys.next_if(|key| store.write(&[(Owner::Nobody, Change::Remove(1, *key))]).is_ok()).is_some() {}
    assert!(keys.peek().is_some() && disk.files()["reserve"].len() as u64 > SEGMENT);
    disk.state().has_reader = false;
    keys.for_each(|key| store.acknowledge(1, [key]));
    assert!(open(&disk).keys(1).is_empty());
}

#[test]
fn a_full_disk_has_room_to_make_dead_letters() {
    for size in [10, 2 * SEGMENT as usize] {
        let disk = disk_of(12);
        let mut store = open(&disk);
        store.send(1..2, 0..0, 0);
        let send = |key: &u64| {
            let message = &Arc::new(Message { expires: 5, ..message(*key, size) });
            let put = Change::Put { queue: 1, key: *key, message, source: None };
            store.write(&[(Owner::Client(1), put)]).unwrap().is_empty()
        };
        let count = (0..).take_while(send).count() as u64;
        assert!(count > 2);
        for key in 0..count {
            let properties = Properties::default().with(&[("cause", &"x".repeat(130))]);
            let letter = Arc::new(Message { properties, ..message(key, size) });
            let put = Change::Put { queue: 1, key: count + key, message: &letter, source: Some((1, key)) };
            let refused = store.write(&[put, Change::Remove(1, key)].map(|change| (Owner::Broker, change))).unwrap();
            assert_eq!(refused, []);
        }
        assert!(open(&disk).keys(1).into_iter().eq(count..2 * count));
    }
}

#[test]
fn a_write_that_does_not_fit_fails_nobody_else() {
    let limited = SimulatedDisk::new(1);
    drop(open(&limited));
    limited.state().file_limit = Some(2 * SEGMENT);
    for disk in [disk_of(6), limited] {
        let mut store = open(&disk);
        store.send(1..2, 0..2, 10);
        let (large, small) = (Arc::new(message(2, 10 * SEGMENT as usize)), Arc::new(message(3, 10)));
        let (queue, new) = (2, definition(2));
        let changes = [
            (Owner::Client(1), Change::Define(queue, &new)),
            (Owner::Client(1), Change::Put { queue, key: 2, message: &large, source: None }),
            (Owner::Client(1), Change::Remove(1, 0)),
            (Owner::Client(2), Change::Put { queue, key: 3, message: &small, source: None }),
            (Owner::Nobody, Change::Remove(1, 1)),
        ];
        assert_eq!(store.write(&changes).unwrap(), [Owner::Client(1)]);
        assert!(store.is_full() && store.send(1..2, 4..5, 10));
        disk.restart(true);
        assert_eq!((open(&disk).keys(1), open(&disk).keys(2)), (vec![0, 4], vec![3]));
    }
}

#[test]
fn a_limit_on_file_size_that_is_lowered_under_a_running_store_stops_no_acknowledgement() {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    store.send(1..2, 0..40, 10);
    disk.state().file_limit = Some(SEGMENT / 2);
    store.acknowledge(1, 0..20);
    assert!(store.send(1..2, 40..41, 10) && open(&disk).keys(1).into_iter().eq(20..41));
}
