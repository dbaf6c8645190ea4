//! `nsgx run`: boots a VM, runs one program in it, and ends the VM.

mod agent;
mod args;
mod cpusvn;
mod disk;
mod ending;
mod files;
mod image;
mod job;
mod launch;
mod network;
mod overhead;
mod ports;
mod qemu;
mod session;
mod sizes;
mod snp;
mod stats;
mod stdio;
mod terminal;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
pub use args::Args;
use launch::Launch;
use nsgx_link::STATUS_FAILED;
use qemu::Qemu;
use session::{End, Session};

use crate::machine::find_qemu;
use crate::message::tell;
use crate::state::{self, State};

const STATUS_TIMEOUT: u8 = 124;
/// How long a guest may take to power off, which is when the emulator gives its counters.
const POWER_OFF_TIME: Duration = Duration::from_secs(20);

/// A failure with an exit status of its own.
#[derive(Debug)]
struct Exit(u8, String);

impl std::fmt::Display for Exit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for Exit {}

pub fn main(args: Args) -> ExitCode {
    ExitCode::from(run(&args).unwrap_or_else(|error| {
        tell(&format!("{error:#}"));
        error.downcast_ref().map_or(STATUS_FAILED, |Exit(status, _)| *status)
    }))
}

fn run(args: &Args) -> Result<u8> {
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    ports::check(args)?;
    let session = Session::new()?;
    let default_state = state::default_folder();
    let state = args.state.as_ref().or(default_state.as_ref());
    let state = State::open(state.context("there is no home folder; give --state")?)?;
    if let Some(disk) = &args.disk {
        return disk::run(args, disk, &state, session.into_signals(), deadline);
    }
    let hidden = [Some(state.folder.clone()), default_state.and_then(|f| f.canonicalize().ok())];
    let (job, rules) = job::plan(args, hidden.into_iter().flatten())?;
    let executable = find_qemu(args.qemu.as_deref())?;
    let ports = ports::Ports::open(args)?;
    let create = |path| File::create(&path).with_context(|| format!("cannot write {path:?}"));

    let mut folder = state.new_run()?;
    let launch = Launch::prepare(args, &state, &folder.path)?;
    let mut command = qemu::for_program(&executable, &launch, args.net)?;
    if args.print_command {
        return qemu::print(&command);
    }
    let log_path = args.boot_log.clone().unwrap_or_else(|| folder.boot_log());
    let log = create(log_path.clone())?;
    let stats = args.stats.clone().map(create).transpose()?;
    let (ours, theirs) = UnixStream::pair()?;
    files::serve(rules, &folder).context("cannot share the host's files")?;
    if args.net {
        network::serve(&folder).context("cannot start the guest's network")?;
    }
    launch.announce(args.platform);
    command.stdin(OwnedFd::from(theirs)).stdout(log);
    let mut qemu = Qemu::spawn(command, &folder.path)?;

    let (end, driver_counters) = session.run(ours, job, ports, deadline)?;
    let is_powering_off = driver_counters.is_some() && stats.is_some();
    let is_ending = is_powering_off || matches!(end, End::Lost);
    let qemu_failure = qemu.end(if is_ending { POWER_OFF_TIME } else { Duration::ZERO });
    launch.finish_log(&log_path);
    if driver_counters.is_none() && ending::ran_out_of_memory(&log_path) {
        tell("the guest ran out of memory; raise --memory");
    }
    if let Some(file) = stats {
        stats::write(&launch, file, &driver_counters.unwrap_or_default())?;
    }

    let cause = match end {
        End::Status(status) => return Ok(status),
        End::TimedOut { booted } => {
            let seconds = args.timeout.unwrap_or_default().as_secs_f64();
            let when = if booted { "" } else { ", while the VM was still booting" };
            bail!(Exit(STATUS_TIMEOUT, format!("timed out after {seconds} s{when}")));
        }
        End::Failed { status, cause } if status != STATUS_FAILED => bail!(Exit(status, cause)),
        End::Failed { cause, .. } => cause,
        End::Lost => launch.explain(qemu_failure, &log_path),
    };
    folder.keep_log = true;
    bail!("{cause}\nnsgx: the boot log is {}", log_path.display())
}
