//! Starts the program, joins its standard streams to the host's, and waits for it.

use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, tcgetpgrp};
use nsgx_link::{Job, Link, STDERR, STDIN, STDOUT, ToHost, Window};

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

pub struct Program {
    control: Control,
    outputs: Vec<JoinHandle<()>>,
}

/// What can be done to the program while another thread waits for it.
#[derive(Clone)]
pub struct Control {
    pid: Pid,
    terminal: Option<Arc<OwnedFd>>,
}

impl Program {
    pub fn start(job: &Job, link: &Link<ToHost>) -> Result<Self> {
        // Each pair is our end and the program's. It must own its end to reopen /dev/stdout.
        let owned = |ours: OwnedFd, its: OwnedFd| {
            fchown(&its, Some(job.view.uid), Some(job.view.gid)).map(|()| (ours, its))
        };
        let output_pipe = || io::pipe().and_then(|(read, write)| owned(read.into(), write.into()));
        let (mut terminal, mut stderr) = (None, None);
        let (stdin, stdout) = if let Some(wanted) = job.terminal {
            let pty = nix::pty::openpty(None, None).context("cannot open a terminal")?;
            for fd in [&pty.master, &pty.slave] {
                fcntl(fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
            }
            sys::set_window(&pty.master, wanted.window)?;
            terminal = Some(Arc::new(pty.master.try_clone()?));
            stderr = wanted.stderr.then(|| pty.slave.try_clone()).transpose()?;
            ((pty.master.try_clone()?, pty.slave.try_clone()?), owned(pty.master, pty.slave)?)
        } else {
            let (read, write) = io::pipe()?;
            (owned(write.into(), read.into())?, output_pipe()?)
        };
        let mut outputs = vec![(STDOUT, stdout.0)];
        let stderr = match stderr {
            Some(terminal) => terminal,
            None => {
                let (ours, its) = output_pipe()?;
                outputs.push((STDERR, ours));
                its
            }
        };

        // As root, so that `--user` can start in a folder that it could not have entered.
        std::env::set_current_dir(&job.view.dir)
            .with_context(|| format!("cannot enter {} in the guest", job.view.dir.display()))?;
        let (name, args) = job.args.split_first().context("the job has no arguments")?;
        let mut command = Command::new(&job.program);
        command.arg0(name).args(args).env_clear().envs(job.env.iter().cloned());
        command.uid(job.view.uid).gid(job.view.gid).stdin(stdin.1).stdout(stdout.1).stderr(stderr);
        sys::start_session(&mut command, terminal.is_some());
        let child =
            command.spawn().map_err(|error| CannotStart(name.display().to_string(), error))?;

        let input = link.incoming(STDIN);
        // An error only means that the program has closed its input.
        thread::spawn(move || input.copy_to(File::from(stdin.0)));
        let outputs = outputs.into_iter().map(|(stream, source)| {
            let link = link.clone();
            thread::spawn(move || link.copy_from(stream, File::from(source)))
        });
        let control = Control { pid: Pid::from_raw(child.id().cast_signed()), terminal };
        Ok(Self { control, outputs: outputs.collect() })
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Waits for the program, ends what it left running, and delivers the rest of its output.
    /// Returns the status that a shell would give.
    pub fn wait(self) -> u8 {
        // Init inherits every orphan.
        let status = std::iter::from_fn(sys::reap)
            .find_map(|(pid, status)| (pid == self.control.pid).then_some(status));
        // With nothing left to kill this fails, which is as good.
        let _: Result<(), Errno> = kill(Pid::from_raw(-1), Signal::SIGKILL);
        while sys::reap().is_some() {}
        for output in self.outputs {
            let _ = output.join();
        }
        status.unwrap_or(nsgx_link::STATUS_FAILED)
    }
}

impl Control {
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
