//! What there is to run.

use std::env;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::{Platform, io};

/// A suite for software that no registry has. It runs only if a variable names an installed copy.
pub struct Installed {
    suite: &'static str,
    pub variable: &'static str,
    pub title: &'static str,
    /// How the names of its targets start.
    pub targets: &'static str,
}

pub const INSTALLED: [Installed; 2] = [
    Installed { suite: "intel", variable: "SGX_SDK", title: "Intel's SDK", targets: "spare.sdk." },
    Installed { suite: "gramine", variable: "GRAMINE", title: "Gramine", targets: "gramine." },
];

impl Installed {
    pub fn is_here(&self) -> bool {
        env::var_os(self.variable).is_some_and(|path| !path.is_empty())
    }
}

/// One `[[run]]` of a suite's `runs.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    name: String,
    meter: Meter,
    /// For `nsgx run`.
    #[serde(default)]
    options: Vec<String>,
    /// A variable of the host's that names a folder. The guest gets both.
    pub shares: Option<String>,
    command: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Meter {
    Instructions,
    Exits,
}

pub enum Job {
    Guest { suite: &'static str, run: Run },
    Crypto,
    Verifier,
    Serve,
    Boot,
    Start,
    Io,
}

impl Run {
    /// `--quick` is the first argument of a suite's own program, and the last of a shell.
    pub fn command(&self, quick: bool) -> Vec<&str> {
        let mut words: Vec<&str> = self.command.iter().map(String::as_str).collect();
        if quick {
            let is_own = words.first().is_some_and(|program| program.starts_with("./"));
            words.insert(if is_own { 1 } else { words.len() }, "--quick");
        }
        words
    }

    /// The options of `nsgx run` that this run needs.
    pub fn options(&self, platform: Platform) -> Vec<String> {
        let mut options = Vec::new();
        let mut given = self.options.iter();
        while let Some(option) = given.next() {
            match (platform, option.as_str()) {
                (Platform::Snp, "--emulator") => drop(given.next()),
                (Platform::Snp, joined) if joined.starts_with("--emulator=") => {}
                _ => options.push(option.clone()),
            }
        }
        let meter = match (platform, self.meter) {
            (Platform::Snp, _) => "cycles",
            (_, Meter::Instructions) => "instructions",
            (_, Meter::Exits) => "exits",
        };
        if platform == Platform::Emulator {
            options.extend(["--emulator".into(), format!("meter={meter}")]);
            // It would spare exits, and no host of an SVSM is known to offer it.
            options.extend(["--emulator".into(), "hide=pv-eoi".into()]);
        }
        options.extend(["--env".into(), format!("NSGX_METER={meter}")]);
        options
    }
}

impl Job {
    pub fn name(&self) -> String {
        match self {
            Self::Guest { suite, run } => format!("{suite}.{}", run.name),
            Self::Crypto => "crypto".into(),
            Self::Verifier => "verifier".into(),
            Self::Serve => "serve".into(),
            Self::Io => "io".into(),
            Self::Boot => "boot".into(),
            Self::Start => "start".into(),
        }
    }

    /// Only a guest whose clock counts instructions is blind to the host's load.
    pub fn can_share(&self, platform: Platform) -> bool {
        platform == Platform::Emulator
            && matches!(self, Self::Guest { run, .. } if run.meter == Meter::Instructions)
    }

