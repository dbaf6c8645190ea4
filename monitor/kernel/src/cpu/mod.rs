//! One CPU's private state. A CPU's number is its APIC id.

#![expect(unsafe_code, reason = "ties each entry area to the one CPU that loaded it")]

mod predictor;
mod random;
mod traps;
mod vectors;

use nsgx_abi::PAGE;
use nsgx_abi::call::Registers;
use nsgx_core::{OwnPages, UserRoot};
use nsgx_sgx::Trap;

use self::predictor::Predictor;
pub use self::random::random;
use self::traps::EntryArea;
pub use self::traps::{KERNEL_CODE, KERNEL_DATA, clear_buffers};
use self::vectors::Vectors;
use crate::host::{Apic, Host};
use crate::layout::STACKS;
use crate::memory::paging::Table;

/// PG, AM, WP, NE, ET, MP and PE.
pub const CR0: u64 = 0x8005_0033;
/// PKE, SMAP, SMEP, OSXSAVE, FSGSBASE, UMIP, OSXMMEXCPT, OSFXSR, MCE and PAE. With neither PGE nor
/// PCIDE, loading CR3 empties the TLB. Every SNP processor has PKE, whatever the CPUID page says.
pub const CR4: u64 = 0x75_0e60;
/// SVME, NXE and LME. SCE stays off, so `syscall` is #UD.
pub const EFER: u64 = 0x1900;

const STACK_PAGES: u64 = 16;

/// The stack and entry area of a CPU that has not started yet.
pub struct Seat {
    number: u32,
    root: &'static Table,
    entry: EntryArea,
}

impl Seat {
    /// Maps the areas of a CPU into the monitor's page table. Panics if they exist already.
    pub fn new(root: &'static Table, number: u32) -> Self {
        let seat = Self { number, root, entry: EntryArea::new(root, number) };
        root.map_stack(seat.stack_top(), STACK_PAGES);
        seat
    }

    #[expect(clippy::arithmetic_side_effects, reason = "only at boot")]
    pub fn stack_top(&self) -> u64 {
        STACKS + (u64::from(self.number) + 1) * 2 * STACK_PAGES * PAGE
    }
}

/// The CPU that this code runs on. It is not `Sync`, and the monitor has no threads to send it to.
pub struct Cpu {
    pub host: Host,
    pub apic: Apic,
    pub vectors: Vectors,
    pub predictor: Predictor,
    own_pages: OwnPages,
    seat: Seat,
}

impl Cpu {
    /// Sets up this CPU.
    ///
    /// # Safety
    ///
    /// It runs under the seat's page table, with [`CR4`]. `own_pages` is true to its description.
    pub unsafe fn start(seat: Seat, own_pages: OwnPages) -> Self {
        // SAFETY: there is one seat for each entry area, and this uses it up.
        unsafe { seat.entry.load() };
        let host = Host::connect(seat.number);
        let (apic, (vectors, predictor)) = (Apic::start(&host, seat.number), Default::default());
        Self { host, apic, vectors, predictor, own_pages, seat }
    }

    #[inline(always)]
    pub fn number(&self) -> u32 {
        self.seat.number
    }

    pub fn root(&self) -> &'static Table {
        self.seat.root
    }

    pub fn own_pages(&self) -> OwnPages {
        self.own_pages
    }

    /// Runs ring 3 until it traps. Returns nothing if only the doorbell ended that.
    #[inline(always)]
    pub fn run(&self, registers: &mut Registers, root: &UserRoot<Self>) -> Option<Trap> {
        // SAFETY: `start` loaded the area on this CPU. A `UserRoot` has this type's top entries,
        // and gives ring 3 only the EPC and guest memory, to which no reference points.
        unsafe { self.seat.entry.run(registers, root.address()) }.decode()
    }
}
