//! Connects the other end's clients to a server, in the order in which they came.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use socket2::{Domain, Socket, Type};

use crate::stream;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// A server that the other end may reach.
///
/// One on this machine gets a connection only when its backlog has room. Left to itself, Linux
/// would retry a crowd after seconds and all at once, and in the end drop some of it.
pub struct Target {
    /// Where it may be. The one that answered last is first.
    addresses: Vec<SocketAddr>,
    /// Or it is in this process, and is handed each connection.
    taker: Option<Box<dyn FnMut(Socket) + Send>>,
    /// Until then, clients wait for a server that has not listened yet.
    patience: Option<Instant>,
    pub(crate) waiting: BTreeSet<u64>,
    /// A connection that was not answered at once.
    attempt: Option<Socket>,
    pause: Duration,
    pub(crate) paused_until: Option<Instant>,
}

pub(crate) enum Outcome {
    Connected(Socket),
    /// The server took it and has reset it already, maybe after an answer.
    Failed(Socket, io::Error),
    /// Its events will tell.
    Connecting(Socket),
    Refused,
}

impl Target {
    /// A server that should be listening already.
    pub fn new(address: SocketAddr) -> Self {
        Self { patience: None, ..Self::starting(vec![address], Duration::ZERO) }
    }

    /// A server on this machine that has `time` to start listening on one of `addresses`.
    pub fn starting(addresses: Vec<SocketAddr>, time: Duration) -> Self {
        Self {
            addresses,
            taker: None,
            patience: Some(Instant::now() + time),
            waiting: BTreeSet::new(),
            attempt: None,
            pause: FIRST_PAUSE,
            paused_until: None,
        }
    }

    /// A server in this process, which no other can reach. `take` must not block.
    pub fn inside(take: impl FnMut(Socket) + Send + 'static) -> Self {
        Self { taker: Some(Box::new(take)), ..Self::starting(Vec::new(), Duration::ZERO) }
    }

    pub(crate) fn stop_waiting(&mut self) {
        self.patience = None;
    }

    /// Serves the first client, unless it has to wait. `buffer` bounds the kernel's buffers.
    pub(crate) fn dial(&mut self, buffer: Option<usize>) -> Option<(u64, Outcome)> {
        if self.waiting.is_empty() {
            (self.attempt, self.paused_until) = (None, None);
            return None;
        }
        if self.paused_until.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        let Some(outcome) = self.try_addresses(buffer) else {
            self.paused_until = Some(Instant::now() + self.pause);
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
            return None;
        };
        (self.pause, self.paused_until) = (FIRST_PAUSE, None);
        Some((self.waiting.pop_first()?, outcome))
    }

    fn try_addresses(&mut self, buffer: Option<usize>) -> Option<Outcome> {
        if let Some(take) = &mut self.taker {
            let pair = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None);
            return Some(pair.map_or(Outcome::Refused, |(ours, its)| {
                take(its);
                Outcome::Connected(ours)
            }));
        }
        if let Some(outcome @ (Outcome::Connected(_) | Outcome::Failed(..))) =
            self.attempt.take().map(check)
        {
            self.patience = None;
            return Some(outcome);
        }
        for index in 0..self.addresses.len() {
            let address = self.addresses[index];
            let is_local = self.addresses.len() > 1 || address.ip().is_loopback();
            // On loopback, the answer is usually there when the call returns.
            match connect(address, buffer).map_or(Outcome::Refused, check) {
                Outcome::Refused => {}
                Outcome::Connecting(socket) if is_local => {
                    self.attempt = Some(socket);
                    return None;
                }
                outcome => {
                    self.addresses.swap(0, index);
                    self.patience = None;
                    return Some(outcome);
                }
            }
        }
        self.patience.is_none_or(|until| Instant::now() > until).then_some(Outcome::Refused)
    }
}

fn connect(address: SocketAddr, buffer: Option<usize>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    stream::prepare(&socket)?;
    if let Some(size) = buffer {
        socket.set_recv_buffer_size(size)?;
        socket.set_send_buffer_size(size)?;
    }
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(Errno::EINPROGRESS as i32) => Err(error),
        _ => Ok(socket),
    }
}

/// How far a connection has come.
fn check(socket: Socket) -> Outcome {
    match socket.peer_addr() {
        // Where nobody listens, Linux may pick that very port and join the socket to itself.
        Ok(peer) if socket.local_addr().is_ok_and(|local| local == peer) => Outcome::Refused,
        Ok(_) => Outcome::Connected(socket),
        Err(_) => match socket.take_error() {
            Ok(None) => Outcome::Connecting(socket),
            Ok(Some(error))
                if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) =>
            {
                Outcome::Failed(socket, error)
            }
            _ => Outcome::Refused,
        },
    }
}
