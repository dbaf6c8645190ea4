//! The emulator's meter counts what it says, and the micro benchmarks still run. Nothing is timed.

use std::collections::HashMap;

use nsgx_tests::{Sandbox, built};

/// What the benchmarks for this many vCPUs print, with tiny counts.
fn quick_figures(cpus: &str) -> HashMap<String, f64> {
    let sandbox = Sandbox::new();
    let meter = ["--emulator", "meter=instructions", "--env", "NSGX_METER=instructions"];
    let mut vm = sandbox.run(&[&meter[..], &["--epc", "2M", "--cpus", cpus]].concat()).shell();
    let output = vm.sh(&format!("'{}' --quick", built("tests/micro/micro").display()));
    let lines = output.success().lines().map(|line| line.split_once(' ').unwrap());
    let figures = lines.map(|(name, number)| (name.into(), number.parse().unwrap())).collect();
    vm.finish();
    figures
}

#[test]
fn the_meter_counts_known_work_exactly() {
    let figures = quick_figures("1");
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
        // A sleeper's timers end slices early.
        ("wake.enclave.overruns", 0.0),
    ] {
        assert_eq!(figures[name], wanted, "{name}");
    }
    assert!(figures["aex.other_exits"] > 0.0, "the end of a time slice is an exit");
    // A signature takes 4.4 million, and no route has two made.
    for route in ["ioctl", "dcap_ql", "aesm", "service"] {
        assert!(figures[&format!("quote.{route}.vmpl0_instructions")] < 5e6, "{route}");
    }
    // Each ENCLU is one. The host's timer may add one to the ten calls.
    for (name, wanted) in [("call.trap.exceptions", 2.0), ("call.fast.exceptions", 1.0)] {
        assert_eq!(figures[name].floor(), wanted, "{name}");
    }
}

#[test]
fn the_meter_is_exact_on_two_vcpus_and_shows_what_a_spare_one_saves() {
    let figures = quick_figures("2");
    for (name, wanted) in [
        ("meter.shared.outside.instructions", 2.0),
        ("meter.shared.outside.other_exits", 0.0),
        ("meter.shared.inside.vmpl0_instructions", 2.0),
        ("idle.summonses", 0.0),
        ("busy.beside_calls.off.hand_overs", 0.0),
    ] {
        assert_eq!(figures[name], wanted, "{name}");
    }
    // Now and then the thread is out for a tick anyway.
    assert!(figures["munmap.enclave.call_outs"] > 0.5);
    for call in ["spare.call", "spare.call.fast", "spare.call.vdso"] {
        let of = |figure| figures[&format!("{call}.{figure}")];
        assert!(of("round_trips") < 0.25 && of("hand_overs") > 0.75, "{call}: {figures:#?}");
        assert!(of("other_exits") < 0.25, "passing the baton is no exit: {figures:#?}");
    }
}

#[test]
fn instructions_are_counted_on_one_host_thread_only() {
    let sandbox = Sandbox::new();
    let run = |options: &[&str]| sandbox.run(options).output(&["true"]);
    run(&["--emulator", "threads=parallel", "--emulator", "meter=instructions"])
        .failure(125, "needs threads=single");
    run(&["--emulator", "profile=on"]).failure(125, "needs meter=instructions");
}
