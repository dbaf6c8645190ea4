//! The CPUID page: what the monitor needs from it, and the guest's copy, which shows SGX.
//!
//! The PSP lets the host clear feature bits but not set them. Sizes are not checked, so none is used.

use core::ops::RangeInclusive;

use nsgx_abi::PAGE;
use nsgx_abi::call::Info;
use nsgx_abi::launch::SHOW_AVX_512;
use nsgx_abi::snp::cpuid::{CpuidPage, Entry};
use zerocopy::FromZeros;

const SGX_LEAF: u32 = 0x12;
/// In EBX of leaf 7.
const SGX: u32 = 1 << 2;
/// In ECX of leaf 7. With it, Linux's own SGX driver would take the device names.
const LAUNCH_CONTROL: u32 = 1 << 30;
/// All of AVX-512's bits in leaf 7: EBX, ECX and EDX of subleaf 0, and EAX of subleaf 1.
const AVX_512_BITS: [u32; 4] = [0xdc23_0000, 0x5842, 0x0080_010c, 0x20];

fn entries(page: &CpuidPage) -> impl Iterator<Item = Entry> {
    page.entries.iter().take(page.count as usize).copied()
}

/// Subleaf 0 of a leaf, or zeros.
pub fn leaf(page: &CpuidPage, leaf: u32) -> Entry {
    entries(page).find(|entry| (entry.leaf, entry.subleaf) == (leaf, 0)).unwrap_or_default()
}

/// A feature that the monitor relies on, and the page lacks.
pub fn missing(page: &CpuidPage) -> Option<&'static str> {
    let (basic, structured, extended) = (leaf(page, 1), leaf(page, 7), leaf(page, 0x8000_0001));
    let needed = [
        ("XSAVE", basic.ecx, 26),
        ("RDRAND", basic.ecx, 30),
        ("FSGSBASE", structured.ebx, 0),
        ("SMEP", structured.ebx, 7),
        ("SMAP", structured.ebx, 20),
        ("UMIP", structured.ecx, 2),
        ("NX", extended.edx, 20),
        ("1 GiB pages", extended.edx, 26),
        ("IBPB", leaf(page, 0x8000_0008).ebx, 12),
    ];
    needed.into_iter().find(|(_, register, bit)| register & 1 << bit == 0).map(|(name, ..)| name)
}

/// The state components that enclaves may have: x87 and SSE, then each whole group that is offered.
pub fn xfrm(page: &CpuidPage) -> u64 {
    const AVX: u64 = 0x4;
    const AVX_512: u64 = AVX | 0xe0;
    const PKRU: u64 = 0x200;
    let offered = u64::from(leaf(page, 0xd).eax);
    [AVX, AVX_512, PKRU]
        .into_iter()
        .filter(|group| offered & group == *group)
        .fold(3, |all, group| all | group)
}

/// Leaf 0x12 (SDM volume 3D, "Intel SGX Resource Enumeration Leaves"), with one EPC section.
fn sgx_leaves(info: &Info) -> impl Iterator<Item = Entry> {
    const SGX1_SGX2_EDECCSSA: u64 = 0x803;
    const LARGEST_ENCLAVE: u64 = 47 << 40;
    let subleaves = [
        [SGX1_SGX2_EDECCSSA | u64::from(info.miscselect) << 32, LARGEST_ENCLAVE],
        [info.attributes, info.xfrm],
        [info.epc_base.0 | 1, (u64::from(info.max_pages) * PAGE) | 1],
    ];
    subleaves.into_iter().zip(0..).map(|(words, subleaf)| {
        let [eax, ebx, ecx, edx]: [u32; 4] = zerocopy::transmute!(words);
        Entry { leaf: SGX_LEAF, subleaf, eax, ebx, ecx, edx, ..Entry::default() }
    })
}

/// The guest's copy. A guest reads a missing entry as zeros, so entries of zeros make room for
/// SGX's three. In a page that is full even then, the processor's name gives way. `None` if that is
/// not enough.
///
/// Gramine turns AVX-512 on if leaf 7 shows it, and then exits unless leaf 0xD has Intel's offsets.
/// Linux needs the true ones, so it is the feature that is hidden. XFRM still offers it, since an
/// enclave whose loader goes by SIGSTRUCT alone may have sealed under it.
pub fn for_guest(page: &CpuidPage, info: &Info, options: u64) -> Option<CpuidPage> {
    let [b, c, d, a] = if options & SHOW_AVX_512 == 0 { AVX_512_BITS } else { [0; 4] };
    const NAME: RangeInclusive<u32> = 0x8000_0002..=0x8000_0004;
    let is_needed = |entry: &Entry| {
        entry.leaf != SGX_LEAF && entry.eax | entry.ebx | entry.ecx | entry.edx != 0
    };
    let is_full = entries(page).filter(is_needed).count() + 3 > page.entries.len();
    let kept = entries(page)
        .filter(|entry| is_needed(entry) && !(is_full && NAME.contains(&entry.leaf)))
        .map(|entry| match (entry.leaf, entry.subleaf) {
            (0, _) => Entry { eax: entry.eax.max(SGX_LEAF), ..entry },
            (7, 0) => {
                let (ebx, ecx) = (entry.ebx & !b | SGX, entry.ecx & !c & !LAUNCH_CONTROL);
                Entry { ebx, ecx, edx: entry.edx & !d, ..entry }
            }
            (7, 1) => Entry { eax: entry.eax & !a, ..entry },
            _ => entry,
        });
    let mut copy = CpuidPage::new_zeroed();
    for entry in kept.chain(sgx_leaves(info)) {
        *copy.entries.get_mut(copy.count as usize)? = entry;
        copy.count += 1;
    }
    Some(copy)
}
