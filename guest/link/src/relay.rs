//! One end of the link: a single loop that moves every stream, and never waits for any one.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::dial::{Outcome, Target};
use crate::listen::Listener;
use crate::stream::{self, Step, Stream};
use crate::wire::{CHUNK, Frame, Inbox, Kind, Outbox, broken, widen};

/// Streams have the tokens below these.
const LISTENERS: Token = Token(usize::MAX - 2);
const PORT: Token = Token(usize::MAX - 1);
const WAKER: Token = Token(usize::MAX);
/// Above the standard streams.
const FIRST_CONNECTION: u64 = 4;
/// How many connections a port takes or makes before the rest get a turn.
const TURN: usize = 64;

pub(crate) fn token(stream: u64) -> Token {
    Token(usize::try_from(stream).expect("this is a 64-bit system"))
}

/// The host numbers the connections that it opens with even numbers, and the guest with odd ones.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Host,
    Guest,
}

enum Command {
    Send(Vec<u8>),
    SendLast(Vec<u8>),
}

struct Shared {
    commands: mpsc::Sender<Command>,
    waker: Waker,
    moved: AtomicU64,
}

/// Lets any thread send messages of type `M`. That never blocks. If the other end has gone, the
/// [`Relay`] reports it.
pub struct Link<M>(Arc<Shared>, PhantomData<fn(M)>);

impl<M> Clone for Link<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<M: Serialize> Link<M> {
    pub fn send(&self, message: M) {
        self.command(Command::Send, &message);
    }

    /// For when all that used our streams has ended: takes no more clients or data, and sends
    /// the message after the last byte that they left behind.
    pub fn send_last(&self, message: M) {
        self.command(Command::SendLast, &message);
    }

    fn command(&self, command: fn(Vec<u8>) -> Command, message: &M) {
        let bytes = postcard::to_stdvec(message).expect("messages are serialisable");
        let _ = self.0.commands.send(command(bytes));
        let _ = self.0.waker.wake();
    }

    /// How many bytes this end has passed on. It shows whether readers still read.
    pub fn moved(&self) -> u64 {
        self.0.moved.load(Ordering::Relaxed)
    }
}

/// The open streams, and those of them that may have something to do.
#[derive(Default)]
struct Streams {
    open: BTreeMap<u64, Stream>,
    queue: VecDeque<u64>,
    /// The connections among them, by the side that opened them.
    connections: [usize; 2],
}

impl Streams {
    fn insert(&mut self, id: u64, stream: Stream) {
        self.connections[usize::from(id % 2 == 1)] += usize::from(stream.port.is_some());
        self.open.insert(id, stream);
        self.wake(id);
    }

    /// Queues a stream, unless it has gone. Frames and events may still be on their way then.
    fn wake(&mut self, id: u64) -> Option<&mut Stream> {
        let stream = self.open.get_mut(&id)?;
        if !std::mem::replace(&mut stream.is_queued, true) {
            self.queue.push_back(id);
        }
        Some(stream)
    }

    fn remove(&mut self, id: u64) -> Option<Stream> {
        let stream = self.open.remove(&id)?;
        self.connections[usize::from(id % 2 == 1)] -= usize::from(stream.port.is_some());
        Some(stream)
    }

    fn ids(&self) -> Vec<u64> {
        self.open.keys().copied().collect()
    }
}

/// Streams move only while someone is in [`Relay::receive`] or [`Relay::finish`]. Dropping it
/// resets every connection that has not had all its data.
pub struct Relay {
    side: Side,
    poll: Poll,
    events: Events,
    shared: Arc<Shared>,
    commands: mpsc::Receiver<Command>,

    port: File,
    port_is_readable: bool,
    /// Whether we have asked to hear when the port takes more. Always asking would wake the
    /// guest after each write.
    port_is_full: bool,
    inbox: Inbox,
    outbox: Outbox,

    streams: Streams,
    listeners: Vec<Listener>,
    targets: BTreeMap<u16, Target>,
    max_connections: usize,
    next_id: u64,
    /// The other end's latest connection.
    latest_id: u64,
    moved: u64,

