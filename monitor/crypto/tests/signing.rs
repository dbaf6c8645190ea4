//! Signatures against RustCrypto's verifier, and against a host that sees every change of ciphertext.

#![expect(unsafe_code, reason = "single-steps its own thread")]

use std::arch::asm;
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::hint::black_box;

use nsgx_crypto::Secret;
use p384::ecdsa::signature::Verifier;
use p384::ecdsa::{Signature, VerifyingKey};

fn randomness(seed: u64) -> impl Fn() -> u64 {
    let rng = RefCell::new(fastrand::Rng::with_seed(seed));
    move || rng.borrow_mut().u64(..)
}

fn spelled(word: u64) -> Secret {
    Secret::new(&|| word)
}

#[test]
fn signatures_verify_and_never_repeat() {
    let random = &randomness(1);
    for key in [Secret::new(random), Secret::new(random), spelled(0), spelled(!0)] {
        let point = key.public(random).unwrap();
        assert_eq!(key.public(random), Some(point));
        let public = VerifyingKey::from_sec1_bytes(&[&[4], point.as_flattened()].concat()).unwrap();
        let signatures = [(); 2].map(|()| key.sign(b"evidence", random).unwrap());
        assert_ne!(signatures[0][0], signatures[1][0]);
        for signature in signatures {
            let signature = Signature::from_slice(signature.as_flattened()).unwrap();
            assert!(public.verify(b"evidence", &signature).is_ok());
            assert!(public.verify(b"Evidence", &signature).is_err());
        }
    }
}

/// Signing takes two bits in a turn. Each word of the secret is this, which has all pairs equally often.
const TURNS: usize = 64;
const WORD: u64 = 0xb46c_a31d_72d8_4e39;
/// The unit of memory encryption, and how many of them are watched below the caller's frame.
type Block = u128;
const DEPTH: usize = 512;

/// What a host sees that stops the thread after each instruction.
struct Watch {
    stack: *const [Block; DEPTH],
    last: [Block; DEPTH],
    clock: u32,
    /// When, where and to what a block changed. It has room for all, as the handler can't allocate.
    changes: Vec<(u32, usize, Block)>,
}

thread_local!(static WATCH: Cell<*mut Watch> = const { Cell::new(std::ptr::null_mut()) });

extern "C" fn on_step(_: i32) {
    // SAFETY: the thread steps only while its watch lives, and is stopped just now.
    let (watch, now) = unsafe { (&mut *WATCH.get(), &*(*WATCH.get()).stack) };
    watch.clock += 1;
    // Whole parts are compared first, since this runs for each instruction, without optimisation.
    for start in (0..DEPTH).step_by(64).filter(|&at| now[at..at + 64] != watch.last[at..at + 64]) {
        let mut at = start;
        while at < start + 64 {
            if now[at] != watch.last[at] {
                watch.changes.push((watch.clock, at, now[at]));
            }
            at += 1;
        }
    }
    watch.last = *now;
}

#[inline(always)]
fn set_stepping(on: bool) {
    // SAFETY: only the trap flag changes, and its signal has a handler.
    unsafe {
        asm!("pushfq", "btr qword ptr [rsp], 8", "or [rsp], {}", "popfq", in(reg) u64::from(on) << 8)
    }
}

fn pair_in(turn: usize) -> usize {
    (WORD << (2 * turn % 64) >> 62) as usize
}

