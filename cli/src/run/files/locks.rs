//! The guest's file locks, taken on the host so that they hold against it and other VMs. Each
//! owner in the guest has a descriptor of its own, and the host's kernel keeps the ranges.

use std::collections::HashMap;
use std::ffi::CStr;
use std::fs::{self, File, TryLockError};
use std::io::Result;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};
use nix::sys::memfd::{MFdFlags, memfd_create};
use virtiofsd::fuse::{FileLock, LK_FLOCK, LkIn};

use super::host::{self, Descriptor};
use super::open::Handle;
use super::tree::Tree;

/// The end of a lock that has none.
const END: u64 = i64::MAX.cast_unsigned();

/// Whether programs share this file as memory: SQLite's index of a WAL, or LMDB's table of
/// readers. A VM's memory is its own, and FUSE doesn't tell of a mapping, so the name must do.
fn is_shared_memory(name: &CStr) -> bool {
    ["-shm", "lock.mdb", ".mdb-lock"].iter().any(|end| name.to_bytes().ends_with(end.as_bytes()))
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner {
    id: u64,
    /// `flock` and `fcntl` know nothing of each other.
    pub is_flock: bool,
}

impl Owner {
    pub fn of(request: &LkIn) -> Self {
        Self { id: request.owner, is_flock: request.lk_flags & LK_FLOCK != 0 }
    }
}

struct Holder {
    file: Arc<Descriptor>,
    /// The handle through which it came, and the process that last used it.
    handle: u64,
    pid: u32,
    claim: Option<Arc<Claim>>,
}

/// Keeps a file of shared memory for this VM alone: everyone else finds all of it locked. The
/// guest's own locks go on a stand-in.
struct Claim {
    _locked: Arc<Descriptor>,
    stand_in: File,
}

/// By node.
#[derive(Default)]
pub struct Locks {
    holders: HashMap<u64, HashMap<Owner, Holder>>,
    has_warned: bool,
}

impl Locks {
    /// Closing any descriptor of a file ends its process's `fcntl` locks.
    pub fn close(&mut self, node: u64, id: u64) {
        self.end(node, |owner, _| *owner == Owner { id, is_flock: false });
    }

    /// The other kinds end with the open file.
    pub fn release(&mut self, node: u64, handle: u64) {
        self.end(node, |_, holder| holder.handle == handle);
    }

    fn end(&mut self, node: u64, ends: impl Fn(&Owner, &Holder) -> bool) {
        let Some(holders) = self.holders.get_mut(&node) else { return };
        holders.retain(|owner, holder| !ends(owner, holder));
        if holders.is_empty() {
            self.holders.remove(&node);
        }
    }

    fn holders(&self, node: u64) -> impl Iterator<Item = (&Owner, &Holder)> {
        self.holders.get(&node).into_iter().flatten()
    }

    fn claim(&self, node: u64) -> Option<Arc<Claim>> {
        self.holders(node).find_map(|(_, holder)| holder.claim.clone())
    }
}

impl Tree {
    /// Takes, changes or ends a lock, or fails with EAGAIN. Returns the nodes that the guest must
    /// refresh before it hears of success.
    pub fn set_lock(&mut self, request: &LkIn) -> Result<Vec<u64>> {
        let node = self.handles.get(request.fh)?.node;
        let (owner, kind) = (Owner::of(request), request.lk.type_.cast_signed());
        if kind == F_UNLCK && !self.locks.holders(node).any(|(other, _)| *other == owner) {
            return Ok(Vec::new());
        }
        // Under a claim, nobody else has had a turn.
        let was_claimed = !owner.is_flock && self.locks.claim(node).is_some();
        let holder = self.holder(request)?;
        holder.pid = if kind == F_UNLCK { holder.pid } else { request.lk.pid };
        let busy = |error| match error {
            TryLockError::WouldBlock => Errno::EAGAIN.into(),
            TryLockError::Error(error) => error,
        };
        match kind {
            _ if !owner.is_flock => set(&holder.file, &request.lk)?,
            F_RDLCK => holder.file.try_lock_shared().map_err(busy)?,
            F_WRLCK => holder.file.try_lock().map_err(busy)?,
            _ => holder.file.unlock()?,
        }
        Ok(if kind == F_UNLCK || was_claimed { Vec::new() } else { self.take_outdated(node) })
    }

    /// A lock that is in the request's way, with the type F_UNLCK if there is none. One from
    /// outside the VM has the process 0, as from outside a container.
    pub fn test_lock(&mut self, request: &LkIn) -> Result<FileLock> {
        let Handle { node, file, .. } = self.handles.get(request.fh)?;
        let owner = Owner::of(request);
        if let Some((_, lock)) = self.blocker(request) {
            return Ok(lock);
        }
        if self.locks.claim(node).is_some() {
            return Ok(FileLock { type_: F_UNLCK.cast_unsigned(), ..request.lk });
        }
        if is_shared_memory(self.nodes.get(node)?.place().1) {
            let other = test(&file, &whole(F_WRLCK))?;
            if other.type_.cast_signed() == F_UNLCK {
                return Ok(other);
            }
            self.warn_of_refusal(node)?;
            return Ok(whole(F_WRLCK));
        }
        let own = self.locks.holders(node).find(|(other, _)| **other == owner);
        test(own.map_or(&file, |(_, holder)| &holder.file), &request.lk)
    }

    /// The owner in this VM, if any, of an `fcntl` lock that is in the request's way.
    pub fn blocker(&self, request: &LkIn) -> Option<(Owner, FileLock)> {
        let (node, wanted) = (self.handles.get(request.fh).ok()?.node, &request.lk);
        let conflicts = |held: &FileLock| {
            (held.start <= wanted.end && wanted.start <= held.end)
                && [held.type_, wanted.type_].contains(&F_WRLCK.cast_unsigned())
        };
        let mut others = self.locks.holders(node).filter(|(at, _)| **at != Owner::of(request));
        others.find_map(|(owner, holder)| {
            let lock = held(&holder.file).into_iter().find(conflicts)?;
            Some((*owner, FileLock { pid: holder.pid, ..lock }))
        })
    }

    fn holder(&mut self, request: &LkIn) -> Result<&mut Holder> {
        let (handle, owner) = (self.handles.get(request.fh)?, Owner::of(request));
        let node = handle.node;
        if !self.locks.holders.get(&node).is_some_and(|holders| holders.contains_key(&owner)) {
            let (file, claim) = if owner.is_flock {
                (self.open_anew(node, handle.mode)?, None)
            } else if is_shared_memory(self.nodes.get(node)?.place().1) {
                let claim = self.locks.claim(node).map_or_else(|| self.claim(&handle), Ok)?;
                self.nodes.budget.check()?;
                let file = host::reopen(&claim.stand_in, OFlag::O_RDWR)?;
                (self.nodes.budget.count(file), Some(claim))
            } else {
                (self.open_for_locks(&handle)?, None)
            };
            let holder = Holder { file, handle: request.fh, pid: request.lk.pid, claim };
            self.locks.holders.entry(node).or_default().insert(owner, holder);
        }
        let holder = self.locks.holders.get_mut(&node).and_then(|holders| holders.get_mut(&owner));
        Ok(holder.ok_or(Errno::ENOLCK)?)
    }

    /// The owner may come back through a handle of another mode.
    fn open_for_locks(&mut self, handle: &Handle) -> Result<Arc<Descriptor>> {
        let may_write =
            handle.mode != OFlag::O_RDONLY || !handle.file.metadata()?.permissions().readonly();
        let both = may_write.then(|| self.open_anew(handle.node, OFlag::O_RDWR).ok()).flatten();
        both.map_or_else(|| self.open_anew(handle.node, handle.mode), Ok)
    }

    fn claim(&mut self, handle: &Handle) -> Result<Arc<Claim>> {
        let file = self.open_for_locks(handle)?;
        let taken = set(&file, &whole(F_WRLCK)).or_else(|error| match host::errno(&error) {
            // A reader can at least keep writers out, if it is there first.
            Errno::EBADF => set(&file, &whole(F_RDLCK)),
            _ => Err(error),
        });
        if test(&file, &whole(F_WRLCK))?.type_.cast_signed() != F_UNLCK {
            self.warn_of_refusal(handle.node)?;
            return Err(Errno::EAGAIN.into());
        }
        taken?;
        // Writes through a mapping need not change a file's times.
        self.nodes.get(handle.node)?.cached.doubt_handles();
        let stand_in = memfd_create(c"locks", MFdFlags::MFD_CLOEXEC)?.into();
        Ok(Arc::new(Claim { _locked: file, stand_in }))
    }

    /// The program's own message would only say that the file is locked.
    fn warn_of_refusal(&mut self, node: u64) -> Result<()> {
        let name = self.nodes.get(node)?.place().1;
        if !std::mem::replace(&mut self.locks.has_warned, true) {
            crate::run::tell(&format!(
                "{name:?} is shared memory that is in use outside this VM, so the program finds \
                 it locked; take turns, or for SQLite use `PRAGMA journal_mode=DELETE`"
            ));
        }
        Ok(())
    }
}

fn whole(kind: i32) -> FileLock {
    FileLock { start: 0, end: END, type_: kind.cast_unsigned(), pid: 0 }
}

fn to_host(lock: &FileLock) -> Result<libc::flock> {
    if lock.start > lock.end || lock.end > END {
        return Err(Errno::EINVAL.into());
    }
    Ok(libc::flock {
        l_type: lock.type_.try_into().map_err(|_| Errno::EINVAL)?,
        l_whence: 0,
        l_start: lock.start.cast_signed(),
        l_len: if lock.end == END { 0 } else { (lock.end - lock.start + 1).cast_signed() },
        l_pid: 0,
    })
}

fn set(file: &File, lock: &FileLock) -> Result<()> {
    Ok(fcntl(file, FcntlArg::F_OFD_SETLK(&to_host(lock)?)).map(drop)?)
}

fn test(file: &File, lock: &FileLock) -> Result<FileLock> {
    let mut found = to_host(lock)?;
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found))?;
    let start = found.l_start.cast_unsigned();
    let end = if found.l_len == 0 { END } else { start + found.l_len.cast_unsigned() - 1 };
    Ok(FileLock { start, end, type_: i32::from(found.l_type).cast_unsigned(), pid: 0 })
}

/// The ranges that one descriptor has locked. F_OFD_GETLK would not say whose a lock is.
fn held(file: &File) -> Vec<FileLock> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()));
    let parse = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let ["lock:", _, "OFDLCK", _, kind, .., start, end] = words[..] else { return None };
        let kind = if kind == "WRITE" { F_WRLCK } else { F_RDLCK };
        Some(FileLock {
            start: start.parse().ok()?,
            end: end.parse().unwrap_or(END),
            ..whole(kind)
        })
    };
    info.unwrap_or_default().lines().filter_map(parse).collect()
}
