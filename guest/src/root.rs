//! Builds the program's root: memory, with the host's shared paths laid over it.

use std::fs::{self, File};
use std::os::unix::fs::{chown, chroot, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nsgx_link::Job;
use nsgx_link::view::Mount;

use crate::system::{NAME_SERVER, mount_new};

const HOST: &str = "/host";
const ROOT: &str = "/new-root";

pub fn enter(job: &Job) -> Result<()> {
    mount_new("virtiofs", nsgx_link::FILES_TAG, HOST, "")?;
    mount_new("tmpfs", "root", ROOT, "mode=755")?;
    let mut mounts = job.view.mounts.iter().peekable();
    match mounts.next_if(|mount| mount.path == "/") {
        Some(everything) => share(everything)?,
        None => {
            mount_new("tmpfs", "tmp", under(ROOT, "/tmp"), "mode=1777")?;
            mount_new("tmpfs", "tmp", under(ROOT, "/var/tmp"), "mode=1777")?;
            make_home(job);
        }
    }
    mount_new("tmpfs", "run", under(ROOT, "/run"), "mode=755")?;
    for path in ["/dev", "/proc", "/sys"] {
        fs::create_dir_all(under(ROOT, path))?;
        remount(Some(Path::new(path)), &under(ROOT, path), MsFlags::MS_MOVE)?;
    }
    mounts.try_for_each(share)?;

    std::env::set_current_dir(ROOT)?;
    remount(Some(Path::new(".")), Path::new("/"), MsFlags::MS_MOVE)?;
    chroot(".")?;
    std::env::set_current_dir("/")?;

    for (path, target) in &job.view.symlinks {
        let path = Path::new(path);
        if path.symlink_metadata().is_err() {
            make_parent(path)
                .and_then(|()| symlink(target, path))
                .with_context(|| format!("cannot make the link {} in the guest", path.display()))?;
        }
    }
    if job.net
        && let Err(error) = set_name_server()
    {
        eprintln!("nsgx-guest: names will not resolve: {error:#}");
    }
    Ok(())
}

fn under(top: &str, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    Path::new(top).join(path.strip_prefix("/").unwrap_or(path))
}

fn make_parent(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn remount(from: Option<&Path>, to: &Path, flags: MsFlags) -> nix::Result<()> {
    mount(from, to, None::<&str>, flags, None::<&str>)
}

/// An empty home in memory. It is made before any host path is there, so it never touches one.
fn make_home(job: &Job) {
    let Some((_, home)) = job.env.iter().find(|(name, _)| name == "HOME") else { return };
    let is_link = job.view.symlinks.iter().any(|(link, _)| Path::new(home).starts_with(link));
    let path = under(ROOT, home);
    if !is_link && !path.exists() && fs::create_dir_all(&path).is_ok() {
        // A program without a usable home still runs.
        let _ = chown(&path, Some(job.view.uid), Some(job.view.gid));
    }
}

/// The host enforces read-only access. Saying so here too makes `access` and `statfs` agree.
fn share(shared: &Mount) -> Result<()> {
    let (from, to) = (under(HOST, &shared.path), under(ROOT, &shared.path));
    let bind = || -> Result<()> {
        if from.metadata()?.is_dir() {
            fs::create_dir_all(&to)?;
        } else if !to.exists() {
            make_parent(&to)?;
            File::create_new(&to)?;
        }
        remount(Some(&from), &to, MsFlags::MS_BIND)?;
        if !shared.writable {
            remount(None, &to, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY)?;
        }
        Ok(())
    };
    bind().with_context(|| format!("cannot mount {} in the guest", shared.path.display()))
}

/// The host's own name server may be on its loopback, so QEMU's relay takes its place.
fn set_name_server() -> Result<()> {
    let (ours, standard) = (Path::new("/run/resolv.conf"), Path::new("/etc/resolv.conf"));
    let text = format!("nameserver {NAME_SERVER}\n");
    if standard.exists() {
        fs::write(ours, text)?;
        return Ok(remount(Some(ours), standard, MsFlags::MS_BIND)?);
    }
    // A resolver service makes it a link into /run.
    let target = Path::new("/etc").join(standard.read_link()?);
    make_parent(&target)?;
    Ok(fs::write(target, text)?)
}
