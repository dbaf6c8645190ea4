//! Finds what a file holds, in the forms in which people and other tools save it.
//!
//! Binary forms are known by their first bytes, so no text that a guest or a host puts inside one is
//! ever taken for the file's form. Anything else is text.

mod fields;
#[cfg(not(portable))]
pub(crate) mod folder;
mod json;
mod protobuf;
mod wrappers;

use x509_cert::der::Decode;
use x509_cert::spki::SubjectPublicKeyInfoOwned;

use crate::bundle::Bundle;
use crate::error::{Error, Result, escaped, unreadable};
use crate::evidence::Evidence;
use crate::platform::*;
use crate::report::{self, Report};
use crate::{Document, input, is_evidence, ra_tls};

/// How many encodings and wrappers may lie around one another.
const LAYERS: u8 = 6;

pub(crate) enum Content {
    Evidence(Box<Evidence>),
    /// With what the host put beside it.
    Report(Box<Report>, Bundle),
    Bundle(Bundle),
    SigStruct(Vec<u8>),
    PublicKey(SubjectPublicKeyInfoOwned),
    /// Only white space.
    Blank,
    /// What it is instead, as nearly as we can say, and the cure if there is one.
    Other(String, Option<&'static str>),
}

impl Content {
    pub fn read(file: &[u8]) -> Result<Self> {
        input::check_size(file)?;
        Self::layer(file, LAYERS)
    }

    /// The evidence that an RA-TLS certificate carries, in the place of that certificate.
    pub fn or_its_evidence(self) -> Result<Self> {
        let Self::Bundle(bundle) = &self else { return Ok(self) };
        let evidence = bundle.certificates.first().map(ra_tls::evidence).transpose()?;
        Ok(evidence.flatten().map_or(self, |evidence| Self::Evidence(evidence.into())))
    }

    /// The error for finding this where something else was wanted.
    pub fn instead_of(&self, wanted: &str) -> Error {
        let found = match self {
            Self::Evidence(_) => "nsgx evidence",
            Self::Report(..) => "an SNP report",
            Self::Bundle(bundle) if bundle.is_empty() => "only zeros or an empty certificate table",
            Self::Bundle(bundle) if bundle.certificates.is_empty() => {
                "a revocation list (for --crl)"
            }
            Self::Bundle(_) => "certificates (for --certs)",
            Self::SigStruct(_) => "a SIGSTRUCT",
            Self::PublicKey(_) => "a public key",
            Self::Blank => "only white space",
            Self::Other(found, None) => found,
            Self::Other(found, Some(cure)) => {
                return unreadable!("found {found}, wanted {wanted}. {cure}");
            }
        };
        unreadable!("found {found}, wanted {wanted}")
    }

    fn other(found: impl Into<String>) -> Self {
        Self::Other(found.into(), None)
    }

    fn layer(bytes: &[u8], layers: u8) -> Result<Self> {
        let inner = layers
            .checked_sub(1)
            .ok_or_else(|| unreadable!("the file is encoded too many times"))?;
        if let Some(content) = Self::binary(bytes, inner)? {
            return Ok(content);
        }
        let (text, is_damaged) = input::text(bytes);
        let text = input::trimmed(&text);
        match Self::text(text, inner) {
            // PEM may have any bytes around it, and has errors of its own.
            Ok(Self::Other(..)) | Err(_) if is_damaged && !text.contains(PEM) => {
                Self::unknown(bytes)
            }
            result => result,
        }
    }

