//! `verify`, `verify-snp` and `inspect` as a script sees them: flags, output and exit status.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use nsgx_attestation_support as support;
use nsgx_tests::{Output, Running};
use serde_json::{Value, json};
use support::forge::{Key, Machine, NOW, identity};
use support::servers::{MockKds, Reply, any_client, credentials, tls_server};
use support::{base64, hex, pem};

/// A folder with a machine's files, in which the command runs.
struct Desk(tempfile::TempDir);

impl Desk {
    fn new(machine: &Machine) -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        desk.write("evidence", machine.evidence());
        desk.write("report", machine.signed_report());
        desk.write("chain", machine.chain().concat());
        desk.write("root", pem("CERTIFICATE", &machine.chain()[2]));
        desk.write("policy", format!("version = 1\n{}", identity()));
        desk
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nsgx"));
        command.current_dir(&self.0).env("XDG_CACHE_HOME", self.0.path().join("cache"));
        command.args(line.split_whitespace());
        command
    }

    fn nsgx(&self, line: &str) -> Output {
        nsgx_tests::output(&mut self.command(line))
    }

    /// The same, trusting the machine's root.
    fn trusting(&self, line: &str) -> Output {
        self.nsgx(&format!("{line} --trust-root root --at {NOW}"))
    }

    /// `nsgx verify` with a policy that the unchanged machine meets.
    fn verify(&self, flags: &str) -> Output {
        self.trusting(&format!("verify evidence --policy policy --report-data abcd {flags}"))
    }
}

fn parsed(output: &Output) -> Value {
    serde_json::from_str(&output.stdout).unwrap()
}

#[test]
fn all_seven_real_reports_are_refused_until_their_risks_are_accepted() {
    let Some(cases) = support::real::cases() else { return };
    let desk = Desk::new(&Machine::new());
    for case in cases {
        desk.write("report", &case.report);
        desk.write("leaf", &case.leaf);
        let extra = match case.name {
            "milan-v2-debug" => "--allow-debug-vm",
            "milan-v5-crl" => {
                desk.write("list", case.file("crl.der"));
                "--crl list"
            }
            _ => "",
        };
        let line = format!("verify-snp report --certs leaf {extra} --at {}", case.at);
        desk.nsgx(&line).failure(1, "accept the risk with --accept-advisory AMD-SB-3059");
        let output = desk.nsgx(&format!("{line} --allow-outdated-tcb"));
        assert!(
            output.stdout.contains("WAIVED       advisory              AMD-SB-3059"),
            "{output}"
        );
        assert!(output.stdout.contains("the table of 2027-01-02"), "{output}");
        assert!(output.success().ends_with("\ntrusted\n"), "{output}");
        assert!(output.stdout.contains("not checked  measurement"), "{output}");
        assert_eq!(output.stdout.contains("ok           revocation"), extra == "--crl list");
    }
}

#[test]
fn advisories_are_added_and_waived_by_flags_and_shown_in_json() {
    let machine = Machine::new().with(|m| m.become_cpu([0x19, 1, 1], 29, 222));
    let desk = Desk::new(&machine);
    desk.write("table", machine.advisories(""));
    let advisories = |flags: &str, status| {
        let output = desk.verify(&format!("--json --advisories table {flags}"));
        assert_eq!(output.status, status, "{output}");
        parsed(&output)["advisories"].clone()
    };
    let expected = json!({"date": "2027-01-02", "failed": ["AMD-SB-3059"], "waived": ["BadFuse"], "not_checked": ["AMD-SB-3061"]});
    assert_eq!(advisories("--accept-advisory BadFuse", 1), expected);
    let both = advisories("--accept-advisory BadFuse --accept-advisory AMD-SB-3059", 0);
    assert_eq!(both["waived"], json!(["BadFuse", "AMD-SB-3059"]));
    desk.verify("--accept-advisory BadFuze").failure(2, "has AMD-SB-3015");
    desk.verify("--advisories policy").failure(2, "policy: line 2");
}

