//! Random leaves from several CPUs, with the EPCM's invariants held throughout.
//!
//! `NSGX_SEEDS=100..5000` runs other seeds than the usual ones.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use crate::model::actors::{Actor, CPUS, Scene};
use crate::model::error::*;
use crate::model::*;

const STEPS: usize = 400;

/// Plays each seed, and then checks that the leaves did more than fail.
fn for_each_seed(usual: Range<u64>, play: impl Fn([Actor; CPUS])) {
    let seeds = std::env::var("NSGX_SEEDS").map_or(usual, |text| {
        let ends =
            text.split_once("..").and_then(|(from, to)| from.parse().ok().zip(to.parse().ok()));
        ends.map(|(from, to)| from..to).expect("NSGX_SEEDS must be a range, such as 100..5000")
    });
    let (mut seen, count) = (BTreeSet::new(), seeds.clone().count());
    for seed in seeds {
        println!("seed {seed}");
        let (scene, actors) = Scene::new(seed);
        play(actors);
        scene.audit();
        seen.append(&mut scene.seen.lock().unwrap());
    }
    use leaf::*;
    let leaves = [
        ECREATE, EPA, EAUG, EMODPR, EMODT, EBLOCK, ETRACK, EWB, ELDU, ELDB, EREMOVE, LEND, RECLAIM,
        DISCARD,
    ];
    let refusals = [
        (EWB, NOT_TRACKED),
        (ETRACK, PREV_TRK_INCMPL),
        (EREMOVE, ENCLAVE_ACT),
        (ELDU, MAC_COMPARE_FAIL),
    ];
    let encls = leaves.map(|leaf| (leaf, OK)).into_iter().chain(refusals);
    let enclu = [(enclu::EACCEPT, OK), (enclu::EACCEPT, NOT_TRACKED), (enclu::EACCEPTCOPY, OK)];
    let wanted = encls.map(|(a, b)| ("ENCLS", a, b)).chain(enclu.map(|(a, b)| ("ENCLU", a, b)));
    let missed: Vec<_> = wanted.filter(|outcome| !seen.contains(outcome)).collect();
    // A few seeds, picked to repeat a failure, need not reach everything.
    assert!(missed.is_empty() || count < 20, "no seed reached {missed:?}");
}

/// One host thread plays all CPUs, so a seed repeats exactly.
#[test]
fn random_leaves_in_a_seeded_order_keep_the_invariants() {
    for_each_seed(0..30, |mut actors| {
        let mut rng = actors[0].rng.fork();
        for _ in 0..CPUS * STEPS {
            actors[rng.usize(..CPUS)].step();
        }
        actors.into_iter().for_each(Actor::finish);
    });
}

/// A seed gives each CPU its choices, and the host's scheduler decides how they meet.
#[test]
fn random_leaves_on_real_threads_keep_the_invariants() {
    for_each_seed(30..60, |actors| {
        let (start, (done, results)) = (Arc::new(Barrier::new(CPUS)), mpsc::channel());
        for mut actor in actors {
            let (start, done) = (start.clone(), done.clone());
            thread::spawn(move || {
                start.wait();
                for _ in 0..STEPS {
                    actor.step();
                    if actor.one_in(16) {
                        thread::yield_now();
                    }
                }
                actor.finish();
                done.send(())
            });
        }
        drop(done);
        for _ in 0..CPUS {
            results.recv_timeout(Duration::from_secs(300)).expect("a CPU has panicked or is stuck");
        }
    });
}
