//! Nonces that any replica can check: a time of expiry, random bytes, and their MAC.
//!
//! One may be answered twice. That gives the same enclave a second token, which nobody else can read.

use aws_lc_rs::hmac;

use super::keys::Keys;
use super::random;

const SIGNED: usize = 8 + 16;

pub fn new(keys: &Keys, now: u64, lifetime: u64) -> Vec<u8> {
    let signed = [&(now + lifetime).to_be_bytes()[..], &random::<16>()].concat();
    [&signed, hmac::sign(&keys.signer(now).for_nonces, &signed).as_ref()].concat()
}

/// Why it is no good, if so.
pub fn check(keys: &Keys, now: u64, nonce: &[u8]) -> Result<(), &'static str> {
    let is_ours = |(signed, tag): &(&[u8; SIGNED], &[u8])| {
        keys.0.iter().any(|key| hmac::verify(&key.for_nonces, *signed, tag).is_ok())
    };
    let expiry = nonce.split_first_chunk().filter(is_ours).and(nonce.first_chunk());
    match expiry.copied().map(u64::from_be_bytes) {
        Some(expiry) if now <= expiry => Ok(()),
        Some(_) => Err("the nonce has lapsed; get another"),
        None => Err("the nonce is not this service's; do all replicas have the same keys?"),
    }
}
