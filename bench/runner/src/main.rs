//! Runs the benchmarks and writes `target/bench`. `scripts/bench.sh` starts it, in the checkout.

mod boot;
mod chart;
mod io;
mod numbers;
mod papers;
mod plan;
mod plots;
mod report;
mod results;
mod run;
mod targets;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::results::Results;

const OUT: &str = "target/bench";
/// AMD's real reports, on which the verifier is compared with others.
const REPORTS: &str = "../shared/snp-reports";

#[derive(Parser)]
#[command(name = "scripts/bench.sh", about)]
struct Args {
    /// Only these: a suite, a run of a suite's runs.toml, SUITE.RUN, `crypto`, `verifier`, `serve`, `io` or `boot`
    #[arg(value_name = "RUN")]
    names: Vec<String>,
    /// A smoke test with small counts, whose figures mean little
    #[arg(long)]
    quick: bool,
    #[arg(long, value_enum, default_value = "emulator")]
    platform: Platform,
    #[arg(long, value_name = "FILE", default_value = "qemu-system-x86_64")]
    qemu: PathBuf,
    /// Run nothing, and report on this output of earlier runs: target/bench/logs/*.out
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "names")]
    saved: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Platform {
    Emulator,
    Snp,
}

fn main() -> ExitCode {
    let Err(error) = bench() else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn bench() -> Result<()> {
    boot::become_plain_qemu_if_asked()?;
    let args = Args::parse();
    let jobs = match args.saved.is_empty() {
        true => plan::select(plan::load(args.platform)?, &args.names)?,
        false => Vec::new(),
    };
    remove_old_results()?;

    let (mut results, mut failures, mut notes) = (Results::default(), Vec::new(), Vec::new());
    for path in &args.saved {
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
        results.add(&text).with_context(|| format!("in {path:?}"))?;
    }
    run::build(&jobs)?;
    for (name, output) in run::all(&jobs, &args) {
        if let Err(error) = output.and_then(|text| results.add(&text)) {
            failures.push(format!("{name}: {error:#}"));
            notes.push(format!("The run `{name}` failed."));
        }
    }
    results.derive();

    let has_reports = Path::new(REPORTS).exists();
    if !has_reports && jobs.iter().any(|job| matches!(job, plan::Job::Verifier)) {
        notes.push(format!("The verifier was not compared with `sev`: {REPORTS} is absent."));
    }
    let has_virtiofsd = io::stock_virtiofsd().is_some();
    if !args.saved.is_empty() {
        notes.push("Nothing was run: these figures are from saved output.".into());
    } else if !args.names.is_empty() {
        notes.push(format!("Only these were run: {}.", args.names.join(", ")));
    } else {
        let absent = || plan::INSTALLED.iter().filter(|each| !each.is_here());
        let excused = [("verifier.", has_reports), ("io.", has_virtiofsd)];
        let excused = excused.into_iter().filter_map(|(group, has)| (!has).then_some(group));
        let excused = excused.chain(absent().map(|each| each.targets));
        let silent = targets::unread(&results, args.platform, excused.collect());
        notes.extend((!has_virtiofsd).then(|| format!("`io` was skipped: {}.", io::NO_VIRTIOFSD)));
        failures.extend(silent.map(|name| format!("no run gave the target {name}")));
        notes.extend(absent().map(|plan::Installed { title, variable, .. }| {
            format!("{title} was skipped: {variable} is not set.")
        }));
    }
    let is_quick = !results.between("bench.quick.", "").is_empty();
    notes.extend(is_quick.then(|| "This was a smoke test: its figures mean little.".into()));

    let source = results.source();
    let report = report::markdown(&results, source, &notes);
    write("results.json", &results.json()?)?;
    write("results.md", &report)?;
    for (name, panels) in plots::all(&results, source) {
        write(&format!("{name}.svg"), &chart::svg(&panels)?)?;
    }
    println!("{report}\nAll figures and the plots are in {OUT}.");
    ensure!(failures.is_empty(), "the benchmarks failed:\n{}", failures.join("\n"));
    Ok(())
}

/// Whatever happens next, no old figure is left to be taken for a new one.
fn remove_old_results() -> Result<()> {
    fs::create_dir_all(Path::new(OUT).join("logs"))?;
    for entry in fs::read_dir(OUT)? {
        let path = entry?.path();
        if path.extension().is_some_and(|end| end == "json" || end == "md" || end == "svg") {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn write(name: &str, text: &str) -> Result<()> {
    fs::write(Path::new(OUT).join(name), text).with_context(|| format!("cannot write {OUT}/{name}"))
}
