//! What a token says, as an EAT Attestation Result (draft-ietf-rats-ear-04), and its encryption.

use anyhow::{Context, Result};
use aws_lc_rs::agreement::{self, ECDH_P256, PrivateKey, UnparsedPublicKey};
use aws_lc_rs::rand;
use nsgx_attestation::{GuestPolicyFlag, Outcome, Verdict};
use nsgx_token::{Jwe, PublicKey, Request, encode};
use serde_json::{Value, json};

use super::issuer::Issuer;

const PROFILE: &str = "tag:ietf.org,2026:rats/ear#04";

pub fn claims(issuer: &Issuer, request: &Request, verdict: &Verdict, now: u64) -> Result<Value> {
    let claims = verdict.claims.as_ref().context("the verdict has no claims")?;
    let (snp, enclave) = (&claims.snp, claims.enclave.as_ref().context("it has no enclave")?);
    let is_open = |flag| matches!(flag, &GuestPolicyFlag::Debug | &GuestPolicyFlag::MigrationAgent);
    let has_waiver = verdict.checks.iter().any(|check| check.outcome == Outcome::Waived);
    let vm_is_at_risk = has_waiver || snp.guest_policy_flags.iter().any(is_open);
    let status = |is_at_risk| if is_at_risk { "warning" } else { "affirming" };

    let mut monitor = json!({
        "measurement": snp.measurement,
        "id_key_digest": snp.id_key_digest,
        "guest_svn": snp.guest_svn,
        "host_data": snp.host_data,
        "product": snp.product,
        "chip_id": snp.chip_id,
        "cloud_provider": snp.cloud_provider,
        "reported_tcb": snp.reported_tcb,
        "committed_tcb": snp.committed_tcb,
        "launch_tcb": snp.launch_tcb,
    });
    monitor.as_object_mut().context("it is an object")?.retain(|_, value| !value.is_null());
    let mut key = json!(request.key);
    key["alg"] = json!(Jwe::ALGORITHM);
    let mut id = [0; 16];
    rand::fill(&mut id)?;
    Ok(json!({
        "iss": issuer.url,
        "sub": enclave.mrenclave,
        "aud": format!("{}/{}", request.policy, request.consumer),
        "iat": now,
        "exp": now + issuer.token_lifetime,
        "jti": encode(id),
        "eat_profile": PROFILE,
        "eat_nonce": request.nonce,
        "ear_verifier_id": { "developer": "nsgx", "build": env!("CARGO_PKG_VERSION") },
        "ear_status": status(vm_is_at_risk || enclave.debug),
        "submods": {
            "enclave": {
                "ear_status": status(vm_is_at_risk || enclave.debug),
                "ear_appraisal_policy_ids": [request.policy],
                "ear_attester_claims": enclave,
            },
            "monitor": {
                "ear_status": status(vm_is_at_risk),
                "ear_appraisal_policy_ids": [request.policy],
                "ear_attester_claims": monitor,
                "ear_verifier_claims": {
                    "advisories_date": verdict.advisories_date,
                    "waived_advisories": verdict.advisories(Outcome::Waived).collect::<Vec<_>>(),
                },
            },
        },
        "tee-pubkey": key,
    }))
}

/// `None` if the key is no point of P-256.
pub fn encrypt(token: String, to: &PublicKey) -> Option<Jwe> {
    let (ours, mut key) = (PrivateKey::generate(&ECDH_P256).ok()?, [0; 32]);
    let public = PublicKey(ours.compute_public_key().ok()?.as_ref().try_into().ok()?);
    rand::fill(&mut key).ok()?;
    let seal = |shared: &[u8]| Ok(Jwe::seal(public, shared, key, token.into()));
    agreement::agree(&ours, UnparsedPublicKey::new(&ECDH_P256, &to.0), (), seal).ok()
}
