//! Interrupts, from QEMU's APIC, which is the hypervisor's, through each VMPL's own to the guest.
//!
//! An interrupt for a VMPL that is not running waits in that VMPL's APIC.

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nsgx_abi::snp::ghcb::Doorbell;
use nsgx_abi::vector;
use nsgx_snp_model::VMPLS;
use nsgx_snp_model::apic::{Apic, Effect, Refused, register};
use nsgx_snp_model::counters::Counter;
use nsgx_snp_model::cpu::decode::HLT;
use nsgx_snp_model::cpu::event::Event;
use nsgx_snp_model::cpu::state::{RFLAGS_IF, State};
use nsgx_snp_model::ghcb::doorbell;
use nsgx_snp_model::handoff::Handoff;
use nsgx_snp_model::host::Quirks;
use nsgx_snp_model::kvm::time::Pace;

use crate::machine::Mailbox;
use crate::qemu::clock::Clock;
use crate::qemu::hardware::{self, KICK_VECTOR, TIMER_VECTOR};
use crate::qemu::physical::Physical;
use crate::vcpu::Vcpu;

/// What the vCPUs' interrupts have in common.
pub struct Delivery {
    pace: Pace,
    withholds_ipis: AtomicBool,
}

impl Delivery {
    pub fn new(handoff: &Handoff) -> Self {
        // A clock that counts instructions does not show what a tick costs QEMU.
        let cpus = if handoff.quirks.has(Quirks::METERS_INSTRUCTIONS) { 1 } else { handoff.cpus };
        Self { pace: Pace::new(cpus), withholds_ipis: AtomicBool::new(false) }
    }
}

#[derive(Clone, Copy, Default)]
struct Plane {
    doorbell: Option<u64>,
    /// KVM's paravirtual end of interrupt (Linux's Documentation/virt/kvm/x86/msr.rst). While the
    /// host has the flag at this address set, the guest ends an interrupt by clearing it.
    eoi_flag: Option<u64>,
    nmi_masked: bool,
}

/// What the guest was offered for one entry.
#[must_use]
pub struct Offer {
    vector: Option<u8>,
    eoi_flag: Option<Physical>,
}

/// One vCPU's.
pub struct Interrupts {
    delivery: &'static Delivery,
    planes: [Plane; VMPLS],
    /// The VMPL that device interrupts go to: the least privileged that has run.
    device_vmpl: u8,
    /// VMPL0 has been told of the interrupt that the guest has waiting.
    preempted: bool,
    alarm: Option<u64>,
}

impl Interrupts {
    pub fn new(delivery: &'static Delivery) -> Self {
        let planes = [Plane::default(); VMPLS];
        Self { delivery, planes, device_vmpl: 0, preempted: false, alarm: None }
    }

    fn plane(&self, vmpl: u8) -> &Plane {
        &self.planes[usize::from(vmpl)]
    }

    fn plane_mut(&mut self, vmpl: u8) -> &mut Plane {
        &mut self.planes[usize::from(vmpl)]
    }

    pub fn doorbell(&self, vmpl: u8) -> Option<u64> {
        self.plane(vmpl).doorbell
    }

    /// `gpa` is the start of a page.
    pub fn set_doorbell(&mut self, vmpl: u8, gpa: Option<u64>) {
        self.plane_mut(vmpl).doorbell = gpa;
    }

    pub fn write_eoi_msr(&mut self, vmpl: u8, value: u64) -> Result<(), Refused> {
        const ENABLED: u64 = 1;
        const RESERVED: u64 = 2;
        if value & RESERVED != 0 {
            return Err(Refused);
        }
        self.plane_mut(vmpl).eoi_flag = (value & ENABLED != 0).then_some(value & !ENABLED);
        Ok(())
    }

    pub fn unmask_nmi(&mut self, vmpl: u8) {
        self.plane_mut(vmpl).nmi_masked = false;
    }

    /// Drops VMPL0's IPIs from now on, on every vCPU.
    pub fn withhold_ipis(&self) {
        self.delivery.withholds_ipis.store(true, SeqCst);
    }

