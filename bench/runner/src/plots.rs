//! Which figures go into which plot.

use crate::chart::{Axis, Marks, Panel, Series};
use crate::results::Results;
use crate::{Platform, papers};

const SWEEPS: [(&str, &str); 5] = [
    ("max_copied", "find-max, copied in"),
    ("max_resident", "find-max, resident"),
    ("max_in_place", "find-max, in place"),
    ("sha256", "SHA-256"),
    ("aes_gcm", "AES-GCM"),
];

/// Of an enclave that only leaves.
pub const BARE_CALLS: [&str; 8] = [
    "call.trap",
    "call.fast",
    "call.vdso",
    "call.patched",
    "spare.call",
    "spare.call.fast",
    "spare.call.vdso",
    "spare.call.patched",
];

/// For runs in which instructions are not counted.
const EXITS_ALONE: &str = "modelled cycles of round trips and other exits alone";

pub fn unit(platform: Platform) -> &'static str {
    if platform == Platform::Snp { "cycles" } else { "modelled cycles" }
}

/// The plots for which there are results, by name.
pub fn all(results: &Results, platform: Platform) -> Vec<(&'static str, Vec<Panel>)> {
    let unit = unit(platform);
    let mut plots = vec![
        ("calls", calls(results, unit)),
        ("ratios", ratios(results, unit)),
        ("sweeps", sweeps(results, unit)),
        ("create", create(results, unit)),
        ("eviction", eviction(results, unit)),
        ("epc", epc(results, unit)),
    ];
    plots.iter_mut().for_each(|(_, panels)| panels.retain(Panel::has_ours));
    plots.retain(|(_, panels)| !panels.is_empty());
    plots
}

/// Those whose names are numbers, in order.
pub fn by_number(named: Vec<(String, f64)>) -> Vec<(f64, f64)> {
    let mut points: Vec<(f64, f64)> =
        named.into_iter().filter_map(|(name, y)| Some((name.parse().ok()?, y))).collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    points
}

fn ours<T>(label: impl Into<String>, data: T) -> Series<T> {
    Series { label: label.into(), is_ours: true, data }
}

fn theirs<T>(label: impl Into<String>, data: T) -> Series<T> {
    Series { label: label.into(), is_ours: false, data }
}

fn panel(title: &str, unit: &str, marks: Marks) -> Panel {
    Panel { title: title.into(), unit: unit.into(), marks }
}

fn calls(results: &Results, unit: &str) -> Vec<Panel> {
    let unit = format!("{unit} (grey: cycles measured by NestedSGX)");
    let bar = |name: String| Some(ours(&name, results.cost(&name)?));
    let kinds = ["ecall", "ocall"].into_iter().enumerate().map(|(index, call)| {
        let bare = BARE_CALLS.into_iter().chain(["call.switchless"]).map(String::from);
        let own = ["empty", "2k.in", "2k.out", "2k.both", "switchless"]
            .map(|kind| format!("{call}.{kind}"));
        let sdk =
            ["stock", "patched", "switchless", "simulation"].map(|s| format!("sdk.{s}.{call}"));
        let spare = ["stock", "patched"].map(|s| format!("spare.sdk.{s}.{call}"));
        let names = bare.filter(|_| index == 0).chain(own).chain(sdk).chain(spare);
        let nested = theirs("paper: NestedSGX, at least", papers::NESTED_CALL[0]);
        let paper = papers::CALLS.map(|(on, cycles)| theirs(format!("paper: {on}"), cycles[index]));
        let bars = names.filter_map(bar).chain([nested]).chain(paper).collect();
        panel(&format!("One {}", call.to_uppercase()), &unit, Marks::Bars(bars))
    });
    let switchless =
        ["call.switchless", "ocall.switchless", "sdk.switchless.ecall", "sdk.switchless.ocall"];
    let exits = |name| Some(ours(name, results.get(&format!("{name}.modelled_exit_cycles"))?));
    let bars = Marks::Bars(switchless.into_iter().filter_map(exits).collect());
    kinds.chain([panel("One switchless call, on two vCPUs", EXITS_ALONE, bars)]).collect()
}

