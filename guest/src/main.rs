//! The guest's init: it sets the system up, serves quotes, and runs one program for `nsgx run`.
//! Its own stderr is the boot log. In a full guest, systemd runs it for the quotes alone,
//! and a container engine as `nsgx-runtime`.

mod aesm;
mod agent;
mod children;
mod exec;
mod libraries;
mod ports;
mod program;
mod quote;
mod root;
mod runtime;
mod server;
mod service;
mod sys;
mod system;

use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut args = std::env::args_os();
    let is_runtime = args.next().is_some_and(|name| Path::new(&name).ends_with(runtime::NAME));
    let result = match args.next().as_ref().and_then(|command| command.to_str()) {
        _ if is_runtime => runtime::run(),
        Some("serve-quotes") => service::run(),
        Some(nsgx_link::IDLE) => loop {
            nix::unistd::pause();
        },
        _ => return init(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("nsgx-guest: {error:#}");
    ExitCode::FAILURE
}

fn init() -> ExitCode {
    // Setting up and cleaning up would wreck any other system.
    if std::process::id() != 1 {
        eprintln!("this program is the init of the VMs that `nsgx run` starts; use that command");
        return ExitCode::FAILURE;
    }
    if let Err(error) = agent::run() {
        eprintln!("nsgx-guest: {error:#}");
    }
    let Err(error) = nix::sys::reboot::reboot(nix::sys::reboot::RebootMode::RB_POWER_OFF);
    eprintln!("nsgx-guest: cannot power off: {error}");
    ExitCode::FAILURE
}
