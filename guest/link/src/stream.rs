//! One end of a stream: a TCP connection or a pipe, and what is on its way to and from it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry};
use socket2::{SockRef, Socket, TcpKeepalive};

use crate::relay::token;
use crate::wire::{CHUNK, Kind, Outbox, broken};

/// What a sender may send before it has heard from the receiver.
pub const MIN_WINDOW: usize = 4 << 10;
const MAX_WINDOW: usize = 1 << 20;
/// Half of what the guest's port can receive. Once that is full, each 4 KiB read costs a kick.
pub const MAX_GUEST_WINDOW: usize = 256 << 10;
const SHARED_WINDOW: usize = 4 << 20;
const PROBE_TIME: Duration = Duration::from_secs(15);

/// Each stream's window while there are this many. A window can't be taken back, so the streams
/// hold at most the sum of this over every count: under 72 MiB for 12,000.
pub fn window(streams: usize) -> usize {
    (SHARED_WINDOW / streams.max(1)).clamp(MIN_WINDOW, MAX_WINDOW)
}

/// Until all its data has been passed on, closing a connection resets it. So what was cut short
/// never looks whole, even if this process is killed. Accepted sockets inherit both options.
pub fn prepare(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_linger(Some(Duration::ZERO))
}

/// The direction from the other end to our file.
#[derive(Clone, Copy, PartialEq)]
enum Sink {
    Open,
    /// The other end has sent all, and some is still pending.
    Ending,
    Ended,
    /// Nobody is left to read it.
    Discarding,
}

pub enum Step {
    /// Nothing to do until an event or a frame comes.
    Idle,
    Again,
    Done,
}

pub struct Stream {
    id: u64,
    /// `None` while the connection is being made.
    file: Option<File>,
    /// The port that a connection was opened for. A pipe has none.
    pub port: Option<u16>,
    /// Whether it is in the relay's queue.
    pub is_queued: bool,
    readable: bool,
    writable: bool,
    failure: Option<ErrorKind>,

    source_ended: bool,
    /// How much we may send.
    credit: usize,

    sink: Sink,
    /// What the file has not taken yet.
    pending: VecDeque<u8>,
    /// How much the other end may send.
    allowed: usize,
    /// The other end gets more credit when `pending` and `allowed` have fallen to this.
    low_water: usize,
}

impl Stream {
    fn new(id: u64, port: Option<u16>) -> Self {
        Self {
            id,
            file: None,
            port,
            is_queued: false,
            readable: false,
            writable: false,
            failure: None,
            source_ended: false,
            credit: MIN_WINDOW,
            sink: Sink::Open,
            pending: VecDeque::new(),
            allowed: MIN_WINDOW,
            low_water: MIN_WINDOW,
        }
    }

    pub fn source(id: u64) -> Self {
        Self { sink: Sink::Ended, ..Self::new(id, None) }
    }

    pub fn sink(id: u64) -> Self {
        Self { source_ended: true, ..Self::new(id, None) }
    }

    /// A client of ours. Its request has often come already.
    pub fn accepted(id: u64, port: u16) -> Self {
        Self { readable: true, ..Self::new(id, Some(port)) }
    }

    /// A client of the other end's. A short request is not worth a frame of credit.
    pub fn requested(id: u64, port: u16) -> Self {
        Self { low_water: MIN_WINDOW / 2, ..Self::new(id, Some(port)) }
    }

    /// Takes a non-blocking file. One that is still connecting is not `writable`.
    pub fn attach(&mut self, file: OwnedFd, writable: bool, poll: &Registry) -> io::Result<()> {
        let interest = match self.port {
            Some(_) => Interest::READABLE | Interest::WRITABLE,
            None if self.source_ended => Interest::WRITABLE,
            None => Interest::READABLE,
        };
        poll.register(&mut SourceFd(&file.as_raw_fd()), token(self.id), interest)?;
        (self.file, self.writable) = (Some(file.into()), writable);
        Ok(())
    }

