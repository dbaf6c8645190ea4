//! The folder of policies.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nsgx_attestation::{Error, Policy, Verifier};

use super::watched::Watched;
use crate::attest::load;
use crate::message::tell;

pub const NAME_RULE: &str = "1 to 64 letters, digits, dots, hyphens or underscores";

/// Each policy by its name, or why it can't be read. Such a one admits nobody: its last version may
/// be what the edit was meant to forbid.
pub struct Policies(pub BTreeMap<String, Result<Policy, String>>);

impl Policies {
    pub fn broken(&self) -> usize {
        self.0.values().filter(|policy| policy.is_err()).count()
    }
}

/// Of a policy or a consumer. It has no slash, so an audience names one of each.
pub fn is_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// At the start, each policy must be good.
pub fn watch(folder: PathBuf, verifier: &Verifier) -> Result<Watched<Policies>> {
    let first = read(&folder)?;
    ensure!(!first.0.is_empty(), "{} has no file NAME.toml", folder.display());
    for (name, policy) in first.0 {
        let policy = policy.map_err(anyhow::Error::msg)?;
        verifier.check_policy(&policy).with_context(|| format!("the policy {name}"))?;
    }
    Watched::new("the policies", vec![folder.clone()], move || {
        let policies = read(&folder).unwrap_or_else(|error| {
            tell(&format!("all policies are withdrawn: {error:#}"));
            Policies(BTreeMap::new())
        });
        for error in policies.0.values().filter_map(|policy| policy.as_ref().err()) {
            tell(&format!("a policy is withdrawn: {error}"));
        }
        Ok(policies)
    })
}

fn read(folder: &Path) -> Result<Policies> {
    let mut policies = BTreeMap::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?
    {
        let path = entry?.path();
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let is_toml = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml"));
        // Editors and macOS leave hidden files.
        if !is_toml || name.starts_with('.') {
            continue;
        }
        let parse = |file: &[u8]| match Policy::parse(file) {
            _ if !is_name(&name) => Err(Error::Input(format!("wanted a name of {NAME_RULE}"))),
            _ if policies.contains_key(&name) => {
                Err(Error::Input("two files have this name".into()))
            }
            result => result.map_err(|error| Error::Input(error.to_string())),
        };
        let policy = load(&path, parse).map_err(|error| error.to_string()).map(|mut policy| {
            // Each request brings its own.
            (policy.report_data, policy.any_report_data) = (None, false);
            policy
        });
        policies.insert(name, policy);
    }
    Ok(Policies(policies))
}
