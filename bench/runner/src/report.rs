//! `results.md`.

use nsgx_cost::{HAND_OVER_CYCLES, OTHER_EXIT_CYCLES, ROUND_TRIP_CYCLES};

use crate::numbers::full;
use crate::results::Results;
use crate::{Platform, papers, plots, targets};

pub fn markdown(results: &Results, platform: Platform, notes: &[String]) -> String {
    let method = match platform {
        Platform::Snp => "Cycles are measured, on SEV-SNP hardware.".into(),
        Platform::Emulator => format!(
            "Counted on the emulator. Cycles and their ratios are modelled, not measured: \
             instructions + {} × round trips + {} × other exits + {} × hand-overs. `wake` and \
             `idle` are by the guest's clock. `run`, `start`, `io`, `verifier` and `serve` are timed on this machine.",
            full(ROUND_TRIP_CYCLES),
            full(OTHER_EXIT_CYCLES),
            full(HAND_OVER_CYCLES)
        ),
    };
    let notes: String = notes.iter().map(|note| format!("{note}\n")).collect();
    let targets = table(["Name", "Result", "Target", ""], &targets::rows(results, platform));
    let mut text = format!("# Benchmarks\n\n{method}\n{notes}\n## Targets\n\n{targets}");
    let rows = calls(results);
    if !rows.is_empty() {
        let cost = format!("In {}", plots::unit(platform));
        let heads = ["Call", &cost, "CPU time, with the spinning", "Exceptions; CR3 writes"];
        text += &format!("\n## Calls\n\n{}", table(heads, &rows));
    }
    let rows = beside_papers(results, plots::unit(platform));
    if !rows.is_empty() {
        let table = table(["Figure", "nsgx", "The papers", "Source"], &rows);
        text += &format!("\n## Beside the papers\n\n{table}\n{}", papers::SOURCES);
    }
    text
}

/// The bare calls, with what the model has no price for.
fn calls(results: &Results) -> Vec<[String; 4]> {
    let row = |name: &str| {
        let (cost, get) = (results.cost(name)?, |figure| results.get(&format!("{name}.{figure}")));
        let cpu = get("cpu_cycles").or(get("cpu_modelled_cycles")).unwrap_or(cost);
        let events = ["exceptions", "cr3_writes"].into_iter().filter_map(get).map(full);
        Some([format!("`{name}`"), full(cost), full(cpu), events.collect::<Vec<_>>().join("; ")])
    };
    plots::BARE_CALLS.into_iter().filter_map(row).collect()
}

fn beside_papers(results: &Results, unit: &str) -> Vec<[String; 4]> {
    let mut rows = Vec::new();
    let mut row = |what: String, ours: Option<f64>, theirs: String, source: &str| {
        rows.extend(ours.map(|ours| [what, full(ours), theirs, source.into()]));
    };
    for (index, call) in ["ecall", "ocall"].into_iter().enumerate() {
        let theirs = papers::CALLS.map(|(on, cycles)| format!("{} {on}", full(cycles[index])));
        let [intel, simulation] = theirs.map(|cycles| (cycles, "NestedSGX, table 2"));
        let range = papers::NESTED_CALL.map(full).join(" to ");
        let nested = (format!("{range} NestedSGX, with the SDK"), "NestedSGX, final abstract");
        for (name, (theirs, source)) in [
            ("sdk.stock.CALL", &nested),
            ("sdk.patched.CALL", &nested),
            ("CALL.empty", &nested),
            ("spare.sdk.stock.CALL", &intel),
            ("spare.sdk.patched.CALL", &intel),
            ("sdk.switchless.CALL", &intel),
            ("sdk.simulation.CALL", &simulation),
        ] {
            let name = name.replace("CALL", call);
            let exits = results.get(&format!("{name}.modelled_exit_cycles"));
            let what = format!("`{name}`, {unit}{}", exits.map_or("", |_| " of exits alone"));
            row(what, results.cost(&name).or(exits), theirs.clone(), source);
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
