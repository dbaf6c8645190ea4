//! The host's rules outside the GHCB specification, which are KVM's and QEMU's.

#![expect(clippy::cast_possible_truncation, reason = "fields are narrowed as KVM does")]

pub mod msrs;
pub mod ports;
pub mod time;

#[cfg(test)]
mod tests;
