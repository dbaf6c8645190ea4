//! Every change of a page's owner. Nothing else runs PVALIDATE or RMPADJUST on guest memory, or
//! claims a page.
//!
//! A page is validated only while the record shows it as invalid, and recorded as invalid only when
//! PVALIDATE has made it so. Thus at most one host page is ever valid at an address, and the page
//! that RMPADJUST protects is the one that the monitor goes on to use.

use core::mem::offset_of;

use nsgx_abi::address::{EpcPage, Gpa};
use nsgx_abi::launch::{Span, Stop};
use nsgx_abi::snp::rmp;
use nsgx_abi::snp::vmsa::Vmsa;
use nsgx_abi::{PAGE, PAGE_SIZE};
use zerocopy::{FromZeros, IntoBytes};

use super::record::{Claim, State};
use super::{GUEST_VMPL, Memory};
use crate::shadow::LENT;
use crate::{Gone, Hardware};

/// Why a page did not change hands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// It is not guest memory, is in another state, or has lost its backing.
    Address,
    /// It was already in the state asked for.
    Unchanged,
    /// It does not hold a VMSA that the guest may have.
    Contents,
    /// PVALIDATE or RMPADJUST gave this result.
    Instruction(u32),
}

impl From<Gone> for Refusal {
    fn from(Gone: Gone) -> Self {
        Self::Address
    }
}

fn outcome(code: Result<u32, Gone>) -> Result<(), Refusal> {
    match code? {
        0 => Ok(()),
        rmp::UNCHANGED => Err(Refusal::Unchanged),
        code => Err(Refusal::Instruction(code)),
    }
}

fn set_rights<H: Hardware>(cpu: &H, page: &Claim<H>, vmpl: u8, rights: u8) -> Result<(), Refusal> {
    outcome(cpu.rmpadjust(page, rmp::attributes(vmpl, rights)))
}

fn small(start: Gpa) -> Span {
    Span { start, size: PAGE }
}

/// Gives a valid page to the guest.
fn grant<H: Hardware>(cpu: &H, page: Claim<H>) -> Result<(), Refusal> {
    set_rights(cpu, &page, GUEST_VMPL, rmp::ALL)?;
    page.settle(State::Guest);
    Ok(())
}

fn zero_and_grant<H: Hardware>(cpu: &H, page: Claim<H>) -> Result<(), Refusal> {
    page.frames().try_for_each(|frame| cpu.zero(&frame))?;
    grant(cpu, page)
}

/// The processor may still cache what the host wrote to a page before it became private. A read of
/// each end evicts that (CVE-2025-38560).
fn evict_cache<H: Hardware>(cpu: &H, page: &Claim<H>) -> Result<(), Gone> {
    let ends = [0, const { PAGE_SIZE - 8 }];
    page.frames()
        .try_for_each(|frame| ends.iter().try_for_each(|&end| cpu.load(&frame, end).map(drop)))
}

impl<H: Hardware> Memory<H> {
    /// Records a page that the launch validated, and gives it to the guest as it is. All such
    /// pages must be recorded before the first call of [`Self::validate`].
    pub fn adopt(&self, cpu: &H, page: Gpa) -> Result<(), Refusal> {
        grant(cpu, self.claim(cpu, small(page), State::Invalid).ok_or(Refusal::Address)?)
    }