#[test]
fn a_folder_serves_for_certificates_and_a_files_name_stays_text() {
    let machine = Machine::new();
    let desk = Desk::new(&machine);
    desk.write("vcek.der", &machine.chain()[0]);
    desk.write("ask.pem", pem("CERTIFICATE", &machine.chain()[1]));
    desk.trusting("verify-snp report --certs .").success();
    desk.trusting("verify-snp report --certs . --cloud-provider AWS")
        .failure(1, "cloud-provider: found none");
    desk.nsgx("verify-snp é\x1b[2J").failure(2, "é\\u{1b}[2J: No such file");
}

#[test]
fn the_status_tells_trusted_from_refused_unreadable_and_unavailable() {
    let desk = Desk::new(&Machine::new());
    let trusted = desk.verify("");
    assert!(trusted.success().ends_with("\ntrusted\n") && trusted.stderr.is_empty(), "{trusted}");

    let (found, wanted) = (hex(&[0xe1; 32]), hex(&[0xe2; 32]));
    let refused = desk.verify(&format!("--mrenclave {wanted}"));
    refused.failure(1, &format!("refused: mrenclave: found {found}, wanted {wanted}"));
    assert!(refused.stdout.ends_with("\nrefused\n"));
    desk.nsgx("verify evidence --policy policy --any-report-data").failure(1, "trust-root: found");

    desk.verify("--certs absent").failure(2, "absent: No such file");
    desk.verify("--certs .").failure(2, "directory");
    desk.verify("--crl chain").failure(2, "chain: found certificates, wanted a revocation list");
    desk.verify("--mrenclave abc").failure(2, "--mrenclave");
    desk.verify("--any-report-data").failure(2, "cannot be used with");
    desk.trusting("verify evidence --policy policy").failure(2, "--report-data");
    desk.trusting("verify evidence --policy chain").failure(2, "chain: found a binary file");
    desk.trusting("verify evidence").failure(2, "--monitor");
    desk.trusting("verify-snp evidence").failure(2, "use nsgx verify");
    desk.nsgx("verify").failure(2, "required");

    desk.trusting("verify-snp report").failure(3, "https://kdsintf.amd.com/vcek/v1/Milan/c1c1");
}

#[test]
fn each_flag_is_applied() {
    let machine = Machine::new().with(|Machine { report, enclave, .. }| {
        (report.id_key_digest, report.guest_svn, report.policy) = ([0x1d; 48], 2, 0xf_0000);
        enclave.attributes.flags |= nsgx_abi::sgx::attribute::DEBUG;
    });
    let desk = Desk::new(&machine);
    let flags = [
        ("monitor", hex(&[0x11; 48]), hex(&[1; 48])),
        ("id-key-digest", format!("0x{}", hex(&[0x1d; 48]).to_uppercase()), hex(&[1; 48])),
        ("min-guest-svn", "2".into(), "3".into()),
        ("host-data", "00".into(), hex(&[1; 32])),
        ("min-tcb", "snp=24,microcode=219".into(), "snp=25".into()),
        ("mrenclave", hex(&[0xe1; 32]), hex(&[1; 32])),
        ("mrsigner", hex(&[0x51; 32]), hex(&[1; 32])),
        ("isv-prod-id", "7".into(), "8".into()),
        ("min-isv-svn", "3".into(), "4".into()),
        ("report-data", "AB:CD".into(), "ab".into()),
    ];
    let (mut good, mut bad) = (String::new(), String::new());
    let mut expected = vec!["debug-vm", "migration-agent", "debug-enclave"];
    good.extend(expected.iter().map(|name| format!(" --allow-{name}")));
    for (name, right, wrong) in &flags {
        good += &format!(" --{name} {right}");
        bad += &format!(" --{name} {wrong}");
        expected.push(name);
    }
    desk.trusting(&format!("verify evidence {good}")).success();
    let refused = desk.trusting(&format!("verify evidence {bad}"));
    assert_eq!(refused.stderr.lines().count(), expected.len(), "{refused}");
    expected.iter().for_each(|name| refused.failure(1, &format!("refused: {name}: found")));

    let bare = "verify-snp report --certs chain --allow-debug-vm --allow-migration-agent";
    let [right, wrong] = [0x11, 1].map(|byte| format!("--measurement {}", hex(&[byte; 48])));
    desk.trusting(&format!("{bare} {wrong} {right} --vmpl 0")).success();
    desk.trusting(&format!("{bare} {wrong}")).failure(1, "measurement: found");
    desk.trusting(&format!("{bare} --vmpl 1")).failure(1, "vmpl: found 0, wanted 1");
}

