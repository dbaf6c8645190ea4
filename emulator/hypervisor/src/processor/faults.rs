//! Faults, and what follows a failed RMP check.

use core::ops::Range;

use nsgx_abi::snp::VC_NOT_VALIDATED;
use nsgx_abi::vector;
use nsgx_snp_model::counters::Counter;
use nsgx_snp_model::cpu::event::Fault;
use nsgx_snp_model::cpu::state::{CR4_MCE, State};
use nsgx_snp_model::nested::GuestAccess;
use nsgx_snp_model::rmp::{Access, Violation};

use crate::machine::Place;
use crate::qemu::control::exit;
use crate::vcpu::Vcpu;

const FLASH: Range<u64> = 0xff00_0000..1 << 32;

/// Ends an instruction that the hypervisor could not carry out.
pub fn raise(vcpu: &mut Vcpu, fault: Fault) {
    match fault {
        Fault::InvalidOpcode => vcpu.raise(vector::UD, None),
        Fault::GeneralProtection => vcpu.raise(vector::GP, Some(0)),
        Fault::Page { address, error_code } => {
            vcpu.state_mut().cr2 = address;
            vcpu.raise(vector::PF, Some(error_code));
        }
        Fault::Nested(access) => nested(vcpu, access),
        Fault::Raced => {}
    }
}

pub fn shut_down(vcpu: &Vcpu) -> ! {
    vcpu.stop(format_args!("shut its CPU down with a triple fault"))
}

/// APM volume 2, 8.2.18.
pub fn machine_check(vcpu: &mut Vcpu) {
    if vcpu.state().cr4 & CR4_MCE == 0 {
        vcpu.stop(format_args!("had a machine check with CR4.MCE clear, which shuts the CPU down"));
    }
    vcpu.raise(vector::MC, None);
}

/// The exit for a nested page fault.
pub fn nested_exit(vcpu: &mut Vcpu) {
    let [error_code, address] = vcpu.control().exit_info();
    nested(vcpu, GuestAccess::of_fault(error_code, address, vcpu.state().has_c_bit()));
}

fn nested(vcpu: &mut Vcpu, access: GuestAccess) {
    let (deed, gpa) = (access.touch.deed(), access.gpa);
    let Some(place) = vcpu.memory().locate(gpa) else {
        if access.counts_as_private() {
            vcpu.stop(format_args!(
                "{deed} guest-physical address {gpa:#x} as private, but there is no memory there"
            ));
        }
        return vcpu.raise_vc(exit::NESTED_FAULT);
    };
    if let Err(rule) = vcpu.memory().touch(vcpu.vmpl(), place, access) {
        violation(vcpu, deed, place, rule);
    }
}

/// Unless the VM ends, the instruction runs again or faults.
pub(super) fn violation(vcpu: &mut Vcpu, deed: &str, place: Place, rule: Violation) {
    // KVM converts a page that is touched in the wrong state, and OVMF gets its first GHCB so.
    // Where that would destroy a validated page, the emulator stops instead, but not in the
    // firmware's flash: newer OVMFs look there for their variables through a shared mapping.
    let memory = vcpu.memory();
    let is_flash = vcpu.vmpl() != 0 && FLASH.contains(&place.gpa);
    let is_validated = || memory.entry(place).check(0, true, Access::Read).is_ok();
    let outcome = match rule {
        Violation::NotValidated => return vcpu.raise_vc(VC_NOT_VALIDATED),
        Violation::Shared => memory.convert(place.start(), false, false),
        Violation::Private if is_flash || !is_validated() => {
            memory.convert(place.start(), false, true)
        }
        _ => Err(rule),
    };
    match outcome {
        Ok(()) => vcpu.count(Counter::PageState),
        Err(rule) => {
            vcpu.stop(format_args!("{deed} guest-physical address {:#x}: {rule}", place.gpa))
        }
    }
}
