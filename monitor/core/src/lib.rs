//! The monitor above the hardware line: an SVSM that also carries out the SGX instructions.
//!
//! It reaches the machine only through [`Hardware`], and only with tokens that it alone can make:
//! a [`Frame`], a [`Claim`] or a [`UserRoot`]. So `monitor/kernel` runs it at VMPL0, and
//! `monitor/model` runs the same code on the host.
//!
//! Locks are taken in this order: the SGX machine's, then the PSP channel or one shadow, then the
//! pool of shadow tables. A CPU that leaves ring 3 says so before it takes any.

#![no_std]
#![forbid(unsafe_code)]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

extern crate alloc;

mod enclave;
mod hardware;
#[expect(
    clippy::arithmetic_side_effects,
    reason = "runs before the guest does, on parameters whose ranges it has checked"
)]
pub mod launch;
mod memory;
mod psp;
mod shadow;
mod svsm;
mod sync;

use nsgx_abi::call::Info;

pub use self::enclave::Call;
pub use self::hardware::{Gone, Hardware, OwnPages};
pub use self::memory::{Claim, Frame, GUEST_VMPL, Memory};
pub use self::shadow::{Table, UserRoot};
pub use self::svsm::GUEST_FEATURES;

/// All that the CPUs share. It lives in the heap, which is not mapped while an enclave runs.
pub struct Monitor<H: Hardware> {
    memory: memory::Memory<H>,
    vcpus: svsm::Vcpus<H>,
    sgx: nsgx_sgx::Machine,
    keys: psp::Keys<H>,
    /// The part of the answer to an INFO call that never changes.
    info: Info,
    /// Whether the guest is offered SGX. If not, the monitor is a plain SVSM.
    offers_sgx: bool,
}
