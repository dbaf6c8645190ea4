//! How `nsgx run` fails: with a shell's status or a sentence, and with no QEMU left behind.

use std::fs;
use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use nsgx_tests::{Running, Sandbox, Signal, nsgx, output, text, write_script};

#[track_caller]
fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    for _ in 0..3000 {
        if let Some(value) = poll() {
            return value;
        }
        thread::sleep(Duration::from_millis(50));
    }
    panic!("it did not happen");
}

/// Starts a VM, and returns once its QEMU runs.
fn start(sandbox: &Sandbox) -> (Running, u32) {
    let vm = sandbox.run(&[]).start(&["sleep", "999"]);
    let qemu = eventually(|| vm.children().into_iter().find(|&child| is_live_qemu(child)));
    (vm, qemu)
}

fn is_live_qemu(id: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or_default();
    stat.contains("(qemu-system") && !stat.contains(") Z ")
}

#[test]
fn a_program_that_cannot_run_gives_a_shells_status() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.dir().join("plain"), "text").unwrap();
    write_script(sandbox.dir().join("orphan"), "#!/no/such/interpreter\n");
    for (program, status, cause) in [
        ("no-such-command", 127, "no-such-command: command not found"),
        ("./missing", 127, "./missing: no such file"),
        ("orphan", 127, "try ./orphan"),
        ("./plain", 126, "permission denied"),
        ("/usr", 126, "is a directory"),
        // Only the guest finds this out.
        ("./orphan", 127, "its interpreter"),
    ] {
        sandbox.run(&[]).output(&[program]).failure(status, cause);
    }
}

#[test]
fn bad_options_give_125_and_the_cure() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.dir().join("file"), "not an image").unwrap();
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let publish = format!("{}:80", busy.local_addr().unwrap().port());
    let cases: [(&[&str], &str); 17] = [
        (&["--publish", &publish], "give --publish another"),
        (&["--publish", "80"], "such as 8080:80"),
        (&["--platform", "snp", "--qemu", "/bin/false"], "never falls back"),
        (&["--cpus", "0"], "--cpus"),
        (&["--memory", "1M"], "at least 256M"),
        (&["--memory", "9999G"], "at most"),
        (&["--epc", "lots"], "such as 512M"),
        (&["--epc", "64M", "--epc-max", "16M"], "below --epc"),
        (&["--dir", "missing"], "cannot share"),
        (&["--dir", "file"], "not a folder"),
        (&["--mount", "missing:ro"], "cannot share"),
        (&["--mount", &text(sandbox.state())], "never sees the state folder"),
        (&["--state", "file"], "cannot use the state folder"),
        (&["--image", "file"], "IGVM"),
        (&["--stats", "missing/stats.json"], "cannot write"),
        (&["--emulator", "no-such=1"], "no option"),
        (&["--no-such-option"], "--no-such-option"),
    ];
    for (options, cure) in cases {
        sandbox.run(options).output(&["true"]).failure(125, cure);
    }
    sandbox.run(&[]).output(&[]).failure(125, "PROGRAM");
    assert_eq!(fs::read_to_string(sandbox.dir().join("file")).unwrap(), "not an image");
}

#[test]
fn a_damaged_image_is_refused_on_each_platform() {
    let sandbox = Sandbox::new();
    let path = text(sandbox.path("image.igvm"));
    output(nsgx().args(["image", "-o", &path])).success();
    let good = fs::read(&path).unwrap();
    for field in (0..32).step_by(4) {
        let mut image = good.clone();
        image[field..field + 4].fill(0xff);
        fs::write(&path, image).unwrap();
        for platform in ["emulator", "snp"] {
            let options = ["--image", &path, "--platform", platform, "--qemu", "/bin/false"];
            let end = sandbox.run(&options).output(&["true"]);
            end.failure(125, "not an IGVM file for SEV-SNP");
            assert_eq!(end.stderr.lines().count(), 1, "{end}");
        }
    }
}

#[test]
fn a_vm_that_could_not_boot_is_refused_with_the_limit_also_for_a_disk() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.dir().join("disk.raw"), [0; 4096]).unwrap();
    let cases: [(&[&str], &str); 5] = [
        (&["--cpus", "65"], "1 to 64 vCPUs"),
        (&["--cpus", "200", "--memory", "256M"], "at least 528M"),
        (&["--epc", "65G"], "at most 64 GiB"),
        (&["--epc-max", "600G"], "at most 64 GiB"),
        (&["--memory", "511G"], "at most 510 GiB"),
    ];
    for (sizes, limit) in cases {
        sandbox.run(sizes).output(&["true"]).failure(125, limit);
        let mut command = nsgx();
        command.args(["run", "--platform", "emulator", "--timeout", "900", "--disk", "disk.raw"]);
        command.arg("--state").arg(sandbox.state()).args(sizes).current_dir(sandbox.dir());
        output(&mut command).failure(125, limit);
    }
}

#[test]
fn a_missing_or_broken_qemu_or_part_is_named() {
    let sandbox = Sandbox::new();
    let without = |variable| sandbox.run(&[]).host_env(variable, sandbox.dir());
    without("PATH").output(&["/bin/true"]).failure(125, "apt install qemu-system-x86");
    without("NSGX_LIB").output(&["true"]).failure(125, "is missing; run `make`");
    write_script(sandbox.dir().join("qemu-system-x86_64"), "#!/bin/sh\necho too old >&2; exit 1\n");
    without("PATH").output(&["/bin/true"]).failure(125, "QEMU failed (exit status: 1): too old");
}

#[test]
fn a_guest_that_crashes_gives_125_and_leaves_its_boot_log_in_the_default_state() {
    let sandbox = Sandbox::new();
    let mut command = nsgx();
    command.current_dir(sandbox.dir()).env("XDG_STATE_HOME", sandbox.state());
    command.args(["run", "--platform", "emulator", "--timeout", "900", "--", "/bin/sh", "-c"]);
    let end = output(command.arg("echo c >/proc/sysrq-trigger"));
    end.failure(125, "the guest crashed");
    let log = end.stderr.split_once("the boot log is ").unwrap().1.trim_end();
    assert!(log.starts_with(&text(sandbox.state().join("nsgx"))), "{end}");
    assert!(fs::read_to_string(log).unwrap().contains("Kernel panic"));
}

#[test]
fn no_qemu_outlives_nsgx() {
    let sandbox = Sandbox::new();
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
        let (vm, qemu) = start(&sandbox);
        vm.signal(signal);
        assert_eq!(vm.wait().status, 128 + signal as i32);
        eventually(|| (!is_live_qemu(qemu)).then_some(()));
    }
    let end = sandbox.run(&["--timeout", "0.5"]).output(&["sleep", "999"]);
    end.failure(124, "still booting");
}

#[test]
fn nsgx_does_not_outlive_qemu() {
    let sandbox = Sandbox::new();
    let (vm, qemu) = start(&sandbox);
    kill(Pid::from_raw(qemu.cast_signed()), Signal::SIGKILL).unwrap();
    let end = vm.wait();
    end.failure(125, "QEMU failed");
    end.failure(125, "the boot log is");
}
