//! RESIDE: what ends a stay, and that a thread which is posted runs exactly once.

use std::mem::offset_of;

use nsgx_abi::PAGE;
use nsgx_abi::address::Gpa;
use nsgx_abi::call::{self, Mailbox, Terms, exit, mail};
use nsgx_abi::sgx::enclu::EENTER;
use nsgx_abi::snp::svsm::result;
use nsgx_monitor_model::{DATA, Enclave, Machine, Step, Vcpu};
use zerocopy::{FromBytes, IntoBytes};

use crate::SPARE;
use crate::races::{Job, race};

const MAILBOX: Gpa = Gpa(SPARE.0 + PAGE);
const STATE: Gpa = Gpa(MAILBOX.0 + offset_of!(Mailbox, state) as u64);
const DESK: Gpa = Gpa(SPARE.0 + 1024);
const DESK_STATE: Gpa = Gpa(DESK.0 + offset_of!(Mailbox, state) as u64);
const BOUND: u64 = DESK.0 + mail::BOUND;

fn mailbox(enclave: &Enclave, state: u64) -> Mailbox {
    let terms = Terms { watch: SPARE, mask: 6, patience: 2, slice: 0 };
    Mailbox { thread: enclave.thread(EENTER), state, terms, ..Mailbox::default() }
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

/// Each round of a race leaves its count of runs here.
const RUNS: Gpa = Gpa(SPARE.0 + PAGE / 2);

fn count_runs(vcpu: &Vcpu) {
    // No other job runs between the two.
    vcpu.put(RUNS, &(vcpu.get::<usize>(RUNS).unwrap() + vcpu.cpu.seen.take().len()));
}

fn resident(vcpu: &Vcpu, _: &[Enclave; 2]) {
    assert_eq!(reside(vcpu, &[Step::Read(DATA)]).0, 0);
    count_runs(vcpu);
}

#[test]
fn a_thread_runs_once_whether_it_is_claimed_or_withdrawn() {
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
    race(prepare, &[caller, resident, resident]);
}

/// The registers go to the desk, whose other fields would fail any call.
fn bind(vcpu: &Vcpu, mailbox: &mut Mailbox, state: u64) {
    let mut desk = Mailbox::read_from_bytes(&[0xff; size_of::<Mailbox>()]).unwrap();
    (desk.thread.registers, desk.state) = (std::mem::take(&mut mailbox.thread.registers), state);
    mailbox.state = BOUND;
    vcpu.put(DESK, &desk);
}

#[test]
fn a_desk_gives_only_registers_and_gets_only_results() {
    for (steps, reason) in [(&[][..], exit::EEXIT), (&[Step::Tick], exit::INTERRUPT)] {
        let [vcpu, ..] = Machine::launch();
        let mut own = mailbox(&Enclave::build(&vcpu, 0, &[]), mail::EMPTY);
        [SPARE, MAILBOX].into_iter().for_each(|page| _ = vcpu.validate(page));
        bind(&vcpu, &mut own, mail::POSTED);
        vcpu.put(MAILBOX, &own);
        assert_eq!(reside(&vcpu, steps), (0, reason == exit::EEXIT));

        let desk: Mailbox = vcpu.get(DESK).unwrap();
        assert_eq!((desk.state, desk.thread.exit.reason), (mail::DONE, reason));
        assert_eq!((desk.thread.page_table.0, desk.thread.space), (u64::MAX, u64::MAX));
        own.answered = (reason == exit::EEXIT).into();
        assert_eq!(vcpu.get::<Mailbox>(MAILBOX).unwrap().as_bytes(), own.as_bytes());
    }
}

#[test]
fn a_desk_that_is_not_the_guests_has_no_post() {
    let unvalidated = MAILBOX.0 + PAGE + mail::BOUND;
    assert_eq!(stay(&[], |_, it| it.state = unvalidated), ((0, true), unvalidated, u32::MAX));
}

/// The driver takes the desk back, runs the thread itself if it is still posted, and binds anew.
#[test]
fn a_thread_runs_once_whether_or_not_its_desk_is_taken_back() {
    let prepare: Job = |vcpu, enclaves| {
        if vcpu.get::<Mailbox>(MAILBOX).unwrap().terms.patience != 0 {
            assert_eq!(vcpu.get(RUNS), Some(1_usize));
            let desk: Mailbox = vcpu.get(DESK).unwrap();
            assert_eq!(desk.state, mail::EMPTY, "it was answered after it was taken back");
        }
        let mut own = mailbox(&enclaves[0], mail::EMPTY);
        bind(vcpu, &mut own, mail::EMPTY);
        vcpu.put(RUNS, &0_usize);
        vcpu.put(MAILBOX, &own);
    };
    let caller: Job = |vcpu, enclaves| {
        assert!(vcpu.swap(DESK_STATE, mail::EMPTY, mail::POSTED));
        shuttle::thread::yield_now();
        while !vcpu.swap(STATE, BOUND, mail::EMPTY) {
            shuttle::thread::yield_now();
        }
        let is_withdrawn = vcpu.swap(DESK_STATE, mail::POSTED, mail::EMPTY);
        assert!(is_withdrawn || vcpu.swap(DESK_STATE, mail::DONE, mail::EMPTY));
        assert!(vcpu.swap(STATE, mail::EMPTY, BOUND));
        if is_withdrawn {
            assert_eq!(enclaves[0].run(vcpu, &[Step::Read(DATA)]).reason, exit::EEXIT);
            count_runs(vcpu);
        }
    };
    race(prepare, &[caller, resident, resident]);
}
