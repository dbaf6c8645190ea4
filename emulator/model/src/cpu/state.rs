//! A VMSA's registers, and the modes that they select.

use core::mem::offset_of;

use nsgx_abi::snp::vmsa::{Vmsa, features};
use zerocopy::IntoBytes;

pub const CR0_PE: u64 = 1;
pub const CR0_ET: u64 = 1 << 4;
pub const CR0_PG: u64 = 1 << 31;
pub const CR4_PSE: u64 = 1 << 4;
pub const CR4_PAE: u64 = 1 << 5;
pub const CR4_MCE: u64 = 1 << 6;
pub const EFER_LME: u64 = 1 << 8;
pub const EFER_LMA: u64 = 1 << 10;
pub const RFLAGS_TF: u64 = 1 << 8;
pub const RFLAGS_IF: u64 = 1 << 9;

const CARRY: u64 = 1;
const PARITY: u64 = 1 << 2;
const ZERO: u64 = 1 << 6;
/// OF, SF, ZF, AF and PF.
const RESULT_FLAGS: u64 = 0x8d4;
const CODE_64: u16 = 1 << 9;

pub trait State {
    fn is_long_mode(&self) -> bool;
    fn is_64_bit(&self) -> bool;
    /// Whether page table entries are in use that have room for the C-bit.
    fn has_c_bit(&self) -> bool;
    fn has_restricted_injection(&self) -> bool;
    /// A general register by its number in an instruction, as wide as the mode makes it.
    fn register(&self, number: u8) -> u64;
    /// Leaves the result of PVALIDATE or RMPADJUST in EAX and the flags. Only the first has a carry.
    fn set_result(&mut self, code: u32, carry: Option<bool>);
}

impl State for Vmsa {
    fn is_long_mode(&self) -> bool {
        self.efer & EFER_LMA != 0
    }

    fn is_64_bit(&self) -> bool {
        self.is_long_mode() && self.cs.attributes & CODE_64 != 0
    }

    fn has_c_bit(&self) -> bool {
        self.cr0 & CR0_PG != 0 && self.cr4 & CR4_PAE != 0
    }

    fn has_restricted_injection(&self) -> bool {
        self.sev_features & features::RESTRICTED_INJECTION != 0
    }

    fn register(&self, number: u8) -> u64 {
        let value = match number {
            0 => self.rax,
            4 => self.rsp,
            _ => {
                let offset = offset_of!(Vmsa, rcx) + (usize::from(number) - 1) * 8;
                u64::from_le_bytes(core::array::from_fn(|i| self.as_bytes()[offset + i]))
            }
        };
        if self.is_64_bit() { value } else { value & 0xffff_ffff }
    }

    fn set_result(&mut self, code: u32, carry: Option<bool>) {
        self.rax = code.into();
        self.rflags &= !RESULT_FLAGS;
        self.rflags |= if code == 0 { ZERO } else { 0 };
        self.rflags |= if code.count_ones().is_multiple_of(2) { PARITY } else { 0 };
        if let Some(carry) = carry {
            self.rflags = self.rflags & !CARRY | u64::from(carry);
        }
    }
}

pub fn is_canonical(linear: u64) -> bool {
    matches!(linear.cast_signed() >> 47, 0 | -1)
}
