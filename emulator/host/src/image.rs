//! Loads an IGVM file as QEMU would, each page through the PSP.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use igvm::IgvmDirectiveHeader as Directive;
use igvm_defs::{
    IGVM_VHS_MEMORY_MAP_ENTRY, IGVM_VHS_PARAMETER, IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY,
    IGVM_VHS_SNP_ID_BLOCK_SIGNATURE, IgvmEnvironmentInfo, IgvmPageDataFlags, IgvmPageDataType,
    MemoryMapEntryType,
};
use nsgx_abi::snp::id_block::{IdAuth, IdBlock, PublicKey};
use nsgx_abi::snp::report::Signature;
use nsgx_abi::snp::vmsa::{LAUNCH_ADDRESS, Vmsa};
use nsgx_abi::{LARGE_PAGE, PAGE, PAGE_SIZE};
use nsgx_psp::{Chip, Guest, Identity, Launch, PageType};
use nsgx_snp_model::handoff::LaunchPage;
use zerocopy::{FromZeros, IntoBytes};

use crate::{Error, Result};

/// QEMU's policy for an image that states none.
const DEFAULT_POLICY: u64 = 0x3_0000;

/// An image that the PSP has accepted.
pub struct Loaded {
    pub pages: Vec<LaunchPage>,
    /// The addresses at which it needs memory.
    pub memory: Vec<Range<u64>>,
    pub vmsa: Vmsa,
    pub guest: Guest,
}

struct Loader<'a> {
    cpus: u32,
    ram: &'a [Range<u64>],
    policy: u64,
    /// The SEV features that the host adds to the image's.
    features: u64,
    launch: Launch,
    pages: Vec<LaunchPage>,
    addresses: HashSet<u64>,
    memory: Vec<Range<u64>>,
    areas: HashMap<u32, Vec<u8>>,
    vmsa: Option<Vmsa>,
    identity: Option<Identity>,
}

fn invalid(what: impl std::fmt::Display) -> Error {
    Error::new(format!("the image can't be loaded: {what}"))
}

fn refused(why: nsgx_psp::LaunchError) -> Error {
    Error::new(format!("the PSP refuses the image: {why}"))
}

pub fn load(
    image: &[u8],
    chip: Chip,
    cpus: u32,
    ram: &[Range<u64>],
    host_data: [u8; 32],
    features: u64,
) -> Result<Loaded> {
    let file = nsgx_igvm::parse(image).map_err(invalid)?;
    let policy = nsgx_igvm::guest_policy(&file).unwrap_or(DEFAULT_POLICY);
    let mut entropy = [0; 32];
    getrandom::fill(&mut entropy)
        .map_err(|error| Error::new(format!("the system gives no random numbers: {error}")))?;
    let mut loader = Loader {
        cpus,
        ram,
        policy,
        features,
        launch: Launch::start(chip, policy, &entropy).map_err(refused)?,
        pages: Vec::new(),
        addresses: HashSet::new(),
        memory: Vec::new(),
        areas: HashMap::new(),
        vmsa: None,
        identity: None,
    };
    in_qemu_order(file.directives()).into_iter().try_for_each(|found| loader.apply(found))?;
    let Loader { launch, pages, memory, vmsa, identity, .. } = loader;
    let vmsa = vmsa.ok_or_else(|| invalid("it has no SEV-SNP VP context to start from"))?;
    let guest = launch.finish(identity.as_ref(), host_data).map_err(refused)?;
    Ok(Loaded { pages, memory, vmsa, guest })
}

/// QEMU gathers adjacent pages of one kind, and adds them only when another page or the VMSA comes.
/// Parameters that lie between in the file overtake them, which changes the digest.
fn in_qemu_order(directives: &[Directive]) -> Vec<&Directive> {
    let continues = |before: &Directive, next: &Directive| {
        let traits = |directive: &Directive| match directive {
            Directive::PageData { gpa, flags, data_type, data, .. } => {
                Some((*gpa, (*flags, *data_type, data.is_empty())))
            }
            _ => None,
        };
        traits(before).zip(traits(next)).is_some_and(|((gpa, kind), next)| {
            let size = if kind.0.is_2mb_page() { LARGE_PAGE } else { PAGE };
            (gpa.wrapping_add(size), kind) == next
        })
    };
    let (mut order, mut held) = (Vec::new(), &directives[..0]);
    for run in directives.chunk_by(continues) {
        match run[0] {
            Directive::PageData { .. } => order.extend(std::mem::replace(&mut held, run)),
            Directive::SnpVpContext { .. } => {
                order.extend(std::mem::take(&mut held).iter().chain(run))
            }
            _ => order.extend(run),
        }
    }
    order.extend(held);
    order
}

