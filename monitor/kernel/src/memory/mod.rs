//! Physical memory, as the processor has it.

pub mod heap;
mod page;
pub mod paging;
pub mod rmp;

pub use self::page::Page;
