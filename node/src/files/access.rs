//! Who may use a file: its owner, group, mode and access control list.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr};

/// Linux keeps a file's access control list in this extended attribute.
const ACL: &str = "system.posix_acl_access";
const MAX_ACL: usize = 64 << 10;
const ROOT: u32 = 0;
const GROUP_BITS: u32 = 0o070;
const READABLE_BY_OTHERS: u32 = 0o044;

/// The owner, group, mode and access control list to give to a file.
#[derive(Clone, Debug)]
pub struct Access {
    owner: u32,
    group: u32,
    mode: u32,
    acl: Option<Vec<u8>>,
    /// Whether these come from an existing file, whose owner must not be locked out.
    copied: bool,
}

impl Access {
    /// The access of the file at `path`, if there is one. A symbolic link is followed.
    pub fn of(path: &Path) -> Option<Self> {
        let mut acl = vec![0; MAX_ACL];
        let acl = getxattr(path, ACL, &mut acl[..]).ok().map(|length| acl[..length].to_vec());
        Some(Self { acl, ..Self::from_metadata(&fs::metadata(path).ok()?) })
    }

    pub(crate) fn from_metadata(file: &Metadata) -> Self {
        Self { owner: file.uid(), group: file.gid(), mode: file.mode() & 0o777, acl: None, copied: true }
    }

    /// The access of a new entry in another user's directory. In the user's own, the system's defaults are right.
    pub(super) fn within(directory: &Metadata, mode: u32) -> Option<Self> {
        let access = Self { mode, copied: false, ..Self::from_metadata(directory) };
        (current_user() == ROOT && directory.uid() != ROOT).then_some(access)
    }

    /// The same owner and group, for a file that only its owner may read.
    #[must_use]
    pub fn secret(self) -> Self {
        Self { mode: super::SECRET, acl: None, copied: false, ..self }
    }

    /// Gives this access to a file that the process has just created.
    pub(super) fn apply(&self, file: &File) -> io::Result<()> {
        // Only root may give a file away, and other users may choose only among their own groups. A group that
        // takes the place of the intended one gets no more than everybody has.
        let mut mode = self.mode;
        if fchown(file, None, Some(self.group)).is_err() {
            mode = mode & !GROUP_BITS | (mode & 0o007) << 3;
        }
        match &self.acl {
            Some(acl) => fsetxattr(file, ACL, acl, XattrFlags::empty())?,
            // The file may have inherited a list from its directory that the file it replaces did not have.
            None if self.copied => drop(fremovexattr(file, ACL)),
            None => {}
        }
        // Some file systems, such as FAT, have one mode for all files and refuse to change it.
        if file.metadata()?.mode() & 0o777 != mode {
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        let locks_owner_out = self.copied && self.owner != ROOT && mode & READABLE_BY_OTHERS == 0;
        if fchown(file, Some(self.owner), None).is_err() && locks_owner_out {
            return Err(run_as(self.owner, "it"));
        }
        Ok(())
    }
}

/// Refuses a symbolic link by which one user would make another, such as root, write where the first may not.
pub(super) fn check_link(link: &Metadata, leads_to: &Metadata) -> io::Result<()> {
    if [ROOT, current_user(), leads_to.uid()].contains(&link.uid()) {
        return Ok(());
    }
    Err(run_as(link.uid(), "it leads to another user's files by a symbolic link, which"))
}

fn run_as(owner: u32, subject: &str) -> io::Error {
    let message = format!("{subject} belongs to user {owner}; run the command as that user");
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}

fn current_user() -> u32 {
    // SAFETY: geteuid takes no argument, touches no memory and cannot fail.
    unsafe { libc::geteuid() }
}
