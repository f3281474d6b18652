//! Bounded reads, atomic writes and file locks, with errors that name the file.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use tenantry_core::{Error, ErrorKind, Result};

use crate::fork::Private;

/// The mode of a file that holds a secret.
pub const SECRET: u32 = 0o600;
/// The mode of any other file.
pub const PUBLIC: u32 = 0o644;
/// The most bytes in a PEM, token or settings file.
pub const MAX_TEXT: usize = 1 << 20;

/// Turns an I/O error into "cannot `verb` `path`: ...".
pub fn cannot(verb: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| ErrorKind::Io.because(format!("cannot {verb} {}: {error}", path.display()))
}

/// The bytes of a file that has at most `limit` of them.
pub fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    let file = File::open(path).map_err(cannot("read", path))?;
    file.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(cannot("read", path))?;
    if bytes.len() > limit {
        return Err(ErrorKind::TooLarge.because(format!("{} is past the limit of {limit} bytes", path.display())));
    }
    Ok(bytes)
}

/// Creates a directory that only its owner can enter. One that exists is left as it is.
pub fn create_directory(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(cannot("create", path))?;
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(cannot("create", path))
}

/// Replaces a file durably, so that a reader sees all of the old or all of the new. Writers must take turns.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let mut draft = path.as_os_str().to_owned();
    draft.push(".draft");
    let draft = Path::new(&draft);
    // One that a crash left behind may have another mode.
    let _ = fs::remove_file(draft);
    let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(draft);
    if let Err(error) = file.and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all())) {
        let _ = fs::remove_file(draft);
        return Err(cannot("write", path)(error));
    }
    rename(draft, path)
}

/// Renames a file durably.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    let parent = to.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::rename(from, to).and_then(|()| File::open(parent)?.sync_all()).map_err(cannot("write", to))
}

/// An exclusive lock among threads and processes. It ends on drop or with its process, and no child inherits it.
pub struct Lock(Private<File>);

impl Lock {
    /// Locks `path`, which is created if need be. Fails as `Unavailable` if another holds it beyond `patience`.
    pub fn acquire(path: &Path, patience: Duration) -> Result<Self> {
        let file = OpenOptions::new().append(true).create(true).mode(SECRET).open(path);
        let file = Private::new(file.map_err(cannot("write", path))?);
        let start = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(error)) => return Err(cannot("lock", path)(error)),
                Err(TryLockError::WouldBlock) if start.elapsed() >= patience => {
                    let message = format!("another process holds {}; stop it, or try again", path.display());
                    return Err(ErrorKind::Unavailable.because(message));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing alone would not do while a child that is about to exec still has a copy.
        let _ = self.0.unlock();
    }
}
