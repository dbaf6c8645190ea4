//! The checks of a SIGSTRUCT that need no enclave. All numbers here are public.

use nsgx_abi::sgx::SigStruct;
use nsgx_crypto::{Features, Sha256, product};
use zerocopy::IntoBytes;

use crate::is_zero;

/// The lowest limb is first.
type Number = [u64; 48];

/// What precedes a SHA-256 hash in PKCS #1 v1.5 (RFC 8017, section 9.2), with the zero before it.
const DIGEST_INFO: [u8; 20] =
    [0, 0x30, 0x31, 0x30, 0x0d, 6, 9, 0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 1, 5, 0, 4, 0x20];

pub fn is_well_formed(sig: &SigStruct) -> bool {
    sig.header == SigStruct::HEADER
        && matches!(sig.vendor, 0 | SigStruct::VENDOR_INTEL)
        && sig.header2 == SigStruct::HEADER2
        && sig.exponent == SigStruct::EXPONENT
        && [&sig.reserved1[..], &sig.reserved2, &sig.reserved3, &sig.reserved4]
            .into_iter()
            .all(is_zero)
}

/// Whether the signature's cube is the padded hash, with Q1 and Q2 as the two quotients.
pub fn verifies(features: Features, sig: &SigStruct) -> bool {
    let [header, body] = SigStruct::SIGNED.map(|part| sig.as_bytes().get(part).unwrap_or_default());
    let mut hash = Sha256::EMPTY;
    header.as_chunks().0.iter().for_each(|block| hash.update(features, block, &[]));
    let mut padded = [0xff; 384];
    padded[..2].copy_from_slice(&[0, 1]);
    padded[332..352].copy_from_slice(&DIGEST_INFO);
    padded[352..].copy_from_slice(&hash.finish(features, body));
    padded.reverse();

    let numbers = [sig.modulus, sig.signature, sig.q1, sig.q2, padded];
    let [modulus, signature, q1, q2, padded]: &[Number; 5] = &zerocopy::transmute!(numbers);
    let is_reduced = |number: &Number| number.iter().rev().lt(modulus.iter().rev());
    let times_signature = |factor: &Number, quotient| {
        let (mut difference, mut borrow) = (product(factor, signature), false);
        for (limb, &less) in difference.iter_mut().zip(&product(quotient, modulus)) {
            (*limb, borrow) = limb.borrowing_sub(less, borrow);
        }
        // No product is so large that a negative difference would wrap to one without an excess.
        let [remainder, excess]: [Number; 2] = zerocopy::transmute!(difference);
        (is_zero(excess.as_bytes()) && is_reduced(&remainder)).then_some(remainder)
    };
    let Some(square) = times_signature(signature, q1) else { return false };
    is_reduced(signature) && times_signature(&square, q2) == Some(*padded)
}
