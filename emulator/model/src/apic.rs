//! A local APIC (APM volume 2, chapter 16), in xAPIC or x2APIC mode. Each VMPL of a vCPU has one.
//!
//! Registers are numbered as in x2APIC mode: the MMIO offset over 16. Times are in nanoseconds,
//! which are also the timer's ticks. Errors are not recorded in the ESR, and a lowest-priority
//! interrupt goes to all its destinations.

#[cfg(test)]
mod tests;

/// Where the registers are in xAPIC mode.
pub const MMIO_BASE: u64 = 0xfee0_0000;

pub mod register {
    pub const ID: u32 = 0x02;
    pub const VERSION: u32 = 0x03;
    pub const TPR: u32 = 0x08;
    pub const APR: u32 = 0x09;
    pub const PPR: u32 = 0x0a;
    pub const EOI: u32 = 0x0b;
    pub const LDR: u32 = 0x0d;
    pub const DFR: u32 = 0x0e;
    pub const SPURIOUS: u32 = 0x0f;
    pub const ISR: u32 = 0x10;
    pub const TMR: u32 = 0x18;
    pub const IRR: u32 = 0x20;
    pub const ESR: u32 = 0x28;
    pub const ICR: u32 = 0x30;
    pub const ICR_HIGH: u32 = 0x31;
    pub const LVT_TIMER: u32 = 0x32;
    pub const LVT_ERROR: u32 = 0x37;
    pub const INITIAL_COUNT: u32 = 0x38;
    pub const CURRENT_COUNT: u32 = 0x39;
    pub const DIVIDE: u32 = 0x3e;
    pub const SELF_IPI: u32 = 0x3f;
}
use register::*;

pub const SOFTWARE_ENABLE: u32 = 1 << 8;
pub const MASKED: u32 = 1 << 16;
const PERIODIC: u32 = 1 << 17;
const BASE_BSP: u64 = 1 << 8;
const BASE_X2APIC: u64 = 1 << 10;
const BASE_ENABLE: u64 = 1 << 11;
/// KVM's floor for a periodic timer, which keeps a guest from drowning in its own interrupts.
const MIN_PERIOD: u64 = 200_000;

#[derive(Clone, Copy, Default)]
struct Vectors([u64; 4]);

impl Vectors {
    fn set(&mut self, vector: u8, on: bool) {
        let (word, bit) = (&mut self.0[usize::from(vector / 64)], 1 << (vector % 64));
        *word = if on { *word | bit } else { *word & !bit };
    }

    fn contains(&self, vector: u8) -> bool {
        self.0[usize::from(vector / 64)] >> (vector % 64) & 1 != 0
    }

    fn highest(&self) -> Option<u8> {
        let word = (0..4).rev().find(|&word| self.0[word as usize] != 0)?;
        u8::try_from(word * 64 + self.0[word as usize].ilog2()).ok()
    }

    fn register(&self, index: u32) -> u32 {
        halves(self.0[index as usize / 2])[index as usize % 2]
    }
}

/// The low and the high 32 bits.
#[expect(clippy::cast_possible_truncation, reason = "both halves are kept")]
pub const fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

/// The bits that a write in x2APIC mode may set; any other is a #GP (16.11.3).
fn defined_bits(register: u32) -> u64 {
    match register {
        EOI | ESR => 0,
        TPR | SELF_IPI => 0xff,
        SPURIOUS => 0x3ff,
        ICR => 0xffff_ffff_000c_dfff,
        LVT_TIMER => 0x3_10ff,
        register if (LVT_TIMER..=LVT_ERROR).contains(&register) => 0x1_f7ff,
        DIVIDE => 0xb,
        _ => 0xffff_ffff,
    }
}

/// An interrupt command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ipi {
    sender: u8,
    command: u32,
    destination: u32,
}

/// What a register write asks of the rest of the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    Send(Ipi),
    /// The I/O APIC must be told that this level-triggered interrupt has ended.
    EndOfLevel(u8),
}

/// A write that is a #GP as an MSR access, and ignored as an MMIO access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused;

#[derive(Clone, Copy)]
pub struct Apic {
    id: u8,
    mode: u64,
    tpr: u8,
    ldr: u32,
    dfr: u32,
    spurious: u32,
    requested: Vectors,
    in_service: Vectors,
    level: Vectors,
    icr: [u32; 2],
    lvt: [u32; 6],
    divide: u32,
    initial_count: u32,
    deadline: Option<u64>,
    /// An NMI waits to be delivered.
    pub nmi: bool,
}

impl Apic {
    pub fn new(id: u8) -> Self {
        Self {
            id,
            mode: BASE_ENABLE,
            tpr: 0,
            ldr: 0,
            dfr: u32::MAX,
            spurious: 0xff,
            requested: Vectors::default(),
            in_service: Vectors::default(),
            level: Vectors::default(),
            icr: [0; 2],
            lvt: [MASKED; 6],
            divide: 0,
            initial_count: 0,
            deadline: None,
            nmi: false,
        }
    }

