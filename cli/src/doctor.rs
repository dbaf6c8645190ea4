//! `nsgx doctor`: what this machine can do, and the cure for what it can't.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::machine::Platform;
use crate::machine::checks::{self, Ability, Check, Status};
use crate::machine::facts::Machine;

/// Of the JSON output.
const VERSION: u64 = 1;
/// Far above any description's size.
const MAX_DESCRIPTION: u64 = 1 << 20;

#[derive(clap::Args)]
#[command(after_help = "The exit status is 0 if this machine can run VMs on the platform (in a \
    guest: enclaves), 1 if it can't, and 2 for unreadable input or wrong usage.")]
pub struct Args {
    /// The platform that decides the exit status; auto is either
    #[arg(long, value_enum, default_value_t = Platform::Auto)]
    platform: Platform,
    /// The QEMU to check [default: qemu-system-x86_64 on PATH]
    #[arg(long, value_name = "FILE")]
    qemu: Option<PathBuf>,
    /// Judge the machine that wrote this file with --json, instead of this one
    #[arg(long, value_name = "FILE", conflicts_with = "qemu")]
    from: Option<PathBuf>,
    /// Print the checks and the machine's description as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> ExitCode {
    match examine(args) {
        Ok(is_able) => ExitCode::from(u8::from(!is_able)),
        Err(error) => {
            crate::message::tell(&format!("{error:#}"));
            ExitCode::from(2)
        }
    }
}

fn examine(args: &Args) -> Result<bool> {
    let machine = match &args.from {
        Some(path) => read(path).with_context(|| format!("cannot read {path:?}"))?,
        None => Machine::probe(args.qemu.as_deref()),
    };
    let checks = checks::all(&machine);
    let groups = || checks.chunk_by(|a, b| a.ability == b.ability);
    let can: Vec<Ability> = groups().filter(|g| is_able(g)).map(|g| g[0].ability).collect();
    let text = if args.json {
        let all = serde_json::json!({
            "version": VERSION, "can": can, "checks": checks, "machine": machine,
        });
        format!("{all:#}\n")
    } else {
        groups().map(show).collect::<Vec<_>>().join("\n")
    };
    // If the reader has gone, the exit status still answers.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(match args.platform {
        Platform::Auto => !can.is_empty(),
        Platform::Emulator => can.contains(&Ability::Emulator),
        Platform::Snp => can.contains(&Ability::Snp),
    })
}

fn is_able(checks: &[Check]) -> bool {
    checks.iter().all(|check| check.status != Status::Failed)
}

fn read(path: &Path) -> Result<Machine> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_DESCRIPTION).read_to_end(&mut bytes)?;
    let wanted = "wanted the output of `nsgx doctor --json`";
    let mut all: serde_json::Map<_, _> = serde_json::from_slice(&bytes).context(wanted)?;
    let version = all.remove("version").unwrap_or_default();
    ensure!(version == VERSION, "found version {version}, {wanted} with version {VERSION}");
    serde_json::from_value(all.remove("machine").unwrap_or_default()).context(wanted)
}

/// The checks of one ability, under their verdict.
fn show(checks: &[Check]) -> String {
    let title = match checks[0].ability {
        Ability::Emulator => "VMs on the emulator, which protects nothing",
        Ability::Snp => "VMs on SEV-SNP hardware",
        Ability::Enclaves => "Enclaves in this SEV-SNP guest",
    };
    let mut text = format!("{title}: {}\n", if is_able(checks) { "ready" } else { "not ready" });
    for Check { name, status, found, cure, .. } in checks {
        let status = match status {
            Status::Ok => "ok",
            Status::Note => "note",
            Status::Failed => "FAIL",
        };
        // A description may come from someone else.
        let found = crate::message::plain(found);
        let _ = writeln!(text, "  {status:4}  {name:16}  {found}");
        if let Some(cure) = cure {
            let _ = writeln!(text, "{:26}cure: {cure}", "");
        }
    }
    text
}
