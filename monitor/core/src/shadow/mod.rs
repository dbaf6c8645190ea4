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
use nsgx_abi::paging::USER_END;
use nsgx_sgx::{Rights, Trap};

pub use self::presence::Presence;
use self::presence::Presences;
use self::table::{APPLICATION, TableId, Tables};
pub use self::table::{Table, UserRoot};
use crate::Hardware;
use crate::memory::Mappable;
use crate::sync::{Lock, Shared, lock};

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
    root: TableId,
    /// The owner, or zero. This and the next two change only under the lock.
    enclave: Shared<H, AtomicU64>,
    space: Shared<H, AtomicU64>,
    /// Rises whenever translations are withdrawn or the owner changes.
    epoch: Shared<H, AtomicU64>,
    state: Lock<H, State>,
    /// For [`Lease::recall`]. Written under the lock, and emptied when the epoch rises.
    recent: [AtomicU64; RECENT],
}

impl<H: Hardware> Shadow<H> {
    fn is_for(&self, enclave: u64, thread: &Thread) -> bool {
        self.enclave.load(Relaxed) == enclave && self.space.load(Relaxed) == thread.space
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

#[derive(Default)]
struct State {
    /// The highest [`Thread::generation`] seen.
    generation: u64,
    has_guest_pages: bool,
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

    pub fn remember(self, address: Gva, page: EpcPage, writable: bool) {
        let _state = self.shadow.state.lock();
        if self.holds() && address.0 < USER_END {
            let low = (u64::from(page.0) % WRITABLE) | if writable { WRITABLE } else { 0 };
            self.shadow.recent(address).store((address.0 / PAGE) << NUMBER_SHIFT | low, SeqCst);
        }
    }

    pub fn recall(self, address: Gva) -> Option<(EpcPage, bool)> {
        // The entry first: one from a later epoch may be another owner's.
        let entry = self.shadow.recent(address).load(SeqCst);
        (entry >> NUMBER_SHIFT == address.0 / PAGE && self.holds())
            .then_some((EpcPage((entry % WRITABLE) as u32), entry & WRITABLE != 0))
    }
}

/// The lease has lapsed, and ring 3 did not run.
pub struct Lapsed;

pub struct Shadows<H: Hardware> {
    pub presences: Presences<H>,
    shadows: Vec<Shadow<H>>,
    tables: Tables<H>,
    pool: Lock<H, Vec<TableId>>,
    clock: AtomicUsize,
}

impl<H: Hardware> Shadows<H> {
    const COUNT: usize = H::SHADOW_SETS * WAYS;

    pub fn new(cpu: &H, cpus: u32, tables: u64) -> Self {
        let (tables, mut ids) = Tables::new(cpu, tables, Self::COUNT);
        let shadows = ids.by_ref().take(Self::COUNT).zip(0..).map(|(root, number)| Shadow {
            number,
            root,
            enclave: Shared::default(),
            space: Shared::default(),
            epoch: Shared::default(),
            state: Shared::default(),
            recent: [const { AtomicU64::new(0) }; _],
        });
        Self {
            presences: Presences::new(cpus),
            shadows: shadows.collect(),
            tables,
            pool: lock(ids.collect()),
            clock: AtomicUsize::new(0),
        }
    }

    /// Runs ring 3 under a shadow, as [`Hardware::run_user`] does.
    #[inline(always)]
    pub fn run(
        &self,
        cpu: &H,
        presence: &Presence<H>,
        lease: Lease<H>,
        registers: &mut Registers,
    ) -> Result<Option<Trap>, Lapsed> {
        let root = self.tables.root(lease.shadow.root);
        // Either this sees a new epoch, or whoever raised it sees this CPU and waits for it.
        presence.inside(lease.shadow.number, || {
            lease.holds().then(|| cpu.run_user(registers, &root)).ok_or(Lapsed)
        })
    }

    pub fn faults(&self) -> u64 {
        self.presences.faults()
    }

    #[expect(clippy::arithmetic_side_effects, clippy::indexing_slicing, reason = "a remainder")]
    fn set(&self, enclave: u64) -> &[Shadow<H>; WAYS] {
        &self.shadows.as_chunks().0[usize::from(enclave.to_le_bytes()[0]) % H::SHADOW_SETS]
    }

    /// Picks each of `shadows`, which is not empty, in turn.
    #[expect(clippy::arithmetic_side_effects, clippy::indexing_slicing, reason = "a remainder")]
    fn victim<'a>(&self, shadows: &'a [Shadow<H>]) -> &'a Shadow<H> {
        &shadows[self.clock.fetch_add(1, Relaxed) % shadows.len()]
    }

