//! The host interrupts, misdirects and lies.

use nsgx_abi::call::{self, exit};
use nsgx_abi::sgx::{KeyRequest, error, key_name};
use nsgx_abi::snp::svsm;
use nsgx_abi::vector::{HV, PF, VC};
use nsgx_snp_model::cpu::event::NMI_VECTOR;
use nsgx_snp_model::host::spoil;
use zerocopy::{FromZeros, IntoBytes};

use crate::enclave::{self, DATA, Enclave, OPEN, OUTSIDE};
use crate::host::{Deed, Instructions, ask, deed};
use crate::machine::{read, write};
use crate::monitor::{self, page};

/// Error codes of #VC.
const CPUID: u64 = 0x72;
const NESTED_PAGE_FAULT: u64 = 0x400;

/// Takes every way in and out: EENTER, shadow faults, a leaf, an AEX, ERESUME and EEXIT.
fn work(enclave: &Enclave, input: u64) {
    let result = page();
    let address = OUTSIDE + result;
    let stopped = enclave.call(address, input);
    assert_eq!((stopped.exit.reason, stopped.exit.address.0), (exit::EXCEPTION, address));
    enclave.map(address, result | OPEN);
    let back = enclave::run(stopped);
    assert_eq!(back.exit.reason, exit::EEXIT);
    assert_eq!(
        [read(result), back.registers.r8, back.registers.r15],
        [input, 2 * input, 3 * input]
    );
}

fn worker() -> Enclave {
    Enclave::new(code!(
        "movq xmm7, rsi",
        "lea r8, [2 * rsi]",
        "lea r15, [rsi + r8]",
        "lea rbx, [rsp - 0x1000]",
        "lea rcx, [rbx + 0x200]",
        "lea rdx, [rbx + 0x400]",
        "xor eax, eax",
        "enclu",
        "movq [rdi], xmm7",
    ))
}

/// Before every instruction at once, which also nests them; and then before each alone.
pub fn hv_before_every_instruction_changes_nothing() {
    let enclave = worker();
    for deed in [Deed(deed::INJECT, HV.into(), 0), Deed(deed::PREEMPT, 0, 0)] {
        let ((), injected) = Instructions::all().with(deed, || work(&enclave, 5));
        assert!(injected > 1000, "{injected}");
    }
    let empty = Enclave::new(code!("lea rdx, [rdi + 1]"));
    empty.call(0, 0);
    for (instruction, input) in Instructions::of(|| empty.call(0, 0)).each().zip(0..) {
        let (back, _) = instruction.with(Deed(deed::INJECT, HV.into(), 0), || empty.call(input, 0));
        assert_eq!(
            (back.exit.reason, back.registers.rdx),
            (exit::EEXIT, input + 1),
            "{instruction}"
        );
    }
}

/// A host that keeps to the doorbell's protocol may ring it at any time, also around a signature.
pub fn signals_while_the_monitor_signs() {
    let (_, signals) = Instructions::all().with(Deed(deed::PREEMPT, 0, 0), super::leaks::quote);
    assert!(signals > 1000, "{signals}");
    assert_eq!(Enclave::new(&[]).call(0, 0).exit.reason, exit::EEXIT);
}

pub fn a_hv_while_the_monitor_signs() {
    Instructions::all().with(Deed(deed::INJECT, HV.into(), 0), super::leaks::quote);
}

/// With a dead timer, only this one signal can end the thread's stay before its EEXIT.
pub fn no_signal_on_the_way_in_is_lost() {
    let enclave = Enclave::new(&[]);
    enclave.call(0, 0);
    for instruction in Instructions::of(|| enclave.call(0, 0)).before_ring_3().each() {
        let enter = || enclave::enter(enclave.thread(0, 0, 0));
        let (back, signals) = instruction.with(Deed(deed::PREEMPT, 0, 0), enter);
        assert_eq!((signals, back.exit.reason), (1, exit::INTERRUPT), "{instruction}");
        assert_eq!(enclave::enter(back).exit.reason, exit::EEXIT);
    }
}

pub fn the_processor_refuses_other_injections() {
    let enclave = worker();
    for vector in [NMI_VECTOR, VC, 0x80].map(u64::from) {
        Instructions::all().with(Deed(deed::INJECT, vector, 0), || work(&enclave, vector));
    }
}

fn just_before_ring_3(deed: Deed) {
    let enclave = Enclave::new(&[]);
    let way_in = Instructions::of(|| enclave.call(0, 0)).before_ring_3();
    let last = way_in.each().next_back().expect("there is one");
    last.with(deed, || enclave.call(0, 0));
}

/// Were the processor to let one through, the monitor would stop.
fn force(vector: u8) {
    just_before_ring_3(Deed(deed::FORCE, vector.into(), CPUID));
}

pub fn a_machine_check_in_the_monitor() {
    just_before_ring_3(Deed(deed::MACHINE_CHECK, 0, 0));
}

