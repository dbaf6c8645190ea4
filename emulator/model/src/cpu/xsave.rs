//! XSAVEC, and XRSTOR of its compacted images. Every SNP processor has them and SGX runtimes count
//! on that, but QEMU raises #UD for the one and #GP for the other.
//!
//! Only 64-bit programs in ring 3 get them. Linux is not told of XSAVEC, since it would then trap
//! at each task switch.

use core::ops::Range;

use zerocopy::{FromBytes, IntoBytes};

use super::event::Fault;
use super::linear::{Linear, Memory};

const X87: u64 = 1;
const SSE: u64 = 1 << 1;
const AVX: u64 = 1 << 2;
const PKRU: u64 = 1 << 9;
/// In XCOMP_BV.
const COMPACTED: u64 = 1 << 63;

const ALIGNMENT: u64 = 64;
const MXCSR: Range<usize> = 24..28;
const DEFAULT_MXCSR: u32 = 0x1f80;
const HEADER: usize = 512;
const HEADER_END: usize = 576;
/// Where QEMU's standard format has it.
const PKRU_START: usize = 0xa80;

#[repr(C, align(64))]
pub struct StandardImage(pub [u8; PKRU_START + 8]);

impl StandardImage {
    pub const ZERO: Self = Self([0; _]);
}

/// The guest's vector registers, by the instructions that QEMU has.
pub trait Vectors {
    fn xcr0(&self) -> u64;
    fn mxcsr(&self) -> u32;
    fn xsave(&self, components: u64, image: &mut StandardImage);
    fn xrstor(&mut self, components: u64, image: &StandardImage);
}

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

/// XSAVEC of the `requested` components.
pub fn save(
    linear: &Linear<'_, impl Memory>,
    vectors: &impl Vectors,
    address: u64,
    requested: u64,
) -> Result<(), Fault> {
    if !address.is_multiple_of(ALIGNMENT) {
        return Err(Fault::GeneralProtection);
    }
    let (wanted, mut image) = (requested & vectors.xcr0(), StandardImage::ZERO);
    vectors.xsave(wanted, &mut image);
    for (piece, offset) in pieces(wanted, wanted) {
        linear.write_user(address.wrapping_add(offset), &image.0[piece])?;
    }
    // Calling every component in use is always allowed.
    linear.write_user(address.wrapping_add(HEADER as u64), [wanted, wanted | COMPACTED].as_bytes())
}

/// An XRSTOR that QEMU has refused. After a fault no register has changed.
pub fn restore(
    linear: &Linear<'_, impl Memory>,
    vectors: &mut impl Vectors,
    address: u64,
    requested: u64,
) -> Result<(), Fault> {
    if !address.is_multiple_of(ALIGNMENT) {
        return Err(Fault::GeneralProtection);
    }
    let (xcr0, mut header) = (vectors.xcr0(), [0u64; 8]);
    linear.read_user(address.wrapping_add(HEADER as u64), header.as_mut_bytes())?;
    let [present, format, 0, 0, 0, 0, 0, 0] = header else { return Err(Fault::GeneralProtection) };
    if format & !xcr0 != COMPACTED || present & (!format | COMPACTED) != 0 {
        return Err(Fault::GeneralProtection);
    }

    let (wanted, mut image) = (requested & xcr0, StandardImage::ZERO);
    // The standard form loads MXCSR for AVX too, and even for a component that is absent.
    let mxcsr = if wanted & SSE == 0 { vectors.mxcsr() } else { DEFAULT_MXCSR };
    image.0[MXCSR].copy_from_slice(mxcsr.as_bytes());
    image.0[HEADER..][..8].copy_from_slice(present.as_bytes());
    for (piece, offset) in pieces(wanted & present, format) {
        linear.read_user(address.wrapping_add(offset), &mut image.0[piece])?;
    }
    if u32::read_from_bytes(&image.0[MXCSR]).is_ok_and(|mxcsr| mxcsr > 0xffff) {
        return Err(Fault::GeneralProtection);
    }
    vectors.xrstor(wanted, &image);
    Ok(())
}
