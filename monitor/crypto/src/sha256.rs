//! SHA-256 (FIPS 180-4).

use core::slice;

use sha2::block_api::compress256;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Features;

type Block = [u8; 64];

const INITIAL: [u32; 8] = [
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
];

pub static ROUND_CONSTANTS: [u32; 64] = [
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
];

unsafe extern "sysv64" {
    fn sha256_blocks(state: &mut [u32; 8], first: &Block, rest: *const Block, count: usize);
}

/// A hash in progress. It is plain bytes, and the same with any [`Features`].
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Sha256 {
    state: [u32; 8],
    blocks: u64,
}

impl Sha256 {
    /// The hash of no blocks yet.
    pub const EMPTY: Self = Self { state: INITIAL, blocks: 0 };

    /// Adds `first` and then `rest`. Each record of a measurement is a header and its data, which
    /// lie apart.
    #[inline]
    pub fn update(&mut self, features: Features, first: &Block, rest: &[Block]) {
        self.blocks = self.blocks.wrapping_add(1).wrapping_add(rest.len() as u64);
        if features.sha {
            // SAFETY: `features` allows the instructions, and `rest` has that many blocks.
            unsafe { sha256_blocks(&mut self.state, first, rest.as_ptr(), rest.len()) }
        } else {
            compress256(&mut self.state, slice::from_ref(first));
            compress256(&mut self.state, rest);
        }
    }

    /// The hash of all that and then `tail`, which has any length.
    #[expect(
        clippy::arithmetic_side_effects,
        clippy::indexing_slicing,
        reason = "under 64 are left"
    )]
    pub fn finish(mut self, features: Features, tail: &[u8]) -> [u8; 32] {
        let bits = self.blocks.wrapping_mul(64).wrapping_add(tail.len() as u64) << 3;
        let ((whole, left), mut end) = (tail.as_chunks(), [0; 128]);
        let size = (left.len() + 9).next_multiple_of(64);
        end[..left.len()].copy_from_slice(left);
        end[left.len()] = 0x80;
        end[size - 8..size].copy_from_slice(&bits.to_be_bytes());
        for block in whole.iter().chain(end[..size].as_chunks().0) {
            self.update(features, block, &[]);
        }
        zerocopy::transmute!(self.state.map(u32::to_be_bytes))
    }
}
