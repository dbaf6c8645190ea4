//! EENTER and ERESUME.

use core::mem::offset_of;

use nsgx_abi::PAGE;
use nsgx_abi::address::Gva;
use nsgx_abi::call::{Exit, Registers, Thread, exit};
use nsgx_abi::sgx::attribute::{self, INIT};
use nsgx_abi::sgx::enclu::{EENTER, ERESUME};
use nsgx_abi::sgx::secinfo::PT_TCS;
use nsgx_abi::sgx::{GprSgx, Tcs, tcs_flag};

use super::access::{Frame, gprsgx, is_usable};
use super::enclu::leaf;
use super::walk::{Access, PageTable};
use super::{Fault, GP, Outside, Running, rflags, vector};
use crate::memory::Memory;
use crate::secs::Shape;
use crate::{Machine, Platform, USER_END, require, xsave};

/// TCS.STATE while a thread is using it.
const ACTIVE: u64 = 1;

impl Machine {
    /// Carries out EENTER or ERESUME, as RAX says, for the enclave whose EID is `id`.
    ///
    /// The registers go from the application's to the enclave's, or stay as they are on a fault.
    /// RIP and the FS and GS bases are then canonical in 48 bits, and RFLAGS has IF and no other
    /// bit that ring 3 can't set. A single step over EENTER ends at once, with an AEX.
    #[inline(never)]
    pub fn enter(
        &self,
        platform: &impl Platform,
        id: u64,
        thread: &mut Thread,
    ) -> Result<Running, Exit> {
        let is_eenter = leaf(&thread.registers) == EENTER;
        let entered = self.try_enter(platform, id, thread);
        let registers = &mut thread.registers;
        match entered {
            Ok(mut running) if is_eenter && registers.rflags & rflags::TF != 0 => {
                Err(self.aex(platform, &mut running, registers, Some(Fault::plain(vector::DB))))
            }
            entered => entered.map_err(|fault| fault.exit(exit::FAULT)),
        }
    }

    #[inline(always)]
    fn try_enter(
        &self,
        platform: &impl Platform,
        id: u64,
        thread: &mut Thread,
    ) -> Result<Running, Fault> {
        let page_table = PageTable::of(thread);
        let registers = &mut thread.registers;
        let (tcs_address, aep) = (Gva(registers.rbx), registers.rcx);
        require(matches!(leaf(registers), EENTER | ERESUME), GP)?;
        require(tcs_address.is_aligned(PAGE) && page_table.is_canonical(tcs_address.0), GP)?;
        let view = self.view(platform, thread.secs, page_table).ok_or(GP)?;
        require(view.enclave.id() == id, GP)?;
        let tcs_page = view.writable(tcs_address)?;
        require(page_table.is_canonical(aep), GP)?;
        require(is_usable(tcs_page, PT_TCS), Access::Write.refused(tcs_address))?;
        let tcs: Tcs = platform.load(tcs_page.number, 0);
        require((tcs.ossa | tcs.ofs_base | tcs.ogs_base).is_multiple_of(PAGE), GP)?;
        require(tcs.flags & tcs_flag::RESERVED == 0, GP)?;
        let shape = view.enclave.shape(platform);
        require(shape.has(INIT), GP)?;
        let opted_in = tcs.flags & tcs_flag::DBGOPTIN != 0;
        let notifies = tcs.flags & tcs_flag::AEXNOTIFY != 0;
        require(opted_in || notifies == shape.has(attribute::AEXNOTIFY), GP)?;

        // The frame to resume, unless it asks for AEX-Notify, which makes this an EENTER.
        let mut interrupted = None;
        if leaf(registers) == ERESUME {
            let index = tcs.cssa.checked_sub(1).ok_or(GP)?;
            let frame = view.frame(&shape, &tcs, index)?;
            let notify: u8 = platform.load(frame.gprsgx, gprsgx::AEX_NOTIFY);
            interrupted = (!notifies || notify & 1 == 0).then_some((index, frame));
        }
        let Registers { rflags, fs_base, gs_base, .. } = *registers;
        let (cssa, frame) = if let Some((index, frame)) = interrupted {
            resume(platform, shape.attributes.xfrm, tcs.state, frame, registers)?;
            (index, frame)
        } else {
            require(tcs.cssa < tcs.nssa, GP)?;
            let frame = view.frame(&shape, &tcs, tcs.cssa)?;
            start(platform, &shape, &tcs, frame, registers)?;
            (tcs.cssa, frame)
        };
        let step = if opted_in { rflags & rflags::TF } else { 0 };
        registers.rflags = (registers.rflags & rflags::USER) | step | rflags::FIXED;
        platform.store(tcs_page.number, offset_of!(Tcs, state), &ACTIVE);
        if cssa != tcs.cssa {
            platform.store(tcs_page.number, offset_of!(Tcs, cssa), &cssa);
        }
        platform.store(tcs_page.number, offset_of!(Tcs, aep), &aep);
        Ok(Running {
            secs: thread.secs,
            shape,
            page_table,
            epoch: view.enclave.thread_enters(),
            tcs: tcs_page.number,
            tcs_address,
            cssa,
            frame,
            aep,
            opted_in,
            outside: Outside { rflags, fs_base, gs_base },
            has_left: false,
        })
    }
}

/// Whether the monitor, which has four levels of page tables, can give registers these addresses.
#[inline]
fn are_loadable(addresses: [u64; 3]) -> bool {
    addresses.into_iter().fold(0, |all, address| all | address.wrapping_add(USER_END)) >> 48 == 0
}

/// The rest of EENTER.
#[inline(always)]
fn start(
    platform: &impl Platform,
    shape: &Shape,
    tcs: &Tcs,
    frame: Frame,
    registers: &mut Registers,
) -> Result<(), Fault> {
    let rip = shape.base.wrapping_add(tcs.oentry);
    let fs_base = shape.base.wrapping_add(tcs.ofs_base);
    let gs_base = shape.base.wrapping_add(tcs.ogs_base);
    require(are_loadable([rip, fs_base, gs_base]), GP)?;
    require(tcs.state != ACTIVE, GP)?;

    platform.load_vectors(shape.attributes.xfrm, None);
    platform.store(frame.gprsgx, gprsgx::URSP, &[registers.rsp, registers.rbp]);
    (registers.rax, registers.rcx) = (tcs.cssa.into(), registers.rip);
    (registers.rip, registers.fs_base, registers.gs_base) = (rip, fs_base, gs_base);
    registers.rflags &= !rflags::RF;
    Ok(())
}

/// The rest of ERESUME.
#[cold]
fn resume(
    platform: &impl Platform,
    xfrm: u64,
    tcs_state: u64,
    frame: Frame,
    registers: &mut Registers,
) -> Result<(), Fault> {
    let GprSgx { general, rflags, rip, fs_base, gs_base, .. } =
        platform.load(frame.gprsgx, gprsgx::START);
    require(are_loadable([rip, fs_base, gs_base]), GP)?;
    require(tcs_state != ACTIVE, GP)?;
    require(xsave::restore(platform, xfrm, frame.xsave), GP)?;

    let mut words = [0u64; 20];
    words[..16].copy_from_slice(&general);
    *registers = Registers { rflags, rip, fs_base, gs_base, ..zerocopy::transmute!(words) };
    Ok(())
}
