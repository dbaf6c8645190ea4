//! RESIDE: what ends a stay, and that a thread which is posted runs exactly once.

use std::mem::offset_of;

use nsgx_abi::PAGE;
use nsgx_abi::address::Gpa;
use nsgx_abi::call::{self, Mailbox, Terms, exit, mail};
use nsgx_abi::sgx::enclu::EENTER;
use nsgx_abi::snp::svsm::result;
use nsgx_monitor_model::{DATA, Enclave, Machine, Step, Vcpu};

use crate::SPARE;
use crate::races::{Job, race};

const MAILBOX: Gpa = Gpa(SPARE.0 + PAGE);
const STATE: Gpa = Gpa(MAILBOX.0 + offset_of!(Mailbox, state) as u64);

fn mailbox(enclave: &Enclave, state: u64) -> Mailbox {
    let terms = Terms { watch: SPARE, mask: 6, patience: 2, slice: 0 };
    Mailbox { thread: enclave.thread(EENTER), state, recalled: 0, terms }
}

/// The result code, and whether it ran out of patience.
fn reside(vcpu: &Vcpu, steps: &[Step]) -> (u32, bool) {
    vcpu.cpu.steps.replace(steps.iter().copied().collect());
    let (code, rcx) = vcpu.call(call::PROTOCOL, call::RESIDE, [MAILBOX.0, 0, 0]);
    (code, rcx == 1)
}

/// Posts a thread after `change`. Returns how the stay ended, the state, and how the thread left.
fn stay(steps: &[Step], change: impl FnOnce(&Vcpu, &mut Mailbox)) -> ((u32, bool), u64, u32) {
    let [vcpu, ..] = Machine::launch();
    let mut mailbox = mailbox(&Enclave::build(&vcpu, 0, &[]), mail::POSTED);
    mailbox.thread.exit.reason = u32::MAX;
    [SPARE, MAILBOX].into_iter().for_each(|page| _ = vcpu.validate(page));
    change(&vcpu, &mut mailbox);
    vcpu.put(MAILBOX, &mailbox);
    let ended = reside(&vcpu, steps);
    let Mailbox { state, thread, .. } = vcpu.get(MAILBOX).unwrap();
    (ended, state, thread.exit.reason)
}

#[test]
fn a_resident_answers_and_then_runs_out_of_patience() {
    let other_bits = |vcpu: &Vcpu, _: &mut Mailbox| _ = vcpu.put(SPARE, &!6_u64);
    assert_eq!(stay(&[], other_bits), ((0, true), mail::DONE, exit::EEXIT));
}

#[test]
fn a_resident_runs_only_what_is_posted() {
    for state in [mail::EMPTY, mail::CLAIMED, mail::DONE, mail::POSTED | 1 << 32] {
        assert_eq!(stay(&[], |_, it| it.state = state), ((0, true), state, u32::MAX));
    }
}

#[test]
fn a_resident_leaves_at_once_for_the_watched_bits() {
    let wanted = |vcpu: &Vcpu, _: &mut Mailbox| _ = vcpu.put(SPARE, &4_u64);
    assert_eq!(stay(&[], wanted), ((0, false), mail::POSTED, u32::MAX));
}

#[test]
fn a_resident_leaves_when_it_is_recalled_and_at_the_end_of_a_slice() {
    assert_eq!(stay(&[], |_, it| it.recalled = 1), ((0, false), mail::DONE, exit::EEXIT));
    assert_eq!(stay(&[Step::Tick], |_, _| ()), ((0, false), mail::DONE, exit::INTERRUPT));
}

#[test]
fn a_thread_that_enter_would_refuse_fails_the_stay() {
    let refused = ((result::INVALID_PARAMETER, false), mail::CLAIMED, u32::MAX);
    assert_eq!(stay(&[], |_, it| it.thread.reserved[0] = 1), refused);
}

/// Each round leaves its count of runs in the first word of [`SPARE`]'s second half.
#[test]
fn a_thread_runs_once_whether_it_is_claimed_or_withdrawn() {
    const RUNS: Gpa = Gpa(SPARE.0 + PAGE / 2);
    fn count_runs(vcpu: &Vcpu) {
        // No other job runs between the two.
        vcpu.put(RUNS, &(vcpu.get::<usize>(RUNS).unwrap() + vcpu.cpu.seen.take().len()));
    }
    let prepare: Job = |vcpu, enclaves| {
        let last: Mailbox = vcpu.get(MAILBOX).unwrap();
        if last.terms.patience != 0 {
            assert_eq!(vcpu.get(RUNS), Some(1_usize));
            assert_eq!(last.thread.exit.reason, exit::EEXIT, "it was claimed twice");
        }
        vcpu.put(RUNS, &0_usize);
        vcpu.put(MAILBOX, &mailbox(&enclaves[0], mail::EMPTY));
    };
    let caller: Job = |vcpu, enclaves| {
        assert!(vcpu.swap(STATE, mail::EMPTY, mail::POSTED));
        shuttle::thread::yield_now();
        if vcpu.swap(STATE, mail::POSTED, mail::EMPTY) {
            assert_eq!(enclaves[0].run(vcpu, &[Step::Read(DATA)]).reason, exit::EEXIT);
            count_runs(vcpu);
        }
    };
    let resident: Job = |vcpu, _| {
        assert_eq!(reside(vcpu, &[Step::Read(DATA)]).0, 0);
        count_runs(vcpu);
    };
    race(prepare, &[caller, resident, resident]);
}
