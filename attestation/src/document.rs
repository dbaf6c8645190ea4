//! Recognises a file by its contents and reads it, without judging it.

use nsgx_abi::evidence::OLDER_CPU_SVN_VERSION;
use nsgx_abi::sgx::CpuSvn;
use nsgx_abi::snp::id_block::CURVE_P384;
use nsgx_abi::snp::number;
use serde::Serialize;
use sha2::Sha256;
use x509_cert::der::Decode;
use x509_cert::der::asn1::UintRef;
use x509_cert::spki::SubjectPublicKeyInfoOwned;

use crate::enclave::{ECREATE, ELF, UNSIZED};
use crate::error::{Result, unreadable};
use crate::evidence::Evidence;
use crate::forms::Content;
use crate::platform::*;
use crate::report::Report;
use crate::x509::{self, Certificate};
use crate::{EnclaveClaims, Hex, Product, SigStruct, SnpClaims, Stream, Tcb, TlsClaims, report};

const IGVM: &[u8] = b"IGVM";
/// The version of what [`Document::to_json`] writes.
const JSON_VERSION: u32 = 1;

/// What evidence or a bare report says.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Claims {
    /// The evidence's: 1, or 2 if the VM was booted as an older CPUSVN. `None` for a bare report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format_version: Option<u16>,
    /// `None` for a bare report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enclave: Option<EnclaveClaims>,
    /// The monitor's attestation key, X then Y. `None` for a bare report.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aik: Option<Hex<96>>,
    /// The SNP report.
    pub snp: SnpClaims,
    /// In a verdict, the chain from the leaf up. Otherwise those that the file carries.
    pub certificates: Vec<CertificateClaims>,
    /// For evidence out of an RA-TLS certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<TlsClaims>,
}

impl Claims {
    pub(crate) fn new(
        report: &Report,
        evidence: Option<&Evidence>,
        leaf: Option<&Certificate>,
        certificates: &[&Certificate],
    ) -> Self {
        Self {
            format_version: evidence.map(Evidence::format_version),
            enclave: evidence.map(Evidence::claims),
            aik: evidence.map(Evidence::aik),
            snp: report.claims(leaf),
            certificates: certificates.iter().map(|found| found.claims()).collect(),
            tls: evidence.and_then(|evidence| evidence.tls.clone()),
        }
    }

    /// What a file says by itself.
    fn unverified(
        report: &Report,
        evidence: Option<&Evidence>,
        carried: &[Certificate],
    ) -> Box<Self> {
        let is_leaf = |found: &&Certificate| {
            found.product_name().is_some() && found.signing_key() == report.signing_key()
        };
        let all: Vec<_> = carried.iter().collect();
        Self::new(report, evidence, carried.iter().find(is_leaf), &all).into()
    }

    /// The enclave's CPUSVN, if the VM was booted as an older one than its own.
    pub(crate) fn older_cpu_svn(&self) -> Option<Hex<16>> {
        let is_older = self.format_version == Some(OLDER_CPU_SVN_VERSION);
        self.enclave.as_ref().filter(|_| is_older).map(|enclave| enclave.cpu_svn)
    }

    /// The SVN that a minimum must hold for: any monitor that has it can get the enclave's keys.
    pub(crate) fn guest_svn(&self) -> u32 {
        let older = self.older_cpu_svn().map(|found| fields(found).guest_svn);
        older.map_or(u32::MAX, u32::from_le_bytes).min(self.snp.guest_svn)
    }

    /// The TCBs that a minimum must hold for. The host can launch under old firmware, or go back to
    /// the committed one, and still have a recent key sign. Sealing keys follow the CPUSVN's.
    pub(crate) fn tcbs(&self) -> Vec<(&'static str, Tcb)> {
        let SnpClaims { reported_tcb, committed_tcb, launch_tcb, product, .. } = self.snp;
        let sealing = self.enclave.as_ref().map(|enclave| {
            let raw = u64::from_le_bytes(fields(enclave.cpu_svn).tcb);
            ("CPUSVN's", Tcb::decode(raw, product.unwrap_or(Product::Milan)))
        });
        let own =
            [("reported", reported_tcb), ("committed", committed_tcb), ("launch", launch_tcb)];
        own.into_iter().chain(sealing).collect()
    }

    /// The enclave's, or else the report's.
    pub(crate) fn report_data(&self) -> Hex<64> {
        self.enclave.as_ref().map_or(self.snp.report_data, |enclave| enclave.report_data)
    }
}

fn fields(cpu_svn: Hex<16>) -> CpuSvn {
    zerocopy::transmute!(cpu_svn.0)
}

