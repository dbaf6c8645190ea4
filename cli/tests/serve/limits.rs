//! Clients that send too much, too slowly, or nonsense.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use nsgx_attestation_support::forge::Machine;
use nsgx_attestation_support::servers::{MockKds, Reply, files};
use nsgx_secrets::Token;
use nsgx_tests::Running;
use nsgx_token::{Bytes, PublicKey};
use serde_json::json;

use crate::tokens::{P256, certify, request};
use crate::{ISSUER, Service, Site, assert_fails, evidence};

fn connect(service: &Service) -> TcpStream {
    let client = TcpStream::connect(&service.address).unwrap();
    // It only catches a hang.
    client.set_read_timeout(Some(Duration::from_secs(300))).unwrap();
    client
}

/// All that comes back before the service hangs up.
fn answer_to(service: &Service, request: &str) -> String {
    let (mut client, mut answer) = (connect(service), String::new());
    let _ = client.write_all(request.as_bytes());
    let ended = client.read_to_string(&mut answer);
    assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    answer
}

#[test]
fn a_large_or_a_slow_request_is_refused() {
    let site = Site::new();
    let mut service = site.serve("--client-timeout 1");
    let start = "POST /v1/token HTTP/1.1\r\n";
    let chunk = format!("transfer-encoding: chunked\r\n\r\n8001\r\n{}", "a".repeat(0x8001));
    for (rest, status, outcome) in [
        ("content-length: 32769\r\n\r\n", "413", "too-large"),
        (&chunk, "413", "too-large"),
        ("content-length: 32768\r\n\r\n{", "408", "too-slow"),
    ] {
        let answer = answer_to(&service, &format!("{start}{rest}"));
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
        assert_eq!(service.next_decision()["outcome"], outcome);
    }
    assert!(
        answer_to(&service, &format!("{start}a: {}", "a".repeat(16 << 10)))
            .starts_with("HTTP/1.1 431")
    );
    assert_eq!([answer_to(&service, start), answer_to(&service, "")], ["", ""]);

    certify(&site, "tls", P256);
    let with_tls = site.serve("--client-timeout 1 --tls-cert tls.pem --tls-key tls.key");
    assert_eq!(answer_to(&with_tls, "\x16\x03"), "");
}

#[test]
fn past_the_limit_a_client_is_turned_away_at_once() {
    let site = Site::new();
    let service = site.serve("--max-connections 2 --client-timeout 3600");
    let [mut first, _second] = [(); 2].map(|()| connect(&service));
    assert_eq!(answer_to(&service, ""), "");
    let mut metrics = String::new();
    first
        .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
        .and_then(|()| first.read_to_string(&mut metrics))
        .unwrap();
    assert!(metrics.contains("nsgx_dropped_connections_total 1\n"), "{metrics}");
}

#[test]
fn requests_of_clients_that_have_hung_up_do_not_pile_up_behind_a_stalled_log() {
    let site = Site::new();
    // Nobody reads the pipe, and it is full.
    let fill =
        "mkfifo log; exec 3<>log; dd if=/dev/zero of=log oflag=nonblock bs=1; echo full; sleep 900";
    let mut holder =
        Running::start(Command::new("sh").args(["-c", fill]).current_dir(site.path("")));
    holder.expect("full");
    let service = site.serve_with_log("--max-connections 4", "log");
    let is_busy = |_| {
        let mut client = connect(&service);
        let _ = client.write_all(b"POST /v1/token HTTP/1.1\r\ncontent-length: 0\r\n\r\n");
        std::thread::sleep(Duration::from_millis(100));
        drop(client);
        answer_to(&service, "GET /healthz HTTP/1.0\r\n\r\n")
            .ends_with("too many requests are waiting\n")
    };
    assert!((0..1000).any(is_busy));
    assert_eq!(service.ask("/v1/token", Some("")).0, 503);
}

#[test]
fn nonsense_gets_a_reason_and_one_plain_line_in_the_log() {
    let site = Site::new();
    let service = site.serve("");
    let (mut off_curve, _) = request(&site, &service);
    off_curve.key = PublicKey([4; 65]);
    off_curve.evidence = Bytes(evidence(&site.machine, &off_curve.report_data(ISSUER)));
    let with = |name: &str, value| {
        let mut request = json!(off_curve);
        request[name] = value;
        request.to_string()
    };
    for (body, why) in [
        (String::new(), "EOF"),
        (with("\x1b[2J\n\u{9b}", json!(1)), "unknown field"),
        (with("nonce", json!("a+b=")), "base64url"),
        (with("key", json!({ "kty": "EC", "crv": "P-384", "x": "", "y": "" })), "P-256"),
        (with("evidence", json!("AAAA")), "wanted raw nsgx evidence"),
        (json!(off_curve).to_string(), "no point of P-256"),
        (
            json!(service.token(&site.machine, "strict").unwrap().expose()).to_string(),
            "not a request",
        ),
    ] {
        let (status, answer) = service.ask("/v1/token", Some(&body));
        assert!(status == 400 && answer.contains(why), "{answer}");
    }
    service.running.signal(nsgx_tests::Signal::SIGINT);
    let log = service.running.wait();
    assert_eq!(log.success().lines().count(), 8);
    assert!(
        log.stdout.is_ascii() && !log.stdout.contains('\x1b') && !log.stdout.contains("eyJ"),
        "{log}"
    );
}

#[test]
fn made_up_chips_that_stall_the_key_server_hold_up_no_known_one() {
    let site = Site::new();
    let (chain, list) = (site.machine.chain(), site.machine.root.list(&[], Some("2049-01-01")));
    let is_known = |path: &str| !path.contains('?') || path.contains("c1c1");
    let kds = MockKds::start(move |path| {
        if is_known(path) { files(path, &chain, Some(&list)) } else { Reply::Silence }
    });
    let service = site.serve(&format!("--fetch --kds-url {} --timeout 3600", kds.url));
    let get = |server, machine: Machine| {
        let bare = |data: &[u8; 64]| {
            Ok(machine.with(|m| m.enclave.report_data = *data).evidence_with(&[]))
        };
        Token::get(&server, "strict", "vault", bare).map(drop).map_err(|error| error.to_string())
    };
    get(service.server(), site.machine.clone()).unwrap();

    let (done, results) = std::sync::mpsc::channel();
    for chip in 1..=17 {
        let made_up = site.machine.with(|m| m.report.chip_id = [chip; 64]);
        let (server, done) = (service.server(), done.clone());
        std::thread::spawn(move || done.send(get(server, made_up)));
    }
    assert_fails(results.recv().unwrap().map_err(Into::into), "503");
    get(service.server(), site.machine.clone()).unwrap();
}
