//! The meter that benchmarks read, and the profiler.
//!
//! Under QEMU's instruction counting the TSC rises by one for each instruction, the hypervisor's
//! too. The guest's are those between an entry and the next exit.

use core::fmt::Write;

use nsgx_snp_model::host::{METER_COUNTER, METER_READ, Quirks};
use zerocopy::IntoBytes;

use crate::counters::{self, Counter};
use crate::hardware::{Log, tsc};
use crate::svm::exit;
use crate::vcpu::Vcpu;

/// Samples are at most this many instructions apart.
const SAMPLE_SPAN: u64 = 8191;

#[derive(Default)]
pub struct Meter {
    /// The hypervisor's own instructions in a [`Vcpu::timed_run`].
    pub overhead: u64,
    /// Each reading turns this over, if there is to be a profile.
    sampling: bool,
}

impl Vcpu {
    /// Never inlined, so that its overhead is the same for each caller.
    #[inline(never)]
    pub fn timed_run(&mut self) -> u64 {
        let start = tsc();
        self.vmcb.run();
        tsc().wrapping_sub(start)
    }

    /// Runs the guest until its next exit.
    pub fn run_guest(&mut self) {
        if !self.host_has(Quirks::METERS_INSTRUCTIONS) {
            return self.vmcb.run();
        }
        let ran = self.timed_run().saturating_sub(self.meter.overhead);
        self.count_instructions(ran);
        // An alarm that went off in the hypervisor says nothing about the guest.
        if self.meter.sampling && ran > 0 && self.vmcb.exit_code as u32 == exit::INTERRUPT as u32 {
            let _ = writeln!(Log, "sample vmpl{}.{:016x}", self.vmpl, self.vmcb.state.rip);
        }
    }

    pub fn count_instructions(&self, count: u64) {
        if self.host_has(Quirks::METERS_INSTRUCTIONS) {
            self.cpu.counters.add(self.vmpl, Counter::Instructions, count);
        }
    }

    /// When to take the next sample. The gaps vary, so that no loop keeps step with them.
    pub fn next_sample(&self) -> Option<u64> {
        let now = self.meter.sampling.then(|| self.machine.clock.now())?;
        let soon = self.alarm.filter(|&alarm| alarm < now + SAMPLE_SPAN);
        Some(soon.unwrap_or(now + now.wrapping_mul(0x9e37_79b9_7f4a_7c15) % SAMPLE_SPAN))
    }

    /// At a VMMCALL.
    pub fn asks_for_meter(&self) -> bool {
        let meters =
            self.host_has(Quirks::METERS_EXITS) || self.host_has(Quirks::METERS_INSTRUCTIONS);
        meters && self.vmpl != 0 && matches!(self.vmcb.state.rax, METER_READ | METER_COUNTER)
    }

    pub fn read_meter(&mut self) {
        self.skip(3);
        if self.vmcb.state.rax == METER_COUNTER {
            return self.read_counter();
        }
        self.meter.sampling ^= self.host_has(Quirks::PROFILES);
        let cpus = self.machine.cpus;
        let of = |vmpl, counter| counters::sum(cpus, vmpl, counter as usize);
        let other_exits = Counter::Io as usize..=Counter::WriteCr8 as usize;
        let state = &mut self.vmcb.state;
        state.rax = of(0, Counter::Switch);
        state.rcx =
            other_exits.map(|i| counters::sum(cpus, 0, i) + counters::sum(cpus, 1, i)).sum();
        state.rdx = of(0, Counter::Instructions) + of(1, Counter::Instructions);
        state.rsi = of(0, Counter::Instructions);
    }

    fn read_counter(&mut self) {
        let (cpus, state) = (self.machine.cpus, &mut self.vmcb.state);
        let index = state.rcx as usize;
        let mut words = [0_u64; 3];
        if let Some(name) = counters::NAMES.get(index) {
            words.as_mut_bytes().iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
            state.rax = counters::sum(cpus, 0, index) + counters::sum(cpus, 1, index);
        }
        [state.rcx, state.rdx, state.rsi] = words;
    }
}
