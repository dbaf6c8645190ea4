//! Times both paths on this CPU, for what EADD hashes and EWB encrypts of one page.
//!
//! Run `monitor/crypto/timing.sh`. In an ordinary build for a host, `sha2` and `aes-gcm` use the
//! CPU's instructions too, so there would be no portable code to time, and this refuses.

#![expect(unexpected_cfgs, reason = "the switches of `sha2`, `aes` and `polyval`")]

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use nsgx_crypto::{Aes128Gcm, Features, Sha256};

const BATCHES: usize = 200;
const PAGES: u32 = 50;

/// Nanoseconds a page in the fastest batch, which is the one that other programs disturbed least.
fn time(mut page: impl FnMut()) -> f64 {
    let batch = |_| {
        let start = Instant::now();
        (0..PAGES).for_each(|_| page());
        start.elapsed().as_secs_f64() * 1e9 / f64::from(PAGES)
    };
    (0..BATCHES).map(batch).fold(f64::INFINITY, f64::min)
}

/// EADD's record and 16 of EEXTEND's: 81 blocks.
fn sha256(features: Features) -> (f64, Vec<u8>) {
    let (mut hash, chunks) = (Sha256::EMPTY, [[[0x5a; 64]; 4]; 16]);
    let nanoseconds = time(|| {
        hash.update(features, black_box(&[1; 64]), &[]);
        black_box(&chunks).iter().for_each(|chunk| hash.update(features, &[2; 64], chunk));
    });
    (nanoseconds, hash.finish(features, &[]).into())
}

/// 4,096 bytes and a header of 144. Each tag goes into the next header.
fn aes_gcm(features: Features) -> (f64, Vec<u8>) {
    let key = Aes128Gcm::new(features, black_box(&[7; 16]));
    let (mut header, mut page) = ([[0; 16]; 9], [[0x5a; 16]; 256]);
    let nanoseconds = time(|| header[0] = key.seal(&[3; 12], &header, &mut page).unwrap());
    (nanoseconds, header[0].into())
}

fn compare(name: &str, has_fast: bool, run: fn(Features) -> (f64, Vec<u8>)) {
    let (portable, expected) = run(Features::NONE);
    println!("crypto.{name}.portable.ns_per_page {portable:.0}");
    if !has_fast {
        return eprintln!("this CPU has no instructions for {name}");
    }
    let (fast, answer) = run(Features::detect());
    assert_eq!(answer, expected, "the two paths of {name} disagree");
    println!("crypto.{name}.fast.ns_per_page {fast:.0}");
    println!("crypto.{name}.speedup {:.2}", portable / fast);
}

fn main() -> ExitCode {
    if !cfg!(all(aes_backend = "soft", polyval_backend = "soft", sha2_backend = "soft")) {
        eprintln!("this build lacks the monitor's portable code; run monitor/crypto/timing.sh");
        return ExitCode::FAILURE;
    }
    compare("sha256", Features::detect().has_sha(), sha256);
    compare("aes_gcm", Features::detect().has_aes(), aes_gcm);
    ExitCode::SUCCESS
}
