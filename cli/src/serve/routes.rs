//! The paths that the service answers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use nsgx_token::{Bytes, Challenge, Failure, Jwe, NONCE_PATH, TOKEN_PATH};
use serde_json::{Value, json};

use super::issuer::{BUSY, Denial, Issuer};
use super::{nonce, now};

/// The largest evidence takes a third of it.
const MAX_BODY: usize = 32 << 10;
const KEYS_PATH: &str = "/.well-known/jwks.json";

type Shared = State<Arc<Issuer>>;

/// Each request needs its peer's address as an extension.
pub fn router(issuer: Arc<Issuer>) -> Router {
    Router::new()
        .route(NONCE_PATH, post(challenge))
        .route(TOKEN_PATH, post(token))
        .route("/.well-known/openid-configuration", get(discovery))
        .route(KEYS_PATH, get(keys))
        .route("/healthz", get(health))
        .route("/metrics", get(metrics))
        .with_state(issuer)
}

impl IntoResponse for Denial {
    fn into_response(self) -> Response {
        let failure = Failure { error: self.word.into(), message: self.message };
        (self.status, Json(failure)).into_response()
    }
}

async fn challenge(State(issuer): Shared) -> Json<Challenge> {
    issuer.metrics.nonces.inc();
    Json(Challenge { nonce: Bytes(nonce::new(&issuer.keys.get(), now(), issuer.nonce_lifetime)) })
}

async fn token(
    State(issuer): Shared,
    Extension(peer): Extension<SocketAddr>,
    body: Body,
) -> Result<Json<Jwe>, Denial> {
    let too_large = || {
        let message = format!("a request must be whole, and have at most {MAX_BODY} bytes");
        Denial::new(StatusCode::PAYLOAD_TOO_LARGE, "too-large", message)
    };
    let too_slow = |_| {
        let message = format!("the request's body took more than {:?}", issuer.patience);
        Err(Denial::new(StatusCode::REQUEST_TIMEOUT, "too-slow", message))
    };
    let body = if body.size_hint().lower() > MAX_BODY as u64 {
        Err(too_large())
    } else {
        let read = tokio::time::timeout(issuer.patience, to_bytes(body, MAX_BODY)).await;
        read.map_or_else(too_slow, |body| body.map_err(|_| too_large()))
    };
    let place = issuer.places.clone().try_acquire_owned().map_err(|_| {
        issuer.metrics.count(String::new(), "unavailable", Duration::ZERO);
        Denial::unavailable(BUSY)
    })?;
    let decide = move || {
        let _place = place;
        match body {
            Ok(body) => issuer.decide(peer, Ok(&body)),
            Err(denial) => issuer.decide(peer, Err(denial)),
        }
    };
    tokio::task::spawn_blocking(decide).await.map_err(Denial::unavailable)?.map(Json)
}

async fn discovery(State(issuer): Shared) -> Json<Value> {
    Json(json!({
        "issuer": issuer.url,
        "jwks_uri": format!("{}{KEYS_PATH}", issuer.url),
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["ES256"],
        "claims_supported": ["iss", "sub", "aud", "iat", "exp", "jti", "ear_status", "submods", "tee-pubkey"],
    }))
}

async fn keys(State(issuer): Shared) -> impl IntoResponse {
    // Half of the time for which a new key waits by default.
    ([(CACHE_CONTROL, "max-age=300")], Json(issuer.keys.get().published()))
}

async fn health(State(issuer): Shared) -> (StatusCode, String) {
    match issuer.trouble() {
        None => (StatusCode::OK, "ok\n".into()),
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    }
}

async fn metrics(State(issuer): Shared) -> impl IntoResponse {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(CONTENT_TYPE, kind)], issuer.metrics.text())
}
