//! The guest's init: it sets the system up, serves quotes, and runs one program for `nsgx run`.
//! Its own stderr is the boot log. In a full guest, systemd runs it for the quotes alone.

mod aesm;
mod agent;
mod libraries;
mod ports;
mod program;
mod quote;
mod root;
mod server;
mod service;
mod sys;
mod system;

use std::process::ExitCode;

fn main() -> ExitCode {
    if std::env::args_os().skip(1).eq(["serve-quotes"]) {
        let Err(error) = service::run() else { return ExitCode::SUCCESS };
        eprintln!("nsgx-guest: {error:#}");
        return ExitCode::FAILURE;
    }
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
