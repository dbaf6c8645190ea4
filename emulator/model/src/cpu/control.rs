//! Writes to CR0, CR4 and EFER, which KVM traps and on which the nested root depends.

use nsgx_abi::snp::vmsa::{EFER_SVME, Vmsa};

use super::event::Fault;
use super::state::{CR0_ET, CR0_PE, CR0_PG, CR4_PAE, EFER_LMA, EFER_LME, State};

const CR0_NW: u64 = 1 << 29;
const CR0_CD: u64 = 1 << 30;
/// VME to UMIP, FSGSBASE, OSXSAVE, SMEP, SMAP and PKE.
const CR4_KNOWN: u64 = 0x75_0fff;
/// SCE, LME, LMA, NXE and SVME.
const EFER_KNOWN: u64 = 0x1d01;

fn require(condition: bool) -> Result<(), Fault> {
    if condition { Ok(()) } else { Err(Fault::GeneralProtection) }
}

pub fn write_cr0(state: &mut Vmsa, value: u64) -> Result<(), Fault> {
    let long = value & CR0_PG != 0 && state.efer & EFER_LME != 0;
    require(value >> 32 == 0)?;
    require(value & (CR0_PG | CR0_PE) != CR0_PG && value & (CR0_CD | CR0_NW) != CR0_NW)?;
    require(if long { state.cr4 & CR4_PAE != 0 } else { !state.is_64_bit() })?;
    state.cr0 = value | CR0_ET;
    state.efer = state.efer & !EFER_LMA | if long { EFER_LMA } else { 0 };
    Ok(())
}

/// Only the meter traps this. QEMU has no PCID, so no bit above an address has a meaning.
pub fn write_cr3(state: &mut Vmsa, value: u64) -> Result<(), Fault> {
    require(value >> 52 == 0)?;
    state.cr3 = value;
    Ok(())
}

pub fn write_cr4(state: &mut Vmsa, value: u64) -> Result<(), Fault> {
    require(value & !CR4_KNOWN == 0 && (value & CR4_PAE != 0 || !state.is_long_mode()))?;
    state.cr4 = value;
    Ok(())
}

/// The APIC's TPR for a value of CR8.
pub fn task_priority(value: u64) -> Result<u8, Fault> {
    require(value < 16).map(|()| (value as u8) << 4)
}

pub fn write_efer(state: &mut Vmsa, value: u64) -> Result<(), Fault> {
    let changes_mode = state.cr0 & CR0_PG != 0 && (value ^ state.efer) & EFER_LME != 0;
    require(value & !EFER_KNOWN == 0 && !changes_mode)?;
    state.efer = value & !EFER_LMA | state.efer & EFER_LMA | EFER_SVME;
    Ok(())
}
