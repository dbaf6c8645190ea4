//! The guest's view of the host's files: one virtio-fs device, whose root is the host's, with
//! every request checked against [`Rules`] on the host.

mod options;
mod plan;
mod rules;
mod view;

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use options::Options;
pub use plan::plan;
pub use rules::{Access, Rules};
use vhost::vhost_user::message::VhostUserProtocolFeatures;
use vhost_user_backend::{VhostUserBackend, VhostUserDaemon};
use view::View;
use virtiofsd::passthrough::{Config, PassthroughFs};
use virtiofsd::vhost_user::VhostUserFsBackend;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use crate::state::RunFolder;

/// The name of the device's socket in the run's folder.
const SOCKET: &str = "files.sock";
/// Descriptors that the guest's files may not use up.
const SPARE_FDS: u64 = 256;

/// QEMU's arguments for the device.
pub fn qemu_args() -> Vec<String> {
    // The socket's full path could be too long for its address.
    let socket = format!("socket,id=files,path={SOCKET}");
    let tag = nsgx_link::FILES_TAG;
    let device = format!("vhost-user-fs-pci,chardev=files,tag={tag},iommu_platform=on");
    vec!["-chardev".into(), socket, "-device".into(), device]
}

/// Serves one connection from QEMU, in the background.
pub fn serve(rules: Rules, folder: &RunFolder) -> Result<()> {
    // The folder's own path could be too long for a socket's address.
    let socket = format!("/proc/self/fd/{}/{SOCKET}", folder.handle.as_raw_fd());
    let mut listener = UnixListener::bind(socket)?.into();
    // Each file that the guest knows of holds a descriptor.
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, limit, limit)?;
    let config = Config {
        entry_timeout: Duration::from_secs(1),
        attr_timeout: Duration::from_secs(1),
        guest_fd_limit: limit.saturating_sub(SPARE_FDS),
        ..Config::default()
    };

    let (report, ready) = mpsc::channel();
    thread::spawn(move || {
        let start = || {
            // The server clears the umask. Where a container forbids keeping that to its threads,
            // the files that nsgx makes from here on are all in its private folder.
            let _ = unshare(CloneFlags::CLONE_FS);
            let view = View::new(PassthroughFs::new(config)?, rules);
            let backend = Arc::new(Backend(VhostUserFsBackend::new(view)?));
            let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
            VhostUserDaemon::new("files".into(), backend, memory)
                .map_err(|error| anyhow!("{error}"))
        };
        match start() {
            Ok(mut daemon) => {
                let _ = report.send(Ok(()));
                // QEMU hangs up when it ends, and reports any other failure itself.
                let _ = daemon.start(&mut listener).and_then(|()| daemon.wait());
            }
            Err(error) => drop(report.send(Err(error))),
        }
    });
    ready.recv().context("the file server ended")?
}

type Inner = VhostUserFsBackend<View>;

/// virtiofsd's device, offering one more feature: an SNP guest insists on it, and without a
/// virtual IOMMU it changes nothing for the device.
struct Backend(Inner);

const VIRTIO_F_ACCESS_PLATFORM: u64 = 1 << 33;

impl VhostUserBackend for Backend {
    type Bitmap = <Inner as VhostUserBackend>::Bitmap;
    type Vring = <Inner as VhostUserBackend>::Vring;

    fn features(&self) -> u64 {
        self.0.features() | VIRTIO_F_ACCESS_PLATFORM
    }

    fn num_queues(&self) -> usize {
        self.0.num_queues()
    }

    fn max_queue_size(&self) -> usize {
        self.0.max_queue_size()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        self.0.protocol_features()
    }

    fn reset_device(&self) {
        self.0.reset_device();
    }

    fn set_event_idx(&self, enabled: bool) {
        self.0.set_event_idx(enabled);
    }

    fn update_memory(
        &self,
        memory: GuestMemoryAtomic<GuestMemoryMmap<Self::Bitmap>>,
    ) -> io::Result<()> {
        self.0.update_memory(memory)
    }

    fn set_backend_req_fd(&self, channel: vhost::vhost_user::Backend) {
        self.0.set_backend_req_fd(channel);
    }

    fn handle_event(
        &self,
        event: u16,
        set: vmm_sys_util::epoll::EventSet,
        vrings: &[Self::Vring],
        thread: usize,
    ) -> io::Result<()> {
        self.0.handle_event(event, set, vrings, thread)
    }
}
