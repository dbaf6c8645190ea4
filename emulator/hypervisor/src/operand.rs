//! The memory operand of an instruction in 64-bit ring 3.

use crate::events::vector;
use crate::vcpu::Vcpu;

pub enum Undecoded {
    /// It is not the instruction asked for.
    Other,
    /// It takes the byte at this address to tell, which is not mapped.
    Missing(u64),
}

impl Vcpu {
    /// The operand's address and the instruction's length, if it has this second byte and this
    /// extension in its ModRM, and no prefix but REX.
    pub fn memory_operand(&self, (opcode, extension): (u8, u8)) -> Result<(u64, u64), Undecoded> {
        let require = |condition: bool| condition.then_some(()).ok_or(Undecoded::Other);
        require(self.is_64_bit() && self.vmcb.state.cpl == 3)?;
        let (rip, mut code) = (self.vmcb.state.rip, [0; 9]);
        let mapped = self.read_linear(rip, &mut code);
        let mut length = 0;
        let mut next = || {
            let address = rip.wrapping_add(length as u64);
            // Beyond the lower half a fetch is a #GP, and QEMU has said so.
            require(address >> 47 == 0)?;
            length += 1;
            code[..mapped].get(length - 1).copied().ok_or(Undecoded::Missing(address))
        };

        let (rex, escape) = match next()? {
            rex @ 0x40..=0x4f => (rex, next()?),
            escape => (0, escape),
        };
        require(escape == 0x0f && next()? == opcode)?;
        let modrm = next()?;
        let (mode, has_sib) = (modrm >> 6, modrm & 7 == 4);
        require(mode != 3 && modrm >> 3 & 7 == extension)?;
        let sib = if has_sib { next()? } else { 0 };
        let (base, index) = (if has_sib { sib } else { modrm } & 7, sib >> 3 & 7 | (rex & 2) << 2);
        let has_base = (mode, base) != (0, 5);
        let displacement = match mode {
            0 if has_base => 0,
            1 => next()?.cast_signed().into(),
            _ => i32::from_le_bytes([next()?, next()?, next()?, next()?]),
        };

        let start = match (has_base, has_sib) {
            (true, _) => self.vmcb.register(base | (rex & 1) << 3),
            (false, true) => 0,
            (false, false) => rip.wrapping_add(length as u64),
        };
        let scaled =
            if has_sib && index != 4 { self.vmcb.register(index) << (sib >> 6) } else { 0 };
        Ok((start.wrapping_add(scaled).wrapping_add_signed(displacement.into()), length as u64))
    }

    /// The page fault of ring 3's fetch from an address that is not mapped.
    pub fn fetch_fault(&mut self, address: u64) {
        const USER_FETCH: u32 = 0x14;
        self.vmcb.state.cr2 = address;
        self.raise(vector::PF, Some(USER_FETCH));
    }
}
