//! A file for `--advisories`. Whatever it adds, an advisory that failed before still fails.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use nsgx_attestation::{Error, Outcome, Policy, Verifier};

const EVIDENCE: &[u8] = include_bytes!("../../tests/fixtures/0.1.0/evidence.bin");

static POLICY: LazyLock<Policy> = LazyLock::new(|| {
    Policy::parse(include_bytes!("../../tests/fixtures/0.1.0/policy.toml")).unwrap()
});

/// It holds the emulator's Milan to the table.
static VERIFIER: LazyLock<Verifier> = LazyLock::new(|| {
    let mut verifier = Verifier::new();
    verifier.add_trust_root(include_bytes!("../../tests/fixtures/state/trust-root.pem")).unwrap();
    let root =
        verifier.verify(EVIDENCE, &POLICY).unwrap().claims.unwrap().certificates[2].key_sha256;
    let file = format!("version = 1\ndate = 2020-01-01\nalso-under = ['{root}']");
    verifier.add_advisories(file.as_bytes()).unwrap();
    verifier
});

fn failed(verifier: &Verifier) -> Vec<String> {
    let Err(Error::Refused(verdict)) = verifier.verify(EVIDENCE, &POLICY) else {
        panic!("trusted")
    };
    verdict.advisories(Outcome::Failed).map(String::from).collect()
}

fuzz_target!(|file: &[u8]| {
    static BEFORE: LazyLock<Vec<String>> = LazyLock::new(|| failed(&VERIFIER));
    let mut verifier = VERIFIER.clone();
    if verifier.add_advisories(file).is_ok() {
        let after = failed(&verifier);
        assert!(BEFORE.iter().all(|name| after.contains(name)), "{after:?}");
    }
});
