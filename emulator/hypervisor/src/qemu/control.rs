//! The VMCB's control area (APM volume 2, appendix B): what exits, why, and events for the guest.

use core::mem::offset_of;

use nsgx_snp_model::cpu::event::Event;
use nsgx_snp_model::kvm::ports;
use zerocopy::FromZeros;

use super::physical::{Heap, Physical};

pub mod exit {
    pub use nsgx_abi::snp::ghcb::exit::{CPUID, IO, MSR};
    use nsgx_abi::vector;

    pub const WRITE_CR3: u64 = 0x13;
    pub const WRITE_CR4: u64 = 0x14;
    pub const WRITE_CR8: u64 = 0x18;
    pub const READ_DR7: u64 = 0x27;
    pub const WRITE_DR7: u64 = 0x37;
    /// Plus the vector.
    const EXCEPTION: u64 = 0x40;
    pub const INVALID_OPCODE: u64 = EXCEPTION + vector::UD as u64;
    pub const GENERAL_PROTECTION: u64 = EXCEPTION + vector::GP as u64;
    pub const PAGE_FAULT: u64 = EXCEPTION + vector::PF as u64;
    pub const INTERRUPT: u64 = 0x60;
    pub const WRITE_CR0: u64 = 0x65;
    pub const RDPMC: u64 = 0x6f;
    pub const INVD: u64 = 0x76;
    pub const PAUSE: u64 = 0x77;
    pub const HLT: u64 = 0x78;
    pub const INVLPGA: u64 = 0x7a;
    pub const SHUTDOWN: u64 = 0x7f;
    pub const VMRUN: u64 = 0x80;
    pub const VMMCALL: u64 = 0x81;
    pub const SKINIT: u64 = 0x86;
    pub const WBINVD: u64 = 0x89;
    pub const MONITOR: u64 = 0x8a;
    pub const MWAIT: u64 = 0x8b;
    pub const NESTED_FAULT: u64 = 0x400;
    pub const INVALID: u64 = 0xffff_ffff;
}

const V_TPR: u32 = 0xf;
const V_IRQ: u32 = 1 << 8;
const V_IGNORE_TPR: u32 = 1 << 20;
const V_INTR_MASKING: u32 = 1 << 24;

/// The maps of MSRs and ports that exit, which all vCPUs share.
#[derive(Clone, Copy)]
pub struct Intercepts {
    msrs: Physical,
    /// For VMPL0, and for the others.
    ports: [Physical; 2],
}

impl Intercepts {
    /// Every MSR but those that VMLOAD and VMSAVE switch, and every port but the guest's timers.
    pub fn new(heap: &Heap) -> Self {
        let switched =
            (0x174..=0x176).chain(0xc000_0081..=0xc000_0084).chain(0xc000_0100..=0xc000_0102u32);
        let numbers = switched.map(|msr| (msr & 0x1fff) as usize + (msr >> 31) as usize * 0x2000);
        Self {
            msrs: all_bits_but(heap, 0x2000, numbers.flat_map(|msr| [2 * msr, 2 * msr + 1])),
            ports: [
                all_bits_but(heap, 0x3000, []),
                all_bits_but(heap, 0x3000, ports::timers().map(usize::from)),
            ],
        }
    }
}

fn all_bits_but(heap: &Heap, size: usize, clear: impl IntoIterator<Item = usize>) -> Physical {
    let map = heap.zeroed::<u8>(size);
    map.fill(0xff);
    clear.into_iter().for_each(|bit| map[bit / 8] &= !(1 << (bit % 8)));
    Physical(map.as_ptr() as u64)
}

fn set_bit(word: &mut u32, bit: u64, on: bool) {
    *word = *word & !(1 << bit) | u32::from(on) << bit;
}

#[repr(C)]
#[derive(FromZeros)]
pub struct Control {
    intercept_cr: u32,
    intercept_dr: u32,
    intercept_exceptions: u32,
    intercept: [u32; 2],
    reserved_014: [u8; 0x2c],
    io_map: u64,
    msr_map: u64,
    tsc_offset: u64,
    asid: u32,
    tlb_control: u32,
    interrupt_control: u32,
    interrupt_vector: u32,
    interrupt_shadow: u64,
    exit_code: u64,
    exit_info: [u64; 2],
    interrupted_event: Event,
    nested_paging: u64,
    reserved_098: [u8; 0x10],
    event: Event,
    nested_root: u64,
    reserved_0b8: [u8; 0x348],
}
const _: () = assert!(offset_of!(Control, event) == 0xa8);

