//! Counts of what the guest did, by vCPU and VMPL. `docs/emulator.md` explains each.

use core::fmt::Write;
use core::sync::atomic::{AtomicU64, Ordering};

use nsgx_snp_model::VMPLS;

use crate::hardware::Log;
use crate::machine::Cpu;

macro_rules! counters {
    ($($variant:ident $name:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Counter { $($variant,)* }
        pub const NAMES: &[&str] = &[$($name,)*];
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
    EmulatorExit "emulator_exits",
    Instructions "instructions",
}

pub struct Counters([[AtomicU64; NAMES.len()]; VMPLS]);

impl Counters {
    pub const fn new() -> Self {
        Self([const { [const { AtomicU64::new(0) }; NAMES.len()] }; VMPLS])
    }

    /// Only the vCPU that owns the counters may call this.
    pub fn add(&self, vmpl: u8, counter: Counter, count: u64) {
        let cell = &self.0[usize::from(vmpl)][counter as usize];
        cell.store(cell.load(Ordering::Relaxed) + count, Ordering::Relaxed);
    }
}

/// The counter at `index`, over all vCPUs.
pub fn sum(cpus: &[Cpu], vmpl: usize, index: usize) -> u64 {
    cpus.iter().map(|cpu| cpu.counters.0[vmpl][index].load(Ordering::Relaxed)).sum()
}

/// Logs the sums over all vCPUs: always for VMPL0 and VMPL1, for the others if they ran.
pub fn report(cpus: &[Cpu]) {
    let sum = |vmpl, index| sum(cpus, vmpl, index);
    for vmpl in (0..VMPLS).filter(|&vmpl| vmpl < 2 || sum(vmpl, Counter::EmulatorExit as usize) > 0)
    {
        for (index, name) in NAMES.iter().enumerate() {
            let _ = writeln!(Log, "counter vmpl{vmpl}.{name} {}", sum(vmpl, index));
        }
    }
}
