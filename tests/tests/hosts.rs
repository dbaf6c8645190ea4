//! Hosts differ, and the emulator can be each of them. So do the sizes of VMs.

use std::fs;
use std::process::Command;
use std::time::Duration;

use nsgx_abi::evidence::Evidence;
use nsgx_tests::{Sandbox, built, nsgx, output, root, skip_test, text, write_script};
use serde_json::Value;

fn switches(host: &str) -> Vec<&str> {
    host.split(' ').flat_map(|switch| ["--emulator", switch]).collect()
}

#[track_caller]
fn counter(stats: &Value, name: &str) -> u64 {
    stats["emulator"][name].as_u64().unwrap_or_else(|| panic!("no {name} in {stats}"))
}

/// Runs the demo with more options for `nsgx run` and `nsgx verify`. Returns the last counters.
fn demo(sandbox: &Sandbox, host: &str, run: &str, verify: &str) -> Value {
    let (wrapper, stats) = (sandbox.path("nsgx"), sandbox.path("stats.json"));
    let run = format!("{} {run} --stats '{}'", switches(host).join(" "), stats.display());
    let script = format!(
        "#!/bin/sh\ncommand=$1; shift\n\
         case $command in run) set -- {run} \"$@\";; verify) set -- {verify} \"$@\";; esac\n\
         exec '{}' \"$command\" \"$@\"\n",
        nsgx().get_program().display()
    );
    write_script(&wrapper, &script);
    let mut demo = Command::new(root().join("scripts/demo.sh"));
    output(demo.arg(sandbox.dir()).env("NSGX", wrapper)).success();
    serde_json::from_slice(&fs::read(stats).unwrap()).unwrap()
}

/// The differences are independent of each other, so two hosts have them all between them.
#[test]
fn the_demo_runs_on_every_kind_of_host() {
    let sandbox = Sandbox::new();
    let certificates =
        || fs::read(sandbox.dir().join("evidence.bin")).unwrap().split_off(size_of::<Evidence>());

    let stats = demo(&sandbox, "entries=spurious pages=mixed psp=throttled cpuid=full", "", "");
    assert!(counter(&stats, "vmpl1.spurious_entries") > 100, "{stats}");
    assert!(counter(&stats, "vmpl0.size_mismatches") > 10, "{stats}");
    assert_eq!(counter(&stats, "vmpl0.preemptions"), 0);

    let table = sandbox.path("certificates");
    fs::write(&table, certificates()).unwrap();
    let host = "interrupts=preempt psp=busy certificates=none low-ram=256M";
    let stats = demo(&sandbox, host, "", &format!("--certs '{}'", table.display()));
    assert!(counter(&stats, "vmpl0.preemptions") > 0, "{stats}");
    let requests = counter(&stats, "vmpl0.exits.guest_request");
    assert_eq!(counter(&stats, "vmpl0.psp_busy") * 3, requests * 2);
    assert_eq!(certificates(), b"");
}

#[test]
fn without_a_timer_enclaves_stay_off() {
    let run = Sandbox::new();
    let ended = run.run(&switches("timer=none")).script("ls /dev/sgx*; grep -cw sgx /proc/cpuinfo");
    assert_eq!((ended.status, &*ended.stdout), (1, "0\n"), "{ended}");
    assert!(ended.stderr.contains("this VM has no SGX"), "{ended}");
    assert!(ended.boot_log.contains("no timer, so enclaves are off"), "{ended}");
}

#[test]
fn an_image_can_allow_a_host_without_a_timer_whose_guest_interrupts_preempt() {
    let sandbox = Sandbox::new();
    let image = text(sandbox.path("image.igvm"));
    output(nsgx().args(["image", "--allow-no-timer", "-o", &image])).success();
    let mut options = switches("timer=dead interrupts=preempt cpuid=full psp=throttled");
    options.extend(["--image", &image]);
    let mut vm = sandbox.run(&options).shell();
    let checks = built("tests/guest/checks");
    vm.sh(&format!("'{}' threads::spinning keys::", checks.display())).success();
    assert!(!vm.sh("grep 'model name' /proc/cpuinfo").success().contains("EPYC"));
    let ended = vm.finish();
    assert!(ended.boot_log.contains("no timer: an enclave can hang its vCPU"), "{ended}");
    assert!(ended.stats["driver"]["aex_interrupt"].as_u64().unwrap() > 0, "{}", ended.stats);
    assert!(counter(&ended.stats, "vmpl0.psp_busy") > 0, "{}", ended.stats);
}

#[test]
fn eight_vcpus_and_eight_gib_run_enclaves_without_validating_all_ram() {
    let sandbox = Sandbox::new();
    let mut vm =
        sandbox.run(&["--cpus", "8", "--memory", "8G", "--emulator", "low-ram=512M"]).shell();
    assert_eq!(vm.sh("nproc").success(), "8\n");
    let mut gib = |name: &str| -> f64 {
        let line = vm.sh(&format!("awk '/^{name}:/ {{ print $2 / 2^20 }}' /proc/meminfo"));
        line.success().trim().parse().unwrap()
    };
    assert!(gib("MemTotal") > 7.0);
    assert!(gib("Unaccepted") > 6.0);
    let selftests = built("tests/guest/selftests");
    let script = "for cpu in 0 7; do taskset -c $cpu ./test_sgx -t tcs_entry || exit; done";
    vm.sh(&format!("cd '{}' && {script}", selftests.display())).success();
    vm.finish();
}

/// Unpaced, the ticks of so many vCPUs would take all the time; and tables for all of `--epc-max`
/// would take half of the RAM.
#[test]
fn the_most_vcpus_and_epc_work_in_the_least_ram() {
    let sandbox = Sandbox::new();
    let mut vm = sandbox.run(&["--cpus", "64", "--memory", "256M", "--epc-max", "64G"]).shell();
    assert_eq!(vm.sh("nproc; cat /sys/kernel/nsgx/epc_max_pages").success(), "64\n81920\n");
    // Without this word, Linux hangs whenever its random place leaves room for larger buffers.
    vm.sh("grep -w swiotlb=16384 /proc/cmdline").success();
    let one_each = "for _ in $(seq 64); do sleep 600 & all=\"$all $!\"; done; kill $all; wait";
    vm.sh(one_each).success();
    let selftests = built("tests/guest/selftests");
    vm.sh(&format!("cd '{}' && taskset -c 63 ./test_sgx -t tcs_entry", selftests.display()))
        .success();
    vm.finish();
}

/// 255 is the most that QEMU emulates. Linux would take too long here, so this waits for the monitor.
#[test]
fn the_monitor_starts_255_vcpus_and_256_gib() {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    if meminfo.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() < 8 << 20 {
        return skip_test("such a VM is refused on a host with under 8 GiB");
    }
    let sandbox = Sandbox::new();
    let log = text(sandbox.path("boot.log"));
    let sizes = ["--cpus", "255", "--memory", "256G", "--epc-max", "16G", "--boot-log", &log];
    let _vm = sandbox.run(&[&sizes[..], &switches("most-cpus=255")].concat()).start(&["true"]);
    let read = || String::from_utf8_lossy(&fs::read(&log).unwrap_or_default()).into_owned();
    let has_ended = |log: &str| log.contains("starting the guest") || log.contains("stopping");
    for _ in (0..3000).take_while(|_| !has_ended(&read())) {
        std::thread::sleep(Duration::from_millis(100));
    }
    assert!(read().contains("255 CPUs") && read().contains("starting the guest"), "{}", read());
}
