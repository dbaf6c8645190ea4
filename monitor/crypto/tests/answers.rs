//! Both paths against published answers and against RustCrypto's crates.

use aes_gcm::{AeadInOut, KeyInit};
use cmac::Mac;
use fastrand::Rng;
use nsgx_crypto::{Aes128Gcm, Features, HmacKey, Refused, Sha256, product};
use num_bigint::BigUint;
use sha2::Digest;
use zerocopy::IntoBytes;

/// Runs each check on the portable code, and on the fast code if the CPU `$has` it.
macro_rules! on_both_paths {
    ($has:ident: $($check:ident),*) => {$(
        mod $check {
            #[test]
            fn portable() {
                super::$check(super::Features::NONE);
            }

            #[test]
            fn fast() {
                super::if_cpu(super::Features::$has, super::$check);
            }
        }
    )*};
}

on_both_paths!(has_sha: sha256_gives_known_answers, sha256_equals_the_crates, hmac_equals_the_crates);
on_both_paths!(has_aes: gcm_gives_known_answers, gcm_equals_the_crates, gcm_refuses_any_changed_bit);
on_both_paths!(has_aes: cmac_gives_known_answers, cmac_equals_the_crates);

fn if_cpu(has: fn(Features) -> bool, check: fn(Features)) {
    if has(Features::detect()) {
        return check(Features::detect());
    }
    nsgx_tests::skip_test("the CPU lacks the instructions");
}

fn random<const N: usize>(rng: &mut Rng) -> [u8; N] {
    std::array::from_fn(|_| rng.u8(..))
}

fn blocks<const N: usize>(text: &str) -> Vec<[u8; N]> {
    hex::decode(text).unwrap().chunks(N).map(|block| block.try_into().unwrap()).collect()
}

/// Random bytes, and an offset in them at which `count` blocks start, aligned or not.
fn unaligned(rng: &mut Rng, count: usize, size: usize) -> (Vec<u8>, usize) {
    let offset = rng.usize(..16);
    ((0..offset + count * size).map(|_| rng.u8(..)).collect(), offset)
}

/// The empty message, and the million letters of FIPS 180-2, appendix B.3.
fn sha256_gives_known_answers(features: Features) {
    let mut hash = Sha256::EMPTY;
    let empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    assert_eq!(hex::encode(hash.finish(features, &[])), empty);
    hash.update(features, &[b'a'; 64], &vec![[b'a'; 64]; 1_000_000 / 64 - 1]);
    let million = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0";
    assert_eq!(hex::encode(hash.finish(features, &[])), million);
}

fn sha256_equals_the_crates(features: Features) {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let (mut ours, mut theirs) = (Sha256::EMPTY, sha2::Sha256::new());
        for _ in 0..rng.usize(..6) {
            let (first, count) = (random(rng), rng.usize(..12));
            let (bytes, offset) = unaligned(rng, count, 64);
            ours.update(features, &first, bytes[offset..].as_chunks().0);
            theirs.update([&first, &bytes[offset..]].concat());
        }
        // Each length that a last block can have.
        let tail = &random::<200>(rng)[..usize::try_from(seed).unwrap() % 200];
        let expected = theirs.chain_update(tail).finalize();
        assert_eq!(ours.finish(features, tail), expected[..], "seed {seed}");
    }
}

/// Test cases 1 to 3 of McGrew and Viega's specification of GCM.
fn gcm_gives_known_answers(features: Features) {
    let zeros = "00".repeat(16);
    for [key, nonce, plaintext, ciphertext, tag] in [
        [&zeros, &zeros[..24], "", "", "58e2fccefa7e3061367f1d57a4e7455a"],
        [
            &zeros,
            &zeros[..24],
            &zeros,
            "0388dace60b6a392f328c2b971b2fe78",
            "ab6e47d42cec13bdf53a67b21257bddf",
        ],
        [
            "feffe9928665731c6d6a8f9467308308",
            "cafebabefacedbaddecaf888",
            "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72\
             1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b391aafd255",
            "42831ec2217774244b7221b784d0d49ce3aa212f2c02a4e035c17e2329aca12e\
             21d514b25466931c7d8f6a5aac84aa051ba30b396a0aac973d58e091473f5985",
            "4d5c2af327cd64a62cf35abd2ba6fab4",
        ],
    ] {
        let (key, mut data) = (Aes128Gcm::new(features, &blocks(key)[0]), blocks(plaintext));
        assert_eq!(key.seal(&blocks(nonce)[0], &[], &mut data), Ok(blocks(tag)[0]));
        assert_eq!(data, blocks(ciphertext));
    }
}

