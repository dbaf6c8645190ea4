//! Counts of what the guest did, by vCPU and VMPL. `docs/emulator.md` explains each.

use core::fmt;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zerocopy::IntoBytes;

use crate::VMPLS;

#[cfg(test)]
mod tests;

macro_rules! counters {
    ($($variant:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter { $($variant,)* }
        const NAMES: &[&str] = &[$($name,)*];
    };
}

// Those named `exits.*` would be exits to the host on hardware too. The meter needs them in a row.
counters! {
    Switch "exits.vmpl_switch",
    Io "exits.io",
    Mmio "exits.mmio",
    Msr "exits.msr",
    Cpuid "exits.cpuid",
    PageState "exits.page_state",
    GuestRequest "exits.guest_request",
    OtherRequest "exits.other_request",
    Halt "exits.halt",
    Interrupt "exits.interrupt",
    WriteEfer "exits.write_efer",
    WriteCr0 "exits.write_cr0",
    WriteCr4 "exits.write_cr4",
    WriteCr8 "exits.write_cr8",
    Vc "vc",
    Hv "hv",
    Pvalidate "pvalidate",
    Rmpadjust "rmpadjust",
    TlbFlush "tlb_flushes",
    Ibpb "ibpb",
    ForcedEntry "forced_entries",
    SizeMismatch "size_mismatches",
    SpuriousEntry "spurious_entries",
    Preemption "preemptions",
    PspBusy "psp_busy",
    Lie "lies",
    Thwarted "thwarted_deeds",
    Exception "watched.exceptions",
    WriteCr3 "watched.cr3_writes",
    EmulatorExit "emulator_exits",
    Instructions "instructions",
}

/// One vCPU's counts.
#[derive(Default)]
pub struct Tally([[AtomicU64; NAMES.len()]; VMPLS]);

impl Tally {
    /// Only the vCPU that owns the tally may call this.
    pub fn add(&self, vmpl: u8, counter: Counter, count: u64) {
        let cell = &self.0[usize::from(vmpl)][counter as usize];
        cell.store(cell.load(Relaxed) + count, Relaxed);
    }
}

/// The sums over all vCPUs. They are displayed as the lines that the host side reads.
#[derive(Clone, Copy)]
pub struct Totals<'a>(pub &'a [Tally]);

impl Totals<'_> {
    fn sum(self, vmpl: usize, index: usize) -> u64 {
        self.0.iter().map(|tally| tally.0[vmpl][index].load(Relaxed)).sum()
    }

    fn of_monitor_and_guest(self, index: usize) -> u64 {
        self.sum(0, index) + self.sum(1, index)
    }

    /// RAX, RCX, RDX and RSI for [`crate::host::METER_READ`].
    pub fn reading(self) -> [u64; 4] {
        let other_exits = Counter::Io as usize..=Counter::WriteCr8 as usize;
        [
            self.sum(0, Counter::Switch as usize),
            other_exits.map(|index| self.of_monitor_and_guest(index)).sum(),
            self.of_monitor_and_guest(Counter::Instructions as usize),
            self.sum(0, Counter::Instructions as usize),
        ]
    }

    /// The total and the name for [`crate::host::METER_COUNTER`].
    pub fn counter(self, index: usize) -> Option<(u64, [u64; 3])> {
        let (name, mut words) = (NAMES.get(index)?, [0_u64; 3]);
        words.as_mut_bytes().iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
        Some((self.of_monitor_and_guest(index), words))
    }
}

impl fmt::Display for Totals<'_> {
    /// Always VMPL0 and VMPL1, and the others if they ran.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ran = |vmpl| self.sum(vmpl, Counter::EmulatorExit as usize) > 0;
        for vmpl in (0..VMPLS).filter(|&vmpl| vmpl < 2 || ran(vmpl)) {
            for (index, name) in NAMES.iter().enumerate() {
                writeln!(f, "counter vmpl{vmpl}.{name} {}", self.sum(vmpl, index))?;
            }
        }
        Ok(())
    }
}
