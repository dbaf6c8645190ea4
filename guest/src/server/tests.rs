use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Condvar, Mutex};

use socket2::{Domain, Type};

use super::*;

/// A server to which the last byte of a client's address is its user.
fn serve(protocol: Protocol, memory: usize) -> (Running, SocketAddr) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let identify: fn(&Socket) -> UserId =
        |socket| Some(socket.peer_addr().ok()?.as_socket_ipv4()?.ip().octets()[3].into());
    (start_with(vec![(listener.into(), protocol)], identify, memory).unwrap(), address)
}

fn connect(user: u8, server: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, user], 0)).into()).unwrap();
    socket.connect(&server.into()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.into()
}

fn answer(mut client: &TcpStream) -> io::Result<u8> {
    let mut byte = [0];
    client.read_exact(&mut byte).map(|()| byte[0])
}

fn ask(mut client: &TcpStream, byte: u8) -> io::Result<u8> {
    client.write_all(&[byte])?;
    answer(client)
}

/// Echoes a byte. A zero starts a request that has no end.
fn echo(request: &[u8], _: BorrowedFd) -> Reply {
    match request {
        [] => Reply::Needs(1),
        [0, ..] => Reply::Needs(1 << 30),
        _ => Reply::Answer(request.into()),
    }
}

#[test]
fn the_user_who_holds_the_most_loses_the_idlest_connection() {
    let (server, address) = serve(echo, 20 * CONNECTION);
    let modest = connect(2, address);
    assert_eq!(ask(&modest, 1).unwrap(), 1);
    let hoard: Vec<_> = (0..100).map(|_| connect(3, address)).collect();
    assert_eq!(answer(&hoard[0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(ask(&hoard[99], 2).unwrap(), 2);

    let mut glutton = connect(4, address);
    let _ = glutton.write_all(&[0; 30 * CONNECTION]);
    assert_eq!(answer(&glutton).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(ask(&modest, 3).unwrap(), 3);
    assert_eq!(ask(&connect(5, address), 4).unwrap(), 4);
    server.stop().unwrap();
    assert_eq!(answer(&modest).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn users_take_turns_however_many_requests_one_has() {
    static SERVED: AtomicU8 = AtomicU8::new(0);
    static GATE: (Mutex<bool>, Condvar) = (Mutex::new(false), Condvar::new());
    fn count(request: &[u8], _: BorrowedFd) -> Reply {
        if request.is_empty() {
            return Reply::Needs(1);
        }
        drop(GATE.1.wait_while(GATE.0.lock().unwrap(), |is_open| !*is_open));
        Reply::Answer(vec![SERVED.fetch_add(1, Ordering::Relaxed)])
    }
    let (server, address) = serve(count, MEMORY);
    let mut clients: Vec<_> = (0..100).map(|_| connect(3, address)).collect();
    clients.iter().for_each(|mut client| client.write_all(&[1, 1]).unwrap());
    clients.push(connect(2, address));
    clients[100].write_all(&[1]).unwrap();
    *GATE.0.lock().unwrap() = true;
    GATE.1.notify_all();
    assert!(answer(&clients[100]).unwrap() < 5);
    server.stop().unwrap();
}

#[test]
fn a_unix_client_is_known_by_its_user() {
    let (ours, _theirs) = UnixStream::pair().unwrap();
    let me = std::os::unix::fs::MetadataExt::uid(&std::fs::metadata("/proc/self").unwrap());
    assert_eq!(peer::user(&ours.into()), Some(me));
}
