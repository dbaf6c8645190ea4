//! Compares claims with a policy.

use core::fmt::Display;

use crate::crl::REVOCATION;
use crate::error::escaped;
use crate::platform::*;
use crate::{Check, Claims, EnclaveClaims, GuestPolicyFlag, Hex, Outcome, Policy};
use crate::{SnpClaims, TlsClaims};

/// The VMPL of a report that the host asked for, with SNP_HV_REPORT_REQ.
const HOST: u32 = u32::MAX;

pub(crate) fn require_crl(policy: &Policy, checks: &mut [Check]) {
    let unchecked = |check: &&mut Check| {
        policy.require_crl && check.name == REVOCATION && check.outcome == Outcome::NotChecked
    };
    if let Some(check) = checks.iter_mut().find(unchecked) {
        *check = Check::failed(check.name, &check.found, "one, as the policy has require-crl")
            .advise("Pass it with --crl, or pass --fetch. The host's own list does not count");
    }
}

/// The conditions on the platform and the VM.
pub(crate) fn vm(policy: &Policy, claims: &Claims) -> Vec<Check> {
    let snp = &claims.snp;
    let is_evidence = claims.enclave.is_some();
    let name = if is_evidence { "monitor" } else { "measurement" };
    let guest = &snp.guest_policy_flags;
    let checks = [
        requester(snp),
        among("product", snp.product, &policy.product),
        among("signing-key", snp.signing_key, policy.signing_key.as_slice()),
        cloud_provider(policy, snp),
        among("chip-id", snp.chip_id, &policy.chip_id),
        Some(tcb(policy, claims)),
        flags("require-platform", &snp.platform_flags, &policy.require_platform, true),
        flags("forbid-platform", &snp.platform_flags, &policy.forbid_platform, false),
        mitigations(policy, snp),
        Some(allowed(
            "debug-vm",
            guest.contains(&GuestPolicyFlag::Debug),
            policy.allow_debug_vm,
            "The host can read this VM's memory; --allow-debug-vm accepts that",
        )),
        Some(allowed(
            "migration-agent",
            guest.contains(&GuestPolicyFlag::MigrationAgent),
            policy.allow_migration_agent,
            "An agent can export this VM's memory; --allow-migration-agent accepts that",
        )),
        flags("require-guest-policy", guest, &policy.require_guest_policy, true),
        flags("forbid-guest-policy", guest, &policy.forbid_guest_policy, false),
        Some(listed(name, snp.measurement, &policy.monitor)),
        Some(id_key(policy, snp, is_evidence)),
        author_key(policy, snp, is_evidence),
        older_cpu_svn(policy, claims),
        guest_svn(policy, claims),
        equal("family-id", snp.family_id, policy.family_id),
        equal("image-id", snp.image_id, policy.image_id),
        if is_evidence {
            equal("host-data", snp.host_data, policy.host_data)
        } else {
            Some(listed("host-data", snp.host_data, policy.host_data.as_slice()))
        },
        if is_evidence {
            equal("vmpl", snp.vmpl, policy.vmpl)
        } else {
            Some(listed("vmpl", snp.vmpl, policy.vmpl.as_slice()))
        },
    ];
    checks.into_iter().flatten().collect()
}

/// The conditions on the enclave.
pub(crate) fn enclave(policy: &Policy, enclave: &EnclaveClaims) -> Vec<Check> {
    let checks = [
        Some(allowed(
            "debug-enclave",
            enclave.debug,
            policy.allow_debug_enclave,
            "The guest's kernel can read this enclave; --allow-debug-enclave accepts that",
        )),
        Some(listed("mrenclave", enclave.mrenclave, &policy.mrenclave)),
        Some(listed("mrsigner", enclave.mrsigner, &policy.mrsigner)),
        equal("isv-prod-id", enclave.isv_prod_id, policy.isv_prod_id),
        at_least("min-isv-svn", enclave.isv_svn, policy.min_isv_svn),
        equal("isv-ext-prod-id", enclave.isv_ext_prod_id, policy.isv_ext_prod_id),
        equal("isv-family-id", enclave.isv_family_id, policy.isv_family_id),
        equal("config-id", enclave.config_id, policy.config_id),
        at_least("min-config-svn", enclave.config_svn, policy.min_config_svn),
    ];
    checks.into_iter().flatten().collect()
}

/// Something dangerous, which must be off unless the policy allows it.
pub(crate) fn allowed(name: &'static str, is_on: bool, allow: bool, advice: &str) -> Check {
    let (found, wanted) = (if is_on { "on" } else { "off" }, if allow { "either" } else { "off" });
    Check::new(name, allow || !is_on, found, wanted).advise(advice)
}

pub(crate) fn report_data(policy: &Policy, found: Hex<64>, tls: Option<&TlsClaims>) -> Vec<Check> {
    let stated = policy.report_data.map(|data| data.0);
    match tls {
        Some(tls) => {
            [tls.check(found)].into_iter().chain(equal("report-data", found, stated)).collect()
        }
        None => vec![listed("report-data", found, stated.as_slice())],
    }
}

/// No policy accepts such a report: it says nothing that the guest said, and is never fresh.
fn requester(snp: &SnpClaims) -> Option<Check> {
    (snp.vmpl == HOST).then(|| {
        let found = format!("a report that the host asked for (VMPL {HOST:#x})");
        Check::failed("report-requester", found, "one that the guest asked for")
            .advise("The guest had no part in it; get a report from inside the VM")
    })
}

