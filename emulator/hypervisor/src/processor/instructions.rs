//! The instructions that the hypervisor carries out in the processor's place.

use nsgx_abi::snp::rmp::{FAIL_SIZEMISMATCH, WRITE};
use nsgx_abi::{LARGE_PAGE, PAGE, vector};
use nsgx_snp_model::counters::Counter;
use nsgx_snp_model::cpu::decode::{self, ControlWrite, Missing, Operand};
use nsgx_snp_model::cpu::event::{Escalation, Fault};
use nsgx_snp_model::cpu::msr::Outcome;
use nsgx_snp_model::cpu::state::{RFLAGS_TF, State};
use nsgx_snp_model::cpu::{control, xsave};
use nsgx_snp_model::cpuid;
use nsgx_snp_model::host::Quirks;
use nsgx_snp_model::rmp::{Completion, Rmp};

use super::faults;
use crate::machine::Place;
use crate::qemu::control::exit;
use crate::qemu::vectors::LiveVectors;
use crate::vcpu::Vcpu;

/// In EAX of CPUID's leaf 0xD.1.
const XSAVEC: u64 = 1 << 1;

/// QEMU knows none of these instructions. Any other #UD is the guest's own.
pub fn invalid_opcode(vcpu: &mut Vcpu) -> Result<(), Fault> {
    match decode::invalid_opcode(vcpu.state(), &vcpu.linear().code())? {
        Missing::Pvalidate => pvalidate(vcpu)?,
        Missing::Rmpadjust => rmpadjust(vcpu)?,
        Missing::Invlpgb => invlpgb(vcpu)?,
        Missing::Tlbsync => tlbsync(vcpu),
        Missing::Xsavec(Operand { address, length }) => {
            xsave::save(&vcpu.linear(), &LiveVectors, address, vcpu.state().rax)?;
            vcpu.skip(length);
        }
    }
    Ok(())
}

/// QEMU refuses a compacted XRSTOR. Any other #GP is the guest's own.
pub fn general_protection(vcpu: &mut Vcpu) -> Result<(), Fault> {
    let state = vcpu.state();
    let xrstor = match vcpu.control().event().meets_general_protection() {
        Escalation::Shutdown => faults::shut_down(vcpu),
        Escalation::DoubleFault => {
            vcpu.raise(vector::DF, Some(0));
            return Ok(());
        }
        Escalation::Benign => None,
        Escalation::FirstFault => decode::xrstor(state, &vcpu.linear().code())?,
    };
    match xrstor {
        Some(Operand { address, length }) => {
            xsave::restore(&vcpu.linear(), &mut LiveVectors, address, state.rax)?;
            vcpu.skip(length);
        }
        None => vcpu.raise(vector::GP, Some(vcpu.control().exit_info()[0] as u32)),
    }
    Ok(())
}

/// After an instruction that the hypervisor has carried out: whether the guest would go straight
/// on to this one. Carrying that out too spares an exit, and exits are most of a boot's time.
pub fn comes_next<const N: usize>(vcpu: &Vcpu, opcode: [u8; N]) -> bool {
    let state = vcpu.state();
    let is_interrupted = vcpu.control().event().is_pending() || state.rflags & RFLAGS_TF != 0;
    // In the same page, so that the fetch needs no new check of rights.
    let in_page = (16..PAGE - 16).contains(&(state.rip % PAGE));
    !is_interrupted && in_page && state.is_64_bit() && vcpu.linear().code().is(opcode) == Ok(true)
}

/// RDMSR or WRMSR. Says whether it wrote an MSR of the processor's.
pub fn msr(vcpu: &mut Vcpu) -> Result<bool, Fault> {
    let is_write = vcpu.control().exit_info()[0] != 0;
    match vcpu.access_msr(is_write)? {
        Outcome::Done => {}
        Outcome::Counted(counter) => vcpu.count(counter),
        Outcome::Intercepted => {
            vcpu.raise_vc(exit::MSR);
            return Ok(false);
        }
    }
    vcpu.skip(2);
    Ok(is_write)
}

/// The #VC handlers of OVMF and Linux give up on leaf 0xD.1 of a CPU without XSAVEC, which no
/// SNP processor is but QEMU's is. So that leaf alone is answered directly, except in an enclave.
pub fn cpuid(vcpu: &mut Vcpu) {
    let state = vcpu.state();
    if (state.rax as u32, state.rcx as u32) != (0xd, 1) || vcpu.vmpl() == 0 && state.cpl != 0 {
        return vcpu.raise_vc(exit::CPUID);
    }
    let values = cpuid::answer(&vcpu.machine().handoff().cpuid, vcpu.id(), 0xd, 1);
    let state = vcpu.state_mut();
    [state.rax, state.rbx, state.rcx, state.rdx] = values.map(u64::from);
    // Programs are offered the emulator's own XSAVEC.
    if state.cpl == 3 {
        state.rax |= XSAVEC;
    }
    vcpu.skip(2);
}

