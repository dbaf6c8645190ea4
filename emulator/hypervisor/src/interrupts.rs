//! Interrupts, from QEMU's APIC, which is the hypervisor's, through each VMPL's own to the guest.
//!
//! An interrupt for a VMPL that is not running waits in that VMPL's APIC.

use core::sync::atomic::Ordering;

use nsgx_abi::snp::ghcb::Doorbell;
use nsgx_snp_model::apic::{Apic, Effect, Refused, register};
use nsgx_snp_model::host::Quirks;

use crate::counters::Counter;
use crate::events::{EVENT_NMI, EVENT_VALID, vector};
use crate::hardware::{self, KICK_VECTOR, TIMER_VECTOR};
use crate::svm::{V_IGNORE_TPR, V_INTR_MASKING, V_IRQ};
use crate::vcpu::{RFLAGS_IF, Vcpu};

impl Vcpu {
    pub fn with_apic<T>(&self, action: impl FnOnce(&mut Apic) -> T) -> T {
        action(&mut self.cpu.mailbox.lock().apics[usize::from(self.vmpl)])
    }

    pub fn read_apic(&self, register: u32) -> Result<u64, Refused> {
        let now = self.machine.clock.now();
        self.with_apic(|apic| {
            // QEMU's timer may be late, but a count that has run out has always fired.
            apic.advance(now);
            apic.read(register, now)
        })
    }

    pub fn write_apic(&mut self, register: u32, value: u64) -> Result<(), Refused> {
        if self.vmpl == 0
            && register == register::INITIAL_COUNT
            && self.host_has(Quirks::DEAD_TIMER)
        {
            return Ok(());
        }
        match self.with_apic(|apic| apic.write(register, value, self.machine.clock.now()))? {
            // Devices may use logical destinations, which QEMU's APIC resolves.
            Effect::None if matches!(register, register::LDR | register::DFR) => {
                hardware::apic_write(register, value as u32);
            }
            Effect::None => {}
            Effect::EndOfLevel(vector) => hardware::end_level_interrupt(vector),
            Effect::Send(_) if self.vmpl == 0 && self.machine.attack.lock().withholds_ipis => {}
            Effect::Send(ipi) => {
                for (id, cpu) in (0..).zip(self.machine.cpus) {
                    let received = cpu.mailbox.lock().apics[usize::from(self.vmpl)].receive(ipi);
                    if received && id != self.id {
                        hardware::kick(id);
                    }
                }
            }
        }
        Ok(())
    }

    /// Hands `first`, and whatever else QEMU's APIC has pending, to the VMPLs' APICs.
    pub fn take_interrupts(&mut self, first: Option<u8>) {
        let mut next = first;
        while let Some(vector) = next {
            let level = hardware::end_interrupt(vector);
            let apics = &mut self.cpu.mailbox.lock().apics;
            match vector {
                KICK_VECTOR => {}
                TIMER_VECTOR => {
                    let now = self.machine.clock.now();
                    apics.iter_mut().for_each(|apic| apic.advance(now));
                    self.machine.pace.count_tick(now);
                    self.alarm = None;
                }
                _ => apics[usize::from(self.device_vmpl)].request(vector, level),
            }
            next = hardware::take_interrupt(false);
        }
    }

    /// Makes sure that QEMU's timer fires no later than the first of the VMPLs', if the pace allows.
    pub fn set_alarm(&mut self, apics: &[Apic]) {
        let deadlines = apics.iter().filter_map(Apic::deadline).chain(self.next_sample());
        let Some(deadline) = deadlines.min() else { return };
        let deadline = deadline.max(self.machine.pace.next_tick());
        if self.alarm.is_none_or(|alarm| deadline < alarm) {
            let wait = deadline.saturating_sub(self.machine.clock.now());
            // A little late, so that the two clocks' difference does not make it fire twice.
            let count = (wait + wait / 4096 + 1000).min(u32::MAX.into());
            hardware::apic_write(register::INITIAL_COUNT, count as u32);
            self.alarm = Some(deadline);
        }
    }

