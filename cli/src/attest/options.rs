//! The options that `verify` and `verify-snp` share.

use std::path::PathBuf;
use std::time::SystemTime;

use nsgx_attestation::{Error, Hex, MinTcb, Policy, ReportData, Verifier, parse_time};

use super::trust::Trust;
use super::{Result, in_file, load};

#[derive(clap::Args)]
pub struct Common {
    /// Conditions in TOML; a flag replaces the key of the same name
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// What the report must carry, such as your nonce; padded with zeros to 64 bytes
    #[arg(long, value_name = "HEX")]
    report_data: Option<ReportData>,
    /// Accept any report data, and so a replay
    #[arg(long, conflicts_with = "report_data")]
    any_report_data: bool,
    /// A key that may have signed the image, from `nsgx measure --field id-key-digest`
    #[arg(long, value_name = "HEX")]
    id_key_digest: Vec<Hex<48>>,
    /// The lowest SVN of the image; needs an ID key
    #[arg(long, value_name = "N")]
    min_guest_svn: Option<u32>,
    /// What the host must have stated at launch; padded with zeros to 32 bytes
    #[arg(long, value_name = "HEX", value_parser = Hex::<32>::padded)]
    host_data: Option<Hex<32>>,
    /// The lowest firmware versions, like snp=24,microcode=219; also fmc, bootloader and tee
    #[arg(long, value_name = "NAME=N,...")]
    min_tcb: Option<MinTcb>,
    /// A cloud provider whose VLEK may have signed, as its certificate names it
    #[arg(long, value_name = "NAME")]
    cloud_provider: Vec<String>,
    /// Accept a VM whose memory the host can read
    #[arg(long)]
    allow_debug_vm: bool,
    /// Accept a VM whose memory a migration agent can export
    #[arg(long)]
    allow_migration_agent: bool,

    /// Accept a platform that fails this advisory, such as AMD-SB-3059 or BadFuse
    #[arg(long, value_name = "NAME", help_heading = "Advisories")]
    accept_advisory: Vec<String>,
    /// Accept a platform whatever advisories it fails, and one that the table does not know
    #[arg(long, help_heading = "Advisories")]
    allow_outdated_tcb: bool,

    #[command(flatten)]
    pub trust: Trust,
    /// Judge certificates at this time instead of now
    #[arg(long, value_name = "RFC3339", value_parser = parse_time, help_heading = "Certificates")]
    at: Option<SystemTime>,

    /// Print every claim and each check's result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Common {
    pub fn policy(&self) -> Result<Policy> {
        let mut policy = match &self.policy {
            Some(path) => load(path, Policy::parse).map_err(|error| match error {
                Error::Policy(text) => in_file(path, Error::Input(text)),
                other => other,
            })?,
            None => Policy::default(),
        };
        if self.report_data.is_some() || self.any_report_data {
            (policy.report_data, policy.any_report_data) = (self.report_data, self.any_report_data);
        }
        replace(&mut policy.id_key_digest, &self.id_key_digest);
        policy.min_guest_svn = self.min_guest_svn.or(policy.min_guest_svn);
        policy.host_data = self.host_data.or(policy.host_data);
        policy.min_tcb = self.min_tcb.or(policy.min_tcb);
        replace(&mut policy.cloud_provider, &self.cloud_provider);
        replace(&mut policy.accept_advisory, &self.accept_advisory);
        policy.allow_outdated_tcb |= self.allow_outdated_tcb;
        policy.allow_debug_vm |= self.allow_debug_vm;
        policy.allow_migration_agent |= self.allow_migration_agent;
        Ok(policy)
    }

    pub fn verifier(&self) -> Result<Verifier> {
        let mut verifier = self.trust.verifier()?;
        if let Some(time) = self.at {
            verifier.set_time(time);
        }
        Ok(verifier)
    }
}

/// Puts a repeated flag, if it was given, in the place of the policy's list.
pub fn replace<T: Clone>(list: &mut Vec<T>, flags: &[T]) {
    if !flags.is_empty() {
        *list = flags.to_vec();
    }
}
