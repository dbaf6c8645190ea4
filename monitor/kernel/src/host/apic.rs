//! VMPL0's own x2APIC, which the host emulates: the slice timer and IPIs.
//!
//! Under restricted injection an interrupt is a #HV plus a note in the doorbell page. The #HV only
//! gets a CPU out of ring 3; the note is read here, at points that the monitor chooses.

use core::cell::Cell;
use core::hint::black_box;
use core::mem::offset_of;

use nsgx_abi::launch::Stop;
use nsgx_abi::snp::ghcb::{DOORBELL_SET, Doorbell, exit};
use x86_64::instructions::interrupts;

use super::{Host, Refused, SharedPage, required};
use crate::console::stop;

const BASE: u32 = 0x1b;
const EOI: u32 = 0x80b;
const SPURIOUS: u32 = 0x80f;
const COMMAND: u32 = 0x830;
const TIMER: u32 = 0x832;
const TIMER_COUNT: u32 = 0x838;
const TIMER_LEFT: u32 = 0x839;
const TIMER_DIVIDE: u32 = 0x83e;

const BASE_X2APIC_ON: u64 = 3 << 10;
const SPURIOUS_APIC_ON: u64 = 0x1ff;
const DIVIDE_BY_ONE: u64 = 0b1011;
const PERIODIC: u64 = 1 << 17;

const TIMER_VECTOR: u16 = 0x40;
const KICK_VECTOR: u16 = 0x50;

/// How long an enclave may keep a CPU from Linux: one tick of Debian's kernel. The APIC of KVM
/// counts nanoseconds.
const SLICE: u64 = 4_000_000;
/// The least that the guest can ask for.
const SHORTEST: u64 = 10_000;

/// The longest that an idle CPU sleeps: a second.
const NAP: u64 = 1_000_000_000;

/// How many times the boot asks for a timer that should fire at once.
const PATIENCE: u32 = 10_000;

/// One CPU's APIC.
pub struct Apic {
    doorbell: SharedPage,
    has_timer: bool,
    /// The timer will fire within a slice.
    ticking: Cell<bool>,
    periodic: Cell<bool>,
    /// The entries since the last tick.
    entries: Cell<u32>,
    /// There has been a tick with a thread inside, or a signal with no vector, as some hosts give
    /// when the guest has an interrupt.
    slice_is_over: Cell<bool>,
}

impl Apic {
    pub fn start(host: &Host, cpu: u32) -> Self {
        let doorbell = SharedPage::doorbell(cpu);
        doorbell.write(0, 0_u32);
        let mut apic = Self {
            doorbell,
            has_timer: false,
            ticking: false.into(),
            periodic: false.into(),
            entries: 0.into(),
            slice_is_over: false.into(),
        };
        apic.has_timer = apic.test_timer(host).is_ok();
        apic
    }

    /// Sets the APIC up and waits for its timer. Some hosts have none for VMPL0.
    fn test_timer(&self, host: &Host) -> Result<(), Refused> {
        host.call(exit::DOORBELL, [DOORBELL_SET, self.doorbell.address().0], &[])?;
        for (register, value) in [
            (BASE, host.read_msr(BASE)? | BASE_X2APIC_ON),
            (SPURIOUS, SPURIOUS_APIC_ON),
            (TIMER_DIVIDE, DIVIDE_BY_ONE),
            (TIMER, TIMER_VECTOR.into()),
            (TIMER_COUNT, 1),
        ] {
            host.write_msr(register, value)?;
        }
        for _ in 0..PATIENCE {
            host.read_msr(TIMER_LEFT)?;
            if self.take_event(host) {
                return Ok(());
            }
        }
        Err(Refused)
    }

    pub fn has_timer(&self) -> bool {
        self.has_timer
    }

    /// Takes the pending event, if there is one, and says whether it was a tick.
    fn take_event(&self, host: &Host) -> bool {
        let pending = self.doorbell.take(offset_of!(Doorbell, pending));
        if pending == 0 {
            return false;
        }
        if pending & Doorbell::MACHINE_CHECK != 0 {
            stop(Stop::Exception);
        }
        let vector = pending & Doorbell::VECTOR;
        if pending == Doorbell::NO_FURTHER_SIGNAL {
            self.slice_is_over.set(true);
        }
        if vector != 0 && self.doorbell.take(offset_of!(Doorbell, no_eoi_required)) & 0xff == 0 {
            required(host.write_msr(EOI, 0));
        }
        if vector == TIMER_VECTOR && !self.periodic.get() {
            self.ticking.set(false);
        }
        vector == TIMER_VECTOR
    }

    /// Takes the pending event while a thread is inside.
    pub fn poll_inside(&self, host: &Host) {
        if self.take_event(host) {
            self.entries.set(0);
            self.slice_is_over.set(true);
        }
    }

    /// Takes the pending event between calls. The timer goes on only while calls keep coming.
    pub fn poll_outside(&self, host: &Host) {
        if self.take_event(host) && self.entries.take() < 2 && self.periodic.get() {
            self.set_timer(host, 0);
        }
    }

    /// Starts a thread's stay. The timer outlives calls, so most calls ask the host nothing.
    pub fn ensure_slice(&self, host: &Host, wanted: u64) {
        self.entries.set(self.entries.get().saturating_add(1));
        if wanted != 0 || !self.ticking.get() {
            self.start_timer(host, wanted);
        }
    }

    #[cold]
    fn start_timer(&self, host: &Host, wanted: u64) {
        // One that failed its test is never made periodic, though it may only be slow.
        let periodic = wanted == 0 && self.has_timer;
        if self.periodic.replace(periodic) != periodic {
            let mode = if periodic { PERIODIC } else { 0 };
            required(host.write_msr(TIMER, mode | u64::from(TIMER_VECTOR)));
        }
        self.set_timer(host, if wanted == 0 { SLICE } else { wanted.clamp(SHORTEST, SLICE) });
    }

    /// Runs `work` with no #HV, each of which would write the flags to the stack. An honest host
    /// sends none while the doorbell says that one is pending. IF means nothing under restricted
    /// injection, so it marks the time in which one stops the VM.
    pub fn undisturbed<T>(&self, host: &Host, work: impl FnOnce() -> T) -> T {
        self.doorbell.set(offset_of!(Doorbell, pending), Doorbell::NO_FURTHER_SIGNAL);
        interrupts::enable();
        let result = black_box(black_box(work)());
        interrupts::disable();
        self.poll_outside(host);
        self.slice_is_over.set(false);
        result
    }

    /// Halts, but not for good: KVM forgets a wake-up that comes just before the HLT.
    pub fn nap(&self, host: &Host) {
        self.set_timer(host, NAP);
        crate::cpu::clear_buffers();
        x86_64::instructions::hlt();
    }

    #[cold]
    fn set_timer(&self, host: &Host, period: u64) {
        self.ticking.set((SHORTEST..=SLICE).contains(&period));
        let set = host.write_msr(TIMER_COUNT, period);
        if self.has_timer && self.ticking.get() {
            required(set);
        }
    }

    pub fn slice_is_over(&self) -> bool {
        self.slice_is_over.take()
    }

    /// Gets another CPU out of ring 3. If the host won't, the wait for that CPU is longer.
    pub fn kick(host: &Host, cpu: u32) {
        let _ = host.write_msr(COMMAND, u64::from(cpu) << 32 | u64::from(KICK_VECTOR));
    }
}
