//! Starts the program, joins its standard streams to the host's, and waits for it.

use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, tcgetpgrp};
use nsgx_link::{Input, Job, Relay, STDERR, STDIN, STDOUT, Window};

use crate::sys;

/// The kernel refused to execute the program.
#[derive(Debug)]
pub struct CannotStart(String, io::Error);

impl CannotStart {
    /// What a shell would exit with.
    pub fn status(&self) -> u8 {
        match self.1.kind() {
            ErrorKind::NotFound => nsgx_link::STATUS_NOT_FOUND,
            _ => nsgx_link::STATUS_CANNOT_EXECUTE,
        }
    }
}

impl fmt::Display for CannotStart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot run {} in the guest: {}", self.0, self.1)?;
        // The host has seen that the file itself exists.
        if self.1.kind() == ErrorKind::NotFound {
            f.write_str("; if its interpreter is outside the shared folders, add it with --mount")?;
        }
        Ok(())
    }
}

impl std::error::Error for CannotStart {}

#[derive(Clone)]
pub struct Program {
    pid: Pid,
    terminal: Option<Arc<OwnedFd>>,
}

impl Program {
    pub fn start(job: &Job, relay: &mut Relay) -> Result<Self> {
        // The program must own its ends to reopen /dev/stdout.
        let owned =
            |its: OwnedFd| fchown(&its, Some(job.view.uid), Some(job.view.gid)).map(|()| its);
        let output = |relay: &mut Relay, stream| {
            let (ours, its) = io::pipe()?;
            relay.add_source(stream, ours.into())?;
            owned(its.into())
        };
        let mut terminal = None;
        let (stdin, stdout) = match job.input {
            Input::Terminal(window) => {
                let pty = nix::pty::openpty(None, None).context("cannot open a terminal")?;
                for fd in [&pty.master, &pty.slave] {
                    fcntl(fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
                }
                sys::set_window(&pty.master, window)?;
                relay.add_sink(STDIN, pty.master.try_clone()?)?;
                relay.add_source(STDOUT, pty.master.try_clone()?)?;
                terminal = Some(Arc::new(pty.master));
                (pty.slave.try_clone()?, owned(pty.slave)?)
            }
            Input::Pipe => {
                let (its, ours) = io::pipe()?;
                relay.add_sink(STDIN, ours.into())?;
                (owned(its.into())?, output(relay, STDOUT)?)
            }
            Input::Unreadable => {
                (File::options().write(true).open("/dev/null")?.into(), output(relay, STDOUT)?)
            }
        };
        let stderr = if job.has_one_output { stdout.try_clone()? } else { output(relay, STDERR)? };

        // As root, so that `--user` can start in a folder that it could not have entered.
        std::env::set_current_dir(&job.view.dir)
            .with_context(|| format!("cannot enter {} in the guest", job.view.dir.display()))?;
        let (name, args) = job.args.split_first().context("the job has no arguments")?;
        let mut command = Command::new(&job.program);
        command.arg0(name).args(args).env_clear().envs(job.env.iter().cloned());
        command.uid(job.view.uid).gid(job.view.gid).stdin(stdin).stdout(stdout).stderr(stderr);
        sys::start_session(&mut command, terminal.is_some());
        let child =
            command.spawn().map_err(|error| CannotStart(name.display().to_string(), error))?;
        Ok(Self { pid: Pid::from_raw(child.id().cast_signed()), terminal })
    }

    /// Waits for the program, and ends what it left running. Returns the status that a shell
    /// would give.
    pub fn wait(&self) -> u8 {
        // Init inherits every orphan.
        let status = std::iter::from_fn(sys::reap)
            .find_map(|(pid, status)| (pid == self.pid).then_some(status));
        // With nothing left to kill this fails, which is as good.
        let _: Result<(), Errno> = kill(Pid::from_raw(-1), Signal::SIGKILL);
        while sys::reap().is_some() {}
        status.unwrap_or(nsgx_link::STATUS_FAILED)
    }

    /// What a terminal would send goes to the foreground process group; the rest to the program.
    pub fn signal(&self, number: i32) {
        let Ok(signal) = Signal::try_from(number) else { return };
        let foreground = self.terminal.as_ref().and_then(|terminal| tcgetpgrp(terminal).ok());
        let group = foreground.filter(|group| group.as_raw() > 1).unwrap_or(self.pid);
        // The program may have just ended.
        let _ = match signal {
            Signal::SIGINT | Signal::SIGQUIT | Signal::SIGHUP => killpg(group, signal),
            _ => kill(self.pid, signal),
        };
    }

    pub fn resize(&self, window: Window) {
        if let Some(terminal) = &self.terminal {
            let _ = sys::set_window(terminal, window);
        }
    }
}
