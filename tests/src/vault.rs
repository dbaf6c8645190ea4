//! The real Vault, in its development mode with TLS, set up as `docs/serve.md` says.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::{Running, Sandbox, free_port, output, root, skip_test};

/// The field `password` of `secret/data/payments`.
pub const SECRET: &str = "correct horse battery staple";
pub const SECRETS_HASH: &str = "c4bbcb1fbec99d65bf59d85c8cb62ee2db963f0fe106f483d9afa73bd4e39a8a";
/// Its field `key`.
pub const KEY: &str = "000102030405060708090a0b0c0d0e0f";

pub struct Vault {
    pub port: u16,
    /// In PEM.
    pub ca: String,
    folder: PathBuf,
    _server: Running,
}

impl Vault {
    /// Without Vault the calling test is reported as skipped, and should return.
    pub fn start(sandbox: &Sandbox) -> Option<Self> {
        Self::start_on(sandbox, "127.0.0.1", 1500)
    }

    /// The same on another address, which only a network namespace of the test's own may have.
    pub fn start_on(sandbox: &Sandbox, address: &str, seconds: u32) -> Option<Self> {
        let program = root().join("target/tools/vault/bin/vault");
        if !program.exists() {
            skip_test(
                "Vault is missing; scripts/build-tests.sh installs it if micromamba is there",
            );
            return None;
        }
        let (port, folder) = (free_port(), sandbox.path("vault"));
        fs::create_dir(&folder).unwrap();
        let mut command = Command::new("timeout");
        command.arg(seconds.to_string()).arg(program).env("HOME", &folder).current_dir(&folder);
        command.args(["server", "-dev-tls", "-dev-tls-cert-dir=.", "-dev-no-store-token"]);
        command.args(["-dev-root-token-id=root", &format!("-dev-listen-address={address}:{port}")]);
        let mut server = Running::start(&mut command);
        let settings = server.expect("Development mode should NOT be used");
        assert!(settings.contains(&format!(r#"tcp (addr: "{address}:{port}""#)), "{settings}");
        let ca = fs::read_to_string(folder.join("vault-ca.pem")).unwrap();
        Some(Self { port, ca, folder, _server: server })
    }

    /// Stores the secret, and gives it to the role `payments` for tokens of these enclaves.
    pub fn trust(&self, issuer: &str, issuers_ca: &str, enclaves: &[&str]) {
        let role = json!({
            "role_type": "jwt",
            "user_claim": "sub",
            "bound_audiences": ["payments/vault"],
            "bound_claims": { "/submods/enclave/ear_attester_claims/mrenclave": enclaves },
            "token_policies": ["payments"],
            "token_ttl": "5m",
        });
        let policy = r#"path "secret/data/payments" { capabilities = ["read"] }"#;
        for (path, body) in [
            ("secret/data/payments", json!({ "data": { "password": SECRET, "key": KEY } })),
            ("sys/policies/acl/payments", json!({ "policy": policy })),
            ("sys/auth/jwt", json!({ "type": "jwt" })),
            (
                "auth/jwt/config",
                json!({ "oidc_discovery_url": issuer, "oidc_discovery_ca_pem": issuers_ca, "jwt_supported_algs": ["ES256"] }),
            ),
            ("auth/jwt/role/payments", role),
        ] {
            let mut curl = Command::new("curl");
            curl.args(["-sS", "--noproxy", "*", "--fail-with-body", "--cacert", "vault-ca.pem"]);
            curl.args(["-H", "X-Vault-Token: root", "-d", &body.to_string()]);
            output(
                curl.arg(format!("https://127.0.0.1:{}/v1/{path}", self.port))
                    .current_dir(&self.folder),
            )
            .success();
        }
    }
}
