//! `nsgx sdk fortanix`: does what `ftxsgx-runner-cargo` does, with only the enclave in a VM.

use std::ffi::OsString;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::named::Name;
use crate::run;

const CONVERTER: &str = "ftxsgx-elf2sgxs";

/// `[package.metadata.fortanix-sgx]`. The defaults are Fortanix's, and so the MRENCLAVE is too.
#[derive(Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Settings {
    heap_size: u64,
    ssaframesize: u32,
    stack_size: u32,
    threads: usize,
    debug: bool,
    runner: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            heap_size: 32 << 20,
            ssaframesize: 1,
            stack_size: 128 << 10,
            threads: thread::available_parallelism().map_or(1, usize::from),
            debug: true,
            runner: "ftxsgx-runner".into(),
        }
    }
}

#[derive(clap::Args)]
#[group(id = "fortanix")]
pub struct Args {
    /// Run it in this named VM, which spares the boot. Of the other options, only --env, --user,
    /// --timeout and --state then count
    #[arg(long, value_name = "NAME", env = "NSGX_VM")]
    vm: Option<Name>,
    #[command(flatten)]
    run: run::Args,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let prepared = prepare(args.run)?;
    Ok(match args.vm {
        Some(name) => run::exec::main(run::exec::Args::of(prepared, name)),
        None => run::main(prepared),
    })
}

/// Converts the program in `args` to an SGXS stream beside it, and has the runner run that.
fn prepare(args: run::Args) -> Result<run::Args> {
    let (program, arguments) = args.command().split_first().context("there is no program")?;
    let elf = Path::new(program).canonicalize();
    let elf = elf.with_context(|| format!("cannot read {}", program.display()))?;
    let mut magic = [0; 4];
    ensure!(
        fs::File::open(&elf).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
            && magic == *b"\x7fELF",
        "{} is not a program built for x86_64-fortanix-unknown-sgx; for an SGXS file use \
         `nsgx run -- ftxsgx-runner FILE`",
        program.display()
    );
    let settings = settings()?;
    let stream = convert(&elf, &settings)?;

    let mut command: Vec<OsString> = vec![settings.runner.into(), stream.clone().into()];
    if !arguments.is_empty() {
        command.push("--".into());
        command.extend_from_slice(arguments);
    }
    let files = [stream.with_extension("sig"), stream].into_iter().filter(|file| file.exists());
    Ok(args.with_command(command, files))
}

/// Those of the package that cargo is running, if it is.
fn settings() -> Result<Settings> {
    let Some(folder) = std::env::var_os("CARGO_MANIFEST_DIR") else {
        return Ok(Settings::default());
    };
    let path = Path::new(&folder).join("Cargo.toml");
    let read = || -> Result<Settings> {
        let manifest: toml::Value = toml::from_str(&fs::read_to_string(&path)?)?;
        let keys = ["package", "metadata", "fortanix-sgx"];
        let table = keys.iter().try_fold(&manifest, |table, key| table.get(key));
        Ok(table.cloned().map(toml::Value::try_into).transpose()?.unwrap_or_default())
    };
    read().with_context(|| format!("cannot read the enclave's settings in {}", path.display()))
}

fn convert(elf: &Path, settings: &Settings) -> Result<PathBuf> {
    let stream = elf.with_added_extension("sgxs");
    let mut command = Command::new(CONVERTER);
    command.arg(elf).arg("--output").arg(&stream).args(settings.debug.then_some("--debug"));
    command.args(["--heap-size", &settings.heap_size.to_string()]);
    command.args(["--ssaframesize", &settings.ssaframesize.to_string()]);
    command.args(["--stack-size", &settings.stack_size.to_string()]);
    command.args(["--threads", &settings.threads.to_string()]);
    match command.status() {
        Ok(status) if status.success() => Ok(stream),
        Ok(status) => bail!("{CONVERTER} could not convert {}: {status}", elf.display()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("{CONVERTER} is not on PATH; run `cargo install fortanix-sgx-tools`")
        }
        Err(error) => Err(error).context(format!("cannot run {CONVERTER}")),
    }
}
