//! A hostile host, for tests. [`deed`] lists what it does at a guest's bidding.

use core::mem::{offset_of, replace, take};

use nsgx_abi::launch::BASE;
use nsgx_abi::snp::ghcb::Doorbell;
use nsgx_abi::snp::vmsa::{EFER_SVME, Vmsa};
use nsgx_abi::{LARGE_PAGE, PAGE, PAGE_SIZE, vector};
use nsgx_snp_model::counters::Counter;
use nsgx_snp_model::cpu::decode::{HLT, VMMCALL};
use nsgx_snp_model::cpu::event::{Event, NMI_VECTOR};
use nsgx_snp_model::host::deed;
use nsgx_snp_model::rmp::{Access, Entry};
use spin::mutex::SpinMutex;

use super::interrupts::Interrupts;
use super::psp::Psp;
use crate::machine::Place;
use crate::processor::faults;
use crate::qemu::hardware::port_write;
use crate::qemu::physical::{Heap, Physical};
use crate::vcpu::Vcpu;

const COM1: u16 = 0x3f8;

/// A trap is a HLT in place of an instruction's first byte.
struct Traps {
    /// For each byte of the monitor's program, how it differs from the HLT that is in its place.
    differences: &'static mut [u8],
    in_enclave: bool,
    plan: [u64; 3],
    sprung: u64,
    trace: u64,
}

/// What the host remembers between deeds.
pub struct Attack {
    traps: SpinMutex<Traps>,
    spare: SpinMutex<(Entry, [u8; PAGE_SIZE])>,
}

impl Attack {
    pub fn new(heap: &Heap) -> Self {
        let (differences, plan) = (heap.zeroed(LARGE_PAGE as usize), [deed::NOTHING; 3]);
        Self {
            traps: SpinMutex::new(Traps {
                differences,
                in_enclave: false,
                plan,
                sprung: 0,
                trace: 0,
            }),
            spare: SpinMutex::new((Entry::default(), [0; PAGE_SIZE])),
        }
    }

    pub fn on<'a>(
        &'a self,
        vcpu: &'a mut Vcpu,
        interrupts: &'a Interrupts,
        psp: &'a Psp,
    ) -> Accomplice<'a> {
        Accomplice { attack: self, vcpu, interrupts, psp }
    }
}

/// The host at one exit, with all that its deeds reach.
pub struct Accomplice<'a> {
    attack: &'a Attack,
    vcpu: &'a mut Vcpu,
    interrupts: &'a Interrupts,
    psp: &'a Psp,
}

