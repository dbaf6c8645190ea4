//! The VMCB, and the instructions that move a guest's state into and out of QEMU's CPU.

#![allow(unsafe_code, reason = "privileged instructions")]

use core::arch::asm;
use core::mem::offset_of;

use nsgx_abi::snp::vmsa::Vmsa;
use nsgx_abi::snp::vmsa::features::DEBUG_SWAP;
use zerocopy::{FromZeros, IntoBytes};

use super::control::{Control, Intercepts};
use super::hardware::{tsc, write_msr};
use super::physical::{Heap, Physical};

pub const MSR_TSC_AUX: u32 = 0xc000_0103;
const MSR_HOST_SAVE_AREA: u32 = 0xc001_0117;
/// x87, SSE and AVX.
const VECTOR_STATE: u64 = 7;
/// The rest of a VMSA page is reserved.
const STATE_END: usize = offset_of!(Vmsa, reserved_670);

/// APM volume 2, appendix B. A VMSA starts like the VMCB's save area and has room for the rest of
/// the registers, so the running VMSA's working copy stands in its place.
#[repr(C, align(4096))]
#[derive(FromZeros)]
pub struct Vmcb {
    control: Control,
    state: Vmsa,
    xsave: XsaveArea,
}
const _: () = assert!(offset_of!(Vmcb, state) == 0x400);

#[repr(C, align(64))]
#[derive(FromZeros)]
struct XsaveArea {
    fcw: u16,
    fsw: u16,
    ftw: u16,
    fop: u16,
    rip: u64,
    dp: u64,
    mxcsr: u32,
    mxcsr_mask: u32,
    x87: [[u8; 16]; 8],
    xmm: [u8; 256],
    reserved: [u8; 96],
    present: u64,
    header: [u64; 7],
    ymm_high: [u8; 256],
}

impl Vmcb {
    /// Makes this CPU's VMCB.
    pub fn new(heap: &Heap, intercepts: Intercepts) -> &'static mut Self {
        write_msr(MSR_HOST_SAVE_AREA, heap.pages(1).0);
        let vmcb = &mut heap.zeroed::<Self>(1)[0];
        vmcb.control.set_up(intercepts);
        vmcb
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    pub fn control_mut(&mut self) -> &mut Control {
        &mut self.control
    }

    pub fn state(&self) -> &Vmsa {
        &self.state
    }

    pub fn state_mut(&mut self) -> &mut Vmsa {
        &mut self.state
    }

    /// The nested page table for the next entry, and whether writes to CR4 and CR8 exit.
    pub fn prepare(&mut self, root: Physical, traps_cr4_and_cr8: bool) {
        self.control.prepare(root, traps_cr4_and_cr8);
    }

    /// Takes over the state in a VMSA page.
    pub fn load(&mut self, vmsa: Physical, intercepts: Intercepts) {
        vmsa.read_bytes(&mut self.state.as_mut_bytes()[..STATE_END]);
        let has_debug_swap = self.state.sev_features & DEBUG_SWAP != 0;
        self.control.change_guest(intercepts, self.state.vmpl, has_debug_swap);
    }

    /// Puts the state that VMRUN does not switch into the CPU. `state.xcr0` must be valid.
    pub fn activate(&mut self) {
        let (state, area) = (&self.state, &mut self.xsave);
        (area.fcw, area.fsw, area.ftw) = (state.x87_fcw, state.x87_fsw, state.x87_ftw & 0xff);
        (area.fop, area.rip, area.dp) = (state.x87_fop, state.x87_rip, state.x87_dp);
        for (slot, register) in area.x87.iter_mut().zip(state.x87_registers.as_chunks::<10>().0) {
            slot[..10].copy_from_slice(register);
        }
        (area.mxcsr, area.xmm, area.ymm_high) = (state.mxcsr, state.xmm, state.ymm_high);
        area.present = VECTOR_STATE;
        write_msr(MSR_TSC_AUX, state.tsc_aux.into());
        // SAFETY: the hypervisor uses none of these registers, and both areas are aligned.
        unsafe {
            asm!(
                "xsetbv", "xrstor64 [{area}]",
                "mov eax, {xcr0:e}", "xsetbv",
                "mov eax, {pkru:e}", "wrpkru",
                "mov rax, {vmcb}", "vmload rax",
                area = in(reg) &raw const self.xsave, vmcb = in(reg) &raw const *self,
                xcr0 = in(reg) self.state.xcr0, pkru = in(reg) self.state.pkru,
                inout("rax") VECTOR_STATE => _, in("ecx") 0, in("edx") 0,
            );
        }
    }

