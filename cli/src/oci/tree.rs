//! An image's layers laid over each other, in memory.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use nix::libc;

use super::layer::{Content, Entry, Layer, MAX_ENTRIES, Metadata};

pub const ROOT: usize = 0;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Linux's limits.
const MAX_LINKS: usize = 40;
const MAX_NAME: usize = 255;
/// How many names each entry may have us visit, on average. Links could make that thousands.
const STEPS_FOR_AN_ENTRY: usize = 256;

pub enum Data {
    /// Each name has its node, and the last layer that wrote it or something below it.
    Folder {
        names: BTreeMap<CString, (usize, usize)>,
        parent: usize,
    },
    /// A folder once all layers are there: its names in order.
    Listing {
        names: Vec<(CString, usize)>,
        parent: usize,
    },
    File {
        layer: usize,
        offset: u64,
        size: u64,
    },
    Symlink(Vec<u8>),
    Special(u32),
}

pub struct Node {
    pub metadata: Metadata,
    pub data: Data,
    pub links: u32,
}

pub struct Tree {
    pub(super) nodes: Vec<Node>,
    pub(super) layers: Vec<File>,
    steps_left: usize,
}

/// The parts of a path in a layer. `..` is taken by the letter, and stops at the top.
fn split(path: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    for part in path.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    parts
}

fn name(bytes: &[u8]) -> Result<CString> {
    ensure!(bytes.len() <= MAX_NAME, "it has a name of over {MAX_NAME} bytes");
    Ok(CString::new(bytes)?)
}

fn folder(parent: usize) -> Node {
    let metadata = Metadata { mode: libc::S_IFDIR | 0o755, ..Metadata::default() };
    Node { metadata, data: Data::Folder { names: BTreeMap::new(), parent }, links: 0 }
}

impl Tree {
    pub(super) fn new() -> Self {
        Self { nodes: vec![folder(ROOT)], layers: Vec::new(), steps_left: 1 << 20 }
    }

    pub(super) fn apply(&mut self, layer: Layer) -> Result<()> {
        self.layers.push(layer.file);
        self.steps_left += layer.entries.len() * STEPS_FOR_AN_ENTRY;
        layer.entries.into_iter().try_for_each(|Entry { path, metadata, content }| {
            let shown = || format!("{:.200}", String::from_utf8_lossy(&path));
            self.add(&split(&path), metadata, content).with_context(shown)
        })
    }

    fn names(&mut self, node: usize) -> Result<&mut BTreeMap<CString, (usize, usize)>> {
        match &mut self.nodes[node].data {
            Data::Folder { names, .. } => Ok(names),
            _ => bail!("a part of its path is not a folder"),
        }
    }

    fn is_folder(&self, node: usize) -> bool {
        matches!(self.nodes[node].data, Data::Folder { .. })
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        let left = self.steps_left.checked_sub(steps);
        self.steps_left =
            left.context("its links or whiteouts take far more work than any real image's")?;
        Ok(())
    }

    fn link(&mut self, parent: usize, name: CString, node: usize) -> Result<usize> {
        let layer = self.layers.len();
        self.names(parent)?.insert(name, (node, layer));
        Ok(node)
    }

    fn create(&mut self, parent: usize, name: CString, node: Node) -> Result<usize> {
        ensure!(self.nodes.len() <= MAX_ENTRIES, "the image has more than {MAX_ENTRIES} files");
        self.nodes.push(node);
        self.link(parent, name, self.nodes.len() - 1)
    }

    pub(super) fn child(&self, node: usize, name: &std::ffi::CStr) -> Option<usize> {
        match &self.nodes.get(node)?.data {
            Data::Folder { names, .. } => names.get(name).map(|(child, _)| *child),
            Data::Listing { names, .. } => {
                Some(names[names.binary_search_by(|(other, _)| (**other).cmp(name)).ok()?].1)
            }
            _ => None,
        }
    }

    /// Follows a path and its links within the image. To `write` there, it makes missing folders.
    fn walk(&mut self, parts: &[&[u8]], write: bool) -> Result<Option<usize>> {
        let mut rest: Vec<Vec<u8>> = parts.iter().rev().map(|&part| part.into()).collect();
        let (mut at, mut links) = (ROOT, 0);
        while let Some(part) = rest.pop() {
            self.spend(1)?;
            match (&part[..], &self.nodes[at].data) {
                (b"" | b".", _) => continue,
                (b"..", Data::Folder { parent, .. } | Data::Listing { parent, .. }) => {
                    at = *parent;
                    continue;
                }
                _ => {}
            }
            let name = name(&part)?;
            match self.child(at, &name).map(|child| (child, &self.nodes[child].data)) {
                Some((_, Data::Symlink(target))) => {
                    links += 1;
                    ensure!(links <= MAX_LINKS, "its path has a loop of symbolic links");
                    rest.extend(target.rsplit(|&byte| byte == b'/').map(Vec::from));
                    at = if target.starts_with(b"/") { ROOT } else { at };
                    self.spend(target.len() / 16)?;
                }
                Some((child, _)) if write => at = self.link(at, name, child)?,
                Some((child, _)) => at = child,
                None if write => at = self.create(at, name, folder(at))?,
                None => return Ok(None),
            }
        }
        Ok(Some(at))
    }