    /// The INIT signal: all but the mode is reset.
    pub fn init(&mut self) {
        *self = Self { mode: self.mode, ..Self::new(self.id) };
    }

    pub fn is_x2apic(&self) -> bool {
        self.mode & BASE_X2APIC != 0
    }

    /// The APIC base MSR.
    pub fn base(&self) -> u64 {
        MMIO_BASE | self.mode | if self.id == 0 { BASE_BSP } else { 0 }
    }

    /// Writes the APIC base MSR. The registers can't be moved.
    pub fn set_base(&mut self, value: u64) -> Result<(), Refused> {
        const X2APIC: u64 = BASE_ENABLE | BASE_X2APIC;
        match (self.mode, (value & !BASE_BSP) ^ MMIO_BASE) {
            (_, 0) => *self = Self { mode: 0, ..Self::new(self.id) },
            (0 | BASE_ENABLE, BASE_ENABLE) => self.mode = BASE_ENABLE,
            (BASE_ENABLE | X2APIC, X2APIC) => self.mode = X2APIC,
            _ => return Err(Refused),
        }
        Ok(())
    }

    pub fn tpr(&self) -> u8 {
        self.tpr
    }

    pub fn set_tpr(&mut self, tpr: u8) {
        self.tpr = tpr;
    }

    fn priority(&self) -> u8 {
        self.tpr.max(self.in_service.highest().unwrap_or(0) & 0xf0)
    }

    fn arbitration_priority(&self) -> u8 {
        self.priority().max(self.requested.highest().unwrap_or(0) & 0xf0)
    }

    fn logical_id(&self) -> u32 {
        if self.is_x2apic() {
            u32::from(self.id >> 4) << 16 | 1 << (self.id & 15)
        } else {
            self.ldr
        }
    }

    /// Nanoseconds in one count of the timer.
    fn tick(&self) -> u64 {
        1 << ((((self.divide & 3) | (self.divide & 8) >> 1) + 1) & 7)
    }

    pub fn read(&self, register: u32, now: u64) -> Result<u64, Refused> {
        Ok(u64::from(match register {
            ID => u32::from(self.id) << if self.is_x2apic() { 0 } else { 24 },
            VERSION => 0x0005_0014,
            TPR => self.tpr.into(),
            APR => self.arbitration_priority().into(),
            PPR => self.priority().into(),
            LDR => self.logical_id(),
            DFR if !self.is_x2apic() => self.dfr,
            SPURIOUS => self.spurious,
            ISR..TMR => self.in_service.register(register - ISR),
            TMR..IRR => self.level.register(register - TMR),
            IRR..ESR => self.requested.register(register - IRR),
            ESR => 0,
            ICR if self.is_x2apic() => {
                return Ok(u64::from(self.icr[1]) << 32 | u64::from(self.icr[0]));
            }
            ICR => self.icr[0],
            ICR_HIGH if !self.is_x2apic() => self.icr[1],
            LVT_TIMER..=LVT_ERROR => self.lvt[(register - LVT_TIMER) as usize],
            INITIAL_COUNT => self.initial_count,
            CURRENT_COUNT => {
                let left = self.deadline_after(now).map_or(0, |deadline| deadline - now);
                halves(left / self.tick())[0].min(self.initial_count)
            }
            DIVIDE => self.divide,
            _ => return Err(Refused),
        }))
    }

    pub fn write(&mut self, register: u32, value: u64, now: u64) -> Result<Effect, Refused> {
        let [low, high] = halves(value);
        let byte = low.to_le_bytes()[0];
        let x2apic = self.is_x2apic();
        if x2apic && value & !defined_bits(register) != 0 {
            return Err(Refused);
        }
        // A timer that has run out has fired, whatever this write does to it.
        self.advance(now);
        match register {
            ICR => {
                self.icr = [low & !(1 << 12), if x2apic { high } else { self.icr[1] }];
                let destination = if x2apic { high } else { self.icr[1] >> 24 };
                return Ok(Effect::Send(Ipi { sender: self.id, command: low, destination }));
            }
            _ if high != 0 => return Err(Refused),
            TPR => self.tpr = byte,
            EOI => return Ok(self.end_of_interrupt()),
            LDR if !x2apic => self.ldr = low & 0xff00_0000,
            DFR if !x2apic => self.dfr = low | 0x0fff_ffff,
            SPURIOUS => {
                self.spurious = low & 0x3ff;
                if low & SOFTWARE_ENABLE == 0 {
                    self.lvt.iter_mut().for_each(|entry| *entry |= MASKED);
                }
            }
            ESR => {}
            ICR_HIGH if !x2apic => self.icr[1] = low & 0xff00_0000,
            LVT_TIMER..=LVT_ERROR => {
                let forced = if self.spurious & SOFTWARE_ENABLE == 0 { MASKED } else { 0 };
                self.lvt[(register - LVT_TIMER) as usize] = low & 0x3_a7ff | forced;
            }
            INITIAL_COUNT => {
                self.initial_count = low;
                self.deadline = (low != 0).then(|| now + u64::from(low) * self.tick());
            }
            DIVIDE => {
                let old = self.tick();
                self.divide = low & 0xb;
                let new = self.tick();
                self.deadline = self.deadline.map(|end| now + (end - now) / old * new);
            }
            SELF_IPI if x2apic => self.request(byte, false),
            _ => return Err(Refused),
        }
        Ok(Effect::None)
    }

