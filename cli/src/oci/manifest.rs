//! An image's JSON: indexes, manifests and configurations, of OCI's and of Docker's.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::digest::Digest;

/// The largest of any of them.
pub const MAX_JSON: u64 = 16 << 20;
const MAX_NESTING: usize = 8;

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    /// Such as `v3`, for a processor that has more than every x86-64 does.
    #[serde(default)]
    variant: String,
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }
}

/// An index or a manifest.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// A layer as it is stored.
pub struct Blob {
    /// Its path in a layout or an archive.
    pub path: String,
    /// An archive of `docker save` gives none.
    pub digest: Option<Digest>,
    pub size: u64,
}

impl Descriptor {
    pub fn path(&self) -> String {
        format!("blobs/sha256/{}", self.digest.hex())
    }
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).context("its manifest is malformed")
    }

    /// Follows indexes to the image for this machine, and gives its configuration and layers. `get`
    /// is told whether it is asked for a manifest.
    pub fn resolve(
        mut self,
        get: impl Fn(&Descriptor, bool) -> Result<Vec<u8>>,
    ) -> Result<(Vec<u8>, Vec<Blob>)> {
        let get = |wanted: &Descriptor, is_manifest| {
            ensure!(
                wanted.size <= MAX_JSON,
                "it has {} bytes of JSON; the most is {MAX_JSON}",
                wanted.size
            );
            let bytes = get(wanted, is_manifest)?;
            wanted.digest.check(Digest::of(&bytes)).map(|()| bytes)
        };
        for _ in 0..MAX_NESTING {
            let Some(choices) = self.manifests else {
                let config =
                    self.config.context("its manifest is not that of a container image")?;
                let blob = |it: Descriptor| Blob {
                    path: it.path(),
                    digest: Some(it.digest),
                    size: it.size,
                };
                let layers = self.layers.into_iter().flatten().map(blob).collect();
                return Ok((get(&config, false)?, layers));
            };
            let ours =
                choices.iter().filter(|it| it.platform.as_ref().is_none_or(Platform::is_ours));
            let ours = ours.min_by_key(|it| it.platform.as_ref().map(|platform| &platform.variant));
            self = Self::parse(&get(ours.context("it has no variant for linux/amd64")?, true)?)?;
        }
        bail!("its indexes are nested more than {MAX_NESTING} deep")
    }
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    platform: Platform,
    pub config: Option<Settings>,
    pub rootfs: Layers,
}

#[derive(Deserialize)]
pub struct Layers {
    /// The digests of the layers without their compression.
    #[serde(default)]
    pub diff_ids: Vec<Digest>,
}

/// How the image wants to be run. Docker writes `null` for what is not set.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    pub user: Option<String>,
    pub env: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub stop_signal: Option<String>,
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let config: Self =
            serde_json::from_slice(bytes).context("its configuration is malformed")?;
        let Platform { os, architecture, .. } = &config.platform;
        ensure!(config.platform.is_ours(), "it is for {os}/{architecture}, not linux/amd64");
        Ok(config)
    }
}
