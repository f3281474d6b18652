//! The few file operations that the store uses, behind traits so that its tests can run it on a simulated disk.

use std::any::Any;
use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tenantry_node::files;

use super::manifest::MARK;

/// One directory. A new, renamed or removed name is certain to survive a power cut only after [`Disk::sync`].
pub(super) trait Disk: Send + Sync {
    fn list(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn File>>;
    /// Makes an empty file, in place of any that has this name.
    fn create(&self, name: &str) -> io::Result<Box<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    fn max_file_size(&self) -> u64;
    /// Keeps backups and checks waiting until the result is dropped. It is `None` while one of them is reading.
    fn exclude_readers(&self) -> io::Result<Option<Box<dyn Any>>>;

    /// The whole of a file, or `None` if there is no such file.
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        found(self.open(name))?.map(|file| file.read(0, file.len()? as usize)).transpose()
    }

    /// Writes and syncs a new file. Its name is not synced.
    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let file = self.create(name)?;
        file.write(0, bytes)?;
        file.sync()
    }
}

pub(super) trait File: Send + Sync {
    fn len(&self) -> io::Result<u64>;
    /// Gives fewer than `length` bytes only at the end of the file.
    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&self, length: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// Whether an error means that there is no room: on the disk, in the user's quota, or under a limit on file size.
pub(super) fn is_full(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

/// Turns a lack of room into `false`.
pub(super) fn fits(outcome: io::Result<()>) -> io::Result<bool> {
    outcome.map(|()| true).or_else(|error| if is_full(&error) { Ok(false) } else { Err(error) })
}

/// Turns a missing file into `None`.
pub(super) fn found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    outcome.map(Some).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

/// A directory of the operating system.
pub(super) struct Directory {
    path: PathBuf,
    handle: fs::File,
    is_writable: bool,
}

impl Directory {
    pub(super) fn open(path: &Path, is_writable: bool) -> io::Result<Self> {
        Ok(Self { path: path.into(), handle: fs::File::open(path)?, is_writable })
    }

    /// Takes the lock that one writer at a time may hold, unless another process has it.
    ///
    /// The lock is on the directory itself, because a lock file can be deleted while it is held.
    pub(super) fn try_lock(&self) -> bool {
        // NFS cannot lock a directory. The lock file serves alone there.
        !matches!(self.handle.try_lock(), Err(TryLockError::WouldBlock))
    }

    /// Keeps the writer from deleting segments until the result is dropped.
    pub(super) fn hold_segments(&self) -> io::Result<Option<fs::File>> {
        found(fs::File::open(self.path.join(MARK)))?.map(|file| file.lock_shared().map(|()| file)).transpose()
    }

    /// Waits for up to a minute if the process has run out of descriptors, since closing connections return them.
    fn open_with(&self, name: &str, options: &mut OpenOptions) -> io::Result<fs::File> {
        const TOO_MANY_OPEN_FILES: [i32; 2] = [23, 24];
        let (path, mut tries) = (self.path.join(name), 0..6000);
        loop {
            match options.read(true).write(self.is_writable).open(&path) {
                Err(error)
                    if error.raw_os_error().is_some_and(|code| TOO_MANY_OPEN_FILES.contains(&code))
                        && tries.next().is_some() =>
                {
                    std::thread::sleep(Duration::from_millis(10));
                }
                outcome => return outcome.map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}"))),
            }
        }
    }
}

impl Disk for Directory {
    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        let file = self.open_with(name, &mut OpenOptions::new())?;
        Ok(Box::new(LimitedFile { file, limit: self.max_file_size() }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        found(self.remove(name))?;
        let file = self.open_with(name, OpenOptions::new().create_new(true).mode(files::SECRET))?;
        // A broker must still be able to read its store after root has repaired it.
        let directory = self.handle.metadata()?;
        if directory.uid() != 0 && file.metadata()?.uid() == 0 {
            fchown(&file, Some(directory.uid()), Some(directory.gid()))?;
        }
        Ok(Box::new(LimitedFile { file, limit: self.max_file_size() }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    fn max_file_size(&self) -> u64 {
        rlimit::Resource::FSIZE.get_soft().unwrap_or(u64::MAX)
    }

    fn exclude_readers(&self) -> io::Result<Option<Box<dyn Any>>> {
        let file = self.open_with(MARK, &mut OpenOptions::new())?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Box::new(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

/// A file that refuses a write past the limit on file size, for which the kernel would send a fatal signal.
struct LimitedFile {
    file: fs::File,
    limit: u64,
}

impl File for LimitedFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; length], 0);
        while filled < length {
            match self.file.read_at(&mut bytes[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        bytes.truncate(filled);
        Ok(bytes)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if offset + bytes.len() as u64 > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.file.write_all_at(bytes, offset)
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        self.file.set_len(length)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}
