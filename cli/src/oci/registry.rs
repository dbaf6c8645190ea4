//! Pulls from a registry, with Docker's credentials. A download goes on where it was cut off.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use docker_credential::{CredentialRetrievalError as NoCredential, DockerCredential};
use futures_util::StreamExt;
use oci_client::client::{BlobResponse, ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError as Error;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation, manifest};
use tokio::runtime::Runtime;

use super::Source;
use super::cache::Cache;
use super::digest::Digest;
use super::layer::Budget;
use super::manifest::{Blob, Document, MAX_JSON};
use super::progress::Progress;
use crate::message::tell;

const MANIFESTS: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];
const PATIENCE: Duration = Duration::from_secs(60);
/// How many tries in a row may bring nothing.
const TRIES: u32 = 4;
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

pub struct Registry<'a> {
    image: Reference,
    cache: &'a Cache,
    runtime: Runtime,
    client: Client,
    auth: RegistryAuth,
}

pub fn parse(name: &OsStr) -> Result<Reference> {
    let text = name.to_string_lossy();
    let parsed = text.strip_prefix("docker://").unwrap_or(&text).parse();
    parsed.context("there is no such file, and it is no reference such as registry.example/app:1")
}

fn is_loopback(registry: &str) -> bool {
    let host =
        registry.rsplit_once(':').map_or(registry, |(host, _)| host).trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn credentials(image: &Reference) -> Result<RegistryAuth> {
    let server = if image.registry() == "docker.io" { DOCKER_HUB } else { image.registry() };
    let folder = std::env::var_os("DOCKER_CONFIG").filter(|it| !it.is_empty()).map(Into::into);
    let Some(folder) = folder.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
        return Ok(RegistryAuth::Anonymous);
    };
    let path = folder.join("config.json");
    let unusable = || format!("cannot use the credentials in {}", path.display());
    let file = match std::fs::read(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            return Ok(RegistryAuth::Anonymous);
        }
        file => file.with_context(unusable)?,
    };
    // In UTF-8, whatever an editor has saved it in.
    let (text, ..) = encoding_rs::UTF_8.decode(&file);
    if text.trim().is_empty() {
        return Ok(RegistryAuth::Anonymous);
    }
    serde_json::from_str::<serde::de::IgnoredAny>(&text).with_context(unusable)?;
    match docker_credential::get_credential_from_reader(text.as_bytes(), server) {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok(RegistryAuth::Basic(user, password))
        }
        // Azure's registry, which gives these out, takes one as the password of this user.
        Ok(DockerCredential::IdentityToken(token)) => {
            Ok(RegistryAuth::Basic("00000000-0000-0000-0000-000000000000".into(), token))
        }
        // A helper fails for a registry that it does not know, and the image may be public.
        Err(NoCredential::NoCredentialConfigured | NoCredential::HelperFailure { .. }) => {
            Ok(RegistryAuth::Anonymous)
        }
        Err(error) => Err(error).with_context(unusable),
    }
}

impl<'a> Registry<'a> {
    pub fn connect(image: Reference, cache: &'a Cache) -> Result<Self> {
        let auth = credentials(&image)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let registry = image.resolve_registry().to_owned();
        let greet = |protocol| {
            let (read_timeout, connect_timeout) = (Some(PATIENCE), Some(PATIENCE));
            let client = Client::try_from(ClientConfig {
                protocol,
                read_timeout,
                connect_timeout,
                ..Default::default()
            })?;
            runtime.block_on(client.auth(&image, &auth, RegistryOperation::Pull)).map(|_| client)
        };
        // As with Docker, one on this machine need not have TLS.
        let client = match greet(ClientProtocol::Https) {
            Err(Error::RequestError(_)) if is_loopback(&registry) => {
                greet(ClientProtocol::HttpsExcept(vec![registry]))
            }
            client => client,
        };
        Ok(Self {
            client: client.map_err(|error| explain(error, &image))?,
            image,
            cache,
            runtime,
            auth,
        })
    }

