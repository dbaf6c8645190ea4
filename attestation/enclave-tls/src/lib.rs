//! What rustls needs inside an enclave: ciphers that build there, and an RA-TLS certificate.

#![warn(missing_docs)]

mod identity;
mod provider;
mod signatures;

pub use identity::credentials;
pub use provider::provider;

/// That of `nsgx_evidence::get` too.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
