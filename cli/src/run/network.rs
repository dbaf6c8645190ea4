//! `--net`. QEMU's user networking would let the guest reach every service on the host's loopback,
//! and has no option against that. The guest's root can undo any rule in the guest, so QEMU passes
//! each packet that the guest sends through a filter here.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Once, mpsc};
use std::thread;

use super::tell;
use crate::state::RunFolder;

/// The sockets in the run's folder that packets come from and go back on.
const SOCKETS: [&str; 2] = ["net-out.sock", "net-in.sock"];
/// QEMU's limit.
const MAX_PACKET: u32 = 4096 + 65536;
/// Past this many waiting packets, the next are dropped, as by any router.
const QUEUE: usize = 1024;

const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMP6: u8 = 58;
const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;
const DNS: u16 = 53;
const DHCP: u16 = 67;

/// QEMU's arguments for the filter. They follow a `-netdev` whose id is `net`.
pub fn qemu_args() -> Vec<String> {
    let [from, to] = SOCKETS;
    [
        ["-chardev", &format!("socket,id=net-out,path={from}")],
        ["-chardev", &format!("socket,id=net-in,path={to}")],
        ["-object", "filter-redirector,id=filter,netdev=net,queue=rx,outdev=net-out,indev=net-in"],
    ]
    .as_flattened()
    .iter()
    .map(|&word| word.into())
    .collect()
}

/// Serves one QEMU after another, in the background. Without it, no packet gets out.
pub fn serve(folder: &RunFolder) -> io::Result<()> {
    // The folder's own path could be too long for a socket's address.
    let folder = folder.handle.as_raw_fd();
    let [from, to] =
        SOCKETS.map(|name| UnixListener::bind(format!("/proc/self/fd/{folder}/{name}")));
    let (from, to) = (from?, to?);
    thread::spawn(move || {
        for (from, to) in from.incoming().flatten().zip(to.incoming().flatten()) {
            // It ends with QEMU.
            let _ = filter(from, to);
        }
    });
    Ok(())
}

/// Each packet follows its big-endian length.
fn filter(from: UnixStream, mut to: UnixStream) -> io::Result<()> {
    // QEMU reads nothing while it writes, so the reader here must never wait for it.
    let (passed, queue) = mpsc::sync_channel::<Vec<u8>>(QUEUE);
    thread::spawn(move || queue.iter().try_for_each(|record| to.write_all(&record)));
    let mut from = BufReader::with_capacity(1 << 16, from);
    loop {
        let mut size = [0; 4];
        from.read_exact(&mut size)?;
        let length @ ..=MAX_PACKET = u32::from_be_bytes(size) else { return Ok(()) };
        let mut record = size.to_vec();
        record.resize(4 + length as usize, 0);
        from.read_exact(&mut record[4..])?;
        let verdict = judge(&mut record[4..]);
        if verdict.is_some() {
            let _ = passed.try_send(record);
        }
        if let Some(Verdict::Refused(port)) = verdict {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tell(&format!(
                    "warning: refused the guest a connection to port {port} of the host's \
                     loopback; with --forward {port}:{port}, it is on the guest's own"
                ));
            });
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Passed,
    /// It asked for a connection to this port, and has been changed to get a reset.
    Refused(u16),
}

