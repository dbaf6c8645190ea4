//! The guest's vector registers and XCR0, which stay in the CPU during an exit.

#![allow(unsafe_code, reason = "XGETBV, XSAVE and XRSTOR")]

use core::arch::asm;

use nsgx_snp_model::cpu::xsave::{StandardImage, Vectors};

pub struct LiveVectors;

impl Vectors for LiveVectors {
    fn xcr0(&self) -> u64 {
        let xcr0;
        // SAFETY: it only reads XCR0, which has no high bits here.
        unsafe { asm!("xgetbv", in("ecx") 0, out("rax") xcr0, out("edx") _) };
        xcr0
    }

    fn mxcsr(&self) -> u32 {
        let mut mxcsr = 0;
        // SAFETY: it writes those four bytes.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr) };
        mxcsr
    }

    fn xsave(&self, components: u64, image: &mut StandardImage) {
        // SAFETY: the image is aligned, and has room for every component.
        unsafe { asm!("xsave64 [{}]", in(reg) image, in("rax") components, in("edx") 0) };
    }

    fn xrstor(&mut self, components: u64, image: &StandardImage) {
        // SAFETY: as for `xsave`, and the hypervisor uses none of these registers.
        unsafe { asm!("xrstor64 [{}]", in(reg) image, in("rax") components, in("edx") 0) };
    }
}

/// Whether this QEMU neither faults on XSAVEC nor carries it out, as 10.0.2 does.
pub fn qemu_skips_xsavec() -> bool {
    const XCOMP_BV: usize = 520;
    unsafe extern "C" {
        safe fn try_xsavec(image: &mut StandardImage) -> u32;
    }
    let mut image = StandardImage::ZERO;
    try_xsavec(&mut image) == 0 && image.0[XCOMP_BV..][..8] == [0; 8]
}
