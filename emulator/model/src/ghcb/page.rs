//! The GHCB page: reading a request from it, and writing the result back.

use core::mem::offset_of;

use nsgx_abi::snp::ghcb::{Ghcb, exit};
use nsgx_abi::{PAGE, vector};

use crate::counters::Counter;
use crate::cpu::event::Event;

/// Shared memory that the guest may change at any time, by offsets from its start.
pub trait Words {
    fn get(&self, offset: u64) -> u64;
    fn set(&self, offset: u64, value: u64);
}

/// A register in the GHCB.
#[derive(Clone, Copy)]
pub struct Field(u64);

pub const RAX: Field = Field(offset_of!(Ghcb, rax) as u64);
pub const RBX: Field = Field(offset_of!(Ghcb, rbx) as u64);
pub const RCX: Field = Field(offset_of!(Ghcb, rcx) as u64);
pub const RDX: Field = Field(offset_of!(Ghcb, rdx) as u64);
const EXIT_CODE: Field = Field(offset_of!(Ghcb, exit_code) as u64);
const INFO_1: Field = Field(offset_of!(Ghcb, exit_info_1) as u64);
const INFO_2: Field = Field(offset_of!(Ghcb, exit_info_2) as u64);
const SCRATCH: Field = Field(offset_of!(Ghcb, scratch) as u64);
const VALID: u64 = offset_of!(Ghcb, valid) as u64;
const BUFFER: u64 = offset_of!(Ghcb, buffer) as u64;
const BUFFER_END: u64 = offset_of!(Ghcb, reserved_ff0) as u64;
/// The usage is its high half.
const LAST_WORD: u64 = offset_of!(Ghcb, usage) as u64 - 4;

/// Why a request fails. All but the first are the specification's reasons for a malformed one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    GeneralProtection = 0,
    Usage = 2,
    Scratch = 3,
    MissingInput = 4,
    Input = 5,
    Event = 6,
}

/// SW_EXITINFO2 of a request that went through.
pub type Answer = Result<u64, Failure>;

/// Where a request's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scratch {
    /// At this offset in the GHCB.
    Buffer(u64),
    /// At this guest-physical address, whose page must be shared.
    Elsewhere(u64),
}

pub struct Request<P> {
    gpa: u64,
    page: P,
    given: u128,
    returned: u128,
    info: [u64; 2],
}

impl<P: Words> Request<P> {
    /// `page` is at `gpa`.
    pub fn new(gpa: u64, page: P) -> Self {
        let given = u128::from(page.get(VALID + 8)) << 64 | u128::from(page.get(VALID));
        let info = [page.get(INFO_1.0), page.get(INFO_2.0)];
        Self { gpa, page, given, returned: 0, info }
    }

    pub fn page(&self) -> &P {
        &self.page
    }

    pub fn exit_code(&self) -> Result<u64, Failure> {
        match self.page.get(LAST_WORD) >> 32 {
            0 => self.get(INFO_1).and(self.get(INFO_2)).and(self.get(EXIT_CODE)),
            _ => Err(Failure::Usage),
        }
    }

    /// SW_EXITINFO1 and SW_EXITINFO2.
    pub fn info(&self) -> [u64; 2] {
        self.info
    }

    pub fn get(&self, Field(offset): Field) -> Result<u64, Failure> {
        match self.given >> (offset / 8) & 1 {
            0 => Err(Failure::MissingInput),
            _ => Ok(self.page.get(offset)),
        }
    }

    pub fn set(&mut self, Field(offset): Field, value: u64) {
        self.page.set(offset, value);
        self.returned |= 1 << (offset / 8);
    }

    /// The request's `size` bytes of data: in the GHCB's own buffer, or within another page.
    pub fn scratch(&self, size: u64) -> Result<Scratch, Failure> {
        let gpa = self.get(SCRATCH)?;
        let (offset, end) = (gpa % PAGE, (gpa % PAGE).saturating_add(size));
        let found = if gpa - offset == self.gpa {
            (offset >= BUFFER && end <= BUFFER_END).then_some(Scratch::Buffer(offset))
        } else {
            (end <= PAGE).then_some(Scratch::Elsewhere(gpa))
        };
        found.ok_or(Failure::Scratch)
    }

    pub fn answer(&mut self, answer: Answer) {
        let (info_1, info_2) = match answer {
            Ok(info_2) => (0, info_2),
            Err(Failure::GeneralProtection) => (1, Event::exception(vector::GP, Some(0)).bits()),
            Err(reason) => (2, reason as u64),
        };
        self.set(INFO_1, info_1);
        self.set(INFO_2, info_2);
        self.page.set(VALID, self.returned as u64);
        self.page.set(VALID + 8, (self.returned >> 64) as u64);
    }

    /// A lie: success, and ones everywhere else.
    pub fn answer_with_junk(&mut self) {
        (0..PAGE).step_by(8).for_each(|offset| self.page.set(offset, u64::MAX));
        self.set(INFO_1, 0);
    }
}

pub fn counter(exit_code: Result<u64, Failure>) -> Counter {
    match exit_code {
        Ok(exit::RUN_VMPL) => Counter::Switch,
        Ok(exit::IO) => Counter::Io,
        Ok(exit::MMIO_READ | exit::MMIO_WRITE) => Counter::Mmio,
        Ok(exit::MSR) => Counter::Msr,
        Ok(exit::CPUID) => Counter::Cpuid,
        Ok(exit::PAGE_STATE) => Counter::PageState,
        Ok(exit::GUEST_REQUEST | exit::EXTENDED_GUEST_REQUEST) => Counter::GuestRequest,
        _ => Counter::OtherRequest,
    }
}
