//! The server, asked as the guest's kernel would ask it, and as Linux never would.

use std::ffi::{CStr, CString};
use std::fs::{self, File, Permissions};
use std::io::Result;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::libc;
use virtiofsd::filesystem::{Context, Extensions, FileSystem, SetattrValid};
use virtiofsd::fuse::{ROOT_ID, SetattrIn};

use super::{Access, Rules, Tree, View};

struct Host {
    _folder: tempfile::TempDir,
    top: PathBuf,
    view: View,
}

fn ctx() -> Context {
    Context { uid: 0.into(), gid: 0.into(), pid: 1 }
}

impl Host {
    /// `work` is writable but for `work/docs`, and `system` is like /etc.
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        let mut rules = Rules::default();
        for (path, access) in [
            ("work", Access::ReadWrite),
            ("work/docs", Access::ReadOnly),
            ("work/keep/state", Access::Hidden),
            ("system", Access::Public),
        ] {
            fs::create_dir_all(top.join(path)).unwrap();
            fs::set_permissions(top.join(path), Permissions::from_mode(0o755)).unwrap();
            rules.set(top.join(path), access);
        }
        Self { _folder: folder, top, view: View::new(Tree::new(rules, 200).unwrap()) }
    }

    fn write(&self, path: &str, mode: u32) {
        fs::create_dir_all(self.top.join(path).parent().unwrap()).unwrap();
        fs::write(self.top.join(path), path).unwrap();
        self.chmod(path, mode);
    }

    fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.top.join(path), Permissions::from_mode(mode)).unwrap();
    }

    fn mode(&self, path: &str) -> u32 {
        self.top.join(path).metadata().unwrap().mode() & 0o7777
    }

    fn lookup(&self, parent: u64, name: &CStr) -> Result<u64> {
        let node = self.view.lookup(ctx(), parent, name)?.inode;
        if node == 0 { Err(Errno::ENOENT.into()) } else { Ok(node) }
    }

    fn at(&self, path: &str) -> Result<u64> {
        let step = |at, name: &std::ffi::OsStr| self.lookup(at, &CString::new(name.as_bytes())?);
        self.top.join(path).iter().skip(1).try_fold(ROOT_ID, step)
    }

    fn open(&self, node: u64, flags: i32) -> Result<u64> {
        Ok(self.view.open(ctx(), node, false, flags.cast_unsigned())?.0.unwrap())
    }

    fn set_mode(&self, node: u64, mode: u32) -> Result<u32> {
        let new = SetattrIn { mode, ..Default::default() };
        Ok(self.view.setattr(ctx(), node, new, None, SetattrValid::MODE)?.0.mode & 0o7777)
    }

    /// Has the server let go of every descriptor that it can.
    fn crowd(&self) {
        for number in 0..400 {
            let path = format!("work/crowd/{number}");
            self.write(&path, 0o644);
            self.at(&path).unwrap();
        }
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, errno: Errno) {
    assert_eq!(result.err().and_then(|error| error.raw_os_error()), Some(errno as i32));
}

#[test]
fn the_rules_hold_whatever_the_guests_kernel_asks() {
    let host = Host::new();
    let view = &host.view;
    host.write("other/file", 0o644);
    host.write("work/docs/file", 0o644);
    let (work, docs) = (host.at("work").unwrap(), host.at("work/docs").unwrap());
    let file = host.at("work/docs/file").unwrap();

    assert_refused(host.at("other"), Errno::ENOENT);
    assert_refused(host.at("work/keep/state"), Errno::ENOENT);
    for name in [c"..", c"keep/state", c""] {
        assert_refused(host.lookup(work, name), Errno::ENOENT);
    }
    assert_refused(view.unlink(ctx(), work, c"docs/file"), Errno::EACCES);
    assert_refused(view.rename(ctx(), work, c"keep", work, c"moved", 0), Errno::EBUSY);
    assert_refused(view.rename(ctx(), docs, c"file", work, c"moved", 0), Errno::EROFS);
    assert_refused(view.link(ctx(), file, work, c"again"), Errno::EROFS);
    assert_refused(host.set_mode(file, 0o666), Errno::EROFS);
    for flags in [libc::O_WRONLY, libc::O_RDWR, libc::O_ACCMODE, libc::O_TRUNC] {
        assert_refused(host.open(file, flags), Errno::EROFS);
    }
    let reading = host.open(file, libc::O_RDONLY).unwrap();
    assert_refused(view.fallocate(ctx(), file, reading, 0, 0, 1), Errno::EBADF);
    let more = Extensions::default;
    assert_refused(view.mkdir(ctx(), ROOT_ID, c"new", 0o700, 0, more()), Errno::EROFS);
    assert!(view.mkdir(ctx(), work, c"new", 0o700, 0, more()).is_ok());
}

