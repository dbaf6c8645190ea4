//! Certificates, reduced to what a verifier asks of them.

use alloc::sync::Arc;

use sha2::Sha256;
use x509_cert::der::asn1::{Ia5StringRef, OctetStringRef, SequenceRef};
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier as Oid};
use x509_cert::der::{self, Decode, Encode, Reader, SliceReader};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage};
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;
use x509_cert::spki::{AlgorithmIdentifierOwned, SubjectPublicKeyInfoOwned};

use crate::crl::Crl;
use crate::error::{Result, escaped, unreadable};
use crate::platform::*;
use crate::{CertificateClaims, Hex, MinTcb, SigningKey, signature, time};

const RSA_PSS: Oid = Oid::new_unwrap("1.2.840.113549.1.1.10");
const ECDSA_SHA384: Oid = Oid::new_unwrap("1.2.840.10045.4.3.3");
const P384: Oid = Oid::new_unwrap("1.3.132.0.34");

const PRODUCT_NAME: Oid = Oid::new_unwrap("1.3.6.1.4.1.3704.1.2");
const HARDWARE_ID: Oid = Oid::new_unwrap("1.3.6.1.4.1.3704.1.4");
const PROVIDER: Oid = Oid::new_unwrap("1.3.6.1.4.1.3704.1.5");
/// In the order of [`MinTcb::values`].
const TCB_COMPONENTS: [Oid; 5] = [
    Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.9"),
    Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.1"),
    Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.2"),
    Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.3"),
    Oid::new_unwrap("1.3.6.1.4.1.3704.1.3.8"),
];

/// What vouches for a certificate or a list.
#[derive(Clone, Debug)]
pub(crate) enum Signed {
    /// It is built in, and the key with this digest is known to have signed it.
    Known { by: Hex<32> },
    /// Bytes as they stood in the file: encoding them again could change them.
    File {
        /// The SHA-256 of the whole file.
        fingerprint: Hex<32>,
        message: Vec<u8>,
        /// `None` if the signed part names another algorithm than the unsigned part.
        algorithm: Option<Oid>,
        signature: Vec<u8>,
    },
}

impl Signed {
    pub fn new(
        file: &[u8],
        [inner, outer]: [&AlgorithmIdentifierOwned; 2],
        signature: &der::asn1::BitString,
    ) -> der::Result<Self> {
        let contents = <&SequenceRef>::from_der(file)?.as_bytes();
        Ok(Self::File {
            fingerprint: Hex::digest::<Sha256>(&[file]),
            message: SliceReader::new(contents)?.tlv_bytes()?.to_vec(),
            algorithm: (inner == outer).then_some(inner.oid),
            signature: signature.as_bytes().unwrap_or_default().to_vec(),
        })
    }

    pub fn fingerprint(&self) -> Option<Hex<32>> {
        match self {
            Self::Known { .. } => None,
            Self::File { fingerprint, .. } => Some(*fingerprint),
        }
    }