/// Every length up to more than a page, where the counter's lowest byte carries.
fn gcm_equals_the_crates(features: Features) {
    for count in 0..300 {
        let rng = &mut Rng::with_seed(count as u64);
        let (key, nonce) = (random(rng), random(rng));
        let (header, start) = unaligned(rng, count * 7 % 71, 16);
        let (plaintext, offset) = unaligned(rng, count, 16);
        let (header, mut ours, mut theirs) =
            (&header[start..], plaintext.clone(), plaintext.clone());
        let expected = aes_gcm::Aes128Gcm::new(&key.into())
            .encrypt_inout_detached(&nonce.into(), header, (&mut theirs[offset..]).into())
            .unwrap();

        let (key, header) = (Aes128Gcm::new(features, &key), header.as_chunks().0);
        let tag = key.seal(&nonce, header, ours[offset..].as_chunks_mut().0).unwrap();
        assert_eq!((&ours, &tag[..]), (&theirs, &expected[..]), "{count} blocks");
        key.open(&nonce, header, ours[offset..].as_chunks_mut().0, &tag).unwrap();
        assert_eq!(ours, plaintext, "{count} blocks");
    }
}

fn gcm_refuses_any_changed_bit(features: Features) {
    let rng = &mut Rng::with_seed(0);
    let key = Aes128Gcm::new(features, &random(rng));
    let (nonce, header) = (random::<12>(rng), [random(rng), random(rng)]);
    let mut data: Vec<_> = (0..34).map(|_| random(rng)).collect();
    let tag = key.seal(&nonce, &header, &mut data).unwrap();
    let sealed = [&nonce[..], &tag, header.as_flattened(), data.as_flattened()].concat();
    for bit in 0..sealed.len() * 8 {
        let mut changed = sealed.clone();
        changed[bit / 8] ^= 1 << (bit % 8);
        let (nonce, rest) = changed.split_first_chunk().unwrap();
        let (tag, rest) = rest.as_chunks().0.split_first().unwrap();
        let (header, ciphertext) = rest.split_at(header.len());
        let mut data = ciphertext.to_vec();
        assert_eq!(key.open(nonce, header, &mut data, tag), Err(Refused), "bit {bit}");
        assert_eq!(data, ciphertext, "bit {bit}");
    }
}

fn hmac_equals_the_crates(features: Features) {
    for length in 0..300 {
        let rng = &mut Rng::with_seed(length as u64);
        let (key, message) = (random(rng), &random::<300>(rng)[..length]);
        let theirs = hmac::Hmac::<sha2::Sha256>::new_from_slice(&key).unwrap();
        let expected = theirs.chain_update(message).finalize().into_bytes();
        assert_eq!(HmacKey::new(&key).mac(features, message), expected[..], "{length} bytes");
    }
}

/// Examples 1, 2 and 4 of RFC 4493.
fn cmac_gives_known_answers(features: Features) {
    let key = blocks("2b7e151628aed2a6abf7158809cf4f3c")[0];
    let message = blocks(
        "6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e51\
         30c81c46a35ce411e5fbc1191a0a52eff69f2445df4f9b17ad2b417be66c3710",
    );
    for (count, mac) in [
        (0, "bb1d6929e95937287fa37d129b756746"),
        (1, "070a16b46b4d4144f79bdd9dd04a287c"),
        (4, "51f0bebf7e3b9d92fc49741779363cfe"),
    ] {
        assert_eq!(hex::encode(nsgx_crypto::cmac(features, &key, &message[..count])), mac);
    }
}

