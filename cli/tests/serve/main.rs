//! `nsgx serve` and the client for enclaves, with a made-up machine's evidence.

mod limits;
mod operation;
mod tokens;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use josekit::jwk::JwkSet;
use josekit::jws::ES256;
use nsgx_attestation_support::forge::{Machine, identity};
use nsgx_secrets::{Result, Server, Token};
use nsgx_tests::{Output, Running, output, start_service};
use serde_json::Value;

const NSGX: &str = env!("CARGO_BIN_EXE_nsgx");
const ISSUER: &str = "http://issuer.example";

/// A folder with keys, a machine's root and the policy `strict`.
struct Site {
    folder: tempfile::TempDir,
    machine: Machine,
}

impl Site {
    fn new() -> Self {
        let site = Self { folder: tempfile::tempdir().unwrap(), machine: Machine::new() };
        fs::create_dir(site.path("policies")).unwrap();
        site.policy("strict", "");
        fs::write(site.path("root"), &site.machine.chain()[2]).unwrap();
        site.nsgx("rotate-keys keys").success();
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn policy(&self, name: &str, lines: &str) {
        let text = format!("version = 1\n{}{lines}", identity());
        fs::write(self.path(&format!("policies/{name}.toml")), text).unwrap();
    }

    fn command(&self, program: &str, line: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env("XDG_CACHE_HOME", self.path("cache"));
        command.args(line.split_whitespace());
        command
    }

    fn nsgx(&self, line: &str) -> Output {
        output(&mut self.command(NSGX, line))
    }

    /// Unless the flags name an issuer, it is [`ISSUER`].
    fn serve(&self, flags: &str) -> Service {
        self.serve_with_log(flags, "/dev/stdout")
    }

    fn serve_with_log(&self, flags: &str, log: &str) -> Service {
        let issuer =
            if flags.contains("--issuer") { String::new() } else { format!("--issuer {ISSUER}") };
        let line =
            format!("serve --policies policies --keys keys --trust-root root {issuer} {flags}");
        let mut command = self.command("sh", "-c");
        command.args([r#"exec "$@" 1<>"$0""#, log, NSGX]).args(line.split_whitespace());
        let (running, url) = start_service(&mut command);
        Service { running, address: url.split("//").nth(1).unwrap().into() }
    }
}

struct Service {
    running: Running,
    address: String,
}

impl Service {
    fn server(&self) -> Server {
        Server::new(ISSUER, None).unwrap().through(&self.address)
    }

    fn token(&self, machine: &Machine, policy: &str) -> Result<Token> {
        Token::get(&self.server(), policy, "vault", |data| Ok(evidence(machine, data)))
    }

    /// A GET, or with a body a POST.
    fn ask(&self, path: &str, body: Option<&str>) -> (u16, String) {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let (agent, url) = (config.build().new_agent(), format!("http://{}{path}", self.address));
        let mut answer = body
            .map_or_else(|| agent.get(&url).call(), |body| agent.post(&url).send(body))
            .unwrap();
        (answer.status().as_u16(), answer.body_mut().read_to_string().unwrap())
    }

    fn json(&self, path: &str, body: Option<&str>) -> Value {
        serde_json::from_str(&self.ask(path, body).1).unwrap()
    }

    /// A token's claims, if another JOSE library finds that a published key signed it.
    fn claims(&self, token: &Token) -> Option<Value> {
        let discovery = self.json("/.well-known/openid-configuration", None);
        let path = discovery["jwks_uri"].as_str().unwrap().strip_prefix(ISSUER).unwrap();
        let keys = JwkSet::from_bytes(self.ask(path, None).1).unwrap();
        let header = josekit::jwt::decode_header(token.expose()).unwrap();
        let key = *keys.get(header.claim("kid")?.as_str()?).first()?;
        let checked = josekit::jws::deserialize_compact(
            token.expose(),
            &ES256.verifier_from_jwk(key).unwrap(),
        );
        serde_json::from_slice(&checked.ok()?.0).ok()
    }

    fn next_decision(&mut self) -> Value {
        serde_json::from_str(&self.running.expect("\n")).unwrap()
    }
}

fn evidence(machine: &Machine, report_data: &[u8; 64]) -> Vec<u8> {
    machine.with(|m| m.enclave.report_data = *report_data).evidence()
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, text: &str) {
    let error = result.err().expect("it must fail").to_string();
    assert!(error.contains(text), "wanted {text:?} in: {error}");
}
