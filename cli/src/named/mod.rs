//! VMs that have a name: `nsgx ps`, `nsgx logs` and `nsgx stop`.

mod detach;
mod record;

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub use detach::{Detached, detach};
use nix::sys::signal::{Signal, kill};
pub use record::{Claim, Name, Record, Vm};

use crate::message::{plain, tell};
use crate::state;

/// Has `nsgx run` kill its program, or cut a disk's power.
pub const KILL_PROGRAM: Signal = Signal::SIGALRM;
/// How long it may take over that.
const KILL_TIME: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Folder {
    /// The state folder that the VM was started with [default: $XDG_STATE_HOME/nsgx]
    #[arg(long, value_name = "DIR")]
    pub state: Option<PathBuf>,
}

impl Folder {
    pub fn find(&self, name: &Name) -> Result<Vm> {
        Vm::find(&state::folder(self.state.as_deref())?, name)
    }
}

#[derive(clap::Args)]
pub struct PsArgs {
    /// Also those that have ended
    #[arg(short, long)]
    all: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    folder: Folder,
}

#[derive(clap::Args)]
pub struct LogsArgs {
    /// Keep printing until the VM ends
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    folder: Folder,
    name: Name,
}

#[derive(clap::Args)]
pub struct StopArgs {
    /// How long the program has to end before it is killed [default: 10; for a disk, 120]
    #[arg(short, long, value_name = "SECONDS")]
    time: Option<u32>,
    #[command(flatten)]
    folder: Folder,
    #[arg(value_name = "NAME", required = true)]
    names: Vec<Name>,
}

pub fn finish(result: Result<()>) -> ExitCode {
    let is_unread = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    match result {
        Err(error) if !error.downcast_ref().is_some_and(is_unread) => {
            tell(&format!("{error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

pub fn ps(args: &PsArgs) -> Result<()> {
    let vms = Vm::all(&state::folder(args.folder.state.as_deref())?);
    let found = vms.iter().filter_map(|vm| Some((&vm.name, vm.owner(), vm.record().ok()?)));
    let shown = found.filter(|(_, owner, _)| args.all || owner.is_some());
    let mut out = io::stdout().lock();
    if args.json {
        let all = shown.map(|(name, owner, Record { started, runs, ports, status, .. })| {
            let (name, pid) = (name.to_string(), owner.map(nix::unistd::Pid::as_raw));
            serde_json::json!({"name": name, "pid": pid, "status": status, "started": started, "ports": ports, "runs": runs})
        });
        return Ok(writeln!(out, "{:#}", all.collect::<serde_json::Value>())?);
    }
    let mut rows = vec![["NAME", "STATUS", "PORTS", "RUNS"].map(String::from)];
    rows.extend(shown.map(|(name, owner, record)| {
        let age = Duration::from_secs(record::now().saturating_sub(record.started));
        let status = match (owner, record.status) {
            (Some(_), _) => format!("up {}", humantime::format_duration(age)),
            (None, Some(status)) => format!("exited {status}"),
            (None, None) => "killed".into(),
        };
        [name.to_string(), status, record.ports.join(","), plain(&record.runs)]
    }));
    let [a, b, c] = [0, 1, 2].map(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
    for [name, status, ports, runs] in rows {
        writeln!(out, "{name:a$}  {status:b$}  {ports:c$}  {runs}")?;
    }
    Ok(())
}

pub fn logs(args: &LogsArgs) -> Result<()> {
    let vm = args.folder.find(&args.name)?;
    let (mut log, mut out, owner) = (vm.log()?, io::stdout().lock(), vm.owner());
    loop {
        let goes_on = args.follow && owner.is_some() && vm.owner() == owner;
        io::copy(&mut log, &mut out).and_then(|_| out.flush())?;
        if !goes_on {
            return Ok(());
        }
        thread::sleep(5 * PAUSE);
    }
}

pub fn stop(args: &StopArgs) -> Result<()> {
    let vms = args.names.iter().map(|name| args.folder.find(name)).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let threads: Vec<_> =
            vms.iter().map(|vm| scope.spawn(|| stop_one(vm, args.time))).collect();
        threads.into_iter().try_for_each(|it| it.join().ok().context("a thread failed")?)
    })
}

fn stop_one(vm: &Vm, seconds: Option<u32>) -> Result<()> {
    let Some(owner) = vm.owner() else { return Ok(()) };
    ensure!(owner.as_raw() > 0, "{} runs in another process namespace; stop it there", vm.name);
    let usual = if vm.record().is_ok_and(|record| record.is_disk) { 120 } else { 10 };
    let time = Duration::from_secs(seconds.unwrap_or(usual).into());
    for (signal, time) in
        [(Signal::SIGTERM, time), (KILL_PROGRAM, KILL_TIME), (Signal::SIGKILL, KILL_TIME)]
    {
        // It may have just ended.
        let _ = kill(owner, signal);
        let start = Instant::now();
        while vm.owner() == Some(owner) && start.elapsed() < time {
            thread::sleep(PAUSE);
        }
        if vm.owner() != Some(owner) {
            return Ok(());
        }
    }
    anyhow::bail!("{} does not end, even after SIGKILL to process {owner}", vm.name)
}
