//! Invariant 4 on several CPUs. Shuttle picks the interleavings, at each use of the real record,
//! shadows and presences, and at each access to memory. Its memory is sequentially consistent.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nsgx_abi::PAGE;
use nsgx_abi::address::{EpcPage, Gpa, Gva};
use nsgx_abi::call::{self, Op, leaf};
use nsgx_abi::sgx::enclu;
use nsgx_abi::snp::svsm;
use nsgx_monitor_model::Step::{Read, Write};
use nsgx_monitor_model::{DATA, Enclave, Machine, OUTSIDE, Vcpu, with_scheduler};
use shuttle::scheduler::PctScheduler;
use shuttle::{Config, FailurePersistence, Runner, thread};

use crate::SPARE;

const SCHEDULES: usize = 1500;

pub type Job = fn(&Vcpu, &[Enclave; 2]);

/// Runs `prepare` and then the jobs side by side, again and again on one machine, since a launch is
/// slow. Each application has [`SPARE`] at [`OUTSIDE`].
pub fn race(prepare: Job, jobs: &[Job]) {
    let jobs = jobs.to_vec();
    let vcpus = Machine::launch();
    let enclaves = [0, 1].map(|index| Enclave::build(&vcpus[0], index, &[]));
    for page in [SPARE, Gpa(SPARE.0 + PAGE)] {
        vcpus[0].validate(page);
    }
    enclaves.iter().for_each(|enclave| enclave.map(&vcpus[0], OUTSIDE, SPARE));
    let vcpus = vcpus.map(|vcpu| Arc::new(Mutex::new(vcpu)));

    let round = move || {
        let first = vcpus[0].lock().unwrap();
        first.cpu.world().withholds_ipis ^= true;
        with_scheduler(|| (), || unreachable!(), || prepare(&first, &enclaves));
        drop(first);
        let threads = jobs
            .iter()
            .copied()
            .zip(vcpus.clone())
            .map(|(job, vcpu)| thread::spawn(move || job(&vcpu.lock().unwrap(), &enclaves)));
        Vec::from_iter(threads).into_iter().for_each(|thread| thread.join().unwrap());
    };
    let mut config = Config::new();
    (config.stack_size, config.failure_persistence) = (1 << 20, FailurePersistence::None);
    let runner = Runner::new(PctScheduler::new_from_seed(1, 3, SCHEDULES), config);
    with_scheduler(
        || thread::sleep(Duration::ZERO),
        thread::yield_now,
        || {
            assert_eq!(runner.run(round), SCHEDULES);
        },
    );
}

fn take_back(vcpu: &Vcpu, _: &[Enclave; 2]) {
    vcpu.reclaim(0);
}

fn lend(vcpu: &Vcpu, _: &[Enclave; 2]) {
    assert_eq!(vcpu.lend(0, SPARE), 0);
}

fn use_the_page(vcpu: &Vcpu, enclaves: &[Enclave; 2]) {
    enclaves[0].run(vcpu, &[Write(OUTSIDE, 1), Read(DATA), Write(OUTSIDE, 2)]);
}

#[test]
fn no_copy_is_under_way_when_a_page_changes_hands() {
    race(take_back, &[lend, |vcpu, _| _ = vcpu.call(call::PROTOCOL, call::INFO, [SPARE.0, 0, 0])]);
}

#[test]
fn no_thread_maps_a_page_while_it_changes_hands() {
    race(take_back, &[lend, use_the_page]);
}

#[test]
fn no_thread_keeps_a_page_that_changes_hands() {
    let prepare: Job = |vcpu, enclaves| {
        take_back(vcpu, enclaves);
        use_the_page(vcpu, enclaves);
    };
    race(
        prepare,
        &[lend, use_the_page, |vcpu, enclaves| _ = enclaves[1].run(vcpu, &[Read(OUTSIDE)])],
    );
}

