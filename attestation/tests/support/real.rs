//! The reports that AMD's processors signed, read from `../shared/snp-reports`.

use std::fs;
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nsgx_attestation::{Policy, Verifier, parse_time};

/// Each case, with a time at which its certificates and its list are valid.
const CASES: [(&str, &str); 7] = [
    ("genoa-v3", "2026-08-01"),
    ("milan-v2", "2026-08-01"),
    ("milan-v2-debug", "2026-08-01"),
    ("milan-v3", "2026-08-01"),
    ("milan-v3-vlek", "2025-06-01"),
    ("milan-v5-crl", "2026-08-01"),
    ("turin-v5", "2026-08-01"),
];

pub struct Case {
    pub name: &'static str,
    pub at: &'static str,
    pub folder: PathBuf,
    pub report: Vec<u8>,
    pub leaf_file: PathBuf,
    /// These three are DER.
    pub leaf: Vec<u8>,
    pub intermediate: Vec<u8>,
    pub root: Vec<u8>,
}

/// All seven. Without them the calling test is reported as skipped, and should return.
pub fn cases() -> Option<[Case; 7]> {
    let parent = nsgx_tests::root().join("../shared/snp-reports");
    if !parent.is_dir() {
        nsgx_tests::skip_test("../shared/snp-reports is absent");
        return None;
    }
    Some(CASES.map(|(name, at)| {
        let folder = parent.join(name);
        let leaf_file = folder.join(if name.ends_with("vlek") { "vlek.der" } else { "vcek.der" });
        let chain = fs::read_to_string(folder.join("chain.pem")).unwrap().replace(['\r', '\n'], "");
        let block = |index| STANDARD.decode(chain.split("-----").nth(index).unwrap()).unwrap();
        Case {
            report: fs::read(folder.join("report.bin")).unwrap(),
            leaf: fs::read(&leaf_file).unwrap(),
            intermediate: block(2),
            root: block(6),
            name,
            at,
            folder,
            leaf_file,
        }
    }))
}

/// A folder of `../shared/cases`, on the same terms.
pub fn sample(name: &str) -> Option<PathBuf> {
    let folder = nsgx_tests::root().join("../shared/cases").join(name);
    if !folder.is_dir() {
        nsgx_tests::skip_test("../shared/cases is absent");
        return None;
    }
    Some(folder)
}

pub fn case(name: &str) -> Option<Case> {
    Some(cases()?.into_iter().find(|case| case.name == name).expect(name))
}

impl Case {
    pub fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.join(name)).unwrap()
    }

    pub fn verifier(&self) -> Verifier {
        self.verifier_with(&[&self.leaf, &self.intermediate, &self.root])
    }

    /// A verifier at this case's time that has only these files.
    #[track_caller]
    pub fn verifier_with(&self, files: &[&[u8]]) -> Verifier {
        let mut verifier = Verifier::new();
        verifier.set_time(parse_time(self.at).unwrap());
        for file in files {
            verifier.add_certificates(file).unwrap();
        }
        verifier
    }

    /// The least that accepts it.
    pub fn policy(&self) -> Policy {
        let debug = self.name.ends_with("debug");
        super::policy(&format!("allow-outdated-tcb = true\nallow-debug-vm = {debug}"))
    }

    #[track_caller]
    pub fn judge(&self, verifier: &Verifier) -> super::Judged {
        verifier.verify_snp(&self.report, &self.policy())
    }
}
