//! A server that speaks JSON, and what the enclave trusts it by.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::time_provider::TimeProvider;
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Method, Request, Uri};

use crate::Result;
use crate::transport::Route;

const MAX_ANSWER: u64 = 4 << 20;

/// A URL, and the authorities that may vouch for its name.
#[derive(Clone, Debug)]
pub struct Server {
    pub(crate) url: String,
    route: Route,
}

impl Server {
    /// An `https` URL needs `authorities` in PEM, and no other is trusted. An `http` URL will do only
    /// for `nsgx serve`, whose tokens are encrypted. The guest then can't read a token, but can put
    /// any text in its place, so only a consumer that checks it may rely on it.
    pub fn new(url: &str, authorities: Option<&str>) -> Result<Self> {
        let url = url.trim_end_matches('/');
        let wrong = || format!("found {url:?}, wanted a URL like https://vault.example:8200");
        let uri: Uri = url.parse().map_err(|_| wrong())?;
        let (port, tls) = match (uri.scheme_str(), authorities) {
            (Some("https"), Some(pem)) => (443, Some(tls(pem)?)),
            (Some("https"), None) => Err(format!("{url} needs the certificate of its CA"))?,
            (Some("http"), None) => (80, None),
            (Some("http"), Some(_)) => Err(format!("{url} has a CA, and so should be https"))?,
            _ => Err(wrong())?,
        };
        let host = uri.host().ok_or_else(wrong)?;
        let address = format!("{host}:{}", uri.port_u16().unwrap_or(port));
        // A port that is out of range reads as none.
        if uri.authority().is_none_or(|written| written != host && written != &*address) {
            Err(wrong())?;
        }
        Ok(Self { url: url.into(), route: Route { address, tls } })
    }

    /// Connects to this `HOST:PORT`, such as one of `nsgx run --forward`. The certificate must
    /// still be for the URL's name, so the address need not be trusted.
    #[must_use]
    pub fn through(mut self, address: &str) -> Self {
        self.route.address = address.into();
        self
    }

    /// Judges its certificate at this time if the clock, which the host sets, shows an earlier one.
    #[must_use]
    pub fn not_before(mut self, time: SystemTime) -> Self {
        if let Some(tls) = &mut self.route.tls {
            Arc::make_mut(tls).time_provider = Arc::new(NotBefore(time));
        }
        self
    }

    /// Sends a token, which the guest's Linux must not see.
    pub(crate) fn confidential(&self) -> Result<&Self> {
        let plain = || format!("{} is not https, so the guest could read the token", self.url);
        Ok(self.route.tls.as_ref().map(|_| self).ok_or_else(plain)?)
    }

    /// A POST if there is a body, or else a GET.
    pub(crate) fn ask(
        &self,
        path: &str,
        bearer: Option<&str>,
        body: Option<Value>,
    ) -> Result<Value> {
        let url = format!("{}{path}", self.url);
        let exchange = || -> Result<_> {
            let method = if body.is_some() { Method::POST } else { Method::GET };
            let mut request = Request::builder().method(method).uri(&url);
            if let Some(bearer) = bearer {
                request = request.header("authorization", format!("Bearer {bearer}"));
            }
            // A redirection would take the token to a name that was not measured.
            let config = Agent::config_builder().max_redirects(0).proxy(None);
            let config = config.http_status_as_error(false).build();
            let agent = Agent::with_parts(config, self.route.clone(), self.route.clone());
            let mut answer = match body {
                Some(body) => agent.run(
                    request.header("content-type", "application/json").body(body.to_string())?,
                ),
                None => agent.run(request.body(())?),
            }?;
            Ok((answer.status(), answer.body_mut().with_config().limit(MAX_ANSWER).read_to_vec()?))
        };
        let failed = |why: String| {
            // The server's text, or the guest's, goes to a terminal.
            format!("{url}: {why}").replace(|c| !matches!(c, ' '..='~'), "?")
        };
        let (status, answer) = exchange().map_err(|error| failed(error.to_string()))?;
        match serde_json::from_slice::<Value>(&answer) {
            Ok(answer) if status == 200 => Ok(answer),
            answer => {
                // Ours, Vault's and Trustee's.
                let answer = answer.unwrap_or_default();
                let why =
                    ["/message", "/errors/0", "/detail"].map(|at| answer.pointer(at)?.as_str());
                let why = why.into_iter().flatten().next().unwrap_or("no reason given in JSON");
                Err(failed(format!("{status}: {why}")).into())
            }
        }
    }
}

fn tls(pem: &str) -> Result<Arc<ClientConfig>> {
    // Pasted into a manifest or a source file, it is often indented.
    let pem: String = pem
        .lines()
        .map(|line| line.trim_matches([' ', '\t', '\u{feff}']).to_owned() + "\n")
        .collect();
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        roots.add(certificate.map_err(|error| format!("the CA's PEM is damaged: {error}"))?)?;
    }
    if roots.is_empty() {
        return Err("found no certificate for the CA; give its PEM text, not a file's name".into());
    }
    let builder = ClientConfig::builder_with_provider(nsgx_enclave_tls::provider().into());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13])?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth().into())
}

#[derive(Debug)]
struct NotBefore(SystemTime);

impl TimeProvider for NotBefore {
    fn current_time(&self) -> Option<UnixTime> {
        let now = SystemTime::now().max(self.0).duration_since(SystemTime::UNIX_EPOCH);
        Some(UnixTime::since_unix_epoch(now.unwrap_or(Duration::ZERO)))
    }
}
