//! RSA-3072 signers with exponent 3.
//!
//! A modulus here is the product of 96 primes of 32 bits. Anyone can factor it, but EINIT can't
//! tell, and an unoptimised build signs with it in a millisecond.

use std::sync::LazyLock;

use num_bigint::BigUint;
use sha2::{Digest, Sha256};

use nsgx_abi::sgx::SigStruct;
use zerocopy::IntoBytes;

pub static SIGNERS: [LazyLock<Signer>; 2] =
    [LazyLock::new(|| Signer::below(1 << 32)), LazyLock::new(|| Signer::below(0xfff0_0000))];

pub struct Signer {
    pub modulus: BigUint,
    /// Each prime, with the number that is 1 modulo it and 0 modulo the others.
    primes: Vec<(u64, BigUint)>,
}

fn power(base: u64, exponent: u64, modulus: u64) -> u64 {
    (0..32).rev().fold(1, |result, bit| {
        let square = result * result % modulus;
        if (exponent >> bit) & 1 == 1 { square * base % modulus } else { square }
    })
}

fn remainder(number: &BigUint, prime: u64) -> u64 {
    (number % prime).try_into().unwrap()
}

pub fn little_endian(number: &BigUint) -> [u8; 384] {
    let mut bytes = number.to_bytes_le();
    bytes.resize(384, 0);
    bytes.try_into().unwrap()
}

/// RFC 8017's EMSA-PKCS1-v1_5 for SHA-256.
pub fn padded(hash: &[u8]) -> Vec<u8> {
    let digest_info = hex::decode("3031300d060960864801650304020105000420").unwrap();
    [&[0, 1][..], &[0xff; 330], &[0], &digest_info, hash].concat()
}

pub fn signed_hash(sig: &SigStruct) -> [u8; 32] {
    Sha256::digest([&sig.as_bytes()[..128], &sig.as_bytes()[900..1028]].concat()).into()
}

/// Stores a key and a signature, with the manual's Q1 and Q2.
pub fn attach(sig: &mut SigStruct, modulus: &BigUint, signature: &BigUint) {
    let q1 = signature.pow(2) / modulus;
    let q2 = (signature.pow(3) - &q1 * signature * modulus) / modulus;
    [sig.modulus, sig.signature, sig.q1, sig.q2] =
        [modulus, signature, &q1, &q2].map(little_endian);
}

impl Signer {
    fn below(limit: u64) -> Self {
        // Fermat's test, which no composite so near the two limits passes. Each test's process does this.
        let is_prime = |&n: &u64| power(2, n - 1, n) == 1 && power(3, n - 1, n) == 1;
        let primes: Vec<u64> =
            (0..limit).rev().filter(|n| n % 6 == 5).filter(is_prime).take(96).collect();
        let modulus: BigUint = primes.iter().product();
        let with_unit = |prime| {
            let others: BigUint = &modulus / prime;
            let inverse = power(remainder(&others, prime), prime - 2, prime);
            (prime, others * inverse)
        };
        Self { primes: primes.into_iter().map(with_unit).collect(), modulus }
    }

    pub fn cube_root(&self, message: &[u8]) -> BigUint {
        let message = BigUint::from_bytes_be(message);
        let part = |&(prime, ref unit): &(u64, BigUint)| {
            unit * power(remainder(&message, prime), (2 * prime - 1) / 3, prime)
        };
        self.primes.iter().map(part).sum::<BigUint>() % &self.modulus
    }

    pub fn sign(&self, mut sig: SigStruct) -> SigStruct {
        let signature = self.cube_root(&padded(&signed_hash(&sig)));
        attach(&mut sig, &self.modulus, &signature);
        sig
    }

    pub fn mrsigner(&self) -> [u8; 32] {
        Sha256::digest(little_endian(&self.modulus)).into()
    }
}
