//! Nearly all of a verification's time is P-384. AWS-LC's is as fast as any, and picks its code
//! for whichever CPU it runs on.

use aws_lc_rs::signature::{
    ECDSA_P384_SHA384_ASN1, ECDSA_P384_SHA384_FIXED, RSA_PKCS1_2048_8192_SHA256,
    RSA_PSS_2048_8192_SHA384, RsaPublicKeyComponents, UnparsedPublicKey,
};

/// ECDSA with SHA-384. `point` is 4, X and Y; the signature is R and S, big-endian.
pub(crate) fn p384(point: &[u8], message: &[u8], signature: &[u8]) -> bool {
    UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, point).verify(message, signature).is_ok()
}

/// The same with the signature in DER.
pub(crate) fn p384_der(point: &[u8], message: &[u8], signature: &[u8]) -> bool {
    UnparsedPublicKey::new(&ECDSA_P384_SHA384_ASN1, point).verify(message, signature).is_ok()
}

/// RSASSA-PSS with SHA-384 and 48 bytes of salt. `key` is a DER RSAPublicKey.
pub(crate) fn rsa_pss(key: &[u8], message: &[u8], signature: &[u8]) -> bool {
    UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA384, key).verify(message, signature).is_ok()
}

/// RSASSA-PKCS1-v1_5 with SHA-256 and the exponent 3, as in a SIGSTRUCT. Numbers are big-endian.
pub(crate) fn rsa_pkcs1(modulus: &[u8], message: &[u8], signature: &[u8]) -> bool {
    let key = RsaPublicKeyComponents { n: modulus, e: &[3] };
    key.verify(&RSA_PKCS1_2048_8192_SHA256, message, signature).is_ok()
}
