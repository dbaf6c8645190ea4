//! Who gets a token, and what other parties' libraries make of it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use josekit::jwe::{self, ECDH_ES_A256KW, JweHeaderSet};
use josekit::jwk::Jwk;
use josekit::jwk::alg::ec::EcCurve;
use nsgx_abi::sgx::attribute;
use nsgx_attestation_support::forge::Machine;
use nsgx_attestation_support::servers::server_builder;
use nsgx_secrets::{Server, Token, Vault};
use nsgx_tests::{bash, output};
use nsgx_token::{Bytes, Request};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};

use crate::{ISSUER, Service, Site, assert_fails, evidence};

/// A good request for a key of another JOSE library's, with a nonce from `service`.
pub fn request(site: &Site, service: &Service) -> (Request, Jwk) {
    let key = Jwk::generate_ec_key(EcCurve::P256).unwrap();
    let nonce = &service.json("/v1/nonce", Some(""))["nonce"];
    let public = key.to_public_key().unwrap();
    let request = json!({ "policy": "strict", "consumer": "vault", "nonce": nonce, "key": public, "evidence": "" });
    let mut request: Request = serde_json::from_value(request).unwrap();
    request.evidence = Bytes(evidence(&site.machine, &request.report_data(ISSUER)));
    (request, key)
}

fn post(service: &Service, request: &Request) -> Value {
    service.json("/v1/token", Some(&json!(request).to_string()))
}

#[test]
fn a_token_is_an_ear_that_names_the_enclave_the_monitor_and_the_key() {
    let site = Site::new();
    let mut service = site.serve("--token-lifetime 77");
    let token = service.token(&site.machine, "strict").unwrap();
    let claims = service.claims(&token).unwrap();
    let (enclave, monitor) = (&claims["submods"]["enclave"], &claims["submods"]["monitor"]);
    assert_eq!([&claims["iss"], &claims["aud"]], [ISSUER, "strict/vault"]);
    assert_eq!(
        [&claims["sub"], &enclave["ear_attester_claims"]["mrenclave"]],
        [&"e1".repeat(32); 2]
    );
    assert_eq!(claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap(), 77);
    assert_eq!(monitor["ear_attester_claims"]["measurement"], "11".repeat(48));
    assert_eq!(monitor["ear_attester_claims"]["reported_tcb"]["microcode"], 219);
    assert_eq!(monitor["ear_verifier_claims"]["waived_advisories"], json!([]));

    let ear: ear::Ear = serde_json::from_str(&claims.to_string()).unwrap();
    ear.validate().unwrap();
    assert_eq!(
        (&*ear.profile, ear.most_severe_submod_status()),
        (ear::EAR_PROFILE, ear::TrustTier::Affirming)
    );
    let key = serde_json::from_value(claims["tee-pubkey"].clone()).unwrap();
    assert!(
        matches!(key, kbs_types::TeePubKey::EC { crv, alg, .. } if crv == "P-256" && alg == "ECDH-ES+A256KW")
    );

    let decision = service.next_decision();
    assert_eq!(
        [&decision["outcome"], &decision["policy"], &decision["consumer"]],
        ["issued", "strict", "vault"]
    );
    assert_eq!([&decision["jti"], &decision["mrenclave"]], [&claims["jti"], &claims["sub"]]);
    assert!(token.expose().split('.').all(|part| !decision.to_string().contains(part)));
}

#[test]
fn the_report_data_is_as_the_manual_says() {
    let key = [&[4][..], &[1; 32], &[2; 32]].concat().try_into().unwrap();
    let (policy, consumer, nonce) = ("p".into(), "cc".into(), Bytes(b"nnn".into()));
    let request = Request {
        policy,
        consumer,
        nonce,
        key: nsgx_token::PublicKey(key),
        evidence: Bytes::default(),
    };
    let script = r#"print unpack "H*", Digest::SHA::sha512(pack "(Q>/a)*",
        "nsgx token request v1", "https://i", "p", "cc", "nnn", "\4" . "\1" x 32 . "\2" x 32)"#;
    let wanted = output(Command::new("perl").args(["-MDigest::SHA", "-e", script]));
    assert_eq!(nsgx_attestation_support::hex(&request.report_data("https://i")), wanted.success());
}

#[test]
fn only_the_key_in_the_evidence_opens_the_answer() {
    let site = Site::new();
    let service = site.serve("");
    let ((request, key), (_, other)) = (request(&site, &service), request(&site, &service));
    let answer = post(&service, &request).to_string();
    let open =
        |key| jwe::deserialize_json(&answer, &ECDH_ES_A256KW.decrypter_from_jwk(key).unwrap());
    assert!(open(&key).unwrap().0.starts_with(b"eyJ"));
    assert!(open(&other).is_err());
}

