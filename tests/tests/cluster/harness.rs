//! A control plane on this host, and nodes that are guests.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use nsgx_tests::{Output, Running, Sandbox, output, root, text};
use serde_json::Value;

/// This host, as the nodes reach it.
pub const HERE: &str = "192.168.77.1";
/// An emulated node takes minutes over each step.
const PATIENCE: Duration = Duration::from_secs(1800);

pub struct Cluster {
    pub sandbox: Sandbox,
    started: Instant,
    _control_plane: Running,
}

pub struct Node {
    pub name: String,
    /// The root of its chip's certificates.
    pub trust_root: PathBuf,
    _vm: Running,
}

fn out(name: &str) -> PathBuf {
    root().join("target/cluster").join(name)
}

fn shell(sandbox: &Sandbox, script: &str) -> Command {
    let folders = ["cluster/bin", "tools/debian", "release", "examples"]
        .map(|it| text(root().join("target").join(it)));
    let mut command = Command::new("bash");
    command.args(["-eo", "pipefail", "-c", script]).current_dir(sandbox.dir());
    command
        .env("PATH", format!("{}:/usr/sbin:/usr/bin", folders.join(":")))
        .env("HOME", sandbox.path("home"));
    command.env("ROOT", root()).env("OUT", out("")).env("INTEL", out("intel")).env("HERE", HERE);
    command.env("KUBECONFIG", sandbox.dir().join("super-admin.conf"));
    command
}

impl Cluster {
    pub fn start() -> Self {
        assert!(std::env::var_os("NSGX_TEST_OWN_NETWORK").is_some(), "run `make test-cluster`");
        let (sandbox, started) = (Sandbox::new(), Instant::now());
        fs::create_dir_all(out("logs")).unwrap();
        let mut control_plane = Running::start(&mut shell(
            &sandbox,
            r#""$ROOT/tests/cluster/control-plane.sh" . "$OUT/logs""#,
        ));
        control_plane.expect("ready\n");
        Self { sandbox, started, _control_plane: control_plane }
    }

    /// It has `$ROOT`, `$OUT`, `$HERE` and `$INTEL`, the folder of Intel's manifests.
    pub fn command(&self, script: &str) -> Command {
        shell(&self.sandbox, script)
    }

    pub fn attempt(&self, script: &str) -> Output {
        output(&mut self.command(script))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.attempt(script).success().trim().into()
    }

    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.sh(&format!("kubectl get -o json {what}"))).unwrap()
    }

    /// Waits for something to be there, and says when it was.
    #[track_caller]
    pub fn wait<T>(&self, what: &str, mut find: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(found) = find() {
                println!("{:5} s: {what}", self.started.elapsed().as_secs());
                return found;
            }
            let state =
                || self.attempt("kubectl get -A -o wide nodes,pods; kubectl events -A | tail -40");
            assert!(start.elapsed() < PATIENCE, "never true: {what}\n{}", state());
            thread::sleep(Duration::from_secs(5));
        }
    }

    /// Waits for a script to print something.
    #[track_caller]
    pub fn wait_for(&self, what: &str, script: &str) -> String {
        self.wait(what, || {
            let ended = self.attempt(script);
            Some(ended.stdout.trim().to_owned())
                .filter(|text| ended.status == 0 && !text.is_empty())
        })
    }

    /// Boots copies of one disk, each on a chip of its own, and waits until they have joined.
    pub fn add_nodes(&self, count: usize) -> Vec<Node> {
        self.sh(r#"kubeadm token create | "$ROOT/packaging/node.sh" join "$OUT/tree" https://$HERE pki/ca.crt
            "$ROOT/packaging/disk.sh" pack "$OUT/tree" node.img 6G"#);
        let boot = |number| {
            let [disk, tap, state] = ["disk", "tap", "chip"].map(|it| format!("{it}{number}"));
            self.sh(&format!("cp --sparse=always node.img {disk}"));
            let log = text(out(&format!("logs/node{number}.log")));
            let sizes = "--memory 1536M --epc 32M --timeout 7200 --image nsgx.igvm".split(' ');
            let options = ["--disk", &disk, "--tap", &tap, "--state", &state, "--boot-log", &log];
            let mut vm =
                self.sandbox.run(&options.into_iter().chain(sizes).collect::<Vec<_>>()).start(&[]);
            let trust_root = self.sandbox.dir().join(state).join("trust-root.pem");
            move || {
                vm.expect("root@");
                vm.send("echo name=nsgx-$(head -c 12 /etc/machine-id).; journalctl -fp warning\n");
                vm.expect("name=nsgx-$");
                vm.expect("name=");
                Node { name: vm.expect("."), trust_root, _vm: vm }
            }
        };
        let booting: Vec<_> = (0..count).map(boot).collect();
        let nodes: Vec<_> = booting.into_iter().map(|finish| finish()).collect();
        for Node { name, .. } in &nodes {
            self.wait_for(
                &format!("{name} is ready"),
                &format!("kubectl wait --timeout=0 --for=condition=Ready node/{name}"),
            );
            let route =
                r#"{.spec.podCIDR} via {.status.addresses[?(@.type=="InternalIP")].address}"#;
            self.sh(&format!("ip route add $(kubectl get node {name} -o 'jsonpath={route}')"));
        }
        nodes
    }

    /// What Prometheus would get from a node's agent.
    pub fn metrics(&self, node: &str) -> Metrics {
        let agent = format!(
            "kubectl get pod -n nsgx-system --field-selector spec.nodeName={node} -o 'jsonpath={{..podIP}}'"
        );
        Metrics(self.attempt(&format!("curl -sSf -m 60 http://$({agent}):9439/metrics")).stdout)
    }
}

#[derive(Debug)]
pub struct Metrics(String);

impl Metrics {
    /// The sample of that name whose labels have this text.
    pub fn get(&self, name: &str, labels: &str) -> Option<u64> {
        let is_it =
            |line: &&str| line.split(['{', ' ']).next() == Some(name) && line.contains(labels);
        self.0.lines().find(is_it)?.rsplit(' ').next()?.parse().ok()
    }
}