    fn socket(&self) -> Option<SockRef<'_>> {
        self.port.and(self.file.as_ref()).map(SockRef::from)
    }

    pub fn notice(&mut self, event: &Event) {
        self.readable |= event.is_readable() || event.is_read_closed();
        self.writable |= event.is_writable() || event.is_write_closed();
        if event.is_error()
            && let Some(Ok(Some(error))) = self.socket().map(|socket| socket.take_error())
        {
            self.fail(&error);
        }
    }

    /// Linux reports a reset once. After that, reading gives what came before it, and then what
    /// looks like a clean end.
    pub fn fail(&mut self, error: &io::Error) {
        self.failure.get_or_insert(error.kind());
        self.readable = true;
        self.discard();
    }

    /// Nobody reads it any more, and the other socket has been closed. Linux may drop such a
    /// socket without a word, so we ask now and then.
    pub fn outlive_program(&mut self) {
        self.discard();
        if let Some(socket) = self.socket() {
            let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE_TIME));
        }
    }

    fn discard(&mut self) {
        (self.sink, self.pending) = (Sink::Discarding, VecDeque::new());
    }

    pub fn add_credit(&mut self, size: usize) {
        self.credit = self.credit.saturating_add(size);
    }

    /// Takes data from the other end, and adds what the file took to `moved`.
    pub fn take(&mut self, mut data: &[u8], moved: &mut u64) -> io::Result<()> {
        self.allowed = (self.allowed.checked_sub(data.len()))
            .ok_or_else(|| broken("more data than the window allows"))?;
        if matches!(self.sink, Sink::Ending | Sink::Ended) {
            return Err(broken("data after a stream's end"));
        }
        if self.sink == Sink::Open && self.pending.is_empty() {
            data = &data[self.write(data, moved)..];
        }
        if self.sink == Sink::Open {
            self.pending.extend(data);
        }
        Ok(())
    }

    pub fn take_end(&mut self) {
        if self.sink == Sink::Open {
            self.sink = Sink::Ending;
        }
    }

    /// The other end has gone. Returns whether what it sent is worth passing on: a connection
    /// that it did not end must be reset.
    pub fn outlive_link(&mut self) -> bool {
        self.credit = usize::MAX;
        if self.port.is_none() {
            self.source_ended = true;
            self.take_end();
        }
        matches!(self.sink, Sink::Ending | Sink::Ended)
    }

    fn write(&mut self, data: &[u8], moved: &mut u64) -> usize {
        let mut done = 0;
        while let Some(mut file) = self.file.as_ref().filter(|_| self.writable && done < data.len())
        {
            match file.write(&data[done..]) {
                Ok(size) => done += size,
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.writable = false,
                Err(error) => {
                    self.fail(&error);
                    break;
                }
            }
        }
        *moved += done as u64;
        done
    }

    pub fn write_pending(&mut self, moved: &mut u64) {
        if self.writable && !self.pending.is_empty() {
            let mut pending = std::mem::take(&mut self.pending);
            while self.writable && self.failure.is_none() && !pending.is_empty() {
                let size = self.write(pending.as_slices().0, moved);
                pending.drain(..size);
            }
            // An empty one gives its memory back.
            if self.failure.is_none() && !pending.is_empty() {
                self.pending = pending;
            }
        }
        if self.sink == Sink::Ending && self.pending.is_empty() && self.writable {
            self.sink = Sink::Ended;
            if let Some(socket) = self.socket() {
                // These fail only after a reset, which has its own event.
                let _ = socket.set_linger(None).and_then(|()| socket.shutdown(Shutdown::Write));
            }
        }
    }

    fn read(&mut self, out: &mut Outbox) {
        let Some(file) = &self.file else { return };
        match out.push_data(self.id, file, self.credit.min(CHUNK)) {
            Ok(size @ 1..) => return self.credit -= size,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return self.readable = false,
            Err(error) if self.port.is_some() => self.fail(&error),
            // A terminal ends with an error.
            Ok(0) | Err(_) => {}
        }
        self.source_ended = true;
        // A broken pipe is a reset that came after a clean end.
        if matches!(self.failure, None | Some(ErrorKind::BrokenPipe)) {
            out.push(Kind::End, self.id, 0);
        }
    }

    fn can_read(&self) -> bool {
        self.readable && !self.source_ended && self.credit > 0
    }

    /// Does what can be done now, but reads at most once, so that streams take turns.
    pub fn advance(&mut self, out: &mut Outbox, window: usize, moved: &mut u64) -> Step {
        if self.file.is_none() {
            return Step::Idle;
        }
        self.write_pending(moved);
        let held = self.allowed + self.pending.len();
        if matches!(self.sink, Sink::Open | Sink::Discarding) && held <= self.low_water {
            self.low_water = window / 2;
            if window > held {
                self.allowed += window - held;
                out.push(Kind::Credit, self.id, window - held);
            }
        }
        if self.can_read() {
            self.read(out);
        }
        if self.can_read() {
            Step::Again
        } else if self.failure.is_some() {
            out.push(Kind::Reset, self.id, 0);
            self.reset();
            Step::Done
        } else if self.source_ended && matches!(self.sink, Sink::Ended | Sink::Discarding) {
            Step::Done
        } else {
            Step::Idle
        }
    }

    pub fn has_delivered(&self) -> bool {
        self.sink == Sink::Ended
    }

    /// Makes dropping it a reset, even if its end was passed on.
    pub fn reset(&self) {
        if let Some(socket) = self.socket() {
            let _ = socket.set_linger(Some(Duration::ZERO));
        }
    }
}
