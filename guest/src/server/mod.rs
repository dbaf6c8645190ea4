//! The loop of the quote services. No user can starve another: users take turns, one request
//! each, and when memory runs short the user who holds the most loses an idle connection.

mod peer;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use socket2::Socket;

/// What all connections may hold, in requests and responses. Each counts for a KiB besides.
const MEMORY: usize = 16 << 20;
const CONNECTION: usize = 1 << 10;
const STOP: Token = Token(usize::MAX);
const LISTENERS: Token = Token(usize::MAX - 1);
/// How many clients a listener takes between two requests.
const TURN: usize = 256;

/// Says what to do about the bytes of a request that have come so far from this client.
pub type Protocol = fn(&[u8], BorrowedFd) -> Reply;

pub enum Reply {
    /// The request has at least this many bytes.
    Needs(usize),
    Answer(Vec<u8>),
    /// Where the next request starts is unknown, so the connection closes after this.
    Last(Vec<u8>),
}

/// Those whose user can't be told count as one.
type UserId = Option<u32>;

struct Client {
    socket: Socket,
    protocol: Protocol,
    user: UserId,
    request: Vec<u8>,
    response: Vec<u8>,
    is_closing: bool,
    is_queued: bool,
    /// When it last had a turn.
    tick: u64,
}

impl Client {
    fn memory(&self) -> usize {
        CONNECTION + self.request.capacity() + self.response.capacity()
    }

    /// Answers one request. [`ErrorKind::WouldBlock`] waits for an event; any other error ends it.
    fn serve(&mut self) -> io::Result<()> {
        while self.response.is_empty() && !self.is_closing {
            match (self.protocol)(&self.request, self.socket.as_fd()) {
                Reply::Needs(size) => {
                    let missing = size - self.request.len();
                    if (&self.socket).take(missing as u64).read_to_end(&mut self.request)? < missing
                    {
                        return Err(ErrorKind::UnexpectedEof.into());
                    }
                }
                Reply::Answer(response) => self.response = response,
                Reply::Last(response) => (self.response, self.is_closing) = (response, true),
            }
        }
        self.request = Vec::new();
        while !self.response.is_empty() {
            self.response = self.response.split_off(self.socket.send(&self.response)?);
        }
        if self.is_closing { Err(ErrorKind::InvalidData.into()) } else { Ok(()) }
    }
}

#[derive(Default)]
struct User {
    memory: usize,
    /// Its clients, the longest idle first.
    clients: BTreeSet<(u64, Token)>,
    ready: VecDeque<Token>,
}

struct Server {
    poll: Poll,
    listeners: Vec<(Socket, Protocol)>,
    identify: fn(&Socket) -> UserId,
    clients: BTreeMap<Token, Client>,
    users: BTreeMap<UserId, User>,
    /// The users who have a client that is ready.
    turns: VecDeque<UserId>,
    spare_memory: isize,
    tick: u64,
    next_token: usize,
}

pub struct Running {
    waker: Waker,
    thread: JoinHandle<io::Result<()>>,
}

impl Running {
    /// Closes the listeners and every connection.
    pub fn stop(self) -> io::Result<()> {
        self.waker.wake()?;
        self.wait()
    }

    pub fn wait(self) -> io::Result<()> {
        self.thread.join().map_err(|_| io::Error::other("the quote service panicked"))?
    }
}

pub fn start(listeners: Vec<(Socket, Protocol)>) -> io::Result<Running> {
    start_with(listeners, peer::user, MEMORY)
}

fn start_with(
    listeners: Vec<(Socket, Protocol)>,
    identify: fn(&Socket) -> UserId,
    memory: usize,
) -> io::Result<Running> {
    let poll = Poll::new()?;
    for (listener, _) in &listeners {
        listener.set_nonblocking(true)?;
        let listener = &mut SourceFd(&listener.as_raw_fd());
        poll.registry().register(listener, LISTENERS, Interest::READABLE)?;
    }
    let waker = Waker::new(poll.registry(), STOP)?;
    let server = Server {
        poll,
        listeners,
        identify,
        clients: BTreeMap::new(),
        users: BTreeMap::new(),
        turns: VecDeque::new(),
        spare_memory: memory.cast_signed(),
        tick: 0,
        next_token: 0,
    };
    Ok(Running { waker, thread: thread::Builder::new().spawn(|| server.run())? })
}

