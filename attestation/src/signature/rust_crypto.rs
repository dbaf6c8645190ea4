//! For enclaves and WebAssembly. Each function accepts what its twin in `aws_lc.rs` does.

use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};
use rsa::pkcs1::DecodeRsaPublicKey;
use rsa::traits::PublicKeyParts;
use rsa::{BoxedUint, PublicKey};
use sha2::{Sha256, Sha384};

pub(crate) fn p384(point: &[u8], message: &[u8], signature: &[u8]) -> bool {
    Signature::from_slice(signature).is_ok_and(|signature| ecdsa(point, message, &signature))
}

pub(crate) fn p384_der(point: &[u8], message: &[u8], signature: &[u8]) -> bool {
    Signature::from_der(signature).is_ok_and(|signature| ecdsa(point, message, &signature))
}

fn ecdsa(point: &[u8], message: &[u8], signature: &Signature) -> bool {
    VerifyingKey::from_sec1_bytes(point).is_ok_and(|key| key.verify(message, signature).is_ok())
}

pub(crate) fn rsa_pss(key: &[u8], message: &[u8], signature: &[u8]) -> bool {
    let key = PublicKey::from_pkcs1_der(key).ok().filter(is_strong);
    key.is_some_and(|key| key.pss_verify::<Sha384>(message, signature).is_ok())
}

pub(crate) fn rsa_pkcs1(modulus: &[u8], message: &[u8], signature: &[u8]) -> bool {
    let key = PublicKey::new(BoxedUint::from_be_slice_vartime(modulus), 3_u32.into());
    let key = key.ok().filter(is_strong);
    key.is_some_and(|key| key.pkcs1v15_verify::<Sha256>(message, signature).is_ok())
}

fn is_strong(key: &PublicKey) -> bool {
    key.n().bit_width() >= 2048
}
