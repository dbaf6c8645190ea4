//! Events for the guest, and the faults of the instructions that the emulator carries out.

use nsgx_abi::vector;
use zerocopy::FromZeros;

use crate::nested::GuestAccess;

/// No exception's, so the monitor has no name for it.
pub const NMI_VECTOR: u8 = 2;

const VALID: u64 = 1 << 31;
const HAS_ERROR_CODE: u64 = 1 << 11;
const KIND: u64 = 7 << 8;
const KIND_NMI: u64 = 2 << 8;
const KIND_EXCEPTION: u64 = 3 << 8;

/// In the format of EVENTINJ (APM volume 2, 15.20), which the GHCB uses too.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
pub struct Event(u64);

/// What a #GP becomes, by the event that was being delivered (APM volume 2, 8.2.9).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Escalation {
    /// No exception was, so the instruction at RIP may be the cause.
    FirstFault,
    /// The #GP replaces that exception.
    Benign,
    DoubleFault,
    Shutdown,
}

impl Event {
    pub const NONE: Self = Self(0);
    pub const NMI: Self = Self(VALID | KIND_NMI | NMI_VECTOR as u64);

    pub fn exception(vector: u8, error_code: Option<u32>) -> Self {
        let code = error_code.map_or(0, |code| u64::from(code) << 32 | HAS_ERROR_CODE);
        Self(VALID | KIND_EXCEPTION | u64::from(vector) | code)
    }

    pub fn interrupt(vector: u8) -> Self {
        Self(VALID | u64::from(vector))
    }

    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn is_pending(self) -> bool {
        self.0 & VALID != 0
    }

    pub fn is_exception(self) -> bool {
        self.is_pending() && self.0 & KIND == KIND_EXCEPTION
    }

    /// What to send again after an exit cut this event's delivery short. An interrupt is still on
    /// offer then, and an INT instruction runs again.
    pub fn repeated(self) -> Self {
        let again = self.is_pending()
            && (self.0 as u8) < 32
            && matches!(self.0 & KIND, KIND_NMI | KIND_EXCEPTION);
        if again { self } else { Self::NONE }
    }

    /// A #GP that is trapped makes no double fault by itself.
    pub fn meets_general_protection(self) -> Escalation {
        /// #TS, #NP, #SS, #GP and #PF are in a row.
        const TS: u8 = 10;
        match (self.0 & KIND == KIND_EXCEPTION).then_some(self.0 as u8) {
            None => Escalation::FirstFault,
            Some(vector::DF) => Escalation::Shutdown,
            Some(vector::DE | TS..=vector::PF) => Escalation::DoubleFault,
            Some(_) => Escalation::Benign,
        }
    }
}

/// Why an instruction does not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    InvalidOpcode,
    /// With an error code of zero.
    GeneralProtection,
    Page {
        address: u64,
        error_code: u32,
    },
    /// The RMP refuses an access, or there is no memory.
    Nested(GuestAccess),
    /// Another vCPU changed a page table meanwhile, so the instruction runs again.
    Raced,
}