impl Server {
    fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        let mut has_callers = false;
        loop {
            let is_busy = has_callers || !self.turns.is_empty();
            match self.poll.poll(&mut events, is_busy.then_some(Duration::ZERO)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            for event in &events {
                match event.token() {
                    STOP => return Ok(()),
                    LISTENERS => has_callers = true,
                    token => self.queue(token),
                }
            }
            if has_callers {
                has_callers = (0..self.listeners.len()).filter(|&at| self.accept(at)).count() > 0;
            }
            self.take_turn();
        }
    }

    /// Returns whether the listener may have more.
    fn accept(&mut self, listener: usize) -> bool {
        for _ in 0..TURN {
            let (listener, protocol) = &self.listeners[listener];
            match listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, _)) => self.admit(socket, *protocol),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                // Out of descriptors or memory.
                Err(_) if self.clients.is_empty() => return false,
                Err(_) => self.evict(),
            }
        }
        true
    }

    fn admit(&mut self, socket: Socket, protocol: Protocol) {
        let (token, interest) = (Token(self.next_token), Interest::READABLE | Interest::WRITABLE);
        self.next_token += 1;
        if self
            .poll
            .registry()
            .register(&mut SourceFd(&socket.as_raw_fd()), token, interest)
            .is_ok()
        {
            let (user, request, response) = ((self.identify)(&socket), Vec::new(), Vec::new());
            let (is_closing, is_queued, tick) = (false, false, 0);
            let client =
                Client { socket, protocol, user, request, response, is_closing, is_queued, tick };
            self.insert(token, client);
        }
    }

    fn insert(&mut self, token: Token, mut client: Client) {
        self.tick += 1;
        client.tick = self.tick;
        let user = self.users.entry(client.user).or_default();
        user.clients.insert((client.tick, token));
        user.memory += client.memory();
        self.spare_memory -= client.memory().cast_signed();
        self.clients.insert(token, client);
        while self.spare_memory < 0 {
            self.evict();
        }
    }

    fn remove(&mut self, token: Token) -> Option<Client> {
        let client = self.clients.remove(&token)?;
        let user = self.users.get_mut(&client.user)?;
        user.clients.remove(&(client.tick, token));
        user.memory -= client.memory();
        self.spare_memory += client.memory().cast_signed();
        if client.is_queued {
            user.ready.retain(|ready| *ready != token);
            if user.ready.is_empty() {
                self.turns.retain(|turn| *turn != client.user);
            }
        }
        if user.clients.is_empty() {
            self.users.remove(&client.user);
        }
        Some(client)
    }

    fn evict(&mut self) {
        let greediest = self.users.values().max_by_key(|user| user.memory);
        let idlest = greediest.and_then(|user| user.clients.first()).map(|(_, token)| *token);
        if let Some(client) = idlest.and_then(|token| self.remove(token)) {
            // A reset, where the socket has such a thing.
            let _ = client.socket.set_linger(Some(Duration::ZERO));
        }
    }

    fn queue(&mut self, token: Token) {
        let Some(client) = self.clients.get_mut(&token).filter(|client| !client.is_queued) else {
            return;
        };
        let Some(user) = self.users.get_mut(&client.user) else { return };
        if user.ready.is_empty() {
            self.turns.push_back(client.user);
        }
        user.ready.push_back(token);
        client.is_queued = true;
    }

    fn take_turn(&mut self) -> Option<()> {
        let id = self.turns.pop_front()?;
        let user = self.users.get_mut(&id)?;
        let token = user.ready.pop_front()?;
        if !user.ready.is_empty() {
            self.turns.push_back(id);
        }
        self.clients.get_mut(&token)?.is_queued = false;
        let mut client = self.remove(token)?;
        match client.serve() {
            Ok(()) => {
                self.insert(token, client);
                self.queue(token);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.insert(token, client),
            Err(_) => {}
        }
        Some(())
    }
}
