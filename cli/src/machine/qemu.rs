//! Finds QEMU.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};

const NAME: &str = "qemu-system-x86_64";

/// The one that the user chose, as a shell would find it, or the usual one.
pub fn find(chosen: Option<&Path>) -> Result<PathBuf> {
    let can_run = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    let name = chosen.unwrap_or(NAME.as_ref());
    if name.as_os_str().as_bytes().contains(&b'/') {
        let path = std::path::absolute(name)?;
        ensure!(can_run(&path), "--qemu is {name:?}, which is not an executable file");
        return Ok(path);
    }
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or("/usr/bin".into()))
        .filter_map(|folder| std::path::absolute(folder.join(name)).ok())
        .find(can_run)
        .with_context(|| {
            let name = name.display();
            format!("{name} is not on PATH; install QEMU (on Debian: apt install qemu-system-x86)")
        })
}
