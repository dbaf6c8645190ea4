//! Evidence: an enclave's report and the monitor's SNP report, in the shape of a version 3 quote.
//!
//! A file is an [`Evidence`] followed by `certificates_size` bytes of certificates.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::sgx::{Report, TargetInfo};

/// The most bytes that evidence has, certificates included. Gramine takes no more.
pub const MAX_SIZE: usize = 8192;
/// The version of Intel's quote format whose shape this has.
pub const QUOTE_VERSION: u16 = 3;
/// ECDSA P-384 with SHA-384, by an AIK that an SNP report vouches for. Intel's types are below 4.
pub const KEY_TYPE: u16 = 0x4e53;
/// The version of everything in the file that is ours.
pub const FORMAT_VERSION: u16 = 1;
/// The same layout, from a VM that was booted as an older CPUSVN than its SNP report shows.
pub const OLDER_CPU_SVN_VERSION: u16 = 2;
/// Stands where Intel's quoting enclave puts Intel's id.
pub const VENDOR_ID: [u8; 16] = *b"nsgx.sev-snp.aik";

/// The SNP report's REPORT_DATA is the SHA-512 of this, then [`Evidence::aik`].
pub const AIK_DOMAIN: &[u8] = b"nsgx attestation identity key v1\0";

/// TARGETINFO.MEASUREMENT of the quoting identity; its other fields are zero. No enclave has that
/// identity: nobody knows a preimage of this value, and a running enclave has ATTRIBUTES.INIT set.
pub const QUOTING_MEASUREMENT: [u8; 32] = *b"nsgx monitor quoting identity v1";

/// [`Evidence::certificates_type`] when nothing follows.
pub const CERTIFICATES_NONE: u16 = 0;
/// [`Evidence::certificates_type`] for the host's GUID table (GHCB specification, 4.1.8.1).
pub const CERTIFICATES_GUID_TABLE: u16 = 1;

/// How many leading bytes [`Evidence::signature`] covers: the header and the report body.
pub const SIGNED_SIZE: usize = 432;
/// [`Evidence::signature_data_size`] when there are no certificates.
pub const BARE_SIGNATURE_DATA_SIZE: u32 = 1382;

/// The quote header.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
pub struct Header {
    pub version: U16,
    pub key_type: U16,
    pub reserved: U32,
    /// In the place of Intel's QE SVN.
    pub format_version: U16,
    pub reserved2: U16,
    pub vendor_id: [u8; 16],
    pub user_data: [u8; 20],
}
assert_layout!(Header, 48);

impl Header {
    /// The header that the monitor writes, unless it was booted as an older CPUSVN.
    pub const CURRENT: Self = Self {
        version: U16::new(QUOTE_VERSION),
        key_type: U16::new(KEY_TYPE),
        reserved: U32::ZERO,
        format_version: U16::new(FORMAT_VERSION),
        reserved2: U16::ZERO,
        vendor_id: VENDOR_ID,
        user_data: [0; 20],
    };
    /// The header that it then writes. The AIK signs it, so nobody can pass it off as the other.
    pub const OLDER_CPU_SVN: Self =
        Self { format_version: U16::new(OLDER_CPU_SVN_VERSION), ..Self::CURRENT };
}

/// The fixed part of a file, which is all that the monitor writes. Certificates need no
/// protection, so the guest appends them and raises the two sizes.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct Evidence {
    pub header: Header,
    /// The body of the enclave's SGX REPORT.
    pub body: [u8; 384],
    /// How many bytes follow this field.
    pub signature_data_size: U32,
    /// R, then S, big-endian.
    pub signature: [u8; 96],
    /// X, then Y, big-endian.
    pub aik: [u8; 96],
    /// The monitor's VMPL0 attestation report.
    pub snp_report: [u8; crate::snp::report::SIZE],
    pub certificates_type: U16,
    pub certificates_size: U32,
}
assert_layout!(
    Evidence, SIGNED_SIZE + 4 + BARE_SIGNATURE_DATA_SIZE as usize,
    body @ 48, signature_data_size @ SIGNED_SIZE,
);

impl Evidence {
    /// Says that a table of `size` bytes follows.
    pub fn announce_certificates(&mut self, size: u16) {
        let kind = if size == 0 { CERTIFICATES_NONE } else { CERTIFICATES_GUID_TABLE };
        self.certificates_type = kind.into();
        self.certificates_size = u32::from(size).into();
        self.signature_data_size = (BARE_SIGNATURE_DATA_SIZE + u32::from(size)).into();
    }
}

/// The room for certificates.
pub const MAX_CERTIFICATES: usize = MAX_SIZE - size_of::<Evidence>();

/// Shows an enclave that a file of evidence came from the monitor, as the report of Intel's quoting
/// enclave does. The first three fields are `sgx_qe_report_info_t`.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Receipt {
    pub nonce: [u8; 16],
    pub target: TargetInfo,
    /// The result: the quoting identity's, over the SHA-256 of the nonce and the whole file.
    pub report: Report,
    pub certificates_size: u16,
    pub certificates: [u8; MAX_CERTIFICATES],
}
assert_layout!(Receipt, 7336);
