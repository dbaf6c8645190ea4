//! A bare-metal SVM hypervisor that gives its guest the SEV-SNP architecture. It is QEMU's boot
//! ROM, and plays both the processor's part (`exits`, `instructions`, `events`, `memory`) and the
//! host's (`ghcb`, `msrs`, `devices`). `docs/emulator.md` has the overview.

#![no_std]
#![no_main]
#![expect(clippy::cast_possible_truncation, reason = "registers are narrowed as instructions do")]

mod attack;
mod boot;
mod clock;
mod compacted;
mod counters;
mod devices;
mod eoi;
mod events;
mod exits;
mod ghcb;
mod hardware;
mod instructions;
mod interrupts;
mod machine;
mod memory;
mod meter;
mod msrs;
mod nested;
mod operand;
mod paging;
mod physical;
mod quirks;
mod svm;
mod vcpu;

use core::fmt::Write;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    let _ = write!(hardware::Log, "\nstopped a bug in the emulator: {}", info.message());
    if let Some(location) = info.location() {
        let _ = write!(hardware::Log, " ({location})");
    }
    let _ = writeln!(hardware::Log);
    hardware::end_qemu()
}
