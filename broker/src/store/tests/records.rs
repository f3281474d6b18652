//! Every field of a message, and every kind of definition, comes back from the disk as it was stored.

use std::sync::Arc;

use fastrand::Rng;

use super::disk::SimulatedDisk;
use super::states::{any_definition, any_message};
use super::{contents, message, open};
use crate::address::Address;
use crate::engine::{Definition, Owner};
use crate::message::{Message, SenderId};
use crate::store::record;
use crate::store::write::Change;

fn put(key: u64, message: &Arc<Message>) -> Change<'_> {
    Change::Put { queue: 1, key, message, source: None }
}

#[test]
fn any_message_comes_back_from_its_record_and_none_from_a_record_with_cut_headers() {
    let (mut rng, mut previous) = (Rng::with_seed(1), None);
    for sequence in 0..500 {
        let (sent, mut bytes) = (any_message(message(sequence, rng.usize(..9)), &mut rng), Vec::new());
        record::encode(&sent, &mut bytes);
        assert!((0..bytes.len() - sent.body.len()).all(|cut| record::decode(&bytes[..cut], &mut None).is_none()));
        assert_eq!(record::decode(&bytes, &mut previous), Some(sent));
    }
}

#[test]
fn a_record_from_before_properties_had_types_gives_them_as_headers() {
    let counted = |text: &str| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    let numbers = [7, 9, 1000, 0].map(u64::to_le_bytes).concat();
    let texts = ["T.acme.q", "acme|east|a1", "acme", "", "a\0\0b\0x:y\0"].map(counted).concat();
    let bytes = [&[2, 4, 0, 0][..], &numbers, &texts, b"body"].concat();
    let expected = Message::sample(&Address::queue("T.acme.q"), 9, &[("a", ""), ("b", "x:y")]);
    assert_eq!(record::decode(&bytes, &mut None), Some(expected));
}

#[test]
fn the_stored_form_of_each_definition_is_read_and_written_unchanged() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..100 {
        let written = any_definition(rng);
        let read: Definition = serde_json::from_slice(&serde_json::to_vec(&written).unwrap()).unwrap();
        assert_eq!(format!("{read:?}"), format!("{written:?}"));
    }
    for json in [
        r#"{"retained":{"account":"acme","shard":"acme"}}"#,
        r#"{"scheduled":{"account":"acme","shard":""}}"#,
        r#"{"session":{"account":"acme","client":"c","expiry":4294967295,"created":1,"left":null}}"#,
        r#"{"session":{"account":"acme","client":"c","expiry":60,"created":1,"left":2}}"#,
    ] {
        let read: Definition = serde_json::from_str(json).unwrap();
        assert!(read.is_shelf());
        assert_eq!(serde_json::to_string(&read).unwrap(), json);
    }
}

#[test]
fn a_message_that_is_withdrawn_in_its_own_batch_never_reaches_the_disk() {
    let disk = SimulatedDisk::new(1);
    let mut store = open(&disk);
    store.send(1..2, 10..12, 8);
    let [passing, last] = [12, 13].map(|sequence| Arc::new(message(sequence, 8)));
    let changes = [Change::Withdraw(1, 10), put(12, &passing), Change::Withdraw(1, 12), put(13, &last)];
    assert_eq!(store.write(&changes.map(|change| (Owner::Client(1), change))).unwrap(), []);
    assert_eq!((store.keys(1), disk.count("<12>")), (vec![11, 13], 0));
    drop(store);
    disk.restart(true);
    assert_eq!(open(&disk).keys(1), [11, 13]);
}

#[test]
fn start_up_finds_the_ids_of_persistent_messages_even_if_they_were_consumed() {
    // A large body is stored apart from its entry.
    for size in [8, 1000] {
        let disk = SimulatedDisk::new(1);
        let mut store = open(&disk);
        store.send(1..2, 0..0, 0);
        let sent = [0, 1, 2, 3].map(|sequence| {
            let sender_id = Some(SenderId { producer: "ID:host-1:1:1".into(), sequence });
            Arc::new(Message { sender_id, persistent: sequence != 2, ..message(sequence, size) })
        });
        store.commit(&[put(0, &sent[0]), put(1, &sent[1]), put(2, &sent[2])]).unwrap();
        store.acknowledge(1, [0]);
        drop(store);
        disk.restart(true);
        let mut store = open(&disk);
        assert!(contents(&mut store).unwrap()[&1].values().eq([&sent[1]]));
        let accepted = store.accepted.get_mut("acme").unwrap();
        assert_eq!(sent.map(|message| accepted.insert(&message)), [false, false, true, true]);
    }
}
