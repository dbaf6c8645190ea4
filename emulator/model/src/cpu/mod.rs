//! What an SEV-SNP processor does and QEMU's does not, as functions of a VMSA and guest memory.

#![expect(clippy::cast_possible_truncation, reason = "registers are narrowed as instructions do")]

pub mod code;
pub mod control;
pub mod decode;
pub mod event;
pub mod linear;
pub mod msr;
pub mod state;
pub mod tlb;
pub mod vc;
pub mod vmrun;
pub mod xsave;

#[cfg(test)]
mod tests;
