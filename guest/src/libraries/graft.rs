//! Puts links to our libraries into an image's writable root, wherever glibc's or musl's loader
//! would look, and in the place of Intel's. The image is not trusted: no path leaves that mount.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, symlinkat, unlinkat};

use super::FOLDER;
use super::cache::{self, CACHE, X86_64_LIBRARY};

/// Where the loaders of Debian, Red Hat, Alpine and others look by themselves.
const DEFAULTS: [&str; 3] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib"];
/// Some look here first.
const OTHERS: [&str; 4] = ["/lib/x86_64-linux-gnu", "/lib64", "/lib", "/usr/local/lib"];
const MUSL_PATH: &str = "/etc/ld-musl-x86_64.path";
const MAX_FILE: u64 = 16 << 20;

fn open(root: &File, path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    let within = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_XDEV;
    let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC);
    let how = how.resolve(within | ResolveFlag::RESOLVE_NO_MAGICLINKS);
    // A rename anywhere in the system may make it fail once.
    let mut tries = std::iter::repeat_with(|| openat2(root, path, how)).take(100);
    tries
        .find(|opened| !matches!(opened, Err(nix::Error::EAGAIN)))
        .unwrap_or(Err(nix::Error::EAGAIN))
}

fn folder(root: &File, path: &Path) -> nix::Result<OwnedFd> {
    open(root, path, OFlag::O_PATH | OFlag::O_DIRECTORY)
}

/// Only a regular file is opened, since the image may have a device there.
fn read(root: &File, path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::from(open(root, path.as_ref(), OFlag::O_PATH)?).metadata()?.is_file() {
        let file = File::from(open(root, path.as_ref(), OFlag::O_RDONLY)?);
        file.take(MAX_FILE).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

fn split(list: &[u8]) -> impl Iterator<Item = PathBuf> {
    let folders = list.split(|byte| b":\n".contains(byte)).filter(|path| path.starts_with(b"/"));
    folders.map(|path| OsStr::from_bytes(path).into())
}

/// `library_path` is the program's `LD_LIBRARY_PATH`.
pub fn link(root: &File, names: &[String], library_path: &OsStr) -> Result<()> {
    for (parent, name) in [("/", "usr"), ("/usr", "lib")] {
        // Mostly it is there.
        let _ = folder(root, parent.as_ref())
            .map(|at| mkdirat(at, name, Mode::from_bits_truncate(0o755)));
    }
    let (cache, musl) =
        (read(root, CACHE).unwrap_or_default(), read(root, MUSL_PATH).unwrap_or_default());
    let cached = cache::list(&cache).into_iter().filter(|library| {
        library.flags == X86_64_LIBRARY && names.iter().any(|name| name.as_bytes() == library.name)
    });
    let cached = cached.filter_map(|library| Path::new(OsStr::from_bytes(library.path)).parent());
    let elsewhere = (OTHERS.iter().map(PathBuf::from).chain(cached.map(PathBuf::from)))
        .chain(split(&musl).chain(split(library_path.as_bytes())));
    let defaults = DEFAULTS.iter().map(PathBuf::from).chain(split(&musl).take(1));

    for (path, is_default) in elsewhere.map(|at| (at, false)).chain(defaults.map(|at| (at, true))) {
        let Ok(folder) = folder(root, &path) else { continue };
        for name in names {
            if unlinkat(&folder, name.as_str(), UnlinkatFlags::NoRemoveDir).is_ok() || is_default {
                symlinkat(&Path::new(FOLDER).join(name), &folder, name.as_str()).with_context(
                    || format!("cannot put {name} in the image's {}", path.display()),
                )?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn namesakes_are_replaced_and_no_link_leads_out_of_the_image() {
        let top = tempfile::tempdir().unwrap();
        let (root, outside) = (top.path().join("root"), top.path().join("outside"));
        for folder in
            [&outside, &root.join("opt/intel"), &root.join("opt/other"), &root.join("usr")]
        {
            fs::create_dir_all(folder).unwrap();
        }
        for folder in [&outside, &root.join("opt/intel")] {
            fs::write(folder.join("libq.so.1"), "Intel's").unwrap();
        }
        symlink(&outside, root.join("lib")).unwrap();
        symlink("../../outside", root.join("usr/lib64")).unwrap();
        let path = format!("/opt/intel:/opt/other:/../outside:{}", outside.display());
        link(&File::open(&root).unwrap(), &["libq.so.1".into()], path.as_ref()).unwrap();

        for folder in ["opt/intel", "usr/lib"] {
            let target = root.join(folder).join("libq.so.1").read_link().unwrap();
            assert_eq!(target, Path::new("/run/nsgx/lib/libq.so.1"));
        }
        assert_eq!(fs::read_dir(root.join("opt/other")).unwrap().count(), 0);
        assert_eq!(fs::read_to_string(outside.join("libq.so.1")).unwrap(), "Intel's");
    }
}
