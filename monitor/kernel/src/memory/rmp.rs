//! PVALIDATE, RMPADJUST and the broadcast that completes them. `nsgx-core` decides what happens to
//! guest memory; the monitor's own pages are set up here, at boot.

#![expect(unsafe_code, reason = "PVALIDATE, RMPADJUST and INVLPGB")]

use core::arch::asm;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use nsgx_abi::address::Gpa;
use nsgx_abi::launch::{HEAP, Sizes, Span, Stop};
use nsgx_abi::snp::rmp;
use nsgx_abi::snp::vmsa::Vmsa;
use nsgx_abi::{LARGE_PAGE, PAGE, PAGE_SIZE};
use nsgx_core::{GUEST_VMPL, Gone};
use zerocopy::IntoBytes;

use super::page::outcome;
use super::{Page, heap};
use crate::console::stop;
use crate::host::{Host, required};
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

/// Makes the heap and the boot EPC, validated and zeroed. Lower VMPLs never get rights to them.
/// A second call is a panic.
pub fn claim_own(host: &Host, sizes: &Sizes) {
    static CLAIMED: AtomicBool = AtomicBool::new(false);
    assert!(!CLAIMED.swap(true, SeqCst));
    let up_to = |end: Gpa| Span { start: HEAP, size: end.0.strict_sub(HEAP.0) };
    required(host.make_private(up_to(sizes.end())));
    // SAFETY: this runs once, and nothing else uses the monitor's range past the shared pages.
    let validate = |page| unsafe { pvalidate(page, true) }.ok();
    for start in up_to(sizes.end()).pages().filter(|page| page.is_aligned(LARGE_PAGE)) {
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
    // SAFETY: as above, and the boot EPC starts where this ends.
    unsafe { heap::init(up_to(sizes.epc())) }
}

/// A page that is leaked. An erratum rules out a VMSA at the start of a large one.
fn page_for_vmsa() -> Gpa {
    let mut pages = heap::zeroed::<heap::Raw>(2).iter().map(physical);
    pages.find(|page| !page.is_aligned(LARGE_PAGE)).unwrap_or_else(|| stop(Stop::Bug))
}

/// Makes a VMSA in a new page of the heap. VMPL1 may read it only if it is VMPL1's.
///
/// # Safety
///
/// The host may run it at any time, so one of VMPL0 must start code that is sound.
pub unsafe fn new_vmsa(contents: &Vmsa) -> Gpa {
    let (page, rights) = (page_for_vmsa(), if contents.vmpl == GUEST_VMPL { rmp::READ } else { 0 });
    // SAFETY: the page is leaked, and the reference to it is not used again.
    unsafe { Page::new(page) }.write_or_stop(0, contents.as_bytes());
    // SAFETY: as above, and by the caller's promise.
    let made = unsafe { rmpadjust(small(page), rmp::attributes(GUEST_VMPL, rights) | rmp::VMSA) };
    if matches!(made, Ok(0)) { page } else { stop(Stop::Memory) }
}