impl Loader<'_> {
    fn apply(&mut self, directive: &Directive) -> Result<()> {
        match directive {
            Directive::PageData { gpa, flags, data_type, data, .. } => {
                let size = if flags.is_2mb_page() { LARGE_PAGE } else { PAGE };
                self.add_pages(*gpa, size, page_type(*flags, *data_type)?, data)?;
            }
            Directive::RequiredMemory { gpa, number_of_bytes, .. } => {
                self.require(*gpa, (*number_of_bytes).into())?;
            }
            Directive::ParameterArea { number_of_bytes, parameter_area_index, initial_data } => {
                let mut area = initial_data.clone();
                area.resize(usize::try_from(*number_of_bytes).map_err(invalid)?, 0);
                self.areas.insert(*parameter_area_index, area);
            }
            Directive::VpCount(at) => self.set(at, "vCPU count", &self.cpus.to_le_bytes())?,
            Directive::MemoryMap(at) => self.set(at, "memory map", self.memory_map().as_bytes())?,
            Directive::Madt(at) => self.set(at, "MADT", &madt(self.cpus))?,
            Directive::EnvironmentInfo(at) => {
                let info = IgvmEnvironmentInfo::new().with_memory_is_shared(true);
                self.set(at, "environment", info.as_bytes())?;
            }
            Directive::ParameterInsert(insert) => {
                let area = self.areas.remove(&insert.parameter_area_index);
                let area = area.ok_or_else(|| invalid("it inserts an unknown parameter area"))?;
                self.add_pages(insert.gpa, area.len() as u64, Some(PageType::Unmeasured), &area)?;
            }
            Directive::SnpVpContext { gpa, vp_index, vmsa, .. } => {
                if *vp_index != 0 || gpa.is_multiple_of(LARGE_PAGE) || self.vmsa.is_some() {
                    return Err(invalid(format_args!(
                        "it has a VMSA for vCPU {vp_index} at {gpa:#x}, \
                         but KVM takes only one, for vCPU 0 and not at a multiple of 2 MiB"
                    )));
                }
                let mut vmsa: Vmsa = zerocopy::transmute!(padded(vmsa.as_bytes()));
                vmsa.sev_features |= self.features;
                let mut page = zerocopy::transmute!(vmsa);
                match *gpa {
                    LAUNCH_ADDRESS => self.launch.update(*gpa, PageType::Vmsa, &mut page),
                    _ => self.add_pages(*gpa, PAGE, Some(PageType::Vmsa), &page)?,
                }
                self.vmsa = Some(zerocopy::transmute!(page));
            }
            Directive::SnpIdBlock { .. } => self.identity = identity(directive, self.policy),
            // These keep their initial data.
            Directive::CommandLine(_) | Directive::DeviceTree(_) => {}
            other => {
                let name = format!("{other:?}");
                let name = name.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
                return Err(invalid(format_args!("QEMU does not know its {name} directive")));
            }
        }
        Ok(())
    }

    fn require(&mut self, gpa: u64, size: u64) -> Result<()> {
        let end = gpa.checked_add(size).filter(|&end| end <= LAUNCH_ADDRESS - LARGE_PAGE);
        let end = end.ok_or_else(|| invalid(format_args!("{gpa:#x} is beyond 48 address bits")))?;
        self.memory.push(gpa..end);
        Ok(())
    }

    /// Adds pages of a type, or shared ones.
    fn add_pages(
        &mut self,
        start: u64,
        size: u64,
        kind: Option<PageType>,
        data: &[u8],
    ) -> Result<()> {
        self.require(start, size)?;
        let mut chunks = data.chunks(PAGE_SIZE);
        for gpa in (start..start + size).step_by(PAGE_SIZE) {
            if !gpa.is_multiple_of(PAGE) || !self.addresses.insert(gpa) {
                return Err(invalid(format_args!(
                    "its page at {gpa:#x} is misaligned or repeated"
                )));
            }
            let mut data = padded(chunks.next().unwrap_or_default());
            if let Some(kind) = kind {
                self.launch.update(gpa, kind, &mut data);
            }
            let kind = match kind {
                None => LaunchPage::SHARED,
                Some(PageType::Cpuid) => LaunchPage::CPUID,
                Some(PageType::Vmsa) => LaunchPage::VMSA,
                Some(_) => LaunchPage::PRIVATE,
            };
            self.pages.push(LaunchPage { gpa, kind, data });
        }
        Ok(())
    }

    fn set(&mut self, at: &IGVM_VHS_PARAMETER, name: &str, value: &[u8]) -> Result<()> {
        let area = self.areas.get_mut(&at.parameter_area_index);
        let room =
            area.and_then(|area| area.get_mut(at.byte_offset as usize..)?.get_mut(..value.len()));
        room.ok_or_else(|| invalid(format_args!("its parameter area has no room for the {name}")))?
            .copy_from_slice(value);
        Ok(())
    }

    /// The guest's RAM. As on a real host, RequiredMemory outside it is not listed.
    fn memory_map(&self) -> Vec<IGVM_VHS_MEMORY_MAP_ENTRY> {
        let entry = |range: &Range<u64>| IGVM_VHS_MEMORY_MAP_ENTRY {
            starting_gpa_page_number: range.start / PAGE,
            number_of_pages: (range.end - range.start) / PAGE,
            entry_type: MemoryMapEntryType::MEMORY,
            flags: 0,
            reserved: 0,
        };
        self.ram.iter().map(entry).collect()
    }
}