fn cloud_provider(policy: &Policy, snp: &SnpClaims) -> Option<Check> {
    let (name, found) = ("cloud-provider", snp.cloud_provider.as_ref());
    let named: Vec<_> = policy.cloud_provider.iter().map(|name| escaped(name)).collect();
    among(name, found, &named.iter().collect::<Vec<_>>())
        .or_else(|| found.map(|provider| Check::skipped(name, provider)))
}

/// The host chooses such a boot, and what is sealed in it opens under the older monitor or firmware.
fn older_cpu_svn(policy: &Policy, claims: &Claims) -> Option<Check> {
    let found = format!("a VM booted as the older CPUSVN {}", claims.older_cpu_svn()?);
    let mut check = Check::failed("older-cpusvn", found, "its own");
    if policy.allow_older_cpusvn {
        check.outcome = Outcome::Waived;
    }
    Some(check.advise(
        "An older monitor or firmware can unseal what this enclave seals; --allow-older-cpusvn \
         accepts that",
    ))
}

fn guest_svn(policy: &Policy, claims: &Claims) -> Option<Check> {
    let mut check = at_least("min-guest-svn", claims.guest_svn(), policy.min_guest_svn)?;
    if claims.guest_svn() != claims.snp.guest_svn {
        check.found += " in the CPUSVN";
    }
    Some(check)
}

fn tcb(policy: &Policy, claims: &Claims) -> Check {
    let Some(minimum) = policy.min_tcb else {
        return Check::skipped("min-tcb", claims.snp.reported_tcb);
    };
    let all = claims.tcbs();
    let low = all.iter().copied().find(|&(_, tcb)| !minimum.is_met_by(tcb));
    let (which, tcb) = low.unwrap_or(all[0]);
    Check::new(
        "min-tcb",
        low.is_none(),
        format!("{which} TCB {tcb}"),
        format!("at least {minimum}"),
    )
}

fn mitigations(policy: &Policy, snp: &SnpClaims) -> Option<Check> {
    let wanted = policy.require_mitigations?;
    let (bits, found) = snp.mitigations();
    Some(Check::new("require-mitigations", wanted & !bits == 0, found, format!("bits {wanted:#x}")))
}

/// The launch digest does not cover the ID block, and the sealing root follows its key.
fn id_key(policy: &Policy, snp: &SnpClaims, is_evidence: bool) -> Check {
    let name = "id-key-digest";
    let shown = or_none(snp.id_key_digest);
    let check = match &policy.id_key_digest[..] {
        [] if is_evidence => Check::new(name, snp.id_key_digest.is_none(), shown, "none"),
        [] => Check::skipped(name, shown),
        named => {
            let holds = named.contains(&snp.id_key_digest.unwrap_or(Hex([0; 48])));
            Check::new(name, holds, shown, join(named, " or "))
        }
    };
    if is_evidence && snp.id_key_digest.is_some() {
        check.advise(
            "Whoever holds this key can unseal the enclave's data; if you trust them, name it \
             with --id-key-digest",
        )
    } else {
        check
    }
}

fn author_key(policy: &Policy, snp: &SnpClaims, is_evidence: bool) -> Option<Check> {
    let (name, found) = ("author-key-digest", snp.author_key_digest);
    if is_evidence {
        let check = Check::new(name, found.is_none(), or_none(found), "none");
        return Some(
            check.advise("The host may add an author key of its own, so none is accepted"),
        );
    }
    among(name, found, &policy.author_key_digest).or(found.map(|key| Check::skipped(name, key)))
}

/// A check that the verdict lists even when the policy states nothing.
fn listed<T: Display + PartialEq + Copy>(name: &'static str, found: T, wanted: &[T]) -> Check {
    among(name, Some(found), wanted).unwrap_or_else(|| Check::skipped(name, found))
}

fn among<T: Display + PartialEq + Copy>(
    name: &'static str,
    found: Option<T>,
    wanted: &[T],
) -> Option<Check> {
    let holds = found.is_some_and(|found| wanted.contains(&found));
    (!wanted.is_empty()).then(|| Check::new(name, holds, or_none(found), join(wanted, " or ")))
}

fn equal<T: Display + PartialEq>(name: &'static str, found: T, wanted: Option<T>) -> Option<Check> {
    wanted.map(|wanted| Check::new(name, found == wanted, found, wanted))
}

fn at_least<T: Display + Ord>(name: &'static str, found: T, wanted: Option<T>) -> Option<Check> {
    wanted.map(|wanted| Check::new(name, found >= wanted, found, format!("at least {wanted}")))
}

fn flags<T: Display + PartialEq>(
    name: &'static str,
    found: &[T],
    named: &[T],
    set: bool,
) -> Option<Check> {
    let holds = named.iter().all(|flag| found.contains(flag) == set);
    let wanted = format!("{} [{}]", if set { "all of" } else { "none of" }, join(named, ", "));
    (!named.is_empty()).then(|| Check::new(name, holds, format!("[{}]", join(found, ", ")), wanted))
}

fn join<T: Display>(values: &[T], separator: &str) -> String {
    values.iter().map(T::to_string).collect::<Vec<_>>().join(separator)
}

fn or_none<T: Display>(value: Option<T>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}