    /// Finds or makes the shadow for a thread, and does the flush that its entry asks for.
    #[inline]
    pub fn lease(&self, cpu: &H, enclave: u64, thread: &Thread) -> Lease<'_, H> {
        if let Some(shadow) = self.set(enclave).iter().find(|it| it.is_for(enclave, thread)) {
            let state = shadow.state.lock();
            if shadow.is_for(enclave, thread) && thread.generation <= state.generation {
                return Lease { shadow, epoch: shadow.epoch.load(SeqCst) };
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
        let mut state = shadow.state.lock();
        if !is_ours(shadow) {
            self.evict(cpu, shadow, &mut state);
            shadow.enclave.store(enclave, SeqCst);
            shadow.space.store(thread.space, SeqCst);
            state.generation = thread.generation;
            // Two threads may have raced to make it. A deferred flush would reach only one twin.
            if set.iter().any(|other| other.number != shadow.number && is_ours(other)) {
                let lapsed = Lease { shadow, epoch: shadow.epoch.load(SeqCst) };
                self.evict(cpu, shadow, &mut state);
                return lapsed;
            }
        } else if thread.generation > state.generation {
            state.generation = thread.generation;
            self.withdraw(cpu, shadow, thread.flush_start.0..thread.flush_end.0, 0);
        }
        Lease { shadow, epoch: shadow.epoch.load(SeqCst) }
    }

    /// Drops the pages in `range` that have `flags`, from a locked shadow and from every TLB.
    fn withdraw(&self, cpu: &H, shadow: &Shadow<H>, range: Range<u64>, flags: u64) {
        shadow.next_epoch();
        self.tables.unmap(shadow.root, range, flags);
        self.presences.shoot_down(cpu, shadow.number);
    }

    /// Leaves a shadow empty and without an owner.
    fn evict(&self, cpu: &H, shadow: &Shadow<H>, state: &mut State) {
        shadow.next_epoch();
        self.presences.shoot_down(cpu, shadow.number);
        self.tables.dismantle(shadow.root, |table| self.pool.lock().push(table));
        shadow.enclave.store(0, SeqCst);
        *state = State::default();
    }

    /// Adds a translation, unless the lease has lapsed or tables have to be found first.
    pub fn map(&self, cpu: &H, lease: Lease<H>, address: Gva, page: &Mappable<H>, rights: Rights) {
        let mut state = lease.shadow.state.lock();
        if !lease.holds() {
            return;
        }
        state.has_guest_pages |= matches!(page, Mappable::Guest(_));
        if !self.tables.map(lease.shadow.root, address, page, rights, || self.pool.lock().pop()) {
            drop(state);
            while self.pool.lock().len() < RESERVE {
                let victim = self.victim(&self.shadows);
                self.evict(cpu, victim, &mut victim.state.lock());
            }
        }
    }

    /// Drops an EPC page from an enclave's shadows. SGX's tracking rules see to the TLBs.
    pub fn unmap(&self, enclave: u64, address: Gva) {
        for shadow in self.set(enclave).iter().filter(|s| s.enclave.load(SeqCst) == enclave) {
            let _state = shadow.state.lock();
            self.tables.unmap(
                shadow.root,
                address.page().0..address.page().0.saturating_add(PAGE),
                0,
            );
        }
    }

    /// Drops a range of an address space from its shadow and from every TLB.
    pub fn flush(&self, cpu: &H, space: u64, range: Range<u64>) {
        for shadow in self.shadows.iter().filter(|shadow| shadow.space.load(SeqCst) == space) {
            let _state = shadow.state.lock();
            self.withdraw(cpu, shadow, range.clone(), 0);
        }
    }

    /// Drops every page of the guest's from every shadow and TLB, before one changes hands.
    pub fn drop_guest_pages(&self, cpu: &H) {
        for shadow in &self.shadows {
            let mut state = shadow.state.lock();
            if core::mem::take(&mut state.has_guest_pages) {
                self.withdraw(cpu, shadow, 0..USER_END, APPLICATION);
            }
        }
    }
}
