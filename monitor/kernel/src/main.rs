//! The VMPL0 program: boots the machine, and is the hardware of `nsgx-core`.
//!
//! All of the monitor's `unsafe` is here and in `nsgx-crypto`.

#![no_std]
#![no_main]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

extern crate alloc;

#[macro_use]
mod console;

#[expect(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    reason = "runs before the guest does, on parameters whose ranges it has checked"
)]
mod boot;
mod cpu;
mod hardware;
mod host;
mod layout;
mod memory;

use nsgx_abi::call::Thread;
use nsgx_core::GUEST_VMPL;

use crate::cpu::Cpu;

type Monitor = nsgx_core::Monitor<Cpu>;

/// Serves this CPU's vCPU for good.
fn serve(monitor: &Monitor, cpu: &Cpu) -> ! {
    let mut thread = Thread::default();
    loop {
        cpu.apic.poll_outside(&cpu.host);
        let has_vcpu = monitor.serve(cpu, &mut thread);
        // A CPU that the guest has not started sleeps. The guest's AP creation wakes it.
        if !has_vcpu || cpu.host.run_vmpl(GUEST_VMPL).is_err() {
            cpu.apic.nap(&cpu.host);
        }
    }
}
