//! The files that the guest knows by number. Each remembers its folder and name, and only a few
//! hold a descriptor, so their count is not bound by the limit on descriptors.

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, CString};
use std::fs::{File, Metadata};
use std::io::Result;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::libc;
use nix::sys::stat::fstatat;
use virtiofsd::fuse::ROOT_ID;

use super::Access;
use super::host::{self, Budget, Descriptor, Id};
use super::open::Cached;

/// How many descriptors are kept for files that the guest has used lately.
const RECENT: usize = 128;

/// What the rules say of a file where it was found. A file in places that differ in this is two
/// nodes, so neither a hard link nor a reused inode number carries rights from one to the other.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Standing {
    pub access: Access,
    /// Set if the rules pin the node. All below any other node has that node's access.
    pub path: Option<PathBuf>,
    /// The node is whichever file has its name: see `Rules::mounted_files`.
    pub follows_name: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    id: Option<Id>,
    kind: u32,
    standing: Standing,
}

impl Key {
    fn new(file: &Metadata, standing: Standing) -> Self {
        let id = (!standing.follows_name).then(|| host::id(file));
        Self { id, kind: file.mode() & libc::S_IFMT, standing }
    }
}

pub struct Node {
    key: Key,
    /// Where it was last seen.
    parent: u64,
    name: CString,
    /// How many times the guest was told of it, and how many nodes have it as their parent.
    lookups: u64,
    children: u64,
    recent: Option<Arc<Descriptor>>,
    was_used: bool,
    /// By access mode. The guest's handles share these, as many programs map the same libraries.
    pub opened: [Weak<Descriptor>; 3],
    pub cached: Cached,
}

impl Node {
    fn new(key: Key, parent: u64, name: &CStr) -> Self {
        let (name, opened, cached) = (name.into(), Default::default(), Cached::default());
        let (lookups, children) = (0, 0);
        Self { key, parent, name, lookups, children, recent: None, was_used: false, opened, cached }
    }

    pub fn standing(&self) -> &Standing {
        &self.key.standing
    }

    pub fn access(&self) -> Access {
        self.key.standing.access
    }

    pub fn is_writable(&self) -> bool {
        self.access() == Access::ReadWrite
    }

    /// The `S_IFMT` part of its mode.
    pub fn kind(&self) -> u32 {
        self.key.kind
    }

    pub fn place(&self) -> (u64, &CStr) {
        (self.parent, &self.name)
    }

    pub fn open_file(&self) -> Option<Arc<Descriptor>> {
        self.opened.iter().find_map(Weak::upgrade)
    }

    /// Such a folder keeps its descriptor, so a share goes on working if the host moves it.
    fn is_anchor(&self) -> bool {
        self.kind() == libc::S_IFDIR && self.standing().path.is_some()
    }
}

pub struct Nodes {
    nodes: HashMap<u64, Node>,
    numbers: HashMap<Key, u64>,
    last_number: u64,
    /// The nodes that were given a `recent` descriptor, oldest first.
    recent: VecDeque<u64>,
    pub budget: Budget,
}

impl Nodes {
    pub fn new(access: Access, budget: Budget) -> Result<Self> {
        let file = File::open("/")?;
        let standing = Standing { access, path: Some("/".into()), follows_name: false };
        let mut root = Node::new(Key::new(&file.metadata()?, standing), 0, c"");
        root.recent = Some(budget.count(file));
        let (nodes, numbers) = ([(ROOT_ID, root)].into(), HashMap::new());
        Ok(Self { nodes, numbers, last_number: ROOT_ID, recent: VecDeque::new(), budget })
    }

    pub fn get(&mut self, number: u64) -> Result<&mut Node> {
        Ok(self.nodes.get_mut(&number).ok_or(Errno::EBADF)?)
    }

    /// A descriptor of the node. ESTALE, if it is no longer where it was, makes Linux look again.
    pub fn file(&mut self, number: u64) -> Result<Arc<Descriptor>> {
        let (mut way, mut at) = (Vec::new(), number);
        let mut file = loop {
            let node = self.get(at)?;
            node.was_used = true;
            if let Some(file) = node.open_file().or_else(|| node.recent.clone()) {
                break file;
            }
            way.push(at);
            at = node.parent;
        };
        for number in way.into_iter().rev() {
            let node = self.get(number)?;
            let may_lift = node.is_writable() && node.standing().path.is_none();
            let found = match host::as_owner(may_lift, &[&file], || host::step(&file, &node.name)) {
                Err(error) if host::errno(&error) == Errno::ENOENT && node.key.id.is_some() => {
                    return Err(Errno::ESTALE.into());
                }
                found => found?,
            };
            if Key::new(&found.metadata()?, node.standing().clone()) != node.key {
                return Err(Errno::ESTALE.into());
            }
            file = self.keep(number, found)?;
        }
        Ok(file)
    }

