//! Building an enclave and taking it apart: ECREATE, EADD, EEXTEND, EINIT and EREMOVE.

use core::sync::atomic::Ordering::Relaxed;

use nsgx_abi::PAGE;
use nsgx_abi::call::Op;
use nsgx_abi::sgx::attribute::{INIT, KSS, MODE64BIT};
use nsgx_abi::sgx::secinfo::{self, MODIFIED, PAGE_TYPE, PT_REG, PT_TCS, PT_TRIM, R, RWX, W};
use nsgx_abi::sgx::{ReportBody, Secs, SigStruct, Tcs, error, tcs_flag};
use nsgx_crypto::Sha256;
use zerocopy::{FromBytes, IntoBytes};

use super::{Contents, GP, Outcome, PF, Status, is_backed};
use crate::epcm::{self, VALID, Vacancy};
use crate::memory::Memory;
use crate::{
    ATTRIBUTES, MISCSELECT, Machine, Platform, USER_END, is_zero, require, signature, xsave,
};

/// The bytes that one EEXTEND measures.
const CHUNK: usize = 256;

impl Machine {
    pub(super) fn ecreate(&self, platform: &impl Platform, op: &Op) -> Outcome {
        let page = self.operand(op.page)?;
        require(op.data.is_aligned(PAGE), GP)?;
        let _lock = page.lock();
        require(page.is_vacant(Vacancy::Free), PF)?;
        let secs: Secs = platform.copy_in(op.data)?;
        let flags = secs.attributes.flags;
        require(xsave::is_legal(secs.attributes.xfrm, self.xfrm), GP)?;
        require(secs.miscselect & !MISCSELECT == 0, GP)?;
        // One page holds the largest XSAVE image, EXINFO and GPRSGX.
        require(secs.ssa_frame_size >= 1, GP)?;
        require(secs.base.saturating_add(secs.size) <= USER_END, GP)?;
        require(secs.size >= 2 * PAGE && secs.size.is_power_of_two(), GP)?;
        require(secs.base.is_multiple_of(secs.size), GP)?;
        require(flags & !ATTRIBUTES == 0 && flags & MODE64BIT != 0, GP)?;
        let reserved = [&secs.reserved1[..], &secs.reserved2, &secs.reserved3, &secs.reserved4];
        require(reserved.into_iter().all(is_zero), GP)?;
        require(flags & KSS != 0 || (is_zero(&secs.config_id) && secs.config_svn == 0), GP)?;

        let enclave = self.epcm.add_secs(page, self.new_id());
        enclave.create(platform, &secs);
        // SIZE follows the four bytes of SSAFRAMESIZE with no padding.
        let fields = [u64::from(secs.ssa_frame_size) | (secs.size << 32), secs.size >> 32];
        enclave.measurement(platform, |hash| self.measure(hash, b"ECREATE\0", fields, &[]));
        Ok(())
    }

    pub(super) fn eadd(&self, platform: &impl Platform, op: &Op) -> Outcome {
        let page = self.operand(op.page)?;
        require(op.data.is_aligned(PAGE) && op.address.is_aligned(PAGE), GP)?;
        let secs = self.operand(op.secs)?;
        let mut flags = op.flags;
        require(flags & secinfo::RESERVED == 0, GP)?;
        require(matches!(flags & PAGE_TYPE, PT_REG | PT_TCS), GP)?;
        let _locks = epcm::lock_all([page, secs]);
        require(page.is_vacant(Vacancy::Free), PF)?;
        let enclave = secs.as_enclave().ok_or(PF)?;
        let mut contents: Contents = [0; _];
        platform.read_guest(op.data, &mut contents)?;
        if flags & PAGE_TYPE == PT_TCS {
            let (tcs, reserved) = Tcs::read_from_prefix(&contents).or(Err(GP))?;
            require(is_zero(reserved), GP)?;
            let tcs =
                Tcs { state: 0, flags: tcs.flags & !tcs_flag::DBGOPTIN, cssa: 0, aep: 0, ..tcs };
            tcs.write_to_prefix(&mut contents).or(Err(GP))?;
            flags &= !RWX;
        }
        require(flags & (R | W) != W, GP)?;
        let shape = enclave.shape(platform);
        require(shape.contains(op.address), GP)?;
        require(!shape.has(INIT), GP)?;
        require(self.epcm.find(enclave, op.address).is_none(), GP)?;

        platform.write_epc(page.number, 0, &contents);
        let offset = shape.offset(op.address);
        enclave.measurement(platform, |hash| {
            self.measure(hash, b"EADD\0\0\0\0", [offset, flags], &[]);
            for (index, chunk) in (0..16).zip(contents.as_chunks().0) {
                if (op.measure >> index) & 1 != 0 {
                    self.extend(hash, offset | (index << CHUNK.ilog2()), chunk);
                }
            }
        });
        self.epcm.add_child(enclave, page, op.address, flags & (PAGE_TYPE | RWX));
        Ok(())
    }

