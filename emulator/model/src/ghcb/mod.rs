//! The host's side of the GHCB specification, version 2, as KVM implements it: what a request
//! means, and which are malformed.

#![expect(clippy::cast_possible_truncation, reason = "requests pack several fields in a word")]

pub mod doorbell;
pub mod msr;
pub mod operands;
pub mod page;

#[cfg(test)]
mod tests;

use nsgx_abi::snp::ghcb::features;

/// What the host offers.
pub const FEATURES: u64 = features::SNP
    | features::AP_CREATION
    | features::RESTRICTED_INJECTION
    | features::APIC_ID_LIST
    | features::MULTI_VMPL;