    /// PSS always means AMD's parameters here (SHA-384, 48 bytes of salt), however they are spelt.
    pub fn is_by(&self, issuer: &Certificate) -> bool {
        match self {
            Self::Known { by } => *by == issuer.key_digest,
            Self::File { message, algorithm, signature, .. } => match *algorithm {
                Some(RSA_PSS) => signature::rsa_pss(&issuer.key, message, signature),
                Some(ECDSA_SHA384) => signature::p384_der(&issuer.key, message, signature),
                _ => false,
            },
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Certificate {
    pub signed: Signed,
    pub subject: Name,
    pub issuer: Name,
    pub serial: SerialNumber,
    pub validity: (SystemTime, SystemTime),
    pub key: Vec<u8>,
    /// The DER SubjectPublicKeyInfo, and its SHA-256.
    pub key_info: Vec<u8>,
    pub key_digest: Hex<32>,
    /// Whether it could be a VCEK's or a VLEK's.
    pub is_leaf: bool,
    /// Of an authority: how many others may stand below it.
    depth: Option<u8>,
    extensions: Vec<Extension>,
    /// The subject and the issuer as text. Writing a chain's costs half as much as a signature.
    names: Arc<OnceLock<[String; 2]>>,
}

impl Certificate {
    pub fn from_der(file: &[u8]) -> Result<Self> {
        let read = || {
            let parsed = x509_cert::Certificate::from_der(file).or_else(|error| {
                x509_cert::Certificate::from_der(&dated_from_1970(file).ok_or(error)?)
            })?;
            let contents = parsed.tbs_certificate();
            let algorithms = [contents.signature(), parsed.signature_algorithm()];
            let (key, validity) = (contents.subject_public_key_info(), contents.validity());
            let key_info = key.to_der()?;
            let extensions = contents.extensions().cloned().unwrap_or_default();
            let depth = extension(&extensions, BasicConstraints::OID)
                .and_then(|value| BasicConstraints::from_der(value).ok())
                .filter(|constraints| constraints.ca)
                .map(|constraints| constraints.path_len_constraint.unwrap_or(u8::MAX));
            Ok(Self {
                signed: Signed::new(file, algorithms, parsed.signature())?,
                subject: contents.subject().clone(),
                issuer: contents.issuer().clone(),
                serial: contents.serial_number().clone(),
                validity: (time::of_x509(validity.not_before), time::of_x509(validity.not_after)),
                key: key.subject_public_key.raw_bytes().into(),
                key_digest: Hex::digest::<Sha256>(&[&key_info]),
                key_info,
                is_leaf: depth.is_none() && is_p384(key),
                depth,
                extensions,
                names: Arc::default(),
            })
        };
        read().map_err(|error: der::Error| {
            if Crl::from_der(file).is_ok() {
                unreadable!("found a revocation list, wanted a certificate; pass it with --crl")
            } else {
                unreadable!("a certificate is damaged: {}", escaped(&error.to_string()))
            }
        })
    }

    /// An authority that is built in: an intermediate under `root`, or else a root.
    pub fn known(
        subject: Name,
        serial: u32,
        validity: (SystemTime, SystemTime),
        key: &SubjectPublicKeyInfoOwned,
        root: Option<&Self>,
    ) -> der::Result<Self> {
        let key_info = key.to_der()?;
        let key_digest = Hex::digest::<Sha256>(&[&key_info]);
        Ok(Self {
            signed: Signed::Known { by: root.map_or(key_digest, |root| root.key_digest) },
            issuer: root.map_or(&subject, |root| &root.subject).clone(),
            subject,
            serial: serial.into(),
            validity,
            key: key.subject_public_key.raw_bytes().into(),
            key_info,
            key_digest,
            is_leaf: false,
            depth: Some(root.is_none().into()),
            extensions: Vec::new(),
            names: Arc::default(),
        })
    }

    /// The subject's common name, quoted and escaped.
    pub fn name(&self) -> String {
        short_name(&self.subject)
    }

    pub fn is_self_issued(&self) -> bool {
        self.subject == self.issuer
    }

    pub fn is_the_emulators(&self) -> bool {
        self.names()[1].contains("nsgx emulator")
    }

    fn names(&self) -> &[String; 2] {
        once(&self.names, || [&self.subject, &self.issuer].map(|name| escaped(&name.to_string())))
    }

    /// Whether it may sign a certificate, with this many authorities below it.
    pub fn may_issue(&self, below: u8) -> bool {
        let usage = |value| KeyUsage::from_der(value).is_ok_and(|usage| usage.key_cert_sign());
        self.depth.is_some_and(|depth| depth >= below)
            && self.extension(KeyUsage::OID).is_none_or(usage)
    }

    /// A critical extension that we don't know, which RFC 5280 makes a reason to refuse.
    pub fn unknown_critical_extension(&self) -> Option<Oid> {
        let mut critical =
            self.extensions.iter().filter(|found| found.critical).map(|found| found.extn_id);
        critical.find(|id| ![BasicConstraints::OID, KeyUsage::OID].contains(id))
    }

    pub fn extension(&self, id: Oid) -> Option<&[u8]> {
        extension(&self.extensions, id)
    }

    fn text_extension(&self, id: Oid) -> Option<String> {
        Ia5StringRef::from_der(self.extension(id)?).ok().map(|text| escaped(text.as_str()))
    }

    pub fn product_name(&self) -> Option<String> {
        self.text_extension(PRODUCT_NAME)
    }

    pub fn cloud_provider(&self) -> Option<String> {
        self.text_extension(PROVIDER)
    }

    /// AMD writes the bare bytes, where its specification has an OCTET STRING. Both are taken.
    pub fn hardware_id(&self) -> Option<&[u8]> {
        let value = self.extension(HARDWARE_ID)?;
        match <&OctetStringRef>::from_der(value) {
            Ok(inner) if [8, 64].contains(&inner.as_bytes().len()) => Some(inner.as_bytes()),
            _ => Some(value),
        }
    }

    pub fn signing_key(&self) -> Option<SigningKey> {
        match (self.extension(HARDWARE_ID), self.extension(PROVIDER)) {
            (Some(_), None) => Some(SigningKey::Vcek),
            (None, Some(_)) => Some(SigningKey::Vlek),
            _ => None,
        }
    }

    /// The components of the TCB that the certificate names.
    pub fn tcb(&self) -> MinTcb {
        MinTcb::of(TCB_COMPONENTS.map(|id| u8::from_der(self.extension(id)?).ok()))
    }

    pub fn claims(&self) -> CertificateClaims {
        let (not_before, not_after) = self.validity;
        let [subject, issuer] = self.names().clone();
        CertificateClaims {
            subject,
            issuer,
            not_before: time::show(not_before),
            not_after: time::show(not_after),
            key_sha256: self.key_digest,
            product_name: self.product_name(),
            cloud_provider: self.cloud_provider(),
        }
    }
}

/// A copy of a certificate in which the year 1 has become 1970, where `der`'s calendar starts.
/// That is what Go writes for a date that was not set, like the start of EGo's certificates.
/// A signature is still checked over the original.
fn dated_from_1970(file: &[u8]) -> Option<Vec<u8>> {
    const UNSET: &[u8] = b"\x18\x0f00010101000000Z";
    let contents = |bytes| {
        let first = SliceReader::new(bytes).ok()?.tlv_bytes().ok()?;
        SliceReader::new(<&SequenceRef>::from_der(first).ok()?.as_bytes()).ok()
    };
    let mut fields = contents(contents(file)?.tlv_bytes().ok()?)?;
    // After the version, the serial number, the algorithm and the issuer.
    let mut dates = contents((0..5).try_fold(file, |_, _| fields.tlv_bytes().ok())?)?;
    let mut copy = file.to_vec();
    for _ in 0..2 {
        let date = dates.tlv_bytes().ok()?;
        if date == UNSET {
            let at = date.as_ptr().addr() - file.as_ptr().addr();
            copy[at + 2..at + 6].copy_from_slice(b"1970");
        }
    }
    Some(copy)
}

fn extension(extensions: &[Extension], id: Oid) -> Option<&[u8]> {
    extensions.iter().find(|found| found.extn_id == id).map(|found| found.extn_value.as_bytes())
}

pub(crate) fn is_p384(key: &SubjectPublicKeyInfoOwned) -> bool {
    key.algorithm.parameters.as_ref().and_then(|curve| curve.decode_as().ok()) == Some(P384)
}

pub(crate) fn short_name(name: &Name) -> String {
    let common = name.common_name().ok().flatten().map(|common| common.value().into_owned());
    format!("'{}'", escaped(&common.unwrap_or_else(|| name.to_string())))
}
