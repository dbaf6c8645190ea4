//! The vector registers. Compiled code never uses them, so they are the enclave's while a thread is
//! inside. `nsgx-crypto` puts back those that it uses.

#![expect(unsafe_code, reason = "XSETBV, WRPKRU, XSAVE and XRSTOR")]

use core::arch::asm;
use core::cell::Cell;

use nsgx_sgx::{KNOWN_XFRM, XsaveArea};
use x86_64::registers::xcontrol::XCr0;

/// An image that puts every component in its initial state. XRSTOR reads MXCSR regardless.
static INITIAL: XsaveArea = {
    let mut image = XsaveArea([0; _]);
    (image.0[24], image.0[25]) = (0x80, 0x1f);
    image
};

/// One CPU's vector state.
#[derive(Default)]
pub struct Vectors {
    xcr0: Cell<u64>,
}

impl Vectors {
    pub fn load(&self, xfrm: u64, image: Option<&XsaveArea>) {
        if self.xcr0.replace(xfrm) != xfrm {
            // SAFETY: no Rust code depends on XCR0. A bad value would fault and stop the VM.
            unsafe { XCr0::write_raw(xfrm) }
        }
        let image = image.unwrap_or(&INITIAL);
        // PKRU is reset apart, since an enclave can write it even if its XFRM leaves it out.
        // SAFETY: the image is aligned, and large enough for the components in EAX. PKRU does not
        // apply to the monitor's pages.
        unsafe {
            asm!("wrpkru", in("eax") 0, in("ecx") 0, in("edx") 0, options(nostack, nomem));
            asm!("xrstor64 [{}]", in(reg) image, in("rax") KNOWN_XFRM, in("edx") 0, options(nostack, readonly));
        }
    }

    pub fn save(&self, image: &mut XsaveArea) {
        // SAFETY: as in `load`.
        unsafe {
            asm!("xsave64 [{}]", in(reg) image, in("rax") KNOWN_XFRM, in("edx") 0, options(nostack))
        }
    }
}
