//! What the program sees of the host's files, and as whom.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct View {
    /// The working directory.
    pub dir: OsString,
    pub uid: u32,
    pub gid: u32,
    /// Parents come before their children.
    pub mounts: Vec<Mount>,
    /// Symbolic links that lead to the mounts, as (path, target).
    pub symlinks: Vec<(OsString, OsString)>,
}

/// A host file or folder, to be shown at the same path.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    pub path: OsString,
    pub writable: bool,
}
