//! An OCI image as the root, with what a container runtime would add to it.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use anyhow::{Context, Result};
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nsgx_link::view::{Kind, Mount, View};

use super::{HOST, ROOT, bind, under};
use crate::system::{NAME_SERVER, load_modules, mount_new};
use crate::{libraries, service};

pub struct Volume<'a> {
    source: OwnedFd,
    path: &'a Path,
    writable: bool,
}

pub fn mount() -> Result<()> {
    load_modules("overlay")?;
    mount_new("virtiofs", nsgx_link::IMAGE_TAG, "/image", "")?;
    mount_new("tmpfs", "tmpfs", "/layer", "")?;
    fs::create_dir("/layer/upper").and_then(|()| fs::create_dir("/layer/work"))?;
    // The overlay's root has the upper folder's owner and mode.
    let top = fs::metadata("/image")?;
    chown("/layer/upper", Some(top.uid()), Some(top.gid()))?;
    fs::set_permissions("/layer/upper", top.permissions())?;
    // Without redirect_dir, a folder of the image can't be renamed.
    let options = "lowerdir=/image,upperdir=/layer/upper,workdir=/layer/work,redirect_dir=on";
    mount_new("overlay", "overlay", ROOT, options)
}

/// Call this while the initrd is the root.
pub fn open_volumes(mounts: &[Mount]) -> Result<Vec<Volume<'_>>> {
    let mut volumes = Vec::new();
    for mount in mounts {
        if let &Kind::Volume { ref source, writable } = &mount.kind {
            let source =
                open(&under(HOST, source), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
                    .with_context(|| format!("cannot find {} in the guest", source.display()))?;
            volumes.push(Volume { source, path: mount.path.as_ref(), writable });
        }
    }
    Ok(volumes)
}

/// Call this once the image is the root.
pub fn furnish(view: &View, net: bool, volumes: Vec<Volume>) -> Result<()> {
    let name_server = if net { format!("nameserver {NAME_SERVER}\n") } else { String::new() };
    let hosts = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
    for (name, text) in
        [("hosts", hosts), ("hostname", "localhost\n"), ("resolv.conf", &name_server)]
    {
        let path = Path::new("/etc").join(name);
        // It may be a link.
        let _ = fs::remove_file(&path);
        (fs::create_dir_all("/etc").and_then(|()| fs::write(&path, text)))
            .with_context(|| format!("cannot write {} in the image", path.display()))?;
    }
    // As in Docker, any user may listen on a low port, and ping.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647")?;
    for Volume { source, path, writable } in volumes {
        bind(format!("/proc/self/fd/{}", source.as_raw_fd()).as_ref(), path, writable)
            .with_context(|| format!("cannot mount {} in the guest", path.display()))?;
    }
    // Ours, whatever volume is around them.
    for path in [service::FOLDER, libraries::FOLDER] {
        mount_new("tmpfs", "tmpfs", path, "mode=755")?;
    }
    // Intel's clients look under /var/run, which not every image has as a link to /run.
    let (ours, intels) = (Path::new(service::FOLDER), Path::new(service::INTELS_FOLDER));
    if intels.canonicalize().ok() != Some(ours.canonicalize()?) {
        bind(ours, intels, true).with_context(|| format!("cannot mount {}", intels.display()))?;
    }
    // If this fails, so does entering it, which says why.
    let _ = fs::create_dir_all(&view.dir);
    Ok(())
}
