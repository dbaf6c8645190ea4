//! Fetches from a key server, through a cache. Nothing that it returns is trusted.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use sha2::Sha256;
use ureq::http::Uri;
use ureq::tls::TlsConfig;

use super::{AMD_URL, Request};
use crate::bundle::Bundle;
use crate::error::{Error, Result, escaped, unreadable};
use crate::platform::*;
use crate::{Hex, MAX_INPUT_SIZE};

/// How long a cached revocation list serves before the server is asked for a newer one.
const LIST_AGE: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a server that failed to renew a list is left alone, so that not each verification waits.
const DOWN_TIME: Duration = Duration::from_secs(5 * 60);
const FIRST_PAUSE: Duration = Duration::from_millis(500);

/// AMD's key server, or a mirror with the same paths.
#[derive(Clone, Debug)]
pub struct KeyServer {
    pub(crate) url: String,
    agent: ureq::Agent,
    cache: Option<PathBuf>,
    timeout: Duration,
    last_failure: Arc<Mutex<Option<Instant>>>,
    most_downloads: usize,
    downloads: Arc<AtomicUsize>,
}

impl KeyServer {
    /// AMD's own server.
    pub fn amd() -> Self {
        Self::mirror(AMD_URL).expect("the constant is a URL")
    }

    /// The server at `url`, which is what precedes `/vcek/v1`.
    pub fn mirror(url: &str) -> Result<Self> {
        let url = url.trim().trim_end_matches('/').trim_end_matches("/vcek/v1");
        let parsed = url.parse::<Uri>().ok().filter(|parsed| {
            matches!(parsed.scheme_str(), Some("http" | "https")) && parsed.query().is_none()
        });
        let Some(host) = parsed.as_ref().and_then(Uri::host) else {
            return Err(unreadable!("found '{}', wanted a URL like {AMD_URL}", escaped(url)));
        };
        let provider = crate::tls::provider();
        let mut config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().unversioned_rustls_crypto_provider(provider).build())
            .user_agent(concat!("nsgx/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(3);
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        if host == "localhost" || address.is_ok_and(|address| address.is_loopback()) {
            config = config.proxy(None);
        }
        let agent = config.build().into();
        Ok(Self {
            url: url.into(),
            agent,
            cache: None,
            timeout: Duration::from_secs(30),
            last_failure: Arc::default(),
            most_downloads: usize::MAX,
            downloads: Arc::default(),
        })
    }

    /// Keeps good answers in `folder`. AMD limits the rate of requests, so a service needs this.
    #[must_use]
    pub fn with_cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// The cache of the `nsgx` command, `$XDG_CACHE_HOME/nsgx/kds`.
    pub fn default_cache() -> Option<PathBuf> {
        let base =
            std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|at| at.is_absolute());
        Some(base.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("nsgx/kds"))
    }

    /// Gives up on a file after this long, pauses between tries included. The default is 30 s.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Gives up at once on a file while this many others are being fetched. Anybody can make up a
    /// report of a new chip, and so keep a service's thread waiting.
    #[must_use]
    pub fn with_most_downloads(self, most_downloads: usize) -> Self {
        Self { most_downloads, ..self }
    }

