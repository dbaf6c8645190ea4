//! Lays the image out as IGVM directives. Their order is part of the launch digest.

use anyhow::{Context, Result};
use igvm::{
    IgvmDirectiveHeader, IgvmFile, IgvmInitializationHeader, IgvmPlatformHeader, IgvmRevision,
};
use igvm_defs::{
    IGVM_VHS_PARAMETER, IGVM_VHS_PARAMETER_INSERT, IGVM_VHS_SUPPORTED_PLATFORM, IgvmPageDataFlags,
    IgvmPageDataType, IgvmPlatformType,
};
use nsgx_abi::address::Gpa;
use nsgx_abi::launch::{self, MONITOR_FEATURES};
use nsgx_abi::snp::id_block::{self, IdBlock};
use nsgx_abi::snp::vmsa::{Segment, Vmsa, features};
use nsgx_abi::{PAGE, PAGE_SIZE};
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::{Recipe, Sizes, firmware, monitor};

/// The compatibility mask of the image's one platform.
pub(super) const SNP: u32 = 1;
/// Where in the firmware's description page the build's inputs are named, for `nsgx inspect`.
const INPUTS_OFFSET: usize = 2048;

/// An image without its ID block.
pub struct Unsigned {
    directives: Vec<IgvmDirectiveHeader>,
    svn: u32,
    policy: u64,
}

impl Unsigned {
    pub fn new(recipe: &Recipe<'_>) -> Result<Self> {
        let program = monitor::parse(recipe.monitor)?;
        let options = if recipe.allow_no_timer { launch::ALLOW_NO_TIMER } else { 0 }
            | if recipe.show_avx512 { launch::SHOW_AVX_512 } else { 0 };
        let firmware = launch::Firmware { options, ..firmware::describe(recipe.firmware)? };
        let hash: String =
            Sha256::digest(recipe.firmware).iter().map(|b| format!("{b:02x}")).collect();
        let mut description = firmware.as_bytes().to_vec();
        description.resize(INPUTS_OFFSET, 0);
        let inputs =
            format!("nsgx build inputs v1\nrustc={}\nfirmware-sha256={hash}\n", program.rustc);
        description.extend(inputs.bytes());

        let sizes = Sizes::DEFAULT.parameters()?;
        let mut directives = super::sizes::required_memory(&sizes);
        // QEMU holds a run of pages back until the next run starts, but adds a parameter at once.
        // So only parameters that come before all pages are measured in the file's order.
        directives.extend(parameter(0, launch::CPU_COUNT, IgvmDirectiveHeader::VpCount));
        directives.extend(parameter(1, launch::MEMORY_MAP, IgvmDirectiveHeader::MemoryMap));
        directives.extend([
            page(launch::FIRMWARE, IgvmPageDataType::NORMAL, &description),
            page(launch::SECRETS, IgvmPageDataType::SECRETS, &[]),
            page(launch::CPUID, IgvmPageDataType::CPUID_DATA, &[]),
            super::sizes::page(&sizes),
        ]);
        for (start, bytes) in
            program.segments.into_iter().chain([(firmware.code.start, recipe.firmware)])
        {
            let addresses = (start.0..).step_by(PAGE_SIZE).map(Gpa);
            let pages = addresses.zip(bytes.chunks(PAGE_SIZE));
            directives
                .extend(pages.map(|(address, data)| page(address, IgvmPageDataType::NORMAL, data)));
        }
        // Last, where every host measures it. In guest memory, it is the only one measured.
        let debug_swap = if recipe.debug_swap { features::DEBUG_SWAP } else { 0 };
        directives.push(first_vmsa(program.entry, MONITOR_FEATURES | debug_swap));
        Ok(Self { directives, svn: recipe.svn, policy: recipe.guest_policy })
    }