    fn manifest(&self, image: &Reference) -> Result<Vec<u8>> {
        let pulled =
            self.runtime.block_on(self.client.pull_manifest_raw(image, &self.auth, &MANIFESTS));
        Ok(pulled.map_err(|error| explain(error, image))?.0.into())
    }

    /// Appends what the file lacks of a blob.
    async fn fetch(
        &self,
        digest: Digest,
        size: u64,
        mut file: &File,
        progress: Option<&Progress>,
    ) -> Result<()> {
        let (mut have, name) = (file.metadata()?.len(), digest.to_string());
        let response = match have {
            0 => self
                .client
                .pull_blob_stream(&self.image, name.as_str())
                .await
                .map(BlobResponse::Full),
            _ => self.client.pull_blob_stream_partial(&self.image, name.as_str(), have, None).await,
        };
        let mut chunks = match response.map_err(|error| explain(error, &self.image))? {
            BlobResponse::Partial(chunks) => chunks,
            BlobResponse::Full(chunks) => {
                have = 0;
                file.set_len(0).and_then(|()| file.rewind()).map(|()| chunks)?
            }
        };
        while have < size {
            progress.inspect(|progress| progress.show("pulling", have));
            let chunk = chunks.next().await.context("the registry sent too little")??;
            file.write_all(&chunk).context("cannot write to the cache")?;
            have += chunk.len() as u64;
        }
        Ok(())
    }

    /// The caller checks the digest.
    fn download(
        &self,
        digest: Digest,
        size: u64,
        mut file: File,
        progress: Option<&Progress>,
    ) -> Result<File> {
        let (mut failures, mut most) = (0, file.metadata()?.len());
        while most < size
            && let Err(error) = self.runtime.block_on(self.fetch(digest, size, &file, progress))
        {
            let have = file.metadata()?.len();
            (failures, most) = if have > most { (0, have) } else { (failures + 1, most) };
            if failures == TRIES {
                bail!(error);
            }
            tell(&format!("warning: trying again after this: {error:#}"));
            std::thread::sleep(Duration::from_millis(250 << failures));
        }
        Ok(file.rewind().map(|()| file)?)
    }
}

fn explain(error: Error, image: &Reference) -> anyhow::Error {
    let registry = image.registry();
    match error {
        Error::UnauthorizedError { .. } | Error::AuthenticationFailure(_) => {
            anyhow!("{registry} refused access; check the name, and run `docker login {registry}`")
        }
        Error::RegistryError { envelope, .. } => {
            anyhow!("{registry} answered: {:.500}", envelope.to_string())
        }
        Error::ServerError { code, message, .. } => {
            anyhow!("{registry} answered {code}: {message:.200}")
        }
        error => error.into(),
    }
}

impl Source for Registry<'_> {
    fn describe(&self) -> Result<(Vec<u8>, Vec<Blob>)> {
        let top = self.manifest(&self.image)?;
        if let Some(pinned) = self.image.digest() {
            Digest::try_from(pinned.to_owned())?.check(Digest::of(&top))?;
        }
        Document::parse(&top)?.resolve(|wanted, is_manifest| {
            if is_manifest {
                return self.manifest(&self.image.clone_with_digest(wanted.digest.to_string()));
            }
            let (file, mut bytes) = (
                self.download(wanted.digest, wanted.size, self.cache.nameless()?, None)?,
                Vec::new(),
            );
            file.take(MAX_JSON).read_to_end(&mut bytes)?;
            Ok(bytes)
        })
    }

    fn layer(&self, blob: &Blob, progress: &Progress) -> Result<Box<dyn Read + '_>> {
        let (digest, budget) = (blob.digest.context("it has no digest")?, Budget::new()?);
        ensure!(blob.size <= budget.limit, budget.refusal());
        Ok(Box::new(self.download(
            digest,
            blob.size,
            self.cache.download(&digest)?,
            Some(progress),
        )?))
    }
}
