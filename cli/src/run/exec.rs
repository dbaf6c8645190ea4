//! `nsgx exec`: runs a further program in a named VM, over a link of its own to the guest's agent.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::builder::{OsStringValueParser, TypedValueParser};
use nsgx_link::{Exec, ToGuest};

use super::agent::Work;
use super::ports::Ports;
use super::session::Session;
use super::{args, files, job, stdio};
use crate::named::{Folder, Name};

#[derive(clap::Args)]
#[command(after_help = "The exit status is as for `nsgx run`.")]
pub struct Args {
    /// Set a variable, beside those of the VM's program; K alone passes on the host's value
    #[arg(long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(args::variable))]
    env: Vec<(OsString, Option<OsString>)>,
    /// The working directory in the guest [default: the current one if the VM shares it, or else
    /// that of the VM's program]
    #[arg(long, value_name = "DIR")]
    workdir: Option<OsString>,
    /// Run as this user [default: that of the VM's program]
    #[arg(long, value_name = "UID[:GID]")]
    user: Option<String>,
    /// Kill the program after this long
    #[arg(long, value_name = "SECONDS", value_parser = args::seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    folder: Folder,
    name: Name,
    /// The program and its arguments. It is looked for in the guest
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    /// The program of an `nsgx run`, in a VM that is there already.
    pub fn of(run: super::Args, name: Name) -> Self {
        let super::Args { env, files, timeout, state, command, .. } = run;
        Self {
            env,
            workdir: None,
            user: files.user,
            timeout,
            folder: Folder { state },
            name,
            command,
        }
    }
}

pub fn main(args: Args) -> ExitCode {
    ExitCode::from(super::report(exec(args)))
}

fn exec(args: Args) -> Result<u8> {
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let socket = args.folder.find(&args.name)?.connect()?;
    let input = stdio::input();
    let exec = Exec {
        args: args.command,
        env: job::given(&args.env).collect(),
        dir: args.workdir,
        here: std::env::current_dir().ok().map(Into::into),
        user: args.user.as_deref().map(files::numeric_user).transpose()?,
        input,
        has_one_output: stdio::has_one_output(input),
    };
    let work = Work {
        start: ToGuest::Exec(Box::new(exec)),
        input,
        ports: Ports::default(),
        detached: None,
    };
    match super::conclude(Session::new()?.run(socket, work, deadline)?.0, args.timeout)? {
        Ok(status) => Ok(status),
        Err(Some(cause)) => bail!(cause),
        Err(None) => bail!("the VM {} has ended", args.name),
    }
}