    fn keep(&mut self, number: u64, file: File) -> Result<Arc<Descriptor>> {
        // The oldest gives its descriptor up, unless it was used since its last turn.
        while self.recent.len() >= RECENT
            && let Some(oldest) = self.recent.pop_front()
        {
            let Some(node) = self.nodes.get_mut(&oldest) else { continue };
            if std::mem::take(&mut node.was_used) {
                self.recent.push_back(oldest);
            } else {
                node.recent = None;
            }
        }
        let file = self.budget.count(file);
        let node = self.get(number)?;
        let keeps = !node.standing().follows_name;
        if keeps && node.recent.replace(file.clone()).is_none() && !node.is_anchor() {
            self.recent.push_back(number);
        }
        Ok(file)
    }

    /// Whether the names from its share down to the node have ceased to lead to it.
    pub fn has_moved(&mut self, number: u64) -> Result<bool> {
        let id = host::id(&self.file(number)?.metadata()?);
        let (mut names, mut at) = (Vec::new(), number);
        while let Some(node) = self.nodes.get(&at).filter(|node| !node.is_anchor()) {
            names.push(node.name.to_bytes());
            at = node.parent;
        }
        if names.is_empty() {
            return Ok(false);
        }
        names.reverse();
        let path = names.join(&b'/');
        // This may pass through a link that was put there since, but only to compare.
        Ok(match fstatat(&**self.file(at)?, &path[..], AtFlags::AT_SYMLINK_NOFOLLOW) {
            Ok(found) => (found.st_dev, found.st_ino) != id,
            Err(error) => matches!(error, Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP),
        })
    }

    /// Notes that the guest is told of `file`, which is at `place`. Returns its number.
    pub fn remember(
        &mut self,
        place: (u64, &CStr),
        standing: Standing,
        file: File,
        found: &Metadata,
    ) -> Result<u64> {
        let key = Key::new(found, standing);
        let number = match self.numbers.get(&key) {
            Some(&number) => self.set_place(number, place).map(|()| number)?,
            None => {
                self.get(place.0)?.children += 1;
                self.last_number += 1;
                self.numbers.insert(key.clone(), self.last_number);
                self.nodes.insert(self.last_number, Node::new(key, place.0, place.1));
                self.last_number
            }
        };
        self.get(number)?.lookups += 1;
        self.keep(number, file)?;
        Ok(number)
    }

    /// Notes that the guest has renamed a file to `place`.
    pub fn moved(&mut self, found: &Metadata, standing: Standing, to: (u64, &CStr)) -> Result<()> {
        let number = self.numbers.get(&Key::new(found, standing)).copied();
        number.map_or(Ok(()), |number| self.set_place(number, to))
    }

    fn set_place(&mut self, number: u64, (parent, name): (u64, &CStr)) -> Result<()> {
        let old = self.get(number)?.parent;
        if old != parent {
            // The host's moves and mounts can make a folder seem to be inside itself.
            let up = |at: &u64| self.nodes.get(at).map(|node| node.parent);
            if std::iter::successors(Some(parent), up).any(|at| at == number) {
                return Ok(());
            }
            self.get(parent)?.children += 1;
            self.get(old)?.children -= 1;
        }
        let node = self.get(number)?;
        (node.parent, node.name) = (parent, name.into());
        self.drop_if_unused(old);
        Ok(())
    }

    pub fn add_lookup(&mut self, number: u64) -> Result<()> {
        self.get(number).map(|node| node.lookups += 1)
    }

    pub fn forget(&mut self, number: u64, count: u64) {
        if let Some(node) = self.nodes.get_mut(&number) {
            node.lookups = node.lookups.saturating_sub(count);
            // If it stays, the guest has thrown an answer away.
            node.cached.doubt_attributes();
            self.drop_if_unused(number);
        }
    }

    fn drop_if_unused(&mut self, mut number: u64) {
        let is_unused = |node: &Node| node.lookups == 0 && node.children == 0;
        while number != ROOT_ID
            && self.nodes.get(&number).is_some_and(is_unused)
            && let Some(node) = self.nodes.remove(&number)
        {
            self.numbers.remove(&node.key);
            number = node.parent;
            self.nodes.entry(number).and_modify(|parent| parent.children -= 1);
        }
    }
}
