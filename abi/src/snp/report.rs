//! The attestation report, versions 2 to 5 (firmware ABI, 7.3).

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::number::Number;

/// The bytes of a [`Report`].
pub const SIZE: usize = 1184;
/// How many leading bytes the signature covers.
pub const SIGNED_SIZE: usize = 0x2a0;

/// In [`Report::key_info`]: the ID key was signed by an author key.
pub const AUTHOR_KEY_ENABLED: u32 = 1;
/// In [`Report::key_info`]: the host has masked the VCEK.
pub const CHIP_KEY_MASKED: u32 = 2;

/// An ECDSA signature.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Signature {
    pub r: Number,
    pub s: Number,
    pub reserved: [u8; 368],
}
assert_layout!(Signature, 0x200);

#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Report {
    pub version: u32,
    pub guest_svn: u32,
    pub policy: u64,
    pub family_id: [u8; 16],
    pub image_id: [u8; 16],
    pub vmpl: u32,
    pub signature_algorithm: u32,
    pub current_tcb: u64,
    pub platform_info: u64,
    /// Two flags, then the signing key in bits 2 to 4: 0 for the VCEK, 1 for a VLEK, 7 for none.
    pub key_info: u32,
    pub reserved: u32,
    pub report_data: [u8; 64],
    pub measurement: [u8; 48],
    pub host_data: [u8; 32],
    pub id_key_digest: [u8; 48],
    pub author_key_digest: [u8; 48],
    pub report_id: [u8; 32],
    pub migration_agent_report_id: [u8; 32],
    pub reported_tcb: u64,
    /// Family, model and stepping, from version 3.
    pub cpuid: [u8; 3],
    pub reserved2: [u8; 21],
    pub chip_id: [u8; 64],
    pub committed_tcb: u64,
    /// Build, minor, major and a reserved byte.
    pub current_firmware: [u8; 4],
    pub committed_firmware: [u8; 4],
    pub launch_tcb: u64,
    /// From version 5.
    pub launch_mitigations: u64,
    /// From version 5.
    pub current_mitigations: u64,
    pub reserved3: [u8; 152],
    pub signature: Signature,
}
assert_layout!(
    Report, SIZE,
    report_data @ 0x50, measurement @ 0x90, reported_tcb @ 0x180, chip_id @ 0x1a0,
    launch_tcb @ 0x1f0, signature @ SIGNED_SIZE,
);
