//! Both ends in one process, with real sockets on loopback.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

use crate::stream::{MIN_WINDOW, window};
use crate::wire::{Kind, header};
use crate::{GREETING, Link, MAX_CONNECTIONS, Relay, Side, Target, listen};

const PORT: u16 = 80;
const PATIENCE: Duration = Duration::from_secs(120);

fn any_port() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 0).into()
}

/// A port that is ours, and refuses clients until it listens.
fn reserve() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&any_port().into()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

fn server(backlog: i32) -> (TcpListener, SocketAddr) {
    let (socket, address) = reserve();
    socket.listen(backlog).unwrap();
    (socket.into(), address)
}

/// A run with one port. Each end stops at the other's first message.
struct Pair {
    address: SocketAddr,
    guest: Link<u8>,
    host: JoinHandle<()>,
}

impl Pair {
    /// `front` is the side that takes the clients.
    fn new(front: Side, target: Target, limit: usize) -> Self {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&GREETING).unwrap();
        let (mut host, to_guest) = Relay::new(Side::Host, ours.into(), limit).unwrap();
        let (mut guest, to_host) = Relay::new(Side::Guest, theirs.into(), limit).unwrap();
        let listener = listen(any_port()).unwrap();
        let address = listener.local_addr().unwrap();
        let (near, far) =
            if front == Side::Host { (&mut host, &mut guest) } else { (&mut guest, &mut host) };
        near.add_listener(listener, PORT).unwrap();
        far.add_target(PORT, target);
        thread::spawn(move || guest.receive::<u8>());
        let host = thread::spawn(move || {
            host.receive::<u8>().unwrap();
            to_guest.send(0_u8);
            host.finish().unwrap();
        });
        Self { address, guest: to_host, host }
    }

    fn to(address: SocketAddr) -> Self {
        Self::new(Side::Host, Target::new(address), MAX_CONNECTIONS)
    }

    fn connect(&self) -> TcpStream {
        let client = TcpStream::connect(self.address).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client
    }

    /// A reset can come before `connect` has returned.
    fn is_refused(&self) -> bool {
        let result = TcpStream::connect(self.address).and_then(|client| {
            client.set_read_timeout(Some(PATIENCE))?;
            read_all(&client)
        });
        result.is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
    }

    fn end(self) {
        self.guest.send_last(0);
        self.host.join().unwrap();
    }
}

fn data(size: u32) -> Vec<u8> {
    (0..size).map(|n| n.wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect()
}

fn read_all(mut source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes).map(|_| bytes)
}

fn is_reset(socket: &TcpStream) -> bool {
    read_all(socket).is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
}

fn reset(socket: TcpStream) {
    SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
}

#[test]
fn a_slow_client_gets_every_byte_after_the_end_and_holds_up_no_other() {
    let (server, address) = server(8);
    let pair = Pair::to(address);
    let (slow, sent) = (pair.connect(), data(15_000_000));
    let (mut first, _) = server.accept().unwrap();
    let (guest, copy) = (pair.guest.clone(), sent.clone());
    let mut quick = pair.connect();
    let (second, _) = server.accept().unwrap();
    let writer = thread::spawn(move || {
        first.write_all(&copy).unwrap();
        drop(first);
        guest.send_last(0);
    });
    quick.write_all(&data(3000)).unwrap();
    quick.shutdown(Shutdown::Write).unwrap();
    io::copy(&mut &second, &mut &second).unwrap();
    drop(second);
    assert!(read_all(quick).unwrap() == data(3000));

    let mut received = Vec::new();
    while (&slow).take(200_000).read_to_end(&mut received).unwrap() > 0 {
        thread::sleep(Duration::from_millis(10));
    }
    assert!(received == sent, "{} bytes", received.len());
    writer.join().unwrap();
    pair.host.join().unwrap();
}

#[test]
fn a_reset_passes_both_ways_after_the_data_before_it() {
    for front in [Side::Host, Side::Guest] {
        let (server, address) = server(8);
        let pair = Pair::new(front, Target::new(address), MAX_CONNECTIONS);
        for by_client in [true, false] {
            let ends = (pair.connect(), server.accept().unwrap().0);
            let (mut rude, mut other) = if by_client { ends } else { (ends.1, ends.0) };
            rude.write_all(b"last words").unwrap();
            reset(rude);
            let mut words = [0; 10];
            other.read_exact(&mut words).unwrap();
            assert!(&words == b"last words" && is_reset(&other));
        }
        // A writer learns that its reader has left, even one that never read.
        let (mut client, (gone, _)) = (pair.connect(), server.accept().unwrap());
        client.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
        io::copy(&mut io::repeat(0), &mut client).unwrap_err();
        drop(gone);
        assert!(is_reset(&client));
        pair.end();
    }
}

#[test]
fn a_crowd_gets_through_a_short_backlog_and_past_the_limit_is_reset() {
    const LIMIT: usize = 100;
    let (server, address) = server(2);
    let pair = Pair::new(Side::Host, Target::new(address), LIMIT);
    let clients: Vec<_> = (0..LIMIT).map(|_| pair.connect()).collect();
    assert!(pair.is_refused());
    for (number, client) in clients.into_iter().enumerate() {
        write!(server.accept().unwrap().0, "{number}").unwrap();
        assert_eq!(read_all(client).unwrap(), number.to_string().as_bytes());
    }
    let late = pair.connect();
    server.accept().unwrap().0.write_all(b"room").unwrap();
    assert_eq!(read_all(late).unwrap(), b"room");
    pair.end();
}

