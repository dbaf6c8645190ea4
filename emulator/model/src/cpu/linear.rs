//! The guest's own page tables, for the accesses that the emulator makes in the processor's place.
//! Each access is whole or fails: none returns a count that could be overlooked.

use core::ops::Range;

use nsgx_abi::PAGE;
use nsgx_abi::paging::{ACCESSED, ADDRESS, DIRTY, LARGE, PRESENT, USER, WRITABLE};
use nsgx_abi::snp::C_BIT;
use nsgx_abi::snp::vmsa::Vmsa;

use super::code::Code;
use super::event::Fault;
use super::state::{CR0_PG, CR4_PAE, CR4_PSE, State, is_canonical};
use crate::nested::{GuestAccess, Touch};
use crate::page_fault;
use crate::rmp::{Access, Entry, Violation};

/// Guest-physical memory, with no checks. No access crosses a page. `None` is for no memory.
pub trait Memory {
    /// One access, at a multiple of 8.
    fn word(&self, gpa: u64) -> Option<u64>;
    /// Replaces such a word, unless it is no longer `old`.
    fn exchange(&self, gpa: u64, old: u64, new: u64) -> Option<()>;
    fn read(&self, gpa: u64, bytes: &mut [u8]) -> Option<()>;
    fn write(&self, gpa: u64, bytes: &[u8]) -> Option<()>;
    fn rmp_entry(&self, gpa: u64) -> Option<Entry>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Translation {
    pub gpa: u64,
    pub private: bool,
    writable: bool,
    /// The last entry and its address, if ring 3 may use the page.
    user_entry: Option<(u64, u64)>,
}

/// Why the processor can't write somewhere for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unwritable {
    NotMapped,
    Rmp(u64, Violation),
}

/// Memory by the linear addresses of one VMSA.
pub struct Linear<'a, M> {
    state: &'a Vmsa,
    memory: &'a M,
}

/// Splits an access at the ends of pages: each part's address, and its place in the whole.
fn parts(start: u64, size: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
    let mut done = 0;
    core::iter::from_fn(move || {
        let (linear, from) = (start.wrapping_add(done as u64), done);
        done = size.min(done + (PAGE - linear % PAGE) as usize);
        (from < size).then_some((linear, from..done))
    })
}

impl<'a, M: Memory> Linear<'a, M> {
    pub fn new(state: &'a Vmsa, memory: &'a M) -> Self {
        Self { state, memory }
    }

    pub fn translate(&self, linear: u64) -> Option<Translation> {
        let state = self.state;
        if state.cr0 & CR0_PG == 0 {
            let gpa = linear;
            return Some(Translation { gpa, private: true, writable: true, user_entry: None });
        }
        let wide = state.cr4 & CR4_PAE != 0;
        let (mut table, mut shift, index_bits) = match (state.is_long_mode(), wide) {
            (true, _) => (state.cr3 & ADDRESS, 39, 9),
            (false, true) => (state.cr3 & 0xffff_ffe0, 30, 9),
            (false, false) => (state.cr3 & 0xffff_f000, 22, 10),
        };
        let (mut writable, mut user) = (true, true);
        loop {
            let index = linear >> shift & ((1 << index_bits) - 1);
            let slot = table + index * if wide { 8 } else { 4 };
            let word = self.memory.word(slot & !7)?;
            let entry = if wide { word } else { word >> (slot % 8 * 8) & 0xffff_ffff };
            if entry & PRESENT == 0 {
                return None;
            }
            // Outside long mode the top table of PAE has no rights in it.
            writable &= entry & WRITABLE != 0 || shift == 30 && !state.is_long_mode();
            user &= entry & USER != 0;
            table = entry & ADDRESS;
            if shift == 12 || entry & LARGE != 0 && (wide || state.cr4 & CR4_PSE != 0) {
                let offset = (1 << shift) - 1;
                let gpa = table & !offset | linear & offset;
                let (private, user_entry) =
                    (!wide || entry & C_BIT != 0, user.then_some((entry, slot)));
                return Some(Translation { gpa, private, writable, user_entry });
            }
            shift -= index_bits;
        }
    }

