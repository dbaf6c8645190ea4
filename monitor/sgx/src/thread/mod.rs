//! Enclave mode: entering, what happens inside, and leaving.

mod access;
mod decode;
mod enclu;
mod enter;
mod exit;
mod trap;
mod walk;

use nsgx_abi::address::{EpcPage, Gva};
use nsgx_abi::call::Exit;
use nsgx_abi::vector;

use crate::secs::Shape;

/// A thread that is inside an enclave: the manual's CR_ registers. The enclave can't be taken
/// apart until [`crate::Machine::trap`] has made it leave.
#[must_use]
pub struct Running {
    secs: EpcPage,
    shape: Shape,
    page_table: walk::PageTable,
    /// The tracking epoch that the thread is counted in. While it is, its TCS and SSA frame can be
    /// neither evicted nor removed, so their EPC pages are safe to keep here.
    epoch: u64,
    tcs: EpcPage,
    tcs_address: Gva,
    cssa: u32,
    frame: access::Frame,
    aep: u64,
    /// TCS.FLAGS.DBGOPTIN at entry.
    opted_in: bool,
    outside: Outside,
    has_left: bool,
}

/// What the application gets back when the thread leaves.
struct Outside {
    rflags: u64,
    fs_base: u64,
    gs_base: u64,
}

/// Why the CPU came out of ring 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    /// The thread has to leave.
    Interrupt,
    /// An exception, as the CPU raised it. `address` is CR2.
    Exception { vector: u8, error_code: u64, address: Gva },
}

/// An exception, as SGX would raise it.
#[derive(Clone, Copy)]
struct Fault {
    vector: u8,
    error_code: u32,
    address: Gva,
}

const GP: Fault = Fault::plain(vector::GP);
const UD: Fault = Fault::plain(vector::UD);

impl Fault {
    const fn plain(vector: u8) -> Self {
        Self { vector, error_code: 0, address: Gva(0) }
    }

    fn exit(self, reason: u32) -> Exit {
        let Self { vector, error_code, address } = self;
        Exit { reason, vector: vector.into(), error_code: error_code.into(), address }
    }
}

mod rflags {
    pub const ZF: u64 = 1 << 6;
    pub const TF: u64 = 1 << 8;
    pub const RF: u64 = 1 << 16;
    /// CF, PF, AF, ZF, SF and OF.
    pub const STATUS: u64 = 0x8d5;
    /// Those, DF, NT, RF, AC and ID: all that cross the enclave's edge, TF aside.
    pub const USER: u64 = STATUS | (1 << 10) | (1 << 14) | RF | (1 << 18) | (1 << 21);
    /// IF, and the bit that is always set.
    pub const FIXED: u64 = 0x202;
}