/// MOV to CR0, CR3, CR4 or CR8.
pub fn write_control_register(vcpu: &mut Vcpu) -> Result<(), Fault> {
    let found = decode::control_write(vcpu.state(), &vcpu.linear().code())?;
    let Some(ControlWrite { register, value, length }) = found else {
        vcpu.stop(format_args!(
            "wrote a control register, but not with MOV; the emulator needs that"
        ))
    };
    let (counter, result) = match register {
        0 => (Counter::WriteCr0, control::write_cr0(vcpu.state_mut(), value)),
        3 => (Counter::WriteCr3, control::write_cr3(vcpu.state_mut(), value)),
        4 => (Counter::WriteCr4, control::write_cr4(vcpu.state_mut(), value)),
        _ => {
            let set = |tpr| vcpu.with_apic(|apic| apic.set_tpr(tpr));
            (Counter::WriteCr8, control::task_priority(value).map(set))
        }
    };
    vcpu.count(counter);
    result.map(|()| vcpu.skip(length))
}

fn invlpgb(vcpu: &mut Vcpu) -> Result<(), Fault> {
    let (rax, quirks) = (vcpu.state().rax, vcpu.machine().handoff().quirks);
    vcpu.tlbs().invlpgb(rax, quirks)?;
    vcpu.skip(decode::INVLPGB.len());
    for _ in 0..2 {
        if comes_next(vcpu, decode::TLBSYNC) {
            tlbsync(vcpu);
        }
    }
    Ok(())
}

/// Whatever an INVLPGB asked for, every TLB is emptied.
fn tlbsync(vcpu: &mut Vcpu) {
    if vcpu.tlbs().tlbsync() {
        vcpu.count(Counter::TlbFlush);
        vcpu.memory().presence().shoot_down(u8::MAX);
    }
    vcpu.skip(decode::TLBSYNC.len());
}

/// The page at rAX.
fn page_operand(vcpu: &Vcpu, name: &str) -> Result<Place, Fault> {
    let address = vcpu.state().register(0);
    let to = vcpu.linear().translate(address).ok_or(Fault::Page { address, error_code: 0 })?;
    let why = match vcpu.memory().locate(to.gpa) {
        Some(place) if to.private => return Ok(place),
        Some(_) => "it is mapped without the C-bit",
        None => "there is no memory there",
    };
    vcpu.stop(format_args!("ran {name} on guest-physical address {:#x}, but {why}", to.gpa))
}

fn pvalidate(vcpu: &mut Vcpu) -> Result<(), Fault> {
    vcpu.count(Counter::Pvalidate);
    let (place, machine) = (page_operand(vcpu, "PVALIDATE")?, vcpu.machine());
    let (large, valid) = (vcpu.state().rcx & 1 != 0, vcpu.state().rdx & 1 != 0);
    let has_small_backing = machine.has(Quirks::SMALL_PAGES)
        || machine.has(Quirks::MIXED_PAGES) && place.gpa / LARGE_PAGE % 8 == 5;
    let change = |rmp: &mut Rmp<'_>| {
        if has_small_backing {
            rmp.split(place.page);
        }
        rmp.pvalidate(place.page, large, valid)
    };
    match vcpu.memory().change_rmp(place, large, change) {
        Ok(Completion { code, unchanged }) => {
            if code == FAIL_SIZEMISMATCH {
                vcpu.count(Counter::SizeMismatch);
            }
            vcpu.state_mut().set_result(code, Some(unchanged));
            vcpu.skip(decode::PVALIDATE.len());
        }
        Err(rule) => faults::violation(vcpu, "ran PVALIDATE on", place, rule),
    }
    Ok(())
}

fn rmpadjust(vcpu: &mut Vcpu) -> Result<(), Fault> {
    vcpu.count(Counter::Rmpadjust);
    let place = page_operand(vcpu, "RMPADJUST")?;
    let (large, attributes) = (vcpu.state().rcx & 1 != 0, vcpu.state().rdx);
    let (page, vmpl) = (place.page, vcpu.vmpl());
    let writers = |rmp: &Rmp<'_>| [1, 2, 3].map(|to| rmp.entry(page).permissions(to) & WRITE);
    let (result, revoked) = vcpu.memory().change_rmp(place, large, |rmp| {
        let before = writers(rmp);
        let result = rmp.rmpadjust(page, large, vmpl, attributes);
        // Only one VMPL's rights change.
        (result, writers(rmp) < before)
    });
    // With one vCPU there is no other TLB, and COCONUT-SVSM broadcasts nothing.
    if revoked && vmpl == 0 && vcpu.machine().handoff().cpus > 1 {
        vcpu.tlbs().incur(place.gpa);
    }
    match result {
        Ok(completion) => {
            vcpu.state_mut().set_result(completion.code, None);
            vcpu.skip(decode::RMPADJUST.len());
        }
        Err(rule) => faults::violation(vcpu, "ran RMPADJUST on", place, rule),
    }
    Ok(())
}
