//! Open files and folders, and keeping the guest's caches of them true.
//!
//! The guest trusts names and attributes for a while without asking. When an open shows that they
//! are out of date, it gets ESTALE, on which Linux looks the whole path up again and retries once.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::fs::{File, Metadata};
use std::io::Result;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::libc;
use virtiofsd::filesystem::{Context, DirEntry, DirectoryIterator, Entry, OpenOptions};
use virtiofsd::read_dir::ReadDir;

use super::Access;
use super::host::{self, Descriptor, Version, as_owner};
use super::tree::Tree;

/// More threads than this are never between an ESTALE and their retry.
const MAX_RETRYING: usize = 4096;
/// Handles share descriptors, so the budget of those is no limit for these.
const MAX_HANDLES: usize = 1 << 20;
/// Among the flags of the open that `execve` makes.
const FMODE_EXEC: u32 = 0x20;

/// The attributes by which the guest decides what to read, and whether it may.
#[derive(Clone, Copy, Default, PartialEq)]
struct Summary {
    size: u64,
    modified_seconds: i64,
    modified_nanoseconds: i64,
    mode: u32,
}

impl Summary {
    fn of(file: &Metadata) -> Self {
        Self {
            size: file.size(),
            modified_seconds: file.mtime(),
            modified_nanoseconds: file.mtime_nsec(),
            mode: file.mode(),
        }
    }
}

/// What the guest holds of a file.
#[derive(Default)]
pub struct Cached {
    /// What it was told, unless it knows that it must ask again.
    attributes: Option<Summary>,
    /// What it was told first, and whether it has been told anything else since.
    first: Option<Summary>,
    has_varied: bool,
    /// The file when its pages were last dropped by an open.
    pages: Option<Version>,
    /// The file when all of the guest's handles were last known to show it as it is.
    handles: Option<Version>,
}

impl Cached {
    pub fn set_attributes(&mut self, file: &Metadata) {
        let told = Summary::of(file);
        self.has_varied |= *self.first.get_or_insert(told) != told;
        self.attributes = Some(told);
    }

    /// No file has the mode 0, so these count as out of date. If all answers were alike, it doesn't
    /// matter which the guest kept, and a doubt could fail an open that has used up its retry.
    pub fn doubt_attributes(&mut self) {
        if self.has_varied || self.attributes.is_none() {
            self.attributes = Some(Summary::default());
        }
    }

    pub fn doubt_handles(&mut self) {
        self.handles = None;
    }

    fn is_outdated(&self, file: &Metadata) -> bool {
        file.is_file() && self.attributes.is_some_and(|told| told != Summary::of(file))
    }
}

#[derive(Clone)]
pub struct Handle {
    pub node: u64,
    pub file: Arc<Descriptor>,
    pub mode: OFlag,
}

#[derive(Default)]
pub struct Handles {
    open: HashMap<u64, Handle>,
    last_number: u64,
    /// The guest's threads whose last answer was ESTALE. A second would reach the program.
    retrying: HashSet<i32>,
    /// The handles of running programs, and their nodes.
    executed: HashMap<u64, u64>,
}

impl Handles {
    pub fn get(&self, number: u64) -> Result<Handle> {
        Ok(self.open.get(&number).ok_or(Errno::EBADF)?.clone())
    }

    fn check_room(&self) -> Result<()> {
        if self.open.len() < MAX_HANDLES { Ok(()) } else { Err(Errno::ENFILE.into()) }
    }

    fn add(&mut self, handle: Handle) -> u64 {
        self.last_number += 1;
        self.open.insert(self.last_number, handle);
        self.last_number
    }

    pub fn remove(&mut self, number: u64) -> Result<Handle> {
        self.executed.remove(&number);
        Ok(self.open.remove(&number).ok_or(Errno::EBADF)?)
    }

    /// Returns whether the thread was on its second try.
    pub fn end_retry(&mut self, thread: Context) -> bool {
        self.retrying.remove(&thread.pid)
    }
}

fn access_mode(flags: u32) -> OFlag {
    match flags.cast_signed() & libc::O_ACCMODE {
        libc::O_RDONLY => OFlag::O_RDONLY,
        libc::O_WRONLY => OFlag::O_WRONLY,
        _ => OFlag::O_RDWR,
    }
}

/// Through its cache, Linux splits a write where a page ends, and another writer's record could be
/// appended between the halves.
pub fn caching(flags: u32) -> OpenOptions {
    let appends = flags.cast_signed() & libc::O_APPEND != 0;
    if appends { OpenOptions::DIRECT_IO } else { OpenOptions::empty() }
}

fn slot(mode: OFlag) -> usize {
    mode.bits().cast_unsigned() as usize
}

