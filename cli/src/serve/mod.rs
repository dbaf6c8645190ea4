//! `nsgx serve`: evidence in, a token out. `docs/serve.md` is its manual.

mod connections;
mod issuer;
mod keys;
mod metrics;
mod nonce;
mod policies;
mod routes;
mod token;
mod watched;

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use axum::http::Uri;
use clap::value_parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::Semaphore;

use self::issuer::Issuer;
use self::keys::Keys;
use self::watched::Watched;
use crate::attest::trust::{MOST_DOWNLOADS, Trust};
use crate::message::tell;

/// The C library's took a tenth of a token's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The most seconds that a token or a nonce lasts, and so that a key is needed after its last use.
const MAX_LIFETIME: u64 = 3600;

#[derive(clap::Args)]
pub struct Args {
    /// A folder with a file NAME.toml for each policy
    #[arg(long, value_name = "DIR")]
    policies: PathBuf,
    /// The signing keys, from `nsgx rotate-keys`; replicas share them
    #[arg(long, value_name = "FILE")]
    keys: PathBuf,
    /// Where to listen
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:8439")]
    listen: SocketAddr,
    /// The URL by which enclaves and consumers know this service [default: that of --listen]
    #[arg(long, value_name = "URL", value_parser = issuer_url)]
    issuer: Option<String>,
    /// Serve TLS with this chain in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve without TLS beyond loopback, behind a proxy that adds it
    #[arg(long, conflicts_with = "tls_cert")]
    plain_http: bool,
    /// How long a token is good for
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u64).range(1..=MAX_LIFETIME))]
    token_lifetime: u64,
    /// How long an enclave has to answer a nonce
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u64).range(1..=MAX_LIFETIME))]
    nonce_lifetime: u64,
    /// How long a client has for its handshake, for a request's head, and for its body
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = value_parser!(u64).range(1..=MAX_LIFETIME))]
    client_timeout: u64,
    /// How many clients may be connected at once
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = value_parser!(u32).range(1..=1_000_000))]
    max_connections: u32,
    #[command(flatten)]
    trust: Trust,
}

#[derive(clap::Args)]
pub struct RotateArgs {
    /// The file; it is made if it is missing
    file: PathBuf,
    /// How long the new key is only published, so that replicas and consumers learn of it first
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    after: u32,
}

fn issuer_url(text: &str) -> Result<String, &'static str> {
    let url = text.trim_end_matches('/');
    let is_good = |uri: Uri| {
        matches!(uri.scheme_str(), Some("http" | "https")) && !url.contains(['?', '#', '@'])
    };
    let good = url.parse().is_ok_and(is_good).then(|| url.into());
    good.ok_or("wanted a URL like https://verifier.example")
}

pub fn main(args: Args) -> ExitCode {
    finish(serve(args))
}

pub fn rotate(args: &RotateArgs) -> ExitCode {
    let rotated = keys::rotate(&args.file, now(), args.after.into());
    finish(rotated.map(|what| tell(&what)))
}

fn finish(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    tell(&format!("{error:#}"));
    ExitCode::from(2)
}

/// In seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("AWS-LC aborts rather than fail");
    bytes
}

fn show_time(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
        .to_string()
}

/// A file in UTF-8, or in UTF-16 after its byte order mark.
fn read_text(path: &Path) -> std::io::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&std::fs::read(path)?).0.into_owned())
}

fn serve(args: Args) -> Result<()> {
    let is_local = args.listen.ip().is_loopback();
    ensure!(
        is_local || args.tls_cert.is_some() || args.plain_http,
        "{} is not loopback, and without TLS anybody on the way could replace the published keys. \
         Pass --tls-cert and --tls-key, or --plain-http behind a proxy that adds TLS",
        args.listen
    );
    ensure!(is_local || args.issuer.is_some(), "beyond loopback, name the service with --issuer");

    let tls = args.tls_cert.zip(args.tls_key).map(|(chain, key)| {
        Watched::new("the TLS certificate", vec![chain.clone(), key.clone()], move || {
            connections::tls(&chain, &key)
        })
    });
    let tls = tls.transpose()?.map(Arc::new);
    let keys = Watched::new("the keys", vec![args.keys.clone()], move || Keys::read(&args.keys))?;
    let trust_files = args.trust.files();
    let verifier =
        Watched::new("the certificates and advisories", trust_files.clone(), move || {
            Ok(args.trust.verifier()?)
        })?;
    let verifier = Arc::new(verifier);
    let policies = policies::watch(args.policies, verifier.clone(), trust_files)?;

    let listener = TcpListener::bind(args.listen);
    let listener = listener.with_context(|| format!("cannot listen on {}", args.listen))?;
    let local =
        format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr()?);
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;

    let limits = connections::Limits {
        patience: Duration::from_secs(args.client_timeout),
        connections: args.max_connections,
    };
    let issuer = Arc::new(Issuer {
        url: args.issuer.unwrap_or(local.clone()),
        token_lifetime: args.token_lifetime,
        nonce_lifetime: args.nonce_lifetime,
        patience: limits.patience,
        keys,
        verifier,
        policies,
        metrics: metrics::Metrics::new(),
        places: Arc::new(Semaphore::new(limits.connections as usize)),
        log_has_failed: false.into(),
    });
    let (reloaded, reloaded_tls) = (issuer.clone(), tls.clone());
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(watched::PERIOD);
            let Issuer { keys, verifier, policies, metrics, .. } = &*reloaded;
            let tls = reloaded_tls.as_ref().is_none_or(|tls| tls.refresh());
            let current = [tls, keys.refresh(), verifier.refresh(), policies.refresh()];
            let broken = current.iter().filter(|is| !**is).count() + policies.get().broken();
            metrics.broken_files.set(broken.try_into().unwrap_or(i64::MAX));
        }
    });

    let cores = std::thread::available_parallelism()?.get();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.enable_all().max_blocking_threads(MOST_DOWNLOADS + 2 * cores).build()?;
    let ready = format!("listening on {local} as {}", issuer.url);
    let result = runtime.block_on(connections::serve(listener, tls, limits, issuer, &ready));
    runtime.shutdown_background();
    result
}
