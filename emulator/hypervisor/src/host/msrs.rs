//! The MSRs that the host emulates, which a guest reaches through the GHCB.

use nsgx_abi::PAGE;
use nsgx_snp_model::VMPLS;
use nsgx_snp_model::apic::Refused;
use nsgx_snp_model::kvm::msrs::PlainMsrs;
use nsgx_snp_model::kvm::time;

use super::interrupts::Interrupts;
use crate::qemu::hardware;
use crate::qemu::physical::Physical;
use crate::qemu::svm::MSR_TSC_AUX;
use crate::vcpu::Vcpu;

const TSC: u32 = 0x10;
const APIC_BASE: u32 = 0x1b;
const X2APIC: u32 = 0x800;
const X2APIC_END: u32 = 0x900;
const WALL_CLOCK: u32 = 0x4b56_4d00;
const SYSTEM_TIME: u32 = 0x4b56_4d01;
const EOI_FLAG: u32 = 0x4b56_4d04;

/// One vCPU's.
#[derive(Default)]
pub struct Msrs([PlainMsrs; VMPLS]);

impl Msrs {
    pub fn read(&self, vcpu: &Vcpu, interrupts: &Interrupts, msr: u32) -> Result<u64, Refused> {
        match msr {
            X2APIC..X2APIC_END if vcpu.with_apic(|apic| apic.is_x2apic()) => {
                interrupts.read_apic(vcpu, msr - X2APIC)
            }
            APIC_BASE => Ok(vcpu.with_apic(|apic| apic.base())),
            TSC => Ok(hardware::tsc()),
            MSR_TSC_AUX => Ok(vcpu.state().tsc_aux.into()),
            _ => self.0[usize::from(vcpu.vmpl())].read(msr),
        }
    }

    pub fn write(
        &mut self,
        vcpu: &mut Vcpu,
        interrupts: &mut Interrupts,
        msr: u32,
        value: u64,
    ) -> Result<(), Refused> {
        let machine = vcpu.machine();
        match msr {
            X2APIC..X2APIC_END if vcpu.with_apic(|apic| apic.is_x2apic()) => {
                interrupts.write_apic(vcpu, msr - X2APIC, value)?;
            }
            APIC_BASE => vcpu.with_apic(|apic| apic.set_base(value))?,
            MSR_TSC_AUX => {
                vcpu.state_mut().tsc_aux = value as u32;
                hardware::write_msr(msr, value & 0xffff_ffff);
            }
            EOI_FLAG => interrupts.write_eoi_msr(vcpu.vmpl(), value)?,
            WALL_CLOCK => {
                let clock = time::wall_clock(machine.handoff().start_time);
                clock_place(vcpu, value)?.write_bytes(&clock);
            }
            SYSTEM_TIME if value & 1 == 0 => {}
            // Time is a fixed function of the TSC, so the structure is written only once.
            SYSTEM_TIME => {
                let clock = time::system_time(machine.clock().scale());
                clock_place(vcpu, value - 1)?.write_bytes(&clock);
            }
            _ => self.0[usize::from(vcpu.vmpl())].write(msr, value)?,
        }
        Ok(())
    }
}

fn clock_place(vcpu: &Vcpu, gpa: u64) -> Result<Physical, Refused> {
    vcpu.memory().locate_shared(gpa).filter(|_| gpa % PAGE + 32 <= PAGE).ok_or(Refused)
}
