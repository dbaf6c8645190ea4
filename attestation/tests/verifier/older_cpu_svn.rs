//! Evidence of format version 2, from a VM that was booted as an older CPUSVN.

use nsgx_abi::evidence::{Evidence, Header, SIGNED_SIZE};
use nsgx_attestation::{Document, Outcome, Policy, Verifier};
use zerocopy::{FromBytes, IntoBytes};

use crate::support::forge::{Machine, evidence_policy};
use crate::support::{assert_error, failed, hex};

const NONE: [&str; 0] = [];
const ALLOW: &str = "allow-older-cpusvn = true\n";

/// The machine's `file` of evidence, as its monitor signs it after such a boot.
pub fn as_version_2(machine: &Machine, mut file: Vec<u8>) -> Vec<u8> {
    let (fixed, _) = Evidence::mut_from_prefix(&mut file).unwrap();
    fixed.header = Header::OLDER_CPU_SVN;
    fixed.signature = machine.aik.sign(&fixed.as_bytes()[..SIGNED_SIZE]);
    file
}

/// SVN 3 and snp=24, booted as SVN 2 and snp=23.
fn older() -> (Verifier, Vec<u8>) {
    let machine = Machine::new().with(|m| {
        (m.report.id_key_digest, m.report.guest_svn) = ([0x1d; 48], 3);
        (m.enclave.cpu_svn.guest_svn[0], m.enclave.cpu_svn.tcb[6]) = (2, 23);
    });
    (machine.trusting_verifier(), as_version_2(&machine, machine.evidence()))
}

fn policy(lines: &str) -> Policy {
    evidence_policy(&format!("id-key-digest = '{}'\n{lines}", hex(&[0x1d; 48])))
}

#[test]
fn it_is_refused_on_every_path_unless_the_policy_allows_it() {
    let (verifier, file) = older();
    assert_eq!(file[8..10], [2, 0]);
    for judge in [Verifier::verify, Verifier::verify_raw, Verifier::verify_monitor] {
        for lines in ["", "allow-outdated-tcb = true", "min-guest-svn = 2"] {
            assert_eq!(failed(judge(&verifier, &file, &policy(lines))), ["older-cpusvn"]);
        }
        let verdict = judge(&verifier, &file, &policy(ALLOW)).unwrap();
        let check = verdict.checks.iter().find(|check| check.name == "older-cpusvn").unwrap();
        assert_eq!(check.outcome, Outcome::Waived);
        assert_eq!(verdict.claims.unwrap().format_version, Some(2));
    }
}

#[test]
fn its_cpusvn_is_held_to_the_policys_floors() {
    let (verifier, file) = older();
    let judge = |lines: &str| verifier.verify(&file, &policy(&format!("{ALLOW}{lines}")));
    assert_eq!(failed(judge("min-guest-svn = 2\nmin-tcb = { snp = 23 }")), NONE);
    assert_error!(judge("min-guest-svn = 3"), Refused, "min-guest-svn: found 2 in the CPUSVN");
    assert_error!(judge("min-tcb = { snp = 24 }"), Refused, "min-tcb: found CPUSVN's TCB");
}

#[test]
fn it_cannot_be_relabelled_as_version_1() {
    let (verifier, mut file) = older();
    file[8] = 1;
    assert_eq!(failed(verifier.verify(&file, &policy(ALLOW))), ["enclave-signature"]);
}

#[test]
fn a_starting_policy_names_its_cpusvn_and_does_not_allow_it() {
    let (verifier, file) = older();
    let Ok(Document::Evidence(claims)) = Document::read(&file) else { panic!() };
    let judge =
        |text: &str| failed(verifier.verify(&file, &Policy::parse(text.as_bytes()).unwrap()));
    let text = claims.starting_policy();
    assert_eq!(judge(&text), ["older-cpusvn"]);
    assert_eq!(judge(&text.replace("# allow-older", "allow-older")), NONE);
}
