use super::*;

const MIB: u64 = 1 << 20;
const USUAL: Vm =
    Vm { cpus: 1, memory: 512 * MIB, has_own_memory: false, epc: 64 * MIB, epc_max: 64 * MIB };

fn overhead_in(vm: &Vm, counts: &[(&str, u64)]) -> Option<Overhead> {
    Overhead::of(&counts.iter().map(|&(name, count)| (name.into(), count)).collect(), vm)
}

fn overhead(counts: &[(&str, u64)]) -> Option<Overhead> {
    overhead_in(&USUAL, counts)
}

fn advice(counts: &[(&str, u64)]) -> Vec<&'static str> {
    overhead(counts).unwrap().remedies.iter().map(|remedy| remedy.key).collect()
}

fn calls(count: u64, by_vdso: u64) -> Vec<(&'static str, u64)> {
    let all = ["entries", "eexits", "monitor_calls"].map(|name| (name, count));
    [&all[..], &[("vdso_entries", by_vdso)]].concat()
}

fn paging(added_mib: u64, evicted: u64) -> Vec<(&'static str, u64)> {
    vec![("pages_added", added_mib * 256), ("pages_evicted", evicted)]
}

fn epc_advice(vm: &Vm, counts: &[(&str, u64)]) -> Option<String> {
    let remedies = overhead_in(vm, counts).unwrap().remedies;
    remedies.into_iter().find(|remedy| remedy.key == "larger_epc").map(|remedy| remedy.how)
}

#[test]
fn a_program_without_an_enclave_has_no_overhead() {
    assert!(overhead(&[]).is_none());
    assert!(overhead(&[("monitor_calls", 9), ("epc_max_pages", 9), ("entries", 0)]).is_none());
}

#[test]
fn only_calls_through_the_vdso_ask_for_the_fast_path() {
    assert_eq!(advice(&calls(1_000_000, 1_000_000)), ["switchless_calls", "patched_sdk"]);
    let json = overhead(&calls(1_000_000, 1_000_000)).unwrap().json();
    assert_eq!(json["advice"][0]["saves_modelled_cycles"], json["modelled_cycles"]["calls"]);
    assert!(json["advice"][1]["saves_modelled_cycles"].is_null());
    // Gramine's own ENCLU, or the ioctl.
    assert_eq!(advice(&calls(1_000_000, 0)), ["switchless_calls"]);
}

#[test]
fn a_second_vcpu_is_advised_only_where_there_is_none() {
    let asks = |cpus| {
        let overhead = overhead_in(&Vm { cpus, ..USUAL }, &calls(1_000_000, 0)).unwrap();
        overhead.remedies[0].how.contains("--cpus 2")
    };
    assert_eq!([1, 2].map(asks), [true, false]);
}

#[test]
fn another_vcpu_is_advised_for_frequent_calls_that_found_none_idle() {
    let counts = [calls(1_000_000, 0), vec![("entries_without_spare", 900_000)]].concat();
    let overhead = overhead_in(&Vm { cpus: 3, ..USUAL }, &counts).unwrap();
    let [remedy] = &overhead.remedies[..] else { panic!("{:?}", overhead.sentences()) };
    assert!(remedy.key == "spare_cpu" && remedy.how.contains("--cpus 4"), "{}", remedy.how);
    assert_eq!(overhead.json()["advice"][0]["saves_modelled_cycles"], 900_000 * 18_100_u64);
}

#[test]
fn calls_that_a_resident_took_are_shown_and_cost_no_round_trip() {
    let counts =
        [("entries", 1000), ("eexits", 1000), ("handed_over", 900), ("monitor_calls", 100)];
    let overhead = overhead(&counts).unwrap();
    assert_eq!(overhead.json()["modelled_cycles"]["calls"], 100 * 21_400 + 900 * 3_300);
    assert_eq!(overhead.json()["calls_without_switch"], 0.9);
    assert_eq!(overhead.sentences()[1], "90% of the calls took no VMPL switch");
}

#[test]
fn a_small_saving_is_not_advised() {
    assert!(advice(&calls(100, 100)).is_empty());
    assert_eq!(advice(&[calls(1_000, 0), paging(100, 1_000_000)].concat()), ["larger_epc"]);
}

