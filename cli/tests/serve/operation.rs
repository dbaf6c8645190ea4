//! Starting, reloading, rotating keys and stopping.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use nsgx_secrets::{Server, Token};
use nsgx_tests::{Signal, bash, root};
use serde_json::json;

use crate::tokens::{P256, certify, request};
use crate::{Site, assert_fails, evidence};

#[test]
fn it_does_not_start_on_settings_that_are_unsafe_or_broken() {
    let site = Site::new();
    let fails = |flags: &str, why: &str| site.nsgx(&format!("serve {flags}")).failure(2, why);
    // No interface has this address, so even a start that went wrong would not listen on it.
    let beyond = "--policies policies --keys keys --listen 192.0.2.1:1";
    fails(beyond, "is not loopback");
    fails(&format!("{beyond} --plain-http"), "--issuer");
    fails(
        &format!("{beyond} --plain-http --issuer https://a.example"),
        "cannot listen on 192.0.2.1:1",
    );
    fails(&format!("{beyond} --issuer a.example"), "wanted a URL");
    let fails = |flags: &str, why: &str| fails(&format!("{flags} --listen 127.0.0.1:0"), why);
    fails("--policies policies --keys missing", "nsgx rotate-keys missing");
    fails("--policies policies --keys root", "not a whole file of keys");
    fails("--policies . --keys keys", "no file NAME.toml");
    fails("--policies policies --keys keys --token-lifetime 3601", "3600");
    certify(&site, "one", P256);
    certify(&site, "two", P256);
    fails(
        "--policies policies --keys keys --tls-cert one.pem --tls-key two.key",
        "is not the key of",
    );
    for (name, text, why) in [
        ("open", "version = 1", "open.toml: no monitor is named"),
        ("typo", "version = 1\nmrenclaf = 1", "typo.toml: line 2"),
        ("two words", "version = 1", "wanted a name"),
    ] {
        let path = site.path(&format!("policies/{name}.toml"));
        fs::write(&path, text).unwrap();
        fails("--policies policies --keys keys", why);
        fs::remove_file(path).unwrap();
    }
    assert!(site.nsgx("serve --help").success().contains("[default: 127.0.0.1:8439]"));
}

#[test]
fn policies_are_reloaded_and_a_broken_one_admits_nobody() {
    let site = Site::new();
    let mut service = site.serve("");
    site.policy("new", "");
    site.policy("strict", "product = 'Turin'");
    service.running.expect_stderr("reloaded the policies");
    service.token(&site.machine, "new").unwrap();
    assert_fails(service.token(&site.machine, "strict"), "fails product");

    site.policy("new", "product = Turin");
    service.running.expect_stderr("reloaded the policies");
    assert_fails(service.token(&site.machine, "new"), "the policy is broken");
    assert_eq!(service.ask("/healthz", None), (200, "ok\n".into()));

    fs::write(site.path("policies/strict.toml"), "version = 1").unwrap();
    service.running.expect_stderr("strict.toml: no monitor is named");
    service.running.expect_stderr("reloaded the policies");
    assert_eq!(service.ask("/healthz", None).0, 503);

    fs::remove_dir_all(site.path("policies")).unwrap();
    service.running.expect_stderr("reloaded the policies");
    assert_fails(service.token(&site.machine, "strict"), "there is no policy");
    assert_eq!(service.ask("/healthz", None).0, 503);
}

#[test]
fn a_new_revocation_list_and_a_new_certificate_take_effect() {
    let site = Site::new();
    let list = |revoked: &[u8]| {
        fs::write(site.path("list"), site.machine.root.list(revoked, Some("2049-01-01"))).unwrap()
    };
    list(&[]);
    certify(&site, "tls", P256);
    let mut service = site
        .serve("--crl list --issuer https://issuer.example --tls-cert tls.pem --tls-key tls.key");
    let ca = certify(&site, "tls", P256);
    service.running.expect_stderr("reloaded the TLS certificate");
    let server =
        Server::new("https://issuer.example", Some(&ca)).unwrap().through(&service.address);
    let get = || Token::get(&server, "strict", "vault", |data| Ok(evidence(&site.machine, data)));
    get().unwrap();
    list(&[2]);
    service.running.expect_stderr("reloaded the certificates");
    assert_fails(get(), "fails revocation");
    fs::write(site.path("list"), "half a list").unwrap();
    service.running.expect_stderr("kept the certificates");
    assert_fails(get(), "fails revocation");
}

