//! `--detach`: the run goes on in a process of its own, and the caller's ends once it has begun.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};

use anyhow::Result;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};
use nsgx_link::STATUS_FAILED;

/// The process that goes on. Until [`Detached::release`], its messages still reach the caller.
pub struct Detached(PipeWriter);

/// Returns only in the new process. Call it before starting any thread.
#[allow(unsafe_code, reason = "fork")]
pub fn detach() -> Result<Detached> {
    let (mut begun, writer) = io::pipe()?;
    // SAFETY: this process has one thread, so the child may do anything.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        // Ctrl-C during the boot ends the caller, and so this.
        set_pdeathsig(Signal::SIGTERM)?;
        setsid()?;
        return Ok(Detached(writer));
    };
    drop(writer);
    std::process::exit(match begun.read_exact(&mut [0]).map_err(|_| waitpid(child, None)) {
        Ok(()) => 0,
        Err(Ok(WaitStatus::Exited(_, status))) => status,
        Err(Ok(WaitStatus::Signaled(_, signal, _))) => 128 + signal as i32,
        Err(_) => STATUS_FAILED.into(),
    })
}

impl Detached {
    /// Call this once nothing more is wanted of the caller's stdin, which may be an image.
    pub fn redirect(&self, log: &File) -> Result<()> {
        dup2_stdin(File::open("/dev/null")?)?;
        Ok(dup2_stdout(log)?)
    }

    pub fn release(mut self) {
        // These fail only if the caller has gone, and then a signal is on its way.
        let _ = set_pdeathsig(None).and_then(|()| dup2_stderr(io::stdout()));
        let _ = self.0.write_all(&[0]);
    }
}
