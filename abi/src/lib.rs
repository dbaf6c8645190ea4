//! Layouts and numbers that the parts of nsgx share. There is no policy here.

#![no_std]

/// Asserts a structure's size, and the offsets of the named fields, at compile time.
macro_rules! assert_layout {
    ($type:ty, $size:expr $(, $field:ident @ $offset:expr)* $(,)?) => {
        const _: () = {
            assert!(size_of::<$type>() == $size);
            $(assert!(core::mem::offset_of!($type, $field) == $offset);)*
        };
    };
}

pub mod address;
pub mod call;
pub mod evidence;
pub mod launch;
pub mod paging;
pub mod sgx;
pub mod snp;
pub mod vector;

/// Bytes in a page.
pub const PAGE_SIZE: usize = 4096;
/// [`PAGE_SIZE`], for arithmetic on addresses.
pub const PAGE: u64 = PAGE_SIZE as u64;
/// Bytes in a large page, for arithmetic on addresses.
pub const LARGE_PAGE: u64 = 512 * PAGE;
