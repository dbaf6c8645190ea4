//! ECDSA on P-384 for a host that watches the ciphertext of memory.
//!
//! Equal plaintext at one address encrypts equally, so a table entry or a mask that is written
//! twice gives away the digit that chose it. Here a secret bit only picks the sign of a random
//! number that is added to another, so all that is stored is new each time, whichever it was.

use alloc::vec::Vec;
use core::arch::global_asm;
use core::iter::zip;

use p384::elliptic_curve::bigint::modular::ConstMontyForm;
use p384::elliptic_curve::group::Group;
use p384::elliptic_curve::hazmat::FieldArithmetic;
use p384::elliptic_curve::ops::Reduce;
use p384::elliptic_curve::point::{AffineCoordinates, BatchNormalize};
use p384::{NistP384, ProjectivePoint, Scalar, U384};
use sha2::{Digest, Sha384};
use spin::Once;

/// Unlike `p384`'s own type, this takes random words without a multiplication.
type Field = ConstMontyForm<<NistP384 as FieldArithmetic>::FieldElement, 6>;
/// X, Y and Z.
type Point = [Field; 3];
/// The lowest word first.
type Words = [u64; 6];
type Random<'a> = &'a dyn Fn() -> u64;

global_asm!(include_str!("ecdsa.s"));

unsafe extern "sysv64" {
    fn add_or_subtract(masks: &mut [Words; 3], secret: &Words, bit: usize);
}

/// A random number whose top word is `top` of a random one.
fn draw(random: Random, top: fn(u64) -> u64) -> Words {
    [random(), random(), random(), random(), random(), top(random())]
}

/// For a number below the modulus.
fn element(words: Words) -> Field {
    Field::from_montgomery(U384::from_words(words))
}

/// For each power of four P of the generator: the X of 3P plus and minus that of P, and the same of
/// Y. All signing reads the whole table in order. It is made at boot, with the first public key.
fn table() -> &'static [[Field; 4]] {
    static TABLE: Once<Vec<[Field; 4]>> = Once::new();
    let mut power = ProjectivePoint::GENERATOR;
    // Points that are made affine together share an inversion. More would not fit the stack.
    let four_rows = |_| {
        let powers = [(); 4].map(|()| {
            let next = power.double().double();
            core::mem::replace(&mut power, next)
        });
        let [ones, threes] = [powers, powers.map(|it| it + it.double())].map(|points| {
            let affine = ProjectivePoint::batch_normalize(&points);
            affine.map(|it| [it.x(), it.y()].map(|bytes| Field::new(&U384::from_be_slice(&bytes))))
        });
        zip(ones, threes).map(|([x1, y1], [x3, y3])| [x3 + x1, x3 - x1, y3 + y1, y3 - y1])
    };
    TABLE.call_once(|| (0..192 / 4).flat_map(four_rows).collect())
}

/// The chord rule, for points that are neither equal nor opposite.
fn add([x1, y1, z1]: &Point, [x2, y2, z2]: &Point) -> Point {
    let (x, y, z) = (x1 * z2, y1 * z2, z1 * z2);
    let (rise, run) = (y2 * z1 - y, x2 * z1 - x);
    let square = run.square();
    let (cube, base) = (square * run, square * x);
    let along = rise.square() * z - cube - base.double();
    [run * along, rise * (base - along) - cube * y, cube * z]
}

/// A private key or a nonce. Words that spell `w` stand for (2³⁸⁴ − 1) − 2`w`: each clear bit is the
/// digit 1, and each set bit is −1.
pub struct Secret(Words);

impl Secret {
    pub fn new(random: Random) -> Self {
        Self(draw(random, |top| top))
    }

    /// The secret is never a scalar by itself, only with a random factor.
    fn times(&self, factor: Scalar) -> Scalar {
        let [w, ones] = [U384::from_words(self.0), U384::MAX].map(|number| Scalar::reduce(&number));
        ones * factor - w * factor.double()
    }

    /// X and Y of the secret's multiple of the generator, most significant byte first.
    pub fn public(&self, random: Random) -> Option<[[u8; 48]; 2]> {
        // Two digits stand for ±3 if they are alike, and else for ±1.
        let unlike = self.0.map(|word| word ^ word >> 1);
        let points = table().iter().enumerate().rev().map(|(pair, [x, x_gap, y, y_gap])| {
            // The point's scale. It is too small to show in the size of `after`, which is below 2³⁸³.
            let step = draw(random, |top| top >> 32);
            let signed = |bits: &Words, bit: usize, factor: &Field| {
                let mut masks = [draw(random, |top| top >> 2 | 1 << 61), step, [0; 6]];
                // SAFETY: the words have that bit, and the routine writes only to the masks.
                unsafe { add_or_subtract(&mut masks, bits, bit) };
                let [before, _, after] = masks.map(element);
                // `after - before` would repeat `step` for one digit only, so it is never formed.
                after * factor - before * factor
            };
            let (low, scale) = (2 * pair, element(step));
            let x = scale * x + signed(&unlike, low, x_gap);
            [x, signed(&self.0, low + 1, y) + signed(&self.0, low, y_gap), scale.double()]
        });
        // A sum that the chord rule does not cover is as likely as a guessed key, and leaves Z zero.
        let [x, y, z] = points.reduce(|sum, point| add(&sum, &point))?;
        let inverse = z.invert().into_option()?;
        Some([x, y].map(|it| (it * inverse).retrieve().to_be_bytes().into()))
    }

    /// R and S for the SHA-384 of `message`, with a random nonce.
    pub fn sign(&self, message: &[u8], random: Random) -> Option<[[u8; 48]; 2]> {
        let (nonce, blind) = (Self::new(random), Self::new(random).times(Scalar::ONE));
        let [x, _] = nonce.public(random)?;
        let [r, hash] = [x.into(), Sha384::digest(message)].map(|bytes| Scalar::reduce(&bytes));
        let s = nonce.times(blind).invert().into_option()? * (hash * blind + self.times(r * blind));
        Some([r, s].map(|scalar| scalar.to_bytes().into()))
    }
}
