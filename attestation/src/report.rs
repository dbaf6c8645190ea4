//! Reads an SNP attestation report.

use core::fmt;

use nsgx_abi::snp::id_block::{ALGORITHM_P384, PublicKey};
use nsgx_abi::snp::number::{self, Number};
pub(crate) use nsgx_abi::snp::report::SIZE;
use nsgx_abi::snp::report::{self as abi, AUTHOR_KEY_ENABLED, CHIP_KEY_MASKED};
use serde::Serialize;
use sha2::{Sha256, Sha384};
use zerocopy::IntoBytes;

use crate::chain::leaf_product;
use crate::error::{Error, Result};
use crate::platform::*;
use crate::x509::Certificate;
use crate::{Check, GuestPolicyFlag, Hex, PlatformFlag, Product, SigningKey, Tcb, signature};

/// A report of a known version, product and kind of key. It has no padding, so its bytes are exactly
/// those that were read.
pub(crate) struct Report(pub abi::Report);

impl Report {
    pub fn new(bytes: &[u8; SIZE]) -> Result<Self> {
        let report = Self(zerocopy::transmute!(*bytes));
        match report.unknown_part() {
            None => Ok(report),
            Some(check) => Err(Error::refused(check)),
        }
    }

    /// Anything that would make us misread the other fields.
    fn unknown_part(&self) -> Option<Check> {
        if !(2..=6).contains(&self.0.version) {
            let found = format!("SNP report version {}", self.0.version);
            return Some(Check::failed("report-version", found, "2 to 6").advise(
                "Another version may mean something else by its fields; a newer one needs a newer nsgx",
            ));
        }
        if let (Some(cpu), []) = (self.cpu(), &self.products()[..]) {
            let found = match (cpu.family, cpu.model) {
                (0x1a, 0x50..=0x57 | 0x90..=0xaf | 0xc0..=0xc7) => format!("Venice ({cpu})"),
                _ => format!("an unknown product ({cpu})"),
            };
            let check = Check::failed("certificate-product", found, "Milan, Genoa or Turin");
            return Some(check.advise("A newer processor needs a newer nsgx"));
        }
        let key = match self.signing_key_number() {
            2 => "a chip-secret VCEK",
            3..=6 => "a reserved kind of key",
            _ => return None,
        };
        let found = format!("{key} (SIGNING_KEY {})", self.signing_key_number());
        Some(Check::failed("signing-key", found, "a VCEK or VLEK").advise(
            "Its chain needs a newer nsgx. The guest chooses the key with KEY_SEL: 1 is the VCEK",
        ))
    }

    fn signing_key_number(&self) -> u32 {
        self.0.key_info >> 2 & 7
    }

    pub fn cpu(&self) -> Option<Cpu> {
        let [family, model, stepping] = self.0.cpuid;
        (self.0.version >= 3).then_some(Cpu { family, model, stepping })
    }

    /// The products that the report may be from. Version 2 names no processor.
    pub fn products(&self) -> Vec<Product> {
        let short_id = is_zero(&self.0.chip_id[Product::Turin.hardware_id_size()..]);
        match self.cpu() {
            Some(cpu) => Product::of_cpu(cpu.family, cpu.model).into_iter().collect(),
            None if self.chip_id().is_none() => {
                vec![Product::Milan, Product::Genoa, Product::Turin]
            }
            None if short_id => vec![Product::Turin],
            None => vec![Product::Milan, Product::Genoa],
        }
    }

    /// `None` if the host has masked it.
    pub fn chip_id(&self) -> Option<Hex<64>> {
        Hex::unless_zero(self.0.chip_id)
    }

    /// `None` if the firmware left the report unsigned.
    pub fn signing_key(&self) -> Option<SigningKey> {
        match self.signing_key_number() {
            0 if self.0.key_info & CHIP_KEY_MASKED == 0 => Some(SigningKey::Vcek),
            1 => Some(SigningKey::Vlek),
            _ => None,
        }
    }

    /// Covers every byte, and equals no certificate's or list's.
    pub fn fingerprint(&self) -> Hex<32> {
        Hex::digest::<Sha256>(&[b"report", self.0.as_bytes()])
    }

    /// Whether the P-384 point `key` signed the report. Padding must be zero, so that no byte of
    /// the file is free.
    pub fn is_signed_by(&self, key: &[u8]) -> bool {
        let abi::Signature { r, s, reserved } = &self.0.signature;
        let [Some(r), Some(s)] = [r, s].map(number::to_big_endian) else { return false };
        let signed = &self.0.as_bytes()[..abi::SIGNED_SIZE];
        self.0.signature_algorithm == ALGORITHM_P384
            && is_zero(reserved)
            && signature::p384(key, signed, [r, s].as_flattened())
    }

