//! The decision on a request for a token, and its line in the log.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use nsgx_attestation::{Error, ReportData, Verdict, Verifier};
use nsgx_token::{Jwe, Request, encode};
use serde::Serialize;
use tokio::sync::Semaphore;

use super::keys::Keys;
use super::metrics::Metrics;
use super::policies::{NAME_RULE, Policies, is_name};
use super::watched::Watched;
use super::{nonce, now, random, show_time, token};
use crate::message::{plain, tell};

pub const BUSY: &str = "too many requests are waiting";

pub struct Issuer {
    pub url: String,
    pub token_lifetime: u64,
    pub nonce_lifetime: u64,
    /// For a request's body.
    pub patience: Duration,
    pub keys: Watched<Keys>,
    pub verifier: Arc<Watched<Verifier>>,
    pub policies: Watched<Policies>,
    pub metrics: Metrics,
    /// One for each request that waits for its decision, which goes on if the client hangs up.
    pub places: Arc<Semaphore>,
    pub log_has_failed: AtomicBool,
}

/// Why there is no token. A stranger may read this; what a policy wants goes only to the log.
pub struct Denial {
    pub status: StatusCode,
    pub word: &'static str,
    pub message: String,
}

impl Denial {
    pub fn new(status: StatusCode, word: &'static str, message: impl ToString) -> Self {
        Self { status, word, message: plain(&message.to_string()) }
    }

    pub fn unreadable(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "unreadable", message)
    }

    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
    }
}

/// A line of the log. What a refused request claims of itself may be false.
#[derive(Default, Serialize)]
struct Decision {
    time: String,
    peer: String,
    outcome: &'static str,
    /// Only one that exists.
    policy: Option<String>,
    consumer: Option<String>,
    mrenclave: Option<String>,
    monitor: Option<String>,
    chip_id: Option<String>,
    jti: Option<String>,
    reason: Option<String>,
}

impl Decision {
    fn note(&mut self, verdict: &Verdict) {
        let Some(claims) = &verdict.claims else { return };
        self.mrenclave = claims.enclave.as_ref().map(|enclave| enclave.mrenclave.to_string());
        self.monitor = Some(claims.snp.measurement.to_string());
        self.chip_id = claims.snp.chip_id.map(|id| id.to_string());
    }
}

impl Issuer {
    /// Why it can give no token to anybody, if so.
    pub fn trouble(&self) -> Option<&'static str> {
        if self.policies.get().0.values().all(Result::is_err) {
            Some("no policy can be used")
        } else if self.log_has_failed.load(Ordering::Relaxed) {
            Some("the log can't be written")
        } else {
            (self.places.available_permits() == 0).then_some(BUSY)
        }
    }

    /// This may wait for the key server, and for the log's reader.
    pub fn decide(&self, peer: SocketAddr, body: Result<&[u8], Denial>) -> Result<Jwe, Denial> {
        let (start, now) = (Instant::now(), now());
        let mut line =
            Decision { time: show_time(now), peer: peer.to_string(), ..Decision::default() };
        let mut result = body.and_then(|body| self.judge(body, now, &mut line));
        line.outcome = result.as_ref().map_or_else(|denial| denial.word, |_| "issued");
        line.reason = line.reason.or(result.as_ref().err().map(|denial| denial.message.clone()));
        let text = serde_json::to_string(&line).expect("it has only strings") + "\n";
        let written = io::stdout().write_all(text.as_bytes());
        let had_failed = self.log_has_failed.swap(written.is_err(), Ordering::Relaxed);
        if let Err(error) = written {
            if !had_failed {
                tell(&format!(
                    "no token is given while the log can't be written to stdout: {error}"
                ));
            }
            line.outcome = "unavailable";
            result = Err(Denial::unavailable("the decision can't be logged"));
        }
        self.metrics.count(line.policy.unwrap_or_default(), line.outcome, start.elapsed());
        result
    }

    fn judge(&self, body: &[u8], now: u64, line: &mut Decision) -> Result<Jwe, Denial> {
        let request: Request = serde_json::from_slice(body).map_err(|error| {
            // It quotes what it found, which may be long, or a token that was sent here by mistake.
            let error = error.to_string();
            Denial::unreadable(if error.len() < 200 { &error } else { "the JSON is not a request" })
        })?;
        if !is_name(&request.policy) || !is_name(&request.consumer) {
            return Err(Denial::unreadable(format!(
                "a policy's or a consumer's name is {NAME_RULE}"
            )));
        }
        line.consumer = Some(request.consumer.clone());
        let policies = self.policies.get();
        let policy = policies.0.get(&request.policy).ok_or_else(|| {
            let message = format!("there is no policy {}", request.policy);
            Denial::new(StatusCode::NOT_FOUND, "unknown-policy", message)
        })?;
        line.policy = Some(request.policy.clone());
        let keys = self.keys.get();
        nonce::check(&keys, now, &request.nonce.0)
            .map_err(|why| Denial::new(StatusCode::FORBIDDEN, "bad-nonce", why))?;

        let verdict = policy.clone().map_err(Error::Policy).and_then(|mut policy| {
            policy.report_data = Some(ReportData::new(&request.report_data(&self.url))?);
            self.verifier.get().verify_raw(&request.evidence.0, &policy)
        });
        let verdict = verdict.map_err(|error| self.deny(&error, line))?;
        line.note(&verdict);
        let id = encode(random::<16>());
        let claims =
            token::claims(self, &request, &verdict, &id, now).map_err(Denial::unavailable)?;
        let token = keys.signer(now).sign(&claims).map_err(Denial::unavailable)?;
        let answer = token::encrypt(token, &request.key);
        let answer = answer.ok_or_else(|| Denial::unreadable("the key is no point of P-256"))?;
        line.jti = Some(id);
        Ok(answer)
    }

    fn deny(&self, error: &Error, line: &mut Decision) -> Denial {
        line.reason = Some(error.to_string());
        match error {
            Error::Refused(verdict) => {
                line.note(verdict);
                let names: Vec<_> = verdict.failures().map(|check| check.name).collect();
                let mut message = format!("the evidence fails {}", names.join(", "));
                if names.contains(&"report-data") {
                    message +=
                        &format!("; it must be made for this request, and the issuer {}", self.url);
                }
                Denial::new(StatusCode::FORBIDDEN, "refused", message)
            }
            Error::Input(message) => Denial::unreadable(message),
            Error::Policy(_) => {
                Denial::unavailable("the policy is broken; the service's log says how")
            }
            _ => Denial::unavailable(
                "a certificate or a revocation list can't be had; the service's log says which",
            ),
        }
    }
}
