//! The host's files, by descriptor. No path of the guest's is ever resolved, and no link followed.

use std::ffi::CStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{Error, Result};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::libc;
use nix::sys::stat::Mode;
use nix::time::ClockId;
use nix::unistd::geteuid;

/// A file's device and inode number.
pub type Id = (u64, u64);

pub fn id(file: &Metadata) -> Id {
    (file.dev(), file.ino())
}

pub fn errno(error: &Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

pub fn others_may_read(file: &Metadata) -> bool {
    file.mode() & libc::S_IROTH != 0
}

pub fn others_may_search(folder: &Metadata) -> bool {
    folder.mode() & libc::S_IXOTH != 0
}

/// Leads to this very file, even if it is a symbolic link or has no name left.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Takes hold of what a folder has under a name, without opening it.
pub fn step(folder: &File, name: &CStr) -> Result<File> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    Ok(openat(folder, name, flags, Mode::empty())?.into())
}

pub fn reopen(file: &File, flags: OFlag) -> Result<File> {
    Ok(open(&path_of(file), flags | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

pub fn chmod(file: &File, mode: u32) -> Result<()> {
    fs::set_permissions(path_of(file), Permissions::from_mode(mode & 0o7777))
}

/// The bits of a mode that an ACL does not give to the file's group. With an ACL they are its mask,
/// and the guest, which sees no ACLs, would give a copy's group all of that.
pub fn withheld_from_group(file: &File, mode: u32) -> u32 {
    const GROUP_ENTRY: u8 = 4;
    if mode & libc::S_IRWXG == 0 {
        return 0;
    }
    let mut acl = [0; 1024];
    // A version, and then each entry's tag, rights and id: see linux/posix_acl_xattr.h.
    let entries = match rustix::fs::getxattr(path_of(file), c"system.posix_acl_access", &mut acl) {
        Ok(size) => acl[..size].get(4..).unwrap_or_default().as_chunks::<8>().0,
        Err(rustix::io::Errno::RANGE) => &[],
        Err(_) => return 0,
    };
    let granted = entries.iter().find(|entry| entry[0] == GROUP_ENTRY).map_or(0, |entry| entry[2]);
    libc::S_IRWXG & !(u32::from(granted) << 3)
}

/// The guest's root ignores permissions, as `tar` expects, but an ordinary user of the host can't.
/// So if those of our own `files` are in the way, they are lifted for a moment. The guest could do
/// that itself to what it may write, and to nothing else: hence `is_writable`.
pub fn as_owner<T>(is_writable: bool, files: &[&File], act: impl Fn() -> Result<T>) -> Result<T> {
    match act() {
        Err(error) if is_writable && errno(&error) == Errno::EACCES => {}
        result => return result,
    }
    let lift = |file: &File| {
        let found = file.metadata().ok().filter(|found| found.uid() == geteuid().as_raw())?;
        let lifted = found.mode() | if found.is_dir() { 0o700 } else { 0o600 };
        (lifted != found.mode() && chmod(file, lifted).is_ok()).then(|| found.mode())
    };
    let lifted: Vec<_> = files.iter().filter_map(|file| Some((file, lift(file)?))).collect();
    let result = act();
    lifted.into_iter().try_for_each(|(file, mode)| chmod(file, mode)).and(result)
}

/// Differs whenever a file's bytes do. Unlike the time of modification, nobody can set it back.
#[derive(Clone, Copy, PartialEq)]
pub struct Version(Id, u64, (i64, i64));

impl Version {
    /// There is none while a further change could get the same time as the last.
    pub fn of(file: &File) -> Option<Self> {
        let now = ClockId::CLOCK_REALTIME_COARSE.now().ok()?;
        let file = file.metadata().ok()?;
        let changed = (file.ctime(), file.ctime_nsec());
        // Some filesystems count in whole seconds, or in twos.
        let margin = if changed.1 == 0 { 2 } else { 0 };
        let is_settled = changed < (now.tv_sec() - margin, now.tv_nsec());
        is_settled.then(|| Self(id(&file), file.size(), changed))
    }
}

/// Counts the server's descriptors, so that the guest leaves some to the rest of nsgx.
pub struct Budget {
    count: Arc<()>,
    limit: usize,
}

pub struct Descriptor {
    file: File,
    _counted: Arc<()>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { count: Arc::default(), limit }
    }

    /// Call this before opening what the guest can keep open.
    pub fn check(&self) -> Result<()> {
        if Arc::strong_count(&self.count) > self.limit { Err(Errno::ENFILE.into()) } else { Ok(()) }
    }

    pub fn count(&self, file: File) -> Arc<Descriptor> {
        Arc::new(Descriptor { file, _counted: self.count.clone() })
    }
}

impl Deref for Descriptor {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}
