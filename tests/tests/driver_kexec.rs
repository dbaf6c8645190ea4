//! What one kernel leaves in the EPC for the next. Linux itself can't start again under an SVSM, so
//! a few instructions stand for the next kernel, and a module for one that crashed.

use nsgx_tests::{Sandbox, built};

#[test]
fn a_kernel_finds_the_epc_empty_and_no_page_lent() {
    let (sandbox, driver) = (Sandbox::new(), built("guest-driver/nsgx.ko"));
    let mount = format!("{}:ro", driver.display());
    let sizes = ["--cpus", "2", "--memory", "256M", "--epc", "1M", "--epc-max", "4M"];
    let mut vm = sandbox.run(&[&sizes[..], &["--mount", &mount]].concat()).shell();
    let [leftovers, checks] = ["tests/guest/leftovers.ko", "tests/guest/checks"].map(built);

    let load = format!("rmmod nsgx && insmod {leftovers:?} && insmod {driver:?} && dmesg | tail");
    let log = vm.sh(&load);
    assert!(log.success().contains("emptied the EPC: 5 pages were in use and 4 lent"), "{log}");
    vm.sh(&format!("rmmod leftovers && {checks:?} limit::")).success();

    let ended = vm.finish_with(&format!("{checks:?} kexec::"));
    ended.failure(125, "VMPL1 asked the host to end the VM (reason set 15, code 0x42)");
    let log = &ended.boot_log;
    assert!(log.contains("emptied the EPC") && !log.contains("WARNING: CPU"), "{ended}");
}
