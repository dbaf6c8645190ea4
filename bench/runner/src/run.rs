//! Builds the suites and runs the jobs.

use std::collections::BTreeSet;
use std::env;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::plan::Job;
use crate::{Args, OUT, Platform, boot, io};

const VMS_AT_ONCE: usize = 2;
/// This only catches hangs, so it allows for a busy machine.
const TIMEOUT_SECONDS: &str = "1800";

pub fn build(jobs: &[Job]) -> Result<()> {
    let suites = jobs.iter().filter_map(|job| match job {
        Job::Guest { suite, .. } => Some(*suite),
        Job::Io => Some("io"),
        _ => None,
    });
    let jobs = format!("-j{}", thread::available_parallelism()?);
    for suite in suites.collect::<BTreeSet<_>>() {
        eprintln!("==> Building bench/{suite}");
        let status =
            Command::new("make").args(["-s", &jobs, "-C", &format!("bench/{suite}")]).status();
        ensure!(status.context("cannot run make")?.success(), "cannot build bench/{suite}");
    }
    Ok(())
}

/// Each job's name and output. One that fails stops no other.
pub fn all(jobs: &[Job], args: &Args) -> Vec<(String, Result<String>)> {
    let (shared, alone): (Vec<_>, Vec<_>) = jobs.iter().partition(|j| j.can_share(args.platform));
    let queue = Mutex::new(shared.into_iter());
    let next = || queue.lock().expect("no worker panics").next();
    let work = || std::iter::from_fn(next).map(|job| logged(job, args)).collect::<Vec<_>>();
    let mut outputs: Vec<_> = thread::scope(|scope| {
        let workers = [(); VMS_AT_ONCE].map(|()| scope.spawn(work));
        workers.into_iter().flat_map(|worker| worker.join().expect("no worker panics")).collect()
    });
    outputs.extend(alone.into_iter().map(|job| logged(job, args)));
    outputs
}

fn logged(job: &Job, args: &Args) -> (String, Result<String>) {
    let (name, start) = (job.name(), Instant::now());
    let log = format!("{OUT}/logs/{name}.out");
    eprintln!("==> Running {name}");
    // There is none before the first run.
    let _ = fs::remove_file(&log);
    let mark = if args.quick { format!("bench.quick.{name} 1\n") } else { String::new() };
    let output = one(job, args).map(|text| if text.is_empty() { text } else { mark + &text });
    let output = output.and_then(|text| Ok(fs::write(&log, &text).map(|()| text)?));
    let end = if output.is_ok() { "took" } else { "FAILED after" };
    eprintln!("==> {name} {end} {} s", start.elapsed().as_secs());
    (name, output)
}

fn one(job: &Job, args: &Args) -> Result<String> {
    match job {
        Job::Guest { suite, run } => {
            let mut command = nsgx_run(args.platform, &args.qemu);
            command.arg("--dir").arg(Path::new(OUT).join(suite)).args(run.options(args.platform));
            if let Some(variable) = &run.shares {
                let folder =
                    env::var(variable).with_context(|| format!("cannot read {variable}"))?;
                command.args(["--env", variable, "--mount", &format!("{folder}:ro")]);
            }
            output(command.arg("--").args(run.command(args.quick)))
        }
        Job::Crypto => output(&mut Command::new("monitor/crypto/timing.sh")),
        Job::Verifier => {
            output(Command::new("bench/verifier/run.sh").args(args.quick.then_some("--quick")))
        }
        Job::Serve => {
            let mut command = Command::new("cargo");
            command.args(["run", "-q", "--locked", "--bin", "bench-serve", "--"]);
            output(command.args(args.quick.then_some("--quick")))
        }
        Job::Start => {
            output(Command::new("bench/start/run.sh").args(args.quick.then_some("--quick")))
        }
        Job::Io => io::compare(&args.qemu, args.quick),
        Job::Boot => boot::compare(&args.qemu, if args.quick { 1 } else { 3 }),
    }
}

pub fn nsgx_run(platform: Platform, qemu: &Path) -> Command {
    let mut command = Command::new("target/release/nsgx");
    command.args(["run", "--platform", if platform == Platform::Snp { "snp" } else { "emulator" }]);
    command.args(["--state", &format!("{OUT}/state"), "--timeout", TIMEOUT_SECONDS]);
    command.arg("--qemu").arg(qemu);
    command
}

/// The stdout of a command that succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} from {command:?}\n{}", output.status, errors.trim_end());
    Ok(String::from_utf8(output.stdout)?)
}
