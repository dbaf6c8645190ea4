//! The MSRs of the host's that act on nothing: they are constant, or only stored.

use crate::apic::Refused;

const PATCH_LEVEL: u32 = 0x8b;
const MTRR_CAPABILITIES: u32 = 0xfe;
const HARDWARE_CONFIGURATION: u32 = 0xc001_0015;
const DECODE_CONFIGURATION: u32 = 0xc001_1029;

#[derive(Clone, Copy, Default)]
pub struct PlainMsrs {
    mtrrs: [u64; 28],
}

impl PlainMsrs {
    pub fn read(&self, msr: u32) -> Result<u64, Refused> {
        Ok(match msr {
            PATCH_LEVEL => 0x0a00_11db,
            // Write combining, the fixed ranges and 8 variable ones.
            MTRR_CAPABILITIES => 0x508,
            // The TSC counts at the nominal frequency.
            HARDWARE_CONFIGURATION => 1 << 24,
            // LFENCE serialises.
            DECODE_CONFIGURATION => 1 << 1,
            _ if is_inert(msr) => 0,
            _ => self.mtrrs[mtrr_index(msr)?],
        })
    }

    pub fn write(&mut self, msr: u32, value: u64) -> Result<(), Refused> {
        match msr {
            PATCH_LEVEL | HARDWARE_CONFIGURATION | DECODE_CONFIGURATION => {}
            _ if is_inert(msr) => {}
            _ => self.mtrrs[mtrr_index(msr)?] = value,
        }
        Ok(())
    }
}

fn mtrr_index(msr: u32) -> Result<usize, Refused> {
    Ok(match msr {
        0x200..0x210 => msr - 0x200,
        0x268..0x270 => msr - 0x268 + 16,
        0x250 => 24,
        0x258 | 0x259 => msr - 0x258 + 25,
        0x2ff => 27,
        _ => return Err(Refused),
    } as usize)
}

/// MSRs that KVM lets a guest read as zero and write in vain: machine check, SYSCFG and other
/// configuration, and the performance counters.
fn is_inert(msr: u32) -> bool {
    matches!(
        msr,
        0x17 | 0x179..=0x17b
            | 0x1a0
            | 0x1d9
            | 0xc001_0000..=0xc001_0007
            | 0xc001_0010
            | 0xc001_001f
            | 0xc001_0055
            | 0xc001_0058
            | 0xc001_0112
            | 0xc001_0113
            | 0xc001_1022
            | 0xc001_102a
            | 0xc001_102c
    )
}
