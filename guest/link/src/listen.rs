//! Takes the clients of a port.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::libc::{SOCK_CLOEXEC, SOCK_NONBLOCK};
use socket2::{Socket, Type};

use crate::stream;

/// A listener for a relay, with the longest backlog that Linux allows.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(socket2::Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    stream::prepare(&socket)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

pub struct Listener {
    pub socket: Socket,
    /// What the other end is to join its clients to.
    pub port: u16,
    /// Whether a client may be waiting.
    pub is_ready: bool,
    /// Given up for a moment when there is no other descriptor to turn a client away with.
    spare: Option<File>,
}

impl Listener {
    pub fn new(socket: Socket, port: u16) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, port, is_ready: true, spare: Some(File::open("/")?) })
    }

    /// The next client, unless there is none or it had to be reset.
    pub fn accept(&mut self) -> Option<OwnedFd> {
        let mut error = match self.socket.accept4(SOCK_CLOEXEC | SOCK_NONBLOCK) {
            Ok((client, _)) => return Some(client.into()),
            Err(error) => error,
        };
        if matches!(Errno::from_raw(error.raw_os_error()?), Errno::EMFILE | Errno::ENFILE) {
            self.spare = None;
            let refusal = self.socket.accept().map(drop);
            self.spare = File::open("/").ok();
            error = refusal.err()?;
        }
        // After any other error, the next client's event brings another try.
        self.is_ready = error.kind() == ErrorKind::ConnectionAborted;
        None
    }
}
