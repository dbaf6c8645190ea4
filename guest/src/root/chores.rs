//! Does the file server's [`Chore`]s, which make locks on the host's files behave as local ones.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::thread;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nsgx_link::view::{Chore, REFRESH_PREFIX};

/// `server` is the root of the host's files.
pub fn start(server: File) {
    thread::spawn(move || {
        let Err(error) = serve(&server);
        eprintln!("nsgx-guest: file locks will hang: {error}");
    });
}

fn serve(server: &File) -> io::Result<std::convert::Infallible> {
    let mut answer = false;
    loop {
        answer = match next(server, answer)? {
            Chore::Refresh(node) => {
                let (name, flags) = (format!("{REFRESH_PREFIX}{node}"), OFlag::O_CLOEXEC);
                // It fails if the file has been closed since, and then the next open does as much.
                openat(server, name.as_str(), flags, Mode::empty()).is_ok()
            }
            Chore::Watch(thread) => is_signalled(thread),
        };
    }
}

#[allow(unsafe_code, reason = "an ioctl")]
fn next(server: &File, answer: bool) -> io::Result<Chore> {
    let mut word = u64::from(answer);
    // SAFETY: the request's number says that the kernel reads and writes the 8 bytes of `word`.
    Errno::result(unsafe { libc::ioctl(server.as_raw_fd(), Chore::IOCTL.into(), &raw mut word) })?;
    Ok(Chore::from_word(word))
}

/// Linux's `request_wait_answer` sleeps interruptibly until a signal comes, and then in state D.
fn is_signalled(thread: u32) -> bool {
    let status = fs::read(format!("/proc/{thread}/task/{thread}/stat")).unwrap_or_default();
    // The state follows the thread's name, which may hold anything.
    status.rsplit(|&byte| byte == b')').next().is_some_and(|rest| rest.starts_with(b" D"))
}