fn ratios(results: &Results, unit: &str) -> Vec<Panel> {
    let bars = |groups: &[&str]| {
        let mut bars = Vec::new();
        for group in groups {
            let mut members = results.between(&format!("{group}."), ".ratio");
            members.sort_by_key(|(name, _)| name.parse::<u64>().ok());
            let paper =
                papers::RATIOS.iter().find(|paper| paper.0 == *group && !members.is_empty());
            bars.extend(
                members.iter().map(|(name, ratio)| ours(format!("{group}.{name}"), *ratio)),
            );
            bars.extend(
                paper.map(|paper| theirs(format!("NestedSGX, measured: {group}"), paper.1)),
            );
        }
        Marks::Bars(bars)
    };
    let unit = format!("{unit}, enclave over native");
    vec![
        panel("Workloads", &unit, bars(&["compute", "memory", "hashjoin", "sqlite", "tls"])),
        panel("An HTTP server, by bytes served", &unit, bars(&["http", "spare.http"])),
        panel("The first touch of a page", &unit, bars(&["first_touch"])),
        panel("System calls", &unit, bars(&["syscall", "spare.syscall"])),
    ]
}

fn sweeps(results: &Results, unit: &str) -> Vec<Panel> {
    let ratios = |name| by_number(results.between(&format!("sweep.{name}."), ".ratio"));
    let mut lines = Vec::from(SWEEPS.map(|(name, label)| ours(label, ratios(name))));
    lines.retain(|line| !line.data.is_empty());
    // The post names no size for this figure.
    let large = ratios("sha256").into_iter().rev().take(2).map(|(x, _)| (x, papers::SHA256_RATIO));
    lines.push(theirs("IBM, measured: SHA-256, large inputs", large.collect()));
    let unit = format!("{unit}, enclave over native");
    vec![panel("One call, by the size of its input", &unit, Marks::Lines(Axis::Bytes, lines))]
}

fn create(results: &Results, unit: &str) -> Vec<Panel> {
    let one = |name: &str, title| {
        let line = ours(name, by_number(results.costs(&format!("{name}."), "")));
        panel(title, unit, Marks::Lines(Axis::Linear("MiB"), vec![line]))
    };
    vec![one("create", "Creating an enclave"), one("destroy", "Destroying an enclave")]
}

fn eviction(results: &Results, unit: &str) -> Vec<Panel> {
    let bars = |title, unit, named| {
        let bar = |(threads, cycles)| ours(format!("threads: {threads}"), cycles);
        panel(title, unit, Marks::Bars(by_number(named).into_iter().map(bar).collect()))
    };
    let [one, two] =
        ["one vCPU", "two vCPUs"].map(|on| format!("Paging, for each page evicted, on {on}"));
    let growth = eviction_growth(results).map(|growth| ours("on one vCPU", growth));
    let growth =
        growth.into_iter().chain([theirs("Dinh Ngoc, measured, 8 vCPUs", papers::EVICTION_GROWTH)]);
    vec![
        bars(&one, unit, results.costs("evict.threads.", "")),
        bars(&two, unit, results.costs("evict.parallel.", "")),
        bars(&two, EXITS_ALONE, results.between("evict.parallel.", ".modelled_exit_cycles")),
        panel("Four threads over one", &format!("ratio of {unit}"), Marks::Bars(growth.collect())),
    ]
}

/// What paging costs with four threads in the enclave, over what it costs with one.
pub fn eviction_growth(results: &Results) -> Option<f64> {
    Some(results.cost("evict.threads.4")? / results.cost("evict.threads.1")?)
}

fn epc(results: &Results, unit: &str) -> Vec<Panel> {
    let both = |title, unit, name: &str| {
        let bar = |kind| {
            let name = format!("epc.{kind}.{name}");
            Some(ours(format!("{kind} EPC"), results.get(&name).or(results.cost(&name))?))
        };
        panel(title, unit, Marks::Bars(["fixed", "elastic"].into_iter().filter_map(bar).collect()))
    };
    vec![
        both("The EPC's utilisation", "pages in use over pages held, mean", "utilisation"),
        both("Memory left to an ordinary process", "MiB, mean", "process_mib"),
        both("That process's cache", "misses for each look-up", "process_miss_rate"),
        both("The whole run", unit, "total"),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_run_is_plotted_and_modelled_figures_say_so() {
        let results = Results::of("create.0.cycles 5, create.20.cycles 70, tls.a.ratio 1.25");
        for (platform, is_modelled) in [(Platform::Emulator, true), (Platform::Snp, false)] {
            let plots = all(&results, platform);
            assert_eq!(plots.iter().map(|plot| plot.0).collect::<Vec<_>>(), ["ratios", "create"]);
            for (_, panels) in plots {
                let svg = crate::chart::svg(&panels).unwrap();
                assert_eq!(svg.contains("modelled cycles"), is_modelled);
            }
        }
    }
}
