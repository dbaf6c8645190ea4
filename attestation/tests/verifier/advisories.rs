//! Platforms that are known to be broken. The levels here are written apart from the table's.

use nsgx_attestation::{Error, Outcome, Verdict, Verifier};

use crate::support::forge::{Machine, PRODUCT_NAME, evidence_policy, text};
use crate::support::real::{case, cases};
use crate::support::{Judged, assert_error, failed, outcome, policy};

const MILAN: [u8; 3] = [0x19, 1, 1];
const GENOA: [u8; 3] = [0x19, 0x11, 1];
const SIENA: [u8; 3] = [0x19, 0xa0, 2];
const TURIN: [u8; 3] = [0x1a, 2, 1];

fn verdict(judged: Judged) -> Verdict {
    match judged {
        Ok(verdict) => verdict,
        Err(Error::Refused(verdict)) => *verdict,
        Err(error) => panic!("wanted a verdict, got {error:?}"),
    }
}

/// The advisories that came out so, without their common prefix.
fn named(judged: Judged, outcome: Outcome) -> String {
    verdict(judged).advisories(outcome).collect::<Vec<_>>().join(" ").replace("AMD-SB-", "")
}

fn cpu(cpuid: [u8; 3], snp: u8, microcode: u8) -> Machine {
    Machine::new().with(|m| m.become_cpu(cpuid, snp, microcode))
}

fn strict(machine: &Machine, entries: &str) -> Verifier {
    let mut verifier = machine.verifier();
    verifier.add_advisories(machine.advisories(entries).as_bytes()).unwrap();
    verifier
}

fn judge(machine: &Machine, lines: &str) -> Judged {
    strict(machine, "").verify(&machine.evidence(), &evidence_policy(lines))
}

fn open(machine: &Machine) -> String {
    named(judge(machine, ""), Outcome::Failed)
}

#[test]
fn each_real_report_fails_the_advisories_of_its_firmware() {
    let Some(cases) = cases() else { return };
    let expected = [
        "3020 3027 3059 3061",
        "3015 3019 3020 3027 BadFuse 3059",
        "3015 3019 3020 3027 BadFuse 3059",
        "3020 3027 BadFuse 3059",
        "3019 3020 3027 BadFuse 3059",
        "BadFuse 3059",
        "3059 3061",
    ];
    for (case, expected) in cases.iter().zip(expected) {
        let mut policy = case.policy();
        assert_eq!(named(case.judge(&case.verifier()), Outcome::Waived), expected);
        policy.allow_outdated_tcb = false;
        let judged = case.verifier().verify_snp(&case.report, &policy);
        assert!(judged.is_err() && verdict(judged.clone()).is_only_outdated());
        assert_eq!(named(judged, Outcome::Failed), expected, "{}", case.name);
    }
}

#[test]
fn a_refusal_gives_the_level_found_the_fix_and_the_waiver() {
    let Some(case) = case("milan-v2") else { return };
    let judged = case.verifier().verify_snp(&case.report, &policy(""));
    for text in [
        "AMD-SB-3019 (EntrySign) unfixed: reported TCB snp=8,microcode=115, wanted at least snp=24,microcode=219",
        "--accept-advisory AMD-SB-3019",
        "no mitigation vector in a version 2 report, wanted at least snp=27 and mitigation bit 1",
        "BadFuse unfixed: no level fixes it",
    ] {
        assert_error!(judged.clone(), Refused, text);
    }
    assert_eq!(verdict(judged).advisories_date, "2027-01-02");
}

#[test]
fn nothing_but_a_waiver_waives() {
    let Some(case) = case("milan-v5-crl") else { return };
    let judge = |verifier: &Verifier, lines| verifier.verify_snp(&case.report, &policy(lines));
    let mut verifier = case.verifier();
    assert_eq!(named(judge(&verifier, "accept-advisory = 'badfuse'"), Outcome::Failed), "3059");
    let both = judge(&verifier, "accept-advisory = ['BadFuse', 'AMD-SB-3059', 'BadRAM']");
    assert_eq!(named(Ok(both.unwrap()), Outcome::Waived), "BadFuse 3059");
    let misspelt = judge(&verifier, "accept-advisory = 'SB-3059'");
    assert_error!(misspelt, Policy, "names 'SB-3059'; the table of 2027-01-02 has AMD-SB-3015");

    // Not a low minimum, a time before the advisory, AMD's root given by hand, or an added entry.
    verifier.add_trust_root(&case.root).unwrap();
    let entry = "version = 1\ndate = 2027-02-01\n[[advisory]]\nname = 'BadFuse'\npublished = 2026-05-13\n\
                 lets-the-host = 'do nothing'\nfixes = [{ cpus = ['Milan'], unaffected = true }]";
    verifier.add_advisories(entry.as_bytes()).unwrap();
    assert_eq!(named(judge(&verifier, "min-tcb = { snp = 0 }"), Outcome::Failed), "BadFuse 3059");
}

