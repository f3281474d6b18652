//! Damage is named, is never delivered, and costs only the record that it hits.

use super::disk::Failure;
use super::*;
use crate::store::admin::{backup_on, check_on, repair_on};
use crate::store::disk::Disk;
use crate::store::error::Fault;
use crate::store::frame::{Frames, INLINE, Record};
use crate::store::manifest::{MANIFEST, MARK, Manifest, Segment};

/// A killed store that has every kind of record, in two segments.
fn sample() -> (SimulatedDisk, Contents) {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    store.send(1..2, 1..4, 8);
    store.send(3..4, 4..5, 8);
    store.log.add_segments(&mut Frames::default(), false).unwrap();
    store.send(1..3, 5..6, 8);
    store.acknowledge(1, [2]);
    store.write(&[(Owner::Nobody, Change::Drop(3))]).unwrap();
    store.send(2..3, 6..8, 8);
    (disk, contents(&mut store).unwrap())
}

fn sequences(contents: &Contents) -> Vec<u64> {
    contents.values().flat_map(|messages| messages.keys().copied()).collect()
}

/// Checks that the store is refused unchanged, and that a repair lists what a check does. Gives what is then left.
fn refuse_and_repair(disk: &SimulatedDisk) -> (String, Contents) {
    let before = disk.files();
    assert!(matches!(Store::open_on(disk.shared(), SEGMENT), Err(Fault::Damaged(_))));
    let checked = check_on(disk).unwrap();
    assert!(disk.files() == before);
    let repaired = repair_on(disk.shared(), SEGMENT).unwrap();
    assert!(!checked.damage.is_empty() && repaired.damage.starts_with(&checked.damage));
    assert_eq!(check_on(disk).unwrap().damage, []);
    let lines: Vec<_> = repaired.damage.iter().map(ToString::to_string).collect();
    (lines.join("\n"), contents(&mut open(disk)).unwrap())
}

#[test]
fn a_flipped_bit_anywhere_is_named_and_costs_one_record_at_most() {
    let (whole, expected) = sample();
    let lengths: BTreeMap<_, _> =
        open(&whole.duplicate()).log.manifest.segments.iter().map(|it| (Segment::name(it.id), it.length)).collect();
    for (name, bytes) in whole.files().iter().filter(|(name, _)| !["reserve", "broker.redb"].contains(&name.as_str())) {
        for at in (0..lengths.get(name).map_or(bytes.len(), |length| *length as usize)).step_by(3) {
            let disk = whole.duplicate();
            disk.change(name, |bytes| bytes[at] ^= 1 << (at % 8));
            let (report, found) = refuse_and_repair(&disk);
            assert!(report.contains(name.as_str()), "{name} {at}: {report}");
            let is_as_sent = |it: &Arc<Message>| **it == message(it.sequence, 8);
            assert!(found.keys().eq(expected.keys()) && found.values().flat_map(BTreeMap::values).all(is_as_sent));
            let (found, mut lost) = (sequences(&found), sequences(&expected));
            let mut back = found.clone();
            back.retain(|key| lost.iter().position(|it| it == key).map(|at| lost.remove(at)).is_none());
            let claimed = report.lines().filter(|line| line.contains("of the queue") && line.ends_with("is lost"));
            assert!(claimed.count() >= lost.len() || !report.contains("nothing is lost"), "{name} {at}: {report}");
            lost.dedup();
            assert!(lost.len() + back.len() <= 1 && (back.is_empty() || back == [2]), "{name} {at}: {found:?}");
        }
    }
}

#[test]
fn a_report_names_the_message_and_its_queues() {
    let (disk, _) = sample();
    disk.flip("<5>");
    disk.flip("<2>");
    let (report, found) = refuse_and_repair(&disk);
    for line in
        ["a message that had been removed", "7-5 of the queue \"T.acme.q1\" is lost", "7-5 of the queue \"T.acme.q2\""]
    {
        assert!(report.contains(line), "{report}");
    }
    assert_eq!(sequences(&found), [1, 3, 6, 7]);
}

#[test]
fn a_missing_cut_or_outdated_file_is_named() {
    let (whole, expected) = sample();
    for (name, bytes) in whole.files() {
        let (missing, cut) = (whole.duplicate(), whole.duplicate());
        missing.remove(&name).unwrap();
        let last = bytes.iter().rposition(|byte| *byte != 0).unwrap();
        cut.change(&name, |bytes| bytes.truncate(last / 2));
        for disk in [missing, cut] {
            if ["reserve", "broker.redb"].contains(&name.as_str()) {
                assert_eq!(contents(&mut open(&disk)).unwrap(), expected);
                continue;
            }
            let (report, found) = refuse_and_repair(&disk);
            assert!(report.contains(&name) && (name.ends_with(".log") || found == expected), "{name}: {report}");
        }
    }
    for restored in [&[MANIFEST][..], &[MANIFEST, MARK]] {
        let disk = whole.duplicate();
        let mut store = open(&disk);
        store.send(1..2, 10..11, SEGMENT as usize);
        store.send(1..2, 11..12, 8);
        restored.iter().for_each(|name| disk.change(name, |bytes| *bytes = whole.files()[*name].clone()));
        let (report, found) = refuse_and_repair(&disk);
        assert!(report.contains("older than the other files") && found == contents(&mut store).unwrap());
    }
}

#[test]
fn a_wiped_last_batch_is_damage_if_it_was_acknowledged_and_is_left_out_if_it_was_not() {
    let (disk, expected) = sample();
    let (before, name) = (disk.files(), Segment::name(2));
    open(&disk).send(1..2, 10..12, 8);
    let torn = disk.duplicate();
    torn.change(MARK, |bytes| *bytes = before[MARK].clone());
    torn.flip("<11>");
    assert_eq!(contents(&mut open(&torn)).unwrap(), expected);
    disk.change(&name, |bytes| *bytes = before[&name].clone());
    assert!(refuse_and_repair(&disk).0.contains("bytes are damaged"));
}

