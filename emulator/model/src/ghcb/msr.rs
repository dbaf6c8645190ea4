//! The MSR protocol.

use nsgx_abi::snp::C_BIT;
use nsgx_abi::snp::ghcb::{VERSION, msr};

use super::operands::PageStateChange;
use crate::counters::Counter;

/// The highest and lowest protocol version, and the C-bit's position. The MSR starts out with it.
pub const SEV_INFO: u64 =
    (VERSION as u64) << 48 | 1 << 32 | (C_BIT.ilog2() as u64) << 24 | msr::SEV_INFO_RESPONSE;
/// In a response.
pub const FAILED: u64 = 1 << 32;
/// All of a response but its code.
pub const DATA: u64 = !msr::CODE_MASK;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// The request is in the GHCB at this address.
    Page(u64),
    RunVmpl(u64),
    SevInfo,
    Features,
    /// EAX is register 0.
    Cpuid {
        leaf: u32,
        register: usize,
    },
    PreferredAddress,
    Register(u64),
    /// Nothing, if it is malformed.
    PageState(Option<PageStateChange>),
    ResetHold,
    Terminate {
        set: u64,
        code: u64,
    },
    /// Perhaps the last response. The host leaves it and resumes the guest.
    Unknown,
}

impl Request {
    pub fn decode(value: u64) -> Self {
        let data = value & DATA;
        match value & msr::CODE_MASK {
            0 => Self::Page(data),
            msr::RUN_VMPL => Self::RunVmpl(data >> 32 & 0xff),
            msr::SEV_INFO => Self::SevInfo,
            msr::FEATURES => Self::Features,
            msr::CPUID => {
                Self::Cpuid { leaf: (data >> 32) as u32, register: (data >> 30 & 3) as usize }
            }
            msr::PREFERRED_ADDRESS => Self::PreferredAddress,
            msr::REGISTER => Self::Register(data),
            // There is no bit for a large page here.
            msr::PAGE_STATE => {
                Self::PageState(PageStateChange::decode(data).filter(|_| data >> 56 == 0))
            }
            msr::AP_RESET_HOLD => Self::ResetHold,
            msr::TERMINATE => Self::Terminate { set: data >> 12 & 0xf, code: data >> 16 & 0xff },
            _ => Self::Unknown,
        }
    }

    pub fn counter(self) -> Counter {
        match self {
            Self::RunVmpl(_) => Counter::Switch,
            Self::Cpuid { .. } => Counter::Cpuid,
            Self::PageState(_) => Counter::PageState,
            _ => Counter::OtherRequest,
        }
    }
}

/// The MSR's value that answers the value `request` with `data`.
pub fn response(request: u64, data: u64) -> u64 {
    data | ((request & msr::CODE_MASK) + 1)
}
