//! What rustls needs inside an enclave: ciphers that build there, and an RA-TLS certificate.

#![warn(missing_docs)]

mod identity;
mod provider;
mod signatures;

pub use identity::credentials;
pub use provider::provider;

/// That of `nsgx_evidence::get` too.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// For a server that shows any client its evidence.
pub fn server_config(
    evidence: impl FnOnce(&[u8; 64]) -> Result<Vec<u8>>,
) -> Result<rustls::ServerConfig> {
    let mut config = rustls::ServerConfig::builder_with_provider(provider().into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(credentials(evidence)?);
    // A resumed session would show no evidence.
    config.send_tls13_tickets = 0;
    Ok(config)
}