#[test]
fn nothing_of_a_request_can_be_changed_on_the_way() {
    let site = Site::new();
    site.policy("lax", "allow-debug-enclave = true\nany-report-data = true");
    let service = site.serve("");
    let ((good, _), (other, _)) = (request(&site, &service), request(&site, &service));
    for changed in [
        Request { policy: "lax".into(), ..good.clone() },
        Request { consumer: "broker".into(), ..good.clone() },
        Request { nonce: other.nonce, ..good.clone() },
        Request { key: other.key, ..good.clone() },
    ] {
        let answer = post(&service, &changed);
        assert!(
            answer["message"].as_str().unwrap().starts_with("the evidence fails report-data"),
            "{answer}"
        );
    }
    assert_eq!(post(&site.serve("--issuer https://other.example"), &good)["error"], "refused");
    assert!(post(&service, &good)["ciphertext"].is_string());
}

#[test]
fn a_refusal_names_the_check_and_only_the_log_says_what_was_wanted() {
    let site = Site::new();
    let mut service = site.serve("");
    let other = site.machine.with(|m| m.enclave.mrenclave = [7; 32]);
    let error = service.token(&other, "strict").err().unwrap().to_string();
    assert!(error.ends_with("403 Forbidden: the evidence fails mrenclave"), "{error}");
    let decision = service.next_decision();
    assert_eq!([&decision["outcome"], &decision["mrenclave"]], ["refused", &"07".repeat(32)]);
    assert!(decision["reason"].as_str().unwrap().contains("wanted e1e1"));

    assert_fails(service.token(&Machine::new(), "strict"), "403 Forbidden");
    assert_fails(service.token(&site.machine, "other"), "404 Not Found: there is no policy other");
    for name in ["../strict", "a/b", "", "é"] {
        assert_fails(service.token(&site.machine, name), "400 Bad Request");
    }
    let bare = |data: &[u8; 64]| {
        Ok(site.machine.with(|m| m.enclave.report_data = *data).evidence_with(&[]))
    };
    assert_fails(Token::get(&service.server(), "strict", "vault", bare), "503 Service Unavailable");
}

#[test]
fn what_a_policy_waives_makes_the_token_a_warning() {
    let site = Site::new();
    site.policy(
        "lax",
        "allow-debug-enclave = true\naccept-advisory = ['AMD-SB-3059', 'AMD-SB-3061']",
    );
    fs::write(site.path("advisories"), site.machine.advisories("")).unwrap();
    let service = site.serve("--advisories advisories");
    let current = site.machine.with(|m| m.become_cpu([0x19, 0x11, 1], 30, 91));
    let outdated = site.machine.with(|m| m.become_cpu([0x19, 0x11, 1], 29, 90));
    let debug = current.with(|m| m.enclave.attributes.flags |= attribute::DEBUG);
    assert_fails(service.token(&outdated, "strict"), "fails advisory");
    assert_fails(service.token(&debug, "strict"), "fails debug-enclave");
    for (machine, status, waived) in [
        (&current, "affirming", json!([])),
        (&debug, "warning", json!([])),
        (&outdated, "warning", json!(["AMD-SB-3059", "AMD-SB-3061"])),
    ] {
        let claims = service.claims(&service.token(machine, "lax").unwrap()).unwrap();
        assert_eq!([&claims["ear_status"], &claims["aud"]], [status, "lax/vault"]);
        assert_eq!(
            claims["submods"]["monitor"]["ear_verifier_claims"]["waived_advisories"],
            waived
        );
    }
}

#[test]
fn replicas_honour_each_others_nonces_until_they_lapse() {
    let (site, elsewhere) = (Site::new(), Site::new());
    let (one, two) = (site.serve("--nonce-lifetime 3600"), site.serve("--nonce-lifetime 1"));
    let (lasting, brief) = (request(&site, &one).0, request(&site, &two).0);
    sleep(Duration::from_millis(2100));
    assert!(post(&two, &lasting)["ciphertext"].is_string());
    assert_eq!(post(&one, &brief)["message"], "the nonce has lapsed; get another");

    let mut extended = brief.clone();
    extended.nonce.0[4] += 1;
    let cut = Request { nonce: Bytes(lasting.nonce.0[..24].into()), ..lasting };
    for request in [request(&site, &elsewhere.serve("")).0, extended, cut] {
        assert!(post(&one, &request)["message"].as_str().unwrap().contains("not this service's"));
    }
}

