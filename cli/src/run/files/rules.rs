//! Which host paths the guest may see and change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Access {
    /// It does not exist, whatever other rules say.
    Hidden,
    /// A folder that shows only the way to what is shared.
    Passage,
    /// Read-only, and only as far as any user of the host may read it.
    Public,
    ReadOnly,
    ReadWrite,
}

/// A rule holds for a path and all below it, down to the next rule. Paths are absolute and have
/// no symbolic links; the guest follows links itself, within what it sees.
#[derive(Default)]
pub struct Rules {
    paths: BTreeMap<PathBuf, Access>,
    /// Files that the guest mounts one by one. It never looks their names up again, so the server
    /// does that in its place.
    pub(super) mounted_files: BTreeSet<PathBuf>,
    /// The program's user and group.
    pub(super) user: (u32, u32),
    pub(super) umask: u32,
}

impl Rules {
    pub fn set(&mut self, path: PathBuf, access: Access) {
        self.paths.insert(path, access);
    }

    pub fn access(&self, path: &Path) -> Access {
        let mut above = path.ancestors().filter_map(|folder| self.paths.get(folder).copied());
        let nearest = above.next();
        if above.any(|access| access == Access::Hidden) {
            return Access::Hidden;
        }
        nearest.unwrap_or(Access::Passage)
    }

    /// Whether the path exists for the guest.
    pub fn shows(&self, path: &Path) -> bool {
        match self.access(path) {
            Access::Hidden => false,
            Access::Passage => self.below(path).any(|access| access != Access::Hidden),
            Access::Public | Access::ReadOnly | Access::ReadWrite => true,
        }
    }

    /// Whether a rule names the path or something below it. Moving it would escape that rule.
    pub fn pins(&self, path: &Path) -> bool {
        self.below(path).next().is_some()
    }

    fn below(&self, path: &Path) -> impl Iterator<Item = Access> {
        self.paths.iter().filter(move |(rule, _)| rule.starts_with(path)).map(|(_, access)| *access)
    }

    pub fn hidden(&self) -> impl Iterator<Item = &PathBuf> {
        self.paths.iter().filter(|(_, access)| **access == Access::Hidden).map(|(path, _)| path)
    }

    /// Parents come first.
    pub fn shared(&self) -> impl Iterator<Item = (&Path, Access)> {
        let rules = self.paths.iter().map(|(path, access)| (path.as_path(), *access));
        rules.filter(|(_, access)| *access >= Access::Public)
    }
}
