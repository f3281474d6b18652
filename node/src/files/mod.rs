//! Bounded reads, atomic writes and file locks, with errors that name the file.
//!
//! Root often runs a command in an application's directory, and the application must still be able to use its files
//! afterwards. So a file that is replaced keeps its [`Access`], and a new one goes to the directory's owner.

mod access;

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use access::Access;
use rustix::fs::{AtFlags, Mode, OFlags, openat, renameat, unlinkat};
use tenantry_core::{Error, ErrorKind, Result};
use zeroize::Zeroizing;

use crate::fork::Private;

/// The mode of a file that holds a secret.
pub const SECRET: u32 = 0o600;
/// The mode of any other file.
pub const PUBLIC: u32 = 0o644;
/// The most bytes in a PEM, token or settings file.
pub const MAX_TEXT: usize = 1 << 20;
/// The most symbolic links that are followed in a row, as on Linux.
const MAX_LINKS: usize = 40;

/// Turns an I/O error into "cannot `verb` `path`: ...".
pub fn cannot(verb: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        let advice = typing_mistake(path).filter(|_| error.kind() == io::ErrorKind::NotFound).unwrap_or_default();
        ErrorKind::Io.because(format!("cannot {verb} {}: {error}{advice}", path.display()))
    }
}

/// Advice, starting with a semicolon, for a path that was written for a shell but did not pass through one.
pub(crate) fn typing_mistake(path: &Path) -> Option<&'static str> {
    let text = path.to_str()?;
    if path.starts_with("~") || path.starts_with("$HOME") {
        Some("; only a shell expands ~ and $HOME, so give the full path")
    } else if text.starts_with(['"', '\'']) {
        Some("; the quotes were taken as part of the path, so remove them")
    } else if text.trim() != text {
        Some("; the path starts or ends with a space or a line end, so remove that")
    } else {
        None
    }
}

/// The bytes of a file that has at most `limit` of them.
pub fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    let file = File::open(path).map_err(cannot("read", path))?;
    // Growing by doubling would take several times the limit for a file that is past it.
    bytes.reserve_exact(file.metadata().map_or(0, |it| it.len()).min(limit as u64 + 1) as usize);
    file.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(cannot("read", path))?;
    if bytes.len() > limit {
        return Err(ErrorKind::TooLarge.because(format!("{} is past the limit of {limit} bytes", path.display())));
    }
    Ok(bytes)
}

/// The one line of a file that holds a password or a token, without its line end.
pub fn read_line(path: &Path, limit: usize) -> Result<Zeroizing<String>> {
    let malformed = |advice| ErrorKind::Malformed.because(format!("{} {advice}", path.display()));
    let bytes = Zeroizing::new(read(path, limit)?);
    let text = str::from_utf8(&bytes).map_err(|_| malformed("is not UTF-8; save it as UTF-8"))?;
    let mut lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']).filter(|line| !line.trim().is_empty());
    match (lines.next(), lines.next()) {
        (Some(line), None) => Ok(Zeroizing::new(line.to_owned())),
        (None, _) => Err(malformed("is empty")),
        _ => Err(malformed("has more than one line; keep only the secret in it")),
    }
}

/// Creates a directory that only the current user can enter. One that exists is left as it is.
pub fn create_directory(path: &Path) -> Result<()> {
    if let Some(advice) = typing_mistake(path).filter(|_| !path.exists()) {
        return Err(ErrorKind::InvalidArgument.because(format!("{path:?} was not created{advice}")));
    }
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(cannot("create", path))?;
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(cannot("create", path))
}

/// Creates a private directory for the owner of its parent. One that exists is left as it is.
pub fn create_subdirectory(path: &Path) -> Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => {
            let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
            let opened = created.and_then(|()| OpenOptions::new().read(true).custom_flags(flags).open(path));
            adopt(&opened.map_err(cannot("create", path))?, path, 0o700)
        }
    }
}

/// Gives a file that the caller has just created the access that [`write`] would give to `path`.
///
/// `path` is the name that the file has, or will have once it is renamed.
pub fn adopt(file: &File, path: &Path, mode: u32) -> Result<()> {
    let give = || {
        let access = match (fs::metadata(path), file.metadata()?) {
            (Ok(replaced), new) if !is_same_file(&replaced, &new) => Access::of(path),
            _ => Access::within(&fs::metadata(parent(path))?, mode),
        };
        access.map_or(Ok(()), |access| access.apply(file))
    };
    give().map_err(cannot("write", path))
}

/// Replaces a file durably, so that a reader sees all of the old or all of the new. Writers must take turns.
///
/// An existing file keeps its [`Access`], and a symbolic link stays in place. A new file gets `mode`.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    write_as(path, bytes, mode, None)
}

