//! Starts a program, joins its standard streams to the host's, and passes signals on to it.

use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc;

use anyhow::{Context, Result, bail};
use nix::fcntl::{OFlag, open};
use nix::pty;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, tcgetpgrp};
use nsgx_link::{Input, Job, Link, Relay, STATUS_FAILED, STDERR, STDIN, STDOUT, ToGuest, ToHost};

use crate::{children, sys};

/// The kernel refused to execute the program.
#[derive(Debug)]
struct CannotStart(String, io::Error);

impl CannotStart {
    /// What a shell would exit with.
    fn status(&self) -> u8 {
        match self.1.kind() {
            ErrorKind::NotFound => nsgx_link::STATUS_NOT_FOUND,
            _ => nsgx_link::STATUS_CANNOT_EXECUTE,
        }
    }
}

impl fmt::Display for CannotStart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot run {} in the guest: {}", self.0, self.1)?;
        if self.1.kind() == ErrorKind::NotFound {
            f.write_str(
                "; if it or its interpreter is outside the shared folders, add that with --mount",
            )?;
        }
        Ok(())
    }
}

impl std::error::Error for CannotStart {}

/// Tells the host why there is no program, and waits for it to take that in.
pub fn refuse(error: &anyhow::Error, relay: &mut Relay, link: &Link<ToHost>) -> Result<()> {
    let status = error.downcast_ref().map_or(STATUS_FAILED, CannotStart::status);
    link.send(ToHost::Failed { status, cause: format!("{error:#}") });
    while !matches!(relay.receive()?, ToGuest::PowerOff) {}
    Ok(())
}

#[derive(Clone)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// What to run, and how.
#[derive(Clone)]
pub struct Spec {
    /// Without a slash, it is looked for on the PATH of `env`.
    pub program: OsString,
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub dir: OsString,
    pub user: User,
    pub input: Input,
    pub has_one_output: bool,
    /// What it gets for SIGTERM.
    pub stop_signal: Signal,
}

impl Spec {
    pub fn of(job: &Job) -> Self {
        let signal = |text: &String| {
            let name = format!("SIG{}", text.to_uppercase().trim_start_matches("SIG"));
            let signal = text.parse::<i32>().map_or_else(|_| name.parse(), Signal::try_from);
            signal.inspect_err(|_| eprintln!("nsgx-guest: SIGTERM stands in for {text:?}")).ok()
        };
        Self {
            program: job.program.clone(),
            args: job.args.clone(),
            env: job.env.clone(),
            dir: job.view.dir.clone(),
            user: User { uid: job.view.uid, gid: job.view.gid, groups: job.view.groups.clone() },
            input: job.input,
            has_one_output: job.has_one_output,
            stop_signal: job.stop_signal.as_ref().and_then(signal).unwrap_or(Signal::SIGTERM),
        }
    }
}

/// Not by `openpty`, whose ends a program that another thread starts meanwhile would inherit.
fn open_terminal() -> nix::Result<(OwnedFd, OwnedFd)> {
    let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let master = pty::posix_openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = open(&*pty::ptsname_r(&master)?, flags, Mode::empty())?;
    Ok((master.into(), slave))
}

pub struct Program {
    pub pid: Pid,
    terminal: Option<OwnedFd>,
    stop_signal: Signal,
}

impl Program {
    /// Also gives what its exit status will come by.
    pub fn start(job: &Spec, relay: &mut Relay) -> Result<(Self, mpsc::Receiver<u8>)> {
        // The program must own its ends to reopen /dev/stdout.
        let owned =
            |its: OwnedFd| fchown(&its, Some(job.user.uid), Some(job.user.gid)).map(|()| its);
        let output = |relay: &mut Relay, stream| {
            let (ours, its) = io::pipe()?;
            relay.add_source(stream, ours.into())?;
            owned(its.into())
        };
        let mut terminal = None;
        let (stdin, stdout) = match job.input {
            Input::Terminal(window) => {
                let (master, slave) = open_terminal().context("cannot open a terminal")?;
                sys::set_window(&master, window)?;
                relay.add_sink(STDIN, master.try_clone()?)?;
                relay.add_source(STDOUT, master.try_clone()?)?;
                terminal = Some(master);
                (slave.try_clone()?, owned(slave)?)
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

        let dir =
            open(&*job.dir, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
                .with_context(|| format!("cannot enter {} in the guest", job.dir.display()))?;
        let (name, args) = job.args.split_first().context("the job has no arguments")?;
        let mut command = Command::new(&job.program);
        command.arg0(name).args(args).env_clear().envs(job.env.iter().cloned());
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        sys::start_session(&mut command, terminal.is_some(), dir, &job.user);
        let (pid, status) = children::spawn(&mut command)
            .map_err(|error| CannotStart(name.display().to_string(), error))?;
        Ok((Self { pid, terminal, stop_signal: job.stop_signal }, status))
    }

    /// Serves the link until the host has had all.
    pub fn attend(&self, relay: &mut Relay, link: &Link<ToHost>) -> Result<()> {
        loop {
            match (relay.receive()?, &self.terminal) {
                (ToGuest::Signal(signal), _) => {
                    self.signal(signal);
                    link.send(ToHost::Signalled);
                }
                (ToGuest::Resize(window), Some(terminal)) => {
                    drop(sys::set_window(terminal, window))
                }
                (ToGuest::Resize(_), None) => {}
                (ToGuest::PowerOff, _) => return Ok(()),
                (ToGuest::Start(_) | ToGuest::Exec(_), _) => bail!("the host sent a second job"),
            }
        }
    }

    /// What a terminal would send goes to the foreground process group; the rest to the program.
    fn signal(&self, number: i32) {
        let Ok(signal) = Signal::try_from(number) else { return };
        let foreground = self.terminal.as_ref().and_then(|terminal| tcgetpgrp(terminal).ok());
        let group = foreground.filter(|group| group.as_raw() > 1).unwrap_or(self.pid);
        // The program may have just ended.
        let _ = match signal {
            Signal::SIGINT | Signal::SIGQUIT | Signal::SIGHUP => killpg(group, signal),
            Signal::SIGKILL => killpg(self.pid, signal),
            Signal::SIGTERM => kill(self.pid, self.stop_signal),
            _ => kill(self.pid, signal),
        };
    }
}
