//! What the image builder and the monitor agree on: where the monitor lives and what it is told.
//!
//! The monitor's range has four parts, in order: the launch pages and the program, pages that it
//! shares with the host, its heap, and the boot EPC. Only the first is in the image.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::address::Gpa;
use crate::sgx::CpuSvn;
use crate::snp::vmsa::features;
use crate::{LARGE_PAGE, PAGE};

/// The start of the monitor's range, at 512 GiB. Guest memory lies below.
pub const BASE: u64 = 512 << 30;
/// The [`Firmware`] page. It is measured; the next five hold what the host or the PSP chooses.
pub const FIRMWARE: Gpa = Gpa(BASE);
pub const SECRETS: Gpa = Gpa(BASE + PAGE);
pub const CPUID: Gpa = Gpa(BASE + 2 * PAGE);
/// The [`Sizes`] page.
pub const SIZES: Gpa = Gpa(BASE + 3 * PAGE);
/// IGVM's count of processors, a `u32`.
pub const CPU_COUNT: Gpa = Gpa(BASE + 4 * PAGE);
/// IGVM's memory map: [`MemoryRange`]s, up to an empty one.
pub const MEMORY_MAP: Gpa = Gpa(BASE + 5 * PAGE);
/// The boot CPU's VMSA at VMPL0. The monitor never touches it.
pub const VMSA: Gpa = Gpa(BASE + 6 * PAGE);
/// Two pages for PSP messages, then a GHCB and a doorbell for each vCPU.
pub const SHARED: Gpa = Gpa(BASE + LARGE_PAGE);
pub const HEAP: Gpa = Gpa(BASE + 3 * LARGE_PAGE);

/// The SEV features of VMPL0.
pub const MONITOR_FEATURES: u64 = features::SNP | features::RESTRICTED_INJECTION;
/// The most vCPUs: as many as the shared pages have room for.
pub const MAX_CPUS: u32 = 511;
const _: () = assert!(SHARED.0 + (2 + 2 * MAX_CPUS as u64) * PAGE == HEAP.0);
/// The most EPC pages: 64 GiB.
pub const MAX_EPC_PAGES: u32 = 1 << 24;

/// Whole pages of guest-physical memory.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
pub struct Span {
    pub start: Gpa,
    pub size: u64,
}

impl Span {
    /// The address of each page.
    pub fn pages(self) -> impl Iterator<Item = Gpa> {
        (0..self.size / PAGE).map(move |page| Gpa(self.start.0 + page * PAGE))
    }
}

/// Where the guest's firmware is and what it needs, from its SEV metadata.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Firmware {
    /// Measured pages, which end at 4 GiB.
    pub code: Span,
    pub secrets: Gpa,
    pub cpuid: Gpa,
    pub calling_area: Gpa,
    /// What it expects to find validated, the three pages above included. The rest are empty.
    pub validated: [Span; 16],
    /// Any of [`ALLOW_NO_TIMER`] and [`SHOW_AVX_512`].
    pub options: u64,
}
assert_layout!(Firmware, 304);

/// In [`Firmware::options`]: run enclaves even if the host gives VMPL0 no timer to preempt them by.
pub const ALLOW_NO_TIMER: u64 = 1;
/// In [`Firmware::options`]: leave AVX-512 in the guest's CPUID page.
pub const SHOW_AVX_512: u64 = 2;

/// The unmeasured launch parameters.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Sizes {
    /// [`Sizes::VERSION`] or [`Sizes::WITH_CPU_SVN`].
    pub version: u32,
    /// In large pages.
    pub heap: u32,
    pub boot_epc_pages: u32,
    pub max_epc_pages: u32,
    /// With [`Sizes::WITH_CPU_SVN`], the CPUSVN to boot as.
    pub cpu_svn: CpuSvn,
}
assert_layout!(Sizes, 32);

impl Sizes {
    pub const VERSION: u32 = 1;
    /// A version and not a flag, so that a monitor which would ignore the CPUSVN does not boot.
    pub const WITH_CPU_SVN: u32 = 2;