/// What a certificate says. Its texts are escaped to printable ASCII.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CertificateClaims {
    /// As RFC 4514 writes it.
    pub subject: String,
    /// As RFC 4514 writes it.
    pub issuer: String,
    /// As RFC 3339 writes it.
    pub not_before: String,
    /// As RFC 3339 writes it.
    pub not_after: String,
    /// The SHA-256 of its SubjectPublicKeyInfo.
    pub key_sha256: Hex<32>,
    /// Of a VCEK or VLEK.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub product_name: Option<String>,
    /// Of a VLEK.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud_provider: Option<String>,
}

/// The name under which a signer's key appears in evidence.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PublicKey {
    /// Of a P-384 key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_key_digest: Option<Hex<48>>,
    /// Of a 3072-bit RSA key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mrsigner: Option<Hex<32>>,
}

/// The unverified contents of a file.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Document {
    /// Evidence, alone or in an RA-TLS certificate.
    Evidence(Box<Claims>),
    /// A bare SNP report.
    SnpReport(Box<Claims>),
    /// An IGVM image.
    #[cfg(not(portable))]
    Image(Box<crate::Image>),
    /// An SGXS stream.
    Sgxs(Stream),
    /// A SIGSTRUCT, alone or in a signed enclave.
    Sigstruct(Box<SigStruct>),
    /// A public key in PEM or DER.
    PublicKey(PublicKey),
    /// Certificates in any form.
    #[non_exhaustive]
    Certificates {
        /// In the file's order.
        certificates: Vec<CertificateClaims>,
    },
}

impl Document {
    /// Whether a file that starts so is an image or an enclave, which may be above 1 MiB.
    pub fn may_be_large(start: &[u8]) -> bool {
        [IGVM, ECREATE, UNSIZED, ELF].iter().any(|magic| start.starts_with(magic))
    }

    /// What `nsgx inspect --json` prints.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Whole<'a> {
            version: u32,
            #[serde(flatten)]
            document: &'a Document,
        }
        let whole = Whole { version: JSON_VERSION, document: self };
        serde_json::to_string_pretty(&whole).expect("its keys are strings")
    }

    /// Reads a file of any of these kinds.
    pub fn read(file: &[u8]) -> Result<Self> {
        #[cfg(not(portable))]
        if file.starts_with(IGVM) {
            return crate::Image::read(file).map(|image| Self::Image(image.into()));
        }
        if file.starts_with(ECREATE) || file.starts_with(UNSIZED) {
            return Stream::read(file).map(Self::Sgxs);
        } else if file.starts_with(ELF) {
            return SigStruct::in_elf(file).map(|found| Self::Sigstruct(found.into()));
        }
        match Content::read(file)?.or_its_evidence()? {
            Content::Evidence(evidence) => {
                let carried = &evidence.carried.certificates;
                Ok(Self::Evidence(Claims::unverified(&evidence.report, Some(&evidence), carried)))
            }
            Content::Report(report, carried) => {
                Ok(Self::SnpReport(Claims::unverified(&report, None, &carried.certificates)))
            }
            Content::Bundle(bundle) if !bundle.certificates.is_empty() => {
                let certificates = bundle.certificates.iter().map(Certificate::claims).collect();
                Ok(Self::Certificates { certificates })
            }
            Content::SigStruct(bytes) => {
                SigStruct::read(&bytes).map(|found| Self::Sigstruct(found.into()))
            }
            Content::PublicKey(key) => public_key(&key).map(Self::PublicKey),
            other => Err(other.instead_of("evidence, a report, an image or an enclave")),
        }
    }
}

fn public_key(key: &SubjectPublicKeyInfoOwned) -> Result<PublicKey> {
    let bytes = key.subject_public_key.raw_bytes();
    match (bytes, Vec::<UintRef>::from_der(bytes).as_deref()) {
        ([4, point @ ..], _) if x509::is_p384(key) && point.len() == 96 => {
            let [x, y] = [&point[..48], &point[48..]].map(number::from_big_endian);
            Ok(PublicKey {
                id_key_digest: Some(report::key_digest(CURVE_P384, x, y)),
                mrsigner: None,
            })
        }
        (_, Ok([modulus, _])) if modulus.as_bytes().len() == 384 => {
            let little_endian: Vec<u8> = modulus.as_bytes().iter().rev().copied().collect();
            let digest = Hex::digest::<Sha256>(&[&little_endian]);
            Ok(PublicKey { id_key_digest: None, mrsigner: Some(digest) })
        }
        _ => Err(unreadable!("found another kind of key, wanted uncompressed P-384 or RSA-3072")),
    }
}
