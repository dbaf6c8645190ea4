//! The little that the agent asks of Kubernetes' API, as the pod's service account.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::{Certificate, Client, Method, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::pods::{EPC, Pod};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The server ends a watch after this long, so a silence that is longer is a dead connection.
const WATCH_SECONDS: u64 = 300;
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Api {
    client: Client,
    server: String,
    node: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListMetadata {
    resource_version: String,
}

#[derive(Deserialize)]
struct PodList {
    metadata: ListMetadata,
    items: Vec<Pod>,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
pub enum Change {
    Added(Pod),
    Modified(Pod),
    Deleted(Pod),
    /// As when the version is too old.
    Error(Value),
}

/// The changes to the node's pods.
pub struct Watch(Response, Vec<u8>);

impl Api {
    pub fn new(node: String) -> Result<Self> {
        let variable = |name| {
            std::env::var(name).with_context(|| format!("{name} is not set; this runs in a pod"))
        };
        let (host, port) =
            (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let roots =
            fs::read(format!("{ACCOUNT}/ca.crt")).context("the pod has no service account")?;
        let client =
            Client::builder().tls_certs_only(Certificate::from_pem_bundle(&roots)?).no_proxy();
        Ok(Self {
            client: client.connect_timeout(PATIENCE).build()?,
            server: format!("https://{host}:{port}"),
            node,
        })
    }

    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        // The kubelet replaces it before it lapses.
        let token = fs::read_to_string(format!("{ACCOUNT}/token"))?;
        let request = self.client.request(method, format!("{}/api/v1/{path}", self.server));
        Ok(request.bearer_auth(token.trim()).timeout(PATIENCE))
    }

    async fn send(request: RequestBuilder) -> Result<Response> {
        let response = request.send().await?;
        if let Err(error) = response.error_for_status_ref() {
            let status: Value = response.json().await.unwrap_or_default();
            bail!("{error}: {}", status["message"].as_str().unwrap_or_default());
        }
        Ok(response)
    }

    /// The kubelet copies it to what is allocatable.
    pub async fn announce(&self, bytes: u64) -> Result<()> {
        let request = self.request(Method::PATCH, &format!("nodes/{}/status", self.node))?;
        let patch = json!({"status": {"capacity": {EPC: bytes.to_string()}}});
        let request =
            request.header("content-type", "application/merge-patch+json").body(patch.to_string());
        Self::send(request).await.map(drop).context("cannot announce the node's EPC")
    }

    /// The node's pods, and what becomes of them.
    pub async fn pods(&self) -> Result<(Vec<Pod>, Watch)> {
        let ours = [("fieldSelector", format!("spec.nodeName={}", self.node))];
        let pods = || Ok::<_, anyhow::Error>(self.request(Method::GET, "pods")?.query(&ours));
        // Version 0 is served from the server's cache.
        let list: PodList =
            Self::send(pods()?.query(&[("resourceVersion", "0")])).await?.json().await?;
        let (version, seconds) = (&*list.metadata.resource_version, &*WATCH_SECONDS.to_string());
        let watch = pods()?.query(&[
            ("watch", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", seconds),
        ]);
        let watch =
            Self::send(watch.timeout(Duration::from_secs(WATCH_SECONDS) + PATIENCE)).await?;
        Ok((list.items, Watch(watch, Vec::new())))
    }
}

impl Watch {
    /// `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Change>> {
        loop {
            if let Some(end) = self.1.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(serde_json::from_slice(self.1.drain(..=end).as_slice())?));
            }
            let Some(chunk) = self.0.chunk().await? else { return Ok(None) };
            self.1.extend(chunk);
        }
    }
}