    /// See [`Link::send_last`].
    is_closing: bool,
    last_message: Option<Vec<u8>>,
    /// See [`Relay::finish`].
    is_alone: bool,
}

impl Relay {
    /// The guest's end must have written the greeting. Past `max_connections` opened by either
    /// side, that side's next are reset.
    pub fn new<M>(
        side: Side,
        port: OwnedFd,
        max_connections: usize,
    ) -> io::Result<(Self, Link<M>)> {
        let poll = Poll::new()?;
        set_nonblocking(&port)?;
        poll.registry().register(&mut SourceFd(&port.as_raw_fd()), PORT, Interest::READABLE)?;
        let (sender, commands) = mpsc::channel();
        let waker = Waker::new(poll.registry(), WAKER)?;
        let shared = Arc::new(Shared { commands: sender, waker, moved: AtomicU64::new(0) });
        let relay = Self {
            side,
            poll,
            events: Events::with_capacity(256),
            shared: shared.clone(),
            commands,
            port: port.into(),
            port_is_readable: true,
            port_is_full: false,
            inbox: Inbox::new(side == Side::Host),
            outbox: Outbox::new(side == Side::Guest),
            streams: Streams::default(),
            listeners: Vec::new(),
            targets: BTreeMap::new(),
            max_connections,
            next_id: FIRST_CONNECTION + side as u64,
            latest_id: FIRST_CONNECTION - 1,
            moved: 0,
            is_closing: false,
            last_message: None,
            is_alone: false,
        };
        Ok((relay, Link(shared, PhantomData)))
    }

    /// Sends a pipe or a terminal as a standard stream. It is closed if the other end's is.
    pub fn add_source(&mut self, id: u64, source: OwnedFd) -> io::Result<()> {
        self.add_pipe(id, Stream::source(id), source)
    }

    /// Writes a standard stream to a pipe or a terminal. Data that came before is dropped.
    pub fn add_sink(&mut self, id: u64, sink: OwnedFd) -> io::Result<()> {
        self.add_pipe(id, Stream::sink(id), sink)
    }

    fn add_pipe(&mut self, id: u64, mut stream: Stream, pipe: OwnedFd) -> io::Result<()> {
        set_nonblocking(&pipe)?;
        widen(&pipe);
        stream.attach(pipe, true, self.poll.registry())?;
        self.streams.insert(id, stream);
        Ok(())
    }

    /// Joins the clients of what [`crate::listen`] gave, or of a Unix socket, to the other end's target for `port`.
    pub fn add_listener(&mut self, listener: impl Into<OwnedFd>, port: u16) -> io::Result<()> {
        let listener = Listener::new(listener.into().into(), port)?;
        let socket = &mut SourceFd(&listener.socket.as_raw_fd());
        self.poll.registry().register(socket, LISTENERS, Interest::READABLE)?;
        self.listeners.push(listener);
        Ok(())
    }

    /// Lets the other end connect to a server. It can reach no other.
    pub fn add_target(&mut self, port: u16, target: Target) {
        self.targets.insert(port, target);
    }

    /// Whether the message of [`Link::send_last`] is on its way.
    pub fn has_said_all(&self) -> bool {
        self.is_closing && self.last_message.is_none()
    }

    /// Serves the streams until a message comes. The other end is not trusted: whatever breaks
    /// the protocol is an [`ErrorKind::InvalidData`].
    pub fn receive<M: DeserializeOwned>(&mut self) -> io::Result<M> {
        loop {
            if let Some(message) = self.take_frames()? {
                return postcard::from_bytes(&message).map_err(|_| broken("a malformed message"));
            }
            if self.outbox.is_flooded() {
                return Err(broken("requests without reading the answers"));
            }
            let is_busy = self.work()?;
            self.wait(is_busy || self.port_is_readable)?;
            if self.port_is_readable {
                self.port_is_readable = self.inbox.fill(&self.port)?;
            }
        }
    }

