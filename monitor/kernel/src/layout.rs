//! The monitor's address space. Enclaves have the lower half.

use nsgx_abi::address::Gpa;
use nsgx_abi::launch::BASE;

/// Guest memory, the launch pages, the heap and the EPC, each at its physical address plus this.
pub const WINDOW: u64 = 0xffff_8000_0000_0000;
/// The CPUs' stacks, with unmapped pages between them.
pub const STACKS: u64 = 0xffff_9000_0000_0000;
/// What a CPU needs to take a trap. From here up, all is mapped while an enclave runs too.
pub const ENTRY_AREAS: u64 = 0xffff_ff00_0000_0000;
/// The program and the shared pages, each at its offset in the monitor's range plus this.
pub const IMAGE: u64 = 0xffff_ffff_8000_0000;

/// Where `address` is in the window.
pub const fn window(address: Gpa) -> u64 {
    WINDOW | address.0
}

/// Where a page of the program, or a shared page, is mapped.
pub const fn image(address: Gpa) -> u64 {
    address.0.wrapping_add(IMAGE - BASE)
}

/// The physical address of something in the heap.
pub fn physical<T: ?Sized>(object: &T) -> Gpa {
    Gpa(core::ptr::from_ref(object).cast::<u8>() as u64 & !WINDOW)
}
