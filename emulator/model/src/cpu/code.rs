//! The bytes at RIP.
//!
//! Another vCPU may have unmapped any page since QEMU read it, and TLBs outlive entries. So a byte
//! that is missing says nothing about the instruction: to need it is a page fault.

use super::event::Fault;
use super::state::is_canonical;
use crate::page_fault;

pub struct Code {
    bytes: [u8; Self::SIZE],
    mapped: usize,
    start: u64,
    is_user: bool,
}

impl Code {
    /// More than any instruction has.
    pub const SIZE: usize = 16;

    /// The first `mapped` bytes are those at the linear address `start`.
    pub(super) fn new(bytes: [u8; Self::SIZE], mapped: usize, start: u64, is_user: bool) -> Self {
        Self { bytes, mapped, start, is_user }
    }

    pub fn byte(&self, index: usize) -> Result<u8, Fault> {
        if index < self.mapped { Ok(self.bytes[index]) } else { Err(self.fault()) }
    }

    /// Whether the instruction starts so. Only the bytes up to the first difference are needed.
    #[inline]
    pub fn is<const N: usize>(&self, opcode: [u8; N]) -> Result<bool, Fault> {
        if self.mapped >= N {
            return Ok(self.bytes[..N] == opcode);
        }
        if opcode.starts_with(&self.bytes[..self.mapped]) { Err(self.fault()) } else { Ok(false) }
    }

    #[cold]
    fn fault(&self) -> Fault {
        let address = self.start.wrapping_add(self.mapped as u64);
        let error_code = page_fault::FETCH | if self.is_user { page_fault::USER } else { 0 };
        match is_canonical(address) {
            true => Fault::Page { address, error_code },
            false => Fault::GeneralProtection,
        }
    }
}
