//! The links from the SNP report to the enclave, each broken alone.

use nsgx_abi::evidence::Evidence;
use nsgx_abi::sgx::attribute;
use nsgx_abi::snp::certificates::VCEK;
use nsgx_attestation::{Document, Error, Policy, Verifier};

use crate::support::forge::{Key, Machine, evidence_policy};
use crate::support::{assert_error, failed, flipped, guid_table, hex, policy};

const NONE: [&str; 0] = [];

#[track_caller]
fn failures(change: impl FnOnce(&mut Machine)) -> Vec<&'static str> {
    failed(Machine::new().with(change).judge_evidence(""))
}

#[test]
fn genuine_evidence_passes_with_its_chain_inside_or_beside_it() {
    let machine = Machine::new();
    let enclave = machine.judge_evidence("").unwrap().claims.unwrap().enclave.unwrap();
    assert_eq!((enclave.mrsigner.0, enclave.isv_prod_id, enclave.isv_svn), ([0x51; 32], 7, 3));
    let (bare, policy) = (machine.evidence_with(&[]), evidence_policy(""));
    assert_eq!(failed(machine.verifier().verify(&bare, &policy)), NONE);
    assert_error!(machine.trusting_verifier().verify(&bare, &policy), Unavailable, "/vcek/v1/");
}

/// These are the offsets in `docs/evidence.md`, and in Intel's quotes.
#[test]
fn fields_are_where_the_format_says() {
    let machine = Machine::new();
    let file = machine.evidence_with(&[]);
    assert_eq!(hex(&file[..12]), "0300534e0000000001000000");
    assert_eq!(&file[12..28], b"nsgx.sev-snp.aik");
    assert_eq!((&file[112..144], &file[176..208]), (&[0xe1; 32][..], &[0x51; 32][..]));
    assert_eq!(file[368..370], [0xab, 0xcd]);
    assert_eq!(file[432..436], 1382_u32.to_le_bytes());
    assert_eq!(file[532..628], machine.aik.point[1..]);
    assert_eq!(file[628 + 0x90..][..48], [0x11; 48]);
    assert_eq!(file[1812..], [0; 6]);
}

#[test]
fn a_changed_bit_anywhere_but_in_the_certificates_is_never_trusted() {
    let machine = Machine::new();
    let (verifier, file) = (machine.trusting_verifier(), machine.evidence());
    // It names so little that only a signature can notice most changes.
    let mut policy = evidence_policy("allow-debug-enclave = true");
    (policy.report_data, policy.any_report_data) = (None, true);
    verifier.verify(&file, &policy).unwrap();
    // The real reports' tests take every bit of an SNP report; here one in each byte will do.
    let report = 628..1812;
    let bits = 0..size_of::<Evidence>() * 8;
    for bit in bits.filter(|bit| !report.contains(&(bit / 8)) || bit % 8 == bit / 8 % 8) {
        let judged = verifier.verify(&flipped(&file, bit), &policy);
        assert!(matches!(judged, Err(Error::Refused(_))), "bit {bit}: {judged:?}");
    }
}

#[test]
fn a_report_from_vmpl1_is_refused() {
    assert_eq!(failures(|m| m.report.vmpl = 1), ["monitor-vmpl"]);
    let asked_for = Machine::new().with(|m| m.report.vmpl = 1).judge_evidence("vmpl = 1");
    assert_eq!(failed(asked_for), ["monitor-vmpl"]);
}

#[test]
fn an_aik_that_is_not_the_bound_one_is_refused() {
    assert_eq!(failures(|m| m.aik = Key::new()), ["aik-binding"]);
}

#[test]
fn a_wrong_monitor_enclave_or_nonce_is_refused() {
    assert_eq!(failures(|m| m.report.measurement[47] = 0), ["monitor"]);
    assert_eq!(failures(|m| m.enclave.mrenclave[31] = 0), ["mrenclave"]);
    assert_eq!(failures(|m| m.enclave.report_data[0] = 0), ["report-data"]);
    // A short nonce is padded, and is no prefix.
    assert_eq!(failures(|m| m.enclave.report_data[63] = 1), ["report-data"]);
}

#[test]
fn a_debug_enclave_is_refused_unless_allowed() {
    let machine = Machine::new().with(|m| m.enclave.attributes.flags |= attribute::DEBUG);
    assert_eq!(failed(machine.judge_evidence("")), ["debug-enclave"]);
    assert_eq!(failed(machine.judge_evidence("allow-debug-enclave = true")), NONE);
}

#[test]
fn the_right_image_under_an_id_key_that_is_not_named_is_refused() {
    let signed = Machine::new().with(|m| m.report.id_key_digest = [0x1d; 48]);
    let named = |byte: u8| format!("id-key-digest = '{}'", hex(&[byte; 48]));
    assert_eq!(failed(signed.judge_evidence(&named(0x1d))), NONE);
    assert_eq!(failed(signed.judge_evidence("")), ["id-key-digest"]);
    assert_eq!(failed(signed.judge_evidence(&named(0x2d))), ["id-key-digest"]);
    assert_eq!(failed(Machine::new().judge_evidence(&named(0x1d))), ["id-key-digest"]);
    assert_eq!(failed(Machine::new().judge_evidence(&named(0))), NONE);

    for (key_info, digest) in [(1, [0xa0; 48]), (1, [0; 48]), (0, [0xa0; 48])] {
        let authored =
            signed.with(|m| (m.report.key_info, m.report.author_key_digest) = (key_info, digest));
        assert_eq!(failed(authored.judge_evidence(&named(0x1d))), ["author-key-digest"]);
    }
}

