//! Two enclaves on two chips attest each other, and a sealed secret moves from one to the other.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Command;
use std::time::Duration;

use nsgx_tests::{Output, Recorder, Running, Sandbox, Shell, bash, built, free_port, text};

const SECRET: &str = "a key worth moving";
const PASSPHRASE: &str = "a passphrase";

/// A vault's ports, which are the same in its guest and on the host.
#[derive(Clone, Copy)]
struct Ports {
    clients: u16,
    twins: u16,
}

impl Ports {
    fn new() -> Self {
        Self { clients: free_port(), twins: free_port() }
    }

    fn published(self) -> [String; 2] {
        [self.clients, self.twins].map(|port| format!("--publish={port}:{port}"))
    }

    /// What it says goes to the file `log-PORT`.
    fn start(self, vm: &mut Shell, name: &str) {
        let (Self { clients, twins }, runner) = (self, built("fortanix/bin/ftxsgx-runner"));
        let script = format!(
            ": >log-{clients}
            {runner:?} --signature coresident {name}.sgxs 127.0.0.1:{clients} 127.0.0.1:{twins} >>log-{clients} 2>&1 &
            until grep -q listening log-{clients}; do kill -0 $! || {{ cat log-{clients}; exit 1; }}; sleep 1; done"
        );
        vm.sh(&script).success();
    }

    /// Challenges the vault, and gives it a request with this file.
    fn ask(self, sandbox: &Sandbox, request: &str, rest: &str) -> Output {
        let client = format!("{:?} 127.0.0.1:{}", built("examples/vault-client"), self.clients);
        let script = format!(
            "key=$({client} challenge {} evidence); VAULT_PASSPHRASE='{PASSPHRASE}' {client} {request} $key {rest}",
            "11".repeat(32)
        );
        bash(&sandbox.dir(), &script)
    }

    /// Waits for the line that the vault writes about its next twin.
    fn next_twin(self, vm: &mut Shell, seen: &mut usize) -> String {
        *seen += 1;
        let line = format!("grep 'moving vault' log-{} | sed -n {seen}p | grep .", self.clients);
        vm.sh(&format!("for _ in $(seq 300); do {line} && exit; sleep 1; done; exit 1"))
            .success()
            .into()
    }
}

#[test]
fn a_secret_moves_to_a_twin_on_another_chip_and_to_nobody_else() {
    let sandbox = Sandbox::new();
    let [first, second, third] = [(); 3].map(|()| Ports::new());
    let (wire, other_state) = (Recorder::start(second.twins), sandbox.path("other chip"));
    let boot = |more: Vec<String>, vaults: &[Ports]| {
        let options: Vec<_> =
            vaults.iter().flat_map(|ports| ports.published()).chain(more).collect();
        sandbox.run(&options.iter().map(String::as_str).collect::<Vec<_>>()).shell()
    };
    let on_other_chip = || vec!["--state".into(), text(&other_state)];
    let mut here = boot(vec![format!("--forward=7001:{}", wire.port)], &[first]);
    let mut there = boot(on_other_chip(), &[second, third]);
    here.sh("true").success();
    there.sh("true").success();

    let states = [sandbox.state(), other_state.clone()];
    let [[monitor, key], [_, other_key]] = states.each_ref().map(|state| sandbox.monitor(state));
    let roots = states.map(|state| fs::read_to_string(state.join("trust-root.pem")).unwrap());
    assert_ne!(roots[0], roots[1]);
    let settings = |more: &str| {
        format!(
            "trust-roots = \"\"\"{}\"\"\"\npolicy = \"\"\"version = 1\nnot-before = 2026-01-01
            monitor = '{monitor}'\nid-key-digest = ['{key}', '{other_key}']\n{more}\"\"\"",
            roots.concat()
        )
    };
    let twin = sandbox.configure("moving-vault", "twin", &settings(""));
    // It would trust the others, so each refusal is theirs.
    sandbox.configure("moving-vault", "third", &settings(&format!("mrenclave = '{twin}'")));
    first.start(&mut here, "twin");
    second.start(&mut there, "twin");
    third.start(&mut there, "third");

    fs::write(sandbox.dir().join("secret"), SECRET).unwrap();
    first.ask(&sandbox, "seal", "<secret >sealed").success();
    second.ask(&sandbox, "unseal", "<sealed").failure(1, "it does not open");
    let send = |to: &str| first.ask(&sandbox, "move", &format!("127.0.0.1:7001 <sealed >{to}"));
    send("moved").success();
    let seen = &mut 0;
    assert!(second.next_twin(&mut there, seen).contains("sealed a twin's secret"));
    first.ask(&sandbox, "unseal", "<moved").failure(1, "it does not open");

    let mut replay = TcpStream::connect(("127.0.0.1", second.twins)).unwrap();
    replay.write_all(&wire.last_request()).and_then(|()| replay.shutdown(Shutdown::Write)).unwrap();
    let _ = replay.read_to_end(&mut Vec::new());
    let line = second.next_twin(&mut there, seen);
    assert!(line.contains("took nothing: cannot decrypt"), "{line}");

    wire.redirect(third.twins, Duration::ZERO);
    send("none").failure(1, "that is no twin: mrenclave");
    third.ask(&sandbox, "seal", "<secret >thirds").success();
    assert_ne!(
        third.ask(&sandbox, "move", &format!("127.0.0.1:{} <thirds", second.twins)).status,
        0
    );
    assert!(second.next_twin(&mut there, seen).contains("that is no twin: mrenclave"));

    // A relay puts its own key into a twin's certificate, and shows that to each end.
    let script = format!(
        "openssl s_client -connect 127.0.0.1:{0} </dev/null | openssl x509 -out genuine.pem
        openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out relay.key
        openssl x509 -in genuine.pem -signkey relay.key -out relay.pem
        openssl s_client -quiet -connect 127.0.0.1:{0} -cert relay.pem -key relay.key </dev/null || true",
        second.twins
    );
    bash(&sandbox.dir(), &script).success();
    assert!(second.next_twin(&mut there, seen).contains("took nothing"));
    assert!(second.next_twin(&mut there, seen).contains("it is relayed"));
    let (port, mut relay) = (free_port(), Command::new("openssl"));
    relay.args(["s_server", "-cert", "relay.pem", "-key", "relay.key", "-accept"]);
    let mut relay =
        Running::start(relay.arg(format!("127.0.0.1:{port}")).current_dir(sandbox.dir()));
    relay.expect("ACCEPT");
    wire.redirect(port, Duration::ZERO);
    send("none").failure(1, "it is relayed");
    assert!(!wire.has_seen(SECRET) && !wire.has_seen(PASSPHRASE));
    here.finish();
    there.finish();

    let restarted = Ports::new();
    let mut there = boot(on_other_chip(), &[restarted]);
    restarted.start(&mut there, "twin");
    assert_eq!(restarted.ask(&sandbox, "unseal", "<moved").success(), SECRET);
    there.finish();
}