/// Judges an Ethernet frame. `None` drops it, as it does all that is not understood.
fn judge(frame: &mut [u8]) -> Option<Verdict> {
    let ([.., high, low], packet) = frame.split_first_chunk_mut::<14>()?;
    let (protocol, payload, udp_port) = match u16::from_be_bytes([*high, *low]) {
        0x0806 => return Some(Verdict::Passed),
        0x0800 => {
            let header: [u8; 20] = *packet.first_chunk()?;
            let to = Ipv4Addr::from(*header.last_chunk()?);
            // Linux takes 0.0.0.0 for its loopback, and delivers its own multicasts to itself.
            if !matches!(to.octets(), [0 | 127 | 224.., ..] | [10, 0, 2, _]) {
                return Some(Verdict::Passed);
            }
            // Put together, fragments could say something else.
            if u16::from_be_bytes([header[6], header[7]]) & 0x3fff != 0 {
                return None;
            }
            let payload = packet.get_mut(usize::from(header[0] & 15) * 4..)?;
            // QEMU answers pings and DHCP itself, and relays DNS to the host's resolver.
            let is_dns = to == NAME_SERVER && payload.get(2..4)? == DNS.to_be_bytes();
            match header[9] {
                ICMP if to == GATEWAY || to == NAME_SERVER => return Some(Verdict::Passed),
                TCP | UDP if is_dns => return Some(Verdict::Passed),
                protocol => {
                    (protocol, payload, (to == GATEWAY || to.is_broadcast()).then_some(DHCP))
                }
            }
        }
        0x86dd => {
            let (header, payload) = packet.split_first_chunk_mut::<40>()?;
            let to = Ipv6Addr::from(*header.last_chunk()?);
            // Global, unique local and NAT64 addresses, and finding neighbours.
            if matches!(to.segments(), [0x2000..0x4000 | 0xfc00..0xfe00, ..] | [0x64, 0xff9b, ..])
                || header[6] == ICMP6
            {
                return Some(Verdict::Passed);
            }
            (header[6], payload, None)
        }
        _ => return None,
    };
    let port = u16::from_be_bytes(*payload.get(2..)?.first_chunk()?);
    match protocol {
        UDP if udp_port == Some(port) => Some(Verdict::Passed),
        // The clients of a full guest's published ports seem to be at the gateway.
        TCP if *payload.get(13)? & (SYN | ACK) != SYN => Some(Verdict::Passed),
        // QEMU resets a FIN that belongs to no connection. With the next sequence number, that
        // answers the SYN, and the checksum stays as it is.
        TCP => {
            let sequence = payload[4..].first_chunk_mut()?;
            *sequence = u32::from_be_bytes(*sequence).wrapping_add(1).to_be_bytes();
            payload[13] = payload[13] & !SYN | FIN;
            Some(Verdict::Refused(port))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    fn frame(to: &str, protocol: u8, port: u16, flags: u8) -> Vec<u8> {
        let header = match to.parse().unwrap() {
            IpAddr::V4(to) => {
                [&[8, 0, 0x45, 0, 0, 40, 0, 0, 0x40, 0, 64, protocol][..], &[0; 6], &to.octets()]
                    .concat()
            }
            IpAddr::V6(to) => {
                [&[0x86, 0xdd, 0x60, 0, 0, 0, 0, 20, protocol, 64][..], &[0; 16], &to.octets()]
                    .concat()
            }
        };
        [&[0; 12][..], &header, &[0; 2], &port.to_be_bytes(), &[0; 9], &[flags], &[0; 6]].concat()
    }

    #[test]
    fn no_name_of_the_hosts_loopback_gets_a_connection_or_a_datagram() {
        let v4 = "10.0.2.2 10.0.2.3 10.0.2.9 127.0.0.1 127.9.9.9 0.0.0.0 255.255.255.255 224.0.0.1";
        let v6 = "::1 :: ::ffff:127.0.0.1 fec0::2 fec0::3 fec0::99 fe80::2 ff02::1";
        for to in v4.split(' ').chain(v6.split(' ')) {
            let mut syn = frame(to, TCP, 80, SYN);
            assert_eq!(judge(&mut syn), Some(Verdict::Refused(80)), "{to}");
            assert_eq!(syn[syn.len() - 7], FIN);
            assert_eq!(judge(&mut frame(to, UDP, 80, 0)), None, "{to}");
        }
        assert_eq!(judge(&mut frame("127.0.0.53", UDP, DNS, 0)), None);
        assert_eq!(judge(&mut frame("127.0.0.1", UDP, DHCP, 0)), None);
    }

    #[test]
    fn the_outside_qemus_own_services_and_answers_to_clients_pass_unchanged() {
        for frame in [
            frame("192.0.2.1", TCP, 80, SYN),
            frame("10.0.3.2", UDP, 80, 0),
            frame("2001:db8::1", TCP, 80, SYN),
            frame("ff02::2", ICMP6, 0, 0),
            frame("10.0.2.3", UDP, DNS, 0),
            frame("10.0.2.3", TCP, DNS, SYN),
            frame("255.255.255.255", UDP, DHCP, 0),
            frame("10.0.2.2", TCP, 40000, SYN | ACK),
        ] {
            let mut judged = frame.clone();
            assert_eq!((judge(&mut judged), &judged), (Some(Verdict::Passed), &frame));
        }
    }

    #[test]
    fn a_header_that_is_split_cut_short_or_moved_does_not_get_by() {
        let answer = frame("10.0.2.2", TCP, 80, ACK);
        for (at, value) in [(20, 0x20), (21, 1), (12, 0x81)] {
            let mut changed = answer.clone();
            changed[at] = value;
            assert_eq!(judge(&mut changed), None);
        }
        let mut syn = frame("10.0.2.2", TCP, 80, SYN);
        (0..48).for_each(|size| assert_eq!(judge(&mut syn[..size]), None));
        syn[14] += 1;
        syn.splice(34..34, [1; 4]);
        assert_eq!(judge(&mut syn), Some(Verdict::Refused(80)));
        assert_eq!(judge(&mut frame("fec0::2", 0, 80, 0)), None, "an extension header");
    }
}