#[test]
fn bytes_left_over_are_refused_and_missing_ones_are_named() {
    let machine = Machine::new();
    let verify = |file: &[u8]| machine.verifier().verify(file, &evidence_policy(""));
    for file in [machine.evidence(), machine.evidence_with(&[])] {
        for extra in [&b"\0"[..], b"\n", &[7; 100]] {
            let left = format!("{} bytes left over", extra.len());
            assert_error!(verify(&[&file, extra].concat()), Refused, left);
        }
        for size in [48, 432, 1817, file.len() - 1] {
            assert_error!(verify(&file[..size]), Input, "cut short");
        }
    }
    assert_error!(verify(&machine.evidence_with(&[0; 6375])), Refused, "at most 8192");
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let machine = Machine::new();
    let mut file = machine.evidence();
    file[8] = 3;
    let judged = machine.verifier().verify(&file, &evidence_policy(""));
    assert_error!(judged, Refused, "evidence format version 3, wanted 1 or 2");
}

#[test]
fn a_wild_entry_is_an_error() {
    let machine = Machine::new();
    let mut table = guid_table(&[(VCEK, &machine.chain()[0])]);
    table[16..24].fill(0xff);
    let judged = machine.verifier().verify(&machine.evidence_with(&table), &evidence_policy(""));
    assert_error!(judged, Input, "does not fit");
}

#[test]
fn raw_evidence_is_never_decoded_and_only_verify_monitor_leaves_the_enclave_open() {
    let machine = Machine::new();
    let (verifier, file) = (machine.verifier(), machine.evidence());
    verifier.verify_raw(&file, &evidence_policy("")).unwrap();
    let monitor = policy(&format!("monitor = '{}'", hex(&[0x11; 48])));
    assert_error!(verifier.verify_raw(&file, &monitor), Policy, "no enclave is named");
    verifier.verify_monitor(&file, &monitor).unwrap();
    assert_error!(verifier.verify_monitor(&file, &policy("")), Policy, "no monitor is named");
    let other = machine.with(|m| m.enclave.mrenclave[0] = 0).evidence();
    assert_eq!(failed(verifier.verify_monitor(&other, &evidence_policy(""))), ["mrenclave"]);
    for judge in [Verifier::verify_raw, Verifier::verify_monitor] {
        assert_error!(
            judge(&verifier, hex(&file).as_bytes(), &evidence_policy("")),
            Input,
            "wanted raw"
        );
    }
}

#[test]
fn a_starting_policy_requires_the_protective_flags_that_the_report_shows() {
    let machine =
        Machine::new().with(|m| (m.report.platform_info, m.report.policy) = (0xff, 0x3f3_0000));
    let Ok(Document::Evidence(claims)) = Document::read(&machine.evidence()) else { panic!() };
    let policy = Policy::parse(claims.starting_policy().as_bytes()).unwrap();
    let without = |platform: u64, guest: u64| {
        let change = |m: &mut Machine| {
            m.report.platform_info &= !platform;
            m.report.policy &= !guest;
        };
        failed(machine.verifier().verify(&machine.with(change).evidence(), &policy))
    };
    // SMT, trusted I/O and CXL protect nothing.
    assert_eq!(without(1 | 1 << 7, 1 << 16 | 1 << 21), NONE);
    (1..=6).for_each(|bit| assert_eq!(without(1 << bit, 0), ["require-platform"]));
    for bit in [20, 22, 23, 24, 25] {
        assert_eq!(without(0, 1 << bit), ["require-guest-policy"]);
    }
    assert!(claims.starting_policy().contains("\"iommu-write-safe\""));
}

#[test]
fn each_kind_of_file_is_sent_to_its_own_command() {
    let machine = Machine::new();
    let verifier = machine.verifier();
    let judged = verifier.verify(&machine.signed_report(), &evidence_policy(""));
    assert_error!(judged, Input, "use nsgx verify-snp");
    assert_error!(verifier.verify_snp(&machine.evidence(), &policy("")), Input, "use nsgx verify");
}

#[test]
fn a_starting_policy_names_the_evidence_and_allows_no_debugging() {
    let machine = Machine::new().with(|machine| {
        (machine.report.id_key_digest, machine.report.guest_svn) = ([0x1d; 48], 2);
        machine.report.launch_tcb -= 1;
        machine.enclave.attributes.flags |= attribute::KSS;
    });
    let judge = |source: &Machine, judged: &Machine| {
        let Ok(Document::Evidence(claims)) = Document::read(&source.evidence()) else { panic!() };
        let policy = Policy::parse(claims.starting_policy().as_bytes()).unwrap();
        failed(judged.trusting_verifier().verify(&judged.evidence(), &policy))
    };
    assert_eq!(judge(&machine, &machine), NONE);
    assert_eq!(judge(&machine, &machine.with(|m| m.report.guest_svn = 1)), ["min-guest-svn"]);
    assert_eq!(judge(&machine, &machine.with(|m| m.enclave.config_id[0] = 1)), ["config-id"]);
    let debug = machine.with(|machine| {
        machine.report.policy |= 3 << 18;
        machine.enclave.attributes.flags |= attribute::DEBUG;
    });
    assert_eq!(judge(&debug, &debug), ["debug-vm", "migration-agent", "debug-enclave"]);
}