    pub fn would_wake(&self, apic: &Apic) -> bool {
        let open = self.has_restricted_injection() || self.vmcb.state.rflags & RFLAGS_IF != 0;
        apic.nmi && !self.planes[usize::from(self.vmpl)].nmi_masked
            || open && apic.deliverable().is_some()
    }

    /// Before an entry: offers the guest its next interrupt, and returns the vector.
    pub fn offer_interrupts(&mut self) -> Option<u8> {
        let cpu = self.cpu;
        let apics = &mut cpu.mailbox.lock().apics;
        let preempt = self.vmcb.event & EVENT_VALID == 0 && self.should_preempt(apics);
        let apic = &mut apics[usize::from(self.vmpl)];
        self.vmcb.interrupt_control = V_INTR_MASKING | u32::from(apic.tpr() >> 4);
        let next = apic.deliverable();
        let nmi = apic.nmi && !self.plane().nmi_masked;
        if next.is_none() && !nmi && !preempt {
            return None;
        }
        let restricted = self.has_restricted_injection();
        if (restricted || nmi) && self.vmcb.event & EVENT_VALID != 0 {
            // One event at an entry. Come back as soon as that one is delivered.
            hardware::kick(self.id);
            return None;
        }
        if restricted {
            self.ring_doorbell(apic, next, preempt);
            return None;
        }
        if nmi {
            (apic.nmi, self.plane().nmi_masked) = (false, true);
            self.vmcb.event = EVENT_VALID | EVENT_NMI;
        }
        // QEMU 7.2 forgets the shadow of STI at VMRUN. The HLT must not come after the interrupt.
        if self.vmcb.interrupt_shadow != 0 && self.instruction()[0] == 0xf4 {
            return None;
        }
        apic.offer(next?);
        self.vmcb.interrupt_vector = next?.into();
        self.vmcb.interrupt_control |= V_IRQ | V_IGNORE_TPR;
        next
    }

    /// Restricted injection, as KVM does it: one vector at a time in the doorbell page, an #HV
    /// whatever IF says unless one is outstanding, and always an explicit EOI.
    pub fn ring_doorbell(&mut self, apic: &mut Apic, next: Option<u8>, preempt: bool) {
        let Some(gpa) = self.plane().doorbell else { return };
        let Some(page) = self.machine.memory.locate_shared(gpa) else {
            self.stop(format_args!("has its #HV doorbell at {gpa:#x}, which is not a shared page"));
        };
        let pending = page.atomic();
        let mut news = if core::mem::take(&mut apic.nmi) { Doorbell::NMI } else { 0 };
        if let Some(vector) = next
            && pending.load(Ordering::SeqCst) as u16 & Doorbell::VECTOR == 0
        {
            apic.acknowledge(vector);
            news |= u16::from(vector);
        }
        if preempt {
            self.count(Counter::Preemption);
        }
        if news != 0 || preempt {
            let old =
                pending.fetch_or((news | Doorbell::NO_FURTHER_SIGNAL).into(), Ordering::SeqCst);
            if old as u16 & Doorbell::NO_FURTHER_SIGNAL == 0 {
                self.count(Counter::Hv);
                self.raise(vector::HV, None);
            }
        }
    }

    /// After an exit: notes whether the guest took the offered interrupt, and sends again an
    /// exception or NMI whose delivery the exit cut short. An interrupt that was cut short is still
    /// on offer, and an INT instruction runs again.
    pub fn settle_interrupts(&mut self, offered: Option<u8>) {
        if let Some(vector) = offered {
            self.with_apic(|apic| apic.settle(vector, self.vmcb.interrupt_control & V_IRQ == 0));
        }
        // CR8, if its write was not trapped.
        let priority = (self.vmcb.interrupt_control & 0xf) as u8;
        self.with_apic(|apic| {
            if apic.tpr() >> 4 != priority {
                apic.set_tpr(priority << 4);
            }
        });
        let event = self.vmcb.interrupted_event;
        let again =
            event & EVENT_VALID != 0 && (event as u8) < 32 && matches!(event >> 8 & 7, 2 | 3);
        self.vmcb.event = if again { event } else { 0 };
    }
}
