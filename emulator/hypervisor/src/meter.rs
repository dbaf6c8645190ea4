//! The meter that benchmarks read, and the profiler.
//!
//! Under QEMU's instruction counting the TSC rises by one for each instruction, the hypervisor's
//! too. The guest's are those between an entry and the next exit.

use core::fmt::Write;

use nsgx_snp_model::cpu::decode::VMMCALL;
use nsgx_snp_model::host::{METER_COUNTER, METER_READ, Quirks};

use crate::qemu::clock::Clock;
use crate::qemu::control::exit;
use crate::qemu::hardware::Log;
use crate::qemu::svm::Vmcb;
use crate::vcpu::Vcpu;

/// Samples are at most this many instructions apart.
const SAMPLE_SPAN: u64 = 8191;

pub struct Meter {
    /// The hypervisor's own instructions in a [`Vmcb::timed_run`].
    overhead: u64,
    /// Each reading turns this over, if there is to be a profile.
    sampling: bool,
}

impl Meter {
    pub fn new(overhead: u64) -> Self {
        Self { overhead, sampling: false }
    }

    /// Runs the guest until its next exit.
    pub fn run(&self, vcpu: &mut Vcpu) {
        if !vcpu.machine().has(Quirks::METERS_INSTRUCTIONS) {
            return vcpu.run(Vmcb::run);
        }
        let ran = vcpu.run(Vmcb::timed_run).saturating_sub(self.overhead);
        vcpu.count_instructions(ran);
        // An alarm that went off in the hypervisor says nothing about the guest.
        if self.sampling && ran > 0 && vcpu.control().exit_code() == exit::INTERRUPT {
            let _ = writeln!(Log, "sample vmpl{}.{:016x}", vcpu.vmpl(), vcpu.state().rip);
        }
    }

    /// When to take the next sample, if the timer is set for `alarm`. The gaps vary, so that no
    /// loop keeps step with them.
    pub fn next_sample(&self, clock: Clock, alarm: Option<u64>) -> Option<u64> {
        let now = self.sampling.then(|| clock.now())?;
        let soon = alarm.filter(|&alarm| alarm < now + SAMPLE_SPAN);
        Some(soon.unwrap_or(now + now.wrapping_mul(0x9e37_79b9_7f4a_7c15) % SAMPLE_SPAN))
    }

    /// Answers a VMMCALL, if it is for the meter.
    pub fn answer(&mut self, vcpu: &mut Vcpu) -> bool {
        let machine = vcpu.machine();
        let meters = machine.has(Quirks::METERS_EXITS) || machine.has(Quirks::METERS_INSTRUCTIONS);
        if !meters || vcpu.vmpl() == 0 || !matches!(vcpu.state().rax, METER_READ | METER_COUNTER) {
            return false;
        }
        vcpu.skip(VMMCALL.len());
        let state = vcpu.state_mut();
        if state.rax == METER_COUNTER {
            let found = machine.totals().counter(state.rcx as usize);
            (state.rax, [state.rcx, state.rdx, state.rsi]) = found.unwrap_or((state.rax, [0; 3]));
        } else {
            self.sampling ^= machine.has(Quirks::PROFILES);
            [state.rax, state.rcx, state.rdx, state.rsi] = machine.totals().reading();
        }
        true
    }
}
