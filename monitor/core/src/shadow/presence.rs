//! Which CPU is in which enclave, and getting CPUs out.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, fence};

use zerocopy::FromZeros;

use crate::Hardware;
use crate::sync::{Shared, wait_while, zeroed};

/// The part of [`Presence::stay`] that names a shadow, plus one. The rest counts stays.
const SHADOW: u64 = 0xffff;

/// What other CPUs know of one. Each has a cache line to itself.
#[derive(FromZeros)]
#[repr(align(64))]
pub struct Presence<H> {
    /// The enclave whose thread it is serving, or zero.
    enclave: Shared<H, AtomicU64>,
    interrupted: Shared<H, AtomicBool>,
    /// Changes whenever it enters or leaves ring 3.
    stay: Shared<H, AtomicU64>,
    faults: AtomicU64,
}

impl<H: Hardware> Presence<H> {
    /// Says which enclave this CPU serves from now on; zero for none.
    pub fn serve(&self, enclave: u64) {
        self.interrupted.store(false, Relaxed);
        self.enclave.store(enclave, SeqCst);
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(SeqCst)
    }

    /// Runs `run`, during which this CPU's TLB may hold entries of a shadow. It must take no lock,
    /// and load CR3 on its way into ring 3 and on its way out.
    #[inline(always)]
    pub(super) fn inside<T>(&self, shadow: u16, run: impl FnOnce() -> T) -> T {
        let stay = &self.stay;
        let count = (stay.load(Relaxed) | SHADOW).wrapping_add(1);
        stay.store(count | (u64::from(shadow) + 1), SeqCst);
        let result = run();
        stay.store(count, SeqCst);
        result
    }

    pub fn count_fault(&self) {
        self.faults.fetch_add(1, Relaxed);
    }
}

pub struct Presences<H>(Box<[Presence<H>]>);

impl<H: Hardware> Presences<H> {
    pub fn new(cpus: u32) -> Self {
        Self(zeroed::<H, _>(cpus.into()))
    }

    #[expect(clippy::indexing_slicing, reason = "there is one for each CPU")]
    pub fn of(&self, cpu: &H) -> &Presence<H> {
        &self.0[cpu.number() as usize]
    }

    /// Asks the threads of `enclave` for an AEX.
    pub fn interrupt(&self, cpu: &H, enclave: u64) {
        for (other, number) in self.0.iter().zip(0..) {
            if other.enclave.load(SeqCst) == enclave && !other.interrupted.swap(true, SeqCst) {
                cpu.kick(number);
            }
        }
    }

    /// Returns when no TLB holds what a shadow held before this call. The proof is that each CPU
    /// has left ring 3, not that an IPI was sent: the host can withhold those.
    pub fn shoot_down(&self, cpu: &H, shadow: u16) {
        fence(SeqCst);
        for (other, number) in self.0.iter().zip(0..) {
            let stay = other.stay.load(SeqCst);
            if stay & SHADOW == u64::from(shadow) + 1 {
                cpu.kick(number);
                wait_while::<H>(|| other.stay.load(SeqCst) == stay);
            }
        }
    }

    pub fn faults(&self) -> u64 {
        self.0.iter().map(|presence| presence.faults.load(Relaxed)).sum()
    }
}
