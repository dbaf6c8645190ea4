//! The delivery of #VC (APM volume 2, 8.7 and 8.9), since QEMU would push no error code for it.
//! Where a processor would fault again, this gives up.

use core::fmt;

use nsgx_abi::snp::vmsa::{Segment, Vmsa};
use nsgx_abi::vector;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::linear::{Linear, Memory, Unwritable};
use super::state::{CR0_PE, RFLAGS_IF, State};

/// TF, NT, RF and VM.
const CLEARED_FLAGS: u64 = 1 << 8 | 1 << 14 | 1 << 16 | 1 << 17;
const CONFORMING: u16 = 1 << 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undeliverable {
    RealMode,
    Gate,
    Selector,
    Privilege,
    Tss,
    Stack(Unwritable),
}

impl fmt::Display for Undeliverable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RealMode => "it is in real mode",
            Self::Gate => "its IDT has no interrupt or trap gate for vector 29",
            Self::Selector => "the gate's selector names no code segment in the GDT",
            Self::Privilege => "the emulator changes privilege only inwards, and only in long mode",
            Self::Tss => "its TSS can't be read",
            Self::Stack(Unwritable::NotMapped) => "its stack is not mapped and writable",
            Self::Stack(Unwritable::Rmp(gpa, rule)) => {
                return write!(f, "its stack is at guest-physical address {gpa:#x}: {rule}");
            }
        })
    }
}

/// Where the guest's tables send a #VC.
pub struct Handler {
    cs: Segment,
    cpl: u8,
    rip: u64,
    is_trap_gate: bool,
    /// Where the TSS has its stack, unless it keeps the current one.
    stack_offset: Option<u64>,
}

impl Handler {
    pub fn find(state: &Vmsa, memory: &impl Memory) -> Result<Self, Undeliverable> {
        if state.cr0 & CR0_PE == 0 {
            return Err(Undeliverable::RealMode);
        }
        let linear = Linear::new(state, memory);
        let (long, index) = (state.is_long_mode(), u64::from(vector::VC));
        let gate = match long {
            true => read_table::<[u64; 2]>(&linear, state.idtr, index * 16),
            false => read_table(&linear, state.idtr, index * 8).map(|low| [low, 0]),
        };
        let [low, high] =
            gate.filter(|[low, _]| low >> 40 & 0x9e == 0x8e).ok_or(Undeliverable::Gate)?;
        let selector = (low >> 16) as u16 & !3;
        let mut cs = read_table(&linear, state.gdtr, selector.into())
            .map(|descriptor| segment(selector, descriptor))
            .filter(|cs| selector & 4 == 0 && cs.attributes & 0x98 == 0x98)
            .ok_or(Undeliverable::Selector)?;
        let old = state.cpl;
        let cpl =
            if cs.attributes & CONFORMING != 0 { old } else { (cs.attributes >> 5 & 3) as u8 };
        if cpl > old || cpl < old && !long {
            return Err(Undeliverable::Privilege);
        }
        cs.selector |= u16::from(cpl);
        let stack_offset = match low >> 32 & 7 {
            index @ 1.. if long => Some(0x1c + index * 8),
            _ => (cpl < old).then_some(4 + u64::from(cpl) * 8),
        };
        let rip = low & 0xffff | low >> 48 << 16 | high << 32;
        Ok(Self { cs, cpl, rip, is_trap_gate: low >> 40 & 1 != 0, stack_offset })
    }

    /// Whether [`Self::enter`] will use TR, which an exit does not save.
    pub fn needs_tss(&self) -> bool {
        self.stack_offset.is_some()
    }

    /// Pushes the frame and jumps. After an error the registers are as they were.
    pub fn enter(
        self,
        state: &mut Vmsa,
        memory: &impl Memory,
        error_code: u64,
    ) -> Result<(), Undeliverable> {
        let linear = Linear::new(state, memory);
        let mut rsp = match self.stack_offset {
            Some(offset) => read_table(&linear, state.tr, offset).ok_or(Undeliverable::Tss)?,
            None => state.rsp,
        };
        let [old_cs, old_ss] = [state.cs.selector, state.ss.selector].map(u64::from);
        let frame = [error_code, state.rip, old_cs, state.rflags, state.rsp, old_ss];
        let pushed = if state.is_long_mode() {
            rsp = (rsp & !15).wrapping_sub(48);
            linear.write_system(rsp, frame.as_bytes())
        } else {
            rsp = (rsp as u32).wrapping_sub(16).into();
            let start = state.ss.base.wrapping_add(rsp) as u32;
            linear.write_system(start.into(), frame.map(|word| word as u32)[..4].as_bytes())
        };
        pushed.map_err(Undeliverable::Stack)?;

        if self.cpl < state.cpl {
            state.ss = Segment::new(self.cpl.into(), u16::from(self.cpl) << 5, 0);
        }
        (state.cs, state.cpl, state.rsp, state.rip) = (self.cs, self.cpl, rsp, self.rip);
        state.rflags &= !(CLEARED_FLAGS | if self.is_trap_gate { 0 } else { RFLAGS_IF });
        Ok(())
    }
}

fn read_table<T: FromBytes + IntoBytes>(
    linear: &Linear<'_, impl Memory>,
    table: Segment,
    offset: u64,
) -> Option<T> {
    (offset + size_of::<T>() as u64 - 1 <= table.limit.into()).then_some(())?;
    let mut value = <T as FromZeros>::new_zeroed();
    linear.read_system(table.base.wrapping_add(offset), value.as_mut_bytes())?;
    Some(value)
}

fn segment(selector: u16, descriptor: u64) -> Segment {
    let limit = (descriptor & 0xffff | descriptor >> 32 & 0xf_0000) as u32;
    Segment {
        selector,
        attributes: (descriptor >> 40 & 0xff | descriptor >> 44 & 0xf00) as u16,
        limit: if descriptor >> 55 & 1 != 0 { limit << 12 | 0xfff } else { limit },
        base: descriptor >> 16 & 0xff_ffff | descriptor >> 56 << 24,
    }
}
