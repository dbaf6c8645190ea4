//! What AMD's hardware signed, and what has broken other verifiers on it.

use nsgx_attestation::{Document, Error, Outcome, Product, SigningKey, parse_time};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::support::forge::{Machine, der};
use crate::support::real::{case, cases};
use crate::support::{assert_error, failed, flipped, hex, outcome, policy};

const NONE: [&str; 0] = [];

#[test]
fn all_seven_are_genuine_with_the_claims_that_their_sources_give() {
    let Some(cases) = cases() else { return };
    let (milan, vcek) = (Product::Milan, SigningKey::Vcek);
    let expected = [
        (3, Product::Genoa, vcek, 0, "bootloader=10,tee=0,snp=23,microcode=84"),
        (2, milan, vcek, 0, "bootloader=3,tee=0,snp=8,microcode=115"),
        (2, milan, vcek, 0, "bootloader=2,tee=0,snp=5,microcode=68"),
        (3, milan, vcek, 0, "bootloader=4,tee=0,snp=24,microcode=219"),
        (3, milan, SigningKey::Vlek, 1, "bootloader=4,tee=0,snp=24,microcode=217"),
        (5, milan, vcek, 0, "bootloader=4,tee=0,snp=29,microcode=222"),
        (5, Product::Turin, vcek, 0, "fmc=1,bootloader=1,tee=1,snp=4,microcode=81"),
    ];
    for (case, (version, product, key, vmpl, tcb)) in cases.iter().zip(expected) {
        let snp = case.judge(&case.verifier()).expect(case.name).claims.unwrap().snp;
        assert_eq!(
            (snp.report_version, snp.product, snp.signing_key, snp.vmpl),
            (version, Some(product), Some(key), vmpl),
        );
        assert_eq!(snp.reported_tcb.to_string(), tcb);
        assert_eq!(snp.measurement.0, case.report[0x90..0xc0]);
        assert_eq!(snp.cpu.is_some(), version >= 3);
        assert_eq!(snp.current_mitigations.is_some(), version >= 5);
    }
}

/// Reserved bytes and the signature's padding too, which a verifier that writes the report anew
/// before checking it would let through.
fn every_bit_flip_is_refused(name: &str) {
    let Some(case) = case(name) else { return };
    let (verifier, policy) = (case.verifier(), case.policy());
    verifier.verify_snp(&case.report, &policy).unwrap();
    for bit in 0..case.report.len() * 8 {
        let judged = verifier.verify_snp(&flipped(&case.report, bit), &policy);
        let Err(Error::Refused(verdict)) = judged else { panic!("bit {bit}: {judged:?}") };
        // Not merely for a policy that the new value breaks.
        let forged = ["report-signature", "report-version", "certificate-product", "signing-key"];
        assert!(verdict.failures().any(|check| forged.contains(&check.name)), "bit {bit}");
    }
}

