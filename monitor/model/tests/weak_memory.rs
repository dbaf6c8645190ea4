//! The record and the shadows on real threads. Under `make miri` a load may see any older value that
//! its ordering allows, which shuttle never tries.

use std::thread;

use nsgx_abi::PAGE;
use nsgx_abi::address::{EpcPage, Gpa, Gva};
use nsgx_abi::call::{Registers, Thread};
use nsgx_abi::launch::Span;
use nsgx_core::Memory;
use nsgx_monitor_model::Step::{Read, Write};
use nsgx_monitor_model::{Cpu, DATA, OUTSIDE, bare_memory};
use nsgx_sgx::Rights;

const RIGHTS: Rights = Rights { write: true, execute: false };
const ROUNDS: u64 = if cfg!(miri) { 10 } else { 3000 };

/// Runs two CPUs side by side.
fn race(memory: &Memory<Cpu>, cpus: [Cpu; 2], jobs: [fn(&Memory<Cpu>, &Cpu); 2]) {
    thread::scope(|scope| {
        for (cpu, job) in cpus.into_iter().zip(jobs) {
            scope.spawn(move || job(memory, &cpu));
        }
    });
}

#[test]
fn no_thread_keeps_a_page_that_changes_hands() {
    const SHARED: Gpa = Gpa(PAGE);
    const SLOT: EpcPage = EpcPage(2);
    let (memory, cpus) = bare_memory();
    assert!(memory.validate(&cpus[0], Span { start: SHARED, size: PAGE }).is_ok());
    let lend = |memory: &Memory<Cpu>, cpu: &Cpu| {
        for _ in 0..ROUNDS {
            assert!(memory.lend(cpu, SLOT, SHARED).is_ok());
            assert_eq!(memory.give_back(cpu, SLOT), SHARED);
        }
    };
    let write = |memory: &Memory<Cpu>, cpu: &Cpu| {
        while cpu.seen.borrow().len() < ROUNDS.try_into().unwrap() {
            let lease = memory.shadows().lease(cpu, 1, &Thread::default());
            if let Some(page) = memory.for_shadow(SHARED) {
                memory.shadows().map(cpu, lease, Gva(OUTSIDE), &page, RIGHTS);
            }
            cpu.steps.replace([Write(OUTSIDE, 1), Read(OUTSIDE)].into());
            memory.shadows().run(cpu, lease, &mut Registers::default());
        }
    };
    race(&memory, cpus, [lend, write]);
}

#[test]
fn no_thread_runs_under_a_shadow_that_another_enclave_has_taken() {
    fn read_own(memory: &Memory<Cpu>, cpu: &Cpu, number: u8, spaces: u64) {
        let (shadows, page) = (memory.shadows(), memory.epc(EpcPage(number.into())));
        for space in (0..spaces).cycle() {
            let lease =
                shadows.lease(cpu, 1 + u64::from(number), &Thread { space, ..Thread::default() });
            shadows.map(cpu, lease, Gva(DATA), &page, RIGHTS);
            cpu.steps.replace([Write(DATA, number), Read(DATA)].into());
            shadows.run(cpu, lease, &mut Registers::default());
            if cpu.seen.borrow().len() as u64 >= ROUNDS {
                break;
            }
        }
        assert!(cpu.seen.take().iter().all(|&byte| byte == number));
    }
    let (memory, cpus) = bare_memory();
    race(&memory, cpus, [|all, cpu| read_own(all, cpu, 0, 1), |all, cpu| read_own(all, cpu, 1, 9)]);
}
