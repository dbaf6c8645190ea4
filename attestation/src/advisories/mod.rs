//! Refuses platforms that are known to be broken.

mod table;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;
use core::time::Duration;

use table::{Advisory, CpuId, Fix, Name, Table};

use crate::authorities::product_of_root;
use crate::error::{Error, Result, escaped};
use crate::platform::*;
use crate::{Check, Claims, Cpu, Outcome, PlatformFlag, Policy, Product, SnpClaims, time};

/// The name under which a processor that no table has is refused, and can be accepted.
const UNKNOWN_CPU: &str = "unknown-cpu";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

static BUILT_IN: LazyLock<Arc<Table>> = LazyLock::new(|| {
    let table = Table::parse(include_bytes!("../../data/advisories.toml"), |_| false);
    table.expect("the tests read the built-in table").into()
});

/// The built-in table and those that were added. Every fix of each must hold.
#[derive(Clone, Debug)]
pub(crate) struct Advisories(Vec<Arc<Table>>);

pub(crate) struct Findings {
    pub checks: Vec<Check>,
    /// The last day by which no advisory had been published that the platform may fail.
    pub clear_until: SystemTime,
}

/// A processor that the report may be from.
#[derive(PartialEq)]
struct Row<'a> {
    name: &'a Name,
    product: Product,
}

impl Default for Advisories {
    fn default() -> Self {
        Self(vec![BUILT_IN.clone()])
    }
}

impl Advisories {
    pub fn add(&mut self, file: &[u8]) -> Result<()> {
        let table = Table::parse(file, |name| self.0.iter().any(|at| at.cpus.contains_key(name)))?;
        self.0.push(table.into());
        Ok(())
    }

    fn newest(&self) -> SystemTime {
        self.0.iter().map(|table| table.date.0).fold(SystemTime::UNIX_EPOCH, SystemTime::max)
    }

    pub fn date(&self) -> String {
        time::show_day(self.newest())
    }

    fn entries(&self) -> impl Iterator<Item = &Advisory> {
        self.0.iter().flat_map(|table| &table.advisories)
    }

    /// The entries of each advisory, in the order of their first.
    fn grouped(&self) -> Vec<Vec<&Advisory>> {
        let (mut groups, mut places) = (Vec::<Vec<_>>::new(), BTreeMap::new());
        for entry in self.entries() {
            let place = *places.entry(entry.name.0.to_ascii_lowercase()).or_insert(groups.len());
            groups.resize_with(groups.len().max(place + 1), Vec::new);
            groups[place].push(entry);
        }
        groups
    }

    /// A misspelt waiver would otherwise show only on the day that it is needed.
    pub fn knows_what_is_accepted(&self, policy: &Policy) -> Result<()> {
        let is_known = |name: &&String| {
            name.eq_ignore_ascii_case(UNKNOWN_CPU)
                || self.entries().any(|entry| is_called(entry, name))
        };
        let Some(name) = policy.accept_advisory.iter().find(|name| !is_known(name)) else {
            return Ok(());
        };
        let known: Vec<_> = self.grouped().iter().map(|entries| &entries[0].name.0[..]).collect();
        Err(Error::Policy(format!(
            "accept-advisory names '{}'; the table of {} has {} and {UNKNOWN_CPU}. Name one at a \
             time, and add newer ones with --advisories",
            escaped(name),
            self.date(),
            known.join(", ")
        )))
    }