impl Accomplice<'_> {
    /// Says whether this VMMCALL asked for a deed, or was a trap.
    pub fn answer_hypercall(mut self) -> bool {
        let &Vmsa { rax, rdi, rsi, rdx, cpl, .. } = self.vcpu.state();
        let is_guest = self.vcpu.vmpl() != 0;
        let is_trap = !is_guest && cpl == 3 && take(&mut self.attack.traps.lock().in_enclave);
        if !is_guest && !is_trap {
            return false;
        }
        self.vcpu.skip(VMMCALL.len());
        match rax {
            _ if is_trap => self.carry_out_plan(),
            deed::PLAN => self.attack.traps.lock().plan = [rdx, rdi, rsi],
            _ => self.vcpu.state_mut().rax = self.perform(rax, rdi, rsi),
        }
        true
    }

    /// At a HLT: if it is a trap, puts the instruction back and carries out the plan.
    pub fn spring_trap(mut self) -> bool {
        let found = self.vcpu.linear().translate(self.vcpu.state().rip);
        let Some(offset) = found.and_then(|to| to.gpa.checked_sub(BASE)) else { return false };
        let mut traps = self.attack.traps.lock();
        if traps.differences.get(offset as usize).is_none_or(|&difference| difference == 0) {
            return false;
        }
        self.set_trap(&mut traps, offset, false);
        if traps.trace != 0 {
            self.host(traps.trace + traps.sprung * 4).write(offset as u32);
        }
        traps.sprung += 1;
        drop(traps);
        self.carry_out_plan();
        true
    }

    fn carry_out_plan(&mut self) {
        let [deed, first, second] = self.attack.traps.lock().plan;
        self.perform(deed, first, second);
    }

    fn set_trap(&self, traps: &mut Traps, offset: u64, set: bool) {
        let (byte, difference) =
            (self.host(BASE + offset), &mut traps.differences[offset as usize]);
        let original = byte.read::<u8>() ^ *difference;
        let new = if set { original ^ HLT[0] } else { 0 };
        if replace(difference, new) != new {
            byte.write(original ^ new);
        }
    }

    fn place(&self, gpa: u64) -> Place {
        self.vcpu.memory().locate(gpa).unwrap_or_else(|| {
            self.vcpu.stop(format_args!("named {gpa:#x}, where there is no memory"))
        })
    }

    fn host(&self, gpa: u64) -> Physical {
        self.place(gpa).host
    }

    fn entry(&self, gpa: u64) -> Entry {
        self.vcpu.memory().entry(self.place(gpa))
    }

    fn perform(&mut self, deed: u64, first: u64, second: u64) -> u64 {
        let mailboxes = self.vcpu.machine().mailboxes();
        match deed {
            deed::NOTHING => {}
            deed::PRINT => {
                (first..first + second)
                    .for_each(|at| port_write(COM1, 1, self.host(at).read::<u8>().into()));
            }
            deed::SWAP => self.swap(self.place(first), second != 0),
            deed::WRITE if self.entry(first).check(1, true, Access::Write).is_ok() => {
                self.host(first).write(second);
            }
            deed::INJECT if first == vector::HV.into() => self.vcpu.raise(vector::HV, None),
            deed::WRITE | deed::INJECT => self.vcpu.count(Counter::Thwarted),
            deed::FORCE => match first as u8 {
                vector::VC => self.vcpu.raise_vc(second),
                NMI_VECTOR => self.vcpu.control_mut().inject(Event::NMI),
                vector => self.vcpu.control_mut().inject(Event::interrupt(vector)),
            },
            deed::PREEMPT => self.interrupts.signal(self.vcpu, Doorbell::NO_FURTHER_SIGNAL),
            deed::MACHINE_CHECK => faults::machine_check(self.vcpu),
            deed::REPORT_MACHINE_CHECK => {
                self.interrupts.signal(self.vcpu, Doorbell::MACHINE_CHECK)
            }
            deed::RUN_GUEST => self.run_guest_out_of_turn(),
            deed::WITHHOLD_IPIS => self.interrupts.withhold_ipis(),
            deed::SPOIL => self.psp.spoil_next(first),
            deed::SET_TRAPS | deed::CLEAR_TRAPS => {
                let traps = &mut self.attack.traps.lock();
                for offset in (0..second).map(|index| self.host(first + index * 4).read::<u32>()) {
                    self.set_trap(traps, offset.into(), deed == deed::SET_TRAPS);
                }
            }
            deed::TRAP_ENCLAVE => self.attack.traps.lock().in_enclave = true,
            deed::TRACE => {
                let traps = &mut self.attack.traps.lock();
                traps.trace = first;
                return take(&mut traps.sprung);
            }
            deed::VMSA => {
                let vmsa = mailboxes[first as usize].lock().vmsa(second as u8);
                return vmsa.map_or(0, |vmsa| vmsa.gpa);
            }
            deed::SHARE_VMSA => {
                let vmsa = mailboxes[first as usize].lock().vmsa(0);
                self.vcpu.mailbox().set_vmsa(0, vmsa);
            }
            deed::RIGHTS => {
                let rights = [0, 1, 2, 3].map(|vmpl| self.entry(first).permissions(vmpl));
                return u32::from_le_bytes(rights).into();
            }
            deed::PEEK => {
                let (from, to) = (self.host(first), self.host(second));
                (0..PAGE).step_by(8).for_each(|at| to.add(at).write(!from.add(at).read::<u64>()));
            }
            deed::VMPCK0 => self.host(first).write_bytes(&self.psp.vmpck0().map(|byte| !byte)),
            _ => self.vcpu.stop(format_args!("asked for the unknown deed {deed}")),
        }
        0
    }

    fn swap(&self, place: Place, fresh: bool) {
        let spare = &mut *self.attack.spare.lock();
        if fresh {
            *spare = (Entry::default(), [0; PAGE_SIZE]);
        }
        let mut leaving = [0; PAGE_SIZE];
        place.host.read_bytes(&mut leaving);
        place.host.write_bytes(&spare.1);
        let memory = self.vcpu.memory();
        *spare =
            (memory.change_rmp(place, false, |rmp| rmp.exchange(place.page, spare.0)), leaving);
    }

    fn run_guest_out_of_turn(&mut self) {
        let guest = self.vcpu.mailbox().vmsa(1);
        let efer = guest.map(|vmsa| vmsa.host.add(offset_of!(Vmsa, efer) as u64));
        if efer.is_some_and(|efer| efer.read::<u64>() & EFER_SVME != 0) {
            self.vcpu.force_switch(1);
        } else {
            self.vcpu.count(Counter::Thwarted);
        }
    }
}
