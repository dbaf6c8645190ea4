//! The application's page table, walked as the CPU would for a user-mode access.

use nsgx_abi::address::{Gpa, Gva};
use nsgx_abi::call::{FIVE_LEVELS, Thread};
use nsgx_abi::paging::{ACCESSED, ADDRESS, DIRTY, LARGE, NO_EXECUTE, PRESENT, USER, WRITABLE};
use nsgx_abi::snp::C_BIT;

use super::{Fault, vector};
use crate::{Platform, Rights, USER_END};

/// A kind of access, with its bits of a page fault's error code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read = 0x04,
    Write = 0x06,
    Fetch = 0x14,
}

impl Access {
    pub fn of(error_code: u64) -> Self {
        let is = |access: Self| (error_code | Self::Read as u64) & access as u64 == access as u64;
        [Self::Fetch, Self::Write].into_iter().find(|&access| is(access)).unwrap_or(Self::Read)
    }

    fn fault(self, address: Gva, cause: u32) -> Fault {
        Fault { vector: vector::PF, error_code: self as u32 | cause, address }
    }

    fn not_present(self, address: Gva) -> Fault {
        self.fault(address, 0)
    }

    fn forbidden(self, address: Gva) -> Fault {
        self.fault(address, 1)
    }

    /// The page fault with the SGX bit, which Linux can't cure by mapping the page.
    pub fn refused(self, address: Gva) -> Fault {
        self.fault(address, 0x8001)
    }
}

#[derive(Clone, Copy)]
pub struct PageTable {
    root: Gpa,
    five_levels: bool,
}

pub struct Translation {
    pub frame: Gpa,
    /// Whether the C-bit is set.
    pub private: bool,
    /// A page is writable here only once it is dirty, so that the first write comes back.
    pub rights: Rights,
}

impl PageTable {
    #[inline]
    pub fn of(thread: &Thread) -> Self {
        Self { root: thread.page_table, five_levels: thread.flags & FIVE_LEVELS != 0 }
    }

    /// Whether the application takes `address` as canonical.
    #[inline]
    pub fn is_canonical(self, address: u64) -> bool {
        let sign_bit = if self.five_levels { 56 } else { 47 };
        address < USER_END || {
            core::hint::cold_path();
            matches!(address.cast_signed() >> sign_bit, 0 | -1)
        }
    }

    /// Translates `address`, and sets the accessed and dirty bits.
    #[inline]
    pub fn walk(
        self,
        platform: &impl Platform,
        address: Gva,
        access: Access,
    ) -> Result<Translation, Fault> {
        if address.0 >= USER_END {
            return Err(access.not_present(address));
        }
        let mut table = self.root.0;
        let mut shift: u32 = if self.five_levels { 48 } else { 39 };
        // The bits that all levels have, with NO_EXECUTE inverted.
        let mut granted = u64::MAX;
        let (slot, entry) = loop {
            let slot = Gpa((table & ADDRESS) | (((address.0 >> shift) & 511) << 3));
            let entry = platform.read_entry(slot).or(Err(access.refused(address)))?;
            if entry & PRESENT == 0 {
                return Err(access.not_present(address));
            }
            granted &= entry ^ NO_EXECUTE;
            if shift == 12 || entry & LARGE != 0 {
                break (slot, entry);
            }
            mark(platform, slot, entry, ACCESSED, address, access)?;
            (table, shift) = (entry, shift.wrapping_sub(9));
        };
        if shift > 30 {
            return Err(access.refused(address));
        }
        let (needed, marks) = match access {
            Access::Read => (USER, ACCESSED),
            Access::Write => (USER | WRITABLE, ACCESSED | DIRTY),
            Access::Fetch => (USER | NO_EXECUTE, ACCESSED),
        };
        if granted & needed != needed {
            return Err(access.forbidden(address));
        }
        mark(platform, slot, entry, marks, address, access)?;
        let above = u64::MAX << shift;
        Ok(Translation {
            frame: Gpa(((entry & above) | (address.0 & !above)) & ADDRESS),
            private: entry & C_BIT != 0,
            rights: Rights {
                write: granted & WRITABLE != 0 && (entry | marks) & DIRTY != 0,
                execute: granted & NO_EXECUTE != 0,
            },
        })
    }
}

/// Sets `bits` in an entry. If it has changed since it was read, the access faults as if the page
/// were absent: Linux finds nothing to do and the thread tries again, with no loop in the monitor.
#[inline]
fn mark(
    platform: &impl Platform,
    slot: Gpa,
    entry: u64,
    bits: u64,
    address: Gva,
    access: Access,
) -> Result<(), Fault> {
    if entry & bits == bits {
        return Ok(());
    }
    match platform.swap_entry(slot, entry, entry | bits) {
        Ok(true) => Ok(()),
        Ok(false) => Err(access.not_present(address)),
        Err(_) => Err(access.refused(address)),
    }
}
