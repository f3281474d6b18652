//! The files of an audit log: appending a line, rotating, and following a rotation that another program made.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::files::{self, Access, is_same_file};

/// How many files the log is spread over: `NAME`, and the older `NAME.1` to `NAME.3`.
pub(super) const FILES: u64 = 4;
const MODE: u32 = 0o640;

/// The newest file of a log, held open.
#[derive(Debug)]
pub(super) struct LogFile {
    path: PathBuf,
    /// The size at which the file is rotated.
    limit: u64,
    /// The file is absent after a rotation for as long as the next one cannot be opened.
    file: Option<File>,
    /// The access of the last file, which the next one gets too.
    access: Option<Access>,
}

impl LogFile {
    pub(super) fn open(path: &Path, limit: u64) -> io::Result<Self> {
        let file = files::open_to_append(path, MODE, None)?;
        Ok(Self { path: path.to_owned(), limit, file: Some(file), access: None })
    }

    pub(super) fn append(&mut self, line: &[u8]) -> io::Result<()> {
        loop {
            let file = self.take_current()?;
            // Without the lock, a line that another process is still writing would look cut short.
            let written = file.lock().and_then(|()| self.append_or_rotate(&file, line));
            if self.file.insert(file).unlock().and(written)? {
                return Ok(());
            }
        }
    }

    /// The file that the path names now. Checking that for each line means that logrotate needs to send no signal.
    fn take_current(&mut self) -> io::Result<File> {
        // An outdated file is closed first, which frees a descriptor for the next one.
        if let Some(file) = self.file.take() {
            let held = file.metadata()?;
            if fs::metadata(&self.path).is_ok_and(|named| is_same_file(&named, &held)) {
                return Ok(file);
            }
            self.access = Some(Access::from_metadata(&held));
        }
        files::open_to_append(&self.path, MODE, self.access.clone())
    }

    /// Says whether the line was written. If it was not, the caller must try again with the file that is now current.
    fn append_or_rotate(&self, mut file: &File, line: &[u8]) -> io::Result<bool> {
        let held = file.metadata()?;
        if held.len() > 0 && held.len() + line.len() as u64 >= self.limit {
            let path = behind_links(&self.path);
            // Another process may have rotated the log while this one waited for the lock.
            if fs::metadata(&path).is_ok_and(|named| is_same_file(&named, &held)) {
                for age in (1..FILES).rev().filter(|age| aged(&path, age - 1).exists()) {
                    fs::rename(aged(&path, age - 1), aged(&path, age))?;
                }
            }
            return Ok(false);
        }
        let mut last = *b"\n";
        if held.len() > 0 && file.read_exact_at(&mut last, held.len() - 1).is_ok() && last != *b"\n" {
            // A full disk cut the last line short, and must not spoil this one too.
            file.write_all(b"\n")?;
        }
        file.write_all(line).map(|()| true)
    }
}

/// The files of the log at `path` that exist, oldest first.
pub(super) fn existing(path: &Path) -> Vec<PathBuf> {
    let path = behind_links(path);
    (0..FILES).rev().map(|age| aged(&path, age)).filter(|file| file.exists()).collect()
}

/// A log that is reached through a symbolic link is rotated where it is, so that the link stays in place.
fn behind_links(path: &Path) -> PathBuf {
    path.canonicalize().ok().filter(|_| path.is_symlink()).unwrap_or_else(|| path.to_owned())
}

fn aged(path: &Path, age: u64) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    if age > 0 {
        name.push(format!(".{age}"));
    }
    name.into()
}
