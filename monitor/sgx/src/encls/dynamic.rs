//! The privileged half of SGX2: EAUG, EMODPR and EMODT. And DISCARD, which Intel does not have.

use nsgx_abi::PAGE;
use nsgx_abi::call::Op;
use nsgx_abi::sgx::attribute::INIT;
use nsgx_abi::sgx::error;
use nsgx_abi::sgx::secinfo::{
    MODIFIED, PAGE_TYPE, PENDING, PR, PT_REG, PT_TCS, PT_TRIM, R, RESERVED, RWX, W,
};

use super::{GP, Outcome, PF, Status, restrict};
use crate::epcm::{self, BLOCKED, VALID, Vacancy};
use crate::{Machine, Platform, require};

impl Machine {
    pub(super) fn eaug(&self, platform: &impl Platform, op: &Op) -> Outcome {
        let page = self.operand(op.page)?;
        require(op.address.is_aligned(PAGE), GP)?;
        let secs = self.operand(op.secs)?;
        let _locks = epcm::lock_all([page, secs]);
        require(page.is_vacant(Vacancy::Free), PF)?;
        let enclave = secs.as_enclave().ok_or(PF)?;
        let shape = enclave.shape(platform);
        require(shape.has(INIT), GP)?;
        require(shape.contains(op.address), GP)?;
        require(self.epcm.find(enclave, op.address).is_none(), GP)?;

        platform.zero_epc(page.number);
        self.epcm.add_child(enclave, page, op.address, PT_REG | R | W | PENDING);
        Ok(())
    }

    pub(super) fn emodpr(&self, platform: &impl Platform, op: &Op) -> Outcome {
        let page = self.operand(op.page)?;
        require(op.flags & RESERVED == 0 && op.flags & (R | W) != W, GP)?;
        let (_locks, owner) = self.lock_with_owner(page, page)?;
        require(page.has(VALID), PF)?;
        require(!page.has(PENDING | MODIFIED), Status(error::PAGE_NOT_MODIFIABLE))?;
        let enclave = owner.filter(|_| page.is(PT_REG)).ok_or(PF)?;
        require(enclave.shape(platform).has(INIT), GP)?;

        restrict(platform, enclave, page, (page.flags() & (op.flags | !RWX)) | PR);
        Ok(())
    }

    pub(super) fn emodt(&self, platform: &impl Platform, op: &Op) -> Outcome {
        let page = self.operand(op.page)?;
        let new_type = op.flags & PAGE_TYPE;
        require(op.flags & RESERVED == 0 && matches!(new_type, PT_TCS | PT_TRIM), GP)?;
        let (_locks, owner) = self.lock_with_owner(page, page)?;
        let may_change = page.is(PT_REG) || (page.is(PT_TCS) && new_type == PT_TRIM);
        let enclave = owner.filter(|_| may_change).ok_or(PF)?;
        require(!page.has(PENDING | MODIFIED), Status(error::PAGE_NOT_MODIFIABLE))?;
        require(enclave.shape(platform).has(INIT), GP)?;

        restrict(platform, enclave, page, (page.flags() & (VALID | BLOCKED)) | new_type | MODIFIED);
        Ok(())
    }

    /// No thread can reach a page before its EACCEPT, or after that of its trimming.
    pub(super) fn discard(&self, op: &mut Op) -> Outcome {
        let page = self.operand(op.page)?;
        let (_locks, owner) = self.lock_with_owner(page, page)?;
        require(owner.is_some(), PF)?;
        require(!page.has(MODIFIED), Status(error::PAGE_NOT_MODIFIABLE))?;

        op.value = (page.has(PENDING) || page.is(PT_TRIM)).into();
        if op.value != 0 {
            self.epcm.remove(page);
        }
        Ok(())
    }
}