    pub fn read_apic(&self, vcpu: &Vcpu, register: u32) -> Result<u64, Refused> {
        let now = vcpu.machine().clock().now();
        vcpu.with_apic(|apic| {
            // QEMU's timer may be late, but a count that has run out has always fired.
            apic.advance(now);
            apic.read(register, now)
        })
    }

    pub fn write_apic(&self, vcpu: &Vcpu, register: u32, value: u64) -> Result<(), Refused> {
        let (machine, vmpl) = (vcpu.machine(), vcpu.vmpl());
        if vmpl == 0 && register == register::INITIAL_COUNT && machine.has(Quirks::DEAD_TIMER) {
            return Ok(());
        }
        match vcpu.with_apic(|apic| apic.write(register, value, machine.clock().now()))? {
            // Devices may use logical destinations, which QEMU's APIC resolves.
            Effect::None if matches!(register, register::LDR | register::DFR) => {
                hardware::apic_write(register, value as u32);
            }
            Effect::None => {}
            Effect::EndOfLevel(vector) => hardware::end_level_interrupt(vector),
            Effect::Send(_) if vmpl == 0 && self.delivery.withholds_ipis.load(SeqCst) => {}
            Effect::Send(ipi) => {
                for (id, mailbox) in (0..).zip(machine.mailboxes()) {
                    let received = mailbox.lock().apic(vmpl).receive(ipi);
                    if received && id != vcpu.id() {
                        machine.kick(id);
                    }
                }
            }
        }
        Ok(())
    }

    /// Hands `first`, and whatever else QEMU's APIC has pending, to the VMPLs' APICs. Says whether
    /// there was more than an alarm at which no VMPL's timer was due.
    pub fn take(&mut self, vcpu: &Vcpu, first: Option<u8>) -> bool {
        let (mut next, mut is_the_guests) = (first, false);
        while let Some(vector) = next {
            let level = hardware::end_interrupt(vector);
            match vector {
                KICK_VECTOR => {}
                TIMER_VECTOR => {
                    let now = vcpu.machine().clock().now();
                    is_the_guests |= vcpu.mailbox().advance_timers(now);
                    self.delivery.pace.count_tick(now);
                    self.alarm = None;
                }
                _ => vcpu.mailbox().apic(self.device_vmpl).request(vector, level),
            }
            is_the_guests |= vector != TIMER_VECTOR;
            next = hardware::take_interrupt(false);
        }
        is_the_guests
    }

    /// When QEMU's timer will fire.
    pub fn alarm(&self) -> Option<u64> {
        self.alarm
    }

    /// Makes sure that QEMU's timer fires no later than the first of the VMPLs' and `other`, if the
    /// pace allows.
    pub fn set_alarm(&mut self, clock: Clock, mailbox: &Mailbox, other: Option<u64>) {
        let deadlines = mailbox.next_deadline().into_iter().chain(other);
        let Some(deadline) = deadlines.min() else { return };
        let deadline = deadline.max(self.delivery.pace.next_tick());
        if self.alarm.is_none_or(|alarm| deadline < alarm) {
            let wait = deadline.saturating_sub(clock.now());
            // A little late, so that the two clocks' difference does not make it fire twice.
            let count = (wait + wait / 4096 + 1000).min(u32::MAX.into());
            hardware::apic_write(register::INITIAL_COUNT, count as u32);
            self.alarm = Some(deadline);
        }
    }

    pub fn vmpl0_has_one(&self, mailbox: &mut Mailbox) -> bool {
        let apic = mailbox.apic(0);
        self.doorbell(0).is_some() && (apic.nmi || apic.deliverable().is_some())
    }

    /// Whether a halted vCPU has an interrupt to wake for.
    pub fn would_wake(&self, vcpu: &Vcpu, mailbox: &mut Mailbox) -> bool {
        let (state, apic) = (vcpu.state(), mailbox.apic(vcpu.vmpl()));
        let open = state.has_restricted_injection() || state.rflags & RFLAGS_IF != 0;
        apic.nmi && !self.plane(vcpu.vmpl()).nmi_masked || open && apic.deliverable().is_some()
    }

