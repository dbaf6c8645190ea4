//! Where a program's enclave overhead goes, and what would cut it. Each event that the driver counts
//! has a price, and each remedy bears on some of the events.

mod advice;
#[cfg(test)]
mod tests;

use nsgx_cost::{HAND_OVER_CYCLES, ROUND_TRIP_CYCLES, modelled_cycles};
use serde_json::{Map, Value, json};

use self::advice::{Effect, Remedy};

/// The driver's, by name.
type Counters = std::collections::BTreeMap<String, u64>;

/// The instructions of one event, as `make bench` counts them.
const CALL: f64 = 2_000.0;
const AEX: f64 = 3_600.0;
/// Between that for a page of the application and that for one of the enclave.
const SHADOW_FAULT: f64 = 1_000.0;
const PAGE_EVICTED: f64 = 19_000.0;
const PAGE_RELOADED: f64 = 18_000.0;
const PAGE_ADDED: f64 = 11_000.0;
/// With SHA-NI, which every SNP processor has.
const PAGE_MEASURED: f64 = 11_000.0;
/// The other exits that the end of a time slice brings.
const SLICE_EXITS: f64 = 2.0;

/// What a call saves by going to a resident.
const SAVED_BY_HAND_OVER: f64 = ROUND_TRIP_CYCLES - HAND_OVER_CYCLES;

/// A remedy is named if it bears on this share of the overhead, and a few milliseconds.
const LEAST_SHARE: f64 = 0.02;
const LEAST_CYCLES: f64 = 1e7;

/// The VM that the program ran in. Sizes are in bytes.
pub struct Vm {
    pub cpus: u32,
    pub memory: u64,
    /// `--memory` was given, so it does not follow `--epc-max`.
    pub has_own_memory: bool,
    pub epc: u64,
    pub epc_max: u64,
}

struct Counts<'a>(&'a Counters);

impl Counts<'_> {
    fn whole(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    fn of(&self, name: &str) -> f64 {
        self.whole(name) as f64
    }

    /// The driver does not count by how they ended, and nearly all end in EEXIT.
    fn calls_handed_over(&self) -> f64 {
        self.of("handed_over").min(self.of("eexits"))
    }

    fn faults(&self) -> f64 {
        self.of("aex_page_fault") + self.of("entry_faults")
    }

    fn reload_faults(&self) -> f64 {
        self.faults().min(self.of("pages_reloaded"))
    }

    fn growth_faults(&self) -> f64 {
        (self.faults() - self.reload_faults()).min(self.of("pages_augmented"))
    }

    fn other_faults(&self) -> f64 {
        self.faults() - self.reload_faults() - self.growth_faults()
    }
}

/// In modelled cycles.
struct Parts {
    calls: f64,
    aexs: f64,
    shadow_faults: f64,
    eviction: f64,
    loading: f64,
}

impl Parts {
    fn of(counts: &Counts<'_>) -> Self {
        let count = |name| counts.of(name);
        let entered = |events, each| events * modelled_cycles(each, 1.0, 0.0);
        let (evicted, reloaded) = (count("pages_evicted"), count("pages_reloaded"));
        let added = count("pages_added") + count("pages_augmented");
        // The calls that entered no enclave are shared out among the pages that moved.
        let entries = count("entries") + count("entry_faults") - count("handed_over");
        let others = count("resident_calls") + count("call_outs");
        let batches = (count("monitor_calls") - entries - others).max(0.0);
        let round_trips = batches / (evicted + reloaded + added).max(1.0);
        let moved = |pages, each| pages * modelled_cycles(each, round_trips, 0.0);
        Self {
            calls: entered(count("eexits"), CALL) - counts.calls_handed_over() * SAVED_BY_HAND_OVER,
            aexs: count("aex_interrupt") * modelled_cycles(AEX, 1.0, SLICE_EXITS)
                + entered(counts.other_faults() + count("aex_exception"), AEX),
            shadow_faults: count("shadow_faults") * SHADOW_FAULT,
            eviction: moved(evicted, PAGE_EVICTED)
                + moved(reloaded, PAGE_RELOADED)
                + entered(counts.reload_faults(), AEX),
            loading: moved(added, PAGE_ADDED)
                + count("pages_measured") * PAGE_MEASURED
                + entered(counts.growth_faults(), AEX),
        }
    }
}

