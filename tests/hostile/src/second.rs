//! The second vCPU, which makes one call whenever the first asks.

use core::hint::spin_loop;
use core::mem::offset_of;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use nsgx_abi::PAGE;
use nsgx_abi::call::{self, Thread};
use nsgx_abi::snp::ghcb::{Ghcb, ap, exit, msr};
use nsgx_abi::snp::svsm;
use nsgx_abi::snp::vmsa::{Segment, Vmsa, features};

use crate::machine::{self, CALLING_AREA, SHARED_VIEW, read, vmgexit, write};
use crate::{host, monitor};

const THREAD: u64 = machine::BUFFERS + 3 * PAGE;
const GO: u64 = u64::MAX;

/// [`GO`] during a call, and then its result code.
static STATE: AtomicU64 = AtomicU64::new(0);
/// The call's number and its argument.
static CALL: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// A VMSA that the monitor should accept, in a new page.
pub fn new_vmsa() -> u64 {
    // KVM takes none at the start of a large page, which is an even one.
    let page = monitor::pages(2) | PAGE;
    let vmsa = Vmsa {
        cs: Segment::new(0x18, 0xa9b, u32::MAX),
        ss: Segment::new(0x10, 0xc93, u32::MAX),
        cr0: machine::CR0,
        cr3: machine::PAGE_TABLE,
        cr4: machine::CR4,
        efer: machine::EFER | 1 << 10,
        rip: serve as *const () as u64,
        rsp: machine::SECOND_STACK_TOP - 8,
        ..Vmsa::after_reset(1, features::SNP)
    };
    write(page, vmsa);
    page
}

pub fn create(vmsa: u64) -> u32 {
    monitor::core(svsm::CREATE_VCPU, [vmsa, CALLING_AREA + PAGE, 1])
}

/// Asks the host to run it.
fn run(vmsa: u64) {
    let ghcb = monitor::unused(1);
    host::set_shared(ghcb, true);
    vmgexit(ghcb | msr::REGISTER, [0; 4]);
    write(SHARED_VIEW + ghcb + offset_of!(Ghcb, rax) as u64, features::SNP);
    let request = [exit::AP_CREATION, 1 << 32 | 1 << 16 | ap::CREATE, vmsa];
    write(SHARED_VIEW + ghcb + offset_of!(Ghcb, exit_code) as u64, request);
    write(SHARED_VIEW + ghcb + offset_of!(Ghcb, valid) as u64, u128::MAX);
    vmgexit(ghcb, [0; 4]);
    assert_eq!(read::<u64>(SHARED_VIEW + ghcb + offset_of!(Ghcb, exit_info_1) as u64), 0);
}

/// Returns its VMSA.
pub fn start() -> u64 {
    let vmsa = new_vmsa();
    assert_eq!(create(vmsa), 0);
    run(vmsa);
    vmsa
}

extern "C" fn serve() -> ! {
    loop {
        wait_for(|| STATE.load(SeqCst) == GO);
        let [number, argument] = CALL.each_ref().map(|word| word.load(SeqCst));
        STATE.store(monitor::sgx(number as u32, [argument, 0, 0]).into(), SeqCst);
    }
}

pub fn wait_for(condition: impl Fn() -> bool) {
    while !condition() {
        spin_loop();
    }
}

pub fn enter(thread: Thread) {
    write(THREAD, thread);
    begin(call::ENTER, THREAD);
}

pub fn begin(number: u32, argument: u64) {
    CALL[0].store(number.into(), SeqCst);
    CALL[1].store(argument, SeqCst);
    STATE.store(GO, SeqCst);
}

/// Waits for the call's result code and its thread.
pub fn join() -> (u32, Thread) {
    wait_for(|| STATE.load(SeqCst) != GO);
    (STATE.load(SeqCst) as u32, read(THREAD))
}
