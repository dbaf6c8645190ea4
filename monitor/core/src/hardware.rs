//! All that the monitor needs from the processor and the host.

use nsgx_abi::address::Gpa;
use nsgx_abi::call::Registers;
use nsgx_abi::launch::{Span, Stop};
use nsgx_sgx::{NotGuestMemory, Trap, XsaveArea};

use crate::{Claim, Frame, Table, UserRoot};

/// The host has taken the page away.
#[derive(Debug)]
pub struct Gone;

impl From<Gone> for NotGuestMemory {
    #[cold]
    fn from(Gone: Gone) -> Self {
        Self
    }
}

/// What the monitor may use above guest memory. None of it holds a Rust object.
#[derive(Clone, Copy)]
pub struct OwnPages {
    /// Validated and zeroed, with no rights for a lower VMPL.
    pub boot_epc: Span,
    /// The boot CPU's VMPL1 VMSA: no guest page is free for it.
    pub boot_vmsa: Gpa,
}

/// One CPU. The tokens stand for guest memory or for [`OwnPages`], and an offset that leaves its
/// page is a panic. Only `memory` and `shadow` make them, and no use of those modules can make one
/// that reaches the monitor's own memory or gives the guest VMPL0.
pub trait Hardware: Sized {
    /// A model has fewer shadows than a machine of its size: a power of two, and at least eight.
    const MOST_SHADOWS: u16 = u16::MAX;
    /// What a CPU does while it waits for another.
    type Relax: spin::RelaxStrategy;

    /// Comes before each use of what CPUs share. A model lets another CPU run here.
    #[inline(always)]
    fn interleave() {}
    /// Stops the VM. Only the host or a bug can lead here: a guest's mistake gets an error code.
    fn stop(reason: Stop) -> !;

    /// Its APIC id.
    fn number(&self) -> u32;
    /// Hands these pages, and guest memory, to the one record. A second call is a panic.
    fn take_pages(&self) -> OwnPages;
    /// The last two entries of a root, which map the little of the monitor that a trap needs.
    fn top_entries(&self) -> [u64; 2];
    /// The physical address of the first table. The others follow it.
    fn address_of(tables: &[Table]) -> Gpa;
    fn random(&self) -> u64;

    fn read(&self, page: &Frame<Self>, offset: usize, bytes: &mut [u8]) -> Result<(), Gone>;
    fn write(&self, page: &Frame<Self>, offset: usize, bytes: &[u8]) -> Result<(), Gone>;
    /// Reads the aligned 8 bytes that hold `offset`, in one access.
    fn load(&self, page: &Frame<Self>, offset: usize) -> Result<u64, Gone>;
    /// Writes them in one access.
    fn store(&self, page: &Frame<Self>, offset: usize, value: u64) -> Result<(), Gone>;
    /// Atomically replaces them if they are `old`, and says if they were.
    fn swap(&self, page: &Frame<Self>, offset: usize, old: u64, new: u64) -> Result<bool, Gone>;
    fn zero(&self, page: &Frame<Self>) -> Result<(), Gone>;
    /// The monitor can't do without the EPC, so a host that takes a page of it stops the VM.
    fn read_epc(&self, page: &Frame<Self>, offset: usize, bytes: &mut [u8]);
    fn write_epc(&self, page: &Frame<Self>, offset: usize, bytes: &[u8]);

    /// PVALIDATE. Returns its result, or [`nsgx_abi::snp::rmp::UNCHANGED`] for its carry flag.
    fn pvalidate(&self, page: &Claim<Self>, validate: bool) -> Result<u32, Gone>;
    /// RMPADJUST, with `attributes` in RDX. Returns its result.
    fn rmpadjust(&self, page: &Claim<Self>, attributes: u64) -> Result<u32, Gone>;
    /// Empties the TLB of every CPU at every VMPL. RMPADJUST does not, and a cached translation
    /// keeps the rights that it was made with.
    fn flush_tlbs(&self);

    /// Runs ring 3 until it traps, with a TLB that is emptied before and after. Returns nothing if
    /// only the doorbell ended that.
    fn run_user(&self, registers: &mut Registers, root: &UserRoot<Self>) -> Option<Trap>;
    /// Keeps the last enclave of this CPU from steering the branches of `enclave`.
    fn switch_to(&self, enclave: u64);
    /// As [`nsgx_sgx::Platform::load_vectors`].
    fn load_vectors(&self, xfrm: u64, image: Option<&XsaveArea>);
    fn save_vectors(&self, image: &mut XsaveArea);

    /// Starts a thread's stay, with its [`nsgx_abi::call::Thread::slice`].
    fn start_slice(&self, wanted: u64);
    /// Takes the doorbell's event, if there is one, during a slice.
    fn take_event(&self);
    /// Whether such an event has ended the slice since this was last asked.
    fn slice_is_over(&self) -> bool;
    /// Runs `work`, outside a slice, so that the host can't have the registers written to memory.
    fn undisturbed<T>(&self, work: impl FnOnce() -> T) -> T;
    /// Gets another CPU out of ring 3. If the host won't, the wait for that CPU is longer.
    fn kick(&self, cpu: u32);

    /// Has the host pass a message, in its two parts, to the PSP. If the host claims success, the
    /// response holds whatever it left.
    fn send_to_psp(&self, request: [&[u8]; 2], response: [&mut [u8]; 2]) -> bool;
}