fn cmac_equals_the_crates(features: Features) {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let (key, (bytes, offset)) =
            (random(rng), unaligned(rng, usize::try_from(seed).unwrap() % 30, 16));
        let theirs = cmac::Cmac::<aes::Aes128>::new(&key.into()).chain_update(&bytes[offset..]);
        let ours = nsgx_crypto::cmac(features, &key, bytes[offset..].as_chunks().0);
        assert_eq!(ours, theirs.finalize().into_bytes()[..], "seed {seed}");
    }
}

/// Limbs at their extremes make the longest carries.
#[test]
fn products_equal_the_crates() {
    let number = |limbs: &[u64]| BigUint::from_bytes_le(limbs.as_bytes());
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let kinds = 1 + usize::try_from(seed).unwrap() % 5;
        let mut limb = || [u64::MAX, 0, 1, rng.u64(..), rng.u64(..)][rng.usize(..kinds)];
        let [left, right] = [(); 2].map(|()| std::array::from_fn(|_| limb()));
        assert_eq!(number(&product(&left, &right)), number(&left) * number(&right), "seed {seed}");
    }
}

/// Calls a routine with something in each XMM register, and wants to find that there afterwards.
/// It goes by the symbol, since a host's compiler uses the registers as it likes.
macro_rules! keeps_the_registers {
    ($routine:ident) => {{
        unsafe extern "sysv64" {
            fn $routine();
        }
        let rng = &mut Rng::with_seed(0);
        let (before, mut after) = (random::<256>(rng), [0u8; 256]);
        let mut operands: [[u8; 256]; 3] = std::array::from_fn(|_| random(rng));
        let [first, second, third] = operands.each_mut().map(|operand| operand.as_mut_ptr());
        // SAFETY: the CPU has the instructions. Each routine takes up to three pointers and a count,
        // and with a count of 1 goes less than 256 bytes past any.
        unsafe {
            std::arch::asm!(
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
                r"movdqu xmm\n, [r12 + 16 * \n]",
                ".endr",
                "call {}",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
                r"movdqu [r13 + 16 * \n], xmm\n",
                ".endr",
                sym $routine,
                in("r12") &before, in("r13") &mut after,
                in("rdi") first, in("rsi") second, in("rdx") third, in("rcx") 1usize,
                clobber_abi("sysv64"),
            );
        }
        assert_eq!(after, before, stringify!($routine));
    }};
}

#[test]
#[expect(unsafe_code, reason = "reads the registers")]
fn aes_leaves_the_vector_registers_as_they_were() {
    if_cpu(Features::has_aes, |_| {
        keeps_the_registers!(aes_expand);
        keeps_the_registers!(aes_ctr);
        keeps_the_registers!(ghash_blocks);
    });
}

#[test]
#[expect(unsafe_code, reason = "reads the registers")]
fn sha256_leaves_the_vector_registers_as_they_were() {
    if_cpu(Features::has_sha, |_| keeps_the_registers!(sha256_blocks));
}

#[test]
fn detection_agrees_with_the_standard_library() {
    use std::arch::is_x86_feature_detected as has;
    assert_eq!(Features::detect().has_sha(), has!("ssse3") && has!("sha"));
    assert_eq!(Features::detect().has_aes(), has!("ssse3") && has!("aes") && has!("pclmulqdq"));
}

#[test]
#[expect(unsafe_code, reason = "makes up CPUID")]
fn a_path_needs_each_of_its_features() {
    let without = |basic: u32, structured: u32| {
        // SAFETY: the result is only looked at.
        let features = unsafe { Features::from_cpuid(!basic, !structured) };
        (features.has_sha(), features.has_aes())
    };
    assert_eq!(without(0, 0), (true, true));
    assert_eq!(without(0, 1 << 29), (false, true));
    assert_eq!(without(1 << 1, 0), (true, false));
    assert_eq!(without(1 << 25, 0), (true, false));
    assert_eq!(without(1 << 9, 0), (false, false));
}
