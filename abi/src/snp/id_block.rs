//! The ID block and its signatures (firmware ABI, SNP_LAUNCH_FINISH).

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::number::Number;
use super::report::Signature;

/// The only version of [`IdBlock`].
pub const VERSION: u32 = 1;
/// ECDSA P-384 with SHA-384, the only algorithm.
pub const ALGORITHM_P384: u32 = 1;
/// [`PublicKey::curve`] for P-384.
pub const CURVE_P384: u32 = 2;

#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct IdBlock {
    pub launch_digest: [u8; 48],
    pub family_id: [u8; 16],
    pub image_id: [u8; 16],
    pub version: u32,
    pub guest_svn: u32,
    pub policy: u64,
}
assert_layout!(IdBlock, 0x60);

/// A report names a key by the SHA-384 of this whole structure.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct PublicKey {
    pub curve: u32,
    pub x: Number,
    pub y: Number,
    pub reserved: [u8; 880],
}
assert_layout!(PublicKey, 0x404);

#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct IdAuth {
    pub id_key_algorithm: u32,
    pub author_key_algorithm: u32,
    pub reserved: [u8; 0x38],
    pub id_block_signature: Signature,
    pub id_key: PublicKey,
    pub reserved2: [u8; 0x3c],
    pub id_key_signature: Signature,
    pub author_key: PublicKey,
    pub reserved3: [u8; 0x37c],
}
assert_layout!(IdAuth, 4096, id_key @ 0x240, id_key_signature @ 0x680, author_key @ 0x880);
