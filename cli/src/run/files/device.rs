//! The virtio-fs device. virtiofsd's own has no locks and answers each request before the next, so
//! this one keeps the requests for locks, and hands the rest to virtiofsd's server.

use std::io::{Error, Result, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nsgx_link::view::Chore;
use vhost::vhost_user::Backend;
use vhost::vhost_user::message::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VhostUserBackendMut, VringMutex, VringT};
use virtio_queue::{DescriptorChain, QueueT};
use virtiofsd::descriptor_utils::{Reader, Writer};
use virtiofsd::fuse::{InHeader, IoctlIn, LkIn, Opcode, OutHeader, ROOT_ID};
use virtiofsd::server::Server;
use vm_memory::{ByteValued, GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::timerfd::TimerFd;

use super::host;
use super::view::View;
use super::waiting::{MAX_BLOCKED, Waiting};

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

struct Request {
    vring: Vring,
    chain: DescriptorChain<Arc<Memory>>,
    unique: u64,
}

impl Request {
    fn writer(&self) -> Result<Writer<'_>> {
        Writer::new(self.chain.memory(), self.chain.clone()).map_err(Error::other)
    }

    fn reply(self, result: Result<Vec<u8>>) -> Result<()> {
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

pub struct Device {
    view: View,
    server: Server<View>,
    waiting: Waiting<Request>,
    memory: GuestMemoryAtomic<Memory>,
    timer: TimerFd,
    is_ticking: bool,
    /// Never used, but QEMU wants it to stay open.
    channel: Option<Backend>,
}

impl Device {
    pub fn new(view: View, memory: GuestMemoryAtomic<Memory>) -> Result<Self> {
        let (server, waiting, timer) = (Server::new(view.clone()), Waiting::new(), TimerFd::new()?);
        Ok(Self { view, server, waiting, memory, timer, is_ticking: false, channel: None })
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
                self.serve(Request { vring: vring.clone(), chain, unique: 0 })?;
                self.send_replies()?;
            }
            if !vring.enable_notification().map_err(Error::other)? {
                return Ok(());
            }
        }
    }

    fn serve(&mut self, mut request: Request) -> Result<()> {
        let chain = request.chain.clone();
        let whole = Reader::new(chain.memory(), chain.clone()).map_err(Error::other)?;
        let mut body = whole.clone();
        let header: InHeader = body.read_obj()?;
        request.unique = header.unique;
        let opcode = Opcode::try_from(header.opcode).ok();
        match opcode {
            Some(Opcode::Getlk) => {
                let found = self.view.tree().test_lock(&body.read_obj()?);
                request.reply(found.map(|lock| lock.as_slice().to_vec()))?;
            }
            Some(Opcode::Setlk | Opcode::Setlkw) => {
                let lock: LkIn = body.read_obj()?;
                let waiter = matches!(opcode, Some(Opcode::Setlkw)).then_some(header.pid);
                self.waiting.set_lock(&mut self.view.tree(), request, lock, waiter);
            }
            Some(Opcode::Ioctl)
                if header.nodeid == ROOT_ID && body.read_obj::<IoctlIn>()?.cmd == Chore::IOCTL =>
            {
                self.waiting.agent_returns(request, body.read_obj::<u64>()? != 0);
            }
            _ => {
                let size = self.server.handle_message(whole, request.writer()?, None::<&mut ()>);
                request.finish(size.map_err(Error::other)?)?;
            }
        }
        if matches!(opcode, Some(Opcode::Setlk | Opcode::Setlkw | Opcode::Flush | Opcode::Release))
        {
            self.waiting.retry(&mut self.view.tree());
        }
        Ok(())
    }

    fn send_replies(&mut self) -> Result<()> {
        self.waiting.advance();
        self.waiting.replies.drain(..).try_for_each(|(request, result)| request.reply(result))
    }

    fn handle(&mut self, event: u16, vrings: &[Vring]) -> Result<()> {
        match vrings.get(usize::from(event)) {
            Some(vring) => self.serve_queue(vring)?,
            None => {
                self.timer.clear()?;
                self.is_ticking = false;
                self.waiting.retry(&mut self.view.tree());
                self.send_replies()?;
            }
        }
        if self.waiting.has_blocked() && !std::mem::replace(&mut self.is_ticking, true) {
            self.timer.reset(RETRY_INTERVAL, None)?;
        }
        Ok(())
    }
}

impl VhostUserBackendMut for Device {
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
