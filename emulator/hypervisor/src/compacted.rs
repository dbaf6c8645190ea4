//! XSAVEC, and XRSTOR of its compacted images. Every SNP processor has them and SGX runtimes count
//! on that, but QEMU raises #UD for the one and #GP for the other.
//!
//! Only 64-bit programs in ring 3 get them. Linux is not told of XSAVEC, since it would then trap
//! at each task switch. The guest's vector registers and XCR0 stay in the CPU during an exit.

#![allow(unsafe_code, reason = "XGETBV, XSAVE and XRSTOR")]

use core::arch::asm;
use core::ops::Range;

use nsgx_abi::PAGE;
use zerocopy::{FromBytes, IntoBytes};

use crate::events::vector;
use crate::operand::Undecoded;
use crate::vcpu::Vcpu;

/// The second byte of each instruction, and the extension in its ModRM.
const XSAVEC: (u8, u8) = (0xc7, 4);
const XRSTOR: (u8, u8) = (0xae, 5);

const X87: u64 = 1;
const SSE: u64 = 1 << 1;
const AVX: u64 = 1 << 2;
const PKRU: u64 = 1 << 9;
/// In XCOMP_BV.
const COMPACTED: u64 = 1 << 63;

const MXCSR: Range<usize> = 24..28;
const DEFAULT_MXCSR: u32 = 0x1f80;
const HEADER: usize = 512;
const HEADER_END: usize = 576;
/// Where QEMU's standard format has it.
const PKRU_START: usize = 0xa80;

#[repr(C, align(64))]
struct StandardImage([u8; PKRU_START + 8]);

/// The pieces of these components: where each is in the standard image, and where it starts in a
/// compacted one of this format.
fn pieces(components: u64, format: u64) -> impl Iterator<Item = (Range<usize>, u64)> {
    let pkru = HEADER_END + if format & AVX == 0 { 0 } else { 256 };
    [
        (X87, 0..24, 0),
        (SSE, 24..32, 24),
        (X87, 32..160, 32),
        (SSE, 160..416, 160),
        (AVX, HEADER_END..HEADER_END + 256, HEADER_END),
        (PKRU, PKRU_START..PKRU_START + 8, pkru),
    ]
    .into_iter()
    .filter(move |(component, ..)| components & component != 0)
    .map(|(_, standard, compacted)| (standard, compacted as u64))
}

fn xcr0() -> u64 {
    let xcr0;
    // SAFETY: it only reads XCR0, which has no high bits here.
    unsafe { asm!("xgetbv", in("ecx") 0, out("rax") xcr0, out("edx") _) };
    xcr0
}

/// Whether this QEMU neither faults on XSAVEC nor carries it out, as 10.0.2 does.
pub fn qemu_skips_xsavec() -> bool {
    const XCOMP_BV: usize = 520;
    unsafe extern "C" {
        safe fn try_xsavec(image: &mut StandardImage) -> u32;
    }
    let mut image = StandardImage([0; _]);
    try_xsavec(&mut image) == 0 && image.0[XCOMP_BV..][..8] == [0; 8]
}

impl Vcpu {
    /// Carries the instruction out or makes it fault, if it is XSAVEC.
    pub fn xsavec(&mut self) -> Option<()> {
        self.emulate(XSAVEC, |vcpu, address| Some(vcpu.save_compacted(address)))
    }

    /// The same for XRSTOR of a compacted image. Any other #GP is QEMU's to give.
    pub fn compacted_xrstor(&mut self) -> Option<()> {
        self.emulate(XRSTOR, |vcpu, address| {
            address.is_multiple_of(64).then_some(())?;
            let mut header = [0u64; 8];
            if vcpu
                .read_as_user(address.wrapping_add(HEADER as u64), header.as_mut_bytes())
                .is_none()
            {
                return Some(None);
            }
            let [present, format, 0, 0, 0, 0, 0, 0] = header else { return None };
            let is_valid = format & !xcr0() == COMPACTED && present & (!format | COMPACTED) == 0;
            is_valid.then(|| vcpu.restore_compacted(address, present, format))
        })
    }

    /// `run` gets the operand's address. It returns nothing to leave the exception as QEMU raised
    /// it, and otherwise whether the instruction is done.
    ///
    /// Another vCPU may have unmapped any page since QEMU read it, and TLBs outlive entries. So a
    /// byte that is missing says nothing about the instruction: it is a page fault.
    fn emulate(
        &mut self,
        instruction: (u8, u8),
        run: impl FnOnce(&mut Self, u64) -> Option<Option<()>>,
    ) -> Option<()> {
        match self.memory_operand(instruction) {
            Ok((address, length)) => {
                if run(self, address)?.is_some() {
                    self.skip(length);
                }
            }
            Err(Undecoded::Other) => return None,
            Err(Undecoded::Missing(address)) => self.fetch_fault(address),
        }
        Some(())
    }

    /// After `None` the instruction has faulted, or runs again.
    fn read_as_user(&mut self, start: u64, bytes: &mut [u8]) -> Option<()> {
        self.touch_all(start, bytes.len(), false)?;
        (self.read_linear(start, bytes) == bytes.len()).then_some(())
    }

    fn save_compacted(&mut self, address: u64) -> Option<()> {
        if !address.is_multiple_of(64) {
            self.raise(vector::GP, Some(0));
            return None;
        }
        let (wanted, mut image) = (self.vmcb.state.rax & xcr0(), StandardImage([0; _]));
        // SAFETY: the image is aligned, and has room for every component.
        unsafe { asm!("xsave64 [{}]", in(reg) &raw mut image, in("rax") wanted, in("edx") 0) };
        // Calling every component in use is always allowed.
        let header = [wanted, wanted | COMPACTED];
        let parts = pieces(wanted, wanted).map(|(piece, offset)| (&image.0[piece], offset));
        for (bytes, offset) in parts.chain([(header.as_bytes(), HEADER as u64)]) {
            let start = address.wrapping_add(offset);
            self.touch_all(start, bytes.len(), true)?;
            // If the page has just gone, the instruction runs again.
            self.write_linear(start, bytes)?;
        }
        Some(())
    }

    fn restore_compacted(&mut self, address: u64, present: u64, format: u64) -> Option<()> {
        let (wanted, mut image) = (self.vmcb.state.rax & xcr0(), StandardImage([0; _]));
        // The standard form loads MXCSR for AVX too, and even for a component that is absent.
        let mut mxcsr = DEFAULT_MXCSR;
        if wanted & SSE == 0 {
            // SAFETY: it writes those four bytes.
            unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr) };
        }
        image.0[MXCSR].copy_from_slice(mxcsr.as_bytes());
        image.0[HEADER..][..8].copy_from_slice(present.as_bytes());
        for (piece, offset) in pieces(wanted & present, format) {
            self.read_as_user(address.wrapping_add(offset), &mut image.0[piece])?;
        }
        if u32::read_from_bytes(&image.0[MXCSR]).is_ok_and(|mxcsr| mxcsr > 0xffff) {
            self.raise(vector::GP, Some(0));
            return None;
        }
        // SAFETY: the image is aligned and valid, and the hypervisor uses none of these registers.
        unsafe { asm!("xrstor64 [{}]", in(reg) &raw const image, in("rax") wanted, in("edx") 0) };
        Some(())
    }

    /// For a range that spans at most two pages.
    fn touch_all(&mut self, start: u64, size: usize, write: bool) -> Option<()> {
        let last_page = start.wrapping_add(size as u64 - 1) / PAGE * PAGE;
        self.touch_as_user(start, write)?;
        self.touch_as_user(last_page.max(start), write)
    }
}
