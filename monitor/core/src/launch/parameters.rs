//! The launch parameters, which the host chooses.

use nsgx_abi::address::Gpa;
use nsgx_abi::launch::{BASE, MAX_CPUS, MAX_EPC_PAGES, MemoryRange, Sizes};
use nsgx_abi::{PAGE, PAGE_SIZE};

/// In large pages: 16 GiB.
const MAX_HEAP: u32 = 8192;

pub type MemoryMap = [MemoryRange; PAGE_SIZE / size_of::<MemoryRange>()];

/// The size of the machine. A lie about it costs the host its VM and gains it nothing.
#[derive(Clone, Copy)]
pub struct Parameters {
    pub cpus: u32,
    pub sizes: Sizes,
    /// The end of guest memory, which has the firmware just below 4 GiB.
    pub memory_end: Gpa,
}

impl Parameters {
    /// `None` if they are out of range.
    pub fn check(cpus: u32, sizes: Sizes, map: &MemoryMap) -> Option<Self> {
        let mut memory_end = 1 << 32;
        for range in map.iter().take_while(|range| range.pages != 0).filter(|range| range.kind == 0)
        {
            // A host may list the monitor's own range as RAM.
            if range.first_page < BASE / PAGE {
                memory_end =
                    range.first_page.checked_add(range.pages)?.checked_mul(PAGE)?.max(memory_end);
            }
        }
        let in_range = (1..=MAX_CPUS).contains(&cpus)
            && memory_end <= BASE
            && matches!(sizes.version, Sizes::VERSION | Sizes::WITH_CPU_SVN)
            && (1..=MAX_HEAP).contains(&sizes.heap)
            && (1..=MAX_EPC_PAGES).contains(&sizes.max_epc_pages)
            && sizes.boot_epc_pages <= sizes.max_epc_pages;
        in_range.then_some(Self { cpus, sizes, memory_end: Gpa(memory_end) })
    }
}
