//! Each key of the policy file, and the policies that are refused for proving nothing.

use nsgx_attestation::{MinTcb, Outcome, Policy, parse_time};

use crate::support::forge::{Machine, identity};
use crate::support::{assert_error, failed, hex, outcome, policy};

const NONE: [&str; 0] = [];

fn quoted(byte: u8, size: usize) -> String {
    format!("'{}'", hex(&vec![byte; size]))
}

#[test]
fn each_key_accepts_its_value_and_refuses_another() {
    let machine = Machine::new().with(|Machine { report, enclave, .. }| {
        (report.version, report.guest_svn, report.platform_info) = (5, 4, 0b10_0101);
        (report.id_key_digest, report.host_data) = ([1; 48], [2; 32]);
        (report.family_id, report.image_id) = ([3; 16], [4; 16]);
        (report.launch_mitigations, report.current_mitigations) = (0b0111, 0b1011);
        (enclave.isv_ext_prod_id, enclave.isv_family_id) = ([5; 16], [6; 16]);
        (enclave.config_id, enclave.config_svn) = ([7; 64], 9);
    });
    let bytes = |key, byte, size| (key, quoted(byte, size), quoted(0x99, size));
    let plain = |key, good: &str, bad: &str| (key, good.to_owned(), bad.to_owned());
    let keys = [
        ("monitor", format!("[{}, {}]", quoted(9, 48), quoted(0x11, 48)), quoted(9, 48)),
        bytes("id-key-digest", 1, 48),
        bytes("host-data", 2, 32),
        bytes("family-id", 3, 16),
        bytes("image-id", 4, 16),
        bytes("chip-id", 0xc1, 64),
        bytes("mrenclave", 0xe1, 32),
        bytes("mrsigner", 0x51, 32),
        bytes("isv-ext-prod-id", 5, 16),
        bytes("isv-family-id", 6, 16),
        bytes("config-id", 7, 64),
        plain("min-guest-svn", "4", "5"),
        plain("vmpl", "0", "1"),
        plain("require-guest-policy", "['smt']", "['smt', 'single-socket']"),
        plain("forbid-guest-policy", "['cxl']", "['cxl', 'smt']"),
        plain("product", "['Genoa', 'milan']", "'Turin'"),
        plain("signing-key", "'VCEK'", "'VLEK'"),
        plain("min-tcb", "{ bootloader = 4, tee = 1, snp = 24, microcode = 219 }", "{ tee = 2 }"),
        plain("require-platform", "['ecc', 'alias-check']", "['ecc', 'tsme']"),
        plain("forbid-platform", "['tsme']", "['smt']"),
        plain("require-mitigations", "0b0011", "0b0100"),
        plain("isv-prod-id", "7", "6"),
        plain("min-isv-svn", "3", "4"),
        plain("min-config-svn", "9", "10"),
        plain("report-data", "'0xAB:CD'", "'abce'"),
    ];
    let (verifier, file) = (machine.trusting_verifier(), machine.evidence());
    let with_wrong = |wrong: &str| {
        let line = |(key, good, bad): &(&str, String, String)| {
            format!("{key} = {}\n", if *key == wrong { bad } else { good })
        };
        failed(verifier.verify(&file, &policy(&keys.iter().map(line).collect::<String>())))
    };
    assert_eq!(with_wrong(""), NONE);
    for (key, ..) in &keys {
        assert_eq!(with_wrong(key), [*key]);
    }
}

#[test]
fn a_minimum_tcb_is_compared_by_component_and_not_as_one_number() {
    let judge =
        |minimum| failed(Machine::new().judge_report(&format!("min-tcb = {{ {minimum} }}")));
    assert_eq!(judge("bootloader = 5, snp = 1, microcode = 1"), ["min-tcb"]);
    assert_eq!(judge("snp = 25, microcode = 218"), ["min-tcb"]);
    assert_eq!(judge("bootloader = 3, snp = 24"), NONE);
}

#[test]
fn a_minimum_tcb_holds_for_the_reported_committed_and_launch_tcb() {
    let judge = |change: fn(&mut Machine)| {
        Machine::new().with(change).judge_report("min-tcb = { bootloader = 4 }")
    };
    assert_error!(judge(|m| m.report.reported_tcb -= 1), Refused, "reported TCB bootloader=3");
    assert_error!(judge(|m| m.report.committed_tcb -= 1), Refused, "committed TCB bootloader=3");
    assert_error!(judge(|m| m.report.launch_tcb -= 1), Refused, "launch TCB bootloader=3");
}

#[test]
fn mitigations_must_be_in_a_version_5_report_at_launch_and_now() {
    for (version, launch, now) in [(4, 1, 1), (5, 0, 1), (5, 1, 0)] {
        let machine = Machine::new().with(|Machine { report, .. }| {
            (report.version, report.launch_mitigations, report.current_mitigations) =
                (version, launch, now);
        });
        assert_eq!(
            failed(machine.judge_report("require-mitigations = 1")),
            ["require-mitigations"]
        );
    }
}

#[test]
fn debugging_and_a_migration_agent_are_refused_unless_allowed() {
    for (bit, name) in [(19, "debug-vm"), (18, "migration-agent")] {
        let machine = Machine::new().with(|m| m.report.policy |= 1 << bit);
        assert_eq!(failed(machine.judge_evidence("")), [name]);
        assert_eq!(failed(machine.judge_evidence(&format!("allow-{name} = true"))), NONE);
    }
}