    /// Before an entry: offers the guest its next interrupt, and a quiet end of the last.
    pub fn offer(&mut self, vcpu: &mut Vcpu) -> Offer {
        let (vmpl, mailbox) = (vcpu.vmpl(), &mut *vcpu.mailbox());
        self.device_vmpl = self.device_vmpl.max(vmpl);
        let vector = self.offer_vector(vcpu, mailbox);
        let gpa = self.plane(vmpl).eoi_flag.filter(|_| mailbox.apic(vmpl).can_end_unseen(vector));
        let eoi_flag = gpa.and_then(|gpa| vcpu.memory().locate_shared(gpa));
        Offer { vector, eoi_flag: eoi_flag.inspect(|flag| flag.write(1_u8)) }
    }

    fn offer_vector(&mut self, vcpu: &mut Vcpu, mailbox: &mut Mailbox) -> Option<u8> {
        let (vmpl, has_event) = (vcpu.vmpl(), vcpu.control().event().is_pending());
        let preempt = !has_event && self.should_preempt(vcpu, mailbox);
        let apic = mailbox.apic(vmpl);
        vcpu.control_mut().reset_interrupts(apic.tpr() >> 4);
        let (next, nmi) = (apic.deliverable(), apic.nmi && !self.plane(vmpl).nmi_masked);
        if next.is_none() && !nmi && !preempt {
            return None;
        }
        let restricted = vcpu.state().has_restricted_injection();
        if (restricted || nmi) && has_event {
            // One event at an entry. Come back as soon as that one is delivered.
            hardware::kick(vcpu.id());
            return None;
        }
        if restricted {
            self.ring(vcpu, apic, next, if preempt { Doorbell::NO_FURTHER_SIGNAL } else { 0 });
            return None;
        }
        if nmi {
            (apic.nmi, self.plane_mut(vmpl).nmi_masked) = (false, true);
            vcpu.control_mut().inject(Event::NMI);
        }
        // QEMU 7.2 forgets the shadow of STI at VMRUN. The HLT must not come after the interrupt.
        if vcpu.control().has_shadow() && vcpu.linear().code().is(HLT) == Ok(true) {
            return None;
        }
        apic.offer(next?);
        vcpu.control_mut().offer(next?);
        next
    }

    /// Whether VMPL0 should now be told that the guest has an interrupt. It is told once a stay.
    fn should_preempt(&mut self, vcpu: &Vcpu, mailbox: &mut Mailbox) -> bool {
        let waiting = vcpu.machine().has(Quirks::PREEMPTS)
            && vcpu.vmpl() < self.device_vmpl
            && mailbox.apic(self.device_vmpl).deliverable().is_some();
        !core::mem::replace(&mut self.preempted, waiting) && waiting
    }

    /// Signals the doorbell with these flags, and no vector.
    pub fn signal(&self, vcpu: &mut Vcpu, flags: u16) {
        self.ring(vcpu, vcpu.mailbox().apic(0), None, flags);
    }

    fn ring(&self, vcpu: &mut Vcpu, apic: &mut Apic, next: Option<u8>, flags: u16) {
        let Some(gpa) = self.doorbell(vcpu.vmpl()) else { return };
        let Some(page) = vcpu.memory().locate_shared(gpa) else {
            vcpu.stop(format_args!("has its #HV doorbell at {gpa:#x}, which is not a shared page"));
        };
        if flags == Doorbell::NO_FURTHER_SIGNAL {
            vcpu.count(Counter::Preemption);
        }
        if doorbell::ring(page.atomic(), apic, next, flags) {
            vcpu.count(Counter::Hv);
            vcpu.raise(vector::HV, None);
        }
    }

    /// After the exit: notes what the guest took of the offer.
    pub fn settle(&self, vcpu: &Vcpu, offer: Offer) {
        let control = vcpu.control();
        vcpu.with_apic(|apic| {
            if let Some(vector) = offer.vector {
                apic.settle(vector, !control.is_offering());
            }
            // CR8, if its write was not trapped.
            if apic.tpr() >> 4 != control.priority() {
                apic.set_tpr(control.priority() << 4);
            }
        });
        if let Some(flag) = offer.eoi_flag {
            if flag.read::<u8>() & 1 == 0 {
                self.write_apic(vcpu, register::EOI, 0).expect("an APIC takes an EOI of zero");
            }
            flag.write(0_u8);
        }
    }
}
