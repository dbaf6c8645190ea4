//! Runs Intel SGX programs in AMD SEV-SNP VMs and verifies their evidence.

#[cfg(feature = "vm")]
mod assets;
mod attest;
mod completions;
#[cfg(feature = "vm")]
mod doctor;
#[cfg(feature = "vm")]
mod image;
#[cfg(feature = "vm")]
mod machine;
mod message;
#[cfg(feature = "vm")]
mod named;
#[cfg(feature = "node")]
mod node;
#[cfg(feature = "vm")]
mod oci;
#[cfg(feature = "vm")]
mod run;
#[cfg(feature = "vm")]
mod sdk;
#[cfg(feature = "serve")]
mod serve;
#[cfg(feature = "vm")]
mod state;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

#[derive(Parser)]
#[command(version, about, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program, an OCI image or a disk in a new VM that has SGX
    #[cfg(feature = "vm")]
    Run(run::Args),
    /// Run a further program in a VM that has a name
    #[cfg(feature = "vm")]
    Exec(run::exec::Args),
    /// List the VMs that have a name
    #[cfg(feature = "vm")]
    Ps(named::PsArgs),
    /// Print the output of a detached VM
    #[cfg(feature = "vm")]
    Logs(named::LogsArgs),
    /// End VMs that have a name
    #[cfg(feature = "vm")]
    Stop(named::StopArgs),
    /// Build and sign the measured image
    #[cfg(feature = "vm")]
    Image(image::Args),
    /// Print an image's launch digest or an enclave's MRENCLAVE
    Measure(attest::measure::Args),
    /// Check an enclave's evidence against a policy
    Verify(attest::verify::EvidenceArgs),
    /// Check a bare SEV-SNP report from any VM
    VerifySnp(attest::verify::ReportArgs),
    /// Show what evidence, a report, an enclave or an image says, without judging it
    Inspect(attest::inspect::Args),
    /// Turn enclaves' evidence into tokens that Vault and other secret stores accept
    #[cfg(feature = "serve")]
    Serve(serve::Args),
    /// Make the file of keys for `nsgx serve`, or add the next key to it
    #[cfg(feature = "serve")]
    RotateKeys(serve::RotateArgs),
    /// Check what this machine can do, and name the cure for what it can't
    #[cfg(feature = "vm")]
    Doctor(doctor::Args),
    /// Patch Intel's SGX SDK, or run Rust enclaves for cargo
    #[cfg(feature = "vm")]
    #[command(subcommand)]
    Sdk(sdk::Command),
    /// The parts that run on a Kubernetes node
    #[cfg(feature = "node")]
    #[command(subcommand)]
    Node(node::Command),
    /// Print the script that completes nsgx's commands and options in a shell
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    match cli.command {
        #[cfg(feature = "vm")]
        Command::Run(args) => run::main(args),
        #[cfg(feature = "vm")]
        Command::Exec(args) => run::exec::main(args),
        #[cfg(feature = "vm")]
        Command::Ps(args) => named::finish(named::ps(&args)),
        #[cfg(feature = "vm")]
        Command::Logs(args) => named::finish(named::logs(&args)),
        #[cfg(feature = "vm")]
        Command::Stop(args) => named::finish(named::stop(&args)),
        #[cfg(feature = "vm")]
        Command::Image(args) => image::main(args),
        Command::Measure(args) => attest::measure::main(&args),
        Command::Verify(args) => attest::verify::evidence(&args),
        Command::VerifySnp(args) => attest::verify::report(&args),
        Command::Inspect(args) => attest::inspect::main(&args),
        #[cfg(feature = "serve")]
        Command::Serve(args) => serve::main(args),
        #[cfg(feature = "serve")]
        Command::RotateKeys(args) => serve::rotate(&args),
        #[cfg(feature = "vm")]
        Command::Doctor(args) => doctor::main(&args),
        #[cfg(feature = "vm")]
        Command::Sdk(command) => sdk::main(command),
        #[cfg(feature = "node")]
        Command::Node(command) => node::main(command),
        Command::Completions(args) => completions::main(&args, Cli::command()),
    }
}

/// Prints help or a usage error. `run` and `exec` pass on a program's status, so their own is 125.
fn usage(error: &clap::Error) -> ExitCode {
    // An error quotes the arguments, so it is made again from ones that are only text.
    let plain = std::env::args_os().map(|arg| match arg.to_string_lossy() {
        text if text.contains(message::is_active) => message::plain(&text).into(),
        _ => arg.clone(),
    });
    // With the stream closed there is nobody to tell.
    match Cli::try_parse_from(plain) {
        Err(plain) => drop(plain.print()),
        Ok(_) => message::tell(&error.to_string()),
    }
    let is_run = cfg!(feature = "vm")
        && std::env::args_os().nth(1).is_some_and(|arg| arg == "run" || arg == "exec");
    match (error.use_stderr(), is_run) {
        (false, _) => ExitCode::SUCCESS,
        (true, true) => ExitCode::from(125),
        (true, false) => ExitCode::from(2),
    }
}
