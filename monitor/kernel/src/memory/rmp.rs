//! PVALIDATE, RMPADJUST and the broadcast that completes them. `nsgx-core` decides what happens to
//! guest memory; the monitor's own pages are set up here, at boot.

#![expect(unsafe_code, reason = "PVALIDATE, RMPADJUST and INVLPGB")]

use core::arch::asm;

use nsgx_abi::address::Gpa;
use nsgx_abi::launch::{Span, Stop};
use nsgx_abi::snp::rmp;
use nsgx_abi::snp::vmsa::Vmsa;
use nsgx_abi::{LARGE_PAGE, PAGE, PAGE_SIZE};
use nsgx_core::{GUEST_VMPL, Gone};
use zerocopy::IntoBytes;

use super::page::outcome;
use super::{Page, heap};
use crate::console::stop;
use crate::layout::{physical, window};

unsafe extern "C" {
    fn guarded_pvalidate(page: u64, large: u32, validate: u32) -> u32;
    fn guarded_rmpadjust(page: u64, large: u32, attributes: u64) -> u32;
}

/// # Safety
///
/// `page` is one page, small or large, that holds no Rust object: the host could replace that.
pub unsafe fn pvalidate(page: Span, validate: bool) -> Result<u32, Gone> {
    // SAFETY: by the caller's promise.
    outcome(unsafe {
        guarded_pvalidate(window(page.start), (page.size != PAGE).into(), validate.into())
    })
}

/// # Safety
///
/// As for [`pvalidate`]: the guest could write to it. A page that becomes a VMSA of VMPL0 must
/// start code that is sound.
pub unsafe fn rmpadjust(page: Span, attributes: u64) -> Result<u32, Gone> {
    // SAFETY: by the caller's promise.
    outcome(unsafe {
        guarded_rmpadjust(window(page.start), (page.size != PAGE).into(), attributes)
    })
}

/// On Zen 5 one TLBSYNC can return early (erratum 1718), and the host picks the family that CPUID
/// shows, so there are always two.
pub fn flush_tlbs() {
    /// All addresses of this VM, global ones included.
    const EVERYTHING: u64 = 0b1100;
    // SAFETY: dropping translations changes nothing that Rust code can see.
    unsafe {
        asm!("invlpgb", "tlbsync", "tlbsync", in("rax") EVERYTHING, in("ecx") 0, in("edx") 0, options(nostack))
    }
}

fn small(start: Gpa) -> Span {
    Span { start, size: PAGE }
}

/// Validates and zeroes the heap and the boot EPC, which lower VMPLs never get rights to.
///
/// # Safety
///
/// Call it once, before any use of `span`, which is whole large pages.
pub unsafe fn validate_own(span: Span) {
    // SAFETY: nothing uses the span yet.
    let validate = |page| unsafe { pvalidate(page, true) }.ok();
    for start in span.pages().filter(|page| page.is_aligned(LARGE_PAGE)) {
        let large = Span { start, size: LARGE_PAGE };
        let is_valid = match validate(large) {
            Some(rmp::FAIL_SIZEMISMATCH) => {
                large.pages().all(|page| validate(small(page)) == Some(0))
            }
            result => result == Some(0),
        };
        // SAFETY: as above.
        let mut pages = large.pages().map(|page| unsafe { Page::new(page) });
        // A read of each end evicts what the host has left in the cache (CVE-2025-38560).
        let clean =
            |page: Page| page.load(0).and(page.load(const { PAGE_SIZE - 8 })).and(page.zero());
        if !is_valid || pages.try_for_each(clean).is_err() {
            stop(Stop::Memory);
        }
    }
}

/// Makes a VMSA in a new page of the heap. VMPL1 may read it only if it is VMPL1's.
///
/// # Safety
///
/// The host may run it at any time, so one of VMPL0 must start code that is sound.
pub unsafe fn new_vmsa(contents: &Vmsa) -> Gpa {
    // An erratum rules out a VMSA at the start of a large page. Of two pages, one will do.
    let mut pages = heap::zeroed::<heap::Raw>(2).iter().map(physical);
    let page = pages.find(|page| !page.is_aligned(LARGE_PAGE)).unwrap_or_else(|| stop(Stop::Bug));
    let rights = if contents.vmpl == GUEST_VMPL { rmp::READ } else { 0 };
    // SAFETY: the page is leaked, and the reference to it is not used again.
    let made = unsafe {
        let written = Page::new(page).write_bytes(0, contents.as_bytes());
        written
            .and_then(|()| rmpadjust(small(page), rmp::attributes(GUEST_VMPL, rights) | rmp::VMSA))
    };
    if !matches!(made, Ok(0)) {
        stop(Stop::Memory);
    }
    page
}