#[test]
fn clients_wait_only_for_a_server_that_has_yet_to_start() {
    let (socket, address) = reserve();
    let pair = Pair::new(Side::Host, Target::starting(vec![address], PATIENCE * 2), 10);
    let mut early = pair.connect();
    early.write_all(b"hello").unwrap();
    early.shutdown(Shutdown::Write).unwrap();
    thread::sleep(Duration::from_millis(300));
    socket.listen(1).unwrap();
    assert_eq!(read_all(socket.accept().unwrap().0).unwrap(), b"hello");
    socket.shutdown(Shutdown::Both).unwrap();
    assert!(pair.is_refused());
    pair.end();
}

#[test]
fn a_client_of_a_server_that_never_starts_is_reset() {
    let (_socket, address) = reserve();
    let start = |time| Pair::new(Side::Host, Target::starting(vec![address], time), 10);
    let impatient = start(Duration::from_millis(200));
    assert!(impatient.is_refused());
    impatient.end();
    let pair = start(PATIENCE * 2);
    let client = pair.connect();
    pair.end();
    assert!(is_reset(&client));
}

#[test]
fn what_a_program_sent_as_it_ended_reaches_the_hosts_server() {
    let (server, address) = server(8);
    let pair = Pair::new(Side::Guest, Target::new(address), 10);
    pair.connect().write_all(&data(20_000)).unwrap();
    pair.end();
    assert!(read_all(server.accept().unwrap().0).unwrap() == data(20_000));
}

#[test]
fn the_windows_of_the_most_streams_fit_a_small_guest() {
    assert!((1..=MAX_CONNECTIONS).map(window).sum::<usize>() < 72 << 20);
}

/// The host's end, with one target that nobody serves, and the guest's socket.
fn exposed() -> (Relay, UnixStream, TcpListener) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (mut host, _) = Relay::new::<u8>(Side::Host, ours.into(), 2).unwrap();
    let (server, address) = server(8);
    host.add_target(PORT, Target::new(address));
    (host, theirs, server)
}

#[test]
fn a_guest_that_breaks_the_protocol_is_an_error() {
    let open = |id| header(Kind::Open, id, PORT.into()).to_vec();
    let send = |size| [&header(Kind::Data, 5, size)[..], &vec![0; size]].concat();
    let cases = [
        vec![vec![0xff; 16]],
        vec![header(Kind::Message, 0, 1 << 30).to_vec()],
        vec![header(Kind::Message, 0, 0).to_vec()],
        vec![open(1)],
        vec![open(6)],
        vec![open(u64::MAX)],
        vec![open(5), open(5)],
        vec![open(5), send(MIN_WINDOW + 1)],
        vec![open(5), header(Kind::End, 5, 0).to_vec(), send(1)],
    ];
    let cases = cases.iter().map(|frames| [&GREETING[..], &frames.concat()].concat());
    for (number, bytes) in cases.chain([b"nsgx-l01".to_vec()]).enumerate() {
        let (mut host, mut guest, _server) = exposed();
        guest.write_all(&bytes).unwrap();
        drop(guest);
        assert_eq!(host.receive::<u8>().unwrap_err().kind(), ErrorKind::InvalidData, "{number}");
    }
}

#[test]
fn a_guest_reaches_only_what_was_named_and_only_so_often() {
    let (mut host, mut guest, named) = exposed();
    let (other, address) = server(8);
    let ports = [address.port().into(), 0x1_0000 + usize::from(PORT), 80, 80, 80];
    guest.write_all(&GREETING).unwrap();
    for (id, port) in (5..).step_by(2).zip(ports) {
        guest.write_all(&header(Kind::Open, id, port)).unwrap();
    }
    let host = thread::spawn(move || host.receive::<u8>());
    let mut answers = [0; 48];
    guest.read_exact(&mut answers).unwrap();
    assert_eq!(answers[..], [5, 7, 13].map(|id| header(Kind::Reset, id, 0)).concat());
    let connections = [named.accept().unwrap().0, named.accept().unwrap().0];
    other.set_nonblocking(true).unwrap();
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    // A VM that dies leaves no connection looking complete.
    drop(guest);
    host.join().unwrap().unwrap_err();
    assert!(connections.iter().all(is_reset));
}

#[test]
fn a_guest_that_never_reads_cannot_fill_the_hosts_memory() {
    let (mut host, guest, _server) = exposed();
    thread::spawn(move || {
        let mut guest = io::BufWriter::new(guest);
        guest.write_all(&GREETING)?;
        (5..10_000_000).step_by(2).try_for_each(|id| guest.write_all(&header(Kind::Open, id, 0)))
    });
    assert_eq!(host.receive::<u8>().unwrap_err().kind(), ErrorKind::InvalidData);
}

#[test]
fn random_frames_never_panic_or_hang_the_host() {
    let mut state = 1_u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        usize::try_from(state >> 33).unwrap() % below
    };
    for _ in 0..300 {
        let (mut host, mut guest, _server) = exposed();
        let (mut bytes, mut latest) = (GREETING.to_vec(), 3);
        for _ in 0..30 {
            let (id, size) = (latest - random(3) as u64, random(1500));
            bytes.extend(match random(6) {
                0 => {
                    latest += 2;
                    header(Kind::Open, latest, PORT.into()).to_vec()
                }
                1 => [&header(Kind::Data, id, size)[..], &vec![7; size]].concat(),
                2 => header(Kind::Credit, id, u32::MAX as usize).to_vec(),
                3 => header(Kind::End, id, size).to_vec(),
                4 => header(Kind::Reset, id, size).to_vec(),
                _ => [&header(Kind::Message, id, 1)[..], &[1]].concat(),
            });
        }
        guest.write_all(&bytes[..bytes.len() - random(20)]).unwrap();
        drop(guest);
        while host.receive::<u8>().is_ok() {}
        host.finish().unwrap();
    }
}
