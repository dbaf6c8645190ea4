//! The main job: the demo, what the verifier makes of real evidence, and who can unseal.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use nsgx_abi::evidence::{Evidence, SIGNED_SIZE};
use nsgx_abi::snp::number::Number;
use nsgx_tests::{
    Output, Run, Running, Sandbox, Shell, built, free_port, nsgx, output, root, text,
};

const SECRET: &str = "a secret worth keeping";
const DOES_NOT_OPEN: &str = "it does not open";

fn measure(file: &Path, field: &str) -> String {
    output(nsgx().args(["measure", "--field", field]).arg(file)).success().trim_end().into()
}

#[test]
fn the_demo_leaves_evidence_that_verifies_only_as_it_is() {
    let sandbox = Sandbox::new();
    let folder = sandbox.dir();
    let demo = output(Command::new(root().join("scripts/demo.sh")).arg(&folder));
    for account in ["SNP running at VMPL1", "nsgx.ko is loaded", "unsealed", "stopped the VM"] {
        assert!(demo.success().contains(account), "{account}: {demo}");
    }

    let verify = |evidence: &str, options: &[&str]| {
        output(nsgx().current_dir(&folder).args(["verify", evidence]).args(options))
    };
    let trusting = ["--policy", "policy.toml", "--trust-root", "trust-root.pem"];
    let trusted = verify("evidence.bin", &trusting);
    let passed: Vec<_> = (trusted.success().lines())
        .filter_map(|line| line.strip_prefix("ok ")?.split_whitespace().next())
        .collect();
    let checks = "certificate-chain report-signature monitor-vmpl monitor id-key-digest \
                  aik-binding enclave-signature debug-enclave mrenclave report-data";
    for check in checks.split(' ') {
        assert!(passed.contains(&check), "{check}: {trusted}");
    }

    verify("evidence.bin", &trusting[..2]).failure(1, "trust-root");
    for (check, size) in
        [("report-data", 64), ("mrenclave", 32), ("monitor", 48), ("id-key-digest", 48)]
    {
        let wrong = [&format!("--{check}"), &*"5a".repeat(size)];
        verify("evidence.bin", &[&trusting[..], &wrong].concat()).failure(1, check);
    }
    let policy = fs::read_to_string(folder.join("policy.toml")).unwrap();
    let lines: Vec<_> = policy.lines().filter(|line| !line.starts_with("id-key")).collect();
    fs::write(folder.join("no-key.toml"), lines.join("\n")).unwrap();
    verify("evidence.bin", &["--policy", "no-key.toml", "--trust-root", "trust-root.pem"])
        .failure(1, "id-key-digest");

    // One bit of each byte that is signed, or is part of a signature.
    let evidence = fs::read(folder.join("evidence.bin")).unwrap();
    let snp_signature =
        std::mem::offset_of!(Evidence, snp_report) + nsgx_abi::snp::report::SIGNED_SIZE;
    for at in (0..SIGNED_SIZE).chain(SIGNED_SIZE + 4..snp_signature + 2 * size_of::<Number>()) {
        let mut changed = evidence.clone();
        changed[at] ^= 1 << (at % 8);
        fs::write(folder.join("changed.bin"), changed).unwrap();
        let result = verify("changed.bin", &trusting);
        assert!((1..=3).contains(&result.status), "byte {at}: {result}");
    }
}

/// A VM in which vaults can be started, each on a port of its own.
struct Machine<'a> {
    sandbox: &'a Sandbox,
    vm: Shell,
    ports: Vec<u16>,
}

impl<'a> Machine<'a> {
    fn boot(sandbox: &'a Sandbox, options: &[&str], change: impl FnOnce(Run) -> Run) -> Self {
        let ports: Vec<u16> = (0..4).map(|_| free_port()).collect();
        let published: Vec<_> =
            ports.iter().map(|port| format!("--publish={port}:{port}")).collect();
        let options = [options, &published.iter().map(String::as_str).collect::<Vec<_>>()].concat();
        Self { sandbox, vm: change(sandbox.run(&options)).shell(), ports }
    }