    /// `claims` are those of a verdict, with their chain.
    pub fn judge(&self, claims: &Claims, policy: &Policy) -> Findings {
        let table = format!("the table of {}", self.date());
        let before =
            |entry: &Advisory| entry.published.0.checked_sub(DAY).unwrap_or(SystemTime::UNIX_EPOCH);
        let never_clear = self.entries().map(before).fold(self.newest(), SystemTime::min);
        let applies = claims.certificates.last().is_some_and(|root| {
            product_of_root(root.key_sha256).is_some()
                || self.0.iter().any(|table| table.also_under.contains(&root.key_sha256))
        });
        if !applies {
            let check = Check::skipped("advisories", format!("{table} is for AMD's roots"));
            return Findings { checks: vec![check], clear_until: never_clear };
        }

        let (mut rows, known) = (self.candidates(claims), self.rows(|_, _| true));
        let names: Vec<_> = rows.iter().map(|row| &row.name.0[..]).collect();
        let mut findings = match &names[..] {
            [] => Findings {
                checks: vec![unknown_cpu(&claims.snp, &table, policy)],
                clear_until: never_clear,
            },
            names => {
                let found = format!("{table}, as {}", names.join(" or "));
                let check = Check::new("advisories", true, found, "a processor that it has");
                Findings { checks: vec![check], clear_until: self.newest() }
            }
        };
        // A stepping that is new is still held to its product's levels.
        let unnamed = Name(String::new());
        if rows.is_empty() {
            rows.extend(claims.snp.product.map(|product| Row { name: &unnamed, product }));
        }
        for entries in self.grouped() {
            let Some(check) = advisory(&entries, &rows, &known, claims, policy) else { continue };
            if matches!(check.outcome, Outcome::Failed | Outcome::Waived) {
                findings.clear_until = findings.clear_until.min(before(entries[0]));
            }
            findings.checks.push(check);
        }
        findings
    }

    /// A version 2 report names no processor, and AMD's certificates mostly name only the product,
    /// with a stepping that need not be the chip's. So it must meet the fixes of all that it may be.
    fn candidates(&self, claims: &Claims) -> Vec<Row<'_>> {
        let certified = claims.certificates.first().and_then(|leaf| leaf.product_name.as_deref());
        let certified = certified.and_then(|name| name.split('-').next()).unwrap_or_default();
        let names_a_product =
            claims.snp.product.is_some_and(|product| product.to_string() == certified);
        self.rows(|row, cpu| match claims.snp.cpu {
            Some(reported) => reported == cpu,
            None if names_a_product => claims.snp.product == Some(row.product),
            None => row.name.0 == certified,
        })
    }

    fn rows(&self, fits: impl Fn(&Row, Cpu) -> bool) -> Vec<Row<'_>> {
        let mut rows = Vec::new();
        for (name, ids) in self.0.iter().flat_map(|table| &table.cpus) {
            for &CpuId(cpu, product) in ids {
                let row = Row { name, product };
                if fits(&row, cpu) && !rows.contains(&row) {
                    rows.push(row);
                }
            }
        }
        rows
    }
}

fn is_called(entry: &Advisory, name: &str) -> bool {
    [&entry.name].into_iter().chain(&entry.alias).any(|known| known.0.eq_ignore_ascii_case(name))
}

fn unknown_cpu(snp: &SnpClaims, table: &str, policy: &Policy) -> Check {
    let cpu = snp.cpu.map_or("a processor".into(), |cpu| cpu.to_string());
    let check = Check::failed("advisory", format!("{cpu}, which is not in {table}"), "one that is");
    let is_accepted =
        policy.accept_advisory.iter().any(|name| name.eq_ignore_ascii_case(UNKNOWN_CPU));
    let advice = "Its fixes are not known. Add it with --advisories, or accept the risk";
    settle(check, UNKNOWN_CPU, is_accepted || policy.allow_outdated_tcb, advice)
}

/// Names the check, and waives it or says how to.
fn settle(mut check: Check, name: &str, is_accepted: bool, advice: &str) -> Check {
    check.advisory = Some(name.into());
    if check.is_failure() && is_accepted {
        check.outcome = Outcome::Waived;
    }
    check.advise(format!("{advice} with --accept-advisory {name}, which is also a policy key"))
}

