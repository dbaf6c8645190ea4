//! Names and attributes behind [`Rules`]. Nothing here relies on the guest's kernel: a node is
//! usable only as it was handed out, and a name must be one step down.

use std::collections::HashSet;
use std::ffi::{CStr, OsStr};
use std::fs::{File, Metadata};
use std::io::Result;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, RenameFlags, readlinkat, renameat2};
use nix::libc;
use nix::sys::stat::{Mode, UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};
use virtiofsd::filesystem::{Context, Entry, SetattrValid};
use virtiofsd::fuse::{Attr, SetattrIn};
use virtiofsd::soft_idmap::Id as _;

use super::host::{self, Budget, Id, as_owner};
use super::locks::Locks;
use super::nodes::{Nodes, Standing};
use super::numbers::Numbers;
use super::open::Handles;
use super::owners::{Owners, SET_ID};
use super::{Access, Rules};

/// How long the guest may trust a name or attributes. Opening and locking don't wait for this.
const TRUST: Duration = Duration::from_secs(1);

/// All that the server knows.
pub struct Tree {
    rules: Rules,
    /// A hidden folder stays so under any other name, such as a bind mount gives it.
    hidden: HashSet<Id>,
    pub nodes: Nodes,
    pub numbers: Numbers,
    pub owners: Owners,
    pub handles: Handles,
    pub locks: Locks,
}

impl Tree {
    pub fn new(rules: Rules, descriptors: usize) -> Result<Self> {
        let hidden = rules.hidden().filter_map(|path| Some(host::id(&path.metadata().ok()?)));
        Ok(Self {
            hidden: hidden.collect(),
            nodes: Nodes::new(rules.access("/".as_ref()), Budget::new(descriptors))?,
            numbers: Numbers::default(),
            owners: Owners::new(rules.user),
            handles: Handles::default(),
            locks: Locks::default(),
            rules,
        })
    }

