//! OCI images: from a registry, a layout or an archive, through the cache, to a tree of files.
//!
//! No layer is ever unpacked on the host. Its files' bytes lie in one file of the cache, and its
//! names, owners and modes are only data, which the guest gets from a file server.

mod cache;
mod digest;
mod filesystem;
mod layer;
mod local;
mod manifest;
mod members;
mod progress;
mod registry;
#[cfg(test)]
mod tests;
mod tree;
mod user;

use std::ffi::OsStr;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cache::Cache;
pub use cache::default_folder as cache_folder;
use layer::Budget;
pub use manifest::Settings;
use manifest::{Blob, Config};
use progress::Progress;
use registry::Registry;
pub use tree::Tree;
pub use user::User;

/// Docker stops at 125.
const MAX_LAYERS: usize = 128;

/// When to ask a registry what a tag stands for.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Pull {
    /// Only if the cache lacks the image
    Missing,
    Always,
    Never,
}

pub struct Image {
    pub settings: Settings,
    pub tree: Tree,
}

/// Where an image is kept.
trait Source {
    /// The bytes of its configuration, and where its layers are, lowest first.
    fn describe(&self) -> Result<(Vec<u8>, Vec<Blob>)>;
    /// A layer, which may be compressed. The caller checks it.
    fn layer(&self, blob: &Blob, progress: &Progress) -> Result<Box<dyn Read + '_>>;
}

/// `name` is a path, or else a reference to a registry.
pub fn open(name: &OsStr, pull: Pull) -> Result<Image> {
    let open = || {
        let cache =
            Cache::open(&cache_folder().context("there is no home folder; set XDG_CACHE_HOME")?)?;
        match local::find(name, &cache)? {
            Some(local) => import(&local, &cache).map(|(image, _)| image),
            None => from_registry(name, &cache, pull),
        }
    };
    open().with_context(|| format!("cannot use the image {}", Path::new(name).display()))
}

fn from_registry(name: &OsStr, cache: &Cache, pull: Pull) -> Result<Image> {
    let image = registry::parse(name)?;
    let reference = image.whole();
    let cached = cache.recall(&reference).filter(|_| pull != Pull::Always);
    if let Some(image) =
        cached.and_then(|config| assemble(Config::parse(&config).ok()?, cache).ok())
    {
        return Ok(image);
    }
    ensure!(pull != Pull::Never, "the cache lacks it, and --pull is never");
    let (image, config) = import(&Registry::connect(image, cache)?, cache)?;
    cache.remember(&reference, &config)?;
    Ok(image)
}

/// Also gives the bytes of its configuration.
fn import(source: &impl Source, cache: &Cache) -> Result<(Image, Vec<u8>)> {
    let (bytes, blobs) = source.describe()?;
    let config = Config::parse(&bytes)?;
    let (ids, count) = (&config.rootfs.diff_ids, blobs.len());
    ensure!(
        ids.len() == count,
        "its manifest has {count} layers, and its configuration {}",
        ids.len()
    );
    ensure!(count <= MAX_LAYERS, "it has {count} layers; the most is {MAX_LAYERS}");
    let mut budget = Budget::new()?;
    for (number, (blob, id)) in (1..).zip(blobs.iter().zip(ids)) {
        let progress = Progress::new(format!("layer {number} of {count}"), blob.size);
        let mut add = || {
            // Whoever else wants this layer waits, and then finds it.
            let _lock = cache.lock(id)?;
            if let Ok(layer) = cache.layer(id) {
                return budget.spend_on(&layer);
            }
            let (mut file, data) = (cache.scratch(id)?, source.layer(blob, &progress)?);
            let converted = layer::convert(data, blob, &mut file, &mut budget, &progress);
            // If it was damaged, the next try must start anew.
            cache.drop_download(blob);
            match converted? {
                found if found == *id => cache.keep_layer(file, &found),
                found => bail!("its contents have the digest {found}, not {id}"),
            }
        };
        add().with_context(|| format!("layer {number}"))?;
    }
    Ok((assemble(config, cache)?, bytes))
}

fn assemble(config: Config, cache: &Cache) -> Result<Image> {
    let mut tree = Tree::new();
    for (number, id) in (1..).zip(&config.rootfs.diff_ids) {
        tree.apply(cache.layer(id)?).with_context(|| format!("layer {number}"))?;
    }
    tree.finish();
    Ok(Image { settings: config.config.unwrap_or_default(), tree })
}