/// ACPI's table of interrupt controllers, with only the processors' own. SVSMs find vCPUs by it.
fn madt(cpus: u32) -> Vec<u8> {
    const HEADER_SIZE: u32 = 44;
    const APIC_ADDRESS: u32 = 0xfee0_0000;
    let size = HEADER_SIZE + 8 * cpus;
    let mut table = [b"APIC", size.as_bytes(), b"\x03\0NSGX  EMULATOR"].concat();
    table.resize(36, 0);
    table.extend([APIC_ADDRESS, 0].as_bytes());
    // A local APIC: its processor's number, its id, and that it is enabled.
    table.extend((0..=u8::MAX).take(cpus as usize).flat_map(|id| [0, 8, id, id, 1, 0, 0, 0]));
    table[9] = table.iter().fold(0, |checksum: u8, byte| checksum.wrapping_sub(*byte));
    table
}

fn padded(data: &[u8]) -> [u8; PAGE_SIZE] {
    let mut page = [0; PAGE_SIZE];
    page[..data.len()].copy_from_slice(data);
    page
}

fn page_type(flags: IgvmPageDataFlags, data_type: IgvmPageDataType) -> Result<Option<PageType>> {
    Ok(Some(match data_type {
        _ if flags.shared() => return Ok(None),
        IgvmPageDataType::NORMAL if flags.unmeasured() => PageType::Unmeasured,
        IgvmPageDataType::NORMAL => PageType::Normal,
        IgvmPageDataType::SECRETS => PageType::Secrets,
        IgvmPageDataType::CPUID_DATA | IgvmPageDataType::CPUID_XF => PageType::Cpuid,
        other => return Err(invalid(format_args!("it has a page of unknown type {}", other.0))),
    }))
}

/// An ID block directive in the PSP's layout. The signed policy is the image's.
fn identity(directive: &Directive, policy: u64) -> Option<Identity> {
    let Directive::SnpIdBlock {
        author_key_enabled,
        ld,
        family_id,
        image_id,
        version,
        guest_svn,
        id_key_algorithm,
        author_key_algorithm,
        id_key_signature,
        id_public_key,
        author_key_signature,
        author_public_key,
        ..
    } = directive
    else {
        return None;
    };
    let signature = |from: &IGVM_VHS_SNP_ID_BLOCK_SIGNATURE| Signature {
        r: from.r_comp,
        s: from.s_comp,
        ..Signature::new_zeroed()
    };
    let key = |from: &IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY| PublicKey {
        curve: from.curve,
        x: from.qx,
        y: from.qy,
        ..PublicKey::new_zeroed()
    };
    Some(Identity {
        block: IdBlock {
            launch_digest: *ld,
            family_id: *family_id,
            image_id: *image_id,
            version: *version,
            guest_svn: *guest_svn,
            policy,
        },
        auth: IdAuth {
            id_key_algorithm: *id_key_algorithm,
            author_key_algorithm: *author_key_algorithm,
            id_block_signature: signature(id_key_signature),
            id_key: key(id_public_key),
            id_key_signature: signature(author_key_signature),
            author_key: key(author_public_key),
            ..IdAuth::new_zeroed()
        },
        author_key_enabled: *author_key_enabled != 0,
    })
}
