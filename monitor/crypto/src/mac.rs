//! The two MACs behind SGX's keys and reports.

use cmac::{Cmac, KeyInit, Mac};

use crate::gcm::{Block, RoundKeys, times_x};
use crate::{Features, Sha256};

/// A key for HMAC-SHA-256 (RFC 2104), with its inner and outer block already hashed.
#[derive(Clone, Copy)]
pub struct HmacKey([Sha256; 2]);

impl HmacKey {
    pub fn new(key: &[u8; 32]) -> Self {
        let block: [u8; 64] = zerocopy::transmute!([*key, [0; 32]]);
        let mut hashes = [Sha256::EMPTY; 2];
        for (hash, pad) in hashes.iter_mut().zip([0x36, 0x5c]) {
            hash.update(Features::NONE, &block.map(|byte| byte ^ pad), &[]);
        }
        Self(hashes)
    }

    pub fn mac(&self, features: Features, message: &[u8]) -> [u8; 32] {
        let [inner, outer] = self.0;
        outer.finish(features, &inner.finish(features, message))
    }
}

/// AES-128-CMAC (NIST SP 800-38B) of whole blocks.
pub fn cmac(features: Features, key: &Block, message: &[Block]) -> Block {
    let (Some(keys), [first, rest @ ..]) = (RoundKeys::new(features, key), message) else {
        let mac = Cmac::<aes::Aes128>::new(key.into()).chain_update(message.as_flattened());
        return mac.finalize().into_bytes().into();
    };
    // A step encrypts the sum so far, and adds the next block.
    let step = |sum, block: &Block| u128::from_be_bytes(keys.xor_one(sum, *block));
    let subkey = times_x(step(0, &[0; 16]), 0x87);
    keys.xor_one(rest.iter().fold(u128::from_be_bytes(*first), step) ^ subkey, [0; 16])
}
