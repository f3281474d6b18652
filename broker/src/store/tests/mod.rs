//! The real store on a simulated disk, with segments so small that a few messages fill one.

mod crashes;
mod damage;
mod disk;
mod migration;
mod records;
mod space;
mod states;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use self::disk::SimulatedDisk;
use super::Store;
use super::write::Change;
use crate::address::Address;
use crate::engine::{Definition, Owner, QueueId, Stored};
use crate::message::Message;

const SEGMENT: u64 = 8192;

type Contents = BTreeMap<QueueId, BTreeMap<u64, Arc<Message>>>;

fn definition(queue: QueueId) -> Definition {
    Definition::Queue { name: format!("T.acme.q{queue}"), created: 0 }
}

/// A persistent message whose body repeats its number.
fn message(sequence: u64, size: usize) -> Message {
    let body = format!("<{sequence}>").repeat(size / 3 + 1).as_bytes()[..size].into();
    Message { persistent: true, body, ..Message::sample(&Address::queue("T.acme.q1"), sequence, &[]) }
}

/// Every message that is whole, read in pages as the engine does.
fn contents(store: &mut Store) -> io::Result<Contents> {
    let mut found: Contents = store.index.queues.keys().map(|queue| (*queue, BTreeMap::new())).collect();
    for (queue, messages) in &mut found {
        let mut from = 0;
        while let page = store.load(*queue, from..u64::MAX, 20_000)?
            && let Some((last, _)) = page.last()
        {
            from = last + 1;
            let whole = |(key, stored)| if let Stored::Whole(message) = stored { Some((key, message)) } else { None };
            messages.extend(page.into_iter().filter_map(whole));
        }
    }
    Ok(found)
}

fn open(disk: &SimulatedDisk) -> Store {
    Store::open_on(disk.shared(), SEGMENT).unwrap()
}

impl Store {
    /// Sends each numbered message to all of `queues` in one transaction, and says whether that was stored.
    fn send(&mut self, queues: Range<QueueId>, sequences: Range<u64>, size: usize) -> bool {
        let definitions: Vec<_> = queues.clone().map(|queue| (queue, definition(queue))).collect();
        let messages: Vec<_> = sequences.map(|sequence| Arc::new(message(sequence, size))).collect();
        let puts = messages.iter().flat_map(|message| {
            queues.clone().map(move |queue| Change::Put { queue, key: message.sequence, message, source: None })
        });
        let changes = definitions.iter().map(|(queue, definition)| Change::Define(*queue, definition)).chain(puts);
        self.write(&changes.map(|change| (Owner::Client(1), change)).collect::<Vec<_>>()).unwrap().is_empty()
    }

    fn acknowledge(&mut self, queue: QueueId, keys: impl IntoIterator<Item = u64>) {
        let removals: Vec<_> = keys.into_iter().map(|key| (Owner::Nobody, Change::Remove(queue, key))).collect();
        self.write(&removals).unwrap();
    }

    fn settle(&mut self) {
        while self.keep_up().unwrap() {}
        self.look_for_room().unwrap();
    }

    fn keys(&mut self, queue: QueueId) -> Vec<u64> {
        contents(self).unwrap().remove(&queue).unwrap_or_default().into_keys().collect()
    }
}

impl SimulatedDisk {
    /// How often the files hold these bytes.
    fn count(&self, text: &str) -> usize {
        self.files().values().map(|bytes| memchr::memmem::find_iter(bytes, text).count()).sum()
    }

    fn change(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.files().remove(name).unwrap();
        change(&mut bytes);
        let file = self.shared().open(name).unwrap();
        file.truncate(0).and_then(|()| file.write(0, &bytes)).and_then(|()| file.sync()).unwrap();
    }

    /// Changes the first byte of the one place that holds `text`, and gives the file's name.
    fn flip(&self, text: &str) -> String {
        let find = |(name, bytes): (String, Vec<u8>)| Some((name, memchr::memmem::find(&bytes, text.as_bytes())?));
        let (name, at) = self.files().into_iter().find_map(find).unwrap();
        self.change(&name, |bytes| bytes[at] ^= 1);
        name
    }
}
