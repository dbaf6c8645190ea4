//! What the host does by the clock. Times are in nanoseconds.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::host::Quirks;

/// Even: no update is under way.
const SETTLED: u32 = 2;
const TSC_IS_STABLE: u32 = 1 << 8;
const SECOND: u64 = 1_000_000_000;

/// kvmclock's wall clock (Linux's Documentation/virt/kvm/x86/msr.rst), for a start at this time
/// since 1970.
pub fn wall_clock(start: u64) -> [u32; 3] {
    [SETTLED, (start / SECOND) as u32, (start % SECOND) as u32]
}

/// kvmclock's system time, for a TSC that takes `scale` nanoseconds for 2^32 cycles. With it a guest
/// need not calibrate its TSC against a timer, which fails when QEMU is preempted.
pub fn system_time(scale: u64) -> [u32; 8] {
    let shift = (scale >> 32).checked_ilog2().map_or(0, |log| log + 1);
    [SETTLED, 0, 0, 0, 0, 0, (scale >> shift) as u32, shift | TSC_IS_STABLE]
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

/// What a throttled or busy host remembers of guest requests.
#[derive(Default)]
pub struct PspGate(AtomicU64);

impl PspGate {
    const THROTTLE: u64 = SECOND / 2;

    /// Whether a guest request is turned away with "busy".
    pub fn is_shut(&self, quirks: Quirks, now: u64) -> bool {
        if quirks.has(Quirks::THROTTLED_PSP) {
            let opens = self.0.compare_exchange(0, now + Self::THROTTLE, SeqCst, SeqCst);
            !opens.is_err_and(|opens| now >= opens && self.0.swap(0, SeqCst) != 0)
        } else {
            quirks.has(Quirks::BUSY_PSP) && self.0.fetch_add(1, SeqCst) % 3 != 2
        }
    }
}
