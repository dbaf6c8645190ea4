//! Shadow page tables: a software TLB for each pair of enclave and address space.
//!
//! They form a set-associative cache, indexed by enclave, with a bounded pool of tables. Any shadow
//! may be emptied or taken over at any time; its threads then fault their pages in again.

mod presence;
mod table;

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use nsgx_abi::PAGE;
use nsgx_abi::address::{EpcPage, Gva};
use nsgx_abi::call::{Registers, Thread};
use nsgx_abi::launch::Sizes;
use nsgx_abi::paging::USER_END;
use nsgx_sgx::{Rights, Trap};

pub use self::presence::Presence;
use self::presence::Presences;
pub use self::table::{APPLICATION, LENT, Table, UserRoot};
use self::table::{Tables, Tree};
use crate::Hardware;
use crate::memory::{ForRecord, Mappable};
use crate::sync::Shared;

const WAYS: usize = 8;
/// When the pool runs dry, shadows are emptied until it has this many tables.
const RESERVE: usize = 64;
/// How many pages a shadow remembers for entries and exits. A thread needs two or three.
const RECENT: usize = 128;
/// In such an entry, the EPC page is below this bit and the linear page's number above it.
const WRITABLE: u64 = 1 << 27;
const NUMBER_SHIFT: u32 = WRITABLE.ilog2() + 1;

struct Shadow<H: Hardware> {
    number: u16,
    /// The owner, or zero. This and the next three change only under the lock of the tree.
    enclave: Shared<H, AtomicU64>,
    space: Shared<H, AtomicU64>,
    /// The highest [`Thread::generation`] whose flush is done.
    generation: Shared<H, AtomicU64>,
    /// Rises whenever translations are withdrawn, and after the shadow has lost its owner.
    epoch: Shared<H, AtomicU64>,
    /// For [`Lease::recall`]. Written under the lock, and emptied when the epoch rises.
    recent: [AtomicU64; RECENT],
}

impl<H: Hardware> Shadow<H> {
    fn is_for(&self, enclave: u64, thread: &Thread) -> bool {
        self.enclave.load(SeqCst) == enclave && self.space.load(SeqCst) == thread.space
    }

    /// Ends every lease. The lock must be held.
    fn next_epoch(&self) {
        self.epoch.fetch_add(1, SeqCst);
        self.recent.iter().for_each(|entry| entry.store(0, Relaxed));
    }

    #[expect(clippy::indexing_slicing, reason = "the top bits of a hash")]
    fn recent(&self, address: Gva) -> &AtomicU64 {
        let hash = (address.0 / PAGE).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.recent[(hash >> const { 64 - RECENT.ilog2() }) as usize]
    }
}

/// A thread's hold on a shadow, good for one epoch. What a thread has read from the application's
/// page table is never mapped in a later epoch: a flush may have been meant for it.
pub struct Lease<'a, H: Hardware> {
    shadow: &'a Shadow<H>,
    epoch: u64,
}

impl<H: Hardware> Copy for Lease<'_, H> {}

impl<H: Hardware> Clone for Lease<'_, H> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H: Hardware> Lease<'_, H> {
    fn holds(self) -> bool {
        self.shadow.epoch.load(SeqCst) == self.epoch
    }

    pub fn number(self) -> u16 {
        self.shadow.number
    }

    pub fn recall(self, address: Gva) -> Option<(EpcPage, bool)> {
        // The entry first: one from a later epoch may be another owner's.
        let entry = self.shadow.recent(address).load(SeqCst);
        (entry >> NUMBER_SHIFT == address.0 / PAGE && self.holds())
            .then_some((EpcPage((entry % WRITABLE) as u32), entry & WRITABLE != 0))
    }
}

pub struct Shadows<H: Hardware> {
    shadows: Vec<Shadow<H>>,
    tables: Tables<H>,
    clock: AtomicUsize,
}

impl<H: Hardware> Shadows<H> {
    pub fn new(cpu: &H, cpus: u32, sizes: &Sizes, _: ForRecord) -> Self {
        let count = sizes.shadows().min(H::MOST_SHADOWS);
        let shadows = (0..count).map(|number| Shadow {
            number,
            enclave: Shared::default(),
            space: Shared::default(),
            generation: Shared::default(),
            epoch: Shared::default(),
            recent: [const { AtomicU64::new(0) }; _],
        });
        let tables = Tables::new(cpu, cpus, count, sizes.shadow_tables(cpus));
        Self { shadows: shadows.collect(), tables, clock: AtomicUsize::new(0) }
    }

    #[inline(always)]
    pub fn presences(&self) -> &Presences<H> {
        self.tables.presences()
    }

    pub fn tables(&self) -> &[Table] {
        self.tables.all()
    }

    /// Runs ring 3 under a shadow, as [`Hardware::run_user`] does, unless the lease has lapsed.
    #[inline(always)]
    pub fn run(&self, cpu: &H, lease: Lease<H>, registers: &mut Registers) -> Option<Option<Trap>> {
        // Either this sees a new epoch, or whoever raised it sees this CPU and waits for it.
        self.tables.run(cpu, lease.number(), registers, || lease.holds())
    }

    #[expect(clippy::arithmetic_side_effects, clippy::indexing_slicing, reason = "a remainder")]
    fn set(&self, enclave: u64) -> &[Shadow<H>; WAYS] {
        let sets = self.shadows.as_chunks().0;
        &sets[usize::from(enclave.to_le_bytes()[0]) & (sets.len() - 1)]
    }