    pub(super) fn eextend(&self, platform: &impl Platform, op: &Op) -> Outcome {
        self.operand(op.secs)?;
        require(op.address.0 < PAGE && op.address.is_aligned(CHUNK as u64), GP)?;
        let page = self.operand(op.page)?;
        let (_locks, owner) = self.lock_with_owner(page, page)?;
        let enclave = owner.filter(|_| page.is(PT_REG) || page.is(PT_TCS)).ok_or(PF)?;
        require(enclave.secs() == op.secs, GP)?;
        let shape = enclave.shape(platform);
        require(!shape.has(INIT), GP)?;

        let chunk = platform.load(page.number, op.address.offset());
        let offset = shape.offset(page.address()) | op.address.0;
        enclave.measurement(platform, |hash| self.extend(hash, offset, &chunk));
        Ok(())
    }

    pub(super) fn einit(&self, platform: &impl Platform, op: &Op) -> Outcome {
        require(op.data.is_aligned(PAGE), GP)?;
        let secs = self.operand(op.secs)?;
        let sig: SigStruct = platform.copy_in(op.data)?;
        require(signature::is_well_formed(&sig), Status(error::INVALID_SIG_STRUCT))?;
        require(signature::verifies(self.features, &sig), Status(error::INVALID_SIGNATURE))?;
        let _lock = secs.lock();
        let enclave = secs.as_enclave().ok_or(PF)?;
        let identity = enclave.identity(platform);
        let ReportBody { attributes, miscselect, .. } = identity;
        let family_allowed = attributes.flags & KSS != 0 || is_zero(&sig.isv_family_id);
        require(family_allowed, Status(error::INVALID_SIG_STRUCT))?;
        require(attributes.flags & INIT == 0, GP)?;
        let mrenclave = enclave.measurement(platform, |hash| hash.finish(self.features, &[]));
        require(sig.enclave_hash == mrenclave, Status(error::INVALID_MEASUREMENT))?;
        let as_signed = (attributes.flags ^ sig.attributes.flags) & sig.attribute_mask.flags == 0
            && (attributes.xfrm ^ sig.attributes.xfrm) & sig.attribute_mask.xfrm == 0
            && (miscselect ^ sig.miscselect) & sig.misc_mask == 0;
        require(as_signed, Status(error::INVALID_ATTRIBUTE))?;

        let identity = ReportBody {
            mrenclave,
            mrsigner: Sha256::EMPTY.finish(self.features, &sig.modulus),
            isv_prod_id: sig.isv_prod_id,
            isv_svn: sig.isv_svn,
            isv_family_id: sig.isv_family_id,
            isv_ext_prod_id: sig.isv_ext_prod_id,
            ..identity
        };
        enclave.initialize(platform, identity);
        Ok(())
    }

    pub(super) fn eremove(&self, platform: &impl Platform, op: &Op) -> Outcome {
        let page = self.operand(op.page)?;
        let (_locks, owner) = self.lock_with_owner(page, page)?;
        require(is_backed(page), PF)?;
        if !page.has(VALID) {
            return Ok(());
        }
        if let Some(enclave) = page.as_enclave() {
            require(!enclave.has_children(), Status(error::CHILD_PRESENT))?;
            platform.forget(enclave.id());
            self.of_colour(enclave.id()).fetch_sub(1, Relaxed);
        }
        // EACCEPT of a trimmed page has shown that no thread can reach it.
        if let Some(enclave) = owner.filter(|_| !page.is(PT_TRIM) || page.has(MODIFIED)) {
            require(!enclave.has_threads(), Status(error::ENCLAVE_ACT))?;
            platform.unmap(enclave.id(), page.address());
        }
        self.epcm.remove(page);
        Ok(())
    }

    /// Adds a record to a measurement: a block that starts with a leaf's name, and then `data`.
    fn measure(&self, hash: &mut Sha256, leaf: &[u8; 8], fields: [u64; 2], data: &[[u8; 64]]) {
        let [first, second] = fields;
        let header = [u64::from_le_bytes(*leaf), first, second, 0, 0, 0, 0, 0];
        hash.update(self.features, zerocopy::transmute_ref!(&header), data);
    }

    fn extend(&self, hash: &mut Sha256, offset: u64, chunk: &[u8; CHUNK]) {
        self.measure(hash, b"EEXTEND\0", [offset, 0], chunk.as_chunks().0);
    }
}