    /// `None` if the server has no such file. Only what is `good` enters or leaves the cache, so a
    /// damaged or lapsed copy is fetched again. An old list that has not lapsed serves while the
    /// server is down or throttles.
    pub(crate) fn get(
        &self,
        request: &Request,
        good: &dyn Fn(&Bundle) -> bool,
    ) -> Result<Option<Bundle>> {
        let url = format!("{}{}", self.url, request.path);
        let path = self.cache_path(request);
        let copy = path.as_deref().and_then(cached).filter(|(bundle, _)| good(bundle));
        let copy = match copy {
            Some((bundle, age)) if !request.changes || age < LIST_AGE || self.is_down() => {
                return Ok(Some(bundle));
            }
            copy => copy.map(|(bundle, _)| bundle),
        };
        let failed = |why: String| Error::Unavailable(format!("can't fetch {url}: {why}"));
        // A server that is down may still answer, with a page of excuses.
        let read =
            |body: Vec<u8>| Ok((Bundle::read(&body).map_err(|error| error.to_string())?, body));
        let answer = match self.downloads.fetch_add(1, Ordering::Relaxed) < self.most_downloads {
            true => self.download(&url, copy.is_none()),
            false => Err(format!("{} other files are being fetched", self.most_downloads)),
        };
        self.downloads.fetch_sub(1, Ordering::Relaxed);
        let answer = answer.and_then(|body| body.map(read).transpose());
        let (bundle, body) = match (answer, copy) {
            (Ok(Some(answer)), _) => answer,
            (Ok(None), _) => return Ok(None),
            (Err(why), None) => return Err(failed(why)),
            (Err(_), copy) => {
                *self.last_failure() = Some(Instant::now());
                return Ok(copy);
            }
        };
        if let Some(path) = path.filter(|_| good(&bundle)) {
            // A cache that can't be written costs only time.
            let _ = store(&path, &body);
        }
        Ok(Some(bundle))
    }

    pub(crate) fn cache_path(&self, request: &Request) -> Option<PathBuf> {
        let name = Hex::<32>::digest::<Sha256>(&[self.url.as_bytes(), request.path.as_bytes()]);
        Some(self.cache.as_ref()?.join("v1").join(name.to_string()))
    }

    fn last_failure(&self) -> MutexGuard<'_, Option<Instant>> {
        locked(&self.last_failure)
    }

    fn is_down(&self) -> bool {
        self.last_failure().is_some_and(|failure| failure.elapsed() < DOWN_TIME)
    }

    fn download(
        &self,
        url: &str,
        may_retry: bool,
    ) -> core::result::Result<Option<Vec<u8>>, String> {
        let start = Instant::now();
        let left = || self.timeout.saturating_sub(start.elapsed());
        let describe = |error: ureq::Error| match error {
            ureq::Error::Timeout(_) => format!("no answer within {:?}", self.timeout),
            error => escaped(&error.to_string()),
        };
        let mut pause = FIRST_PAUSE;
        loop {
            let request = self.agent.get(url).config().timeout_global(Some(left())).build();
            let mut response = request.call().map_err(describe)?;
            let status = response.status();
            match status.as_u16() {
                200 => {
                    let body = response.body_mut().with_config().limit(MAX_INPUT_SIZE as u64);
                    return body.read_to_vec().map(Some).map_err(describe);
                }
                404 => return Ok(None),
                429 | 502..=504 => {}
                _ => return Err(format!("the server answered {status}")),
            }
            let asked = response.headers().get("retry-after");
            let asked = asked.and_then(|value| value.to_str().ok()?.trim().parse().ok());
            let wait = pause.max(Duration::from_secs(asked.unwrap_or(0)));
            if !may_retry || wait >= left() {
                return Err(format!("the server answered {status}; try again in {wait:?}"));
            }
            std::thread::sleep(wait);
            pause *= 2;
        }
    }
}

/// With its age. One from the future counts as old.
fn cached(path: &Path) -> Option<(Bundle, Duration)> {
    let age = fs::metadata(path).ok()?.modified().ok()?.elapsed().unwrap_or(Duration::MAX);
    Some((Bundle::read(&fs::read(path).ok()?).ok()?, age))
}

/// Writes the file whole or not at all, since other threads and processes share the cache.
fn store(path: &Path, body: &[u8]) -> std::io::Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let unique = format!("{}-{}", std::process::id(), WRITES.fetch_add(1, Ordering::Relaxed));
    let partial = path.with_extension(unique);
    let result = fs::write(&partial, body).and_then(|()| fs::rename(&partial, path));
    result.or_else(|_| fs::remove_file(&partial))
}
