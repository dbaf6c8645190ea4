//! One operation for each call. An ECALL's answer is the first word of the digest or the tag.

use core::slice;

use cmac::{Cmac, KeyInit, Mac};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};

use crate::call::Call;

type Block = [u8; 16];

fn first_word(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().unwrap())
}

#[unsafe(no_mangle)]
extern "C" fn ecall_sha256(call: &mut Call) -> u64 {
    first_word(digest(&SHA256, call.bytes()).as_ref())
}

/// The key is `a` and `b`. The nonce is zero, so a second call puts the plain text back.
#[unsafe(no_mangle)]
extern "C" fn ecall_aes_gcm(call: &mut Call) -> u64 {
    let key = [call.a.to_le_bytes(), call.b.to_le_bytes()];
    first_word(&seal(key.as_flattened(), call.bytes()))
}

fn gcm(key: &[u8]) -> (LessSafeKey, Nonce) {
    let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, key).unwrap());
    (key, Nonce::assume_unique_for_key([0; 12]))
}

fn seal(key: &[u8], bytes: &mut [u8]) -> Block {
    let (key, nonce) = gcm(key);
    key.seal_in_place_separate_tag(nonce, Aad::empty(), bytes).unwrap().as_ref().try_into().unwrap()
}

/// This and the next two are for `image/keys.c`.
#[unsafe(no_mangle)]
unsafe extern "C" fn gcm_seal(key: &Block, bytes: *mut u8, size: usize, tag: &mut Block) {
    // SAFETY: the caller has that many bytes there.
    *tag = seal(key, unsafe { slice::from_raw_parts_mut(bytes, size) });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gcm_open(key: &Block, bytes: *mut u8, size: usize, tag: &Block) -> bool {
    // SAFETY: as above.
    let (bytes, (key, nonce)) = (unsafe { slice::from_raw_parts_mut(bytes, size) }, gcm(key));
    key.open_in_place_separate_tag(nonce, Aad::empty(), (*tag).into(), bytes, 0..).is_ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cmac_matches(key: &Block, bytes: *const u8, size: usize, mac: &Block) -> bool {
    // SAFETY: as above.
    let bytes = unsafe { slice::from_raw_parts(bytes, size) };
    Cmac::<aes::Aes128>::new(key.into()).chain_update(bytes).verify(mac.into()).is_ok()
}
