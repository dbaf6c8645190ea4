//! The forms of a bare report: wrappers, JSON and protobuf; and Intel's quotes. Whatever the form,
//! only the genuine report is trusted, and no message has a control character.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use nsgx_attestation::{Policy, Verdict, Verifier};

const EVIDENCE: &[u8] = include_bytes!("../../tests/fixtures/0.1.0/evidence.bin");

static POLICY: LazyLock<Policy> =
    LazyLock::new(|| Policy::parse(b"version = 1\nallow-intel-quotes = true").unwrap());

static VERIFIER: LazyLock<Verifier> = LazyLock::new(|| {
    let mut verifier = Verifier::new();
    verifier.add_trust_root(include_bytes!("../../tests/fixtures/state/trust-root.pem")).unwrap();
    verifier.add_certificates(&EVIDENCE[1818..]).unwrap();
    verifier
});

static GENUINE: LazyLock<String> =
    LazyLock::new(|| claims(VERIFIER.verify_snp(&EVIDENCE[628..1812], &POLICY).unwrap()));

fn claims(verdict: Verdict) -> String {
    format!("{:?}", verdict.claims.unwrap().snp)
}

fuzz_target!(|file: &[u8]| {
    let _ = POLICY.admit_intel_quote(file);
    match VERIFIER.verify_snp(file, &POLICY) {
        Ok(verdict) => assert_eq!(claims(verdict), *GENUINE),
        Err(error) => assert!(!error.to_string().contains(|c: char| c.is_control() && c != '\n')),
    }
});
