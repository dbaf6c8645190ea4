//! An enclave gets a secret from the real Vault, through `nsgx serve`, and nobody else does.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nsgx_tests::vault::{SECRET, SECRETS_HASH, Vault};
use nsgx_tests::{Recorder, Running, Sandbox, bash, built, free_port, nsgx, output, start_service};

fn port(url: &str) -> u16 {
    url.rsplit(':').next().unwrap().parse().unwrap()
}

#[test]
fn only_the_right_enclave_gets_the_secret_and_the_guest_sees_nothing() {
    let sandbox = Sandbox::new();
    let Some(vault) = Vault::start(&sandbox) else { return };
    let (to_issuer, to_vault) = (Recorder::start(0), Recorder::start(vault.port));
    let forward = |port, to: &Recorder| format!("--forward={port}:{}", to.port);
    let mut vm = sandbox.run(&[&forward(8439, &to_issuer), &forward(8200, &to_vault)]).shell();
    vm.sh("true").success();

    // The issuer has no TLS, so that the guest sees as much as it ever could.
    let issuer = format!("http://127.0.0.1:{}", to_issuer.port);
    let enclave = |name: &str, policy: &str, consumer: &str, role: &str| {
        let settings = format!(
            "issuer = '{issuer}'\npolicy = '{policy}'\nconsumer = '{consumer}'\nrole = '{role}'
            vault = 'https://localhost:8200'\nvault-ca = '''{}'''
            path = 'secret/data/payments'\nfield = 'password'\n# {name}",
            vault.ca
        );
        sandbox.configure("vault-secret", name, &settings)
    };
    let right = enclave("right", "payments", "vault", "payments");
    let sibling = enclave("sibling", "payments", "vault", "payments");
    enclave("stranger", "payments", "vault", "payments");
    let lax = enclave("lax", "lax", "vault", "payments");
    let elsewhere = enclave("elsewhere", "payments", "broker", "payments");

    let folder = sandbox.path("service");
    fs::create_dir_all(folder.join("policies")).unwrap();
    let [monitor, key] = sandbox.monitor(&sandbox.state());
    let start = format!("version = 1\nmonitor = '{monitor}'\nid-key-digest = '{key}'\n");
    let policies = [
        ("payments", format!("mrenclave = ['{right}', '{sibling}', '{elsewhere}']")),
        ("lax", format!("mrenclave = '{lax}'\nallow-debug-enclave = true")),
    ];
    for (name, lines) in policies {
        fs::write(folder.join(format!("policies/{name}.toml")), start.clone() + &lines).unwrap();
    }
    let rotate = || output(nsgx().current_dir(&folder).args(["rotate-keys", "keys", "--after=0"]));
    rotate().success();
    let root: PathBuf = sandbox.state().join("trust-root.pem");
    let serve = |more: &[&str]| {
        let line =
            ["serve", "--policies=policies", "--keys=keys", "--issuer", &issuer, "--trust-root"];
        start_service(nsgx().current_dir(&folder).args(line).arg(&root).args(more))
    };
    let (mut service, url) = serve(&[]);
    to_issuer.redirect(port(&url), Duration::ZERO);
    // The last two have an MRENCLAVE that the role takes, so only their audience can fail.
    vault.trust(&issuer, "", &[&right, &lax, &elsewhere]);

    let runner = built("fortanix/bin/ftxsgx-runner");
    let mut run = |name: &str, signature: &str| {
        vm.sh(&format!(
            "{runner:?} --signature {signature} {name}.sgxs 127.0.0.1:8439 127.0.0.1:8200"
        ))
    };
    assert!(run("right", "coresident").success().contains(SECRETS_HASH));
    service.expect(r#""outcome":"issued""#);

    // The request can be sent again, and gives what only that enclave could have read.
    let mut replay = TcpStream::connect(("127.0.0.1", to_issuer.port)).unwrap();
    let (request, mut answer) = (to_issuer.last_request(), [0; 12]);
    assert!(request.starts_with(b"POST /v1/token"));
    replay.write_all(&request).and_then(|()| replay.read_exact(&mut answer)).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 200");

    run("stranger", "coresident").failure(255, "403 Forbidden: the evidence fails mrenclave");
    run("right", "dummy").failure(255, "403 Forbidden: the evidence fails debug-enclave");
    run("sibling", "coresident")
        .failure(255, "mrenclave\" does not match any associated bound claim");
    run("lax", "dummy").failure(255, "audience claim does not match");
    run("elsewhere", "coresident").failure(255, "audience claim does not match");

    let (_hasty, hasty) = serve(&["--nonce-lifetime=1"]);
    to_issuer.redirect(port(&hasty), Duration::from_millis(2100));
    run("right", "coresident").failure(255, "the nonce has lapsed");
    to_issuer.redirect(port(&url), Duration::ZERO);

    // The guest poses as Vault, with a certificate for the right name from a CA of the right name.
    let subject =
        "openssl x509 -in vault/vault-ca.pem -noout -subject -nameopt compat | cut -d= -f2-";
    let script = format!(
        r#"new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        $new -subj "$({subject})" -keyout ca.key -out ca.pem
        $new -subj /CN=localhost -keyout poser.key -out poser.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false"#
    );
    bash(&sandbox.path(""), &script).success();
    let poser_port = free_port();
    let mut poser = Command::new("openssl");
    poser.args(["s_server", "-cert", "poser.pem", "-key", "poser.key", "-naccept", "1", "-accept"]);
    let mut poser =
        Running::start(poser.arg(format!("127.0.0.1:{poser_port}")).current_dir(sandbox.path("")));
    poser.expect("ACCEPT");
    to_vault.redirect(poser_port, Duration::ZERO);
    run("right", "coresident").failure(255, "invalid peer certificate");
    let heard = poser.wait();
    assert!(!heard.stdout.contains("POST") && !heard.stdout.contains("jwt"), "{heard}");
    to_vault.redirect(vault.port, Duration::ZERO);

    // Vault learns of a new key by itself.
    rotate().success();
    service.expect_stderr("reloaded the keys");
    assert!(run("right", "coresident").success().contains(SECRETS_HASH));

    // Each token starts so, and each of Vault's.
    let jwt = "eyJhbGciOiJFUzI1Ni";
    assert!(to_issuer.has_seen("ciphertext"), "the recorder can see text");
    service.signal(nsgx_tests::Signal::SIGTERM);
    let log = service.wait();
    for text in [jwt, "hvs.", SECRET] {
        assert!(
            !to_issuer.has_seen(text) && !to_vault.has_seen(text) && !log.success().contains(text),
            "{text}"
        );
    }
    vm.finish();
}
