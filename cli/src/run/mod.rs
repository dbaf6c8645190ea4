//! `nsgx run`: boots a VM, runs one program in it, and ends the VM.

mod agent;
mod args;
mod card;
mod cpusvn;
mod disk;
mod ending;
pub mod exec;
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

use agent::Work;
use anyhow::{Context, Result, bail};
pub use args::{Args, size as parse_size};
pub use files::Listing;
use launch::Launch;
use nsgx_link::{STATUS_FAILED, ToGuest};
use qemu::Qemu;
use session::{End, Session};

use crate::machine::find_qemu;
use crate::message::tell;
use crate::named::{self, Claim};
use crate::oci;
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
    let mut claim = None;
    let status = report(run(&args, &mut claim));
    claim.into_iter().for_each(|claim| claim.end(status));
    ExitCode::from(status)
}

/// Gives the exit status, after saying what went wrong.
fn report(result: Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        tell(&format!("{error:#}"));
        error.downcast_ref().map_or(STATUS_FAILED, |Exit(status, _)| *status)
    })
}

/// The program's status, or else that the VM failed, and why if that is known.
fn conclude(end: End, timeout: Option<Duration>) -> Result<Result<u8, Option<String>>> {
    match end {
        End::Status(status) => Ok(Ok(status)),
        End::TimedOut { booted } => {
            let seconds = timeout.unwrap_or_default().as_secs_f64();
            let when = if booted { "" } else { ", while the VM was still booting" };
            bail!(Exit(STATUS_TIMEOUT, format!("timed out after {seconds} s{when}")));
        }
        End::Failed { status, cause } if status != STATUS_FAILED => bail!(Exit(status, cause)),
        End::Failed { cause, .. } => Ok(Err(Some(cause))),
        End::Lost => Ok(Err(None)),
    }
}

fn run(args: &Args, claim: &mut Option<Claim>) -> Result<u8> {
    ports::check(args)?;
    let detached = args.detach.then(named::detach).transpose()?;
    let state = State::open(&state::folder(args.state.as_deref())?)?;
    let mut execs = None;
    if let Some(name) = args.name.as_ref().filter(|_| !args.print_command) {
        let (taken, listener) = Claim::take(&state.folder, name, args.record())?;
        (*claim, execs) = (Some(taken), Some(listener));
    }
    // Before the signals are taken over, so that one ends a pull.
    let mut image = args.oci.as_ref().map(|name| oci::open(name, args.pull)).transpose()?;
    if let Some((detached, claim)) = detached.as_ref().zip(claim.as_ref()) {
        detached.redirect(&claim.create_log()?)?;
    }
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let session = Session::new()?;
    if let Some(disk) = &args.disk {
        return disk::run(args, disk, &state, session.into_signals(), deadline, detached);
    }
    let ours = [Some(state.folder.clone()), state::default_folder(), oci::cache_folder()];
    let hidden = ours.into_iter().filter_map(|folder| folder?.canonicalize().ok());
    let (job, rules) = match &mut image {
        Some(image) => job::plan_image(args, image, hidden)?,
        None => job::plan(args, hidden)?,
    };
    let executable = find_qemu(args.qemu.as_deref())?;
    let ports = ports::Ports::open(args, execs)?;
    let create = |path| File::create(&path).with_context(|| format!("cannot write {path:?}"));

    let mut folder = state.new_run()?;
    let launch = Launch::prepare(args, &state, &folder.path)?;
    let mut command = qemu::for_program(&executable, &launch, args.net)?;
    command.args(image.iter().flat_map(|_| files::image_qemu_args()));
    if args.print_command {
        return qemu::print(&command);
    }
    let log_path = args.boot_log.clone().unwrap_or_else(|| folder.boot_log());
    let log = create(log_path.clone())?;
    let stats = args.stats.clone().map(create).transpose()?;
    let (ours, theirs) = UnixStream::pair()?;
    files::serve(rules, &folder).context("cannot share the host's files")?;
    if let Some(image) = image {
        files::serve_image(image.tree, &folder).context("cannot share the image")?;
    }
    if args.net {
        network::serve(&folder).context("cannot start the guest's network")?;
    }
    launch.announce(args.platform);
    command.stdin(OwnedFd::from(theirs)).stdout(log);
    let mut qemu = Qemu::spawn(command, &folder.path)?;

    let work = Work { input: job.input, start: ToGuest::Start(Box::new(job)), ports, detached };
    let (end, driver_counters) = session.run(ours, work, deadline)?;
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

    let cause = match conclude(end, args.timeout)? {
        Ok(status) => return Ok(status),
        Err(cause) => cause.unwrap_or_else(|| launch.explain(qemu_failure, &log_path)),
    };
    folder.keep_log = true;
    bail!("{cause}\nnsgx: the boot log is {}", log_path.display())
}
