//! What `nsgx serve` and an enclave say to each other. `docs/serve.md` specifies it.

#![warn(missing_docs)]

mod jwe;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha512};

pub use jwe::Jwe;

/// A POST gives a [`Challenge`].
pub const NONCE_PATH: &str = "/v1/nonce";
/// A POST of a [`Request`] gives a [`Jwe`] of the token.
pub const TOKEN_PATH: &str = "/v1/token";

const LABEL: &str = "nsgx token request v1";

/// Bytes that JSON has as base64url without padding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Bytes(pub Vec<u8>);

impl TryFrom<String> for Bytes {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let wrong = |error| format!("wanted base64url without padding ({error})");
        URL_SAFE_NO_PAD.decode(text).map(Self).map_err(wrong)
    }
}

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        encode(bytes.0)
    }
}

/// As base64url without padding.
pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// A P-256 public key. JSON has it as a JWK.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Jwk", into = "Jwk")]
pub struct PublicKey(
    /// 4, X and Y.
    pub [u8; 65],
);

/// In the order of a thumbprint's members (RFC 7638).
#[derive(Serialize, Deserialize)]
struct Jwk {
    crv: String,
    kty: String,
    x: Bytes,
    y: Bytes,
}

impl TryFrom<Jwk> for PublicKey {
    type Error = &'static str;

    fn try_from(Jwk { crv, kty, x, y }: Jwk) -> Result<Self, Self::Error> {
        let point = [&[4], &x.0[..], &y.0].concat().try_into().ok();
        let point = point.filter(|_| crv == "P-256" && kty == "EC" && x.0.len() == 32);
        point.map(Self).ok_or("wanted the JWK of a P-256 key")
    }
}

impl From<PublicKey> for Jwk {
    fn from(PublicKey(point): PublicKey) -> Self {
        let (x, y) = (Bytes(point[1..33].into()), Bytes(point[33..].into()));
        Self { crv: "P-256".into(), kty: "EC".into(), x, y }
    }
}

/// What makes evidence fresh.
#[derive(Serialize, Deserialize)]
pub struct Challenge {
    /// Only the issuer can read it.
    pub nonce: Bytes,
}

/// An enclave's request for a token.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    /// The name of the policy that the evidence is to meet.
    pub policy: String,
    /// The name of the one party to whom the enclave will show the token.
    pub consumer: String,
    /// The [`Challenge`]'s.
    pub nonce: Bytes,
    /// The enclave's, to which the token is encrypted.
    pub key: PublicKey,
    /// For [`Self::report_data`].
    pub evidence: Bytes,
}

impl Request {
    /// Binds all the other fields, and the issuer's URL.
    pub fn report_data(&self, issuer: &str) -> [u8; 64] {
        let names = [LABEL, issuer, &self.policy, &self.consumer].map(str::as_bytes);
        let parts = names.into_iter().chain([&self.nonce.0[..], &self.key.0]);
        let add = |hash: Sha512, part: &[u8]| {
            hash.chain_update((part.len() as u64).to_be_bytes()).chain_update(part)
        };
        parts.fold(Sha512::new(), add).finalize().into()
    }
}

/// The body of an answer that is not 200.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    /// A word that is stable.
    pub error: String,
    /// For people.
    pub message: String,
}
