//! Starts a program in Gramine with its secrets. Gramine's `execve` stays in the enclave, so they
//! and the tokens pass only through its memory.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::SystemTime;

use clap::{ArgGroup, Parser};
use nsgx_secrets::{Result, Server, Token, Vault};

/// Gets secrets from Vault with a token from `nsgx serve`, and starts a program with them
///
/// Make it the entrypoint of a Gramine manifest, and put its arguments in loader.argv, where they are
/// measured. It reads no file of settings and writes no file.
#[derive(Parser)]
#[command(name = "nsgx-secrets", version, max_term_width = 100)]
#[command(group = ArgGroup::new("wanted").args(["env", "key", "token"]).multiple(true).required(true))]
struct Args {
    /// The --issuer of `nsgx serve`
    #[arg(long, value_name = "URL")]
    issuer: String,
    /// The certificate of its CA: the text, not a file
    #[arg(long, value_name = "PEM", allow_hyphen_values = true)]
    issuer_ca: Option<String>,
    /// The policy that the enclave meets
    #[arg(long, value_name = "NAME")]
    policy: String,
    /// Vault's https address
    #[arg(long, value_name = "URL", requires_all = ["vault_ca", "role"])]
    vault: Option<String>,
    /// The certificate of its CA: the text, not a file
    #[arg(long, value_name = "PEM", allow_hyphen_values = true)]
    vault_ca: Option<String>,
    /// Vault's name in the token's audience
    #[arg(long, value_name = "NAME", default_value = "vault")]
    consumer: String,
    /// Where Vault has its JWT auth method
    #[arg(long, value_name = "PATH", default_value = "jwt")]
    auth: String,
    /// The role to log in as
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    /// Judge the servers' certificates at this date or RFC 3339 time if the host's clock shows an earlier one
    #[arg(long, value_name = "DATE", value_parser = nsgx_attestation::parse_time)]
    not_before: Option<SystemTime>,

    /// Set a variable to a secret, like PASSWORD=secret/data/payments#password
    #[arg(long, value_name = "NAME=PATH#FIELD", value_parser = secret, requires = "vault")]
    env: Vec<Secret>,
    /// Set the key of Gramine's encrypted files to a secret of 32 hex digits
    #[arg(long, value_name = "NAME=PATH#FIELD", value_parser = secret, requires = "vault")]
    key: Vec<Secret>,
    /// Set a variable to a token for another consumer; the issuer needs TLS, or the guest could choose it
    #[arg(long, value_name = "NAME=CONSUMER", value_parser = assignment, requires = "issuer_ca")]
    token: Vec<(String, String)>,
    /// The program, by its path in the enclave, and its arguments
    #[arg(last = true, required = true)]
    program: Vec<OsString>,
}

#[derive(Clone)]
struct Secret {
    name: String,
    path: String,
    field: String,
}

fn assignment(text: &str) -> std::result::Result<(String, String), &'static str> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    };
    let parts = text.split_once('=').filter(|(name, _)| is_name(name));
    let wrong = "wanted a name of letters, digits, _ and -, and then =";
    parts.map(|(name, value)| (name.into(), value.into())).ok_or(wrong)
}

fn secret(text: &str) -> std::result::Result<Secret, &'static str> {
    let (name, place) = assignment(text)?;
    let (path, field) = place.split_once('#').ok_or("wanted #FIELD after the secret's path")?;
    Ok(Secret { name, path: path.into(), field: field.into() })
}

fn main() -> ExitCode {
    match Args::try_parse().map(start) {
        Ok(Err(error)) => eprintln!("nsgx-secrets: {error}"),
        Err(error) if error.use_stderr() => eprint!("{error}"),
        Err(help) => help.exit(),
    }
    // As for `nsgx run`, so that it is not taken for the program's.
    ExitCode::from(125)
}

fn start(args: Args) -> Result<Infallible> {
    let server = |url: &str, ca: &Option<String>| -> Result<Server> {
        let time = args.not_before.unwrap_or(SystemTime::UNIX_EPOCH);
        Ok(Server::new(url, ca.as_deref())?.not_before(time))
    };
    let issuer = server(&args.issuer, &args.issuer_ca)?;
    let token = |consumer: &str| Token::get(&issuer, &args.policy, consumer, evidence);
    let mut program = Command::new(&args.program[0]);
    if let (Some(url), Some(role)) = (&args.vault, &args.role) {
        let vault = server(url, &args.vault_ca)?;
        let vault = Vault::log_in(&vault, &args.auth, role, &token(&args.consumer)?)?;
        for Secret { name, path, field } in &args.env {
            program.env(name, vault.field(path, field)?);
        }
        for Secret { name, path, field } in &args.key {
            let key: [u8; 16] = hex::FromHex::from_hex(vault.field(path, field)?.trim())
                .map_err(|_| format!("the key {name} is not 32 hex digits"))?;
            set(&format!("keys/{name}"), &key, "An encrypted mount must have that key_name")?;
        }
    }
    for (name, consumer) in &args.token {
        program.env(name, token(consumer)?.expose());
    }
    let error = program.args(&args.program[1..]).exec();
    Err(format!("cannot start {:?}: {error}", args.program[0]).into())
}

fn evidence(report_data: &[u8; 64]) -> Result<Vec<u8>> {
    let advice = "This runs in gramine-sgx, with sgx.remote_attestation = \"dcap\"";
    set("user_report_data", report_data, advice)?;
    Ok(fs::read("/dev/attestation/quote").map_err(|error| format!("no quote: {error}"))?)
}

/// Writes one of Gramine's pseudo-files. It makes none, so outside Gramine nothing is written.
fn set(name: &str, value: &[u8], advice: &str) -> Result<()> {
    let path = format!("/dev/attestation/{name}");
    let written =
        File::options().write(true).open(&path).and_then(|mut file| file.write_all(value));
    Ok(written.map_err(|error| format!("cannot write {path}: {error}. {advice}"))?)
}
