//! `nsgx sdk`: what joins nsgx to the tools that build enclaves.

mod fortanix;
mod intel;
mod patch;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy an installed Intel SGX SDK into one whose programs enter enclaves by ioctl and find
    /// nsgx's quote libraries
    Patch(patch::Args),
    /// Run what cargo built for x86_64-fortanix-unknown-sgx; this is a `runner` for cargo
    Fortanix(Box<fortanix::Args>),
}

pub fn main(command: Command) -> ExitCode {
    let (result, failure) = match command {
        Command::Patch(args) => (patch::run(&args).map(|()| ExitCode::SUCCESS), 1),
        Command::Fortanix(args) => (fortanix::run(*args), nsgx_link::STATUS_FAILED),
    };
    result.unwrap_or_else(|error| {
        crate::message::tell(&format!("{error:#}"));
        ExitCode::from(failure)
    })
}
