//! A bare-metal SVM hypervisor that gives its guest the SEV-SNP architecture. It is QEMU's boot
//! ROM, and plays both the processor's part and the host's. `docs/emulator.md` has the overview.
//!
//! Each module imports only those below it. What needs no hardware is in `nsgx-snp-model`.
//!
//! | Module | Owns |
//! |---|---|
//! | `boot` | QEMU's CPUs until each runs a vCPU, and the tests of QEMU itself |
//! | `run` | The loop, which gives each exit to one of the next three |
//! | `host` | What KVM would: interrupts, the GHCB, devices, MSRs; and a hostile host's deeds |
//! | `meter` | The benchmarks' meter and the profiler |
//! | `processor` | Nothing. It carries out instructions and raises faults |
//! | `vcpu` | A VMCB, and which VMSA is in it |
//! | `machine` | What all vCPUs reach: the RMP and its nested tables, mailboxes, counters, the baton |
//! | `qemu` | The real CPU, APIC, ports and memory. Only it and `boot` have `unsafe` |

#![no_std]
#![no_main]
#![expect(clippy::cast_possible_truncation, reason = "registers are narrowed as instructions do")]

mod boot;
mod host;
mod machine;
mod meter;
mod processor;
mod qemu;
mod run;
mod vcpu;

use core::fmt::Write;

use crate::qemu::hardware;

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    let _ = write!(hardware::Log, "\nstopped a bug in the emulator: {}", info.message());
    if let Some(location) = info.location() {
        let _ = write!(hardware::Log, " ({location})");
    }
    let _ = writeln!(hardware::Log);
    hardware::end_qemu()
}
