//! From the exception that AMD's CPU raised to what Intel's would have done.

use core::mem::offset_of;

use nsgx_abi::address::Gva;
use nsgx_abi::call::{Exit, Registers};
use nsgx_abi::sgx::enclu::EEXIT;
use nsgx_abi::sgx::{Tcs, tcs_flag};
use nsgx_abi::snp::VC_NOT_VALIDATED;

use super::access::gprsgx;
use super::enclu::leaf;
use super::walk::Access;
use super::{Fault, GP, Running, Trap, UD, rflags, vector};
use crate::memory::Memory;
use crate::{Machine, Platform, USER_END, require};

// The SVM exit codes that a #VC can carry.
const EXIT_DB: u64 = 0x41;
const EXIT_AC: u64 = 0x51;
/// In a page fault's error code.
const PROTECTION_KEY: u64 = 1 << 5;

impl Machine {
    /// Handles a trap from ring 3. `registers` come in as the enclave's, and go out as those to
    /// resume it with or, with an exit, as the application's. An exit uses `thread` up.
    #[inline]
    pub fn trap(
        &self,
        platform: &impl Platform,
        thread: &mut Running,
        registers: &mut Registers,
        trap: Trap,
    ) -> Option<Exit> {
        assert!(!thread.has_left);
        let Trap::Exception { vector, error_code, address } = trap else {
            return Some(self.aex(platform, thread, registers, None));
        };
        let handled = match vector {
            vector::UD => self.invalid_opcode(platform, thread, registers),
            vector::VC if self.is_hosts_whim(platform, thread, registers, error_code) => {
                return Some(self.aex(platform, thread, registers, None));
            }
            _ => self
                .exception(platform, thread, registers, vector, error_code, address)
                .map(|()| None),
        };
        let fault = match handled {
            Ok(Some(exit)) => return Some(exit),
            Ok(None) if registers.rip < USER_END => return None,
            // The thread has run off the end of the lower half, where IRET can't take it.
            Ok(None) => GP,
            Err(fault) => fault,
        };
        Some(self.aex(platform, thread, registers, Some(fault)))
    }

    /// Whether a #VC comes from an intercept that says nothing about the enclave. The host picks
    /// those, so it gets what it could have had anyway, an interrupt, and no exception that the
    /// enclave would trust. A page that it has made MMIO is such a case: that #VC leaves CR2 as the
    /// last page fault set it, which may be that of an enclave of the attacker's.
    #[cold]
    fn is_hosts_whim(
        &self,
        platform: &impl Platform,
        thread: &Running,
        registers: &Registers,
        exit_code: u64,
    ) -> bool {
        ![EXIT_DB, EXIT_AC, VC_NOT_VALIDATED].contains(&exit_code)
            && !self.view_of(platform, thread).code(Gva(registers.rip)).is_illegal_exit(exit_code)
    }

    /// Whether the thread has turned AEX-Notify on, so that each interruption must be an AEX.
    #[cold]
    pub fn wants_notice(&self, platform: &impl Platform, thread: &Running) -> bool {
        let flags: u64 = platform.load(thread.tcs, offset_of!(Tcs, flags));
        let notify: u8 = platform.load(thread.frame.gprsgx, gprsgx::AEX_NOTIFY);
        flags & tcs_flag::AEXNOTIFY != 0 && notify & 1 != 0
    }

    /// Carries out the instruction if it is ENCLU. Returns the exit if it was EEXIT.
    #[inline]
    fn invalid_opcode(
        &self,
        platform: &impl Platform,
        thread: &mut Running,
        registers: &mut Registers,
    ) -> Result<Option<Exit>, Fault> {
        let view = self.view_of(platform, thread);
        let length = view.enclu_length(Gva(registers.rip)).ok_or(UD)?;
        if leaf(registers) == EEXIT {
            return view.eexit(thread, registers).map(Some);
        }
        self.enclu(view, thread, registers)?;
        registers.rip = registers.rip.wrapping_add(length);
        registers.rflags &= !rflags::RF;
        if registers.rflags & rflags::TF != 0 {
            debug_trap(thread, registers)?;
        }
        Ok(None)
    }

    /// Cures any other exception, or says which one the enclave takes.
    #[inline(never)]
    fn exception(
        &self,
        platform: &impl Platform,
        thread: &Running,
        registers: &mut Registers,
        vector: u8,
        error_code: u64,
        address: Gva,
    ) -> Result<(), Fault> {
        let raised =
            Fault { error_code: error_code.try_into().unwrap_or(0), ..Fault::plain(vector) };
        Err(match (vector, error_code) {
            // The thread has shut itself out with WRPKRU, which no translation can cure.
            (vector::PF, _) if error_code & PROTECTION_KEY != 0 => {
                Access::of(error_code).refused(address)
            }
            (vector::PF, _) => return self.fill(platform, thread, address, Access::of(error_code)),
            (vector::DB, _) | (vector::VC, EXIT_DB) => return debug_trap(thread, registers),
            (vector::VC, EXIT_AC) => Fault::plain(vector::AC),
            (vector::VC, VC_NOT_VALIDATED) => Access::Read.refused(address),
            (vector::VC, _) => UD,
            (vector::GP, _) => match self.view_of(platform, thread).code(Gva(registers.rip)) {
                code if code.is_int3() && thread.opted_in => Fault::plain(vector::BP),
                code if code.is_int3() || code.is_illegal() => UD,
                _ => raised,
            },
            _ => raised,
        })
    }

    /// Gives the shadow page table a translation that allows `access`, if the thread may have one.
    fn fill(
        &self,
        platform: &impl Platform,
        thread: &Running,
        address: Gva,
        access: Access,
    ) -> Result<(), Fault> {
        if thread.shape.contains(address) {
            let view = self.view_of(platform, thread);
            let (page, rights) = view.regular(address, access)?;
            // Still under the lock, so that this can't undo an `unmap`.
            platform.map_epc(address.page(), page, rights);
            return Ok(());
        }
        require(access != Access::Fetch, GP)?;
        let found = thread.page_table.walk(platform, address, access)?;
        require(found.private, access.refused(address))?;
        let mapped = platform.map_guest(address.page(), found.frame, found.rights.write);
        mapped.or(Err(access.refused(address)))
    }
}

/// A #DB, which only a thread that opted in takes. For others, Intel's POPF can't set TF and its
/// INT1 is an invalid opcode.
fn debug_trap(thread: &Running, registers: &mut Registers) -> Result<(), Fault> {
    require(!thread.opted_in, Fault::plain(vector::DB))?;
    require(registers.rflags & rflags::TF != 0, UD)?;
    registers.rflags &= !rflags::TF;
    Ok(())
}
