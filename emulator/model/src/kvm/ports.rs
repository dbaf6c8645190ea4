//! The I/O ports that can't simply go on to QEMU's devices.

pub const RESET: u16 = 0xcf9;
pub const SYSTEM_CONTROL: u16 = 0x92;
const KEYBOARD_COMMAND: u16 = 0x64;
/// The ACPI registers, where OVMF and SeaBIOS put them.
const PM_CONTROL: u16 = 0x604;
const PM_TIMER: u16 = 0x608;

/// The PIT and the PM timer. A guest reaches them directly, since a #VC here is too slow to
/// calibrate clocks through.
pub fn timers() -> impl Iterator<Item = u16> {
    (0x40..0x44).chain([0x61]).chain(PM_TIMER..PM_TIMER + 4)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    PowerOff,
    /// Or a sleep, from which nothing would wake the VM.
    Reset,
}

/// How this write ends the VM, if it does.
pub fn ending(port: u16, value: u32) -> Option<Ending> {
    let resets = match port {
        // Sleep type 0.
        PM_CONTROL if value >> 10 & 0xf == 0b1000 => return Some(Ending::PowerOff),
        PM_CONTROL => value & 1 << 13 != 0,
        RESET => value & 4 != 0,
        KEYBOARD_COMMAND => value == 0xfe,
        SYSTEM_CONTROL => value & 1 != 0,
        _ => false,
    };
    resets.then_some(Ending::Reset)
}
