//! The relying party: Vault, `nsgx serve` and a client. None is in the cluster or known to it.

use std::fs;

use nsgx_tests::vault::Vault;
use nsgx_tests::{Running, text};

use crate::harness::{Cluster, HERE, Node};

pub struct Party {
    pub service: Running,
    /// Arguments that name the nodes' chips.
    pub roots: Vec<String>,
    _vault: Vault,
}

impl Party {
    /// Also pushes the image `signer:1`, of the one enclave that it trusts.
    pub fn start(cluster: &Cluster, nodes: &[Node]) -> Self {
        let vault = Vault::start_on(&cluster.sandbox, "0.0.0.0", 7200).expect("Vault is installed");
        // The service runs from its image, with its manifest's arguments, where that mounts its files.
        let issuers_ca = cluster.sh(r#"mkdir layout; tar -C layout -xf "$ROOT/target/images/nsgx-serve.tar"
            umoci raw unpack --image "layout:$(umoci list --layout layout)" party >&2
            mkdir -p party/{dev,etc/nsgx/{policies,keys,tls}}; mknod -m 444 party/dev/urandom c 1 9; cd party/etc/nsgx
            nsgx rotate-keys keys/keys.json
            new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
            $new -subj /CN=party -keyout ca.key -out ca.pem
            $new -subj /CN=serve -keyout tls/tls.key -out tls/tls.crt -CA ca.pem -CAkey ca.key \
                -addext subjectAltName=IP:$HERE -addext basicConstraints=CA:false
            cat ca.pem"#);
        let issuer = format!("https://{HERE}:8439");
        let settings = format!(
            "issuer = '{issuer}'\nissuer-ca = '''{issuers_ca}'''\npolicy = 'payments'\nconsumer = 'vault'
            vault = 'https://localhost:8200'\nvault-ca = '''{}'''\nrole = 'payments'
            path = 'secret/data/payments'\nfield = 'key'\nlisten = '0.0.0.0:7443'",
            vault.ca
        );
        let mrenclave = cluster.sandbox.configure("vault-secret", "app", &settings);
        let monitor = cluster.sh(
            r#"printf 'version = 1\nmonitor = "%s"\nid-key-digest = "%s"' $(nsgx measure nsgx.igvm) $(nsgx measure --field id-key-digest nsgx.igvm)"#,
        );
        fs::write(cluster.sandbox.dir().join("monitor.toml"), &monitor).unwrap();
        let policy = cluster.sandbox.dir().join("party/etc/nsgx/policies/payments.toml");
        fs::write(policy, format!("{monitor}\nmrenclave = '{mrenclave}'\n")).unwrap();
        cluster.sh(&format!(
            r#". "$ROOT/packaging/image-lib.sh"; add_program signer "$ROOT/target/fortanix/bin/ftxsgx-runner" runner
            cp app.sgxs app.sig signer
            new_image layout:signer signer $(printf -- '--config.cmd %s ' /runner --signature coresident /app.sgxs $HERE:8439 $HERE:{})
            skopeo --insecure-policy copy -q --dest-tls-verify=false oci:layout:signer docker://$HERE:5000/library/signer:1"#,
            vault.port
        ));

        let manifest = cluster.sh(r#"kubectl apply --dry-run=server -k "$ROOT/deploy/serve" -o 'jsonpath={..containers[0].args[*]}'"#);
        // AMD knows nothing of emulated chips.
        let mut arguments = manifest.replace("$(ISSUER)", &issuer).replace("--fetch", "");
        let roots: Vec<_> = nodes.iter().map(|node| text(&node.trust_root)).collect();
        for (number, root) in roots.iter().enumerate() {
            cluster.sh(&format!(
                "cp '{root}' party/root{number}.pem; chown -R 65532 party/etc party/root*"
            ));
            arguments += &format!(" --trust-root /root{number}.pem");
        }
        let line = format!(
            "set -f; exec timeout 7200 chroot --userspec=65532:65532 party /usr/bin/nsgx serve {arguments}"
        );
        let mut service = Running::start(&mut cluster.command(&line));
        service.expect_stderr("listening on");
        vault.trust(&issuer, &issuers_ca, &[&mrenclave]);
        Self { service, roots, _vault: vault }
    }

    /// The next token that was given out.
    pub fn next_decision(&mut self) -> serde_json::Value {
        serde_json::from_str(&self.service.expect("\n")).unwrap()
    }
}
