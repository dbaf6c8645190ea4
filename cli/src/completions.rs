//! `nsgx completions`: the script that makes a shell complete this command's words.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn main(args: &Args, mut command: clap::Command) -> ExitCode {
    // The generator would panic if its output failed.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "nsgx", &mut script);
    match std::io::stdout().write_all(&script) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            crate::message::tell(&format!("cannot write the completions: {error}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
