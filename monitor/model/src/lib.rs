//! The monitor's own code on the host: `nsgx-core` over the emulator's RMP and PSP.
//!
//! The hardware here panics when the monitor breaks an invariant, so a test need only drive it.
//! It runs no instructions: an enclave is a list of [`Step`]s.

mod cpu;
mod enclave;
mod guest;
mod memory;
pub mod mix;
pub mod sgx;
pub mod signer;

pub use self::cpu::{Cpu, Step, with_scheduler};
pub use self::enclave::{DATA, ELRANGE, Enclave, OUTSIDE};
pub use self::guest::{BOOT_PAGES, CPUS, FREE, MAX_PAGES, Machine, Vcpu, bare_memory};
pub use self::memory::{RAM, Spoil, World};