    /// For when the other end will send no more: passes on all that it did send, however slow
    /// the readers are, and resets the connections that it left open.
    pub fn finish(mut self) -> io::Result<()> {
        self.is_alone = true;
        self.listeners.clear();
        for id in self.streams.ids() {
            if !self.streams.wake(id).is_some_and(Stream::outlive_link) {
                self.reset(id);
            }
        }
        loop {
            let is_busy = self.work()?;
            if self.streams.open.is_empty() {
                break;
            }
            self.wait(is_busy)?;
        }
        // Our last message may be behind data that the other end has yet to read.
        for _ in 0..10 {
            if self.port_is_full {
                self.poll.poll(&mut self.events, Some(Duration::from_secs(1)))?;
                self.flush()?;
            }
        }
        Ok(())
    }

    /// Acts on the frames that have been read, up to the first message.
    fn take_frames(&mut self) -> io::Result<Option<Vec<u8>>> {
        while let Some(frame) = self.inbox.next()? {
            match frame {
                Frame::Message(message) => return Ok(Some(message)),
                Frame::Open(id, port) => self.open(id, port)?,
                Frame::Data(id, data) => {
                    if let Some(stream) = self.streams.wake(id) {
                        stream.take(data, &mut self.moved)?;
                    }
                }
                Frame::Credit(id, size) => {
                    self.streams.wake(id).into_iter().for_each(|stream| stream.add_credit(size));
                }
                Frame::End(id) => self.streams.wake(id).into_iter().for_each(Stream::take_end),
                Frame::Reset(id) => {
                    // As on a network, what the reader has room for arrives before the reset.
                    if let Some(stream) = self.streams.open.get_mut(&id) {
                        stream.write_pending(&mut self.moved);
                    }
                    self.reset(id);
                }
            }
        }
        Ok(None)
    }

    fn open(&mut self, id: u64, port: u32) -> io::Result<()> {
        if id <= self.latest_id || id % 2 == self.side as u64 || token(id) >= LISTENERS {
            return Err(broken("a connection with a wrong number"));
        }
        self.latest_id = id;
        let has_room = self.streams.connections[1 - self.side as usize] < self.max_connections;
        let port = u16::try_from(port).ok().filter(|_| has_room && !self.is_closing);
        match port.and_then(|port| Some((port, self.targets.get_mut(&port)?))) {
            Some((port, target)) => {
                target.waiting.insert(id);
                self.streams.insert(id, Stream::requested(id, port));
            }
            None => self.outbox.push(Kind::Reset, id, 0),
        }
        Ok(())
    }

    fn reset(&mut self, id: u64) {
        let Some(stream) = self.streams.remove(id) else { return };
        stream.reset();
        if let Some(target) = stream.port.and_then(|port| self.targets.get_mut(&port)) {
            target.waiting.remove(&id);
        }
    }

