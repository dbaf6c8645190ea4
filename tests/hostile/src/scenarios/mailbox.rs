//! A resident's mailbox is as hostile as any argument.

use core::mem::offset_of;

use nsgx_abi::address::Gpa;
use nsgx_abi::call::{self, Mailbox, Terms, Thread, exit, mail};
use nsgx_abi::snp::rmp::ALL;
use nsgx_abi::snp::svsm::result::INVALID_ADDRESS;

use crate::enclave::{Enclave, OPEN, OUTSIDE};
use crate::host::{self, Deed, Instructions, ask, deed};
use crate::machine::{read, write};
use crate::monitor::{self, page};
use crate::second::{self, wait_for};

const STATE: u64 = offset_of!(Mailbox, state) as u64;

/// An enclave that adds its own number to a word of its application's, and returns that number.
struct Adder {
    enclave: Enclave,
    sum: u64,
}

impl Adder {
    fn new(code: &[u8]) -> Self {
        let (enclave, sum) = (Enclave::new(code), page());
        enclave.map(OUTSIDE, sum | OPEN);
        enclave.call(OUTSIDE, 0);
        write(sum, 0_u64);
        Self { enclave, sum }
    }

    fn one() -> Self {
        Self::new(code!("mov esi, 1", "add [rdi], rsi"))
    }

    fn post(&self, mailbox: u64, patience: u64) {
        let terms = Terms { watch: Gpa(self.sum), patience, ..Terms::default() };
        let thread = self.enclave.thread(0, OUTSIDE, 0);
        write(mailbox, Mailbox { thread, state: mail::POSTED, terms, ..Mailbox::default() });
    }

    /// The same at a desk.
    fn post_at(&self, desk: u64, mailbox: u64) {
        self.post(desk, 0);
        self.post(mailbox, 1);
        write(mailbox + STATE, desk + mail::BOUND);
    }

    fn take_sum(&self) -> u64 {
        let sum = read(self.sum);
        write(self.sum, 0_u64);
        sum
    }
}

fn reside(mailbox: u64) -> u32 {
    monitor::sgx(call::RESIDE, [mailbox, 0, 0])
}

/// Those of a stay that runs one thread.
fn instructions(adder: &Adder, mailbox: u64) -> Instructions {
    adder.post(mailbox, 1);
    let all = Instructions::of(|| assert_eq!(reside(mailbox), 0));
    assert_eq!((adder.take_sum(), read(mailbox + STATE)), (1, mail::DONE));
    all
}

/// Whenever the change comes, one enclave runs once, and the answer is that one's.
pub fn a_mailbox_that_comes_to_name_another_enclave_runs_one() {
    let (adder, mailbox) = (Adder::one(), page());
    let other = Adder::new(code!("mov esi, 256", "add [rdi], rsi"));
    let secs = mailbox + offset_of!(Thread, secs) as u64;
    let mut seen = [false; 2];
    for instruction in instructions(&adder, mailbox).before_ring_3().each() {
        adder.post(mailbox, 1);
        instruction.with(Deed(deed::WRITE, secs, other.enclave.secs.0.into()), || reside(mailbox));
        let Thread { registers, exit, .. } = read(mailbox);
        let outcome = (exit.reason, adder.take_sum(), other.take_sum());
        assert_eq!(outcome, (exit::EEXIT, registers.rsi, 0), "a write before {instruction}");
        seen[usize::from(registers.rsi != 1)] = true;
    }
    assert_eq!(seen, [true; 2]);
}

/// The same for the address space.
pub fn a_mailbox_that_comes_to_name_another_process_reaches_one() {
    let (adder, other, mailbox) = (Adder::one(), Adder::one(), page());
    let root = mailbox + offset_of!(Thread, page_table) as u64;
    let mut seen = [false; 2];
    for (instruction, space) in instructions(&adder, mailbox).before_ring_3().each().zip(1_u64..) {
        adder.post(mailbox, 1);
        write(mailbox + offset_of!(Thread, space) as u64, space);
        instruction.with(Deed(deed::WRITE, root, other.enclave.root), || reside(mailbox));
        let sums = [adder.take_sum(), other.take_sum()];
        assert!(matches!(sums, [1, 0] | [0, 1]), "{sums:?} after a write before {instruction}");
        seen[usize::from(sums[0] == 0)] = true;
    }
    assert_eq!(seen, [true; 2]);
}