    fn answers_to(&self, name: &str) -> bool {
        self.name() == name
            || matches!(self, Self::Guest { suite, run } if *suite == name || run.name == name)
    }
}

pub fn load(platform: Platform) -> Result<Vec<Job>> {
    let mut jobs = Vec::new();
    let installed = INSTALLED.iter().filter(|each| each.is_here()).map(|each| each.suite);
    for suite in ["micro", "apps"].into_iter().chain(installed) {
        let path = format!("bench/{suite}/runs.toml");
        let read = || parse(suite, &std::fs::read_to_string(&path)?);
        jobs.extend(read().with_context(|| format!("cannot read {path}"))?);
    }
    jobs.extend([Job::Crypto, Job::Verifier, Job::Serve]);
    if platform == Platform::Emulator {
        jobs.extend([Job::Boot, Job::Start]);
        jobs.extend(io::stock_virtiofsd().map(|_| Job::Io));
    }
    Ok(jobs)
}

fn parse(suite: &'static str, text: &str) -> Result<Vec<Job>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        run: Vec<Run>,
    }
    let runs = toml::from_str::<File>(text)?.run;
    for (index, Run { name, .. }) in runs.iter().enumerate() {
        ensure!(runs[..index].iter().all(|run| run.name != *name), "two runs are named {name}");
    }
    Ok(runs.into_iter().map(|run| Job::Guest { suite, run }).collect())
}

/// No names select all.
pub fn select(mut jobs: Vec<Job>, names: &[String]) -> Result<Vec<Job>> {
    for name in names {
        ensure!(
            jobs.iter().any(|job| job.answers_to(name)),
            "there is no run or suite '{name}' (intel needs SGX_SDK, gramine GRAMINE, and io a \
             virtiofsd); there are: {}",
            jobs.iter().map(Job::name).collect::<Vec<_>>().join(" ")
        );
    }
    jobs.retain(|job| names.is_empty() || names.iter().any(|name| job.answers_to(name)));
    Ok(jobs)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUNS: &str = r#"
        [[run]]
        name = "calls"
        meter = "instructions"
        command = ["./micro", "calls"]

        [[run]]
        name = "threads"
        meter = "exits"
        options = ["--emulator", "threads=parallel", "--cpus", "2", "--emulator=pages=4k"]
        command = ["./micro", "threads"]
    "#;

    fn jobs() -> Vec<Job> {
        parse("micro", RUNS).unwrap().into_iter().chain([Job::Boot]).collect()
    }

    #[test]
    fn names_select_runs_and_suites() {
        let selected = |name: &str| {
            let jobs = select(jobs(), &[name.into()]).ok()?;
            Some(jobs.iter().map(Job::name).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(selected("micro").unwrap(), "micro.calls micro.threads");
        assert_eq!(selected("calls").unwrap(), "micro.calls");
        assert_eq!(selected("micro.threads").unwrap(), "micro.threads");
        assert_eq!(selected("boot").unwrap(), "boot");
        assert_eq!(selected("call"), None);
        assert_eq!(select(jobs(), &[]).unwrap().len(), 3);
    }

    #[test]
    fn hardware_gets_no_switch_of_the_emulators() {
        let Job::Guest { run, .. } = &jobs()[1] else { panic!() };
        assert_eq!(run.options(Platform::Snp).join(" "), "--cpus 2 --env NSGX_METER=cycles");
        assert_eq!(
            run.options(Platform::Emulator).join(" "),
            "--emulator threads=parallel --cpus 2 --emulator=pages=4k \
             --emulator meter=exits --emulator hide=pv-eoi --env NSGX_METER=exits"
        );
    }

    #[test]
    fn quick_reaches_the_program() {
        let command = |text: &str, quick| match &parse("micro", text).unwrap()[0] {
            Job::Guest { run, .. } => run.command(quick).join(" "),
            _ => panic!(),
        };
        assert_eq!(command(RUNS, false), "./micro calls");
        assert_eq!(command(RUNS, true), "./micro --quick calls");
        assert_eq!(command(&RUNS.replace("./micro", "sh"), true), "sh calls --quick");
    }

    #[test]
    fn what_depends_on_real_time_runs_alone() {
        let shared = |on| jobs().iter().map(|job| job.can_share(on)).collect::<Vec<_>>();
        assert_eq!(shared(Platform::Emulator), [true, false, false]);
        assert_eq!(shared(Platform::Snp), [false; 3]);
    }

    #[test]
    fn a_mistake_in_runs_toml_is_refused() {
        for (right, wrong) in [("options", "option"), ("exits", "cycles"), ("threads", "calls")] {
            assert!(parse("micro", &RUNS.replace(right, wrong)).is_err(), "{wrong}");
        }
    }
}
