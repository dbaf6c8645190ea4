//! Enclaves in a guest: Linux's own SGX selftests, and the checks in `tests/guest/checks`.

use nsgx_tests::{Sandbox, Shell, built};

/// The selftests that size their enclave by the EPC.
const OVERSUBSCRIBED: [&str; 2] =
    ["unclobbered_vdso_oversubscribed", "unclobbered_vdso_oversubscribed_remove"];

#[track_caller]
fn counter(vm: &mut Shell, name: &str) -> u64 {
    let output = vm.sh(&format!("read -r number </sys/kernel/nsgx/{name} && echo $number"));
    output.success().trim().parse().unwrap()
}

/// Runs the checks whose names start with these words.
#[track_caller]
fn check(vm: &mut Shell, prefixes: &str) {
    let output = vm.sh(&format!("'{}' {prefixes}", built("tests/guest/checks").display()));
    print!("{}", output.success());
}

/// Runs the selftests that `options` choose, which must be `count` and must all pass.
#[track_caller]
fn selftests(vm: &mut Shell, options: &str, count: usize) {
    let folder = built("tests/guest/selftests");
    let output = vm.sh(&format!("cd '{}' && ./test_sgx {options}", folder.display()));
    let totals = format!("Totals: pass:{count} fail:0 xfail:0 xpass:0 skip:0 error:0");
    assert!(output.success().contains(&totals), "{output}");
}

fn all_sixteen_selftests(vm: &mut Shell) {
    selftests(vm, &OVERSUBSCRIBED.map(|name| format!("-T {name}")).join(" "), 14);
    assert_eq!(counter(vm, "pages_evicted"), 0);
    for name in OVERSUBSCRIBED {
        let paging = ["pages_evicted", "pages_reloaded"];
        let before = paging.map(|counted| counter(vm, counted));
        selftests(vm, &format!("-t {name}"), 1);
        for (counted, before) in paging.into_iter().zip(before) {
            assert!(counter(vm, counted) > before, "{name} left {counted} at {before}");
        }
    }
}

#[test]
fn one_vcpu_runs_the_selftests_and_refuses_bad_input() {
    let sandbox = Sandbox::on_any_platform();
    let mut vm = sandbox.run(&["--epc", "4M"]).shell();
    all_sixteen_selftests(&mut vm);
    check(&mut vm, "input:: keys:: debug:: entry:: threads::spinning");

    let stats = vm.finish().stats;
    let driver = |name: &str| stats["driver"][name].as_u64().unwrap_or_else(|| panic!("{stats}"));
    assert_eq!(driver("epc_boot_pages"), 1024);
    assert_eq!(driver("epc_used_pages"), 0);
    assert!(driver("pages_evicted") > 0);
    assert!((1..driver("pages_added")).contains(&driver("pages_measured")), "{stats}");
    let exits = ["eexits", "aex_interrupt", "aex_page_fault", "aex_exception"].map(driver);
    assert!(!exits.contains(&0), "{stats}");
    assert_eq!(driver("entries"), exits.iter().sum::<u64>());
}

#[test]
fn two_vcpus_run_the_selftests_threads_and_processes() {
    let sandbox = Sandbox::on_any_platform();
    let mut vm = sandbox.run(&["--cpus", "2", "--epc", "4M"]).shell();
    all_sixteen_selftests(&mut vm);
    check(&mut vm, "threads:: entry:: process:: dynamic:: sdk::a_compacted");
    assert!(counter(&mut vm, "flushes") > 0, "no page changed under a running thread");
    vm.finish();
}

#[test]
fn residents_run_the_selftests_and_their_callers_behave_as_before() {
    let sandbox = Sandbox::on_any_platform();
    let mut vm = sandbox.run(&["--cpus", "2", "--epc", "4M", "--residents", "always"]).shell();
    all_sixteen_selftests(&mut vm);
    assert!(counter(&mut vm, "handed_over") > 0, "no selftest's call went to a resident");
    check(&mut vm, "residents:: entry:: process:: dynamic:: debug:: threads::ex threads::aex");
    check(&mut vm, "posts:: desks:: hotplug::");
    let overhead = &vm.finish().stats["overhead"];
    assert!(overhead["calls_without_switch"].as_f64() > Some(0.0), "{overhead}");
}

#[test]
fn several_residents_serve_several_callers_and_enclaves() {
    let sandbox = Sandbox::new();
    // The vCPUs then take turns at each PAUSE, whatever the host's load.
    let options = "--cpus 4 --epc 1M --residents always --emulator meter=instructions";
    let mut vm = sandbox.run(&options.split(' ').collect::<Vec<_>>()).shell();
    check(&mut vm, "crews::");
    vm.finish();
}

#[test]
fn enclaves_outgrow_the_epc() {
    let sandbox = Sandbox::on_any_platform();
    let mut vm = sandbox.run(&["--cpus", "2", "--epc", "4M"]).shell();
    check(&mut vm, "paging:: cgroups::");
    vm.finish();
}

#[test]
fn epc_grows_and_shrinks() {
    let sandbox = Sandbox::on_any_platform();
    let mut vm = sandbox.run(&["--memory", "640M", "--epc", "16M", "--epc-max", "512M"]).shell();
    check(&mut vm, "elastic::");
    vm.finish();
}

#[test]
fn driver_survives_a_reload_and_a_cpu_coming_back() {
    let (sandbox, module) = (Sandbox::on_any_platform(), built("guest-driver/nsgx.ko"));
    let mount = format!("{}:ro", module.display());
    let options = ["--cpus", "2", "--epc", "1M", "--epc-max", "4M", "--mount", &mount];
    let mut vm = sandbox.run(&options).shell();
    let log = vm.sh("dmesg");
    let is_built_in = |line: &str| line.contains("] sgx: ") || line.contains("WARNING: CPU");
    assert!(!log.success().lines().any(is_built_in), "Linux's own driver started: {log}");
    check(&mut vm, "limit::");

    vm.sh("exec 3<>/dev/sgx_enclave; rmmod nsgx").failure(1, "in use");
    vm.sh("rmmod nsgx && test ! -e /dev/sgx_enclave").success();
    let online = "/sys/devices/system/cpu/cpu1/online";
    let reload = format!("echo 0 >{online} && insmod '{}' && echo 1 >{online}", module.display());
    vm.sh(&reload).success();

    // The monitor would refuse a slot that the first module had left filled.
    check(&mut vm, "limit:: threads::sigkill");
    let checks = built("tests/guest/checks");
    vm.sh(&format!("taskset -c 1 '{}' threads::enclave_keeps", checks.display())).success();
    vm.finish();
}
