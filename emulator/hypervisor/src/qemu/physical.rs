//! QEMU's physical address space, which the hypervisor maps one to one, and the heap in it.

#![allow(unsafe_code, reason = "raw memory")]

use core::arch::asm;
use core::sync::atomic::{AtomicU64, Ordering};

use nsgx_abi::PAGE;
use nsgx_snp_model::ghcb::page::Words;
use zerocopy::{FromZeros, Immutable, IntoBytes};

/// An address in guest memory, a page table or a device: never in a Rust object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Physical(pub u64);

/// An integer that one MOV moves. Guests choose addresses, and a volatile access would have to be
/// aligned.
pub trait Integer {
    fn load(from: Physical) -> Self;
    fn store(self, to: Physical);
}

macro_rules! integer {
    ($type:ty, $class:ident, $register:literal) => {
        impl Integer for $type {
            fn load(Physical(from): Physical) -> Self {
                let value;
                // SAFETY: the address is mapped, and no Rust object lives there.
                unsafe {
                    asm!(concat!("mov ", $register, ", [{1}]"), lateout($class) value, in(reg) from,
                        options(nostack, preserves_flags, readonly));
                }
                value
            }

            fn store(self, Physical(to): Physical) {
                // SAFETY: as for `load`.
                unsafe {
                    asm!(concat!("mov [{1}], ", $register), in($class) self, in(reg) to,
                        options(nostack, preserves_flags));
                }
            }
        }
    };
}
integer!(u8, reg_byte, "{0}");
integer!(u16, reg, "{0:x}");
integer!(u32, reg, "{0:e}");
integer!(u64, reg, "{0}");

impl Words for Physical {
    fn get(&self, offset: u64) -> u64 {
        self.add(offset).read()
    }

    fn set(&self, offset: u64, value: u64) {
        self.add(offset).write(value);
    }
}

impl Physical {
    pub fn add(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }

    pub fn read<T: Integer>(self) -> T {
        T::load(self)
    }

    pub fn write<T: Integer>(self, value: T) {
        value.store(self);
    }

    /// One access of 1, 2, 4 or 8 bytes.
    pub fn read_sized(self, size: usize) -> u64 {
        match size {
            1 => self.read::<u8>().into(),
            2 => self.read::<u16>().into(),
            4 => self.read::<u32>().into(),
            _ => self.read(),
        }
    }

    pub fn write_sized(self, size: usize, value: u64) {
        match size {
            1 => self.write(value as u8),
            2 => self.write(value as u16),
            4 => self.write(value as u32),
            _ => self.write(value),
        }
    }

    pub fn read_bytes(self, bytes: &mut [u8]) {
        // SAFETY: the address is mapped and in no Rust object, so it does not overlap the slice.
        unsafe { (self.0 as *const u8).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    pub fn write_bytes<T: IntoBytes + Immutable + ?Sized>(self, value: &T) {
        let bytes = value.as_bytes();
        // SAFETY: as for `read_bytes`.
        unsafe { (self.0 as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    pub fn zero(self, bytes: u64) {
        // SAFETY: the address is mapped, and no Rust object lives there.
        unsafe { (self.0 as *mut u8).write_bytes(0, bytes as usize) }
    }

    /// The word here, for what another CPU may change at the same time.
    pub fn atomic(self) -> &'static AtomicU64 {
        assert!(self.0.is_multiple_of(8));
        // SAFETY: the address is aligned, and mapped for good.
        unsafe { AtomicU64::from_ptr(self.0 as *mut u64) }
    }
}

/// Zeroed pages that are handed out once and never freed.
pub struct Heap {
    next: AtomicU64,
    end: u64,
}

impl Heap {
    /// # Safety
    ///
    /// The range must be RAM that is zero and that nothing else uses.
    pub unsafe fn new(start: u64, size: u64) -> Self {
        Self { next: AtomicU64::new(start), end: start + size }
    }

    /// Moves the heap into itself.
    pub fn leak(self) -> &'static Self {
        let place = self.room::<Self>(1);
        // SAFETY: there is room for it, which is never freed or handed out again.
        unsafe {
            place.write(self);
            &*place
        }
    }

    pub fn pages(&self, count: u64) -> Physical {
        let start = self.next.fetch_add(count * PAGE, Ordering::Relaxed);
        assert!(start + count * PAGE <= self.end, "the heap is full");
        Physical(start)
    }

    fn room<T>(&self, count: usize) -> *mut T {
        self.pages(((size_of::<T>() * count) as u64).div_ceil(PAGE)).0 as *mut T
    }

    pub fn zeroed<T: FromZeros>(&self, count: usize) -> &'static mut [T] {
        // SAFETY: the pages are zero, which is a valid `T`, and are handed out only here.
        unsafe { core::slice::from_raw_parts_mut(self.room(count), count) }
    }

    /// Moves a value into the heap.
    pub fn keep<T>(&self, value: T) -> &'static mut T {
        let place = self.room::<T>(1);
        // SAFETY: there is room for it, which is never freed or handed out again.
        unsafe {
            place.write(value);
            &mut *place
        }
    }

    pub fn filled<T>(&self, count: usize, make: impl Fn(usize) -> T) -> &'static mut [T] {
        let start = self.room::<T>(count);
        // SAFETY: there is room for `count` values, which are all written before the slice is made.
        unsafe {
            (0..count).for_each(|index| start.add(index).write(make(index)));
            core::slice::from_raw_parts_mut(start, count)
        }
    }
}