/// Like [`write`], but a new file gets the access `if_new`, where that is given.
pub fn write_as(path: &Path, bytes: &[u8], mode: u32, if_new: Option<Access>) -> Result<()> {
    let replace = || {
        // Every step goes through one handle on the directory, so that nobody can swap it after the check of links.
        let (directory, target) = follow_links(path)?;
        let name = target.file_name().ok_or(io::ErrorKind::IsADirectory)?;
        let mut draft = name.to_owned();
        draft.push(".draft");
        let access = Access::of(&target).or(if_new).or(Access::within(&directory.metadata()?, mode));
        // A draft that a crash left behind may have another mode.
        let _ = unlinkat(&directory, &draft, AtFlags::empty());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let first_mode = Mode::from_raw_mode(if access.is_some() { SECRET } else { mode });
        let mut file = File::from(openat(&directory, &draft, flags, first_mode)?);
        let mut finish = || {
            access.as_ref().map_or(Ok(()), |access| access.apply(&file))?;
            file.write_all(bytes)?;
            file.sync_all()?;
            renameat(&directory, &draft, &directory, name)?;
            directory.sync_all()
        };
        finish().inspect_err(|_| _ = unlinkat(&directory, &draft, AtFlags::empty()))
    };
    replace().map_err(cannot("write", path))
}

/// Fails if [`write`] would refuse a symbolic link at `path`, so that a caller can stop before it changes anything.
pub(crate) fn check_links(path: &Path) -> Result<()> {
    follow_links(path).map(drop).map_err(cannot("write", path))
}

/// The path that `path` leads to, which need not exist, and the directory that holds it.
fn follow_links(path: &Path) -> io::Result<(File, PathBuf)> {
    let (mut target, mut links) = (path.to_owned(), Vec::new());
    while let Some(link) = fs::symlink_metadata(&target).ok().filter(Metadata::is_symlink) {
        if links.len() == MAX_LINKS {
            return Err(io::Error::from_raw_os_error(libc::ELOOP));
        }
        links.push(link);
        target = parent(&target).join(fs::read_link(&target)?);
    }
    let directory = File::open(parent(&target))?;
    let leads_to = directory.metadata()?;
    links.iter().try_for_each(|link| access::check_link(link, &leads_to))?;
    Ok((directory, target))
}

/// Opens a file to read it and append to it. If there is none, it is created as by [`write_as`].
pub(crate) fn open_to_append(path: &Path, mode: u32, if_new: Option<Access>) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).append(true).mode(mode);
    if let Some(link) = fs::symlink_metadata(path).ok().filter(Metadata::is_symlink) {
        if !path.exists() {
            let (directory, target) = follow_links(path)?;
            let name = target.file_name().ok_or(io::ErrorKind::IsADirectory)?;
            let flags = OFlags::RDWR | OFlags::APPEND | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = File::from(openat(&directory, name, flags, Mode::from_raw_mode(mode))?);
            return give_new(file, &directory.metadata()?, mode, if_new);
        }
        let file = options.open(path)?;
        return access::check_link(&link, &file.metadata()?).map(|()| file);
    }
    options.custom_flags(libc::O_NOFOLLOW);
    match options.clone().create_new(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => options.create(true).open(path),
        created => give_new(created?, &fs::metadata(parent(path))?, mode, if_new),
    }
}

fn give_new(file: File, directory: &Metadata, mode: u32, access: Option<Access>) -> io::Result<File> {
    access.or(Access::within(directory, mode)).map_or(Ok(()), |access| access.apply(&file)).map(|()| file)
}

pub(crate) fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Overwrites a small file with zeros, and deletes it.
pub fn erase(path: &Path) -> Result<()> {
    let overwrite =
        |mut file: File| file.write_all(&vec![0; file.metadata()?.len() as usize]).and_then(|()| file.sync_all());
    let erased = File::options().write(true).open(path).and_then(overwrite).and_then(|()| fs::remove_file(path));
    erased.map_err(cannot("erase", path))
}

/// Renames a file durably.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).and_then(|()| File::open(parent(to))?.sync_all()).map_err(cannot("write", to))
}

/// An exclusive lock among threads and processes. It ends on drop or with its process, and no child inherits it.
pub struct Lock(Private<File>);

impl Lock {
    /// Locks `path`, which is created if need be. Fails as `Unavailable` if another holds it beyond `patience`.
    pub fn acquire(path: &Path, patience: Duration) -> Result<Self> {
        let file = Private::new(open_to_append(path, SECRET, None).map_err(cannot("write", path))?);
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
        // Closing the file would not release the lock while a child that is about to exec has a copy of it.
        let _ = self.0.unlock();
    }
}
