//! FUSE's requests, as virtiofsd's server decodes them, carried out on the [`Tree`].

use std::ffi::CStr;
use std::fs::File;
use std::io::Result;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, OFlag, copy_file_range, fallocate};
use nix::libc;
use nix::sys::stat::{SFlag, mkdirat, mknodat};
use nix::unistd::{UnlinkatFlags, Whence, close, lseek, symlinkat};
use nsgx_link::view::REFRESH_PREFIX;
use virtiofsd::filesystem::{
    Context, Entry, Extensions, FileSystem, FsOptions, OpenOptions, SetattrValid, ZeroCopyReader,
    ZeroCopyWriter,
};
use virtiofsd::fuse::{Attr, ROOT_ID, SetattrIn};
use virtiofsd::oslib::WritevFlags;

use super::host::{self, Descriptor};
use super::open::{Listing, caching};
use super::tree::Tree;

/// A longer copy would keep other requests waiting. The guest asks again for the rest.
const MAX_COPY: usize = 64 << 20;

#[derive(Clone)]
pub struct View(Arc<Mutex<Tree>>);

impl View {
    pub fn new(tree: Tree) -> Self {
        Self(Arc::new(Mutex::new(tree)))
    }

    pub fn tree(&self) -> MutexGuard<'_, Tree> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A handle's descriptor allows only what the rules did when it was opened.
    fn file(&self, handle: u64) -> Result<Arc<Descriptor>> {
        Ok(self.tree().handles.get(handle)?.file)
    }

    fn file_to_write(&self, handle: u64) -> Result<Arc<Descriptor>> {
        let mut tree = self.tree();
        let handle = tree.handles.get(handle)?;
        tree.written(handle.node).map(|()| handle.file)
    }
}

impl FileSystem for View {
    type Inode = u64;
    type Handle = u64;
    type DirIter = Listing;

    fn init(&self, _: FsOptions) -> Result<FsOptions> {
        let listing = FsOptions::DO_READDIRPLUS | FsOptions::READDIRPLUS_AUTO;
        let locks = FsOptions::POSIX_LOCKS | FsOptions::FLOCK_LOCKS;
        Ok(listing | locks | FsOptions::DIRECT_IO_ALLOW_MMAP)
    }

    fn lookup(&self, ctx: Context, parent: u64, name: &CStr) -> Result<Entry> {
        let mut tree = self.tree();
        let refreshed = || name.to_str().ok()?.strip_prefix(REFRESH_PREFIX)?.parse().ok();
        let found = match (parent == ROOT_ID).then(refreshed).flatten() {
            Some(node) => tree.lookup_open(node),
            None => tree.lookup(parent, name),
        };
        found.or_else(|error| {
            tree.handles.end_retry(ctx);
            if host::errno(&error) != Errno::ENOENT {
                return Err(error);
            }
            // This means the same, but doesn't cut a listing short when a file vanishes from it.
            let (attr, attr_timeout, entry_timeout) = Default::default();
            Ok(Entry { inode: 0, generation: 0, attr, attr_timeout, entry_timeout })
        })
    }

    fn forget(&self, _: Context, inode: u64, count: u64) {
        self.tree().nodes.forget(inode, count);
    }

    fn getattr(&self, _: Context, inode: u64, _: Option<u64>) -> Result<(Attr, Duration)> {
        self.tree().attributes(inode)
    }

    fn setattr(
        &self,
        ctx: Context,
        inode: u64,
        new: SetattrIn,
        _: Option<u64>,
        valid: SetattrValid,
    ) -> Result<(Attr, Duration)> {
        let mut tree = self.tree();
        tree.check_writable(inode)?;
        // Linux retries only a call that has a path, as one on a file that is not open must.
        let node = tree.nodes.get(inode)?;
        if node.kind() == libc::S_IFREG && node.open_file().is_none() {
            tree.check_current(ctx, inode)?;
        }
        tree.set_attributes(inode, new, valid)?;
        tree.attributes(inode)
    }

    fn readlink(&self, _: Context, inode: u64) -> Result<Vec<u8>> {
        self.tree().read_link(inode)
    }

    #[allow(unsafe_code, reason = "nix hides the structure that the server wants")]
    fn statfs(&self, _: Context, inode: u64) -> Result<libc::statvfs64> {
        let (file, mut found) = (self.tree().nodes.file(inode)?, MaybeUninit::uninit());
        // SAFETY: the pointer is to room for the structure.
        Errno::result(unsafe { libc::fstatvfs64(file.as_raw_fd(), found.as_mut_ptr()) })?;
        // SAFETY: the call has succeeded, and so filled it.
        Ok(unsafe { found.assume_init() })
    }

    fn mkdir(
        &self,
        ctx: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: u32,
        _: Extensions,
    ) -> Result<Entry> {
        let make = |folder: &File, mode| mkdirat(folder, name, mode);
        Ok(self.tree().make(ctx, (parent, name), mode, make)?.0)
    }

    fn mknod(
        &self,
        ctx: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: u32,
        _: u32,
        _: Extensions,
    ) -> Result<Entry> {
        let kind = mode & libc::S_IFMT;
        if !matches!(kind, libc::S_IFREG | libc::S_IFIFO | libc::S_IFSOCK) {
            return Err(Errno::EPERM.into());
        }
        let kind = SFlag::from_bits_truncate(kind);
        let make = |folder: &File, mode| mknodat(folder, name, kind, mode, 0);
        Ok(self.tree().make(ctx, (parent, name), mode, make)?.0)
    }

    fn symlink(
        &self,
        ctx: Context,
        target: &CStr,
        parent: u64,
        name: &CStr,
        _: Extensions,
    ) -> Result<Entry> {
        let make = |folder: &File, _| symlinkat(target, folder, name);
        Ok(self.tree().make(ctx, (parent, name), 0, make)?.0)
    }

