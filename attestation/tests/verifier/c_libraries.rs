//! The C library and the DCAP library as `make` built them, on evidence of any platform.

use std::fs;
use std::process::Command;
use std::time::UNIX_EPOCH;

use nsgx_abi::sgx::attribute;
use nsgx_attestation::{parse_time, to_json};
use nsgx_tests::{Output, built, output, root};
use ring::digest::{SHA384, digest};
use zerocopy::IntoBytes;

use crate::older_cpu_svn::as_version_2;
use crate::support::forge::{HARDWARE_ID, Machine, NOW, PROVIDER, text};
use crate::support::real::case;
use crate::support::{hex, policy};

/// `tests/sdk/relying-party.c`, in a folder of its own.
struct Party(tempfile::TempDir);

fn seconds(time: &str) -> u64 {
    parse_time(time).unwrap().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

impl Party {
    fn new() -> Self {
        let party = Self(tempfile::tempdir().unwrap());
        let script = r#"cc="cc -Wall -Werror -I$0/include $1"
            $cc -o party -L"$0/lib" -Wl,-rpath,"$0/lib" -lsgx_dcap_quoteverify -lnsgx_verify
            $cc -o intel.so -DINTEL -shared -fPIC"#;
        let paths = [built("lib/nsgx/sdk"), root().join("tests/sdk/relying-party.c")];
        output(Command::new("sh").current_dir(&party.0).args(["-ec", script]).args(paths))
            .success();
        party
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn command(&self, call: &str, quote: &[u8], lines: &str) -> Command {
        self.write("quote", quote);
        self.write("policy", format!("version = 1\n{lines}"));
        let mut command = Command::new(self.0.path().join("party"));
        // Cargo's would put its own libraries ahead of those that were built.
        command.current_dir(&self.0).env_remove("LD_LIBRARY_PATH");
        command.env("NSGX_POLICY", "policy").env("NSGX_INTEL_QUOTEVERIFY", "./intel.so");
        command.args([call, "quote", &seconds(NOW).to_string()]);
        command
    }

    /// Verifies the machine's evidence, holding it to the advisories.
    fn evidence(&self, call: &str, machine: &Machine, lines: &str) -> Output {
        self.file(call, machine, &machine.evidence_with(&[]), lines)
    }

    fn file(&self, call: &str, machine: &Machine, file: &[u8], lines: &str) -> Output {
        fs::create_dir_all(self.0.path().join("certs")).unwrap();
        self.write("certs/chain.der", machine.chain().concat());
        self.write("root", &machine.chain()[2]);
        self.write("list", machine.root.list(&[], Some("2026-09-01")));
        self.write("advisories", machine.advisories(""));
        let lines = format!("monitor = '{}'\n{lines}", hex(&[0x11; 48]));
        let mut command = self.command(call, file, &lines);
        command.envs([("NSGX_TRUST_ROOT", "root"), ("NSGX_CERTS", "certs"), ("NSGX_CRL", "list")]);
        output(command.env("NSGX_ADVISORIES", "advisories"))
    }
}

#[track_caller]
fn assert_lines(output: &Output, lines: &[&str]) {
    for line in lines {
        assert!(
            output.success().lines().any(|found| found == *line),
            "wanted {line:?} in {output}"
        );
    }
}

fn genoa(snp: u8, microcode: u8) -> Machine {
    Machine::new().with(|m| m.become_cpu([0x19, 0x11, 1], snp, microcode))
}

#[test]
fn the_c_library_gives_the_verdict_of_the_rust_one() {
    let Some(case) = case("turin-v5") else { return };
    let party = Party::new();
    for (lines, status) in [("", 1), ("accept-advisory = ['AMD-SB-3059', 'AMD-SB-3061']", 0)] {
        let found =
            output(party.command("snp", &case.report, lines).arg("policy").arg(&case.folder));
        let expected = to_json(&case.verifier().verify_snp(&case.report, &policy(lines)));
        assert_eq!((found.status, found.stdout), (status, expected + "\n"));
    }
}

#[test]
fn supplemental_data_has_true_values() {
    let (party, machine) = (Party::new(), genoa(30, 91));
    let [first, latest, end] = ["2020-01-01", "2026-01-01", "2026-09-01"].map(seconds);
    for call in ["sgx", "tee"] {
        assert_lines(
            &party.evidence(call, &machine, ""),
            &[
                "error 0",
                "result 0 expired 0",
                &format!("dates {first} {latest} {end}"),
                &format!("tcb_date {}", seconds("2027-01-02")),
                &format!("qe_expiration {end}"),
                "sa_list []",
                "smt 1 dynamic 2 cached 2",
                &format!("root {}", hex(digest(&SHA384, &machine.root.key.point).as_ref())),
                &format!("ppid {}", "c1".repeat(16)),
                "cpusvn 000000000401000000001e5b00000000",
            ],
        );
    }
    let masked = machine.with(|m| (m.report.chip_id, m.report.platform_info) = ([0; 64], 1 << 5));
    let ppid = |byte: &str| format!("ppid {}", byte.repeat(16));
    assert_lines(&party.evidence("sgx", &masked, ""), &[&ppid("c1"), "smt 0 dynamic 2 cached 2"]);
    let nameless = masked.with(|machine| {
        (machine.report.key_info, machine.report.report_id) = (4, [0x77; 32]);
        machine.leaf.remove(HARDWARE_ID);
        machine.leaf.set(PROVIDER, text("a cloud"));
    });
    assert_lines(&party.evidence("sgx", &nameless, ""), &[&ppid("77")]);
    assert_lines(&party.evidence("fmspc", &machine, ""), &["error 0", "fmspc 0a10f1100000"]);
}

#[test]
fn a_platform_that_fails_only_advisories_is_out_of_date_and_an_error() {
    let (party, machine) = (Party::new(), genoa(29, 90));
    let facts =
        ["sa_list [AMD-SB-3059,AMD-SB-3061]", &format!("tcb_date {}", seconds("2026-11-09"))];
    for call in ["sgx", "tee"] {
        let refused = party.evidence(call, &machine, "");
        assert_lines(&refused, &[&facts[..], &["error e027", "result a002 expired 0"]].concat());
        assert!(refused.stderr.contains("--accept-advisory AMD-SB-3059"), "{refused}");
        let waived = party.evidence(call, &machine, "allow-outdated-tcb = true");
        assert_lines(&waived, &[&facts[..], &["error 0", "result 0 expired 0"]].concat());
        let debug = machine.with(|m| m.enclave.attributes.flags |= attribute::DEBUG);
        assert_eq!(
            party.evidence(call, &debug, "").success(),
            "error e026\nresult a006 expired 1\n"
        );
    }
}

#[test]
fn an_older_cpusvn_is_an_error_unless_the_policy_allows_it() {
    let (party, machine) = (Party::new(), genoa(31, 91).with(|m| m.enclave.cpu_svn.tcb[6] = 30));
    let file = as_version_2(&machine, machine.evidence_with(&[]));
    let allow = "allow-older-cpusvn = true\n";
    for call in ["sgx", "tee"] {
        let floor = format!("{allow}min-tcb = {{ snp = 31 }}");
        for (lines, why) in [("allow-intel-quotes = true", "older-cpusvn"), (&floor, "min-tcb")] {
            let refused = party.file(call, &machine, &file, lines);
            assert_eq!(refused.success(), "error e026\nresult a006 expired 1\n");
            assert!(refused.stderr.contains(why), "{refused}");
        }
        let facts = ["error 0", "result 0 expired 0", "cpusvn 000000000401000000001e5b00000000"];
        assert_lines(&party.file(call, &machine, &file, allow), &facts);
    }
}

#[test]
fn intels_quotes_pass_only_if_the_policy_allows_them_and_their_enclave() {
    let (party, machine) = (Party::new(), Machine::new());
    let debug = machine.with(|m| m.enclave.attributes.flags |= attribute::DEBUG);
    let quote = |version: u8, tee: u8, body: &[u8]| {
        let descriptor = [if tee == 0 { 1 } else { 2 }, 0, 0, 0, 0, 0];
        let descriptor = if version == 5 { &descriptor[..] } else { &[] };
        [&[version, 0, 2, 0, tee][..], &[0; 43], descriptor, body, &[0; 700]].concat()
    };
    let allow = "allow-intel-quotes = true\n";
    let ask = |call, quote: &[u8], lines: &str| output(&mut party.command(call, quote, lines));
    let passes = |call, quote: &[u8], lines: &str| {
        assert_lines(
            &ask(call, quote, &format!("{allow}{lines}")),
            &["Intel was asked", "error 0"],
        );
    };
    let fails = |call, quote: &[u8], lines: &str, why: &str| {
        let result = ask(call, quote, lines);
        assert!(
            result.success().starts_with("error e0") && result.stderr.contains(why),
            "{result}"
        );
    };
    let named = |byte: u8| format!("mrenclave = '{}'\n", hex(&[byte; 32]));
    for (call, version) in [("sgx", 3), ("tee", 4), ("tee", 5), ("token", 3), ("tdx", 3)] {
        let [good, debug] = [&machine, &debug].map(|m| quote(version, 0, m.enclave.as_bytes()));
        fails(call, &good, &named(0xe1), "allow-intel-quotes = true");
        passes(call, &good, "");
        passes(call, &good, &(named(0xe1) + "report-data = 'abcd'"));
        fails(call, &good, &(named(1) + allow), "mrenclave: found e1e1");
        fails(call, &good, &format!("{allow}report-data = 'ab'"), "report-data: found abcd");
        fails(call, &debug, allow, "debug-enclave");
        passes(call, &debug, "allow-debug-enclave = true");
        fails(call, &good[..300], allow, "no whole SGX or TDX quote");
    }
    fails("sgx", &quote(6, 0, machine.enclave.as_bytes()), allow, "version 3 to 5");
    for (call, version) in [("tdx", 4), ("tee", 5)] {
        let [good, debug] =
            [0, 1].map(|bit| quote(version, 0x81, &[&[0; 120][..], &[bit]].concat()));
        fails(call, &good, "", "allow-intel-quotes");
        passes(call, &good, "");
        fails(call, &good, &(named(0) + allow), "a TDX trust domain");
        fails(call, &debug, allow, "debug-vm");
    }
}
