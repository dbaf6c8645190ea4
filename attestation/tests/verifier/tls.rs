//! RA-TLS handshakes on loopback, with a made-up machine's evidence.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use nsgx_attestation::tls::{EnclaveVerifier, refusal};
use rustls::client::Resumption;
use rustls::{ClientConfig, ClientConnection, HandshakeKind, ServerConfig, StreamOwned};

use crate::support::forge::{Draft, Key, Machine, identity};
use crate::support::servers::{any_client, credentials, server_builder, tls_server};
use crate::support::{assert_error, policy};

pub fn verifier(machine: &Machine) -> Arc<EnclaveVerifier> {
    EnclaveVerifier::new(machine.trusting_verifier().into(), policy(&identity())).unwrap()
}

/// Sends a secret. Returns the client's result, and what the server got.
pub fn exchange(
    client: ClientConfig,
    server: ServerConfig,
) -> (io::Result<()>, io::Result<Vec<u8>>) {
    let (address, server) = tls_server(server);
    let connection = ClientConnection::new(client.into(), address.ip().into()).unwrap();
    let mut stream = StreamOwned::new(connection, TcpStream::connect(address).unwrap());
    let sent = stream.write_all(b"secret").and_then(|()| {
        stream.conn.send_close_notify();
        stream.flush()
    });
    // Closing with the server's last message unread would reset the connection.
    let _ = stream.sock.read_to_end(&mut Vec::new());
    (sent, server.join().unwrap())
}

#[test]
fn a_secret_goes_to_the_right_enclave() {
    let (machine, key) = (Machine::new(), Key::new());
    let server =
        any_client().with_cert_resolver(credentials(machine.tls_certificate(&key, &key), &key));
    let (sent, received) = exchange(verifier(&machine).client_config(), server);
    sent.unwrap();
    assert_eq!(received.unwrap(), b"secret");
}

#[test]
fn any_other_server_gets_nothing() {
    let (machine, key, relay) = (Machine::new(), Key::new(), Key::new());
    let other_enclave = machine.with(|m| m.enclave.mrenclave[0] = 0);
    let plain = Draft { key: relay.clone(), ..Draft::new("web", "web", 1) }.signed_by(&relay);
    for (certificate, cause) in [
        (machine.tls_certificate(&relay, &key), "it is relayed"),
        (machine.tls_certificate(&key, &key), "shows another's certificate"),
        (other_enclave.tls_certificate(&relay, &relay), "mrenclave: found 00e1"),
        (plain, "'web' without evidence"),
    ] {
        let server = any_client().with_cert_resolver(credentials(certificate, &relay));
        let (sent, received) = exchange(verifier(&machine).client_config(), server);
        assert_error!(Err::<(), _>(refusal(&sent.unwrap_err()).unwrap().clone()), Refused, cause);
        assert!(received.is_err());
    }
}

#[test]
fn a_server_can_demand_an_enclave_as_its_client() {
    let (machine, key, relay) = (Machine::new(), Key::new(), Key::new());
    let shown = |key: &Key, bound: &Key| credentials(machine.tls_certificate(key, bound), key);
    let received_from = |client_key: Option<&Key>| {
        let mut client = verifier(&machine).client_config();
        if let Some(client_key) = client_key {
            client.client_auth_cert_resolver = shown(client_key, &key);
        }
        exchange(client, verifier(&machine).server_config(shown(&key, &key))).1
    };
    assert_eq!(received_from(Some(&key)).unwrap(), b"secret");
    let error = received_from(Some(&relay)).unwrap_err();
    assert!(refusal(&error).unwrap().to_string().contains("relayed"));
    assert!(received_from(None).is_err());
}

#[test]
fn neither_end_resumes_a_session_with_a_peer_that_would() {
    let (machine, key) = (Machine::new(), Key::new());
    let shown = credentials(machine.tls_certificate(&key, &key), &key);
    let mut ours = verifier(&machine).client_config();
    ours.client_auth_cert_resolver = shown.clone();
    let mut eager = ours.clone();
    eager.resumption = Resumption::default();
    let lax = server_builder().with_client_cert_verifier(verifier(&machine));
    let lax = lax.with_cert_resolver(shown.clone());

    let resumes = |client: &ClientConfig, server: &ServerConfig| {
        let connect = || {
            let (address, server) = tls_server(server.clone());
            let connection =
                ClientConnection::new(client.clone().into(), address.ip().into()).unwrap();
            let mut stream = StreamOwned::new(connection, TcpStream::connect(address).unwrap());
            stream.write_all(b"secret").unwrap();
            stream.conn.send_close_notify();
            // This takes in the tickets, and ends when the server hangs up.
            let _ = stream.read_to_end(&mut Vec::new());
            assert_eq!(server.join().unwrap().unwrap(), b"secret");
            stream.conn.handshake_kind() == Some(HandshakeKind::Resumed)
        };
        !connect() && connect()
    };
    assert!(!resumes(&ours, &lax));
    assert!(!resumes(&eager, &verifier(&machine).server_config(shown)));
    assert!(resumes(&eager, &lax), "the test can see a resumption");
}

#[test]
fn tls_1_2_is_refused() {
    let (machine, key) = (Machine::new(), Key::new());
    let server = ServerConfig::builder_with_provider(any_client().crypto_provider().clone())
        .with_protocol_versions(&[&rustls::version::TLS12])
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(credentials(machine.tls_certificate(&key, &key), &key));
    assert!(exchange(verifier(&machine).client_config(), server).0.is_err());
}

#[test]
fn the_policy_must_name_a_monitor_and_an_enclave() {
    assert_error!(EnclaveVerifier::new(Arc::default(), policy("")), Policy, "no monitor is named");
}

#[test]
fn a_saved_certificate_is_evidence_that_could_be_a_replay() {
    let (machine, key) = (Machine::new(), Key::new());
    let verify = |bound: &Key, lines: &str| {
        let file = crate::support::pem("CERTIFICATE", &machine.tls_certificate(&key, bound));
        machine.trusting_verifier().verify(file.as_bytes(), &policy(&(identity() + lines)))
    };
    assert_error!(verify(&key, ""), Policy, "replay");
    verify(&key, "any-report-data = true").unwrap();
    assert_error!(verify(&Key::new(), "any-report-data = true"), Refused, "relayed");
}
