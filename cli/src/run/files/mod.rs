//! The guest's view of the host's files: one virtio-fs device, whose root is the host's, with
//! every request checked against [`Rules`] on the host.

mod device;
mod host;
mod layout;
mod locks;
mod nodes;
mod numbers;
mod open;
mod options;
mod owners;
mod plan;
mod rules;
#[cfg(test)]
mod tests;
mod tree;
mod view;
mod waiting;

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Result, anyhow};
use device::{Device, QUEUE_SIZE, TIMER_EVENT};
use nix::sys::resource::{Resource, getrlimit};
pub use options::Options;
pub use plan::plan;
pub use rules::{Access, Rules};
use tree::Tree;
use vhost_user_backend::VhostUserDaemon;
use view::View;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;

use crate::state::RunFolder;

/// The name of the device's socket in the run's folder.
const SOCKET: &str = "files.sock";
/// Descriptors that the guest's open files may not use up.
const SPARE_FDS: u64 = 256;

/// QEMU's arguments for the device.
pub fn qemu_args() -> Vec<String> {
    // The socket's full path could be too long for its address.
    let socket = format!("socket,id=files,path={SOCKET}");
    let tag = nsgx_link::FILES_TAG;
    let device = format!(
        "vhost-user-fs-pci,chardev=files,tag={tag},queue-size={QUEUE_SIZE},iommu_platform=on"
    );
    vec!["-chardev".into(), socket, "-device".into(), device]
}

/// Serves one connection from QEMU, in the background.
pub fn serve(rules: Rules, folder: &RunFolder) -> Result<()> {
    // The folder's own path could be too long for a socket's address.
    let socket = format!("/proc/self/fd/{}/{SOCKET}", folder.handle.as_raw_fd());
    let mut listener = UnixListener::bind(socket)?.into();
    // Each file that the guest has open holds a descriptor. `Ports` has raised the limit.
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let tree = Tree::new(rules, (limit - SPARE_FDS.min(limit / 4)).try_into()?)?;

    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let device = Device::new(View::new(tree), memory.clone())?;
    let timer = device.timer();
    let daemon = VhostUserDaemon::new("files".into(), Arc::new(Mutex::new(device)), memory);
    let mut daemon = daemon.map_err(|error| anyhow!("{error}"))?;
    for handler in daemon.get_epoll_handlers() {
        handler.register_listener(timer, EventSet::IN, TIMER_EVENT.into())?;
    }
    // QEMU hangs up when it ends, and reports any other failure itself.
    thread::spawn(move || drop(daemon.start(&mut listener).and_then(|()| daemon.wait())));
    Ok(())
}
