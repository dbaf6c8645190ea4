//! MSRs: those that the processor keeps for an SNP guest, and those that the host emulates.

use nsgx_abi::snp::vmsa::{EFER_SVME, features};
use nsgx_abi::snp::{MSR_SEV_STATUS, ghcb};
use nsgx_snp_model::apic::{Apic, Refused};
use nsgx_snp_model::cpuid;
use nsgx_snp_model::host::Quirks;

use crate::clock::{MSR_SYSTEM_TIME, MSR_WALL_CLOCK};
use crate::counters::Counter;
use crate::eoi::MSR_EOI_FLAG;
use crate::events::vector;
use crate::hardware;
use crate::paging::{CR0_PG, EFER_LMA, EFER_LME};
use crate::physical::{Heap, Physical};
use crate::svm::{self, MSR_TSC_AUX, exit};
use crate::vcpu::Vcpu;

const TSC: u32 = 0x10;
const APIC_BASE: u32 = 0x1b;
const PREDICTION_COMMAND: u32 = 0x49;
const PATCH_LEVEL: u32 = 0x8b;
const MTRR_CAPABILITIES: u32 = 0xfe;
const PAT: u32 = 0x277;
const EFER: u32 = 0xc000_0080;
const HARDWARE_CONFIGURATION: u32 = 0xc001_0015;
const DECODE_CONFIGURATION: u32 = 0xc001_1029;
/// SCE, LME, LMA, NXE and SVME.
const EFER_KNOWN: u64 = 0x1d01;

/// The MTRRs, which are stored and have no effect.
#[derive(Clone, Copy, Default)]
pub struct HostMsrs([u64; 28]);

impl HostMsrs {
    fn slot(&mut self, msr: u32) -> Option<&mut u64> {
        let index = match msr {
            0x200..0x210 => msr - 0x200,
            0x268..0x270 => msr - 0x268 + 16,
            0x250 => 24,
            0x258 | 0x259 => msr - 0x258 + 25,
            0x2ff => 27,
            _ => return None,
        };
        Some(&mut self.0[index as usize])
    }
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

/// Intercepts every MSR but those that VMLOAD and VMSAVE switch.
pub fn intercept_map(heap: &Heap) -> Physical {
    let map = heap.zeroed::<u8>(0x2000);
    map.fill(0xff);
    for msr in (0x174..=0x176).chain(0xc000_0081..=0xc000_0084).chain(0xc000_0100..=0xc000_0102u32)
    {
        let index = (msr & 0x1fff) as usize + if msr >> 31 != 0 { 0x2000 } else { 0 };
        map[index / 4] &= !(3 << (index % 4 * 2));
    }
    Physical(map.as_ptr() as u64)
}

impl Vcpu {
    /// RDMSR or WRMSR.
    pub fn msr_instruction(&mut self) {
        let quirks = self.machine.handoff.quirks;
        let state = &mut self.vmcb.state;
        let plane = &mut self.planes[usize::from(self.vmpl)];
        let msr = state.rcx as u32;
        if self.vmcb.exit_info_1 == 0 {
            let value = match msr {
                ghcb::MSR => plane.ghcb_msr,
                MSR_SEV_STATUS if quirks.has(Quirks::REFLECT_VC) => {
                    (state.sev_features | features::REFLECT_VC) << 2 | 3
                }
                MSR_SEV_STATUS => state.sev_features << 2 | 3,
                EFER => state.efer,
                PAT => state.g_pat,
                _ => return self.raise_vc(exit::MSR),
            };
            (state.rax, state.rdx) = (value & 0xffff_ffff, value >> 32);
            return self.skip(2);
        }
        let value = state.rdx << 32 | state.rax & 0xffff_ffff;
        match msr {
            ghcb::MSR => plane.ghcb_msr = value,
            PAT => state.g_pat = value,
            EFER => {
                let changes_mode = state.cr0 & CR0_PG != 0 && (value ^ state.efer) & EFER_LME != 0;
                if value & !EFER_KNOWN != 0 || changes_mode {
                    return self.raise(vector::GP, Some(0));
                }
                state.efer = value & !EFER_LMA | state.efer & EFER_LMA | EFER_SVME;
                self.count(Counter::WriteEfer);
            }
            MSR_SEV_STATUS => return self.raise(vector::GP, Some(0)),
            // KVM passes it through if CPUID offers it. QEMU predicts no branch.
            PREDICTION_COMMAND
                if cpuid::answer(&self.machine.handoff.cpuid, 0, 0x8000_0008, 0)[1]
                    & cpuid::IBPB
                    != 0 =>
            {
                if value > 1 {
                    return self.raise(vector::GP, Some(0));
                }
                self.count(Counter::Ibpb);
            }
            _ => return self.raise_vc(exit::MSR),
        }
        self.skip(2);
    }

    pub fn host_read_msr(&mut self, msr: u32) -> Result<u64, Refused> {
        Ok(match msr {
            0x800..0x900 if self.with_apic(|apic| apic.is_x2apic()) => {
                self.read_apic(msr - 0x800)?
            }
            APIC_BASE => self.with_apic(|apic| Apic::base(apic)),
            TSC => hardware::tsc(),
            PATCH_LEVEL => 0x0a00_11db,
            // Write combining, the fixed ranges and 8 variable ones.
            MTRR_CAPABILITIES => 0x508,
            MSR_TSC_AUX => self.vmcb.state.tsc_aux.into(),
            // The TSC counts at the nominal frequency.
            HARDWARE_CONFIGURATION => 1 << 24,
            // LFENCE serialises.
            DECODE_CONFIGURATION => 1 << 1,
            _ if is_inert(msr) => 0,
            _ => *self.plane().msrs.slot(msr).ok_or(Refused)?,
        })
    }

    pub fn host_write_msr(&mut self, msr: u32, value: u64) -> Result<(), Refused> {
        match msr {
            0x800..0x900 if self.with_apic(|apic| apic.is_x2apic()) => {
                self.write_apic(msr - 0x800, value)?;
            }
            APIC_BASE => self.with_apic(|apic| apic.set_base(value))?,
            MSR_TSC_AUX => {
                self.vmcb.state.tsc_aux = value as u32;
                svm::write_msr(msr, value & 0xffff_ffff);
            }
            MSR_EOI_FLAG => self.write_eoi_flag(value)?,
            MSR_WALL_CLOCK => self.write_wall_clock(value)?,
            MSR_SYSTEM_TIME => self.write_system_time(value)?,
            PATCH_LEVEL | HARDWARE_CONFIGURATION | DECODE_CONFIGURATION => {}
            _ if is_inert(msr) => {}
            _ => *self.plane().msrs.slot(msr).ok_or(Refused)? = value,
        }
        Ok(())
    }
}
