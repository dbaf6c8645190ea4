//! The guest's view of the host's files: one virtio-fs device, whose root is the host's, with
//! every request checked against [`Rules`] on the host. An OCI image is a second device.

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
mod shares;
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
use device::{Device, QUEUE_SIZE, Service, TIMER_EVENT};
use nix::sys::resource::{Resource, getrlimit};
use nsgx_link::{FILES_TAG, IMAGE_TAG};
pub use open::Listing;
pub use options::{Options, numeric_user};
pub use plan::{plan, plan_volumes};
pub use rules::{Access, Rules};
use shares::Shares;
use tree::Tree;
use vhost_user_backend::VhostUserDaemon;
use view::View;
use virtiofsd::server::Server;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;

use crate::state::RunFolder;

/// Descriptors that the guest's open files may not use up.
const SPARE_FDS: u64 = 256;

pub fn qemu_args() -> [String; 4] {
    device_args(FILES_TAG)
}

pub fn image_qemu_args() -> [String; 4] {
    device_args(IMAGE_TAG)
}

fn device_args(tag: &str) -> [String; 4] {
    // The socket is in the run's folder, whose path could be too long for its address.
    let socket = format!("socket,id={tag},path={tag}.sock");
    let device = format!(
        "vhost-user-fs-pci,chardev={tag},tag={tag},queue-size={QUEUE_SIZE},iommu_platform=on"
    );
    ["-chardev".into(), socket, "-device".into(), device]
}

pub fn serve(rules: Rules, folder: &RunFolder) -> Result<()> {
    // Each file that the guest has open holds a descriptor. `Ports` has raised the limit.
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let tree = Tree::new(rules, (limit - SPARE_FDS.min(limit / 4)).try_into()?)?;
    start(Shares::new(View::new(tree)), FILES_TAG, folder)
}

pub fn serve_image(tree: crate::oci::Tree, folder: &RunFolder) -> Result<()> {
    start(Server::new(tree), IMAGE_TAG, folder)
}

/// Serves one connection from QEMU, in the background.
fn start(service: impl Service, tag: &str, folder: &RunFolder) -> Result<()> {
    let socket = format!("/proc/self/fd/{}/{tag}.sock", folder.handle.as_raw_fd());
    let mut listener = UnixListener::bind(socket)?.into();
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let device = Device::new(service, memory.clone())?;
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
