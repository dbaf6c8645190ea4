//! The unmeasured part of an image: how much memory the monitor gets, and the CPUSVN to boot as.

use anyhow::{Context, Result, ensure};
use igvm::{IgvmDirectiveHeader, IgvmFile};
use igvm_defs::IgvmPageDataType;
use nsgx_abi::PAGE;
use nsgx_abi::launch::{self, BASE, MAX_CPUS, MAX_EPC_PAGES};
use nsgx_abi::sgx::CpuSvn;
use zerocopy::IntoBytes;

use super::layout::{self, SNP};

/// The most RAM that a PC's hole below 4 GiB pushes above it.
const HOLE: u64 = 2 << 30;
/// IGVM gives a range's size in 32 bits.
const MAX_RANGE: u32 = 2 << 30;

/// The VM that an image has room for, in bytes. None of it changes the launch digest or a key.
pub struct Sizes {
    pub cpus: u32,
    pub memory: u64,
    pub epc: u64,
    /// Raised to `epc` if it is less.
    pub epc_max: u64,
}

impl Sizes {
    /// For a host that launches the output of `nsgx image` as it is.
    pub(super) const DEFAULT: Self = Self { cpus: 32, memory: 64 << 30, epc: 64 << 20, epc_max: 0 };

    /// The size of the monitor's range, all of which it fills at boot.
    pub fn monitor_bytes(&self) -> Result<u64> {
        Ok(self.parameters()?.end().0 - BASE)
    }

    pub(super) fn parameters(&self) -> Result<launch::Sizes> {
        let Self { cpus, memory, epc, epc_max } = *self;
        ensure!(
            (1..=MAX_CPUS).contains(&cpus),
            "{cpus} vCPUs were asked for; the monitor takes 1 to {MAX_CPUS}"
        );
        let pages = |bytes: u64| {
            let pages =
                u32::try_from(bytes.div_ceil(PAGE)).ok().filter(|pages| *pages <= MAX_EPC_PAGES);
            pages.with_context(|| format!("the EPC can have at most {} GiB", MAX_EPC_PAGES >> 18))
        };
        let (boot, max) = (pages(epc)?, pages(epc.max(epc_max))?);
        ensure!(max != 0, "the EPC can't be empty; give it a size such as 64M");
        ensure!(
            memory <= BASE - HOLE,
            "the monitor takes at most {} GiB of RAM",
            (BASE - HOLE) >> 30
        );
        Ok(launch::Sizes::new(cpus, memory + HOLE, boot, max))
    }
}

/// Asks the host to back the monitor's range.
pub(super) fn required_memory(sizes: &launch::Sizes) -> Vec<IgvmDirectiveHeader> {
    let end = sizes.end().0;
    let range = |gpa: u64| IgvmDirectiveHeader::RequiredMemory {
        gpa,
        compatibility_mask: SNP,
        number_of_bytes: u32::try_from(end - gpa).map_or(MAX_RANGE, |size| size.min(MAX_RANGE)),
        vtl2_protectable: false,
    };
    (BASE..end).step_by(MAX_RANGE as usize).map(range).collect()
}

pub(super) fn page(sizes: &launch::Sizes) -> IgvmDirectiveHeader {
    let mut page = layout::page(launch::SIZES, IgvmPageDataType::NORMAL, sizes.as_bytes());
    if let IgvmDirectiveHeader::PageData { flags, .. } = &mut page {
        flags.set_unmeasured(true);
    }
    page
}

fn is_sizes_page(directive: &IgvmDirectiveHeader) -> bool {
    matches!(directive, IgvmDirectiveHeader::PageData { gpa, flags, .. }
        if *gpa == launch::SIZES.0 && flags.unmeasured())
}

pub fn is_ours(file: &IgvmFile) -> bool {
    file.directives().iter().any(is_sizes_page)
}

/// Fits an image to a VM, keeping its digest and signature. One that is not nsgx's stays as it is.
pub fn with_parameters(image: &[u8], sizes: &Sizes, cpu_svn: Option<CpuSvn>) -> Result<Vec<u8>> {
    let mut sizes = sizes.parameters()?;
    if let Some(cpu_svn) = cpu_svn {
        sizes = launch::Sizes { version: launch::Sizes::WITH_CPU_SVN, cpu_svn, ..sizes };
    }
    let file = nsgx_igvm::parse(image).context("cannot use the image")?;
    if !is_ours(&file) {
        ensure!(cpu_svn.is_none(), "--cpusvn needs an image that `nsgx image` made");
        return Ok(image.to_vec());
    }
    let mut directives = required_memory(&sizes);
    directives.extend(file.directives().iter().filter_map(|directive| match directive {
        IgvmDirectiveHeader::RequiredMemory { .. } => None,
        _ if is_sizes_page(directive) => Some(page(&sizes)),
        _ => Some(directive.clone()),
    }));
    layout::serialize(file.platforms().to_vec(), file.initializations().to_vec(), directives)
}
