//! The guest's CPUID page on processors that have AVX-512.

use nsgx_abi::call::Info;
use nsgx_abi::launch::SHOW_AVX_512;
use nsgx_abi::snp::cpuid::{CpuidPage, Entry};
use nsgx_core::launch::cpuid;
use nsgx_snp_model::cpuid::answer;
use zerocopy::FromZeros;

/// Subleaves 0 and 1 of leaf 7, on an EPYC 9654 and an EPYC 9655, from InstLatx64's dumps.
const GENOA: [[u32; 4]; 2] = [[1, 0xf1bf_97a9, 0x0041_5fce, 0x1000_0010], [0x20, 0, 0, 0]];
const TURIN: [[u32; 4]; 2] = [[1, 0xf1bf_97ab, 0x1941_5fce, 0x1000_0110], [0x30, 0, 0, 0]];
/// The subleaves of leaf 0xD for XCR0, on both.
const XSAVE: [(u32, [u32; 4]); 6] = [
    (0, [0x2e7, 0x980, 0x988, 0]),
    (2, [0x100, 0x240, 0, 0]),
    (5, [0x40, 0x340, 0, 0]),
    (6, [0x200, 0x380, 0, 0]),
    (7, [0x400, 0x580, 0, 0]),
    (9, [8, 0x980, 0, 0]),
];

fn for_guest(features: [[u32; 4]; 2], options: u64) -> CpuidPage {
    let features = (0..).zip(features).map(|entry| (7, entry));
    let mut page = CpuidPage::new_zeroed();
    for (leaf, (subleaf, [eax, ebx, ecx, edx])) in features.chain(XSAVE.map(|entry| (0xd, entry))) {
        page.entries[page.count as usize] =
            Entry { leaf, subleaf, eax, ebx, ecx, edx, ..Entry::default() };
        page.count += 1;
    }
    let info = Info { xfrm: cpuid::xfrm(&page), ..Info::default() };
    cpuid::for_guest(&page, &info, options).unwrap()
}

fn features(page: &CpuidPage) -> [[u32; 4]; 2] {
    [0, 1].map(|subleaf| answer(page, 0, 7, subleaf))
}

#[test]
fn avx_512_is_hidden_and_no_other_feature_is() {
    let genoa = [[1, 0x219c_97ad, 0x0041_078c, 0x1000_0010], [0; 4]];
    assert_eq!(features(&for_guest(GENOA, 0)), genoa);
    let turin = [[1, 0x219c_97af, 0x1941_078c, 0x1000_0010], [0x10, 0, 0, 0]];
    assert_eq!(features(&for_guest(TURIN, 0)), turin);
}

#[test]
fn an_image_can_show_avx_512() {
    for mut real in [GENOA, TURIN] {
        let shown = features(&for_guest(real, SHOW_AVX_512));
        real[0][1] |= 1 << 2; // SGX
        assert_eq!(shown, real);
    }
}

/// Linux lays out signal frames by the offsets, and sealing keys depend on XFRM.
#[test]
fn hiding_avx_512_changes_neither_the_xsave_offsets_nor_the_xfrm_on_offer() {
    for page in [for_guest(GENOA, 0), for_guest(TURIN, 0)] {
        for (subleaf, real) in XSAVE {
            assert_eq!(answer(&page, 0, 0xd, subleaf), real);
        }
        let attributes = page.entries.iter().find(|entry| (entry.leaf, entry.subleaf) == (0x12, 1));
        assert_eq!(attributes.unwrap().ecx, 0x2e7);
    }
}
