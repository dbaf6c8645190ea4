//! The system calls that have no safe wrapper in `std` or `nix`.
#![allow(unsafe_code, reason = "ioctls, and set-up between fork and exec")]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::{Gid, Pid};
use nsgx_abi::evidence::{Evidence, Receipt};
use nsgx_link::Window;
use nsgx_quoting::REPORT_SIZE;
use zerocopy::FromZeros;

use crate::program::User;

/// # Safety
/// `T` must be the argument of `request`, and any pointer in it must be good for that request.
unsafe fn ioctl<T>(fd: impl AsFd, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, std::ptr::from_mut(argument)) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Has the monitor sign a report: `NSGX_IOC_QUOTE` of `guest-driver/uapi/nsgx.h`, or with a
/// receipt to fill in, `NSGX_IOC_QUOTE_WITH_RECEIPT`. It counts for the cgroup of `client`.
pub fn quote(
    report: [u8; REPORT_SIZE],
    receipt: Option<&mut Receipt>,
    client: BorrowedFd,
) -> io::Result<Evidence> {
    #[repr(C)]
    struct Quote {
        report: [u8; REPORT_SIZE],
        evidence: Evidence,
        reserved: [u8; 6],
    }
    #[repr(C)]
    struct WithReceipt(Quote, Receipt);

    let device = File::options().read(true).write(true).open("/dev/nsgx")?;
    // SAFETY: `NSGX_IOC_COUNT_FOR` takes an integer. If it fails, as for TCP, the quote counts for us.
    unsafe { libc::ioctl(device.as_raw_fd(), libc::_IO(0xa4, 0x84), client.as_raw_fd()) };
    let mut quote = Quote { report, evidence: Evidence::new_zeroed(), reserved: [0; 6] };
    let Some(receipt) = receipt else {
        // SAFETY: the request's number holds the size of `Quote`, for which any bytes are valid.
        unsafe { ioctl(device, libc::_IOWR::<Quote>(0xa4, 0x80), &mut quote) }?;
        return Ok(quote.evidence);
    };
    let mut both = WithReceipt(quote, Receipt { ..*receipt });
    // SAFETY: as above.
    unsafe { ioctl(device, libc::_IOWR::<WithReceipt>(0xa4, 0x83), &mut both) }?;
    receipt.report = both.1.report;
    Ok(both.0.evidence)
}

/// The pages that the host sends with an extended report: `SNP_GET_EXT_REPORT` of Linux's
/// `sev-guest.h`. The report itself is of no use here.
pub fn host_certificates() -> io::Result<Vec<u8>> {
    #[repr(C)]
    struct ExtendedRequest {
        user_data: [u8; 64],
        vmpl: u32,
        reserved: [u8; 28],
        certificates: *mut u8,
        size: u32,
    }
    #[repr(C)]
    struct GuestRequest {
        version: u8,
        request: *mut ExtendedRequest,
        response: *mut [u8; 4000],
        error: u64,
    }
    // The most that Linux takes.
    const SIZE: u32 = 0x4000;

    let device = File::options().read(true).write(true).open("/dev/sev-guest")?;
    let (mut pages, mut response) = (vec![0; SIZE as usize], [0; 4000]);
    let certificates = pages.as_mut_ptr();
    let mut request = ExtendedRequest {
        user_data: [0; 64],
        vmpl: 1,
        reserved: [0; 28],
        certificates,
        size: SIZE,
    };
    let mut call = GuestRequest {
        version: 1,
        request: &raw mut request,
        response: &raw mut response,
        error: 0,
    };
    // SAFETY: the layouts are Linux's, and each pointer is to a live buffer of the stated size.
    unsafe { ioctl(device, libc::_IOWR::<GuestRequest>(b'S'.into(), 2), &mut call) }?;
    Ok(pages)
}

/// A network interface, by name.
pub struct Interface {
    socket: UdpSocket,
    name: [libc::c_char; libc::IFNAMSIZ],
}

impl Interface {
    pub fn open(name: &str) -> io::Result<Self> {
        let name = std::array::from_fn(|i| name.as_bytes().get(i).map_or(0, |c| c.cast_signed()));
        Ok(Self { socket: UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, name })
    }

