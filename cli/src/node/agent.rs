//! Follows the node's pods, and gives the driver their limits. Those stay if the agent ends.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::http::{StatusCode, header};
use axum::routing::get;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;

use super::api::{Api, Change};
use super::pods::Pod;
use super::{cgroups, metrics};
use crate::message::tell;

const CGROUPS: &str = "/sys/fs/cgroup";
/// How often it looks for the cgroup of a pod that is starting.
const SOON: Duration = Duration::from_millis(250);
/// And for anything else that it has missed.
const NOW_AND_THEN: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// By their UIDs. `None` until the API server has answered.
type Pods = Arc<Mutex<Option<BTreeMap<String, Pod>>>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub async fn run(node: String, listen: SocketAddr) -> Result<()> {
    cgroups::read()?;
    let (api, capacity, pods) = (Api::new(node)?, metrics::capacity()?, Pods::default());
    let listener =
        TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    tokio::spawn(serve(listener, capacity, pods.clone()));
    // A lower limit waits for evictions, so it has a thread.
    let ((changed, changes), enforced) = (mpsc::sync_channel(1), pods.clone());
    thread::spawn(move || enforce(&enforced, &changes));
    let mut pause = SOON;
    loop {
        pause = match follow(&api, capacity, &pods, &changed).await {
            Ok(()) => SOON,
            Err(error) => {
                tell(&format!("warning: {error:#}"));
                LONGEST_PAUSE.min(2 * pause)
            }
        };
        tokio::time::sleep(pause).await;
    }
}

/// For the length of one watch.
async fn follow(
    api: &Api,
    capacity: u64,
    pods: &Pods,
    changed: &mpsc::SyncSender<()>,
) -> Result<()> {
    let (all, mut watch) = api.pods().await.context("cannot list the node's pods")?;
    *lock(pods) = Some(all.into_iter().map(|pod| (pod.metadata.uid.clone(), pod)).collect());
    // Each time: a kubelet that registers anew zeroes it.
    if let Err(error) = api.announce(capacity).await {
        tell(&format!("warning: {error:#}"));
    }
    loop {
        let _ = changed.try_send(());
        let change = watch.next().await.context("cannot watch the node's pods")?;
        let mut pods = lock(pods);
        let pods = pods.get_or_insert_default();
        match change {
            Some(Change::Added(pod) | Change::Modified(pod)) => {
                pods.insert(pod.metadata.uid.clone(), pod)
            }
            Some(Change::Deleted(pod)) => pods.remove(&pod.metadata.uid),
            Some(Change::Error(status)) => anyhow::bail!("the watch ended: {}", status["message"]),
            None => return Ok(()),
        };
    }
}

fn enforce(pods: &Pods, changes: &mpsc::Receiver<()>) {
    let mut pause = NOW_AND_THEN;
    while changes.recv_timeout(pause) != Err(mpsc::RecvTimeoutError::Disconnected) {
        let (wanted, is_awaited) =
            cgroups::wanted(CGROUPS.as_ref(), lock(pods).iter().flat_map(BTreeMap::values));
        pause = if is_awaited { SOON } else { NOW_AND_THEN };
        let limited = cgroups::read().into_iter().flatten().filter(|group| group.limit.is_some());
        // Neither a pod's limit nor a container's can change.
        let limited: Vec<PathBuf> = limited.map(|group| group.path).collect();
        for (path, bytes) in wanted.iter().filter(|(path, _)| !limited.contains(path)) {
            match fs::write(cgroups::TABLE, format!("reserve {bytes} {}", path.display())) {
                Ok(()) => tell(&format!("{} may have {bytes} bytes of EPC", path.display())),
                Err(error) => tell(&format!("warning: cannot limit {}: {error}", path.display())),
            }
        }
    }
}

async fn serve(listener: TcpListener, capacity: u64, pods: Pods) {
    let known = pods.clone();
    let health = async move || {
        if lock(&known).is_some() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    let metrics = async move || {
        let groups = cgroups::read()
            .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")))?;
        let text = metrics::text(
            capacity,
            &groups,
            &Vec::from_iter(lock(&pods).iter().flat_map(BTreeMap::values)),
        );
        let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        Ok::<_, (StatusCode, String)>(([(header::CONTENT_TYPE, kind)], text))
    };
    let routes = axum::Router::new().route("/healthz", get(health)).route("/metrics", get(metrics));
    let places = Arc::new(tokio::sync::Semaphore::new(64));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else { continue };
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(Duration::from_secs(10))
            .keep_alive(false);
        let connection =
            http.serve_connection(TokioIo::new(client), TowerToHyperService::new(routes.clone()));
        tokio::spawn(async move { (tokio::time::timeout(LONGEST_PAUSE, connection).await, place) });
    }
}