    fn link(&self, _: Context, inode: u64, parent: u64, name: &CStr) -> Result<Entry> {
        self.tree().link(inode, parent, name)
    }

    fn unlink(&self, _: Context, parent: u64, name: &CStr) -> Result<()> {
        self.tree().remove(parent, name, UnlinkatFlags::NoRemoveDir)
    }

    fn rmdir(&self, _: Context, parent: u64, name: &CStr) -> Result<()> {
        self.tree().remove(parent, name, UnlinkatFlags::RemoveDir)
    }

    fn rename(
        &self,
        _: Context,
        old_parent: u64,
        old_name: &CStr,
        parent: u64,
        name: &CStr,
        flags: u32,
    ) -> Result<()> {
        self.tree().rename((old_parent, old_name), (parent, name), flags)
    }

    fn open(
        &self,
        ctx: Context,
        inode: u64,
        _: bool,
        flags: u32,
    ) -> Result<(Option<u64>, OpenOptions)> {
        let mut tree = self.tree();
        tree.check_current(ctx, inode)?;
        tree.open(inode, flags).map(|(handle, options)| (Some(handle), options))
    }

    fn create(
        &self,
        ctx: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: bool,
        flags: u32,
        _: u32,
        _: Extensions,
    ) -> Result<(Entry, Option<u64>, OpenOptions)> {
        let (entry, handle) = self.tree().create(ctx, (parent, name), mode, flags)?;
        Ok((entry, Some(handle), caching(flags)))
    }

    fn read<W: ZeroCopyWriter>(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        mut to: W,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> Result<usize> {
        to.read_from_file_at(&*self.file(handle)?, size as usize, offset, None)
    }

    fn write<R: ZeroCopyReader>(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        mut from: R,
        size: u32,
        offset: u64,
        _: Option<u64>,
        is_from_mapping: bool,
        _: bool,
        flags: u32,
    ) -> Result<usize> {
        // Only the host knows where the end is now.
        let appends = !is_from_mapping && flags.cast_signed() & libc::O_APPEND != 0;
        let file = if is_from_mapping { self.file(handle) } else { self.file_to_write(handle) }?;
        let flags = appends.then_some(WritevFlags::RWF_APPEND);
        from.write_to_file_at(&file, size as usize, offset, flags)
    }

    fn copyfilerange(
        &self,
        _: Context,
        _: u64,
        from: u64,
        from_offset: u64,
        _: u64,
        to: u64,
        to_offset: u64,
        size: u64,
        _: u64,
    ) -> Result<usize> {
        let (from, to) = (self.file(from)?, self.file_to_write(to)?);
        let [mut from_offset, mut to_offset] = [from_offset, to_offset].map(u64::cast_signed);
        let size = usize::try_from(size).unwrap_or(MAX_COPY).min(MAX_COPY);
        Ok(copy_file_range(&**from, Some(&mut from_offset), &**to, Some(&mut to_offset), size)?)
    }

    fn fallocate(
        &self,
        _: Context,
        _: u64,
        handle: u64,
        mode: u32,
        offset: u64,
        size: u64,
    ) -> Result<()> {
        let mode = FallocateFlags::from_bits(mode.cast_signed()).ok_or(Errno::EOPNOTSUPP)?;
        let file = self.file_to_write(handle)?;
        Ok(fallocate(&**file, mode, offset.cast_signed(), size.cast_signed())?)
    }

    fn lseek(&self, _: Context, _: u64, handle: u64, offset: u64, whence: u32) -> Result<u64> {
        let whence = match whence.cast_signed() {
            libc::SEEK_DATA => Whence::SeekData,
            libc::SEEK_HOLE => Whence::SeekHole,
            _ => return Err(Errno::EINVAL.into()),
        };
        Ok(lseek(&**self.file(handle)?, offset.cast_signed(), whence)?.cast_unsigned())
    }

    fn fsync(&self, _: Context, _: u64, data_only: bool, handle: u64) -> Result<()> {
        let file = self.file(handle)?;
        if data_only { file.sync_data() } else { file.sync_all() }
    }

    fn flush(&self, _: Context, _: u64, handle: u64, owner: u64) -> Result<()> {
        let mut tree = self.tree();
        let handle = tree.handles.get(handle)?;
        tree.locks.close(handle.node, owner);
        // A network filesystem reports failed writes on close.
        if handle.mode != OFlag::O_RDONLY {
            close(handle.file.try_clone()?)?;
        }
        Ok(())
    }

    fn release(
        &self,
        _: Context,
        _: u64,
        _: u32,
        handle: u64,
        _: bool,
        _: bool,
        _: Option<u64>,
    ) -> Result<()> {
        let mut tree = self.tree();
        let node = tree.handles.remove(handle)?.node;
        tree.locks.release(node, handle);
        Ok(())
    }

    fn opendir(&self, ctx: Context, inode: u64, _: u32) -> Result<(Option<u64>, OpenOptions)> {
        let mut tree = self.tree();
        tree.check_current(ctx, inode)?;
        Ok((Some(tree.open_folder(inode)?), OpenOptions::empty()))
    }

    fn readdir(&self, _: Context, _: u64, handle: u64, size: u32, offset: u64) -> Result<Listing> {
        self.tree().list(handle, size, offset)
    }

    fn fsyncdir(&self, ctx: Context, inode: u64, data_only: bool, handle: u64) -> Result<()> {
        self.fsync(ctx, inode, data_only, handle)
    }

    fn releasedir(&self, ctx: Context, inode: u64, flags: u32, handle: u64) -> Result<()> {
        self.release(ctx, inode, flags, handle, false, false, None)
    }
}
