//! Checking, repairing and backing up a store.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;
use tenantry_core::{ErrorKind, Result};
use tenantry_node::files;

use super::disk::{Directory, Disk};
use super::error::{Damage, Fault};
use super::frame::Frames;
use super::index::Index;
use super::legacy::{self, DATABASE, Item, Legacy, Recent};
use super::log::replace_file;
use super::manifest::{MANIFEST, MARK, Mark, Segment};
use super::open::{Contents, build, finish, identify, migrate};
use super::recover::{read_segment, recover};
use super::write::Change;
use super::{SEGMENT_SIZE, Store, lock};
use crate::address::Kind;
use crate::engine::{Definition, QueueId, Stored};

/// What a store holds that is whole, and what is not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Queues and durable subscriptions.
    pub queues: u64,
    /// Persistent messages, counted once for each queue that holds them.
    pub messages: u64,
    /// Each damaged place.
    pub damage: Vec<Damage>,
}

impl Report {
    fn of(index: &Index, damage: Vec<Damage>) -> Self {
        let messages = index.queues.values().map(|queue| queue.entries.from(0).count() as u64).sum();
        Self { queues: index.queues.len() as u64, messages, damage }
    }

    fn of_legacy(legacy: &Legacy, recent: &Recent, damage: Option<Damage>) -> Result<Self, Fault> {
        let mut report = Self { damage: damage.into_iter().collect(), ..Self::default() };
        legacy.read(recent, |item| {
            *(if matches!(item, Item::Queue(..)) { &mut report.queues } else { &mut report.messages }) += 1;
            Ok(())
        })?;
        Ok(report)
    }
}

/// Reads and checks every record of the store in `data`, and changes nothing. Its broker may be running.
pub fn check(data: &Path) -> Result<Report> {
    reading(data, check_on).map_err(|fault| fault.explain(data))
}

/// Keeps all that is whole in the store in `data`, and reports what is not. Its broker must be stopped.
pub fn repair(data: &Path) -> Result<Report> {
    let run = || {
        let (directory, _lock) = lock(data)?;
        repair_on(directory, SEGMENT_SIZE)
    };
    run().map_err(|fault| match fault {
        Fault::InUse => ErrorKind::Unavailable
            .because(format!("a broker, a check or a backup is using {}; stop it before the repair", data.display())),
        fault => fault.explain(data),
    })
}

/// Copies the store in `data`, as it was at one moment, to the new or empty directory `to`. Its broker may be running.
pub fn backup(data: &Path, to: &Path) -> Result<Report> {
    if to.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(ErrorKind::InvalidArgument.because(format!("{} is not empty; give a new directory", to.display())));
    }
    reading(data, |disk| Ok(matches!(identify(disk)?, Contents::Nothing)))
        .and_then(|is_nothing| if is_nothing { Err(Fault::NoStore) } else { Ok(()) })
        .map_err(|fault| fault.explain(data))?;
    files::create_directory(to)?;
    let (target, _lock) = lock(to).map_err(|fault| fault.explain(to))?;
    let report = reading(data, |disk| backup_on(disk, target, SEGMENT_SIZE)).map_err(|fault| match fault {
        Fault::Io(error) => ErrorKind::Io.because(format!(
            "cannot copy the store in {} to {} ({error}); the copy is incomplete, so remove it",
            data.display(),
            to.display()
        )),
        fault => fault.explain(data),
    })?;
    let parent = to.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::File::open(parent).and_then(|parent| parent.sync_all()).map_err(files::cannot("sync", parent))?;
    Ok(report)
}

fn reading<T>(data: &Path, read: impl FnOnce(&dyn Disk) -> Result<T, Fault>) -> Result<T, Fault> {
    let directory = super::disk::found(Directory::open(data, false))?.ok_or(Fault::NoStore)?;
    let held = directory.hold_segments()?;
    // A broker of the last release changes its files in place, so they cannot be read while it runs.
    if held.is_none() && legacy::is_in_use(data) {
        return Err(Fault::InUse);
    }
    read(&directory)
}

pub(super) fn check_on(disk: &dyn Disk) -> Result<Report, Fault> {
    let report = identify(disk).and_then(|contents| match contents {
        Contents::Nothing => Err(Fault::NoStore),
        Contents::Legacy(legacy) => {
            let (recent, damage) = legacy.recent(disk)?;
            Report::of_legacy(&legacy, &recent, damage)
        }
        Contents::Current => recover(disk, true).map(|recovered| Report::of(&recovered.index, recovered.damage)),
    });
    match report {
        Err(Fault::Ruined(damage)) => Ok(Report { damage: vec![damage], ..Report::default() }),
        report => report,
    }
}

