//! The ways in which a program in Gramine gets a secret. They are skipped unless `GRAMINE` is the
//! prefix of a Gramine that was built with DCAP.

use std::env::var;
use std::fs;

use nsgx_tests::vault::{KEY, SECRET, Vault};
use nsgx_tests::{
    Output, Sandbox, Shell, bash, built, free_port, nsgx, output, root, skip_test, start_service,
    text,
};

struct Site {
    sandbox: Sandbox,
    prefix: String,
    /// Gramine's and ours.
    libraries: String,
}

impl Site {
    fn new() -> Option<Self> {
        let Ok(prefix) = var("GRAMINE") else {
            skip_test("GRAMINE is not set");
            return None;
        };
        let libraries =
            format!("{prefix}/lib/x86_64-linux-gnu:{}", text(built("lib/nsgx/sdk/lib")));
        let sandbox = Sandbox::new();
        fs::create_dir(sandbox.dir().join("disk")).unwrap();
        fs::write(sandbox.dir().join("hosts"), "127.0.0.1 localhost\n").unwrap();
        Some(Self { sandbox, prefix, libraries })
    }

    fn boot(&self, options: &[&str]) -> Shell {
        let mounts =
            [&self.prefix, &text(built("lib/nsgx/sdk"))].map(|path| format!("--mount={path}:ro"));
        let mut vm =
            self.sandbox.run(&[&["--epc=128M", &mounts[0], &mounts[1]], options].concat()).shell();
        vm.sh("true").success();
        vm
    }

    /// Signs the enclave `name`, and gives its MRENCLAVE.
    fn sign(&self, name: &str, arguments: &[&str], variables: &[(&str, &str)]) -> String {
        let ours = text(root().join("tests/sdk/gramine"));
        let mut template = fs::read_to_string(format!("{ours}/service.manifest.template")).unwrap();
        template += &format!("loader.argv = {arguments:?}\n");
        template.extend(
            variables.iter().map(|(name, value)| format!("loader.env.{name} = {value:?}\n")),
        );
        fs::write(self.sandbox.dir().join("template"), template).unwrap();
        let script = format!(
            "source '{ours}/environment.sh'
            gramine-manifest -Dprogram='{}' -Dlibraries='{}' -Dprefix='{}' -Dours={:?} \
                -Dfiles=$PWD template {name}.manifest
            gramine-sgx-sign --key {:?} --manifest {name}.manifest --output {name}.manifest.sgx >&2",
            arguments[0],
            self.libraries,
            self.prefix,
            built("lib/nsgx/sdk"),
            root().join("tests/fixtures/enclave-key.pem")
        );
        bash(&self.sandbox.dir(), &script).success();
        self.nsgx(&["measure", &format!("{name}.sig")]).success().trim().into()
    }

    /// Writes `FILE`, a policy with these lines more, and `root.pem`.
    fn policy(&self, file: &str, lines: &str) {
        let [monitor, key] = self.sandbox.monitor(&self.sandbox.state());
        let policy =
            format!("version = 1\nmonitor = '{monitor}'\nid-key-digest = '{key}'\n{lines}");
        fs::write(self.sandbox.dir().join(file), policy).unwrap();
        fs::copy(self.sandbox.state().join("trust-root.pem"), self.sandbox.dir().join("root.pem"))
            .unwrap();
    }

    fn nsgx(&self, arguments: &[&str]) -> Output {
        output(nsgx().current_dir(self.sandbox.dir()).args(arguments))
    }

    fn gramine(&self, name: &str) -> String {
        format!("'{}/bin/gramine-sgx' {name}", self.prefix)
    }
}

/// Starts a server in the guest, which has no network, and waits until it listens.
fn listen(vm: &mut Shell, command: &str, port: u16) {
    let script = format!(
        "{command} >log-{port} 2>&1 &
        until grep -q ':{port:04X} 0*:0000 0A' /proc/net/tcp*; do kill -0 $! || {{ cat log-{port}; exit 1; }}; sleep 1; done"
    );
    vm.sh(&script).success();
}

#[test]
fn gramines_secret_provisioning_works_with_the_drop_in_also_in_an_enclave() {
    let Some(site) = Site::new() else { return };
    let (prefix, libraries) = (&site.prefix, &site.libraries);
    let script = format!(
        "LIBRARY_PATH='{libraries}' cc -I'{prefix}/include/gramine' {:?} -o provisioner \
            -lsecret_prov_verify_dcap -Wl,-rpath-link,'{libraries}'
        openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout server.key -out server.pem",
        root().join("tests/sdk/gramine/provisioner.c")
    );
    bash(&site.sandbox.dir(), &script).success();
    let client = |name: &str, port: &str| {
        let variables = [
            ("LD_PRELOAD", "libsecret_prov_attest.so"),
            ("SECRET_PROVISION_CONSTRUCTOR", "1"),
            ("SECRET_PROVISION_CA_CHAIN_PATH", "server.pem"),
            ("SECRET_PROVISION_SERVERS", &format!("127.0.0.1:{port}")),
            ("NAME", name),
        ];
        site.sign(name, &["/usr/bin/printenv", "SECRET_PROVISION_SECRET_STRING"], &variables)
    };
    let (plain, inner) = (client("plain", "4433"), client("inner", "4434"));
    client("stranger", "4434");

    let mut vm = site.boot(&[]);
    site.policy("policy.toml", &format!("mrenclave = ['{plain}', '{inner}']"));
    // Gramine insists on these, and the policy does their job.
    let variables = [
        ("NSGX_POLICY", "policy.toml"),
        ("NSGX_TRUST_ROOT", "root.pem"),
        ("RA_TLS_MRENCLAVE", "any"),
        ("RA_TLS_MRSIGNER", "any"),
        ("RA_TLS_ISV_PROD_ID", "any"),
        ("RA_TLS_ISV_SVN", "any"),
    ];
    site.sign("server", &["/files/provisioner", "4434"], &variables);
    let assignments = variables.map(|(name, value)| format!("{name}={value} ")).concat();
    listen(
        &mut vm,
        &format!("LD_LIBRARY_PATH='{libraries}' {assignments} ./provisioner 4433"),
        4433,
    );
    listen(&mut vm, &site.gramine("server"), 4434);
    for name in ["plain", "inner"] {
        assert_eq!(vm.sh(&site.gramine(name)).success(), "a provisioned secret\n");
    }
    assert_eq!(vm.sh(&site.gramine("stranger")).stdout, "");
    vm.sh("grep 'mrenclave: found' log-4434").success();
    vm.finish();
}

