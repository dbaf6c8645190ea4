//! The kernel's side of the set-up: its filesystems, modules and network.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::{MsFlags, mount};
use nix::sys::resource::{Resource, setrlimit};

use crate::sys::Interface;

/// What QEMU's user networking gives its guest.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);

/// Mounts a filesystem that needs no device, making the folder if need be.
pub fn mount_new(kind: &str, source: &str, at: impl AsRef<Path>, options: &str) -> Result<()> {
    let at = at.as_ref();
    fs::create_dir_all(at)
        .and_then(|()| Ok(mount(Some(source), at, Some(kind), MsFlags::empty(), Some(options))?))
        .with_context(|| format!("cannot mount {kind} on {} in the guest", at.display()))
}

pub fn mount_kernel_filesystems() -> Result<()> {
    mount_new("devtmpfs", "dev", "/dev", "")?;
    mount_new("devpts", "devpts", "/dev/pts", "mode=620,ptmxmode=666")?;
    mount_new("tmpfs", "shm", "/dev/shm", "mode=1777")?;
    mount_new("proc", "proc", "/proc", "")?;
    mount_new("sysfs", "sys", "/sys", "")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Loads the initrd's modules of one group. Their names sort in the order that they need.
pub fn load_modules(group: &str) -> Result<()> {
    let folder = fs::read_dir(Path::new("/modules").join(group))
        .with_context(|| format!("the initrd has no {group} module"))?;
    let mut paths: Vec<_> = folder.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        finit_module(File::open(&path)?, c"", ModuleInitFlags::empty())
            .with_context(|| format!("the {group} module did not load"))?;
    }
    Ok(())
}

pub fn load_sgx_driver(residents: &str) -> Result<()> {
    load_modules("nsgx")?;
    fs::write("/sys/module/nsgx/parameters/residents", residents)?;
    // There is no udev to do this. The provisioning device stays root's.
    Ok(fs::set_permissions("/dev/sgx_enclave", Permissions::from_mode(0o666))?)
}

pub fn start_network(has_card: bool) -> Result<()> {
    Interface::open("lo")?.bring_up()?;
    // The name is the one that the host's /etc/hosts is sure to resolve.
    nix::unistd::sethostname("localhost")?;
    if has_card {
        load_modules("virtio_net")?;
        let card = Interface::open("eth0")?;
        card.set_address(ADDRESS, NETMASK)?;
        card.bring_up()?;
        card.add_default_route(GATEWAY)?;
    }
    Ok(())
}

/// Linux sizes these limits for a small machine that has one end of each connection. Here it has
/// both ends of every published one.
pub fn allow_many_connections() -> Result<()> {
    // The program inherits it. Some close every descriptor up to the soft limit.
    setrlimit(Resource::RLIMIT_NOFILE, 1 << 16, 1 << 20)?;
    let tcp = Path::new("/proc/sys/net/ipv4");
    // At the last of these Linux drops closed sockets with their data. It becomes half the RAM.
    let pages = fs::read_to_string(tcp.join("tcp_mem"))?;
    let (thresholds, most) = pages.trim_end().rsplit_once('\t').context("tcp_mem is garbled")?;
    fs::write(tcp.join("tcp_mem"), format!("{thresholds} {}", 6 * most.parse::<u64>()?))?;
    // A closed socket keeps what it has not sent, however many and slow the clients are.
    fs::write(tcp.join("tcp_max_orphans"), "65536")?;
    fs::write(tcp.join("tcp_orphan_retries"), "100")?;
    Ok(())
}

/// How many processes Linux has killed for lack of memory.
pub fn oom_kills() -> u64 {
    let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

/// The driver's numbers, by name. Without the driver there are none.
pub fn driver_counters() -> BTreeMap<String, u64> {
    let files = fs::read_dir("/sys/kernel/nsgx").into_iter().flatten().flatten();
    files
        .filter_map(|file| {
            let value = fs::read_to_string(file.path()).ok()?.trim().parse().ok()?;
            Some((file.file_name().into_string().ok()?, value))
        })
        .collect()
}