#[test]
fn a_rotation_breaks_no_token_and_no_nonce() {
    let site = Site::new();
    let mut service = site.serve("--nonce-lifetime 3600");
    let signer = |token: &Token| token.expose().split('.').next().unwrap().to_owned();
    let (old, pending) =
        (service.token(&site.machine, "strict").unwrap(), request(&site, &service).0);
    for (after, has_changed) in [(3000, false), (0, true)] {
        site.nsgx(&format!("rotate-keys keys --after {after}")).success();
        service.running.expect_stderr("reloaded the keys");
        let new = service.token(&site.machine, "strict").unwrap();
        assert_eq!(signer(&new) != signer(&old), has_changed);
        assert!(service.claims(&new).is_some() && service.claims(&old).is_some());
        assert_eq!(service.ask("/v1/token", Some(&json!(pending).to_string())).0, 200);
    }
    let published = service.json("/.well-known/jwks.json", None);
    assert_eq!(published["keys"].as_array().unwrap().len(), 3);
    assert!(published["keys"][0].get("d").is_none());

    // A new file revokes all that the old keys signed.
    bash(&site.path(""), &format!("{} rotate-keys new; mv new keys", crate::NSGX)).success();
    service.running.expect_stderr("reloaded the keys");
    assert!(service.claims(&old).is_none());
}

#[test]
fn a_file_of_keys_of_version_1_opens_and_another_is_left_alone() {
    let site = Site::new();
    let stored = fs::read_to_string(root().join("tests/fixtures/serve-keys-1.json")).unwrap();
    fs::write(site.path("keys"), &stored).unwrap();
    assert_eq!(
        site.serve("").json("/.well-known/jwks.json", None)["keys"][0]["kid"],
        "7jEsmVngR3ycqe6wA-9iNFPJlKfETvBjvusak7LIxGA"
    );
    for (text, why) in
        [(&stored.replace(": 1,", ": 2,")[..], "has version 2"), (&stored[..99], "not a whole")]
    {
        fs::write(site.path("keys"), text).unwrap();
        site.nsgx("rotate-keys keys").failure(2, why);
        assert_eq!(fs::read_to_string(site.path("keys")).unwrap(), text);
    }
    std::os::unix::fs::symlink("unmounted/keys", site.path("link")).unwrap();
    site.nsgx("rotate-keys link").failure(2, "is missing");
    assert!(site.path("link").is_symlink());
}

#[test]
fn files_that_windows_has_saved_will_do() {
    let site = Site::new();
    let ca = certify(&site, "tls", P256);
    let script = r"cat ca.pem >>tls.pem; sed -i '1s/^/\xef\xbb\xbf/; s/$/\r/' tls.pem
        for file in tls.key keys policies/strict.toml; do iconv -t utf-16 $file >new; mv new $file; done";
    bash(&site.path(""), script).success();
    let service =
        site.serve("--issuer https://issuer.example --tls-cert tls.pem --tls-key tls.key");
    let server =
        Server::new("https://issuer.example", Some(&ca)).unwrap().through(&service.address);
    Token::get(&server, "strict", "vault", |data| Ok(evidence(&site.machine, data))).unwrap();
}

#[test]
fn no_token_is_given_that_the_log_does_not_have() {
    let site = Site::new();
    let mut service = site.serve_with_log("", "/dev/full");
    assert_fails(service.token(&site.machine, "strict"), "can't be logged");
    service.running.expect_stderr("No space left");
    assert_eq!(service.ask("/healthz", None), (503, "the log can't be written\n".into()));
}

#[test]
fn metrics_count_decisions_and_take_no_label_from_a_client() {
    let site = Site::new();
    let service = site.serve("");
    service.token(&site.machine, "strict").unwrap();
    assert_fails(service.token(&site.machine, "made-up"), "404");
    let (_, metrics) = service.ask("/metrics", None);
    for line in [
        r#"nsgx_decisions_total{policy="strict",outcome="issued"} 1"#,
        r#"nsgx_decisions_total{policy="",outcome="unknown-policy"} 1"#,
        "nsgx_nonces_total 2",
        "nsgx_decision_seconds_count 2",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} in {metrics}");
    }
}

#[test]
fn sigterm_lets_a_request_that_has_begun_finish() {
    let site = Site::new();
    let service = site.serve("--client-timeout 600");
    let body = json!(request(&site, &service).0).to_string();
    let (mut client, mut answer) = (TcpStream::connect(&service.address).unwrap(), String::new());
    write!(
        client,
        "POST /v1/token HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        body.len()
    )
    .unwrap();
    client.read_exact(&mut [0; 25]).unwrap();
    service.running.signal(Signal::SIGTERM);
    while TcpStream::connect(&service.address).is_ok() {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    client.write_all(body.as_bytes()).and_then(|()| client.read_to_string(&mut answer)).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    service.running.wait().success();
}
