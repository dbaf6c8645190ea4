//! The page tables that enclaves run under. They all come from one array, so an entry that names a
//! table is followed by its index.
//!
//! A table is in one place at a time: the pool, or one tree. No id of one leaves this file, and none
//! is reused while a processor can still find it, so ring 3 only ever reaches a [`Mappable`].

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nsgx_abi::PAGE;
use nsgx_abi::address::{Gpa, Gva};
use nsgx_abi::call::Registers;
use nsgx_abi::launch::{Span, Stop};
use nsgx_abi::paging::{
    ACCESSED, ADDRESS, DIRTY, NO_EXECUTE, PRESENT, USER, USER_END, WRITABLE, reach,
};
use nsgx_abi::snp::C_BIT;
use nsgx_sgx::{Rights, Trap};
use spin::mutex::SpinMutexGuard;
use zerocopy::FromZeros;

use super::presence::Presences;
use crate::Hardware;
use crate::memory::Mappable;
use crate::sync::{Lock, lock, zeroed};

/// Ignored by the processor: the page is the application's, or is lent to the EPC.
pub const APPLICATION: u64 = 1 << 9;
pub const LENT: u64 = 1 << 10;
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
pub struct UserRoot<'a, H: Hardware>(Gpa, &'a Tables<H>);

impl<H: Hardware> UserRoot<'_, H> {
    #[inline(always)]
    pub fn address(&self) -> Gpa {
        self.0
    }

    /// The table at a physical address.
    pub fn table(&self, address: Gpa) -> &Table {
        self.1.get(address)
    }
}

pub struct Tables<H: Hardware> {
    /// The roots come first.
    all: Box<[Table]>,
    base: Gpa,
    /// Each root's lock, and which of [`APPLICATION`] and [`LENT`] its pages may have.
    roots: Vec<Lock<H, u64>>,
    pool: Lock<H, Vec<Gpa>>,
    presences: Presences<H>,
}

/// A locked root, and all below it.
pub struct Tree<'a, H: Hardware> {
    tables: &'a Tables<H>,
    number: u16,
    kinds: SpinMutexGuard<'a, u64>,
}

impl<H: Hardware> Tables<H> {
    pub fn new(cpu: &H, cpus: u32, roots: u16, count: u64) -> Self {
        let all = zeroed::<H, Table>(count);
        for root in all.get(..roots.into()).unwrap_or_else(|| H::stop(Stop::Parameters)) {
            for (entry, value) in root.0.iter().skip(510).zip(cpu.top_entries()) {
                entry.store(value, Relaxed);
            }
        }
        let span = Span { start: H::address_of(&all), size: size_of_val(&*all) as u64 };
        let pool = lock(span.pages().skip(roots.into()).collect());
        let roots = (0..roots).map(|_| lock(0)).collect();
        Self { all, base: span.start, roots, pool, presences: Presences::new(cpus) }
    }

    #[inline(always)]
    fn root(&self, number: u16) -> Gpa {
        assert!(usize::from(number) < self.roots.len());
        Gpa(self.base.0.wrapping_add(u64::from(number).wrapping_mul(PAGE)))
    }

    fn get(&self, table: Gpa) -> &Table {
        let index = usize::try_from(table.0.wrapping_sub(self.base.0) / PAGE).ok();
        index.and_then(|index| self.all.get(index)).unwrap_or_else(|| H::stop(Stop::Bug))
    }

    pub fn all(&self) -> &[Table] {
        &self.all
    }

    #[inline(always)]
    pub fn presences(&self) -> &Presences<H> {
        &self.presences
    }

    /// How many tables the pool has.
    pub fn spare(&self) -> usize {
        self.pool.lock().len()
    }