#[test]
fn a_flag_replaces_its_key_and_leaves_the_others() {
    let desk = Desk::new(&Machine::new());
    let (monitor, other) = (hex(&[0x11; 48]), hex(&[1; 32]));
    let lines = format!("monitor = '{monitor}'\nmrenclave = '{other}'\nreport-data = 'ff'");
    desk.write("policy", format!("version = 1\n{lines}"));
    desk.verify("").failure(1, "mrenclave");
    let enclave = format!("--mrenclave {}", hex(&[0xe1; 32]));
    desk.verify(&enclave).success();
    desk.trusting(&format!("verify evidence --policy policy {enclave} --any-report-data"))
        .success();
    desk.verify(&format!("{enclave} --monitor {}", hex(&[1; 48]))).failure(1, "monitor");

    desk.write("policy", format!("version = 1\n{}allow-debug = true", identity()));
    desk.verify("").failure(2, "policy: line 4 (allow-debug = true): unknown field");
}

#[test]
fn json_has_a_version_the_claims_and_each_check_for_every_outcome() {
    let desk = Desk::new(&Machine::new());
    let trusted = parsed(&desk.verify("--json"));
    assert_eq!((&trusted["version"], &trusted["trusted"]), (&json!(1), &json!(true)));
    assert_eq!(trusted["claims"]["enclave"]["mrenclave"], hex(&[0xe1; 32]));
    assert_eq!(trusted["claims"]["snp"]["launch_tcb"]["microcode"], 219);
    assert_eq!(trusted["claims"]["certificates"][2]["subject"], "CN=ARK-Milan");

    let refused = parsed(&desk.verify("--json --min-tcb tee=2"));
    let checks = refused["checks"].as_array().unwrap();
    let failed: Vec<_> = checks.iter().filter(|check| check["outcome"] == "failed").collect();
    let found = "reported TCB bootloader=4,tee=1,snp=24,microcode=219";
    let check =
        json!({"name": "min-tcb", "outcome": "failed", "found": found, "wanted": "at least tee=2"});
    assert_eq!(failed, [&check]);

    for (line, status, word) in [
        ("verify-snp report --certs chain --vmpl 1", 1, "refused"),
        ("verify-snp absent", 2, "unreadable"),
        ("verify-snp report", 3, "unavailable"),
    ] {
        let output = desk.trusting(&format!("{line} --json"));
        let printed = parsed(&output);
        output.failure(status, printed["error"].as_str().unwrap());
        assert_eq!((&printed["verdict"], &printed["trusted"]), (&json!(word), &json!(false)));
    }
}

#[test]
fn one_file_may_come_from_stdin() {
    let machine = Machine::new();
    let desk = Desk::new(&machine);
    let piped = |line: &str| {
        let running = Running::start(&mut desk.command(line));
        running.send(base64(&machine.signed_report()) + "\n");
        running.wait()
    };
    piped(&format!("verify-snp - --trust-root chain --at {NOW}")).success();
    piped("verify-snp report --certs -").failure(2, "stdin: found an SNP report");
    let twice = Running::start(&mut desk.command("verify-snp - --certs -"));
    twice.send(machine.chain().concat());
    twice.wait().failure(2, "only one file");
}

