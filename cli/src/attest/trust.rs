//! The options that make a verifier: whom it trusts, and where its certificates come from.

use std::path::PathBuf;
use std::time::Duration;

use nsgx_attestation::{KeyServer, Verifier};

use super::{Result, in_file, load};

/// How many threads may wait for the key server at once.
pub const MOST_DOWNLOADS: usize = 16;

#[derive(clap::Args)]
pub struct Trust {
    /// Add these entries to the built-in table
    #[arg(long, value_name = "FILE", help_heading = "Advisories")]
    advisories: Vec<PathBuf>,

    /// Certificates as DER, PEM, JSON or the host's GUID table, or a folder of them
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    certs: Vec<PathBuf>,
    /// A revocation list, which must be current
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    crl: Vec<PathBuf>,
    /// Get missing certificates and the revocation list from AMD
    #[arg(long, help_heading = "Certificates")]
    fetch: bool,
    /// Fetch from this mirror instead
    #[arg(long, value_name = "URL", help_heading = "Certificates")]
    kds_url: Option<String>,
    /// Where to keep what is fetched [default: $XDG_CACHE_HOME/nsgx/kds]
    #[arg(long, value_name = "DIR", help_heading = "Certificates")]
    cache: Option<PathBuf>,
    /// Trust this root instead of AMD's, such as the emulator's
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    trust_root: Vec<PathBuf>,

    /// How long to wait for each file that is fetched, or for a TLS peer
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

impl Trust {
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    /// The files and folders that the verifier is made of.
    #[cfg(feature = "serve")]
    pub fn files(&self) -> Vec<PathBuf> {
        [&self.advisories[..], &self.certs, &self.crl, &self.trust_root].concat()
    }

    pub fn verifier(&self) -> Result<Verifier> {
        let mut verifier = Verifier::new();
        for path in &self.trust_root {
            load(path, |file| verifier.add_trust_root(file))?;
        }
        for path in &self.certs {
            if path.is_dir() && path.as_os_str() != "-" {
                verifier.add_certificate_folder(path).map_err(|error| in_file(path, error))?;
            } else {
                load(path, |file| verifier.add_certificates(file))?;
            }
        }
        for path in &self.advisories {
            load(path, |file| verifier.add_advisories(file))?;
        }
        for path in &self.crl {
            load(path, |file| verifier.add_crl(file))?;
        }
        let mirror = self.kds_url.as_deref().map(KeyServer::mirror).transpose()?;
        if self.fetch {
            let server = mirror.unwrap_or_else(KeyServer::amd).with_timeout(self.timeout());
            let server = server.with_most_downloads(MOST_DOWNLOADS);
            verifier.set_key_server(match self.cache.clone().or_else(KeyServer::default_cache) {
                Some(folder) => server.with_cache(folder),
                None => server,
            });
        }
        Ok(verifier)
    }
}
