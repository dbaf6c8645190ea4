//! Physical memory: who owns each page, and the only way in and out of the guest's.

mod ownership;
mod record;

use core::mem::offset_of;

use nsgx_abi::address::Gpa;
use nsgx_abi::snp::vmsa::Vmsa;
use nsgx_abi::{PAGE, PAGE_SIZE};
use nsgx_sgx::NotGuestMemory;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::ownership::Refusal;
use self::record::State;
pub use self::record::{Claim, ForRecord, Frame, Mappable, Record as Memory};
use crate::{Gone, Hardware};

/// The VMPL of the firmware and Linux.
pub const GUEST_VMPL: u8 = 1;

/// The bytes from `address` to the end of its page.
pub fn room(address: Gpa) -> usize {
    PAGE_SIZE.saturating_sub(address.offset())
}

/// A pinned VMSA of the guest's. All of it can be changed but its VMPL.
pub struct GuestState<'a, H>(&'a H, Frame<'a, H>);

impl<H: Hardware> GuestState<'_, H> {
    #[inline(always)]
    pub fn load(&self, offset: usize) -> Result<u64, Gone> {
        self.0.load(&self.1, offset)
    }

    #[inline(always)]
    pub fn store(&self, offset: usize, value: u64) -> Result<(), Gone> {
        assert!(offset < PAGE_SIZE && offset / 8 != offset_of!(Vmsa, vmpl) / 8);
        self.0.store(&self.1, offset, value)
    }
}

impl<H: Hardware> Memory<H> {
    /// Runs `access` on the page of `address`, which stays the guest's meanwhile.
    #[inline(always)]
    pub fn with_page<T>(
        &self,
        address: Gpa,
        access: impl FnOnce(&Frame<H>) -> Result<T, Gone>,
    ) -> Result<T, NotGuestMemory> {
        let pin = self.pin(address, State::Guest).ok_or(NotGuestMemory)?;
        Ok(access(&pin.frame())?)
    }

    /// Runs `access` on a page that stays one of the guest's VMSAs meanwhile.
    #[inline(always)]
    pub fn with_vmsa<T>(
        &self,
        cpu: &H,
        page: Gpa,
        access: impl FnOnce(&GuestState<H>) -> Result<T, Gone>,
    ) -> Result<T, NotGuestMemory> {
        let pin = match page == self.boot_vmsa().address() {
            true => None,
            false => Some(self.pin(page, State::Vmsa).ok_or(NotGuestMemory)?),
        };
        Ok(access(&GuestState(cpu, pin.as_ref().map_or(self.boot_vmsa(), record::Pin::frame)))?)
    }

    #[inline(always)]
    pub fn read_bytes(
        &self,
        cpu: &H,
        address: Gpa,
        bytes: &mut [u8],
    ) -> Result<(), NotGuestMemory> {
        if bytes.len() > room(address) {
            return self.read_across(cpu, address, bytes);
        }
        self.with_page(address, |frame| cpu.read(frame, address.offset(), bytes))
    }

    #[inline(always)]
    pub fn write_bytes(&self, cpu: &H, address: Gpa, bytes: &[u8]) -> Result<(), NotGuestMemory> {
        if bytes.len() > room(address) {
            return self.write_across(cpu, address, bytes);
        }
        self.with_page(address, |frame| cpu.write(frame, address.offset(), bytes))
    }

    /// No copy is longer than two pages, so this recurs at most twice.
    #[cold]
    fn read_across(&self, cpu: &H, address: Gpa, bytes: &mut [u8]) -> Result<(), NotGuestMemory> {
        let (first, rest) = bytes.split_at_mut(room(address));
        self.read_bytes(cpu, address, first)?;
        self.read_bytes(cpu, address.page().checked_add(PAGE).ok_or(NotGuestMemory)?, rest)
    }

    #[cold]
    fn write_across(&self, cpu: &H, address: Gpa, bytes: &[u8]) -> Result<(), NotGuestMemory> {
        let (first, rest) = bytes.split_at(room(address));
        self.write_bytes(cpu, address, first)?;
        self.write_bytes(cpu, address.page().checked_add(PAGE).ok_or(NotGuestMemory)?, rest)
    }

    pub fn read<T: FromBytes + IntoBytes>(
        &self,
        cpu: &H,
        address: Gpa,
    ) -> Result<T, NotGuestMemory> {
        let mut value = T::new_zeroed();
        self.read_bytes(cpu, address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn write<T: IntoBytes + Immutable>(
        &self,
        cpu: &H,
        address: Gpa,
        value: &T,
    ) -> Result<(), NotGuestMemory> {
        self.write_bytes(cpu, address, value.as_bytes())
    }
}