#[test]
fn damage_before_a_later_batch_is_found_even_if_a_power_cut_took_the_mark() {
    let (disk, _) = sample();
    let mark = disk.files()[MARK].clone();
    let mut store = open(&disk);
    assert!(store.send(1..2, 10..12, 8) && store.send(1..2, 12..13, 8));
    disk.change(MARK, |bytes| *bytes = mark);
    disk.flip("<10>");
    assert_eq!(sequences(&refuse_and_repair(&disk).1), [1, 3, 5, 11, 12, 5, 6, 7]);
}

#[test]
fn a_queue_that_loses_both_copies_of_its_definition_keeps_its_messages() {
    let (disk, expected) = sample();
    for text in ["T.acme.q1\"", "T.acme.q1\"", "T.acme.q2\"", "T.acme.q2\""] {
        disk.flip(text);
    }
    let (report, found) = refuse_and_repair(&disk);
    assert!(report.contains("now in the queue \"T.acme.q1\"") && report.contains("\"ActiveMQ.Recovered.2\""));
    assert_eq!(found, expected);
}

#[test]
fn a_body_that_imitates_a_record_is_not_taken_for_one() {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    store.send(1..2, 1..2, 8);
    let last = *store.log.manifest.segments.last().unwrap();
    // The imitation is right in everything but the store's key, which no client can know.
    let carrier = |body: &[u8]| Arc::new(Message { body: body.into(), ..message(2, 0) });
    let (mut frames, mut headers) = (Frames::default(), Vec::new());
    crate::store::record::encode(&carrier(&[]), &mut headers);
    frames.push(Record::Entry { queue: 1, key: 9, body: INLINE, is_durable: true, message: &headers });
    let body_starts = last.length + 25 + headers.len() as u64;
    for (key, is_taken) in [([0; 16], false), (store.log.manifest.key, true)] {
        let (disk, message) = (disk.duplicate(), carrier(frames.place(0..1, &key, last.id, body_starts)));
        open(&disk).commit(&[Change::Put { queue: 1, key: 2, message: &message, source: None }]).unwrap();
        disk.change(&Segment::name(last.id), |bytes| bytes[last.length as usize] ^= 1);
        assert_eq!(sequences(&refuse_and_repair(&disk).1).contains(&9), is_taken);
    }
}

#[test]
fn a_running_store_skips_a_damaged_message_and_keeps_the_evidence() {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    (0..40).for_each(|batch| _ = store.send(1..2, batch * 10..batch * 10 + 10, 20));
    let name = disk.flip("<7>");
    assert!(store.keys(1).into_iter().eq((0..400).filter(|key| *key != 7)) && store.is_damaged);
    store.forget(1, 7);
    store.acknowledge(1, 0..400);
    store.settle();
    assert!(disk.files().contains_key(&name));
    let (report, found) = refuse_and_repair(&disk);
    assert!(report.contains("7-7 of the queue") && sequences(&found).is_empty());
}

#[test]
fn rewriting_does_not_hide_damage() {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    (0..20).for_each(|batch| _ = store.send(1..2, batch * 10..batch * 10 + 10, 20));
    disk.flip("<7>");
    store.acknowledge(1, (0..200).filter(|key| key % 7 != 0));
    store.erase().unwrap();
    store.settle();
    assert!(store.is_damaged && store.is_erasing());
    assert!(sequences(&refuse_and_repair(&disk).1).into_iter().eq((0..200).step_by(7).filter(|key| *key != 7)));
}

#[test]
fn a_repair_or_a_backup_that_is_interrupted_is_never_taken_for_a_whole_store() {
    let (whole, expected) = sample();
    for step in 0.. {
        let (damaged, copy) = (whole.duplicate(), SimulatedDisk::new(step));
        damaged.flip("<5>");
        damaged.flip("<1>");
        [&damaged, &copy].iter().for_each(|disk| disk.state().planned = Some((step, Failure::Crash)));
        let outcomes = [repair_on(damaged.shared(), SEGMENT), backup_on(&whole, copy.shared(), SEGMENT)];
        [&damaged, &copy].iter().for_each(|disk| disk.restart(true));
        repair_on(damaged.shared(), SEGMENT).unwrap();
        assert_eq!(sequences(&contents(&mut open(&damaged)).unwrap()), [3, 6, 7]);
        let has_begun = copy.files().keys().any(|name| name != "draft");
        match Store::open_on(copy.shared(), SEGMENT) {
            Ok(mut store) => assert!(!has_begun || contents(&mut store).unwrap() == expected),
            Err(_) => assert!(outcomes[1].is_err()),
        }
        if outcomes.iter().all(Result::is_ok) {
            return assert!(has_begun);
        }
    }
}

#[test]
fn a_later_format_is_refused_by_name() {
    let (disk, _) = sample();
    disk.change(MANIFEST, |bytes| {
        bytes[8] = 4;
        let (rest, checksum) = bytes.split_last_chunk_mut().unwrap();
        *checksum = crc32fast::hash(rest).to_le_bytes();
    });
    assert!(matches!(Manifest::decode(&disk.files()[MANIFEST]), Err(Fault::Format(4))));
    assert!(matches!(Store::open_on(disk.shared(), SEGMENT), Err(Fault::Format(4))));
    assert!(matches!(repair_on(disk.shared(), SEGMENT), Err(Fault::Format(4))));
}