    /// `leaf` is the report's certificate, if that is known.
    pub fn claims(&self, leaf: Option<&Certificate>) -> SnpClaims {
        let (report, products) = (&self.0, self.products());
        let product =
            if let [only] = products[..] { Some(only) } else { leaf.and_then(leaf_product) };
        let tcb = |raw| Tcb::decode(raw, product.unwrap_or(Product::Milan));
        let firmware = |[build, minor, major, _]: [u8; 4]| format!("{major}.{minor}.{build}");
        let has_author = report.key_info & AUTHOR_KEY_ENABLED != 0;
        let author = Hex::unless_zero(report.author_key_digest);
        let mitigations = |vector| (report.version >= 5).then_some(vector);
        SnpClaims {
            report_version: report.version,
            product,
            cpu: self.cpu(),
            vmpl: report.vmpl,
            measurement: Hex(report.measurement),
            report_data: Hex(report.report_data),
            host_data: Hex(report.host_data),
            id_key_digest: Hex::unless_zero(report.id_key_digest),
            author_key_digest: author.or(has_author.then_some(Hex([0; 48]))),
            guest_svn: report.guest_svn,
            family_id: Hex(report.family_id),
            image_id: Hex(report.image_id),
            guest_policy: report.policy,
            guest_policy_flags: GuestPolicyFlag::set_in(report.policy),
            platform_info: report.platform_info,
            platform_flags: PlatformFlag::set_in(report.platform_info),
            signing_key: self.signing_key(),
            cloud_provider: leaf.and_then(Certificate::cloud_provider),
            chip_id: self.chip_id(),
            reported_tcb: tcb(report.reported_tcb),
            current_tcb: tcb(report.current_tcb),
            committed_tcb: tcb(report.committed_tcb),
            launch_tcb: tcb(report.launch_tcb),
            current_firmware: firmware(report.current_firmware),
            committed_firmware: firmware(report.committed_firmware),
            launch_mitigations: mitigations(report.launch_mitigations),
            current_mitigations: mitigations(report.current_mitigations),
            report_id: Hex(report.report_id),
            migration_agent_report_id: Hex(report.migration_agent_report_id),
        }
    }
}

/// How a report names an ID key or an author key.
pub(crate) fn key_digest(curve: u32, x: Number, y: Number) -> Hex<48> {
    Hex::digest::<Sha384>(&[PublicKey { curve, x, y, reserved: [0; 880] }.as_bytes()])
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

impl SnpClaims {
    /// The mitigations that have held since the launch, and how to say so.
    pub(crate) fn mitigations(&self) -> (u64, String) {
        match (self.launch_mitigations, self.current_mitigations) {
            (Some(launch), Some(now)) => {
                (launch & now, format!("mitigations {launch:#x} at launch and {now:#x} now"))
            }
            _ => (0, format!("no mitigation vector in a version {} report", self.report_version)),
        }
    }
}

/// A processor as CPUID names it, with the extended fields folded in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "CPUID's names")]
pub struct Cpu {
    pub family: u8,
    pub model: u8,
    pub stepping: u8,
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "family {:#x} model {:#x} stepping {}", self.family, self.model, self.stepping)
    }
}

/// What an SNP report says.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SnpClaims {
    /// 2 to 6.
    pub report_version: u32,
    /// Unknown for a version 2 report without its certificate.
    pub product: Option<Product>,
    /// From version 3.
    pub cpu: Option<Cpu>,
    /// The VMPL that asked for the report, or a less privileged one that it chose.
    pub vmpl: u32,
    /// The launch digest.
    pub measurement: Hex<48>,
    /// The guest's choice.
    pub report_data: Hex<64>,
    /// The host's choice at launch.
    pub host_data: Hex<32>,
    /// The key that signed the ID block, if there was one.
    pub id_key_digest: Option<Hex<48>>,
    /// The key that signed the ID key, if there was one.
    pub author_key_digest: Option<Hex<48>>,
    /// From the ID block.
    pub guest_svn: u32,
    /// From the ID block.
    pub family_id: Hex<16>,
    /// From the ID block.
    pub image_id: Hex<16>,
    /// The whole field.
    pub guest_policy: u64,
    /// Its known bits.
    pub guest_policy_flags: Vec<GuestPolicyFlag>,
    /// The whole field.
    pub platform_info: u64,
    /// Its known bits.
    pub platform_flags: Vec<PlatformFlag>,
    /// `None` for an unsigned report.
    pub signing_key: Option<SigningKey>,
    /// To whom AMD gave the VLEK, by its certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud_provider: Option<String>,
    /// `None` if the host has masked it.
    pub chip_id: Option<Hex<64>>,
    /// The TCB of the key that signed.
    pub reported_tcb: Tcb,
    /// The TCB that runs.
    pub current_tcb: Tcb,
    /// The TCB below which the host can't go back.
    pub committed_tcb: Tcb,
    /// The TCB that ran at launch.
    pub launch_tcb: Tcb,
    /// Major, minor and build.
    pub current_firmware: String,
    /// Major, minor and build.
    pub committed_firmware: String,
    /// The mitigations that were verified at launch, from version 5.
    pub launch_mitigations: Option<u64>,
    /// Those that are verified now, from version 5.
    pub current_mitigations: Option<u64>,
    /// The same in every report of one launch.
    pub report_id: Hex<32>,
    /// All ones without a migration agent.
    pub migration_agent_report_id: Hex<32>,
}