    /// Removes what lower layers have in a folder. This layer's own entries may have come first.
    fn make_opaque(&mut self, top: usize) -> Result<()> {
        let (layer, mut folders) = (self.layers.len(), vec![top]);
        while let Some(folder) = folders.pop() {
            self.spend(1)?;
            if let Data::Folder { names, .. } = &mut self.nodes[folder].data {
                names.retain(|_, (_, written)| *written == layer);
                folders.extend(names.values().map(|(node, _)| *node));
            }
        }
        Ok(())
    }

    /// A whiteout is only for the layers below.
    fn white_out(&mut self, above: &[&[u8]], marker: &[u8]) -> Result<()> {
        let layer = self.layers.len();
        // umoci lists what a folder had, after the file or link that has taken its place.
        if let Some((last, higher)) = above.split_last()
            && let Some(higher) = self.walk(higher, false)?.filter(|&node| self.is_folder(node))
            && let Some((node, written)) = self.names(higher)?.get(&name(last)?).copied()
            && written == layer
            && !self.is_folder(node)
        {
            return Ok(());
        }
        if !self.walk(above, false)?.is_some_and(|node| self.is_folder(node)) {
            return Ok(());
        }
        let parent = self.walk(above, true)?.context("it has no folder")?;
        let hidden = name(&marker[WHITEOUT.len()..])?;
        match self.names(parent)?.get(&hidden).copied() {
            _ if marker == OPAQUE => self.make_opaque(parent),
            Some((node, written)) if written == layer => self.make_opaque(node),
            _ => self.names(parent).map(|names| _ = names.remove(&hidden)),
        }
    }

    fn add(&mut self, path: &[&[u8]], metadata: Metadata, content: Content) -> Result<()> {
        let Some((&last, above)) = path.split_last() else {
            if let Content::Folder = content {
                self.nodes[ROOT].metadata = metadata;
            }
            return Ok(());
        };
        if last.starts_with(WHITEOUT) {
            return self.white_out(above, last);
        }
        let parent = self.walk(above, true)?.context("it has no folder")?;
        let name = name(last)?;
        let old = self.child(parent, &name);
        let data = match content {
            Content::Folder => match old.filter(|&old| self.is_folder(old)) {
                Some(old) => {
                    self.nodes[old].metadata = metadata;
                    return self.link(parent, name, old).map(drop);
                }
                None => folder(parent).data,
            },
            Content::HardLink(target) => {
                let node = self.link_target(&target)?.with_context(|| {
                    format!(
                        "it is a hard link to {:.200}, which is no file of the image",
                        String::from_utf8_lossy(&target)
                    )
                })?;
                return self.link(parent, name, node).map(drop);
            }
            Content::File { offset, size } => {
                Data::File { layer: self.layers.len() - 1, offset, size }
            }
            Content::Symlink(target) => Data::Symlink(target),
            Content::Special(number) => Data::Special(number),
        };
        self.create(parent, name, Node { metadata, data, links: 0 }).map(drop)
    }

    fn link_target(&mut self, path: &[u8]) -> Result<Option<usize>> {
        let parts = split(path);
        let Some((last, above)) = parts.split_last() else { return Ok(None) };
        let (parent, name) = (self.walk(above, false)?, name(last)?);
        Ok(parent.and_then(|it| self.child(it, &name)).filter(|&node| !self.is_folder(node)))
    }

    /// Gives the guest's own filesystems their folders, and counts links.
    pub(super) fn finish(&mut self) {
        for name in [c"dev", c"proc", c"sys"] {
            self.nodes.push(folder(ROOT));
            self.link(ROOT, name.into(), self.nodes.len() - 1).expect("the root is a folder");
        }
        self.nodes[ROOT].links = 1;
        let mut folders = vec![ROOT];
        while let Some(at) = folders.pop() {
            let Data::Folder { names, parent } = &mut self.nodes[at].data else { continue };
            let names: Vec<_> =
                std::mem::take(names).into_iter().map(|(name, it)| (name, it.0)).collect();
            let parent = *parent;
            self.nodes[at].links += 1;
            for &(_, child) in &names {
                self.nodes[child].links += 1;
                if let Data::Folder { .. } = self.nodes[child].data {
                    self.nodes[at].links += 1;
                    folders.push(child);
                }
            }
            self.nodes[at].data = Data::Listing { names, parent };
        }
    }

    /// A file of at most `limit` bytes, if it is there.
    pub(super) fn read(&mut self, path: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let found = self.walk(&split(path.as_bytes()), false)?;
        let Some(&Data::File { layer, offset, size }) = found.map(|it| &self.nodes[it].data) else {
            return Ok(None);
        };
        ensure!(size <= limit, "its {path} has {size} bytes; the most is {limit}");
        let mut bytes = vec![0; usize::try_from(size)?];
        self.layers[layer].read_exact_at(&mut bytes, offset)?;
        Ok(Some(bytes))
    }
}