    /// Picks each of `shadows`, which is not empty, in turn.
    #[expect(clippy::arithmetic_side_effects, clippy::indexing_slicing, reason = "a remainder")]
    fn victim<'a>(&self, shadows: &'a [Shadow<H>]) -> &'a Shadow<H> {
        &shadows[self.clock.fetch_add(1, Relaxed) % shadows.len()]
    }

    /// Finds or makes the shadow for a thread, and does the flush that its entry asks for.
    #[inline(always)]
    pub fn lease(&self, cpu: &H, enclave: u64, thread: &Thread) -> Lease<'_, H> {
        for shadow in self.set(enclave) {
            // The epoch first: if the owner goes after this has seen it, the lease lapses.
            let lease = Lease { shadow, epoch: shadow.epoch.load(SeqCst) };
            if shadow.is_for(enclave, thread) && thread.generation <= shadow.generation.load(SeqCst)
            {
                return lease;
            }
        }
        self.lease_anew(cpu, enclave, thread)
    }

    #[cold]
    pub fn lease_anew(&self, cpu: &H, enclave: u64, thread: &Thread) -> Lease<'_, H> {
        let is_ours = |shadow: &Shadow<H>| shadow.is_for(enclave, thread);
        let set = self.set(enclave);
        let found = set.iter().find(|shadow| is_ours(shadow));
        let shadow = found
            .or_else(|| set.iter().find(|shadow| shadow.enclave.load(Relaxed) == 0))
            .unwrap_or_else(|| self.victim(set));
        let mut tree = self.tables.lock(shadow.number);
        if !is_ours(shadow) {
            Self::evict(cpu, shadow, &mut tree);
            shadow.generation.store(thread.generation, SeqCst);
            shadow.space.store(thread.space, SeqCst);
            shadow.enclave.store(enclave, SeqCst);
            // Two threads may have raced to make it. A deferred flush would reach only one twin.
            if set.iter().any(|other| other.number != shadow.number && is_ours(other)) {
                let lapsed = Lease { shadow, epoch: shadow.epoch.load(SeqCst) };
                Self::evict(cpu, shadow, &mut tree);
                return lapsed;
            }
        } else if thread.generation > shadow.generation.load(SeqCst) {
            Self::withdraw(cpu, shadow, &tree, thread.flush_start.0..thread.flush_end.0);
            shadow.generation.store(thread.generation, SeqCst);
        }
        Lease { shadow, epoch: shadow.epoch.load(SeqCst) }
    }

    /// Drops the pages in `range` from a shadow and from every TLB.
    fn withdraw(cpu: &H, shadow: &Shadow<H>, tree: &Tree<H>, range: Range<u64>) {
        shadow.next_epoch();
        tree.unmap(range, 0);
        tree.shoot_down(cpu);
    }

    /// Leaves a shadow empty and without an owner.
    fn evict(cpu: &H, shadow: &Shadow<H>, tree: &mut Tree<H>) {
        // While it has pages it keeps its owner, or `unmap` would pass it by.
        tree.dismantle(cpu);
        shadow.enclave.store(0, SeqCst);
        shadow.next_epoch();
        tree.shoot_down(cpu);
    }

    /// Adds a translation, unless the lease has lapsed or tables have to be found first.
    pub fn map(&self, cpu: &H, lease: Lease<H>, address: Gva, page: &Mappable<H>, rights: Rights) {
        let mut tree = self.tables.lock(lease.number());
        if lease.holds() && !tree.map(address, page, rights) {
            drop(tree);
            while self.tables.spare() < RESERVE {
                let victim = self.victim(&self.shadows);
                Self::evict(cpu, victim, &mut self.tables.lock(victim.number));
            }
        }
    }

    /// Notes a page for [`Lease::recall`].
    pub fn remember(&self, lease: Lease<H>, address: Gva, page: EpcPage, writable: bool) {
        let _tree = self.tables.lock(lease.number());
        if lease.holds() && address.0 < USER_END {
            let low = (u64::from(page.0) % WRITABLE) | if writable { WRITABLE } else { 0 };
            lease.shadow.recent(address).store((address.0 / PAGE) << NUMBER_SHIFT | low, SeqCst);
        }
    }

    /// Drops an EPC page from an enclave's shadows. SGX's tracking rules see to the TLBs.
    pub fn unmap(&self, enclave: u64, address: Gva) {
        let page = address.page().0;
        for shadow in self.set(enclave).iter().filter(|s| s.enclave.load(SeqCst) == enclave) {
            self.tables.lock(shadow.number).unmap(page..page.saturating_add(PAGE), 0);
        }
    }

    /// Frees the shadows of an enclave that has ended.
    pub fn forget(&self, cpu: &H, enclave: u64) {
        for shadow in self.set(enclave) {
            let tree = &mut self.tables.lock(shadow.number);
            if shadow.enclave.load(SeqCst) == enclave {
                Self::evict(cpu, shadow, tree);
            }
        }
    }

    /// Drops a range of an address space from its shadow and from every TLB.
    pub fn flush(&self, cpu: &H, space: u64, range: Range<u64>) {
        for shadow in self.shadows.iter().filter(|shadow| shadow.space.load(SeqCst) == space) {
            Self::withdraw(cpu, shadow, &self.tables.lock(shadow.number), range.clone());
        }
    }

    /// Drops every page of a kind from every shadow and TLB, before one changes hands.
    pub fn purge(&self, cpu: &H, kind: u64) {
        for shadow in &self.shadows {
            self.tables.lock(shadow.number).purge(cpu, kind, || shadow.next_epoch());
        }
    }
}