    /// Starts a vault and challenges it. `signature` is as for `ftxsgx-runner`.
    fn vault(&mut self, enclave: &Path, signature: &str) -> Vault {
        let (port, runner) = (self.ports.pop().unwrap(), built("fortanix/bin/ftxsgx-runner"));
        let script = format!(
            "mkfifo /tmp/{port}
            {runner:?} --signature {signature} {enclave:?} 127.0.0.1:{port} >/tmp/{port} 2>&1 &
            head -n 1 /tmp/{port}"
        );
        let started = self.vm.sh(&script);
        assert!(started.success().contains("listening"), "{started}");
        let evidence = self.sandbox.path(&format!("evidence-{port}.bin"));
        let mut vault = Vault { port, key: String::new(), evidence };
        let challenge = ["challenge", &"11".repeat(32), &text(&vault.evidence)];
        vault.key = output(vault.client().args(challenge)).success().trim_end().into();
        vault
    }
}

struct Vault {
    port: u16,
    key: String,
    evidence: PathBuf,
}

impl Vault {
    fn client(&self) -> Command {
        let mut command = Command::new(built("examples/vault-client"));
        command.arg(format!("127.0.0.1:{}", self.port)).env("VAULT_PASSPHRASE", "passphrase");
        command
    }

    fn seal(&self, file: &Path) {
        let mut command = Command::new("sh");
        let client = self.client();
        command.args(["-c", r#"exec "$@" >"$0""#]).arg(file).arg(client.get_program());
        command.args(client.get_args()).args(["seal", &self.key]);
        let running = Running::start(command.env("VAULT_PASSPHRASE", "passphrase"));
        running.send(SECRET);
        running.wait().success();
    }

    fn unseal(&self, sealed: &[u8]) -> Output {
        let running = Running::start(self.client().args(["unseal", &self.key]));
        running.send(sealed);
        running.wait()
    }

    /// Verifies its evidence as that of this image and of the example's enclave.
    fn verify(&self, sandbox: &Sandbox, image: &Path) -> Output {
        let mut command = nsgx();
        command.arg("verify").arg(&self.evidence).args(["--any-report-data", "--trust-root"]);
        command.arg(sandbox.state().join("trust-root.pem"));
        command.args(["--monitor", &measure(image, "launch-digest")]);
        command.args(["--id-key-digest", &measure(image, "id-key-digest")]);
        command.args(["--mrenclave", &measure(&built("examples/key-vault.sgxs"), "mrenclave")]);
        output(&mut command)
    }
}

/// The vault with other contents and the same signer, and with the same contents and another.
fn other_enclaves(sandbox: &Sandbox) -> [PathBuf; 2] {
    let script = r#"set -e
        "$1" "$3/key-vault.elf" --heap-size 0x80000 --stack-size 0x20000 --threads 3 -o other.sgxs
        "$3/sign-enclave" "$2" other.sgxs other.sig
        cp "$3/key-vault.sgxs" resigned.sgxs
        openssl genrsa -3 -out key.pem 3072
        "$3/sign-enclave" key.pem resigned.sgxs resigned.sig"#;
    let files = ["fortanix/bin/ftxsgx-elf2sgxs", "examples-build/signing-key.pem", "examples"];
    let mut command = Command::new("sh");
    output(command.current_dir(sandbox.dir()).args(["-c", script, "sh"]).args(files.map(built)))
        .success();
    ["other.sgxs", "resigned.sgxs"].map(|name| sandbox.dir().join(name))
}

/// nsgx's files, with the monitor of another build.
fn rebuilt_library(sandbox: &Sandbox) -> PathBuf {
    let folder = sandbox.path("rebuilt");
    fs::create_dir(&folder).unwrap();
    symlink(built("tests/rebuilt/monitor.elf"), folder.join("monitor.elf")).unwrap();
    for name in ["OVMF.fd", "emulator.bin", "vmlinuz", "initrd.img"] {
        symlink(built("lib/nsgx").join(name), folder.join(name)).unwrap();
    }
    folder
}

fn image(sandbox: &Sandbox, library: &Path, name: &str) -> PathBuf {
    let (file, key) = (sandbox.path(name), sandbox.state().join("id-key.pem"));
    let mut command = nsgx();
    command.env("NSGX_LIB", library).args(["image", "--id-key"]).arg(key).arg("-o").arg(&file);
    output(&mut command).success();
    file
}

/// The demo shows the plain reboot.
#[test]
fn a_sealed_secret_opens_only_for_the_same_enclave_chip_and_id_key() {
    let sandbox = Sandbox::new();
    let enclave = built("examples/key-vault.sgxs");

    let mut machine = Machine::boot(&sandbox, &[], |run| run);
    let vault = machine.vault(&enclave, "coresident");
    let first_image = image(&sandbox, &built("lib/nsgx"), "first.igvm");
    vault.verify(&sandbox, &first_image).success();
    vault.seal(&sandbox.path("sealed"));
    let sealed = fs::read(sandbox.path("sealed")).unwrap();
    assert!(!String::from_utf8_lossy(&sealed).contains(SECRET));
    assert_eq!(vault.unseal(&sealed).success(), SECRET);

    let [other, resigned] = other_enclaves(&sandbox);
    let other = machine.vault(&other, "coresident");
    other.unseal(&sealed).failure(1, DOES_NOT_OPEN);
    other.verify(&sandbox, &first_image).failure(1, "mrenclave");
    machine.vault(&resigned, "coresident").unseal(&sealed).failure(1, DOES_NOT_OPEN);
    let debug = machine.vault(&enclave, "dummy");
    debug.verify(&sandbox, &first_image).failure(1, "debug-enclave");

    let mut sigstruct = fs::read(built("examples/key-vault.sig")).unwrap();
    sigstruct[600] ^= 1;
    fs::write(resigned.with_extension("sig"), sigstruct).unwrap();
    let runner = built("fortanix/bin/ftxsgx-runner");
    let broken = machine.vm.sh(&format!("{runner:?} --signature coresident {resigned:?}"));
    broken.failure(1, "EINIT");
    assert_eq!(vault.unseal(&sealed).success(), SECRET);
    machine.vm.finish();

    // The sizes of the VM are no part of a key either.
    let library = rebuilt_library(&sandbox);
    let sizes = ["--cpus", "2", "--memory", "640M", "--epc", "32M"];
    let mut machine = Machine::boot(&sandbox, &sizes, |run| run.host_env("NSGX_LIB", &library));
    let vault = machine.vault(&enclave, "coresident");
    vault.verify(&sandbox, &first_image).failure(1, "monitor");
    vault.verify(&sandbox, &image(&sandbox, &library, "rebuilt.igvm")).success();
    assert_eq!(vault.unseal(&sealed).success(), SECRET);
    machine.vm.finish();

    // Another state folder, under the first image and so the first ID key: only the chip differs.
    let options = ["--state", &text(sandbox.path("other state")), "--image", &text(&first_image)];
    let mut machine = Machine::boot(&sandbox, &options, |run| run);
    let vault = machine.vault(&enclave, "coresident");
    vault.unseal(&sealed).failure(1, DOES_NOT_OPEN);
    vault.verify(&sandbox, &first_image).failure(1, "root");
    machine.vm.finish();

    // The first chip and monitor, under another ID key.
    fs::copy(sandbox.path("other state/id-key.pem"), sandbox.state().join("id-key.pem")).unwrap();
    let mut machine = Machine::boot(&sandbox, &[], |run| run);
    let vault = machine.vault(&enclave, "coresident");
    vault.unseal(&sealed).failure(1, DOES_NOT_OPEN);
    vault.verify(&sandbox, &first_image).failure(1, "id-key-digest");
    machine.vm.finish();
}
