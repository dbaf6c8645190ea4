//! Builds the monitor's page table. No page in it is both writable and executable, under any name.

#![expect(unsafe_code, reason = "the linker's symbols, and what is mapped")]

use nsgx_abi::LARGE_PAGE;
use nsgx_abi::address::Gpa;
use nsgx_abi::launch::{BASE, HEAP, Span};
use nsgx_abi::paging::reach;
use nsgx_core::launch::Parameters;

use super::launch_pages::LAUNCH_PAGES;
use crate::host::SharedPage;
use crate::layout::{IMAGE, image, window};
use crate::memory::paging::{CODE, DATA, READ_ONLY, SHARED, Table};

unsafe extern "C" {
    safe static text_start: u8;
    safe static rodata_start: u8;
    safe static data_start: u8;
    safe static data_end: u8;
}

/// Nothing runs under it until the boot CPU loads it.
pub fn build(parameters: &Parameters) -> &'static Table {
    let root = Table::new();
    // SAFETY: no CPU has the root yet, and each page is mapped where `layout` says that it is.
    let map = |level, address, page, flags| unsafe { root.map(level, address, page, flags) };
    for (start, end, flags) in [
        (&raw const text_start, &raw const rodata_start, CODE),
        (&raw const rodata_start, &raw const data_start, READ_ONLY),
        (&raw const data_start, &raw const data_end, DATA),
    ] {
        let span =
            Span { start: Gpa(start as u64 - IMAGE + BASE), size: end as u64 - start as u64 };
        span.pages().for_each(|page| map(0, image(page), page, flags));
    }
    for page in SharedPage::all(parameters.cpus).map(SharedPage::address) {
        map(0, image(page), page, SHARED);
    }

    LAUNCH_PAGES.pages().for_each(|page| map(0, window(page), page, DATA));
    for page in (0..parameters.memory_end.0.div_ceil(reach(2))).map(|n| Gpa(n * reach(2))) {
        map(2, window(page), page, DATA);
    }
    for page in
        (HEAP.0 / LARGE_PAGE..parameters.sizes.end().0 / LARGE_PAGE).map(|n| Gpa(n * LARGE_PAGE))
    {
        map(1, window(page), page, DATA);
    }
    root
}
