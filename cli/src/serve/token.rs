//! What a token says, as an EAT Attestation Result (draft-ietf-rats-ear-04), and its encryption.

use anyhow::{Context, Result};
use aws_lc_rs::agreement::{self, ECDH_P256, PrivateKey, UnparsedPublicKey};
use nsgx_attestation::{EnclaveClaims, GuestPolicyFlag, Hex, Outcome, Product, Tcb, Verdict};
use nsgx_token::{Bytes, Jwe, PublicKey, Request};
use serde::Serialize;

use super::issuer::Issuer;
use super::random;

#[derive(Serialize)]
struct Ear<'a> {
    iss: &'a str,
    sub: Hex<32>,
    aud: String,
    iat: u64,
    exp: u64,
    jti: &'a str,
    eat_profile: &'static str,
    eat_nonce: &'a Bytes,
    ear_verifier_id: VerifierId,
    ear_status: &'static str,
    submods: Parts<'a>,
    #[serde(rename = "tee-pubkey")]
    key: Key<'a>,
}

#[derive(Serialize)]
struct VerifierId {
    developer: &'static str,
    build: &'static str,
}

#[derive(Serialize)]
struct Parts<'a> {
    enclave: Appraisal<'a, &'a EnclaveClaims>,
    monitor: Appraisal<'a, Monitor<'a>>,
}

#[derive(Serialize)]
struct Appraisal<'a, T> {
    ear_status: &'static str,
    ear_appraisal_policy_ids: [&'a str; 1],
    ear_attester_claims: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    ear_verifier_claims: Option<Advisories<'a>>,
}

#[derive(Serialize)]
struct Monitor<'a> {
    measurement: Hex<48>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id_key_digest: Option<Hex<48>>,
    guest_svn: u32,
    host_data: Hex<32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    product: Option<Product>,
    #[serde(skip_serializing_if = "Option::is_none")]
    chip_id: Option<Hex<64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cloud_provider: Option<&'a str>,
    reported_tcb: Tcb,
    committed_tcb: Tcb,
    launch_tcb: Tcb,
}

#[derive(Serialize)]
struct Advisories<'a> {
    advisories_date: &'a str,
    waived_advisories: Vec<&'a str>,
}

#[derive(Serialize)]
struct Key<'a> {
    alg: &'static str,
    #[serde(flatten)]
    point: &'a PublicKey,
}

/// As JSON. `id` must be unique.
pub fn claims(
    issuer: &Issuer,
    request: &Request,
    verdict: &Verdict,
    id: &str,
    now: u64,
) -> Result<Vec<u8>> {
    let claims = verdict.claims.as_ref().context("the verdict has no claims")?;
    let (snp, enclave) = (&claims.snp, claims.enclave.as_ref().context("it has no enclave")?);
    let is_open = |flag| matches!(flag, &GuestPolicyFlag::Debug | &GuestPolicyFlag::MigrationAgent);
    let has_waiver = verdict.checks.iter().any(|check| check.outcome == Outcome::Waived);
    let vm_is_at_risk = has_waiver || snp.guest_policy_flags.iter().any(is_open);
    let status = |is_at_risk| if is_at_risk { "warning" } else { "affirming" };
    let ear_status = status(vm_is_at_risk || enclave.debug);

    let monitor = Appraisal {
        ear_status: status(vm_is_at_risk),
        ear_appraisal_policy_ids: [&request.policy],
        ear_attester_claims: Monitor {
            measurement: snp.measurement,
            id_key_digest: snp.id_key_digest,
            guest_svn: snp.guest_svn,
            host_data: snp.host_data,
            product: snp.product,
            chip_id: snp.chip_id,
            cloud_provider: snp.cloud_provider.as_deref(),
            reported_tcb: snp.reported_tcb,
            committed_tcb: snp.committed_tcb,
            launch_tcb: snp.launch_tcb,
        },
        ear_verifier_claims: Some(Advisories {
            advisories_date: &verdict.advisories_date,
            waived_advisories: verdict.advisories(Outcome::Waived).collect(),
        }),
    };
    Ok(serde_json::to_vec(&Ear {
        iss: &issuer.url,
        sub: enclave.mrenclave,
        aud: format!("{}/{}", request.policy, request.consumer),
        iat: now,
        exp: now + issuer.token_lifetime,
        jti: id,
        eat_profile: "tag:ietf.org,2026:rats/ear#04",
        eat_nonce: &request.nonce,
        ear_verifier_id: VerifierId { developer: "nsgx", build: env!("CARGO_PKG_VERSION") },
        ear_status,
        submods: Parts {
            enclave: Appraisal {
                ear_status,
                ear_appraisal_policy_ids: [&request.policy],
                ear_attester_claims: enclave,
                ear_verifier_claims: None,
            },
            monitor,
        },
        key: Key { alg: Jwe::ALGORITHM, point: &request.key },
    })?)
}

/// `None` if the key is no point of P-256.
pub fn encrypt(token: String, to: &PublicKey) -> Option<Jwe> {
    let ours = PrivateKey::generate(&ECDH_P256).ok()?;
    let public = PublicKey(ours.compute_public_key().ok()?.as_ref().try_into().ok()?);
    let seal = |shared: &[u8]| Ok(Jwe::seal(public, shared, random(), token.into()));
    agreement::agree(&ours, UnparsedPublicKey::new(&ECDH_P256, &to.0), (), seal).ok()
}