#[test]
fn verify_connects_to_a_server_with_gramines_certificate() {
    let (Some(site), port) = (Site::new(), free_port()) else { return };
    let (tool, files) =
        (format!("{}/bin/gramine-ratls", site.prefix), ["/memory/crt", "/memory/key"]);
    let server = [
        "/usr/bin/openssl",
        "s_server",
        "-www",
        "-accept",
        "127.0.0.1:4433",
        "-cert",
        files[0],
        "-key",
        files[1],
    ];
    let enclave = site.sign("server", &[&[&*tool], &files[..], &["--"], &server].concat(), &[]);
    let mut vm = site.boot(&[&format!("--publish={port}:4433")]);
    site.policy("policy.toml", &format!("mrenclave = '{enclave}'"));
    listen(&mut vm, &site.gramine("server"), 4433);
    let peer = format!("--connect=127.0.0.1:{port}");
    let verdict = site.nsgx(&[
        "verify",
        &peer,
        "--policy=policy.toml",
        "--trust-root=root.pem",
        "--timeout=300",
        "--json",
    ]);
    assert!(verdict.success().contains(r#""form": "tcg""#), "{verdict}");
    vm.finish();
}

#[test]
fn the_helper_starts_a_program_with_its_secrets_from_vault() {
    let Some(site) = Site::new() else { return };
    let Some(vault) = Vault::start(&site.sandbox) else { return };
    let to_issuer = nsgx_tests::Recorder::start(0);
    let forwards = [vault.port, to_issuer.port].map(|port| format!("--forward={port}:{port}"));
    let mut vm = site.boot(&[&forwards[0], &forwards[1]]);

    let (issuer, url) = (
        format!("https://localhost:{}", to_issuer.port),
        format!("https://127.0.0.1:{}", vault.port),
    );
    let helper = text(built("lib/nsgx/sdk/bin/nsgx-secrets"));
    let show = "import os; e = os.environ; key = open('/dev/attestation/keys/disk', 'rb').read()\n\
                print(e['PASSWORD'], key.hex(), e['TOKEN'][:3])";
    let arguments = [
        [&*helper, "--policy=payments"],
        ["--issuer", &issuer],
        ["--issuer-ca", &vault.ca],
        ["--not-before", "2026-01-01"],
        ["--vault", &url],
        ["--vault-ca", &vault.ca],
        ["--role", "payments"],
        ["--env", "PASSWORD=secret/data/payments#password"],
        ["--key", "disk=secret/data/payments#key"],
        ["--token", "TOKEN=broker"],
        ["--", "/usr/bin/python3"],
        ["-ISc", show],
    ];
    let enclave = site.sign("right", arguments.as_flattened(), &[]);
    site.sign("stranger", arguments.as_flattened(), &[("OTHER", "1")]);

    site.policy("payments.toml", &format!("mrenclave = '{enclave}'"));
    let keys = text(site.sandbox.path("keys"));
    site.nsgx(&["rotate-keys", &keys]).success();
    let line =
        ["serve", "--policies=.", "--trust-root=root.pem", "--keys", &keys, "--issuer", &issuer];
    // Vault's own certificate is for the same name.
    let tls = ["cert", "key"].map(|kind| {
        format!("--tls-{kind}={}", text(site.sandbox.path(&format!("vault/vault-{kind}.pem"))))
    });
    let (_service, url) =
        start_service(nsgx().current_dir(site.sandbox.dir()).args(line).args(tls));
    to_issuer.redirect(url.rsplit(':').next().unwrap().parse().unwrap(), Default::default());
    vault.trust(&issuer, &vault.ca, &[&enclave]);

    let files = "find . -type f -exec cksum {} + | sort";
    let before = vm.sh(files).stdout;
    assert_eq!(vm.sh(&site.gramine("right")).success(), format!("{SECRET} {KEY} eyJ\n"));
    vm.sh(&format!("{} >&2", site.gramine("stranger")))
        .failure(125, "the evidence fails mrenclave");
    assert_eq!(vm.sh(files).stdout, before);
    let outside = format!("'{helper}' --issuer {issuer} --policy payments");
    let with_tls = format!("{outside} --issuer-ca '{}'", vault.ca);
    for (line, why) in [
        (format!("{with_tls} --token A=b"), "This runs in gramine-sgx"),
        (format!("{outside} --token A=b"), "--issuer-ca"),
        (with_tls, "--env"),
    ] {
        vm.sh(&format!("{line} -- /bin/true")).failure(125, why);
    }
    vm.finish();
}
