//! RA-TLS certificates, laid out as each library's source has them.

use ring::digest::{Algorithm, SHA256, SHA384, SHA512, digest};

use crate::forge::{Draft, Key, Machine};
use crate::pem;

pub const TCG: &str = "2.23.133.5.4.9";

#[derive(Clone, Copy)]
pub struct Form {
    /// As the claims have it.
    pub name: &'static str,
    pub id: &'static str,
    /// What the enclave hashes for its report data, given a SubjectPublicKeyInfo.
    pub hashed: fn(&[u8]) -> Vec<u8>,
    /// The extension's value, given the quote and what was hashed.
    pub value: fn(&[u8], &[u8]) -> Vec<u8>,
}

const fn form(
    name: &'static str,
    id: &'static str,
    hashed: fn(&[u8]) -> Vec<u8>,
    value: fn(&[u8], &[u8]) -> Vec<u8>,
) -> Form {
    Form { name, id, hashed, value }
}

pub const FORMS: [Form; 11] = [
    form("tcg", TCG, |key| claims(1, &SHA256, key), tagged),
    form("tcg", TCG, |key| claims(7, &SHA384, key), tagged),
    form("tcg", TCG, |key| claims(8, &SHA512, key), tagged),
    form("plain", "1.2.840.113741.1337.6", <[u8]>::to_vec, bare),
    form("gramine", "0.6.9.42.840.113741.1337.6", <[u8]>::to_vec, bare),
    form("sgx-ttls", "1.2.840.113741.1.13.1", c_string, bare),
    form("oe-report", "1.3.6.1.4.1.311.105.1", c_string, oe_report),
    // EGo's.
    form("oe-report", "1.3.6.1.4.1.311.105.1", <[u8]>::to_vec, oe_report),
    form("oe-report", "1.2.840.113556.10.1.1", c_string, oe_report),
    form("oe-evidence", "1.3.6.1.4.1.311.105.2", c_string, oe_evidence),
    form("oe-evidence", "1.2.840.113556.10.1.2", c_string, oe_evidence),
];

impl Form {
    /// For `key`, with evidence for `bound` whose report data ends in 32 bytes of `padding`.
    pub fn draft(&self, machine: &Machine, key: &Key, bound: &Key, padding: u8) -> Draft {
        let hashed = (self.hashed)(&bound.info());
        let data = [digest(&SHA256, &hashed).as_ref(), &[padding; 32]].concat();
        let quote = machine.with(|m| m.enclave.report_data.copy_from_slice(&data)).evidence();
        let mut draft = Draft { key: key.clone(), ..Draft::new("enclave", "enclave", 1) };
        // As in EGo's, which has no start.
        draft.validity[0] = if self.name == "oe-report" { "" } else { "2020-01-01" };
        draft.set(self.id, (self.value)(&quote, &hashed));
        draft
    }

    pub fn certificate(&self, machine: &Machine, key: &Key, bound: &Key, padding: u8) -> Vec<u8> {
        self.draft(machine, key, bound, padding).signed_by(key)
    }
}

/// A CBOR byte string.
pub fn bytes(bytes: &[u8]) -> Vec<u8> {
    [&[0x59][..], &u16::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
}

/// A CBOR map's entry.
pub fn key_claim(number: u8, algorithm: &'static Algorithm, key: &[u8]) -> Vec<u8> {
    let entry = [vec![0x82, number], bytes(digest(algorithm, key).as_ref())].concat();
    [&b"\x6bpubkey-hash"[..], &bytes(&entry)].concat()
}

/// rats-tls adds the application's own claims.
fn claims(number: u8, algorithm: &'static Algorithm, key: &[u8]) -> Vec<u8> {
    [&b"\xa2\x65nonce\x42hi"[..], &key_claim(number, algorithm, key)].concat()
}

pub fn tagged(quote: &[u8], claims: &[u8]) -> Vec<u8> {
    [vec![0xd9, 0xea, 0x60, 0x82], bytes(quote), bytes(claims)].concat()
}

fn c_string(key: &[u8]) -> Vec<u8> {
    (pem("PUBLIC KEY", key) + "\0").into()
}

fn bare(quote: &[u8], _: &[u8]) -> Vec<u8> {
    quote.into()
}

fn oe_report(quote: &[u8], _: &[u8]) -> Vec<u8> {
    [&[1, 0, 0, 0, 2, 0, 0, 0], &quote.len().to_le_bytes(), quote].concat()
}

fn oe_evidence(quote: &[u8], key: &[u8]) -> Vec<u8> {
    let format = b"\xa3\xa2\x1e\x87\x1b\x4d\x40\x14\xb7\x0a\xa1\x25\xd2\xfb\xcd\x8c";
    let size = (quote.len() + key.len()).to_le_bytes();
    [&[3, 0, 0, 0][..], format, &[0xee; 4], &size, quote, key].concat()
}
