//! What the `igvm` crate takes on trust: offsets that it subtracts, sizes that it adds or divides
//! by, and fields that it asserts. It checks all the rest itself.

use igvm_defs::{
    IGVM_FIXED_HEADER, IGVM_VHS_CORIM_DATA, IGVM_VHS_PAGE_DATA, IGVM_VHS_PAGE_TABLE_RELOCATION,
    IGVM_VHS_PARAMETER_AREA, IGVM_VHS_RELOCATABLE_REGION, IGVM_VHS_SUPPORTED_PLATFORM,
    IGVM_VHS_VARIABLE_HEADER, IGVM_VHS_VP_CONTEXT, IGVM_VHT_RANGE_DIRECTIVE, IGVM_VHT_RANGE_INIT,
    IGVM_VHT_RANGE_PLATFORM, IgvmPlatformType, IgvmVariableHeaderType as Type, VbsVpContextHeader,
    VbsVpContextRegister,
};
use zerocopy::FromBytes;

use crate::MAX_PARAMETER_BYTES;

type Result<T = ()> = std::result::Result<T, &'static str>;

const CUT_SHORT: &str = "a directive is cut short";
const OUTSIDE: &str = "a directive's data lies outside it";

struct Walk<'a> {
    file: &'a [u8],
    data_start: usize,
    /// The compatibility masks of Hyper-V's platforms.
    vbs_masks: u32,
    parameter_bytes: u64,
}

pub fn check(header: &IGVM_FIXED_HEADER, file: &[u8]) -> Result {
    let start = header.variable_header_offset as usize;
    let size = header.variable_header_size as usize;
    let headers = file.get(start..).and_then(|rest| rest.get(..size));
    let mut headers = headers.ok_or("its directives lie outside it")?;
    let mut walk = Walk { file, data_start: start + size, vbs_masks: 0, parameter_bytes: 0 };
    while !headers.is_empty() {
        let (IGVM_VHS_VARIABLE_HEADER { typ, length }, rest) = split(headers)?;
        let length = (length as usize).checked_next_multiple_of(8);
        let (body, rest) = length.and_then(|size| rest.split_at_checked(size)).ok_or(CUT_SHORT)?;
        walk.header(typ, body)?;
        headers = rest;
    }
    Ok(())
}

fn split<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8])> {
    T::read_from_prefix(bytes).map_err(|_| CUT_SHORT)
}

fn read<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    split(bytes).map(|(value, _)| value)
}

fn require(holds: bool, or: &'static str) -> Result {
    holds.then_some(()).ok_or(or)
}

fn region(start: u64, size: u64) -> Result {
    require(size != 0 && start.checked_add(size).is_some(), "a region is empty or has no end")
}

impl Walk<'_> {
    fn header(&mut self, kind: Type, body: &[u8]) -> Result {
        match kind {
            Type::IGVM_VHT_SUPPORTED_PLATFORM => {
                let platform: IGVM_VHS_SUPPORTED_PLATFORM = read(body)?;
                if platform.platform_type == IgvmPlatformType::VSM_ISOLATION {
                    self.vbs_masks |= platform.compatibility_mask;
                }
                Ok(())
            }
            Type::IGVM_VHT_RELOCATABLE_REGION => {
                let found: IGVM_VHS_RELOCATABLE_REGION = read(body)?;
                require(found.relocation_alignment != 0, "a region has an alignment of zero")?;
                region(found.relocation_region_gpa, found.relocation_region_size)
            }
            Type::IGVM_VHT_PAGE_TABLE_RELOCATION_REGION => {
                let found: IGVM_VHS_PAGE_TABLE_RELOCATION = read(body)?;
                region(found.gpa, found.size)
            }
            Type::IGVM_VHT_CORIM_DOCUMENT | Type::IGVM_VHT_CORIM_SIGNATURE => {
                self.optional_data(read::<IGVM_VHS_CORIM_DATA>(body)?.file_offset)
            }
            Type::IGVM_VHT_PAGE_DATA => {
                self.optional_data(read::<IGVM_VHS_PAGE_DATA>(body)?.file_offset)
            }
            Type::IGVM_VHT_PARAMETER_AREA => {
                let area: IGVM_VHS_PARAMETER_AREA = read(body)?;
                self.parameter_bytes = self.parameter_bytes.saturating_add(area.number_of_bytes);
                let fits = self.parameter_bytes <= MAX_PARAMETER_BYTES;
                require(fits, "its parameter areas are over 64 MiB")?;
                self.optional_data(area.file_offset)
            }
            Type::IGVM_VHT_VP_CONTEXT => self.context(&read(body)?),
            // The crate would print to stderr.
            _ => {
                let kinds =
                    [IGVM_VHT_RANGE_PLATFORM, IGVM_VHT_RANGE_INIT, IGVM_VHT_RANGE_DIRECTIVE];
                let is_known = kinds.iter().any(|range| range.contains(&kind.0));
                require(is_known, "a directive has an unknown type")
            }
        }
    }

    fn data(&self, offset: u32) -> Result<&[u8]> {
        let offset = offset as usize;
        self.file.get(offset..).filter(|_| offset >= self.data_start).ok_or(OUTSIDE)
    }

    fn optional_data(&self, offset: u32) -> Result {
        require(offset == 0 || self.data(offset).is_ok(), OUTSIDE)
    }

    fn context(&self, context: &IGVM_VHS_VP_CONTEXT) -> Result {
        let data = self.data(context.file_offset)?;
        if context.compatibility_mask & self.vbs_masks == 0 {
            return Ok(());
        }
        let (VbsVpContextHeader { register_count }, registers) = split(data)?;
        let registers = registers.chunks_exact(size_of::<VbsVpContextRegister>());
        // The first byte of each is its VTL.
        let mut levels = registers.take(register_count as usize).map(|register| register[0]);
        let first = levels.next();
        let is_plain = context.vp_index == 0 && levels.all(|level| Some(level) == first);
        require(is_plain, "its Hyper-V context is not for one VTL of the first vCPU")
    }
}
