//! Encryption to a P-256 key: a JWE in flattened JSON (RFC 7516), with ECDH-ES+A256KW and A256GCM
//! (RFC 7518). Trustee's key broker answers in the same form.
//!
//! The caller does the ECDH, since the service and an enclave have different libraries for that.

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use aes_kw::KwAes256;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Bytes, PublicKey, encode};

const ENCRYPTION: &str = "A256GCM";

/// A message that only the holder of one key can read. It does not show who made it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Jwe {
    protected: Bytes,
    encrypted_key: Bytes,
    iv: Bytes,
    ciphertext: Bytes,
    tag: Bytes,
}

#[derive(Serialize, Deserialize)]
struct Header {
    alg: String,
    enc: String,
    epk: PublicKey,
}

impl Jwe {
    /// The `alg` of the header, and of the key.
    pub const ALGORITHM: &str = "ECDH-ES+A256KW";

    /// `shared` is the ECDH of the reader's key and a new one, whose public half is `ephemeral`.
    /// `key` must be random.
    pub fn seal(ephemeral: PublicKey, shared: &[u8], key: [u8; 32], mut message: Vec<u8>) -> Self {
        let header = Header { alg: Self::ALGORITHM.into(), enc: ENCRYPTION.into(), epk: ephemeral };
        let protected = serde_json::to_vec(&header).expect("it has only strings");
        let mut wrapped = [0; 40];
        wrapper(shared).wrap_key(&key, &mut wrapped).expect("the sizes fit");
        // The key is used once.
        let iv = [0; 12];
        let tag = Aes256Gcm::new(&key.into())
            .encrypt_inout_detached(
                &iv.into(),
                encode(&protected).as_bytes(),
                message[..].as_mut().into(),
            )
            .expect("it is below 64 GiB");
        let [protected, encrypted_key, iv, ciphertext, tag] =
            [protected, wrapped.into(), iv.into(), message, tag.to_vec()].map(Bytes);
        Self { protected, encrypted_key, iv, ciphertext, tag }
    }

    /// `agree` gives the ECDH of the reader's key and the sender's. `None` if it does not open.
    pub fn open(self, agree: impl FnOnce(&PublicKey) -> Option<[u8; 32]>) -> Option<Vec<u8>> {
        let header: Header = serde_json::from_slice(&self.protected.0).ok()?;
        let is_known = header.alg == Self::ALGORITHM && header.enc == ENCRYPTION;
        let shared = agree(is_known.then_some(&header.epk)?)?;
        let (mut room, mut message) = ([0; 32], self.ciphertext.0);
        let key = wrapper(&shared).unwrap_key(&self.encrypted_key.0, &mut room).ok()?;
        let (iv, tag) = (self.iv.0[..].try_into().ok()?, self.tag.0[..].try_into().ok()?);
        let cipher = Aes256Gcm::new_from_slice(key).ok()?;
        let header = encode(&self.protected.0);
        cipher
            .decrypt_inout_detached(iv, header.as_bytes(), message[..].as_mut().into(), tag)
            .ok()?;
        Some(message)
    }
}

/// One round of the Concat KDF (RFC 7518, 4.6.2), which names no party.
fn wrapper(shared: &[u8]) -> KwAes256 {
    let algorithm = Jwe::ALGORITHM.as_bytes();
    let size = u32::try_from(algorithm.len()).expect("it is short");
    let [round, size, nobody, bits] = [1, size, 0, 256].map(u32::to_be_bytes);
    KwAes256::new(&Sha256::digest(
        [&round, shared, &size, algorithm, &nobody, &nobody, &bits].concat(),
    ))
}
