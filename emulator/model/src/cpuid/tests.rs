use super::*;

#[test]
fn each_vcpu_is_told_its_own_apic_id() {
    let page = page(4);
    assert_eq!(answer(&page, 3, 1, 99)[1], 0x0304_0800);
    assert_eq!(answer(&page, 3, 0xb, 1), [2, 4, 0x201, 3]);
}

#[test]
fn sgx_and_mpx_are_absent_even_if_qemu_has_them() {
    let mut page = page(1);
    restrict(&mut page, |_| [u32::MAX; 4]);
    assert_eq!(answer(&page, 0, 7, 0)[1] & bits(&[2, 14]), 0);
    assert_eq!(answer(&page, 0, 0xd, 0)[0] & bits(&[3, 4]), 0);
}

#[test]
fn instructions_that_qemu_lacks_are_hidden_but_the_modelled_x2apic_is_not() {
    let mut page = page(1);
    restrict(&mut page, |_| [0; 4]);
    assert_eq!(answer(&page, 0, 7, 0), [0; 4]);
    assert_eq!(answer(&page, 0, 1, 0)[2], X2APIC | HYPERVISOR);
}

fn entries(page: &CpuidPage) -> &[Entry] {
    &page.entries[..page.count as usize]
}

#[test]
fn the_page_is_in_the_form_that_the_psp_and_linux_accept() {
    let page = page(2);
    assert_eq!(page.reserved, [0; 12]);
    assert!(entries(&page).is_sorted_by(|a, b| (a.leaf, a.subleaf) < (b.leaf, b.subleaf)));
    for entry in entries(&page) {
        let highest = answer(&page, 0, entry.leaf & 0xc000_0000, 0)[0];
        assert!(entry.leaf <= highest, "leaf {:#x} is out of reach", entry.leaf);
        let xcr0 = u64::from(matches!((entry.leaf, entry.subleaf), (0xd, 0 | 1)));
        assert_eq!((entry.xcr0, entry.xss, entry.reserved), (xcr0, 0, 0));
    }
    assert_eq!(entries(&page).last().unwrap().leaf, 0x8000_001f);
}

#[test]
fn the_cpu_is_an_amd_milan_under_kvm() {
    let page = page(1);
    let string = |leaf, order: [usize; 3]| {
        order.map(|register| answer(&page, 0, leaf, 0)[register].to_le_bytes()).concat()
    };
    assert_eq!(string(0, [1, 3, 2]), b"AuthenticAMD");
    assert_eq!(string(0x8000_0000, [1, 3, 2]), b"AuthenticAMD");
    assert_eq!(string(0x4000_0000, [1, 2, 3]), b"KVMKVMKVM\0\0\0");
    let eax = answer(&page, 0, 1, 0)[0];
    assert_eq!(((eax >> 8 & 15) + (eax >> 20), eax >> 4 & 15, eax & 15), (0x19, 1, 1));
}

#[test]
fn the_sev_leaf_shows_snp_four_vmpls_and_c_bit_51() {
    let [eax, ebx, ..] = answer(&page(1), 0, 0x8000_001f, 0);
    let wanted = bits(&[1, 3, 4, 5, 12]);
    assert_eq!(eax & wanted, wanted);
    assert_eq!((ebx & 63, ebx >> 12 & 15), (51, 4));
}

#[test]
fn the_features_that_the_monitor_needs_are_there() {
    let page = page(1);
    let features = [
        ("NX", 0x8000_0001, 3, 20),
        ("SMEP", 7, 1, 7),
        ("SMAP", 7, 1, 20),
        ("UMIP", 7, 2, 2),
        ("RDRAND", 1, 2, 30),
        ("XSAVE", 1, 2, 26),
    ];
    for (name, leaf, register, bit) in features {
        assert_eq!(answer(&page, 0, leaf, 0)[register] >> bit & 1, 1, "{name}");
    }
}

#[test]
fn the_xsave_components_fill_the_area_without_overlap() {
    let page = page(1);
    let [components, legacy, size, _] = answer(&page, 0, 0xd, 0);
    let mut end = legacy;
    for component in (2..32).filter(|component| components >> component & 1 != 0) {
        let [length, offset, ..] = answer(&page, 0, 0xd, component);
        assert!(length != 0 && offset >= end, "component {component}");
        end = offset + length;
    }
    assert_eq!((legacy, end), (512 + 64, size));
}

#[test]
fn every_leaf_agrees_on_the_number_of_cores() {
    for (cpus, id_bits) in [(1, 0), (2, 1), (3, 2), (64, 6), (255, 8)] {
        let page = page(cpus);
        let [_, ebx, _, edx] = answer(&page, 0, 1, 0);
        assert_eq!((ebx >> 16 & 0xff, edx >> 28 & 1), (cpus, u32::from(cpus > 1)));
        assert_eq!(answer(&page, 0, 0xb, 1)[..2], [id_bits, cpus]);
        assert_eq!(answer(&page, 0, 0x8000_0008, 0)[2], id_bits << 12 | (cpus - 1));
    }
}

#[test]
fn unlisted_leaves_are_zero_but_for_the_topology_level_and_id() {
    let page = page(4);
    assert_eq!(answer(&page, 3, 0x12, 0), [0; 4]);
    assert_eq!(answer(&page, 3, 7, 1), [0; 4]);
    assert_eq!(answer(&page, 3, 0xb, 5), [0, 0, 5, 3]);
}

#[test]
fn a_successor_keeps_its_avx_512_although_qemu_lacks_it() {
    for (successor, edx) in [(Successor::Genoa, 0), (Successor::Turin, 0x100)] {
        let mut page = page(1);
        upgrade(&mut page, successor);
        restrict(&mut page, |_| [0; 4]);
        assert_eq!(answer(&page, 0, 7, 0), [1, 0xd023_0000, 0x5842, edx]);
        assert_eq!(answer(&page, 0, 0xd, 0)[0], 0x2e7);
    }
}
