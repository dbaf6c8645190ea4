//! `nsgx run` with folders of its own.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Output, Running};

/// The `--timeout` of a VM whose test gives none.
const TIMEOUT: &str = "900";
const NOBODY: &str = "65534";

/// A working directory and a state folder, removed on drop.
pub struct Sandbox {
    folder: tempfile::TempDir,
    runs: AtomicU32,
    on_hardware: bool,
    /// The tests run as root, and this sandbox's `nsgx` does not.
    leaves_root: bool,
}

impl Sandbox {
    #[expect(clippy::new_without_default, reason = "it makes folders")]
    pub fn new() -> Self {
        let parent = crate::root().join("target/tmp/sandboxes");
        fs::create_dir_all(&parent).expect("target/ is writable");
        Self::under(&parent)
    }

    fn under(parent: &Path) -> Self {
        crate::require_fresh();
        let parent = parent.canonicalize().expect("it exists");
        let folder = tempfile::tempdir_in(parent).expect("it is writable");
        fs::create_dir(folder.path().join("work")).expect("it is writable");
        Self { folder, runs: AtomicU32::new(0), on_hardware: false, leaves_root: false }
    }

    /// Its `nsgx` is not root, even if the tests are. The guest may lack what was built for them.
    pub fn unprivileged() -> Self {
        if !Self::is_root() {
            return Self::new();
        }
        // That user may have no way into the checkout.
        let sandbox = Self { leaves_root: true, ..Self::under(&std::env::temp_dir()) };
        let mut install = Command::new(crate::root().join("scripts/install.sh"));
        crate::output(install.arg(sandbox.path("prefix"))).success();
        sandbox.give_away();
        sandbox
    }

    /// Whether the tests run as root.
    pub fn is_root() -> bool {
        fs::metadata("/proc/self").expect("/proc is mounted").uid() == 0
    }

    /// Makes all that a test has put here belong to the user of this sandbox's `nsgx`.
    pub fn give_away(&self) {
        if self.leaves_root {
            let owner = format!("{NOBODY}:{NOBODY}");
            crate::output(Command::new("chown").args(["-Rh", &owner]).arg(self.path(""))).success();
        }
    }

    /// For a test that needs none of the emulator's switches, counters, stops, root or ID key.
    /// `make test PLATFORM=snp` runs its VMs on the hardware.
    pub fn on_any_platform() -> Self {
        Self { on_hardware: crate::on_hardware(), ..Self::new() }
    }

    /// The guest's working directory, which it shares with the host.
    pub fn dir(&self) -> PathBuf {
        self.path("work")
    }

    pub fn state(&self) -> PathBuf {
        self.path("state")
    }

    /// A path beside those two, which the guest does not see.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The launch digest and the ID key digest of the VMs that have been started with a state folder.
    #[track_caller]
    pub fn monitor(&self, state: &Path) -> [String; 2] {
        let image = self.path("measured.igvm");
        let mut build = crate::nsgx();
        crate::output(
            build.args(["image", "--id-key"]).arg(state.join("id-key.pem")).arg("-o").arg(&image),
        )
        .success();
        ["launch-digest", "id-key-digest"].map(|field| {
            let measured =
                crate::output(crate::nsgx().args(["measure", "--field", field]).arg(&image));
            measured.success().trim().into()
        })
    }

    /// Makes NAME.sgxs and NAME.sig in the working directory, of an example that takes its settings
    /// from `configure.sh`. Gives the MRENCLAVE.
    #[track_caller]
    pub fn configure(&self, example: &str, name: &str, settings: &str) -> String {
        fs::write(self.dir().join("settings"), settings).expect("it is writable");
        let program = crate::built(&format!("examples/{example}.elf"));
        let script = format!(
            "source {:?}/scripts/enclave-env.sh; {0:?}/examples/secrets/configure.sh {program:?} settings {:?} {name}",
            crate::root(),
            crate::built("examples-build/signing-key.pem")
        );
        crate::bash(&self.dir(), &script).success().trim().into()
    }

