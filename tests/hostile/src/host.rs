//! The host, which is on this guest's side.

use core::fmt;

use nsgx_abi::PAGE_SIZE;
use nsgx_abi::address::Gpa;
use nsgx_abi::launch::BASE;
use nsgx_abi::snp::ghcb::{msr, page_state};
pub use nsgx_snp_model::host::deed;
use zerocopy::IntoBytes;

use crate::Orders;
use crate::machine::{read, vmgexit, vmmcall};
use crate::monitor::pages;

pub fn ask(deed: u64, first: u64, second: u64) -> u64 {
    vmmcall(deed, [first, second, 0])
}

pub struct Console;

impl fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let address = text.as_ptr() as u64;
        let in_program = address.checked_sub(!0 << 31).map(|offset| (3 << 30) + offset);
        ask(deed::PRINT, in_program.unwrap_or(address), text.len() as u64);
        Ok(())
    }
}

/// A page state change that the monitor is not told of.
pub fn set_shared(page: u64, shared: bool) {
    let state = if shared { page_state::SHARED } else { page_state::PRIVATE };
    vmgexit(state | page | msr::PAGE_STATE, [0; 4]);
}

/// The rights of VMPL0 to VMPL3.
pub fn rights(page: u64) -> [u8; 4] {
    (ask(deed::RIGHTS, page, 0) as u32).to_le_bytes()
}

/// Any page's contents, with each bit inverted.
pub fn peek(page: u64) -> [u64; PAGE_SIZE / 8] {
    const COPY: u64 = crate::machine::BUFFERS + 0x4000;
    ask(deed::PEEK, page, COPY);
    read(COPY)
}

/// Something for the host to do, with its operands.
#[derive(Clone, Copy)]
pub struct Deed(pub u64, pub u64, pub u64);

impl Deed {
    /// Makes this what happens at a trap.
    pub fn plan(self) {
        vmmcall(deed::PLAN, [self.1, self.2, self.0]);
    }
}

/// A list of the monitor's instructions.
#[derive(Clone, Copy)]
pub struct Instructions(u64, u64);

impl Instructions {
    pub fn all() -> Self {
        let (list, count) = Orders::instructions();
        Self(list, count)
    }

    /// Those that run during `action`, in the order in which each first does.
    pub fn of<T>(action: impl FnOnce() -> T) -> Self {
        let list = pages(Self::all().1.div_ceil(1024));
        ask(deed::TRACE, list, 0);
        let (_, count) = Self::all().with(Deed(deed::NOTHING, 0, 0), action);
        assert!(count > 100, "only {count} instructions ran");
        Self(list, count)
    }

    /// Up to and including the entry to ring 3.
    pub fn before_ring_3(self) -> Self {
        let is_entry = |one: Self| read::<u32>(one.0) == Orders::entry_instruction();
        Self(self.0, self.each().position(is_entry).expect("an enclave ran") as u64 + 1)
    }

    pub fn starts_with(self, code: &[u8]) -> bool {
        let address = Gpa(BASE + u64::from(read::<u32>(self.0)));
        let page = peek(address.page().0).map(|word| !word);
        page.as_bytes()[address.offset()..].starts_with(code)
    }

    pub fn each(self) -> impl DoubleEndedIterator<Item = Self> {
        (0..self.1).map(move |index| Self(self.0 + 4 * index, 1))
    }

    /// Runs `action`, with the host doing `deed` before the first run of each of these
    /// instructions. Also returns how often it did.
    pub fn with<T>(self, deed: Deed, action: impl FnOnce() -> T) -> (T, u64) {
        deed.plan();
        ask(deed::SET_TRAPS, self.0, self.1);
        let result = action();
        ask(deed::CLEAR_TRAPS, self.0, self.1);
        (result, ask(deed::TRACE, 0, 0))
    }
}

impl fmt::Display for Instructions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the monitor's instruction at {:#x}", read::<u32>(self.0))
    }
}
