//! A disk in memory that breaks every promise that POSIX does not make.
//!
//! At a power cut, each sector of each unsynced write, and each unsynced change of a length or a name, is kept or lost
//! by itself. A sector is 32 bytes, so nearly every record can be torn. A sync that fails loses its writes for good,
//! though reads still show them, as on Linux.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::store::disk::{Disk, File};
use crate::store::legacy::DATABASE;
use crate::store::log::DRAFT;
use crate::store::manifest::Segment;

const SECTOR: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// The process ends in this step, and no later one does anything.
    Crash,
    Io,
    Full,
}

/// The syncs that a test can turn off, to show that each is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sync {
    Append,
    NewSegment,
    Draft,
    BeforeRename,
    AfterRename,
}

#[derive(Clone)]
enum Pending {
    Write(usize, Vec<u8>),
    Truncate(usize),
}

#[derive(Clone, Default)]
struct Inode {
    cached: Vec<u8>,
    durable: Vec<u8>,
    pending: Vec<Pending>,
    syncs: u64,
}

#[derive(Clone, Default)]
pub(super) struct State {
    inodes: BTreeMap<u64, Inode>,
    next_inode: u64,
    names: BTreeMap<String, u64>,
    durable_names: BTreeMap<String, u64>,
    /// Each is one atomic change of the directory.
    pending_names: Vec<Vec<(String, Option<u64>)>>,
    was_renamed: bool,
    pub(super) rng: fastrand::Rng,
    /// The number of steps that succeed before one fails in this way.
    pub(super) planned: Option<(u64, Failure)>,
    /// The planned failure, once it has happened.
    pub(super) happened: Option<Failure>,
    pub(super) capacity: Option<usize>,
    pub(super) file_limit: Option<u64>,
    pub(super) skipped: Option<Sync>,
    pub(super) has_reader: bool,
    /// The bytes written to segments.
    pub(super) bytes_written: u64,
}

#[derive(Clone, Default)]
pub(super) struct SimulatedDisk(Arc<Mutex<State>>);

fn write_at(bytes: &mut Vec<u8>, offset: usize, data: &[u8]) {
    bytes.resize(bytes.len().max(offset + data.len()), 0);
    bytes[offset..offset + data.len()].copy_from_slice(data);
}

impl State {
    /// Counts a step, and fails it if that is the plan.
    fn step(&mut self) -> io::Result<()> {
        match &mut self.planned {
            _ if self.happened == Some(Failure::Crash) => Err(io::Error::other("the process has ended")),
            Some((0, failure)) => {
                let kind = if *failure == Failure::Full { io::ErrorKind::StorageFull } else { io::ErrorKind::Other };
                (self.happened, self.planned) = (Some(*failure), None);
                Err(kind.into())
            }
            Some((steps, _)) => {
                *steps -= 1;
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// The stub is left out, because it would dwarf the tests' small segments.
    pub(super) fn used(&self) -> usize {
        self.names.iter().filter(|(name, _)| *name != DATABASE).map(|(_, inode)| self.inodes[inode].cached.len()).sum()
    }

    fn change_names(&mut self, changes: Vec<(String, Option<u64>)>) {
        apply_names(&mut self.names, &changes);
        self.pending_names.push(changes);
    }

    fn inode(&mut self, number: u64) -> &mut Inode {
        self.inodes.entry(number).or_default()
    }
}

fn apply_names(names: &mut BTreeMap<String, u64>, changes: &[(String, Option<u64>)]) {
    for (name, inode) in changes {
        match inode {
            Some(inode) => names.insert(name.clone(), *inode),
            None => names.remove(name),
        };
    }
}

impl SimulatedDisk {
    pub(super) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State { rng: fastrand::Rng::with_seed(seed), ..State::default() })))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub(super) fn shared(&self) -> Arc<dyn Disk> {
        Arc::new(self.clone())
    }

    pub(super) fn duplicate(&self) -> Self {
        Self(Arc::new(Mutex::new(self.state().clone())))
    }

    pub(super) fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let state = self.state();
        state.names.iter().map(|(name, inode)| (name.clone(), state.inodes[inode].cached.clone())).collect()
    }

    /// Ends the process. With `cuts_power`, what was not synced is then kept or lost at random.
    pub(super) fn restart(&self, cuts_power: bool) {
        let state = &mut *self.state();
        (state.planned, state.happened) = (None, None);
        if !cuts_power {
            return;
        }
        // Losing nearly all and losing nearly nothing each find faults that an even chance hides.
        let percent = [0, 10, 50, 90, 99][state.rng.usize(..5)];
        let mut keeps = || state.rng.u8(..100) < percent;
        for changes in state.pending_names.drain(..).filter(|_| keeps()) {
            apply_names(&mut state.durable_names, &changes);
        }
        state.names = state.durable_names.clone();
        state.inodes.retain(|number, _| state.names.values().any(|it| it == number));
        for inode in state.inodes.values_mut() {
            for pending in inode.pending.drain(..) {
                match pending {
                    Pending::Truncate(length) if keeps() => inode.durable.truncate(length),
                    Pending::Truncate(_) => {}
                    Pending::Write(offset, data) => {
                        let (first, rest) = data.split_at(data.len().min(SECTOR - offset % SECTOR));
                        let mut at = offset;
                        for sector in [first].into_iter().chain(rest.chunks(SECTOR)) {
                            if keeps() {
                                write_at(&mut inode.durable, at, sector);
                            }
                            at += sector.len();
                        }
                    }
                }
            }
            inode.cached = inode.durable.clone();
        }
    }
}

