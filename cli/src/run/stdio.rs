//! Our standard streams. Other processes share them, so they can't be made non-blocking: a thread
//! copies between each and a pipe of the relay's.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;
use nsgx_link::Input;

use super::terminal;

const BUFFER: usize = 64 * 1024;

pub fn input() -> Input {
    let flags = fcntl(io::stdin(), FcntlArg::F_GETFL).map(OFlag::from_bits_retain);
    if flags.is_ok_and(|flags| flags & OFlag::O_ACCMODE == OFlag::O_WRONLY) {
        return Input::Unreadable;
    }
    terminal::detect().map_or(Input::Pipe, Input::Terminal)
}

/// Whether stdout and stderr lead to one place, as after `2>&1`.
pub fn has_one_output(input: Input) -> bool {
    let identity = |stream: BorrowedFd| fstat(stream).map(|file| (file.st_dev, file.st_ino)).ok();
    identity(io::stdout().as_fd()).is_some_and(|out| Some(out) == identity(io::stderr().as_fd()))
        || matches!(input, Input::Terminal(_)) && io::stderr().is_terminal()
}

/// A standard stream without Rust's buffer and lock, and with every error.
pub fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Retries a transfer that was interrupted, or whose file someone has made non-blocking.
fn patiently(
    file: &File,
    ready: PollFlags,
    mut transfer: impl FnMut(&File) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match transfer(file) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                // The next transfer reports what is wrong.
                let _ = poll(&mut [PollFd::new(file.as_fd(), ready)], PollTimeout::NONE);
            }
            result => return result,
        }
    }
}

/// Reads stdin. A terminal gives EIO to a job in the background, which waits for its turn, and
/// once as it hangs up.
pub fn read_input(stdin: &File, buffer: &mut [u8]) -> io::Result<usize> {
    let mut retries = if stdin.is_terminal() { 2 } else { 0 };
    loop {
        match patiently(stdin, PollFlags::POLLIN, |mut stdin| stdin.read(buffer)) {
            Err(error) if retries > 0 && error.raw_os_error() == Some(Errno::EIO as i32) => {
                retries = if terminal::is_in_background() { 2 } else { retries - 1 };
                thread::sleep(Duration::from_millis(100));
            }
            result => return result,
        }
    }
}

/// Copies stdin until it ends or the program takes no more.
pub fn copy_input(stdin: &File, mut pipe: &PipeWriter) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    loop {
        let size = read_input(stdin, &mut buffer)?;
        if size == 0 || pipe.write_all(&buffer[..size]).is_err() {
            return Ok(());
        }
    }
}

/// Stdout or stderr.
#[derive(Clone)]
pub struct Output(Arc<(File, Mutex<Option<Instant>>)>);

impl Output {
    pub fn new(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self(Arc::new((duplicate(stream)?, Mutex::new(None)))))
    }

    /// Copies the pipe until it ends or our reader leaves. Closing it then breaks the program's.
    pub fn copy(&self, mut pipe: PipeReader) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER];
        loop {
            let size = pipe.read(&mut buffer)?;
            let result = self.write(&buffer[..size]);
            *self.writing_since() = None;
            match result {
                Ok(()) if size > 0 => {}
                Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error),
                _ => return Ok(()),
            }
        }
    }

    fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            *self.writing_since() = Some(Instant::now());
            match patiently(&self.0.0, PollFlags::POLLOUT, |mut file| file.write(bytes))? {
                0 => return Err(ErrorKind::WriteZero.into()),
                size => bytes = &bytes[size..],
            }
        }
        Ok(())
    }

    /// When the write began that the reader has yet to take.
    pub fn blocked_since(&self) -> Option<Instant> {
        *self.writing_since()
    }

    fn writing_since(&self) -> std::sync::MutexGuard<'_, Option<Instant>> {
        self.0.1.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
