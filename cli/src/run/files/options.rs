//! The options of `nsgx run` that choose what is shared, and with whom.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::{OsStringValueParser, TypedValueParser};

#[derive(clap::Args)]
pub struct Options {
    /// The working directory, shared read-write at the same path [default: the current one]
    #[arg(long)]
    pub(super) dir: Option<PathBuf>,
    /// Share another folder or file at the same path, or with --oci at the path GUEST
    #[arg(long, value_name = "HOST[:GUEST][:ro]", value_parser = OsStringValueParser::new().map(mount))]
    pub(super) mount: Vec<Mount>,
    /// Run as this user, with the group of the same number unless one is given. With --oci, a user
    /// and a group of the image, by name or number [default: root, or the image's]
    #[arg(long, value_name = "UID[:GID]")]
    pub user: Option<String>,
}

impl Options {
    pub fn add_read_only(&mut self, files: impl Iterator<Item = PathBuf>) {
        self.mount.extend(files.map(|path| Mount { path, writable: false }));
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub path: PathBuf,
    pub writable: bool,
}

impl Mount {
    /// The host's path and the guest's, if it names both. A path may hold a colon too.
    pub fn sides(&self) -> Option<(&Path, &Path)> {
        let bytes = self.path.as_os_str().as_bytes();
        let colon =
            bytes.windows(2).rposition(|pair| pair == b":/").filter(|_| !self.path.exists())?;
        Some((
            OsStr::from_bytes(&bytes[..colon]).as_ref(),
            OsStr::from_bytes(&bytes[colon + 1..]).as_ref(),
        ))
    }
}

fn mount(text: OsString) -> Mount {
    let bytes = text.as_bytes();
    let read_only = bytes.strip_suffix(b":ro");
    let path = read_only.or(bytes.strip_suffix(b":rw")).unwrap_or(bytes);
    Mount { path: OsStr::from_bytes(path).into(), writable: read_only.is_none() }
}

pub fn numeric_user(text: &str) -> Result<(u32, u32)> {
    let (uid, gid) = text.split_once(':').unwrap_or((text, text));
    let id = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
    id(uid)
        .zip(id(gid))
        .with_context(|| format!("--user is {text:?}; give numbers, such as 1000 or 1000:100"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_hold_a_colon() {
        assert_eq!(mount("a:b:ro".into()), Mount { path: "a:b".into(), writable: false });
        assert_eq!(mount("a:b".into()), Mount { path: "a:b".into(), writable: true });
    }
}
