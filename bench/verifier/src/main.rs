//! Times verifications on one core, in the thread's CPU time, so that a busy machine changes little.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::time::Duration;

use nix::time::ClockId;
use nsgx_attestation::{Policy, Verifier, parse_time};
use sev::certs::snp::{Certificate, Chain, Verifiable, ca};
use sev::firmware::guest::AttestationReport;
use sev::parser::ByteParser;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

type Job<'a> = (&'a str, &'a dyn Fn() -> Result<()>);

const SEV: &str = if cfg!(feature = "openssl") { "sev_openssl" } else { "sev_rustcrypto" };

/// Prints and returns each job's median. They take turns, so that all see the same machine.
fn time(jobs: &[Job]) -> Result<Vec<f64>> {
    let runs = if std::env::args().any(|word| word == "--quick") { 11 } else { 1001 };
    let now = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    let mut times = vec![Vec::new(); jobs.len()];
    for _ in 0..runs {
        for ((_, verify), times) in jobs.iter().zip(&mut times) {
            let start = now()?;
            verify()?;
            times.push(now()? - start);
        }
    }
    let medians = jobs.iter().zip(&mut times).map(|((what, _), times)| {
        times.sort();
        let median = times[runs / 2].as_secs_f64() * 1e6;
        println!("verifier.{what}.microseconds {median:.0}");
        median
    });
    Ok(medians.collect())
}

/// "Full" starts from the files' bytes. "Cached" parses and checks only the report.
fn report(case: &Path) -> Result<()> {
    let [report, leaf, authorities] =
        ["report.bin", "vcek.der", "chain.pem"].map(|name| fs::read(case.join(name)));
    let (report, leaf, authorities) = (report?, leaf?, authorities?);

    let text = str::from_utf8(&authorities)?;
    let (intermediate, root) = text.split_at(text.rfind("-----BEGIN").ok_or("no certificate")?);

    // Each advisory is still checked.
    let policy = Policy::parse(b"version = 1\nallow-outdated-tcb = true")?;
    let at = parse_time("2026-08-01")?;
    let ours = || -> Result<Verifier> {
        let mut verifier = Verifier::new();
        verifier.set_time(at);
        verifier.add_certificates(&leaf)?;
        verifier.add_certificates(&authorities)?;
        Ok(verifier)
    };
    let theirs = || -> Result<Chain> {
        let ca = ca::Chain::from_pem(root.as_bytes(), intermediate.as_bytes())?;
        Ok(Chain { ca, vek: Certificate::from_der(&leaf)? })
    };
    let parsed = || AttestationReport::from_bytes(&report);
    let (verifier, chain) = (ours()?, theirs()?);
    let times = time(&[
        ("report.full.nsgx", &|| Ok(ours()?.verify_snp(&report, &policy).map(drop)?)),
        (&format!("report.full.{SEV}"), &|| Ok((&theirs()?, &parsed()?).verify()?)),
        ("report.cached.nsgx", &|| Ok(verifier.verify_snp(&report, &policy).map(drop)?)),
        (&format!("report.cached.{SEV}"), &|| Ok((&chain.vek, &parsed()?).verify()?)),
    ])?;
    println!("verifier.full.speedup {:.2}", times[1] / times[0]);
    println!("verifier.cached.speedup {:.2}", times[3] / times[2]);
    Ok(())
}

fn evidence(fixtures: &Path) -> Result<()> {
    let root = fs::read(fixtures.join("state/trust-root.pem"))?;
    let evidence = fs::read(fixtures.join("0.1.0/evidence.bin"))?;
    let policy = Policy::parse(&fs::read(fixtures.join("0.1.0/policy.toml"))?)?;
    let ours = || -> Result<Verifier> {
        let mut verifier = Verifier::new();
        verifier.add_trust_root(&root)?;
        Ok(verifier)
    };
    let verifier = ours()?;
    time(&[
        ("evidence.full.nsgx", &|| Ok(ours()?.verify(&evidence, &policy).map(drop)?)),
        ("evidence.cached.nsgx", &|| Ok(verifier.verify(&evidence, &policy).map(drop)?)),
    ])?;
    Ok(())
}

fn main() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let case = root.join("../shared/snp-reports/milan-v3");
    if case.is_dir() {
        report(&case)?;
    }
    evidence(&root.join("tests/fixtures"))
}