pub(super) fn repair_on(disk: Arc<dyn Disk>, segment_size: u64) -> Result<Report, Fault> {
    match identify(&*disk)? {
        Contents::Nothing => return Err(Fault::NoStore),
        Contents::Legacy(legacy) => {
            let (recent, damage) = legacy.recent(&*disk)?;
            let report = Report::of_legacy(&legacy, &recent, damage)?;
            if !report.damage.is_empty() {
                migrate(disk, legacy, &recent, segment_size)?;
            }
            return Ok(report);
        }
        Contents::Current => {}
    }
    let mut recovered = recover(&*disk, true)?;
    let (mut damage, orphans) = (std::mem::take(&mut recovered.damage), std::mem::take(&mut recovered.orphans));
    if damage.is_empty() {
        return Ok(Report::of(&recovered.index, damage));
    }
    if damage.iter().any(|damage| damage.file == MARK) {
        disk.write(MARK, &Mark::default().encode())?;
    }
    let _no_backup = disk.exclude_readers()?.ok_or(Fault::InUse)?;
    finish(&*disk, &mut recovered.manifest)?;
    let mut store = Store::from_recovered(disk, recovered, segment_size)?;
    // The damaged segments go last, so that an interrupted repair leaves the store refused until it is run again.
    store.with_reserve(0, |store| store.log.add_segments(&mut Frames::default(), false))?;
    damage.extend(store.adopt(&orphans)?);
    for segment in store.log.manifest.segments.clone() {
        if store.index.usage(segment.id).is_damaged {
            store.rewrite(&[segment], true)?;
        }
    }
    store.log.sync_mark()?;
    Ok(Report::of(&store.index, damage))
}

impl Store {
    /// Gives a new definition to each queue that has lost its own, and says where its messages now are.
    fn adopt(&mut self, orphans: &[QueueId]) -> Result<Vec<Damage>, Fault> {
        let definitions = self.index.queues.values().filter_map(|queue| queue.definition.as_deref());
        let name_of = |json| match serde_json::from_slice(json) {
            Ok(Definition::Queue { name, .. }) => Some(name),
            _ => None,
        };
        let mut taken: HashSet<_> = definitions.filter_map(name_of).collect();
        let mut notes = Vec::new();
        for &queue in orphans {
            let Some((_, Stored::Whole(first))) = self.load(queue, 0..u64::MAX, 1)?.pop() else { continue };
            let destination = &first.envelope.destination;
            let own = destination.name.to_string();
            // A durable subscription may hold several tenants' messages, so only superusers get to read those.
            let is_own = destination.kind == Kind::Queue && taken.insert(own.clone());
            let name = if is_own { own } else { format!("ActiveMQ.Recovered.{queue}") };
            let definition = Definition::Queue { name, created: 0 };
            let changes = [Change::Define(queue, &definition)];
            self.note_definitions(changes.iter())?;
            self.with_reserve(0, |store| store.commit(&changes))?;
            let now = super::read::describe(queue, self.index.queues.get(&queue));
            let problem = format!("the definition of queue number {queue} is lost; its messages are now in {now}");
            notes.push(Damage::new(MANIFEST, None, problem));
        }
        Ok(notes)
    }
}

pub(super) fn backup_on(disk: &dyn Disk, to: Arc<dyn Disk>, segment_size: u64) -> Result<Report, Fault> {
    if let Contents::Legacy(legacy) = identify(disk)? {
        let (recent, damage) = legacy.recent(disk)?;
        damage.map_or(Ok(()), |damage| Err(Fault::Damaged(vec![damage])))?;
        // Until the copy is complete, this makes a broker refuse it.
        to.write(legacy::RECENT, &[])?;
        build(to.clone(), Some((&legacy, &recent)), segment_size)?;
    } else {
        let mut recovered = recover(disk, false)?;
        if !recovered.damage.is_empty() {
            return Err(Fault::Damaged(recovered.damage));
        }
        // A directory with the stub and no manifest is refused, so the stub comes first and the manifest last.
        replace_file(&*to, DATABASE, &legacy::stub()?)?;
        for segment in &recovered.manifest.segments {
            to.write(&Segment::name(segment.id), &read_segment(disk, segment.id, segment.length, false)?.0)?;
        }
        to.write(MARK, &Mark::default().encode())?;
        recovered.manifest.is_unfinished = false;
        replace_file(&*to, MANIFEST, &recovered.manifest.encode())?;
    }
    let mut copy = recover(&*to, false)?;
    if !copy.damage.is_empty() {
        return Err(std::io::Error::other("the copy does not read back as it was written").into());
    }
    finish(&*to, &mut copy.manifest)?;
    Ok(Report::of(&copy.index, Vec::new()))
}
