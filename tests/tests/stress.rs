//! Seeded random load on vCPUs that really run in parallel: `tests/guest/checks/{storm,soak}.c`.

use nsgx_tests::{Sandbox, Shell, built};

/// A check gets at most this many seconds at a time, so that a hang is noticed.
const SLICE: u16 = 300;

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().expect("the variable must be a number"))
}

fn boot(sandbox: &Sandbox, seconds: u64, options: &str) -> Shell {
    let options = format!("--cpus 2 --emulator threads=parallel --timeout {seconds} {options}");
    sandbox.run(&options.split(' ').collect::<Vec<_>>()).shell()
}

fn check(vm: &mut Shell, variables: &str, name: &str) {
    let output = vm.sh(&format!("{variables} '{}' {name}", built("tests/guest/checks").display()));
    print!("{}", output.success());
}

fn set_residents(vm: &mut Shell, mode: &str) {
    vm.sh(&format!("echo {mode} >/sys/module/nsgx/parameters/residents")).success();
}

/// Lists the live slab objects that the driver has allocated since its start, itself or through the
/// kernel. Linux keeps what vmalloc made for a thread's stack, so a resident that is left shows by
/// its other objects.
const OBJECTS: &str = r"cat /sys/kernel/debug/slab/*/alloc_traces |
    awk -v RS= '/\[nsgx\]/ && !(/vmalloc/ && /vhost_task_create/)'";

#[test]
fn the_driver_is_safe_from_unprivileged_users() {
    let sandbox = Sandbox::new();
    let debugging = "--emulator=linux=slub_debug=FZPU --emulator=linux=panic_on_warn=1";
    let mut vm = boot(&sandbox, 900, &format!("--epc=1M --epc-max=2M {debugging}"));
    vm.sh("mount -t debugfs none /sys/kernel/debug").success();
    let open = vm.sh(&format!("exec 3<>/dev/sgx_enclave; {OBJECTS}"));
    assert_ne!(open.success(), "", "the driver's allocations are not tracked");

    check(&mut vm, &format!("NSGX_SEED={}", setting("NSGX_SEED", 1)), "storm::");
    set_residents(&mut vm, "always");
    check(&mut vm, "", "desks:: posts::each_runs_once posts::a_handler");
    // RCU and the kernel's own caches let go a little later.
    let left = vm.sh(&format!(
        "for _ in 1 2 3; do echo 3 >/proc/sys/vm/drop_caches; sleep 2; left=$({OBJECTS})
        [ \"$left\" ] || exit 0; done; echo \"$left\""
    ));
    assert_eq!(left.success(), "");

    // A mapping holds the module, and so does a process that is still taking its enclave apart.
    let checks = built("tests/guest/checks");
    vm.sh(&format!("'{}' --hold; rmmod nsgx", checks.display())).failure(1, "in use");
    let holder = "$(grep -lx checks /proc/[0-9]*/comm | cut -d / -f 3)";
    vm.sh(&format!("kill -9 {holder} && until rmmod nsgx; do :; done")).success();
    let log = vm.sh("dmesg");
    assert!(!log.success().contains("BUG"), "{log}");
    vm.finish();
}

#[test]
fn soak() {
    let (sandbox, total) = (Sandbox::new(), setting("NSGX_SECONDS", 15));
    let mut vm = boot(&sandbox, 2 * total + 900, "--memory=384M --epc=1M --epc-max=4M");
    assert_eq!(vm.sh("nproc").success(), "2\n");
    for (done, seed) in (0..total).step_by(SLICE.into()).zip(setting("NSGX_SEED", 1)..) {
        let seconds = (total - done).min(SLICE.into());
        set_residents(&mut vm, if done / u64::from(SLICE) % 2 == 0 { "always" } else { "auto" });
        check(&mut vm, &format!("NSGX_SEED={seed} NSGX_SECONDS={seconds}"), "soak::");
        let log = vm.sh("dmesg --read-clear");
        let is_alarming = |sign| log.success().contains(sign);
        assert!(!["detected stall", "soft lockup", "BUG"].into_iter().any(is_alarming), "{log}");
    }
    // On a busy host the two vCPUs seldom run at once, so a short run may have no post.
    let posts = vm.finish().stats["driver"]["posted_entries"].as_u64();
    assert!(posts > Some(0) || total < SLICE.into(), "no resident served a desk");
}
