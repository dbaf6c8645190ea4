//! What would cut each part of the overhead, for this program in this VM.

use nsgx_abi::PAGE;
use nsgx_abi::launch::MAX_EPC_PAGES;

use super::{Counts, Parts, SAVED_BY_HAND_OVER, Vm};

pub struct Remedy {
    pub key: &'static str,
    pub name: &'static str,
    pub how: String,
    /// The cycles that it bears on.
    pub concerns: f64,
    pub effect: Effect,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Removes,
    /// By how much depends on the program.
    Reduces,
    /// It saves only an exception, which the model has no price for.
    SparesTraps,
}

/// Each part has one, unless nothing can be done.
pub fn remedies(counts: &Counts<'_>, parts: &Parts, vm: &Vm) -> Vec<Remedy> {
    let remedy = |key, name, how: &str, concerns, effect| Remedy {
        key,
        name,
        how: how.into(),
        concerns,
        effect,
    };
    let more_cpus = if vm.cpus > 1 { "" } else { ", with --cpus 2 or more" };
    let switchless = format!("use them for the most frequent ECALLs and OCALLs{more_cpus}");
    // The library replaces the vDSO's entry. A runtime with an ENCLU of its own gains nothing.
    let by_vdso = (counts.of("vdso_entries") / counts.of("eexits").max(1.0)).min(1.0);
    let preload = "try --env LD_PRELOAD=libnsgx_entry.so";
    let (loading, aexs) = (less_loading(counts), fewer_aexs(counts));
    let reuse = "reuse buffers and enclaves, since the first touch of each page is a fault";
    let spare = format!("try --cpus {}, so that frequent calls need no VMPL switch", vm.cpus + 1);
    let without_spare =
        counts.of("entries_without_spare").min(counts.of("eexits") - counts.calls_handed_over());
    let mut all = vec![
        remedy(
            "spare_cpu",
            "an idle vCPU",
            &spare,
            without_spare * SAVED_BY_HAND_OVER,
            Effect::Removes,
        ),
        remedy("switchless_calls", "switchless calls", &switchless, parts.calls, Effect::Removes),
        remedy("patched_sdk", "the fast path", preload, parts.calls * by_vdso, Effect::SparesTraps),
        remedy("less_loading", "loading less", loading, parts.loading, Effect::Reduces),
        remedy("fewer_aexs", "fewer AEXs", aexs, parts.aexs, Effect::Reduces),
        remedy("fewer_pages", "touching fewer pages", reuse, parts.shadow_faults, Effect::Reduces),
    ];
    // A resident saves nearly as much, and needs no new build.
    if without_spare + counts.calls_handed_over() > counts.of("eexits") / 2.0 {
        all.retain(|remedy| remedy.key != "switchless_calls");
    }
    all.extend(larger_epc(counts, vm).map(|(name, options)| {
        remedy("larger_epc", name, &format!("try {options}"), parts.eviction, Effect::Removes)
    }));
    all
}

fn less_loading(counts: &Counts<'_>) -> &'static str {
    // A page that a fault adds costs about four of those that come in a batch.
    match 4.0 * counts.of("pages_augmented") > counts.of("pages_added") {
        true => {
            "most is for pages added on demand, so free and regrow less, or start with more heap"
        }
        false => {
            "every page of an enclave's initial size is added at each start, so shrink its heap \
             and stacks, let them grow on demand (EDMM), or keep it running"
        }
    }
}

fn fewer_aexs(counts: &Counts<'_>) -> &'static str {
    // The end of a slice costs about two of the others.
    let slices = 2.0 * counts.of("aex_interrupt");
    let (faults, exceptions) = (counts.other_faults(), counts.of("aex_exception"));
    if slices >= faults.max(exceptions) {
        "most are the ends of time slices, about 1% of the time inside, so don't spin or poll there"
    } else if faults >= exceptions {
        "most are page faults, so touch the application's buffers before the enclave does"
    } else {
        "most are exceptions, so keep CPUID, system calls and other trapping instructions out of loops"
    }
}

/// The options for an EPC that would have held everything. The driver keeps no peak, but that can't
/// be above the pages that were added, nor above the limit plus the evictions.
fn larger_epc(counts: &Counts<'_>, vm: &Vm) -> Option<(&'static str, String)> {
    const MIB: u64 = 1 << 20;
    const MOST: u64 = MAX_EPC_PAGES as u64 * PAGE;
    let bytes = |name| counts.whole(name).saturating_mul(PAGE).min(MOST);
    let (boot, limit, evicted) = (vm.epc, vm.epc_max, bytes("pages_evicted"));
    let added = bytes("pages_added") + bytes("pages_augmented");
    // SECS pages and version arrays come on top.
    let peak = added.min(limit + evicted);
    let mut peak = peak + peak / 64 + 64 * PAGE;
    if peak <= boot {
        // It was full all the same, so they were many more: those of many small enclaves.
        peak = boot + evicted.clamp(1, boot);
    }
    let peak = peak.next_multiple_of(8 * MIB).min(MOST);
    let memory = |more: u64| format!("--memory {}M", (vm.memory + more) / MIB);
    if peak > limit {
        let epc_max = format!("--epc-max {}M", peak / MIB);
        let with_memory = format!("{epc_max} {}", memory(peak - boot));
        return Some(("a larger EPC", if vm.has_own_memory { with_memory } else { epc_max }));
    }
    // The limit was not the obstacle: Linux had nothing to lend.
    (boot < peak && peak < MOST).then(|| ("more RAM for the EPC to borrow", memory(peak - boot)))
}
