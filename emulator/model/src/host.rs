//! The ways in which hosts differ, honest or not. Zero is today's KVM with large pages.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A set of the constants below.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
pub struct Quirks(u64);

impl Quirks {
    pub const NONE: Self = Self(0);
    /// An interrupt for the guest raises a #HV in VMPL0, with no vector.
    pub const PREEMPTS: Self = Self(1);
    /// Every RMP entry is of 4 KiB.
    pub const SMALL_PAGES: Self = Self(1 << 1);
    /// The RMP entries of every eighth 2 MiB are of 4 KiB.
    pub const MIXED_PAGES: Self = Self(1 << 2);
    /// VMPL0 is entered after each of the host's interrupts.
    pub const SPURIOUS_ENTRIES: Self = Self(1 << 3);
    /// A guest request is turned away twice before it is passed on.
    pub const BUSY_PSP: Self = Self(1 << 4);
    /// A guest request is turned away for half a second.
    pub const THROTTLED_PSP: Self = Self(1 << 5);
    pub const NO_CERTIFICATES: Self = Self(1 << 6);
    /// The CPUID page has no entry to spare.
    pub const FULL_CPUID: Self = Self(1 << 7);
    /// VMPL0's APIC timer never fires.
    pub const DEAD_TIMER: Self = Self(1 << 8);
    /// VMPL0 gets no doorbell, and so no interrupt at all.
    pub const NO_DOORBELL: Self = Self(1 << 9);
    /// The host does a guest's bidding: see [`deed`].
    pub const COLLUDES: Self = Self(1 << 10);
    /// The wrong reply that `Handoff::lie` asks for claims success and is full of ones.
    /// Without this, it is a refusal.
    pub const JUNK: Self = Self(1 << 11);
    /// Each vCPU has a thread of QEMU's to itself. QEMU then corrupts the SVM state of its first
    /// CPU, so that one only sets the machine up, and a spare takes its place and its APIC id.
    pub const PARALLEL: Self = Self(1 << 12);
    /// The launch adds debug swap to the first VMSA, which changes the digest.
    pub const DEBUG_SWAP: Self = Self(1 << 13);
    /// The CPUID page gives zero for each size and offset in the XSAVE area.
    pub const FALSE_XSAVE_SIZE: Self = Self(1 << 14);
    /// The host answers [`METER_READ`], with no instructions counted.
    pub const METERS_EXITS: Self = Self(1 << 15);
    /// The host answers [`METER_READ`], and time passes at a nanosecond an instruction.
    pub const METERS_INSTRUCTIONS: Self = Self(1 << 16);
    /// The guest's RIP is sampled from each odd [`METER_READ`] until the next.
    pub const PROFILES: Self = Self(1 << 17);
    /// One TLBSYNC is enough, as before Zen 5 and its erratum 1718.
    pub const ONE_TLBSYNC: Self = Self(1 << 18);
    /// SEV_STATUS shows that #VC is reflected to the host.
    pub const REFLECT_VC: Self = Self(1 << 19);

    pub fn has(self, quirk: Self) -> bool {
        self.0 & quirk.0 != 0
    }

    pub fn set(&mut self, quirk: Self, on: bool) {
        self.0 = if on { self.0 | quirk.0 } else { self.0 & !quirk.0 };
    }
}

/// In RAX, for a VMMCALL from any ring of VMPL1. It returns the VM's totals so far: VMPL round trips
/// in RAX, other exits to the host in RCX, instructions in RDX, and those of VMPL0 alone in RSI.
pub const METER_READ: u64 = 0x4e53_4d00;
/// Likewise, for the counter whose index is in RCX: its total in RAX, and its name in RCX, RDX and
/// RSI, padded with zeros. Past the last, the name is empty.
pub const METER_COUNTER: u64 = METER_READ + 1;
/// Likewise: starts the counting of exceptions and of writes to CR3, or ends it if RCX is zero. Each
/// takes an exit to the emulator meanwhile.
pub const METER_WATCH: u64 = METER_READ + 2;
/// As [`METER_READ`], but of the calling vCPU alone.
pub const METER_OWN: u64 = METER_READ + 3;

/// What a test program at VMPL1 can ask of a host that colludes, by VMMCALL: the deed is in RAX, its
/// operands are in RDI and RSI, and its result comes back in RAX. Addresses are guest-physical.
pub mod deed {
    pub const NOTHING: u64 = 0;
    /// Writes RSI bytes at RDI to the serial port.
    pub const PRINT: u64 = 1;
    /// Exchanges the host page at RDI with the spare one. With RSI set, the spare is a new page.
    pub const SWAP: u64 = 2;
    /// Stores RSI at RDI if VMPL1 may, as another vCPU would.
    pub const WRITE: u64 = 3;
    /// Tries to inject the vector RDI. Under restricted injection the processor takes only #HV.
    pub const INJECT: u64 = 4;
    /// Injects the vector RDI, as a processor without restricted injection would. RSI is the error
    /// code of a #VC.
    pub const FORCE: u64 = 5;
    /// Signals the doorbell with no vector.
    pub const PREEMPT: u64 = 6;
    /// Runs VMPL1 in VMPL0's place, if its VMSA can run.
    pub const RUN_GUEST: u64 = 7;
    /// Drops all of VMPL0's IPIs from now on.
    pub const WITHHOLD_IPIS: u64 = 8;
    /// Spoils the next guest request in the way RDI, one of [`super::spoil`].
    pub const SPOIL: u64 = 9;

    /// Makes the deed RDX, with RDI and RSI, what happens at a trap.
    pub const PLAN: u64 = 10;
    /// Sets a trap, good for once, before each of RSI instructions of the monitor. At RDI are their
    /// 32-bit offsets in the monitor's range.
    pub const SET_TRAPS: u64 = 11;
    /// Takes those traps away.
    pub const CLEAR_TRAPS: u64 = 12;
    /// Returns how many traps have sprung since last asked. The next ones are listed at RDI, if set.
    pub const TRACE: u64 = 13;

    /// Returns the address of the VMSA of the vCPU RDI at the VMPL RSI.
    pub const VMSA: u64 = 14;
    /// Returns the rights of VMPL0 to VMPL3 to the page at RDI, a byte each.
    pub const RIGHTS: u64 = 15;
    /// Runs the VMPL0 VMSA of the vCPU RDI on this one too.
    pub const SHARE_VMSA: u64 = 16;
    // No host can do the next two. They let a test know what must not leak. Each bit is inverted.
    /// Copies the page at RDI to RSI.
    pub const PEEK: u64 = 17;
    /// Copies VMPCK0 to RDI.
    pub const VMPCK0: u64 = 18;

    /// The processor raises #MC, or shuts down if CR4.MCE is clear.
    pub const MACHINE_CHECK: u64 = 19;
    /// Signals the doorbell with its flag for a machine check.
    pub const REPORT_MACHINE_CHECK: u64 = 20;
    /// Makes the next VMMCALL of an enclave a trap.
    pub const TRAP_ENCLAVE: u64 = 21;
}

/// In each case the host reports success.
pub mod spoil {
    /// The PSP never gets the request, and the response is zeros.
    pub const DROP: u64 = 1;
    /// The PSP never gets the request, and the response is the last one.
    pub const REPLAY: u64 = 2;
    /// The PSP gets the request, but its response is overtaken by the last one.
    pub const REORDER: u64 = 3;
}