impl Control {
    /// Intercepts what KVM does for an SNP guest, and #UD and #GP, which is how the instructions
    /// that QEMU lacks arrive.
    pub(super) fn set_up(&mut self, intercepts: Intercepts) {
        use exit::*;
        use nsgx_abi::vector::{AC, DB, GP, UD};
        self.intercept_exceptions = 1 << DB | 1 << UD | 1 << GP | 1 << AC;
        let codes = [INTERRUPT, WRITE_CR0, RDPMC, CPUID, INVD, HLT, INVLPGA, IO, MSR, SHUTDOWN];
        for code in codes.into_iter().chain(VMRUN..=SKINIT).chain([WBINVD, MONITOR, MWAIT]) {
            self.intercept[(code - INTERRUPT) as usize / 32] |= 1 << (code % 32);
        }
        (self.msr_map, self.io_map) = (intercepts.msrs.0, intercepts.ports[0].0);
        (self.asid, self.nested_paging) = (1, 1);
    }

    pub(super) fn change_guest(&mut self, intercepts: Intercepts, vmpl: u8, has_debug_swap: bool) {
        (self.event, self.interrupt_shadow) = (Event::NONE, 0);
        let dr7 = 1 << (exit::READ_DR7 - 0x20) | 1 << (exit::WRITE_DR7 - 0x20);
        self.intercept_dr = if has_debug_swap { 0 } else { dr7 };
        self.io_map = intercepts.ports[usize::from(vmpl != 0)].0;
    }

    pub(super) fn prepare(&mut self, root: Physical, traps_cr4_and_cr8: bool) {
        // QEMU 7.2 aborts if CR8 is written while an interrupt is on offer.
        let (cr4, cr8) = (traps_cr4_and_cr8, traps_cr4_and_cr8 || self.is_offering());
        self.intercept_cr &= 1 << exit::WRITE_CR3;
        self.intercept_cr |= u32::from(cr4) << exit::WRITE_CR4 | u32::from(cr8) << exit::WRITE_CR8;
        self.nested_root = root.0;
    }

    pub fn trap_pause(&mut self, on: bool) {
        set_bit(&mut self.intercept[0], exit::PAUSE - exit::INTERRUPT, on);
    }

    pub fn trap_cr3_and_page_faults(&mut self, on: bool) {
        set_bit(&mut self.intercept_cr, exit::WRITE_CR3, on);
        set_bit(&mut self.intercept_exceptions, nsgx_abi::vector::PF.into(), on);
    }

    pub fn exit_code(&self) -> u64 {
        // QEMU 7.2 writes 32 bits of the code, later versions 64.
        self.exit_code & 0xffff_ffff
    }

    pub fn exit_info(&self) -> [u64; 2] {
        self.exit_info
    }

    /// What the next entry delivers.
    pub fn event(&self) -> Event {
        self.event
    }

    pub fn inject(&mut self, event: Event) {
        self.event = event;
    }

    /// After an exit: the next entry delivers only an event that this exit cut short.
    pub fn repeat_interrupted_event(&mut self) {
        self.event = self.interrupted_event.repeated();
    }

    pub fn has_shadow(&self) -> bool {
        self.interrupt_shadow != 0
    }

    pub fn end_shadow(&mut self) {
        self.interrupt_shadow = 0;
    }

    /// Whether another VMSA can run now. An event or an interrupt shadow would not survive that.
    pub fn is_quiet(&self) -> bool {
        !self.event.is_pending() && !self.has_shadow()
    }

    /// The guest's CR8.
    pub fn priority(&self) -> u8 {
        (self.interrupt_control & V_TPR) as u8
    }

    /// Sets the guest's CR8, and takes back any interrupt on offer.
    pub fn reset_interrupts(&mut self, priority: u8) {
        self.interrupt_control = V_INTR_MASKING | u32::from(priority);
    }

    /// The guest takes this interrupt as soon as its IF allows.
    pub fn offer(&mut self, vector: u8) {
        self.interrupt_vector = vector.into();
        self.interrupt_control |= V_IRQ | V_IGNORE_TPR;
    }

    pub fn is_offering(&self) -> bool {
        self.interrupt_control & V_IRQ != 0
    }
}
