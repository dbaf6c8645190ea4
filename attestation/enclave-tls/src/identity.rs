//! The enclave's TLS key, and the certificate that binds evidence to it.

use std::sync::Arc;

use p256::ecdsa::signature::Signer as _;
use p256::ecdsa::{Signature, SigningKey};
use p256::elliptic_curve::Generate;
use rcgen::{CertificateParams, CustomExtension, DnType, PublicKeyData};
use rustls::sign::{self, CertifiedKey, SingleCertAndKey};
use rustls::{SignatureAlgorithm, SignatureScheme};
use sha2::{Digest, Sha256};

use crate::Result;

/// The extension in which RA-TLS certificates carry a quote.
const QUOTE: [u64; 6] = [1, 2, 840, 113741, 1337, 6];
const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP256_SHA256;

/// Makes a key and its certificate. `evidence` gets the enclave's evidence for that report data.
pub fn credentials(
    evidence: impl FnOnce(&[u8; 64]) -> Result<Vec<u8>>,
) -> Result<Arc<SingleCertAndKey>> {
    let secret = SigningKey::try_generate().map_err(|error| error.to_string())?;
    let public = secret.verifying_key().to_sec1_point(false).as_bytes().to_vec();
    let key = Key { secret, public };

    let mut report_data = [0; 64];
    report_data[..32].copy_from_slice(&Sha256::digest(key.subject_public_key_info()));
    let evidence = evidence(&report_data)?;

    let mut certificate = CertificateParams::default();
    certificate.serial_number = Some(1.into());
    certificate.distinguished_name.push(DnType::CommonName, "ra-tls enclave");
    certificate.custom_extensions.push(CustomExtension::from_oid_content(&QUOTE, evidence));
    let chain = vec![certificate.self_signed(&key)?.into()];
    Ok(Arc::new(CertifiedKey::new(chain, Arc::new(key)).into()))
}

/// It signs the certificate for rcgen, and handshakes for rustls.
#[derive(Clone, Debug)]
struct Key {
    secret: SigningKey,
    public: Vec<u8>,
}

impl Key {
    fn signature(&self, message: &[u8]) -> Vec<u8> {
        let signature: Signature = self.secret.sign(message);
        signature.to_der().as_bytes().to_vec()
    }
}

impl PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        &self.public
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for Key {
    fn sign(&self, message: &[u8]) -> std::result::Result<Vec<u8>, rcgen::Error> {
        Ok(self.signature(message))
    }
}

impl sign::SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn sign::Signer>> {
        offered.contains(&SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl sign::Signer for Key {
    fn sign(&self, message: &[u8]) -> std::result::Result<Vec<u8>, rustls::Error> {
        Ok(self.signature(message))
    }

    fn scheme(&self) -> SignatureScheme {
        SCHEME
    }
}