/// In how many turns one observation answers one question about the pair, at best. `work` calls its
/// argument before each turn.
fn turns_told(work: impl FnOnce(&dyn Fn())) -> usize {
    let mut watch = Box::new(Watch {
        stack: std::ptr::null(),
        last: [0; _],
        clock: 0,
        changes: Vec::with_capacity(1 << 21),
    });
    let starts = RefCell::new(Vec::with_capacity(512));
    let mut handlers_stack = vec![0_u8; 1 << 18];
    // SAFETY: the handler's stack and the watch outlive the steps, and the old stack is put back.
    unsafe {
        let top: usize;
        asm!("mov {}, rsp", out(reg) top);
        watch.stack = ((top - DEPTH * 16) & !15) as *const _;
        WATCH.set(&raw mut *watch);
        let (ss_sp, ss_size) = (handlers_stack.as_mut_ptr().cast(), handlers_stack.len());
        let mut old = std::mem::zeroed();
        libc::sigaltstack(&libc::stack_t { ss_sp, ss_flags: 0, ss_size }, &mut old);
        let (sa_sigaction, sa_flags) = (on_step as *const () as usize, libc::SA_ONSTACK);
        let action = libc::sigaction { sa_sigaction, sa_flags, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGTRAP, &action, std::ptr::null_mut());
        work(&|| {
            set_stepping(false);
            starts.borrow_mut().push((*WATCH.get()).clock);
            set_stepping(starts.borrow().len() <= TURNS);
        });
        libc::sigaltstack(&old, std::ptr::null_mut());
    }

    // Each block's changes, with how long before it had last taken the same ciphertext.
    let (starts, mut latest) = (starts.into_inner(), HashMap::new());
    let (mut history, mut moments) = (vec![Vec::new(); DEPTH], HashSet::new());
    for &(time, block, value) in &watch.changes {
        let age = latest.insert((block, value), time).map(|then| time - then);
        history[block].push((time, value, age));
        moments.insert((time - starts[starts.partition_point(|&start| start < time) - 1], block));
    }
    // At a moment in a turn, the host observes a block's ciphertext, and whether and from when
    // it has just come back. Each observation gets the set of turns in which it was made.
    let observations = moments.into_iter().flat_map(|(offset, block)| {
        let (changes, mut made) = (&history[block], HashMap::new());
        for (turn, now) in starts[..TURNS].iter().map(|start| start + offset).enumerate() {
            let past = &changes[..changes.partition_point(|change| change.0 <= now)];
            let &(time, value, age) = past.last().unwrap_or(&(0, 0, None));
            for seen in [Ok(value), Err((time == now, age))] {
                *made.entry(seen).or_insert(0) |= 1_u64 << turn;
            }
        }
        made.into_values()
    });
    // A question is whether the pair is in some set: either bit, whether they are alike, or one value.
    let answers: Vec<u64> = (1..15)
        .map(|set| (0..TURNS).map(|turn| (set >> pair_in(turn) & 1) << turn).sum())
        .collect();
    let observations: HashSet<u64> = observations.collect();
    let best = |answer: u64| observations.iter().map(move |turns| (turns ^ answer).count_zeros());
    answers.into_iter().flat_map(best).max().unwrap() as usize
}

#[test]
fn no_ciphertext_on_the_stack_tells_a_bit_of_the_nonce() {
    const DRAWN_IN_A_TURN: usize = 24;
    let (random, drawn) = (randomness(2), Cell::new(0));
    let numbers: Vec<u64> = (0..192 * DRAWN_IN_A_TURN).map(|_| random()).collect();
    let told = turns_told(|next_turn| {
        // The first turns are left out, since the very first is shorter.
        let counted = || {
            let index = drawn.replace(drawn.get() + 1);
            (index % DRAWN_IN_A_TURN == 0 && index >= TURNS * DRAWN_IN_A_TURN).then(next_turn);
            numbers[index]
        };
        spelled(WORD).public(&counted).unwrap();
    });
    assert_eq!(drawn.get(), numbers.len(), "the turns were not where they were taken to be");
    // Always saying no gets 48 right, and among so many observations, chance gets about 54.
    assert!(told < TURNS - 4, "one observation tells of {told} of {TURNS} turns");
}

#[test]
fn the_watching_host_learns_whatever_picks_from_a_table() {
    #[inline(never)]
    fn look_up(table: &[Block; 4], turn: usize) {
        black_box(table[pair_in(turn)]);
    }
    let (yes, no) = (!0 / 3, !0 / 7);
    // The higher bit, the lower, whether they are alike, and whether both are set.
    for table in [[no, no, yes, yes], [no, yes, no, yes], [yes, no, no, yes], [no, no, no, yes]] {
        let told = turns_told(|next_turn| {
            for turn in 0..=TURNS {
                next_turn();
                look_up(&table, turn);
            }
        });
        assert_eq!(told, TURNS);
    }
}
