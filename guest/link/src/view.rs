//! What the program sees of the host's files, and as whom.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct View {
    /// The working directory.
    pub dir: OsString,
    pub uid: u32,
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
    pub umask: u32,
    /// Parents come before their children, so the root is first.
    pub mounts: Vec<Mount>,
    /// Symbolic links that lead to the mounts, as (path, target).
    pub symlinks: Vec<(OsString, OsString)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    pub path: OsString,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// The host's file or folder of the same path.
    Host { writable: bool },
    /// An OCI image, under memory that takes the writes. All mounts on it are volumes.
    Image,
    /// The host's file or folder of another path.
    Volume { source: OsString, writable: bool },
    /// Memory that the program may write.
    Scratch { mode: u32 },
    /// Memory that belongs to the program's user.
    Home,
    /// Memory that only holds other mounts. It is read-only, since a file there would be lost.
    Frame,
}

/// What the file server needs done in the guest, because virtio-fs can neither interrupt a request
/// nor tell the guest to drop a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    /// Open [`REFRESH_PREFIX`] and this number in the server's root, which drops a file's caches.
    Refresh(u64),
    /// Answer whether a signal has come for this thread, which waits for a lock.
    Watch(u32),
}

pub const REFRESH_PREFIX: &str = ".nsgx-refresh-";

impl Chore {
    /// `_IOWR('n', 1, u64)` on the server's root: answers the last chore, and waits for the next.
    pub const IOCTL: u32 = 0xc008_6e01;
    const WATCH: u64 = 1 << 63;

    pub fn to_word(self) -> u64 {
        match self {
            Self::Refresh(node) => node,
            Self::Watch(thread) => Self::WATCH | u64::from(thread),
        }
    }

    pub fn from_word(word: u64) -> Self {
        u32::try_from(word ^ Self::WATCH).map_or(Self::Refresh(word), Self::Watch)
    }
}
