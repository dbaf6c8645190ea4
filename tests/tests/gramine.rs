//! What Gramine needs of CPUID, and Gramine's own regression suites.
//!
//! The suites are skipped unless `GRAMINE` is the prefix of a Gramine that was built with its tests,
//! and `GRAMINE_SOURCE` its source. `PYTEST_ADDOPTS` can choose among their tests.

use std::env::var;
use std::fs;
use std::process::Command;

use nsgx_tests::{Sandbox, built, output, root, skip, skip_test, text};

/// Tests that can't pass here, and why.
const PAL_LEFT_OUT: [(&str, &str); 1] = [(
    "test_pal.py::TC_01_Bootstrap::test_102_cpuinfo",
    "it wants Linux to name Intel as the vendor",
)];
const LIBOS_LEFT_OUT: [(&str, &str); 2] = [
    ("test_libos.py::TC_80_Socket::test_307_socket_tcp_einprogress_unresponsive_poll", NO_NETWORK),
    ("test_libos.py::TC_80_Socket::test_308_socket_tcp_einprogress_unresponsive_epoll", NO_NETWORK),
];
const NO_NETWORK: &str = "it connects to 203.0.113.1, and the guest has no network";

#[test]
fn cpuid_suits_gramine_on_genoa_and_turin() {
    let sandbox = Sandbox::new();
    let checks = text(built("tests/guest/checks"));
    for (cpu, family_and_model) in [("cpu=genoa", "25\n17\n"), ("cpu=turin", "26\n2\n")] {
        let mut vm = sandbox.run(&["--emulator", cpu]).shell();
        let shown = vm.sh(r"sed -n 's/^\(cpu family\|model\)\s*: //p' /proc/cpuinfo");
        assert_eq!(shown.success(), family_and_model);
        vm.sh(&format!("'{checks}' cpuid:: avx_512:: sdk::enclaves_have_aes_ni_and_avx2"))
            .success();
        vm.finish();
    }
}

/// Runs the suite in this folder of Gramine's source, but for the tests that are left out. `epc` has
/// room for the largest enclave, so that nothing is paged. `memory` is the guest's: Gramine reads
/// the file of `large_mmap` into 4 GiB outside the enclave.
fn suite(folder: &str, edmm: bool, [epc, memory]: [&str; 2], left_out: &[(&str, &str)]) {
    let (Ok(prefix), Ok(source)) = (var("GRAMINE"), var("GRAMINE_SOURCE")) else {
        return skip_test("GRAMINE and GRAMINE_SOURCE are not both set");
    };
    let sandbox = Sandbox::new();
    let (ours, edmm) = (text(root().join("tests/sdk/gramine")), u8::from(edmm).to_string());
    let environment = [("GRAMINE", &*prefix), ("EDMM", &edmm), ("SGX", "1"), ("AVX", "1")];

    // Signing takes minutes, so its results are kept for the next run. Some tests go by the name
    // of their folder.
    let signed = root().join(format!("target/tmp/gramine/edmm-{edmm}/{folder}"));
    fs::create_dir_all(&signed).unwrap();
    let script = r#"source "$0/environment.sh"; cp -au "$1/." .; gramine-test build; cp -a . "$2/regression""#;
    let mut sign = Command::new("bash");
    sign.args(["-ec", script, &ours, &format!("{source}/{folder}"), &text(sandbox.dir())]);
    sign.env("SGX_SIGNER_KEY", root().join("tests/fixtures/enclave-key.pem"));
    output(sign.envs(environment).current_dir(signed)).success();

    let mut options = ["--cpus=2", "--epc", epc, "--memory", memory, "--timeout", "20000"]
        .map(String::from)
        .to_vec();
    options.extend([&prefix, &ours].map(|shared| format!("--mount={shared}:ro")));
    options.extend(environment.map(|(name, value)| format!("--env={name}={value}")));
    options.extend(var("PYTEST_ADDOPTS").map(|value| format!("--env=PYTEST_ADDOPTS={value}")));
    let mut vm = sandbox.run(&options.iter().map(String::as_str).collect::<Vec<_>>()).shell();

    let mut pytest = "python3 -m pytest -p patience -v -rs --durations=5".to_owned();
    for (name, why) in left_out {
        skip(name, why);
        pytest += &format!(" --deselect {name}");
    }
    // In the background, since one test can take longer than the harness waits for an answer.
    vm.sh(&format!(
        r#"bash -c 'source "$0/environment.sh"; cd regression; {pytest}; echo $? >/tmp/status' '{ours}' >log 2>&1 &"#
    ))
    .success();
    let mut printed = 0;
    let (status, log) = loop {
        let status = vm.sh("sleep 10; cat /tmp/status").stdout;
        let log = fs::read(sandbox.dir().join("log")).unwrap();
        print!("{}", String::from_utf8_lossy(&log[printed..]));
        printed = log.len();
        if !status.is_empty() {
            break (status, String::from_utf8_lossy(&log).into_owned());
        }
    };
    let totals = log.lines().last().unwrap();
    assert!(status == "0\n" && totals.contains(" passed"), "{totals}");
    for line in log.lines().filter(|line| line.contains("::") && line.contains(" SKIPPED")) {
        skip(line.split(' ').next().unwrap(), "Gramine skips it");
    }

    let ended = vm.finish();
    assert_eq!(ended.stats["driver"]["pages_augmented"] != 0, edmm == "1", "{}", ended.stats);
}

#[test]
#[ignore = "slow; run `make test-gramine`"]
fn gramines_pal_suite_passes_without_edmm() {
    suite("pal/regression", false, ["8448M", "1G"], &PAL_LEFT_OUT);
}

#[test]
#[ignore = "slow; run `make test-gramine`"]
fn gramines_pal_suite_passes_with_edmm() {
    suite("pal/regression", true, ["256M", "1G"], &PAL_LEFT_OUT);
}

#[test]
#[ignore = "slow; run `make test-gramine`"]
fn gramines_libos_suite_passes_without_edmm() {
    suite("libos/test/regression", false, ["8448M", "5632M"], &LIBOS_LEFT_OUT);
}

#[test]
#[ignore = "slow; run `make test-gramine`"]
fn gramines_libos_suite_passes_with_edmm() {
    suite("libos/test/regression", true, ["4608M", "5632M"], &LIBOS_LEFT_OUT);
}
