//! The cache of images. Each file in it appears whole or not at all, and may be deleted at any time.
//!
//! A layer is named by the digest that nsgx computed of it, so no image can plant one for another.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempPath};

use super::digest::Digest;
use super::layer::Layer;
use super::manifest::Blob;

/// Its number is the format's version.
const FOLDER: &str = "nsgx/images-1";

pub fn default_folder() -> Option<PathBuf> {
    Some(crate::state::xdg_folder("XDG_CACHE_HOME", ".cache")?.join(FOLDER))
}

pub struct Cache(PathBuf);

impl Cache {
    pub fn open(folder: &Path) -> Result<Self> {
        for name in ["layers", "references", "unfinished"] {
            (DirBuilder::new().recursive(true).mode(0o700).create(folder.join(name)))
                .with_context(|| {
                    format!("cannot make the cache {}; set XDG_CACHE_HOME", folder.display())
                })?;
        }
        Ok(Self(folder.into()))
    }

    fn unfinished(&self, digest: &Digest, kind: &str) -> PathBuf {
        self.0.join(format!("unfinished/{}.{kind}", digest.hex()))
    }

    pub fn layer(&self, id: &Digest) -> Result<Layer> {
        Layer::open(File::open(self.0.join("layers").join(id.hex()))?)
    }

    /// Held while a layer is made.
    pub fn lock(&self, id: &Digest) -> Result<File> {
        let file = File::create(self.unfinished(id, "lock"))?;
        Ok(file.lock().map(|()| file)?)
    }

    /// With the lock. It takes the place of what a killed run has left.
    pub fn scratch(&self, id: &Digest) -> Result<NamedTempFile> {
        let path = std::path::absolute(self.unfinished(id, "layer"))?;
        Ok(NamedTempFile::from_parts(File::create(&path)?, TempPath::try_from_path(path)?))
    }

    pub fn keep_layer(&self, file: NamedTempFile, id: &Digest) -> Result<()> {
        file.as_file().sync_all()?;
        Ok(file.persist(self.0.join("layers").join(id.hex())).map(drop)?)
    }

    pub fn nameless(&self) -> Result<File> {
        Ok(tempfile::tempfile_in(self.0.join("unfinished"))?)
    }

    /// What has come of a blob so far, to append to.
    pub fn download(&self, digest: &Digest) -> Result<File> {
        let path = self.unfinished(digest, "download");
        let file = File::options().read(true).append(true).create(true).open(path)?;
        Ok(file.lock().map(|()| file)?)
    }

    pub fn drop_download(&self, blob: &Blob) {
        let _ = blob.digest.map(|digest| fs::remove_file(self.unfinished(&digest, "download")));
    }

    fn reference(&self, reference: &str) -> PathBuf {
        self.0.join("references").join(Digest::of(reference.as_bytes()).hex())
    }

    /// The configuration of the image that this reference last stood for.
    pub fn recall(&self, reference: &str) -> Option<Vec<u8>> {
        fs::read(self.reference(reference)).ok()
    }

    pub fn remember(&self, reference: &str, config: &[u8]) -> Result<()> {
        let file = NamedTempFile::new_in(self.0.join("unfinished"))?;
        fs::write(&file, config)?;
        Ok(file.persist(self.reference(reference)).map(drop)?)
    }
}
