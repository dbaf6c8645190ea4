//! Connects rustls to RustCrypto's crates, for the one suite and group that every TLS 1.3 peer
//! has. rustls's own providers have C and assembly that do not build for enclaves.

use std::sync::Arc;

use aes_gcm::{AeadInOut, Aes128Gcm, KeyInit};
use hmac::{Hmac, Mac};
use p256::ecdh::EphemeralSecret;
use p256::elliptic_curve::Generate;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter,
    Nonce, OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls13AeadAlgorithm,
    UnsupportedOperationError, make_tls13_aad,
};
use rustls::crypto::tls13::HkdfUsingHmac;
use rustls::crypto::{
    self, ActiveKeyExchange, CipherSuiteCommon, CryptoProvider, GetRandomFailed, SharedSecret, hash,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::{
    CipherSuite, ConnectionTrafficSecrets, ContentType, Error, NamedGroup, PeerMisbehaved,
    ProtocolVersion, SupportedCipherSuite, Tls13CipherSuite,
};
use sha2::{Digest, Sha256};

const TAG_SIZE: usize = 16;

static SUITE: Tls13CipherSuite = Tls13CipherSuite {
    common: CipherSuiteCommon {
        suite: CipherSuite::TLS13_AES_128_GCM_SHA256,
        hash_provider: &RustCrypto,
        // Records under one key (RFC 8446, 5.5).
        confidentiality_limit: 1 << 24,
    },
    hkdf_provider: &HkdfUsingHmac(&RustCrypto),
    aead_alg: &RustCrypto,
    quic: None,
};

/// TLS 1.3 with P-256 and AES-128-GCM. It takes signatures by P-256, P-384 and RSA keys.
pub fn provider() -> CryptoProvider {
    CryptoProvider {
        cipher_suites: vec![SupportedCipherSuite::Tls13(&SUITE)],
        kx_groups: vec![&RustCrypto],
        signature_verification_algorithms: crate::signatures::ALGORITHMS,
        secure_random: &RustCrypto,
        key_provider: &RustCrypto,
    }
}

#[derive(Debug)]
struct RustCrypto;

impl crypto::SecureRandom for RustCrypto {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        getrandom::fill(bytes).map_err(|_| GetRandomFailed)
    }
}

impl crypto::KeyProvider for RustCrypto {
    fn load_private_key(
        &self,
        _: PrivateKeyDer<'static>,
    ) -> Result<Arc<dyn rustls::sign::SigningKey>, Error> {
        Err(Error::General("the enclave uses no key but the one that it made".into()))
    }
}

impl hash::Hash for RustCrypto {
    fn start(&self) -> Box<dyn hash::Context> {
        Box::new(Transcript(Sha256::new()))
    }

    fn hash(&self, data: &[u8]) -> hash::Output {
        hash::Output::new(&Sha256::digest(data))
    }

    fn output_len(&self) -> usize {
        Sha256::output_size()
    }

    fn algorithm(&self) -> hash::HashAlgorithm {
        hash::HashAlgorithm::SHA256
    }
}

struct Transcript(Sha256);

impl hash::Context for Transcript {
    fn fork_finish(&self) -> hash::Output {
        self.fork().finish()
    }

    fn fork(&self) -> Box<dyn hash::Context> {
        Box::new(Self(self.0.clone()))
    }

    fn finish(self: Box<Self>) -> hash::Output {
        hash::Output::new(&self.0.finalize())
    }

    fn update(&mut self, data: &[u8]) {
        self.0.update(data);
    }
}

impl crypto::hmac::Hmac for RustCrypto {
    fn with_key(&self, key: &[u8]) -> Box<dyn crypto::hmac::Key> {
        Box::new(HmacKey(Hmac::new_from_slice(key).expect("HMAC takes a key of any size")))
    }

    fn hash_output_len(&self) -> usize {
        Sha256::output_size()
    }
}

struct HmacKey(Hmac<Sha256>);

impl crypto::hmac::Key for HmacKey {
    fn sign_concat(&self, first: &[u8], middle: &[&[u8]], last: &[u8]) -> crypto::hmac::Tag {
        let mut mac = self.0.clone().chain_update(first);
        middle.iter().for_each(|part| mac.update(part));
        crypto::hmac::Tag::new(&mac.chain_update(last).finalize().into_bytes())
    }

    fn tag_len(&self) -> usize {
        Sha256::output_size()
    }
}

impl crypto::SupportedKxGroup for RustCrypto {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let secret = EphemeralSecret::try_generate().map_err(|_| GetRandomFailed)?;
        let public = p256::Sec1Point::from(secret.public_key());
        Ok(Box::new(KeyExchange { secret, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp256r1
    }
}

struct KeyExchange {
    secret: EphemeralSecret,
    public: p256::Sec1Point,
}

impl ActiveKeyExchange for KeyExchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        let peer =
            p256::PublicKey::from_sec1_bytes(peer).map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        Ok(self.secret.diffie_hellman(&peer).raw_secret_bytes()[..].into())
    }

    fn pub_key(&self) -> &[u8] {
        self.public.as_bytes()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp256r1
    }
}

impl Tls13AeadAlgorithm for RustCrypto {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        Records::new(&key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        Records::new(&key, iv)
    }

    fn key_len(&self) -> usize {
        16
    }

    fn extract_keys(
        &self,
        _: AeadKey,
        _: Iv,
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

/// One direction of the record layer (RFC 8446, 5.2).
struct Records {
    cipher: Aes128Gcm,
    iv: Iv,
}

impl Records {
    fn new(key: &AeadKey, iv: Iv) -> Box<Self> {
        let cipher = Aes128Gcm::new_from_slice(key.as_ref()).expect("it has key_len bytes");
        Box::new(Self { cipher, iv })
    }
}

impl MessageEncrypter for Records {
    fn encrypt(
        &mut self,
        message: OutboundPlainMessage<'_>,
        sequence: u64,
    ) -> Result<OutboundOpaqueMessage, Error> {
        let size = self.encrypted_payload_len(message.payload.len());
        let mut record = PrefixedPayload::with_capacity(size);
        record.extend_from_chunks(&message.payload);
        record.extend_from_slice(&[message.typ.into()]);
        let (nonce, header) = (Nonce::new(&self.iv, sequence).0.into(), make_tls13_aad(size));
        let tag = self.cipher.encrypt_inout_detached(&nonce, &header, record.as_mut().into());
        record.extend_from_slice(&tag.map_err(|_| Error::EncryptError)?);
        let (kind, version) = (ContentType::ApplicationData, ProtocolVersion::TLSv1_2);
        Ok(OutboundOpaqueMessage::new(kind, version, record))
    }

    fn encrypted_payload_len(&self, size: usize) -> usize {
        size + 1 + TAG_SIZE
    }
}

impl MessageDecrypter for Records {
    fn decrypt<'a>(
        &mut self,
        mut message: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let size = message.payload.len();
        let (nonce, header) = (Nonce::new(&self.iv, sequence).0.into(), make_tls13_aad(size));
        let (body, tag) =
            message.payload.split_last_chunk_mut::<TAG_SIZE>().ok_or(Error::DecryptError)?;
        self.cipher
            .decrypt_inout_detached(&nonce, &header, body.into(), &(*tag).into())
            .map_err(|_| Error::DecryptError)?;
        message.payload.truncate(size - TAG_SIZE);
        message.into_tls13_unpadded_message()
    }
}