#[test]
fn endless_input_is_refused_at_once() {
    let desk = Desk::new(&Machine::new());
    for line in [
        "verify-snp /dev/zero",
        "verify-snp report --certs /dev/zero",
        "verify evidence --policy /dev/zero",
        "inspect /dev/zero",
        "measure /dev/zero",
    ] {
        desk.nsgx(line).failure(2, "/dev/zero: the file is larger than 1 MiB");
    }
}

#[test]
fn inspect_shows_without_judging_and_emits_a_policy_that_verify_takes() {
    let desk = Desk::new(&Machine::new());
    let text = desk.nsgx("inspect evidence");
    let lines: Vec<Vec<_>> =
        text.success().lines().map(|l| l.split_whitespace().collect()).collect();
    assert!(lines.contains(&vec!["mrenclave:", &hex(&[0xe1; 32])]), "{text}");
    assert!(lines.contains(&vec!["guest-policy:", "0x30000"]), "{text}");
    for (file, kind) in
        [("evidence", "evidence"), ("report", "snp-report"), ("chain", "certificates")]
    {
        let printed = parsed(&desk.nsgx(&format!("inspect {file} --json")));
        assert_eq!((&printed["version"], &printed["kind"]), (&json!(1), &json!(kind)));
    }
    desk.write("emitted", desk.nsgx("inspect evidence --emit-policy").success());
    desk.trusting("verify evidence --policy emitted").success();
    desk.trusting("verify evidence --policy emitted --report-data 01").failure(1, "report-data");
    desk.nsgx("inspect chain --emit-policy").failure(2, "needs evidence or an SNP report");
    desk.nsgx("inspect policy").failure(2, "policy: ");
    desk.nsgx("measure evidence").failure(2, "nsgx inspect shows");
}

#[test]
fn a_newer_report_is_refused_by_verify_and_unreadable_to_inspect() {
    let desk = Desk::new(&Machine::new().with(|m| m.report.version = 7));
    desk.trusting("verify-snp report").failure(1, "SNP report version 7");
    desk.verify("").failure(1, "SNP report version 7");
    desk.nsgx("inspect report").failure(2, "SNP report version 7");
}

#[test]
fn a_mirror_is_asked_only_with_fetch_and_only_once() {
    let machine = Machine::new();
    let desk = Desk::new(&machine);
    let mock = MockKds::serving(machine.chain(), Some(machine.root.list(&[], Some("2027-01-01"))));
    let line = format!("verify-snp report --kds-url {}/ --timeout 120", mock.url);
    desk.trusting(&line).failure(3, "Pass --fetch");
    assert_eq!(mock.take_requests().len(), 0);
    for (flags, requests) in [("", 3), ("", 0), ("--cache elsewhere", 3)] {
        desk.trusting(&format!("{line} --fetch {flags}")).success();
        assert_eq!(mock.take_requests().len(), requests);
    }
    assert!(desk.0.path().join("cache/nsgx/kds").is_dir());

    let silent = MockKds::start(|_| Reply::Silence);
    let line = format!("verify-snp report --fetch --kds-url {} --timeout 1", silent.url);
    desk.trusting(&line).failure(3, "no answer within 1s");
}

#[test]
fn connect_checks_the_evidence_in_a_handshake() {
    let (machine, key) = (Machine::new(), Key::new());
    let desk = Desk::new(&machine);
    let connect = |bound: &Key| {
        let shown = credentials(machine.tls_certificate(&key, bound), &key);
        let (address, _) = tls_server(any_client().with_cert_resolver(shown));
        desk.trusting(&format!("verify --connect {address} --policy policy --timeout 120"))
    };
    assert!(connect(&key).success().contains("ok           tls-key"));
    connect(&Key::new()).failure(1, "it is relayed");

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!("verify --connect {} --policy policy", silent.local_addr().unwrap());
    desk.trusting(&format!("{line} --timeout 1")).failure(3, "gave no certificate within 1s");
    desk.trusting("verify --connect no-port --policy policy").failure(2, "wanted HOST:PORT");
}
