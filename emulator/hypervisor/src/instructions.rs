//! The instructions that the hypervisor carries out in the processor's place.

use nsgx_abi::snp::rmp::{FAIL_SIZEMISMATCH, WRITE};
use nsgx_snp_model::host::Quirks;
use nsgx_snp_model::rmp::{Completion, Rmp};

use crate::counters::Counter;
use crate::events::vector;
use crate::memory::Place;
use crate::paging::{CR0_PE, CR0_PG, CR4_PAE, EFER_LMA, EFER_LME};
use crate::vcpu::Vcpu;

const CARRY: u64 = 1;
const PARITY: u64 = 1 << 2;
const ZERO: u64 = 1 << 6;
/// OF, SF, ZF, AF and PF.
const RESULT_FLAGS: u64 = 0x8d4;
const CR0_ET: u64 = 1 << 4;
const CR0_NW: u64 = 1 << 29;
const CR0_CD: u64 = 1 << 30;
/// VME to UMIP, FSGSBASE, OSXSAVE, SMEP, SMAP and PKE.
const CR4_KNOWN: u64 = 0x75_0fff;

/// What a vCPU still owes the TLBs. RMPADJUST flushes none, so on hardware a lower VMPL keeps a
/// right that it has lost until the broadcast. Here it loses it at once, and the debt is checked.
#[derive(Default)]
pub struct Tlbs {
    /// A page whose write right VMPL0 took away.
    pub stale: Option<u64>,
    /// INVLPGB has run, and TLBSYNC will wait for it.
    flushing: bool,
    /// After an INVLPGB of every translation, how many TLBSYNCs it still takes to be sure.
    syncs_left: u8,
}

impl Vcpu {
    /// QEMU knows none of these instructions. Any other #UD is the guest's own.
    pub fn invalid_opcode(&mut self) {
        let privileged = self.vmcb.state.cpl == 0;
        match self.instruction() {
            [0xf2, 0x0f, 0x01, 0xff, ..] if privileged && self.vmpl == 0 => self.pvalidate(),
            [0xf2, 0x0f, 0x01, 0xff, ..] => self.raise(vector::GP, Some(0)),
            [0xf3, 0x0f, 0x01, 0xfe, ..] if self.is_64_bit() && privileged => self.rmpadjust(),
            [0xf3, 0x0f, 0x01, 0xfe, ..] if self.is_64_bit() => self.raise(vector::GP, Some(0)),
            [0x0f, 0x01, 0xfe | 0xff, ..] if !privileged => self.raise(vector::GP, Some(0)),
            [0x0f, 0x01, 0xfe, ..] => self.invlpgb(),
            [0x0f, 0x01, 0xff, ..] => self.tlbsync(),
            _ => self.xsavec().unwrap_or_else(|| self.raise(vector::UD, None)),
        }
    }

    /// A #GP that is trapped makes no double fault by itself (APM volume 2, 8.2.9).
    pub fn general_protection(&mut self) {
        let interrupted = self.vmcb.event;
        match (interrupted >> 8 & 7 == 3).then_some(interrupted as u8) {
            Some(vector::DF) => self.stop(format_args!("shut its CPU down with a triple fault")),
            Some(0 | 10..=14) => self.raise(vector::DF, Some(0)),
            None if self.compacted_xrstor().is_some() => {}
            _ => self.raise(vector::GP, Some(self.vmcb.exit_info_1 as u32)),
        }
    }

    /// The operand is in APM volume 3. Only a flush that names no address and no PCID, and takes
    /// global pages in, is sure to reach another VMPL's translation.
    fn invlpgb(&mut self) {
        const ADDRESS_OR_PCID: u64 = 0b11;
        const GLOBAL: u64 = 1 << 3;
        const RESERVED: u64 = 0xfc0;
        let operand = self.vmcb.state.rax;
        if operand & RESERVED != 0 {
            return self.raise(vector::GP, Some(0));
        }
        self.tlbs.flushing = true;
        if operand & (ADDRESS_OR_PCID | GLOBAL) == GLOBAL {
            let is_zen_3 = self.host_has(Quirks::ONE_TLBSYNC);
            self.tlbs.syncs_left = if is_zen_3 { 1 } else { 2 };
        }
        self.skip(3);
        for _ in 0..2 {
            if self.comes_next([0x0f, 0x01, 0xff]) {
                self.tlbsync();
            }
        }
    }

    /// Whatever an INVLPGB asked for, every TLB is emptied.
    fn tlbsync(&mut self) {
        if core::mem::take(&mut self.tlbs.flushing) {
            self.count(Counter::TlbFlush);
            self.machine.shoot_down(u8::MAX);
        }
        match self.tlbs.syncs_left {
            0 => {}
            1 => self.tlbs = Tlbs::default(),
            _ => self.tlbs.syncs_left -= 1,
        }
        self.skip(3);
    }

    /// The page at rAX, or a #PF.
    fn page_operand(&mut self, name: &str) -> Option<Place> {
        let rax = self.vmcb.state.rax;
        let linear = if self.is_64_bit() { rax } else { rax & 0xffff_ffff };
        let Some(to) = self.translate(linear) else {
            self.vmcb.state.cr2 = linear;
            self.raise(vector::PF, Some(0));
            return None;
        };
        let why = match self.machine.memory.locate(to.gpa) {
            Some(place) if to.private => return Some(place),
            Some(_) => "it is mapped without the C-bit",
            None => "there is no memory there",
        };
        self.stop(format_args!("ran {name} on guest-physical address {:#x}, but {why}", to.gpa))
    }