    /// Parameters whose heap is enough for this many vCPUs and for RAM that ends at `ram_end`.
    pub fn new(cpus: u32, ram_end: u64, boot_epc_pages: u32, max_epc_pages: u32) -> Self {
        let (version, cpu_svn) = (Self::VERSION, CpuSvn::default());
        let mut sizes = Self { version, heap: 0, boot_epc_pages, max_epc_pages, cpu_svn };
        let heap = (2 << 20)
            + u64::from(cpus) * (112 << 10)
            + ram_end.max(1 << 32) / PAGE * 2
            + u64::from(max_epc_pages) * 72
            + u64::from(sizes.shadows()) * 1100
            + sizes.shadow_tables(cpus) * (PAGE + 8);
        sizes.heap = u32::try_from(heap.div_ceil(LARGE_PAGE)).unwrap_or(u32::MAX);
        sizes
    }

    /// How many shadow page tables there are: about one for each 256 KiB that the EPC may have.
    pub fn shadows(&self) -> u16 {
        let wanted = u16::try_from(self.max_epc_pages / 64).unwrap_or(u16::MAX);
        wanted.clamp(256, 1024).next_power_of_two()
    }

    /// How many pages they have: those that each needs for a call, and enough to map the EPC four
    /// times over.
    pub fn shadow_tables(&self, cpus: u32) -> u64 {
        u64::from(self.shadows()) * 7 + u64::from(cpus) * 32 + u64::from(self.max_epc_pages) / 128
    }

    /// The start of the boot EPC.
    pub fn epc(&self) -> Gpa {
        Gpa(HEAP.0 + u64::from(self.heap) * LARGE_PAGE)
    }

    /// The end of the monitor's range.
    pub fn end(&self) -> Gpa {
        Gpa((self.epc().0 + u64::from(self.boot_epc_pages) * PAGE).next_multiple_of(LARGE_PAGE))
    }
}

/// An entry of IGVM's memory map.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct MemoryRange {
    pub first_page: u64,
    pub pages: u64,
    /// Zero for RAM.
    pub kind: u16,
    pub flags: u16,
    pub reserved: u32,
}
assert_layout!(MemoryRange, 24);

/// In the boot log, this comes before the VM's own CPUSVN in hex.
pub const CPU_SVN_LABEL: &str = "this VM's CPUSVN is ";

/// The GHCB's reason set under which the monitor asks to be terminated. 0 is AMD's, 1 is Linux's.
pub const STOP_REASON_SET: u8 = 5;

/// Why the monitor stopped the VM: the reason code in [`STOP_REASON_SET`].
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Bug = 1,
    SevStatus,
    CpuFeatures,
    HostFeatures,
    Parameters,
    HostProtocol,
    Memory,
    Psp,
    Exception,
    Random,
    CpuSvn,
}

impl Stop {
    /// What a reason code means.
    pub fn explain(code: u8) -> Option<&'static str> {
        const TEXTS: [&str; 11] = [
            "the monitor panicked or its heap is too small for this VM",
            "SEV_STATUS is not SNP with restricted injection, and at most debug swap",
            "the CPUID page is full, or lacks a feature that the monitor needs",
            "the host lacks GHCB version 2, AP creation or multiple VMPLs",
            "the launch parameters or the memory map are out of range, or too large for the image",
            "the host refused a GHCB request or gave a wrong answer",
            "PVALIDATE or RMPADJUST failed on a page whose state is known",
            "the PSP gave no attestation report",
            "the monitor took an exception",
            "RDRAND keeps failing",
            "the CPUSVN to boot as is newer than the VM's own",
        ];
        TEXTS.get(usize::from(code).checked_sub(1)?).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// The monitor's bytes, less the EPC itself and the pool of shadow page tables.
    fn overhead(cpus: u32, ram: u64, epc: u64) -> u64 {
        let pages = u32::try_from(epc / PAGE).unwrap();
        let sizes = Sizes::new(cpus, ram, pages, pages);
        let shared = u64::from(cpus) * 2 * PAGE;
        sizes.end().0 - BASE + shared - epc - sizes.shadow_tables(cpus) * PAGE
    }

    #[test]
    fn the_monitor_grows_by_a_thousandth_of_ram_a_fiftieth_of_epc_and_128_kib_a_cpu() {
        let small = overhead(1, 4 * GIB, GIB / 16);
        assert!(overhead(1, 260 * GIB, GIB / 16) - small <= 256 * GIB / 1000);
        assert!(overhead(1, 4 * GIB, 32 * GIB + GIB / 16) - small <= 32 * GIB / 50);
        assert!(overhead(MAX_CPUS, 4 * GIB, GIB / 16) - small <= u64::from(MAX_CPUS - 1) << 17);
    }
}
