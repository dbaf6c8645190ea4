//! XFRM, and the XSAVE image at the start of an SSA frame.

use nsgx_abi::address::EpcPage;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Platform, XsaveArea};

const X87_SSE: u64 = 0x3;
const AVX: u64 = 0x4;
const AVX512: u64 = 0xe0;
const PKRU: u64 = 0x200;
/// The components that an [`XsaveArea`] has room for.
pub const KNOWN_XFRM: u64 = X87_SSE | AVX | AVX512 | PKRU;

/// The bits of MXCSR that every CPU has.
const MXCSR_MASK: u32 = 0xffff;
/// Where the registers end in the legacy region. XSAVE leaves the rest of it to software.
const LEGACY_END: usize = 416;
const HEADER: usize = 512;

/// The part of an image that can make XRSTOR fault.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
struct Start {
    x87_control: [u8; 24],
    mxcsr: u32,
    registers: [u8; 484],
    xstate_bv: u64,
    must_be_zero: [u64; 2],
    reserved: [u64; 5],
}

/// The bytes in an XSAVE image for `xfrm`, in Intel's standard layout. AMD's is never larger.
pub fn xsave_size(xfrm: u64) -> usize {
    let ends = [(PKRU, 2696), (AVX512, 2688), (AVX, 832)];
    ends.iter().find(|(component, _)| xfrm & component != 0).map_or(576, |(_, end)| *end)
}

/// Whether an enclave may have this XFRM: x87 and SSE, and nothing that XSETBV would refuse.
pub fn is_legal(xfrm: u64, supported: u64) -> bool {
    let needed = if xfrm & AVX512 == 0 { X87_SSE } else { X87_SSE | AVX | AVX512 };
    xfrm & needed == needed && xfrm & !supported == 0
}

/// Saves the vector registers at the start of `page`.
pub fn save(platform: &impl Platform, xfrm: u64, page: EpcPage) {
    let mut image = XsaveArea([0; _]);
    platform.save_vectors(&mut image);
    for part in [0..LEGACY_END, HEADER..xsave_size(xfrm)] {
        platform.write_epc(page, part.start, image.0.get(part).unwrap_or_default());
    }
}

/// Loads the vector registers from the start of `page`, unless XRSTOR would fault. The enclave
/// can change that page at any time, so the copy that is checked is the copy that is loaded.
#[inline(never)]
pub fn restore(platform: &impl Platform, xfrm: u64, page: EpcPage) -> bool {
    let mut image = XsaveArea([0; _]);
    platform.read_epc(page, 0, image.0.get_mut(..xsave_size(xfrm)).unwrap_or_default());
    let Ok((start, _)) = Start::mut_from_prefix(&mut image.0) else { return false };
    if start.xstate_bv & !xfrm != 0 || start.must_be_zero != [0; 2] || start.mxcsr > MXCSR_MASK {
        return false;
    }
    // Intel's XRSTOR ignores these bytes, and AMD's may not.
    start.reserved = [0; 5];
    platform.load_vectors(xfrm, Some(&image));
    true
}