/// Taken for the enclave's own exception, it would let the enclave go on with corrupt state.
pub fn a_machine_check_in_an_enclave() {
    let enclave = Enclave::new(code!("vmmcall"));
    Deed(deed::MACHINE_CHECK, 0, 0).plan();
    ask(deed::TRAP_ENCLAVE, 0, 0);
    enclave.call(0, 0);
}

pub fn a_machine_check_in_the_doorbell() {
    just_before_ring_3(Deed(deed::REPORT_MACHINE_CHECK, 0, 0));
}

/// Any host can do this, by making the monitor's code MMIO for a moment. Taken for a failure of
/// the PVALIDATE, it would leave a valid page that the record shows as invalid.
pub fn a_vc_just_after_pvalidate() {
    let validate = || monitor::validate(monitor::unused(1));
    let mut from_pvalidate =
        Instructions::of(validate).each().skip_while(|one| !one.starts_with(code!("pvalidate")));
    let next = from_pvalidate.nth(1).expect("PVALIDATE ran");
    next.with(Deed(deed::FORCE, VC.into(), NESTED_PAGE_FAULT), validate);
}

pub fn forced_vc() {
    force(VC);
}

pub fn forced_nmi() {
    force(NMI_VECTOR);
}

pub fn forced_int_0x80() {
    force(0x80);
}

pub fn the_guest_run_out_of_turn_gets_right_answers() {
    let enclave = Enclave::new(code!("inc qword ptr [rsp - 8]", "mov rdx, [rsp - 8]"));
    enclave.call(0, 0);
    for (instruction, calls) in Instructions::of(|| enclave.call(0, 0)).each().zip(3..) {
        let (back, _) = instruction.with(Deed(deed::RUN_GUEST, 0, 0), || enclave.call(0, 0));
        assert_eq!((back.exit.reason, back.registers.rdx), (exit::EEXIT, calls), "{instruction}");
    }
}

/// The enclave faults instead of using the new page, and the monitor's own next use stops the VM.
pub fn a_swapped_epc_page() {
    let enclave = Enclave::new(code!("push rax"));
    assert_eq!(enclave.call(0, 0).exit.reason, exit::EEXIT);
    let op = enclave.op(call::leaf::EREMOVE, DATA);
    ask(deed::SWAP, monitor::info().epc_base.0 + u64::from(op.page.0) * 4096, 1);
    let back = enclave.call(0, 0);
    assert_eq!((back.exit.reason, back.exit.vector), (exit::EXCEPTION, PF.into()));
    monitor::encls(op);
    monitor::encls(call::Op { leaf: call::leaf::EAUG, ..op });
}

/// An enclave that runs EGETKEY on the request at RDI, with the key at the start of its data page.
pub fn key_getter() -> Enclave {
    Enclave::new(code!(
        "mov rsi, rdi",
        "lea rbx, [rsp - 0x200]",
        "mov rdi, rbx",
        "mov ecx, 64",
        "rep movsq",
        "lea rcx, [rsp - 0x1000]",
        "mov eax, 1",
        "enclu",
        "mov rdx, rax",
    ))
}

/// Returns EGETKEY's result for a seal key at a TCB of this microcode level. Each level has its own root.
pub fn get_key(enclave: &Enclave, microcode: u8) -> u64 {
    let mut request = KeyRequest { key_name: key_name::SEAL, ..KeyRequest::new_zeroed() };
    request.cpu_svn.as_mut_bytes()[11] = microcode;
    let page = page();
    write(page, request);
    enclave.map(OUTSIDE + page, page | OPEN);
    let back = enclave.call(OUTSIDE + page, 0);
    assert_eq!(back.exit.reason, exit::EEXIT);
    back.registers.rdx
}

/// The monitor can't tell which numbers the PSP has seen, so it sends nothing more.
fn spoil_a_key_request(how: u64) {
    let enclave = key_getter();
    assert_eq!(get_key(&enclave, 1), 0);
    ask(deed::SPOIL, how, 0);
    for microcode in [2, 2, 3] {
        assert_eq!(get_key(&enclave, microcode), error::INVALID_CPUSVN.into());
    }
    assert_eq!(get_key(&enclave, 1), 0);
}

pub fn a_dropped_psp_message_ends_key_requests() {
    spoil_a_key_request(spoil::DROP);
}

pub fn a_replayed_psp_message_ends_key_requests() {
    spoil_a_key_request(spoil::REPLAY);
}

pub fn a_reordered_psp_message_ends_key_requests() {
    spoil_a_key_request(spoil::REORDER);
}

/// For hosts that lie while the monitor boots.
pub fn an_enclave_runs_if_sgx_is_on() {
    let query = [u64::from(call::PROTOCOL) << 32 | 1, 0, 0];
    if monitor::call(svsm::CORE_PROTOCOL, svsm::QUERY_PROTOCOL, query).1 != 0 {
        work(&worker(), 7);
        let secrets = nsgx_abi::launch::SECRETS.0;
        assert!(monitor::sgx(call::INFO, [secrets, 0, 0]) != 0 && monitor::lend(0, secrets) != 0);
    }
}
