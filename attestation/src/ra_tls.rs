//! Finds the evidence in each library's RA-TLS certificate, and checks that it is for that
//! certificate's key. `docs/evidence.md` specifies the forms.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use minicbor::Decoder;
use minicbor::decode::Error as CborError;
use serde::Serialize;
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::der::oid::ObjectIdentifier as Oid;

use crate::error::{Error, Result, escaped, unreadable};
use crate::evidence::Evidence;
use crate::platform::*;
use crate::x509::Certificate;
use crate::{Check, Hex, is_evidence};

/// Takes apart an extension's value, given the certificate's SubjectPublicKeyInfo.
type Reader = for<'a> fn(&'a [u8], &[u8]) -> core::result::Result<Contents<'a>, String>;

/// The first that a certificate has counts. Beside the TCG's, Intel's SDK keeps its old extension
/// with the same quote, which does not fit that one's rule.
const FORMS: [(&str, Oid, Reader); 8] = [
    ("tcg", Oid::new_unwrap("2.23.133.5.4.9"), tcg),
    ("plain", Oid::new_unwrap("1.2.840.113741.1337.6"), plain),
    // The same, with its DER tag and length taken for two more bytes of it.
    ("gramine", Oid::new_unwrap("0.6.9.42.840.113741.1337.6"), plain),
    ("sgx-ttls", Oid::new_unwrap("1.2.840.113741.1.13.1"), sgx_ttls),
    ("oe-report", Oid::new_unwrap("1.3.6.1.4.1.311.105.1"), oe_report),
    ("oe-report", Oid::new_unwrap("1.2.840.113556.10.1.1"), oe_report),
    ("oe-evidence", Oid::new_unwrap("1.3.6.1.4.1.311.105.2"), oe_evidence),
    ("oe-evidence", Oid::new_unwrap("1.2.840.113556.10.1.2"), oe_evidence),
];

/// How an RA-TLS certificate's key stands to its evidence.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TlsClaims {
    /// `tcg`, `plain`, `gramine`, `sgx-ttls`, `oe-report` or `oe-evidence`.
    pub form: &'static str,
    /// The SHA-256 of the certificate's SubjectPublicKeyInfo.
    pub key_sha256: Hex<32>,
    /// Whether all 64 bytes of the enclave's report data are those that name this key.
    pub key_is_bound: bool,
    /// `None` if the certificate's own claims name another key.
    #[serde(skip)]
    wanted: Option<Hex<64>>,
}

impl TlsClaims {
    pub(crate) fn check(&self, report_data: Hex<64>) -> Check {
        match self.wanted {
            Some(wanted) => Check::new("tls-key", self.key_is_bound, report_data, wanted),
            None => Check::failed("tls-key", "claims that name another key", self.key_sha256),
        }
        .advise("The evidence was made for another key than this certificate's: it is relayed")
    }
}

struct Contents<'a> {
    quote: &'a [u8],
    /// The report data must be the SHA-256 of one of these, and then zeros.
    hashed: Vec<Vec<u8>>,
}

/// The evidence that a certificate carries, if it has any.
pub(crate) fn evidence(certificate: &Certificate) -> Result<Option<Evidence>> {
    let found = |&(form, id, read)| Some((form, id, read, certificate.extension(id)?));
    let Some((form, id, read, value)) = FORMS.iter().find_map(found) else { return Ok(None) };
    let read: Reader = read;
    let Contents { quote, hashed } = read(value, &certificate.key_info)
        .map_err(|why| unreadable!("in the certificate's extension {id}: {}", escaped(&why)))?;
    if let ([3..=5, 0, 2 | 3, 0, ..], false) = (quote, is_evidence(quote)) {
        let found = "a certificate with a quote from an Intel machine";
        return Err(Error::refused(Check::failed("evidence-format", found, "nsgx evidence")));
    }
    let mut evidence = Evidence::new(quote)?;
    let found = evidence.claims().report_data;
    let wanted =
        hashed.iter().map(|bytes| report_data(bytes)).min_by_key(|wanted| *wanted != found);
    let (key_sha256, key_is_bound) = (certificate.key_digest, wanted == Some(found));
    evidence.tls = Some(TlsClaims { form, key_sha256, key_is_bound, wanted });
    Ok(Some(evidence))
}

fn report_data(hashed: &[u8]) -> Hex<64> {
    Hex(zerocopy::transmute!([Hex::<32>::digest::<Sha256>(&[hashed]).0, [0; 32]]))
}

fn plain<'a>(quote: &'a [u8], key: &[u8]) -> core::result::Result<Contents<'a>, String> {
    Ok(Contents { quote, hashed: vec![key.into()] })
}

fn sgx_ttls<'a>(quote: &'a [u8], key: &[u8]) -> core::result::Result<Contents<'a>, String> {
    Ok(Contents { quote, hashed: vec![pem(key)] })
}

