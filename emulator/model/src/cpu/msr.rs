//! The MSRs that the processor keeps for an SNP guest. Any other is a #VC, and then the host's.

use nsgx_abi::snp::cpuid::CpuidPage;
use nsgx_abi::snp::vmsa::{Vmsa, features};
use nsgx_abi::snp::{MSR_SEV_STATUS, ghcb};

use super::control;
use super::event::Fault;
use crate::counters::Counter;
use crate::cpuid;
use crate::host::Quirks;

const PREDICTION_COMMAND: u32 = 0x49;
const PAT: u32 = 0x277;
const EFER: u32 = 0xc000_0080;
/// In SEV_STATUS, below the features.
const SEV_AND_SEV_ES: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Counted(Counter),
    Intercepted,
}

/// RDMSR.
pub fn read(state: &mut Vmsa, ghcb_msr: u64, quirks: Quirks) -> Outcome {
    let value = match state.rcx as u32 {
        ghcb::MSR => ghcb_msr,
        MSR_SEV_STATUS => {
            let added = if quirks.has(Quirks::REFLECT_VC) { features::REFLECT_VC } else { 0 };
            (state.sev_features | added) << 2 | SEV_AND_SEV_ES
        }
        EFER => state.efer,
        PAT => state.g_pat,
        _ => return Outcome::Intercepted,
    };
    (state.rax, state.rdx) = (value & 0xffff_ffff, value >> 32);
    Outcome::Done
}

/// WRMSR.
pub fn write(state: &mut Vmsa, ghcb_msr: &mut u64, cpuid: &CpuidPage) -> Result<Outcome, Fault> {
    let value = state.rdx << 32 | state.rax & 0xffff_ffff;
    match state.rcx as u32 {
        ghcb::MSR => *ghcb_msr = value,
        PAT => state.g_pat = value,
        EFER => {
            control::write_efer(state, value)?;
            return Ok(Outcome::Counted(Counter::WriteEfer));
        }
        MSR_SEV_STATUS => return Err(Fault::GeneralProtection),
        // KVM passes it through if CPUID offers it. QEMU predicts no branch.
        PREDICTION_COMMAND if cpuid::answer(cpuid, 0, 0x8000_0008, 0)[1] & cpuid::IBPB != 0 => {
            return match value {
                0 | 1 => Ok(Outcome::Counted(Counter::Ibpb)),
                _ => Err(Fault::GeneralProtection),
            };
        }
        _ => return Ok(Outcome::Intercepted),
    }
    Ok(Outcome::Done)
}