#[test]
fn each_level_fixes_its_advisory_and_the_one_below_does_not() {
    // SNP firmware for 3019, 3020 and 3059; microcode for 3019, 3027 and 3061. 0 is not known.
    for (cpuid, snps, microcodes) in [
        (MILAN, [24, 27, 31], [219, 222, 0]),
        ([0x19, 1, 2], [24, 27, 31], [68, 71, 0]),
        (GENOA, [23, 27, 30], [84, 86, 91]),
        ([0x19, 0x11, 2], [23, 27, 30], [79, 81, 91]),
        (SIENA, [23, 27, 30], [25, 27, 31]),
        (TURIN, [0, 4, 8], [71, 81, 118]),
        ([0x1a, 0x11, 0], [0, 4, 8], [0, 78, 0]),
        ([0x1a, 0x10, 0], [0, 4, 8], [0, 78, 0]),
    ] {
        let best = if cpuid[..2] == MILAN[..2] { "BadFuse" } else { "" };
        assert_eq!(open(&cpu(cpuid, 255, 255)), best);
        let check = |names: [&str; 3], levels: [u8; 3], machine: &dyn Fn(u8) -> Machine| {
            for (name, level) in names.into_iter().zip(levels) {
                assert!(!open(&machine(level)).contains(name), "{cpuid:x?} {name}");
                let below = level.checked_sub(1).map(|level| open(&machine(level)));
                assert!(below.is_none_or(|open| open.contains(name)), "{cpuid:x?} {name}");
            }
        };
        check(["3019", "3020", "3059"], snps, &|level| cpu(cpuid, level, 255));
        check(["3019", "3027", "3061"], microcodes, &|level| cpu(cpuid, 255, level));
    }
}

#[test]
fn a_patched_siena_is_told_from_an_unpatched_genoa() {
    assert_eq!(open(&cpu(SIENA, 30, 31)), "");
    assert_eq!(open(&cpu(GENOA, 30, 31)), "3019 3027 3061");
}

#[test]
fn the_committed_and_launch_tcb_and_the_enclaves_cpusvn_are_held_to_it_too() {
    let genoa = cpu(GENOA, 30, 91);
    assert_eq!(failed(judge(&genoa, "")), [""; 0]);
    let changes: [(fn(&mut Machine), _); 3] = [
        (|m| m.report.committed_tcb -= 1 << 48, "committed TCB snp=29"),
        (|m| m.report.launch_tcb -= 1 << 48, "launch TCB snp=29"),
        (|m| m.enclave.cpu_svn.tcb[6] = 29, "CPUSVN's TCB snp=29"),
    ];
    for (change, found) in changes {
        assert_error!(judge(&genoa.with(change), ""), Refused, format!("3059 unfixed: {found}"));
    }
}

#[test]
fn a_mitigation_bit_must_be_set_at_launch_and_now() {
    for (cpuid, bit, name) in [
        (GENOA, 1, "3020"),
        (GENOA, 6, "3059"),
        (SIENA, 1, "3020"),
        (TURIN, 0, "3020"),
        (TURIN, 12, "3059"),
    ] {
        let machine = cpu(cpuid, 255, 255);
        assert_eq!(open(&machine.with(|m| m.report.launch_mitigations ^= 1 << bit)), name);
        assert_eq!(open(&machine.with(|m| m.report.current_mitigations ^= 1 << bit)), name);
    }
    assert_eq!(open(&cpu(GENOA, 255, 255).with(|m| m.report.version = 3)), "3020 3059");
}

#[test]
fn the_platforms_flags_count() {
    let unchecked = |m: &mut Machine| m.report.platform_info = 1;
    assert_eq!(open(&cpu(GENOA, 30, 91).with(unchecked)), "3015");
    assert_eq!(open(&cpu(TURIN, 8, 118).with(unchecked)), "");
    assert_eq!(open(&cpu(GENOA, 30, 85)), "3027 3061");
    assert_eq!(open(&cpu(GENOA, 30, 85).with(|m| m.report.platform_info &= !1)), "3061");
}

#[test]
fn what_the_table_does_not_know_is_listed_as_not_checked() {
    let unchecked = |cpuid| named(judge(&cpu(cpuid, 255, 255), ""), Outcome::NotChecked);
    assert_eq!(unchecked(GENOA), "");
    assert_eq!(unchecked(SIENA), "3059");
    assert_eq!(unchecked(TURIN), "3019");
    assert_eq!(unchecked([0x1a, 0x11, 0]), "3019 3059 3061");
}

