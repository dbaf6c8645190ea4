//! Time, for the hypervisor and, as kvmclock, for the guest.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nsgx_snp_model::apic::{Refused, register};

use crate::hardware::{apic_read, apic_write, tsc};
use crate::physical::Physical;
use crate::vcpu::Vcpu;

pub const MSR_WALL_CLOCK: u32 = 0x4b56_4d00;
pub const MSR_SYSTEM_TIME: u32 = 0x4b56_4d01;
/// Even: no update is under way.
const SETTLED: u32 = 2;
const TSC_IS_STABLE: u32 = 1 << 8;

/// Nanoseconds, from the TSC.
#[derive(Clone, Copy)]
pub struct Clock {
    /// Nanoseconds in 2^32 cycles.
    scale: u64,
}

impl Clock {
    /// Compares the TSC with the APIC timer, which counts nanoseconds, for 4 ms.
    pub fn calibrate() -> Self {
        // QEMU may be preempted at any time, so take the reading that two TSCs bracket most tightly.
        let sample = || {
            let readings = (0..8).map(|_| (tsc(), apic_read(register::CURRENT_COUNT), tsc()));
            let best = readings.min_by_key(|(before, _, after)| after.wrapping_sub(*before));
            best.map(|(before, count, _)| (before, count)).expect("there are readings")
        };
        loop {
            apic_write(register::INITIAL_COUNT, u32::MAX);
            let (start, first) = sample();
            while first - apic_read(register::CURRENT_COUNT) < first.min(4_000_000) {}
            let (end, last) = sample();
            apic_write(register::INITIAL_COUNT, 0);
            if last != 0 {
                return Self { scale: (u64::from(first - last) << 32) / (end - start) };
            }
        }
    }

    pub fn now(self) -> u64 {
        ((u128::from(tsc()) * u128::from(self.scale)) >> 32) as u64
    }
}

/// Keeps a large VM's timers from taking all of its time. A tick costs the host about half a
/// millisecond, and Linux ticks 250 times a second on each CPU, at boot even on idle ones. A host may
/// be late with an interrupt, so above a fixed rate for all vCPUs together, this one is.
pub struct Pace {
    /// Until when the ticks so far have used up the rate. `None` in a small VM.
    spent_until: Option<AtomicU64>,
}

impl Pace {
    const UNPACED_CPUS: u32 = 4;
    const NANOSECONDS_A_TICK: u64 = 2_000_000;
    const BURST: u64 = 8 * Self::NANOSECONDS_A_TICK;

    pub fn new(cpus: u32) -> Self {
        Self { spent_until: (cpus > Self::UNPACED_CPUS).then(AtomicU64::default) }
    }

    pub fn count_tick(&self, now: u64) {
        if let Some(until) = &self.spent_until {
            until.fetch_max(now, Relaxed);
            until.fetch_add(Self::NANOSECONDS_A_TICK, Relaxed);
        }
    }

    /// The earliest time for another tick.
    pub fn next_tick(&self) -> u64 {
        self.spent_until.as_ref().map_or(0, |until| until.load(Relaxed).saturating_sub(Self::BURST))
    }
}

/// Linux's Documentation/virt/kvm/x86/msr.rst has the two structures. With them a guest need not
/// calibrate its TSC against a timer, which fails when QEMU is preempted.
impl Vcpu {
    fn clock_page(&self, gpa: u64) -> Result<Physical, Refused> {
        let fits = gpa % nsgx_abi::PAGE + 32 <= nsgx_abi::PAGE;
        self.machine.memory.locate_shared(gpa).filter(|_| fits).ok_or(Refused)
    }

    pub fn write_wall_clock(&self, gpa: u64) -> Result<(), Refused> {
        let start = self.machine.handoff.start_time;
        let (seconds, nanoseconds) = (start / 1_000_000_000, start % 1_000_000_000);
        self.clock_page(gpa)?.write([SETTLED, seconds as u32, nanoseconds as u32]);
        Ok(())
    }

    /// Time is a fixed function of the TSC, so the structure is written only once.
    pub fn write_system_time(&self, value: u64) -> Result<(), Refused> {
        if value & 1 != 0 {
            let scale = self.machine.clock.scale;
            let shift = (scale >> 32).checked_ilog2().map_or(0, |log| log + 1);
            let factor = (scale >> shift) as u32;
            self.clock_page(value - 1)?.write([
                SETTLED,
                0,
                0,
                0,
                0,
                0,
                factor,
                shift | TSC_IS_STABLE,
            ]);
        }
        Ok(())
    }
}
