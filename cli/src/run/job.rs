//! Works out what the guest will run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use nsgx_link::Job;

use super::files::{self, Rules};
use super::{Args, stdio};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// `hidden` are paths, without symbolic links, that the guest must never see.
pub fn plan(args: &Args, hidden: impl Iterator<Item = PathBuf>) -> Result<(Job, Rules)> {
    let env = environment(args);
    let (program, view, rules) = files::plan(&args.files, &args.command[0], &env, hidden)?;
    let input = stdio::input();
    let job = Job {
        program: program.into(),
        args: args.command.clone(),
        env: env.into_iter().collect(),
        view,
        net: args.net,
        residents: args.residents.clone(),
        published: args.publish.iter().map(|port| port.guest).collect(),
        forwarded: args.forward.iter().map(|port| port.guest).collect(),
        input,
        has_one_output: stdio::has_one_output(input),
    };
    Ok((job, rules))
}

fn environment(args: &Args) -> BTreeMap<OsString, OsString> {
    let standard =
        [("PATH", DEFAULT_PATH), ("HOME", "/root"), ("TERM", "dumb"), ("LANG", "C.UTF-8")]
            .map(|(name, default)| (name.into(), std::env::var_os(name).unwrap_or(default.into())));
    let given = args.env.iter().filter_map(|(name, value)| {
        Some((name.clone(), value.clone().or_else(|| std::env::var_os(name))?))
    });
    standard.into_iter().chain(given).collect()
}
