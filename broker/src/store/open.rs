//! Finding out what a data directory holds, and making a store of the present format from it.
//!
//! A new or migrated store is built under a manifest that is marked as unfinished. It becomes the store in one step,
//! when `broker.redb` is replaced by the stub, a database that holds only the format's number. If the process ends
//! before that, the work is begun again.

use std::io;
use std::sync::Arc;

use super::Store;
use super::disk::{Disk, fits, found};
use super::error::{Damage, Fault};
use super::frame::Frames;
use super::index::Index;
use super::legacy::{self, DATABASE, Item, Legacy, RECENT, Recent};
use super::log::{Log, replace_file};
use super::manifest::{FORMAT, MANIFEST, MARK, Manifest, Mark, Segment};
use super::recover::{Recovered, recover};
use super::space::Reserve;
use super::write::Change;

pub(super) enum Contents {
    Nothing,
    Legacy(Legacy),
    Current,
}

pub(super) fn identify(disk: &dyn Disk) -> Result<Contents, Fault> {
    let names = disk.list()?;
    let has = |name: &str| names.iter().any(|other| other == name);
    let manifest = disk.read(MANIFEST)?.map(|bytes| Manifest::decode(&bytes)).transpose()?.flatten();
    let is_unfinished = manifest.is_some_and(|manifest| manifest.is_unfinished);
    let has_log = !is_unfinished && (has(MANIFEST) || has(MARK) || names.iter().any(|it| Segment::id_in(it).is_some()));
    match Legacy::open(disk) {
        Ok(Some(Legacy { format: FORMAT, .. })) => Ok(Contents::Current),
        Ok(Some(Legacy { format: 1 | 2, .. })) if has_log => Err(Fault::TwoStores),
        Ok(Some(legacy @ Legacy { format: 1 | 2, .. })) => Ok(Contents::Legacy(legacy)),
        Ok(Some(Legacy { format, .. })) => Err(Fault::Format(format)),
        // The stub holds no data, so a store can do without it.
        Ok(None) | Err(Fault::Ruined(_)) if has_log => Ok(Contents::Current),
        Ok(None) if has(RECENT) => {
            Err(Fault::Ruined(Damage::new(DATABASE, None, format!("it is missing, though {RECENT} is there"))))
        }
        Ok(None) => Ok(Contents::Nothing),
        Err(fault) => Err(fault),
    }
}

impl Store {
    /// Opens, migrates or makes the store, and checks all of it. A damaged one is refused and left unchanged.
    pub(super) fn open_on(disk: Arc<dyn Disk>, segment_size: u64) -> Result<Self, Fault> {
        match identify(&*disk)? {
            Contents::Nothing => build(disk.clone(), None, segment_size)?,
            Contents::Legacy(legacy) => match legacy.recent(&*disk)? {
                (_, Some(damage)) => return Err(Fault::Damaged(vec![damage])),
                (recent, None) => migrate(disk.clone(), legacy, &recent, segment_size)?,
            },
            Contents::Current => {}
        }
        let mut recovered = recover(&*disk, false)?;
        if !recovered.damage.is_empty() {
            return Err(Fault::Damaged(recovered.damage));
        }
        finish(&*disk, &mut recovered.manifest)?;
        let (synced, is_torn) = (recovered.synced, recovered.is_torn);
        if is_torn {
            tracing::warn!("the store's last batch was not completed before the broker stopped, and is left out");
        }
        let mut store = Self::from_recovered(disk, recovered, segment_size)?;
        store.with_reserve(segment_size / 8, |store| store.log.resume(synced, is_torn))?;
        store.look_for_room()?;
        Ok(store)
    }

    pub(super) fn from_recovered(disk: Arc<dyn Disk>, recovered: Recovered, segment_size: u64) -> io::Result<Self> {
        let Recovered { manifest, index, accepted, .. } = recovered;
        let (reserve, log) = (Reserve::open(&*disk)?, Log::new(disk, manifest, segment_size)?);
        Ok(Self { log, index, reserve, written: 0, is_damaged: false, accepted })
    }
}

