//! AES-128-GCM (NIST SP 800-38D) of whole blocks.

use core::slice;

use aes_gcm::{AeadInOut, KeyInit};
use ctutils::CtEq;

use crate::Features;

pub type Block = [u8; 16];
type Nonce = [u8; 12];

/// How many blocks GHASH takes between two reductions.
const STRIDE: usize = 32;

unsafe extern "sysv64" {
    fn aes_expand(round_keys: &mut [Block; 11]);
    fn aes_ctr(round_keys: &[Block; 11], counter: &u128, blocks: *mut Block, count: usize);
    fn ghash_blocks(sum: &mut u128, factors: *const u128, blocks: *const Block, count: usize);
}

/// The tag is wrong, or the data is too long for GCM. The data is as it was.
#[derive(Debug, PartialEq, Eq)]
pub struct Refused;

/// A key. Both kinds give the same bytes.
pub struct Aes128Gcm(Kind);

#[allow(clippy::large_enum_variant, reason = "the monitor has one")]
enum Kind {
    Fast(Fast),
    Portable(aes_gcm::Aes128Gcm),
}

impl Aes128Gcm {
    pub fn new(features: Features, key: &[u8; 16]) -> Self {
        let portable = || Kind::Portable(aes_gcm::Aes128Gcm::new(key.into()));
        Self(RoundKeys::new(features, key).map(Fast::new).map_or_else(portable, Kind::Fast))
    }

    /// Encrypts `data`, and returns the tag of that and `header`. No nonce may be used twice.
    pub fn seal(
        &self,
        nonce: &Nonce,
        header: &[Block],
        data: &mut [Block],
    ) -> Result<Block, Refused> {
        check_length(data)?;
        match &self.0 {
            Kind::Fast(key) => {
                key.keys.ctr(counter(nonce, 2), data);
                Ok(key.tag(nonce, header, data))
            }
            Kind::Portable(key) => {
                let (header, data) = (header.as_flattened(), data.as_flattened_mut().into());
                key.encrypt_inout_detached(nonce.into(), header, data)
                    .map(Into::into)
                    .or(Err(Refused))
            }
        }
    }

    /// Compares the tag in constant time, and only then decrypts `data`.
    pub fn open(
        &self,
        nonce: &Nonce,
        header: &[Block],
        data: &mut [Block],
        tag: &Block,
    ) -> Result<(), Refused> {
        check_length(data)?;
        match &self.0 {
            Kind::Fast(key) => {
                let matches = key.tag(nonce, header, data).ct_eq(tag).to_bool();
                matches.then(|| key.keys.ctr(counter(nonce, 2), data)).ok_or(Refused)
            }
            Kind::Portable(key) => {
                let (header, data) = (header.as_flattened(), data.as_flattened_mut().into());
                key.decrypt_inout_detached(nonce.into(), header, data, tag.into()).or(Err(Refused))
            }
        }
    }
}

/// The counter must not wrap.
fn check_length(data: &[Block]) -> Result<(), Refused> {
    if data.len() < u32::MAX as usize { Ok(()) } else { Err(Refused) }
}

fn counter(nonce: &Nonce, count: u32) -> u128 {
    let words: [[u8; 4]; 3] = zerocopy::transmute!(*nonce);
    let [first, second, third] = words;
    u128::from_be_bytes(zerocopy::transmute!([first, second, third, count.to_be_bytes()]))
}

/// Doubles an element of GF(2^128) without a branch.
pub fn times_x(element: u128, polynomial: u128) -> u128 {
    element << 1 ^ (element.cast_signed() >> 127).cast_unsigned() & polynomial
}

/// An AES key. It exists only where the instructions may be used.
pub struct RoundKeys([Block; 11]);

impl RoundKeys {
    pub fn new(features: Features, key: &Block) -> Option<Self> {
        let mut this = features.aes.then_some(Self([*key; _]))?;
        // SAFETY: `features` allows the instructions.
        unsafe { aes_expand(&mut this.0) };
        Some(this)
    }

    fn ctr(&self, counter: u128, blocks: &mut [Block]) {
        // SAFETY: `new` has seen the features, and there are that many blocks.
        unsafe { aes_ctr(&self.0, &counter, blocks.as_mut_ptr(), blocks.len()) }
    }

    /// Adds the encryption of `counter`, whose highest byte is first, to `block`.
    pub fn xor_one(&self, counter: u128, mut block: Block) -> Block {
        self.ctr(counter, slice::from_mut(&mut block));
        block
    }
}

struct Fast {
    keys: RoundKeys,
    /// The hash key's powers, down to the first. GHASH is computed as POLYVAL of reversed blocks
    /// (RFC 8452, appendix A), which needs no bit reflection.
    powers: [u128; STRIDE],
}

impl Fast {
    fn new(keys: RoundKeys) -> Self {
        let mut power = times_x(u128::from_be_bytes(keys.xor_one(0, [0; 16])), 0xc2 << 120 | 1);
        let (this, mut powers) = (Self { keys, powers: [power; _] }, [0; STRIDE]);
        for place in powers.iter_mut().rev() {
            *place = power;
            // One block takes only the first power, which is in place.
            this.ghash(&mut power, &[[0; 16]]);
        }
        Self { powers, ..this }
    }

    fn ghash(&self, sum: &mut u128, blocks: &[Block]) {
        for chunk in blocks.chunks(STRIDE) {
            let (_, factors) = self.powers.split_at(STRIDE.saturating_sub(chunk.len()));
            // SAFETY: the keys prove the features. A chunk is not empty, and each block has a factor.
            unsafe { ghash_blocks(sum, factors.as_ptr(), chunk.as_ptr(), chunk.len()) }
        }
    }

    fn tag(&self, nonce: &Nonce, header: &[Block], ciphertext: &[Block]) -> Block {
        let bits = |blocks: &[Block]| (blocks.len() as u128) << 7;
        let lengths = (bits(header) << 64 | bits(ciphertext)).to_be_bytes();
        let mut sum = 0;
        for blocks in [header, ciphertext, &[lengths]] {
            self.ghash(&mut sum, blocks);
        }
        self.keys.xor_one(counter(nonce, 1), sum.to_be_bytes())
    }
}