/// EGo hashes the key as DER.
fn oe_report<'a>(value: &'a [u8], key: &[u8]) -> core::result::Result<Contents<'a>, String> {
    let quote =
        in_oe_report(value).ok_or("wanted Open Enclave's remote report, of version 1 and whole")?;
    Ok(Contents { quote, hashed: vec![pem(key), key.into()] })
}

fn oe_evidence<'a>(value: &'a [u8], key: &[u8]) -> core::result::Result<Contents<'a>, String> {
    let (quote, claims) = in_oe_evidence(value)
        .ok_or("wanted Open Enclave's SGX ECDSA evidence, of version 3 and whole")?;
    Ok(Contents { quote, hashed: Vec::from_iter(Some(pem(key)).filter(|pem| pem == claims)) })
}

/// The evidence in what `oe_get_report` or `oe_get_evidence` returns, if `bytes` is that. Whoever
/// reads the claims from the same file must not be given any that the evidence does not cover.
pub(crate) fn in_oe_wrapper(bytes: &[u8]) -> Result<Option<Evidence>> {
    let parts = in_oe_report(bytes).map(|quote| (quote, &[][..])).or_else(|| in_oe_evidence(bytes));
    let Some((quote, claims)) = parts.filter(|(quote, _)| is_evidence(quote)) else {
        return Ok(None);
    };
    let evidence = Evidence::new(quote)?;
    if !claims.is_empty() && evidence.claims().report_data != report_data(claims) {
        let found = "Open Enclave's evidence with claims that were changed";
        return Err(Error::refused(Check::failed("evidence-format", found, "those that it names")));
    }
    Ok(Some(evidence))
}

/// `oe_report_header_t`: version 1, remote, and the size.
fn in_oe_report(value: &[u8]) -> Option<&[u8]> {
    sized(value.strip_prefix(&[1, 0, 0, 0, 2, 0, 0, 0])?)
}

/// `oe_attestation_header_t`: version 3, the format, padding and the size. Claims follow the quote.
fn in_oe_evidence(value: &[u8]) -> Option<(&[u8], &[u8])> {
    const SGX_ECDSA: [u8; 16] = 0xa3a21e87_1b4d_4014_b70a_a125d2fbcd8c_u128.to_be_bytes();
    const SIGNED: usize = nsgx_abi::evidence::SIGNED_SIZE;
    let data = sized(value.strip_prefix(&[3, 0, 0, 0])?.strip_prefix(&SGX_ECDSA)?.get(4..)?)?;
    let signature = u32::from_le_bytes(*data.get(SIGNED..)?.first_chunk()?);
    data.split_at_checked((SIGNED + 4).checked_add(signature as usize)?)
}

/// What follows a 64-bit size, if it has that size.
fn sized(bytes: &[u8]) -> Option<&[u8]> {
    let (size, rest) = bytes.split_first_chunk()?;
    (u64::from_le_bytes(*size) == rest.len() as u64).then_some(rest)
}

/// The key as a C string of PEM, with its NUL.
fn pem(key: &[u8]) -> Vec<u8> {
    let lines: String = key.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN PUBLIC KEY-----\n{lines}-----END PUBLIC KEY-----\n\0").into()
}

/// `60000([quote, claims])`, where the claims are a map in a byte string.
fn tcg<'a>(value: &'a [u8], key: &[u8]) -> core::result::Result<Contents<'a>, String> {
    const QUOTE_TAG: u64 = 60000;
    let read = || {
        let mut decoder = Decoder::new(value);
        if (decoder.tag()?.as_u64(), decoder.array()?) != (QUOTE_TAG, Some(2)) {
            return Err(CborError::message("wanted the tag 60000 on a quote and its claims"));
        }
        let (quote, claims) = (decoder.bytes()?, decoder.bytes()?);
        Ok(Contents { quote, hashed: Vec::from_iter(names(claims, key)?.then(|| claims.into())) })
    };
    read().map_err(|error| error.to_string())
}

/// Whether the claim `pubkey-hash` is that of `key`. There must be only one: an enclave may add
/// claims that its caller names.
fn names(claims: &[u8], key: &[u8]) -> core::result::Result<bool, CborError> {
    let (mut decoder, mut entries) = (Decoder::new(claims), Vec::new());
    for claim in decoder.map_iter::<&str, &minicbor::bytes::ByteSlice>()? {
        if let ("pubkey-hash", entry) = claim? {
            entries.push(entry);
        }
    }
    let [entry] = entries[..] else {
        return Err(CborError::message("wanted one claim named pubkey-hash"));
    };
    // IANA's numbers of the algorithms.
    match minicbor::decode::<(u64, &minicbor::bytes::ByteSlice)>(entry)? {
        (1, hash) => Ok(hash[..] == Sha256::digest(key)[..]),
        (7, hash) => Ok(hash[..] == Sha384::digest(key)[..]),
        (8, hash) => Ok(hash[..] == Sha512::digest(key)[..]),
        _ => Err(CborError::message("wanted the key's SHA-256, SHA-384 or SHA-512")),
    }
}