#[test]
fn only_one_cpu_gets_a_page_that_several_claim() {
    let prepare: Job = |vcpu, _| {
        let (was_lent, was_vmsa) =
            (vcpu.reclaim(0) == 0, vcpu.core(svsm::DELETE_VCPU, [SPARE.0, 0, 0]) == 0);
        assert!(!(was_lent && was_vmsa));
    };
    race(
        prepare,
        &[|vcpu, _| _ = vcpu.lend(0, SPARE), |vcpu, _| _ = vcpu.create_vcpu(SPARE, |_| ())],
    );
}

#[test]
fn after_a_flush_no_thread_writes_to_the_old_page() {
    let prepare: Job = |vcpu, enclaves| {
        assert_eq!(vcpu.get(SPARE), Some(0_u8), "it was written after the flush");
        enclaves[0].map(vcpu, OUTSIDE, SPARE);
        enclaves[0].flush(vcpu);
    };
    let move_the_page: Job = |vcpu, enclaves| {
        enclaves[0].map(vcpu, OUTSIDE, Gpa(SPARE.0 + PAGE));
        enclaves[0].flush(vcpu);
        vcpu.put(SPARE, &0_u8);
    };
    race(prepare, &[move_the_page, use_the_page]);
}

#[test]
fn no_thread_runs_under_a_shadow_that_another_enclave_has_taken() {
    static SPACES: AtomicU64 = AtomicU64::new(1);
    fn read_own(vcpu: &Vcpu, enclave: &Enclave, byte: u8) {
        let space = SPACES.fetch_add(1, Ordering::Relaxed);
        let steps = [Write(DATA, byte), Read(DATA), Read(DATA)];
        enclave.enter_with(vcpu, enclu::EENTER, &steps, |thread| thread.space = space);
        assert_eq!(vcpu.cpu.seen.take(), [byte; 2]);
    }
    // One CPU goes round all the shadows, while the other is in one of them.
    race(
        |_, _| (),
        &[
            |vcpu, all| read_own(vcpu, &all[0], 1),
            |vcpu, all| (0..8).for_each(|_| read_own(vcpu, &all[1], 2)),
        ],
    );
}

#[test]
fn an_evicted_page_is_out_of_reach_while_its_shadow_changes_hands() {
    static SPACES: AtomicU64 = AtomicU64::new(1);
    const ARRAY: EpcPage = EpcPage(2 * Enclave::PAGES);
    const PAGE_OF_DATA: EpcPage = EpcPage(Enclave::PAGES - 1);
    fn run(vcpu: &Vcpu, enclave: &Enclave, leaf: u32) -> u32 {
        let (data, metadata) = (SPARE, Gpa(SPARE.0 + PAGE));
        let (page, secs, address) = (PAGE_OF_DATA, enclave.secs, Gva(DATA));
        let page = if leaf == leaf::EPA { ARRAY } else { page };
        let op = Op { leaf, page, secs, address, data, metadata, va_page: ARRAY, ..Op::default() };
        vcpu.encls(op).status
    }
    let prepare: Job = |vcpu, all| {
        for leaf in [leaf::EPA, leaf::ETRACK, leaf::EWB, leaf::ELDU] {
            run(vcpu, &all[0], leaf);
        }
        all[0].run(vcpu, &[Write(DATA, 1)]);
    };
    let take_every_shadow: Job = |vcpu, all| {
        for _ in 0..8 {
            let space = SPACES.fetch_add(1, Ordering::Relaxed);
            all[1].enter_with(vcpu, enclu::EENTER, &[], |thread| thread.space = space);
        }
    };
    let evict_and_read: Job = |vcpu, all| {
        for leaf in [leaf::EBLOCK, leaf::ETRACK, leaf::EWB] {
            assert_eq!(run(vcpu, &all[0], leaf), 0);
        }
        assert_eq!(all[0].run(vcpu, &[Read(DATA)]).reason, call::exit::EXCEPTION);
    };
    race(prepare, &[take_every_shadow, evict_and_read]);
}
