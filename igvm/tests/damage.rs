//! Files that are wrong under a right checksum. One test, as it takes over the panic hook.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use igvm::hv_defs::Vtl;
use igvm::registers::X86Register;
use igvm::{IgvmDirectiveHeader as Directive, IgvmFile, IgvmInitializationHeader as Setting};
use igvm::{IgvmPlatformHeader, IgvmRevision};
use igvm_defs::{IGVM_VHS_PARAMETER, IGVM_VHS_PARAMETER_INSERT, IGVM_VHS_SUPPORTED_PLATFORM};
use igvm_defs::{IgvmPageDataFlags, IgvmPageDataType, IgvmPlatformType};
use nsgx_igvm::{guest_policy, parse};
use zerocopy::FromZeros;

const SNP: u32 = 1;
const VBS: u32 = 2;

/// For two platforms, with each header in which the `igvm` crate trusts a field.
fn file() -> Vec<u8> {
    let platform = |compatibility_mask, platform_type| {
        IgvmPlatformHeader::SupportedPlatform(IGVM_VHS_SUPPORTED_PLATFORM {
            compatibility_mask,
            highest_vtl: 0,
            platform_type,
            platform_version: 1,
            shared_gpa_boundary: 0,
        })
    };
    let platforms =
        [platform(SNP, IgvmPlatformType::SEV_SNP), platform(VBS, IgvmPlatformType::VSM_ISOLATION)];
    let settings = vec![
        Setting::GuestPolicy { policy: 7, compatibility_mask: VBS },
        Setting::GuestPolicy { policy: 0x3_0000, compatibility_mask: SNP },
        Setting::RelocatableRegion {
            compatibility_mask: VBS,
            relocation_alignment: 0x1000,
            relocation_region_gpa: 0x10_0000,
            relocation_region_size: 0x1000,
            minimum_relocation_gpa: 0,
            maximum_relocation_gpa: 1 << 30,
            is_vtl2: false,
            apply_rip_offset: false,
            apply_gdtr_offset: false,
            vp_index: 0,
            vtl: Vtl::Vtl0,
        },
        Setting::PageTableRelocationRegion {
            compatibility_mask: VBS,
            gpa: 0x20_0000,
            size: 0x1000,
            used_size: 0,
            vp_index: 0,
            vtl: Vtl::Vtl0,
        },
    ];
    let directives = vec![
        Directive::PageData {
            gpa: 0x1000,
            compatibility_mask: SNP,
            flags: IgvmPageDataFlags::new(),
            data_type: IgvmPageDataType::NORMAL,
            data: vec![1; 4096],
        },
        Directive::ParameterArea {
            number_of_bytes: 4096,
            parameter_area_index: 0,
            initial_data: vec![2; 4096],
        },
        Directive::VpCount(IGVM_VHS_PARAMETER { parameter_area_index: 0, byte_offset: 0 }),
        Directive::ParameterInsert(IGVM_VHS_PARAMETER_INSERT {
            gpa: 0x2000,
            compatibility_mask: SNP,
            parameter_area_index: 0,
        }),
        Directive::SnpVpContext {
            gpa: 0x3000,
            compatibility_mask: SNP,
            vp_index: 0,
            vmsa: Box::new(FromZeros::new_zeroed()),
        },
        Directive::X64VbsVpContext {
            vtl: Vtl::Vtl0,
            registers: vec![X86Register::Rip(1), X86Register::Rsp(2)],
            compatibility_mask: VBS,
        },
    ];
    let mut bytes = Vec::new();
    let file = IgvmFile::new(IgvmRevision::V1, platforms.into(), settings, directives).unwrap();
    file.serialize(&mut bytes).unwrap();
    bytes
}

fn field(file: &[u8], at: usize) -> usize {
    u32::from_le_bytes(file[at..at + 4].try_into().unwrap()) as usize
}

fn mend_checksum(file: &mut [u8]) {
    file[20..24].fill(0);
    let headers = file.get(field(file, 8)..).and_then(|rest| rest.get(..field(file, 12)));
    let sum = crc32fast::hash(&[&file[..24], headers.unwrap_or_default()].concat());
    file[20..24].copy_from_slice(&sum.to_le_bytes());
}

/// The good file with one field of its headers or of Hyper-V's registers changed.
fn damaged(good: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let data_start = 24 + field(good, 12);
    let places = (0..data_start).chain(data_start + 3 * 4096..good.len());
    let values = [0, 1, 2, 3, 0x1000, 0xffff_f000, u64::MAX << 12, u64::MAX];
    let changes = places.flat_map(move |at| [1, 4, 8].map(|size| values.map(|n| (at, size, n))));
    changes.flatten().filter(|&(at, size, _)| at % size.min(4) == 0).filter_map(|(at, size, n)| {
        let mut file = good.to_vec();
        file.get_mut(at..at + size)?.copy_from_slice(&n.to_le_bytes()[..size]);
        mend_checksum(&mut file);
        Some(file)
    })
}

#[test]
fn no_damage_to_a_field_panics_and_what_is_accepted_can_be_written_again() {
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    let good = file();
    let parsed = parse(&good).unwrap();
    assert_eq!((guest_policy(&parsed), parsed.directives().len()), (Some(0x3_0000), 5));

    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| _ = PANICS.fetch_add(1, SeqCst)));
    for file in damaged(&good) {
        let _ = std::panic::catch_unwind(|| IgvmFile::new_from_binary(&file, None));
    }
    let unguarded = PANICS.swap(0, SeqCst);
    let accepted = damaged(&good).filter_map(|file| parse(&file).ok());
    let written = accepted.filter(|file| file.serialize(&mut Vec::new()).is_ok()).count();
    std::panic::set_hook(hook);

    assert_eq!(PANICS.load(SeqCst), 0);
    assert!(unguarded > 0 && written > 0, "the damage reaches neither the hazards nor past them");
    assert!((0..good.len()).all(|length| parse(&good[..length]).is_err()));
}
