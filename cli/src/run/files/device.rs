//! The virtio-fs device. virtiofsd's own answers each request before the next, which won't do for
//! locks. This one lets its [`Service`] keep a request.

use std::io::{Error, Result, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use vhost::vhost_user::Backend;
use vhost::vhost_user::message::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VhostUserBackendMut, VringMutex, VringT};
use virtio_queue::{DescriptorChain, QueueT};
use virtiofsd::descriptor_utils::{Reader, Writer};
use virtiofsd::filesystem::FileSystem;
use virtiofsd::fuse::OutHeader;
use virtiofsd::server::Server;
use vm_memory::{ByteValued, GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::timerfd::TimerFd;

use super::host;
use super::waiting::MAX_BLOCKED;

pub const QUEUE_SIZE: usize = 2 * MAX_BLOCKED;
/// One for requests to forget nodes, and one for all others.
const QUEUES: u16 = 2;
/// The events up to this one are the queues' and the daemon's own.
pub const TIMER_EVENT: u16 = QUEUES + 1;
/// How often a lock that is held outside the VM is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

const VIRTIO_RING_F_INDIRECT_DESC: u64 = 1 << 28;
const VIRTIO_RING_F_EVENT_IDX: u64 = 1 << 29;
const VIRTIO_F_VERSION_1: u64 = 1 << 32;
/// An SNP guest insists on it, and without a virtual IOMMU it changes nothing for the device.
const VIRTIO_F_ACCESS_PLATFORM: u64 = 1 << 33;

type Memory = GuestMemoryMmap<BitmapMmapRegion>;
type Vring = VringMutex<GuestMemoryAtomic<Memory>>;

#[derive(Clone)]
pub struct Request {
    vring: Vring,
    chain: DescriptorChain<Arc<Memory>>,
    pub unique: u64,
}

impl Request {
    pub fn reader(&self) -> Result<Reader<'_>> {
        Reader::new(self.chain.memory(), self.chain.clone()).map_err(Error::other)
    }

    fn writer(&self) -> Result<Writer<'_>> {
        Writer::new(self.chain.memory(), self.chain.clone()).map_err(Error::other)
    }

    pub fn reply(self, result: Result<Vec<u8>>) -> Result<()> {
        let error = result.as_ref().err().map_or(0, |error| -(host::errno(error) as i32));
        let body = result.unwrap_or_default();
        let size = size_of::<OutHeader>() + body.len();
        let len = size.try_into().map_err(Error::other)?;
        let header = OutHeader { len, error, unique: self.unique };
        self.writer()?.write_all(&[header.as_slice(), &body].concat())?;
        self.finish(size)
    }

    fn finish(self, size: usize) -> Result<()> {
        let size = size.try_into().map_err(Error::other)?;
        self.vring.add_used(self.chain.head_index(), size).map_err(Error::other)?;
        if self.vring.needs_notification().map_err(Error::other)? {
            self.vring.signal_used_queue()?;
        }
        Ok(())
    }
}

/// What is behind a device.
pub trait Service: Send + Sync + 'static {
    fn serve(&mut self, request: Request) -> Result<()>;

    /// Whether it has kept requests that only time can settle.
    fn is_waiting(&self) -> bool {
        false
    }

    /// Called now and then while it is waiting.
    fn retry(&mut self) -> Result<()> {
        Ok(())
    }
}

impl<F: FileSystem + Send + Sync + 'static> Service for Server<F> {
    fn serve(&mut self, request: Request) -> Result<()> {
        let size = self.handle_message(request.reader()?, request.writer()?, None::<&mut ()>);
        request.finish(size.map_err(Error::other)?)
    }
}

pub struct Device<S> {
    service: S,
    memory: GuestMemoryAtomic<Memory>,
    timer: TimerFd,
    is_ticking: bool,
    /// Never used, but QEMU wants it to stay open.
    channel: Option<Backend>,
}

impl<S: Service> Device<S> {
    pub fn new(service: S, memory: GuestMemoryAtomic<Memory>) -> Result<Self> {
        Ok(Self { service, memory, timer: TimerFd::new()?, is_ticking: false, channel: None })
    }

    pub fn timer(&self) -> RawFd {
        self.timer.as_raw_fd()
    }

    fn serve_queue(&mut self, vring: &Vring) -> Result<()> {
        let memory = self.memory.memory().into_inner();
        let next = || vring.get_mut().get_queue_mut().pop_descriptor_chain(memory.clone());
        loop {
            vring.disable_notification().map_err(Error::other)?;
            while let Some(chain) = next() {
                self.service.serve(Request { vring: vring.clone(), chain, unique: 0 })?;
            }
            if !vring.enable_notification().map_err(Error::other)? {
                return Ok(());
            }
        }
    }

    fn handle(&mut self, event: u16, vrings: &[Vring]) -> Result<()> {
        match vrings.get(usize::from(event)) {
            Some(vring) => self.serve_queue(vring)?,
            None => {
                self.timer.clear()?;
                self.is_ticking = false;
                self.service.retry()?;
            }
        }
        if self.service.is_waiting() && !std::mem::replace(&mut self.is_ticking, true) {
            self.timer.reset(RETRY_INTERVAL, None)?;
        }
        Ok(())
    }
}

impl<S: Service> VhostUserBackendMut for Device<S> {
    type Bitmap = BitmapMmapRegion;
    type Vring = Vring;

    fn num_queues(&self) -> usize {
        QUEUES.into()
    }

    fn max_queue_size(&self) -> usize {
        QUEUE_SIZE
    }

    fn features(&self) -> u64 {
        VIRTIO_RING_F_INDIRECT_DESC
            | VIRTIO_RING_F_EVENT_IDX
            | VIRTIO_F_VERSION_1
            | VIRTIO_F_ACCESS_PLATFORM
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits()
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::MQ
            | VhostUserProtocolFeatures::BACKEND_REQ
            | VhostUserProtocolFeatures::REPLY_ACK
            | VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS
    }

    /// The queues know it themselves.
    fn set_event_idx(&mut self, _: bool) {}

    fn update_memory(&mut self, memory: GuestMemoryAtomic<Memory>) -> Result<()> {
        self.memory = memory;
        Ok(())
    }

    fn set_backend_req_fd(&mut self, channel: Backend) {
        self.channel = Some(channel);
    }

    /// An error ends the server. Only a guest that breaks the protocol causes one.
    fn handle_event(&mut self, event: u16, _: EventSet, vrings: &[Vring], _: usize) -> Result<()> {
        self.handle(event, vrings).inspect_err(|error| {
            crate::run::tell(&format!("the guest gets no more files after a bad request: {error}"));
        })
    }
}