    fn set(&self, request: libc::Ioctl, value: libc::__c_anonymous_ifr_ifru) -> io::Result<()> {
        // SAFETY: this module's requests take an `ifreq` with flags or an address, not a pointer.
        unsafe {
            ioctl(&self.socket, request, &mut libc::ifreq { ifr_name: self.name, ifr_ifru: value })
        }
    }

    pub fn bring_up(&self) -> io::Result<()> {
        let ifru_flags = libc::IFF_UP.try_into().map_err(io::Error::other)?;
        self.set(libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags })
    }

    pub fn set_address(&self, address: Ipv4Addr, netmask: Ipv4Addr) -> io::Result<()> {
        for (request, ip) in [(libc::SIOCSIFADDR, address), (libc::SIOCSIFNETMASK, netmask)] {
            self.set(request, libc::__c_anonymous_ifr_ifru { ifru_addr: socket_address(ip) })?;
        }
        Ok(())
    }

    pub fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        // SAFETY: `rtentry` is integers and one pointer, which may be null.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
        route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
        route.rt_gateway = socket_address(gateway);
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        // SAFETY: SIOCADDRT takes an `rtentry`.
        unsafe { ioctl(&self.socket, libc::SIOCADDRT, &mut route) }
    }
}

/// A `sockaddr_in` with port 0.
fn socket_address(ip: Ipv4Addr) -> libc::sockaddr {
    const AF_INET: libc::sa_family_t = 2;
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&ip.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: AF_INET, sa_data }
}

pub fn set_window(terminal: impl AsFd, window: Window) -> io::Result<()> {
    let mut size =
        libc::winsize { ws_row: window.rows, ws_col: window.columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCSWINSZ takes a `winsize`.
    unsafe { ioctl(terminal, libc::TIOCSWINSZ, &mut size) }
}

/// Makes the command lead a new session, with its stdin as the controlling terminal if asked. It
/// enters `dir` as root, so that a user can start in a folder that it could not have entered.
pub fn start_session(command: &mut Command, terminal: bool, dir: OwnedFd, user: &User) {
    let groups: Vec<_> = user.groups.iter().map(|&group| Gid::from_raw(group)).collect();
    let (uid, gid) = (user.uid.into(), user.gid.into());
    let set_up = move || {
        nix::unistd::setsid()?;
        // SAFETY: TIOCSCTTY takes an integer.
        if terminal && unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) } < 0 {
            return Err(io::Error::last_os_error());
        }
        nix::unistd::fchdir(&dir)?;
        nix::unistd::setgroups(&groups)?;
        nix::unistd::setgid(gid)?;
        Ok(nix::unistd::setuid(uid)?)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(set_up) };
}

/// Waits for any child to end, and leaves it for [`reap`]. `None` if there is none.
/// (`nix` fails on a child that a real-time signal killed.)
pub fn next_ended() -> Option<Pid> {
    loop {
        // SAFETY: it is integers, for which zero is valid.
        let mut child: libc::siginfo_t = unsafe { std::mem::zeroed() };
        // SAFETY: the pointer is to a live structure.
        if unsafe { libc::waitid(libc::P_ALL, 0, &raw mut child, libc::WEXITED | libc::WNOWAIT) }
            == 0
        {
            // SAFETY: `waitid` has filled in this member.
            return Some(Pid::from_raw(unsafe { child.si_pid() }));
        }
        if io::Error::last_os_error().kind() != ErrorKind::Interrupted {
            return None;
        }
    }
}

/// The status of a child that has ended, as a shell would give it.
pub fn reap(child: Pid) -> Option<u8> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    let pid = unsafe { libc::waitpid(child.as_raw(), &raw mut status, libc::WNOHANG) };
    let code = match libc::WIFSIGNALED(status) {
        true => 128 + libc::WTERMSIG(status),
        false => libc::WEXITSTATUS(status),
    };
    (pid > 0).then_some(code.to_le_bytes()[0])
}
