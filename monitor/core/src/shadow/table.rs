//! The page tables that enclaves run under. They all come from one array, so an entry that names a
//! table is followed by its index.
//!
//! Changes to one root must be serialised, and none of them flushes a TLB.

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nsgx_abi::PAGE;
use nsgx_abi::address::{Gpa, Gva};
use nsgx_abi::paging::{
    ACCESSED, ADDRESS, DIRTY, NO_EXECUTE, PRESENT, USER, USER_END, WRITABLE, reach,
};
use nsgx_abi::snp::C_BIT;
use nsgx_sgx::Rights;
use zerocopy::FromZeros;

use crate::Hardware;
use crate::memory::Mappable;
use crate::sync::zeroed;

/// Ignored by the processor: the page is the application's.
pub const APPLICATION: u64 = 1 << 9;
/// Accessed and dirty, so that the processor never writes to a table.
const PAGE_ENTRY: u64 = PRESENT | USER | ACCESSED | DIRTY | C_BIT;
/// The last level decides the rights.
const TABLE_ENTRY: u64 = PRESENT | USER | WRITABLE | ACCESSED | C_BIT;

#[derive(FromZeros)]
#[repr(C, align(4096))]
pub struct Table([AtomicU64; 512]);

impl Table {
    #[expect(clippy::indexing_slicing, reason = "a remainder")]
    fn entry(&self, address: u64, level: u32) -> &AtomicU64 {
        &self.0[((address >> reach(level).ilog2()) % 512) as usize]
    }

    /// What the processor finds for `address`, if this is a table of that level.
    pub fn read(&self, address: Gva, level: u32) -> u64 {
        self.entry(address.0, level).load(Acquire)
    }
}

/// The root of a shadow. Its upper half has the hardware's own two entries, and its lower half only
/// pages of the guest's and of the EPC.
pub struct UserRoot<'a, H>(Gpa, &'a Tables<H>);

impl<H> UserRoot<'_, H> {
    #[inline(always)]
    pub fn address(&self) -> Gpa {
        self.0
    }

    /// The table at a physical address.
    pub fn table(&self, address: Gpa) -> Option<&Table> {
        self.1.at(address)
    }
}

/// A table, by its physical address.
#[derive(Clone, Copy)]
pub struct TableId(Gpa);

pub struct Tables<H> {
    all: Box<[Table]>,
    base: Gpa,
    hardware: PhantomData<fn() -> H>,
}

impl<H> Tables<H> {
    fn at(&self, address: Gpa) -> Option<&Table> {
        self.all.get(usize::try_from(address.0.wrapping_sub(self.base.0) / PAGE).ok()?)
    }
}

impl<H: Hardware> Tables<H> {
    /// With the id of each table. The first `roots` are ready to be roots.
    pub fn new(
        cpu: &H,
        count: u64,
        roots: usize,
    ) -> (Self, impl Iterator<Item = TableId> + use<H>) {
        let all = zeroed::<H, Table>(count);
        for root in all.iter().take(roots) {
            for (entry, value) in root.0.iter().skip(510).zip(cpu.own_pages().top_entries) {
                entry.store(value, Relaxed);
            }
        }
        let base = H::address_of(&all);
        let span = nsgx_abi::launch::Span { start: base, size: size_of_val(&*all) as u64 };
        (Self { all, base, hardware: PhantomData }, span.pages().map(TableId))
    }

    #[inline(always)]
    pub fn root(&self, root: TableId) -> UserRoot<'_, H> {
        UserRoot(root.0, self)
    }

    fn get(&self, table: TableId) -> &Table {
        self.at(table.0).unwrap_or_else(|| H::stop(nsgx_abi::launch::Stop::Bug))
    }

    /// The table that an entry above the last level names.
    fn child(entry: &AtomicU64) -> Option<TableId> {
        let value = entry.load(Acquire);
        (value != 0).then_some(TableId(Gpa(value & ADDRESS)))
    }

    /// Maps a page for ring 3; the guest's never for execution. Returns false if `supply` ran out
    /// of empty tables.
    pub fn map(
        &self,
        root: TableId,
        address: Gva,
        page: &Mappable<H>,
        rights: Rights,
        mut supply: impl FnMut() -> Option<TableId>,
    ) -> bool {
        let value = match page {
            Mappable::Guest(frame) => frame.address().0 | APPLICATION | NO_EXECUTE,
            Mappable::Epc(page) => {
                page.frame().address().0 | if rights.execute { 0 } else { NO_EXECUTE }
            }
        };
        let descend = |table: TableId, level| {
            let entry = self.get(table).entry(address.0, level);
            if entry.load(Relaxed) == 0 {
                entry.store(supply()?.0.0 | TABLE_ENTRY, Release);
            }
            Self::child(entry)
        };
        if address.0 < USER_END {
            let Some(table) = [3, 2, 1].into_iter().try_fold(root, descend) else { return false };
            let value = value | PAGE_ENTRY | if rights.write { WRITABLE } else { 0 };
            self.get(table).entry(address.0, 0).store(value, Release);
        }
        true
    }

    /// Drops the pages in `range` that have all of `flags`. The tables stay.
    pub fn unmap(&self, root: TableId, range: Range<u64>, flags: u64) {
        self.clear(root, 3, range.start..range.end.min(USER_END), flags);
    }

    fn clear(&self, table: TableId, level: u32, range: Range<u64>, flags: u64) {
        let (table, mut address) = (self.get(table), range.start);
        while address < range.end {
            let next = (address & reach(level).wrapping_neg()).saturating_add(reach(level));
            let entry = table.entry(address, level);
            if level == 0 {
                if entry.load(Relaxed) & flags == flags {
                    entry.store(0, Release);
                }
            } else if let Some(child) = Self::child(entry) {
                self.clear(child, level.strict_sub(1), address..next.min(range.end), flags);
            }
            address = next;
        }
    }

    /// Drops all pages, and hands over their tables, emptied. No CPU may be running under the root.
    pub fn dismantle(&self, root: TableId, mut free: impl FnMut(TableId)) {
        self.empty(root, 3, 256, &mut free);
    }

    fn empty(&self, table: TableId, level: u32, count: usize, free: &mut impl FnMut(TableId)) {
        for entry in self.get(table).0.iter().take(count) {
            if let Some(child) = (level > 0).then(|| Self::child(entry)).flatten() {
                self.empty(child, level.strict_sub(1), 512, free);
                free(child);
            }
            entry.store(0, Release);
        }
    }
}