    fn binary(bytes: &[u8], layers: u8) -> Result<Option<Self>> {
        Ok(Some(if is_evidence(bytes) {
            Self::Evidence(Evidence::new(bytes)?.into())
        } else if let Some(evidence) = ra_tls::in_oe_wrapper(bytes)? {
            Self::Evidence(evidence.into())
        } else if bytes.starts_with(&nsgx_abi::sgx::SigStruct::HEADER) {
            Self::SigStruct(bytes.into())
        } else if let Some(content) = wrappers::report(bytes, layers)? {
            content
        } else if let Ok(key) = SubjectPublicKeyInfoOwned::from_der(bytes) {
            Self::PublicKey(key)
        } else if let Some(bundle) = Bundle::binary(bytes)? {
            Self::Bundle(bundle)
        } else if let Some(content) = protobuf::read(bytes, layers)? {
            content
        } else {
            match bytes {
                [3..=5, 0, 2 | 3, 0, ..] if bytes.len() != report::SIZE => {
                    Self::other("a quote from an Intel machine")
                }
                [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => Self::other("a compressed file"),
                _ if Document::may_be_large(bytes) => {
                    Self::other("an image, an enclave or a program")
                }
                _ => return Ok(None),
            }
        }))
    }

    fn unknown(bytes: &[u8]) -> Result<Self> {
        // Its size alone says that it is a report, of a version that is then refused by name.
        if let Ok(report) = <&[u8; report::SIZE]>::try_from(bytes) {
            Report::new(report)?;
        }
        Ok(Self::other(format!("{} bytes of no known format", bytes.len())))
    }

    fn text(text: &str, layers: u8) -> Result<Self> {
        if text.is_empty() {
            return Ok(Self::Blank);
        }
        if text.starts_with(['{', '[', '"']) {
            match serde_json::from_str(text) {
                Ok(value) => return json::read(&value, layers),
                Err(error) if text.starts_with('{') && !text.contains(PEM) => {
                    return Err(unreadable!(
                        "the JSON is damaged: {}",
                        escaped(&error.to_string())
                    ));
                }
                Err(_) => {}
            }
        }
        if text.contains(PEM) {
            return Self::pem(text);
        }
        let decoded = match input::decode(text) {
            Ok(bytes) => Self::layer(&bytes, layers),
            Err(error) => {
                Ok(Self::other(format!("text that is not PEM, JSON, hex or base64 ({error})")))
            }
        };
        // A dump's offsets are hex too, so only a failure shows that it is one.
        match decoded {
            Ok(Self::Other(..) | Self::Blank) | Err(_) if is_dump(text) => Ok(Self::Other(
                "a dump with offsets, as xxd, hexdump and od print it".into(),
                Some(
                    "Give the file itself, or plain hex from xxd -p; xxd -r undoes xxd's own dump",
                ),
            )),
            Ok(Self::Other(..)) if text.contains("signature_algo:") => Ok(Self::Other(
                "go-sev-guest's textproto".into(),
                Some("Save it with attest -outform bin, or proto"),
            )),
            Ok(Self::Other(..)) if text.contains("Attestation Report") => Ok(Self::Other(
                "a report as snpguest displays it".into(),
                Some("Give the file that snpguest report wrote"),
            )),
            decoded => decoded,
        }
    }

    fn pem(text: &str) -> Result<Self> {
        let blocks = input::pem_blocks(text)?;
        let bundle = Bundle::pem(&blocks)?;
        if !bundle.is_empty() {
            return Ok(Self::Bundle(bundle));
        } else if blocks.iter().any(|block| block.label.ends_with("PRIVATE KEY")) {
            let cure = "For its public half run: openssl pkey -pubout -in FILE";
            return Ok(Self::Other("a private key".into(), Some(cure)));
        }
        let Some(first) = blocks.first() else { return Ok(Self::Blank) };
        let content = Self::binary(&first.decode()?, 0)?;
        Ok(content.unwrap_or_else(|| Self::other(format!("a PEM {}", escaped(first.label)))))
    }
}

const PEM: &str = "-----BEGIN ";

/// Whether one line starts with the offset 0, and the next with a later one of the same width.
fn is_dump(text: &str) -> bool {
    let offset = |line: &str| {
        let word = line.split_whitespace().next()?.trim_end_matches(':');
        let offset = u32::from_str_radix(word, 16).ok()?;
        Some((word.len(), offset)).filter(|_| word.len() >= 4)
    };
    let mut lines = text.lines().filter_map(offset);
    matches!((lines.next(), lines.next()), (Some((width, 0)), Some((next, 1..))) if width == next)
}