#[test]
fn a_bare_report_lists_what_was_not_checked() {
    let machine =
        Machine::new().with(|m| (m.report.key_info, m.report.author_key_digest) = (1, [0xa0; 48]));
    let verdict = machine.judge_report("").unwrap();
    for name in ["measurement", "vmpl", "report-data", "min-tcb", "host-data", "author-key-digest"]
    {
        assert_eq!(outcome(&verdict, name), Outcome::NotChecked);
    }
    let judge = |key, byte| failed(machine.judge_report(&format!("{key} = {}", quoted(byte, 48))));
    assert_eq!(judge("author-key-digest", 0xa0), NONE);
    assert_eq!(judge("author-key-digest", 0xa1), ["author-key-digest"]);
    assert_eq!(judge("measurement", 0x12), ["measurement"]);
}

#[test]
fn a_policy_that_proves_less_than_it_seems_to_is_an_error() {
    let machine = Machine::new();
    let (verifier, file) = (machine.trusting_verifier(), machine.evidence());
    let monitor = format!("monitor = {}\n", quoted(0x11, 48));
    let enclave = format!("mrenclave = {}\n", quoted(0xe1, 32));
    let whole = format!("{}any-report-data = true\n", identity());
    for (lines, cause) in [
        (enclave.clone(), "no monitor is named"),
        (format!("{enclave}id-key-digest = {}", quoted(0, 48)), "no monitor is named"),
        (monitor.clone(), "no enclave is named"),
        (identity(), "could be a replay"),
        (format!("{monitor}mrsigner = {}", quoted(0x51, 32)), "needs isv-prod-id"),
        (format!("{whole}min-isv-svn = 1"), "need mrsigner"),
        (format!("{whole}min-guest-svn = 1"), "need id-key-digest"),
        (format!("{whole}report-data = 'ab'"), "contradict"),
        (format!("{whole}min-tcb = {{}}"), "names no component"),
        (format!("{whole}author-key-digest = {}", quoted(1, 48)), "always refused"),
    ] {
        assert_error!(verifier.verify(&file, &policy(&lines)), Policy, cause);
    }
    assert_eq!(failed(verifier.verify(&file, &policy(&whole))), NONE);
    assert_error!(machine.judge_report(&enclave), Policy, "mrenclave is about an enclave");
}

#[test]
fn a_file_with_an_unknown_key_or_a_wrong_value_is_an_error_that_names_the_line() {
    for (text, cause) in [
        ("version = 1\nmr-enclave = 'ab'", "line 2 (mr-enclave = 'ab'): unknown field"),
        ("version = 1\nmin_isv_svn = 1", "unknown field `min_isv_svn`"),
        ("version = 1\n[enclave]\nisv-prod-id = 1", "unknown field `enclave`"),
        ("version = 1\n[min-tcb]\nucode = 1", "line 3 (ucode = 1): unknown field"),
        ("version = 1\nrequire-platform = ['ec']", "unknown variant `ec`"),
        ("version = 1\nmrenclave = []", "one or more"),
        ("version = 1\nmrenclave = 'abcd'", "found 4 hex digits, wanted 64"),
        ("version = 1\nreport-data = ''", "wanted 1 to 64"),
        ("version = 1\nmin-tcb = { snp = 256 }", "256"),
        ("version = 1\nallow-debug-vm = 'false'", "boolean"),
        ("version = 1\nvmpl = 0\nvmpl = 1", "duplicate key"),
        ("version = 2\nnew-key = 1", "policy version 2"),
        ("vmpl = 0", "version = 1"),
        ("", "empty"),
    ] {
        assert_error!(Policy::parse(text.as_bytes()), Policy, cause);
    }
}

#[test]
fn a_policy_reads_the_same_from_windows_editors_and_web_pages() {
    let text = "version = 1\r\n# Ours\r\nvmpl =\u{a0}2\r\n";
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [text.into(), format!("\u{feff}{text}").into_bytes(), utf16] {
        assert_eq!(Policy::parse(&file).unwrap().vmpl, Some(2));
    }
}

#[test]
fn a_minimum_tcb_is_read_from_text() {
    let minimum: MinTcb = "SNP=24, microcode=0xdb".parse().unwrap();
    assert_eq!(minimum.to_string(), "snp=24,microcode=219");
    for (text, cause) in [
        ("24", "a form like"),
        ("ucode=1", "one of fmc"),
        ("snp=256", "0 to 255"),
        ("snp=1,snp=2", "once"),
    ] {
        assert_error!(text.parse::<MinTcb>(), Input, cause);
    }
}

#[test]
fn a_time_needs_its_zone() {
    let midnight = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_767_225_600);
    for text in [
        "2026-01-01",
        "2026-01-01T00:00:00Z",
        "2026-01-01 02:30:00+02:30",
        "2025-12-31t19:00:00.5-05:00",
    ] {
        assert_eq!(parse_time(text).unwrap(), midnight, "{text}");
    }
    assert_error!(parse_time("2026-01-01T00:00:00"), Input, "no time zone");
    assert_error!(parse_time("01/02/2026"), Input, "not RFC 3339");
    assert_error!(parse_time("2026-02-30"), Input, "not RFC 3339");
}

#[test]
fn the_time_is_the_later_of_the_clock_and_the_policys_date() {
    let lapsed = Machine::new().with(|m| m.leaf.validity = ["2020-01-01", "2026-09-01"]);
    lapsed.judge_evidence("not-before = 2026-09-01").unwrap();
    for date in ["2026-09-02", "'2026-09-02'", "2026-09-01T00:00:01Z"] {
        let judged = lapsed.judge_evidence(&format!("not-before = {date}"));
        assert_eq!(failed(judged), ["certificate-validity"]);
    }
    let new = Machine::new().with(|m| m.leaf.validity = ["2026-07-01", "2049-01-01"]);
    new.judge_evidence("not-before = 2020-01-01").unwrap();
}
