//! The heap. Everything in it is allocated at boot, so no call can run out of memory.

#![expect(unsafe_code, reason = "hands memory to the allocator")]

use alloc::boxed::Box;

use linked_list_allocator::LockedHeap;
use nsgx_abi::PAGE_SIZE;
use nsgx_abi::launch::{Span, Stop};
use zerocopy::FromZeros;

use crate::console::stop;
use crate::layout::window;

#[global_allocator]
static HEAP: LockedHeap = LockedHeap::empty();

/// A page for the processor's use: a stack or a VMSA.
#[derive(FromZeros)]
#[repr(C, align(4096))]
pub struct Raw(core::cell::UnsafeCell<[u8; PAGE_SIZE]>);

/// # Safety
///
/// Call it once, with validated memory that has no other use.
pub unsafe fn init(span: Span) {
    let size = usize::try_from(span.size).unwrap_or(0);
    // SAFETY: by the caller's promise.
    unsafe { HEAP.lock().init(window(span.start) as *mut u8, size) }
}

/// Allocates a table for good.
pub fn zeroed<T: FromZeros>(count: u64) -> &'static [T] {
    let table = usize::try_from(count).ok().and_then(|n| <[T]>::new_box_zeroed_with_elems(n).ok());
    Box::leak(table.unwrap_or_else(|| stop(Stop::Parameters)))
}