#[test]
fn a_version_2_report_must_meet_the_strictest_row_that_its_certificate_allows() {
    let old = |name: &str, microcode| {
        open(&cpu(SIENA, 30, microcode).with(|machine| {
            machine.report.version = 2;
            machine.leaf.set(PRODUCT_NAME, text(name));
        }))
    };
    assert_eq!(old("Siena", 31), "3020");
    assert_eq!(old("Genoa-B2", 85), "3020 3027 3059 3061");
    assert_eq!(old("Genoa", 91), "3020 3059");
}

#[test]
fn a_cpu_that_the_table_does_not_know_is_refused() {
    let machine = cpu([0x19, 0x11, 3], 255, 255);
    assert_error!(judge(&machine, ""), Refused, "model 0x11 stepping 3, which is not in the table");
    for lines in ["accept-advisory = 'unknown-cpu'", "allow-outdated-tcb = true"] {
        assert_eq!(named(Ok(judge(&machine, lines).unwrap()), Outcome::Waived), "unknown-cpu");
    }
    assert_eq!(open(&cpu([0x19, 1, 0], 255, 255)), "unknown-cpu BadFuse");
    let old = cpu([0x19, 0x11, 3], 27, 1);
    assert_eq!(open(&old), "unknown-cpu 3019 3027 3059 3061");
    let renamed = strict(&old, "[cpu]\nGenoa-B3 = ['19/11/3']");
    let judged = renamed.verify(&old.evidence(), &evidence_policy(""));
    assert_eq!(named(judged, Outcome::Failed), "3019 3027 3059 3061", "a new name waives nothing");
    let added = strict(&machine, "[cpu]\nGenoa = ['19/11/3']");
    added.verify(&machine.evidence(), &evidence_policy("")).unwrap();
}

#[test]
fn the_table_is_not_applied_under_another_root() {
    let verdict = Machine::new().judge_evidence("").unwrap();
    assert_eq!(outcome(&verdict, "advisories"), Outcome::NotChecked);
    assert_eq!(verdict.advisories_date, "2027-01-02");
}

const NEWER: &str = "version = 1\ndate = 2027-03-01\n[[advisory]]\nname = 'AMD-SB-9999'\n\
                     published = '2027-02-09'\nlets-the-host = \"do\\u001b[2J harm\"\n";

#[test]
fn a_file_adds_advisories_and_levels_and_dates_the_verdict() {
    let siena = cpu(SIENA, 30, 31).with(|m| m.report.current_mitigations = 0b11);
    let judge = |file: &str, lines| {
        let mut verifier = strict(&siena, "");
        verifier.add_advisories(file.as_bytes()).unwrap();
        verifier.verify(&siena.evidence(), &evidence_policy(lines))
    };
    let newer = format!("{NEWER}fixes = [{{ products = ['Genoa'], tcb = {{ snp = 31 }} }}]");
    assert_error!(judge(&newer, ""), Refused, r"snp=31. The host can do\u{1b}[2J harm");
    let accepted = judge(&newer, "accept-advisory = 'AMD-SB-9999'").unwrap();
    assert_eq!(accepted.advisories_date, "2027-03-01");

    let bit = |bit| {
        NEWER.replace("9999", "3059")
            + &format!("fixes = [{{ cpus = ['Siena', 'Bergamo'], mitigation-bit = {bit} }}]")
    };
    assert_eq!(named(judge(&bit(6), ""), Outcome::Failed), "3059");
    assert_eq!(named(Ok(judge(&bit(1), "").unwrap()), Outcome::NotChecked), "");
}

#[test]
fn a_file_that_would_seem_to_check_more_than_it_does_is_an_error() {
    for (fixes, cause) in [
        ("[]", "fixes is empty"),
        ("[{ cpus = ['Geona'], tcb = { snp = 1 } }]", "the CPU Geona is in no"),
        ("[{ tcb = { snp = 1 } }]", "names no cpus"),
        ("[{ cpus = ['Genoa'] }]", "exactly one of"),
        ("[{ cpus = ['Genoa'], tcb = { snp = 1 }, unaffected = true }]", "exactly one of"),
        ("[{ cpus = ['Genoa'], snp = 1 }]", "line 7"),
        ("[{ cpus = ['Genoa'], mitigation-bit = 64 }]", "0 to 63"),
    ] {
        let file = format!("{NEWER}fixes = {fixes}");
        assert_error!(Verifier::new().add_advisories(file.as_bytes()), Input, cause);
    }
    let many: String = (0..33).map(|number| format!("C{number} = ['19/11/1']\n")).collect();
    let many = format!("version = 1\ndate = 2027-01-01\n[cpu]\n{many}");
    assert_error!(Verifier::new().add_advisories(many.as_bytes()), Input, "at most 32");
    assert_error!(Verifier::new().add_advisories(b"version = 2"), Input, "version 2, wanted 1");
}
