//! For tests of the SGX machine: a driver and threads that are played leaf by leaf and trap by trap.
//!
//! Memory, the EPC and the shadows are those of the real monitor. The SGX machine is one of its
//! own, so that a test can choose its configuration and its PSP.

pub mod actors;
mod cpu;
mod enclave;
mod space;
mod witness;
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
pub use crate::signer::*;

/// The statuses of a privileged leaf that are not SGX error codes.
pub const OK: u32 = 0;
pub const GP: u32 = nsgx_abi::call::FAULT | nsgx_abi::vector::GP as u32;
pub const PF: u32 = nsgx_abi::call::FAULT | nsgx_abi::vector::PF as u32;