pub(super) fn migrate(disk: Arc<dyn Disk>, legacy: Legacy, recent: &Recent, segment_size: u64) -> Result<(), Fault> {
    tracing::info!("moving the store from format {} to format {FORMAT}", legacy.format);
    build(disk, Some((&legacy, recent)), segment_size)
}

/// Makes a store that is empty, or holds what `source` does. It is left for [`finish`] to mark as finished.
pub(super) fn build(disk: Arc<dyn Disk>, source: Option<(&Legacy, &Recent)>, segment_size: u64) -> Result<(), Fault> {
    let mut key = [0; 16];
    let random = tenantry_node::tls::provider().secure_random;
    random.fill(&mut key).map_err(|_| io::Error::other("the system gives no random numbers"))?;
    let manifest = Manifest { key, is_unfinished: true, next_segment: 1, ..Manifest::default() };
    // The reserve file of release 0.1.0 is deleted first, because on a full disk the migration may need its space.
    found(disk.remove(super::space::RESERVE))?;
    replace_file(&*disk, MANIFEST, &manifest.encode())?;
    disk.write(MARK, &Mark::default().encode())?;
    let recovered = Recovered { manifest, index: Index::default(), ..Recovered::default() };
    let mut store = Store::from_recovered(disk.clone(), recovered, segment_size)?;
    store.log.remove_unlisted()?;
    let outcome = store.import(source).and_then(|()| Ok(replace_file(&*disk, DATABASE, &legacy::stub()?)?));
    if matches!(&outcome, Err(Fault::Io(error)) if super::disk::is_full(error)) {
        // The last release can then be run again on the disk as it was.
        store.log.manifest.segments.clear();
        store.log.remove_unlisted()?;
    }
    outcome
}

/// Completes what [`build`] began, once the stub is in place.
pub(super) fn finish(disk: &dyn Disk, manifest: &mut Manifest) -> io::Result<()> {
    if std::mem::take(&mut manifest.is_unfinished) {
        found(disk.remove(RECENT))?;
        replace_file(disk, MANIFEST, &manifest.encode())?;
    } else if !matches!(Legacy::open(disk), Ok(Some(_))) {
        fits(replace_file(disk, DATABASE, &legacy::stub()?))?;
    }
    Ok(())
}

impl Store {
    fn import(&mut self, source: Option<(&Legacy, &Recent)>) -> Result<(), Fault> {
        let (mut queues, mut messages, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut flush = |store: &mut Self, item: Option<Item>| {
            let is_last = item.is_none();
            match item {
                Some(Item::Queue(id, definition)) => queues.push((id, definition)),
                Some(Item::Message(queue, key, message)) => {
                    bytes += message.size() as u64;
                    messages.push((queue, key, Arc::new(message)));
                }
                None => {}
            }
            if is_last || bytes >= store.log.segment_size {
                let defines = queues.iter().map(|(id, definition)| Change::Define(*id, definition));
                let puts = messages.iter().map(|(queue, key, message)| Change::Put {
                    queue: *queue,
                    key: *key,
                    message,
                    source: None,
                });
                let changes: Vec<_> = defines.chain(puts).collect();
                store.note_definitions(changes.iter())?;
                store.commit(&changes)?;
                (queues, messages, bytes) = (Vec::new(), Vec::new(), 0);
            }
            Ok(())
        };
        if let Some((legacy, recent)) = source {
            legacy.read(recent, |item| flush(self, Some(item)))?;
        }
        flush(self, None)?;
        // Starting a new segment writes a manifest with the full length of the imported data. Damage to that data is
        // then reported, and is not taken for a write that a crash cut short.
        Ok(self.log.add_segments(&mut Frames::default(), false)?)
    }
}
