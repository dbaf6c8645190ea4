//! QEMU's own CPU and devices, as the hypervisor uses them.

#![allow(unsafe_code, reason = "privileged instructions")]

use core::arch::asm;
use core::fmt;

use nsgx_snp_model::apic::{self, register};
use nsgx_snp_model::handoff::LOG_PORT;
use nsgx_snp_model::kvm::ports;

use super::physical::Physical;

/// The hypervisor's own interrupts. Guests can't give devices these vectors, which are exceptions'.
pub const TIMER_VECTOR: u8 = 0x1e;
pub const KICK_VECTOR: u8 = 0x1f;
/// Linux gives devices no vector of this priority.
const BATON_VECTOR: u8 = 0xfe;
const IO_APIC_EOI: Physical = Physical(0xfec0_0040);

pub fn port_read(port: u16, size: usize) -> u32 {
    let mut value = 0;
    // SAFETY: port I/O touches no Rust object.
    unsafe {
        match size {
            1 => asm!("in al, dx", inout("eax") value, in("dx") port),
            2 => asm!("in ax, dx", inout("eax") value, in("dx") port),
            _ => asm!("in eax, dx", inout("eax") value, in("dx") port),
        }
    }
    value
}

pub fn port_write(port: u16, size: usize, value: u32) {
    // SAFETY: port I/O touches no Rust object.
    unsafe {
        match size {
            1 => asm!("out dx, al", in("eax") value, in("dx") port),
            2 => asm!("out dx, ax", in("eax") value, in("dx") port),
            _ => asm!("out dx, eax", in("eax") value, in("dx") port),
        }
    }
}

pub fn cpuid(leaf: u32) -> [u32; 4] {
    let result = core::arch::x86_64::__cpuid_count(leaf, 0);
    [result.eax, result.ebx, result.ecx, result.edx]
}

pub fn write_msr(msr: u32, value: u64) {
    // SAFETY: callers name MSRs that Rust code does not depend on.
    unsafe { asm!("wrmsr", in("ecx") msr, in("eax") value as u32, in("edx") (value >> 32) as u32) }
}

pub fn tsc() -> u64 {
    // SAFETY: RDTSC has no side effects.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// The channel to the emulator's host side.
pub struct Log;

impl fmt::Write for Log {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| port_write(LOG_PORT, 1, byte.into()));
        Ok(())
    }
}

/// Resets the machine, which under `-no-reboot` makes QEMU exit.
pub fn end_qemu() -> ! {
    port_write(ports::RESET, 1, 6);
    park()
}

pub fn park() -> ! {
    loop {
        // SAFETY: with GIF clear this CPU sleeps for good.
        unsafe { asm!("hlt") }
    }
}

pub fn apic_read(register: u32) -> u32 {
    Physical(apic::MMIO_BASE + u64::from(register) * 16).read()
}

pub fn apic_write(register: u32, value: u32) {
    Physical(apic::MMIO_BASE + u64::from(register) * 16).write(value);
}

/// Makes a CPU leave its guest or its sleep, now or as soon as it gets there.
pub fn kick(cpu: u8) {
    send(cpu, KICK_VECTOR);
}

pub fn send_baton(cpu: u8) {
    send(cpu, BATON_VECTOR);
}

fn send(cpu: u8, vector: u8) {
    apic_write(register::ICR_HIGH, u32::from(cpu) << 24);
    apic_write(register::ICR, vector.into());
}

/// Masked interrupts stay pending, and wake no CPU.
pub fn mask_all_but_baton(masked: bool) {
    apic_write(register::TPR, if masked { u32::from(BATON_VECTOR) - 0x10 } else { 0 });
}

/// All other interrupts must be masked.
pub fn await_baton() {
    let vector = loop {
        // QEMU now and then ends a HLT with no interrupt to take.
        if let Some(vector) = take_interrupt(true) {
            break vector;
        }
    };
    assert!(vector == BATON_VECTOR, "meter=instructions can't mask vector {vector:#x}");
    apic_write(register::EOI, 0);
}

/// Takes one pending interrupt, sleeping until there is one if `wait` is set.
pub fn take_interrupt(wait: bool) -> Option<u8> {
    let mut vector = 0u32;
    // SAFETY: the handlers in boot.s change only EAX and the flags, and use the stack below RSP.
    unsafe {
        if wait {
            asm!("cli", "stgi", "sti", "hlt", "clgi", "sti", inout("eax") vector);
        } else {
            asm!("stgi", "nop", "clgi", "sti", inout("eax") vector);
        }
    }
    (vector != 0).then_some(vector as u8)
}

/// Ends the interrupt in service, and says whether it is level-triggered.
///
/// The I/O APIC must not hear of the end before the guest has quieted the device. So a
/// level-triggered vector is first sent to this CPU as an edge, which clears its TMR bit. The
/// caller takes that copy next, and it merges with the original.
pub fn end_interrupt(vector: u8) -> bool {
    let level = vector > KICK_VECTOR
        && apic_read(register::TMR + u32::from(vector / 32)) >> (vector % 32) & 1 != 0;
    if level {
        apic_write(register::ICR, 1 << 18 | u32::from(vector));
    }
    apic_write(register::EOI, 0);
    level
}

pub fn end_level_interrupt(vector: u8) {
    IO_APIC_EOI.write(u32::from(vector));
}
