//! The pages that the monitor shares with the host. They are never validated.

#![expect(unsafe_code, reason = "the host writes these pages, so only raw accesses are sound")]
#![expect(clippy::arithmetic_side_effects, reason = "a CPU's number and constant offsets")]

use core::arch::asm;

use nsgx_abi::address::Gpa;
use nsgx_abi::launch::{MAX_CPUS, SHARED};
use nsgx_abi::{PAGE, PAGE_SIZE};
use zerocopy::{FromBytes, IntoBytes};

use crate::layout;

/// One of the shared pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SharedPage(u32);

impl SharedPage {
    pub const PSP_REQUEST: Self = Self(0);
    pub const PSP_RESPONSE: Self = Self(1);

    pub fn ghcb(cpu: u32) -> Self {
        assert!(cpu < MAX_CPUS);
        Self(2 + 2 * cpu)
    }

    pub fn doorbell(cpu: u32) -> Self {
        Self(Self::ghcb(cpu).0 + 1)
    }

    /// All that a VM with this many CPUs uses.
    pub fn all(cpus: u32) -> impl Iterator<Item = Self> {
        (0..=Self::doorbell(cpus - 1).0).map(Self)
    }

    pub fn address(self) -> Gpa {
        Gpa(SHARED.0 + u64::from(self.0) * PAGE)
    }

    fn field<T>(self, offset: usize) -> *mut T {
        assert!(offset + size_of::<T>() <= PAGE_SIZE && offset.is_multiple_of(align_of::<T>()));
        (layout::image(self.address()) + offset as u64) as *mut T
    }

    pub fn read<T: FromBytes>(self, offset: usize) -> T {
        // SAFETY: the field is aligned and inside the page, and any bytes are a valid `T`.
        unsafe { self.field::<T>(offset).read_volatile() }
    }

    pub fn write<T: IntoBytes>(self, offset: usize, value: T) {
        // SAFETY: the field is aligned and inside the page, to which no reference points.
        unsafe { self.field::<T>(offset).write_volatile(value) }
    }

    /// Atomically sets bits in two bytes.
    pub fn set(self, offset: usize, bits: u16) {
        // SAFETY: as for `write`.
        unsafe { asm!("lock or [{}], {:x}", in(reg) self.field::<u16>(offset), in(reg) bits) }
    }

    /// Atomically replaces two bytes with zeros, and returns them.
    pub fn take(self, offset: usize) -> u16 {
        let mut value = 0;
        // SAFETY: as for `write`.
        unsafe {
            asm!("xchg [{}], {:x}", in(reg) self.field::<u16>(offset), inout(reg) value, options(nostack));
        }
        value
    }
}
