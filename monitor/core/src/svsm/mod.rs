//! The SVSM calling convention (SVSM specification, chapter 5).

mod core_protocol;
mod sgx_protocol;

use alloc::vec::Vec;
use core::mem::offset_of;

use nsgx_abi::address::Gpa;
use nsgx_abi::call::{self, Thread};
use nsgx_abi::snp::svsm::{CORE_PROTOCOL, result};
use nsgx_abi::snp::vmsa::{EFER_SVME, EXIT_VMGEXIT, Vmsa, features};
use nsgx_sgx::NotGuestMemory;

use crate::memory::Refusal;
use crate::sync::{Lock, lock};
use crate::{Hardware, Monitor};

/// The SEV features of every VMSA of the guest's.
pub const GUEST_FEATURES: u64 = features::SNP;

/// Where a CPU's calls come from. Both pages are checked at each use, as they may change hands.
#[derive(Clone, Copy)]
pub struct Vcpu {
    pub vmsa: Gpa,
    pub calling_area: Gpa,
}

/// The guest's vCPU on each CPU. No other lock is taken while one of these is held.
pub struct Vcpus<H: Hardware>(Vec<Lock<H, Option<Vcpu>>>);

impl<H: Hardware> Vcpus<H> {
    pub fn new(cpus: u32, boot: Vcpu) -> Self {
        Self((0..cpus).map(|cpu| lock((cpu == 0).then_some(boot))).collect())
    }

    #[expect(clippy::indexing_slicing, reason = "there is one for each CPU")]
    fn of(&self, cpu: &H) -> &Lock<H, Option<Vcpu>> {
        &self.0[cpu.number() as usize]
    }
}

/// A call's arguments. RCX is also its result.
struct Arguments {
    rcx: u64,
    rdx: u64,
    r8: u64,
}

/// An SVSM result code other than success.
struct Failure(u32);

impl From<NotGuestMemory> for Failure {
    fn from(NotGuestMemory: NotGuestMemory) -> Self {
        Self(result::INVALID_ADDRESS)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self(match refusal {
            Refusal::Address => result::INVALID_ADDRESS,
            Refusal::Unchanged => result::UNCHANGED,
            Refusal::Contents => result::INVALID_PARAMETER,
            Refusal::Instruction(code) => result::INSTRUCTION_FAILED | code,
        })
    }
}

/// Refuses a call's parameters unless `condition` holds.
fn require(condition: bool) -> Result<(), Failure> {
    if condition { Ok(()) } else { Err(Failure(result::INVALID_PARAMETER)) }
}

fn aligned(address: u64, alignment: u64) -> Result<Gpa, Failure> {
    require(address.is_multiple_of(alignment)).map(|()| Gpa(address))
}

impl<H: Hardware> Monitor<H> {
    /// Carries out the call that this CPU's vCPU has pending, if any: the host may enter VMPL0 when
    /// there is none. Returns whether the CPU has a vCPU.
    ///
    /// `thread` is scratch space, so that no entry pays for clearing it.
    #[inline(always)]
    pub fn serve(&self, cpu: &H, thread: &mut Thread) -> bool {
        let vcpu = *self.vcpus.of(cpu).lock();
        // A guest that has given away its VMSA gets no answer.
        vcpu.map(|vcpu| self.answer(cpu, vcpu, thread)).is_some()
    }

    #[inline(always)]
    fn answer(&self, cpu: &H, vcpu: Vcpu, thread: &mut Thread) -> Result<(), NotGuestMemory> {
        const EFER: usize = offset_of!(Vmsa, efer);
        let memory = &self.memory;
        let request = memory.with_vmsa(cpu, vcpu.vmsa, |vmsa| {
            // While SVME is clear the host can't run the vCPU, so all that is read is of one call.
            let efer = vmsa.load(EFER)?;
            vmsa.store(EFER, efer & !EFER_SVME)?;
            let pending = memory.with_page(vcpu.calling_area, |area| cpu.load(area, 0));
            if !pending.is_ok_and(|word| word & 0xff == 1)
                || vmsa.load(offset_of!(Vmsa, guest_exit_code))? != EXIT_VMGEXIT
            {
                return vmsa.store(EFER, efer | EFER_SVME).map(|()| None);
            }
            let arguments = Arguments {
                rcx: vmsa.load(offset_of!(Vmsa, rcx))?,
                rdx: vmsa.load(offset_of!(Vmsa, rdx))?,
                r8: vmsa.load(offset_of!(Vmsa, r8))?,
            };
            Ok(Some((efer, vmsa.load(offset_of!(Vmsa, rax))?, arguments)))
        })?;
        let Some((efer, rax, mut arguments)) = request else { return Ok(()) };
        let [number, protocol]: [u32; 2] = zerocopy::transmute!(rax);

        let outcome = match protocol {
            CORE_PROTOCOL => core_protocol::call(self, cpu, number, &mut arguments),
            call::PROTOCOL if self.offers_sgx => {
                sgx_protocol::call(self, cpu, number, &mut arguments, thread)
            }
            _ => Err(Failure(result::UNSUPPORTED_PROTOCOL)),
        };
        let code = outcome.map_or_else(|Failure(code)| code, |()| result::SUCCESS);

        // The call may have invalidated its own calling area; the vCPU runs again all the same.
        let _ = memory.with_page(vcpu.calling_area, |area| cpu.write(area, 0, &[0]));
        memory.with_vmsa(cpu, vcpu.vmsa, |vmsa| {
            vmsa.store(offset_of!(Vmsa, rax), code.into())?;
            vmsa.store(offset_of!(Vmsa, rcx), arguments.rcx)?;
            vmsa.store(EFER, efer | EFER_SVME)
        })
    }
}