    #[expect(clippy::indexing_slicing, reason = "there is one for each shadow")]
    pub fn lock(&self, number: u16) -> Tree<'_, H> {
        Tree { tables: self, number, kinds: self.roots[usize::from(number)].lock() }
    }

    /// Runs ring 3 under a root, as [`Hardware::run_user`] does, if that is still `wanted` once
    /// every shootdown would wait for this CPU.
    #[inline(always)]
    pub fn run(
        &self,
        cpu: &H,
        number: u16,
        registers: &mut Registers,
        wanted: impl FnOnce() -> bool,
    ) -> Option<Option<Trap>> {
        let root = UserRoot(self.root(number), self);
        self.presences.of(cpu).inside(number, || wanted().then(|| cpu.run_user(registers, &root)))
    }

    fn clear(&self, table: Gpa, level: u32, range: Range<u64>, flags: u64) {
        let (table, mut address) = (self.get(table), range.start);
        while address < range.end {
            let next = (address & reach(level).wrapping_neg()).saturating_add(reach(level));
            let entry = table.entry(address, level);
            if level == 0 {
                if entry.load(Relaxed) & flags == flags {
                    entry.store(0, Release);
                }
            } else if let Some(child) = child(entry) {
                self.clear(child, level.strict_sub(1), address..next.min(range.end), flags);
            }
            address = next;
        }
    }

    fn empty(&self, table: Gpa, level: u32, count: usize) {
        for entry in self.get(table).0.iter().take(count) {
            if let Some(child) = (level > 0).then(|| child(entry)).flatten() {
                self.empty(child, level.strict_sub(1), 512);
                self.pool.lock().push(child);
            }
            entry.store(0, Release);
        }
    }
}

/// The table that an entry above the last level names.
fn child(entry: &AtomicU64) -> Option<Gpa> {
    let value = entry.load(Acquire);
    (value != 0).then_some(Gpa(value & ADDRESS))
}

impl<H: Hardware> Tree<'_, H> {
    /// Maps a page for ring 3; the guest's never for execution. Returns false if the pool is dry.
    pub fn map(&mut self, address: Gva, page: &Mappable<H>, rights: Rights) -> bool {
        let tables = self.tables;
        let descend = |table: Gpa, level| {
            let entry = tables.get(table).entry(address.0, level);
            if entry.load(Relaxed) == 0 {
                entry.store(tables.pool.lock().pop()?.0 | TABLE_ENTRY, Release);
            }
            child(entry)
        };
        if address.0 < USER_END {
            let last = [3, 2, 1].into_iter().try_fold(tables.root(self.number), descend);
            let Some(table) = last else { return false };
            let write = if rights.write { WRITABLE } else { 0 };
            let execute = if rights.execute && page.kind() != APPLICATION { 0 } else { NO_EXECUTE };
            *self.kinds |= page.kind();
            let value = page.frame().address().0 | page.kind() | PAGE_ENTRY | write | execute;
            tables.get(table).entry(address.0, 0).store(value, Release);
        }
        true
    }

    /// Drops the pages in `range` that have all of `flags`, but not from any TLB. The tables stay.
    pub fn unmap(&self, range: Range<u64>, flags: u64) {
        let range = range.start..range.end.min(USER_END);
        self.tables.clear(self.tables.root(self.number), 3, range, flags);
    }

    /// Returns when no TLB holds what the tree has lost.
    pub fn shoot_down(&self, cpu: &H) {
        self.tables.presences.shoot_down(cpu, self.number);
    }

    /// Drops every page of a kind, from the TLBs too. `first` runs if there may be any.
    pub fn purge(&mut self, cpu: &H, kind: u64, first: impl FnOnce()) {
        if *self.kinds & kind != 0 {
            *self.kinds &= !kind;
            first();
            self.unmap(0..USER_END, kind);
            self.shoot_down(cpu);
        }
    }

    /// Drops all pages, from the TLBs too, and gives their tables back to the pool.
    pub fn dismantle(&mut self, cpu: &H) {
        let root = self.tables.root(self.number);
        for entry in self.tables.get(root).0.iter().take(256) {
            entry.store(entry.load(Relaxed) & !PRESENT, Release);
        }
        self.shoot_down(cpu);
        self.tables.empty(root, 3, 256);
        *self.kinds = 0;
    }
}