    /// `nsgx run` with these options. Unless they say otherwise it uses the emulator, this
    /// sandbox's folders and a timeout, and the guest can read what was built for the tests.
    pub fn run(&self, options: &[&str]) -> Run {
        let number = self.runs.fetch_add(1, Ordering::Relaxed);
        let log = self.path(&format!("boot-{number}.log"));
        let stats = self.path(&format!("stats-{number}.json"));
        let state = self.state();
        let mut command = crate::nsgx();
        if self.leaves_root {
            command = Command::new("setpriv");
            command.args(["--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"]);
            command.arg(self.path("prefix/bin/nsgx")).env("HOME", self.path("home"));
        }
        command.current_dir(self.dir()).env("LANG", "C.UTF-8").arg("run").args(options);
        command.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        command.env("XDG_CACHE_HOME", self.path("cache")).env("DOCKER_CONFIG", self.path("docker"));
        if let Some(qemu) = std::env::var_os("NSGX_TEST_QEMU").filter(|_| self.on_hardware) {
            command.arg("--qemu").arg(qemu);
        }
        let defaults = [
            ("--platform", OsStr::new(if self.on_hardware { "snp" } else { "emulator" })),
            ("--timeout", OsStr::new(TIMEOUT)),
            ("--state", state.as_os_str()),
            ("--boot-log", log.as_os_str()),
            ("--stats", stats.as_os_str()),
        ];
        for (option, value) in defaults.into_iter().filter(|(name, _)| !options.contains(name)) {
            command.arg(option).arg(value);
        }
        let has_choice = !options.iter().any(|option| ["--residents", "--disk"].contains(option));
        if let Some(mode) = std::env::var_os("NSGX_TEST_RESIDENTS").filter(|_| has_choice) {
            command.arg("--residents").arg(mode);
        }
        let has_own_files = options.iter().any(|option| ["--oci", "--disk"].contains(option));
        for folder in ["tests", "examples", "fortanix/bin"] {
            let path = crate::root().join("target").join(folder);
            if path.exists() && !self.leaves_root && !has_own_files {
                command.arg("--mount").arg(format!("{}:ro", path.display()));
            }
        }
        Run { command, files: (log, stats) }
    }
}

/// An `nsgx run` that lacks only its program.
pub struct Run {
    command: Command,
    files: (PathBuf, PathBuf),
}

impl Run {
    /// Sets a variable of `nsgx` itself.
    pub fn host_env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Has another program start `nsgx`, whose command line follows that program's arguments.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        let inner = std::mem::replace(&mut self.command, Command::new(wrapper[0]));
        self.command.args(&wrapper[1..]).arg(inner.get_program()).args(inner.get_args());
        self.command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        self.command.current_dir(inner.get_current_dir().expect("`Sandbox::run` set it"));
        self
    }

    /// Starts the program and returns at once.
    pub fn start(mut self, program: &[&str]) -> Running {
        let mut running = Running::start(self.command.arg("--").args(program));
        running.files = Some(self.files);
        running
    }

    /// Runs the program to its end, with empty input.
    #[track_caller]
    pub fn output(self, program: &[&str]) -> Output {
        self.start(program).wait()
    }

    /// Runs a shell script to its end.
    #[track_caller]
    pub fn script(self, script: &str) -> Output {
        self.output(&["sh", "-c", script])
    }

    /// Boots a VM that takes one command after another.
    pub fn shell(self) -> Shell {
        Shell(self.start(&["sh"]))
    }
}

/// A VM with a shell in it.
pub struct Shell(Running);

impl Shell {
    /// A shell that was started in another way, such as by SSH.
    pub fn new(shell: Running) -> Self {
        Self(shell)
    }

    /// Runs a script in a subshell, with empty input. What it puts in the background keeps
    /// running, and should have its output redirected. Panics if the VM ends meanwhile.
    #[track_caller]
    pub fn sh(&mut self, script: &str) -> Output {
        const END: &str = "<end of command>";
        self.0.send(format!("({script}\n) </dev/null; echo \"{END}$?\"; echo '{END}' >&2\n"));
        let stdout = self.0.expect(END);
        let status = self.0.expect("\n").parse().expect("the shell printed a status");
        let stderr = self.0.expect_stderr(&format!("{END}\n"));
        Output { status, stdout, stderr, ..Output::default() }
    }

    /// Runs a last script, and returns how `nsgx run` ended. The script may stop the VM.
    #[track_caller]
    pub fn finish_with(self, script: &str) -> Output {
        self.0.send(format!("({script}\n) </dev/null; exit\n"));
        self.0.wait()
    }

    /// Ends the VM, which must still be well. The result has its boot log and statistics.
    #[track_caller]
    pub fn finish(self) -> Output {
        let output = self.finish_with("true");
        output.success();
        output
    }
}