    /// What the ID key signs.
    pub fn id_block(&self) -> Result<IdBlock> {
        Ok(IdBlock {
            launch_digest: nsgx_attestation::launch_digest(&self.serialize(None)?)?,
            family_id: [0; 16],
            image_id: [0; 16],
            version: id_block::VERSION,
            guest_svn: self.svn,
            policy: self.policy,
        })
    }

    /// The file, with a signed ID block or without.
    pub fn finish(self, id_block: Option<IgvmDirectiveHeader>) -> Result<Vec<u8>> {
        self.serialize(id_block)
    }

    fn serialize(&self, id_block: Option<IgvmDirectiveHeader>) -> Result<Vec<u8>> {
        let platform = IgvmPlatformHeader::SupportedPlatform(IGVM_VHS_SUPPORTED_PLATFORM {
            compatibility_mask: SNP,
            highest_vtl: 0,
            platform_type: IgvmPlatformType::SEV_SNP,
            platform_version: 1,
            shared_gpa_boundary: 0,
        });
        let policy =
            IgvmInitializationHeader::GuestPolicy { policy: self.policy, compatibility_mask: SNP };
        serialize(
            vec![platform],
            vec![policy],
            self.directives.iter().cloned().chain(id_block).collect(),
        )
    }
}

pub(super) fn serialize(
    platforms: Vec<IgvmPlatformHeader>,
    initializations: Vec<IgvmInitializationHeader>,
    directives: Vec<IgvmDirectiveHeader>,
) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    IgvmFile::new(IgvmRevision::V1, platforms, initializations, directives)
        .and_then(|file| file.serialize(&mut bytes))
        .context("can't make an IGVM file of these parts")?;
    Ok(bytes)
}

/// One page. The PSP or the host fills those that are not normal.
pub(super) fn page(address: Gpa, data_type: IgvmPageDataType, bytes: &[u8]) -> IgvmDirectiveHeader {
    let mut data = bytes.to_vec();
    if data_type == IgvmPageDataType::NORMAL {
        data.resize(PAGE_SIZE, 0);
    }
    let flags = IgvmPageDataFlags::new();
    IgvmDirectiveHeader::PageData {
        gpa: address.0,
        compatibility_mask: SNP,
        flags,
        data_type,
        data,
    }
}

/// An unmeasured page that the host fills with one parameter.
fn parameter(
    index: u32,
    address: Gpa,
    kind: fn(IGVM_VHS_PARAMETER) -> IgvmDirectiveHeader,
) -> [IgvmDirectiveHeader; 3] {
    [
        IgvmDirectiveHeader::ParameterArea {
            number_of_bytes: PAGE,
            parameter_area_index: index,
            initial_data: Vec::new(),
        },
        kind(IGVM_VHS_PARAMETER { parameter_area_index: index, byte_offset: 0 }),
        IgvmDirectiveHeader::ParameterInsert(IGVM_VHS_PARAMETER_INSERT {
            gpa: address.0,
            compatibility_mask: SNP,
            parameter_area_index: index,
        }),
    ]
}

/// Flat 32-bit protected mode. With no IDT, an early exception stops the VM.
fn first_vmsa(entry: u64, sev_features: u64) -> IgvmDirectiveHeader {
    let data = Segment::new(0x10, 0xc93, u32::MAX);
    let vmsa = Vmsa {
        cs: Segment::new(0x08, 0xc9b, u32::MAX),
        ds: data,
        es: data,
        fs: data,
        gs: data,
        ss: data,
        idtr: Segment::default(),
        cr0: 0x31,
        // KVM always sets MCE.
        cr4: 0x40,
        rip: entry,
        ..Vmsa::after_reset(0, sev_features)
    };
    let (vmsa, _) =
        zerocopy::FromBytes::read_from_prefix(vmsa.as_bytes()).expect("a VMSA fits a page");
    IgvmDirectiveHeader::SnpVpContext {
        gpa: launch::VMSA.0,
        compatibility_mask: SNP,
        vp_index: 0,
        vmsa: Box::new(vmsa),
    }
}
