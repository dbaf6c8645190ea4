//! The signatures of a peer's handshake and of its certificates.

use p256::ecdsa::signature::hazmat::PrehashVerifier;
use rsa::pkcs1::DecodeRsaPublicKey;
use rsa::traits::PublicKeyParts;
use rustls::SignatureScheme;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id as id,
};
use sha2::digest::FixedOutputReset;
use sha2::digest::const_oid::AssociatedOid;
use sha2::{Digest, Sha256, Sha384, Sha512};

pub static ALGORITHMS: WebPkiSupportedAlgorithms = WebPkiSupportedAlgorithms {
    all: &[
        &P256,
        &P384,
        &PSS_256,
        &PSS_384,
        &PSS_512,
        &Algorithm(id::ECDSA_P256, id::ECDSA_SHA384, p256::<Sha384>),
        &Algorithm(id::ECDSA_P384, id::ECDSA_SHA256, p384::<Sha256>),
        &Algorithm(id::RSA_ENCRYPTION, id::RSA_PKCS1_SHA256, pkcs1::<Sha256>),
        &Algorithm(id::RSA_ENCRYPTION, id::RSA_PKCS1_SHA384, pkcs1::<Sha384>),
        &Algorithm(id::RSA_ENCRYPTION, id::RSA_PKCS1_SHA512, pkcs1::<Sha512>),
    ],
    mapping: &[
        (SignatureScheme::ECDSA_NISTP256_SHA256, &[&P256]),
        (SignatureScheme::ECDSA_NISTP384_SHA384, &[&P384]),
        (SignatureScheme::RSA_PSS_SHA256, &[&PSS_256]),
        (SignatureScheme::RSA_PSS_SHA384, &[&PSS_384]),
        (SignatureScheme::RSA_PSS_SHA512, &[&PSS_512]),
    ],
};

const P256: Algorithm = Algorithm(id::ECDSA_P256, id::ECDSA_SHA256, p256::<Sha256>);
const P384: Algorithm = Algorithm(id::ECDSA_P384, id::ECDSA_SHA384, p384::<Sha384>);
const PSS_256: Algorithm = Algorithm(id::RSA_ENCRYPTION, id::RSA_PSS_SHA256, pss::<Sha256>);
const PSS_384: Algorithm = Algorithm(id::RSA_ENCRYPTION, id::RSA_PSS_SHA384, pss::<Sha384>);
const PSS_512: Algorithm = Algorithm(id::RSA_ENCRYPTION, id::RSA_PSS_SHA512, pss::<Sha512>);

/// Takes a key, a message and a signature.
type Check = fn(&[u8], &[u8], &[u8]) -> Option<()>;

/// The kind of key, and that of signature.
#[derive(Debug)]
struct Algorithm(AlgorithmIdentifier, AlgorithmIdentifier, Check);

impl SignatureVerificationAlgorithm for Algorithm {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        self.2(key, message, signature).ok_or(InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.0
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.1
    }
}

fn p256<D: Digest>(key: &[u8], message: &[u8], signature: &[u8]) -> Option<()> {
    let key = p256::ecdsa::VerifyingKey::from_sec1_bytes(key).ok()?;
    key.verify_prehash(&D::digest(message), &p256::ecdsa::Signature::from_der(signature).ok()?).ok()
}

fn p384<D: Digest>(key: &[u8], message: &[u8], signature: &[u8]) -> Option<()> {
    let key = p384::ecdsa::VerifyingKey::from_sec1_bytes(key).ok()?;
    key.verify_prehash(&D::digest(message), &p384::ecdsa::Signature::from_der(signature).ok()?).ok()
}

fn pss<D: Digest + FixedOutputReset>(key: &[u8], message: &[u8], signature: &[u8]) -> Option<()> {
    rsa_key(key)?.pss_verify::<D>(message, signature).ok()
}

fn pkcs1<D: Digest + AssociatedOid>(key: &[u8], message: &[u8], signature: &[u8]) -> Option<()> {
    rsa_key(key)?.pkcs1v15_verify::<D>(message, signature).ok()
}

fn rsa_key(key: &[u8]) -> Option<rsa::PublicKey> {
    rsa::PublicKey::from_pkcs1_der(key).ok().filter(|key| key.n().bit_width() >= 2048)
}