impl Tree {
    /// Sends a thread back to look the node's path up, if the host has changed what is there.
    pub fn check_current(&mut self, thread: Context, node: u64) -> Result<()> {
        // Its mount can't be looked up again, and one node can't be the old file and the new.
        if self.nodes.get(node)?.standing().follows_name {
            return if self.nodes.has_moved(node)? { Err(Errno::ESTALE.into()) } else { Ok(()) };
        }
        if self.handles.end_retry(thread) {
            return Ok(());
        }
        let mut is_stale = || -> Result<bool> {
            let found = self.nodes.file(node)?.metadata()?;
            Ok(self.nodes.get(node)?.cached.is_outdated(&found) || self.nodes.has_moved(node)?)
        };
        match is_stale() {
            Ok(false) => return Ok(()),
            Err(error) if host::errno(&error) != Errno::ESTALE => return Err(error),
            _ => {}
        }
        if self.handles.retrying.len() >= MAX_RETRYING {
            self.handles.retrying.clear();
        }
        self.handles.retrying.insert(thread.pid);
        Err(Errno::ESTALE.into())
    }

    /// A new descriptor of a regular file or a folder, if the rules allow it.
    pub fn open_anew(&mut self, node: u64, mode: OFlag) -> Result<Arc<Descriptor>> {
        let file = self.check_open(node, mode)?;
        self.nodes.budget.check()?;
        let is_writable = self.nodes.get(node)?.is_writable();
        let opened = as_owner(is_writable, &[&file], || host::reopen(&file, mode))?;
        Ok(self.nodes.budget.count(opened))
    }

    fn check_open(&mut self, node: u64, mode: OFlag) -> Result<Arc<Descriptor>> {
        if mode != OFlag::O_RDONLY {
            self.check_writable(node)?;
        }
        let file = self.nodes.file(node)?;
        let found = file.metadata()?;
        // The guest has pipes and devices of its own.
        let is_allowed = match self.nodes.get(node)?.access() {
            _ if !found.is_file() && !found.is_dir() => false,
            Access::Hidden | Access::Passage => found.is_dir(),
            Access::Public => host::others_may_read(&found),
            Access::ReadOnly | Access::ReadWrite => true,
        };
        if is_allowed { Ok(file) } else { Err(Errno::EACCES.into()) }
    }

    /// The descriptor that the handles of a regular file share.
    pub fn open_file(&mut self, node: u64, mode: OFlag) -> Result<Arc<Descriptor>> {
        let known = self.nodes.get(node)?;
        if known.kind() != libc::S_IFREG {
            return Err(Errno::EINVAL.into());
        }
        let file = match known.opened[slot(mode)].upgrade() {
            Some(file) => self.check_open(node, mode).map(|_| file)?,
            None => self.open_anew(node, mode)?,
        };
        if mode != OFlag::O_RDONLY {
            self.owners.disarm(&file)?;
        }
        self.nodes.get(node)?.opened[slot(mode)] = Arc::downgrade(&file);
        Ok(file)
    }

    pub fn open(&mut self, node: u64, flags: u32) -> Result<(u64, OpenOptions)> {
        self.handles.check_room()?;
        let is_first = self.nodes.get(node)?.open_file().is_none();
        let mode = access_mode(flags);
        let file = self.open_file(node, mode)?;
        if flags.cast_signed() & libc::O_TRUNC != 0 {
            // With O_RDONLY, Linux would check this only after the file was emptied.
            if mode == OFlag::O_RDONLY && self.handles.executed.values().any(|at| *at == node) {
                return Err(Errno::ETXTBSY.into());
            }
            let writing = if mode == OFlag::O_RDONLY { OFlag::O_WRONLY } else { mode };
            self.open_file(node, writing)?.set_len(0)?;
            self.written(node)?;
        }
        let (version, found) = (Version::of(&file), file.metadata()?);
        let known = self.nodes.get(node)?;
        // Else each start of a program reads its libraries again.
        let keeps = !known.is_writable() && version.is_some() && version == known.cached.pages;
        known.cached.pages = version;
        if is_first {
            known.cached.handles = version.filter(|_| !known.cached.is_outdated(&found));
        }
        let options = if keeps { OpenOptions::KEEP_CACHE } else { caching(flags) };
        let handle = self.handles.add(Handle { node, file, mode });
        if flags & FMODE_EXEC != 0 {
            self.handles.executed.insert(handle, node);
        }
        Ok((handle, options))
    }