#[test]
fn no_link_is_followed_even_in_the_place_of_a_known_folder() {
    let host = Host::new();
    host.write("other/file", 0o644);
    host.write("work/folder/file", 0o644);
    let (folder, file) = (host.at("work/folder").unwrap(), host.at("work/folder/file").unwrap());
    fs::rename(host.top.join("work/folder"), host.top.join("work/moved")).unwrap();
    symlink("../other", host.top.join("work/folder")).unwrap();
    symlink("../other/file", host.top.join("work/link")).unwrap();
    host.crowd();
    assert_refused(host.lookup(folder, c"file"), Errno::ESTALE);
    for _ in 0..2 {
        assert_refused(host.open(file, libc::O_RDWR), Errno::ESTALE);
    }
    assert_refused(host.lookup(host.at("work/folder").unwrap(), c"file"), Errno::ENOTDIR);
    let (work, link) = (host.at("work").unwrap(), host.at("work/link").unwrap());
    assert_refused(host.open(link, libc::O_RDWR), Errno::EINVAL);
    assert_refused(host.set_mode(link, 0o777), Errno::EOPNOTSUPP);
    let flags = (libc::O_WRONLY | libc::O_TRUNC).cast_unsigned();
    let created =
        host.view.create(ctx(), work, c"link", 0o644, false, flags, 0, Default::default());
    assert_refused(created, Errno::ESTALE);
    assert_eq!(fs::read_to_string(host.top.join("other/file")).unwrap(), "other/file");
}

#[test]
fn a_node_without_a_descriptor_follows_the_guests_renames() {
    let host = Host::new();
    host.write("work/a/deep/file", 0o644);
    host.write("work/b/other", 0o644);
    let (work, file) = (host.at("work").unwrap(), host.at("work/a/deep/file").unwrap());
    let other = host.at("work/b/other").unwrap();
    host.view.rename(ctx(), work, c"a", work, c"c", 0).unwrap();
    host.view.rename(ctx(), work, c"b", work, c"c", libc::RENAME_EXCHANGE).unwrap();
    host.crowd();
    assert!(host.open(file, libc::O_RDONLY).is_ok() && host.open(other, libc::O_RDONLY).is_ok());
}

#[test]
fn open_files_share_descriptors_and_stop_at_the_budget() {
    let host = Host::new();
    host.crowd();
    let open = |number| host.open(host.at(&format!("work/crowd/{number}"))?, libc::O_RDONLY);
    assert!((0..1000).all(|_| open(0).is_ok()));
    assert!((1..50).all(|number| open(number).is_ok()));
    assert_refused((50..400).try_for_each(|number| open(number).map(drop)), Errno::ENFILE);
    assert!(host.at("work/crowd/399").is_ok());
}

#[test]
fn system_folders_give_only_what_any_user_may_read() {
    let host = Host::new();
    for (path, mode) in [("passwd", 0o644), ("shadow", 0o640), ("private/key", 0o644)] {
        host.write(&format!("system/{path}"), mode);
    }
    host.chmod("system/private", 0o750);
    assert!(host.open(host.at("system/passwd").unwrap(), libc::O_RDONLY).is_ok());
    assert_refused(host.open(host.at("system/shadow").unwrap(), libc::O_RDONLY), Errno::EACCES);
    assert_refused(host.at("system/private/key"), Errno::EACCES);
    assert_refused(host.view.opendir(ctx(), host.at("system/private").unwrap(), 0), Errno::EACCES);
}