/// Makes `NAME.pem` and `NAME.key` for issuer.example, and gives the certificate of their new CA.
pub fn certify(site: &Site, name: &str, key: &str) -> String {
    let script = format!(
        "new='openssl req -x509 -nodes -newkey {key}'
        $new -subj /CN=authority -keyout ca.key -out ca.pem
        $new -subj /CN=issuer -keyout {name}.key -out {name}.pem -CA ca.pem -CAkey ca.key -days 2 \
            -addext subjectAltName=DNS:issuer.example -addext basicConstraints=CA:false
        cat ca.pem"
    );
    bash(&site.path(""), &script).success().into()
}

pub const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

#[test]
fn the_client_trusts_only_its_ca_for_its_name_and_at_its_date() {
    let site = Site::new();
    let keys =
        [P256, "ec -pkeyopt ec_paramgen_curve:P-384 -sha384", "rsa:2048", "rsa:2048 -sha512"];
    for key in keys {
        let (other_ca, ca) = (certify(&site, "other", key), certify(&site, "tls", key));
        let service =
            site.serve("--issuer https://issuer.example/ --tls-cert tls.pem --tls-key tls.key");
        let get = |url: &str, ca: &str, days: u32| {
            let date = SystemTime::now() + days * Duration::from_secs(86400);
            let server = Server::new(url, Some(ca))?.through(&service.address).not_before(date);
            Token::get(&server, "strict", "vault", |data| Ok(evidence(&site.machine, data)))
        };
        get("https://issuer.example", &ca.replace('\n', "\r\n    "), 1).unwrap();
        assert_fails(get("https://issuer.example", &other_ca, 0), "invalid peer certificate");
        assert_fails(get("https://other.example", &ca, 0), "not valid for name");
        assert_fails(get("https://issuer.example", &ca, 3), "expired");
    }
    assert_fails(Server::new("https://issuer.example", None), "needs the certificate of its CA");
    assert_fails(Server::new("https://issuer.example", Some("ca.pem")), "not a file's name");
    for url in ["issuer.example:443", "http://issuer.example:99999", "http://user@issuer.example"] {
        assert_fails(Server::new(url, None), "wanted a URL");
    }
}

#[test]
fn no_token_is_sent_without_tls() {
    let site = Site::new();
    let service = site.serve("");
    let token = service.token(&site.machine, "strict").unwrap();
    assert_fails(
        Vault::log_in(&service.server(), "jwt", "role", &token),
        "the guest could read the token",
    );
    assert_fails(
        token.trustee_resource(&service.server(), "a/b/c"),
        "the guest could read the token",
    );
}

/// The stand-in does what the broker's source does: it encrypts to the token's `tee-pubkey`.
#[test]
fn the_client_opens_what_a_key_broker_encrypts_to_the_tokens_key() {
    let site = Site::new();
    let (service, ca) = (site.serve(""), certify(&site, "tls", P256));
    let token = service.token(&site.machine, "strict").unwrap();
    let key = Jwk::from_bytes(service.claims(&token).unwrap()["tee-pubkey"].to_string()).unwrap();
    let mut header = JweHeaderSet::new();
    header.set_content_encryption("A256GCM", true);
    let encrypter = ECDH_ES_A256KW.encrypter_from_jwk(&key).unwrap();
    let body = jwe::serialize_flattened_json(b"a resource", Some(&header), None, None, &encrypter)
        .unwrap();
    serde_json::from_str::<kbs_types::Response>(&body).unwrap();

    let chain = vec![CertificateDer::from_pem_file(site.path("tls.pem")).unwrap()];
    let secret = PrivateKeyDer::from_pem_file(site.path("tls.key")).unwrap();
    let config = server_builder().with_no_client_auth().with_single_cert(chain, secret).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let broker = Server::new("https://issuer.example", Some(&ca)).unwrap();
    let broker = broker.through(&listener.local_addr().unwrap().to_string());
    let server = std::thread::spawn(move || {
        let connection = rustls::ServerConnection::new(config.into()).unwrap();
        let mut stream = rustls::StreamOwned::new(connection, listener.accept().unwrap().0);
        let lines = BufReader::new(&mut stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        head
    });
    assert_eq!(token.trustee_resource(&broker, "default/key/1").unwrap(), b"a resource");
    let head = server.join().unwrap();
    assert_eq!(head[0], "GET /kbs/v0/resource/default/key/1 HTTP/1.1");
    assert!(head.contains(&format!("authorization: Bearer {}", token.expose())));
}
