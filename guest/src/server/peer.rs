//! Finds out which user is at the other end of a local connection.

use std::io::Read;
use std::net::SocketAddrV4;

use nix::sys::socket::{getsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;

/// `nlmsghdr`
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Header {
    size: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// `inet_diag_sockid`
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `inet_diag_req_v2`
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    id: SocketId,
}

/// `inet_diag_msg`
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Response {
    header: Header,
    state: [u8; 4],
    id: SocketId,
    timer_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

pub fn user(connection: &Socket) -> Option<u32> {
    match connection.local_addr().ok()?.as_socket_ipv4() {
        Some(ours) => owner(connection.peer_addr().ok()?.as_socket_ipv4()?, ours),
        None => getsockopt(connection, sockopt::PeerCredentials).ok().map(|peer| peer.uid()),
    }
}

/// Looks one TCP socket up, as in sock_diag(7). `/proc/net/tcp` would list them all.
fn owner(local: SocketAddrV4, remote: SocketAddrV4) -> Option<u32> {
    let mut request = Request::new_zeroed();
    request.header.size = size_of::<Request>().try_into().ok()?;
    request.header.kind = SOCK_DIAG_BY_FAMILY;
    request.header.flags = libc::NLM_F_REQUEST.try_into().ok()?;
    request.family = libc::AF_INET.try_into().ok()?;
    request.protocol = libc::IPPROTO_TCP.try_into().ok()?;
    request.id.cookie = [u32::MAX; 2];
    for (index, end) in [local, remote].into_iter().enumerate() {
        request.id.ports[index] = end.port().into();
        request.id.addresses[index][..4].copy_from_slice(&end.ip().octets());
    }
    let (domain, protocol) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_SOCK_DIAG.into());
    let mut kernel = Socket::new(domain, Type::DGRAM.nonblocking(), Some(protocol)).ok()?;
    kernel.send(request.as_bytes()).ok()?;
    let mut response = Response::new_zeroed();
    kernel.read_exact(response.as_mut_bytes()).ok()?;
    // A closed socket has no inode, and shows as root's. For one that is gone, Linux may give a
    // listener on its port.
    let is_it = response.header.kind == SOCK_DIAG_BY_FAMILY
        && response.id.ports == request.id.ports
        && response.inode != 0;
    is_it.then_some(response.uid)
}
