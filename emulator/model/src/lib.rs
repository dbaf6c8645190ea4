//! The parts of the emulated machine that are plain logic, so that `cargo test` runs them on the
//! host, and what the emulator's host side hands to its hypervisor.

#![cfg_attr(not(test), no_std)]

pub mod apic;
pub mod counters;
pub mod cpu;
pub mod cpuid;
pub mod ghcb;
pub mod handoff;
pub mod host;
pub mod kvm;
pub mod nested;
mod page_fault;
pub mod rmp;

/// The number of VMPLs.
pub const VMPLS: usize = 4;
