//! ECDSA on P-384 for a host that watches the ciphertext of memory.
//!
//! Equal plaintext at one address encrypts equally, so a table entry or a mask that is written
//! twice gives away the digit that chose it. Here a secret bit only picks the sign of a random
//! number that is added to another, so all that is stored is new each time, whichever it was.

use core::arch::global_asm;

use p384::elliptic_curve::hazmat::FieldArithmetic;
use p384::elliptic_curve::ops::Reduce;
use p384::elliptic_curve::point::AffineCoordinates;
use p384::{NistP384, ProjectivePoint, Scalar, U384};
use sha2::{Digest, Sha384};

type Field = <NistP384 as FieldArithmetic>::FieldElement;
/// X, Y and Z.
type Point = [Field; 3];
/// The lowest word first.
type Words = [u64; 6];
type Random<'a> = &'a dyn Fn() -> u64;

global_asm!(include_str!("ecdsa.s"));

unsafe extern "sysv64" {
    fn add_or_subtract(masks: &mut [Words; 3], secret: &Words, bit: u64);
}

/// A random number whose top word is `top` of a random one.
fn draw(random: Random, top: fn(u64) -> u64) -> Words {
    [random(), random(), random(), random(), random(), top(random())]
}

/// For a number below the modulus.
fn element(words: Words) -> Field {
    Field::from_uint(&U384::from_words(words)).unwrap_or(Field::ZERO)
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

/// A private key or a nonce. Words that spell `w` stand for 2³⁸⁵ + (2³⁸⁴ − 1) − 2`w`: after a leading
/// two, each clear bit is the digit 1 and each set bit is −1.
pub struct Secret(Words);

impl Secret {
    pub fn new(random: Random) -> Self {
        Self(draw(random, |top| top))
    }

    /// The secret is never a scalar by itself, only with a random factor.
    fn times(&self, factor: Scalar) -> Scalar {
        let [w, ones] = [U384::from_words(self.0), U384::MAX].map(|number| Scalar::reduce(&number));
        (ones + ones.double() + Scalar::from(2_u64)) * factor - w * factor.double()
    }

    /// X and Y of the secret's multiple of the generator, most significant byte first.
    pub fn public(&self, random: Random) -> Option<[[u8; 48]; 2]> {
        let scale = element(draw(random, |top| top >> 1));
        let generator = ProjectivePoint::GENERATOR;
        let [[x, y, z], mut sum] = [generator, generator + generator].map(|point| {
            let point = point.to_affine();
            let [x, y] = [point.x(), point.y()].map(|it| Field::from_bytes(&it).unwrap_or(scale));
            [x * scale, y * scale, scale]
        });
        for bit in (0..384).rev() {
            // The second is too small to show in the size of the third, which is below 2³⁸³.
            let mut masks =
                [draw(random, |top| top >> 2 | 1 << 61), draw(random, |top| top >> 32), [0; 6]];
            // SAFETY: the secret has that bit, and the routine writes only to the masks.
            unsafe { add_or_subtract(&mut masks, &self.0, bit) };
            let [before, step, after] = masks.map(element);
            // `after - before` would repeat `step` for one digit only, so it is never formed.
            let digit = [after * x - before * x, step * y, after * z - before * z];
            sum = add(&add(&sum, &digit), &sum);
        }
        // A sum that the chord rule does not cover is as likely as a guessed key, and leaves Z zero.
        let [x, y, z] = sum;
        z.invert().into_option().map(|inverse| [x, y].map(|it| (it * inverse).to_bytes().into()))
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
