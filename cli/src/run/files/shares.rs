//! Serves the host's files: keeps the requests for locks, and hands the rest to virtiofsd's server.

use std::io::Result;

use nsgx_link::view::Chore;
use virtiofsd::fuse::{InHeader, IoctlIn, LkIn, Opcode, ROOT_ID};
use virtiofsd::server::Server;
use vm_memory::ByteValued;

use super::device::{Request, Service};
use super::view::View;
use super::waiting::Waiting;

pub struct Shares {
    view: View,
    server: Server<View>,
    waiting: Waiting<Request>,
}

impl Shares {
    pub fn new(view: View) -> Self {
        Self { server: Server::new(view.clone()), view, waiting: Waiting::new() }
    }

    fn send_replies(&mut self) -> Result<()> {
        self.waiting.advance();
        self.waiting.replies.drain(..).try_for_each(|(request, result)| request.reply(result))
    }
}

impl Service for Shares {
    fn serve(&mut self, mut request: Request) -> Result<()> {
        let whole = request.clone();
        let mut body = whole.reader()?;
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
            _ => self.server.serve(request)?,
        }
        if matches!(opcode, Some(Opcode::Setlk | Opcode::Setlkw | Opcode::Flush | Opcode::Release))
        {
            self.waiting.retry(&mut self.view.tree());
        }
        self.send_replies()
    }

    fn is_waiting(&self) -> bool {
        self.waiting.has_blocked()
    }

    fn retry(&mut self) -> Result<()> {
        self.waiting.retry(&mut self.view.tree());
        self.send_replies()
    }
}