/// `None` if it does not affect `rows`. `known` are all the processors of the tables.
fn advisory(
    entries: &[&Advisory],
    rows: &[Row],
    known: &[Row],
    claims: &Claims,
    policy: &Policy,
) -> Option<Check> {
    let (mut fixes, mut unknown) = (Vec::new(), BTreeSet::new());
    let all = || entries.iter().flat_map(|entry| &entry.fixes);
    for row in rows {
        let names_it =
            |fix: &&Fix| fix.cpus.contains(row.name) || fix.products.contains(&row.product);
        let mut own: Vec<_> = all().filter(names_it).collect();
        // Or else a new name for a processor would switch the advisory off.
        if own.is_empty() {
            let is_kin =
                |name| known.iter().any(|kin| (kin.name, kin.product) == (name, row.product));
            own.extend(all().filter(|fix| !fix.unaffected && fix.cpus.iter().any(is_kin)));
        }
        let given: BTreeSet<_> = own.iter().flat_map(|fix| fix.parts()).collect();
        let open = own.iter().flat_map(|fix| &fix.unknown).map(|part| &part.0[..]);
        unknown.extend(
            open.filter(|part| !given.contains(part)).chain(own.is_empty().then_some("level")),
        );
        fixes.extend(own.into_iter().filter(|fix| !fix.unaffected));
    }
    if fixes.is_empty() && unknown.is_empty() {
        return None;
    }

    let Advisory { name: Name(name), alias, lets_the_host, .. } = entries[0];
    let title = alias.as_ref().map_or(name.clone(), |alias| format!("{name} ({})", alias.0));
    // The strictest, so that the levels that the message asks for are enough.
    let shortfall = fixes.iter().filter_map(|fix| Some((fix, shortfall(fix, claims)?)));
    let check =
        match shortfall.max_by_key(|(fix, _)| (fix.no_fix, fix.tcb.values(), fix.mitigation_bit)) {
            Some((fix, found)) => {
                Check::failed("advisory", format!("{title} unfixed: {found}"), wanted(fix))
            }
            None if unknown.is_empty() => {
                Check::new("advisory", true, format!("{title} fixed"), "the same")
            }
            None => {
                let parts = Vec::from_iter(unknown).join(" and ");
                let rest = if fixes.is_empty() { "" } else { "; the rest holds" };
                Check::skipped(
                    "advisory",
                    format!("{title}: the table has no {parts} for this processor{rest}"),
                )
            }
        };
    let is_named = |accepted: &String| entries.iter().any(|entry| is_called(entry, accepted));
    let is_accepted = policy.allow_outdated_tcb || policy.accept_advisory.iter().any(is_named);
    let cure = if fixes.iter().any(|fix| fix.no_fix) {
        "Use another processor"
    } else {
        "Have the platform updated"
    };
    let advice = format!("The host can {}. {cure}, or accept the risk", escaped(lets_the_host));
    Some(settle(check, name, is_accepted, &advice))
}

/// What the platform shows instead of the fix, if it lacks that.
fn shortfall(fix: &Fix, claims: &Claims) -> Option<String> {
    let snp = &claims.snp;
    if fix.or_smt_off && !snp.platform_flags.contains(&PlatformFlag::Smt) {
        return None;
    }
    let low = claims.tcbs().into_iter().find(|&(_, tcb)| !fix.tcb.is_met_by(tcb));
    let (bits, mitigations) = snp.mitigations();
    let found = [
        fix.no_fix.then(|| "no level fixes it".into()),
        low.map(|(which, tcb)| format!("{which} TCB {}", fix.tcb.found_in(tcb))),
        fix.mitigation_bit.filter(|bit| bits >> bit & 1 == 0).map(|_| mitigations),
        fix.platform
            .filter(|flag| !snp.platform_flags.contains(flag))
            .map(|flag| format!("no {flag}")),
    ];
    let found: Vec<_> = found.into_iter().flatten().collect();
    (!found.is_empty()).then(|| found.join(" and "))
}

fn wanted(fix: &Fix) -> String {
    let parts = [
        fix.no_fix.then(|| "a processor that it does not affect".into()),
        fix.tcb.named().next().map(|_| format!("at least {}", fix.tcb)),
        fix.mitigation_bit.map(|bit| format!("mitigation bit {bit}")),
        fix.platform.map(|flag| format!("the platform flag {flag}")),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    parts.join(" and ") + if fix.or_smt_off { ", or SMT off" } else { "" }
}
