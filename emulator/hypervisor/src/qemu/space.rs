//! The hypervisor's own page tables.

#![allow(unsafe_code, reason = "reads CR3")]

use core::arch::asm;

use nsgx_abi::PAGE;
use nsgx_abi::paging::{ACCESSED, DIRTY, LARGE, PRESENT, WRITABLE};
use nsgx_snp_model::cpuid::PHYSICAL_BITS;

use super::physical::{Heap, Physical};

pub const TABLE: u64 = PRESENT | WRITABLE | ACCESSED;
pub const GIGABYTE: u64 = TABLE | DIRTY | LARGE;

/// A copy of the top two levels of the ROM's tables, so that 64-bit PCI windows can be added.
#[derive(Clone, Copy)]
pub struct AddressSpace {
    /// The next page is the level below.
    root: Physical,
}

impl AddressSpace {
    pub fn new(heap: &Heap) -> Self {
        let rom: u64;
        // SAFETY: reading CR3 has no side effects.
        unsafe { asm!("mov {}, cr3", out(reg) rom) };
        let root = heap.pages(2);
        for index in [0, 511 * 8] {
            root.add(index).write(root.add(PAGE).0 | TABLE);
            root.add(PAGE + index).write(Physical(rom + PAGE + index).read::<u64>());
        }
        Self { root }
    }

    pub fn root(self) -> Physical {
        self.root
    }

    /// Maps the 512 GiB around an address, unless they are the last, where the hypervisor's code is.
    pub fn map(self, heap: &Heap, address: u64) -> Option<Physical> {
        let index = address >> 39;
        if index >= (1 << (PHYSICAL_BITS - 39)) - 1 {
            return None;
        }
        let slot = self.root.add(PAGE + index * 8);
        if slot.read::<u64>() == 0 {
            let table = heap.pages(1);
            (0..512).for_each(|i| table.add(i * 8).write(index << 39 | i << 30 | GIGABYTE));
            slot.write(table.0 | TABLE);
        }
        Some(Physical(address))
    }
}
