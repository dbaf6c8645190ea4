//! The host's part: what KVM and QEMU do for an SNP guest. This file chooses which VMPL runs when.
//!
//! Each of these imports only later ones: `attack`, `ghcb`, `msrs`, `devices`, `psp`, `interrupts`.

mod attack;
mod devices;
mod ghcb;
mod interrupts;
mod msrs;
mod psp;

use nsgx_snp_model::counters::Counter;
use nsgx_snp_model::cpu::decode::HLT;
use nsgx_snp_model::handoff::Handoff;
use nsgx_snp_model::host::Quirks;

use self::attack::{Accomplice, Attack};
use self::ghcb::{Protocol, Services};
use self::interrupts::{Delivery, Interrupts};
use crate::machine::Why;
use crate::meter::Meter;
use crate::qemu::control::exit;
use crate::qemu::hardware;
use crate::qemu::physical::Heap;
use crate::qemu::space::AddressSpace;
use crate::vcpu::{Activity, Vcpu};

/// What the host keeps for the whole VM.
pub struct Common {
    attack: Attack,
    services: Services,
    delivery: Delivery,
}

impl Common {
    pub fn new(handoff: &Handoff, heap: &Heap, space: AddressSpace) -> Self {
        Self {
            attack: Attack::new(heap),
            services: Services::new(handoff, space),
            delivery: Delivery::new(handoff),
        }
    }
}

/// What the host keeps for one vCPU.
pub struct Host {
    common: &'static Common,
    ghcb: Protocol,
    interrupts: Interrupts,
}

impl Host {
    pub fn new(common: &'static Common) -> Self {
        let interrupts = Interrupts::new(&common.delivery);
        Self { common, ghcb: Protocol::new(&common.services), interrupts }
    }

    /// Waits until the vCPU has something to run, and runs that until its next exit.
    pub fn run_once(&mut self, vcpu: &mut Vcpu, meter: &Meter) {
        let (machine, id) = (vcpu.machine(), vcpu.id());
        if let Some(baton) = machine.baton()
            && baton.end_of_turn(id) <= machine.clock().now()
        {
            baton.pass(id, Why::TurnIsOver);
        }
        while !self.schedule(vcpu, meter) {
            self.idle(vcpu);
        }
        let offer = self.interrupts.offer(vcpu);
        meter.run(vcpu);
        self.interrupts.settle(vcpu, offer);
    }

    /// Sleeps until the vCPU may have an interrupt.
    fn idle(&mut self, vcpu: &Vcpu) {
        let machine = vcpu.machine();
        let has_slept = machine.baton().is_some_and(|baton| {
            let until = vcpu.mailbox().next_deadline();
            baton.pass(vcpu.id(), Why::Idles { until })
        });
        if has_slept {
            // The baton comes back on time, and QEMU's timer a little late.
            vcpu.mailbox().advance_timers(machine.clock().now());
        }
        self.interrupts.take(vcpu, hardware::take_interrupt(!has_slept));
    }

    /// Says whether the vCPU can run.
    fn schedule(&mut self, vcpu: &mut Vcpu, meter: &Meter) -> bool {
        let (mailbox, interrupts) = (&mut *vcpu.mailbox(), &mut self.interrupts);
        if mailbox.take_revocation(vcpu.vmpl()) {
            vcpu.leave(Activity::Parked, exit::INTERRUPT);
        }
        // As in KVM, an AP creation wakes whichever VMPL has the vCPU. If that is VMPL0, the new
        // VMSA waits until VMPL0 asks for it to run.
        if let Some(vmpl) = mailbox.take_start() {
            vcpu.wake();
            // The GHCB MSR outlives an AP creation, and OVMF relies on that.
            interrupts.unmask_nmi(vmpl);
            if vmpl <= vcpu.vmpl() {
                vcpu.force_switch(vmpl);
            }
        }
        // KVM takes the vCPU from the guest when VMPL0 has an interrupt.
        if vcpu.vmpl() != 0 && interrupts.vmpl0_has_one(mailbox) && vcpu.control().is_quiet() {
            vcpu.count(Counter::ForcedEntry);
            vcpu.force_switch(0);
        }
        if vcpu.activity() == Activity::Halted && interrupts.would_wake(vcpu, mailbox) {
            vcpu.wake();
        }
        let clock = vcpu.machine().clock();
        let turn = vcpu.machine().baton().map(|baton| baton.end_of_turn(vcpu.id()));
        let sample = meter.next_sample(clock, interrupts.alarm());
        interrupts.set_alarm(clock, mailbox, turn.into_iter().chain(sample).min());
        vcpu.resume(mailbox)
    }

    pub fn vmgexit(&mut self, vcpu: &mut Vcpu) {
        self.ghcb.vmgexit(vcpu, &mut self.interrupts);
    }

    /// Answers a VMMCALL, if the host colludes with its caller.
    pub fn answer_hypercall(&mut self, vcpu: &mut Vcpu) -> bool {
        self.accomplice(vcpu).is_some_and(Accomplice::answer_hypercall)
    }

    pub fn halt(&mut self, vcpu: &mut Vcpu) {
        if !self.accomplice(vcpu).is_some_and(Accomplice::spring_trap) {
            vcpu.count(Counter::Halt);
            vcpu.skip(HLT.len());
            vcpu.leave(Activity::Halted, exit::HLT);
        }
    }

    /// An interrupt of the host's own.
    pub fn interrupt(&mut self, vcpu: &mut Vcpu) {
        let is_the_guests = self.interrupts.take(vcpu, hardware::take_interrupt(false));
        if !is_the_guests && vcpu.machine().baton().is_some() {
            // Hardware has no end of a turn.
            return;
        }
        vcpu.count(Counter::Interrupt);
        let is_spurious = vcpu.machine().has(Quirks::SPURIOUS_ENTRIES);
        if is_spurious && vcpu.vmpl() != 0 && vcpu.control().is_quiet() {
            vcpu.count(Counter::SpuriousEntry);
            vcpu.force_switch(0);
        }
    }

    fn accomplice<'a>(&'a self, vcpu: &'a mut Vcpu) -> Option<Accomplice<'a>> {
        let Common { attack, services, .. } = self.common;
        let colludes = vcpu.machine().has(Quirks::COLLUDES);
        colludes.then(|| attack.on(vcpu, &self.interrupts, services.psp()))
    }
}
