//! `nsgx run --disk`, with the firmware's shell for a guest. `packages.rs` boots Debian.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::Command;

use nsgx_tests::{Running, Sandbox, Signal, nsgx, output, skip_test};

const PROMPT: &str = "Shell> ";

fn run(sandbox: &Sandbox, disk: &str, options: &[&str]) -> Command {
    let mut command = nsgx();
    command.current_dir(sandbox.dir()).args(["run", "--platform", "emulator", "--disk", disk]);
    command.args(options).arg("--state").arg(sandbox.state());
    command.args(["--timeout", "900"].iter().filter(|_| !options.contains(&"--timeout")));
    command
}

fn blank_disk(sandbox: &Sandbox, name: &str) {
    File::create(sandbox.dir().join(name)).unwrap().set_len(1 << 20).unwrap();
}

#[test]
fn the_console_and_the_disk_last_through_a_reboot_until_power_off() {
    let (sandbox, name) = (Sandbox::new(), "file=a, disk");
    fs::write(sandbox.dir().join(name), b"its first sector".repeat(1 << 16)).unwrap();
    let mut vm = Running::start(&mut run(&sandbox, name, &["--boot-log", "log"]));
    vm.expect_stderr("SSH port is at 127.0.0.1:");
    vm.expect(PROMPT);
    output(&mut run(&sandbox, name, &[])).failure(125, "another VM is using it");
    vm.send("reset\r");
    vm.expect("UEFI Interactive Shell");
    vm.expect(PROMPT);
    vm.send("dblk blk0\r");
    vm.expect("*its first sector*");
    vm.expect(PROMPT);
    vm.send("reset -s\r");
    vm.wait().success();
    let log = fs::read(sandbox.dir().join("log")).unwrap();
    assert_eq!(String::from_utf8_lossy(&log).matches("UEFI Interactive Shell").count(), 2);
}

#[test]
fn a_full_host_disk_gives_the_guest_an_error() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.dir().join("small")).unwrap();
    let in_namespace = |script: &str| {
        let mut command = Command::new("unshare");
        command.current_dir(sandbox.dir()).args(["-rm", "sh", "-ec", script, "sh"]);
        command
    };
    if output(&mut in_namespace("mount -t tmpfs none small")).status != 0 {
        return skip_test("this machine allows no mount namespace, in which to fill a disk");
    }
    let mut command = in_namespace(
        r#"mount -t tmpfs -o size=1M none small
        PATH=$PATH:/sbin mkfs.vfat -C disk 16384 >&2; cp --sparse=always disk small
        cat /dev/zero >small/rest || exec "$@""#,
    );
    let inner = run(&sandbox, "small/disk", &[]);
    let mut vm = Running::start(command.arg(inner.get_program()).args(inner.get_args()));
    vm.expect(PROMPT);
    vm.send("mkdir fs0:\\folder\r");
    vm.expect("unable to create");
    vm.expect(PROMPT);
    vm.send("reset -s\r");
    vm.wait().success();
}

#[test]
fn a_timeout_or_a_second_signal_cuts_the_power() {
    let sandbox = Sandbox::new();
    blank_disk(&sandbox, "disk");
    output(&mut run(&sandbox, "disk", &["--timeout", "0.5"])).failure(124, "timed out");
    let mut vm = Running::start(&mut run(&sandbox, "disk", &[]));
    vm.expect_stderr("SSH port");
    vm.signal(Signal::SIGTERM);
    vm.expect_stderr("shutting the guest down");
    vm.signal(Signal::SIGINT);
    assert_eq!(vm.wait().status, 128 + Signal::SIGTERM as i32);
}

#[test]
fn bad_disks_and_options_give_125_and_the_cure() {
    let sandbox = Sandbox::new();
    blank_disk(&sandbox, "disk");
    blank_disk(&sandbox, "raw.qcow2");
    fs::write(sandbox.dir().join("short"), "short").unwrap();
    for name in ["disguised", "broken.qcow2"] {
        fs::write(sandbox.dir().join(name), b"QFI\xfb".repeat(256)).unwrap();
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let busy = format!("{}:22", listener.local_addr().unwrap().port());
    let cases: [(&str, &[&str], &str); 11] = [
        ("missing", &[], "No such file"),
        (".", &[], "not a file"),
        ("short", &[], "smaller than one sector"),
        ("raw.qcow2", &[], "not in the qcow2 format"),
        ("disguised", &[], "name it *.qcow2"),
        ("broken.qcow2", &[], "QEMU failed"),
        ("disk", &["--publish", &busy], "cannot listen"),
        ("disk", &["--publish", "[::1]:2222:22"], "only IPv4"),
        ("disk", &["--publish", "0.0.0.0:2222:22"], "needs --net"),
        ("disk", &["--mount", "."], "cannot be used with"),
        ("disk", &["true"], "cannot be used with"),
    ];
    for (disk, options, cause) in cases {
        output(&mut run(&sandbox, disk, options)).failure(125, cause);
    }
}