    /// Brings `state`'s FS, GS, TR, LDTR and system call MSRs up to date.
    pub fn save_segments(&mut self) {
        // SAFETY: VMSAVE writes only integers in this VMCB.
        unsafe { asm!("vmsave rax", in("rax") &raw mut *self) }
    }

    /// Writes the whole state back to a VMSA page.
    pub fn store(&mut self, vmsa: Physical) {
        self.save_segments();
        // SAFETY: XSAVE writes only integers in the area, which is aligned and large enough.
        unsafe {
            asm!(
                "xgetbv", "mov {xcr0:e}, eax",
                "rdpkru", "mov {pkru:e}, eax",
                "mov eax, {all}", "xsetbv", "xsave64 [{area}]",
                area = in(reg) &raw mut self.xsave, all = const VECTOR_STATE,
                xcr0 = out(reg) self.state.xcr0, pkru = out(reg) self.state.pkru,
                out("rax") _, in("ecx") 0, out("edx") _,
            );
        }
        let (state, area) = (&mut self.state, &self.xsave);
        (state.x87_fcw, state.x87_fsw, state.x87_ftw) = (area.fcw, area.fsw, area.ftw & 0xff);
        (state.x87_fop, state.x87_rip, state.x87_dp) = (area.fop, area.rip, area.dp);
        for (register, slot) in
            state.x87_registers.as_chunks_mut::<10>().0.iter_mut().zip(&area.x87)
        {
            register.copy_from_slice(&slot[..10]);
        }
        (state.mxcsr, state.xmm, state.ymm_high) = (area.mxcsr, area.xmm, area.ymm_high);
        vmsa.write_bytes(&state.as_bytes()[..STATE_END]);
    }

    /// Runs the guest until its next exit.
    pub fn run(&mut self) {
        const RCX: usize = offset_of!(Vmcb, state) + offset_of!(Vmsa, rcx);
        const _: () = assert!(offset_of!(Vmsa, r15) == offset_of!(Vmsa, rcx) + 112);
        // SAFETY: nested paging keeps the guest out of the hypervisor's memory. The exit restores
        // RAX and RSP; the other registers are saved here or declared clobbered.
        unsafe {
            asm!(
                "push rbx", "push rbp",
                ".set slot, {rcx}",
                ".irp register, rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
                ".ifnc \\register, rsp", "mov \\register, [rax + slot]", ".endif",
                ".set slot, slot + 8",
                ".endr",
                "vmrun rax",
                ".set slot, {rcx}",
                ".irp register, rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
                ".ifnc \\register, rsp", "mov [rax + slot], \\register", ".endif",
                ".set slot, slot + 8",
                ".endr",
                "pop rbp", "pop rbx",
                rcx = const RCX, inout("rax") &raw mut *self => _,
                out("r12") _, out("r13") _, out("r14") _, out("r15") _, clobber_abi("sysv64"),
            );
        }
    }

    /// Also returns the TSC's rise. Never inlined, so that its overhead is the same for each caller.
    #[inline(never)]
    pub fn timed_run(&mut self) -> u64 {
        let start = tsc();
        self.run();
        tsc().wrapping_sub(start)
    }
}
