//! ECDSA P-384 in AMD's layout.

use nsgx_abi::snp::id_block::{CURVE_P384, PublicKey};
use nsgx_abi::snp::number::{from_big_endian, to_big_endian};
use nsgx_abi::snp::report::Signature;
use p384::ecdsa::signature::{Signer, Verifier};
use p384::ecdsa::{self, SigningKey, VerifyingKey};

pub(crate) fn sign(key: &SigningKey, message: &[u8]) -> Signature {
    let signature: ecdsa::Signature = key.sign(message);
    let (r, s) = signature.split_bytes();
    Signature { r: from_big_endian(&r), s: from_big_endian(&s), reserved: [0; 368] }
}

pub(crate) fn verify(key: &PublicKey, message: &[u8], signature: &Signature) -> Option<()> {
    let mut point = [4; 97];
    point[1..49].copy_from_slice(&to_big_endian(&key.x)?);
    point[49..].copy_from_slice(&to_big_endian(&key.y)?);
    let key = VerifyingKey::from_sec1_bytes(&point).ok().filter(|_| key.curve == CURVE_P384)?;
    let (r, s) = (to_big_endian(&signature.r)?, to_big_endian(&signature.s)?);
    key.verify(message, &ecdsa::Signature::from_scalars(r, s).ok()?).ok()
}