/// All figures are modelled cycles.
pub struct Overhead {
    /// Each one's key, name and cycles.
    parts: [(&'static str, &'static str, f64); 5],
    /// That for the largest part comes first.
    remedies: Vec<Remedy>,
    /// The share of calls that took no VMPL switch.
    handed_over: f64,
}

impl Overhead {
    /// None if the program used no enclave.
    pub fn of(counters: &Counters, vm: &Vm) -> Option<Self> {
        let counts = Counts(counters);
        if ["pages_added", "pages_augmented", "entries"].map(|name| counts.whole(name)) == [0; 3] {
            return None;
        }
        let parts = Parts::of(&counts);
        let mut overhead = Self {
            parts: [
                ("calls", "calls", parts.calls),
                ("aexs", "AEXs", parts.aexs),
                ("shadow_faults", "shadow faults", parts.shadow_faults),
                ("eviction", "eviction", parts.eviction),
                ("loading", "loading", parts.loading),
            ],
            remedies: advice::remedies(&counts, &parts, vm),
            handed_over: counts.calls_handed_over() / counts.of("eexits").max(1.0),
        };
        let least = LEAST_CYCLES.max(LEAST_SHARE * overhead.total());
        overhead.remedies.retain(|remedy| remedy.concerns >= least);
        overhead.remedies.sort_by_key(|remedy| {
            (remedy.effect == Effect::SparesTraps, std::cmp::Reverse(whole(remedy.concerns)))
        });
        Some(overhead)
    }

    fn total(&self) -> f64 {
        self.parts.iter().map(|(_, _, cycles)| cycles).sum()
    }

    pub fn json(&self) -> Value {
        let parts = self.parts.iter().map(|&(key, _, cycles)| (key, cycles));
        let parts = parts.chain([("total", self.total())]);
        let cycles: Map<_, _> =
            parts.map(|(key, cycles)| (key.into(), whole(cycles).into())).collect();
        let advice = self.remedies.iter().map(|Remedy { key, how, concerns, effect, .. }| {
            let saves = (*effect == Effect::Removes).then(|| whole(*concerns));
            json!({ "remedy": key, "saves_modelled_cycles": saves, "how": how })
        });
        json!({
            "modelled_cycles": cycles,
            "calls_without_switch": self.handed_over,
            "advice": advice.collect::<Value>(),
        })
    }

    pub fn sentences(&self) -> Vec<String> {
        let percent = |cycles: f64| 100.0 * cycles / self.total().max(1.0);
        let mut parts = self.parts;
        parts.sort_by(|a, b| b.2.total_cmp(&a.2));
        let parts = parts.iter().filter(|part| percent(part.2) > 0.5);
        let parts: Vec<_> =
            parts.map(|part| format!("{} {:.0}%", part.1, percent(part.2))).collect();
        let (millions, parts) = (self.total() / 1e6, parts.join(", "));
        let summary = format!("enclave overhead: {millions:.1} million modelled cycles ({parts})");
        let advice = self.remedies.iter().map(|Remedy { name, how, concerns, effect, .. }| {
            let share = percent(*concerns);
            match effect {
                Effect::Removes => format!("{name} could save {share:.0}% of it: {how}"),
                Effect::Reduces => format!("{name} could save up to {share:.0}% of it: {how}"),
                Effect::SparesTraps => {
                    format!("{name} would spare each call an exception, a small saving: {how}")
                }
            }
        });
        let handed_over = (self.handed_over > 0.0)
            .then(|| format!("{:.0}% of the calls took no VMPL switch", 100.0 * self.handed_over));
        [summary].into_iter().chain(handed_over).chain(advice).collect()
    }
}

#[expect(clippy::cast_possible_truncation, reason = "it is rounded, and the cast saturates")]
fn whole(cycles: f64) -> u64 {
    cycles.round() as u64
}