#[test]
fn no_setuid_setgid_or_device_file_lands_on_the_host() {
    let host = Host::new();
    let (view, work, more) = (&host.view, host.at("work").unwrap(), Extensions::default);
    view.create(ctx(), work, c"created", 0o6700, false, 1, 0, more()).unwrap();
    view.mknod(ctx(), work, c"made", libc::S_IFREG | 0o6700, 0, 0, more()).unwrap();
    view.mkdir(ctx(), work, c"folder", 0o6700, 0, more()).unwrap();
    for path in ["work/created", "work/made", "work/folder"] {
        assert_eq!(host.mode(path), 0o700);
        assert_eq!(host.set_mode(host.at(path).unwrap(), 0o6755).unwrap(), 0o6755);
        assert_eq!(host.mode(path), 0o755);
    }
    host.write("work/theirs", 0o6755);
    let theirs = host.at("work/theirs").unwrap();
    assert_refused(view.link(ctx(), theirs, work, c"again"), Errno::EPERM);
    host.open(theirs, libc::O_WRONLY).unwrap();
    assert_eq!(host.mode("work/theirs"), 0o755);
    for kind in [libc::S_IFCHR, libc::S_IFBLK] {
        assert_refused(view.mknod(ctx(), work, c"null", kind, 0, 0, more()), Errno::EPERM);
    }
    let whiteout = view.rename(ctx(), work, c"made", work, c"moved", libc::RENAME_WHITEOUT);
    assert_refused(whiteout, Errno::EINVAL);
}

#[test]
fn a_lock_is_granted_only_after_the_guest_has_dropped_what_changed() {
    use virtiofsd::fuse::{FileLock, LK_FLOCK, LkIn};

    let host = Host::new();
    host.write("work/file", 0o644);
    let node = host.at("work/file").unwrap();
    let lk = FileLock { type_: libc::F_WRLCK.cast_unsigned(), ..Default::default() };
    let fh = host.open(node, libc::O_RDWR).unwrap();
    let lock = LkIn { fh, owner: 1, lk, lk_flags: LK_FLOCK, padding: 0 };
    let outside = File::open(host.top.join("work/file")).unwrap();
    outside.lock().unwrap();

    let mut waiting = super::waiting::Waiting::new();
    let answered = |waiting: &mut super::waiting::Waiting<&'static str>| {
        waiting.retry(&mut host.view.tree());
        waiting.advance();
        waiting.replies.drain(..).map(|(to, result)| (to, result.is_ok())).collect::<Vec<_>>()
    };
    waiting.set_lock(&mut host.view.tree(), "try", lock, None);
    waiting.set_lock(&mut host.view.tree(), "wait", lock, Some(7));
    assert_eq!(answered(&mut waiting), [("try", false)]);
    fs::write(host.top.join("work/file"), "changed").unwrap();
    outside.unlock().unwrap();
    assert_eq!(answered(&mut waiting), []);
    waiting.agent_returns("agent", false);
    assert_eq!(answered(&mut waiting), [("agent", true)]);
    waiting.agent_returns("agent", true);
    assert_eq!(answered(&mut waiting), [("wait", true)]);
    assert!(outside.try_lock().is_err());
}

#[test]
fn the_mask_of_an_acl_is_not_shown_as_the_groups_rights() {
    let host = Host::new();
    host.write("work/file", 0o600);
    // The owner and user 1234 may read and write, the group may read, and the mask is rw.
    let entries = [(1, 6, 0), (2, 6, 1234), (4, 4, 0), (0x10, 6, 0), (0x20, 0, 0)];
    let words = entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id]);
    let acl: Vec<u8> = [2_u32].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
    let (path, flags) = (host.top.join("work/file"), rustix::fs::XattrFlags::empty());
    rustix::fs::setxattr(path, "system.posix_acl_access", &acl, flags).unwrap();
    let (shown, _) = host.view.getattr(ctx(), host.at("work/file").unwrap(), None).unwrap();
    assert_eq!((host.mode("work/file"), shown.mode & 0o777), (0o660, 0o640));
}

#[test]
fn a_late_forget_makes_an_open_stale_only_if_the_answers_differed() {
    let host = Host::new();
    host.write("work/file", 0o644);
    let file = host.at("work/file").unwrap();
    let look_and_forget = || host.view.forget(ctx(), host.at("work/file").unwrap(), 1);
    look_and_forget();
    assert!(host.open(file, libc::O_RDONLY).is_ok());
    host.chmod("work/file", 0o600);
    look_and_forget();
    assert_refused(host.open(file, libc::O_RDONLY), Errno::ESTALE);
}
