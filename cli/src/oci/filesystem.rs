//! FUSE's requests for a [`Tree`]. Nothing in it ever changes, so the guest may cache all.

use std::ffi::{CStr, CString};
use std::io::Result;
use std::time::Duration;

use nix::errno::Errno;
use virtiofsd::filesystem::{
    Context, Entry, FileSystem, FsOptions, GetxattrReply, ListxattrReply, OpenOptions,
    ZeroCopyWriter,
};
use virtiofsd::fuse::{Attr, ROOT_ID};

use super::tree::{Data, Node, Tree};
use crate::run::Listing;

const FOR_EVER: Duration = Duration::from_secs(1 << 30);
/// The least that an entry of a listing takes in a reply.
const ENTRY_SIZE: usize = 32;

fn inode(node: usize) -> u64 {
    node as u64 + ROOT_ID
}

impl Tree {
    fn find(&self, inode: u64) -> Result<(usize, &Node)> {
        let index = usize::try_from(inode.wrapping_sub(ROOT_ID)).map_err(|_| Errno::EBADF)?;
        Ok((index, self.nodes.get(index).ok_or(Errno::EBADF)?))
    }

    fn attributes(&self, index: usize) -> Attr {
        let Node { metadata, data, links } = &self.nodes[index];
        let (size, rdev) = match data {
            Data::File { size, .. } => (*size, 0),
            Data::Symlink(target) => (target.len() as u64, 0),
            Data::Special(number) => (0, *number),
            Data::Folder { .. } | Data::Listing { .. } => (4096, 0),
        };
        Attr {
            ino: inode(index),
            size,
            blocks: size.div_ceil(512),
            atime: metadata.mtime,
            mtime: metadata.mtime,
            ctime: metadata.mtime,
            mode: metadata.mode,
            nlink: *links,
            uid: metadata.uid.into(),
            gid: metadata.gid.into(),
            rdev,
            ..Attr::default()
        }
    }
}

/// The bytes if they fit, or else their number if that was asked for.
fn fit(bytes: Vec<u8>, size: u32) -> Result<std::result::Result<Vec<u8>, u32>> {
    match u32::try_from(bytes.len()) {
        Ok(count) if size == 0 => Ok(Err(count)),
        Ok(count) if count <= size => Ok(Ok(bytes)),
        _ => Err(Errno::ERANGE.into()),
    }
}

impl FileSystem for Tree {
    type Inode = u64;
    type Handle = u64;
    type DirIter = Listing;

    fn init(&self, _: FsOptions) -> Result<FsOptions> {
        let opens = FsOptions::ZERO_MESSAGE_OPEN | FsOptions::ZERO_MESSAGE_OPENDIR;
        Ok(opens
            | FsOptions::DO_READDIRPLUS
            | FsOptions::READDIRPLUS_AUTO
            | FsOptions::CACHE_SYMLINKS)
    }

    fn lookup(&self, _: Context, parent: u64, name: &CStr) -> Result<Entry> {
        let found = self.child(self.find(parent)?.0, name);
        // Inode 0 lets the guest remember that there is none.
        let (inode, attr) = found.map(|it| (inode(it), self.attributes(it))).unwrap_or_default();
        Ok(Entry { inode, generation: 0, attr, attr_timeout: FOR_EVER, entry_timeout: FOR_EVER })
    }

    fn getattr(&self, _: Context, inode: u64, _: Option<u64>) -> Result<(Attr, Duration)> {
        Ok((self.attributes(self.find(inode)?.0), FOR_EVER))
    }

    fn readlink(&self, _: Context, inode: u64) -> Result<Vec<u8>> {
        let Data::Symlink(target) = &self.find(inode)?.1.data else {
            return Err(Errno::EINVAL.into());
        };
        Ok(target.clone())
    }

    /// The guest then opens files without asking.
    fn open(&self, _: Context, _: u64, _: bool, _: u32) -> Result<(Option<u64>, OpenOptions)> {
        Err(Errno::ENOSYS.into())
    }

    fn opendir(&self, _: Context, _: u64, _: u32) -> Result<(Option<u64>, OpenOptions)> {
        Err(Errno::ENOSYS.into())
    }

    fn read<W: ZeroCopyWriter>(
        &self,
        _: Context,
        inode: u64,
        _: u64,
        mut to: W,
        wanted: u32,
        from: u64,
        _: Option<u64>,
        _: u32,
    ) -> Result<usize> {
        let Data::File { layer, offset, size } = self.find(inode)?.1.data else {
            return Err(Errno::EINVAL.into());
        };
        // virtiofsd fills whole buffers, so it can't stop at the file's end. The guest zeroes the rest.
        let read = to.read_from_file_at(
            &self.layers[layer],
            wanted as usize,
            offset + from.min(size),
            None,
        )?;
        Ok(usize::try_from(size.saturating_sub(from)).map_or(read, |left| read.min(left)))
    }

    fn readdir(&self, _: Context, folder: u64, _: u64, size: u32, offset: u64) -> Result<Listing> {
        let (index, Node { data: Data::Listing { names, parent }, .. }) = self.find(folder)? else {
            return Err(Errno::ENOTDIR.into());
        };
        let entry = |place: u64| {
            let (name, node): (CString, _) = match place {
                0 => (c".".into(), index),
                1 => (c"..".into(), *parent),
                _ => names.get(usize::try_from(place - 2).ok()?)?.clone(),
            };
            Some((inode(node), place + 1, self.nodes[node].metadata.mode >> 12, name))
        };
        Ok(Listing::of(
            (offset..u64::MAX).map_while(entry).take(size as usize / ENTRY_SIZE).collect(),
        ))
    }

    fn getxattr(&self, _: Context, inode: u64, name: &CStr, size: u32) -> Result<GetxattrReply> {
        let mut attributes = self.find(inode)?.1.metadata.attributes.iter();
        let (_, value) =
            attributes.find(|(other, _)| other == name.to_bytes()).ok_or(Errno::ENODATA)?;
        Ok(fit(value.clone(), size)?.map_or_else(GetxattrReply::Count, GetxattrReply::Value))
    }

    fn listxattr(&self, _: Context, inode: u64, size: u32) -> Result<ListxattrReply> {
        let attributes = self.find(inode)?.1.metadata.attributes.iter();
        let names = attributes.flat_map(|(name, _)| name.iter().copied().chain([0])).collect();
        Ok(fit(names, size)?.map_or_else(ListxattrReply::Count, ListxattrReply::Names))
    }
}