    fn end_of_interrupt(&mut self) -> Effect {
        let Some(vector) = self.in_service.highest() else { return Effect::None };
        self.in_service.set(vector, false);
        if self.level.contains(vector) { Effect::EndOfLevel(vector) } else { Effect::None }
    }

    /// Raises a fixed interrupt.
    pub fn request(&mut self, vector: u8, level_triggered: bool) {
        if self.spurious & SOFTWARE_ENABLE != 0 && vector >= 16 {
            self.requested.set(vector, true);
            self.level.set(vector, level_triggered);
        }
    }

    /// Takes `ipi` if it is a fixed interrupt or an NMI for this APIC, and says whether it was.
    /// INIT and SIPI do nothing: an SNP guest starts its vCPUs by AP creation.
    pub fn receive(&mut self, ipi: Ipi) -> bool {
        let broadcast = if self.is_x2apic() { u32::MAX } else { 0xff };
        let (to, own) = (ipi.destination, self.logical_id());
        let addressed = match ipi.command >> 18 & 3 {
            _ if self.mode == 0 => false,
            1 => ipi.sender == self.id,
            2 => true,
            3 => ipi.sender != self.id,
            _ if to == broadcast => true,
            _ if ipi.command & 1 << 11 == 0 => to == self.id.into(),
            _ if self.is_x2apic() => to >> 16 == own >> 16 && to & own & 0xffff != 0,
            _ if self.dfr == u32::MAX => to & own >> 24 != 0,
            _ => to >> 4 == own >> 28 && to & own >> 24 & 15 != 0,
        };
        match ipi.command >> 8 & 7 {
            0 | 1 if addressed => self.request(ipi.command.to_le_bytes()[0], false),
            4 if addressed => self.nmi = true,
            _ => return false,
        }
        true
    }

    /// The interrupt that the CPU should take next.
    pub fn deliverable(&self) -> Option<u8> {
        self.requested.highest().filter(|vector| vector >> 4 > self.priority() >> 4)
    }

    /// Notes that the CPU took `vector`.
    pub fn acknowledge(&mut self, vector: u8) {
        self.offer(vector);
        self.settle(vector, true);
    }

    /// Sets a request aside until [`Self::settle`]. The CPU may serve it whole before the host
    /// looks again, so another for the same vector must not merge with it.
    pub fn offer(&mut self, vector: u8) {
        self.requested.set(vector, false);
    }

    pub fn settle(&mut self, offered: u8, was_taken: bool) {
        if was_taken { &mut self.in_service } else { &mut self.requested }.set(offered, true);
    }

    /// Whether the host may learn late of the next EOI: it is for the only interrupt that there is,
    /// which is in service or `offered`, and no device waits for it.
    pub fn can_end_unseen(&self, offered: Option<u8>) -> bool {
        let Some(vector) = offered.or(self.in_service.highest()) else { return false };
        let words = self.requested.0.iter().chain(&self.in_service.0);
        let count = words.map(|word| word.count_ones()).sum::<u32>() + u32::from(offered.is_some());
        count == 1 && !self.level.contains(vector)
    }

    /// When [`Self::advance`] next has something to do.
    pub fn deadline(&self) -> Option<u64> {
        self.deadline
    }

    /// Fires the timer if it is due.
    pub fn advance(&mut self, now: u64) {
        let entry = self.lvt[0];
        if self.deadline.is_some_and(|deadline| deadline <= now) && entry & MASKED == 0 {
            self.request(entry.to_le_bytes()[0], false);
        }
        self.deadline = self.deadline_after(now);
    }

    /// The first time after `now` at which the count reaches zero.
    fn deadline_after(&self, now: u64) -> Option<u64> {
        let deadline = self.deadline?;
        if deadline > now {
            return Some(deadline);
        }
        let period = (u64::from(self.initial_count) * self.tick()).max(MIN_PERIOD);
        (self.lvt[0] & PERIODIC != 0).then(|| now + period - (now - deadline) % period)
    }
}