    fn complete(&mut self, code: u32) {
        let state = &mut self.vmcb.state;
        state.rax = code.into();
        state.rflags &= !RESULT_FLAGS;
        state.rflags |= if code == 0 { ZERO } else { 0 };
        state.rflags |= if code.count_ones().is_multiple_of(2) { PARITY } else { 0 };
        self.skip(4);
    }

    fn pvalidate(&mut self) {
        self.count(Counter::Pvalidate);
        let Some(place) = self.page_operand("PVALIDATE") else { return };
        let (large, valid) = (self.vmcb.state.rcx & 1 != 0, self.vmcb.state.rdx & 1 != 0);
        let split = self.has_small_backing(place);
        let change = |rmp: &mut Rmp<'_>| {
            if split {
                rmp.split(place.page);
            }
            rmp.pvalidate(place.page, large, valid)
        };
        match self.machine.change_rmp(place, large, change) {
            Ok(Completion { code, unchanged }) => {
                if code == FAIL_SIZEMISMATCH {
                    self.count(Counter::SizeMismatch);
                }
                self.vmcb.state.rflags = self.vmcb.state.rflags & !CARRY | u64::from(unchanged);
                self.complete(code);
            }
            Err(rule) => self.violation("ran PVALIDATE on", place, rule),
        }
    }

    fn rmpadjust(&mut self) {
        self.count(Counter::Rmpadjust);
        let Some(place) = self.page_operand("RMPADJUST") else { return };
        let (large, attributes) = (self.vmcb.state.rcx & 1 != 0, self.vmcb.state.rdx);
        let (page, vmpl) = (place.page, self.vmpl);
        let writers = |rmp: &Rmp<'_>| [1, 2, 3].map(|to| rmp.entry(page).permissions(to) & WRITE);
        let (result, revoked) = self.machine.change_rmp(place, large, |rmp| {
            let before = writers(rmp);
            let result = rmp.rmpadjust(page, large, vmpl, attributes);
            // Only one VMPL's rights change.
            (result, writers(rmp) < before)
        });
        // With one vCPU there is no other TLB, and COCONUT-SVSM broadcasts nothing.
        if revoked && vmpl == 0 && self.machine.cpus.len() > 1 {
            self.tlbs = Tlbs { stale: Some(place.gpa), ..Tlbs::default() };
        }
        match result {
            Ok(completion) => self.complete(completion.code),
            Err(rule) => self.violation("ran RMPADJUST on", place, rule),
        }
    }

    /// MOV to CR0, CR4 or CR8. KVM traps these, and the nested root depends on the first two.
    pub fn write_control_register(&mut self) {
        let (rex, operands, length) = match self.instruction() {
            [0x0f, 0x22, operands, ..] => (0, operands, 3),
            [rex @ 0x40..=0x4f, 0x0f, 0x22, operands, ..] => (rex, operands, 4),
            [0x66, 0x0f, 0x22, operands, ..] => (0, operands, 4),
            [0xf0, 0x0f, 0x22, operands, ..] => (4, operands, 4),
            bytes => self.stop(format_args!(
                "wrote a control register with {bytes:02x?}; the emulator knows only MOV"
            )),
        };
        let value = self.vmcb.register(operands & 7 | (rex & 1) << 3);
        let value = if self.is_64_bit() { value } else { value & 0xffff_ffff };
        let (counter, accepted) = match operands >> 3 & 7 | (rex & 4) << 1 {
            0 => (Counter::WriteCr0, self.write_cr0(value)),
            4 => (Counter::WriteCr4, self.write_cr4(value)),
            _ => (Counter::WriteCr8, self.write_cr8(value)),
        };
        self.count(counter);
        if accepted { self.skip(length) } else { self.raise(vector::GP, Some(0)) }
    }

    fn write_cr0(&mut self, value: u64) -> bool {
        let is_64_bit = self.is_64_bit();
        let state = &mut self.vmcb.state;
        let long = value & CR0_PG != 0 && state.efer & EFER_LME != 0;
        let valid = value >> 32 == 0
            && value & (CR0_PG | CR0_PE) != CR0_PG
            && value & (CR0_CD | CR0_NW) != CR0_NW
            && if long { state.cr4 & CR4_PAE != 0 } else { !is_64_bit };
        if valid {
            state.cr0 = value | CR0_ET;
            state.efer = state.efer & !EFER_LMA | if long { EFER_LMA } else { 0 };
        }
        valid
    }

    fn write_cr4(&mut self, value: u64) -> bool {
        let valid = value & !CR4_KNOWN == 0 && (value & CR4_PAE != 0 || !self.is_long_mode());
        if valid {
            self.vmcb.state.cr4 = value;
        }
        valid
    }

    fn write_cr8(&mut self, value: u64) -> bool {
        if value < 16 {
            self.with_apic(|apic| apic.set_tpr((value as u8) << 4));
        }
        value < 16
    }
}
