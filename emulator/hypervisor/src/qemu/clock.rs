//! Time.

use core::ops::Range;

use nsgx_snp_model::apic::register;

use super::hardware::{apic_read, apic_write, tsc};

/// A time after `now`, by a gap that varies so that no loop keeps step with it.
pub fn scattered(now: u64, gaps: Range<u64>) -> u64 {
    now + gaps.start + (now.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % (gaps.end - gaps.start)
}

/// Nanoseconds, from the TSC.
#[derive(Clone, Copy)]
pub struct Clock {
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

    /// Nanoseconds in 2^32 cycles.
    pub fn scale(self) -> u64 {
        self.scale
    }

    pub fn tsc_kilohertz(self) -> u32 {
        ((1_000_000 << 32) / self.scale) as u32
    }

    pub fn now(self) -> u64 {
        ((u128::from(tsc()) * u128::from(self.scale)) >> 32) as u64
    }
}
