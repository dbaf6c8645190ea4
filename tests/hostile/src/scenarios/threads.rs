//! A thread is inside its enclave on the second vCPU. These run with a dead timer, so it stays there.

use nsgx_abi::PAGE;
use nsgx_abi::address::Gpa;
use nsgx_abi::call::{self, Op, exit, leaf};
use nsgx_abi::sgx::error;
use nsgx_abi::snp::svsm::{self, result};
use nsgx_abi::vector::GP;

use crate::enclave::{self, DATA, Enclave, OPEN, OUTSIDE, epc_pages};
use crate::host::{ask, deed};
use crate::machine::{read, write};
use crate::monitor::{self, encls, page};
use crate::second::{self, wait_for};

/// Starts a thread that stays until the returned word is cleared. Also returns the vCPU's VMSA.
fn spin() -> (Enclave, u64, u64) {
    let vmsa = second::start();
    let enclave = Enclave::new(code!(
        "push rax",
        "mov byte ptr [rdi], 1",
        "2: pause",
        "cmp byte ptr [rdi], 0",
        "jne 2b"
    ));
    let flag = page();
    enclave.map(OUTSIDE, flag | OPEN);
    second::enter(enclave.thread(0, OUTSIDE, 0));
    wait_for(|| read::<u8>(flag) == 1);
    (enclave, flag, vmsa)
}

pub fn a_running_thread_holds_its_tcs_and_pages() {
    ask(deed::WITHHOLD_IPIS, 0, 0);
    let (enclave, flag, vmsa) = spin();
    let twice = enclave::enter(enclave.thread(0, OUTSIDE, 0)).exit;
    assert_eq!((twice.reason, twice.vector), (exit::FAULT, GP.into()));
    let status = |leaf| encls(enclave.op(leaf, DATA)).status;
    assert_eq!(status(leaf::EREMOVE), error::ENCLAVE_ACT);
    assert_eq!(monitor::on_page(leaf::EREMOVE, enclave.secs, 0), error::CHILD_PRESENT);

    let (va_page, data, metadata) = (epc_pages(1), Gpa(page()), Gpa(page()));
    assert_eq!(monitor::on_page(leaf::EPA, va_page, 0), 0);
    let evict = || encls(Op { va_page, data, metadata, ..enclave.op(leaf::EWB, DATA) }).status;
    assert_eq!(evict(), error::PAGE_NOT_BLOCKED);
    assert_eq!(status(leaf::EBLOCK), 0);
    assert_eq!(evict(), error::NOT_TRACKED);
    assert_eq!(status(leaf::ETRACK), 0);
    assert_eq!(evict(), error::NOT_TRACKED);
    assert_eq!(status(leaf::ETRACK), error::PREV_TRK_INCMPL);

    write(flag, 0_u8);
    assert_eq!(second::join().1.exit.reason, exit::EEXIT);
    assert_eq!(evict(), 0);
    // Now the vCPU itself is running, from this VMSA.
    assert_ne!(monitor::core(svsm::DELETE_VCPU, [vmsa, 0, 0]), 0);
}

pub fn a_thread_that_is_called_out_takes_an_aex() {
    let (enclave, ..) = spin();
    let interrupt = |secs: u64| monitor::sgx(call::INTERRUPT, [secs, 0, 0]);
    let secs = u64::from(enclave.secs.0);
    for other in [secs + 1, secs | 1 << 32, u64::MAX] {
        assert_eq!(interrupt(other), result::INVALID_PARAMETER);
    }
    assert_eq!(interrupt(secs), 0);
    assert_eq!(second::join().1.exit.reason, exit::INTERRUPT);
}

/// The thread writes two pages for a while. One is lent meanwhile, which must wait for the thread.
pub fn a_withheld_ipi_only_delays_a_change_of_owner() {
    const ROUNDS: u64 = 2000;
    ask(deed::WITHHOLD_IPIS, 0, 0);
    second::start();
    let enclave = Enclave::new(code!(
        "2: inc qword ptr [rdi]",
        "inc qword ptr [rdi + 4096]",
        "pause",
        "dec rsi",
        "jnz 2b"
    ));
    let (lent, witness) = (page(), page());
    enclave.map(OUTSIDE, lent | OPEN);
    enclave.map(OUTSIDE + PAGE, witness | OPEN);
    second::enter(enclave.thread(0, OUTSIDE, ROUNDS));
    wait_for(|| read::<u64>(witness) > 2);
    assert!(read::<u64>(witness) < ROUNDS / 2, "the thread had nearly ended");
    assert_eq!(monitor::lend(0, lent), 0);
    assert_eq!(read::<u64>(witness), ROUNDS, "the page was lent under a running thread");
    second::join();
    assert!(crate::host::peek(lent) == [!0; 512]);
}

/// The monitor is given a new VMSA for a vCPU, and the host goes on running the old one.
pub fn a_replaced_vmsa_gets_no_answer() {
    second::start();
    let enclave = Enclave::new(&[]);
    second::enter(enclave.thread(0, 0, 0));
    assert_eq!(second::join().0, 0);
    let new = second::new_vmsa();
    assert_eq!(second::create(new), 0);
    let before = crate::host::peek(new);
    second::enter(enclave.thread(0, 0, 0));
    assert_eq!(second::join().0, result::INCOMPLETE);
    assert!(crate::host::peek(new) == before);
}

/// The processor refuses, which ends the VM.
pub fn one_vmpl0_vmsa_on_two_vcpus() {
    spin();
    ask(deed::SHARE_VMSA, 1, 0);
    monitor::info();
}
