//! Images on this machine: an OCI layout, as a folder or a tar, or an archive of `docker save`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::Source;
use super::cache::Cache;
use super::digest::Digest;
use super::layer::{Budget, decompress};
use super::manifest::{Blob, Descriptor, Document, MAX_JSON};
use super::progress::Progress;

/// The annotations that give an image's name in a layout.
const NAMES: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
const MAX_MEMBERS: usize = 100_000;

pub struct Local {
    store: Store,
    /// Which of its images is wanted.
    tag: Option<String>,
}

enum Store {
    Folder(PathBuf),
    /// With each member's offset and size.
    Archive(File, HashMap<PathBuf, (u64, u64)>),
}

/// An image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// `name` is `PATH` or `PATH:TAG`. `None` leaves it to a registry: so does a folder that merely has
/// an image's name, as `redis` may in a checkout.
pub fn find(name: &OsStr, cache: &Cache) -> Result<Option<Local>> {
    let bytes = name.as_bytes();
    let is_surely_path = [&b"/"[..], b"./", b"../"].iter().any(|start| bytes.starts_with(start));
    let is_archive = |path: &Path| {
        let ends = ["tar", "gz", "tgz", "zst"];
        path.extension().is_some_and(|end| ends.iter().any(|known| end == *known))
    };
    let ends =
        (0..=bytes.len()).rev().filter(|&end| bytes.get(end).is_none_or(|&byte| byte == b':'));
    for end in ends {
        let path = Path::new(OsStr::from_bytes(&bytes[..end]));
        let store = if path.is_dir() && (is_surely_path || path.join("oci-layout").exists()) {
            Store::Folder(path.into())
        } else if path.exists()
            && !path.is_dir()
            && (is_surely_path || is_archive(path) || end == bytes.len())
        {
            Store::archive(File::open(path)?, cache)?
        } else {
            continue;
        };
        let tag = bytes.get(end + 1..).map(|tag| String::from_utf8_lossy(tag).into_owned());
        return Ok(Some(Local { store, tag }));
    }
    // A registry must not be asked for a file that is only misspelt.
    ensure!(!is_surely_path && !is_archive(name.as_ref()), "there is no such file or folder");
    Ok(None)
}

/// A path in an archive, with no `.` or `..`.
fn normal(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
    }
    normal
}

impl Store {
    fn archive(file: File, cache: &Cache) -> Result<Self> {
        let members = |mut file: &File| -> Result<_> {
            file.rewind()?;
            let (mut members, mut links) = (HashMap::new(), Vec::new());
            for (count, member) in tar::Archive::new(file).entries_with_seek()?.enumerate() {
                ensure!(count < MAX_MEMBERS, "it has over {MAX_MEMBERS} members");
                let member = member?;
                let path = normal(&member.path()?);
                // `docker save` links a layer that comes twice.
                match member.link_name()? {
                    Some(to) if member.header().entry_type().is_hard_link() => {
                        links.push((path, normal(&to)))
                    }
                    Some(to) => links.push((path.clone(), normal(&path.join("..").join(to)))),
                    None => drop(members.insert(path, (member.raw_file_position(), member.size()))),
                }
            }
            for (path, target) in links {
                members.extend(members.get(&target).map(|&place| (path, place)));
            }
            Ok(members)
        };
        if file.metadata()?.is_file()
            && let Ok(members) = members(&file)
        {
            return Ok(Self::Archive(file, members));
        }
        // It is compressed, or a pipe, which has nothing to rewind.
        let _ = (&file).rewind();
        let (mut plain, budget) = (cache.nameless()?, Budget::new()?);
        let size =
            io::copy(&mut decompress(BufReader::new(file))?.take(budget.limit + 1), &mut plain)?;
        ensure!(size <= budget.limit, budget.refusal());
        let members = members(&plain).map_err(|_| {
            anyhow::anyhow!("it is no whole tar archive, plain or with gzip or zstd")
        })?;
        Ok(Self::Archive(plain, members))
    }

