//! Just enough of an instruction decoder to tell why an enclave trapped.

use nsgx_abi::PAGE_SIZE;
use nsgx_abi::address::Gva;
use nsgx_abi::sgx::enclu::OPCODE;

use super::access::View;
use crate::Platform;
use crate::memory::Memory;

/// The bytes at RIP: as many as an instruction can have.
pub struct Code([u8; 15]);

impl<P: Platform> View<'_, P> {
    /// The length of the instruction that the thread trapped on, if it is ENCLU.
    #[inline]
    pub(super) fn enclu_length(&self, rip: Gva) -> Option<u64> {
        // Nearly always it has no prefix, and the word that it starts is in one page.
        if rip.offset() <= const { PAGE_SIZE - 8 } {
            let [a, b, c, ..]: [u8; 8] = self.platform.load(self.find(rip)?.number, rip.offset());
            if [a, b, c] == OPCODE {
                return Some(OPCODE.len() as u64);
            }
        }
        self.code(rip).enclu_length()
    }

    /// The code that the thread trapped on, with zeros where the enclave has no page.
    ///
    /// The CPU has fetched it, so no rights are checked. They may have changed since, but the page
    /// stays while the thread is inside.
    #[cold]
    pub(super) fn code(&self, rip: Gva) -> Code {
        let mut bytes = [0; 15];
        let read = |address: Gva, bytes: &mut [u8]| {
            if let Some(page) = self.find(address) {
                self.platform.read_epc(page.number, address.offset(), bytes);
            }
        };
        match bytes.split_at_mut_checked(PAGE_SIZE.wrapping_sub(rip.offset())) {
            None => read(rip, &mut bytes),
            Some((first, second)) => {
                read(rip, first);
                read(Gva(rip.0.wrapping_add(first.len() as u64)), second);
            }
        }
        Code(bytes)
    }
}

/// Segment, address-size and REX prefixes, which ENCLU ignores.
fn is_ignored_prefix(byte: u8) -> bool {
    matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64 | 0x65 | 0x67)
}

impl Code {
    /// The instruction's length, if it is ENCLU.
    #[cold]
    fn enclu_length(&self) -> Option<u64> {
        let prefixes = self.0.iter().position(|&byte| !is_ignored_prefix(byte))?;
        let is_enclu = self.0.get(prefixes..)?.first_chunk() == Some(&OPCODE);
        is_enclu.then_some(prefixes.wrapping_add(OPCODE.len()) as u64)
    }

    fn opcode(&self) -> &[u8] {
        let is_prefix = |byte| is_ignored_prefix(byte) || matches!(byte, 0x66 | 0xf2 | 0xf3);
        let start = self.0.iter().position(|&byte| !is_prefix(byte));
        start.and_then(|start| self.0.get(start..)).unwrap_or_default()
    }

    pub fn is_int3(&self) -> bool {
        self.opcode().first() == Some(&0xcc)
    }

    /// Whether it is the instruction that an SVM exit code names (APM volume 2, appendix C), and
    /// one that an enclave may not count on. A host can intercept legal ones too, like PUSHF.
    pub fn is_illegal_exit(&self, exit_code: u64) -> bool {
        match (exit_code, self.opcode()) {
            // RDTSC, CPUID and ICEBP.
            (0x6e, [0x0f, 0x31, ..]) | (0x72, [0x0f, 0xa2, ..]) | (0x88, [0xf1, ..]) => true,
            // VMMCALL, RDTSCP, MONITOR(X), MWAIT(X) and RDPRU.
            (0x81, [0x0f, 0x01, 0xd9, ..])
            | (0x87, [0x0f, 0x01, 0xf9, ..])
            | (0x8a, [0x0f, 0x01, 0xc8 | 0xfa, ..])
            | (0x8b, [0x0f, 0x01, 0xc9 | 0xfb, ..])
            | (0x8e, [0x0f, 0x01, 0xfd, ..]) => true,
            // Reads of descriptor table registers, RDPMC, IRET, INT n and port I/O.
            (0x66..=0x69, [0x0f, 0x00 | 0x01, ..])
            | (0x6f, [0x0f, 0x33, ..])
            | (0x74, [0xcf, ..])
            | (0x75, [0xcd, ..])
            | (0x7b, [0x6c..=0x6f | 0xe4..=0xef, ..]) => self.is_illegal(),
            _ => false,
        }
    }

    /// Whether the manual's table "Illegal Instructions Inside an Enclave" has the instruction,
    /// among those that can raise #GP in ring 3.
    pub fn is_illegal(&self) -> bool {
        let extension = |modrm: u8| (modrm >> 3) & 7;
        match *self.opcode() {
            // INS, OUTS, IN and OUT.
            [0x6c..=0x6f | 0xe4..=0xe7 | 0xec..=0xef, ..] => true,
            // MOV to a segment register, far RET, INT n and IRET.
            [0x8e | 0xca | 0xcb | 0xcd | 0xcf, ..] => true,
            // Far CALL and JMP.
            [0xff, modrm, ..] => matches!(extension(modrm), 3 | 5),
            // SLDT and STR.
            [0x0f, 0x00, modrm, ..] => extension(modrm) <= 1,
            // SGDT and SIDT, whose register forms are other instructions, and SMSW.
            [0x0f, 0x01, modrm, ..] => {
                matches!((extension(modrm), modrm), (0 | 1, ..0xc0) | (4, _))
            }
            // RDPMC, SYSENTER, POP FS, POP GS, LSS, LFS and LGS.
            [0x0f, 0x33 | 0x34 | 0xa1 | 0xa9 | 0xb2 | 0xb4 | 0xb5, ..] => true,
            _ => false,
        }
    }
}
