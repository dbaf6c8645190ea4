//! `nsgx verify` and `nsgx verify-snp`.

use std::path::PathBuf;
use std::process::ExitCode;

use nsgx_attestation::tls::EnclaveVerifier;
use nsgx_attestation::{Error, Hex, Outcome, Verdict, to_json};

use super::options::{Common, replace};
use super::{Result, finish, load, print};

const STATUS_HELP: &str = "Exit status: 0 trusted, 1 refused, 2 unreadable input or wrong usage, 3 a certificate can't be had.";

#[derive(clap::Args)]
#[command(after_help = STATUS_HELP)]
pub struct EvidenceArgs {
    /// The evidence: raw, hex or base64; - is stdin
    #[arg(required_unless_present = "connect")]
    evidence: Option<PathBuf>,
    /// Take the evidence from this server's RA-TLS handshake instead
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "evidence")]
    connect: Option<String>,
    /// A launch digest to accept, from `nsgx measure IMAGE`
    #[arg(long, value_name = "HEX")]
    monitor: Vec<Hex<48>>,
    /// An enclave to accept, from `nsgx measure ENCLAVE`
    #[arg(long, value_name = "HEX")]
    mrenclave: Vec<Hex<32>>,
    /// An author whose enclave to accept; needs the next two
    #[arg(long, value_name = "HEX")]
    mrsigner: Vec<Hex<32>>,
    /// The author's number for the product
    #[arg(long, value_name = "N")]
    isv_prod_id: Option<u16>,
    /// The lowest security version of the enclave
    #[arg(long, value_name = "N")]
    min_isv_svn: Option<u16>,
    /// Accept an enclave that the guest's kernel can read
    #[arg(long)]
    allow_debug_enclave: bool,
    /// Accept a VM that was booted with --cpusvn; --min-guest-svn and --min-tcb hold for that too
    #[arg(long)]
    allow_older_cpusvn: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[command(after_help = STATUS_HELP)]
pub struct ReportArgs {
    /// The report: raw, hex or base64, alone or as firmware, Azure, Trustee or go-sev-guest wrap it; - is stdin
    report: PathBuf,
    /// A launch digest to accept
    #[arg(long, value_name = "HEX")]
    measurement: Vec<Hex<48>>,
    /// The VMPL that the report must be from
    #[arg(long, value_name = "N")]
    vmpl: Option<u32>,
    #[command(flatten)]
    common: Common,
}

pub fn evidence(args: &EvidenceArgs) -> ExitCode {
    let verify = || {
        let mut policy = args.common.policy()?;
        replace(&mut policy.monitor, &args.monitor);
        replace(&mut policy.mrenclave, &args.mrenclave);
        replace(&mut policy.mrsigner, &args.mrsigner);
        policy.isv_prod_id = args.isv_prod_id.or(policy.isv_prod_id);
        policy.min_isv_svn = args.min_isv_svn.or(policy.min_isv_svn);
        policy.allow_debug_enclave |= args.allow_debug_enclave;
        policy.allow_older_cpusvn |= args.allow_older_cpusvn;
        let verifier = args.common.verifier()?;
        match (&args.evidence, &args.connect) {
            (Some(path), _) => load(path, |file| verifier.verify(file, &policy)),
            (_, Some(peer)) => {
                let verifier = EnclaveVerifier::new(verifier.into(), policy)?;
                let (mut stream, verdict) = verifier.connect(peer, args.common.trust.timeout())?;
                stream.conn.send_close_notify();
                // The verdict stands even if the peer has hung up.
                let _ = stream.conn.write_tls(&mut stream.sock);
                Ok(verdict)
            }
            (None, None) => unreachable!("clap requires one of them"),
        }
    };
    conclude(verify(), args.common.json)
}

pub fn report(args: &ReportArgs) -> ExitCode {
    let verify = || {
        let mut policy = args.common.policy()?;
        replace(&mut policy.monitor, &args.measurement);
        policy.vmpl = args.vmpl.or(policy.vmpl);
        let verifier = args.common.verifier()?;
        load(&args.report, |file| verifier.verify_snp(file, &policy))
    };
    conclude(verify(), args.common.json)
}

fn conclude(result: Result<Verdict>, json: bool) -> ExitCode {
    let printed = match &result {
        _ if json => print(&(to_json(&result) + "\n")),
        Ok(verdict) => print(&(table(verdict) + "trusted\n")),
        Err(Error::Refused(verdict)) => print(&(table(verdict) + "refused\n")),
        Err(_) => Ok(()),
    };
    finish(result.map(drop).and(printed))
}

/// A line for each check. Why one failed goes to stderr.
fn table(verdict: &Verdict) -> String {
    let line = |check: &nsgx_attestation::Check| {
        let outcome = match check.outcome {
            Outcome::Passed => "ok",
            Outcome::NotChecked => "not checked",
            Outcome::Waived => "WAIVED",
            _ => "FAILED",
        };
        format!("{outcome:<12} {:<21} {}\n", check.name, check.found)
    };
    verdict.checks.iter().map(line).collect()
}
