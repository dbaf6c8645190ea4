//! Takes clients, and limits what each can hold on to.

use std::net::SocketAddr;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::issuer::Issuer;
use super::watched::Watched;
use super::{read_text, routes};
use crate::message::tell;

const MAX_HEAD: usize = 16 << 10;
/// This ends a client that reads no answer, and lets a load balancer spread the others anew.
const MAX_AGE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub struct Limits {
    pub patience: Duration,
    pub connections: u32,
}

pub fn tls(chain: &Path, key: &Path) -> Result<ServerConfig> {
    let read =
        |path: &Path| read_text(path).with_context(|| format!("cannot read {}", path.display()));
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read(chain)?.as_bytes()).collect();
    let certificates = certificates.ok().filter(|found| !found.is_empty());
    let certificates = certificates
        .with_context(|| format!("{} has no whole certificate in PEM", chain.display()))?;
    // The parser's own message could quote the key.
    let secret = PrivateKeyDer::from_pem_slice(read(key)?.as_bytes()).ok();
    let secret = secret.with_context(|| {
        format!("{} has no private key in PEM without a passphrase", key.display())
    })?;
    ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, secret)
        .with_context(|| format!("{} is not the key of {}", key.display(), chain.display()))
}

/// Says `ready`, and serves until SIGTERM or SIGINT. Requests that have begun are then answered.
pub async fn serve(
    listener: std::net::TcpListener,
    tls: Option<Arc<Watched<ServerConfig>>>,
    limits: Limits,
    issuer: Arc<Issuer>,
    ready: &str,
) -> Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Operators send it to have files read again, which happens anyway.
    let _hangup = signal(SignalKind::hangup())?;
    let seats = Arc::new(Semaphore::new(limits.connections as usize));
    let (router, stop) = (routes::router(issuer.clone()), watch::Sender::new(()));
    tell(ready);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        };
        let Ok((socket, peer)) = accepted else {
            // Most likely it is out of descriptors, until a client leaves.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let Ok(seat) = seats.clone().try_acquire_owned() else {
            issuer.metrics.dropped.inc();
            continue;
        };
        let client = Client { peer, router: router.clone(), limits, stop: stop.subscribe() };
        let (tls, open) = (tls.as_ref().map(|tls| tls.get()), issuer.metrics.connections.clone());
        tokio::spawn(async move {
            open.inc();
            let _ = socket.set_nodelay(true);
            match tls.map(TlsAcceptor::from) {
                Some(tls) => {
                    if let Ok(Ok(stream)) = timeout(limits.patience, tls.accept(socket)).await {
                        client.serve(stream).await;
                    }
                }
                None => client.serve(socket).await,
            }
            drop(seat);
            open.dec();
        });
    }
    drop((listener, stop));
    let _ = timeout(limits.patience, seats.acquire_many(limits.connections)).await;
    Ok(())
}

struct Client {
    peer: SocketAddr,
    router: Router,
    limits: Limits,
    stop: watch::Receiver<()>,
}

impl Client {
    async fn serve(mut self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let routes = TowerToHyperService::new(self.router);
        let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(self.peer);
            routes.call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(self.limits.patience)
            .max_buf_size(MAX_HEAD);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            _ = &mut connection => return,
            _ = self.stop.changed() => {}
            () = sleep(MAX_AGE) => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ = timeout(self.limits.patience, connection).await;
    }
}
