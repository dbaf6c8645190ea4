//! A token from `nsgx serve`, and the key that it names.

use nsgx_token::{Bytes, Challenge, Jwe, NONCE_PATH, PublicKey, Request, TOKEN_PATH};
use p256::ecdh::EphemeralSecret;
use p256::elliptic_curve::Generate;
use serde_json::{Value, json};

use crate::{Result, Server};

/// A bearer token, good for minutes. It has no `Debug`, so that it gets into no log.
pub struct Token {
    jwt: String,
    key: EphemeralSecret,
}

impl Token {
    /// Proves to `issuer` that this enclave meets `policy`, for a token that only `consumer` takes.
    /// `evidence` gets the enclave's evidence for that report data, as `nsgx_evidence::get` does.
    pub fn get(
        issuer: &Server,
        policy: &str,
        consumer: &str,
        evidence: impl FnOnce(&[u8; 64]) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let key = EphemeralSecret::try_generate().map_err(|error| error.to_string())?;
        let point = p256::Sec1Point::from(key.public_key());
        let Challenge { nonce } =
            serde_json::from_value(issuer.ask(NONCE_PATH, None, Some(json!({})))?)?;
        let mut request = Request {
            policy: policy.into(),
            consumer: consumer.into(),
            nonce,
            key: PublicKey(point.as_bytes().try_into()?),
            evidence: Bytes::default(),
        };
        request.evidence = Bytes(evidence(&request.report_data(&issuer.url))?);
        let jwt = open(&key, issuer.ask(TOKEN_PATH, None, Some(json!(request)))?)?;
        Ok(Self { jwt: String::from_utf8(jwt).map_err(|_| "the token is not text")?, key })
    }

    /// The JWT. Show it only to its consumer, and only over TLS that ends inside the enclave.
    pub fn expose(&self) -> &str {
        &self.jwt
    }

    /// Gets a resource, such as `default/key/1`, from Trustee's key broker.
    pub fn trustee_resource(&self, broker: &Server, path: &str) -> Result<Vec<u8>> {
        let path = format!("/kbs/v0/resource/{}", path.trim_start_matches('/'));
        open(&self.key, broker.confidential()?.ask(&path, Some(&self.jwt), None)?)
    }
}

fn open(key: &EphemeralSecret, answer: Value) -> Result<Vec<u8>> {
    let agree = |peer: &PublicKey| {
        let peer = p256::PublicKey::from_sec1_bytes(&peer.0).ok()?;
        Some((*key.diffie_hellman(&peer).raw_secret_bytes()).into())
    };
    let message = serde_json::from_value(answer).ok().and_then(|jwe: Jwe| jwe.open(agree));
    Ok(message.ok_or("the answer is not encrypted to this enclave's key")?)
}
