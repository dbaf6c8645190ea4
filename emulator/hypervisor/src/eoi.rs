//! KVM's paravirtual end of interrupt (Linux's Documentation/virt/kvm/x86/msr.rst). While the host
//! has a flag in shared memory set, the guest ends an interrupt by clearing it, and takes no #VC.

use nsgx_snp_model::apic::{Refused, register};

use crate::physical::Physical;
use crate::vcpu::Vcpu;

pub const MSR_EOI_FLAG: u32 = 0x4b56_4d04;
const ENABLED: u64 = 1;
const RESERVED: u64 = 2;

impl Vcpu {
    pub fn write_eoi_flag(&mut self, value: u64) -> Result<(), Refused> {
        if value & RESERVED != 0 {
            return Err(Refused);
        }
        self.plane().eoi_flag = (value & ENABLED != 0).then_some(value & !ENABLED);
        Ok(())
    }

    /// Before an entry: sets the flag, if nothing waits for the next end of an interrupt.
    pub fn offer_quiet_eoi(&mut self, offered: Option<u8>) -> Option<Physical> {
        let gpa = self.plane().eoi_flag?;
        self.with_apic(|apic| apic.can_end_unseen(offered)).then_some(())?;
        self.machine.memory.locate_shared(gpa).inspect(|flag| flag.write(1_u8))
    }

    /// After the exit, once the offered interrupt is settled.
    pub fn settle_quiet_eoi(&mut self, flag: Physical) {
        if flag.read::<u8>() & 1 == 0 {
            self.write_apic(register::EOI, 0).expect("an APIC takes an EOI of zero");
        }
        flag.write(0_u8);
    }
}