macro_rules! bit_flips {
    ($($test:ident $case:literal,)*) => {
        mod every_bit_flip_is_refused_in {
            $(#[test] fn $test() { super::every_bit_flip_is_refused($case) })*
        }
    };
}

bit_flips! {
    genoa_v3 "genoa-v3",
    milan_v2 "milan-v2",
    milan_v2_debug "milan-v2-debug",
    milan_v3 "milan-v3",
    milan_v3_vlek "milan-v3-vlek",
    milan_v5_crl "milan-v5-crl",
    turin_v5 "turin-v5",
}

#[test]
fn each_case_is_refused_with_every_other_cases_certificates() {
    let Some(cases) = cases() else { return };
    for case in &cases {
        for other in cases.iter().filter(|other| other.name != case.name) {
            let failures = failed(case.judge(&other.verifier()));
            assert!(failures.contains(&"report-signature"), "{} {}", case.name, other.name);
        }
    }
}

#[test]
fn one_verifier_picks_each_reports_chain_out_of_all() {
    let Some(cases) = cases() else { return };
    let all: Vec<&[u8]> =
        cases.iter().flat_map(|case| [&case.root[..], &case.leaf, &case.intermediate]).collect();
    for case in &cases {
        assert_eq!(failed(case.judge(&case.verifier_with(&all))), NONE, "{}", case.name);
    }
}

#[test]
fn a_report_and_its_leaf_are_enough() {
    let Some(cases) = cases() else { return };
    for case in cases {
        let shown = |file: &[u8]| match Document::read(file).unwrap() {
            Document::Certificates { certificates, .. } => format!("{certificates:?}"),
            other => panic!("{other:?}"),
        };
        let claims = case.judge(&case.verifier_with(&[&case.leaf])).unwrap().claims.unwrap();
        let genuine = [&case.leaf[..], &case.intermediate, &case.root].concat();
        assert_eq!(format!("{:?}", claims.certificates), shown(&genuine), "{}", case.name);
    }
}

#[test]
fn a_changed_certificate_never_serves_and_not_the_second_time_either() {
    let Some(case) = case("milan-v3") else { return };
    let genuine = [&case.leaf, &case.intermediate, &case.root];
    let expected = format!("{:?}", case.judge(&case.verifier()));
    for (index, certificate) in genuine.into_iter().enumerate() {
        // In the serial number, and in the signature.
        for byte in [15, certificate.len() - 1] {
            let changed = flipped(certificate, byte * 8 + 1);
            let mut files = genuine.map(Vec::as_slice);
            files[index] = &changed;
            let verifier = case.verifier_with(&files);
            for _ in 0..2 {
                match index {
                    0 => assert_eq!(failed(case.judge(&verifier)), ["certificate-chain"]),
                    _ => assert_eq!(
                        format!("{:?}", case.judge(&verifier)),
                        expected,
                        "the built-in one serves"
                    ),
                }
            }
        }
    }
}

#[test]
fn serial_number_zero_and_an_explicit_pss_trailer_are_accepted() {
    let Some(case) = case("milan-v2") else { return };
    let leaf = Certificate::from_der(&case.leaf).unwrap();
    assert_eq!(leaf.tbs_certificate().serial_number().as_bytes(), [0]);
    assert!(der(leaf.signature_algorithm().clone()).ends_with(&[0xa3, 3, 2, 1, 1]));
    assert_eq!(failed(case.judge(&case.verifier())), NONE);
}

#[test]
fn a_stepping_that_differs_from_the_certificates_is_accepted() {
    let Some(case) = case("milan-v3") else { return };
    let claims = case.judge(&case.verifier()).unwrap().claims.unwrap();
    assert_eq!(claims.snp.cpu.unwrap().stepping, 1);
    assert_eq!(claims.certificates[0].product_name.as_deref(), Some("Milan-B0"));
}

#[test]
fn the_leaf_is_matched_with_the_reported_tcb_and_not_the_current_one() {
    let Some(case) = case("milan-v3-vlek") else { return };
    let verdict = case.judge(&case.verifier()).unwrap();
    assert_eq!(outcome(&verdict, "certificate-tcb"), Outcome::Passed);
    let snp = verdict.claims.unwrap().snp;
    assert_eq!((snp.reported_tcb.microcode, snp.current_tcb.microcode), (217, 220));
    let minimum = policy("allow-outdated-tcb = true\nmin-tcb = { microcode = 218 }");
    assert_eq!(failed(case.verifier().verify_snp(&case.report, &minimum)), ["min-tcb"]);
}

#[test]
fn a_debug_vm_is_refused_unless_allowed() {
    let Some(case) = case("milan-v2-debug") else { return };
    assert_eq!(
        failed(case.verifier().verify_snp(&case.report, &policy("allow-outdated-tcb = true"))),
        ["debug-vm"]
    );
}

#[test]
fn certificates_are_judged_at_the_given_time() {
    let Some(case) = case("milan-v3-vlek") else { return };
    let mut verifier = case.verifier();
    for time in ["2024-12-09", "2025-12-12"] {
        verifier.set_time(parse_time(time).unwrap());
        assert_eq!(failed(case.judge(&verifier)), ["certificate-validity"], "{time}");
    }
}

#[test]
fn amds_list_passes_while_it_is_current_and_only_for_its_own_product() {
    let Some([genoa, .., milan, _]) = cases() else { return };
    let list = milan.file("crl.der");
    let mut verifier = milan.verifier();
    assert_eq!(outcome(&milan.judge(&verifier).unwrap(), "revocation"), Outcome::NotChecked);
    verifier.add_crl(&list).unwrap();
    assert_eq!(outcome(&milan.judge(&verifier).unwrap(), "revocation"), Outcome::Passed);
    verifier.set_time(parse_time("2026-08-09").unwrap());
    assert_error!(milan.judge(&verifier), Refused, "revocation: found a list that lapsed at 2026");

    let mut verifier = genoa.verifier();
    verifier.add_crl(&list).unwrap();
    assert_error!(genoa.judge(&verifier), Refused, "a list from 'ARK-Milan'");

    let mut verifier = milan.verifier();
    verifier.add_crl(&flipped(&list, list.len() * 8 - 1)).unwrap();
    assert_error!(milan.judge(&verifier), Refused, "a list whose signature does not fit");
}

#[test]
fn a_whole_chain_with_amds_names_and_extensions_is_refused() {
    let Some(case) = case("milan-v3") else { return };
    let forger = Machine::new().with(|machine| {
        machine.report = zerocopy::FromBytes::read_from_bytes(&case.report).unwrap();
        machine.leaf.imitate(&case.leaf);
        machine.intermediate.imitate(&case.intermediate);
        machine.root.imitate(&case.root);
    });
    let (report, [leaf, intermediate, root]) = (forger.signed_report(), forger.chain());
    let judge =
        |files: &[&[u8]]| failed(case.verifier_with(files).verify_snp(&report, &case.policy()));
    // Nothing but the root's key is wrong with it.
    assert_eq!(failed(forger.judge_report("")), NONE);
    assert_eq!(judge(&[&leaf, &intermediate, &root]), ["trust-root"]);
    assert_eq!(judge(&[&leaf, &intermediate, &case.root]), ["certificate-chain"]);
    assert_eq!(judge(&[&leaf, &case.intermediate, &case.root]), ["certificate-chain"]);
    let all = [&case.leaf[..], &case.intermediate, &case.root, &leaf, &intermediate, &root];
    assert_eq!(judge(&all).len(), 1);
    // Nor can the made-up ones keep the genuine report from passing.
    let all: Vec<_> = all.into_iter().rev().collect();
    assert_eq!(failed(case.judge(&case.verifier_with(&all))), NONE);
}

#[test]
fn a_trust_root_replaces_amds() {
    let Some(case) = case("milan-v3") else { return };
    let mut verifier = case.verifier();
    verifier.add_trust_root(&Machine::new().chain()[2]).unwrap();
    assert_eq!(failed(case.judge(&verifier)), ["trust-root"]);
    verifier.add_trust_root(&case.root).unwrap();
    assert_eq!(failed(case.judge(&verifier)), NONE);
    assert_error!(verifier.add_trust_root(&case.leaf), Input, "no self-signed certificate");
}

#[test]
fn a_missing_certificates_error_gives_its_url() {
    let Some([genoa, milan_v2, _, _, vlek, _, turin]) = cases() else { return };
    let chip = |report: &[u8], size: usize| hex(&report[0x1a0..][..size]);
    let server = "https://kdsintf.amd.com";
    for (case, path) in [
        (
            &genoa,
            format!("Genoa/{}?blSPL=10&teeSPL=00&snpSPL=23&ucodeSPL=84", chip(&genoa.report, 64)),
        ),
        (
            &turin,
            "Turin/59790fb1c39f35c1?fmcSPL=01&blSPL=01&teeSPL=01&snpSPL=04&ucodeSPL=81".into(),
        ),
        // Version 2 names no processor, so it may be either.
        (&milan_v2, format!("Milan/{}?blSPL=03", chip(&milan_v2.report, 64))),
        (&milan_v2, format!("Genoa/{}?blSPL=03", chip(&milan_v2.report, 64))),
    ] {
        let url = format!("{server}/vcek/v1/{path}");
        assert_error!(case.judge(&case.verifier_with(&[])), Unavailable, url);
    }
    // As a leaf looks whose intermediate is newer than the verifier.
    for (case, path) in [(&genoa, "vcek/v1/Genoa"), (&vlek, "vlek/v1/Milan")] {
        let leaf = flipped(&case.leaf, case.leaf.len() * 8 - 1);
        let url = format!("{server}/{path}/cert_chain");
        assert_error!(case.judge(&case.verifier_with(&[&leaf])), Unavailable, url);
    }
    assert_error!(vlek.judge(&vlek.verifier_with(&[])), Unavailable, "Only the cloud provider");
}

#[test]
fn a_starting_policy_accepts_its_own_report_and_no_other() {
    let Some(cases) = cases() else { return };
    for case in &cases {
        let Ok(Document::SnpReport(claims)) = Document::read(&case.report) else { panic!() };
        let mut policy =
            nsgx_attestation::Policy::parse(claims.starting_policy().as_bytes()).unwrap();
        assert!(
            !policy.allow_debug_vm
                && !policy.allow_outdated_tcb
                && policy.accept_advisory.is_empty()
        );
        (policy.allow_debug_vm, policy.allow_outdated_tcb) = (true, true);
        for other in &cases {
            let trusted = other.verifier().verify_snp(&other.report, &policy).is_ok();
            assert_eq!(trusted, other.name == case.name, "{} {}", case.name, other.name);
        }
    }
}
