//! The loop that runs a vCPU, and sorts each exit into what an SNP processor would have done: carry
//! on, raise #VC, or exit to the host.

use nsgx_snp_model::cpu::decode;
use nsgx_snp_model::cpu::event::Fault;

use crate::host::Host;
use crate::meter::Meter;
use crate::processor::{faults, instructions};
use crate::qemu::control::exit;
use crate::vcpu::Vcpu;

pub fn run(mut vcpu: Vcpu, mut host: Host, meter: &Meter) -> ! {
    loop {
        host.run_once(&mut vcpu, meter);
        if let Err(fault) = handle_exit(&mut vcpu, &mut host, meter) {
            faults::raise(&mut vcpu, fault);
        }
    }
}

fn handle_exit(vcpu: &mut Vcpu, host: &mut Host, meter: &Meter) -> Result<(), Fault> {
    match vcpu.control().exit_code() {
        exit::VMMCALL => {
            if decode::is_vmgexit(&vcpu.linear().code())? {
                host.vmgexit(vcpu);
            } else if !meter.answer(vcpu) && !host.answer_hypercall(vcpu) {
                vcpu.raise_vc(exit::VMMCALL);
            }
        }
        exit::MSR => {
            if instructions::msr(vcpu)? && instructions::comes_next(vcpu, decode::VMGEXIT) {
                host.vmgexit(vcpu);
            }
        }
        exit::NESTED_FAULT => faults::nested_exit(vcpu),
        exit::INVALID_OPCODE => instructions::invalid_opcode(vcpu)?,
        exit::GENERAL_PROTECTION => instructions::general_protection(vcpu)?,
        exit::INTERRUPT => host.interrupt(vcpu),
        exit::HLT => host.halt(vcpu),
        // These two, and writes to CR3, exit only for the meter.
        exit::PAUSE => {
            vcpu.skip(decode::PAUSE.len());
            vcpu.machine().relax(vcpu.id());
        }
        exit::PAGE_FAULT => {
            let [error_code, address] = vcpu.control().exit_info();
            return Err(Fault::Page { address, error_code: error_code as u32 });
        }
        exit::WRITE_CR0 | exit::WRITE_CR3 | exit::WRITE_CR4 | exit::WRITE_CR8 => {
            instructions::write_control_register(vcpu)?;
        }
        exit::CPUID => instructions::cpuid(vcpu),
        exit::SHUTDOWN => faults::shut_down(vcpu),
        exit::INVALID => vcpu.stop(format_args!("has register state that VMRUN refuses")),
        code => vcpu.raise_vc(code),
    }
    Ok(())
}
