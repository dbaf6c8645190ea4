//! Writes a starting policy.

use core::fmt::Display;

use crate::platform::*;
use crate::policy::VERSION;
use crate::{Claims, EnclaveClaims, GuestPolicyFlag, MinTcb, PlatformFlag};

/// The flags that protect a VM when they are set.
const PROTECTIVE_PLATFORM: [PlatformFlag; 6] = [
    PlatformFlag::Tsme,
    PlatformFlag::Ecc,
    PlatformFlag::RaplDisabled,
    PlatformFlag::CiphertextHiding,
    PlatformFlag::AliasCheck,
    PlatformFlag::IommuWriteSafe,
];
const PROTECTIVE_GUEST_POLICY: [GuestPolicyFlag; 5] = [
    GuestPolicyFlag::SingleSocket,
    GuestPolicyFlag::Aes256Xts,
    GuestPolicyFlag::RaplDisabled,
    GuestPolicyFlag::CiphertextHiding,
    GuestPolicyFlag::PageSwapDisabled,
];

impl Claims {
    /// The text of a policy that names what these claims show. It allows no debugging, no
    /// migration agent and no older CPUSVN: where they would need that, the line is a comment.
    pub fn starting_policy(&self) -> String {
        let mut lines = vec![
            "# Copied from unverified claims. Compare each value with one that you computed".into(),
            "# yourself (nsgx measure) before you rely on it.".into(),
            format!("version = {VERSION}"),
        ];
        vm(self, &mut lines);
        if let Some(claims) = &self.enclave {
            enclave(claims, &mut lines);
        }
        if self.tls.is_none() {
            lines.push("\n# This fits one challenge; --report-data replaces it.".into());
            lines.push(format!("report-data = \"{}\"", self.report_data()));
        }
        lines.join("\n") + "\n"
    }
}

fn vm(claims: &Claims, lines: &mut Vec<String>) {
    let snp = &claims.snp;
    lines.push("\n# The platform.".into());
    lines.extend(snp.product.map(|product| format!("product = [\"{product}\"]")));
    let all: Vec<_> = claims.tcbs().iter().map(|(_, tcb)| tcb.as_minimum()).collect();
    let lowest = core::array::from_fn(|at| all.iter().filter_map(|tcb| tcb.values()[at]).min());
    let parts: Vec<_> =
        MinTcb::of(lowest).named().map(|(name, value)| format!("{name} = {value}")).collect();
    lines.push(format!("min-tcb = {{ {} }}", parts.join(", ")));
    lines.extend(required("platform", &snp.platform_flags, &PROTECTIVE_PLATFORM));
    // It is printable ASCII, which Rust and TOML quote alike.
    lines.extend(snp.cloud_provider.iter().map(|name| format!("cloud-provider = [{name:?}]")));

    lines.push("\n# The VM.".into());
    if claims.enclave.is_some() {
        lines.push(format!("monitor = [\"{}\"]", snp.measurement));
    } else {
        lines.push(format!("measurement = [\"{}\"]\nvmpl = {}", snp.measurement, snp.vmpl));
    }
    lines.extend(required("guest-policy", &snp.guest_policy_flags, &PROTECTIVE_GUEST_POLICY));
    if let Some(key) = snp.id_key_digest {
        lines.push("# Whoever holds this key can unseal.".into());
        lines.push(format!("id-key-digest = [\"{key}\"]\nmin-guest-svn = {}", claims.guest_svn()));
    }
    if claims.older_cpu_svn().is_some() {
        lines.push("# This VM has an older CPUSVN, so it is refused without the next line.".into());
        lines.push("# allow-older-cpusvn = true".into());
    }
    if snp.guest_policy_flags.contains(&GuestPolicyFlag::Debug) {
        lines.push("# The host can read this VM, so it is refused without the next line.".into());
        lines.push("# allow-debug-vm = true".into());
    }
    if snp.guest_policy_flags.contains(&GuestPolicyFlag::MigrationAgent) {
        lines.push("# An agent can export this VM, so it is refused without the next line.".into());
        lines.push("# allow-migration-agent = true".into());
    }
}

fn required<T: Display + PartialEq>(field: &str, shown: &[T], protective: &[T]) -> Option<String> {
    let flags = shown.iter().filter(|flag| protective.contains(flag));
    let flags: Vec<_> = flags.map(|flag| format!("\"{flag}\"")).collect();
    (!flags.is_empty()).then(|| format!("require-{field} = [{}]", flags.join(", ")))
}

fn enclave(enclave: &EnclaveClaims, lines: &mut Vec<String>) {
    let EnclaveClaims { mrenclave, mrsigner, isv_prod_id, isv_svn, .. } = enclave;
    lines.push("\n# The enclave. Remove mrenclave to accept its author's later versions.".into());
    lines.push(format!("mrenclave = [\"{mrenclave}\"]\nmrsigner = [\"{mrsigner}\"]"));
    lines.push(format!("isv-prod-id = {isv_prod_id}\nmin-isv-svn = {isv_svn}"));
    if enclave.attributes & nsgx_abi::sgx::attribute::KSS != 0 {
        lines.push(format!("isv-ext-prod-id = \"{}\"", enclave.isv_ext_prod_id));
        lines.push(format!("isv-family-id = \"{}\"", enclave.isv_family_id));
        lines.push(format!("config-id = \"{}\"", enclave.config_id));
        lines.push(format!("min-config-svn = {}", enclave.config_svn));
    }
    if enclave.debug {
        lines.push(
            "# The guest can read this enclave, so it is refused without the next line.".into(),
        );
        lines.push("# allow-debug-enclave = true".into());
    }
}
