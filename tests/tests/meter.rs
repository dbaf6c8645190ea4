//! The emulator's meter counts what it says, and the micro benchmarks still run. Nothing is timed.

use std::collections::HashMap;

use nsgx_tests::{Sandbox, built};

#[test]
fn the_meter_counts_known_work_exactly() {
    let sandbox = Sandbox::new();
    let meter = ["--emulator", "meter=instructions", "--env", "NSGX_METER=instructions"];
    let mut vm = sandbox.run(&[&meter[..], &["--epc", "2M"]].concat()).shell();
    let output = vm.sh(&format!("'{}' --quick", built("tests/micro/micro").display()));
    let lines = output.success().lines().map(|line| line.split_once(' ').unwrap());
    let figures: HashMap<_, f64> = lines.map(|(name, n)| (name, n.parse().unwrap())).collect();
    for (name, wanted) in [
        ("meter.outside.instructions", 2.0),
        ("meter.outside.vmpl0_instructions", 0.0),
        ("meter.inside.instructions", 2.0),
        ("meter.inside.vmpl0_instructions", 2.0),
        ("meter.call.round_trips", 1.0),
        ("meter.call.other_exits", 0.0),
        ("aex.round_trips", 1.0),
        // Each follows an enclave's call, whose timer must not be counted.
        ("leaf.edbgrd_edbgwr.round_trips", 2.0),
        ("leaf.eaug.round_trips", 1.0),
        ("leaf.epa.round_trips", 1.0),
    ] {
        assert_eq!(figures[name], wanted, "{name}");
    }
    assert!(figures["aex.other_exits"] > 0.0, "the end of a time slice is an exit");
    vm.finish();
}

#[test]
fn instructions_are_counted_on_one_vcpu_only() {
    let sandbox = Sandbox::new();
    let run = |options: &[&str]| sandbox.run(options).output(&["true"]);
    run(&["--cpus", "2", "--emulator", "meter=instructions"]).failure(125, "needs 1 vCPU");
    run(&["--emulator", "profile=on"]).failure(125, "needs meter=instructions");
}
