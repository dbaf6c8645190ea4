//! The folder of policies.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nsgx_attestation::{Error, Policy, Verifier};

use super::watched::Watched;
use crate::attest::load;
use crate::message::tell;

pub const NAME_RULE: &str = "1 to 64 letters, digits, dots, hyphens or underscores";

/// Each policy by its name, or why it can't be used. Such a one admits nobody: its last version may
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

/// At the start, each policy must be good. They are checked anew when the verifier's files change,
/// since those say which advisories a policy can name.
pub fn watch(
    folder: PathBuf,
    verifier: Arc<Watched<Verifier>>,
    verifiers_files: Vec<PathBuf>,
) -> Result<Watched<Policies>> {
    let first = read(&folder, &verifier.get())?;
    ensure!(!first.0.is_empty(), "{} has no file NAME.toml", folder.display());
    first.0.into_values().try_for_each(|policy| policy.map(drop)).map_err(anyhow::Error::msg)?;
    Watched::new("the policies", [vec![folder.clone()], verifiers_files].concat(), move || {
        let policies = read(&folder, &verifier.get()).unwrap_or_else(|error| {
            tell(&format!("all policies are withdrawn: {error:#}"));
            Policies(BTreeMap::new())
        });
        for error in policies.0.values().filter_map(|policy| policy.as_ref().err()) {
            tell(&format!("a policy is withdrawn: {error}"));
        }
        Ok(policies)
    })
}

fn read(folder: &Path, verifier: &Verifier) -> Result<Policies> {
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
        let parse = |file: &[u8]| {
            if !is_name(&name) || policies.contains_key(&name) {
                return Err(Error::Input(format!("wanted a name of its own, of {NAME_RULE}")));
            }
            let mut policy = Policy::parse(file)?;
            // Each request brings its own.
            (policy.report_data, policy.any_report_data) = (None, false);
            verifier.check_policy(&policy).map(|()| policy)
        };
        // Only an error about the input is given the file's name.
        let policy =
            load(&path, |file| parse(file).map_err(|error| Error::Input(error.to_string())));
        policies.insert(name, policy.map_err(|error| error.to_string()));
    }
    Ok(Policies(policies))
}
