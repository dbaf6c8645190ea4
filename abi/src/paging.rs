//! Entries of long-mode page tables (APM volume 2, 5.3 and 5.4).

use crate::PAGE;
use crate::snp::C_BIT;

pub const PRESENT: u64 = 1;
pub const WRITABLE: u64 = 1 << 1;
pub const USER: u64 = 1 << 2;
pub const ACCESSED: u64 = 1 << 5;
pub const DIRTY: u64 = 1 << 6;
pub const LARGE: u64 = 1 << 7;
pub const NO_EXECUTE: u64 = 1 << 63;
/// The frame, without the C-bit.
pub const ADDRESS: u64 = C_BIT - PAGE;

/// Where the lower half of a 48-bit address space ends. An enclave reaches nothing beyond.
pub const USER_END: u64 = 1 << 47;

/// The bytes that one entry covers. The last level is 0.
pub const fn reach(level: u32) -> u64 {
    PAGE << level.strict_mul(9)
}
