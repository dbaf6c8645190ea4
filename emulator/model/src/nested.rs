//! The RMP as nested page tables: what each entry allows, and what a nested page fault means.
//!
//! Each VMPL has two views of memory, private and shared. The C-bit is an address bit that selects
//! between them in the top table.

use nsgx_abi::paging::{ACCESSED, DIRTY, NO_EXECUTE, PRESENT, USER, WRITABLE};
use nsgx_abi::snp::C_BIT;

use crate::page_fault;
use crate::rmp::{Access, Entry, Violation};

#[cfg(test)]
mod tests;

/// Nested accesses count as the user's.
const MAPPED: u64 = PRESENT | USER | ACCESSED | DIRTY;
/// The bits of an entry that takes no right away.
pub const OPEN: u64 = MAPPED | WRITABLE;
/// In a nested page fault's error code.
const IN_WALK: u64 = 1 << 33;

#[derive(Clone, Copy)]
pub struct View {
    pub vmpl: u8,
    pub private: bool,
}

impl View {
    /// The table entry for memory at `host` in this state. Code never runs from shared pages.
    pub fn leaf(self, entry: Entry, host: u64) -> u64 {
        if !self.private {
            return if entry.is_shared() { host | OPEN | NO_EXECUTE } else { 0 };
        }
        let allows = |access: Access| access.is_allowed_by(entry.permissions(self.vmpl));
        if !allows(Access::Read) {
            return 0;
        }
        let write = if allows(Access::Write) { WRITABLE } else { 0 };
        host | MAPPED | write | if allows(Access::Execute) { 0 } else { NO_EXECUTE }
    }
}

/// Whether a TLB that holds the table entry `old` must be emptied for `new`.
pub fn takes_a_right(old: u64, new: u64) -> bool {
    let rights = |entry: u64| match entry & PRESENT {
        0 => 0,
        _ => (entry ^ NO_EXECUTE) & (PRESENT | WRITABLE | NO_EXECUTE),
    };
    rights(old) & !rights(new) != 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Touch {
    Read,
    Write,
    Fetch,
    Walk,
}

impl Touch {
    /// Hardware takes these as private, whatever the C-bit says.
    pub fn is_implicit(self) -> bool {
        matches!(self, Self::Fetch | Self::Walk)
    }

    /// For a message, before the address.
    pub fn deed(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "wrote to",
            Self::Fetch => "ran code at",
            Self::Walk => "walked a page table at",
        }
    }
}

/// An access to guest-physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuestAccess {
    pub gpa: u64,
    /// The view that it goes through.
    pub private: bool,
    pub touch: Touch,
}

impl GuestAccess {
    /// From a nested page fault. A guest whose tables have no C-bit has only the private view.
    pub fn of_fault(error_code: u64, address: u64, has_c_bit: bool) -> Self {
        let touch = match error_code {
            _ if error_code & IN_WALK != 0 => Touch::Walk,
            _ if error_code & u64::from(page_fault::FETCH) != 0 => Touch::Fetch,
            _ if error_code & u64::from(page_fault::WRITE) != 0 => Touch::Write,
            _ => Touch::Read,
        };
        Self { gpa: address & !C_BIT, private: address & C_BIT != 0 || !has_c_bit, touch }
    }

    pub fn counts_as_private(self) -> bool {
        self.private || self.touch.is_implicit()
    }

    pub fn check(self, entry: Entry, vmpl: u8) -> Result<(), Violation> {
        let access = match self.touch {
            Touch::Read => Access::Read,
            Touch::Write | Touch::Walk => Access::Write,
            Touch::Fetch => Access::Execute,
        };
        entry.check(vmpl, self.counts_as_private(), access)
    }
}