    /// Claims a page that is wholly in the state `from`, on its way to `to`.
    fn begin(&self, cpu: &H, page: Span, [from, to]: [State; 2]) -> Result<Claim<'_, H>, Refusal> {
        self.claim(cpu, page, from).ok_or_else(|| match self.count(page, to) {
            _ if !page.start.is_aligned(page.size) => Refusal::Address,
            Some(done) if done == page.size / PAGE => Refusal::Unchanged,
            // The guest will go through a mixed large page one small page at a time.
            Some(_) if page.size != PAGE => Refusal::Instruction(rmp::FAIL_SIZEMISMATCH),
            _ => Refusal::Address,
        })
    }

    /// Claims a page of the guest's and takes all rights from the lower VMPLs. They can still reach
    /// it until [`Hardware::flush_tlbs`].
    fn take(&self, cpu: &H, page: Span, to: State) -> Result<Claim<'_, H>, Refusal> {
        let claim = self.begin(cpu, page, [State::Guest, to])?;
        // In this order, no VMPL can give a right back to the next.
        match [GUEST_VMPL, 2, 3].into_iter().try_for_each(|vmpl| set_rights(cpu, &claim, vmpl, 0)) {
            Ok(()) => Ok(claim),
            Err(refusal) => {
                cpu.flush_tlbs();
                claim.settle(State::Guest);
                Err(refusal)
            }
        }
    }

    /// Validates a page, small or large, and gives it to the guest zeroed.
    pub fn validate(&self, cpu: &H, page: Span) -> Result<(), Refusal> {
        let claim = self.begin(cpu, page, [State::Invalid, State::Guest])?;
        match outcome(cpu.pvalidate(&claim, true)) {
            Ok(()) => {
                evict_cache(cpu, &claim)?;
                zero_and_grant(cpu, claim)
            }
            // Valid without the record knowing: only a broken RMP could do that.
            Err(Refusal::Unchanged) => H::stop(Stop::Memory),
            Err(refusal) => {
                claim.settle(State::Invalid);
                Err(refusal)
            }
        }
    }

    /// Rescinds the validation of a page of the guest's, small or large.
    pub fn invalidate(&self, cpu: &H, page: Span) -> Result<(), Refusal> {
        let claim = self.take(cpu, page, State::Invalid)?;
        // If this fails the host has hidden the valid page, so the address can never be used again.
        let rescinded = outcome(cpu.pvalidate(&claim, false));
        // Another CPU may validate the address at once, and must not zero the old page in its place.
        cpu.flush_tlbs();
        rescinded.map_err(|_| Refusal::Address)?;
        claim.settle(State::Invalid);
        Ok(())
    }

    /// Turns a page of the guest's into a VMSA of its VMPL, if `acceptable` once nobody can change it.
    pub fn create_vmsa(
        &self,
        cpu: &H,
        page: Gpa,
        acceptable: impl FnOnce(&Vmsa) -> bool,
    ) -> Result<(), Refusal> {
        let claim = self.take(cpu, small(page), State::Vmsa).map_err(|_| Refusal::Address)?;
        cpu.flush_tlbs();
        // It may once have been EPC. The SGX machine has unmapped it, but VMPL0 must not rest on that.
        self.shadows().purge(cpu, LENT);
        let mut vmsa = Vmsa::new_zeroed();
        cpu.read(&claim.frame(), 0, vmsa.as_mut_bytes())?;
        if vmsa.vmpl != GUEST_VMPL || !acceptable(&vmsa) {
            return grant(cpu, claim).and(Err(Refusal::Contents));
        }
        // By these VMRUN decides that the TLB need not be flushed. With another VMSA's, the guest
        // could run on translations that were made for VMPL0.
        for field in [offset_of!(Vmsa, tlb_id), offset_of!(Vmsa, pcpu_id)] {
            cpu.store(&claim.frame(), field, 0)?;
        }
        outcome(cpu.rmpadjust(&claim, rmp::attributes(GUEST_VMPL, rmp::READ) | rmp::VMSA))?;
        claim.settle(State::Vmsa);
        Ok(())
    }

    /// Turns a VMSA back into an ordinary page of the guest's, unless it is running.
    pub fn delete_vmsa(&self, cpu: &H, page: Gpa) -> Result<(), Refusal> {
        let claim = self.claim(cpu, small(page), State::Vmsa).ok_or(Refusal::Address)?;
        // It gets no rights until it has stopped being a VMSA.
        if let Err(refusal) = set_rights(cpu, &claim, GUEST_VMPL, 0) {
            claim.settle(State::Vmsa);
            return Err(refusal);
        }
        grant(cpu, claim)
    }

    /// Turns a page of the guest's into zeroed EPC, behind an empty slot.
    pub fn lend(&self, cpu: &H, slot: EpcPage, page: Gpa) -> Result<(), Refusal> {
        let claim = self.take(cpu, small(page), State::Epc)?;
        cpu.flush_tlbs();
        cpu.zero(&claim.frame())?;
        self.back(slot, claim);
        Ok(())
    }

    /// Gives a lent page back, zeroed. The SGX machine has seen to it that no TLB maps it.
    pub fn give_back(&self, cpu: &H, slot: EpcPage) -> Gpa {
        let page = self.unback(slot);
        // If the host has taken it away, it is lost to the guest too.
        let _ = self.claim(cpu, small(page), State::Epc).map(|claim| zero_and_grant(cpu, claim));
        page
    }
}
