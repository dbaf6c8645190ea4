//! The meter that benchmarks read, and the profiler.
//!
//! Under QEMU's instruction counting the TSC rises by one for each instruction, the hypervisor's
//! too. The guest's are those between an entry and the next exit.

use core::fmt::Write;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use nsgx_snp_model::counters::{Counter, Totals};
use nsgx_snp_model::cpu::decode::VMMCALL;
use nsgx_snp_model::host::{METER_COUNTER, METER_OWN, METER_READ, METER_WATCH, Quirks};

use crate::qemu::clock::{Clock, scattered};
use crate::qemu::control::exit;
use crate::qemu::hardware::Log;
use crate::qemu::svm::Vmcb;
use crate::vcpu::Vcpu;

/// Samples are at most this many instructions apart.
const SAMPLE_SPAN: u64 = 8191;

/// One for all vCPUs.
#[derive(Default)]
pub struct Meter {
    /// The hypervisor's own instructions in a [`Vmcb::timed_run`].
    overhead: AtomicU64,
    /// Each reading turns this over, if there is to be a profile.
    sampling: AtomicBool,
    /// Exceptions and writes to CR3 are counted.
    watching: AtomicBool,
}

impl Meter {
    pub fn calibrate(&self, overhead: u64) {
        self.overhead.store(overhead, Relaxed);
    }

    /// Runs the guest until its next exit.
    pub fn run(&self, vcpu: &mut Vcpu) {
        let machine = vcpu.machine();
        if !machine.has(Quirks::METERS_INSTRUCTIONS) {
            return vcpu.run(Vmcb::run);
        }
        if let Some(baton) = machine.baton() {
            let is_wanted = baton.next_wanted(vcpu.id()) <= machine.clock().now();
            vcpu.control_mut().trap_pause(is_wanted);
        }
        let is_watched = self.watching.load(Relaxed);
        let raises = is_watched && vcpu.control().event().is_exception();
        vcpu.control_mut().trap_cr3_and_page_faults(is_watched);
        let ran = vcpu.run(Vmcb::timed_run).saturating_sub(self.overhead.load(Relaxed));
        vcpu.count_instructions(ran);
        if raises && !vcpu.control().event().is_pending() {
            vcpu.count(Counter::Exception);
        }
        // An alarm that went off in the hypervisor says nothing about the guest.
        if self.sampling.load(Relaxed) && ran > 0 && vcpu.control().exit_code() == exit::INTERRUPT {
            let _ = writeln!(Log, "sample vmpl{}.{:016x}", vcpu.vmpl(), vcpu.state().rip);
        }
    }

    /// When to take the next sample, if the timer is set for `alarm`.
    pub fn next_sample(&self, clock: Clock, alarm: Option<u64>) -> Option<u64> {
        let now = self.sampling.load(Relaxed).then(|| clock.now())?;
        let soon = alarm.filter(|&alarm| alarm < now + SAMPLE_SPAN);
        Some(soon.unwrap_or(scattered(now, 0..SAMPLE_SPAN)))
    }

    /// Answers a VMMCALL, if it is for the meter.
    pub fn answer(&self, vcpu: &mut Vcpu) -> bool {
        let (machine, call) = (vcpu.machine(), vcpu.state().rax);
        let meters = machine.has(Quirks::METERS_EXITS) || machine.has(Quirks::METERS_INSTRUCTIONS);
        if !meters || vcpu.vmpl() == 0 || !matches!(call, METER_READ..=METER_OWN) {
            return false;
        }
        vcpu.skip(VMMCALL.len());
        let id = usize::from(vcpu.id());
        let state = vcpu.state_mut();
        match call {
            METER_WATCH => self.watching.store(state.rcx != 0, Relaxed),
            METER_COUNTER => {
                let found = machine.totals().counter(state.rcx as usize);
                (state.rax, [state.rcx, state.rdx, state.rsi]) = found.unwrap_or((call, [0; 3]));
            }
            METER_OWN => {
                let own = Totals(&machine.totals().0[id..=id]);
                [state.rax, state.rcx, state.rdx, state.rsi] = own.reading();
            }
            _ => {
                self.sampling.fetch_xor(machine.has(Quirks::PROFILES), Relaxed);
                [state.rax, state.rcx, state.rdx, state.rsi] = machine.totals().reading();
            }
        }
        true
    }
}
