//! What the guest mounts where, so that every write either reaches the host, lands in a scratch
//! folder, or fails.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use nsgx_link::view::{Kind, Mount};

use super::{Access, Rules};

/// The guest has its own, and the host's would lead past every rule.
pub const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];
const TEMPORARY_FOLDERS: [&str; 2] = ["/tmp", "/var/tmp"];
/// Scratch that comes with the guest's /dev.
const SHARED_MEMORY: &str = "/dev/shm";

/// Completes `rules` and `symlinks` with what the mounts need.
pub fn mounts(
    rules: &mut Rules,
    symlinks: &mut BTreeMap<PathBuf, PathBuf>,
    home: Option<&OsString>,
) -> Vec<Mount> {
    for link in symlinks.keys() {
        if !rules.shows(link) && rules.access(link) == Access::Passage {
            rules.set(link.clone(), Access::Passage);
        }
    }
    let mut mounts = scratch(rules, home.and_then(|home| real_home(home.as_ref(), symlinks)));
    if !rules.shows("/var/run".as_ref()) {
        symlinks.insert("/var/run".into(), "/run".into());
    }
    let scratch: Vec<_> = mounts.keys().cloned().chain([SHARED_MEMORY.into()]).collect();
    mounts.insert("/".into(), Kind::Frame);

    let shared: Vec<_> = rules.shared().map(|(path, access)| (path.to_owned(), access)).collect();
    for (path, access) in &shared {
        let writable = *access == Access::ReadWrite;
        mounts.insert(path.clone(), Kind::Host { writable });
        let Some(parent) = path.parent().filter(|_| path.is_file()) else { continue };
        // A mount keeps the file that it was made of. Only through its folder does the guest see
        // that the host has replaced it.
        let around = rules.access(parent);
        let holds_scratch = scratch.iter().any(|folder| folder.starts_with(parent));
        if around == Access::Passage && !writable && !holds_scratch {
            mounts.insert(parent.into(), Kind::Host { writable });
        } else if around == Access::Passage || (writable && around != Access::ReadWrite) {
            rules.mounted_files.insert(path.clone());
        }
    }
    // `../out` is not meant for scratch, even where the folders on the way are inside some.
    for (path, _) in shared.iter().filter(|(_, access)| *access == Access::ReadWrite) {
        let way = path.ancestors().skip(1);
        let top = way.take_while(|at| !mounts.contains_key(*at) && *at != SHARED_MEMORY).last();
        let is_in_scratch = |top: &&Path| {
            top.parent().is_some_and(|above| match mounts.get(above) {
                Some(kind) => matches!(kind, Kind::Scratch { .. } | Kind::Home),
                None => above == SHARED_MEMORY,
            })
        };
        if let Some(top) = top.filter(is_in_scratch) {
            mounts.insert(top.into(), Kind::Frame);
        }
    }
    mounts.into_iter().map(|(path, kind)| Mount { path: path.into(), kind }).collect()
}

fn scratch(rules: &Rules, home: Option<PathBuf>) -> BTreeMap<PathBuf, Kind> {
    let temporary = TEMPORARY_FOLDERS.map(|path| (path.into(), Kind::Scratch { mode: 0o1777 }));
    let all = home.map(|home| (home, Kind::Home)).into_iter().chain(temporary);
    let is_free =
        |path: &Path| path.ancestors().all(|folder| rules.access(folder) == Access::Passage);
    // The guest's services need a /run of their own.
    let run = ("/run".into(), Kind::Scratch { mode: 0o755 });
    all.filter(|(path, _)| is_free(path)).chain([run]).collect()
}

/// Where `$HOME` leads in the guest, if a folder can be made there.
fn real_home(home: &Path, symlinks: &BTreeMap<PathBuf, PathBuf>) -> Option<PathBuf> {
    let is_link = symlinks.keys().any(|link| home.starts_with(link));
    let home = if is_link { home.canonicalize().ok()? } else { home.components().collect() };
    let is_plain = home.is_absolute() && home.components().all(|part| part != Component::ParentDir);
    let is_kernels = KERNEL_FOLDERS.iter().any(|folder| home.starts_with(folder))
        && !home.parent().is_some_and(|parent| parent.starts_with(SHARED_MEMORY));
    (is_plain && !is_kernels && home.parent().is_some()).then_some(home)
}
