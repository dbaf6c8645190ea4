//! The IGVM parameters that the host gives the monitor.

#![no_main]

use libfuzzer_sys::fuzz_target;
use nsgx_abi::PAGE;
use nsgx_abi::launch::{BASE, HEAP, MAX_CPUS, MemoryRange};
use nsgx_core::launch::{MemoryMap, Parameters};
use zerocopy::FromZeros;

fuzz_target!(|input: (u32, [u32; 8], Vec<(u64, u64, u16)>)| {
    let (cpus, sizes, ranges) = input;
    let mut map = MemoryMap::new_zeroed();
    for (range, (first_page, pages, kind)) in map.iter_mut().zip(ranges) {
        *range = MemoryRange { first_page, pages, kind, ..*range };
    }
    let Some(Parameters { cpus, sizes, memory_end }) =
        Parameters::check(cpus, zerocopy::transmute!(sizes), &map)
    else {
        return;
    };
    // Guest memory, the heap and the boot EPC follow each other, in what the stub has mapped.
    assert!((1 << 32..=BASE).contains(&memory_end.0));
    assert!(HEAP < sizes.epc() && sizes.end().0 <= BASE + (512 << 30));
    assert!(sizes.epc().0 + u64::from(sizes.boot_epc_pages) * PAGE <= sizes.end().0);
    assert!((1..=MAX_CPUS).contains(&cpus) && sizes.boot_epc_pages <= sizes.max_epc_pages);
});
