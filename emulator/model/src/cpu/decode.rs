//! The instructions that QEMU lacks or that the emulator traps, and who may run them.

use nsgx_abi::snp::vmsa::Vmsa;

use super::code::Code;
use super::event::Fault;
use super::state::State;

pub const HLT: [u8; 1] = [0xf4];
pub const PAUSE: [u8; 2] = [0xf3, 0x90];
pub const VMMCALL: [u8; 3] = [0x0f, 0x01, 0xd9];
pub const VMGEXIT: [u8; 4] = [0xf3, 0x0f, 0x01, 0xd9];
pub const PVALIDATE: [u8; 4] = [0xf2, 0x0f, 0x01, 0xff];
pub const RMPADJUST: [u8; 4] = [0xf3, 0x0f, 0x01, 0xfe];
pub const INVLPGB: [u8; 3] = [0x0f, 0x01, 0xfe];
pub const TLBSYNC: [u8; 3] = [0x0f, 0x01, 0xff];

/// The second byte of each instruction, and the extension in its ModRM.
const XSAVEC: (u8, u8) = (0xc7, 4);
const XRSTOR: (u8, u8) = (0xae, 5);

/// An instruction with an operand in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    pub address: u64,
    /// Of the instruction.
    pub length: usize,
}

/// An instruction that is #UD to QEMU, but not to an SNP processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    Pvalidate,
    Rmpadjust,
    Invlpgb,
    Tlbsync,
    Xsavec(Operand),
}

/// After QEMU's #UD.
pub fn invalid_opcode(state: &Vmsa, code: &Code) -> Result<Missing, Fault> {
    let privileged = state.cpl == 0;
    let (instruction, allowed) = if code.is(PVALIDATE)? {
        (Missing::Pvalidate, privileged && state.vmpl == 0)
    } else if state.is_64_bit() && code.is(RMPADJUST)? {
        (Missing::Rmpadjust, privileged)
    } else if code.is(INVLPGB)? {
        (Missing::Invlpgb, privileged)
    } else if code.is(TLBSYNC)? {
        (Missing::Tlbsync, privileged)
    } else {
        (Missing::Xsavec(operand(state, code, XSAVEC)?.ok_or(Fault::InvalidOpcode)?), true)
    };
    if allowed { Ok(instruction) } else { Err(Fault::GeneralProtection) }
}

/// After QEMU's #GP.
pub fn xrstor(state: &Vmsa, code: &Code) -> Result<Option<Operand>, Fault> {
    operand(state, code, XRSTOR)
}

/// After an exit for VMMCALL, which is VMGEXIT with either REP prefix.
pub fn is_vmgexit(code: &Code) -> Result<bool, Fault> {
    Ok(code.is(VMGEXIT)? || code.is([0xf2, 0x0f, 0x01, 0xd9])?)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ControlWrite {
    pub register: u8,
    pub value: u64,
    pub length: usize,
}

/// After an exit for a write to a control register. Nothing, unless it is a MOV.
pub fn control_write(state: &Vmsa, code: &Code) -> Result<Option<ControlWrite>, Fault> {
    let (rex, at) = match code.byte(0)? {
        rex @ 0x40..=0x4f => (rex, 1),
        0x66 => (0, 1),
        // LOCK stands for REX.R, so that 32-bit code can name CR8.
        0xf0 => (4, 1),
        _ => (0, 0),
    };
    if code.byte(at)? != 0x0f || code.byte(at + 1)? != 0x22 {
        return Ok(None);
    }
    let operands = code.byte(at + 2)?;
    Ok(Some(ControlWrite {
        register: operands >> 3 & 7 | (rex & 4) << 1,
        value: state.register(operands & 7 | (rex & 1) << 3),
        length: at + 3,
    }))
}

/// Nothing, unless this is 64-bit ring 3, and the instruction has this second byte and this
/// extension in its ModRM, and no prefix but REX.
fn operand(
    state: &Vmsa,
    code: &Code,
    (opcode, extension): (u8, u8),
) -> Result<Option<Operand>, Fault> {
    if !state.is_64_bit() || state.cpl != 3 {
        return Ok(None);
    }
    let mut length = 0;
    let mut next = || {
        length += 1;
        code.byte(length - 1)
    };
    let (rex, escape) = match next()? {
        rex @ 0x40..=0x4f => (rex, next()?),
        escape => (0, escape),
    };
    if escape != 0x0f || next()? != opcode {
        return Ok(None);
    }
    let modrm = next()?;
    let (mode, has_sib) = (modrm >> 6, modrm & 7 == 4);
    if mode == 3 || modrm >> 3 & 7 != extension {
        return Ok(None);
    }
    let sib = if has_sib { next()? } else { 0 };
    let (base, index) = (if has_sib { sib } else { modrm } & 7, sib >> 3 & 7 | (rex & 2) << 2);
    let has_base = (mode, base) != (0, 5);
    let displacement = match mode {
        0 if has_base => 0,
        1 => next()?.cast_signed().into(),
        _ => i32::from_le_bytes([next()?, next()?, next()?, next()?]),
    };

    let start = match (has_base, has_sib) {
        (true, _) => state.register(base | (rex & 1) << 3),
        (false, true) => 0,
        (false, false) => state.rip.wrapping_add(length as u64),
    };
    let scaled = if has_sib && index != 4 { state.register(index) << (sib >> 6) } else { 0 };
    let address = start.wrapping_add(scaled).wrapping_add_signed(displacement.into());
    Ok(Some(Operand { address, length }))
}
