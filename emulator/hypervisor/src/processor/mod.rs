//! The processor's part: what SNP hardware does by itself, where QEMU exits.

pub mod faults;
pub mod instructions;
