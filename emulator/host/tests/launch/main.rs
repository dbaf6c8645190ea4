//! Prepares launches of small IGVM files, and reads what the hypervisor would be given.

mod certificates;
mod loading;
mod refusals;

use std::fs;

use igvm::{
    IgvmDirectiveHeader as Directive, IgvmFile, IgvmInitializationHeader, IgvmPlatformHeader,
    IgvmRevision,
};
use igvm_defs::{
    IGVM_VHS_PARAMETER, IGVM_VHS_PARAMETER_INSERT, IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY,
    IGVM_VHS_SNP_ID_BLOCK_SIGNATURE, IGVM_VHS_SUPPORTED_PLATFORM, IgvmPageDataFlags,
    IgvmPageDataType, IgvmPlatformType,
};
use nsgx_abi::snp::id_block::{IdBlock, PublicKey};
use nsgx_abi::snp::number::from_big_endian;
use nsgx_abi::snp::vmsa::{LAUNCH_ADDRESS, Vmsa};
use nsgx_emulator::{Config, Launch, Options};
use nsgx_snp_model::handoff::{Handoff, LaunchPage};
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// The compatibility mask of SEV-SNP in these files. They have a second platform, as real ones may.
const SNP: u32 = 1;
const NATIVE: u32 = 2;
const POLICY: u64 = 0x3_0000;
const SECRET: [u8; 32] = [7; 32];

fn page_with(gpa: u64, flags: IgvmPageDataFlags, data_type: IgvmPageDataType) -> Directive {
    Directive::PageData { gpa, compatibility_mask: SNP, flags, data_type, data: vec![0x90; 100] }
}

fn page(gpa: u64) -> Directive {
    page_with(gpa, IgvmPageDataFlags::new(), IgvmPageDataType::NORMAL)
}

fn required(gpa: u64) -> Directive {
    let (compatibility_mask, number_of_bytes) = (SNP, 0x1000);
    Directive::RequiredMemory { gpa, compatibility_mask, number_of_bytes, vtl2_protectable: false }
}

fn vmsa_at(gpa: u64, vp_index: u16) -> Directive {
    let vmsa = Vmsa { rip: 0x1000, ..Vmsa::after_reset(0, 1) };
    let vmsa = Box::new(FromBytes::read_from_prefix(vmsa.as_bytes()).unwrap().0);
    Directive::SnpVpContext { gpa, compatibility_mask: SNP, vp_index, vmsa }
}

fn vmsa() -> Directive {
    vmsa_at(LAUNCH_ADDRESS, 0)
}

/// An area of `size` bytes at `gpa`, with one parameter at `byte_offset`.
fn parameter(
    gpa: u64,
    size: u64,
    kind: fn(IGVM_VHS_PARAMETER) -> Directive,
    byte_offset: u32,
) -> Vec<Directive> {
    let parameter_area_index = u32::try_from(gpa >> 12).unwrap();
    let insert = IGVM_VHS_PARAMETER_INSERT { gpa, compatibility_mask: SNP, parameter_area_index };
    vec![
        Directive::ParameterArea {
            number_of_bytes: size,
            parameter_area_index,
            initial_data: vec![],
        },
        kind(IGVM_VHS_PARAMETER { parameter_area_index, byte_offset }),
        Directive::ParameterInsert(insert),
    ]
}

fn policy(policy: u64) -> Vec<IgvmInitializationHeader> {
    vec![IgvmInitializationHeader::GuestPolicy { policy, compatibility_mask: SNP }]
}

/// The launch digest according to the `igvm` crate.
fn predicted(directives: &[Directive]) -> [u8; 48] {
    igvm::measurement::generate_snp_measurement(&policy(POLICY), directives, SNP).unwrap()
}

fn file(guest_policy: u64, directives: &[Directive]) -> Vec<u8> {
    let platforms = [(SNP, IgvmPlatformType::SEV_SNP), (NATIVE, IgvmPlatformType::NATIVE)];
    let platforms = platforms.map(|(compatibility_mask, platform_type)| {
        IgvmPlatformHeader::SupportedPlatform(IGVM_VHS_SUPPORTED_PLATFORM {
            compatibility_mask,
            highest_vtl: 0,
            platform_type,
            platform_version: 1,
            shared_gpa_boundary: 0,
        })
    });
    let file =
        IgvmFile::new(IgvmRevision::V1, platforms.into(), policy(guest_policy), directives.into());
    let mut bytes = Vec::new();
    file.unwrap().serialize(&mut bytes).unwrap();
    bytes
}

/// Signs `directives` at SVN 3 with an ID key, and that with an author key.
fn id_block(directives: &[Directive]) -> Directive {
    let keys = [1, 2].map(|seed| SigningKey::from_slice(&[seed; 48]).unwrap());
    let [id, author] = keys.each_ref().map(|key| {
        let point = key.verifying_key().to_sec1_point(false);
        let (x, y) = point.as_bytes()[1..].split_at(48);
        PublicKey {
            curve: 2,
            x: from_big_endian(x),
            y: from_big_endian(y),
            ..PublicKey::new_zeroed()
        }
    });
    let public = |PublicKey { curve, x, y, .. }| {
        Box::new(IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY { curve, reserved: 0, qx: x, qy: y })
    };
    let sign = |key: &SigningKey, message: &[u8]| {
        let (r, s) = Signer::<Signature>::sign(key, message).split_bytes();
        Box::new(IGVM_VHS_SNP_ID_BLOCK_SIGNATURE {
            r_comp: from_big_endian(&r),
            s_comp: from_big_endian(&s),
        })
    };
    let (ld, family_id, image_id) = (predicted(directives), [0xfa; 16], [0x1a; 16]);
    let block = IdBlock {
        launch_digest: ld,
        family_id,
        image_id,
        version: 1,
        guest_svn: 3,
        policy: POLICY,
    };
    Directive::SnpIdBlock {
        compatibility_mask: SNP,
        author_key_enabled: 1,
        reserved: [0; 3],
        ld,
        family_id,
        image_id,
        version: block.version,
        guest_svn: block.guest_svn,
        id_key_algorithm: 1,
        author_key_algorithm: 1,
        id_key_signature: sign(&keys[0], block.as_bytes()),
        id_public_key: public(id),
        author_key_signature: sign(&keys[1], id.as_bytes()),
        author_public_key: public(author),
    }
}

fn config(directives: &[Directive]) -> Config {
    Config {
        // It only has to exist, since QEMU is not started.
        firmware: std::env::current_exe().unwrap(),
        image: file(POLICY, directives),
        cpus: 2,
        memory_bytes: 64 << 20,
        chip_secret: SECRET,
        host_data: [0; 32],
        options: Options::default(),
    }
}

struct Prepared {
    digest: [u8; 48],
    handoff: Handoff,
    pages: Vec<LaunchPage>,
}

fn prepare(config: Config) -> Result<Prepared, String> {
    let folder = tempfile::tempdir().unwrap();
    let launch = Launch::prepare(config, folder.path()).map_err(|error| error.to_string())?;
    let bytes = fs::read(folder.path().join("emulator.handoff")).unwrap();
    let (handoff, pages) = Handoff::read_from_prefix(&bytes).unwrap();
    let pages = pages.chunks(size_of::<LaunchPage>());
    let pages = pages.map(|page| LaunchPage::read_from_bytes(page).unwrap()).collect();
    Ok(Prepared { digest: launch.outcome().unwrap().launch_digest.unwrap(), handoff, pages })
}
