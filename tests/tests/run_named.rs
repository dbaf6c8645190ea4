//! VMs that have a name: `--detach`, `nsgx exec`, `ps`, `logs` and `stop`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nsgx_tests::{Output, Running, Sandbox, Signal, bash, bulk_data, nsgx, output, root, text};

/// Stops its VMs when the test ends, however that is.
struct Named(Sandbox);

impl Named {
    fn command(&self, verb: &str, arguments: &[&str]) -> Command {
        let mut command = nsgx();
        command
            .current_dir(self.0.dir())
            .arg(verb)
            .arg("--state")
            .arg(self.0.state())
            .args(arguments);
        command
    }

    fn nsgx(&self, verb: &str, arguments: &[&str]) -> Output {
        output(&mut self.command(verb, arguments))
    }

    fn sh(&self, script: &str) -> Output {
        self.nsgx("exec", &["vm", "--", "sh", "-c", script])
    }

    fn start(&self, script: &str) -> Running {
        Running::start(&mut self.command("exec", &["vm", "--", "sh", "-c", script]))
    }

    fn listed(&self) -> serde_json::Value {
        serde_json::from_str(self.nsgx("ps", &["--all", "--json"]).success()).unwrap()
    }
}

impl Drop for Named {
    fn drop(&mut self) {
        self.nsgx("stop", &["--time", "0", "vm"]);
    }
}

#[test]
fn exec_runs_programs_as_run_does_in_a_vm_that_only_waits() {
    let named = Named(Sandbox::on_any_platform());
    let checkout = format!("{}:ro", text(root().join("target/examples-build")));
    let options =
        ["--name", "vm", "--detach", "--env", "A=vm", "--env", "B=vm", "--mount", &checkout];
    let path = format!("{}:/usr/bin:/bin", text(root().join("target/fortanix/bin")));
    named.0.run(&options).host_env("PATH", path).output(&[]).success();
    named.0.run(&options).output(&[]).failure(125, "a VM named vm is running");

    let first = named.sh("echo kept >/tmp/file; echo $A $PWD; echo error >&2; exit 7");
    assert_eq!((first.status, &*first.stderr), (7, "error\n"));
    assert_eq!(first.stdout, format!("vm {}\n", text(named.0.dir())));
    let options = ["--env", "B=exec", "--user", "5:6", "--workdir", "/tmp", "vm", "sh", "-c"];
    let second =
        named.nsgx("exec", &[&options[..], &["cat file; echo $A $B $(id -u) $(id -G)"]].concat());
    assert_eq!(second.success(), "kept\nvm exec 5 6\n");
    for (arguments, status, cause) in [
        (&["vm", "absent"][..], 127, "cannot run absent"),
        (&["vm", "/etc/passwd"], 126, "Permission denied"),
        (&["--workdir", "/absent", "vm", "true"], 125, "cannot enter /absent"),
        (&["--timeout", "1", "vm", "sleep", "900"], 124, "timed out"),
        (&["other", "true"], 125, "no VM named other"),
        (&["../vm", "true"], 125, "letters"),
    ] {
        named.nsgx("exec", arguments).failure(status, cause);
    }

    fs::write(named.0.dir().join("data"), bulk_data()).unwrap();
    let exec =
        format!("'{}' exec --state '{}' vm --", text(nsgx().get_program()), text(named.0.state()));
    let at_once = format!(
        "for n in 1 2 3 4; do {exec} cat <data >copy$n & done; wait; for n in 1 2 3 4; do cmp data copy$n; done"
    );
    bash(&named.0.dir(), &at_once).success();
    let on_terminal = format!("script -qec \"{exec} tty\" /dev/null");
    assert!(bash(&named.0.dir(), &on_terminal).success().contains("/dev/pts/"));

    let mut interrupted =
        named.start("trap 'exit 9' TERM; echo ready; sleep 900 >/dev/null 2>&1 & wait");
    interrupted.expect("ready\n");
    interrupted.signal(Signal::SIGTERM);
    assert_eq!(interrupted.wait().status, 9);
    let pid = named.start("sleep 900 & echo $!").expect("\n");
    let late =
        named.nsgx("exec", &["--timeout", "5", "vm", "sh", "-c", "sleep 900 & echo $!; wait"]);
    late.failure(124, "timed out");
    for pid in [&pid, late.stdout.trim()] {
        named.sh(&format!("while test -e /proc/{pid}/stat; do sleep 0.1; done")).success();
    }
    let kept = named.sh("sleep 900 >/dev/null 2>&1 & echo $!");
    named.sh(&format!("sleep 1; kill {}", kept.success())).success();

    let runner =
        [&*text(nsgx().get_program()), "sdk", "fortanix", "--state", &text(named.0.state())]
            .map(String::from);
    let mut cargo = Command::new(root().join("tests/sdk/fortanix/cargo.sh"));
    cargo.args([
        "test",
        "--config",
        &format!("target.x86_64-fortanix-unknown-sgx.runner={runner:?}"),
    ]);
    assert!(output(cargo.env("NSGX_VM", "vm")).success().contains("test result: ok. 2 passed"));
    assert_ne!(named.sh("cat /sys/kernel/nsgx/entries").success(), "0\n");

    let mut last = named.start("echo ready; exec sleep 900");
    last.expect("ready\n");
    named.nsgx("stop", &["vm"]).success();
    assert_eq!(last.wait().status, 137);
    named.sh("true").failure(125, "has ended");
    assert_eq!(named.listed()[0]["status"], 143);
}

#[test]
fn a_detached_program_is_listed_logged_and_stopped_by_its_owner_alone() {
    let named = Named(Sandbox::on_any_platform());
    assert_eq!(named.nsgx("ps", &[]).success(), "NAME  STATUS  PORTS  RUNS\n");
    let detached = ["--name", "vm", "--detach"];
    named.0.run(&detached).output(&["./absent"]).failure(127, "no such file");

    let script =
        "trap 'echo ignored' TERM; echo out; echo error >&2; while :; do sleep 1; done # \x1b";
    assert_eq!(named.0.run(&detached).script(script).success(), "");
    let mut follower = Running::start(&mut named.command("logs", &["--follow", "vm"]));
    follower.expect("out\nerror\n");
    let listed = named.nsgx("ps", &[]);
    assert!(
        listed.success().contains("vm    up ") && listed.stdout.ends_with("# \\u{1b}\n"),
        "{listed}"
    );

    let folder = named.0.state().join("runs/nsgx-vm-vm");
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    if Sandbox::is_root() {
        std::os::unix::fs::chown(&folder, Some(65534), None).unwrap();
        let refused = named.sh("true");
        std::os::unix::fs::chown(&folder, Some(0), None).unwrap();
        refused.failure(125, "another user's");
    }

    named.nsgx("stop", &["--time", "3", "vm"]).success();
    assert_eq!(follower.wait().success(), "ignored\n");
    assert_eq!(named.nsgx("logs", &["vm"]).success(), "out\nerror\nignored\n");
    assert_eq!(named.nsgx("ps", &[]).success().lines().count(), 1);
    assert!(named.nsgx("ps", &["--all"]).success().contains("exited 137"));
    named.nsgx("stop", &["vm"]).success();
    named.nsgx("logs", &["other"]).failure(1, "no VM named other");
}
