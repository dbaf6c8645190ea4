//! The guest's port I/O and MMIO. Nearly all goes on to QEMU's devices unchanged.

use core::ops::Range;

use nsgx_abi::PAGE;
use nsgx_snp_model::apic::MMIO_BASE;
use nsgx_snp_model::handoff::{HIGH_RAM, Handoff, LOG_PORT};
use nsgx_snp_model::host::Quirks;
use nsgx_snp_model::kvm::ports::{self, Ending, SYSTEM_CONTROL};
use spin::mutex::SpinMutex;
use zerocopy::IntoBytes;

use super::interrupts::Interrupts;
use crate::machine::Machine;
use crate::qemu::hardware::{park, port_read, port_write};
use crate::qemu::physical::Physical;
use crate::qemu::space::AddressSpace;
use crate::vcpu::Vcpu;

const FW_CFG_SELECTOR: u16 = 0x510;
const FW_CFG_DATA: u16 = 0x511;
const FW_CFG_CPUS: u32 = 0x05;
const FW_CFG_DIRECTORY: u32 = 0x19;
const A20_ON: u32 = 2;
/// QEMU's registers for CPU hotplug, by which OVMF would count the spare CPU.
const CPU_HOTPLUG: Range<u16> = 0xcd8..0xce4;
const E820_ENTRY: usize = 20;

/// In place of fw_cfg's items, the guest reads the memory map less the hidden memory, and the
/// number of CPUs less the spare.
pub struct Devices {
    space: AddressSpace,
    e820_selector: u32,
    e820: [u8; 16 * E820_ENTRY],
    /// The selected item, and how far the guest has read it.
    cursor: SpinMutex<(u32, usize)>,
}

fn fw_cfg_bytes<const N: usize>() -> [u8; N] {
    core::array::from_fn(|_| port_read(FW_CFG_DATA, 1) as u8)
}

impl Devices {
    pub fn new(handoff: &Handoff, space: AddressSpace) -> Self {
        port_write(FW_CFG_SELECTOR, 2, FW_CFG_DIRECTORY);
        let file = (0..u32::from_be_bytes(fw_cfg_bytes()))
            .map(|_| fw_cfg_bytes::<64>())
            .find(|file| file[8..].starts_with(b"etc/e820\0"))
            .expect("QEMU's fw_cfg has a memory map");
        let e820_selector = u16::from_be_bytes([file[4], file[5]]).into();
        port_write(FW_CFG_SELECTOR, 2, e820_selector);
        let mut e820 = fw_cfg_bytes();
        for entry in e820.as_chunks_mut::<E820_ENTRY>().0 {
            if entry[..8] == HIGH_RAM.to_le_bytes() {
                entry[8..16].copy_from_slice((handoff.hidden_start - HIGH_RAM).as_bytes());
            }
        }
        Self { space, e820_selector, e820, cursor: SpinMutex::new((0, 0)) }
    }

    pub fn port_in(&self, machine: &Machine, port: u16, size: usize) -> u32 {
        match port {
            FW_CFG_DATA => {
                let (selector, position) = &mut *self.cursor.lock();
                let item = match *selector {
                    FW_CFG_CPUS => machine.handoff().cpus.as_bytes(),
                    selector if selector == self.e820_selector => &self.e820,
                    _ => return port_read(port, size),
                };
                *position += 1;
                item.get(*position - 1).copied().unwrap_or(0).into()
            }
            _ if CPU_HOTPLUG.contains(&port) && machine.has(Quirks::PARALLEL) => u32::MAX,
            LOG_PORT => u32::MAX,
            SYSTEM_CONTROL => A20_ON,
            _ => port_read(port, size),
        }
    }

    pub fn port_out(&self, machine: &Machine, port: u16, size: usize, value: u32) {
        match ports::ending(port, value) {
            // QEMU is to tell powering off from a reset.
            Some(Ending::PowerOff) => {
                machine.report(format_args!("off"));
                port_write(port, size, value);
                park();
            }
            Some(Ending::Reset) => machine.end(format_args!("off")),
            None => {}
        }
        match port {
            FW_CFG_SELECTOR => *self.cursor.lock() = (value, 0),
            // The A20 gate would apply to the hypervisor too.
            SYSTEM_CONTROL => return,
            _ if (port..port.saturating_add(size as u16)).contains(&LOG_PORT) => return,
            _ => {}
        }
        port_write(port, size, value);
    }

    /// A device's register, unless nothing can be there.
    fn register(&self, vcpu: &Vcpu, gpa: u64) -> Option<Physical> {
        if vcpu.memory().locate(gpa).is_some() {
            return vcpu.memory().locate_shared(gpa).or_else(|| {
                vcpu.stop(format_args!("asked the host for MMIO at {gpa:#x}, a private page"))
            });
        }
        let handoff = vcpu.machine().handoff();
        if (handoff.hidden_start..handoff.hidden_end).contains(&gpa) {
            return None;
        }
        self.space.map(vcpu.machine().heap(), gpa)
    }

    /// `size` is 1, 2, 4 or 8.
    pub fn mmio_read(&self, vcpu: &Vcpu, interrupts: &Interrupts, gpa: u64, size: usize) -> u64 {
        if let Some(register) = apic_register(vcpu, gpa) {
            return register
                .and_then(|number| interrupts.read_apic(vcpu, number).ok())
                .unwrap_or(0);
        }
        self.register(vcpu, gpa).map_or(u64::MAX, |device| device.read_sized(size))
    }

    pub fn mmio_write(
        &self,
        vcpu: &Vcpu,
        interrupts: &Interrupts,
        gpa: u64,
        size: usize,
        value: u64,
    ) {
        if let Some(register) = apic_register(vcpu, gpa) {
            // Through MMIO, a write that the APIC refuses is dropped.
            let _ = register.map(|number| interrupts.write_apic(vcpu, number, value));
        } else if let Some(device) = self.register(vcpu, gpa) {
            device.write_sized(size, value);
        }
    }
}

/// For an address in the APIC's window: the register that is there, if any is.
fn apic_register(vcpu: &Vcpu, gpa: u64) -> Option<Option<u32>> {
    let offset = gpa.checked_sub(MMIO_BASE).filter(|&offset| offset < 1 << 20)?;
    let usable = offset < PAGE && offset.is_multiple_of(16);
    Some((usable && !vcpu.with_apic(|apic| apic.is_x2apic())).then_some(offset as u32 / 16))
}
