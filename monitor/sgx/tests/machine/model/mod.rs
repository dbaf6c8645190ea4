//! A host model of the hardware around the SGX machine, and of the software that drives it.

mod core;
mod cpu;
mod enclave;
mod space;
mod world;

pub use nsgx_abi::address::{EpcPage, Gpa, Gva};
pub use nsgx_abi::call::{Exit, Op, Registers, exit, leaf};
pub use nsgx_abi::sgx::secinfo::*;
pub use nsgx_abi::sgx::*;
pub use nsgx_abi::{PAGE, PAGE_SIZE};
pub use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub use self::cpu::*;
pub use self::enclave::*;
pub use self::space::*;
pub use self::world::*;
pub use nsgx_monitor_model::signer::*;

/// The statuses of a privileged leaf that are not SGX error codes.
pub const OK: u32 = 0;
pub const GP: u32 = nsgx_abi::call::FAULT | 13;
pub const PF: u32 = nsgx_abi::call::FAULT | 14;