    /// Does a bounded share of what needs no waiting. Returns whether there is more.
    fn work(&mut self) -> io::Result<bool> {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Send(message) => self.outbox.push_message(&message),
                Command::SendLast(message) => self.close(message),
            }
        }
        let has_clients = self.accept() | self.dial();
        self.advance();
        self.shared.moved.store(self.moved, Ordering::Relaxed);
        if let Some(message) = self.last_message.take_if(|_| self.streams.open.is_empty()) {
            self.outbox.push_message(&message);
        }
        self.flush()?;
        let can_advance = self.is_alone || !self.outbox.is_full();
        Ok(has_clients || can_advance && !self.streams.queue.is_empty())
    }

    fn close(&mut self, last_message: Vec<u8>) {
        // A client may have sent its data and ended while it was in the backlog.
        self.listeners.iter_mut().for_each(|listener| listener.is_ready = true);
        while self.accept() {}
        self.listeners.clear();
        self.targets.values_mut().for_each(Target::stop_waiting);
        for id in self.streams.ids() {
            self.streams.wake(id).into_iter().for_each(Stream::outlive_program);
        }
        (self.is_closing, self.last_message) = (true, Some(last_message));
    }

    fn accept(&mut self) -> bool {
        for listener in &mut self.listeners {
            for _ in 0..TURN {
                if !listener.is_ready {
                    break;
                }
                let Some(client) = listener.accept() else { continue };
                let mut stream = Stream::accepted(self.next_id, listener.port);
                if self.streams.connections[self.side as usize] < self.max_connections
                    && stream.attach(client, true, self.poll.registry()).is_ok()
                {
                    self.outbox.push(Kind::Open, self.next_id, listener.port.into());
                    self.streams.insert(self.next_id, stream);
                    self.next_id += 2;
                }
            }
        }
        self.listeners.iter().any(|listener| listener.is_ready)
    }

    fn window(&self) -> usize {
        let window = stream::window(self.streams.open.len());
        if self.side == Side::Guest { window.min(stream::MAX_GUEST_WINDOW) } else { window }
    }

    fn dial(&mut self) -> bool {
        // However short of memory it is, Linux lets a server queue half the window that it was
        // offered. For a crowd, that would be more than a guest has.
        let window = self.window();
        let buffer = (self.side == Side::Guest && window < CHUNK).then_some(window);
        let mut has_more = false;
        for target in self.targets.values_mut() {
            for (id, outcome) in std::iter::from_fn(|| target.dial(buffer)).take(TURN) {
                let Some(stream) = self.streams.wake(id) else { continue };
                let (socket, is_connected) = match outcome {
                    Outcome::Connected(socket) => (Some(socket), true),
                    Outcome::Failed(socket, error) => {
                        stream.fail(&error);
                        (Some(socket), true)
                    }
                    Outcome::Connecting(socket) => (Some(socket), false),
                    Outcome::Refused => (None, false),
                };
                let poll = self.poll.registry();
                if socket.is_none_or(|s| stream.attach(s.into(), is_connected, poll).is_err()) {
                    self.streams.remove(id);
                    self.outbox.push(Kind::Reset, id, 0);
                }
            }
            has_more |= !target.waiting.is_empty() && target.paused_until.is_none();
        }
        has_more
    }

    /// Gives streams their turns until they are idle or there is a batch to send.
    fn advance(&mut self) {
        let window = self.window();
        // Closing a socket that has unread data would reset it, so with nobody to send that to,
        // it is still read.
        let mut bin = Outbox::default();
        let out = if self.is_alone { &mut bin } else { &mut self.outbox };
        while !out.is_full()
            && let Some(id) = self.streams.queue.pop_front()
        {
            let Some(stream) = self.streams.open.get_mut(&id) else { continue };
            stream.is_queued = false;
            match stream.advance(out, window, &mut self.moved) {
                Step::Again => drop(self.streams.wake(id)),
                Step::Idle if !(self.is_alone && stream.has_delivered()) => {}
                Step::Idle | Step::Done => drop(self.streams.remove(id)),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.inbox.awaits_greeting() {
            return Ok(());
        }
        self.outbox.flush(&self.port);
        if self.port_is_full == self.outbox.is_empty() {
            self.port_is_full = !self.port_is_full;
            let mut interest = Interest::READABLE;
            if self.port_is_full {
                interest |= Interest::WRITABLE;
            }
            let port = &mut SourceFd(&self.port.as_raw_fd());
            self.poll.registry().reregister(port, PORT, interest)?;
        }
        Ok(())
    }

    fn wait(&mut self, is_busy: bool) -> io::Result<()> {
        let pause = self.targets.values().filter_map(|target| target.paused_until).min();
        let timeout = match is_busy {
            true => Some(Duration::ZERO),
            false => pause.map(|until| until.saturating_duration_since(Instant::now())),
        };
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        for event in &self.events {
            match event.token() {
                WAKER => {}
                PORT => self.port_is_readable |= event.is_readable() || event.is_read_closed(),
                LISTENERS => self.listeners.iter_mut().for_each(|each| each.is_ready = true),
                Token(id) => {
                    if let Some(stream) = self.streams.wake(id as u64) {
                        stream.notice(event);
                    }
                }
            }
        }
        Ok(())
    }
}

fn set_nonblocking(file: &OwnedFd) -> io::Result<()> {
    Ok(fcntl(file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop)?)
}