    /// What is mapped of the instruction at RIP.
    pub fn code(&self) -> Code {
        let state = self.state;
        let base = if state.is_64_bit() { 0 } else { state.cs.base };
        let (start, mut bytes, mut mapped) = (base.wrapping_add(state.rip), [0; Code::SIZE], 0);
        // Most exits come here, and a copy of a fixed size is much cheaper.
        if start % PAGE <= PAGE - Code::SIZE as u64 {
            mapped = self.read_in_page(start, &mut bytes).map_or(0, |()| Code::SIZE);
        } else {
            for (linear, part) in parts(start, Code::SIZE) {
                let Some(()) = self.read_in_page(linear, &mut bytes[part.clone()]) else { break };
                mapped = part.end;
            }
        }
        Code::new(bytes, mapped, start, state.cpl == 3)
    }

    #[inline(always)]
    fn read_in_page(&self, linear: u64, bytes: &mut [u8]) -> Option<()> {
        is_canonical(linear).then_some(())?;
        self.memory.read(self.translate(linear)?.gpa, bytes)
    }

    /// Reads as the processor reads a descriptor table.
    pub fn read_system(&self, start: u64, bytes: &mut [u8]) -> Option<()> {
        parts(start, bytes.len())
            .try_for_each(|(linear, part)| self.read_in_page(linear, &mut bytes[part]))
    }

    /// Writes as the processor pushes an exception's frame.
    pub fn write_system(&self, start: u64, bytes: &[u8]) -> Result<(), Unwritable> {
        parts(start, bytes.len()).try_for_each(|(linear, part)| {
            let to = self.translate(linear).filter(|to| to.writable);
            let to = to.ok_or(Unwritable::NotMapped)?;
            let entry = self.memory.rmp_entry(to.gpa).ok_or(Unwritable::NotMapped)?;
            let allowed = entry.check(self.state.vmpl, to.private, Access::Write);
            allowed.map_err(|rule| Unwritable::Rmp(to.gpa, rule))?;
            self.memory.write(to.gpa, &bytes[part]).ok_or(Unwritable::NotMapped)
        })
    }

    /// Reads as an instruction in 64-bit ring 3 does.
    pub fn read_user(&self, start: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        parts(start, bytes.len()).try_for_each(|(linear, part)| {
            let access = self.reach_as_user(linear, Touch::Read)?;
            self.memory.read(access.gpa, &mut bytes[part]).ok_or(Fault::Nested(access))
        })
    }

    /// Writes as an instruction in 64-bit ring 3 does. Pages before a fault are written.
    pub fn write_user(&self, start: u64, bytes: &[u8]) -> Result<(), Fault> {
        parts(start, bytes.len()).try_for_each(|(linear, part)| {
            let access = self.reach_as_user(linear, Touch::Write)?;
            self.memory.write(access.gpa, &bytes[part]).ok_or(Fault::Nested(access))
        })
    }

    /// Checks an access and marks its page. One walk serves both the check and the access, so no
    /// other page can take this one's place in between.
    fn reach_as_user(&self, linear: u64, touch: Touch) -> Result<GuestAccess, Fault> {
        if !is_canonical(linear) {
            return Err(Fault::GeneralProtection);
        }
        let (found, write) = (self.translate(linear), touch == Touch::Write);
        let Some(Translation { gpa, private, user_entry: Some((entry, slot)), .. }) =
            found.filter(|to| to.writable || !write)
        else {
            let error_code = page_fault::USER
                | if write { page_fault::WRITE } else { 0 }
                | if found.is_some() { page_fault::PRESENT } else { 0 };
            return Err(Fault::Page { address: linear, error_code });
        };
        let marked = entry | ACCESSED | if write { DIRTY } else { 0 };
        if marked != entry {
            self.check_rmp(GuestAccess { gpa: slot, private: true, touch: Touch::Walk })?;
            self.memory.exchange(slot, entry, marked).ok_or(Fault::Raced)?;
        }
        self.check_rmp(GuestAccess { gpa, private, touch })
    }

    fn check_rmp(&self, access: GuestAccess) -> Result<GuestAccess, Fault> {
        let entry = self.memory.rmp_entry(access.gpa);
        match entry.is_some_and(|entry| access.check(entry, self.state.vmpl).is_ok()) {
            true => Ok(access),
            false => Err(Fault::Nested(access)),
        }
    }
}
