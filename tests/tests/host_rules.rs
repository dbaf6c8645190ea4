//! What KVM and the processor do for an SVSM other than the monitor, and what they refuse it.
//! Each case is a few instructions at VMPL0, from `host_rules.s`.

#![allow(unsafe_code, reason = "the guest's code is assembled here")]

use igvm::{IgvmDirectiveHeader, IgvmFile, IgvmPlatformHeader, IgvmRevision};
use igvm_defs::{
    IGVM_VHS_SUPPORTED_PLATFORM, IgvmPageDataFlags, IgvmPageDataType, IgvmPlatformType,
};
use nsgx_abi::paging::{ACCESSED, DIRTY, LARGE, PRESENT, WRITABLE};
use nsgx_abi::snp::C_BIT;
use nsgx_abi::snp::vmsa::features::{DEBUG_SWAP, RESTRICTED_INJECTION, SNP};
use nsgx_abi::snp::vmsa::{Segment, Vmsa};
use nsgx_tests::{Output, Sandbox};
use zerocopy::{FromBytes, IntoBytes};

const TABLE: u64 = PRESENT | WRITABLE | ACCESSED;
const BLOCK: u64 = TABLE | DIRTY | LARGE;

std::arch::global_asm!(include_str!("host_rules.s"));

unsafe extern "C" {
    safe static host_rules_start: [u8; 4096];
}

fn page(gpa: u64, bytes: &[u8]) -> IgvmDirectiveHeader {
    let (flags, data_type) = (IgvmPageDataFlags::new(), IgvmPageDataType::NORMAL);
    IgvmDirectiveHeader::PageData {
        gpa,
        compatibility_mask: 1,
        flags,
        data_type,
        data: bytes.into(),
    }
}

fn run(case: u64, features: u64) -> Output {
    run_with(&["--cpus=2"], case, features)
}

fn run_with(options: &[&str], case: u64, features: u64) -> Output {
    let vmsa = |vmpl, features, rip| Vmsa {
        cs: Segment::new(8, 0xa9b, u32::MAX),
        idtr: Segment::default(),
        cr0: 0x8000_0031,
        cr3: C_BIT | 0x1000,
        cr4: 0x20,
        efer: 0x1500,
        rip,
        rsp: 0xa000,
        rbx: case,
        ..Vmsa::after_reset(vmpl, features)
    };
    let first = vmsa(0, SNP | RESTRICTED_INJECTION | features, 0x4000);
    let directives = vec![
        page(0x1000, (0x2000 | C_BIT | TABLE).as_bytes()),
        page(0x2000, (0x3000 | C_BIT | TABLE).as_bytes()),
        // 2 MiB each: private memory, shared memory, and shared views of the flash and the first.
        page(0x3000, [C_BIT, 0x20_0000, 0xffc0_0000, 0].map(|to| to | BLOCK).as_bytes()),
        page(0x4000, &host_rules_start),
        page(0x6000, vmsa(1, SNP, 0x4800).as_bytes()),
        page(0x7000, first.as_bytes()),
        page(0x8000, &[0]),
        page(0x9000, &[0]),
        page(0xffc0_0000, &[0]),
        IgvmDirectiveHeader::SnpVpContext {
            gpa: 0x5000,
            compatibility_mask: 1,
            vp_index: 0,
            vmsa: Box::new(FromBytes::read_from_prefix(first.as_bytes()).unwrap().0),
        },
    ];
    let platform = IgvmPlatformHeader::SupportedPlatform(IGVM_VHS_SUPPORTED_PLATFORM {
        compatibility_mask: 1,
        highest_vtl: 0,
        platform_type: IgvmPlatformType::SEV_SNP,
        platform_version: 1,
        shared_gpa_boundary: 0,
    });
    let mut bytes = Vec::new();
    let file = IgvmFile::new(IgvmRevision::V1, vec![platform], vec![], directives).unwrap();
    file.serialize(&mut bytes).unwrap();
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.dir().join("image"), bytes).unwrap();
    sandbox.run(&[&["--image", "image"], options].concat()).output(&["true"])
}

#[track_caller]
fn assert_answer(ended: &Output, vmpl: u8, code: u8) {
    ended.failure(
        125,
        &format!("VMPL{vmpl} asked the host to end the VM (reason set 15, code {code:#x})"),
    );
}

#[test]
fn a_right_that_is_taken_away_needs_invlpgb_and_tlbsync_if_there_is_another_vcpu() {
    assert_answer(&run(0, 0), 1, 0x77);
    for case in [1, 2, 8, 9] {
        run(case, 0).failure(125, "0x8000, and ran VMPL1 with no full INVLPGB and two TLBSYNCs");
    }
    assert_answer(&run_with(&["--cpus=1"], 2, 0), 1, 0x77);
    assert_answer(&run_with(&["--cpus=2", "--emulator=tlbsync=once"], 8, 0), 1, 0x77);
}

#[test]
fn dr7_is_intercepted_unless_the_vmsa_has_debug_swap() {
    assert_answer(&run(3, DEBUG_SWAP), 0, 5);
    run(3, 0).failure(125, "the emulator stopped the VM");
}

#[test]
fn vmpl0_can_not_replace_its_own_vmsa_nor_change_the_features_of_a_vmpl() {
    assert_answer(&run(4, 0), 0, 0b00_10_10);
}

#[test]
fn the_guest_may_turn_its_flash_shared_by_a_touch_but_not_validated_ram() {
    assert_answer(&run(6, 0), 1, 0x77);
    run(7, 0).failure(125, "0x8000: RMP check failed: a shared access to a private page");
}

#[test]
fn the_ghcbs_ipi_request_rings_the_doorbell() {
    assert_answer(&run(5, 0), 0, 0x51);
}
