//! Works out what the guest will run.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nsgx_link::Job;
use nsgx_link::view::View;

use super::files::{self, Rules};
use super::{Args, stdio};
use crate::oci::{Image, User};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Between the fork and the exec, this is the guest's init.
const INIT: &str = "/proc/self/exe";

type Environment = BTreeMap<OsString, OsString>;

/// `hidden` are paths, without symbolic links, that the guest must never see.
pub fn plan(args: &Args, hidden: impl Iterator<Item = PathBuf>) -> Result<(Job, Rules)> {
    let standard =
        [("PATH", DEFAULT_PATH), ("HOME", "/root"), ("TERM", "dumb"), ("LANG", "C.UTF-8")]
            .map(|(name, default)| (name.into(), std::env::var_os(name).unwrap_or(default.into())));
    let env = standard.into_iter().chain(given(&args.env)).collect();
    let name = args.command.first().map(|name| &**name);
    let (program, view, rules) = files::plan(&args.files, name, &env, hidden)?;
    let job = match program {
        Some(program) => job(args, program.into(), args.command.clone(), env, view),
        None => {
            job(args, INIT.into(), vec!["nsgx-guest".into(), nsgx_link::IDLE.into()], env, view)
        }
    };
    Ok((job, rules))
}

/// The same for an image, by the rules of `docker run`.
pub fn plan_image(
    args: &Args,
    image: &mut Image,
    hidden: impl Iterator<Item = PathBuf>,
) -> Result<(Job, Rules)> {
    let Image { settings, tree } = image;
    let words = |words: &Option<Vec<String>>| words.iter().flatten().map(OsString::from).collect();
    let (entrypoint, usual): (Vec<_>, _) = match &args.entrypoint {
        Some(program) => (vec![program.clone()], Vec::new()),
        None => (words(&settings.entrypoint), words(&settings.cmd)),
    };
    let entrypoint = if entrypoint == [""] { Vec::new() } else { entrypoint };
    let command =
        [entrypoint, if args.command.is_empty() { usual } else { args.command.clone() }].concat();
    let program = command.first().context("the image has no command; give one after --")?.clone();

    let user =
        User::find(tree, args.files.user.as_ref().or(settings.user.as_ref()).map_or("", |it| it))?;
    let mut standard =
        vec![("PATH", DEFAULT_PATH), ("HOME", &user.home), ("HOSTNAME", "localhost")];
    standard.extend(
        matches!(stdio::input(), nsgx_link::Input::Terminal(_)).then_some(("TERM", "xterm")),
    );
    standard.extend(settings.env.iter().flatten().filter_map(|variable| variable.split_once('=')));
    let standard = standard.into_iter().map(|(name, value)| (name.into(), value.into()));
    let env = standard.chain(given(&args.env)).collect();

    let mut dir = Path::new("/").join(settings.working_dir.as_deref().unwrap_or_default());
    dir.extend(&args.workdir);
    let (view, rules) = files::plan_volumes(&args.files, dir, user, hidden)?;
    Ok((
        Job { stop_signal: settings.stop_signal.clone(), ..job(args, program, command, env, view) },
        rules,
    ))
}

fn job(
    args: &Args,
    program: OsString,
    command: Vec<OsString>,
    env: Environment,
    view: View,
) -> Job {
    let input = stdio::input();
    Job {
        program,
        args: command,
        env: env.into_iter().collect(),
        view,
        net: args.net,
        residents: args.residents.clone(),
        published: args.publish.iter().map(|port| port.guest).collect(),
        forwarded: args.forward.iter().map(|port| port.guest).collect(),
        input,
        has_one_output: args.detach || stdio::has_one_output(input),
        stop_signal: None,
    }
}

/// The variables of `--env`.
pub fn given(env: &[(OsString, Option<OsString>)]) -> impl Iterator<Item = (OsString, OsString)> {
    env.iter().filter_map(|(name, value)| {
        Some((name.clone(), value.clone().or_else(|| std::env::var_os(name))?))
    })
}
