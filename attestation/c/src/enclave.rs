//! What the static library takes from an enclave's C library, and from `sdk-patches/error.c`.

use alloc::string::ToString;
use core::alloc::{GlobalAlloc, Layout};

use nsgx_attestation::{Error, Verdict, Verifier};

use crate::Result;

unsafe extern "C" {
    safe fn abort() -> !;
    safe fn memalign(alignment: usize, size: usize) -> *mut u8;
    fn free(memory: *mut u8);
    fn nsgx_keep_error(text: *const u8, size: usize);
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: `memalign` gives null, or memory of that size and alignment that lasts until `free`.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        memalign(layout.align(), layout.size())
    }

    unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
        // SAFETY: it came from `alloc`.
        unsafe { free(memory) }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}

pub fn keep_error(error: &Error) {
    let text = error.to_string();
    // SAFETY: it reads that many bytes, and keeps no pointer.
    unsafe { nsgx_keep_error(text.as_ptr(), text.len()) }
}

/// Intel's runtime may reset a thread's variables at each ECALL, so they can own no memory.
pub fn keep_verdict(_: Result<Verdict>) {}

pub fn blank_verifier() -> Verifier {
    Verifier::new()
}
