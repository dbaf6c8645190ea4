//! Owners and modes, as the guest sees and sets them. What the host can't be given (another owner,
//! unless nsgx is root) or must not be (setuid and setgid) is kept here until the run ends.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::Result;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::libc::{S_ISGID, S_ISUID};
use nix::unistd::{fchownat, getegid, geteuid};

use super::host::{self, Id};

pub const SET_ID: u32 = S_ISUID | S_ISGID;

#[derive(Clone, Copy, Default, PartialEq)]
struct Kept {
    uid: Option<u32>,
    gid: Option<u32>,
    set_id: u32,
}

/// One user or group, by its numbers on the host and in the guest. All others keep theirs.
#[derive(Clone, Copy)]
struct Alias {
    host: u32,
    guest: u32,
}

impl Alias {
    fn to_guest(self, id: u32) -> u32 {
        if id == self.host { self.guest } else { id }
    }

    fn to_host(self, id: u32) -> u32 {
        if id == self.guest { self.host } else { id }
    }
}

pub struct Owners {
    user: Alias,
    group: Alias,
    /// The time of birth tells a file from a later one with its inode number.
    kept: HashMap<Id, (Option<SystemTime>, Kept)>,
}

impl Owners {
    /// The files of an ordinary user appear as those of the program's user.
    pub fn new(program: (u32, u32)) -> Self {
        let host = (geteuid().as_raw(), getegid().as_raw());
        let guest = if geteuid().is_root() { host } else { program };
        let user = Alias { host: host.0, guest: guest.0 };
        Self { user, group: Alias { host: host.1, guest: guest.1 }, kept: HashMap::new() }
    }

    fn kept(&self, file: &Metadata) -> Kept {
        let found = self.kept.get(&host::id(file));
        found.filter(|(born, _)| *born == file.created().ok()).map_or_else(Kept::default, |at| at.1)
    }

    fn keep(&mut self, file: &Metadata, kept: Kept) {
        if kept == Kept::default() {
            self.forget(file);
        } else {
            self.kept.insert(host::id(file), (file.created().ok(), kept));
        }
    }

    pub fn forget(&mut self, file: &Metadata) {
        self.kept.remove(&host::id(file));
    }

    /// The user, group and mode.
    pub fn shown(&self, file: &Metadata) -> (u32, u32, u32) {
        let kept = self.kept(file);
        let uid = kept.uid.unwrap_or(self.user.to_guest(file.uid()));
        (uid, kept.gid.unwrap_or(self.group.to_guest(file.gid())), file.mode() | kept.set_id)
    }

    pub fn set_owner(&mut self, file: &File, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        match self.chown(file, uid, gid) {
            // This only marks the file as changed.
            Err(Errno::EPERM | Errno::EINVAL) if file.metadata()?.uid() == self.user.host => {
                let _ = self.chown(file, None, None);
            }
            result => result?,
        }
        self.keep_owner(&file.metadata()?, uid, gid);
        Ok(())
    }

    fn chown(&self, file: &File, uid: Option<u32>, gid: Option<u32>) -> nix::Result<()> {
        let uid = uid.map(|uid| self.user.to_host(uid).into());
        let gid = gid.map(|gid| self.group.to_host(gid).into());
        fchownat(file, c"", uid, gid, AtFlags::AT_EMPTY_PATH)
    }

    fn keep_owner(&mut self, file: &Metadata, uid: Option<u32>, gid: Option<u32>) {
        let old = self.kept(file);
        let uid = uid.or(old.uid).filter(|uid| *uid != self.user.to_guest(file.uid()));
        let gid = gid.or(old.gid).filter(|gid| *gid != self.group.to_guest(file.gid()));
        self.keep(file, Kept { uid, gid, ..old });
    }

    pub fn set_mode(&mut self, file: &File, mode: u32) -> Result<()> {
        let found = file.metadata()?;
        // A folder that the host has made setgid may stay so.
        let allowed = if found.is_dir() { found.mode() & S_ISGID } else { 0 };
        let set_id = mode & SET_ID & !allowed;
        host::chmod(file, mode & !set_id)?;
        self.keep(&found, Kept { set_id, ..self.kept(&found) });
        Ok(())
    }

    /// Call this before the guest can change a file's bytes. Linux leaves the bits if root writes.
    pub fn disarm(&mut self, file: &File) -> Result<()> {
        let found = file.metadata()?;
        if found.mode() & SET_ID == 0 {
            return Ok(());
        }
        self.set_mode(file, self.shown(&found).2)
    }

    /// Gives a file that was just made in `folder` to its maker. It has been made without the
    /// setuid and setgid bits of `mode`, and without those of the host's `umask`.
    pub fn adopt(
        &mut self,
        file: &File,
        folder: &Metadata,
        (uid, mut gid): (u32, u32),
        mut mode: u32,
        umask: u32,
    ) -> Result<()> {
        let found = file.metadata()?;
        self.forget(&found);
        let (_, folders_gid, folders_mode) = self.shown(folder);
        if folders_mode & S_ISGID != 0 {
            gid = folders_gid;
            mode |= if found.is_dir() { S_ISGID } else { 0 };
        }
        let shown = self.shown(&found);
        if (shown.0, shown.1) != (uid, gid) {
            // Where the host won't have it, it is kept here.
            let _ = self.chown(file, Some(uid), Some(gid));
            self.keep_owner(&file.metadata()?, Some(uid), Some(gid));
        }
        // The guest has applied its own umask, which the program may have changed.
        let missing = mode & (SET_ID | umask) & !found.mode();
        if missing != 0 {
            // Some filesystems have no modes.
            let _ = self.set_mode(file, found.mode() | missing);
        }
        Ok(())
    }
}
