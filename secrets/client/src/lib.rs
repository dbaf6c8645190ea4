//! Gets an enclave its token from `nsgx serve`, and with that its secrets from Vault.
//!
//! Every URL, name and certificate that is passed here must be part of the measured code. Only
//! [`Server::through`] may come from outside.
//!
//! ```no_run
//! use nsgx_secrets::{Server, Token, Vault};
//!
//! # fn main() -> nsgx_secrets::Result<()> {
//! # const CA: &str = "";
//! # let evidence = |_: &[u8; 64]| Ok(Vec::new());
//! let issuer = Server::new("https://verifier.example", Some(CA))?;
//! let token = Token::get(&issuer, "payments", "vault", evidence)?;
//! let vault = Server::new("https://vault.example:8200", Some(CA))?;
//! let vault = Vault::log_in(&vault, "jwt", "payments", &token)?;
//! let password = vault.field("secret/data/payments", "password")?;
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod server;
mod token;
mod transport;
mod vault;

/// No error's text has a token or a secret in it.
pub use nsgx_enclave_tls::Result;
pub use server::Server;
pub use token::Token;
pub use vault::Vault;
