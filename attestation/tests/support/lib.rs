//! What the tests of the library and of the command share.

#![expect(clippy::new_without_default, reason = "each makes new keys")]

pub mod forge;
pub mod ra_tls;
pub mod real;
pub mod servers;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nsgx_abi::snp::certificates::Entry;
use nsgx_attestation::{Error, Outcome, Policy, Verdict};
use zerocopy::IntoBytes;

pub type Judged = Result<Verdict, Error>;

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn base64(bytes: &[u8]) -> String {
    STANDARD.encode(bytes)
}

pub fn wrapped(text: &str, width: usize, end: &str) -> String {
    text.as_bytes().chunks(width).map(|line| String::from_utf8_lossy(line) + end).collect()
}

pub fn pem(label: &str, der: &[u8]) -> String {
    let body = wrapped(&base64(der), 64, "\n");
    format!("-----BEGIN {label}-----\n{body}-----END {label}-----\n")
}

/// A host's certificate table.
pub fn guid_table(entries: &[([u8; 16], &[u8])]) -> Vec<u8> {
    let mut table = vec![0; (entries.len() + 1) * size_of::<Entry>()];
    for (index, &(guid, data)) in entries.iter().enumerate() {
        let (offset, length) = (table.len().try_into().unwrap(), data.len().try_into().unwrap());
        let entry = Entry { guid, offset, length };
        entry.write_to_prefix(&mut table[index * size_of::<Entry>()..]).unwrap();
        table.extend(data);
    }
    table
}

pub fn flipped(bytes: &[u8], bit: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[bit / 8] ^= 1 << (bit % 8);
    bytes
}

/// A policy with these lines.
#[track_caller]
pub fn policy(lines: &str) -> Policy {
    Policy::parse(format!("version = 1\n{lines}").as_bytes()).unwrap()
}

/// The names of the checks that failed: none if the input was trusted. Other errors panic.
#[track_caller]
pub fn failed(judged: Judged) -> Vec<&'static str> {
    match judged {
        Ok(_) => Vec::new(),
        Err(Error::Refused(verdict)) => {
            let names: Vec<_> = verdict.failures().map(|check| check.name).collect();
            assert!(!names.is_empty(), "a refusal names its check");
            names
        }
        Err(error) => panic!("wanted a verdict, got {error:?}"),
    }
}

#[track_caller]
pub fn outcome(verdict: &Verdict, name: &str) -> Outcome {
    verdict.checks.iter().find(|check| check.name == name).expect(name).outcome
}

/// Asserts that `result` is this kind of [`Error`], with this text in its message.
#[macro_export]
macro_rules! assert_error {
    ($result:expr, $kind:ident, $text:expr) => {
        match ($result.map(drop), $text) {
            (Err(error @ nsgx_attestation::Error::$kind(_)), text) => {
                assert!(error.to_string().contains(&*text), "wanted {text:?} in: {error}")
            }
            (other, text) => panic!("wanted {} with {text:?}, got {other:?}", stringify!($kind)),
        }
    };
}