impl Disk for SimulatedDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.state().names.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        let inode = *self.state().names.get(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(Box::new(SimulatedFile { disk: self.clone(), inode, name: name.into() }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        let mut state = self.state();
        state.step()?;
        state.next_inode += 1;
        let inode = state.next_inode;
        state.inode(inode);
        state.change_names(vec![(name.into(), Some(inode))]);
        Ok(Box::new(SimulatedFile { disk: self.clone(), inode, name: name.into() }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.state();
        state.step()?;
        let inode = *state.names.get(from).ok_or(io::ErrorKind::NotFound)?;
        state.change_names(vec![(from.into(), None), (to.into(), Some(inode))]);
        state.was_renamed = true;
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.step()?;
        state.names.get(name).ok_or(io::ErrorKind::NotFound)?;
        state.change_names(vec![(name.into(), None)]);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.state();
        state.step()?;
        let kind = if std::mem::take(&mut state.was_renamed) { Sync::AfterRename } else { Sync::BeforeRename };
        if state.skipped != Some(kind) {
            state.durable_names = state.names.clone();
            state.pending_names.clear();
        }
        Ok(())
    }

    fn max_file_size(&self) -> u64 {
        self.state().file_limit.unwrap_or(u64::MAX)
    }

    fn exclude_readers(&self) -> io::Result<Option<Box<dyn Any>>> {
        Ok((!self.state().has_reader).then(|| Box::new(()) as Box<dyn Any>))
    }
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: u64,
    name: String,
}

impl File for SimulatedFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.disk.state().inode(self.inode).cached.len() as u64)
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut state = self.disk.state();
        if state.planned.is_some_and(|(_, failure)| failure == Failure::Io) {
            state.step()?;
        }
        let rest = state.inode(self.inode).cached.get(offset as usize..).unwrap_or_default();
        Ok(rest[..length.min(rest.len())].to_vec())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (mut state, offset) = (self.disk.state(), offset as usize);
        if state.file_limit.is_some_and(|limit| (offset + bytes.len()) as u64 > limit) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let was_dead = state.happened == Some(Failure::Crash);
        let mut outcome = state.step();
        let mut end = offset + bytes.len();
        if outcome.is_err() {
            end = if was_dead { offset } else { (state.rng.usize(offset..=end) / SECTOR * SECTOR).max(offset) };
        }
        let length = state.inode(self.inode).cached.len();
        let room = state.capacity.map(|capacity| length + capacity.saturating_sub(state.used()));
        if let Some(room) = room.filter(|room| *room < end) {
            (end, outcome) = (room.max(offset), outcome.and(Err(io::ErrorKind::StorageFull.into())));
        }
        if end > offset {
            state.bytes_written += Segment::id_in(&self.name).map_or(0, |_| (end - offset) as u64);
            let inode = state.inode(self.inode);
            write_at(&mut inode.cached, offset, &bytes[..end - offset]);
            inode.pending.push(Pending::Write(offset, bytes[..end - offset].to_vec()));
        }
        outcome
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        let mut state = self.disk.state();
        state.step()?;
        let inode = state.inode(self.inode);
        inode.cached.truncate(length as usize);
        inode.pending.push(Pending::Truncate(length as usize));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.disk.state();
        let (outcome, has_crashed, skipped) = (state.step(), state.happened == Some(Failure::Crash), state.skipped);
        let inode = state.inode(self.inode);
        inode.syncs += 1;
        let kind = match Segment::id_in(&self.name) {
            Some(_) if inode.syncs == 1 => Some(Sync::NewSegment),
            Some(_) => Some(Sync::Append),
            None => (self.name == DRAFT).then_some(Sync::Draft),
        };
        if outcome.is_err() && !has_crashed {
            inode.pending.retain(|pending| matches!(pending, Pending::Truncate(_)));
        } else if outcome.is_ok() && (kind.is_none() || kind != skipped) {
            for pending in inode.pending.drain(..) {
                match pending {
                    Pending::Write(offset, data) => write_at(&mut inode.durable, offset, &data),
                    Pending::Truncate(length) => inode.durable.truncate(length),
                }
            }
        }
        outcome
    }
}
