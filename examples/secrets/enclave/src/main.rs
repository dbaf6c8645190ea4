//! An enclave that gets a secret from Vault, and prints its hash or signs with it for clients.

mod signer;

use std::process::ExitCode;

use nsgx_secrets::{Result, Server, Token, Vault};
use serde::Deserialize;
use sha2::{Digest, Sha256};

/// Whoever could change one of these could have the token sent to a server of their own.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Settings {
    issuer: String,
    issuer_ca: Option<String>,
    policy: String,
    consumer: String,
    vault: String,
    vault_ca: String,
    role: String,
    path: String,
    field: String,
    /// Where to serve.
    listen: Option<String>,
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("vault-secret: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let settings: Settings = measured_settings::read()?;
    let mut issuer = Server::new(&settings.issuer, settings.issuer_ca.as_deref())?;
    let mut vault = Server::new(&settings.vault, Some(&settings.vault_ca))?;
    // The arguments are the guest's to choose, so they say only where to connect.
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [] => {}
        [first, second] => (issuer, vault) = (issuer.through(first), vault.through(second)),
        _ => return Err("usage: vault-secret [ISSUER:PORT VAULT:PORT]".into()),
    }

    let token = Token::get(&issuer, &settings.policy, &settings.consumer, nsgx_evidence::get)?;
    let vault = Vault::log_in(&vault, "jwt", &settings.role, &token)?;
    let secret = vault.field(&settings.path, &settings.field)?;
    if let Some(address) = settings.listen {
        return signer::serve(&address, secret.as_bytes());
    }
    // A real service would use it, and print nothing: a weak secret can be guessed from its hash.
    println!("the enclave has the secret with SHA-256 {}", hex::encode(Sha256::digest(secret)));
    Ok(())
}
