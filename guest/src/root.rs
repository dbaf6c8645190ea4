//! Builds the program's root: memory or an image, with the host's shared paths laid over it.

mod chores;
mod image;

use std::fs::{self, File};
use std::os::unix::fs::{chroot, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, umask};
use nsgx_link::Job;
use nsgx_link::view::{Kind, Mount, View};

use crate::system::{NAME_SERVER, mount_new};

const HOST: &str = "/host";
const ROOT: &str = "/new-root";

/// From here on the user's umask holds, for the program to inherit. Returns whether it is an image.
pub fn enter(job: &Job) -> Result<bool> {
    mount_new("virtiofs", nsgx_link::FILES_TAG, HOST, "")?;
    chores::start(File::open(HOST)?);
    let (root, others) = job.view.mounts.split_first().context("the job has no root")?;
    add(root, &job.view)?;
    for path in ["/dev", "/proc", "/sys"] {
        fs::create_dir_all(under(ROOT, path))?;
        remount(Some(Path::new(path)), &under(ROOT, path), MsFlags::MS_MOVE)?;
    }
    others.iter().try_for_each(|mount| add(mount, &job.view))?;
    let volumes = image::open_volumes(others)?;

    std::env::set_current_dir(ROOT)?;
    remount(Some(Path::new(".")), Path::new("/"), MsFlags::MS_MOVE)?;
    chroot(".")?;
    std::env::set_current_dir("/")?;

    let is_image = root.kind == Kind::Image;
    if is_image {
        image::furnish(&job.view, job.net, volumes)?;
    }
    for (path, target) in &job.view.symlinks {
        let path = Path::new(path);
        if path.symlink_metadata().is_err() {
            make_parent(path)
                .and_then(|()| symlink(target, path))
                .with_context(|| format!("cannot make the link {} in the guest", path.display()))?;
        }
    }
    if job.net
        && !is_image
        && let Err(error) = set_name_server()
    {
        eprintln!("nsgx-guest: names will not resolve: {error:#}");
    }
    // Every user must get into it, whatever the umask.
    fs::create_dir_all(crate::service::FOLDER)?;
    for frame in job.view.mounts.iter().filter(|mount| mount.kind == Kind::Frame) {
        make_read_only(frame.path.as_ref())?;
    }
    umask(Mode::from_bits_truncate(job.view.umask));
    Ok(is_image)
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

fn make_read_only(path: &Path) -> nix::Result<()> {
    remount(None, path, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY)
}

fn add(mount: &Mount, view: &View) -> Result<()> {
    let options = match mount.kind {
        Kind::Host { writable } => {
            let path = Path::new(&mount.path);
            return bind(&under(HOST, path), &under(ROOT, path), writable)
                .with_context(|| format!("cannot mount {} in the guest", path.display()));
        }
        Kind::Image => return image::mount(),
        // Its path may pass through the image's links, so it waits until the image is the root.
        Kind::Volume { .. } => return Ok(()),
        Kind::Scratch { mode } => format!("mode={mode:o}"),
        Kind::Home => format!("mode=755,uid={},gid={}", view.uid, view.gid),
        Kind::Frame => "mode=755".into(),
    };
    mount_new("tmpfs", "tmpfs", under(ROOT, &mount.path), &options)
}

/// The host enforces read-only access. Saying so here too makes `access` and `statfs` agree.
fn bind(from: &Path, to: &Path, writable: bool) -> Result<()> {
    if from.metadata()?.is_dir() {
        fs::create_dir_all(to)?;
    } else if !to.exists() {
        make_parent(to)?;
        File::create(to)?;
    }
    remount(Some(from), to, MsFlags::MS_BIND)?;
    if !writable {
        make_read_only(to)?;
    }
    Ok(())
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