    fn open(&self, name: &str) -> Result<io::Take<File>> {
        let open = || -> Result<_> {
            match self {
                Self::Folder(folder) => {
                    let path = folder.join(normal(name.as_ref()));
                    ensure!(path.metadata()?.is_file(), "it is not a file");
                    let file = File::open(path)?;
                    let size = file.metadata()?.len();
                    Ok(file.take(size))
                }
                Self::Archive(file, members) => {
                    let &(offset, size) =
                        members.get(&normal(name.as_ref())).context("it is missing")?;
                    let mut file = file.try_clone()?;
                    file.seek(SeekFrom::Start(offset))?;
                    Ok(file.take(size))
                }
            }
        };
        open().with_context(|| format!("cannot read its {name}"))
    }

    fn json(&self, name: &str) -> Result<Vec<u8>> {
        let (mut file, mut bytes) = (self.open(name)?, Vec::new());
        ensure!(file.limit() <= MAX_JSON, "its {name} has over {MAX_JSON} bytes");
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

impl Local {
    /// Those of the images that have the tag. Without one, they must all have the same names.
    fn choose<T>(&self, images: Vec<T>, names: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
        let mut all: Vec<_> = images.iter().map(&names).collect();
        all.dedup();
        let list = all.concat().join(", ");
        let Some(tag) = &self.tag else {
            ensure!(all.len() < 2, "it has several images; add a colon and one of: {list}");
            return Ok(images);
        };
        let matches = |name: &String| {
            let is_end = |mark| name.strip_suffix(tag).is_some_and(|rest| rest.ends_with(mark));
            name == tag || is_end('/') || is_end(':')
        };
        let chosen: Vec<_> =
            images.into_iter().filter(|it| names(it).iter().any(matches)).collect();
        ensure!(!chosen.is_empty(), "it has no image {tag:?}; it has: {list}");
        ensure!(
            chosen.iter().all(|it| names(it) == names(&chosen[0])),
            "{tag:?} could be several of: {list}"
        );
        Ok(chosen)
    }

    fn describe_saved(&self) -> Result<(Vec<u8>, Vec<Blob>)> {
        let images = serde_json::from_slice(&self.store.json("manifest.json")?);
        let images = images.context("its manifest.json is malformed")?;
        let images = self.choose(images, |it: &Saved| it.repo_tags.clone().unwrap_or_default())?;
        let [image] = &images[..] else {
            bail!("it has {} images without names, not one", images.len())
        };
        let config = self.store.json(&image.config)?;
        // Docker names that file by its digest.
        let stem = Path::new(&image.config).file_stem().unwrap_or_default().to_string_lossy();
        if let Ok(digest) =
            Digest::try_from(format!("sha256:{}", stem.trim_start_matches("sha256:")))
        {
            digest.check(Digest::of(&config))?;
        }
        let blob = |path: &String| {
            Ok(Blob { size: self.store.open(path)?.limit(), path: path.clone(), digest: None })
        };
        Ok((config, image.layers.iter().map(blob).collect::<Result<_>>()?))
    }
}

impl Source for Local {
    fn describe(&self) -> Result<(Vec<u8>, Vec<Blob>)> {
        if self.store.open("manifest.json").is_ok() {
            return self.describe_saved();
        }
        let index = self.store.json("index.json");
        let mut index =
            Document::parse(&index.context("it is neither an OCI layout nor from `docker save`")?)?;
        let names = |it: &Descriptor| {
            NAMES.iter().filter_map(|key| it.annotations.as_ref()?.get(*key).cloned()).collect()
        };
        let mut images = index.manifests.unwrap_or_default();
        if self.tag.is_none() {
            // One image may have several names.
            images.dedup_by_key(|it| it.digest);
        }
        index.manifests = Some(self.choose(images, names)?);
        index.resolve(|wanted, _| self.store.json(&wanted.path()))
    }

    fn layer(&self, blob: &Blob, _: &Progress) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.store.open(&blob.path)?))
    }
}