/// The answer is in the place of the request, and is none that EENTER takes.
pub fn a_replayed_post_runs_nothing_twice() {
    let (adder, mailbox) = (Adder::one(), page());
    let mut was_replayed = false;
    for instruction in instructions(&adder, mailbox).each() {
        adder.post(mailbox, 1);
        let replay = Deed(deed::WRITE, mailbox + STATE, mail::POSTED);
        assert_eq!(instruction.with(replay, || reside(mailbox)).0, 0);
        assert_eq!(adder.take_sum(), 1, "a replay before {instruction}");
        was_replayed |= read::<Thread>(mailbox).exit.reason == exit::FAULT;
    }
    assert!(was_replayed);
}

pub fn a_swapped_mailbox_fails_the_call_and_frees_the_thread() {
    let (adder, mailbox) = (Adder::one(), page());
    let mut sums = [false; 2];
    for instruction in instructions(&adder, mailbox).each() {
        adder.post(mailbox, 1);
        let (code, _) = instruction.with(Deed(deed::SWAP, mailbox, 1), || reside(mailbox));
        ask(deed::SWAP, mailbox, 0);
        let sum = adder.take_sum();
        assert!(code == INVALID_ADDRESS || (code, sum) == (0, 1), "a swap before {instruction}");
        sums[sum as usize] |= code != 0;
    }
    assert_eq!(sums, [true; 2]);
}

/// The program names another enclave and address space all along, and at each instruction changes
/// its registers, replays its post, or loses its page.
pub fn a_desk_reaches_only_what_it_is_bound_to() {
    // The CPU has run this adder last, so each of the runs below has the same instructions.
    let (other, adder, mailbox, desk) = (Adder::one(), Adder::one(), page(), page());
    let post = || {
        adder.post_at(desk, mailbox);
        write(desk, other.enclave.thread(0, OUTSIDE, 0));
    };
    post();
    let all = Instructions::of(|| assert_eq!(reside(mailbox), 0));
    assert_eq!((adder.take_sum(), read(desk + STATE)), (1, mail::DONE));

    let mut sums = [false; 2];
    for instruction in all.each() {
        let leaf = Deed(deed::WRITE, desk + offset_of!(Thread, registers.rax) as u64, u64::MAX);
        let replay = Deed(deed::WRITE, desk + STATE, mail::POSTED);
        for (change, is_swap) in [(leaf, false), (replay, false), (Deed(deed::SWAP, desk, 1), true)]
        {
            post();
            let (code, _) = instruction.with(change, || reside(mailbox));
            if is_swap {
                ask(deed::SWAP, desk, 0);
            }
            assert!(
                code == 0 || (is_swap && code == INVALID_ADDRESS),
                "{code:#x} at {instruction}"
            );
            assert_eq!(other.take_sum(), 0, "a change before {instruction}");
            sums[adder.take_sum() as usize] = true;
        }
    }
    assert_eq!(sums, [true; 2]);
}

/// A second resident finds the thread claimed. Then the page is lent under the first.
pub fn two_residents_answer_once_and_neither_holds_the_page() {
    second::start();
    let adder =
        Adder::new(code!("inc qword ptr [rdi]", "2: pause", "cmp [rdi + 8], esi", "jne 2b"));
    let mailbox = page();
    write(adder.sum + 8, 1_u64);
    adder.post(mailbox, u64::MAX);
    second::begin(call::RESIDE, mailbox);
    wait_for(|| read::<u64>(adder.sum) == 1);
    write(mailbox + offset_of!(Mailbox, terms.patience) as u64, 10_u64);
    assert_eq!((reside(mailbox), read(mailbox + STATE)), (0, mail::CLAIMED));
    // Even if it is posted again, its TCS is in use.
    write(mailbox + STATE, mail::POSTED);
    assert_eq!((reside(mailbox), read::<Thread>(mailbox).exit.reason), (0, exit::FAULT));

    write(adder.sum + 8, 0_u64);
    wait_for(|| read::<Thread>(mailbox).exit.reason == exit::EEXIT);
    assert_eq!((adder.take_sum(), monitor::lend(0, mailbox)), (1, 0));
    assert_eq!(second::join().0, INVALID_ADDRESS);
    assert!(host::rights(mailbox) == [ALL, 0, 0, 0] && host::peek(mailbox) == [!0; 512]);
}