    /// What a name in a folder is to the guest; `None` if it may not see it.
    pub fn child(&self, folder: &Standing, name: &CStr) -> Option<Standing> {
        let name = name.to_bytes();
        if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') {
            return None;
        }
        let Some(path) = &folder.path else { return Some(folder.clone()) };
        let path = path.join(OsStr::from_bytes(name));
        self.rules.shows(&path).then(|| Standing {
            access: self.rules.access(&path),
            follows_name: self.rules.mounted_files.contains(&path),
            path: self.rules.pins(&path).then_some(path),
        })
    }

    pub fn check_writable(&mut self, node: u64) -> Result<()> {
        if self.nodes.get(node)?.is_writable() { Ok(()) } else { Err(Errno::EROFS.into()) }
    }

    /// Checks that a name may be made, removed or replaced.
    fn changeable(&mut self, parent: u64, name: &CStr) -> Result<Standing> {
        self.check_writable(parent)?;
        let folder = self.nodes.get(parent)?.standing().clone();
        match self.child(&folder, name) {
            None => Err(Errno::EACCES.into()),
            Some(Standing { path: Some(_), .. }) => Err(Errno::EBUSY.into()),
            Some(standing) => Ok(standing),
        }
    }

    pub fn lookup(&mut self, parent: u64, name: &CStr) -> Result<Entry> {
        let above = self.nodes.get(parent)?.standing().clone();
        let standing = self.child(&above, name).ok_or(Errno::ENOENT)?;
        let folder = self.nodes.file(parent)?;
        if above.access == Access::Public && !host::others_may_search(&folder.metadata()?) {
            return Err(Errno::EACCES.into());
        }
        let is_writable = above.access == Access::ReadWrite;
        let file = as_owner(is_writable, &[&folder], || host::step(&folder, name))?;
        self.enter((parent, name), standing, file)
    }

    fn enter(&mut self, place: (u64, &CStr), standing: Standing, file: File) -> Result<Entry> {
        let found = file.metadata()?;
        if self.hidden.contains(&host::id(&found)) {
            return Err(Errno::ENOENT.into());
        }
        // A node has one place, so at an open the server could not check a file's other names.
        let has_others = found.is_file() && found.nlink() > 1 && standing.access != Access::Public;
        let inode = self.nodes.remember(place, standing, file, &found)?;
        let (attr, attr_timeout) = self.tell(inode, &found)?;
        let entry_timeout = if has_others { Duration::ZERO } else { TRUST };
        Ok(Entry { inode, generation: 0, attr, attr_timeout, entry_timeout })
    }

    pub fn attributes(&mut self, node: u64) -> Result<(Attr, Duration)> {
        let found = self.nodes.file(node)?.metadata()?;
        self.tell(node, &found)
    }

    fn tell(&mut self, node: u64, file: &Metadata) -> Result<(Attr, Duration)> {
        let (uid, gid, mut mode) = self.owners.shown(file);
        mode &= !host::withheld_from_group(&*self.nodes.file(node)?, mode);
        let node = self.nodes.get(node)?;
        node.cached.set_attributes(file);
        if node.access() == Access::Passage {
            // Whoever the program runs as, it gets through to what is shared.
            mode |= 0o555;
        }
        let narrow = |number: u64| u32::try_from(number).unwrap_or(u32::MAX);
        let attr = Attr {
            ino: self.numbers.of(host::id(file)),
            size: file.size(),
            blocks: file.blocks(),
            atime: file.atime().cast_unsigned(),
            mtime: file.mtime().cast_unsigned(),
            ctime: file.ctime().cast_unsigned(),
            atimensec: narrow(file.atime_nsec().cast_unsigned()),
            mtimensec: narrow(file.mtime_nsec().cast_unsigned()),
            ctimensec: narrow(file.ctime_nsec().cast_unsigned()),
            mode,
            nlink: narrow(file.nlink()),
            uid: uid.into(),
            gid: gid.into(),
            rdev: narrow(file.rdev()),
            blksize: narrow(file.blksize()),
            flags: 0,
        };
        Ok((attr, if node.standing().follows_name { Duration::ZERO } else { TRUST }))
    }

    pub fn set_attributes(&mut self, node: u64, new: SetattrIn, valid: SetattrValid) -> Result<()> {
        self.check_writable(node)?;
        let file = self.nodes.file(node)?;
        let found = file.metadata()?;
        if is_device(&found) {
            return Err(Errno::EPERM.into());
        }
        let uid = valid.contains(SetattrValid::UID).then(|| new.uid.into_inner());
        let gid = valid.contains(SetattrValid::GID).then(|| new.gid.into_inner());
        // `chown(-1, -1)` asks for nothing, and still counts as a change.
        if uid.or(gid).is_some() || valid.is_empty() {
            self.owners.set_owner(&file, uid, gid)?;
        }
        if valid.contains(SetattrValid::MODE) {
            if found.is_symlink() {
                return Err(Errno::EOPNOTSUPP.into());
            }
            self.owners.set_mode(&file, new.mode)?;
        }
        if valid.contains(SetattrValid::SIZE) {
            self.open_file(node, OFlag::O_WRONLY)?.set_len(new.size)?;
        }
        let time = |given, now, seconds: u64, nanoseconds: u32| match valid {
            _ if valid.contains(now) => TimeSpec::UTIME_NOW,
            _ if valid.contains(given) => TimeSpec::new(seconds.cast_signed(), nanoseconds.into()),
            _ => TimeSpec::UTIME_OMIT,
        };
        if valid.intersects(SetattrValid::ATIME | SetattrValid::MTIME) {
            let read = time(SetattrValid::ATIME, SetattrValid::ATIME_NOW, new.atime, new.atimensec);
            let made = time(SetattrValid::MTIME, SetattrValid::MTIME_NOW, new.mtime, new.mtimensec);
            let path = host::path_of(&file);
            utimensat(AT_FDCWD, &path, &read, &made, UtimensatFlags::FollowSymlink)?;
        }
        Ok(())
    }

    /// Reads the link that has the node's name now, so that the guest never follows an old one.
    pub fn read_link(&mut self, node: u64) -> Result<Vec<u8>> {
        let link = self.nodes.get(node)?;
        if link.kind() != libc::S_IFLNK {
            return Err(Errno::EINVAL.into());
        }
        let (parent, name) = (link.place().0, link.place().1.to_owned());
        match readlinkat(&**self.nodes.file(parent)?, &*name) {
            Err(Errno::ENOENT | Errno::EINVAL) => Err(Errno::ESTALE.into()),
            target => Ok(target?.into_vec()),
        }
    }

    /// Makes a name with `make`, which is given the folder and the mode.
    pub fn make<T>(
        &mut self,
        maker: Context,
        (parent, name): (u64, &CStr),
        mode: u32,
        make: impl Fn(&File, Mode) -> nix::Result<T>,
    ) -> Result<(Entry, T)> {
        let standing = self.changeable(parent, name)?;
        let folder = self.nodes.file(parent)?;
        let harmless = Mode::from_bits_truncate(mode & !SET_ID);
        let (made, file) = as_owner(true, &[&folder], || {
            Ok((make(&folder, harmless)?, host::step(&folder, name)?))
        })?;
        // Another VM could have put one in its place.
        if is_device(&file.metadata()?) {
            return Err(Errno::EPERM.into());
        }
        let maker = (maker.uid.into_inner(), maker.gid.into_inner());
        self.owners.adopt(&file, &folder.metadata()?, maker, mode, self.rules.umask)?;
        Ok((self.enter((parent, name), standing, file)?, made))
    }

    pub fn link(&mut self, node: u64, parent: u64, name: &CStr) -> Result<Entry> {
        let standing = self.changeable(parent, name)?;
        // A second name must not make a read-only file writable.
        self.check_writable(node)?;
        let (file, folder) = (self.nodes.file(node)?, self.nodes.file(parent)?);
        let found = file.metadata()?;
        if found.mode() & SET_ID != 0 || is_device(&found) {
            return Err(Errno::EPERM.into());
        }
        let linked = as_owner(true, &[&folder], || {
            linkat(AT_FDCWD, &host::path_of(&file), &**folder, name, AtFlags::AT_SYMLINK_FOLLOW)?;
            host::step(&folder, name)
        })?;
        self.enter((parent, name), standing, linked)
    }

    pub fn remove(&mut self, parent: u64, name: &CStr, flags: UnlinkatFlags) -> Result<()> {
        self.changeable(parent, name)?;
        let folder = self.nodes.file(parent)?;
        let removed = as_owner(true, &[&folder], || {
            let file = host::step(&folder, name)?;
            Ok(unlinkat(&**folder, name, flags).map(|()| file)?)
        })?;
        self.forget_if_gone(&removed);
        Ok(())
    }

    fn forget_if_gone(&mut self, file: &File) {
        if let Some(gone) = file.metadata().ok().filter(|file| file.nlink() == 0) {
            self.owners.forget(&gone);
        }
    }

    pub fn rename(&mut self, from: (u64, &CStr), to: (u64, &CStr), flags: u32) -> Result<()> {
        self.changeable(from.0, from.1)?;
        let standing = self.changeable(to.0, to.1)?;
        // A whiteout is a device file.
        let allowed = RenameFlags::RENAME_EXCHANGE | RenameFlags::RENAME_NOREPLACE;
        let flags = RenameFlags::from_bits(flags).filter(|flags| allowed.contains(*flags));
        let flags = flags.ok_or(Errno::EINVAL)?;
        let (old, new) = (self.nodes.file(from.0)?, self.nodes.file(to.0)?);
        let (moved, other) = as_owner(true, &[&old, &new], || {
            let (moved, other) = (host::step(&old, from.1)?, host::step(&new, to.1).ok());
            // A folder that moves has its `..` written.
            let rename = || Ok(renameat2(&**old, from.1, &**new, to.1, flags)?);
            as_owner(moved.metadata()?.is_dir(), &[&moved], rename).map(|()| (moved, other))
        })?;
        self.nodes.moved(&moved.metadata()?, standing.clone(), to)?;
        match other {
            Some(other) if flags.contains(RenameFlags::RENAME_EXCHANGE) => {
                self.nodes.moved(&other.metadata()?, standing, from)?;
            }
            Some(replaced) => self.forget_if_gone(&replaced),
            None => {}
        }
        Ok(())
    }
}

fn is_device(file: &Metadata) -> bool {
    file.file_type().is_block_device() || file.file_type().is_char_device()
}
