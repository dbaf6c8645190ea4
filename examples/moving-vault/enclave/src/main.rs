//! The key vault, with one request more: to move a sealed secret to its twin on another machine.
//! Each verifies the other's evidence inside its enclave, during a TLS handshake.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use key_vault::sealing;
use nsgx_attestation::tls::{EnclaveVerifier, refusal};
use nsgx_attestation::{Hex, Policy, Verifier};
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, StreamOwned};
use serde::Deserialize;
use vault_channel::{Channel, MOVE, Result, decode_answer, encode_answer, read_frame, write_frame};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Settings {
    /// For a twin. It can't name the MRENCLAVE that it is part of, so the vault adds that.
    policy: String,
    /// In the place of AMD's.
    trust_roots: Option<String>,
}

fn main() -> Result<()> {
    let [_, address, for_twins] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: moving-vault ADDRESS ADDRESS-FOR-TWINS".into());
    };
    let (as_client, as_server) = both_ends(measured_settings::read()?)?;
    let twins = TcpListener::bind(for_twins)?;
    thread::spawn(move || {
        for twin in twins.incoming().flatten() {
            match receive(twin, &as_server) {
                Ok(()) => eprintln!("moving vault: sealed a twin's secret"),
                Err(error) => eprintln!("moving vault: took nothing: {}", explain(error)),
            }
        }
    });
    key_vault::listen(address, |request, client, keys| {
        if request != MOVE {
            return key_vault::serve(request, client, keys);
        }
        let mut channel = Channel::accept(client, request, &keys.private)?;
        let (passphrase, sealed, twin) =
            (channel.receive()?, channel.receive()?, channel.receive()?);
        let moved = send(&passphrase, &sealed, &String::from_utf8(twin)?, &as_client);
        channel.send(&encode_answer(moved.map_err(explain)))
    })
}

fn both_ends(settings: Settings) -> Result<(Arc<ClientConfig>, Arc<ServerConfig>)> {
    let (mut verifier, mut policy) = (Verifier::new(), Policy::parse(settings.policy.as_bytes())?);
    policy.mrenclave.push(Hex(sgx_isa::Report::for_self().mrenclave));
    if let Some(roots) = settings.trust_roots {
        verifier.add_trust_root(roots.as_bytes())?;
    }
    let verifier = EnclaveVerifier::new(verifier.into(), policy)?;
    let credentials = nsgx_enclave_tls::credentials(nsgx_evidence::get)?;
    let mut client = verifier.client_config();
    client.client_auth_cert_resolver = credentials.clone();
    Ok((client.into(), verifier.server_config(credentials).into()))
}

/// Gives the secret as the twin has sealed it.
fn send(
    passphrase: &[u8],
    sealed: &[u8],
    twin: &str,
    config: &Arc<ClientConfig>,
) -> Result<Vec<u8>> {
    let secret = sealing::unseal(passphrase, sealed)?;
    // rustls wants a name, but the evidence alone says who the twin is.
    let connection = ClientConnection::new(config.clone(), "twin".try_into()?)?;
    let mut twin = StreamOwned::new(connection, TcpStream::connect(twin)?);
    // This finishes the handshake first, and so fails before a byte leaves.
    write_frame(&mut twin, passphrase)?;
    write_frame(&mut twin, &secret)?;
    decode_answer(&read_frame(&mut twin)?)
}

fn receive(twin: TcpStream, config: &Arc<ServerConfig>) -> Result<()> {
    let mut twin = StreamOwned::new(ServerConnection::new(config.clone())?, twin);
    let (passphrase, secret) = (read_frame(&mut twin)?, read_frame(&mut twin)?);
    write_frame(&mut twin, &encode_answer(sealing::seal(&passphrase, &secret)))
}

fn explain(error: Box<dyn std::error::Error>) -> Box<dyn std::error::Error> {
    match error.downcast_ref().and_then(refusal) {
        Some(reason) => format!("that is no twin: {reason}").into(),
        None => error,
    }
}