#[test]
fn the_first_advice_is_for_the_largest_part_whichever_that_is() {
    for (counter, key, words) in [
        ("eexits", "switchless_calls", "ECALLs"),
        ("pages_added", "less_loading", "initial size"),
        ("pages_augmented", "less_loading", "added on demand"),
        ("pages_evicted", "larger_epc", "--epc-max"),
        ("aex_interrupt", "fewer_aexs", "time slices"),
        ("aex_page_fault", "fewer_aexs", "page faults"),
        ("aex_exception", "fewer_aexs", "exceptions"),
        ("shadow_faults", "fewer_pages", "first touch"),
    ] {
        // The later count of a name holds.
        let overhead = overhead(&[calls(10_000, 10_000), vec![(counter, 1_000_000)]].concat());
        let first = &overhead.unwrap().remedies[0];
        assert!(first.key == key && first.how.contains(words), "{counter}: {}", first.how);
    }
}

#[test]
fn the_faults_that_grow_an_enclave_are_loading() {
    let json = overhead(&[("pages_augmented", 9), ("aex_page_fault", 9)]).unwrap().json();
    assert_eq!(json["modelled_cycles"]["loading"], json["modelled_cycles"]["total"]);
}

#[test]
fn the_epc_to_try_holds_the_peak() {
    let how = |vm, counts: Vec<_>| epc_advice(&vm, &counts).unwrap();
    assert_eq!(how(USUAL, paging(100, 1_000_000)), "try --epc-max 104M");
    // With so few evictions, the pages were not all there at once.
    assert_eq!(how(USUAL, paging(100, 2_560)), "try --epc-max 80M");
    assert_eq!(how(USUAL, paging(19, 2_560)), "try --epc-max 80M");
    let own = Vm { has_own_memory: true, ..USUAL };
    assert_eq!(how(own, paging(100, 1_000_000)), "try --epc-max 104M --memory 552M");
    let elastic = Vm { epc_max: 512 * MIB, ..USUAL };
    assert_eq!(how(elastic, paging(100, 1_000_000)), "try --memory 552M");
}

#[test]
fn advised_sizes_are_above_those_in_use_and_within_the_limit() {
    let sizes = [1, 4, 19, 64, 100, 4096, 65_536];
    for (epc, epc_max) in sizes.into_iter().flat_map(|epc| sizes.map(|max| (epc, epc.max(max)))) {
        let vm = Vm { epc: epc * MIB, epc_max: epc_max * MIB, ..USUAL };
        for (added, evicted) in sizes.into_iter().flat_map(|mib| [(mib, 1_000), (mib, 1 << 30)]) {
            let how = epc_advice(&vm, &paging(added, evicted)).unwrap_or_default();
            let size = |option| how.split_once(option)?.1.split_once('M')?.0.parse::<u64>().ok();
            assert!(size("--epc-max ").is_none_or(|mib| epc_max < mib && mib <= 65_536), "{how}");
            assert!(size("--memory ").is_none_or(|mib| mib > 512), "{how}");
            assert!(!how.is_empty() || evicted == 1_000 || epc_max == 65_536);
        }
    }
}

#[test]
fn every_round_trip_is_charged_once() {
    #[rustfmt::skip]
        let counts = [
            ("eexits", 10), ("aex_interrupt", 5), ("aex_page_fault", 7), ("aex_exception", 1),
            ("entries", 23), ("entry_faults", 2), ("monitor_calls", 45), ("shadow_faults", 8),
            ("pages_added", 30), ("pages_evicted", 6), ("pages_reloaded", 4), ("pages_measured", 3),
        ];
    let paging = 6.0 * PAGE_EVICTED + 4.0 * PAGE_RELOADED;
    let rest =
        10.0 * CALL + 15.0 * AEX + 8.0 * SHADOW_FAULT + 30.0 * PAGE_ADDED + 3.0 * PAGE_MEASURED;
    let cycles = &overhead(&counts).unwrap().json()["modelled_cycles"];
    assert_eq!(cycles["total"], whole(modelled_cycles(paging + rest, 45.0, 5.0 * SLICE_EXITS)));
    // Four faults, and a quarter of the 20 calls that entered nothing.
    assert_eq!(cycles["eviction"], whole(modelled_cycles(paging + 4.0 * AEX, 9.0, 0.0)));
}

#[test]
fn no_number_from_the_guest_overflows() {
    let names = ["pages_added", "pages_augmented", "pages_evicted", "epc_max_pages", "eexits"];
    let overhead = overhead(&names.map(|name| (name, u64::MAX))).unwrap();
    assert_eq!(overhead.json()["modelled_cycles"]["total"], u64::MAX);
}
