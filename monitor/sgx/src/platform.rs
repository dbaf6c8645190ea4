//! All that the SGX machine needs from the hardware around it.

use nsgx_abi::address::{EpcPage, Gpa, Gva};
use nsgx_crypto::HmacKey;

/// The address is not, or is no longer, a private page that the guest owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotGuestMemory;

/// What a translation allows besides reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights {
    pub write: bool,
    pub execute: bool,
}

/// Room for a standard-format XSAVE image of every state component that an enclave may have.
#[repr(C, align(64))]
pub struct XsaveArea(pub [u8; 2752]);

/// One CPU's view of the machine.
///
/// The shadow page tables behind `map_*` and `unmap` are a TLB that outlives exits. The methods
/// may be called with an enclave's lock held, and never call back.
pub trait Platform {
    /// Copies out of a backed EPC page. `offset + bytes.len()` is at most a page.
    fn read_epc(&self, page: EpcPage, offset: usize, bytes: &mut [u8]);
    /// Copies into a backed EPC page. `offset + bytes.len()` is at most a page.
    fn write_epc(&self, page: EpcPage, offset: usize, bytes: &[u8]);
    /// Zeroes a backed EPC page.
    fn zero_epc(&self, page: EpcPage);
    /// Takes `frame` from the guest, zeroes it and backs the empty slot `page` with it.
    fn back_epc(&self, page: EpcPage, frame: Gpa) -> Result<(), NotGuestMemory>;
    /// Zeroes the frame that backs the lent `page` and gives it back to the guest.
    fn release_epc(&self, page: EpcPage) -> Gpa;

    /// Copies out of guest memory.
    fn read_guest(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), NotGuestMemory>;
    /// Copies into guest memory.
    fn write_guest(&self, address: Gpa, bytes: &[u8]) -> Result<(), NotGuestMemory>;
    /// Reads an aligned page table entry in one access.
    fn read_entry(&self, address: Gpa) -> Result<u64, NotGuestMemory>;
    /// Atomically replaces an aligned page table entry if it is still `old`, and says if it was.
    fn swap_entry(&self, address: Gpa, old: u64, new: u64) -> Result<bool, NotGuestMemory>;

    /// Lets this CPU's thread reach `page` at `address`. It may do nothing: the thread faults again.
    fn map_epc(&self, address: Gva, page: EpcPage, rights: Rights);
    /// The same for a page of the application, which is never executable.
    fn map_guest(&self, address: Gva, frame: Gpa, write: bool) -> Result<(), NotGuestMemory>;
    /// Drops a page's translation from all shadows of the enclave with this ID. As on Intel's
    /// hardware, a thread that is inside may go on using it until it next leaves or traps.
    fn unmap(&self, enclave: u64, address: Gva);
    /// The enclave with this ID has ended.
    fn forget(&self, enclave: u64);
    /// Notes the page at `address` for [`Self::recall`], and whether the application's page table
    /// allows a write there. It may do nothing.
    fn remember(&self, address: Gva, page: EpcPage, writable: bool);
    /// What was noted for this thread's enclave and address space since the last flush, if
    /// anything. The page is only a guess: `unmap` need not drop it.
    fn recall(&self, address: Gva) -> Option<(EpcPage, bool)>;
    /// Makes the enclave's threads take an AEX soon. Does not wait.
    fn interrupt(&self, enclave: u64);

    /// Sets XCR0 to `xfrm` and loads the vector registers from an image that XRSTOR accepts, or
    /// with their initial values.
    fn load_vectors(&self, xfrm: u64, image: Option<&XsaveArea>);
    /// Runs XSAVE for the components in XCR0.
    fn save_vectors(&self, image: &mut XsaveArea);

    /// The PSP's root for sealing keys of this guest SVN and TCB, unless it refuses. May be slow.
    fn sealing_root(&self, guest_svn: u32, tcb: u64) -> Option<HmacKey>;
}