    pub fn create(
        &mut self,
        maker: Context,
        (parent, name): (u64, &CStr),
        permissions: u32,
        flags: u32,
    ) -> Result<(Entry, u64)> {
        self.handles.end_retry(maker);
        self.nodes.budget.check()?;
        let mode = access_mode(flags);
        let new = mode | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let make = |folder: &File, permissions| openat(folder, name, new, permissions);
        match self.make(maker, (parent, name), permissions, make) {
            Ok((entry, file)) => {
                let (node, file) = (entry.inode, self.nodes.budget.count(file.into()));
                self.nodes.get(node)?.opened[slot(mode)] = Arc::downgrade(&file);
                Ok((entry, self.handles.add(Handle { node, file, mode })))
            }
            // Someone else has made it since the guest looked.
            Err(error)
                if host::errno(&error) == Errno::EEXIST
                    && flags.cast_signed() & libc::O_EXCL == 0 =>
            {
                self.open_existing((parent, name), flags)
            }
            Err(error) => Err(error),
        }
    }

    fn open_existing(&mut self, (parent, name): (u64, &CStr), flags: u32) -> Result<(Entry, u64)> {
        let entry = self.lookup(parent, name).map_err(|_| Errno::ESTALE)?;
        let opened = match entry.attr.mode & libc::S_IFMT {
            libc::S_IFREG => self.open(entry.inode, flags),
            _ => Err(Errno::ESTALE.into()),
        };
        let (handle, _) = opened.inspect_err(|_| self.nodes.forget(entry.inode, 1))?;
        // The size is from before any truncation.
        Ok((Entry { attr_timeout: Duration::ZERO, ..entry }, handle))
    }

    /// After a write of its own, Linux asks for the attributes before it uses them.
    pub fn written(&mut self, node: u64) -> Result<()> {
        self.nodes.get(node).map(|node| node.cached.attributes = None)
    }

    /// The open files whose caches must be dropped before a lock on `locked` is of any use. That
    /// may be any of them, since a lock on one file often guards another.
    pub fn take_outdated(&mut self, locked: u64) -> Vec<u64> {
        let files: HashMap<_, _> = self.handles.open.values().map(|at| (at.node, at)).collect();
        let is_outdated = |(number, handle): &(u64, &Handle)| {
            let Ok(node) = self.nodes.get(*number) else { return false };
            let is_system = node.access() == Access::Public && *number != locked;
            if node.kind() != libc::S_IFREG || is_system {
                return false;
            }
            let version = Version::of(&handle.file);
            let known = std::mem::replace(&mut node.cached.handles, version);
            let is_outdated = version.is_none() || version != known;
            node.cached.pages.take_if(|_| is_outdated);
            is_outdated
        };
        files.into_iter().filter(is_outdated).map(|(number, _)| number).collect()
    }

    /// Gives an open file a passing name, by which the guest can open it once more.
    pub fn lookup_open(&mut self, node: u64) -> Result<Entry> {
        self.nodes.get(node)?.open_file().ok_or(Errno::ENOENT)?;
        let (attr, attr_timeout) = self.attributes(node)?;
        self.nodes.add_lookup(node)?;
        Ok(Entry { inode: node, generation: 0, attr, attr_timeout, entry_timeout: Duration::ZERO })
    }

    pub fn open_folder(&mut self, node: u64) -> Result<u64> {
        if self.nodes.get(node)?.kind() != libc::S_IFDIR {
            return Err(Errno::ENOTDIR.into());
        }
        let file = self.open_anew(node, OFlag::O_RDONLY)?;
        Ok(self.handles.add(Handle { node, file, mode: OFlag::O_RDONLY }))
    }

    pub fn list(&mut self, handle: u64, size: u32, mut offset: u64) -> Result<Listing> {
        let Handle { node, file, .. } = self.handles.get(handle)?;
        let (folder, device) = (self.nodes.get(node)?.standing().clone(), file.metadata()?.dev());
        let (mut buffer, mut shown) = (vec![0; size as usize], Vec::new());
        // An empty answer means the end, so read on past a batch that is all hidden.
        while shown.is_empty() {
            let mut batch = ReadDir::new(&**file, offset, &mut buffer[..])?;
            if batch.remaining() == 0 {
                break;
            }
            while let Some(DirEntry { ino, offset: next, type_, name }) = batch.next() {
                offset = next;
                if matches!(name.to_bytes(), b"." | b"..") || self.child(&folder, name).is_some() {
                    shown.push((self.numbers.of((device, ino)), next, type_, name.to_owned()));
                }
            }
        }
        Ok(Listing { shown, next: 0 })
    }
}

/// The entries of a folder that the guest may see: inode, next offset, type and name.
pub struct Listing {
    shown: Vec<(u64, u64, u32, CString)>,
    next: usize,
}

impl Listing {
    pub fn of(shown: Vec<(u64, u64, u32, CString)>) -> Self {
        Self { shown, next: 0 }
    }
}

impl DirectoryIterator for Listing {
    fn next(&mut self) -> Option<DirEntry<'_>> {
        let (ino, offset, type_, name) = self.shown.get(self.next)?;
        self.next += 1;
        Some(DirEntry { ino: *ino, offset: *offset, type_: *type_, name })
    }
}
