//! The monitor's own page table, which is built at boot and never changes after.

#![expect(unsafe_code, reason = "what is mapped, and the tables that entries name")]
#![expect(clippy::arithmetic_side_effects, reason = "only at boot")]

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use nsgx_abi::PAGE;
use nsgx_abi::address::Gpa;
use nsgx_abi::launch::Stop;
use nsgx_abi::paging::{ACCESSED, ADDRESS, DIRTY, LARGE, NO_EXECUTE, PRESENT, WRITABLE, reach};
use nsgx_abi::snp::C_BIT;
use zerocopy::FromZeros;

use super::heap;
use crate::console::stop;
use crate::layout::{ENTRY_AREAS, IMAGE, STACKS, physical, window};

/// Accessed and dirty, so that the processor never writes to a table.
pub const CODE: u64 = PRESENT | ACCESSED | DIRTY | C_BIT;
pub const READ_ONLY: u64 = CODE | NO_EXECUTE;
pub const DATA: u64 = READ_ONLY | WRITABLE;
pub const SHARED: u64 = DATA & !C_BIT;
/// An entry that names a table. The last level decides the rights.
pub const TABLE: u64 = PRESENT | ACCESSED | WRITABLE | C_BIT;

/// A page table in the heap. The entries that name tables are only ever written in this file.
#[derive(FromZeros)]
#[repr(C, align(4096))]
pub struct Table([AtomicU64; 512]);

impl Table {
    pub fn new() -> &'static Self {
        heap::zeroed(1).first().unwrap_or_else(|| stop(Stop::Bug))
    }

    #[expect(clippy::indexing_slicing, reason = "a remainder")]
    fn entry(&self, address: u64, level: u32) -> &AtomicU64 {
        &self.0[((address >> reach(level).ilog2()) % 512) as usize]
    }

    /// The entry of a root for a page of any size. The tables above it are made as needed.
    fn slot(&self, level: u32, address: u64) -> &AtomicU64 {
        let last = (level + 1..=3).rev().fold(self, |table, above| {
            let entry = table.entry(address, above);
            if entry.load(Acquire) == 0 {
                entry.store(physical(Self::new()).0 | TABLE, Release);
            }
            let value = entry.load(Acquire);
            assert!(value & LARGE == 0);
            // SAFETY: the line above stored the address of a `&'static Table`, now or before.
            unsafe { &*(window(Gpa(value & ADDRESS)) as *const Self) }
        });
        last.entry(address, level)
    }

    /// Adds a page of any size to a root. Panics if the address is taken.
    ///
    /// # Safety
    ///
    /// Code must find at `address` what it expects there, and `flags` must be one of this file's.
    pub unsafe fn map(&self, level: u32, address: u64, page: Gpa, flags: u64) {
        let value = page.0 | flags | if level > 0 { LARGE } else { 0 };
        assert!(self.slot(level, address).swap(value, Release) == 0);
    }

    /// Maps new pages that end at `top`. Panics if that is not among the stacks, or is taken.
    pub fn map_stack(&self, top: u64, pages: u64) {
        for (page, depth) in heap::zeroed::<heap::Raw>(pages).iter().zip(1..) {
            assert!((STACKS..IMAGE).contains(&(top - depth * PAGE)));
            // SAFETY: the page is new, and code expects nothing there that is not mapped already.
            unsafe { self.map(0, top - depth * PAGE, physical(page), DATA) };
        }
    }

    /// The entries of a root that map the entry areas and the program.
    pub fn top_entries(&self) -> [u64; 2] {
        [ENTRY_AREAS, ENTRY_AREAS + reach(3)].map(|address| self.entry(address, 3).load(Acquire))
    }
}
