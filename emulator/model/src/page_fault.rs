//! Bits of a page fault's error code, nested or not (APM volume 2, 8.4.2).

pub const PRESENT: u32 = 1;
pub const WRITE: u32 = 1 << 1;
pub const USER: u32 = 1 << 2;
pub const FETCH: u32 = 1 << 4;
