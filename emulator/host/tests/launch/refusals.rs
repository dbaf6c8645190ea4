use super::*;

#[track_caller]
fn assert_refused(config: Config, wanted: &str) {
    let message = prepare(config).err().expect("the launch was accepted");
    assert!(message.contains(wanted), "{message:?} lacks {wanted:?}");
}

/// A launch of `directives` and a good VMSA.
fn with_vmsa(directives: &[Directive]) -> Config {
    config(&[directives, &[vmsa()]].concat())
}

#[test]
fn a_file_that_is_not_igvm_or_is_cut_short_is_refused() {
    let good = file(POLICY, &[page(0), vmsa()]);
    for image in [&[][..], b"#!/bin/sh\n", &good[..24], &good[..good.len() - 1]] {
        assert_refused(Config { image: image.into(), ..with_vmsa(&[]) }, "`nsgx image` makes one");
    }
}

#[test]
fn damage_to_any_field_of_the_fixed_header_is_refused() {
    for offset in (0..24).step_by(4) {
        let mut config = with_vmsa(&[page(0)]);
        config.image[offset..offset + 4].fill(0xff);
        assert_refused(config, "not an IGVM file");
    }
}

#[test]
fn an_image_needs_exactly_one_vmsa_where_kvm_puts_it() {
    assert_refused(config(&[page(0)]), "no SEV-SNP VP context");
    for directives in
        [vec![vmsa_at(0x20_0000, 0)], vec![vmsa_at(LAUNCH_ADDRESS, 1)], vec![vmsa(); 2]]
    {
        assert_refused(config(&directives), "only one, for vCPU 0 and not at a multiple of 2 MiB");
    }
}

#[test]
fn a_parameter_that_qemu_does_not_know_is_refused() {
    assert_refused(with_vmsa(&parameter(0x1000, 0x1000, Directive::Srat, 0)), "its Srat directive");
}

#[test]
fn an_address_can_be_filled_only_once() {
    let area = parameter(0x1000, 0x2000, Directive::VpCount, 0);
    let large =
        page_with(0, IgvmPageDataFlags::new().with_is_2mb_page(true), IgvmPageDataType::NORMAL);
    for first in [vec![page(0x2000)], area, vec![large]] {
        let config = with_vmsa(&[first, vec![page(0x2000)]].concat());
        assert_refused(config, "page at 0x2000 is misaligned or repeated");
    }
}

#[test]
fn memory_that_the_machine_can_not_have_is_refused() {
    for gpa in [LAUNCH_ADDRESS, nsgx_abi::snp::C_BIT, u64::MAX << 12] {
        assert_refused(with_vmsa(&[page(gpa)]), "beyond 48 address bits");
        assert_refused(with_vmsa(&[required(gpa)]), "beyond 48 address bits");
    }
    assert_refused(with_vmsa(&[page(0xfee0_0000)]), "is for devices");
    let scattered: Vec<Directive> = (0..32).map(|n| required((8 + n) << 30)).collect();
    assert!(prepare(with_vmsa(&scattered[1..])).is_ok());
    assert_refused(with_vmsa(&scattered), "32 separate ranges");
}

#[test]
fn a_parameter_must_fit_its_area_and_the_area_be_small() {
    let area = |size, kind, offset| with_vmsa(&parameter(0x1000, size, kind, offset));
    assert!(prepare(area(0x1000, Directive::VpCount, 0xffc)).is_ok());
    assert_refused(area(0x1000, Directive::VpCount, 0xffd), "no room for the vCPU count");
    assert_refused(area(0x1000, Directive::MemoryMap, u32::MAX), "no room for the memory map");
    assert_refused(area(1 << 40, Directive::VpCount, 0), "over 64 MiB");
}

#[test]
fn what_the_psp_refuses_is_passed_on() {
    let launch = |policy, directives: &[Directive]| Config {
        image: file(policy, directives),
        ..with_vmsa(&[])
    };
    let block = id_block(&[page(0), vmsa()]);
    assert_refused(
        launch(0, &[vmsa()]),
        "the PSP refuses the image: guest policy 0x0 lacks bit 17",
    );
    assert_refused(launch(POLICY, &[page(0x1000), vmsa(), block.clone()]), "the launch digest is");
    // An IGVM file holds the policy once, so a changed policy breaks the signature.
    assert_refused(launch(0xb_0000, &[page(0), vmsa(), block.clone()]), "the ID key's signature");
    let mut forged = block;
    if let Directive::SnpIdBlock { author_key_signature, .. } = &mut forged {
        author_key_signature.r_comp[0] ^= 1;
    }
    assert_refused(launch(POLICY, &[page(0), vmsa(), forged]), "the author's signature");
}

#[test]
fn an_impossible_machine_is_refused() {
    for cpus in [0, 256] {
        assert_refused(Config { cpus, ..with_vmsa(&[]) }, &format!("vCPUs, not {cpus}"));
    }
    for memory_bytes in [0, (512 << 30) - 1, u64::MAX] {
        assert_refused(Config { memory_bytes, ..with_vmsa(&[]) }, "500 GiB");
    }
    let folder = tempfile::tempdir().unwrap();
    let firmware = folder.path().join("emulator.bin");
    assert_refused(Config { firmware, ..with_vmsa(&[]) }, "`make` builds it");
}
