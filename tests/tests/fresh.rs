//! `scripts/fresh.sh` finds what is stale, in a made-up checkout.

use std::process::Command;

use nsgx_tests::{Output, output, root};

/// It has a monitor and a driver, both fresh.
struct Checkout(tempfile::TempDir);

impl Checkout {
    fn new() -> Self {
        let checkout = Self(tempfile::Builder::new().prefix("with space").tempdir().unwrap());
        let script = r#"firmware=target/x86_64-unknown-none/firmware
            mkdir -p scripts monitor guest-driver $firmware target/{lib/nsgx,guest-driver}
            cp "$ROOT"/scripts/{lib,fresh}.sh scripts
            echo 1 | tee Cargo.lock monitor/{Cargo.toml,used.rs,test.rs} guest-driver/{a,b}.c
            touch target/lib/nsgx/monitor.elf
            echo "nsgx-monitor: ${PWD// /\\ }/monitor/used.rs" >$firmware/nsgx-monitor.d"#;
        checkout.bash(script).success();
        checkout.build(":", "monitor driver").success();
        checkout
    }

    fn bash(&self, script: &str) -> Output {
        output(Command::new("bash").current_dir(&self.0).env("ROOT", root()).args(["-ec", script]))
    }

    /// The build of each part is this script.
    fn build(&self, script: &str, parts: &str) -> Output {
        self.bash(&format!(
            "build_monitor() {{ {script}; }}; build_driver() {{ {script}; }}
            . scripts/lib.sh; build_parts '{parts}'"
        ))
    }

    /// What a test that needs the monitor and the driver is told after this script.
    fn after(&self, script: &str) -> Output {
        self.bash(&format!("{script}; scripts/fresh.sh lib/nsgx guest-driver/nsgx.ko"))
    }
}

#[test]
fn a_changed_source_makes_its_parts_stale_until_they_are_built() {
    for (change, parts) in [
        ("echo 2 >monitor/used.rs", "monitor"),
        ("echo 2 >monitor/Cargo.toml", "monitor"),
        ("echo 2 >Cargo.lock", "monitor"),
        ("touch guest-driver/c.c", "driver"),
        ("rm guest-driver/b.c", "driver"),
        ("echo >>scripts/lib.sh", "monitor driver"),
        ("rm -r target/fresh", "monitor driver"),
    ] {
        let checkout = Checkout::new();
        checkout.after(change).failure(1, &format!("run: scripts/build.sh {parts}\n"));
        checkout.build(":", parts).success();
        checkout.after(":").success();
    }
}

#[test]
fn a_change_that_cannot_matter_asks_for_no_build() {
    let checkout = Checkout::new();
    checkout
        .after("echo 2 >monitor/test.rs; touch monitor/used.rs guest-driver/.a.c.swp")
        .success();
    checkout.bash("echo 2 >guest-driver/a.c; scripts/fresh.sh lib/nsgx").success();
}

#[test]
fn a_build_that_fails_or_is_overtaken_by_an_edit_is_stale() {
    // A file's time of change may be a tick behind the clock.
    for (build, status) in [("false", 1), ("sleep 0.1; echo 2 >monitor/used.rs", 0)] {
        let checkout = Checkout::new();
        assert_eq!(checkout.build(build, "monitor").status, status);
        checkout.after(":").failure(1, "run: scripts/build.sh monitor\n");
    }
}

#[test]
fn a_copy_of_a_built_checkout_is_stale() {
    let copy = "mkdir .copy; cp -a * .copy; cd .copy";
    Checkout::new().after(copy).failure(1, "run: scripts/build.sh monitor driver\n");
}
