//! `results.md`.

use nsgx_cost::{OTHER_EXIT_CYCLES, ROUND_TRIP_CYCLES};

use crate::numbers::full;
use crate::results::Results;
use crate::{Platform, papers, plots, targets};

pub fn markdown(results: &Results, platform: Platform, notes: &[String]) -> String {
    let method = match platform {
        Platform::Snp => "Cycles are measured, on SEV-SNP hardware.".into(),
        Platform::Emulator => format!(
            "Counted on the emulator. Cycles and their ratios are modelled, not measured: \
             instructions + {} × round trips + {} × other exits. `run`, `io` and `verifier` are \
             timed on this machine.",
            full(ROUND_TRIP_CYCLES),
            full(OTHER_EXIT_CYCLES)
        ),
    };
    let notes: String = notes.iter().map(|note| format!("{note}\n")).collect();
    let targets = table(["Name", "Result", "Target", ""], &targets::rows(results, platform));
    let mut text = format!("# Benchmarks\n\n{method}\n{notes}\n## Targets\n\n{targets}");
    let rows = beside_papers(results, plots::unit(platform));
    if !rows.is_empty() {
        let table = table(["Figure", "nsgx", "The papers", "Source"], &rows);
        text += &format!("\n## Beside the papers\n\n{table}\n{}", papers::SOURCES);
    }
    text
}

fn beside_papers(results: &Results, unit: &str) -> Vec<[String; 4]> {
    let mut rows = Vec::new();
    let mut row = |what: String, ours: Option<f64>, theirs: String, source: &str| {
        rows.extend(ours.map(|ours| [what, full(ours), theirs, source.into()]));
    };
    for (index, call) in ["ecall", "ocall"].into_iter().enumerate() {
        let theirs = papers::CALLS.map(|(on, cycles)| format!("{} {on}", full(cycles[index])));
        let [nested, intel, simulation] = theirs;
        for (name, theirs) in [
            ("sdk.stock.CALL", &nested),
            ("sdk.patched.CALL", &nested),
            ("CALL.empty", &format!("{nested}, with the SDK")),
            ("sdk.switchless.CALL", &intel),
            ("sdk.simulation.CALL", &simulation),
        ] {
            let name = name.replace("CALL", call);
            let exits = results.get(&format!("{name}.modelled_exit_cycles"));
            let what = format!("`{name}`, {unit}{}", exits.map_or("", |_| " of exits alone"));
            row(what, results.cost(&name).or(exits), theirs.clone(), "NestedSGX, table 2");
        }
    }
    for (group, ratio, section) in papers::RATIOS {
        let (what, ours) = (format!("`{group}.ratio`"), results.get(&format!("{group}.ratio")));
        row(what, ours, format!("{}, a mean", full(ratio)), &format!("NestedSGX, {section}"));
    }
    let hash_join = results.get("hashjoin.ratio");
    row("`hashjoin.ratio`".into(), hash_join, "a negligible overhead".into(), "NestedSGX, §6.3");

    let largest = plots::by_number(results.between("sweep.sha256.", ".ratio")).pop();
    let what = "SHA-256 of the largest input, enclave over native".into();
    row(
        what,
        largest.map(|(_, ratio)| ratio),
        full(papers::SHA256_RATIO),
        "IBM, of two different libraries",
    );

    let growth = plots::eviction_growth(results);
    let what = "`evict.threads.4` over `.1`, on one vCPU".into();
    row(what, growth, full(papers::EVICTION_GROWTH), "Dinh Ngoc, §4.5, on 8 vCPUs");

    for (leaf, cycles) in papers::LEAVES {
        let name = format!("leaf.{leaf}");
        let what = format!("`{name}` with the driver's work, {unit}");
        row(what, results.cost(&name), full(cycles), "Li, table 2: the one instruction");
    }
    rows
}

fn table(heads: [&str; 4], rows: &[[String; 4]]) -> String {
    let rows: String = rows.iter().map(|row| format!("| {} |\n", row.join(" | "))).collect();
    format!("| {} |\n|---|--:|--:|---|\n{rows}", heads.join(" | "))
}
